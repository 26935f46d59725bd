"""Small networks as torch.onnx exports them and ONNX Runtime's quantizers rewrite them."""

import numpy as np
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import qnn
from tests.support.layer_by_layer import decibels, onnxruntime_outputs, steps_apart

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]


def block(inputs, outputs, size, stride=1, groups=1, activation=nn.SiLU):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups)
    return nn.Sequential(conv, activation())


class Detector(nn.Module):
    """YOLO's parts: a strided focus, a split, a pyramid, and a head that decodes its boxes."""

    shape = (3, 16, 16)

    def __init__(self):
        super().__init__()
        self.stem, self.branch, self.down = block(6, 16, 3), block(8, 8, 3), block(24, 8, 3, 2)
        self.heads = nn.ModuleList([nn.Conv2d(32, 7, 1), nn.Conv2d(8, 7, 1)])
        self.register_buffer("grid", torch.rand(1, 80, 2))

    def forward(self, x):
        kept, y = self.stem(torch.cat([x[..., ::2, ::2], x[..., 1::2, 1::2]], 1)).chunk(2, 1)
        fine = torch.cat([kept, y, y + self.branch(y)], 1)
        coarse = F.max_pool2d(self.down(fine), 5, 1, 2)
        levels = torch.cat([F.interpolate(coarse, scale_factor=2.0), fine], 1), coarse
        rows = [head(y).view(y.size(0), 7, -1) for head, y in zip(self.heads, levels, strict=True)]
        centres, sizes, scores = torch.cat(rows, 2).transpose(1, 2).split((2, 2, 3), 2)
        return torch.cat([centres.sigmoid() + self.grid, sizes * 2, scores.softmax(2)], 2)


class Classifier(nn.Module):
    """MobileNetV3's and ShuffleNet's parts."""

    shape = (3, 12, 10)

    def __init__(self):
        super().__init__()
        self.stem = block(3, 16, 3, 2, activation=nn.Hardswish)
        self.depthwise = block(16, 16, 5, groups=16, activation=nn.ReLU6)
        self.excite = block(16, 16, 1, activation=nn.Hardsigmoid)
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        y = self.depthwise(x := self.stem(x))
        x = x + y * self.excite(F.adaptive_avg_pool2d(y, 1))
        x = x.view(x.size(0), 2, 8, -1).transpose(1, 2).reshape(x.shape)
        return self.head(x.mean((2, 3)))


class Cell(nn.Module):
    """An LSTM cell, spelled out, after a convolution over time."""

    shape = (4, 9)

    def __init__(self):
        super().__init__()
        self.conv, self.gates = nn.Conv1d(4, 8, 3, 2), nn.Linear(8, 32)

    def forward(self, x):
        x = self.conv(x).relu()
        admit, forget, update, emit = self.gates(x[..., -1]).chunk(4, 1)
        cell = forget.sigmoid() * x[..., 0] + admit.sigmoid() * update.tanh()
        return emit.sigmoid() * cell.tanh()


STATIC = {
    "QDQ int8": {"activation_type": QuantType.QInt8, "per_channel": True},
    "QDQ uint8": {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8},
    "QDQ with float weights": {
        "extra_options": {"AddQDQPairToWeight": True, "QuantizeBias": False},
    },
    "QOperator": {
        "quant_format": QuantFormat.QOperator,
        "activation_type": QuantType.QUInt8,
        "weight_type": QuantType.QUInt8,
    },
}


class OneBatch(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.batches = [None, feeds]

    def get_next(self):
        return self.batches.pop()


@pytest.fixture(scope="module", params=[Detector, Classifier, Cell])
def exported(request, tmp_path_factory):
    """The path of a float export with a free batch, and an input for it."""
    torch.manual_seed(0)
    path, x = tmp_path_factory.mktemp("export") / "net.onnx", torch.randn(3, *request.param.shape)
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(request.param(), (x[:1],), path, opset_version=17, dynamo=False, **names)
    return path, {"x": x.numpy()}


def test_float(exported):
    path, feeds = exported
    expected = onnxruntime_outputs(path, feeds)["y"]
    np.testing.assert_allclose(qnn.load(path).run(feeds)["y"], expected, 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize("scheme", STATIC)
def test_static_quantization(exported, scheme, tmp_path):
    (source, feeds), path = exported, tmp_path / "static.onnx"
    quantization.quantize_static(source, path, OneBatch(feeds), **STATIC[scheme])
    model = qnn.load(path)
    assert max(steps_apart(path, feeds).values()) <= 1
    assert decibels(model.run(feeds)["y"], onnxruntime_outputs(path, feeds)["y"]) >= 35
    assert model.fallbacks == {}


def test_dynamic_quantization(exported, tmp_path):
    (source, feeds), path = exported, tmp_path / "dynamic.onnx"
    quantization.quantize_dynamic(source, path, weight_type=QuantType.QUInt8)
    model = qnn.load(path)
    assert decibels(model.run(feeds)["y"], onnxruntime_outputs(path, feeds)["y"]) >= 60
    assert model.fallbacks == {}
