"""FitFrame in ONNX's operators, which other runtimes compute to within a step."""

import json
from typing import Any

import numpy as np

from qnn.arrays import int64
from qnn.formats.onnx_import.operators import FIT_FRAME
from qnn.graph.ir import Graph, Node, Operand
from qnn.kernels.resize.frames import CUBIC
from qnn.operations.dtypes import DTYPE_CODES

_FILTER: dict[str, Any] = {"cubic_coeff_a": CUBIC, "antialias": 1, "exclude_outside": 1}


def spell_fit_frame(graph: Graph, node: Node, rank: int | None) -> None:
    """A note on the last node lets qnn read the whole back as it was."""
    (x,), add, fit, two = node.inputs, graph.add, node.attrs["fit"], int64(2)

    def inscribed(outer: Operand, like: Operand) -> tuple[str, str]:
        across, like_across = (add("Gather", each, int64([1, 0])) for each in (outer, like))
        twice = add("Add", add("Mul", add("Mul", across, like), two), like_across)
        sizes = add(
            "Min", add("Max", add("Div", twice, add("Mul", like_across, two)), int64(1)), outer
        )
        return add("Div", add("Sub", outer, sizes), two), sizes

    frame, size = add("Shape", x, start=1, end=3), graph.constant(int64(node.attrs["size"]))
    if fit == "crop":
        corner, sizes = inscribed(frame, size)
        x = add("Slice", x, corner, add("Add", corner, sizes), int64([1, 2]))
    corner, sizes = inscribed(size, frame) if fit == "letterbox" else ("", size)
    x = add("Cast", add("Transpose", x, perm=(0, 3, 1, 2)), to=DTYPE_CODES[np.dtype("f4")])
    shape = add("Concat", add("Shape", x, end=2), sizes, axis=0)
    x = add("Resize", x, "", "", shape, name=node.name, mode="cubic", **_FILTER)
    if corner:
        rest = add("Sub", add("Sub", size, sizes), corner)
        pads = add("Concat", int64([0, 0]), corner, int64([0, 0]), rest, axis=0)
        x = add("Pad", x, pads, np.float32(node.attrs["fill"]))
    x = add("Clip", add("Round", x), np.float32(0), np.float32(255))
    x = add("Transpose", x, perm=(0, 2, 3, 1))
    note = FIT_FRAME + json.dumps([node.name, node.inputs[0], node.attrs])
    add("Cast", x, output=node.output, to=DTYPE_CODES[np.dtype("u1")], doc_string=note)
