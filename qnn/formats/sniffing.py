"""What a file is by its first bytes, so that a mix-up gets an explanation."""

import os
import re

from qnn.errors import ModelError
from qnn.formats.qnn_file import MAGIC

# How a file starts, the suffix under which qnn reads it, and what to tell the user otherwise.
SIGNATURES = [
    (re.escape(MAGIC), ".qnn", "a qnn model: rename it to end in .qnn"),
    (rb".{4}TFL3", ".tflite", "a TFLite model: rename it to end in .tflite"),
    (rb".{4}ORTM", None, "in ONNX Runtime's own format: load the .onnx file it was made from"),
    (rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]", ".onnx", "an ONNX model: rename it to .onnx"),
    (rb"version https://git-lfs", None, "a Git LFS pointer, not the model: run `git lfs pull`"),
    (rb"(\xef\xbb\xbf)?\s*<(?i:!doctype|html)", None, "a web page: download the raw file"),
    (rb"\x1f\x8b\x08", None, "a gzip archive: unpack it first"),
    (
        rb"PK\x03\x04|\x80[\x02-\x05][\x8a\x95c}]",
        None,
        "a zip archive or a pickle: unpack it, or, if PyTorch saved it, load it with PyTorch "
        "and call qnn.from_torch(module, example)",
    ),
]


def check_contents(path: str, suffix: str) -> None:
    """Refuse a file that is plainly not of the format that `suffix` names."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise ModelError(f"{path} is a folder or a device; name a model's file")
    with open(path, "rb") as file:
        start = file.read(256)
    if not start:
        raise ModelError(f"{path} is empty")
    if suffix == ".pt2":
        raise ModelError(
            f"{path} is a program of torch.export, which can run code when it is opened. If you "
            f"trust it, call qnn.from_torch(torch.export.load({path!r}))"
        )
    for pattern, proper_suffix, explanation in SIGNATURES:
        if re.match(pattern, start, re.DOTALL):
            if suffix == proper_suffix:
                break
            raise ModelError(f"{path} is {explanation}")
