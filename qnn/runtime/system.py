"""All that differs between Linux, macOS and Windows in Python; `workers.h` has C's part."""

import contextlib
import ctypes
import math
import mmap
import os
import sys
from collections.abc import Callable, Iterator

WINDOWS = sys.platform == "win32"
# Windows charges a mapping in full when it is made, and Python cannot hand part of one back.
HAS_SPARSE_MAPS = not WINDOWS


def advise_huge_pages(region: mmap.mmap) -> None:
    with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not every build
        region.madvise(mmap.MADV_HUGEPAGE)


def around_fork(before: Callable[[], None], after_in_child: Callable[[], None]) -> None:
    if not WINDOWS:
        os.register_at_fork(before=before, after_in_child=after_in_child)


@contextlib.contextmanager
def brief_openmp_waits() -> Iterator[bool]:
    """Set the wait policy of a libgomp that loads now, unless the user did; say if it is too late.

    libgomp reads its policy once. Its default spins for milliseconds after each call, which costs
    a camera pipeline a whole core; this count bridges only back-to-back calls.
    """
    if "GOMP_SPINCOUNT" in os.environ or "OMP_WAIT_POLICY" in os.environ:
        yield False
        return
    os.environ["GOMP_SPINCOUNT"] = "10000"
    try:
        yield sys.platform == "linux" and _has_openmp_already()
    finally:
        del os.environ["GOMP_SPINCOUNT"]


def _has_openmp_already() -> bool:
    try:
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:  # Under another name, a runtime serves qnn only if its symbols are global.
        return hasattr(ctypes.CDLL(None), "GOMP_parallel")
    return True


def cpu_name() -> str:
    import platform  # slow to import, and a process that only runs models never needs it

    names = (line for line in _read("/proc/cpuinfo").splitlines() if line.startswith("model name"))
    return next(names, "").partition(": ")[2] or platform.processor() or platform.machine()


def cpu_quota(process: str = "/proc/self") -> float:
    """Return the cores' worth of time that Linux grants: the least of a cgroup and its parents."""
    return min(map(_quota_of, _cpu_cgroups(process)), default=math.inf)


def _cpu_cgroups(process: str) -> Iterator[str]:
    """Yield the folders of the process's cgroups, of version 2 or 1, and of their parents."""
    paths = {}
    for line in _read(f"{process}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = path
    for line in _read(f"{process}/mountinfo").splitlines():
        mount, _, filesystem = (part.split(" ") for part in line.partition(" - "))
        if filesystem[0] not in paths:
            continue
        # A container may see only its own subtree. Spaces and backslashes are written in octal.
        root, folder = (os.fsencode(field).decode("unicode_escape") for field in mount[3:5])
        below = os.path.relpath(paths[filesystem[0]], root).split(os.sep)
        for depth in range(1 if ".." in below else len(below) + 1):
            yield os.path.join(folder, *below[:depth])


def _quota_of(folder: str) -> float:
    names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    fields = [field for name in names for field in _read(f"{folder}/{name}").split()]
    return int(fields[0]) / int(fields[1]) if fields and fields[0].isdecimal() else math.inf


def _read(path: str) -> str:
    """Return a file of the kernel's, or nothing where this system lacks it."""
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
