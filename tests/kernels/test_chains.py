"""Element-wise steps broadcast in any layout, and fusing them changes no byte."""

import numpy as np
import pytest

from qnn.kernels.output import Quantization
from qnn.kernels.reductions.lines import emit_softmax
from qnn.kernels.rows.arithmetic import emit_all, emit_binary
from qnn.kernels.rows.conversion import emit_dequantize, emit_quantize
from qnn.kernels.rows.maps import emit_cast, emit_floats, emit_where
from qnn.runtime.view import FLOAT32, INT64, UINT8
from tests.support.emitted import run_emitted
from tests.support.float_graphs import float_model

ARITHMETIC = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply}


def operand(rng, shape):
    """Return floats that broadcast to `shape`, perhaps permuted, cut or reversed in memory."""
    own = [size if rng.random() < 0.7 else 1 for size in shape]
    order, margin = (
        rng.permutation(len(own)) if rng.random() < 0.3 else range(len(own)),
        rng.choice([0, 0, 3]),
    )
    memory = rng.standard_normal([own[axis] + margin for axis in order], np.float32)
    x = memory.transpose(np.argsort(order))[tuple(map(slice, own))]
    return x[::-1] if rng.random() < 0.1 else x


def random_program(rng, inputs):
    steps = []
    for count in range(inputs, inputs + rng.integers(1, 16)):
        kind = rng.choice([*ARITHMETIC, *ARITHMETIC, "where", "truncate"])
        steps.append(
            (
                kind,
                count - 1 if rng.random() < 0.6 else rng.integers(count),
                *rng.integers(count, size=2),
            )
        )
    return steps, sorted({count, *rng.integers(inputs, count + 1, rng.integers(3))})


@pytest.mark.parametrize("seed", range(40))
def test_random_chains_equal_numpy(isa, threaded, seed):
    rng = np.random.default_rng([seed, *isa.encode()])
    shape = rng.permutation(
        [rng.choice([1, 3, 17, 64, 1100]), *rng.integers(1, 9, rng.integers(4))]
    )
    arrays = [operand(rng, shape) for _ in range(3)]
    steps, kept = random_program(rng, len(arrays))

    def emit(schedule, *inputs):
        values = list(inputs)
        for kind, *sources in steps:
            a, b, c = (values[source] for source in sources)
            if kind == "where":
                values.append(emit_where(schedule, emit_binary(schedule, "less", a, b), c, a))
            elif kind == "truncate":
                whole = emit_cast(schedule, emit_floats(schedule, "clip", a, -9, 9), INT64)
                values.append(emit_cast(schedule, whole, FLOAT32))
            else:
                values.append(emit_binary(schedule, kind, a, b))
        return [values[index] for index in kept]

    values = list(arrays)
    for kind, *sources in steps:
        a, b, c = (values[source] for source in sources)
        if kind == "truncate":
            values.append(np.trunc(a.clip(-9, 9)))
        else:
            values.append(np.where(a < b, c, a) if kind == "where" else ARITHMETIC[kind](a, b))
    for options in ({"fusion": False}, {}, {"threads": 2 + seed % 3}):
        for found, index in zip(run_emitted(emit, *arrays, **options)[0], kept, strict=True):
            np.testing.assert_array_equal(found, values[index], strict=True)


def test_conversions_and_a_value_read_twice_make_one_pass(isa):
    rng = np.random.default_rng(0)
    x, gains = rng.integers(0, 256, (90, 24), np.uint8), rng.standard_normal(24, np.float32)

    def emit(schedule, x, gains):
        real = emit_dequantize(schedule, x.quantized(0.05, 100))
        gated = emit_all(schedule, "multiply", emit_floats(schedule, "sigmoid", real), real, gains)
        return emit_quantize(schedule, gated, Quantization(0.04, 128, UINT8))

    (found,), steps = run_emitted(emit, x, gains)
    assert steps == [["dequantize", "sigmoid", "multiply", "multiply", "quantize"]]
    np.testing.assert_array_equal(found, run_emitted(emit, x, gains, fusion=False)[0][0])


