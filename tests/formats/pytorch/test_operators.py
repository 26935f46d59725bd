"""qnn.from_torch against PyTorch itself."""

import copy
import io

import numpy as np
import pytest

from qnn import ModelError, from_torch
from tests.support.pytorch import MARKS, assert_same, check, quantized, torch

quantization = pytest.importorskip("torch.ao.quantization")
quantize_fx = pytest.importorskip("torch.ao.quantization.quantize_fx")
nn, nnq, F, ops = torch.nn, torch.ao.nn.quantized, torch.nn.functional, torch.ops.quantized

pytestmark = MARKS

QCONFIG = quantization.QConfig(quantization.MinMaxObserver, quantization.default_weight_observer)


def converted(layer):
    """A quantized layer with the weights of a float one."""
    layer.qconfig = QCONFIG
    net = quantization.prepare(nn.Sequential(layer).eval())
    net[0].activation_post_process(torch.tensor([-2.0, 3.0]))
    return quantization.convert(net)[0]


IMAGE = (1, 4, 8, 6)
WEIGHTED = [
    (lambda: nn.Conv1d(1, 32, 3), (1, 1, 748)),
    (lambda: nn.Conv1d(4, 6, 3, 2, 2, 2, groups=2, bias=False), (2, 4, 15)),
    (lambda: nn.Conv2d(4, 8, (3, 2), (2, 1), (1, 0)), IMAGE),
    (lambda: nn.Conv2d(4, 4, 3, padding=1, groups=4, padding_mode="reflect"), IMAGE),
    (lambda: nn.ConvTranspose1d(4, 6, 3, 2, 1, 1), (1, 4, 7)),
    (lambda: nn.ConvTranspose2d(4, 6, (3, 4), 2, 1, (1, 0), groups=2), IMAGE),
    (lambda: nn.Linear(6, 5), IMAGE),
    (lambda: nn.BatchNorm2d(4).eval(), IMAGE),
    (lambda: nn.LayerNorm(6), IMAGE),
    (lambda: nn.GroupNorm(2, 4), IMAGE),
    (lambda: nn.InstanceNorm2d(4, affine=True), IMAGE),
    (nn.Hardswish, IMAGE),
    (lambda: nn.ELU(0.5), IMAGE),
    (lambda: nn.LeakyReLU(0.2), IMAGE),
]


@pytest.mark.parametrize(("make", "shape"), WEIGHTED)
def test_single_layer(make, shape):
    assert check(make(), torch.randn, shape).inputs[0].shape[0] is None
    model = check(converted(make()), quantized, shape)
    assert model.inputs[0].shape[0] is None
    assert model.exact or "Norm" in type(make()).__name__


def test_quantized_tensors_cross_as_their_integers():
    layer = nnq.Conv1d(1, 32, 3)
    layer.scale, layer.zero_point = 0.5, 7
    model = from_torch(layer, quantized(1, 1, 748))
    (source,), (result,) = model.inputs, model.outputs
    assert (source.shape, source.dtype, source.zero_point) == ((None, 1, None), np.uint8, 120)
    assert (result.shape, result.scale, result.zero_point) == ((None, 32, None), 0.5, 7)


def test_per_channel_weights_in_three_dimensions(monkeypatch):
    if "fbgemm" not in torch.backends.quantized.supported_engines:
        pytest.skip("this PyTorch has no fbgemm")
    monkeypatch.setattr(torch.backends.quantized, "engine", "fbgemm")
    layer, scales = nnq.Conv3d(2, 3, 2, padding=(0, 1, 1)), torch.tensor([0.01, 0.02, 0.03])
    weight = torch.rand(3, 2, 2, 2, 2) - 0.5  # small integers, so that fbgemm does not saturate
    weight = torch.quantize_per_channel(weight, scales, torch.zeros(3).long(), 0, torch.qint8)
    layer.set_weight_bias(weight, torch.randn(3))
    layer.scale, layer.zero_point = 0.03, 128
    check(layer, quantized, (1, 2, 3, 4, 5))


