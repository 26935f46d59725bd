"""Another library's floating-point mode changes no byte, and is left as it was."""

import ctypes
import platform
import sys
from pathlib import Path

import numpy as np
import pytest

import qnn
from tests.support.arrays import floats

TOWARDS_ZERO = {"x86_64": 0xC00, "aarch64": 0xC00000}.get(platform.machine())


@pytest.mark.skipif(sys.platform != "linux" or not TOWARDS_ZERO, reason="needs glibc's constants")
@pytest.mark.usefixtures("threaded")
@pytest.mark.parametrize("threads", [1, 3])
def test_the_rounding_mode_is_set_for_a_call_and_restored(threads):
    path, x = Path(__file__).parents[1] / "data/x86/encoder.qnn", floats(2, 62, 58, 3)
    expected, libm = qnn.load(path)(x), ctypes.CDLL("libm.so.6")
    libm.fesetround(TOWARDS_ZERO)
    try:
        found, mode = qnn.load(path, threads)(x), libm.fegetround()
    finally:
        libm.fesetround(0)
    assert mode == TOWARDS_ZERO
    np.testing.assert_array_equal(found, expected)
