"""Cutting a model's instructions into stages. A wholly native model is a single one."""

from collections.abc import Callable
from dataclasses import dataclass, field

from qnn.compile.lower import Instruction
from qnn.graph.ir import Graph
from qnn.operations import MOVEMENT


@dataclass(eq=False)
class Stage:
    """One native program, and then the NumPy instructions up to the next.

    What those return may have a shape that depends on the data, so each stage is bound when it is
    reached, for the arrays that it then finds.
    """

    planned: list[Instruction] = field(default_factory=list)
    numpy: list[Instruction] = field(default_factory=list)
    imports: tuple[str, ...] = ()
    exports: tuple[str, ...] = ()
    settings: tuple[int, ...] = ()
    """The imports whose values the plan depends on, and not only their layouts."""


def _cut(instructions: list[Instruction]) -> list[Stage]:
    stages, unknown = [Stage()], set[str]()
    for each in instructions:
        stage = stages[-1]
        moves_floats = (
            each.node.op in MOVEMENT
            and each.native
            and not each.native.held
            and each.outputs == each.node.outputs
        )
        if not (each.native or each.is_static) or (stage.numpy and moves_floats):
            stage.numpy.append(each)
            continue
        if stage.numpy or not unknown.isdisjoint(each.settings):  # a condition on data
            stages.append(Stage())
            unknown.clear()
        stages[-1].planned.append(each)
        unknown.update(each.outputs if each.native else ())
    # The last program makes the results fresh and contiguous.
    return [*stages, Stage()] if stages[-1].numpy else stages


def cut_into_stages(
    graph: Graph, instructions: list[Instruction], is_constant: Callable[[str], bool]
) -> tuple[list[Stage], dict[str, Instruction | Stage]]:
    """Return the stages, and the last stage or NumPy instruction that reads each tensor."""
    stages = _cut(instructions)
    results = tuple(info.name for info in graph.outputs)
    last_reader: dict[str, Instruction | Stage] = {}
    for stage in reversed(stages):
        for each in reversed(stage.numpy):
            last_reader.update((name, each) for name in each.reads if name not in last_reader)
        made = dict.fromkeys(name for each in stage.planned for name in each.outputs if name)
        is_last = stage is stages[-1]
        stage.exports = results if is_last else tuple(name for name in made if name in last_reader)
        reads = dict.fromkeys(
            [*(name for each in stage.planned for name in each.reads), *stage.exports]
        )
        stage.imports = tuple(name for name in reads if name not in made and not is_constant(name))
        if stage is stages[0]:
            stage.imports = tuple(info.name for info in graph.inputs)
        settings = {name for each in stage.planned for name in each.settings}
        stage.settings = tuple(
            index for index, name in enumerate(stage.imports) if name in settings
        )
        last_reader.update((name, stage) for name in stage.imports if name not in last_reader)
    return stages, last_reader
