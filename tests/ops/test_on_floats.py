"""Without an output scale, operators take and return floats. They trace and pickle."""

import pickle

import numpy as np
import pytest

import qnn
from qnn import ops

rng = np.random.default_rng(0)
X, Y = rng.standard_normal((2, 3, 5, 20), np.float32)
WEIGHT, BIAS = rng.standard_normal((2, 20), np.float32)
WIDE = X.astype(float)


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


CASES = [
    (ops.ReLU6(), [4 * X], (4 * WIDE).clip(0, 6)),
    (ops.Clamp(-1), [X], np.maximum(WIDE, -1)),
    (ops.LeakyReLU(0.2), [X], np.maximum(WIDE, 0.2 * WIDE)),
    (ops.ELU(2), [X], np.where(X < 0, 2 * np.expm1(WIDE), X)),
    (ops.Sigmoid(), [X], 1 / (1 + np.exp(-WIDE))),
    (ops.SiLU(), [X], WIDE / (1 + np.exp(-WIDE))),
    (ops.Tanh(), [X], np.tanh(WIDE)),
    (ops.GELU(), [X], ops.GELU().function(WIDE)),
    (ops.Hardswish(), [X], WIDE * (WIDE / 6 + 0.5).clip(0, 1)),
    (ops.PReLU(WEIGHT), [X], np.where(X < 0, WIDE * WEIGHT, X)),
    (ops.Add(activation="relu"), [X, Y], np.maximum(WIDE + Y, 0)),
    (ops.Sub(), [X, BIAS], WIDE - BIAS),
    (ops.Mul(), [X, Y[:, :1]], WIDE * Y[:, :1]),
    (ops.Softmax(1), [X], np.exp(WIDE) / np.exp(WIDE).sum(1, keepdims=True)),
    (ops.Concat(1), [X, Y], np.concatenate([X, Y], 1)),
    (ops.ChannelShuffle(4), [X], X.reshape(3, 5, 4, 5).mT.reshape(X.shape)),
    (ops.Pad(2, 1.5), [X], np.pad(X, [(0, 0), (2, 2), (0, 0)], constant_values=1.5)),
    (ops.Pad(2, mode="reflect"), [X], np.pad(X, [(0, 0), (2, 2), (0, 0)], "reflect")),
    (ops.LayerNorm(WEIGHT, BIAS), [X], standardized(WIDE, -1) * WEIGHT + BIAS),
    (ops.LayerNorm(Y[0]), [X], standardized(WIDE, (1, 2)) * Y[0]),
    (ops.RMSNorm(WEIGHT, 0.1), [X], WIDE / np.sqrt((WIDE**2).mean(-1)[..., None] + 0.1) * WEIGHT),
]


@pytest.mark.parametrize(
    ("op", "inputs", "expected"), CASES, ids=[type(c[0]).__name__ for c in CASES]
)
def test_a_call_a_setup_a_pickle_and_a_trace_agree(op, inputs, expected):
    found = op(*inputs)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected, 1e-6, 1e-6)
    op.setup(*inputs, out=np.empty_like(found, order="F"))
    model = qnn.trace(op, *inputs)
    assert model.exact
    wide = op(*(x.astype(float) for x in inputs))
    for other in (op.run(), pickle.loads(pickle.dumps(op))(*inputs), model(*inputs), wide):
        np.testing.assert_array_equal(other, found, strict=True)


@pytest.mark.parametrize("place", [0, 1])
def test_out_may_be_an_input(place):
    inputs = [X.copy(), Y.copy()]
    ops.Sub(activation="relu")(*inputs, out=inputs[place])
    np.testing.assert_array_equal(inputs[place], np.maximum(X - Y, 0))


def test_floats_and_bytes_do_not_mix():
    q = qnn.quantize(X, 0.1, 128)
    for op, inputs, message in [
        (ops.Sigmoid(), [q], "needs output_scale"),
        (ops.Add(), [X, q], "needs output_scale"),
        (ops.Concat(), [q, X], "must be a QTensor"),
        (ops.ReLU(), [q.values], "must be a QTensor"),
        (ops.Sigmoid(output_scale=0.1, output_zero_point=0), [X], "must be a QTensor"),
        (ops.LayerNorm(WEIGHT), [q], "must be a float32 array"),
    ]:
        with pytest.raises(TypeError, match=message):
            op(*inputs)


def test_layer_norm_names_what_does_not_fit():
    with pytest.raises(ValueError, match=r"must end in weight's shape \(20,\), got \(3, 5, 4\)"):
        ops.LayerNorm(WEIGHT)(X[..., :4])
    with pytest.raises(ValueError, match="bias must have weight's shape"):
        ops.LayerNorm(WEIGHT, BIAS[:3])
