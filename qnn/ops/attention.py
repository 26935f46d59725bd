"""Attention: each query takes a weighted mean of the values."""

from typing import Any

import numpy as np

from qnn.ops import arguments
from qnn.ops.arguments import Shaped
from qnn.ops.base import Operator
from qnn.ops.node import HeldNode
from qnn.runtime.view import BOOL, FLOAT32
from qnn.tensor import as_float32


class Attention(Operator):
    """`op(query, key, value[, mask])` is `softmax(query @ key.T * scale + mask) @ value` by heads.

    The three are floats of shape (batch, length, heads * size) or (batch, heads, length, size).
    Keys and values have `kv_heads` heads. `scale` is by default `1 / sqrt(size)`. The mask
    broadcasts to (batch, heads, queries, keys): floats to add, or True where a key counts.
    """

    takes_floats = True
    arity = None

    def __init__(
        self,
        heads: int,
        *,
        kv_heads: int | None = None,
        scale: float | None = None,
        causal: bool = False,
    ) -> None:
        self.heads = arguments.check_int(heads, "heads", 1)
        self.kv_heads = arguments.check_int(heads if kv_heads is None else kv_heads, "kv_heads", 1)
        self.scale = None if scale is None else arguments.check_number(scale, "scale")
        self.causal = bool(causal)
        if self.heads % self.kv_heads:
            raise ValueError(f"heads must be a multiple of kv_heads, got {heads} and {kv_heads}")
        super().__init__()

    def node(self, *inputs: Shaped) -> HeldNode:
        counts = self.heads, self.kv_heads, self.kv_heads
        for name, x, heads in zip(("query", "key", "value"), inputs, counts, strict=False):
            if x.ndim != 3 and (x.ndim != 4 or x.shape[1] != heads):
                raise ValueError(
                    f"{name} of Attention must have shape (batch, length, {heads} * size) or "
                    f"(batch, {heads}, length, size), got {x.shape}"
                )
        attrs = {"q_num_heads": self.heads, "kv_num_heads": self.kv_heads}
        attrs["is_causal"] = int(self.causal)
        scale = {} if self.scale is None else {"scale": self.scale}
        return HeldNode("Attention", attrs={**attrs, **scale})

    def _as_floats(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        masks = (
            x if np.asarray(x).dtype.kind != "f" else as_float32(x, "mask") for x in inputs[3:]
        )
        return *super()._as_floats(inputs[:3]), *masks

    def _check_inputs(self, inputs: tuple[Any, ...]) -> None:
        if len(inputs) not in (3, 4):
            raise TypeError(
                f"Attention takes query, key, value and perhaps a mask, got {len(inputs)} input(s)"
            )
        super()._check_inputs(inputs[:3])
        for mask in inputs[3:]:
            # A tokenizer's mask holds integers, which as floats to add would hide nothing.
            if not isinstance(mask, np.ndarray) or mask.dtype not in (BOOL, FLOAT32):
                raise TypeError(
                    "mask of Attention must be an array of bool or float32, as in "
                    f"`mask[:, None, None] > 0`, got {getattr(mask, 'dtype', type(mask).__name__)}"
                )
