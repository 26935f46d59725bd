"""Every Python snippet of the manual runs, and so does every `qnn` command line in it.

A page's snippets run in order and share their names. They find the files that `files` writes.
"""

import re
import shlex
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import qnn
from qnn.cli import main
from tests.support import caffe2_nets, small_models
from tests.support.onnx_models import floats

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    """Yield the code blocks, moved down to their place so that a traceback names the right line."""
    text = page.read_text(encoding="utf-8")
    for block in re.finditer(rf"^ *```{language}\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL):
        yield "\n" * text.count("\n", 0, block.start(1)) + textwrap.dedent(block[1])


def needs_torch(page):
    return any(re.search(r"(import|from) torch", code) for code in blocks(page, "python"))


def commands(page):
    lines = "\n".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("qnn ")]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    small_models.quantized(folder).save(folder / "model.onnx")  # and float.onnx
    small_models.write_tflite(folder / "model.tflite")
    small_models.write_streaming_tflite(folder / "stream.tflite")
    caffe2_nets.classifier().save(folder)
    (folder / "photos").mkdir()
    for seed, name in enumerate(("photo.jpg", "photos/a.jpg", "photos/b.png")):
        Image.fromarray(small_models.photo(48, 64, seed)).save(folder / name)
    (folder / "labels.txt").write_text("\n".join("abcdefghij"))
    np.save(folder / "batch.npy", floats(2, 3, 32, 32))
    return folder


@pytest.fixture
def among_files(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "files"))
    Path("examples").symlink_to(ROOT / "examples")
    monkeypatch.setenv("MPLBACKEND", "agg")
    yield
    qnn.set_num_threads(None)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.torch] * needs_torch(page))
        for page in PAGES
        if any(blocks(page, "python"))
    ],
)
def test_snippets(page, among_files):
    if needs_torch(page):
        pytest.importorskip("torch")
    names = {"__name__": "__main__"}
    for code in blocks(page, "python"):
        exec(compile(code, page, "exec"), names)


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_commands(page, among_files, monkeypatch):
    monkeypatch.setattr("qnn.cli.bench.SECONDS", 0)
    assert [line for line in commands(page) if main(line)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]*)?\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
