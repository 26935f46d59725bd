"""Products of integers whose input's range is known only at run time.

DynamicLinear finds a range for each row, and DynamicConv for each sample. ONNX files spell one for
the whole tensor as DynamicQuantizeLinear, MatMulInteger or ConvInteger, Cast, Mul and Add, of which
the last four run as one step. Layers on one input, such as query, key and value, are one product.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from qnn.arrays import Array, ceil_div
from qnn.graph.ir import Node
from qnn.kernels.convolution.geometry import NO_WINDOW
from qnn.kernels.dynamic.product import DynamicFilter, Scaling
from qnn.kernels.dynamic.ranges import (
    Ranged,
    emit_quantize_rows,
    emit_quantize_samples,
    emit_quantize_tensor,
)
from qnn.kernels.rows.arithmetic import emit_all, emit_binary
from qnn.kernels.rows.maps import emit_cast
from qnn.operations import linear
from qnn.operations.affine import as_affine
from qnn.operations.convolution import checked_window, conv, convolved_shape, geometry_of
from qnn.operations.float_layers import emit_matmul
from qnn.operations.quantization import quantize_linear, spread
from qnn.operations.record import Operation, first_axis
from qnn.operations.site import Input, Native, Site, Surroundings, Unsupported
from qnn.operations.windows import channels_first, channels_last
from qnn.runtime import native
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, INT8, INT32, UINT8, View
from qnn.shapes.geometry import Ints, SlidingAttribute
from qnn.tensor import QTensor

RANKS = {  # of the weights
    **dict.fromkeys(("DynamicLinear", "MatMulInteger"), (2,)),
    **dict.fromkeys(("DynamicConv", "ConvInteger"), (3, 4, 5)),
}
EXACT_TERMS = 256  # so many products of two differences of bytes have a sum that float32 holds


def dynamic_quantize_linear(x: Array) -> tuple[Array, Array, Array]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.asarray((high - low) / 255 if high > low else 1, np.float32)
    zero_point = quantize_linear(np.asarray(-low), scale)
    return quantize_linear(x, scale, zero_point), scale, zero_point


def _centred(x: Array, zero_point: Array | None, axis: int) -> Array:
    """Subtract the zero point in float64, where BLAS sums products of 8-bit values exactly."""
    if zero_point is None:
        return x.astype(np.float64)
    return np.asarray(
        x.astype(np.float64) - (zero_point if zero_point.ndim > 1 else spread(zero_point, x, axis))
    )


def matmul_integer(
    a: Array, b: Array, a_zero_point: Array | None = None, b_zero_point: Array | None = None
) -> Any:
    sums = linear.matmul(_centred(a, a_zero_point, -2), _centred(b, b_zero_point, -1))
    return sums.astype(np.int64).astype(np.int32)


def conv_integer(
    x: Array,
    weight: Array,
    x_zero_point: Array | None = None,
    weight_zero_point: Array | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints | None = None,
    **window_attrs: SlidingAttribute,
) -> Array:
    x, weight = _centred(x, x_zero_point, 1), _centred(weight, weight_zero_point, 0)
    sums = conv(x, weight, group=group, kernel_shape=kernel_shape, **window_attrs)
    return sums.astype(np.int64).astype(np.int32)


class _Layer(NamedTuple):
    nodes: tuple[Node, ...]
    """The product, and the nodes after it that its step computes too."""
    weight: QTensor
    """Of shape (out, *kernel, in / groups). Its scales are not used."""
    scales: Array
    bias: Array
    input_scale: str = ""

    @property
    def kind(self) -> Hashable:
        """What layers must have in common to be one product."""
        product, weight = self.nodes[0], self.weight
        zero_point = product.op == "MatMulInteger" and product.input(2)
        return product.inputs[0], zero_point, self.input_scale, weight.dtype, weight.shape[1:]


def _inputs(site: Site, count: int) -> list[Any]:
    return [site.graph.inputs.get(site.node.input(index)) for index in range(count)]


def _float_layer(site: Site) -> _Layer:
    x, weight, bias = _inputs(site, 3)
    if x.dtype != FLOAT32:
        raise Unsupported(f"its input is {x.dtype}")
    if weight.ndim not in RANKS[site.node.op]:
        raise ValueError(f"its weight has shape {weight.shape}")
    q = linear.per_output_channel(linear.integer_weight(weight))
    q = q.transpose(0, *range(2, q.ndim), 1)
    linear.check_bias(addend := linear.constant_bias(site, bias), q)
    real = addend.dequantize() if isinstance(addend, QTensor) else addend
    zeros = np.zeros(q.shape[0])
    return _Layer((site.node,), q, zeros + q.scale, zeros if real is None else real)


def _integer_layer(site: Site) -> _Layer:
    graph, (x, weight, x_zero_point, zero_point) = site.graph, _inputs(site, 4)
    is_matrix, values = site.node.op == "MatMulInteger", graph.constant(weight)
    if not x.is_bytes or (x_zero_point and x_zero_point.dtype != x.dtype):
        raise Unsupported("its input and that input's zero point are not both uint8 or int8")
    if x_zero_point and x_zero_point.dims not in ((), (1,)):
        raise Unsupported("its input has more than one zero point")
    if values is None or not weight.is_bytes or not values.size:
        raise Unsupported("its weight is not an 8-bit constant")
    if values.ndim not in RANKS[site.node.op]:
        raise Unsupported(f"its weight has {values.ndim} dimensions")
    offsets = graph.constant(zero_point) if zero_point else np.zeros((), values.dtype)
    if offsets is None or offsets.ndim > 1 or offsets.dtype != values.dtype:
        raise Unsupported("its weight's zero point is not a constant vector of the weight's type")
    q = QTensor(values.T if is_matrix else channels_last(values), 1.0, offsets, 0)
    rank = (x.rank or 1) if is_matrix else values.ndim
    bare = _Layer((site.node,), q, np.ones(q.shape[0]), np.full(q.shape[0], -0.0))
    return _with_scaling(bare, graph, rank - 1 if is_matrix else 1, rank)


def _with_scaling(bare: _Layer, graph: Surroundings, axis: int, rank: int) -> _Layer:
    """Take in `Cast(sums) * (input scale * weight scales) + bias`, where those nodes follow."""
    (product,), outputs = bare.nodes, len(bare.bias)

    def per_channel(node: Node | None, x: str) -> tuple[Array, Array] | None:
        found = node and as_affine(node, x, lambda c: graph.constant(graph.inputs[c]), axis, rank)
        return found if found and {len(each) for each in found} <= {1, outputs} else None

    source = graph.producers.get(product.inputs[0])
    cast = graph.only_reader(product, "Cast")
    scaled = cast and graph.only_reader(cast, "Mul")
    if not (source and source.op == "DynamicQuantizeLinear" and cast and scaled):
        return bare
    both = graph.producers.get(scaled.inputs[scaled.inputs[0] == cast.output])
    if not both or both.op != "Mul" or graph.inputs[cast.output].dtype != FLOAT32:
        return bare
    input_scale = "".join(source.outputs[1:2])
    if input_scale not in both.inputs or not (factors := per_channel(both, input_scale)):
        return bare
    nodes, scales = (product, cast, scaled), bare.scales * factors[0]
    layer = bare._replace(nodes=nodes, scales=scales, input_scale=input_scale)
    added = graph.only_reader(scaled, "Add")
    if added and (terms := per_channel(added, scaled.output)):
        return layer._replace(nodes=(*nodes, added), bias=bare.bias + terms[1])
    return layer


def _with_siblings(site: Site, read: Callable[[Site], _Layer]) -> list[_Layer]:
    """Return the node's layer, and the later ones that can share its product."""
    layers = [read(site)]
    for node in site.graph.siblings(site.node):
        with contextlib.suppress(ValueError):  # it will say so itself, when its turn comes
            if (other := read(site._replace(node=node))).kind == layers[0].kind:
                layers.append(other)
    return layers


