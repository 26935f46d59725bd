"""The .qnn format: round trips, the documented layout, damage, and saves that fail."""

import json
import os
import pickle
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

import qnn
from qnn.graph.interpreter import run_graph
from qnn.graph.ir import Graph, TensorInfo

VERSION_1 = Path(__file__).parents[1] / "data" / "version1.qnn"
X = (np.arange(2 * 2 * 5 * 4, dtype=np.float32).reshape(2, 2, 5, 4) * 7 % 23 - 8) / 8
EXPECTED = [[38, -9], [36, -2]]


def small_graph():
    """The model that version1.qnn holds. That file must never be written again."""
    graph = Graph(
        [TensorInfo("image", ("batch", 2, None, 4), np.dtype(np.float32))],
        [TensorInfo("scores é", ("batch", 2), np.dtype(np.int8), 0.0625, -3)],
    )

    def rounded(real, scale, zero_point):
        parameters = np.float32(scale), np.uint8(zero_point)
        integers = graph.add("QuantizeLinear", real, *parameters)
        return graph.add("DequantizeLinear", integers, *parameters)

    def dequantized(values, scales):
        return graph.add("DequantizeLinear", values, np.float32(scales), axis=0)

    filters = (np.arange(54) * 37 % 201 - 100).astype(np.int8).reshape(3, 3, 3, 2)
    scales = np.float32([1 / 256, 1 / 128, 1 / 512])
    weight = graph.add(
        "DequantizeLinear", filters.transpose(0, 3, 1, 2), scales, np.zeros(3, np.int8), axis=0
    )
    bias = dequantized(np.int32([900, -4000, 70]), scales / 32)
    y = graph.add("Conv", rounded("image", 1 / 32, 100), weight, bias, pads=(1, 1, 1, 1))
    y = graph.add("GlobalAveragePool", rounded(graph.add("Relu", y), 1 / 64, 0))
    y = graph.add("Flatten", rounded(y, 1 / 128, 0), axis=1)
    matrix = dequantized(np.int8([[90, -20, 7], [-50, 127, -60]]), [1 / 16, 1 / 32])
    y = graph.add("Linear", y, matrix, np.float32([0.5, -1]))
    graph.add("QuantizeLinear", y, np.float32(0.0625), np.int8(-3), output="scores é")
    return graph


@pytest.fixture
def saved(tmp_path):
    qnn.Model(small_graph()).save(tmp_path / "model.qnn")
    return tmp_path / "model.qnn"


def with_header(path, change):
    """Rewrite a file's JSON, with sizes and a checksum to match."""
    contents = path.read_bytes()
    magic, version, _, size, data_size = struct.unpack_from("<8sIIQQ", contents)
    header = json.loads(contents[32 : 32 + size])
    change(header)
    text = json.dumps(header).encode()
    rest = text + b" " * (-len(text) % 16) + contents[32 + size :]
    sizes = len(rest) - data_size, data_size
    path.write_bytes(struct.pack("<8sIIQQ", magic, version, zlib.crc32(rest), *sizes) + rest)


def test_a_version_1_file_always_opens(isa):
    model = qnn.load(VERSION_1, strict=True)
    assert (model.inputs, model.outputs) == (small_graph().inputs, small_graph().outputs)
    assert model(X).tolist() == EXPECTED
    # Every scale is a power of two, so NumPy's float arithmetic confirms those figures exactly.
    assert run_graph(small_graph(), {"image": X})["scores é"].tolist() == EXPECTED


def test_saving_a_loaded_file_gives_the_same_file(saved):
    qnn.load(saved).save(again := saved.with_name("again.QNN"))
    assert again.read_bytes() == saved.read_bytes()
    np.testing.assert_array_equal(qnn.load(str(again))(X), qnn.Model(small_graph())(X))


@pytest.mark.parametrize("code", "?bBhHiIqQefd")
def test_constants_of_every_type_shape_and_layout(code, tmp_path):
    values = (np.arange(24) % 5).astype(code).reshape(2, 3, 4)
    views = [values.transpose(1, 2, 0), values[::-1, :, ::2], values[:0], values[1, 1, 2, ...]]
    views.append(np.broadcast_to(values[0, 0], (3, 4)))
    constants = {f"c{index}": view for index, view in enumerate(views)}
    outputs = [TensorInfo(name, view.shape, view.dtype) for name, view in constants.items()]
    qnn.Model(Graph([], outputs, [], constants)).save(tmp_path / "constants.qnn")
    for y, view in zip(qnn.load(tmp_path / "constants.qnn")(), views, strict=True):
        np.testing.assert_array_equal(y, view, strict=True)


