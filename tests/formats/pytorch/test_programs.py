"""Programs of torch.export, in float and quantized by PT2E."""

import pytest

import qnn
from qnn import ModelError, from_torch
from tests.support.layer_by_layer import decibels
from tests.support.pytorch import MARKS, assert_same, torch

nn, F, Dim = torch.nn, torch.nn.functional, torch.export.Dim
pytestmark = MARKS


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
        self.pool, self.body = nn.MaxPool2d(2), nn.Conv2d(16, 16, 3, padding=1)
        self.relu, self.mean, self.head = nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Linear(16, 10)

    def forward(self, x):
        x = self.pool(self.stem(x))
        return self.head(self.mean(self.relu(self.body(x) + x)).flatten(1))


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.norm = nn.GroupNorm(2, 8)

    def forward(self, x):
        y = self.norm(self.attention(x).transpose(1, 2))
        y[:, :2] = y[:, 2:4] * 2
        return F.interpolate(y[..., :32], scale_factor=2.0).reshape(x.size(0), -1)


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize(
    ("make", "shape", "other"),
    [(Residual, (2, 3, 8, 8), (5, 3, 8, 13)), (Mixer, (2, 5, 8), (3, 20, 8))],
)
def test_float(make, shape, other, decomposed):
    module = make().eval()
    free = {axis: Dim.AUTO for axis in range(len(shape)) if shape[axis] != other[axis]}
    program = torch.export.export(module, (torch.randn(shape),), dynamic_shapes=[free])
    model = from_torch(program.run_decompositions() if decomposed else program)
    assert model.inputs[0].name == "x"
    assert model.inputs[0].shape == tuple(None if i in free else n for i, n in enumerate(shape))
    assert_same(model, module, torch.randn(other))
    assert_same(model, module, torch.randn(1, *other[1:]))


class Keywords(nn.Module):
    def forward(self, pair, factor, *, late, early):
        return {"sum": pair[0] * factor + late[:, ::2], "rest": pair[1] - early}


def test_declared_sizes_and_structured_inputs(tmp_path):
    batch, length = Dim("batch", max=9), Dim("length", min=3)
    a, b, c = torch.randn(2, 4), torch.randn(3), torch.randn(2, 8)
    shapes = {"pair": [(batch, length), None], "factor": None}
    shapes |= {"late": (batch, 2 * length), "early": None}
    program = torch.export.export(
        Keywords(), ([a, b], 3), {"early": -b, "late": c}, dynamic_shapes=shapes
    )
    torch.export.save(program, path := tmp_path / "program.pt2")
    with pytest.raises(ModelError, match=r"qnn.from_torch\(torch.export.load\("):
        qnn.load(path)
    model = from_torch(torch.export.load(path))
    assert [(y.name, y.shape) for y in model.outputs] == [("sum", (None, None)), ("rest", (3,))]

    def run(first, second):
        a, c = torch.randn(first), torch.randn(second)
        results = model.run({"pair_0": a, "pair_1": b, "late": c, "early": -b})
        assert decibels(results["sum"], (3 * a + c[:, ::2]).numpy()) > 100
        assert decibels(results["rest"], 2 * b.numpy()) > 100

    run((9, 3), (9, 6))
    for shapes in [((10, 3), (10, 6)), ((2, 2), (2, 4)), ((2, 3), (2, 5)), ((1, 3), (2, 6))]:
        with pytest.raises(ValueError, match="imported for sizes with"):
            run(*shapes)


def test_a_program_without_its_example_needs_one():
    x, shapes = torch.randn(2, 3), [{0: Dim("batch", max=4)}]
    program = torch.export.export(nn.Linear(3, 2), (x,), dynamic_shapes=shapes)
    program.example_inputs = None
    with pytest.raises(TypeError, match="holds no example"):
        from_torch(program)
    with pytest.raises(ValueError, match="<= 4"):
        from_torch(program, x)(torch.randn(5, 3))
    assert program.example_inputs is None


class Conditional(nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


def test_control_flow_is_refused_by_name():
    with pytest.raises(ModelError, match="cond"):
        from_torch(torch.export.export(Conditional(), (torch.ones(2),)))


def quantizer(kind):
    pytest.importorskip("torchao")
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86
    from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack

    if kind.startswith("x86"):
        config = x86.get_default_x86_inductor_quantization_config(is_dynamic="dynamic" in kind)
        return x86.X86InductorQuantizer().set_global(config)
    config = xnnpack.get_symmetric_quantization_config(
        is_per_channel="channel" in kind, is_dynamic="dynamic" in kind
    )
    return xnnpack.XNNPACKQuantizer().set_global(config)


@pytest.mark.parametrize("kind", ["x86", "per tensor", "per channel", "x86 dynamic", "dynamic"])
def test_pt2e(kind):
    chosen, x, shapes = quantizer(kind), torch.randn(8, 3, 12, 12), [{0: Dim("batch")}]
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    module = torch.export.export(Residual().eval(), (x,), dynamic_shapes=shapes).module()
    module = prepare_pt2e(module, chosen)
    module(x)
    module = convert_pt2e(module)
    program = torch.export.export(module, (x,), dynamic_shapes=shapes)
    for model in (from_torch(program), from_torch(module, x[:1])):
        assert model.inputs[0].shape == (None, 3, 12, 12)
        assert decibels(model(x[:5]), module(x[:5]).numpy()) > 35
        assert model.graph.nodes[-1].op == "DynamicLinear" or "dynamic" not in kind
        assert model.exact or not kind.startswith("per")


@pytest.mark.parametrize("route", ["program", "generator", "tensor", "loader"])
def test_quantize_model_takes_a_module_or_a_program(route):
    module, x = Residual().eval(), torch.randn(20, 3, 12, 12)
    source, samples = (
        module,
        {
            "program": x.split(4),
            "generator": (batch.double().numpy() for batch in x.split(4)),
            "tensor": x,
            "loader": torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), 6),
        }[route],
    )
    if route == "program":
        source = torch.export.export(module, (x,), dynamic_shapes=[{0: Dim("batch")}])
    model = qnn.quantize_model(source, samples)
    assert model.exact
    assert decibels(model(x[:3]), module(x[:3]).numpy()) > 30


def test_quantize_model_needs_an_example_of_a_module():
    with pytest.raises(TypeError, match="needs an example"):
        qnn.quantize_model(nn.Linear(3, 3))
