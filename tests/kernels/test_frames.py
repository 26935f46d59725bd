"""Fitting frames: every instruction set gives the reference's bytes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qnn.kernels.resize.frames import FITS
from qnn.operations.frames import fit_frame
from tests.support.arrays import bytes_
from tests.support.single_nodes import resizer

VIEWS = [
    lambda x: x,
    lambda x: x[:, ::-1, 1:, ::-1],
    lambda x: x[:, :, ::-2],
    lambda x: np.concatenate([x, x[..., :1]], 3)[..., :-1],
    np.asfortranarray,
]


@given(
    size=st.tuples(st.integers(1, 20), st.integers(1, 20)),
    frames=st.lists(st.tuples(st.integers(1, 50), st.integers(2, 90)), min_size=2, max_size=2),
    fit=st.sampled_from(FITS),
    channels=st.sampled_from([1, 3, 4]),
    view=st.sampled_from(VIEWS),
)
@pytest.mark.usefixtures("threaded")
def test_every_cpu_gives_the_reference(isa, size, frames, fit, channels, view):
    model = resizer(size, fit, channels, fill=7)
    model.threads = 3
    assert model.exact
    for frame in frames:
        x = view(bytes_(2, *frame, channels))
        np.testing.assert_array_equal(model(x), fit_frame(x, size=size, fit=fit, fill=7))
