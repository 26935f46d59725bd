"""Nearest and bilinear resizing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from qnn.arrays import int64
from qnn.ops import arguments
from qnn.ops.arguments import Shaped, Sizes
from qnn.ops.base import Operator
from qnn.ops.node import HeldNode
from qnn.runtime.view import FLOAT32
from qnn.shapes.geometry import MAX_STEP, resize_target

MODES = ("nearest", "nearest-exact", "linear", "bilinear")


def _check_factor(value: Any) -> float:
    if not 0 < (factor := arguments.check_number(value, "scale_factor")) < MAX_STEP:
        raise ValueError(f"scale_factor must be positive and under {MAX_STEP}, got {value}")
    return factor


class Resize(Operator):
    """Resize (n, length, c) or (n, h, w, c), as `torch.nn.Upsample` does.

    Without an output scale and zero point, the result keeps the input's.
    """

    keeps_floats = True

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        *,
        output_scale: float | None = None,
        output_zero_point: int | None = None,
        output_dtype: DTypeLike | None = None,
    ) -> None:
        if (size is None) == (scale_factor is None):
            raise ValueError(f"give either size or scale_factor, got {size} and {scale_factor}")
        if mode not in MODES:
            raise ValueError(f"mode must be one of {', '.join(MODES)}, got {mode!r}")
        if align_corners and "nearest" in mode:
            raise ValueError(f"align_corners needs the mode bilinear, got {mode!r}")
        self.size = self.scale_factor = None
        if size is not None:
            self.size = arguments.one_or_each(size, lambda n: arguments.check_int(n, "size"))
        else:
            self.scale_factor = arguments.one_or_each(scale_factor, _check_factor)
        self.mode, self.align_corners = mode, bool(align_corners)
        self._set_output(output_scale, output_zero_point, output_dtype, optional=True)
        super().__init__()

    def node(self, *inputs: Shaped) -> HeldNode:
        (x,), rank = inputs, 1 if inputs[0].ndim == 3 else 2
        arguments.check_image(x, rank, self)
        if self.size is not None:
            target = (None, None, int64(arguments.for_each_axis(self.size, "size", rank)))
        else:
            factors = np.array(
                arguments.for_each_axis(self.scale_factor, "scale_factor", rank), FLOAT32
            )
            if 0 in resize_target(x.shape[1:-1], factors, None)[0]:
                raise ValueError(f"scale_factor {self.scale_factor} leaves no pixel of {x.shape}")
        transformation = "asymmetric" if self.mode == "nearest" else "half_pixel"
        attrs = {
            "axes": tuple(range(2, x.ndim)),
            "mode": "nearest" if "nearest" in self.mode else "linear",
            "coordinate_transformation_mode": "align_corners"
            if self.align_corners
            else transformation,
            "nearest_mode": "floor" if self.mode == "nearest" else "round_prefer_ceil",
        }
        return HeldNode(
            "Resize", (None, factors) if self.size is None else target, attrs, channels_first=True
        )
