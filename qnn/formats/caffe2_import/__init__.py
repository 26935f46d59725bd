"""Caffe2's predict and init nets to the Graph, with protobuf and without Caffe2."""

from qnn.formats.caffe2_import import layers, tensors  # noqa: F401 (they register translators)
from qnn.formats.caffe2_import.reader import read_caffe2

__all__ = ["read_caffe2"]
