"""From a file to a Graph: check the operators, translate them, name the inputs and outputs."""

import os
import struct
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from qnn.errors import ModelError
from qnn.formats.tflite_import.batch import with_free_batch
from qnn.formats.tflite_import.builder import TRANSLATORS, TFLiteBuilder, Variable, describe
from qnn.formats.tflite_import.schema import Signature, Subgraph, Tensor, TFLiteOp, parse
from qnn.graph.ir import Graph, State
from qnn.graph.validate import validate

TAKE_COMPLEX = {"COMPLEX_ABS", "REAL", "IMAG", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE"}
TAKE_COMPLEX |= {"SLICE", "STRIDED_SLICE"}
CALLED = {"WHILE": ("Cond", "Body"), "IF": ("Then", "Else"), "CALL_ONCE": ("Init",)}
CALLED |= {"STABLEHLO_COMPOSITE": ("Decomposition",)}
# The schema package verifies nothing: a bad offset surfaces as any of these.
DAMAGE = (ValueError, TypeError, LookupError, ArithmeticError, struct.error, RecursionError)


def read_tflite(
    path: str | os.PathLike[str], *, carry_state: bool | None = None, signature: str | None = None
) -> Graph:
    """Read a .tflite file; `qnn.load` explains the options."""
    contents = Path(path).read_bytes()
    if contents[4:8] != b"TFL3":
        raise ModelError(f"{path} is truncated or not a TFLite file: it starts {contents[:8]!r}")
    try:
        subgraphs, signatures = parse(contents)
    except DAMAGE as error:
        raise ModelError(f"{path} is truncated or damaged: {error}") from error
    entry = _entry(signatures, signature)
    try:
        TRANSLATORS.refuse_others((_full_kind(op), op.name) for op in _reachable(subgraphs, entry))
        # Which variables are state shows only once a call has been translated.
        b = _translate(subgraphs, entry, ())
        changed = b.changed_variables()
        if carry_state and changed:
            b = _translate(subgraphs, entry, changed)
        validate(b.graph)
        graph = with_free_batch(b.graph)
    except DAMAGE as error:
        raise ModelError(f"{path}: {error}") from error
    if carry_state is None and not b.streaming.isdisjoint(changed):
        raise ModelError(
            f"{path} is a streaming model, which keeps state from call to call. Load it with "
            "carry_state=True and call model.stream(), or with carry_state=False to start each "
            "call afresh; the command has --carry-state and --no-carry-state"
        )
    return graph


def _entry(signatures: list[Signature], key: str | None) -> Signature:
    """Return the signature of that name, or by default that of the first subgraph."""
    for signature in signatures:
        if signature.key == key or (key is None and signature.subgraph == 0):
            return signature
    if key is not None:
        raise ModelError(f"the file has no signature {key!r}: it has {[s.key for s in signatures]}")
    return Signature("", 0, [], [])


def _reachable(subgraphs: list[Subgraph], entry: Signature) -> Iterator[TFLiteOp]:
    """Yield the operators that a call may run; another signature may be for training."""
    pending, seen = [entry.subgraph], set[int]()
    while pending:
        if (index := pending.pop()) not in seen and 0 <= index < len(subgraphs):
            seen.add(index)
            for op in subgraphs[index].operators:
                yield op
                pending += (op.option(f"{role}SubgraphIndex") for role in CALLED.get(op.kind, ()))


def _full_kind(op: TFLiteOp) -> str:
    is_complex = op.kind not in TAKE_COMPLEX and any("COMPLEX" in x.type for x in op.inputs)
    return f"{op.kind} of complex numbers" if is_complex else op.kind


def _translate(
    subgraphs: list[Subgraph], entry: Signature, carried: Collection[Variable]
) -> TFLiteBuilder:
    main = subgraphs[entry.subgraph]
    if not main.outputs:
        raise ValueError("it has no output")
    b = TFLiteBuilder(subgraphs, main, carried)
    graph, names = b.graph, dict(b.names)

    inputs = list(dict.fromkeys(main.inputs))
    graph.inputs = [
        describe(b.names.pop(x), x, x.signature, alias)
        for x, alias in zip(inputs, _aliases(inputs, entry.inputs), strict=True)
    ]
    b.inline(entry.subgraph, [names[tensor] for tensor in main.inputs])
    for tensor in dict.fromkeys(main.outputs):
        if b.raw(tensor) != names[tensor]:
            graph.add("Identity", b.raw(tensor), output=names[tensor])
    graph.outputs = [
        describe(names[y], y, y.signature or None, alias)  # an empty shape may be an unknown one
        for y, alias in zip(main.outputs, _aliases(main.outputs, entry.outputs), strict=True)
    ]
    for variable, (name, like) in b.first_reads.items():
        if variable in carried:
            _add_state(b, variable, name, like)
    return b


def _aliases(tensors: list[Tensor], pairs: list[tuple[Tensor, str]]) -> list[str]:
    """Give each tensor its name in a signature; one that is listed twice has two."""
    unused: dict[Tensor, list[str]] = {}
    for tensor, alias in reversed(pairs):
        unused.setdefault(tensor, []).append(alias)
    return [unused[tensor].pop() if unused.get(tensor) else "" for tensor in tensors]


def _add_state(b: TFLiteBuilder, variable: Variable, name: str, like: Tensor) -> None:
    first = b.known(b.initial_value(variable, like))
    if first is None:
        raise ValueError(f"the first value of {like.name!r} is not a constant")
    fits = first.ndim == like.rank and all(
        size in (None, found) for size, found in zip(like.signature, first.shape, strict=True)
    )
    info = describe(name, like, like.signature if fits else None)
    output = b.graph.add("Identity", b.variable(variable, like), name=f"{name}.next")
    values = first.ravel()
    values = values[:1] if (values == values[:1]).all() else values
    b.graph.inputs.append(replace(info, state=State(output, first.shape, tuple(values.tolist()))))
    b.graph.outputs.append(replace(info, name=output))
