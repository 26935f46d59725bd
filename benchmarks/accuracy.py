"""Quantize float models with qnn and with ONNX Runtime, and measure both against float.

    python benchmarks/accuracy.py PHOTOS MODEL...

PHOTOS is a clone of github.com/EliSchwartz/imagenet-sample-images. Of its sorted photos, [1::16]
calibrate and [::2] evaluate. The start of a model's file name picks its inputs from RECIPES.
"""

import argparse
import logging
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from timing import median_seconds

import qnn
from qnn.arrays import Array
from qnn.calibration.ranges import METHODS

Runner = Callable[[Array], Sequence[Array]]

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BILINEAR = Image.Resampling.BILINEAR
PEER_METHODS = ("MinMax", "Percentile", "Entropy")


def fitted(photo: Path, size: tuple[int, int]) -> Image.Image:
    return ImageOps.fit(Image.open(photo).convert("RGB"), size, BILINEAR)


def normalized(image: Image.Image) -> Array:
    return np.asarray((np.asarray(image) / 255 - MEAN) / STD).transpose(2, 0, 1)


def imagenet(photo: Path) -> Array:
    image = ImageOps.cover(Image.open(photo).convert("RGB"), (256, 256), BILINEAR)
    left, top = ((side - 224) // 2 for side in image.size)
    return normalized(image.crop((left, top, left + 224, top + 224)))


def captioned(photo: Path) -> Array:
    """Write the photo's class name on it three times, for a text detector to find."""
    image, random = fitted(photo, (320, 320)), np.random.default_rng(list(photo.name.encode()))
    for top in (20, 120, 220):
        left, size = random.integers((0, 16), (120, 44)).tolist()
        ink = tuple(random.integers(0, 256, 3).tolist())
        ImageDraw.Draw(image).text((left, top), photo.stem[10:], ink, font_size=size)
    return normalized(image)


def digit(photo: Path) -> Array:
    """Draw a tilted digit; the photo's name is only a seed."""
    image, random = Image.new("L", (28, 28)), np.random.default_rng(list(photo.name.encode()))
    figure, size, angle = random.integers((0, 18, -25), (10, 28, 25)).tolist()
    ImageDraw.Draw(image).text((14, 14), str(figure), 255, anchor="mm", font_size=size)
    return np.asarray(np.asarray(image.rotate(angle, BILINEAR)) / 255)[None]


def faces(photo: Path) -> Array:
    return np.asarray((np.asarray(fitted(photo, (320, 240))) - 127.0) / 128).transpose(2, 0, 1)


def luma(photo: Path) -> Array:
    return np.asarray(np.asarray(fitted(photo, (224, 224)).convert("L")) / 255)[None]


def thumbnail(photo: Path) -> Array:
    return np.asarray(fitted(photo, (32, 32)))


class Recipe(NamedTuple):
    prepare: Callable[[Path], Array]
    is_classifier: bool

    def batches(self, photos: Sequence[Path]) -> Iterator[Array]:
        return (self.prepare(photo)[None].astype(np.float32, order="C") for photo in photos)


RECIPES = {
    "resnet": Recipe(imagenet, True),
    "efficientnet": Recipe(imagenet, True),
    "mobilenet": Recipe(imagenet, True),
    "mnist": Recipe(digit, True),
    "pretrainedResnet": Recipe(thumbnail, True),
    "super_resolution": Recipe(luma, False),
    "text_detection": Recipe(captioned, False),
    "ultraface": Recipe(faces, False),
}


def quantize_with_onnxruntime(
    source: Path, target: Path, batches: Iterator[Array], method: str
) -> None:
    """Take the steps that ONNX Runtime recommends; per-channel weights need opset 13."""
    import onnx
    from onnxruntime import quantization, set_default_logger_severity

    model = onnx.load(source)
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [info for info in model.graph.input if info.name not in weights]
    del model.opset_import[1:]  # The text detector repeats its opset, which the quantizer refuses.
    if model.opset_import[0].version < 13:
        model = onnx.version_converter.convert_version(model, 13)
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 7)
    onnx.save(model, target)
    logging.disable(logging.WARNING)
    set_default_logger_severity(3)
    quantization.quant_pre_process(target, target, skip_symbolic_shape=True)
    model = onnx.load(target)
    biases = {
        name for node in model.graph.node if node.op_type == "Gemm" for name in node.input[2:]
    }
    for tensor in model.graph.initializer:
        if tensor.name in biases:  # The quantizer fails on a bias of shape (1, n).
            del tensor.dims[:-1]
    onnx.save(model, target)
    feeds = ({inputs[0].name: x} for x in batches)
    with redirect_stdout(None):
        quantization.quantize_static(
            target,
            target,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            calibrate_method=quantization.CalibrationMethod[method],
        )


