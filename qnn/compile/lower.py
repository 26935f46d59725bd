"""Lowering: once for a model, each node becomes an instruction, and weights are packed."""

from dataclasses import dataclass, replace

from qnn.arrays import Array
from qnn.errors import ModelError
from qnn.graph.branches import Guards, find_guards
from qnn.graph.inference import Types, may_hold_sizes
from qnn.graph.ir import Graph, Node
from qnn.kernels.output import Quantization
from qnn.kernels.rows.conversion import emit_dequantize
from qnn.operations import MISFITS, MOVEMENT, OPERATIONS, RANDOM, SHAPE_READERS, fold
from qnn.operations.elementwise import clamp_bounds
from qnn.operations.evaluation import prepare
from qnn.operations.quantization import quantization_of
from qnn.operations.site import Input, Native, Site, Surroundings, Unsupported


@dataclass(frozen=True)
class Instruction:
    """Nodes that run as one: on native steps, in NumPy, or, if static, while a shape is bound."""

    node: Node
    outputs: tuple[str, ...]
    native: Native | None = None
    is_static: bool = False
    reason: str = ""
    """Why NumPy computes it. Moving data needs no excuse."""
    guards: Guards = ()

    @property
    def data(self) -> list[str]:
        if self.native is None:
            return [name for name in self.node.inputs if name]
        return [x.name for x in self.native.inputs if x]

    @property
    def settings(self) -> list[str]:
        """The tensors whose values its plan depends on."""
        names = [name for name, _ in self.guards]
        if self.native:
            return names + [x.name for x in self.native.arguments if x]
        return names + self.data * (self.is_static and self.node.op not in SHAPE_READERS)

    @property
    def reads(self) -> list[str]:
        return self.data + self.settings


def _find_static(graph: Graph, types: Types) -> set[str]:
    """Return what follows from constants and sizes, and the conditions on scalar inputs."""
    static = set(graph.constants)
    scalars = {
        x.name for x in graph.inputs if may_hold_sizes(types[x.name]) or x.shape in ((), (1,))
    }
    for node in graph.nodes:
        sources = set(filter(None, node.inputs))
        if node.op in RANDOM:
            continue
        if node.op in SHAPE_READERS or sources <= static:
            static.update(node.outputs)
        elif sources - static <= scalars:
            scalars.update(node.outputs)
    deciding: set[str] = set()
    for node in reversed(graph.nodes):
        if node.op == "If":
            deciding.add(node.inputs[0])
        if node.output in scalars and not deciding.isdisjoint(node.outputs):
            static.update(node.outputs)
            deciding.update(node.inputs)
    return static


