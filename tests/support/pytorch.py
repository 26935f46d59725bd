"""Comparing a model with the PyTorch module that it was made from."""

import numpy as np
import pytest

from qnn import from_torch

torch = pytest.importorskip("torch")

MARKS = [
    pytest.mark.torch,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning"),
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::torch.jit.TracerWarning"),
]


def array(tensor):
    return (tensor.int_repr() if tensor.is_quantized else tensor).numpy()


def assert_same(model, module, *inputs, atol=2e-5):
    """Integers may differ by one step."""
    expected = torch.utils._pytree.tree_leaves(module(*(x.clone() for x in inputs)))
    results = model(*map(array, inputs))
    for y, tensor in zip(results if len(expected) > 1 else [results], expected, strict=True):
        assert (y.shape, y.dtype) == (tuple(tensor.shape), array(tensor).dtype)
        tolerance = {"atol": 1, "rtol": 0} if tensor.is_quantized else {"atol": atol, "rtol": 1e-4}
        np.testing.assert_allclose(y.astype(float), array(tensor), **tolerance)


def quantized(*shape):
    return torch.quantize_per_tensor(torch.randn(shape), 0.03, 120, torch.quint8)


def check(module, make, shape, **tolerance):
    """Compare on new values, and then with each axis that the model calls free made longer."""
    model = from_torch(module, make(*shape))
    assert_same(model, module, make(*shape), **tolerance)
    for axis, size in enumerate(model.inputs[0].shape):
        if size is None:
            longer = (*shape[:axis], 3 * shape[axis] + 2, *shape[axis + 1 :])
            assert_same(model, module, make(*longer), **tolerance)
    return model
