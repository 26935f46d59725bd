"""The command line's grammar."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from qnn.calibration.ranges import METHODS
from qnn.cli import bench, info, run, write
from qnn.cli.result import Results
from qnn.kernels.resize.frames import FITS
from qnn.model.pixels import FILL
from qnn.version import __version__

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"qnn: error: {message} (see {self.prog} --help)\n")


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _shape(text: str) -> tuple[int, ...]:
    return tuple(_positive(size.strip()) for size in re.split("[x,]", text))


def _size(text: str) -> tuple[int, ...]:
    if len(sizes := _shape(text)) > 2:
        raise argparse.ArgumentTypeError(f"{text!r} is neither HEIGHTxWIDTH nor one number")
    return sizes[0], sizes[-1]


def _numbers(name: str) -> Callable[[str], tuple[float, ...]]:
    def numbers(text: str) -> tuple[float, ...]:
        return IMAGENET[name] if text.lower() == "imagenet" else tuple(map(float, text.split(",")))

    return numbers


def _add_images(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("images", "The model sees (pixel / divisor - mean) / std.")
    add = group.add_argument
    for name, default in (("mean", 0), ("std", 1)):
        meaning = f"one number, one for each channel with commas, or imagenet (default: {default})"
        add(f"--{name}", type=_numbers(name), help=meaning)
    add("--divisor", type=float, help="(default: 255)")
    swap = "reverse the order of the channels first"
    add("--swap-red-blue", action=argparse.BooleanOptionalAction, help=swap)
    add("--layout", choices=["nchw", "nhwc"], help="the model's, if its shape fits both")
    add("--size", type=_size, metavar="HxW", help="where the model leaves the size free")
    add("--fit", choices=FITS, help="how an image gets the model's size (run's default: crop)")
    add("--fill", type=int, metavar="N", help=f"the grey of a letterbox's bars (default: {FILL})")
    add("--stretch", action="store_const", dest="fit", const="stretch", help="--fit stretch")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="qnn", description="Run and quantize neural networks on a CPU.")
    parser.add_argument("--version", action="version", version=f"qnn {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(
        function: Callable[[argparse.Namespace], Results], model_is_optional: bool = False
    ) -> argparse.ArgumentParser:
        summary = function.__doc__
        child = commands.add_parser(function.__name__, help=summary, description=summary)
        child.set_defaults(command=function)
        add, count = child.add_argument, "?" if model_is_optional else None
        add("model", type=Path, nargs=count, help="an .onnx, .tflite, .qnn or Caffe2 .pb file")
        add("--json", action="store_true", help="print the result as JSON")
        add("--threads", type=_positive, metavar="N", help="(default: the cores available)")
        add = child.add_argument_group("reading the model").add_argument
        add("--init-net", type=Path, metavar="FILE", help="Caffe2's weights, if not beside the net")
        add("--signature", metavar="NAME", help="which of a TFLite file's (default: the first)")
        add("--seed", type=int, metavar="N", help="for an ONNX file's random operators")
        state = "make a TFLite file's state inputs and outputs, or start each call afresh"
        add("--carry-state", action=argparse.BooleanOptionalAction, help=state)
        return child

    files = "an image, an .npy or .npz file, or a folder of them"
    target = "the .qnn or .onnx file to write"
    shape = "such as 8x3x224x224, once for each input, where the model leaves sizes free"

    add = command(info.info, model_is_optional=True).add_argument
    add("--shape", type=_shape, action="append", help=shape)

    child = command(run.run)
    add = child.add_argument
    add("inputs", type=Path, nargs="+", metavar="input", help=files)
    add("--labels", type=Path, metavar="FILE", help="class names: text, CSV or JSON")
    add("-k", "--top", type=_positive, default=5, metavar="K", help="classes shown (default: 5)")
    add("--softmax", action="store_true", help="turn the scores into probabilities")
    add("-o", "--output", type=Path, metavar="FOLDER", help="save each input's outputs there")
    _add_images(child)

    child = command(write.quantize)
    add = child.add_argument
    add("samples", type=Path, nargs="*", help=f"{files}; transformers need none")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help=target)
    add("--method", choices=list(METHODS), help="how each tensor's range is chosen")
    add("--min-db", type=float, metavar="DB", help="the accuracy that every output must keep")
    add("--exclude", action="append", default=[], metavar="NODE", help="keep a node in float")
    add("--plot", type=Path, metavar="FILE", help="draw each layer's error, as .png, .svg or .pdf")
    _add_images(child)

    child = command(write.convert)
    child.add_argument("output", type=Path, help=target)
    _add_images(child)

    add = command(bench.bench).add_argument
    add("--shape", type=_shape, action="append", help=shape)
    add("--runs", type=_positive, metavar="N", help="timed calls (default: two seconds' worth)")
    add("--profile", action="store_true", help="time each step too")
    add("--trace", type=Path, metavar="FILE", help="write a Chrome trace, as .json")
    return parser