def calibrate(
    source: Path, target: Path, recipe: Recipe, photos: Sequence[Path], method: str
) -> tuple[float, float]:
    """Return the seconds of CPU and the peak megabytes; call it in a fresh process."""
    start, batches = time.process_time(), recipe.batches(photos)
    if method in METHODS:
        qnn.quantize_model(source, batches, method=method).save(target)
    else:
        quantize_with_onnxruntime(source, target, batches, method)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.process_time() - start, peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def in_qnn(path: Path) -> Runner:
    model = qnn.load(path, threads=1)
    return model if len(model.outputs) > 1 else lambda x: [model(x)]


def in_onnxruntime(path: Path) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)
    name = session.get_inputs()[0].name
    return lambda x: session.run(None, {name: x})


def outputs(run: Runner, batches: Sequence[Array]) -> list[Array]:
    """Return each output with a row for each batch."""
    return [np.reshape(y, (len(batches), -1)) for y in zip(*map(run, batches), strict=True)]


def decibels(exact: Array, rounded: Array, centred: bool) -> float:
    if centred:  # A shift of all the logits changes no prediction.
        exact, rounded = (y - y.mean(1, keepdims=True) for y in (exact, rounded))
    signal, noise = (np.square(y).sum(dtype=np.float64) for y in (exact, rounded - exact))
    return float(10 * np.log10(signal / noise))


def milliseconds(run: Runner, x: Array) -> float:
    return 1e3 * median_seconds(lambda: run(x), 0.5)


def measure(source: Path, photos: list[Path], options: argparse.Namespace, folder: Path) -> None:
    methods, samples = options.methods, photos[1::16][: options.samples]
    recipe = next(each for start, each in RECIPES.items() if source.name.startswith(start))
    batches, is_onnx = list(recipe.batches(photos[::2][: options.count])), source.suffix == ".onnx"
    expected = outputs((in_onnxruntime if is_onnx else in_qnn)(source), batches)
    for method in methods if is_onnx else filter(METHODS.__contains__, methods):
        target = folder / f"{source.stem}.{method}.{'qnn' if method in METHODS else 'onnx'}"
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            job = pool.submit(calibrate, source, target, recipe, samples, method)
            seconds, megabytes = job.result()
        tool, engine = ("qnn", in_qnn) if method in METHODS else ("ONNX Runtime", in_onnxruntime)
        pairs = list(zip(expected, outputs(engine(target), batches), strict=True))
        ratios = ", ".join(f"{decibels(*pair, recipe.is_classifier):.1f}" for pair in pairs)
        agreement = np.mean(np.equal(*(y.argmax(1) for y in pairs[0])))
        print(
            f"{source.stem}, {tool} {method}: {ratios} dB"
            + f", top-1 agreement {agreement:.1%}" * recipe.is_classifier
            + f"; calibrated in {seconds:.0f} s and {megabytes:.0f} MB"
            + f"; qnn runs it in {milliseconds(in_qnn(target), batches[0]):.3f} ms"
            + f" with {len(qnn.load(target).fallbacks)} nodes in NumPy",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("photos", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--samples", type=int, default=63, help="photos to calibrate on")
    parser.add_argument("--count", type=int, default=500, help="photos to evaluate on")
    parser.add_argument(
        "--methods",
        nargs="+",
        choices=[*METHODS, *PEER_METHODS],
        default=["mse", "MinMax", "Percentile"],
        help="qnn's in lower case, ONNX Runtime's capitalized",
    )
    parser.add_argument("--keep", type=Path, help="a folder for the quantized files")
    options = parser.parse_args()
    if not (photos := sorted(options.photos.glob("*.JPEG"))):
        parser.error(f"{options.photos} holds no .JPEG files")
    for source in options.models:
        if not source.name.startswith(tuple(RECIPES)):
            parser.error(f"the name of {source} must start with one of {', '.join(RECIPES)}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for source in options.models:
            measure(source, photos, options, folder)


if __name__ == "__main__":
    main()
