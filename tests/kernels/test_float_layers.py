"""Float layers: the same bytes everywhere, within the error that docs/guarantees.md states."""

import itertools
import math

import numpy as np
import pytest

from qnn.kernels.convolution.floating import FloatFilter
from qnn.kernels.convolution.geometry import Geometry
from qnn.kernels.matrix.floating import Ending, emit_product
from qnn.kernels.recurrent.recurrent import CellFunctions, Recurrent
from qnn.operations import recurrent
from qnn.runtime import settings
from tests.support.emitted import run_emitted

ROUNDING, TINIEST = 2.0**-24, 2.0**-149
NAN_BITS = 0x7FC00000


def floats(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def with_specials(rng, x):
    """Put in a NaN with a sign and a payload, both infinities, and -0."""
    specials = np.array([0xFFC12345, 0x7F800000, 0xFF800000, 1 << 31], np.uint32).view(np.float32)
    x.flat[rng.integers(x.size, size=len(specials))] = specials
    return x


@pytest.fixture
def everywhere(isa, threaded, monkeypatch):
    """Return the results of an emit function, after checking that all ways to run it agree."""

    def run(emit, *arrays):
        results, steps = run_emitted(emit, *arrays)
        others = [run_emitted(emit, *arrays, threads=threads)[0] for threads in (2, 3, 4)]
        with monkeypatch.context() as patch:
            patch.setattr(settings, "active", settings.PORTABLE)
            others.append(run_emitted(emit, *arrays)[0])
        for other in others:
            assert [y.tobytes() for y in other] == [y.tobytes() for y in results]
        for y in results:
            assert (y[np.isnan(y)].view(np.uint32) == NAN_BITS).all()
        return results, steps

    return run


def assert_within(y, exact, bound):
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(y[~finite], exact[~finite])
    assert (np.abs(y[finite] - exact[finite]) <= np.broadcast_to(bound, y.shape)[finite]).all()


def exact_convolution(x, weight, bias, geometry, padding):
    x = np.pad(x.astype(float), [(0, 0), *padding, (0, 0)])
    axes = tuple(range(1, x.ndim - 1))
    windows = np.lib.stride_tricks.sliding_window_view(x, geometry.reach, axes)
    steps = (1, *geometry.stride, 1, *geometry.dilation)
    windows = windows[tuple(slice(None, None, step) for step in steps)]
    rows = windows.reshape(*windows.shape[: x.ndim - 1], geometry.groups, -1)
    filters = np.moveaxis(weight, -1, 1).reshape(geometry.groups, -1, rows.shape[-1])
    with np.errstate(invalid="ignore"):
        sums = np.einsum("...gk,gok->...go", rows, filters.astype(float))
    return sums.reshape(*rows.shape[:-2], -1) + bias


def convolving(weight, bias, geometry, padding, shape, bounds=(-math.inf, math.inf)):
    def emit(schedule, x):
        ending = Ending.of(np.zeros(len(weight)) if bias is None else bias, bounds)
        return FloatFilter(weight, geometry).emit_new(schedule, x, padding, shape[1:-1], ending)

    return emit


# The input, the weight, and the stride, dilation, groups and padding that all axes share.
LAYERS = {
    "one row": ((1, 700), (200, 700), 1, 1, 1, 0),
    "long sum": ((29, 1100), (21, 1100), 1, 1, 1, 0),
    "long taps": ((1, 9, 400), (5, 3, 400), 1, 2, 1, 0),
    "pointwise": ((2, 5, 7, 19), (121, 1, 1, 19), 1, 1, 1, 0),
    "first": ((2, 13, 11, 3), (40, 7, 7, 3), 2, 1, 1, 3),
    "skipped padding": ((2, 7, 7, 200), (9, 3, 3, 200), 2, 1, 1, 1),
    "dilated": ((2, 50, 13), (30, 5, 13), 1, 3, 1, 4),
    "grouped": ((2, 6, 6, 15), (21, 3, 2, 5), 1, 1, 3, 1),
    "volume": ((2, 4, 5, 6, 4), (7, 2, 3, 3, 4), 2, 1, 1, 1),
    "depthwise 3": ((2, 5, 27, 19), (19, 3, 3, 1), 1, 1, 19, 1),
    "depthwise 3 by 2": ((2, 6, 40, 33), (33, 3, 3, 1), 2, 1, 33, 1),
    "depthwise 5": ((2, 3, 21, 16), (16, 5, 5, 1), 1, 1, 16, 2),
    "depthwise 5 by 2": ((2, 5, 43, 5), (5, 5, 5, 1), 2, 1, 5, 2),
    "depthwise 7": ((2, 30, 6), (6, 7, 1), 1, 1, 6, 12),
    "depthwise dilated": ((2, 3, 4, 25, 3), (6, 2, 3, 4, 1), 1, 2, 3, 2),
    "depthwise 3, dilated": ((2, 5, 41, 17), (17, 3, 3, 1), 1, 3, 17, 4),
    "depthwise column": ((2, 20, 1, 9), (9, 3, 1, 1), 1, 1, 9, 0),
    "winograd": ((2, 9, 14, 21), (75, 3, 3, 21), 1, 1, 1, 1),
    "winograd unpadded": ((2, 30, 27, 16), (13, 3, 3, 16), 1, 1, 1, 0),
}


@pytest.mark.parametrize("values", ["ordinary", "special", "subnormal"])
@pytest.mark.parametrize("name", LAYERS)
def test_layer(everywhere, name, values):
    rng = np.random.default_rng(0)
    shape, weight_shape, stride, dilation, groups, pad = LAYERS[name]
    rank = len(shape) - 2
    geometry = Geometry(weight_shape[1:-1], (stride,) * rank, (dilation,) * rank, groups)
    x, weight, bias = floats(rng, *shape), floats(rng, *weight_shape), floats(rng, weight_shape[0])
    padding, bounds = ((pad, pad),) * rank, (-math.inf, math.inf)
    if values == "ordinary":
        bounds = (-2.0, 6.0)
    elif values == "special":
        x = with_specials(rng, x)
    else:
        x, bias = x[:1] * np.float32(1e-40), bias * np.float32(1e-40)
    exact = exact_convolution(x, weight, bias, geometry, padding).clip(*bounds)
    emit = convolving(weight, bias, geometry, padding, exact.shape, bounds)
    (y,), steps = everywhere(emit, x)
    assert run_emitted(emit, x[-1:])[0][0].tobytes() == y[-1:].tobytes()

    terms, sizes = weight[0].size, np.abs(np.nan_to_num(x, posinf=0, neginf=0))
    assert steps[-1][0].startswith("winograd") == name.startswith("winograd")
    if name.startswith("winograd"):
        total = float(sizes.max()) * np.abs(weight).sum((1, 2, 3), float) + np.abs(bias)
        assert_within(y, exact, 32 * (ROUNDING * total + terms * TINIEST))
    else:
        total = exact_convolution(sizes, np.abs(weight), np.abs(bias), geometry, padding)
        assert_within(y, exact, terms * (ROUNDING * total + TINIEST))


def test_a_sum_takes_its_inputs_in_order_with_one_rounding_each(everywhere):
    near_one = 1 + 2.0**-12  # its square needs 25 bits
    x = np.array([[near_one, 0, 0], [0, 2**24, -(2**24)]], np.float32)
    weight = np.array([[near_one, 1, 1]], np.float32)
    emit = convolving(weight, np.float32([-1]), Geometry((), (), ()), (), (2, 1))
    assert everywhere(emit, x)[0][0].tolist() == [[2.0**-11 + 2.0**-24], [-1]]
    emit = convolving(weight, np.float32([1]), Geometry((), (), ()), (), (2, 1))
    assert everywhere(emit, x)[0][0][1, 0] == 0


@pytest.mark.parametrize("columns", [1, 23, 48, 64, 150])
def test_every_height_of_tile(isa, columns):
    rng = np.random.default_rng(0)
    x, weight = (rng.integers(-9, 9, (n, 5)).astype(np.float32) for n in (20, columns))
    for rows in range(1, len(x) + 1):
        emit = convolving(weight, None, Geometry((), (), ()), (), (rows, columns))
        np.testing.assert_array_equal(run_emitted(emit, x[:rows])[0][0], x[:rows] @ weight.T)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 33, 128), (5, 0, 3), (70, 19, 75)])