def _pack(site: Site, layers: Sequence[_Layer]) -> DynamicFilter:
    node, weight = site.node, site.graph.inputs[site.node.inputs[1]]
    if packed := site.graph.packed.get(weight.name):
        return packed  # type: ignore[no-any-return]
    geometry = geometry_of(node, weight.shape) if weight.ndim > 2 else NO_WINDOW
    names = tuple(each.nodes[0].inputs[1::2] for each in layers)
    return site.graph.once(
        (node.op, names, geometry),
        lambda: DynamicFilter([each.weight for each in layers], geometry),
    )


def _scaling(kind: int, layers: Sequence[_Layer]) -> Scaling:
    return Scaling.of(kind, [each.scales for each in layers], [each.bias for each in layers])


def _all_nodes(layers: Sequence[_Layer]) -> tuple[Node, ...]:
    """The last stands for all results."""
    nodes = [node for each in layers for node in each.nodes]
    return (*nodes, replace(nodes[-1], outputs=tuple(each.nodes[-1].output for each in layers)))


def _matrix_product(
    layers: Sequence[_Layer], packed: DynamicFilter, scaling: Scaling, ranged: Callable[..., Ranged]
) -> Callable[..., tuple[View, ...]]:
    """Return an emit function. `ranged` takes its arguments, with the input as a matrix."""
    edges = list(itertools.accumulate((len(each.bias) for each in layers), initial=0))

    def emit(schedule: Schedule, x: View, *ranges: View | None) -> tuple[View, ...]:
        if x.shape[-1:] != packed.shape[1:]:
            raise ValueError(f"it takes {packed.shape[1]} channels on the last axis")
        rows = schedule.reshape(x, (math.prod(x.shape[:-1]), packed.shape[1]))
        y = packed.emit(schedule, ranged(schedule, rows, *ranges), (), rows.shape[:1], scaling)
        y = schedule.reshape(y, (*x.shape[:-1], edges[-1]))
        if len(edges) == 2:
            return (y,)
        leading = (slice(None),) * (y.ndim - 1)
        return tuple(y[(*leading, slice(*pair))] for pair in itertools.pairwise(edges))

    return emit


