"""The number of dimensions of tensors, as far as it follows from a graph without running it."""

from qnn.graph.ir import Graph, Node
from qnn.operations import ELEMENTWISE, normalization, pooling

_KEEP_RANK = {
    *normalization.OPERATIONS,
    *pooling.OPERATIONS,
    *("Conv", "ConvInteger", "ConvTranspose", "DynamicLinear", "Gemm", "Linear"),
    *("Cast", "DequantizeLinear", "DynamicQuantizeLinear", "Identity", "QuantizeLinear"),
    *("Concat", "DepthToSpace", "Pad", "Resize", "Slice", "SpaceToDepth", "Split", "Tile"),
    *("Attention", "RotaryEmbedding", "Transpose"),
}


class Ranks:
    """Answers for a graph that may still be growing, visiting each node once."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._visited = graph, 0
        self._lengths: dict[str, int | None] = {}
        self._known = {
            info.name: None if info.shape is None else len(info.shape) for info in graph.inputs
        }

    def of(self, name: str) -> int | None:
        for node in self._graph.nodes[self._visited :]:
            self._known[node.output] = self._infer(node)
            self._lengths[node.output] = self._infer_length(node)
        self._visited = len(self._graph.nodes)
        return self._lookup(name)

    def _lookup(self, name: str) -> int | None:
        constant = self._graph.constants.get(name)
        return self._known.get(name) if constant is None else constant.ndim

    def _length(self, name: str) -> int | None:
        constant = self._graph.constants.get(name)
        return self._lengths.get(name) if constant is None else constant.size

    def _infer_length(self, node: Node) -> int | None:
        """Follow exporters' way to build a target shape: a Concat of unsqueezed scalars."""
        if node.op == "Unsqueeze" and self._lookup(node.input(0)) == 0:
            return 1
        if node.op == "Concat":
            lengths = [self._length(name) for name in node.inputs]
            return None if None in lengths else sum(filter(None, lengths))
        return self._length(node.input(0)) if node.op == "Cast" else None

    def _infer(self, node: Node) -> int | None:
        first, second = self._lookup(node.input(0)), self._graph.constants.get(node.input(1))
        if node.op in _KEEP_RANK:
            return first
        if node.op in ("Flatten", "Shape"):
            return 2 if node.op == "Flatten" else 1
        if node.op == "Gather":
            indices = self._lookup(node.input(1))
            return None if first is None or indices is None else first + indices - 1
        if node.op in ELEMENTWISE or node.op in ("MatMul", "MatMulInteger"):
            ranks = [self._lookup(name) for name in node.inputs if name]
            if None in ranks or (node.op not in ELEMENTWISE and 1 in ranks[:2]):
                return None
            return max(filter(None, ranks), default=0)
        if node.op == "Reshape":
            return self._length(node.input(1))
        if second is None or not second.size:
            return None
        if first is not None and node.op == "Unsqueeze":
            return first + second.size
        if first is not None and (node.op == "Squeeze" or node.op.startswith("Reduce")):
            kept = node.attrs.get("keepdims", node.op != "Squeeze")
            return first if kept else first - second.size
        return None
