"""Task: a step with its operands. Fusion is a pass over a list of them."""

from collections import Counter
from dataclasses import dataclass, field

from qnn.runtime import native
from qnn.runtime.view import Buffer, View, loop_nest


@dataclass(eq=False)
class Task:
    step: native.Step
    kernel: str
    name: str
    outputs: tuple[View, ...]
    inputs: tuple[View, ...]
    cycles: float
    multiply_adds: int
    takes_followers: bool
    followers: list["Task"] = field(default_factory=list)

    @property
    def output(self) -> View:
        return self.outputs[0]

    @property
    def operands(self) -> tuple[View, ...]:
        return (*self.outputs, *self.inputs)

    @property
    def chain(self) -> list["Task"]:
        return [self, *self.followers]


def _can_follow(task: Task, produced: Buffer) -> bool:
    """Whether `task` maps `produced` to its output byte for byte, at equal offsets."""
    if not isinstance(task.step, native.RowStep) or not task.output.fills_buffer:
        return False
    own = [view for view in task.inputs if view.buffer is produced]
    flat = all(strides == (1,) for strides in loop_nest(*task.operands)[1])
    return flat and bool(own) and all(view.fills_buffer for view in own)


def fuse(tasks: list[Task]) -> list[Task]:
    """Let element-wise tasks work in place on each block that the task before them finishes.

    They are the same kernels on the same bytes, so fusion cannot change a result.
    """
    users = Counter(buffer for task in tasks for buffer in {view.buffer for view in task.operands})
    fused: list[Task] = []
    for task in tasks:
        if fused and fused[-1].takes_followers:
            last = fused[-1].chain[-1]
            produced = last.output.buffer
            private = produced.slot is None and users[produced] == 2 and last.output.fills_buffer
            if private and _can_follow(task, produced):
                fused[-1].followers.append(task)
                continue
        fused.append(task)
    return fused