class Lowering(Surroundings):
    def __init__(self, graph: Graph) -> None:
        results = frozenset(info.name for info in graph.outputs)
        super().__init__(graph.producers(), graph.consumers(), results)
        self._nodes = graph.nodes
        self._constants, self.guards, types = graph.constants, find_guards(graph), Types(graph)
        static = _find_static(graph, types)
        for name in (*graph.constants, *(info.name for info in graph.inputs), *self.producers):
            x = types[name]
            known = (name, None, name in static, self._rounded(name))
            self.inputs[name] = Input(x.dtype, x.dims, x.value, *known)
        for node in reversed(graph.nodes):
            self.demands.update((name, self._common_demand(name)) for name in node.outputs)

    def lower(self) -> list[Instruction]:
        """The result refers to this object, which must not keep it: a cycle would hold weights."""
        instructions, absorbed = [], self.absorbed
        for node in self._nodes:
            if node not in absorbed and not self.is_constant(node.output):
                instructions.append(self._lower(node))
                absorbed.update(instructions[-1].native.nodes if instructions[-1].native else ())
        self.shared.clear()
        return self._with_floats_for_numpy(self._needed(instructions))

    def is_constant(self, name: str) -> bool:
        """Whether a tensor is a constant, or made directly of constants as a weight is."""
        if (node := self.producers.get(name)) is None:
            return name in self._constants
        return node.op not in RANDOM and all(x in self._constants for x in node.inputs if x)

    def constant(self, x: Input) -> Array | None:
        if x.name in self._constants or not self.is_constant(x.name):
            return self._constants.get(x.name)
        node = self.producers[x.name]
        results = fold(node, [self._constants.get(name) for name in node.inputs])
        return results[node.outputs.index(x.name)]

    def _rounded(self, name: str) -> tuple[object, ...] | None:
        node = self.producers.get(name)
        if (
            not node
            or node.op != "DequantizeLinear"
            or node.attrs.get("block_size")
            or not self.is_constant(name)
        ):
            return None
        values, scale = (self._constants[source] for source in node.inputs[:2])
        axis = None if scale.size == 1 else node.attrs.get("axis", 1)
        return values, scale, self._constants.get(node.input(2), 0), axis

    def _common_demand(self, name: str) -> Quantization | None:
        if name in self.results:
            return None
        demands: list[Quantization | None] = []
        for node in self.consumers.get(name, ()):
            if node.op in SHAPE_READERS:
                continue
            if node.op != "Concat" and name in node.inputs[1:]:
                return None
            if OPERATIONS[node.op].commutes_with_rounding:
                used = (y for y in node.outputs if y in self.results or self.consumers.get(y))
                demands += (self.demands[y] for y in used)
            elif node.op == "QuantizeLinear":
                try:
                    demands.append(quantization_of(node, self))
                except Unsupported:
                    return None
            else:
                return None
        return demands[0] if len(set(demands)) == 1 else None

    def _site(self, node: Node) -> Site:
        site, readers = (
            Site(node, self, self.demands.get(node.output)),
            self.consumers.get(node.output, []),
        )
        if len(readers) != 1 or node.output in self.results:
            return site
        bounds = clamp_bounds(readers[0], self)
        return site._replace(bounds=bounds, with_clamp=(node, readers[0])) if bounds else site

    def _lower(self, node: Node) -> Instruction:
        plain = Instruction(node, node.outputs, guards=self.guards.get(node, ()))
        if all(self.inputs[name].is_static for name in node.outputs if name):
            return replace(plain, is_static=True)
        try:
            native = prepare(self._site(node), [self.inputs.get(name) for name in node.inputs])
        except Unsupported as reason:
            return replace(plain, reason="" if node.op in MOVEMENT else str(reason))
        except ModelError:
            raise
        except MISFITS as error:
            raise ModelError(f"{node} is malformed: {error}") from error
        outputs = native.nodes[-1].outputs if native.nodes else node.outputs
        for name in filter(None, outputs if native.held else ()):
            self.inputs[name] = replace(self.inputs[name], held=native.held)
        return replace(plain, outputs=outputs, native=native)

    def _needed(self, instructions: list[Instruction]) -> list[Instruction]:
        """Drop what later instructions took over."""
        live, kept = set(self.results), []
        for instruction in reversed(instructions):
            if not live.isdisjoint(instruction.outputs):
                live.update(instruction.reads)
                kept.append(instruction)
        return kept[::-1]

    def _with_floats_for_numpy(self, instructions: list[Instruction]) -> list[Instruction]:
        """Dequantize what steps hold as bytes and NumPy reads, as soon as it is made."""
        in_numpy = [each for each in instructions if not (each.native or each.is_static)]
        floats = {
            name: f"{name}\0float"
            for each in in_numpy
            for name in each.data
            if self.inputs[name].held
        }
        result = []
        for each in instructions:
            if not (each.native or each.is_static):
                inputs = tuple(floats.get(name, name) for name in each.node.inputs)
                each = replace(each, node=replace(each.node, inputs=inputs))
            result.append(each)
            for name in filter(floats.__contains__, each.outputs):
                x = self.inputs[name]
                self.inputs[floats[name]] = replace(x, name=floats[name], held=None)
                result.append(
                    replace(each, outputs=(floats[name],), native=Native(emit_dequantize, (x,)))
                )
        return result
