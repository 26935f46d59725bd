"""From a file to a Graph: check the operators, translate them, name the inputs and outputs."""

import os
import struct
import warnings
from dataclasses import replace
from pathlib import Path

from qnn.errors import ModelError
from qnn.formats.tflite_import import audio, layers, maths, movement  # noqa: F401 (they register)
from qnn.formats.tflite_import.batch import batched_tensors
from qnn.formats.tflite_import.builder import TRANSLATORS, TFLiteBuilder, describe
from qnn.formats.tflite_import.recurrent import is_streaming
from qnn.formats.tflite_import.schema import Subgraph, Tensor, TFLiteOp, parse
from qnn.graph.ir import Graph
from qnn.graph.validate import validate

TAKE_COMPLEX = {"COMPLEX_ABS", "REAL", "IMAG", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE"}
TAKE_COMPLEX |= {"SLICE", "STRIDED_SLICE"}
# The schema package verifies nothing: a bad offset surfaces as any of these.
DAMAGE = (ValueError, TypeError, LookupError, ArithmeticError, struct.error, RecursionError)


def read_tflite(path: str | os.PathLike[str], *, carry_state: bool = False) -> Graph:
    """Read a .tflite file.

    Each call of the result starts from fresh state. With `carry_state`, each variable becomes
    one more input, "state0" and so on, and one more output, "state0.next".
    """
    contents = Path(path).read_bytes()
    if contents[4:8] != b"TFL3":
        raise ModelError(f"{path} is truncated or not a TFLite file: it starts {contents[:8]!r}")
    try:
        subgraphs = parse(contents)
    except DAMAGE as error:
        raise ModelError(f"{path} is truncated or damaged: {error}") from error
    operators = [op for subgraph in subgraphs for op in subgraph.operators]
    TRANSLATORS.refuse_others((_full_kind(op), op.name) for op in operators)
    try:
        graph = _translate(subgraphs, carry_state)
        validate(graph)
        streams = any(map(is_streaming, operators))
    except DAMAGE as error:
        raise ModelError(f"{path}: {error}") from error
    if streams and not carry_state:
        warnings.warn(
            f"{path} keeps state between calls in LiteRT, but in qnn each call starts afresh. To "
            "stream, use qnn.load(path, carry_state=True) and pass the state from call to call",
            stacklevel=4,
        )
    return graph


def _full_kind(op: TFLiteOp) -> str:
    is_complex = op.kind not in TAKE_COMPLEX and any("COMPLEX" in x.type for x in op.inputs)
    return f"{op.kind} of complex numbers" if is_complex else op.kind


def _translate(subgraphs: list[Subgraph], carry_state: bool) -> Graph:
    main = subgraphs[0]
    if not main.outputs:
        raise ValueError("it has no output")
    b = TFLiteBuilder(subgraphs, batched_tensors(main), carry_state)
    graph, names = b.graph, dict(b.names)

    def shape(tensor: Tensor) -> tuple[int | None, ...]:
        return (None, *tensor.signature[1:]) if tensor in b.batched else tensor.signature

    graph.inputs = [describe(b.names.pop(x), x, shape(x)) for x in dict.fromkeys(main.inputs)]
    b.inline(0, [names[tensor] for tensor in main.inputs])
    for tensor in dict.fromkeys(main.outputs):
        if b.raw(tensor) != names[tensor]:
            graph.add("Identity", b.raw(tensor), output=names[tensor])
    # Converters leave the shape empty where they do not know it.
    graph.outputs = [describe(names[y], y, shape(y) or None) for y in main.outputs]
    for variable, info in b.state.items():
        last = b.variables[variable] if isinstance(variable, str) else b.raw(variable)
        graph.inputs.append(info)
        graph.outputs.append(
            replace(info, name=graph.add("Identity", last, name=f"{info.name}.next"))
        )
    return graph
