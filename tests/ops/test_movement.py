"""Concat, ChannelShuffle, Pad and Resize."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qnn
from qnn import QTensor, ops
from tests.support.layers import VIEWS, assert_same, random_tensor
from tests.support.operators import (
    assert_near,
    channel_counts,
    check_everywhere,
    from_steps,
    memory_order,
    output_like,
    outputs,
    plain,
    real,
    shapes,
    tensors,
)

pytestmark = pytest.mark.usefixtures("threaded")


def like(x, values):
    return QTensor(np.ascontiguousarray(values), x.scale, x.zero_point)


def requantized(x, output):
    return from_steps(np.float32(real(x)) / np.float32(output["output_scale"]), **output)


@given(shapes(), st.lists(channel_counts, min_size=1, max_size=4), outputs(), st.data())
def test_concat(shape, lengths, output, data):
    axis = data.draw(st.integers(0, len(shape) - 1))
    parts = [data.draw(tensors((*shape[:axis], n, *shape[axis + 1 :]))) for n in lengths]
    if data.draw(st.booleans()):
        output = output_like(parts[0])
    converted = [requantized(x, output) for x in parts]
    expected = like(converted[0], np.concatenate([x.values for x in converted], axis))
    check_everywhere(lambda: ops.Concat(axis - len(shape), **output), parts, expected)
    assert_same(ops.Concat(axis=axis)(*converted), expected)


def test_concat_rescales_each_input(isa):
    concat = ops.Concat(output_scale=0.5, output_zero_point=0)
    assert concat(plain([10], 0.1), plain([10], 1)).values.tolist() == [2, 20]


def test_concat_with_an_empty_input():
    assert ops.Concat()(plain([]), plain([1, 2]), plain([])).values.tolist() == [1, 2]


@given(shapes(), st.sampled_from([2, 3, 4, 5, 6, 8, 1]), st.data())
def test_channel_shuffle(shape, groups, data):
    x = data.draw(tensors((*shape[:-1], groups * shape[-1])))
    source = np.arange(x.shape[-1]).reshape(groups, -1).T.ravel()
    check_everywhere(lambda: ops.ChannelShuffle(groups), [x], like(x, x.values[..., source]))


@pytest.mark.parametrize(
    ("mode", "numpy_mode"),
    [("constant", "constant"), ("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")],
)
@settings(max_examples=settings().max_examples // 2)
@given(x=tensors(), value=st.sampled_from([0, 1.5, -np.inf]), data=st.data())
def test_pad(mode, numpy_mode, x, value, data):
    limits = [{"reflect": size - 1, "circular": size}.get(mode, 3) for size in x.shape]
    widths = [data.draw(st.tuples(*[st.integers(0, min(limit, 3))] * 2)) for limit in limits]
    fill = from_steps(np.float32(value) / np.float32(x.scale), **output_like(x)).values
    options = {"constant_values": fill} if mode == "constant" else {}
    expected = like(x, np.pad(x.values, widths, numpy_mode, **options))
    check_everywhere(lambda: ops.Pad(widths, value, mode), [x], expected)


@pytest.mark.parametrize(
    ("padding", "shape", "expected"),
    [
        (1, (1, 2, 3, 4), (1, 4, 5, 4)),
        ((1, 2), (1, 2, 3, 4), (1, 4, 7, 4)),
        (((0, 1), (2, 3)), (1, 2, 3, 4), (1, 3, 8, 4)),
        ((1, 2), (1, 2, 3), (1, 5, 3)),
        (1, (0, 2, 3), (0, 4, 3)),
        (1, (1, 0, 3), (1, 2, 3)),
    ],
)
def test_padding_names_the_spatial_axes(padding, shape, expected):
    padded = ops.Pad(padding)(plain(np.full(shape, 7), 1, 7))
    assert_same(padded, plain(np.full(expected, 7), 1, 7))


@pytest.mark.parametrize(("value", "expected"), [(0, 5), (1, 13)])
def test_pad_before_a_convolution(value, expected):
    padded = ops.Pad(1, value)(plain([[[[0]]]], 1, -5, np.int8))
    conv = ops.Conv2d(plain(np.ones((1, 3, 3, 1))), output_scale=1, output_zero_point=0)
    assert conv(padded).values.item() == expected


def test_channels_first_stays_channels_first():
    values = VIEWS["channels first"](random_tensor(np.random.default_rng(0), (2, 3, 4, 6)).values)
    x = QTensor(values, 1, 0)
    for y in (ops.Pad(1)(x), ops.Pad(1, mode="reflect")(x), ops.Concat()(x, x), ops.Softmax(2)(x)):
        assert memory_order(y.values)[:2] == memory_order(values)[:2]


images = tensors(shapes((4, 4, 3), largest=9))


@given(images, st.sampled_from(["nearest", "nearest-exact"]), st.just({}) | outputs(), st.data())
def test_nearest(x, mode, output, data):
    sizes = [data.draw(st.integers(1, 20)) for _ in x.shape[1:-1]]
    values = x.values
    for axis, count in enumerate(sizes, 1):
        doubled = 2 * np.arange(count) + (mode == "nearest-exact")
        values = values.take(doubled * x.shape[axis] // (2 * count), axis)
    expected = requantized(like(x, values), output or output_like(x))
    check_everywhere(lambda: ops.Resize(sizes, mode=mode, **output), [x], expected)


@given(images, st.booleans(), st.just({}) | outputs(), st.data())
def test_bilinear(x, align_corners, output, data):
    sizes = [data.draw(st.integers(1, 20)) for _ in x.shape[1:-1]]
    fixed, exact = 128 * (x.values.astype(np.int64) - x.zero_point), real(x)
    for axis, count in reversed(list(enumerate(sizes, 1))):
        size, index = x.shape[axis], np.arange(count)
        if align_corners:
            position = np.float32(index * (size - 1) / max(count - 1, 1))
        else:
            position = (np.float32((index + 0.5) / (count / size)) - 0.5).clip(0, size - 1)
        along = (-1, *[1] * (x.ndim - axis - 1))
        first, weight = np.divmod(np.rint(position * 2**15).astype(int), 2**15)
        low, high = (fixed.take(each, axis, mode="clip") for each in (first, first + 1))
        fixed = low + (((high - low) * weight.reshape(along) + 2**14) >> 15)
        low, high = (exact.take(each, axis, mode="clip") for each in (first, first + 1))
        exact = low + (high - low) * (position - first).reshape(along)
    given = output or output_like(x)
    ratio = np.float32(x.scale / given["output_scale"])
    expected = from_steps(np.float32(fixed) * (ratio / 128), **given)
    options = {"mode": "bilinear", "align_corners": align_corners, **output}
    result = check_everywhere(lambda: ops.Resize(sizes, **options), [x], expected)
    assert_near(result, exact, 0.5 + ratio / 64)


@pytest.mark.torch
@pytest.mark.parametrize("target", [{"size": (7, 16)}, {"scale_factor": 2}, {"scale_factor": 0.7}])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mode": "nearest-exact"},
        {"mode": "bilinear"},
        {"mode": "bilinear", "align_corners": True},
    ],
)
def test_resize_means_what_upsample_does(target, options):
    torch = pytest.importorskip("torch")
    x = random_tensor(np.random.default_rng(0), (2, 10, 11, 3))
    image = torch.from_numpy(x.dequantize()).permute(0, 3, 1, 2)
    expected = torch.nn.Upsample(**target, **options)(image).permute(0, 2, 3, 1).numpy()
    assert_near(ops.Resize(**target, **options)(x), expected, 0.52)


IMAGE = qnn.quantize(np.zeros((1, 2, 2, 3)), 1, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.Concat()(plain([1], 1), plain([1], 2)), "needs output_scale"),
        (lambda: ops.Concat(0)(plain([[1]]), plain([[1, 2]])), "only along axis 0"),
        (lambda: ops.Concat(4)(IMAGE), "dim of Concat is 4"),
        (lambda: ops.ChannelShuffle(2)(IMAGE), "must divide"),
        (lambda: ops.Pad(-1), "padding"),
        (lambda: ops.Pad((1, 1, 1, 1))(IMAGE), "2 entries"),
        (lambda: ops.Pad(1)(plain([1])), "a pair for each"),
        (lambda: ops.Pad(1, mode="mirror"), "mode"),
        (lambda: ops.Pad(2, mode="reflect")(IMAGE), "too small"),
        (lambda: ops.Resize(), "either size or scale_factor"),
        (lambda: ops.Resize(2, mode="bicubic"), "mode"),
        (lambda: ops.Resize(2, align_corners=True), "align_corners"),
        (lambda: ops.Resize(scale_factor=-1), "scale_factor"),
        (lambda: ops.Resize(scale_factor=0.1)(IMAGE), "no pixel"),
        (lambda: ops.Resize((1, 2, 3))(IMAGE), "2 entries"),
        (lambda: ops.Resize(2**30)(IMAGE), "limit"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
