"""Open one model file in each engine, and return a call that runs it on a feed."""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

from qnn.arrays import Array

Feed = dict[str, Array]
Call = Callable[[Feed], object]


def open_qnn(path: Path, threads: int, feeds: list[Feed]) -> Call:
    import qnn

    return qnn.load(path, threads=threads).run


def open_onnxruntime(path: Path, threads: int, feeds: list[Feed]) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options)
    return lambda feed: session.run(None, feed)


def open_openvino(path: Path, threads: int, feeds: list[Feed]) -> Call:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # no usage reports
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    if len(feeds) == 1:  # it is fastest at a fixed shape
        model.reshape({name: list(x.shape) for name, x in feeds[0].items()})
    config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(model, "CPU", config).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True)


def open_litert(path: Path, threads: int, feeds: list[Feed]) -> Call:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    sources = {source["name"]: source["index"] for source in interpreter.get_input_details()}
    results = [output["index"] for output in interpreter.get_output_details()]

    def call(feed: Feed) -> object:
        for name, x in feed.items():
            interpreter.set_tensor(sources[name], x)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in results]

    return call


def open_pytorch(engine: str, path: Path, threads: int, feeds: list[Feed]) -> Call:
    """PyTorch reads none of the files, so it quantizes the network that the file was made from."""
    import torch
    from networks import NETWORKS
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    warnings.simplefilter("ignore")  # its quantized stack is deprecated
    torch.set_grad_enabled(False)
    torch.set_num_threads(threads)
    torch.backends.quantized.engine = engine
    example = torch.from_numpy(feeds[0]["x"]).contiguous(memory_format=torch.channels_last)
    network = NETWORKS[path.name.removesuffix(".qdq.onnx")]()
    observed = quantize_fx.prepare_fx(network, get_default_qconfig_mapping(engine), (example,))
    observed(example)
    converted = quantize_fx.convert_fx(observed)
    return lambda feed: converted(example)


ENGINES: dict[str, Callable[[Path, int, list[Feed]], Call]] = {
    "qnn": open_qnn,
    "OpenVINO": open_openvino,
    "ONNX Runtime": open_onnxruntime,
    "LiteRT": open_litert,
    "PyTorch x86": partial(open_pytorch, "x86"),
    "PyTorch QNNPACK": partial(open_pytorch, "qnnpack"),
}


def engines_for(path: Path) -> list[str]:
    if path.suffix == ".tflite":
        return ["qnn", "OpenVINO", "LiteRT"]
    pytorch = ["PyTorch x86", "PyTorch QNNPACK"] * path.name.endswith(".qdq.onnx")
    return ["qnn", "OpenVINO", "ONNX Runtime", *pytorch]
