"""qnn.load on the files that people really pass: misnamed, cut short, or not a model at all."""

import gzip
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import qnn
from qnn.formats.caffe2_import import builder as caffe2
from qnn.formats.onnx_import import CONVERTERS
from qnn.formats.tflite_import.builder import TRANSLATORS
from tests.support.arrays import floats
from tests.support.onnx_models import one_node
from tests.support.tflite_files import TFLiteFile, random_values

SUFFIXES = [".onnx", ".tflite", ".qnn"]
X, WEIGHT = floats(1, 30), floats(20, 30)


def linear_tflite():
    file = TFLiteFile()
    inputs = [file.input(X.shape), WEIGHT, -1]
    file.op("FULLY_CONNECTED", inputs, file.output((1, 20)), "FullyConnected")
    return file


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    """One linear layer in each format."""
    path = tmp_path_factory.mktemp("models") / "model.onnx"
    model = one_node("MatMul", X, WEIGHT.T)[0]
    del model.opset_import[1:]
    path.write_bytes(model.SerializeToString())
    qnn.load(path).save(path.with_suffix(".qnn"))
    linear_tflite().save(path.with_suffix(".tflite"))
    return {suffix: path.with_suffix(suffix).read_bytes() for suffix in SUFFIXES}


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("case", [str.lower, str.upper, str.title])
def test_any_path_and_any_letter_case(contents, tmp_path, suffix, case):
    (path := tmp_path / f"mon modèle v1.2{case(suffix)}").write_bytes(contents[suffix])
    for model in (qnn.load(path), qnn.load(str(path))):
        np.testing.assert_allclose(model(X), X @ WEIGHT.T, atol=1e-5)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b"\n\n<!DOCTYPE html><html>", "a web page"),
        (gzip.compress(b"model"), "gzip archive"),
        (pickle.dumps({"weight": 1}), "qnn.from_torch"),
        (b"PK\x03\x04 a checkpoint", "qnn.from_torch"),
        (b"\x14\0\0\0ORTM", "ONNX Runtime's own format"),
        (b"some notes on the model\n", r"not an? (ONNX model|TFLite file|\.qnn file)"),
        (bytes(999), r"not an? (ONNX model|TFLite file|\.qnn file)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model(tmp_path, suffix, content, message):
    (path := tmp_path / f"download{suffix}").write_bytes(content)
    with pytest.raises(qnn.ModelError, match=f"download.*{message}"):
        qnn.load(path)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_model_under_the_wrong_name(contents, tmp_path, suffix):
    for other in {*SUFFIXES, ".bin", ""} - {suffix}:
        (path := tmp_path / f"model{other}").write_bytes(contents[suffix])
        with pytest.raises(qnn.ModelError, match=f"rename it to .*{suffix}"):
            qnn.load(path)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_truncated_model(contents, tmp_path, suffix):
    path, size = tmp_path / f"model{suffix}", len(contents[suffix])
    for length in [*range(1, size - 8, 41), size - 8]:
        path.write_bytes(contents[suffix][:length])
        with pytest.raises(qnn.ModelError, match="truncated"):
            qnn.load(path)


def test_paths_that_lead_to_no_model(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.onnx"):
        qnn.load(tmp_path / "absent.onnx")
    with pytest.raises(qnn.ModelError, match="is a folder"):
        qnn.load(tmp_path)
    with pytest.raises(TypeError, match="path must be a str or a Path, not bytes"):
        qnn.load(b"\x08\x07")
    (tmp_path / "model.h5").write_bytes(b"\x89HDF")
    with pytest.raises(qnn.ModelError, match=r"suffix '\.h5'; qnn reads \.onnx, \.tflite, \.qnn"):
        qnn.load(tmp_path / "model.h5")


def test_a_missing_extra_gives_its_install_command(contents, tmp_path):
    for suffix, content in contents.items():
        (tmp_path / f"model{suffix}").write_bytes(content)
    (tmp_path / "model.pb").write_bytes(b"net")
    code = """
import sys
sys.modules.update(dict.fromkeys(["onnx", "google", "tflite", "flatbuffers", "torch"]))
import qnn
for attempt in ("qnn.load(path + '.onnx')", "qnn.load(path + '.tflite')", "qnn.load(path + '.pb')",
                "qnn.from_torch(abs, 1)", "import qnn.backend"):
    try:
        exec(attempt, {"qnn": qnn, "path": sys.argv[1]})
    except ImportError as error:
        print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path / "model"], text=True)
    commands = [line.partition("pip install ")[2] for line in output.splitlines()]
    assert commands == ['".[onnx]"', '".[tflite]"', '".[caffe2]"', '".[torch]"', '".[onnx]"']


def test_one_error_lists_every_unsupported_tflite_operator(tmp_path):
    file = TFLiteFile()
    x = file.input((1, 4))
    for kind in ("edgetpu-custom-op", "MATRIX_DIAG", "RELU", "MATRIX_DIAG"):
        x = file.op(kind, [x], file.output((1, 4)))
    with pytest.raises(qnn.ModelError) as caught:
        qnn.load(file.save(tmp_path / "model.tflite"))
    lines = str(caught.value).splitlines()
    assert lines[1:] == ["  MATRIX_DIAG: 't2', 't4'", "  edgetpu-custom-op: 't1'"]


def test_docs_list_exactly_the_supported_tflite_operators():
    assert documented_operators("TFLite") == set(TRANSLATORS)


def test_docs_list_exactly_the_supported_caffe2_operators():
    assert documented_operators("Caffe2") == set(caffe2.TRANSLATORS)


def test_docs_list_exactly_the_supported_onnx_operators():
    listed = documented_operators("ONNX")
    assert listed == {op.removeprefix("com.microsoft.") for op in CONVERTERS}


def documented_operators(source):
    text = (Path(__file__).parents[2] / "docs/importing.md").read_text(encoding="utf-8")
    section = text.partition(f"### {source} operators\n")[2]
    table = section.partition("| Family | Operators |\n")[2].partition("\n\n")[0]
    return {name for row in table.splitlines() for name in re.findall(r"[\w.]+", row.split("|")[2])}


def test_a_tflite_bias_may_carry_the_axis_of_its_weights(tmp_path):
    def outputs(axis):
        file, scales = TFLiteFile(), np.linspace(0.002, 0.004, 4)
        inputs = [
            file.input((1, 3, 3, 4), "int8", 0.5),
            file.constant(random_values((1, 3, 3, 4), "int8"), scales, 0, 3),
            file.constant(999 * random_values((4,), "int32"), scales / 2, 0, axis),
        ]
        y = file.output((1, 3, 3, 4), "int8", 0.5)
        file.op("DEPTHWISE_CONV_2D", inputs, y, "DepthwiseConv2D", strideH=1, strideW=1)
        model = qnn.load(file.save(tmp_path / "model.tflite"), strict=True)
        return model(random_values((1, 3, 3, 4), "int8"))

    np.testing.assert_array_equal(outputs(3), outputs(0))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda g: setattr(g.tensors[2], "shape", [20, 31]), r"\(20, 31\) but only 600 values"),
        (lambda g: setattr(g.tensors[2], "buffer", 9), "damaged"),
        (lambda g: setattr(g.operators[0], "inputs", [0]), "node 't1': input 1 is missing"),
        (lambda g: setattr(g, "inputs", []), "nothing has written the float32 tensor 't0'"),
        (lambda g: setattr(g, "outputs", []), "it has no output"),
    ],
)
def test_a_damaged_tflite_graph(tmp_path, damage, message):
    file = linear_tflite()
    damage(file.graph)
    with pytest.raises(qnn.ModelError, match=message):
        qnn.load(file.save(tmp_path / "model.tflite"))
