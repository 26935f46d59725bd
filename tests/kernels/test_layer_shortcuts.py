"""The shortcuts of a layer that small random shapes seldom reach."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import qnn
from qnn import QTensor, ops
from qnn.kernels.convolution.bounds import INT32_LIMIT, within_int32
from qnn.kernels.convolution.requantization import OutputRange, Requantization
from qnn.kernels.matrix.direct import Direct
from qnn.kernels.winograd import winograd
from qnn.runtime.cache import Binder
from tests.support import reference
from tests.support.layers import Numbers, assert_same, random_tensor, random_weight

OUTPUT = {"output_scale": 0.05, "output_zero_point": 120}


@pytest.mark.usefixtures("isa", "threaded")
@pytest.mark.parametrize("weights", ["symmetric", "bell off centre", "any zero point"])
@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "stride", "dilation", "padding"),
    [
        pytest.param((3, 7, 7, 64), (70, 3, 3, 64), 1, 1, [(1, 1), (1, 1)], id="several blocks"),
        pytest.param((2, 7, 6, 96), (24, 3, 3, 96), 2, 1, [(1, 1), (0, 1)], id="strided"),
        pytest.param((1, 6, 5, 64), (9, 3, 3, 64), 1, 2, [(2, 2), (2, 2)], id="dilated"),
        pytest.param((1, 4, 4, 128), (6, 5, 5, 64), 1, 1, [(2, 2), (2, 2)], id="merged groups"),
        pytest.param((2, 5, 64), (8, 32, 64), 1, 1, [(28, 8)], id="32 taps"),
        pytest.param((2, 5, 64), (8, 2, 64), 1, 1, [(3, 3)], id="only padding under the kernel"),
    ],
)
def test_skipped_padding(monkeypatch, weights, x_shape, weight_shape, stride, dilation, padding):
    skipped, find = [], Direct._skipped_taps

    def recording(*arguments):
        skipped.append(find(*arguments))
        return skipped[-1]

    monkeypatch.setattr(Direct, "_skipped_taps", recording)
    monkeypatch.setattr(winograd, "estimate", lambda *_: (np.inf, 0, 0))
    numbers, rank = Numbers(weights=weights), len(padding)
    x, weight = numbers.operands(x_shape, weight_shape)
    options = {"stride": (stride,) * rank, "dilation": (dilation,) * rank, "padding": padding}
    options["groups"] = x_shape[-1] // weight_shape[-1]
    for zero_point in (0, 128):  # a tile is centred on one of them
        x = QTensor(x.values, x.scale, zero_point)
        sums = reference.convolution_sums(x, weight, **options)
        numbers.check(ops.Conv2d if rank == 2 else ops.Conv1d, x, weight, sums, **options)
    assert any(skipped)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("reach", [3000, 2**23 - 10**6, 2**23 + 10**6])
@pytest.mark.parametrize(
    ("inputs", "weight_shape"), [(8, (70, 1, 1, 8)), (44, (70, 1, 1, 44)), (70, (70, 3, 3, 1))]
)
def test_a_relu_from_zero_rounds_alike_on_both_sides_of_its_shortcut(reach, inputs, weight_shape):
    rng, groups = np.random.default_rng(0), inputs // weight_shape[-1]
    x, values = random_tensor(rng, (1, 9, 9, inputs), scale=1), random_weight(rng, *weight_shape)
    scales = np.float32(rng.uniform(100, 400, 70) / (reach + 30000))
    scales[:3] = [1e-42, 2.0**-9, 0.5]  # subnormal, and two with ties
    weight = QTensor(values.values, scales, 0, axis=0)
    bias = QTensor(
        np.int32(np.linspace(0, reach, 70) * np.tile([1, 1, 1, 1, -1], 14)), scales, 0, axis=0
    )
    output = {"output_scale": 1, "output_zero_point": 0}
    sums = reference.convolution_sums(x, weight, (1, 1), [(0, 0)] * 2, (1, 1), groups)
    expected = reference.requantize(sums, x, weight, bias, **output)
    assert len(np.unique(expected)) > 50
    assert_same(ops.Conv2d(weight, bias, groups=groups, **output)(x).values, expected)


@pytest.mark.usefixtures("isa", "threaded")
@pytest.mark.parametrize("padding", [0, 1, 3])
@pytest.mark.parametrize("height", [4, 5, 6, 31])
def test_a_depthwise_relu_takes_rows_in_threes_between_the_paddings(height, padding):
    rng, output = np.random.default_rng(0), {"output_scale": 200, "output_zero_point": 0}
    x = random_tensor(rng, (1, height, 7, 64), scale=1)
    weight = QTensor(random_weight(rng, 64, 3, 3, 1).values, 1, 0)
    sums = reference.convolution_sums(x, weight, (1, 1), [(padding,) * 2] * 2, (1, 1), 64)
    expected = reference.requantize(sums, x, weight, None, **output)
    assert len(np.unique(expected)) > 50
    assert_same(ops.Conv2d(weight, padding=padding, groups=64, **output)(x).values, expected)


@given(st.integers(0, 2**16), st.integers(28, 50), st.integers(0, 255))
def test_a_narrowed_bias_gives_the_same_byte_for_every_sum(seed, bits, zero_point):
    rng, reach = np.random.default_rng(seed), 3000
    multiplier = np.float32(rng.uniform(0.5, 1, 16) * 2.0 ** (7 - bits))
    # Half of the channels step from one output to the next within reach of their sums.
    steps = rng.integers(-200, 200, 16) + np.tile([0.5, 0.3], 8)
    bias = (steps / multiplier).astype(np.int64) + rng.integers(-reach, reach, 16)
    limits = OutputRange(zero_point, 0, 255)
    narrow = within_int32(Requantization(bias, multiplier, limits), np.full(16, reach))
    assert np.abs(narrow.bias).max() + reach <= INT32_LIMIT

    def outputs(bias, multiplier):
        sums = np.arange(-reach, reach + 1)[:, None] + bias
        return (np.rint(sums.astype(np.float32) * multiplier) + zero_point).clip(0, 255)

    assert np.array_equal(outputs(narrow.bias, narrow.multiplier), outputs(bias, multiplier))


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("groups", [1, 4])
def test_a_huge_bias_keeps_the_fast_kernel(planned_kernels, groups):
    rng = np.random.default_rng(0)
    x, values = random_tensor(rng, (1, 9, 9, 4), scale=1), random_weight(rng, 4, 3, 3, 4 // groups)
    weight = QTensor(values.values, [1e-4, 2.0**-30, 2.0**-30, 1e-4], 0, axis=0)
    bias, output = [0, 2.5, -3.5, 1], {"output_scale": 1, "output_zero_point": 100}
    sums = reference.convolution_sums(x, weight, (1, 1), [(0, 0)] * 2, (1, 1), groups)
    expected = reference.requantize(sums, x, weight, bias, **output)
    assert [len(np.unique(expected[..., channel])) for channel in (1, 2)] == [2, 2]
    assert_same(ops.Conv2d(weight, bias, groups=groups, **output)(x).values, expected)
    assert "rescale_wide" not in planned_kernels


@pytest.mark.usefixtures("isa", "threaded")
@pytest.mark.parametrize(
    ("kernel", "x_shape", "weight_shape"),
    [
        pytest.param("gemm", (1, 29, 31, 200), (200, 1, 1, 200), id="rows shared out"),
        pytest.param("gemm", (1, 5, 5, 330), (330, 3, 3, 330), id="panels shared out"),
        pytest.param("winograd", (1, 26, 25, 136), (136, 3, 3, 136), id="winograd"),
    ],
)
def test_stolen_work_is_followed_exactly_once(monkeypatch, kernel, x_shape, weight_shape):
    """Followers work in place, so a piece that two threads finish, or none, shows in the bytes."""
    # These costs choose the algorithm, and are all beyond CYCLES_TO_HELP.
    monkeypatch.setattr(Direct, "cycles", lambda *_: 2e6 if kernel == "winograd" else 1e6)
    monkeypatch.setattr(winograd, "estimate", lambda *_: (1.5e6, 1e4, 1e4))
    rng = np.random.default_rng(0)
    conv = ops.Conv2d(random_weight(rng, *weight_shape), padding="same", **OUTPUT)
    add, swish = ops.Add(**OUTPUT), ops.Hardswish(**OUTPUT)

    def block(x):
        return swish(add(conv(x), x))

    inputs = [random_tensor(rng, x_shape) for _ in range(2)]
    qnn.set_num_threads(1)
    expected, model = [block(x) for x in inputs], qnn.trace(block, inputs[0])
    kernels = [step.kernel for step in model.profile(inputs[0], repeats=1)]
    assert any(name.startswith(kernel) and name.endswith("+ add + lookup") for name in kernels)
    for model.threads in (2, 3, 4, 7):  # with more threads than cores, some always start late
        for x, y in zip(inputs, expected, strict=True):
            assert_same(model(x), y)


@pytest.mark.usefixtures("threaded")
def test_a_brief_program_gives_the_same_bytes_alone_and_with_its_team(monkeypatch):
    bind = Binder.bind

    def paced(*arguments):
        program = bind(*arguments)
        program.is_brief = program.is_fine_grained = True
        return program

    monkeypatch.setattr(Binder, "bind", paced)
    rng = np.random.default_rng(0)
    conv = ops.Conv2d(random_weight(rng, 8, 3, 3, 8), padding=1, **OUTPUT)
    inputs = [random_tensor(rng, (1, 6, 6, 8)) for _ in range(3)]
    qnn.set_num_threads(1)
    expected = [conv(conv(x)).values for x in inputs] * 200
    model = qnn.trace(lambda x: conv(conv(x)), inputs[0], threads=2)
    # Only calls back to back use the team, and a trial period has both ways in it.
    found = [model(x).values for x in inputs * 200]
    assert np.array_equal(found, expected)
