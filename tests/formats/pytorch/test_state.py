"""Writes in place, state, modes, names, and the comparison that ends an import."""

import builtins
import copy
import random

import pytest

import qnn
from qnn import ModelError, from_torch
from tests.support.pytorch import MARKS, assert_same, check, quantized, torch

nn, F = torch.nn, torch.nn.functional
pytestmark = MARKS


def doubling_step(x):
    step = torch.tensor([1.0])
    for _ in range(3):
        x = x + step
        step *= 2
    return x


def constant_changed_through_numpy(x):
    step = torch.tensor([1.0])
    x = x + step
    step.numpy()[0] = 5
    return x * step


def slices(x):
    y = x.clone()
    y[..., :2] = x[..., 1:3].sigmoid()
    y[:, -1] = 3
    y[0, 1, 1:-1] += x[0, 0, 0]
    y[:, :, ::2] *= 2
    y[:, 3:1] = 9
    return y


def older_view_sees_the_write(x):
    row, turned = x[:, 0], x.transpose(1, 2)
    x.relu_()
    turned[:, 1].neg_()
    x.view(x.size(0), -1)[:, 1:3] = 7
    return row + 1, x, turned


def parts_of_a_split(x):
    first, _ = x.chunk(2, 1)
    first.mul_(2).unsqueeze_(0).add_(1)
    return x


def into_a_constant(x):
    y = torch.tensor([[1.0, 2.0, 3.0]]).repeat(2, 1)
    column = y[:, 2]
    y[0, 1:] = x[0, 0, :2]
    z = torch.empty(2)
    z[0], z[1] = x.max(), x.min()
    return y, column * z


def indices_and_masks(x):
    x[x < -1] = 0
    x[:, [2, 0]] = x[:, :2] * 2
    x[:, torch.tensor([0, 1]), torch.tensor([1, 3])] += 1
    return x, x[torch.tensor([[0], [1]]), :, torch.tensor([1, 3, 0])]


@pytest.mark.parametrize(
    "function",
    [
        doubling_step,
        constant_changed_through_numpy,
        slices,
        older_view_sees_the_write,
        parts_of_a_split,
        into_a_constant,
        indices_and_masks,
    ],
)
def test_writes_in_place(function):
    assert check(function, torch.randn, (2, 4, 6)).inputs[0].shape[0] is None


def test_write_to_a_quantized_tensor():
    def function(x):
        x[:, :2].relu_()
        return x

    assert check(function, quantized, (2, 4, 6)).exact


def sets_data(x):
    y = x * 1
    y.data = y.data * 2
    return y


def writes_through_numpy(x):
    y = x * 1
    torch.Tensor.numpy(y)[0] = 0
    return y + 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (sets_data, r"y\.data = "),
        (writes_through_numpy, "differs from the module on the example"),
        (lambda x: x * x.tolist()[0], "Tensor.tolist"),
        (lambda x: x * float(torch.Tensor.numpy(x)[0]), "outside PyTorch"),
        (lambda x: x + 1e-7 * random.random(), "it is random"),
    ],
)
def test_what_happens_out_of_sight_is_refused(function, message):
    with pytest.raises(ModelError, match=message):
        from_torch(function, torch.randn(3))
    assert not torch.compiler.is_compiling()


def test_stand_ins_reach_only_the_code_that_needs_them_and_leave_again():
    """A package that is imported during a recording would keep what it finds in builtins."""
    seen, before = set(), dict(globals())

    def function(x):
        seen.add(builtins.len)
        return x * len(x) * int(x.size(0) / 2)

    assert from_torch(function, torch.ones(4)).inputs[0].shape == (None,)
    assert seen == {len}
    assert globals() == before


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.calls, self.kept = step, 0, None
        self.register_buffer("memory", torch.zeros(8, 3))

    def forward(self, x):
        return self.step(self, x)


def running_mean(self, x):
    self.memory.mul_(0.999).add_(x * 1e-6)
    return x - self.memory[0]


def delay_line(self, x):
    self.memory = torch.cat([self.memory[1:], x[None]])
    return self.memory[0] + x


def warm_up(self, x):
    self.calls += 1
    return x * (self.calls > 100)


def difference(self, x):
    last, self.kept = self.kept, x
    return x - (x if last is None else last)


def first_call_decides(self, x):
    self.kept = x.mean() if self.kept is None else self.kept
    return x - self.kept


@pytest.mark.parametrize(
    "step", [running_mean, delay_line, warm_up, difference, first_call_decides]
)
def test_state_is_refused_and_left_as_it_was(step):
    module = Stateful(step)
    with pytest.raises(ModelError, match="keeps state"):
        from_torch(module, torch.randn(3))
    assert (module.calls, module.kept, module.memory.any()) == (0, None, False)


def cached_table(self, x):
    if self.kept is None or len(self.kept) < len(x):
        self.kept = torch.arange(len(x)).exp()
    return x + self.kept[: len(x)]


def scratch_buffer(self, x):
    self.kept = self.memory.copy_(x)
    return self.memory.sum(0)


@pytest.mark.parametrize("step", [cached_table, scratch_buffer])
def test_what_is_kept_but_changes_no_result_is_no_state(step):
    module = Stateful(step)
    model = from_torch(module, torch.randn(3))
    assert (module.kept, module.memory.any(), type(module.memory)) == (None, False, torch.Tensor)
    assert_same(model, module, torch.randn(3))


class MergesInEvalMode(nn.Linear):
    factor = 2.0

    def train(self, mode=True):
        self.factor = 2.0 if mode else 1.0
        self.weight.data += -1 if mode else 1
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) * self.factor


def test_eval_mode_is_entered_as_the_module_defines_it():
    module = nn.Sequential(MergesInEvalMode(3, 2))
    before = copy.deepcopy(module)
    model = from_torch(module, torch.randn(1, 3))
    assert module[0].training and module[0].factor == 2
    assert torch.equal(module[0].weight, before[0].weight)
    assert_same(model, before.eval(), torch.randn(2, 3))


def test_a_wrong_translation_is_refused(monkeypatch):
    from qnn.formats.torch_import.translation import RULES, Rule  # which imports PyTorch

    monkeypatch.setitem(RULES, "aten.add", Rule(lambda b, x, *_: b.add("Neg", b.real(x))))
    with pytest.raises(ModelError, match=r"differs from the module .* at aten\.add in 'add'"):
        from_torch(lambda x: x.relu() + 2, torch.randn(5))


@pytest.mark.parametrize("route", ["eager", "exported", "exported module", "script", "function"])
def test_every_node_has_a_name_of_its_own(route):
    relu, x = nn.ReLU(), torch.randn(2, 3, 8, 8)
    net = nn.Sequential(nn.Conv2d(3, 4, 3), relu, nn.Sequential(nn.Conv2d(4, 4, 3), relu)).eval()
    source = {
        "eager": lambda: net,
        "exported": lambda: torch.export.export(net, (x,)),
        "exported module": lambda: torch.export.export(net, (x,)).module(),
        "script": lambda: torch.jit.script(net),
        "function": lambda: lambda x: net(x),
    }[route]()
    model = from_torch(source, x)
    names = [node.name for node in model.graph.nodes]
    assert len(set(names)) == len(names)
    layers = [node.name for node in model.graph.nodes if node.op == "Conv"]
    assert layers == (["conv2d", "conv2d_1"] if route == "function" else ["0", "2.0"])
    graph = qnn.quantize_model(model, [x], exclude=layers[:1]).graph
    assert [n.inputs[1] in graph.constants for n in graph.nodes if n.op == "Conv"] == [True, False]