@pytest.mark.parametrize("keeps_leader", [False, True])
def test_a_chain_follows_another_step_with_more_values_than_tiles(isa, keeps_leader):
    x = np.random.default_rng(0).standard_normal((50, 70), np.float32)

    def emit(schedule, x):
        shares = emit_softmax(schedule, x, 1)
        terms = [emit_binary(schedule, "multiply", shares, factor) for factor in range(2, 11)]
        return [emit_all(schedule, "add", *terms, shares), *[shares] * keeps_leader]

    found, steps = run_emitted(emit, x)
    assert len(steps) == 1
    np.testing.assert_array_equal(found, run_emitted(emit, x, fusion=False)[0])


def test_a_step_that_reads_across_blocks_waits_for_all_of_them():
    x = np.random.default_rng(0).standard_normal((70, 70), np.float32)

    def emit(schedule, x):
        doubled = emit_binary(schedule, "add", x, x)
        return emit_binary(schedule, "subtract", doubled, doubled[(slice(69, 70),)])

    (found,), steps = run_emitted(emit, x)
    assert steps == [["add"], ["subtract"]]
    np.testing.assert_array_equal(found, 2 * x - 2 * x[69])


@pytest.mark.parametrize("reads_layer", [False, True])
def test_a_sum_follows_its_layer_past_a_shortcut_that_does_not_need_it(reads_layer):
    x = np.random.default_rng(0).standard_normal((50, 70), np.float32)

    def emit(schedule, x):
        layer = emit_softmax(schedule, x, 1)
        shortcut = schedule.pad((layer if reads_layer else x)[:, :60], [(0, 0), (0, 10)], 0)
        return emit_binary(schedule, "add", layer, shortcut)

    (found,), steps = run_emitted(emit, x)
    assert (steps[-1] == ["softmax", "add"]) != reads_layer
    np.testing.assert_array_equal(found, run_emitted(emit, x, fusion=False)[0][0])


@pytest.mark.parametrize("channels", [2, 24, 1000, 4096, 4097])
def test_a_constant_for_each_channel(isa, threaded, channels):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2 + 9000 // channels, channels), np.float32)
    gains = rng.standard_normal(channels, np.float32)

    def emit(schedule, x):
        return emit_binary(schedule, "multiply", x, schedule.constant(gains))

    np.testing.assert_array_equal(run_emitted(emit, x, threads=3)[0][0], x * gains)


@pytest.mark.parametrize("batch", [1, 3])
def test_the_gates_of_an_lstm_cell_in_small_operators_make_one_pass(batch):
    def cell(add, gates, c):
        i, f, g, o = (
            add(op, add("Slice", gates, *np.array([[32 * n], [32 * n + 32], [1]])))
            for n, op in enumerate(["Sigmoid", "Sigmoid", "Tanh", "Sigmoid"])
        )
        c = add("Add", add("Mul", f, c), add("Mul", i, g))
        return add("Mul", o, add("Tanh", c)), c

    model = float_model(cell, gates=(batch, 128), c=(batch, 32))
    inputs = (np.ones(info.shape, np.float32) for info in model.inputs)
    assert len(model.profile(*inputs, repeats=1)) == 1


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("step", [2, 3, -1])
def test_copies_of_slices_with_a_step(dtype, step):
    x = np.arange(5 * 141).astype(dtype).reshape(5, 141)[::2, ::step]
    np.testing.assert_array_equal(run_emitted(lambda schedule, x: schedule.copy(x), x)[0][0], x)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64])
def test_transposing_copies(isa, dtype):
    for rows in (2, 3, 4, 5, 16, 70):
        for columns in (2, 3, 4, 9, 32, 131):
            x = np.arange(2 * rows * columns).astype(dtype).reshape(2, rows, columns).swapaxes(1, 2)
            (found,), _ = run_emitted(lambda schedule, x: schedule.copy(x), x)
            assert found.flags.c_contiguous
            np.testing.assert_array_equal(found, x)