def test_weights_are_views_of_one_buffer(saved):
    def owner(array):
        return (
            owner(array.base) if isinstance(array, np.ndarray) and array.base is not None else array
        )

    assert len({id(owner(array)) for array in qnn.load(saved).graph.constants.values()}) == 1


def test_a_loaded_model_outlives_its_file(saved):
    model = qnn.load(saved)
    saved.write_bytes(b"")
    assert model(X).tolist() == EXPECTED


def test_another_process_and_instruction_set_needs_only_numpy(saved):
    saved.with_suffix(".pickle").write_bytes(pickle.dumps((qnn.load(saved), X)))
    code = """
import pickle, sys
sys.modules.update(dict.fromkeys(["onnx", "tflite", "flatbuffers", "torch", "PIL"]))
import qnn
model, x = pickle.loads(open(sys.argv[1] + ".pickle", "rb").read())
print(qnn.isa(), model(x).tolist(), qnn.load(sys.argv[1] + ".qnn")(x).tolist())
"""
    command = [sys.executable, "-c", code, str(saved.with_suffix(""))]
    output = subprocess.check_output(command, env={**os.environ, "QNN_ISA": "portable"}, text=True)
    assert output.strip() == f"portable {EXPECTED} {EXPECTED}"


def test_every_truncation_is_reported(saved):
    contents = saved.read_bytes()
    for length in [*range(1, 40), *range(40, len(contents), 97), len(contents) - 1]:
        saved.write_bytes(contents[:length])
        with pytest.raises(qnn.ModelError, match="is truncated"):
            qnn.load(saved)


def test_every_changed_byte_is_noticed(saved):
    contents = saved.read_bytes()
    for index in [*range(40), *range(40, len(contents), 13)]:
        saved.write_bytes(contents[:index] + bytes([contents[index] ^ 4]) + contents[index + 1 :])
        with pytest.raises(qnn.ModelError, match=r"damaged|truncated|version|not a \.qnn file"):
            qnn.load(saved)


def test_a_later_version_is_named(saved):
    contents = saved.read_bytes()
    saved.write_bytes(contents[:8] + struct.pack("<I", 3) + contents[12:])
    with pytest.raises(qnn.ModelError, match="version 3 and this qnn reads versions 1 to 2"):
        qnn.load(saved)


@pytest.mark.parametrize(
    ("section", "field", "value", "message"),
    [
        ("constants", 1, "object", "object"),
        ("constants", 2, [1 << 20], "cannot have its|axis order"),
        ("constants", 4, 1 << 40, "cannot have its"),
        ("constants", 4, -16, "cannot have its"),
        ("nodes", 0, "Teleport", "Teleport node .* qnn does not have"),
        ("nodes", 1, ["nowhere", "image"], "'nowhere', which nothing before it defines"),
        ("nodes", 3, {"axis": None}, "found None"),
        ("inputs", 2, "wide", "found 'wide'"),
    ],
)
def test_a_wrong_header_with_a_right_checksum(saved, section, field, value, message):
    with_header(saved, lambda header: header[section][0].__setitem__(field, value))
    with pytest.raises(qnn.ModelError, match=message):
        qnn.load(saved)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(saved, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    saved.write_bytes(b"the old file")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        qnn.Model(small_graph()).save(saved)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (b"the old file", [saved])


@pytest.mark.skipif(sys.platform == "win32", reason="needs links and modes")
def test_saving_follows_a_link_and_keeps_permissions(saved):
    saved.write_bytes(b"the old file")
    saved.chmod(0o640)
    (link := saved.with_name("latest.qnn")).symlink_to(saved)
    qnn.Model(small_graph()).save(link)
    assert link.is_symlink() and saved.stat().st_mode & 0o777 == 0o640
    assert qnn.load(saved)(X).tolist() == EXPECTED


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("missing/model.qnn", FileNotFoundError, "there is no folder"),
        ("folder.qnn", IsADirectoryError, "it is a folder"),
        ("model.tflite", ValueError, r"end it in \.qnn or \.onnx"),
    ],
)
def test_a_place_that_cannot_take_the_file(tmp_path, name, error, message):
    (tmp_path / "folder.qnn").mkdir()
    with pytest.raises(error, match=message):
        qnn.Model(small_graph()).save(tmp_path / name)
