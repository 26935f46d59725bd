"""Run an emit function on arrays, without an operator or a model around it."""

from qnn.runtime.cache import Binder
from qnn.runtime.link import Template
from qnn.runtime.schedule import Schedule


def run_emitted(emit, *arrays, fusion=True, threads=1):
    """Return the results of `emit(schedule, *views)`, and the kernels of each step."""

    def plan():
        schedule = Schedule(arrays)
        results = emit(schedule, *(schedule.input() for _ in arrays))
        for result in results if isinstance(results, list) else [results]:
            schedule.output(result)
        return Template(schedule, fusion=fusion)

    program = Binder([]).bind(arrays, plan, None, threads)
    steps = [[link.kernel for link in task.chain] for task in program.template.tasks]
    return program(arrays, threads), steps