def test_fusions_of_the_onednn_engine(monkeypatch):
    if "onednn" not in torch.backends.quantized.supported_engines:
        pytest.skip("this PyTorch has no onednn")
    monkeypatch.setattr(torch.backends.quantized, "engine", "onednn")

    def small(*shape):  # so that onednn does not saturate on a CPU without VNNI
        return torch.quantize_per_tensor(torch.rand(shape) - 0.5, 0.01, 0, torch.qint8)

    conv = ops.conv2d_prepack(small(4, 4, 3, 3), torch.randn(4), [1, 1], [1, 1], [1, 1], 1)
    linear = ops.linear_prepack(small(5, 6), torch.randn(5))
    check(lambda x: ops.conv2d_add_relu(x, x.clone(), conv, 0.03, 120), quantized, IMAGE)
    check(lambda x: ops.linear_tanh(x, linear, 0.01, 128), quantized, (3, 6))
    check(lambda x: ops.linear_leaky_relu(x, linear, 0.02, 60, 0.2), quantized, (3, 6))


EITHER = [
    F.relu,
    lambda x: F.relu6(x, inplace=True),
    lambda x: F.hardtanh(x, -1, 0.5),
    F.hardsigmoid,
    F.gelu,
    torch.sigmoid,
    torch.tanh,
    lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    lambda x: F.max_pool1d(x.flatten(2), 3, 2),
    lambda x: F.avg_pool2d(x, 3, 2, 1),
    lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    lambda x: F.adaptive_avg_pool2d(x, 1).flatten(1),
    lambda x: F.adaptive_avg_pool2d(x, (3, 4)),
    lambda x: x.mean([2, 3]),
    lambda x: F.interpolate(x, scale_factor=2),
    lambda x: F.interpolate(x, (12, 5), mode="nearest-exact"),
    lambda x: F.interpolate(x, (2 * x.shape[2], 7), mode="bilinear"),
    lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear", align_corners=True),
    lambda x: F.pad(x, (1, 2, 0, 1)),
    lambda x: F.channel_shuffle(x, 2),
    lambda x: F.pixel_unshuffle(F.pixel_shuffle(x[:, :4], 2).flip(2), 2),
    lambda x: torch.cat(x.chunk(2, 1)[::-1], 1),
    lambda x: torch.stack([x[:, 1], x[:, -1]], 2),
    lambda x: x.view(x.size(0), 2, 2, *x.shape[2:]).transpose(1, 2).reshape(x.size(0), -1),
    lambda x: x.permute(0, 2, 3, 1)[:, 1::2, None].squeeze(2),
    lambda x: x[:, :1].expand(-1, 3, -1, -1).repeat(1, 1, 2, 1),
]


