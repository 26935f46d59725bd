"""QTensor, quantize, dequantize and the choice of a scale."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qnn
from qnn import QTensor, ops
from qnn.tensor import choose_quantization
from tests.support.layers import assert_same
from tests.support.operators import (
    centred,
    check_everywhere,
    every_isa,
    from_steps,
    memory_order,
    outputs,
    seeds,
    shapes,
    tensors,
)

pytestmark = pytest.mark.usefixtures("threaded")


def off_by_a_byte(a):
    moved = np.empty(a.nbytes + 1, np.uint8)[1:].view(a.dtype).reshape(a.shape)
    moved[...] = a
    return moved


LAYOUTS = {
    "contiguous": lambda a: a,
    "fortran": np.asfortranarray,
    "last axis first": lambda a: np.moveaxis(np.moveaxis(a, -1, 0).copy(), 0, -1),
    "strided": lambda a: a.repeat(2, -1)[..., ::2],
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "unaligned": off_by_a_byte,
}
layouts = st.sampled_from(list(LAYOUTS.values()))


def awkward_floats(rng, shape):
    x = np.float32(rng.normal(0, 4, shape))
    special = rng.choice([np.nan, np.inf, -np.inf, 1e10, -1e10, 3e38, 1e-42, -0.0], shape)
    return np.where(rng.random(shape) < 0.1, np.float32(special), x)


def steps_of(x, scale):
    with np.errstate(over="ignore"):
        return np.where(np.isnan(x), np.float32(0), x / np.float32(scale))


@given(shapes(), seeds, layouts, outputs())
def test_quantize_per_tensor(shape, seed, layout, output):
    x = layout(awkward_floats(np.random.default_rng(seed), shape))
    expected = from_steps(steps_of(x, output["output_scale"]), **output)
    check_everywhere(lambda: ops.Quantize(**output), [x], expected)
    assert_same(q := qnn.quantize(x, *output.values()), expected)
    assert memory_order(q.values) == memory_order(x)


@given(tensors())
def test_dequantize_per_tensor(q):
    expected = np.float32(centred(q)) * np.float32(q.scale)
    check_everywhere(ops.Dequantize, [q], expected)
    assert_same(qnn.dequantize(q), expected)


@settings(max_examples=2 * settings().max_examples)
@given(
    dtype=st.sampled_from(["uint8", "int8", "int32"]),
    shape=shapes(largest=9, ranks=(1, 2, 3, 4)),
    seed=seeds,
    layout=layouts,
)
def test_per_channel_on_any_axis(dtype, shape, seed, layout):
    rng, limits = np.random.default_rng(seed), np.iinfo(dtype)
    x, axis = layout(awkward_floats(rng, shape)), int(rng.integers(-len(shape), len(shape)))
    along = [-1 if index == axis % len(shape) else 1 for index in range(len(shape))]
    scale = np.float32(rng.uniform(0.01, 0.1, shape[axis]) * (1e-7 if dtype == "int32" else 1))
    whole = rng.integers(limits.min, limits.max, shape[axis], endpoint=True)
    fraction = np.zeros(shape[axis], np.float32)
    if seed % 3 == 0:
        whole, fraction = 0 * whole, np.float32(rng.uniform(-50, 100, shape[axis]))
    zero_point = fraction if fraction.any() else whole
    scales, wholes, fractions = (each.reshape(along) for each in (scale, whole, fraction))
    rounded = np.rint(steps_of(x, scales) + fractions).astype(np.float64)
    values = (rounded + wholes).clip(limits.min, limits.max).astype(dtype)
    reals = (np.float32(values - wholes) - fractions) * scales
    for index, _ in enumerate(every_isa()):
        qnn.set_num_threads((index + seed) % 4 + 1)
        q = qnn.quantize(x, scale, zero_point, dtype, axis)
        assert_same(q.values, values)
        back = QTensor(layout(values), scale, zero_point, axis).dequantize()
        assert_same(back, reals)
        assert memory_order(q.values) == memory_order(back) == memory_order(x)


def test_int32_with_one_scale():
    q = qnn.quantize([0.25, 0.75, -1e30, 1e30, np.nan], 0.5, 2**24 + 1, np.int32)
    assert q.values.tolist() == [2**24 + 1, 2**24 + 3, -(2**31), 2**31 - 1, 2**24 + 1]
    assert q.dequantize()[:2].tolist() == [0, 1]


@pytest.mark.parametrize("order", ["C", "F"])
def test_scales_follow_their_axis_in_either_order(order, isa):
    q = QTensor(np.array([[[[2, 4], [6, 8]]]], np.int8, order=order), [0.5, 2], 0, axis=-1)
    assert q.dequantize().tolist() == [[[[1, 8], [3, 16]]]]
    assert q.transpose(0, 3, 1, 2).axis == 1
    assert_same(q.transpose(0, 3, 1, 2).dequantize(), q.dequantize().transpose(0, 3, 1, 2))


def test_extremes_at_every_position(isa):
    qnn.set_num_threads(1)
    extremes, results = np.float32([1e10, np.inf, -np.inf, np.nan]), np.uint8([255, 255, 0, 11])
    for length in range(1, 68):
        for shift in range(4):
            which = (np.arange(length) + shift) % 4
            assert_same(qnn.quantize(extremes[which], 1, 11).values, results[which])


def test_ties_go_to_even(isa):
    x = np.tile([0.5, 1.5, 2.5, -0.5, -1.5], 13)
    assert qnn.quantize(x, 1, 11).values.tolist() == [11, 13, 13, 11, 9] * 13
    assert qnn.quantize(x, np.ones(65), 11, axis=0).values.tolist() == [11, 13, 13, 11, 9] * 13


@pytest.mark.parametrize("scale", [0.1, 1 / 255, 0.3137, 7e-42, 1.2e36])
def test_floats_around_every_tie_round_as_their_quotients(scale, isa):
    """Vector kernels multiply by the reciprocal, but must notice where that rounds differently."""
    ties = np.float32((np.arange(-256, 256) + 0.5) * np.float32(scale))
    near = (
        ties.view(np.int32)[:, None] + np.int32([-999, -99, -9, *range(-4, 5), 9, 99, 999])
    ).view(np.float32)
    x = np.zeros((near.size, 64), np.float32)
    x[np.arange(near.size), np.arange(near.size) % 64] = near.ravel()
    for zero_point in (0, 255):
        expected = from_steps(steps_of(x, scale), scale, zero_point, np.uint8)
        assert np.array_equal(qnn.quantize(x, scale, zero_point).values, expected.values)


def test_a_loop_of_frames_plans_once_whatever_their_scales(planned_kernels, monkeypatch):
    monkeypatch.setattr(qnn.tensor._binder, "templates", [])
    for level in range(5):
        q = qnn.quantize(np.full((3, 7), level, np.float32), 0.5**level, 3 + level)
        assert q.dequantize().tolist() == [[level] * 7] * 3
    assert planned_kernels == ["quantize", "dequantize"]


def test_cached_plans_follow_every_parameter():
    x = np.float32([[10, 20]])
    for scale, zero_point, dtype in [(1, 0, "u1"), (1, 3, "u1"), (2, 3, "u1"), (2, 3, "i1")]:
        q = qnn.quantize(x, scale, zero_point, dtype)
        assert_same(q.values, (x / scale + zero_point).astype(dtype))
        assert_same(q.dequantize(), x)
    assert QTensor(np.uint8([200]), 1, 0).dequantize() == 200
    assert QTensor(np.int8([-56]), 1, 0).dequantize() == -56


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32"])
def test_scalars_and_empty_arrays(dtype):
    assert qnn.quantize(3.0, 0.5, 1, dtype).dequantize() == 3
    assert qnn.quantize(np.zeros((0, 3)), 1, 0, dtype).dequantize().shape == (0, 3)
    assert qnn.quantize(np.zeros((0, 2)), [1, 2], 0, dtype, 1).dequantize().shape == (0, 2)


@given(tensors())
def test_astype_and_pickle_keep_the_real_numbers(q):
    for other in (q.astype(np.int8), q.astype(np.uint8), pickle.loads(pickle.dumps(q))):
        assert_same(other.dequantize(), q.dequantize())


@pytest.mark.parametrize(
    ("bounds", "options", "expected"),
    [
        ((-1, 4.1), {}, (0.02, 50)),
        ((1, 2.55), {"dtype": np.int8}, (0.01, -128)),
        ((-2.55, -1), {}, (0.01, 255)),
        ((-2.54, 1), {"dtype": np.int8, "symmetric": True}, (0.02, 0)),
        ((0, 0), {}, (1, 0)),
    ],
)
def test_choose_quantization(bounds, options, expected):
    assert choose_quantization(*bounds, **options) == pytest.approx(expected)


@pytest.mark.parametrize("symmetric", [False, True])
def test_chosen_quantization_covers_each_channel(symmetric):
    x = np.float32(np.random.default_rng(0).normal(size=(5, 40)).T * [1e-42, 1e-3, 0, 1, 1e37]).T
    scale, zero_point = choose_quantization(x.min(1), x.max(1), symmetric=symmetric)
    error = np.abs(qnn.quantize(x, scale, zero_point, axis=0).dequantize() - x)
    assert (error.max(1) <= 0.501 * scale).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: QTensor(np.zeros(2), 1, 0), TypeError, "float64"),
        (lambda: qnn.quantize([1], 0.0, 0), ValueError, "scale"),
        (lambda: qnn.quantize([1], np.nan, 0), ValueError, "scale"),
        (lambda: qnn.quantize([1], 1e-50, 0), ValueError, "float32"),
        (lambda: qnn.quantize([1], 1, 256), ValueError, "0 to 255"),
        (lambda: qnn.quantize([1], 1, 0.5), ValueError, "integer"),
        (lambda: qnn.quantize([1], 1, 0, np.int16), TypeError, "int16"),
        (lambda: qnn.quantize([1, 2], [1, 2], 0), ValueError, "one number"),
        (lambda: qnn.quantize([1, 2], [1, 2, 3], 0, axis=0), ValueError, "2 numbers"),
        (lambda: qnn.quantize([1], 1, 0, axis=1), ValueError, "axis"),
        (lambda: qnn.quantize(["a"], 1, 0), TypeError, "real numbers"),
        (lambda: qnn.quantize(np.zeros((1,) * 13, np.float32), 1, 0), ValueError, "dimensions"),
        (lambda: qnn.dequantize(np.zeros(2)), TypeError, "QTensor"),
        (lambda: choose_quantization(2, 1), ValueError, "in order"),
        (lambda: choose_quantization(0, np.inf), ValueError, "finite"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
