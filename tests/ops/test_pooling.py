"""Pools against a loop over their windows."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qnn import ops
from tests.support.layers import random_tensor
from tests.support.operators import (
    assert_near,
    centred,
    channel_counts,
    check_everywhere,
    from_steps,
    output_like,
    outputs,
    plain,
    real,
    shapes,
    tensors,
)

pytestmark = pytest.mark.usefixtures("threaded")
maybe_outputs = st.just({}) | outputs()


def windows(size, kernel, stride, padding, dilation, ceil_mode):
    """Yield each window's pixels, and how many of its taps lie within the padded input."""
    before, after = padding
    reach = (kernel - 1) * dilation + 1
    for start in itertools.count(-before, stride):
        fits = start + reach <= size + after
        if not fits and not (ceil_mode and start < size and start + reach - stride < size + after):
            return
        taps = range(start, start + reach, dilation)
        yield [tap for tap in taps if 0 <= tap < size], sum(tap < size + after for tap in taps)


def pooled(values, windows_by_axis, reduce):
    """Apply `reduce(pixels, padded count)` to each window, whose pixels are (n, count, c)."""
    results = []
    for window in itertools.product(*windows_by_axis):
        pixels = values[(slice(None), *np.ix_(*(np.intp(taps) for taps, _ in window)))]
        pixels = pixels.reshape(len(values), -1, values.shape[-1])
        results.append(reduce(pixels, np.prod([count for _, count in window])))
    return np.stack(results, 1).reshape(len(values), *map(len, windows_by_axis), -1)


@st.composite
def sliding(draw, dilated):
    """Draw an input, a pool's arguments and its windows."""
    ceil_mode, axes = draw(st.booleans()), []
    square = draw(st.sampled_from([None, 2, 3]))
    for _ in range(draw(st.sampled_from([2, 2, 1]))):
        kernel = square or draw(st.integers(1, 5))
        dilation = draw(st.integers(1, 2)) if dilated else 1
        padding = (draw(st.integers(0, kernel - 1)), draw(st.integers(0, kernel - 1)))
        size = max((kernel - 1) * dilation + 1 - sum(padding), 1) + draw(st.integers(0, 12))
        axes.append((size, kernel, draw(st.integers(1, 3)), padding, dilation))
    sizes, kernel, stride, padding, dilation = zip(*axes, strict=True)
    x = draw(tensors((draw(st.integers(1, 2)), *sizes, draw(channel_counts))))
    arguments = {
        "kernel_size": kernel,
        "stride": stride,
        "padding": padding,
        "ceil_mode": ceil_mode,
    }
    arguments |= {"dilation": dilation} if dilated else {}
    return x, arguments, [list(windows(*axis, ceil_mode)) for axis in axes]


@given(sliding(dilated=True))
def test_max_pool(case):
    x, arguments, axes = case
    lowest = np.iinfo(x.dtype).min
    values = pooled(x.values, axes, lambda pixels, _: pixels.max(1, initial=lowest))
    kind = ops.MaxPool1d if x.ndim == 3 else ops.MaxPool2d
    check_everywhere(lambda: kind(**arguments), [x], plain(values, x.scale, x.zero_point, x.dtype))


def check_average(create, x, axes, output, counts_padding=False):
    output = output or output_like(x)
    ratio = np.float32(x.scale / output["output_scale"])

    def divisor(pixels, padded):
        return np.float32(padded if counts_padding else pixels.shape[1])

    steps = pooled(centred(x), axes, lambda p, n: np.float32(p.sum(1)) * (ratio / divisor(p, n)))
    result = check_everywhere(create, [x], from_steps(steps, **output))
    assert_near(result, pooled(real(x), axes, lambda p, n: p.sum(1) / divisor(p, n)))


@given(sliding(dilated=False), st.booleans(), maybe_outputs)
def test_average_pool(case, counts_padding, output):
    x, arguments, axes = case
    kind = ops.AvgPool1d if x.ndim == 3 else ops.AvgPool2d
    arguments |= {"count_include_pad": counts_padding, **output}
    check_average(lambda: kind(**arguments), x, axes, output, counts_padding)


