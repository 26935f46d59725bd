"""Activations, PReLU, Add, Sub and Mul, bit for bit against their documented formulas."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qnn import QTensor, ops
from tests.support.layers import VIEWS, assert_same, random_tensor
from tests.support.operators import (
    assert_near,
    centred,
    check_everywhere,
    from_steps,
    memory_order,
    outputs,
    plain,
    real,
    seeds,
    shapes,
    tensors,
)

pytestmark = pytest.mark.usefixtures("threaded")
OUTPUT = {"output_scale": 0.05, "output_zero_point": 100}
SLOPE = float(np.float32(0.1))
ACTIVATIONS = {
    "ReLU": ((), lambda x: max(x, 0)),
    "ReLU6": ((), lambda x: min(max(x, 0), 6)),
    "Clamp": ((-1, 2.5), lambda x: min(max(x, -1), 2.5)),
    "Requantize": ((), lambda x: x),
    "LeakyReLU": ((0.1,), lambda x: x if x > 0 else SLOPE * x),
    "ELU": ((2,), lambda x: x if x > 0 else 2 * math.expm1(x)),
    "GELU": ((), lambda x: x * math.erfc(-x / math.sqrt(2)) / 2),
    "Sigmoid": ((), lambda x: 1 / (1 + math.exp(-x))),
    "Tanh": ((), math.tanh),
    "Hardsigmoid": ((), lambda x: min(max(x + 3, 0), 6) / 6),
    "Hardswish": ((), lambda x: x * min(max(x + 3, 0), 6) / 6),
    "SiLU": ((), lambda x: x / (1 + math.exp(-x))),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
@settings(max_examples=settings().max_examples // 5)
@given(x=tensors(), output=outputs(0.02))
def test_activation_is_its_function_in_float64(name, x, output):
    arguments, function = ACTIVATIONS[name]
    distinct, where = np.unique(real(x), return_inverse=True)
    exact = np.array([function(value) for value in distinct], float)[where].reshape(x.shape)
    expected = from_steps(exact / output["output_scale"], **output)
    check_everywhere(lambda: getattr(ops, name)(*arguments, **output), [x], expected)


@pytest.mark.parametrize("shape", [(2, 9, 5), (2, 4, 3, 17), (2, 3, 4, 5, 6)])
@pytest.mark.parametrize("view", ["contiguous", "channels first", "fortran"])
def test_results_keep_the_memory_order_without_a_copy(shape, view, planned_kernels):
    x = random_tensor(np.random.default_rng(0), shape)
    moved = QTensor(VIEWS[view](x.values), x.scale, x.zero_point)
    unary = [getattr(ops, name)(*given, **OUTPUT) for name, (given, _) in ACTIVATIONS.items()]
    binary = [ops.Add(**OUTPUT), ops.Sub(**OUTPUT), ops.Mul(**OUTPUT)]
    for op in [*unary, *binary, ops.PReLU(np.linspace(-1, 1, shape[-1]), **OUTPUT)]:
        planned_kernels.clear()
        result = op(*[moved] * op.arity)
        assert len(planned_kernels) == 1
        assert memory_order(result.values) == memory_order(moved.values)
        assert_same(result, op(*[x] * op.arity))


def test_relu_of_int8_with_zero_point_0_is_not_dropped(isa):
    assert ops.ReLU()(plain([-5, 5], dtype=np.int8)).values.tolist() == [0, 5]


@st.composite
def broadcast_pairs(draw):
    shape = draw(shapes(largest=7))
    smaller = tuple(size if draw(st.booleans()) else 1 for size in shape)
    smaller = draw(st.sampled_from([shape, smaller, smaller, smaller[1:], shape[-1:]]))
    other = tuple(size if draw(st.integers(0, 7)) else 1 for size in shape)
    return draw(st.permutations([draw(tensors(other)), draw(tensors(smaller))]))


def added(a, b, sign, output):
    """The fixed point of docs/guarantees.md."""
    ratios = np.array([a.scale, sign * b.scale]) / output["output_scale"]
    exponent = math.frexp(np.abs(ratios).max() * (1 + 2**-15))[1]
    shift = min(15 - exponent, 22) if exponent <= 5 else 50 - exponent
    first, second = np.rint(ratios * 2.0**shift).astype(np.int64)
    total = centred(a) * first + centred(b) * second
    return from_steps((total + (1 << shift - 1)) >> shift, **output)


@given(broadcast_pairs(), outputs(0.1) | outputs(1e-4) | outputs(100), st.sampled_from([1, -1]))
def test_add_and_sub(pair, output, sign):
    kind = ops.Add if sign > 0 else ops.Sub
    result = check_everywhere(lambda: kind(**output), pair, added(*pair, sign, output))
    assert_near(result, real(pair[0]) + sign * real(pair[1]), 0.75)


def multiplied(a, b, output):
    multiplier = np.float32(a.scale * b.scale / output["output_scale"])
    return from_steps(np.float32(centred(a) * centred(b)) * multiplier, **output)


@given(broadcast_pairs(), outputs(0.3) | outputs(1e-12))
def test_mul(pair, output):
    result = check_everywhere(lambda: ops.Mul(**output), pair, multiplied(*pair, output))
    assert_near(result, real(pair[0]) * real(pair[1]))


def test_all_pairs_of_bytes():
    grid = np.indices((256, 256), np.uint8)
    a, b = QTensor(grid[0], 0.04, 120), QTensor(grid[1], 0.09, 7)
    output = {"output_scale": float(np.float32(0.1)), "output_zero_point": 30, "output_dtype": "u1"}
    result = check_everywhere(lambda: ops.Add(**output), [a, b], added(a, b, 1, output))
    assert_near(result, real(a) + real(b), 0.52)
    check_everywhere(lambda: ops.Mul(**output), [a, b], multiplied(a, b, output))


@pytest.mark.parametrize("channels", [3, 16, 67, 2100])
@pytest.mark.parametrize("view", ["contiguous", "channels first"])
def test_a_gate_for_each_channel_is_never_spread_out(channels, view, planned_kernels):
    rng = np.random.default_rng(channels)
    x = QTensor(VIEWS[view](random_tensor(rng, (2, 6000 // channels, 3, channels)).values), 0.1, 9)
    gate = random_tensor(rng, (2, 1, 1, channels), scale=2**-7)
    output = {"output_scale": 0.25, "output_zero_point": 128, "output_dtype": "uint8"}
    assert_same(ops.Mul(**output)(gate, x), multiplied(gate, x, output))
    assert planned_kernels == ["mul"]
    check_everywhere(lambda: ops.Mul(**output), [x, gate], multiplied(x, gate, output))


@pytest.mark.parametrize("kind", [ops.Add, ops.Sub, ops.Mul])
def test_fused_activation_clamps_the_result(kind, isa):
    a, b = (random_tensor(np.random.default_rng(seed), (999,)) for seed in (1, 2))
    expected = ops.ReLU6()(kind(**OUTPUT)(a, b))
    assert_same(kind(**OUTPUT, activation="relu6")(a, b), expected)
    assert {100, 220} <= set(expected.values.tolist())


@pytest.mark.parametrize("kind", [ops.Add, ops.Mul])
def test_in_place_with_a_broadcast_operand(kind, isa):
    rng = np.random.default_rng(0)
    x, row = random_tensor(rng, (50, 7)), random_tensor(rng, (7,))
    expected = kind(**OUTPUT)(x, row)
    assert_same(kind(**OUTPUT)(row, x, out=x.values), expected)


@given(tensors(), outputs(), seeds, st.sampled_from(["one", "channels", "first axis", "all"]))
def test_prelu(x, output, seed, kind):
    first = (x.shape[0], *[1] * (x.ndim - 1))
    shape = {"one": (), "channels": x.shape[-1:], "first axis": first, "all": x.shape}[kind]
    weight = np.float32(np.random.default_rng(seed).normal(0, 0.5, shape))
    slopes = np.where(centred(x) < 0, weight, 1).astype(np.float64)
    multipliers = np.float32(slopes * (x.scale / output["output_scale"]))
    expected = from_steps(np.float32(centred(x)) * multipliers, **output)
    result = check_everywhere(lambda: ops.PReLU(weight, **output), [x], expected)
    assert_near(result, real(x) * slopes)


def test_prelu_takes_a_quantized_weight():
    prelu = ops.PReLU(plain([1, 2], 0.25), output_scale=1, output_zero_point=10)
    assert prelu(plain([[2, 2], [14, 14]], 1, 10)).values.tolist() == [[8, 6], [14, 14]]


def test_empty_inputs():
    x = plain(np.zeros((0, 4, 3)))
    for op in (ops.Tanh(**OUTPUT), ops.PReLU([1, 2, 3], **OUTPUT)):
        assert op(x).shape == (0, 4, 3)
    assert ops.Mul(**OUTPUT)(x, plain([1, 2, 3])).shape == (0, 4, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.Clamp(2, 1), ValueError, "min must not exceed max"),
        (lambda: ops.LeakyReLU("steep"), TypeError, "negative_slope"),
        (lambda: ops.ELU(math.nan, **OUTPUT), ValueError, "alpha"),
        (lambda: ops.GELU("fast", **OUTPUT), ValueError, "approximate"),
        (lambda: ops.Mul(output_scale=0, output_zero_point=0), ValueError, "output_scale"),
        (lambda: ops.Mul(**OUTPUT)(plain([1, 2]), plain([1, 2, 3])), ValueError, "broadcast"),
        (lambda: ops.PReLU([math.inf], **OUTPUT), ValueError, "finite"),
        (lambda: ops.PReLU([1, 2], **OUTPUT)(plain([1, 2, 3])), ValueError, "last axis"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
