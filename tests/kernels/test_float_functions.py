"""Element-wise operations: the errors that docs/arithmetic.md states, and one set of bytes."""

import itertools

import numpy as np
import pytest

from qnn.operations.dtypes import DTYPE_CODES
from tests.support.single_nodes import Fed, assert_same_bytes, in_float64, in_numpy, like_portable

F = np.float32
LIMITS = np.finfo(F)
SIZES = F(
    [0, 1e-45, 1e-40, LIMITS.tiny, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 88.7, 1e9, LIMITS.max, np.inf]
)
NANS = np.array([0x7FC00000, 0xFFC00001, 0x7F800001], np.uint32).view(F)
SPECIAL = np.concatenate([SIZES, -SIZES, NANS])
EVERY_KIND = np.concatenate(
    [
        SPECIAL,
        np.arange(0, 1 << 32, 400_009).astype(np.uint32).view(F),
        np.linspace(-90, 90, 4001, dtype=F),
        np.linspace(-5, 5, 4001, dtype=F),
    ]
)
INTEGERS = [np.uint8, np.int8, np.int32, np.int64]


def assert_within(found, exact, error):
    """Infinities and NaN must be in their places, and each NaN must be NumPy's."""
    with np.errstate(all="ignore"):
        rounded = exact.astype(F)
        wrong = ~((np.abs(found - exact) <= error) | (found == rounded))
    nan = np.isnan(exact)
    assert not (wrong & ~nan).any(), (found[wrong & ~nan], exact[wrong & ~nan])
    assert (found[nan].view(np.uint32) == 0x7FC00000).all()


def ulp(exact):
    return np.ldexp(1.0, np.frexp(np.maximum(np.abs(exact), LIMITS.tiny))[1] - 24)


@pytest.mark.parametrize(
    ("op", "ulps", "zero_below"),
    [
        ("Exp", 1.1, -86.99),
        ("Expm1", 1.6, None),
        ("Log", 1, None),
        ("Log1p", 1.6, None),
        ("Sin", 2.5, None),
        ("Cos", 2.5, None),
        ("Tan", 5.5, None),
        ("Atan", 2, None),
        ("Tanh", 3, None),
        ("Erf", 7, None),
        ("Sigmoid", 3, -88.72),
        ("Swish", 4, -88.72),
        ("Softplus", 2.5, -86.99),
        ("Mish", 5, -86.99),
        ("Elu", 1.6, None),
        ("Selu", 4, None),
        ("Celu", 1.6, None),
        ("Softsign", 1.5, None),
        *((op, 0.5, None) for op in ("Sqrt", "Reciprocal")),
        *((op, 0, None) for op in ("Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "Relu")),
    ],
)
def test_functions_are_within_their_stated_errors(isa, op, ulps, zero_below):
    x = Fed(EVERY_KIND)
    found, exact = like_portable(op, x), in_float64(op, x)
    if zero_below is not None:
        exact = np.where((x.array < zero_below) & ~np.isnan(exact), 0, exact)
    assert_within(found, exact, ulps * ulp(exact))


@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        ("Gelu", {}),
        ("Gelu", {"approximate": "tanh"}),
        ("HardSwish", {}),
        ("LeakyRelu", {"alpha": 0.1}),
        ("ThresholdedRelu", {"alpha": 0.5}),
    ],
)
def test_gates_are_within_a_share_of_their_input(isa, op, attrs):
    x = Fed(EVERY_KIND)
    with np.errstate(invalid="ignore"):
        error = 3e-7 * np.abs(x.array.astype(float)) + 2e-45
    assert_within(
        like_portable(op, x, **attrs), in_float64(op, x, **attrs), np.nan_to_num(error, posinf=0)
    )


def test_hard_sigmoid(isa):
    x, attrs = Fed(EVERY_KIND), {"alpha": 0.25, "beta": 0.375}
    exact = in_float64("HardSigmoid", x, **attrs)
    assert_within(like_portable("HardSigmoid", x, **attrs), exact, ulp(exact) / 2)


def test_pow_with_any_exponent(isa):
    rng = np.random.default_rng(0)
    quiet = SPECIAL[:-1]  # C's pow tells a signaling NaN from a quiet one
    x = np.concatenate([quiet, np.exp(rng.uniform(-9, 9, 200), dtype=F)])[:, None]
    y = np.concatenate([quiet, rng.uniform(-9, 9, 50).astype(F)])
    exact = in_float64("Pow", Fed(x), Fed(y))
    exact = np.where(np.abs(exact) < 1.7e-38, 0, exact)
    error = (3 + np.minimum(np.abs(y), 100)) * ulp(exact)
    assert_within(like_portable("Pow", Fed(x), Fed(y)), exact, np.nan_to_num(error, posinf=0))