@pytest.mark.parametrize("transposed", [False, True])
def test_product_of_two_activations(everywhere, rows, depth, columns, transposed):
    rng = np.random.default_rng(0)
    a, b = floats(rng, 2, 1, rows, depth), floats(rng, 3, depth, columns)
    bound = depth * ROUNDING * (np.abs(a) @ np.abs(b).astype(float))
    if depth:
        a, b = with_specials(rng, a) if rows > 1 else a, with_specials(rng, b)
    if transposed:
        a, b = a.mT.copy().mT, b.mT.copy().mT
    (y,), _ = everywhere(lambda schedule, a, b: emit_product(schedule, a, b, (2, 3)), a, b)
    with np.errstate(invalid="ignore"):
        assert_within(y, np.einsum("...ik,...kj->...ij", a.astype(float), b.astype(float)), bound)


CELLS = {
    "rnn": (recurrent.rnn, 1, {}),
    "lstm": (recurrent.lstm, 4, {}),
    "clipped lstm": (recurrent.lstm, 4, {"clip": 1.5, "cell_clip": 0.5}),
    "gru": (recurrent.gru, 3, {"clip": 2.0}),
    "gru that resets last": (recurrent.gru, 3, {"linear_before_reset": 1}),
}
SEQUENCES = [("forward", 1, 32), ("reverse", 3, 19), ("bidirectional", 27, 5)]


@pytest.mark.parametrize(("name", "layout"), list(itertools.product(CELLS, SEQUENCES)))
def test_recurrent_layer(everywhere, name, layout):
    rng, (reference, gates, attrs) = np.random.default_rng(0), CELLS[name]
    direction, batch, units = layout
    sides = 1 + (direction == "bidirectional")
    weights = [floats(rng, sides, gates * units, size) / 4 for size in (7, units)]
    weights.append(floats(rng, sides, 2 * gates * units))
    x, states = (
        floats(rng, 6, batch, 7),
        [floats(rng, sides, batch, units) for _ in range(1 + (gates == 4))],
    )
    lengths = rng.integers(batch == 1, 7, batch, np.int32)
    if batch > 8:
        x = with_specials(rng, x)

    def emit(schedule, x, lengths, hidden, cell=None):
        clips = CellFunctions(**{key: value for key, value in attrs.items() if "clip" in key})
        layer = Recurrent(*weights, direction, clips, attrs.get("linear_before_reset", 0))
        return list(layer.emit(schedule, x, lengths, hidden, cell))

    results, _ = everywhere(emit, x, lengths, *states)
    wide = [each.astype(float) for each in (x, *weights, *states)]
    with np.errstate(all="ignore"):
        expected = reference(*wide[:4], lengths, *wide[4:], direction=direction, **attrs)
    for y, exact in zip(results, expected, strict=True):
        assert_within(y, exact, 2e-6)
    alone, _ = run_emitted(emit, x[:, -1:], lengths[-1:], *(each[:, -1:] for each in states))
    assert alone[0].tobytes() == results[0][:, :, -1:].tobytes()
    with pytest.raises(ValueError, match="length is negative or beyond the input"):
        run_emitted(emit, x, lengths + 7, *states)
