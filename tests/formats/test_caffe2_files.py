"""A pair of Caffe2 nets as a model: finding the weights, the inputs and the outputs."""

import os
from pathlib import Path

import numpy as np
import pytest

import qnn
from qnn.cli import main
from tests.support.arrays import floats
from tests.support.caffe2_nets import Caffe2Nets, add_op, classifier, steps
from tests.support.onnx_models import LEVELS, run_onnxruntime

X = floats(3, 3, 8, 8)


def test_an_int8_net_is_native_at_any_batch_and_saves(tmp_path):
    model = qnn.load(classifier().save(tmp_path), strict=True)
    assert [(info.name, info.shape) for info in model.inputs] == [("x", (None, 3, None, None))]
    y = model(X)
    np.testing.assert_array_equal(y, np.concatenate([model(x[None]) for x in X]))
    np.testing.assert_allclose(y.sum(1), 1, atol=0.02)
    for name in ("model.qnn", "model.onnx"):
        model.save(tmp_path / name)
        np.testing.assert_array_equal(qnn.load(tmp_path / name)(X), y)
    outputs = run_onnxruntime(tmp_path / name, {"x": X}, LEVELS.ORT_ENABLE_ALL, precise=False)
    np.testing.assert_allclose(outputs["y"], y, atol=2 / 256)


def test_the_init_net_lies_beside_the_net_or_is_named(tmp_path):
    expected = qnn.load(path := classifier().save(tmp_path))(X)
    init = (tmp_path / "init_net.pb").rename(tmp_path / "small_init_net.pb")
    with pytest.raises(qnn.ModelError, match=r"init_net\.pb, which is missing: pass init_net="):
        qnn.load(path)
    np.testing.assert_array_equal(qnn.load(path, init_net=str(init))(X), expected)
    assert main(["convert", str(path), str(tmp_path / "model.qnn"), "--init-net", str(init)]) == 0
    np.testing.assert_array_equal(qnn.load(tmp_path / "model.qnn")(X), expected)
    path = path.rename(tmp_path / "small_predict_net.pb")
    np.testing.assert_array_equal(qnn.load(path)(X), expected)
    with pytest.raises(qnn.ModelError, match="is an init net"):
        qnn.load(init)
    with pytest.raises(FileNotFoundError):
        qnn.load(path, init_net=tmp_path / "absent.pb")
    init.write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(qnn.ModelError, match=r"small_init_net\.pb is a Git LFS pointer"):
        qnn.load(path)


def test_what_the_mobile_exporter_adds_is_left_out(tmp_path):
    """That is a zero for each input, unused fills, and side results among the outputs."""
    nets = Caffe2Nets()
    nets.predict.external_input.append(b"z")
    nets.fill("zero", np.zeros(1, np.float32))
    add_op(nets.init, "GivenTensorFill", "", "z", shape=[1, 1], values=[0.0])
    add_op(nets.init, "ConstantFill", "", "x", shape=[1])
    add_op(nets.init, "GivenTensorStringFill", "", "labels")
    nets.op("Add", "x zero", "x")
    nets.op("Concat", "x z", "y sizes", axis=0)
    nets.predict.external_output.append(b"sizes")
    model = qnn.load(nets.save(tmp_path))
    assert model.run({"x": [1.0], "z": [2.0]})["y"].tolist() == [1, 2]
    assert len(model.outputs) == 1


def test_a_quantized_output_keeps_its_bytes_and_unlisted_outputs_are_found(tmp_path):
    nets = Caffe2Nets()
    nets.op("Int8Quantize", "x", "x", **steps(0.5, 10))
    del nets.predict.external_output[:]
    model = qnn.load(nets.save(tmp_path))
    assert (model.outputs[0].scale, model.outputs[0].zero_point) == (0.5, 10)
    assert model([1.0, -9.0]).tolist() == [12, 0]


@pytest.mark.parametrize("name", ["predict_net.pb", "init_net.pb"])
def test_a_truncated_net_is_refused_or_whole(tmp_path, name):
    expected = qnn.load(path := classifier().save(tmp_path))(X)
    contents, refused = (tmp_path / name).read_bytes(), 0
    for length in range(0, len(contents), 7):
        (tmp_path / name).write_bytes(contents[:length])
        try:
            np.testing.assert_array_equal(qnn.load(path)(X), expected)
        except qnn.ModelError:
            refused += 1
    assert refused > len(contents) // 8


def test_a_tensorflow_graph_is_named(tmp_path):
    (tmp_path / "frozen.pb").write_bytes(b"\x0a\x10\x0a\x01x\x12\x0bPlaceholder")
    with pytest.raises(qnn.ModelError, match="not a Caffe2 net; convert a TensorFlow graph"):
        qnn.load(tmp_path / "frozen.pb")


def test_one_error_lists_every_unsupported_operator(tmp_path):
    nets = Caffe2Nets()
    nets.op("BBoxTransform", "x", "a")
    nets.op("Relu", "a", "y", engine="DNNLOWP")
    with pytest.raises(qnn.ModelError) as caught:
        qnn.load(nets.save(tmp_path))
    assert str(caught.value).splitlines()[1:] == [
        "  BBoxTransform: 'BBoxTransform_0'",
        "  Relu with the engine DNNLOWP: 'Relu_1'",
    ]


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("Dropout", {}, "training mode"),
        ("Int8Relu", {}, "no Int8 operator has written 'x'"),
        ("Int8Quantize", {"engine": "DNNLOWP"}, "needs a fixed Y_scale"),
        ("Int8Quantize", steps(0.0), "its Y_scale is 0"),
        ("MaxPool", {"kernel": 2.0}, "'kernel' has the wrong type"),
        ("MaxPool", {"kernel": 1, "stride": 2, "legacy_pad": 3}, "its legacy_pad is 3"),
        ("ConstantFill", {"shape": [1]}, "an input or a dtype"),
    ],
)
def test_an_operator_that_qnn_cannot_follow_is_named(tmp_path, kind, arguments, message):
    nets = Caffe2Nets()
    nets.op(kind, "x", "y", **arguments)
    with pytest.raises(qnn.ModelError, match=f"{kind} node '{kind}_0': .*{message}"):
        qnn.load(nets.save(tmp_path))


@pytest.mark.published
@pytest.mark.parametrize(
    ("name", "decibels"),
    [("resnet50_quantized", 25), ("mobilenet_v2_quantized", 8), ("operators", 20)],
)
def test_published_nets_agree_with_caffe2(name, decibels):
    folder = Path(os.environ.get("QNN_TEST_MODELS", ""), "caffe2", name)
    if not folder.is_dir():
        pytest.skip("QNN_TEST_MODELS has no Caffe2 nets")
    model = qnn.load(folder / "predict_net.pb", strict=True)
    results = model.run({model.inputs[0].name: np.load(folder / "input.npy")}).values()
    for y, expected in zip(results, np.load(folder / "expected.npz").values(), strict=True):
        assert (y.shape, y.argmax()) == (expected.shape, expected.argmax())
        assert 10 * np.log10(np.square(expected).sum() / np.square(y - expected).sum()) >= decibels
