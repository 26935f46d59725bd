"""Choosing between branches, and refusing inputs."""

from qnn.arrays import Array, Shape
from qnn.kernels.rows.conversion import emit_dequantize
from qnn.operations.record import Operation, same_shape
from qnn.operations.site import Input, Native, Site
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import View
from qnn.shapes.types import TensorType, unknown


def is_true(condition: Array) -> bool:
    return bool(condition.item())


def choose(condition: Array, then: Array, otherwise: Array) -> Array:
    return then if is_true(condition) else otherwise


def _chosen_shape(condition: TensorType, then: TensorType, otherwise: TensorType) -> Shape:
    pairs = zip(then.shape, otherwise.shape, strict=True)
    return tuple(a if a == b else unknown(a, b) for a, b in pairs)


def _prepare_choice(site: Site, condition: Input, then: Input, otherwise: Input) -> Native:
    held = then.held if then.held == otherwise.held else None

    def emit(schedule: Schedule, first: View, second: View, condition: Array) -> View:
        taken = first if is_true(condition) else second  # The other was never planned.
        return taken if held else emit_dequantize(schedule, taken)

    return Native(emit, (then, otherwise), (condition,), held)


def require(value: Array, condition: Array, *, message: str) -> Array:
    if not condition.all():
        raise ValueError(message)
    return value


OPERATIONS = {
    "If": Operation(choose, _chosen_shape, (1,), arguments=(0,), integer=_prepare_choice),
    "Require": Operation(require, same_shape, widens=False),
}
