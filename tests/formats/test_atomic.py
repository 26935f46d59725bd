"""Replacing a file only where `open` would have written it."""

import os
import tempfile
from pathlib import Path

import pytest

from qnn.formats.atomic import atomic_write
from tests.support.processes import in_fork, linux_only

NOBODY = 65534


def write(path):
    with atomic_write(path) as file:
        file.write(b"new")


@linux_only
def test_a_write_protected_file_is_kept():
    def child():
        if not os.getuid():
            os.setuid(NOBODY)
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "a")).write_bytes(b"old")
            path.chmod(0o444)
            with pytest.raises(PermissionError, match="a: it is write-protected"):
                write(path)
            assert path.read_bytes() == b"old"

    in_fork(child)


@linux_only
def test_a_pipe_is_kept(tmp_path):
    os.mkfifo(tmp_path / "a")
    with pytest.raises(OSError, match="a device or a pipe"):
        write(tmp_path / "a")
    assert (tmp_path / "a").is_fifo()


@linux_only
def test_the_owner_stays(tmp_path):
    if os.getuid():
        pytest.skip("only root gives files away")
    (path := tmp_path / "a").touch()
    os.chown(path, NOBODY, NOBODY)
    write(path)
    assert (path.read_bytes(), path.stat().st_uid, path.stat().st_gid) == (b"new", NOBODY, NOBODY)
