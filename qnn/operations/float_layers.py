"""Preparing products of floats, and what all layers with a float weight share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from qnn.arrays import Array, DType, Shape
from qnn.graph.ir import Node
from qnn.kernels.convolution.floating import FloatFilter
from qnn.kernels.convolution.geometry import NO_WINDOW
from qnn.kernels.matrix.floating import Ending, emit_product
from qnn.kernels.output import UNBOUNDED
from qnn.kernels.rows.arithmetic import emit_binary
from qnn.kernels.rows.maps import emit_cast
from qnn.operations.affine import AFFINE, as_affine
from qnn.operations.elementwise import clamp_bounds
from qnn.operations.site import Input, Native, Site, Surroundings, Unsupported
from qnn.operations.tails import Tail, find_tail
from qnn.runtime.memory import frozen
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, View
from qnn.shapes.geometry import broadcast_shapes


def float_type(*inputs: Input | None) -> DType:
    """Return the one type of some inputs, if it is float32 or float16."""
    dtypes = {x.dtype for x in inputs if x}
    if dtypes not in ({FLOAT32}, {np.dtype(np.float16)}):
        raise Unsupported(f"its inputs are {' and '.join(sorted(map(str, dtypes)))}")
    return dtypes.pop()


def in_float32(emit: Callable[..., Any], dtype: DType) -> Callable[..., Any]:
    """Let an emit function of float32 views take and give views of `dtype`."""

    def typed(schedule: Schedule, *operands: Any) -> Any:
        def cast(x: Any, source: DType, target: DType) -> Any:
            fits = isinstance(x, View) and x.dtype == source
            return emit_cast(schedule, x, target) if fits else x

        found = emit(schedule, *(cast(x, dtype, FLOAT32) for x in operands))
        if isinstance(found, View):
            return cast(found, FLOAT32, dtype)
        return tuple(cast(y, FLOAT32, dtype) for y in found)

    return emit if dtype == FLOAT32 else typed


def float_constant(site: Site, x: Input, role: str) -> Array:
    """Return a constant as float32, in memory that nobody can change."""
    if (value := site.graph.constant(x)) is None:
        raise Unsupported(f"its {role} is not a constant")
    if not value.size:
        raise Unsupported(f"its {role} is empty")
    return frozen(value) if value.dtype == FLOAT32 else value.astype(FLOAT32)


class Folded(NamedTuple):
    """A layer together with the nodes after it that it computes too."""

    layer: Any
    ending: Ending
    tail: Tail
    axes: Shape
    """Those of a Transpose among the nodes, as every layer of a TFLite file has one."""
    nodes: tuple[Node, ...]


def _fold_readers(
    graph: Surroundings, nodes: list[Node], weight: Array, bias: Array, axis: int, rank: int
) -> tuple[Array, Array, list[Node]]:
    """Return a factor for each output, the new bias, and the nodes that those account for."""
    nodes, factor = list(nodes), np.ones(len(bias))
    largest = max(weight.max(), -weight.min()) if graph.only_reader(nodes[-1], *AFFINE) else 0
    while (reader := graph.only_reader(nodes[-1], *AFFINE)) and len(reader.outputs) == 1:
        with np.errstate(all="ignore"):
            found = as_affine(
                reader, nodes[-1].output, lambda x: graph.constant(graph.inputs[x]), axis, rank
            )
            if not found or {len(each) for each in found} - {1, len(bias)}:
                break
            wanted = factor * found[0], bias * found[0] + found[1]
            fits = np.isfinite(np.array([wanted[0] * largest, wanted[1]], FLOAT32)).all()
        if not fits or graph.inputs[reader.output].dtype != graph.inputs[nodes[0].output].dtype:
            break
        factor, bias = wanted
        nodes.append(reader)
    return factor, bias, nodes


def fold_layer(
    site: Site,
    weight: Input,
    values: Array,
    bias: Input | None,
    channels: tuple[int, int],
    pack: Callable[[Array], Any],
) -> Folded:
    """Pack `values`, which are the weight with its outputs first.

    `channels` is the result's axis of channels and its rank.
    """
    addend = np.zeros(len(values)) if bias is None else float_constant(site, bias, "bias")
    if addend.shape != values.shape[:1]:
        raise ValueError(f"bias must have shape {values.shape[:1]}, got {addend.shape}")
    (axis, rank), nodes = channels, [site.node]
    axes = tuple(range(rank))
    turn = site.graph.only_reader(site.node, "Transpose")
    if turn and sorted(turn.attrs.get("perm", ())) == list(axes):
        axes, nodes = tuple(turn.attrs["perm"]), [*nodes, turn]
    axis = axes.index(axis)
    factor, addend, nodes = _fold_readers(site.graph, nodes, values, addend, axis, rank)
    if (factor == 1).all():
        layer = site.packed(weight, lambda: pack(values))
    else:
        scaled = np.empty_like(values)
        np.multiply(values.T, factor, out=scaled.T)
        layer = pack(scaled)
    tail = Tail()
    if isinstance(layer, FloatFilter) and layer.takes_tails and weight.dtype == FLOAT32:
        tail = find_tail(site, nodes[-1], axes, axis, len(values))
    nodes += tail.nodes
    bounds = site.bounds if len(nodes) == 1 and not site.with_clamp else UNBOUNDED
    clamp = site.graph.only_reader(nodes[-1], "Relu", "Clip")
    if clamp and (found := clamp_bounds(clamp, site.graph)):
        bounds, nodes = found, [*nodes, clamp]
    return Folded(layer, Ending.of(addend, bounds), tail, axes, tuple(nodes) if nodes[1:] else ())


def emit_matmul(schedule: Schedule, a: View, b: View) -> View:
    """Multiply as NumPy does: a vector is a row on the left and a column on the right."""
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"cannot multiply shapes {a.shape} and {b.shape}")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = batch + a.shape[-2:-1] + b.shape[1:][-1:]
    a = a if a.ndim > 1 else schedule.reshape(a, (1, *a.shape))
    b = b if b.ndim > 1 else schedule.reshape(b, (*b.shape, 1))
    return schedule.reshape(emit_product(schedule, a, b, batch), shape)


def _swapped(x: View) -> View:
    return x.transpose((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)) if x.ndim > 1 else x


def prepare_matmul(site: Site, a: Input, b: Input) -> Native:
    return Native(in_float32(emit_matmul, float_type(a, b)), (a, b))


def prepare_linear(site: Site, x: Input, weight: Input, bias: Input | None = None) -> Native:
    dtype = float_type(x, weight, bias)
    try:
        values, rank = float_constant(site, weight, "weight"), x.rank or 1
        if values.ndim != 2 or (bias and bias.dims != values.shape[:1]):
            raise Unsupported("it broadcasts")
        pack = functools.partial(FloatFilter, geometry=NO_WINDOW)
        folded = fold_layer(site, weight, values, bias, (rank - 1, rank), pack)
    except Unsupported:
        return prepare_gemm(site, x, weight, bias, transB=1)
    layer, ending, tail, axes, nodes = folded

    def emit(schedule: Schedule, x: View, addend: View | None) -> View:
        product = functools.partial(layer.emit_linear, schedule, x)
        shape = (*x.shape[:-1], layer.outputs)
        y = tail.emit(schedule, product, ending, shape, tail.addend_view(addend))
        return y.transpose(axes) if rank > 1 else y

    return Native(in_float32(emit, dtype), (x, tail.addend), nodes=nodes)


def prepare_gemm(
    site: Site,
    a: Input,
    b: Input,
    c: Input | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Native:
    dtype, layer = float_type(a, b, c), None
    if b.rank == 2 and (values := site.graph.constant(b)) is not None and values.size:
        weight = (values if transB else values.T).astype(FLOAT32, copy=False)
        layer = site.packed(b, lambda: FloatFilter(weight, NO_WINDOW))

    def emit(schedule: Schedule, a: View, b: View | None, c: View | None) -> View:
        a = _swapped(a) if transA else a
        if layer:
            y = layer.emit_linear(schedule, a, Ending.of(np.zeros(layer.outputs)))
        else:
            assert b
            y = emit_matmul(schedule, a, _swapped(b) if transB else b)
        y = y if alpha == 1 else emit_binary(schedule, "multiply", y, alpha)
        if c and beta != 1:
            c = emit_binary(schedule, "multiply", c, beta)
        return emit_binary(schedule, "add", y, c) if c else y

    return Native(in_float32(emit, dtype), (a, None if layer else b, c if beta else None))
