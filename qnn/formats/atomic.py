"""Writing a file so that a failure leaves the old one whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO


def check_writable(path: str | os.PathLike[str]) -> None:
    """Refuse a path that `atomic_write` cannot or must not replace."""
    folder = os.path.dirname(os.path.realpath(path) if os.path.islink(path) else path) or "."
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"cannot write {path}: there is no folder {folder}")
    if os.path.isdir(path):
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    if os.path.exists(path) and not os.path.isfile(path):
        raise OSError(f"cannot write {path}: it is a device or a pipe")
    # Renaming over a file asks only the folder's permission.
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise PermissionError(f"cannot write {path}: it is write-protected")
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"cannot write {path}: the folder {folder} is write-protected")


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that takes the place of `path` if the block ends without an error.

    As with `open(path, "wb")`, a symbolic link is followed, a write-protected file is refused, and
    an old file keeps its permissions and, as far as the user may give it away, its owner.
    """
    check_writable(path)
    target = os.path.realpath(path)
    partial = os.path.join(os.path.dirname(target), f".qnn-{os.urandom(8).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            if os.path.exists(target):
                _copy_access(os.stat(target), partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(partial)


def _copy_access(old: os.stat_result, path: str) -> None:
    new = os.stat(path)
    with suppress(OSError):  # A user may set the group, and only root the owner.
        if new.st_gid != old.st_gid:
            os.chown(path, -1, old.st_gid)
        if new.st_uid != old.st_uid:
            os.chown(path, old.st_uid, -1)
    os.chmod(path, old.st_mode)