@given(tensors(shapes((3, 4), largest=11)), st.data(), maybe_outputs)
def test_adaptive_average_pool(x, data, output):
    sizes = [data.draw(st.none() | st.integers(1, 8)) for _ in x.shape[1:-1]]
    axes = []
    for size, wanted in zip(x.shape[1:-1], sizes, strict=True):
        count = wanted or size
        axes.append(
            [(range(i * size // count, -(-(i + 1) * size // count)), 0) for i in range(count)]
        )
    kind = ops.AdaptiveAvgPool1d if x.ndim == 3 else ops.AdaptiveAvgPool2d
    check_average(lambda: kind(sizes, **output), x, axes, output)


@given(tensors(shapes((3, 4, 5), largest=8)), maybe_outputs)
def test_global_average_pool(x, output):
    axes = [[(range(size), 0)] for size in x.shape[1:-1]]
    check_average(lambda: ops.GlobalAvgPool(keepdim=True, **output), x, axes, output)
    assert ops.GlobalAvgPool()(x).shape == (x.shape[0], x.shape[-1])


@pytest.mark.parametrize("channels", [1, 3, 16, 21, 32])
def test_average_of_long_rows_with_few_channels(channels):
    x = random_tensor(np.random.default_rng(0), (1, 4, 171, channels))
    axes = [[(range(2), 0), (range(2, 4), 0)], [(range(86), 0), (range(85, 171), 0)]]
    output = {"output_scale": 2**-7, "output_zero_point": 100, "output_dtype": "uint8"}
    check_average(lambda: ops.AdaptiveAvgPool2d(2, **output), x, axes, output)


def along_a_line(pool, values):
    return pool(plain(np.reshape(values, (1, -1, 1)))).values.ravel().tolist()


def test_ceil_mode(isa):
    assert along_a_line(ops.AvgPool1d(4, 4, ceil_mode=True), [10, 20]) == [15]
    assert along_a_line(ops.MaxPool1d(1, 2, ceil_mode=True), [1, 2, 3, 4]) == [1, 3]
    assert along_a_line(ops.AvgPool1d(3, 2, 1, ceil_mode=True), [12] * 4) == [8, 12, 6]


def test_same_padding_puts_the_odd_one_after():
    assert along_a_line(ops.MaxPool1d(2, 1, "same"), [4, 3, 2, 1]) == [4, 3, 2, 1]


def test_padding_never_wins_a_max(isa):
    x = plain(np.full((1, 2, 2, 1), -100), 1, 50, np.int8)
    assert (ops.MaxPool2d(3, 1, 1)(x).values == -100).all()


def test_padding_counts_by_default(isa):
    x = plain(np.full((1, 2, 2, 1), 136), 1, 100)
    assert (ops.AvgPool2d(3, 1, 1)(x).values == 116).all()
    assert (ops.AvgPool2d(3, 1, 1, count_include_pad=False)(x).values == 136).all()


@pytest.mark.parametrize("size", [17, 513])
def test_large_sums_do_not_wrap(size, isa):
    assert ops.GlobalAvgPool()(plain(np.full((1, size, size, 2), 255))).values.tolist() == [
        [255] * 2
    ]


def test_a_sum_beyond_int32():
    x = ops.GlobalAvgPool()(plain(np.broadcast_to(np.uint8(255), (1, 3000, 3000, 1))))
    assert x.values.tolist() == [[255]]


def test_empty_batch():
    assert ops.MaxPool2d(2)(plain(np.zeros((0, 4, 6, 3)))).shape == (0, 2, 3, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.MaxPool2d(0), "kernel_size"),
        (lambda: ops.AvgPool2d(2, (1, 2, 3)), "stride"),
        (lambda: ops.MaxPool2d(2, padding="full"), "padding"),
        (lambda: ops.MaxPool2d(3)(plain(np.zeros((1, 2, 2, 1)))), "window of 3 does not fit"),
        (lambda: ops.MaxPool2d(2)(plain(np.zeros((4, 4, 1)))), "4 dimensions"),
        (lambda: ops.GlobalAvgPool()(plain(np.zeros((1, 0, 3)))), "no pixels"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
