"""ONNX files as untrusted input: external data, damage, and what qnn does not support."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

from qnn.errors import ModelError
from qnn.formats.onnx_import import graph_from_onnx, read_onnx
from tests.support.arrays import floats
from tests.support.onnx_models import make_model, one_node

X, WEIGHT = floats(2, 3), floats(3, 4)


def with_external_data(folder, **entries):
    """Save a model with its weight in weights.bin, then overwrite what it says about that."""
    folder.mkdir(exist_ok=True)
    model, path = one_node("MatMul", X, WEIGHT)[0], folder / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    for entry in model.graph.initializer[0].external_data:
        entry.value = str(entries.get(entry.key, entry.value))
    path.write_bytes(model.SerializeToString())
    return path


def test_external_data(tmp_path):
    np.testing.assert_array_equal(read_onnx(with_external_data(tmp_path)).constants["c0"], WEIGHT)


def test_external_data_in_a_cache_of_links(tmp_path):
    with_external_data(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    graph = read_onnx(tmp_path / "snapshot" / "model.onnx")
    np.testing.assert_array_equal(graph.constants["c0"], WEIGHT)


@pytest.mark.parametrize("location", ["../other.bin", "..\\other.bin", "link.bin", "{}/other.bin"])
def test_external_data_outside_the_folder_is_refused(location, tmp_path):
    (tmp_path / "other.bin").write_bytes(WEIGHT.tobytes())
    path = with_external_data(tmp_path / "model", location=location.format(tmp_path))
    (tmp_path / "model" / "link.bin").symlink_to(tmp_path / "other.bin")
    with pytest.raises(ModelError, match="outside the model's folder"):
        read_onnx(path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "gone.bin"}, "'gone.bin', which is missing"),
        ({"offset": 8}, "truncated"),
        ({"offset": -8}, "from offset -8"),
        ({"length": 1 << 60}, "needs 48 bytes"),
        ({"offset": "soon"}, "damaged"),
    ],
)
def test_damaged_external_data(entries, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        read_onnx(with_external_data(tmp_path, **entries))


def test_a_model_in_memory_reads_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = onnx.load(with_external_data(tmp_path), load_external_data=False)
    with pytest.raises(ModelError, match="load the model from its path"):
        graph_from_onnx(model)


def test_every_truncation_is_reported(tmp_path):
    model, path = one_node("MatMul", X, WEIGHT)[0], tmp_path / "model.onnx"
    del model.opset_import[1:]
    data = model.SerializeToString()
    for content in [*(data[:length] for length in range(len(data))), b"hello, world\n"]:
        path.write_bytes(content)
        with pytest.raises(ModelError, match=r"truncated.* not an ONNX model"):
            read_onnx(path)


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ([1 << 30], "needs 4294967296 bytes and has 48"),
        ([1 << 50], "limit"),
        ([-3, -4], "negative"),
    ],
)
def test_a_tensor_must_hold_what_it_declares(dims, message):
    model, _ = one_node("MatMul", X, WEIGHT)
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(ModelError, match=f"'c0'.*{message}"):
        graph_from_onnx(model)


def test_one_error_lists_every_unsupported_operator():
    branch = helper.make_graph([make_node("Det", ["x"], ["d"], "inner")], "branch", [], [])
    nodes = [
        make_node("CumProd", ["x"], ["a"], "first"),
        make_node("CumProd", ["a"], ["b"]),
        make_node("Relu", ["b"], ["c"], "custom", domain="vendor"),
        make_node("Linear", ["c", "c"], ["e"], "not standard"),
        make_node("If", ["e"], ["y"], then_branch=branch),
    ]
    with pytest.raises(ModelError) as caught:
        graph_from_onnx(make_model(nodes, {"x": X}))
    assert str(caught.value).splitlines()[1:] == [
        "  CumProd: 'first', 'b'",
        "  Det: 'inner'",
        "  Linear: 'not standard'",
        "  vendor.Relu: 'custom'",
    ]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (one_node("Cast", X, to=TensorProto.BFLOAT16), "Cast node 'node' has the type bfloat16"),
        (one_node("Add", X, np.complex64(1)), "'c0' has the type complex64"),
        (one_node("Add", X, opset=6), "opset 6, and ONNX cannot convert it"),
        (one_node("Add", X, X, opset=99), "Add is of ONNX opset 99, .* up to opset 29"),
        (one_node("Dropout", X, None, np.True_), "training mode"),
        (one_node("QLinearConv", X), "cannot import QLinearConv node 'node'"),
        (one_node("Relu", X, slope=1.0), "unknown attribute 'slope'"),
    ],
)
def test_unsupported_models(model, message):
    with pytest.raises(ModelError, match=message):
        graph_from_onnx(model[0])


def test_a_cycle_is_refused():
    nodes = [make_node("Add", ["x", "y"], ["a"]), make_node("Relu", ["a"], ["y"])]
    with pytest.raises(ModelError, match="cycle"):
        graph_from_onnx(make_model(nodes, {"x": X}))


def test_a_function_that_calls_itself_is_refused():
    call = make_node("Again", ["x"], ["y"], domain="local")
    function = helper.make_function("local", "Again", ["x"], ["y"], [call], [])
    with pytest.raises(ModelError, match="nest more than"):
        graph_from_onnx(make_model([call], {"x": X}, functions=[function]))
