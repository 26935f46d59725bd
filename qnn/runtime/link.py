"""Linking: from a Schedule to the Template that programs are bound from."""

import functools

from qnn.arrays import Array
from qnn.runtime import native, settings
from qnn.runtime.fuse import ByteMap, Task, fuse
from qnn.runtime.memory import aligned_memory
from qnn.runtime.schedule import Schedule
from qnn.runtime.sizes import clamp, most
from qnn.runtime.tables import compose_tables
from qnn.runtime.view import UINT8, Buffer

# A barrier, and fetching what another core wrote, cost a thread about half of this.
CYCLES_PER_THREAD = 4_000
SHARES_PER_PROGRAM = 8  # of that size, to pay for opening a parallel region
# Waking a sleeping worker can take 100 microseconds. Below this, team_timing.pxi decides.
CYCLES_PER_TEAM = 1_000_000
# Ctrl-C waits about a third of a second. Each check may wait 5 ms for a busy thread's GIL.
CYCLES_BETWEEN_SIGNALS = 1e9
TASK_BYTES, ENTRY_BYTES = 4096, 24  # about what a template holds for each


def _share_out(tasks: list[Task]) -> tuple[bool, bool]:
    """Give each step its team. Return whether the program is brief, and whether fine-grained."""
    cycles = [sum(link.cycles for link in task.chain) for task in tasks]
    total, region, unchecked = sum(cycles), SHARES_PER_PROGRAM * CYCLES_PER_THREAD, 0.0
    for task, own in zip(tasks, cycles, strict=True):
        shares = (total >= region) * own // CYCLES_PER_THREAD
        checks_signals = unchecked > CYCLES_BETWEEN_SIGNALS
        task.step.share_out(clamp(shares, 1, settings.MAX_THREADS), checks_signals)
        unchecked = own + unchecked * (1 - checks_signals)
    return total < CYCLES_PER_TEAM, total < len(tasks) * region


def _evaluate(byte_map: ByteMap, arrays: tuple[Array, ...]) -> Array:
    schedule = Schedule(arrays)
    inputs = [schedule.input() for _ in arrays]
    result = schedule.new(arrays[0].shape, UINT8)
    schedule.output(schedule.rows(native.RowStep(*byte_map), byte_map.kernel, result, *inputs))
    program = Template(schedule, fusion=False).bind(arrays, [], aligned_memory, False)
    assert program is not None
    return program(arrays)[0]


class Template(native.Template):
    def __init__(self, schedule: Schedule, *, fusion: bool = True) -> None:
        tape, self.results = schedule.tape, schedule.results
        self.tasks = fuse(compose_tables(schedule.tasks, _evaluate)) if fusion else schedule.tasks
        lives: dict[Buffer, tuple[int, int]] = {}
        operands = []
        for index, task in enumerate(self.tasks):
            for view in (view for link in task.chain for view in link.operands):
                buffer = task.homes.get(view.buffer, view.buffer)
                lives[buffer] = (lives.get(buffer, (index,))[0], index)
                operands.append((buffer, tape.entry(view.offset)))
        buffers = sorted(lives, key=lambda b: (b.slot is not None, b.constant is not None))
        numbers = {buffer: number for number, buffer in enumerate(buffers)}
        leases = [
            (native.ARENA_SLOT if b.slot is None else b.slot, tape.entry(b.size), *lives[b])
            for b in buffers
        ]
        super().__init__(
            tape,
            [[link.step for link in task.chain] for task in self.tasks],
            leases,
            [buffer.constant for buffer in buffers if buffer.constant is not None],
            [(numbers[buffer], offset) for buffer, offset in operands],
            [(view.dtype, view.shape, view.strides) for view in self.results],
            # What a kernel reads and ignores may be another buffer, so only the arena has margins.
            functools.reduce(most, (buffer.slack for buffer in buffers), 0),
            _share_out(self.tasks),
        )
        self.nbytes = len(schedule.tasks) * TASK_BYTES + tape.count * ENTRY_BYTES
