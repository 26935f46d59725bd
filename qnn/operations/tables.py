"""Element-wise nodes on quantized tensors: tables of 256 results, and integer arithmetic."""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from qnn.arrays import Array, Shape
from qnn.graph.ir import Node
from qnn.kernels.output import Quantization
from qnn.kernels.rows.quantized import (
    BYTES,
    emit_arithmetic,
    emit_channel_tables,
    emit_prelu,
    emit_scale_and_shift,
    emit_table,
    tabulate,
)
from qnn.operations.dtypes import DTYPES
from qnn.operations.evaluation import evaluate
from qnn.operations.site import Input, Native, Site, Unsupported
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, INT8, INT32, UINT8, View
from qnn.shapes.geometry import broadcast_shapes
from qnn.shapes.types import is_known
from qnn.tensor import QTensor, quantize

MOST_TABLE_NODES = 32
MOST_CHANNELS = 64  # whose tables fill half of an L1 cache


def _scalar(x: Input) -> Array | None:
    """Return a constant of one element, dequantized if need be, with floats in float64."""
    if x.dims is None or not is_known(x.dims) or x.size != 1 or (value := x.real()) is None:
        return None
    return value.astype(np.float64) if value.dtype.kind == "f" else value


def _computed(chain: tuple[Node, ...], values: dict[str, Array]) -> Array:
    for link in chain:
        (values[link.output],) = evaluate(link, [values.get(name) for name in link.inputs])
    return values[chain[-1].output]


def prepare_table(site: Site, *inputs: Input | None, **attrs: Any) -> Native:
    """Make one table of all the element-wise nodes from a quantized tensor to this one."""
    tables = site.graph.once("tables", dict[str, tuple[Input, tuple[Node, ...]]])
    roots, nodes = set(), dict[Node, None]()
    for x in filter(None, inputs):
        if x.held:
            roots.add(x)
        elif x.name in tables:
            roots.add(tables[x.name][0])
            nodes.update(dict.fromkeys(tables[x.name][1]))
        elif _scalar(x) is None:
            x.quantization()
    if len(roots) != 1 or len(nodes) >= MOST_TABLE_NODES:
        raise Unsupported("no integer operator combines its inputs")
    root, chain = tables[site.node.output] = roots.pop(), (*nodes, site.node)
    output = site.quantized_output()
    found = {
        name: _scalar(site.graph.inputs[name]) for link in chain for name in link.inputs if name
    }
    rank = max((value.ndim for value in found.values() if value is not None), default=0)
    scalars = {name: value.reshape(()) for name, value in found.items() if value is not None}
    table = tabulate(
        lambda real: _computed(chain, {root.name: real, **scalars}), root.quantization(), output
    )

    def emit(schedule: Schedule, x: View) -> View:
        return emit_table(
            schedule, schedule.reshape(x, (1,) * (rank - x.ndim) + x.shape), table, output
        )

    return Native(emit, (root,), held=output, nodes=chain)


def prepare_scale_and_shift(
    site: Site, x: Input, gain: Array, shift: Array, first_axis: int | None = None
) -> Native:
    """The constants start at `first_axis`, or else broadcast from the last."""
    if not (np.isfinite(gain).all() and np.isfinite(shift).all()):
        raise Unsupported("its constants do not give finite results")
    x.quantization()
    output = site.clamped_output()

    def emit(schedule: Schedule, x: View) -> View:
        spread = (..., *[None] * (0 if first_axis is None else x.ndim - first_axis - gain.ndim))
        return emit_scale_and_shift(schedule, x, gain[spread], shift[spread], output)

    return Native(emit, (x,), held=site.output, nodes=site.with_clamp)


def prepare_with_real_constant(site: Site, a: Input, b: Input) -> Native:
    """Add, Sub, Mul or Div of a quantized tensor and floats. A single float makes a table."""
    constant_first, op = bool(b.held) and a.is_static, site.node.op
    x, other = (b, a) if constant_first else (a, b)
    constant = other.real() if x.held else None
    if constant is None or constant.size == 1 or (constant_first and op == "Div"):
        return prepare_table(site, a, b)
    with np.errstate(all="ignore"):
        real, sign = constant.astype(np.float64), -1 if constant_first else 1
        one, zero = np.ones_like(real), np.zeros_like(real)
        gain, shift = {
            "Add": (one, real),
            "Sub": (sign * one, -sign * real),
            "Mul": (real, zero),
            "Div": (1 / real, zero),
        }[op]
    return prepare_scale_and_shift(site, x, gain, shift)


