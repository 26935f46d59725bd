"""Task: a step with its operands. Fusion and arena placement are passes over a list of them."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from qnn.arrays import round_up
from qnn.runtime import native
from qnn.runtime.memory import CACHE_LINE
from qnn.runtime.view import Buffer, View, loop_nest

CACHED_ARENA = 8 << 20  # beyond this a tensor has left the caches before its place is used again

Lives = dict[Buffer, tuple[int, int]]
"""The first and the last task that needs each buffer, in the order of the first."""


@dataclass(eq=False)
class Task:
    step: native.Step
    kernel: str
    name: str
    output: View
    inputs: tuple[View, ...]
    cycles: float
    multiply_adds: int
    takes_followers: bool
    followers: list["Task"] = field(default_factory=list)

    @property
    def operands(self) -> tuple[View, ...]:
        return (self.output, *self.inputs)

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
                last.step.follower = task.step
                fused[-1].followers.append(task)
                continue
        fused.append(task)
    return fused


def _touched(task: Task) -> Collection[Buffer]:
    """Return the arena buffers that a fused task needs, in a repeatable order."""
    passed_on = {link.output.buffer for link in task.chain[:-1]}
    buffers = dict.fromkeys(view.buffer for link in task.chain for view in link.operands)
    return [buffer for buffer in buffers if buffer.slot is None and buffer not in passed_on]


def _lowest_offsets(lives: Lives) -> dict[Buffer, int]:
    """Give each buffer the lowest offset that is free while it lives."""
    offsets: dict[Buffer, int] = {}
    live: list[Buffer] = []
    for buffer, (first, _) in lives.items():
        live, offset = sorted((b for b in live if lives[b][1] >= first), key=offsets.__getitem__), 0
        for other in live:
            if offset + buffer.size <= offsets[other]:
                break
            offset = round_up(offsets[other] + other.size, CACHE_LINE)
        offsets[buffer] = offset
        live.append(buffer)
    return offsets


def _offsets_by_size(lives: Lives) -> dict[Buffer, int]:
    """Let a buffer take the place only of one of its own size.

    Threads split both alike, so none writes where another's cache holds an older tensor.
    """
    offsets: dict[Buffer, int] = {}
    latest: dict[int, dict[int, Buffer]] = defaultdict(dict)  # by size and offset
    end = 0
    for buffer, (first, _) in lives.items():
        free = (offset for offset, other in latest[buffer.size].items() if lives[other][1] < first)
        offsets[buffer] = offset = next(free, end)
        latest[buffer.size][offset], end = (
            buffer,
            max(end, round_up(offset + buffer.size, CACHE_LINE)),
        )
    return offsets


def _extent(offsets: dict[Buffer, int]) -> int:
    return max((offset + buffer.size for buffer, offset in offsets.items()), default=0)


def place(tasks: list[Task], for_threads: bool) -> int:
    """Put the buffers in the arena, and return its size."""
    lives: Lives = {}
    for index, task in enumerate(tasks):
        for buffer in _touched(task):
            lives[buffer] = (lives.get(buffer, (index,))[0], index)
    offsets = _offsets_by_size(lives) if for_threads else {}
    if not offsets or _extent(offsets) > CACHED_ARENA:
        offsets = _lowest_offsets(lives)
    # What a kernel reads and ignores may be another buffer, so only the arena needs margins.
    margin = round_up(max((buffer.slack for buffer in lives), default=0), CACHE_LINE)
    for buffer, offset in offsets.items():
        buffer.slot, buffer.offset = native.ARENA_SLOT, margin + offset
    for task in tasks:
        result = task.chain[-1].output.buffer
        for link in task.chain[:-1]:
            link.output.buffer.slot, link.output.buffer.offset = result.slot, result.offset
    return _extent(offsets) + 2 * margin
