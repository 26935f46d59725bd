"""Running code in another process, where a crash or a hang costs one test and not the suite."""

import contextlib
import faulthandler
import mmap
import os
import signal
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PATIENCE = 300  # seconds; only a hang takes this long
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
# AddressSanitizer reserves terabytes of addresses, and holds freed memory back.
SANITIZED = "asan" in os.environ.get("LD_PRELOAD", "")
ordinary_allocator = pytest.mark.skipif(SANITIZED, reason="the sanitizer gets all from malloc")
measures_memory = pytest.mark.skipif(
    sys.platform != "linux" or SANITIZED, reason="needs /proc and the ordinary allocator"
)


def in_fork(function):
    """Call `function` in a child of this process, and fail unless it returns."""
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads
        child = os.fork()
    if not child:
        try:
            signal.alarm(PATIENCE)
            faulthandler.enable(2)
            function()
            os._exit(0)
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status == 0, signal.strsignal(-status) if status < 0 else "the child raised an error"


def in_new_python(*arguments, **variables):
    """Return what a new interpreter prints, with no OpenMP setting but those given."""
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    environment |= {"OPENBLAS_NUM_THREADS": "1", **variables}
    line = [sys.executable, *arguments]
    done = subprocess.run(
        line, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def _memory(field):
    return int(Path("/proc/self/statm").read_text().split()[field]) * mmap.PAGESIZE


def resident_bytes():
    return _memory(1)


@contextlib.contextmanager
def memory_cap(spare_bytes):
    """Let the address space grow by only so much, as `ulimit -v` would."""
    import resource  # which Windows lacks

    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (_memory(0) + spare_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