@pytest.mark.parametrize(
    "exponent", [F(2), F(3), F(4), F(0.5), F(-0.5), F(-1), np.int64(-2), F(0.3)]
)
def test_pow_with_a_constant_exponent(isa, exponent):
    x = Fed(np.linspace(-9, 9, 1000, dtype=F))
    exact = in_float64("Pow", x, exponent)
    assert_within(like_portable("Pow", x, exponent), exact, 3 * ulp(exact))


COMPARISONS = ["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"]


def extremes(dtype):
    if dtype in (F, np.float16):
        with np.errstate(all="ignore"):
            return SPECIAL.astype(dtype)
    if dtype is np.bool_:
        return np.array([False, True])
    limits = np.iinfo(dtype)
    return np.array([limits.min, limits.max, -7, -2, -1, 0, 1, 2, 3, 100]).astype(dtype)


@pytest.mark.parametrize("dtype", [F, np.float16, *INTEGERS])
@pytest.mark.parametrize("op", ["Add", "Sub", "Mul", "Div", "Max", "Min", *COMPARISONS])
def test_arithmetic_and_comparisons_are_exact(isa, op, dtype):
    values = extremes(dtype)
    pairs = [
        (Fed(values[:, None]), Fed(values)),
        (Fed(values), values[5]),
        (values[4], Fed(values)),
    ]
    for pair in pairs:
        np.testing.assert_array_equal(like_portable(op, *pair), in_numpy(op, *pair), strict=True)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_other_operations_on_integers(dtype):
    x, low, high = Fed(extremes(dtype)), dtype(2), dtype(50)
    column = Fed(x.array[:, None])
    for op, inputs, attrs in [
        ("Mod", (column, x), {}),
        ("Mod", (column, x), {"fmod": 1}),
        ("Clip", (x, low, high), {}),
        ("Clip", (x, None, high), {}),
        *((op, (x,), {}) for op in ("Abs", "Neg", "Sign", "Relu")),
    ]:
        assert_same_bytes(like_portable(op, *inputs, **attrs), in_numpy(op, *inputs, **attrs))


def test_operations_of_several_inputs(isa):
    x, column = Fed(SPECIAL), Fed(SPECIAL[:, None])
    truth = extremes(np.bool_)
    for op, inputs, attrs in [
        ("PRelu", (column, x), {}),
        ("PRelu", (x, F([0.25])), {}),
        ("Clip", (x, F(-1), F(2)), {}),
        ("Clip", (x, F(2), F(-1)), {}),
        ("Clip", (x, Fed(np.array(-1, F))), {}),
        *((op, (x, column, F(2)), {}) for op in ("Sum", "Mean", "Max")),
        ("IsNaN", (x,), {}),
        ("IsInf", (x,), {}),
        ("IsInf", (x,), {"detect_negative": 0}),
        ("Not", (Fed(truth),), {}),
        *((op, (Fed(truth), Fed(truth[:, None])), {}) for op in ("And", "Or", "Xor", "Equal")),
    ]:
        found = like_portable(op, *inputs, **attrs)
        np.testing.assert_array_equal(found, in_numpy(op, *inputs, **attrs), op, strict=True)


@pytest.mark.parametrize("dtype", [F, np.float16, np.bool_, *INTEGERS])
def test_where_moves_any_type(isa, dtype):
    values = extremes(dtype)
    inputs = Fed(np.arange(3 * len(values)).reshape(3, -1) % 3 == 0), Fed(values), values[1]
    assert_same_bytes(like_portable("Where", *inputs), in_numpy("Where", *inputs))


def test_casts_between_all_types(isa):
    for source, target in itertools.permutations([F, np.float16, np.bool_, *INTEGERS], 2):
        x = extremes(source)
        if x.dtype.kind == "f" and target in INTEGERS:
            x = np.array([-0.9, 0, 0.9, 1.5, 2.5, 127.9, 3 if target is np.uint8 else -3.7], source)
        to = DTYPE_CODES[np.dtype(target)]
        found = like_portable("Cast", Fed(x), to=to)
        np.testing.assert_array_equal(found, in_numpy("Cast", Fed(x), to=to), strict=True)


def test_casts_of_what_is_no_integer_saturate():
    x = Fed(F([np.nan, np.inf, -np.inf, 1e19, -1e19]))
    assert like_portable("Cast", x, to=7).tolist() == [0, *[2**63 - 1, -(2**63)] * 2]


def test_float16_rounds_like_numpy_at_every_value_and_tie():
    halves = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    wide = like_portable("Cast", Fed(halves), to=1)
    np.testing.assert_array_equal(wide, in_numpy("Cast", Fed(halves), to=1))
    ties = (wide[:0x7BFF] + wide[1:0x7C00]) / 2
    near = np.concatenate(
        [ties, np.nextafter(ties, F(0)), np.nextafter(ties, F(1e9)), F([65519.99, 65520])]
    )
    x = Fed(np.concatenate([near, -near]))
    assert_same_bytes(like_portable("Cast", x, to=10), in_numpy("Cast", x, to=10))
