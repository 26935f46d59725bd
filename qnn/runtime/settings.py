"""The process-wide settings: instruction set and thread count."""

import math
import operator
import os

from qnn.runtime import native, system

INSTRUCTION_SETS = {entry.name: entry for entry in native.instruction_sets()}
PORTABLE = INSTRUCTION_SETS["portable"]
MAX_THREADS = 1024


def supported_isas() -> list[str]:
    """Return the instruction sets that this CPU runs, slowest first."""
    return [name for name, entry in INSTRUCTION_SETS.items() if entry.supported]


class _SettingError(ValueError, SystemExit):
    """If nobody catches it, Python prints only its line. The command cannot: it starts later."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.code = f"qnn: error: {message}"


def _requested_isa() -> str:
    name = os.environ.get("QNN_ISA", "").strip().lower() or supported_isas()[-1]
    if name not in supported_isas():
        raise _SettingError(f"QNN_ISA is {name!r}, but this CPU runs {', '.join(supported_isas())}")
    return name


# Weights remember the instruction set that they were packed for, so tests may replace this.
active = INSTRUCTION_SETS[_requested_isa()]


def isa() -> str:
    """Return the instruction set in use: the fastest, unless QNN_ISA named another at import."""
    return active.name


def _default_threads() -> int:
    """Return a cap on OpenMP's own default, which knows OMP_NUM_THREADS and the affinity."""
    if "OMP_NUM_THREADS" in os.environ:
        return MAX_THREADS
    return math.ceil(min(system.cpu_quota(), MAX_THREADS))


def check_threads(threads: int | None) -> int:
    """Return a thread count as the extension takes it, where 0 stands for the default."""
    if threads is None:
        return 0
    if not hasattr(threads, "__index__"):
        raise TypeError(f"threads must be an integer or None, got {threads!r}")
    if not 1 <= threads <= MAX_THREADS:
        raise ValueError(f"threads must be from 1 to {MAX_THREADS}, got {threads!r}")
    return operator.index(threads)


def set_num_threads(threads: int | None) -> None:
    """Set the threads of operators, and of models that have no count of their own.

    None restores the default, which honours the CPU affinity, a container's quota,
    OMP_NUM_THREADS and threadpoolctl.
    """
    native.set_threads(check_threads(threads), _default_threads())


def get_num_threads() -> int:
    """Return the most threads that a call made now would use."""
    return native.get_threads()


set_num_threads(None)
