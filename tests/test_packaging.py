"""qnn installed outside the checkout, with nothing but NumPy beside it."""

import importlib.util
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import qnn

ROOT = Path(__file__).parents[1]
DIGITS = ROOT / "examples/digits"
# Each of these compiles the kernels, and fetches build tools from the package index.
packaging = pytest.mark.skipif(
    "QNN_TEST_PACKAGING" not in os.environ, reason="QNN_TEST_PACKAGING is not set"
)


def run(*line, cwd, status=0, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        line, cwd=cwd, env=environment | variables, capture_output=True, text=True
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def install(source, folder, **variables):
    """Install into a new environment, check a model's bytes there, and return its command."""
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    run("venv/bin/pip", "install", "--no-cache-dir", source, cwd=folder, **variables)
    packages = run("venv/bin/pip", "freeze", cwd=folder).splitlines()
    assert [line[:3] for line in packages] == ["num", "qnn"]
    np.save(folder / "x.npy", x := np.load(DIGITS / "held_out.npz")["images"][:20])
    run("venv/bin/qnn", "run", DIGITS / "resnet.qnn", "x.npy", "--output", ".", cwd=folder)
    expected = qnn.load(DIGITS / "resnet.qnn")(x)
    np.testing.assert_array_equal(np.load(folder / "x.npy.out.npy"), expected)
    return folder / "venv/bin/qnn"


def test_import_needs_only_numpy():
    code = "import sys, numpy; old = set(sys.modules); import qnn; print(*set(sys.modules) - old)"
    modules = run(sys.executable, "-c", code, cwd=ROOT).split()
    packages = {name.split(".")[0] for name in modules if "cython" not in name}
    assert packages - set(sys.stdlib_module_names) - {"numpy"} == {"qnn"}


@packaging
@pytest.mark.packaging
def test_the_wheel_built_from_the_sdist(tmp_path):
    run("git", "clone", ROOT, "clone", cwd=tmp_path)
    run(sys.executable, "-m", "build", "--outdir", ".", "clone", cwd=tmp_path)
    (wheel,) = tmp_path.glob("qnn-*.whl")
    assert wheel.stat().st_size < 2_000_000
    with zipfile.ZipFile(wheel) as archive:
        assert {"qnn/py.typed", "qnn/_kernels.pyi"} <= set(archive.namelist())
    command = install(wheel, tmp_path)
    (tmp_path / "model.onnx").write_bytes(b"\x08\x0a\x12")
    assert 'pip install ".[onnx]"' in run(command, "info", "model.onnx", cwd=tmp_path, status=1)
    if importlib.util.find_spec("torch"):  # It brings an OpenMP runtime of its own.
        shutil.unpack_archive(wheel, tmp_path / "site", "zip")
        script = ROOT / "tests/support/workers.py"
        for modules in (["torch", "qnn"], ["qnn", "torch"]):
            run(sys.executable, script, *modules, cwd=tmp_path, PYTHONPATH="site")


@packaging
@pytest.mark.packaging
def test_a_git_url_and_a_compiler_without_openmp(tmp_path):
    compiler = tmp_path / "cc"
    # Without optimization it is done sooner, and must give the same bytes.
    compiler.write_text('#!/bin/sh\ncase "$*" in *-fopenmp*) exit 1;; esac\nexec cc "$@" -O0\n')
    compiler.chmod(0o755)
    command = install(f"git+{ROOT.as_uri()}", tmp_path, CC=str(compiler))
    assert "threads  1 (built without OpenMP)" in run(command, "info", cwd=tmp_path)
