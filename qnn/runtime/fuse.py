"""Task: a step with its operands. Fusion is a pass over a list of them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from qnn.runtime import native
from qnn.runtime.view import Buffer, View, loop_nest

LONGEST_DELAY = 6  # in tasks


class ByteMap(NamedTuple):
    """The arguments of a RowStep whose operands are all bytes."""

    isa: native.InstructionSet
    kernel: str
    parameters: bytes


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
    byte_map: ByteMap | None = None
    followers: list["Task"] = field(default_factory=list)
    homes: dict[Buffer, Buffer] = field(default_factory=dict)
    """The buffers of the chain that need no memory of their own, and those that stand for them."""

    @property
    def output(self) -> View:
        return self.outputs[0]

    @property
    def operands(self) -> tuple[View, ...]:
        return (*self.outputs, *self.inputs)

    @property
    def is_summary(self) -> bool:
        """Whether all blocks write to one place. Such a step may read earlier blocks again."""
        return self.output.strides == (0,)

    @property
    def chain(self) -> list["Task"]:
        return [self, *self.followers]


def _buffers(views: Iterable[View]) -> set[Buffer]:
    return {view.buffer for view in views}


def is_flat(view: View, task: Task) -> bool:
    """Whether an input of a row task holds each element at the place where the output does."""
    shape, (_, strides) = loop_nest(task.output, view)
    return view.fills_buffer and len(shape) == 1 and strides[0] == view.dtype.itemsize


def _can_follow(task: Task, leader: Task) -> bool:
    """Whether `task` can compute each block of its output as soon as the chain has that block."""
    if not (isinstance(task.step, native.RowStep) and leader.takes_followers):
        return False
    made = {link.output.buffer for link in leader.chain}
    unfinished = {view.buffer for view in leader.outputs[1:]}
    if not leader.output.fills_buffer or any(view.buffer in unfinished for view in task.inputs):
        return False
    own = [view for view in task.inputs if view.buffer in made]
    if not own:  # it may still feed the next link, as the second operand of a sum does
        return task.output.shape == leader.chain[-1].output.shape
    return all(is_flat(view, task) for view in own)


def _connect(leader: Task, users: dict[Buffer, set[Task]]) -> None:
    """Keep the results that only a chain reads out of memory."""
    chain = leader.chain
    places = {link: place for place, link in enumerate(chain)}
    last_read = {
        buffer: max(places[user] for user in users[buffer])
        for buffer in (link.output.buffer for link in chain[:-1])
        if buffer.slot is None and all(x in places and not x.is_summary for x in users[buffer])
    }
    tiles: dict[Buffer, int] = {}
    free, stored = list(range(native.CHAIN_TILES)), []
    links = [(link, link.step) for link in chain if isinstance(link.step, native.RowStep)]
    for link, step in links:
        spent = {}  # a kernel may write over an input of the same itemsize
        for index, view in enumerate(link.inputs, 1):
            if view.buffer in tiles:
                step.use_tile(index, tiles[view.buffer])
                if last_read[view.buffer] == places[link]:
                    spent[tiles[view.buffer]] = view.dtype.itemsize == link.output.dtype.itemsize
        free += [tile for tile, fits in spent.items() if fits]
        if link.output.buffer in last_read and free:
            tiles[link.output.buffer] = free.pop()
            step.use_tile(0, tiles[link.output.buffer])
        else:
            stored.append(link)
        free += [tile for tile, fits in spent.items() if not fits]
    first, produced = links[0][1], leader.output
    first.block = min(step.block for _, step in links)
    leader.homes = dict.fromkeys(tiles, chain[-1].output.buffer)
    if first is leader.step:
        return
    first.leader_shift = produced.dtype.itemsize.bit_length() - 1
    for link in stored if produced.buffer in last_read else ():
        after = places[link] >= last_read[produced.buffer] and not link.is_summary
        if after and link.output.dtype.itemsize == produced.dtype.itemsize:
            leader.homes[produced.buffer] = link.output.buffer
            return


def _bring_producer_last(task: Task, fused: list[Task]) -> None:
    """Delay the chain that `task` could follow, if the tasks after it have no need of it.

    The shortcut of a residual block often lies between a layer and the sum that reads both.
    """
    if not isinstance(task.step, native.RowStep):
        return
    wanted, touched, written = _buffers(task.inputs), set[Buffer](), set[Buffer]()
    for place in reversed(range(max(0, len(fused) - LONGEST_DELAY), len(fused))):
        chain = fused[place].chain
        made = _buffers(view for link in chain for view in link.outputs)
        used = _buffers(view for link in chain for view in link.operands)
        is_free = made.isdisjoint(touched) and used.isdisjoint(written)
        if is_free and not made.isdisjoint(wanted) and _can_follow(task, fused[place]):
            fused.append(fused.pop(place))
            return
        touched |= used
        written |= made


def fuse(tasks: list[Task]) -> list[Task]:
    """Let element-wise tasks work on each block that the task before them finishes, within L1.

    They are the same kernels on the same values, so fusion cannot change a result.
    """
    users: dict[Buffer, set[Task]] = defaultdict(set)
    fused: list[Task] = []
    for task in tasks:
        for view in task.operands:
            users[view.buffer].add(task)
        _bring_producer_last(task, fused)
        if fused and _can_follow(task, fused[-1]):
            fused[-1].followers.append(task)
        else:
            fused.append(task)
    for task in fused:
        if task.followers:
            _connect(task, users)
    return fused
