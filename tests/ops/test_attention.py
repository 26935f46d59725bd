"""ops.Attention through its life cycle. tests/kernels/test_attention.py has the arithmetic."""

import pickle

import numpy as np
import pytest

import qnn
from qnn import ops
from tests.kernels.test_attention import additive, in_float64, operands, padding
from tests.support.arrays import floats

QUERY, KEY, VALUE = np.split(floats(2, 7, 36), 3, 2)
MASK = padding(7, 3)


@pytest.mark.parametrize("mask", [(), (MASK,), (additive(MASK, -1e9),), (floats(7, 7),)])
def test_a_call_its_pickle_and_its_trace(mask, tmp_path):
    op, inputs = ops.Attention(3), (QUERY, KEY, VALUE, *mask)
    found = op(*inputs)
    np.testing.assert_allclose(found, in_float64(*inputs, q_num_heads=3, kv_num_heads=3), atol=2e-6)
    qnn.trace(op, *inputs).save(tmp_path / "a.qnn")
    for copy in pickle.loads(pickle.dumps(op)), qnn.load(tmp_path / "a.qnn", strict=True):
        np.testing.assert_array_equal(copy(*inputs), found)
    widened = (x if x.dtype == bool else x.astype(float) for x in inputs)
    np.testing.assert_array_equal(op(*widened), found)


def test_options_and_split_heads():
    inputs = operands(5, 5, heads=4)
    found = ops.Attention(4, kv_heads=2, scale=0.3, causal=True)(*inputs)
    np.testing.assert_allclose(found, in_float64(*inputs, scale=0.3, is_causal=1), atol=2e-6)


def test_run_reads_what_the_inputs_hold_now():
    op, mask, out = ops.Attention(3), MASK.copy(), np.empty_like(QUERY)
    op.setup(QUERY, KEY, VALUE, mask, out=out)
    mask[...] = True
    assert op.run() is out
    np.testing.assert_array_equal(out, op(QUERY, KEY, VALUE))


def test_a_traced_block_takes_other_lengths():
    project, attend = ops.Linear(floats(12, 12)), ops.Attention(2)

    def block(x, mask):
        return attend(project(x), x, x, mask)

    inputs = floats(3, 20, 12), padding(20, 4, 9)
    np.testing.assert_array_equal(qnn.trace(block, QUERY, MASK)(*inputs), block(*inputs))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.Attention(0), ValueError, "heads"),
        (lambda: ops.Attention(3, kv_heads=2), ValueError, "multiple of kv_heads"),
        (lambda: ops.Attention(3)(QUERY), TypeError, "query, key, value"),
        (lambda: ops.Attention(5)(QUERY, KEY, VALUE), ValueError, "into 5 heads"),
        (lambda: ops.Attention(3)(*operands(4, 4)), ValueError, r"\(batch, 3, length, size\)"),
        (lambda: ops.Attention(3)(QUERY, KEY, VALUE, MASK.astype(int)), TypeError, "> 0"),
        (lambda: ops.Attention(3)(QUERY, KEY, VALUE, MASK[..., :5]), ValueError, "broadcast"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
