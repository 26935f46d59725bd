"""examples/semantic_search.py, on files as editors save them."""

import io
import os
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import qnn
from qnn.graph.ir import Graph, TensorInfo
from tests.support.float_graphs import weights

SCRIPT = Path(__file__).parents[1] / "examples" / "semantic_search.py"
FILES = {
    "plain.txt": ("ferry", "utf-8"),
    "marked.txt": ("crème", "utf-8-sig"),
    "deeper/wide.TXT": ("tides", "utf-16"),
    "unmarked": ("bicycle", "utf-16-be"),
    "widest.md": ("valve", "utf-32"),
    "ansi.txt": ("café", "cp1252"),
}
WORDS = ["[UNK]", "[CLS]", "[SEP]", "rain", "needle", *(word for word, _ in FILES.values())]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A folder like the hub's, whose encoder barely mixes its tokens."""
    folder = tmp_path_factory.mktemp("model")
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.save(str(folder / "tokenizer.json"))
    names = "input_ids", "attention_mask", "token_type_ids"
    graph = Graph([TensorInfo(name, ("batch", "length"), np.dtype(np.int64)) for name in names])
    graph.outputs = [TensorInfo("last_hidden_state", (None, None, 64), np.dtype(np.float32))]
    table = np.eye(len(WORDS), 64, dtype=np.float32)
    table[:4] /= 100
    x = graph.add("Linear", graph.add("Gather", table, "input_ids"), weights(64, 64))
    mask = graph.add("Unsqueeze", graph.add("Cast", "attention_mask", to=9), np.array([1, 2]))
    y = graph.add("Attention", x, x, x, mask, q_num_heads=2, kv_num_heads=2)
    graph.add("Add", x, y, output="last_hidden_state")
    (folder / "onnx").mkdir()
    qnn.Model(graph).save(folder / "onnx" / "model.onnx")
    return folder


@pytest.fixture
def search(monkeypatch, capsys, tmp_path):
    def run(*arguments, typed=""):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [SCRIPT.name, *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        runpy.run_path(str(SCRIPT), run_name="__main__")
        printed = capsys.readouterr()
        return re.findall(r"(?m)^-?[\d.]+  (.*):(\d+)  (.*)", printed.out), printed.err

    return run


def test_encodings_and_line_ends(search, model, tmp_path):
    (tmp_path / "deeper").mkdir()
    for (name, (word, encoding)), end in zip(FILES.items(), ["\n", "\r\n", "\r"] * 2, strict=True):
        (tmp_path / name).write_bytes(f"rain{end} {end}{word}{end}rain".encode(encoding))
    (tmp_path / "empty.txt").touch()
    (tmp_path / ".hidden").write_text("ferry")
    (tmp_path / "photo.png").write_bytes(bytes(range(256)))
    typed = "\n\n".join(word for word, _ in FILES.values())
    found, warnings = search(".", "--model", model, "--top=1", typed=typed)
    assert found == [(str(Path(name)), "3", f"{word} rain") for name, (word, _) in FILES.items()]
    assert warnings == "skipped photo.png: it is not text\n"


def test_the_end_of_a_long_paragraph_is_found(search, model, tmp_path):
    (tmp_path / "long.txt").write_text("rain rain\n" * 2000 + "needle")
    (tmp_path / "short.txt").write_text("ferry")
    (best, other), _ = search(".", "--model", model, "rain", "needle")
    assert (best[0], other[0]) == ("long.txt", "short.txt")
    assert 2001 - 64 < int(best[1]) <= 2001


def test_what_is_missing_is_named(search, model, capsys):
    with pytest.raises(SystemExit, match="holds no text"):
        search(".", "ferry", "--model", model)
    with pytest.raises(SystemExit, match=r"cannot get the model: .*model\.onnx"):
        search(".", "ferry", "--model", "nowhere")
    with pytest.raises(SystemExit):
        search("nowhere", "ferry")
    assert "nowhere is not a folder" in capsys.readouterr().err


@pytest.mark.published
@pytest.mark.skipif("QNN_TEST_NETWORKS" not in os.environ, reason="QNN_TEST_NETWORKS is not set")
def test_minilm_finds_by_meaning(search, tmp_path):
    (tmp_path / "boat.txt").write_text("The ferry leaves the harbour at dawn.")
    (tmp_path / "food.txt").write_text("Knead the dough and let it rise overnight.")
    found, _ = search(".", "--top=1", typed="baking bread\nwhen does my ship depart?")
    assert [name for name, _, _ in found] == ["food.txt", "boat.txt"]