def _convolution(
    node: Node, packed: DynamicFilter, scaling: Scaling, ranged: Callable[..., Ranged]
) -> Callable[..., View]:
    def emit(schedule: Schedule, x: View, *ranges: View | None) -> View:
        window = checked_window(node, x, packed.geometry, packed.shape[-1])
        images, pixels = ranged(schedule, channels_last(x), *ranges), (x.shape[0], *window.output)
        return channels_first(packed.emit(schedule, images, window.pads, pixels, scaling))

    return emit


def _prepare_floats(site: Site, x: Input, weight: Input, *bias: Any, **attrs: Any) -> Native:
    is_matrix = site.node.op == "DynamicLinear"
    layers = _with_siblings(site, _float_layer) if is_matrix else [_float_layer(site)]
    packed, scaling = _pack(site, layers), _scaling(native.SCALED_IN_TURN, layers)
    if packed.may_wrap:
        raise Unsupported("its sums may wrap")
    if not is_matrix:
        return Native(_convolution(site.node, packed, scaling, emit_quantize_samples), (x,))
    emit = _matrix_product(layers, packed, scaling, emit_quantize_rows)
    return Native(emit, (x,), nodes=_all_nodes(layers))


def _given_range(
    schedule: Schedule, x: View, scale: View | None, zero_point: View | None
) -> Ranged:
    zero_point = zero_point or schedule.constant(np.array(128 * (x.dtype == INT8), UINT8))
    x, zero_point = (
        replace(schedule.unsigned(each), dtype=UINT8, flipped=False) for each in (x, zero_point)
    )
    return Ranged(x, scale, schedule.reshape(zero_point, ()))


