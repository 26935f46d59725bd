"""The two custom operators with which TensorFlow's speech models turn samples into features."""

import numpy as np

from qnn.arrays import check_shape, int64
from qnn.formats.tflite_import.builder import TFLiteBuilder, translates
from qnn.formats.tflite_import.schema import TFLiteOp

_LEAST_ENERGY = np.float32(1e-12)  # LiteRT's floor under the logarithm


@translates("AudioSpectrogram")
def spectrogram(b: TFLiteBuilder, op: TFLiteOp) -> None:
    """From (samples, channels) to (channels, frames, bins)."""
    size = int(op.custom("window_size"))
    spare = (1 << (size - 1).bit_length()) - size  # the transform's length is a power of two
    tail = int64([0, spare])
    window = b.add("Pad", b.add("HannWindow", int64(size)), tail)
    samples = b.add("Pad", b.real(op[0], (1, 0)), tail, "", int64([1]))
    spectrum = b.add("STFT", samples, int64(op.custom("stride")), window)
    norm = "ReduceSumSquare" if op.custom("magnitude_squared", 0) else "ReduceL2"
    b.finish(op, b.add(norm, spectrum, int64([-1]), keepdims=0))


@translates("Mfcc")
def cepstrum(b: TFLiteBuilder, op: TFLiteOp) -> None:
    """From a power spectrogram, through triangular mel bands, to their cosine transform."""
    limits = np.array([int(op.custom(f"{edge}_frequency_limit")) for edge in ("lower", "upper")])
    counts = [int(op.custom(f"{what}_count")) for what in ("dct_coefficient", "filterbank_channel")]
    coefficients, bands, bins = check_shape([*counts, op[0].size(-1)], "its filter bank")
    hertz_per_bin = b.constant(op[1]).item() / 2 / (bins - 1)
    mels = np.log1p(np.arange(bins) * hertz_per_bin / 700)
    lowest, highest = np.log1p(limits / 700)
    edges, width = np.linspace(lowest, highest, bands + 2, retstep=True)
    triangles = np.maximum(1 - np.abs(mels - edges[1:-1, None]) / width, 0)
    triangles[:, : int(1.5 + limits[0] / hertz_per_bin)] = 0
    angles = np.outer(np.arange(coefficients), np.arange(bands) + 0.5) * np.pi / bands
    cosines = np.sqrt(2 / bands) * np.cos(angles)
    energy = b.add("Linear", b.add("Sqrt", b.real(op[0])), triangles.astype(np.float32))
    logarithm = b.add("Log", b.add("Max", energy, _LEAST_ENERGY))
    b.finish(op, b.add("Linear", logarithm, cosines.astype(np.float32)))
