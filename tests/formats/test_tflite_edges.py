"""Values and sizes at which LiteRT's kernels and ONNX's definitions part ways."""

import itertools

import numpy as np
import pytest

import qnn
from tests.support.tflite_files import (
    SAME,
    TANH,
    VALID,
    TFLiteFile,
    assert_agree,
    check,
    ints,
    invoke,
    litert,
    random_values,
    run,
)


@pytest.mark.parametrize("kind", ["FLOOR_DIV", "FLOOR_MOD"])
@pytest.mark.parametrize(
    ("values", "divisors"),
    [
        (np.float32([1, 1e8, 6, -1e-9, -7, 0]), np.float32([0.1, 3, 0.6, -3, -0.1, np.inf])),
        (ints(-(2**31), 2**31 - 1, -7, 7, 0), ints(3, -3, 2**31 - 1, 7)),
        (np.int8([-128, 127, -7, 6]), np.int8([3, -3, 127, -128])),
    ],
)
def test_division_that_rounds_down(kind, values, divisors):
    file, (x, z) = TFLiteFile(), np.meshgrid(values, divisors)
    inputs = [file.input(x.shape, x.dtype) for _ in range(2)]
    file.op(kind, inputs, file.output((), x.dtype))
    check(file, x, z, atol=0)


@pytest.mark.parametrize("source", ["float32", "float16", "float64"])
@pytest.mark.parametrize("target", ["uint8", "int8", "int16", "int32", "uint32", "int64", "bool"])
def test_a_cast_saturates(source, target):
    file = TFLiteFile()
    with np.errstate(over="ignore"):
        x = np.array([-3.7, -0.5, 2.9, 255.5, 300, 2**31, -4e9, 1e19, -np.inf, np.nan], source)
    file.op("CAST", [file.input(x.shape, source)], file.output((), target))
    check(file, x)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("mode", [{}, {"alignCorners": True}, {"halfPixelCenters": True}])
@pytest.mark.parametrize("free", [False, True])
def test_nearest_neighbours_are_litert_s(dtype, mode, free):
    for size, count in [(14, 46), (26, 22), (2, 82), (3, 83), (7, 1), (2, 41), (62, 14), (9, 18)]:
        file, scale = TFLiteFile(), 0.5 if dtype == "int8" else None
        x = file.input((1, -1, -1, 2) if free else (1, size, 3, 2), dtype, scale)
        y = file.output((), dtype, scale)
        file.op("RESIZE_NEAREST_NEIGHBOR", [x, ints(count, 6)], y, "ResizeNearestNeighbor", **mode)
        model = check(file, random_values((1, size, 3, 2), dtype), atol=0)
    assert free or "Resize" in [node.op for node in model.graph.nodes]


@pytest.mark.parametrize(("padding", "kernel"), [(SAME, 1), (SAME, 3), (SAME, 6), (VALID, 2)])
def test_transposed_convolution_to_a_size_that_is_an_input(tmp_path, padding, kernel):
    file, x = TFLiteFile(), random_values((2, 4, 3, 2))
    image, target = file.input((-1, -1, -1, 2)), file.input((4,), "int32")
    inputs = [target, random_values((3, kernel, kernel, 2)), image, random_values((3,))]
    y = file.output((-1, -1, -1, 3))
    file.op("TRANSPOSE_CONV", inputs, y, "TransposeConv", padding=padding, strideH=3, strideW=2)
    path, least = file.save(tmp_path / "model.tflite"), 1 if padding == SAME else kernel
    model = qnn.load(path)
    for rows, columns in itertools.product(range(3), range(2)):
        sizes = ints(2, 9 + least + rows, 4 + least + columns, 3)
        assert_agree(run(model, x, sizes), invoke(litert(path), x, sizes))


def test_transposed_convolution_from_a_free_size_to_a_fixed_one():
    file = TFLiteFile()
    inputs = [ints(1, 7, 8, 3), random_values((3, 3, 3, 2)), file.input((1, -1, -1, 2))]
    file.op("TRANSPOSE_CONV", inputs, file.output(), "TransposeConv", strideH=2, strideW=2)
    check(file, random_values((1, 4, 4, 2)))


@pytest.mark.parametrize("bounds", [(0, 0.3, 0.1), (0, 0.09, 0.01), (1, -0.2, -0.3)])
def test_a_range_of_floats_is_counted_in_float32(bounds):
    file = TFLiteFile()
    file.op("RANGE", [file.input(()) for _ in bounds], file.output())
    check(file, *(np.array(x, np.float32) for x in bounds))


@pytest.mark.parametrize("step", [-2, -1, 1, 3])
def test_slices_that_reach_beyond_their_axis(step):
    for start, end in itertools.product([-9, -4, -1, 0, 4, 9], repeat=2):
        file = TFLiteFile()
        inputs = [file.input((4,)), ints(start), ints(end), ints(step)]
        file.op("STRIDED_SLICE", inputs, file.output(), "StridedSlice")
        check(file, atol=0)


def test_a_fused_tanh_that_litert_would_skip_is_refused(tmp_path):
    file = TFLiteFile()
    x = file.input((3,))
    file.op("ADD", [x, x], file.output((3,)), "Add", fusedActivationFunction=TANH)
    with pytest.raises(qnn.ModelError, match="fused TANH"):
        qnn.load(file.save(tmp_path / "model.tflite"))