def _constant_view(schedule: Schedule, q: QTensor) -> View:
    """Return a view of a quantized constant, in the unsigned form that kernels read."""
    view = schedule.constant(q.astype(UINT8).values).quantized(q.scale, q.zero_point)
    return replace(view, dtype=q.dtype, flipped=q.dtype == INT8)


def prepare_arithmetic(site: Site, a: Input, b: Input) -> Native:
    usable = [
        q if q and q.axis is None and q.dtype != INT32 else None for q in (a.quantized, b.quantized)
    ]
    variables = tuple(x for x, q in zip((a, b), usable, strict=True) if q is None)
    if not all(x.held for x in variables) or site.output is None:
        return prepare_with_real_constant(site, a, b)
    output = site.clamped_output()

    def emit(schedule: Schedule, *views: View) -> View:
        remaining = iter(views)
        first, second = (
            next(remaining) if q is None else _constant_view(schedule, q) for q in usable
        )
        return emit_arithmetic(schedule, site.node.op, first, second, output)

    return Native(emit, variables, held=site.output, nodes=site.with_clamp)


def prepare_prelu(site: Site, x: Input, slope: Input) -> Native:
    slopes = slope.real() if x.held else None
    if slopes is None or not np.isfinite(slopes).all():
        return prepare_table(site, x, slope)
    output = site.quantized_output()
    return Native(functools.partial(emit_prelu, slopes=slopes, output=output), (x,), held=output)


def _pixel_chain(site: Site) -> tuple[tuple[Node, ...], dict[str, Array], Quantization]:
    """Follow the arithmetic after a Cast up to its quantization; return it with its constants."""
    chain, constants = [site.node], {}
    while (output := site.graph.demands.get(chain[-1].output)) is None:
        if not (reader := site.graph.only_reader(chain[-1], "Add", "Sub", "Mul", "Div")):
            raise Unsupported("its result is not quantized with one scale")
        (name,) = (other for other in reader.inputs if other != chain[-1].output)
        if (value := site.graph.inputs[name].value) is None or value.dtype != FLOAT32:
            raise Unsupported(f"{reader} after it has no float32 constant")
        constants[name] = value
        chain.append(reader)
    return tuple(chain), constants, output


class PixelTables(NamedTuple):
    tables: Array
    """A row for each channel, indexed by the input's byte."""
    spread: Shape
    """The shape that the constants broadcast to."""
    chain: tuple[Node, ...]
    output: Quantization


def pixel_tables(site: Site, x: Input) -> PixelTables:
    """Raw pixels: a Cast, arithmetic with a constant for each channel, and quantization.

    A channel has 256 possible values, so the chain becomes a table for each. The tables come from
    the references, in float32, and so hold exactly what those would have computed.
    """
    if not x.is_bytes or DTYPES.get(site.node.attrs["to"]) != FLOAT32:
        raise Unsupported("qnn has an integer operator only for 8-bit integers cast to float32")
    chain, constants, output = _pixel_chain(site)
    spread = broadcast_shapes(*(value.shape for value in constants.values()))
    channels = max(spread, default=1)
    if not 1 <= channels == math.prod(spread) <= MOST_CHANNELS:
        raise Unsupported("the constants after it are not one for each of a few channels")
    every = np.arange(256, dtype=np.uint8).view(x.dtype).reshape(-1, *[1] * len(spread))
    real = _computed(chain, {**constants, x.name: every}).reshape(256, channels).T
    tables = quantize(real, output.scale, output.unsigned_zero_point).values
    return PixelTables(tables, spread, chain, output)


def prepare_pixels(site: Site, x: Input, *, to: int) -> Native:
    tables, spread, chain, output = pixel_tables(site, x)
    channels = len(tables)

    def emit(schedule: Schedule, x: View) -> View:
        x = x.broadcast_to(broadcast_shapes(x.shape, spread))
        if channels == 1:
            return emit_table(schedule, x, tables[0, BYTES ^ 128 * (x.dtype == INT8)], output)
        axis = x.ndim - len(spread) + spread.index(channels)
        return emit_channel_tables(schedule, x, tables[:, BYTES ^ 128 * x.flipped], axis, output)

    return Native(emit, (x,), held=output, nodes=chain)