@pytest.mark.parametrize("make", [torch.randn, quantized])
@pytest.mark.parametrize("function", EITHER)
def test_function_of_floats_or_quantized_tensors(function, make):
    check(function, make, IMAGE)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.add_relu(x, torch.sigmoid(x), 0.02, 3),
        lambda x: ops.mul(x, x[:, :, :1, :1], 0.01, 128),
        lambda x: ops.prelu(
            x, torch.quantize_per_tensor(torch.arange(4) / 2, 0.01, 0, x.dtype), 0.03, 128
        ),
        lambda x: ops.add_scalar(x, 0.6),
        lambda x: ops.mul_scalar(x, -2.0),
        lambda x: ops.cat([x, torch.tanh(x)], 1, 0.02, 100),
        lambda x: ops.softmax(x, 1, 1 / 256, 0),
        lambda x: ops.matmul(x, x.transpose(2, 3), 0.1, 128),
        lambda x: torch.quantize_per_tensor(x.dequantize().exp(), 0.1, -3, torch.qint8),
    ],
)
def test_function_of_quantized_tensors(function):
    check(function, quantized, IMAGE)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (1 - x) / 3 + torch.sub(x, x.abs().sqrt(), alpha=2) * x.square(),
        lambda x: F.silu(x) + F.mish(x) + F.softplus(x, 2, 1) + F.selu(x) + F.celu(x, 2),
        lambda x: (
            torch.where((x > 0) & ~(x >= 1), x, 2.0).masked_fill(x != x.floor(), 3).clamp(max=1)
        ),
        lambda x: (F.log_softmax(x, 1).sum(-1), x.amax((1, 2), True), x.max(), x.argmin()),
        lambda x: (*x.max(1), *x.topk(2), x.cumsum(1), F.normalize(x), torch.max(x, -x)),
        lambda x: {"labels": x.argmax(1).float(), "picked": x[:, [2, 0]], "same": x},
        lambda x: F.conv2d(x, torch.ones(2, 4, 2, 3), padding="same", dilation=(3, 1)),
        lambda x: F.adaptive_max_pool2d(x, (2, 3)) + F.adaptive_max_pool2d(x, 1),
        lambda x: F.interpolate(x, scale_factor=(0.7, 2.5), mode="bicubic"),
        lambda x: F.pad(F.pad(x, (1, 1, 2, 0), "replicate"), (0, 2, 1, 1), "circular"),
        lambda x: torch.cat([x, x.new_ones(x.size(0), 1, *x.shape[2:]), torch.zeros_like(x)], 1),
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
        lambda x: torch.einsum("bchw,bcxw->bchx", x, x),
        lambda x: F.prelu(
            F.avg_pool2d(x[0], 3, 1, 1, count_include_pad=False), torch.tensor([0.3])
        ),
        lambda x: sum(x.unbind(1)),
        lambda x: (x.var(1), x.std((2, 3), correction=0, keepdim=True), x.var(), x.std(False)),
        lambda x: (x.prod(1), x.prod(), x.logsumexp(2, True), F.glu(x, 1), x.round(), x.atan()),
        lambda x: x.abs().log10() + x.abs().log2() + x.abs().log1p() + x.expm1(),
        lambda x: x.roll((1, -2), (2, 3)).tril(1) - x.triu(),
        lambda x: F.grid_sample(x, x[..., :2], padding_mode="border", align_corners=False),
    ],
)
def test_function_of_floats(function):
    check(function, torch.randn, IMAGE)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True), (2, 5, 3)),
        (lambda: nn.GRU(3, 4), (5, 1, 3)),
        (lambda: nn.RNN(3, 4, nonlinearity="relu", bias=False), (5, 1, 3)),
        (lambda: nn.LSTMCell(3, 4), (1, 3)),
        (lambda: nn.GRUCell(3, 4), (1, 3)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), (2, 5, 8)),
        (lambda: nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3)), (1, 8)),
    ],
)
def test_float_and_dynamically_quantized(make, shape):
    module = nn.Sequential(make())
    assert check(module, torch.randn, shape).inputs[0].shape[0] is None
    if not isinstance(module[0], nn.TransformerEncoderLayer):
        # PyTorch rounds each layer's input to 7 or 8 bits by the range of the whole batch.
        check(quantization.quantize_dynamic(module), torch.randn, shape, atol=0.04)


def test_dynamic_linear_keeps_its_integer_weights():
    module = quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 4)))
    assert from_torch(module, torch.randn(1, 8)).graph.nodes[-1].op == "DynamicLinear"


def test_embedding_and_several_inputs():
    table = nn.Embedding(9, 4)

    def function(indices, x):
        return table(indices) + x

    model = from_torch(function, (torch.tensor([[1, 8, 2]]), torch.randn(1, 3, 4)))
    assert_same(model, function, torch.randint(9, (2, 5)), torch.randn(2, 5, 4))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.dequant = quantization.QuantStub(), quantization.DeQuantStub()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU())
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, 1, 1, groups=8), nn.ReLU(inplace=True))
        self.skip, self.drop, self.head = nnq.FloatFunctional(), nn.Dropout(), nn.Linear(128, 10)

    def forward(self, x):
        x = self.stem(self.quant(x))
        x = F.max_pool2d(self.skip.add_relu(x, self.body(x)), 2)
        return self.dequant(self.head(self.drop(x.contiguous().view(x.size(0), -1))))


def quantized_network(route, x):
    net = Network().eval()
    if route in ("fx", "reference"):
        net = quantize_fx.prepare_fx(net, quantization.QConfigMapping().set_global(QCONFIG), (x,))
        net(x)
        return (quantize_fx.convert_fx if route == "fx" else quantize_fx.convert_to_reference_fx)(
            net
        )
    net.qconfig = QCONFIG
    net = quantization.prepare(quantization.fuse_modules(net, [["stem.0", "stem.1", "stem.2"]]))
    net(x)
    net = quantization.convert(net)
    if route == "eager":
        return net
    script, file = (
        torch.jit.trace(net, x) if route == "traced" else torch.jit.script(net),
        io.BytesIO(),
    )
    torch.jit.save(torch.jit.freeze(script) if route == "frozen" else script, file)
    net = torch.jit.load(io.BytesIO(file.getvalue()))
    for _ in range(3):  # by now TorchScript has optimized it
        net(x)
    return net


