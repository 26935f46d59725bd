"""The Python side of the extension: views of buffers, and the schedule of steps."""

import os

from qnn.runtime import system

with system.brief_openmp_waits() as _workers_spin:
    try:
        import qnn._kernels as native
    except ModuleNotFoundError as error:
        raise ImportError(
            f"the qnn in {os.path.dirname(os.path.dirname(__file__))} is not compiled: start "
            "Python outside the clone to use an installed qnn, or run `pip install -e .` in it"
        ) from error
native.adopt_openmp(_workers_spin)
# A child that inherits OpenMP's record of workers waits forever for threads that it lacks.
system.around_fork(native.before_fork, native.after_fork_in_child)

__all__ = ["native"]
