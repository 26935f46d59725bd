"""TFLite files to the Graph, through the `tflite` schema package and without TensorFlow."""

# Each family registers its translators.
from qnn.formats.tflite_import import audio, layers, maths, movement, recurrent, resize  # noqa: F401
from qnn.formats.tflite_import.reader import read_tflite

__all__ = ["read_tflite"]