@pytest.mark.parametrize("route", ["eager", "fx", "reference", "scripted", "traced", "frozen"])
def test_quantized_network(route):
    x = torch.randn(16, 3, 16, 16)
    net = quantized_network(route, x)
    model = from_torch(net, x[:1])
    assert (model.inputs[0].shape[:2], model.outputs[0].shape) == ((None, 3), (None, 10))
    step = net(x).unique().diff().min().item()
    assert_same(model, net, x, atol=1.01 * step)
    assert model.fallbacks == {}


def test_nodes_have_the_names_of_their_modules():
    x = torch.randn(1, 3, 16, 16)
    nodes = from_torch(quantized_network("eager", x), x).graph.nodes
    assert [n.name for n in nodes if n.op in ("Conv", "Linear")] == ["stem.0", "body.0", "head"]


def test_the_module_and_the_model_are_independent():
    module, x = nn.Sequential(nn.ReLU(True), nn.BatchNorm2d(4), nn.Dropout()), torch.randn(IMAGE)
    before, example = copy.deepcopy(module).eval(), x.clone()
    model = from_torch(module, example)
    assert all(part.training and not part._forward_hooks for part in module.modules())
    assert torch.equal(example, x) and not module[1].running_mean.any()
    module[1].weight.zero_()
    assert_same(model, before, x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.lgamma().median(), r"aten.lgamma: 'lgamma'\n  aten.median: 'median'"),
        (lambda x: x * x.max().item(), "aten.item"),
        (lambda x: x if x.sum() > 0 else -x, "aten.item"),
        (lambda x: x + torch.from_numpy(np.sin(x.numpy())), "computes outside PyTorch"),
        (lambda x: x + torch.rand(1), "it is random"),
        (lambda x: F.dropout(x), "training mode"),
        (lambda x: F.max_pool2d(x, 2, return_indices=True), "pooling indices"),
        (lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 255), "convert_fx first"),
    ],
)
def test_what_cannot_be_recorded_is_refused(function, message):
    with pytest.raises(ModelError, match=message):
        from_torch(function, torch.randn(IMAGE))


def test_bad_arguments():
    with pytest.raises(TypeError, match="not OrderedDict: load a state dict"):
        from_torch(nn.Linear(2, 2).state_dict(), torch.ones(2))
    with pytest.raises(TypeError, match="example must be a tensor"):
        from_torch(nn.ReLU(), (1, 3, 8, 8))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.tan().asinh() + x.sinh() + x.cosh().acosh() + x.tanh().asin().mul(0.5).atanh(),
        lambda x: torch.atan2(x.round(), x.flip(1).round()) + torch.hypot(x, x + 1),
        lambda x: (3 * x).trunc() + (3 * x).frac() + x.exp2() + x.sigmoid().logit(),
        lambda x: F.logsigmoid(x) + F.hardshrink(x) + F.softshrink(x),
        lambda x: F.normalize(x, 3, 1) * x.norm(torch.inf, 2, True),
        lambda x: (*torch.var_mean(x, 1), *torch.std_mean(x), *x.aminmax(dim=2)),
        lambda x: torch.cdist(x, x[:, :3] + 1) + torch.cdist(x, x.repeat(1, 6, 1) + 1)[..., :3],
        lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False, divisor_override=2),
        lambda x: torch.zeros_like(x).scatter(1, x.argmax(1, True), 2.0),
        lambda x: x.scatter_add(2, (x[:, :2, :3] > 0).long(), x),
        lambda x: x.index_fill(1, torch.tensor([0, 2]), -1).rot90(1, (1, 2)),
        lambda x: x[:, torch.tensor([True, False, True, True, False])],
        lambda x: torch.mv(x[0], x[0, 0]) + torch.dot(x[1, 0], x[0, 0]),
        lambda x: F.adaptive_max_pool2d(x, (3, 4)),
        lambda x: x.diagonal(-1, 2, 1),
    ],
)
def test_operators_that_are_made_of_others(function):
    check(function, torch.randn, (2, 5, 7), atol=1e-3)
