"""The comparison with the module that ends every import.

Each operator's nodes get the inputs that PyTorch had, and must give its result. So errors do not
add up, a deep quantized network is checked as closely as one layer, and a refusal has a name.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from qnn.arrays import Array
from qnn.errors import ModelError
from qnn.formats.torch_import.calls import Call, Trace, Value, array_of
from qnn.formats.torch_import.recorder import leaves
from qnn.formats.torch_import.sizes import torch
from qnn.formats.torch_import.translation import TorchBuilder
from qnn.graph.ir import Node
from qnn.operations import evaluate

STEPS = 2  # both sides round, and some of PyTorch's kernels do it twice
TOLERANCE = {2: 1e-2, 4: 1e-3, 8: 1e-3}  # of the largest operand or result, by a float's bytes


def _departs(call: Call, index: int) -> bool:
    """Whether PyTorch's result may be far from what its operands say: see docs/importing.md."""
    if any(isinstance(x, torch.ScriptObject) for x in leaves(call.args)):
        return (
            "dynamic" in call.op
            or call.op.startswith("aten")
            or torch.backends.quantized.engine != "qnnpack"
        )
    is_order_of_ties = call.op in ("aten.sort", "aten.topk") and index == 1
    return is_order_of_ties or call.op in ("quantized.prelu", "quantized.matmul")


def _largest(arrays: Iterable[Array]) -> float:
    sizes = (np.abs(x).max(initial=0, where=np.isfinite(x)) for x in arrays if x.dtype.kind == "f")
    return float(max(sizes, default=0))


def _difference(ours: Array, theirs: Array, steps: float, operands: Iterable[Array] = ()) -> str:
    """Describe how two results differ, if they do by more than rounding explains."""
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return f"{ours.dtype}{ours.shape} in place of {theirs.dtype}{theirs.shape}"
    if steps == np.inf or np.array_equal(ours, theirs):
        return ""
    if theirs.dtype.kind == "f":
        steps = TOLERANCE[theirs.itemsize] * _largest([theirs, *operands])
    ours, theirs = (x.astype(np.result_type(x, np.float32)) for x in (ours, theirs))
    far = ~np.isclose(ours, theirs, 0, steps, equal_nan=True)
    return f"{ours[far][0]:g} in place of {theirs[far][0]:g}" if far.any() else ""


def check_outputs(trace: Trace, expected: dict[str, Any]) -> None:
    """Compare the recorded run with an ordinary one."""
    if len(trace.outputs) != len(expected):
        raise ModelError("the module returns other tensors while it is recorded")
    for (name, value), y in zip(trace.outputs.items(), expected.values(), strict=True):
        ours = array_of(value.data if isinstance(value, Value) else value)
        if found := _difference(ours, array_of(y), 0):
            raise ModelError(
                f"qnn's {name!r} differs from the module's on the example, with {found}: it "
                "is random, keeps state, or changes a tensor outside PyTorch's operators"
            )


def check_calls(b: TorchBuilder) -> None:
    values = {**b.graph.constants}
    values |= {b.names[x.number]: array_of(x.data) for x in b.trace.inputs}
    results: dict[str, tuple[Call, int]] = {}
    for call in b.trace.calls:
        for index, y in enumerate(call.results):
            results.setdefault(b.names.get(y.number, ""), (call, index))
    last_use = {name: node for node in b.graph.nodes for name in node.inputs}
    for node in b.graph.nodes:
        inputs = [values[name] if name else None for name in node.inputs]
        for name, ours in zip(node.outputs, evaluate(node, inputs), strict=True):
            values[name] = _checked(ours, node, *results[name]) if name in results else ours
        for name in node.inputs:
            if last_use[name] is node:
                values.pop(name, None)


def _checked(ours: Array, node: Node, call: Call, index: int) -> Array:
    """Return PyTorch's result, if ours is the same."""
    value = call.results[index]
    theirs = array_of(value.data)
    rounds = value.scale is not None or call.op.startswith("quantized_decomposed")
    steps = np.inf if node.op == "DynamicLinear" or _departs(call, index) else STEPS * rounds
    operands = (array_of(x.data) for x in leaves(call.args) if isinstance(x, Value))
    if found := _difference(ours, theirs, steps, operands):
        raise ModelError(
            f"qnn differs from the module on the example, first at {call.op} in {call.name!r}, "
            f"with {found}"
        )
    return theirs
