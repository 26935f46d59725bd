"""Sees through the way that libraries build attention masks, from positions made by `arange`.

Taken literally, Hugging Face's padding mask is a gather of length x length elements. Here it stays
a view of the input, which attention can broadcast.
"""

from typing import Any, NamedTuple

from qnn.formats.torch_import.calls import Value
from qnn.formats.torch_import.sizes import is_constant
from qnn.formats.torch_import.translation import TorchBuilder


class Ramp(NamedTuple):
    """A tensor that counts from 0 along one axis, and has size 1 along the others."""

    axis: int
    """Counted from the end, as broadcasting aligns them."""
    length: int


def ramp_of(b: TorchBuilder, x: Any) -> Ramp | None:
    call = b.sources.get(x.number) if isinstance(x, Value) and x.dtype == "int64" else None
    if call is None:
        return None
    if call.op == "aten.arange":
        *start, length = call.args[:-4][:2]
        is_plain = all(is_constant(n, 0) for n in start) and all(
            is_constant(n, 1) for n in call.args[2:-4]
        )
        return Ramp(-1, length) if is_plain and isinstance(length, int) else None
    source = call.args[0]
    if not (ramp := ramp_of(b, source)):
        return None
    if call.op == "aten.unsqueeze":
        return ramp._replace(axis=ramp.axis - (call.args[1] % x.ndim - x.ndim >= ramp.axis))
    is_same = b.names[x.number] == b.names[source.number]
    return ramp if is_same or (call.op == "aten.add" and is_constant(call.args[1], 0)) else None


def unexpanded(b: TorchBuilder, name: str) -> str:
    """Return the tensor that another is a broadcast of."""
    while (node := b.producer(name)) and node.op == "Expand":
        name = node.inputs[0]
    return name


def is_all_true(b: TorchBuilder, name: str) -> bool:
    values = b.graph.constants.get(unexpanded(b, name))
    return values is not None and values.dtype == bool and bool(values.all())
