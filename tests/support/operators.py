"""Strategies and checks that the tests of the operators without weights share."""

from unittest import mock

import numpy as np
from hypothesis import strategies as st

import qnn
from qnn import QTensor
from qnn.runtime import settings
from tests.support.layers import VIEWS, assert_same, dtypes, random_bytes

seeds = st.integers(0, 2**16)
views = st.just("contiguous") | st.sampled_from(list(VIEWS))
# On both sides of every vector width, and as few as an image has.
channel_counts = st.sampled_from([1, 2, 3, 5, 8, 15, 16, 17, 21, 24, 32, 33, 58, 64, 65, 130])


@st.composite
def shapes(draw, ranks=(1, 2, 3, 4, 5), largest=5):
    leading = [draw(st.integers(1, largest)) for _ in range(draw(st.sampled_from(ranks)) - 1)]
    return (*leading, draw(channel_counts))


@st.composite
def tensors(draw, shape=None):
    """Draw a QTensor of any dtype, quantization and memory layout."""
    shape = shape if isinstance(shape, tuple) else draw(shapes() if shape is None else shape)
    rng, dtype = np.random.default_rng(draw(seeds)), draw(dtypes)
    values = random_bytes(rng, shape, dtype, extreme=rng.random() < 0.15)
    values = VIEWS[draw(views)](values) if shape else values
    return QTensor(values, rng.uniform(0.01, 0.1), random_bytes(rng, (), dtype))


@st.composite
def outputs(draw, typical_scale=0.05):
    """Draw the keywords that say how an operator quantizes its result."""
    rng, dtype = np.random.default_rng(draw(seeds)), draw(dtypes)
    return {
        "output_scale": float(np.float32(typical_scale * 2 ** rng.uniform(-2, 2))),
        "output_zero_point": int(random_bytes(rng, (), dtype)),
        "output_dtype": dtype,
    }


def output_like(x):
    return {"output_scale": x.scale, "output_zero_point": x.zero_point, "output_dtype": x.dtype}


def centred(x):
    return x.values.astype(np.int64) - x.zero_point


def real(x):
    return centred(x) * np.float64(x.scale)


def from_steps(steps, output_scale, output_zero_point, output_dtype):
    """Round steps to even, add the zero point and saturate."""
    limits = np.iinfo(output_dtype)
    values = (np.rint(steps).astype(np.float64) + output_zero_point).clip(limits.min, limits.max)
    return QTensor(np.asarray(values, output_dtype), output_scale, output_zero_point)


def assert_near(found, exact, steps=0.51):
    """Compare with float64 results. Rounding alone costs half a step."""
    limits = np.iinfo(found.dtype)
    wanted = np.clip(exact / found.scale + found.zero_point, limits.min, limits.max)
    assert np.abs(found.values - wanted).max(initial=0) <= steps


def every_isa():
    """Make each instruction set the active one in turn, which costs less than a test for each."""
    for name in qnn.supported_isas():
        with mock.patch.object(settings, "active", settings.INSTRUCTION_SETS[name]):
            yield name


def check_everywhere(create, inputs, expected):
    """Run `create()` on every instruction set and on 1 to 4 threads, and return its result."""
    values = expected.values if isinstance(expected, QTensor) else expected
    qnn.set_num_threads(1)
    for _ in every_isa():
        op = create()
        assert_same(result := op(*inputs), expected)
    for threads in (2, 3, 4):
        qnn.set_num_threads(threads)
        # Every element starts wrong, so that a share that no thread takes is noticed.
        wrong = np.array(~values if values.dtype.kind in "iu" else values + 1)
        assert_same(op(*inputs, out=wrong), expected)
    return result


def memory_order(array):
    """Return the axes longer than 1, from outermost to innermost."""
    axes = [axis for axis in range(array.ndim) if array.shape[axis] > 1]
    return sorted(axes, key=lambda axis: -abs(array.strides[axis]))


def plain(values, scale=1.0, zero_point=0, dtype=np.uint8):
    return QTensor(np.array(values, dtype), scale, zero_point)