def _prepare_integers(
    site: Site, x: Input, weight: Input, zero_point: Input | None = None, *others: Any, **attrs: Any
) -> Native:
    is_matrix = site.node.op == "MatMulInteger"
    layers = _with_siblings(site, _integer_layer) if is_matrix else [_integer_layer(site)]
    scale, packed = site.graph.inputs.get(layers[0].input_scale), _pack(site, layers)
    scaling = _scaling(native.SCALED_AT_ONCE if scale else native.UNSCALED, layers)
    emit: Callable[..., Any] = (
        _matrix_product(layers, packed, scaling, _given_range)
        if is_matrix
        else _convolution(site.node, packed, scaling, _given_range)
    )
    return Native(emit, (x, scale, zero_point), nodes=_all_nodes(layers))


def _emit_centred(schedule: Schedule, x: View, zero_point: View | None, is_left: bool) -> View:
    x = emit_cast(schedule, x, FLOAT32)
    if zero_point is None:
        return x
    if zero_point.ndim == 1:
        shape = () if zero_point.size == 1 else (zero_point.size, 1)[: 1 + is_left]
        zero_point = schedule.reshape(zero_point, shape)
    return emit_binary(schedule, "subtract", x, emit_cast(schedule, zero_point, FLOAT32))


def _prepare_any_matrices(site: Site, a: Input, b: Input, *zero_points: Input | None) -> Native:
    """Where there is no weight to pack, as in attention, float tiles give the exact sums too."""
    if not all(x.is_bytes for x in (a, b, *zero_points) if x):
        raise Unsupported("its inputs are not 8-bit")
    cast = site.graph.only_reader(site.node, "Cast")
    cast = cast if cast and site.graph.inputs[cast.output].dtype == FLOAT32 else None

    def emit(schedule: Schedule, a: View, b: View, a_zero: Any = None, b_zero: Any = None) -> View:
        a, b = _emit_centred(schedule, a, a_zero, True), _emit_centred(schedule, b, b_zero, False)
        count = int(ceil_div(a.shape[-1], EXACT_TERMS)) if a.ndim and b.ndim else 1
        if count < 2 or a.shape[-1] != b.shape[-min(b.ndim, 2)]:  # a misfit is refused there
            return emit_cast(schedule, emit_matmul(schedule, a, b), FLOAT32 if cast else INT32)
        left, right, parts = (slice(None),) * (a.ndim - 1), (slice(None),) * (b.ndim - 2), []
        for first in range(0, count * EXACT_TERMS, EXACT_TERMS):
            some = slice(first, first + EXACT_TERMS)
            part = emit_matmul(schedule, a[(*left, some)], b[(*right, some)])
            parts.append(emit_cast(schedule, part, INT32))
        return emit_cast(schedule, emit_all(schedule, "add", *parts), FLOAT32 if cast else INT32)

    return Native(emit, (a, b, *zero_points), nodes=(site.node, cast) if cast else ())


def _prepare_range(site: Site, x: Input) -> Native:
    if x.dtype != FLOAT32:
        raise Unsupported(f"its input is {x.dtype}")
    return Native(emit_quantize_tensor, (x,))


OPERATIONS = {
    "ConvInteger": Operation(conv_integer, convolved_shape, (INT32,), integer=_prepare_integers),
    "DynamicConv": Operation(conv, convolved_shape, axes=first_axis, floating=_prepare_floats),
    "DynamicLinear": Operation(
        linear.linear, linear.linear_shape, axes=linear.linear_axes, floating=_prepare_floats
    ),
    "DynamicQuantizeLinear": Operation(
        dynamic_quantize_linear,
        lambda x: [x.dims, (), ()],
        (UINT8, FLOAT32, UINT8),
        widens=False,
        floating=_prepare_range,
    ),
    "MatMulInteger": Operation(
        matmul_integer,
        linear.product_shape,
        (INT32,),
        integer=_prepare_integers,
        floating=_prepare_any_matrices,
    ),
}
