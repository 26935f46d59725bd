"""The extension, loaded with the care that OpenMP needs. The rest of qnn reaches it from here."""

import os

from qnn.runtime import system

with system.brief_openmp_waits() as _workers_spin:
    try:
        from qnn._kernels import *  # noqa: F403
        from qnn._kernels import adopt_openmp, after_fork_in_child, before_fork
    except ModuleNotFoundError as error:
        raise ImportError(
            f"the qnn in {os.path.dirname(os.path.dirname(__file__))} is not compiled: start "
            "Python outside the clone to use an installed qnn, or run `pip install -e .` in it"
        ) from error
adopt_openmp(_workers_spin)
# A child that inherits OpenMP's record of workers waits forever for threads that it lacks.
system.around_fork(before_fork, after_fork_in_child)
