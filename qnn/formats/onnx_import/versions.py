"""Which opsets qnn reads: old ones are raised by ONNX's converter, and newer ones are refused."""

from collections.abc import Iterable

from qnn.errors import ModelError, import_extra
from qnn.formats.onnx_import.tensors import onnx

OLDEST_OPSET, NEWEST_OPSET = 7, 29
_NEWEST_MICROSOFT = 1


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return dict(sorted((domain_of(entry.domain), entry.version) for entry in imports))


def _has_changed(op: str, older: int, newer: int) -> bool:
    """An operator that the installed onnx package does not know may have changed."""
    if newer > onnx.defs.onnx_opset_version() or not onnx.defs.has(op, newer):
        return True
    return bool(onnx.defs.get_schema(op, newer).since_version > older)


def check_version(domain: str, op: str, opset: int) -> None:
    """Refuse an operator whose definition in this opset is not one that qnn follows."""
    if opset > _NEWEST_MICROSOFT if domain else opset > NEWEST_OPSET:
        newest = _NEWEST_MICROSOFT if domain else NEWEST_OPSET
        if domain or _has_changed(op, newest, opset):
            raise ModelError(
                f"{op} is of {domain or 'ONNX'} opset {opset}, and qnn knows its meaning up to "
                f"opset {newest}: export the model for an older opset, or upgrade qnn"
            )
    if not domain and opset < OLDEST_OPSET and _has_changed(op, opset, OLDEST_OPSET):
        raise ModelError(
            f"{op} is of opset {opset}; in a function qnn reads {OLDEST_OPSET} or later"
        )


def upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model in an opset that qnn reads."""
    opset = opsets_of(model.opset_import).get("", NEWEST_OPSET)
    ops = {node.op_type for node in model.graph.node if not domain_of(node.domain)}
    if opset >= OLDEST_OPSET or not any(_has_changed(op, opset, OLDEST_OPSET) for op in ops):
        return model
    converter = import_extra("onnx.version_converter", "onnx")
    try:
        _check_nodes(model)
        return converter.convert_version(_with_aligned_operands(model), OLDEST_OPSET)
    except (
        RuntimeError,
        converter.ConvertError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
    ) as error:
        cause = str(error).rpartition("failed: ")[2]
        raise ModelError(
            f"the model is of opset {opset}, and ONNX cannot convert it to {OLDEST_OPSET}: {cause}"
        ) from error


def _check_nodes(model: onnx.ModelProto) -> None:
    """The converter is C++ that trusts each node to have its inputs and attributes."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = model.ir_version, opsets_of(model.opset_import)
    for node in model.graph.node:
        onnx.checker.check_node(node, context)


def _with_aligned_operands(model: onnx.ModelProto) -> onnx.ModelProto:
    """Old operators broadcast their second input from a given axis, which the converter misreads.

    That input gets trailing axes of size 1 instead.
    """
    model = onnx.shape_inference.infer_shapes(model)
    graph, nodes = model.graph, []
    ranks = {tensor.name: len(tensor.dims) for tensor in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        if value.type.tensor_type.HasField("shape"):
            ranks[value.name] = len(value.type.tensor_type.shape.dim)
    for node in graph.node:
        attrs = {attribute.name: attribute for attribute in node.attribute}
        if node.op_type == "PRelu" or attrs.keys() >= {"axis", "broadcast"}:
            if not ranks.keys() >= set(node.input):
                raise RuntimeError(f"the inputs of {node.op_type} node {node.name!r} have no rank")
            whole, part = (ranks[name] for name in node.input)
            first = attrs["axis"].i if "axis" in attrs else 1  # A PRelu's slopes are by channel.
            if added := range(part, whole - first % max(whole, 1)):
                aligned = f"{node.output[0]}/aligned"
                nodes.append(
                    onnx.helper.make_node("Unsqueeze", node.input[1:], [aligned], axes=added)
                )
                node.input[1] = aligned
            if "axis" in attrs:
                node.attribute.remove(attrs["axis"])
        nodes.append(node)
    ordered = onnx.GraphProto(node=nodes)
    graph.ClearField("node")
    graph.MergeFrom(ordered)
    return model
