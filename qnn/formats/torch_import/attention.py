"""Scaled dot-product attention, as one Attention node."""

from typing import Any

from qnn.arrays import int64
from qnn.formats.torch_import.masks import is_all_true, unexpanded
from qnn.formats.torch_import.sizes import broadcast_shape, is_symbolic, unchecked
from qnn.formats.torch_import.translation import TorchBuilder, dtype_of, translates


@translates("scaled_dot_product_attention")
def attention(b: TorchBuilder, query: Any, key: Any, value: Any, mask: Any, *options: Any) -> str:
    dropout, causal, scale, *grouped = options
    if dropout:
        raise ValueError("it has dropout")
    operands = [b.real(x) for x in (query, key, value)]
    is_float = mask is not None and dtype_of(mask).kind == "f"
    allowed = b.real(mask, b.real_dtype if is_float else None)
    allowed = "" if is_all_true(b, allowed) else allowed
    # Attention refuses other sizes that would have to broadcast, so these need no guard.
    shapes = [
        [(is_symbolic(n) or n != 1, unchecked(n)) for n in x.shape[: 1 if any(grouped) else 2]]
        for x in (query, key, value)
    ]
    is_standard = query.ndim == key.ndim == value.ndim == 4 and shapes[1:] == shapes[:-1]
    if not is_standard:  # PyTorch broadcasts over any number of leading axes
        if any(grouped):
            raise ValueError("it has grouped queries that are not (batch, heads, length, size)")
        leading = b.sizes(broadcast_shape([x.shape[:-2] for x in (query, key, value)]))
        operands = [_as_batches(b, x, leading) for x in operands]
        if allowed and mask.ndim > 2:
            allowed = _as_batches(b, allowed, leading)
    attrs = {"is_causal": int(causal)} | ({} if scale is None else {"scale": float(scale)})
    y = b.add("Attention", *operands, unexpanded(b, allowed), **attrs)
    if is_standard:
        return y
    shape = b.add("Concat", leading, b.add("Shape", y, start=-2), axis=0)
    return b.add("Reshape", y, shape, allowzero=1)


def _as_batches(b: TorchBuilder, x: str, leading: str) -> str:
    """Make a stack of matrices a batch with one head."""
    x = b.add("Expand", x, b.add("Concat", leading, int64([1, 1]), axis=0))
    shape = b.add("Concat", int64([-1, 1]), b.add("Shape", x, start=-2), axis=0)
    return b.add("Reshape", x, shape)
