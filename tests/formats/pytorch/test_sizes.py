"""At any size a model gives the module's result, or refuses that size."""

import math
import pickle

import numpy as np
import pytest

import qnn
from qnn import from_torch
from tests.support.pytorch import MARKS, assert_same, quantized, torch

nn, F = torch.nn, torch.nn.functional
pytestmark = MARKS

TABLE = torch.randn(200, 3)
LENGTHS = (1, 2, 3, 5, 8, 12, 16, 31, 32, 33, 50, 101)


def accepted(model, function, make=lambda n: [torch.randn(2, n)]):
    """Return the lengths that the model takes, having compared it on each."""
    lengths = []
    for n in LENGTHS:
        inputs = make(n)
        try:
            model(*(x.numpy() for x in inputs))
        except ValueError:
            continue
        assert_same(model, function, *inputs)
        lengths.append(n)
    return tuple(lengths)


def pad_in_place(x):
    y = x.new_zeros(x.size(0), x.size(1) + 3)
    y[:, 1 : x.size(1) + 1] = x
    return y


FOLLOWED = [
    lambda x: x[:, :32].sum(1),
    lambda x: x[..., :32][None, :, -20:],
    lambda x: x[:, x.shape[1] // 2 :],
    lambda x: x[:, x.shape[1] - 1],
    lambda x: x.view(len(x), -1) / len(x[0]),
    lambda x: F.pad(x, (0, -x.shape[1] % 16)).view(x.size(0), -1, 16),
    lambda x: F.pad(x, (0, math.ceil(x.size(1) / 8) * 8 - x.size(1))),
    lambda x: F.pad(x, (0, 40 - x.size(1))),
    lambda x: x * x.size(1) ** -0.5 + (3 - x.size(1)) // 2 + round(x.size(1) / 4),
    lambda x: x / x.numel() + torch.numel(x) + x.size(1) // 0.3,
    lambda x: x + torch.arange(x.size(1)) + torch.arange(x.size(1), 0, -1.0),
    lambda x: x[..., None] + TABLE[None, : x.size(1), :],
    lambda x: x @ torch.ones(x.size(1), x.size(1)).triu(1),
    lambda x: x.roll(3, 1) + x.roll(-1),
    lambda x: x[:1].expand_as(x).reshape(-1).view_as(x).narrow(1, 0, 1),
    lambda x: x.repeat_interleave(2, 1).unflatten(1, (-1, 2)).tile(2),
    lambda x: torch.stack(torch.meshgrid(x[0], x[:, 0], indexing="xy")),
    lambda x: F.cosine_similarity(x[:, None], x[None] + 1, -1),
    lambda x: torch.cat(x.tensor_split(3, 1)[::-1], 1),
    lambda x: x.view(x.shape) if isinstance(x.size(1), int) else -x,
    lambda x: x + 0 if x.size(1) > 1 else x + 0,  # noqa: RUF034 (the decision makes no difference)
    lambda x: x[:, : min(x.size(1), 40)] * max(x.shape) + max(0, 20 - x.size(1)),
    lambda x: x.data.view(x.data.size(0), -1).clamp(max=x.size(1) / 50) + torch.full([1], len(x)),
    lambda x: torch.hstack([x, x.diff(2, append=x[:, :1].repeat(1, 2))]),
    lambda x: torch.tensordot(torch.dstack([x, -x]), x, ([1], [-1])),
    pad_in_place,
    lambda x: x.view(int(x.size(0)), -1)[:, : int(x.size(1) * 0.7) + 1] * float(x.size(1)),
    lambda x: x / math.sqrt(x.size(1)) + int(np.ceil(x.size(1) / 4)) + np.sqrt(x.size(1)),
    lambda x: x * torch.linspace(-1, 1, x.size(1)) @ torch.eye(x.size(1)),
    lambda x: F.avg_pool1d(x, x.size(1)) + F.max_pool2d(x[None], kernel_size=(1, x.size(1))),
    lambda x: F.adaptive_avg_pool2d(x[None], (None, 1)) + F.adaptive_max_pool2d(x[None], 1),
    lambda x: x.take_along_dim(x.argsort(1, descending=True)[:1], 1) + x.sort(0)[0],
    lambda x: (x.T @ x).diagonal(1) if isinstance(len(x), int) else x,
    lambda x: x.lerp(x.flip(1), 0.3).addcmul_(x, x).log().nan_to_num(2.0),
]


@pytest.mark.parametrize("function", FOLLOWED)
def test_arithmetic_on_sizes_is_followed(function):
    model = from_torch(function, torch.randn(2, 8))
    assert model.inputs[0].shape == (None, None)
    assert accepted(model, function) == LENGTHS


def only(condition):
    return tuple(filter(condition, LENGTHS))


def writes_to_a_view_or_a_copy(x):
    x.T.reshape(-1).add_(1)
    return x


def catches_an_error(x):
    try:
        return x[:, 20]
    except IndexError:
        return x[:, 0]


GUARDED = [
    (catches_an_error, (8,)),
    (lambda x: x * 2 if x.shape[1] > 32 else x + 1, only(lambda n: n <= 32)),
    (lambda x: x + 1 if x.shape[1] != 50 else -x, only(lambda n: n != 50)),
    (lambda x: F.pad(x, (0, 1)) if x.shape[1] % 2 else x + 1, only(lambda n: n % 2 == 0)),
    (lambda x: x[:, : sorted([x.size(1), 40])[0]] + 1, only(lambda n: n <= 40)),
    (lambda x: x + 1 if len(x[0]) < 100 else x, only(lambda n: n < 100)),
    (lambda x: x + 1 if F.pad(x, (1, 1)).size(1) < 33 else x, only(lambda n: n < 31)),
    (lambda x: sum(x[:, i : i + 20].sum(1) for i in range(1 + x.size(1) // 20)), LENGTHS[:7]),
    (lambda x: sum(part.sum(1) for part in x.split(32, 1)), only(lambda n: n <= 32)),
    (lambda x: x[:, :2].T.squeeze(), LENGTHS[1:]),
    (lambda x: sum(x[:, i] for i in range(x.size(1))), (8,)),
    (lambda x: sum(x.T), (8,)),
    (lambda x: x / math.log(x.size(1) + 1), (8,)),
    (lambda x: x * int(x.size(1)) + (x > 0).to(int), (8,)),
    (lambda x: x / np.sqrt(x.size(1)) / np.prod(x.shape[1:]), (8,)),
    (lambda x: x * {50: 2}.get(x.size(1), 1), (8,)),
    (lambda x: x * len(str(x.size(1) // 100 * 100)), LENGTHS[:-1]),
    (lambda x: x * torch.tensor(x.shape)[1], (8,)),
    (lambda x: x * x.stride(0), (8,)),
    (lambda x: x * torch.hann_window(x.size(1)), (8,)),
    (lambda x: x * torch.arange(x.size(1)).sum().item(), (8,)),
    (lambda x: x * x.size(1) if type(x.size(1)) is int else -x, (8,)),
    (lambda x: torch.kron(x, torch.ones(2)), (8,)),
    (lambda x: x * x.new_tensor(x.size(1) / 2), (8,)),
    (writes_to_a_view_or_a_copy, (8,)),
]


@pytest.mark.parametrize(("function", "lengths"), GUARDED)
def test_a_decision_on_a_size_is_checked_on_each_call(function, lengths):
    assert accepted(from_torch(function, torch.randn(2, 8)), function) == lengths


class Branching(nn.Module):
    def forward(self, x):
        for _ in range(x.size(1) // 40):
            x = x * 2
        return x.view(x.size(0), -1, 1)[:, :32] if x.size(1) != 12 else x


class HoldsAScript(nn.Module):
    def __init__(self):
        super().__init__()
        self.script = torch.jit.script(Branching())

    def forward(self, x):
        return self.script(x + 1)


def branching(x):
    return x[:, :32] if x.size(1) < 40 and x.size(1) != 12 else x


@pytest.mark.parametrize(
    "make",
    [lambda: torch.jit.script(Branching()), HoldsAScript, lambda: torch.jit.script(branching)],
)
def test_decisions_of_a_script(make):
    module = make()
    model = from_torch(module, torch.randn(1, 8))
    assert accepted(model, module) == only(lambda n: n < 40 and n != 12)


def test_sizes_of_a_traced_script():
    script = torch.jit.trace(lambda x: x.repeat(1, 2).view(x.size(0) * 2, x.size(1)), TABLE)
    assert accepted(from_torch(script, torch.randn(1, 8)), script) == LENGTHS


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: F.interpolate(a[None], size=b.shape[1:]),
        lambda a, b: b.view(b.size(0), -1) + a.sum(),
        lambda a, b: a[:, : b.size(1)],
    ],
)
def test_sizes_come_from_the_right_input(function):
    model = from_torch(function, (torch.randn(2, 8), torch.randn(2, 8)))
    assert accepted(model, function, lambda n: [torch.randn(2, 14), torch.randn(3, n)]) == LENGTHS


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x.view(1, -1), (None, None, None, None)),
        (lambda x: x.view(1, 4, 48), (1, 4, 8, 6)),
        (lambda x: x.mean((2, 3)).squeeze(), (1, None, None, None)),
        (lambda x: x @ torch.ones(6, 2), (None, None, None, 6)),
        (lambda x: x / math.log(x.shape[2]), (None, None, 8, None)),
    ],
)
def test_an_axis_with_one_size_says_so(function, shape):
    assert from_torch(function, torch.randn(1, 4, 8, 6)).inputs[0].shape == shape


def small_batches_only(x):
    return x.relu() if x.size(0) < 64 else x


@pytest.mark.parametrize("route", ["direct", "pickle", ".qnn", ".onnx"])
def test_guards_are_part_of_the_model(route, tmp_path):
    model = from_torch(small_batches_only, quantized(1, 8, 64, 64), strict=True)
    if route == "pickle":
        model = pickle.loads(pickle.dumps(model))
    elif route != "direct":
        model.save(tmp_path / f"model{route}")
        model = qnn.load(tmp_path / f"model{route}")
    assert_same(model, small_batches_only, quantized(63, 8, 64, 64))
    for _ in range(2):
        with pytest.raises(ValueError, match=r"input.shape\[0\] < 64, on which test_sizes.py:\d+"):
            model(np.zeros((64, 8, 64, 64), np.uint8))


def test_guards_outlast_quantization():
    conv = nn.Conv2d(3, 8, 3)
    model = from_torch(lambda x: small_batches_only(conv(x)), torch.randn(1, 3, 8, 8))
    model = qnn.quantize_model(model, [torch.randn(4, 3, 8, 8)])
    assert model(torch.randn(2, 3, 9, 9)).shape == (2, 8, 7, 7)
    assert "QuantizeLinear" in [node.op for node in model.graph.nodes]
    with pytest.raises(ValueError, match="< 64"):
        model(torch.randn(64, 3, 8, 8))
