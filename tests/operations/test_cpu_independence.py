"""What NumPy computes for a model: constants rounded once, and products on the model's threads."""

import numpy as np
import pytest

from qnn.operations import blas
from tests.support.arrays import floats
from tests.support.float_graphs import float_model


@pytest.mark.parametrize("when", ["load", "bind"])
def test_a_table_of_sines_is_rounded_once(when):
    def build(add, x):
        count = np.array(5000) if when == "load" else add("Size", x)
        positions = add("Cast", add("Range", np.array(0), count, np.array(1)), to=1)
        return add("Add", x, add("Sin", positions))

    model = float_model(build, x=(None,))
    assert model.exact
    expected = np.sin(np.arange(5000.0)).astype(np.float32)
    np.testing.assert_array_equal(model(np.zeros(5000, np.float32)), expected, strict=True)


def test_a_product_of_constants_is_rounded_once():
    a, b = floats(20, 900), floats(900, 30, seed=1)
    model = float_model(lambda add, x: add("Add", x, add("MatMul", a, b)), x=(20, 30))
    expected = (a.astype(float) @ b).astype(np.float32)
    np.testing.assert_array_equal(model(np.zeros((20, 30), np.float32)), expected)


@pytest.mark.parametrize(
    "shapes", [((4,), (4,)), ((3, 4), (4,)), ((4,), (2, 4, 5)), ((2, 1, 3, 4), (6, 4, 5))]
)
def test_a_product_on_one_thread(shapes):
    a, b = (floats(*shape) for shape in shapes)
    with blas.limited_to(1):
        np.testing.assert_allclose(blas.product(a, b), a @ b, 1e-5, 1e-6, strict=True)
        with pytest.raises(ValueError, match="cannot multiply"):
            blas.product(a[..., :1], b)


@pytest.mark.parametrize("equation", ["...ij,jk,kl->...li", "bii, ij, jK", "bij,jk,ik->b"])
def test_a_contraction_on_one_thread(equation):
    operands = floats(2, 4, 4), floats(4, 4, seed=1), floats(4, 4, seed=2)
    with blas.limited_to(1):
        found = blas.contraction(equation, *operands)
    np.testing.assert_allclose(found, np.einsum(equation, *operands), 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize("threads", [1, 2])
def test_only_a_model_with_more_threads_reaches_blas(threads, monkeypatch):
    model = float_model(lambda add, x: add("Einsum", x, x, x, equation="ij,jk,kl->il"), x=(8, 8))
    model.threads, optimized, einsum = threads, [], np.einsum

    def watched(*operands, optimize=False):
        optimized.append(optimize)
        return einsum(*operands, optimize=optimize)

    monkeypatch.setattr(np, "einsum", watched)
    model(floats(8, 8))
    assert optimized and any(optimized) == (threads > 1)
