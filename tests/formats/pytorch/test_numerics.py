"""Where PyTorch's arithmetic is not what ONNX or NumPy would do."""

import numpy as np
import pytest

from qnn import from_torch
from tests.support.layer_by_layer import onnxruntime_outputs
from tests.support.pytorch import MARKS, assert_same, check, quantized, torch

nn, F = torch.nn, torch.nn.functional
pytestmark = MARKS


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.clone().gt_(0) + x.clone().gt_(-1) + x.clone().logical_not_(),
        lambda x: (x * 1e4).half() / 1e5 + x.half() * 1e-9 * 1e9,
        lambda x: (x.half() == 0.1, x.half().sum(), x.half() + torch.tensor(2.0)),
        lambda x: (torch.stack([x, x.long()]), torch.cat([x.int(), x > 0]), x.double() * x),
        lambda x: (x.abs().byte() > -1, x.abs().byte() - 3, x.char() == 256, x.long() > 0.5),
        lambda x: (x.long() / 2, x.long() // 2, x.long() % -3, x.int().floor(), x.int() * 0.5),
        lambda x: (x // 0.3, x % -0.7, x.fmod(0.7), x.div(0.3, rounding_mode="trunc")),
        lambda x: ((x > 0) + (x > 1), (x > 0) * (x < 1), (x > 0).sum(), (x > 0) ^ (x > 1)),
        lambda x: ((x > 0).any(1), (x > -9).all(), x.log().isnan(), (1 / x.long()).isinf()),
        lambda x: (x.int() + torch.tensor(1), x.long().clamp(-0.5, 0.5), 2 ** x.int().abs()),
        lambda x: (
            x.int().sum(0),
            x.byte().cumsum(0),
            x.int().sigmoid(),
            x.long().mean(dtype=float),
        ),
    ],
)
def test_result_types(function):
    check(function, lambda *shape: torch.randn(shape) * 3, (3, 5), atol=1e-3)


@pytest.mark.parametrize("decomposed", [False, True])
def test_float_zero_points(decomposed):
    from torch.ao import quantization
    from torch.ao.quantization import quantize_fx

    net, ids = nn.Sequential(nn.Embedding(4, 8)).eval(), torch.arange(4)
    net[0].weight.data += 4  # rows without a negative value have a negative zero point
    mapping = quantization.QConfigMapping()
    mapping.set_global(quantization.float_qparams_weight_only_qconfig)
    net = quantize_fx.prepare_fx(net, mapping, (ids,))
    net(ids)
    net = (quantize_fx.convert_fx if decomposed else quantize_fx.convert_to_reference_fx)(net)
    assert_same(from_torch(net, ids), net, ids.flip(0))


BLIND = torch.tensor([[True, False, True], [True, True, False], [False, False, False]])


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"attn_mask": BLIND}, (2, 2, 3, 4)),
        ({"attn_mask": BLIND.log()}, (2, 2, 3, 4)),
        ({"attn_mask": BLIND, "is_causal": True}, (2, 2, 3, 4)),
        ({"attn_mask": BLIND[None], "scale": 2}, (2, 3, 4)),
        ({"is_causal": True}, (3, 4)),
        ({"attn_mask": BLIND.expand(2, 1, 1, 3, 3)}, (2, 2, 2, 3, 4)),
    ],
)
def test_attention(options, shape):
    check(lambda x: F.scaled_dot_product_attention(x, x.sin(), -x, **options), torch.randn, shape)


def test_attention_with_shared_keys_or_queries():
    query = torch.randn(1, 4, 2, 6)

    def function(x):
        grouped = F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], enable_gqa=True)
        return grouped, F.scaled_dot_product_attention(query, x, x, is_causal=True)

    assert check(function, torch.randn, (1, 4, 3, 6)).inputs[0].shape == (None, 4, None, 6)


WIDTHS = (1, 2, 7, 8, 10, 14, 26, 30, 100, 150)
MODES = [
    {"mode": "nearest"},
    {"mode": "bilinear"},
    {"mode": "bicubic"},
    {"mode": "bilinear", "align_corners": True},
    {"mode": "bilinear", "antialias": True},
    {"mode": "bicubic", "antialias": True},
]
TARGETS = [{"scale_factor": (1.5, f)} for f in (0.29, 0.7, 1.1, 2.1, 3)] + [{"size": (3, 46)}]


def compare_widths(options, make, widths=WIDTHS):
    def function(x):
        return F.interpolate(x, **options)

    model = from_torch(function, make(1, 4, 4, widths[3]))
    narrowest = 2 if "antialias" in options else 1  # for one column PyTorch repeats the first row
    for width in widths:
        if width * options.get("scale_factor", [1])[-1] >= narrowest:
            assert_same(model, function, make(1, 4, 4, width), atol=5e-4)
    return model


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_interpolate(mode, target):
    compare_widths(mode | target, torch.randn)


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_nearest_exact_in_each_kernel(target):
    options = {"mode": "nearest-exact", **target}
    compare_widths(options, torch.randn, WIDTHS[:-2])
    compare_widths(options, torch.randn, range(450, 470))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear"])
@pytest.mark.parametrize("target", [{"scale_factor": (1.1, 1.1)}, *TARGETS[1::2]], ids=str)
def test_interpolate_quantized(mode, target):
    assert compare_widths({"mode": mode, **target}, quantized).exact


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("target", [{"scale_factor": 0.7}, {"size": 46}], ids=str)
def test_exported_nearest_picks_the_same_pixels(mode, target, tmp_path):
    model = from_torch(lambda x: F.interpolate(x, mode=mode, **target), torch.randn(1, 2, 9))
    model.save(tmp_path / "model.onnx")
    for width in WIDTHS[1:]:
        x = torch.randn(1, 2, width)
        y = onnxruntime_outputs(tmp_path / "model.onnx", {"input": x.numpy()})["output"]
        np.testing.assert_array_equal(y, F.interpolate(x, mode=mode, **target))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.unfold(2, 3, 2).unfold(-2, 2, 1),
        lambda x: F.unfold(x, (2, 3), dilation=(2, 1), padding=(1, 0), stride=2),
        lambda x: F.rms_norm(x, [6], torch.arange(6.0)),
        lambda x: F.one_hot(x.argmax(1), 4) + torch.outer(x[0, 0, 0], x[0, :, 0, 0]),
    ],
)
def test_windows_and_composites(function):
    assert check(function, torch.randn, (2, 4, 8, 6)).inputs[0].shape[::2] == (None, None)
