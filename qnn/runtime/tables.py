"""Steps from bytes to bytes that all go back to one tensor become a single lookup."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from qnn.arrays import Array
from qnn.runtime import native
from qnn.runtime.fuse import ByteMap, Task, is_flat
from qnn.runtime.view import Buffer

Evaluate = Callable[[ByteMap, tuple[Array, ...]], Array]
IDENTITY = np.arange(256, dtype=np.uint8)


def _composed(task: Task, makers: dict[Buffer, Task], evaluate: Evaluate) -> Task | None:
    """Return a lookup that stands for `task` and the `makers` of its inputs, if one is faster."""
    sources = [makers.get(view.buffer) for view in task.inputs]
    roots = {(maker or task).inputs[0 if maker else i].buffer for i, maker in enumerate(sources)}
    maps = [link.byte_map for link in (task, *sources) if link and link.byte_map]
    # The other kernels are cheaper than a lookup, which is free only where there was one before.
    if len(roots) > 1 or len(maps) == 1 or all(each.kernel != "lookup" for each in maps):
        return None
    values = tuple(
        evaluate(maker.byte_map, (IDENTITY,)) if maker and maker.byte_map else IDENTITY
        for maker in sources
    )
    lookup = next(each for each in maps if each.kernel == "lookup")
    byte_map = lookup._replace(parameters=evaluate(maps[0], values).tobytes())
    step = native.RowStep(*byte_map)
    step.cover(task.output.size, [1, 1])
    step.operand_count, x = 2, replace(task.inputs[0], buffer=roots.pop())
    return replace(task, step=step, kernel="lookup", inputs=(x,), byte_map=byte_map)


def compose_tables(tasks: list[Task], evaluate: Evaluate) -> list[Task]:
    """The tables come from running the steps' own kernels, so no byte changes.

    A quantized sigmoid and the product with its input are such steps.
    """
    uses = Counter(view.buffer for task in tasks for view in task.operands)
    makers: dict[Buffer, Task] = {}  # of the results that one step reads, from one tensor
    result: list[Task] = []
    for task in tasks:
        if task.byte_map and all(is_flat(view, task) for view in task.inputs):
            if composed := _composed(task, makers, evaluate):
                absorbed = [makers.get(view.buffer) for view in task.inputs]
                result, task = [each for each in result if each not in absorbed], composed
            made = task.output.buffer
            if len(task.inputs) == 1 and made.slot is None and uses[made] == 2:
                makers[made] = task
        result.append(task)
    return result
