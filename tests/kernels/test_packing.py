"""Weights are packed in pieces, and a tile gives each kind of result by itself."""

import copy
import tracemalloc

import numpy as np
import pytest

from qnn import QTensor, ops
from qnn.kernels.convolution import weights as weights_module
from qnn.kernels.matrix import packing
from qnn.kernels.winograd import winograd
from tests.support import reference
from tests.support.layers import Numbers, assert_same, random_bytes, with_real_result
from tests.support.processes import ordinary_allocator

PLAIN = {"stride": (1, 1), "dilation": (1, 1), "padding": [(1, 1)] * 2}


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("weights", ["symmetric", "bell off centre", "any zero point"])
@pytest.mark.parametrize(("outputs", "groups"), [(150, 1), (150, 2), (150, 5), (144, 72)])
def test_pieces_join_up(monkeypatch, weights, outputs, groups):
    for module in (weights_module, packing):
        monkeypatch.setattr(module, "PIECE", 1)
    numbers = Numbers(weights=weights)
    x, weight = numbers.operands((1, 3, 3, 8 * groups), (outputs, 3, 2, 8))
    sums = reference.convolution_sums(x, weight, **PLAIN, groups=groups)
    numbers.check(ops.Conv2d, x, weight, sums, **PLAIN, groups=groups)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("zero_point", [0, 9])
@ordinary_allocator
def test_packing_needs_little_beside_its_result(zero_point):
    rng = np.random.default_rng(0)
    values = rng.integers(-120, 120, (2048, 8192), np.int8)
    weight = QTensor(np.frombuffer(values.tobytes(), np.int8).reshape(8192, 2048).T, 1, zero_point)
    x = QTensor(np.eye(1, 8192, 5, np.uint8), 1, 0)
    tracemalloc.start()  # which sees NumPy's arrays, and not the mapped pages of the result
    try:
        found = ops.Linear(weight, output_scale=1, output_zero_point=129)(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(found.values[0], weight.values[:, 5].astype(int) - zero_point + 129)
    assert peak < values.nbytes / 2


@pytest.mark.usefixtures("isa", "threaded")
@pytest.mark.parametrize("bias_size", [1e3, 1e10])
@pytest.mark.parametrize(
    ("inputs", "weight_shape"),
    [
        (24, (75, 1, 1, 24)),
        (5, (9, 3, 3, 5)),
        (75, (75, 3, 3, 1)),
        (12, (12, 2, 3, 1)),
        (40, (40, 5, 5, 1)),
        (50, (21, 3, 3, 50)),
    ],
)
def test_float_results(monkeypatch, planned_kernels, bias_size, inputs, weight_shape):
    monkeypatch.setattr(
        winograd, "estimate", lambda _, inputs, __: (0 if inputs > 5 else 1e9, 0, 0)
    )
    rng, groups = np.random.default_rng(0), inputs // weight_shape[-1]
    x = QTensor(random_bytes(rng, (2, 5, 7, inputs)), 0.25, 3)
    scales = np.float32(rng.uniform(0.5, 1, weight_shape[0]))
    weight = QTensor(random_bytes(rng, weight_shape, np.int8), scales, 0, axis=0)
    bias, unit = np.float32(rng.normal(0, bias_size, len(scales))), scales * np.float32(0.25)
    sums = reference.convolution_sums(x, weight, **PLAIN, groups=groups)
    expected = (sums + np.rint(np.float64(bias) / unit).astype(np.int64)).astype(np.float32) * unit
    op = ops.Conv2d(weight, bias, output_scale=1, output_zero_point=0, groups=groups, **PLAIN)
    assert_same(with_real_result(copy.copy(op))(x), expected)
    assert ("rescale_wide" in planned_kernels) == (bias_size > 2**31)
    if bias_size < 2**31:
        family = "depthwise" if groups > 1 else "winograd" if inputs == 50 else "gemm"
        assert planned_kernels[-1].startswith(family)
