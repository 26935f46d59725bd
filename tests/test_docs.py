"""Every Python snippet of the manual runs, and so does every `qnn` command line in it.

A page's snippets run in order and share their names. They find the files that `files` writes.
"""

import os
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
from tests.support.arrays import floats

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(text, language):
    """Yield the code blocks, moved down to their place so that a traceback names the right line."""
    for block in re.finditer(rf"^ *```{language}\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL):
        yield "\n" * text.count("\n", 0, block.start(1)) + textwrap.dedent(block[1])


def needs(snippets):
    """Return the marker of snippets that need PyTorch or the Hugging Face hub."""
    modules = re.findall(r"(?:import|from) (torch|huggingface_hub)", "".join(snippets))
    return modules and {"torch": "torch", "huggingface_hub": "published"}[modules[0]]


def programs(page):
    """Yield a page's snippets; those of a section that needs more than the others go apart."""
    text, plain = page.read_text(encoding="utf-8"), []
    for section in re.finditer(r"(?s).+?(?=\n## |\Z)", text):
        snippets = list(blocks("\n" * text.count("\n", 0, section.start()) + section[0], "python"))
        if marker := needs(snippets):
            mark = getattr(pytest.mark, marker)
            yield pytest.param(page, snippets, id=f"{page.name}-{marker}", marks=mark)
        else:
            plain += snippets
    if plain:
        yield pytest.param(page, plain, id=page.name)


def commands(page):
    lines = (
        "\n".join(blocks(page.read_text(encoding="utf-8"), "sh")).replace("\\\n", "").splitlines()
    )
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
    arguments = folder / "float.onnx", folder / "photos", "-o", folder / "net.qnn", "--mean", 0.5
    assert main(["quantize", *map(str, arguments)]) == 0
    return folder


@pytest.fixture
def among_files(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "files"))
    Path("examples").symlink_to(ROOT / "examples")
    monkeypatch.setenv("MPLBACKEND", "agg")
    yield
    qnn.set_num_threads(None)


@pytest.mark.parametrize(("page", "snippets"), [each for page in PAGES for each in programs(page)])
def test_snippets(page, snippets, among_files):
    if needs(snippets) == "torch":
        pytest.importorskip("torch")
    if needs(snippets) == "published" and "QNN_TEST_NETWORKS" not in os.environ:
        pytest.skip("QNN_TEST_NETWORKS is not set, so the hub may be out of reach")
    names = {"__name__": "__main__"}
    for code in snippets:
        exec(compile(code, page, "exec"), names)


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_commands(page, among_files, monkeypatch):
    monkeypatch.setattr("qnn.cli.bench.SECONDS", 0)
    assert [line for line in commands(page) if main(line)] == []


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
