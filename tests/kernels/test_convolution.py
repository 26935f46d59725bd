"""Convolutions and Linear, bit for bit against the reference."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qnn import ops
from tests.support import reference
from tests.support.layers import Numbers, numbers

pytestmark = pytest.mark.usefixtures("isa", "threaded")

CONVOLUTIONS = {1: ops.Conv1d, 2: ops.Conv2d, 3: ops.Conv3d}
TRANSPOSED = {1: ops.ConvTranspose1d, 2: ops.ConvTranspose2d, 3: ops.ConvTranspose3d}

few = st.integers(1, 9)
many = st.integers(1, 70) | st.sampled_from([16, 24, 32, 48, 64, 96, 127, 128, 144, 257, 320])
# (groups, inputs of a group, outputs of a group)
CHANNELS = {
    "dense": st.tuples(st.just(1), few | many, few | many),
    "grouped": st.tuples(st.integers(2, 8), st.integers(2, 20), st.integers(1, 36)),
    "depthwise": st.tuples(few | many, st.just(1), st.sampled_from([1, 1, 1, 2, 3])),
}


@st.composite
def windows(draw, rank):
    """Draw a kernel and its options. Real networks mostly have the same on every axis."""

    def per_axis(strategy):
        return draw(strategy.map(lambda n: (n,) * rank) | st.tuples(*[strategy] * rank))

    pair = st.integers(0, 2).map(lambda n: (n, n)) | st.tuples(*[st.integers(0, 4)] * 2)
    return per_axis(st.sampled_from([3, 1, 2] if rank == 3 else [3, 1, 3, 5, 2, 4, 7])), {
        "stride": per_axis(st.sampled_from([1, 2, 1, 2, 3, 4])),
        "dilation": per_axis(st.sampled_from([1, 1, 1, 2, 3])),
        "padding": per_axis(pair),
    }


def draw_shapes(data, kernel, smallest, kind):
    groups, inputs, outputs = data.draw(CHANNELS[kind], label="channels")
    work = np.prod(kernel) * groups * inputs * outputs
    # The reference sets the pace, so the more channels, the fewer pixels.
    room = min(int((2e6 / work) ** (1 / len(kernel))), {1: 150, 2: 24, 3: 7}[len(kernel)])
    sizes = [max(n, 1) + data.draw(st.integers(0, room), label="extra size") for n in smallest]
    batch = data.draw(st.sampled_from([1, 1, 2, 3]), label="batch")
    return (batch, *sizes, groups * inputs), (groups * outputs, *kernel, inputs), groups


def check_convolution(numbers, x_shape, weight_shape, **options):
    x, weight = numbers.operands(x_shape, weight_shape)
    sums = reference.convolution_sums(x, weight, **options)
    numbers.check(CONVOLUTIONS[x.ndim - 2], x, weight, sums, **options)


@pytest.mark.parametrize("kind", CHANNELS)
@given(rank=st.sampled_from([2, 2, 1, 3]), numbers=numbers, data=st.data())
def test_convolution(kind, rank, numbers, data):
    kernel, options = data.draw(windows(rank), label="window")
    reach = (np.array(kernel) - 1) * options["dilation"] + 1
    smallest = reach - np.sum(options["padding"], axis=1)
    x_shape, weight_shape, groups = draw_shapes(data, kernel, smallest, kind)
    check_convolution(numbers, x_shape, weight_shape, groups=groups, **options)


@given(st.sampled_from(list(CHANNELS)), st.sampled_from([2, 1, 3]), numbers, st.data())
def test_transposed_convolution(kind, rank, numbers, data):
    kernel, options = data.draw(windows(rank), label="window")
    extra = [
        data.draw(st.integers(0, step - 1), label="output padding") for step in options["stride"]
    ]
    reach = (np.array(kernel) - 1) * options["dilation"] + 1
    smallest = (np.sum(options["padding"], axis=1) - reach - extra) // options["stride"] + 2
    x_shape, weight_shape, groups = draw_shapes(data, kernel, smallest, kind)
    options = {**options, "groups": groups, "output_padding": extra}
    x, weight = numbers.operands(x_shape, weight_shape)
    sums = reference.transposed_sums(x, weight, **options)
    numbers.check(TRANSPOSED[rank], x, weight, sums, **options)


@given(
    st.lists(st.integers(1, 4), max_size=3) | st.tuples(st.integers(1, 70)),
    few | many | st.integers(300, 1100),
    few | many,
    numbers,
)
def test_linear(rows, inputs, outputs, numbers):
    x, weight = numbers.operands((*rows, inputs), (outputs, inputs))
    numbers.check(ops.Linear, x, weight, reference.linear_sums(x, weight))


@pytest.mark.parametrize("weights", ["symmetric", "bell off centre"])
@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "stride"),
    [
        pytest.param((1, 61, 67, 3), (32, 7, 7, 3), 2, id="stem"),
        pytest.param((1, 45, 47, 16), (40, 1, 1, 16), 1, id="many pixels"),
        pytest.param((1, 8, 7, 640), (450, 1, 1, 640), 1, id="weights beyond the cache"),
        pytest.param((2, 14, 14, 72), (72, 3, 3, 72), 2, id="strided"),
        pytest.param((1, 45, 40, 96), (96, 3, 3, 1), 1, id="depthwise"),
        pytest.param((1, 45, 40, 144), (144, 5, 5, 1), 2, id="strided depthwise"),
    ],
)
def test_layers_of_several_cache_blocks(x_shape, weight_shape, stride, weights):
    check_convolution(
        Numbers(weights=weights),
        x_shape,
        weight_shape,
        stride=(stride, stride),
        padding=[(weight_shape[1] // 2,) * 2] * 2,
        dilation=(1, 1),
        groups=x_shape[-1] // weight_shape[-1],
    )


def test_depthwise_on_images_smaller_than_the_kernel():
    options = {"stride": (2, 2), "padding": [(2, 2)] * 2, "dilation": (1, 1), "groups": 9}
    for height, width in itertools.product(range(1, 6), repeat=2):
        check_convolution(Numbers(), (1, height, width, 9), (9, 5, 5, 1), **options)
