"""What every importer shares: a table of translators, and the builder that they append with."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from qnn.arrays import Array, DType
from qnn.errors import ModelError, unsupported_operators
from qnn.graph.ir import Graph, Node, Operand
from qnn.operations import MISFITS, fold
from qnn.operations.dtypes import DTYPE_CODES
from qnn.shapes.limits import MAX_NODES, outputs_limited_to

MAX_WORK = 4 * MAX_NODES  # bounds even a loop that adds no node
MAX_KNOWN = 1 << 24  # elements that a value computed while importing may grow to

Translator = TypeVar("Translator")


class Translators(dict[str, Translator]):
    """The operators that a format's importer supports, each with what translates it."""

    def register(self, *kinds: str) -> Callable[[Translator], Translator]:
        def add(translator: Translator) -> Translator:
            self.update(dict.fromkeys(kinds, translator))
            return translator

        return add

    def refuse_others(self, nodes: Iterable[tuple[str, str]]) -> None:
        """Raise one error for all the (operator, node's name) pairs that have no translator."""
        unsupported = defaultdict(list)
        for kind, name in nodes:
            if kind not in self:
                unsupported[kind].append(name)
        if unsupported:
            raise unsupported_operators(unsupported)


class GraphBuilder:
    """Appends to a Graph. A value is a tensor's name there, and an array becomes a constant."""

    def __init__(self, graph: Graph | None = None) -> None:
        self.graph = Graph() if graph is None else graph
        self.graph.names.add("")  # it means an omitted input
        self.label = ""
        """The name that new nodes get: that of the operator being translated."""
        self._producers: dict[str, Node] = {}
        self._known: dict[str, Array | None] = {}
        self._work = 0

    @contextlib.contextmanager
    def translating(self, kind: str, name: str) -> Iterator[None]:
        """Name the nodes of this block after one operator, and blame it for what goes wrong."""
        outer, self.label = self.label, name or kind
        try:
            yield
        except ModelError:
            raise
        except MISFITS as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ModelError(f"cannot import {kind} node {name!r}: {cause}") from error
        finally:
            self.label = outer

    def spend(self, work: int) -> None:
        """Count steps of the import, so that no loop or call in a small file runs for long."""
        self._work += work
        if self._work > MAX_WORK or len(self.graph.nodes) > MAX_NODES:
            raise ModelError(f"the model has more than {MAX_NODES} nodes, which is the limit")

    def add(self, op: str, *inputs: Operand, **attrs: Any) -> str:
        """Append a node and return its result. `output=` names that, and `name=` the node."""
        return self.write(op, inputs, [attrs.pop("output", "")], **attrs)[0]

    def add_many(self, op: str, count: int, *inputs: Operand, **attrs: Any) -> tuple[str, ...]:
        return self.write(op, inputs, [""] * count, **attrs)

    def write(
        self,
        op: str,
        inputs: Iterable[Operand],
        outputs: Iterable[str],
        name: str = "",
        **attrs: Any,
    ) -> tuple[str, ...]:
        """Append a node whose results have the given names, or fresh ones for empty strings."""
        self.spend(1)
        name = name or self.label or op
        sources = [
            x if isinstance(x, str) else self.graph.constant(x, f"{name}.{index}")
            for index, x in enumerate(inputs)
        ]
        while sources and not sources[-1]:
            sources.pop()
        results = tuple(output or self.graph.fresh_name(name) for output in outputs)
        self.graph.names.update(results)
        self.graph.nodes.append(node := Node(op, tuple(sources), results, attrs, name))
        self._producers.update(dict.fromkeys(results, node))
        return results

    def rename(self, value: str, name: str) -> str:
        """Give a result of the last node, which nothing reads yet, the name that the file uses."""
        node = self.graph.nodes[-1]
        outputs = tuple(name if old == value else old for old in node.outputs)
        self.graph.nodes[-1] = node = replace(node, outputs=outputs)
        self._producers.update(dict.fromkeys(outputs, node))
        return name

    def known(self, value: str) -> Array | None:
        """Compute a value that depends on constants only, such as a loop's counter."""
        if value in self.graph.constants:
            return self.graph.constants[value]
        if value not in self._known and (node := self._producers.get(value)):
            self._known[value] = None
            if all(self.known(name) is not None for name in filter(None, node.inputs)):
                inputs = [self.known(name) for name in node.inputs]
                with outputs_limited_to(MAX_KNOWN):
                    results = fold(node, inputs)
                self._known.update(zip(node.outputs, results, strict=False))
        return self._known.get(value)

    def cast(self, value: str, dtype: DType | type) -> str:
        return self.add("Cast", value, to=DTYPE_CODES[np.dtype(dtype)])

    def transpose(self, value: str, order: Sequence[int]) -> str:
        if value in self.graph.constants:
            return self.graph.constant(self.graph.constants[value].transpose(order), value)
        return self.add("Transpose", value, perm=tuple(order))

    def dequantize(self, value: Operand, scale: Any, zero_point: Array, axis: int = 0) -> str:
        """`zero_point` has the integers' type; `axis` counts only if there are several scales."""
        return self._convert("DequantizeLinear", value, scale, zero_point, axis)

    def quantize(self, value: str, scale: Any, zero_point: Array, axis: int = 0) -> str:
        return self._convert("QuantizeLinear", value, scale, zero_point, axis)

    def _convert(self, op: str, value: Operand, scale: Any, zero_point: Array, axis: int) -> str:
        attrs: dict[str, Any] = {"axis": axis} if np.ndim(scale) else {}
        return self.add(op, value, np.asarray(scale, np.float32), zero_point, **attrs)


def channels_first(rank: int = 4) -> tuple[int, ...]:
    """Return the order of axes that turns a channels-last tensor into the Graph's layout."""
    return (0, rank - 1, *range(1, rank - 1))


def channels_last(rank: int = 4) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def unpack_bits(packed: Array, bits: int, dtype: DType) -> Array:
    """Split each byte of the last axis into int8 or uint8 values, from its lowest bits up."""
    raised = packed[..., None] << np.arange(8 - bits, -1, -bits).astype(np.uint8)
    values = raised.view(dtype) >> (8 - bits)  # The shift back extends the sign.
    return np.asarray(values.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits))
