"""The summary and the profile of a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qnn.arrays import Array
from qnn.compile.planner import Planner, TimedStep, describe_instruction
from qnn.graph.ir import TensorInfo
from qnn.operations import CONVERSIONS, MOVEMENT
from qnn.ops.arguments import check_int
from qnn.tables import format_table, printable


@dataclass(frozen=True)
class StepProfile:
    name: str
    kernel: str
    shape: tuple[int, ...] | None
    """Of the step's output, channels last; None for a NumPy step."""
    seconds: float
    multiply_adds: int = 0
    share: float = 0.0

    @property
    def multiply_adds_per_second(self) -> float:
        return self.multiply_adds / self.seconds if self.seconds else 0.0


class Profile(list[StepProfile]):
    """The steps in execution order."""

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self)

    def __str__(self) -> str:
        rows = [
            (
                *_identity(step),
                f"{step.seconds * 1e6:.1f}",
                f"{step.share:.1%}",
                f"{step.multiply_adds_per_second / 1e9:.1f}" if step.multiply_adds else "",
            )
            for step in self
        ]
        total = ("total", "", "", f"{self.seconds * 1e6:.1f}", "100.0%", "")
        return format_table(
            ("step", "output", "kernel", "us", "share", "GMAC/s"), [*rows, total], 3
        )

    __repr__ = __str__


def _identity(step: StepProfile) -> tuple[str, str, str]:
    return step.name, "x".join(map(str, step.shape or ())), step.kernel


def _steps(planner: Planner, inputs: tuple[Array, ...], threads: int) -> list[StepProfile]:
    steps: list[TimedStep] = []
    planner.run(inputs, threads, steps.append)
    return [StepProfile(*step) for step in steps]


def profile(planner: Planner, inputs: tuple[Array, ...], threads: int, repeats: int) -> Profile:
    planner.run(inputs, threads)
    runs = [_steps(planner, inputs, threads) for _ in range(check_int(repeats, "repeats"))]
    medians = [
        float(np.median([step.seconds for step in same])) for same in zip(*runs, strict=True)
    ]
    total = sum(medians) or 1.0
    return Profile(
        replace(step, seconds=seconds, share=seconds / total)
        for step, seconds in zip(runs[0], medians, strict=True)
    )


def describe(info: TensorInfo) -> str:
    sizes = ["..."] if info.shape is None else ["?" if n is None else str(n) for n in info.shape]
    quantization = f" scale {info.scale:.6g} zero point {info.zero_point}" if info.scale else ""
    return printable(f"{info.name}: {info.dtype}[{', '.join(sizes)}]{quantization}")


def describe_accuracy(accuracy: Mapping[str, float]) -> list[str]:
    return [printable(f"{name} keeps {db:.1f} dB against float") for name, db in accuracy.items()]


def summary(planner: Planner, inputs: tuple[Array, ...] | None, threads: int) -> str:
    steps: Sequence[StepProfile]
    if inputs is None:
        unlisted = CONVERSIONS | MOVEMENT
        steps = [
            StepProfile(*describe_instruction(each))
            for each in planner.instructions
            if each.reason or (each.native and each.node.op not in unlisted)
        ]
    else:
        steps = _steps(planner, inputs, threads)
    lines = [f"input  {describe(info)}" for info in planner.graph.inputs]
    lines += [f"output {describe(info)}" for info in planner.graph.outputs]
    lines += describe_accuracy(planner.graph.accuracy)
    lines.append(format_table(("step", "output", "kernel"), [_identity(step) for step in steps], 3))
    if planner.fallbacks:
        lines.append(f"{len(steps)} steps; {len(planner.fallbacks)} in NumPy")
    else:
        lines.append(f"{len(steps)} steps, all native: the same bytes on every CPU")
    return "\n".join(lines)
