"""No kernel touches a byte outside its arrays: each lies against a page that nobody may read."""

import ctypes
import functools
import itertools
import mmap
import sys

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

import qnn
from qnn import QTensor, ops
from qnn.graph.ir import Graph, TensorInfo
from qnn.kernels.attention.attention import emit_attention
from qnn.kernels.copies.gather import emit_gather
from qnn.kernels.matrix.floating import emit_product
from qnn.kernels.recurrent.recurrent import Recurrent
from qnn.kernels.reductions.lines import emit_reduction
from qnn.kernels.winograd import winograd
from qnn.runtime import native
from qnn.runtime.link import Template
from tests.support.emitted import run_emitted
from tests.support.float_graphs import float_model
from tests.support.layers import random_bytes, random_tensor, random_weight, with_real_result
from tests.support.processes import in_fork
from tests.support.random_graphs import RandomNetwork
from tests.support.single_nodes import Fed, natively, resizer

OUTPUT = {"output_scale": 0.05, "output_zero_point": 100}
ROOM = 4 << 20
rng = np.random.default_rng(0)


@functools.cache
def fenced_memory(index):
    """Return bytes between two inaccessible pages; each index has its own."""
    pages = np.frombuffer(mmap.mmap(-1, ROOM + 2 * mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
    for page in (pages[: mmap.PAGESIZE], pages[-mmap.PAGESIZE :]):
        span = ctypes.c_void_p(page.ctypes.data), ctypes.c_size_t(page.size)
        assert ctypes.CDLL(None).mprotect(*span, 0) == 0
    return pages[mmap.PAGESIZE : -mmap.PAGESIZE]


def fenced(array, index, at_end):
    """Return an array with the same strides, whose last or first byte touches the fence."""
    low, high = byte_bounds(array)
    offset = array.ctypes.data - low + (ROOM - (high - low)) * at_end
    return np.ndarray(array.shape, array.dtype, fenced_memory(index), offset, array.strides)


@pytest.fixture
def fence(monkeypatch):
    """Run each program between fences as it is bound, and collect the classes of its steps."""
    steps = set()

    def bind(self, arrays, arenas, *options):
        if (program := native.Template.bind(self, arrays, arenas, *options)) is None:
            return None
        expected = program(arrays, 1)
        steps.update(type(each.step) for task in self.tasks for each in task.chain)
        for at_end in (True, False):
            moved = [fenced(x, index, at_end) for index, x in enumerate((*arrays, *expected))]
            for target, x in zip(moved, arrays, strict=False):
                target[...] = x
            arenas[:] = [fenced(np.empty(arenas[0].size, np.uint8), "arena", at_end)]
            program.run(tuple(moved), 1)
            for found, y in zip(moved[len(arrays) :], expected, strict=True):
                assert found.tobytes() == y.tobytes()
        arenas.clear()
        return program

    monkeypatch.setattr(Template, "bind", bind)
    qnn.set_num_threads(1)
    yield steps
    qnn.set_num_threads(None)


def q(*shape, dtype=np.uint8):
    return random_tensor(rng, shape, dtype)


def floats(*shape):
    return rng.standard_normal(shape, np.float32)


def conv(*shape, zero_point=0, **options):
    weight = random_weight(rng, *shape)
    return ops.Conv2d(QTensor(weight.values, weight.scale, zero_point, 0), **OUTPUT, **options)


def linear(outputs, inputs, bias=None):
    return ops.Linear(random_weight(rng, outputs, inputs), bias, **OUTPUT)


def forced_winograd(n):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "estimate", lambda *_: (0, 0, 0))
        conv(n, 3, 3, n, padding=n % 2)(q(1, 5, 6, n))


def one_node(op, x, *constants, quantized=False, **attrs):
    graph = Graph([TensorInfo("x", x.shape, x.dtype)], [TensorInfo("y", None, x.dtype)])
    y = graph.add(op, graph.add("DequantizeLinear", "x", np.float32(0.1)), *constants, **attrs)
    graph.add(*("QuantizeLinear", y, np.float32(0.2)) if quantized else ("Identity", y), output="y")
    return qnn.Model(graph)(x)


def emitted(emit, *arguments):
    def on_views(schedule, *views):
        each = iter(views)
        return emit(schedule, *(next(each) if isinstance(x, np.ndarray) else x for x in arguments))

    run_emitted(on_views, *(x for x in arguments if isinstance(x, np.ndarray)))


def float_conv(n, size, groups=1):
    layer = ops.Conv2d(floats(n, size, size, n // groups), padding="same", groups=groups)
    layer(floats(1, 2, 1 + n % 11, n))


def float_node(op, x, *constants, **attrs):
    return float_model(lambda add, x: add(op, x, *constants, **attrs), x=x.shape)(x)


def float_tail(n):
    def build(add, x):
        widened = add("Pad", x, np.array([0, 0, 0, n % 3]))
        y = add("Add", add("Linear", x, floats(n + n % 3, n)), widened)
        return add("PRelu", y, floats(n + n % 3))

    float_model(build, x=(3, n))(floats(3, n))


def attend(n):
    keys, size = 1 + n % 19, 1 + n % 17
    run_emitted(
        lambda schedule, q, k, v, *masks: emit_attention(schedule, q, k, v, masks),
        *(floats(1, 1, *shape) for shape in ((n, size), (keys, size), (keys, 18 - size))),
        *(floats(keys), floats(n, keys))[: n % 3],
    )


def on_floats(op, x, *others, **attrs):
    natively(op, Fed(x), *others, **attrs)


def recur(gates, n):
    layer = Recurrent(floats(1, gates * n, 3), floats(1, gates * n, n), None, "forward")
    states = floats(1, 2, n), floats(1, 2, n) if gates == 4 else None
    emitted(lambda *given: list(layer.emit(*given)), floats(2, 2, 3), np.int32([2, 1]), *states)


@functools.cache
def pixel_model(isa):
    model = qnn.trace(ops.Quantize(0.02, 128), floats(1, 4, 4, 3))
    model.graph.inputs[0] = TensorInfo("x", (1, None, None, 3), np.dtype(np.float32))
    return model.with_pixel_input([0.1, 0.5, 0.7], 0.3, layout="nhwc")


def dynamic_convolution(channels):
    graph = Graph([TensorInfo("x", (1, channels, 3), np.dtype(np.float32))], [])
    values, _, zero_point = graph.add_many("DynamicQuantizeLinear", 3, "x", name="q")
    weight = random_bytes(rng, (channels, channels, 2))
    y = graph.add("ConvInteger", values, weight, zero_point, pads=(1, 1))
    graph.outputs.append(TensorInfo(y, None, np.dtype(np.int32)))
    return qnn.Model(graph, strict=True)


CASES = {
    "quantize": lambda n: ops.Quantize(0.1, 3)(floats(n)),
    "dequantize": lambda n: ops.Dequantize()(q(n, dtype=np.int8)),
    "per channel": lambda n: qnn.quantize(floats(2, n), np.ones(n), 0, axis=1).dequantize(),
    "clamp": lambda n: ops.ReLU()(q(n)),
    "table": lambda n: ops.Tanh(**OUTPUT)(q(n)),
    "add": lambda n: ops.Add(**OUTPUT)(q(n), q(n)),
    "add to each row": lambda n: ops.Add(**OUTPUT)(q(3, n), q(n)),
    "mul": lambda n: ops.Mul(**OUTPUT)(q(n), q(n)),
    "scale": lambda n: one_node("Mul", random_bytes(rng, (2, n)), floats(n), quantized=True),
    "prelu": lambda n: ops.PReLU(floats(n), **OUTPUT)(q(2, n)),
    "rows of parameters": lambda n: qnn.quantize(floats(2, 200 + n), [1, 2], 0, axis=0),
    "sums of rows": lambda n: emitted(emit_reduction, floats(2, n), [1], "sum"),
    "sums of columns": lambda n: emitted(emit_reduction, floats(66 - n, n), [0], "sum"),
    "gather": lambda n: emitted(emit_gather, floats(3, n), np.array([2, 0]), 0),
    "scatter": lambda n: on_floats(
        "ScatterND", floats(3, n), Fed(np.array([[2], [0]])), Fed(floats(2, n)), reduction="add"
    ),
    "top k": lambda n: on_floats("TopK", floats(2, n), np.array([1 + n // 2])),
    "float function": lambda n: on_floats(("Gelu", "Sin", "Log", "IsNaN")[n % 4], floats(n)),
    "float arithmetic": lambda n: on_floats(("Div", "Less", "Pow")[n % 3], floats(3, n), floats(n)),
    "float for each row": lambda n: on_floats("Mul", floats(3, n), Fed(floats(3, 1))),
    "where": lambda n: on_floats("Where", floats(n) > 0, Fed(floats(n)), Fed(floats(n))),
    "cast": lambda n: on_floats("Cast", floats(n), to=(2, 7, 10)[n % 3]),
    "along rows": lambda n: on_floats(
        ("Softmax", "LogSoftmax", "ArgMax")[n % 3], floats(2, n), axis=1
    ),
    "layer norm": lambda n: on_floats(
        "LayerNormalization", floats(1 + n % 11, n), Fed(floats(n)), Fed(floats(n))
    ),
    "float transpose": lambda n: on_floats("Transpose", floats(66 - n, n)),
    "every other float": lambda n: ops.Concat()(floats(2 * n - 1)[::2], floats(n)[::-1]),
    "every other byte": lambda n: ops.Concat()(QTensor(q(2 * n - 1).values[::2], 1, 0)),
    "float pad": lambda n: on_floats("Pad", floats(9, n), np.array([1, 0, 1, n % 5])),
    "transpose": lambda n: ops.Concat()(q(17, n).transpose(), q(n, 18)),
    "concat": lambda n: ops.Concat()(q(2, n), q(2, n)),
    "shuffle": lambda n: ops.ChannelShuffle(2)(q(2, 2 * n)),
    "shuffle by 12": lambda n: ops.ChannelShuffle(12)(q(12 * n)),
    "pad": lambda n: ops.Pad(1)(q(1, 2, n)),
    "max pool": lambda n: ops.MaxPool2d(3, 1 + n % 2, 1)(q(1, 3, 7, n)),
    "average pool": lambda n: ops.AvgPool2d(2, 2 - n % 2)(q(1, 2, 8, n)),
    "global pool": lambda n: ops.GlobalAvgPool()(q(1, 66 - n, n)),
    "nearest": lambda n: ops.Resize(scale_factor=2)(q(1, 2, 3, n)),
    "bilinear": lambda n: ops.Resize((3, 5), mode="bilinear")(q(1, 2, 3, n)),
    "softmax": lambda n: ops.Softmax()(q(2, n)),
    "float softmax": lambda n: one_node("Softmax", random_bytes(rng, (2, n))),
    "arg max": lambda n: one_node("ArgMax", random_bytes(rng, (2, n)), axis=1),
    "pixels": lambda n: pixel_model(qnn.isa())(random_bytes(rng, (1, 1, n, 3))),
    "frames": lambda n: resizer((3, 1 + n % 7), "stretch", (1, 3, 4)[n % 3])(
        random_bytes(rng, (1, 2 + n % 5, n, (1, 3, 4)[n % 3]))
    ),
    "linear": lambda n: linear(n, n)(q(1 + n % 13, n)),
    "float linear": lambda n: with_real_result(linear(n, n, np.full(n, 1e9)))(q(2, n)),
    "dynamic linear": lambda n: ops.DynamicLinear(random_weight(rng, n, n))(floats(2, n)),
    "dynamic convolution": lambda n: dynamic_convolution(n)(floats(1, n, 3)),
    "convolution": lambda n: conv(n, 2, 3, n, zero_point=n % 3 * 50)(q(1, 3, 4, n)),
    "small inputs": lambda n: linear(64, 8 * n)(QTensor(q(1 + n % 7, 8 * n).values, 0.05, 0)),
    "winograd": forced_winograd,
    "float pointwise": lambda n: float_conv(n, 1),
    "float winograd": lambda n: float_conv(n, 3),
    "float depthwise": lambda n: float_conv(n, 3, groups=n),
    "float product": lambda n: emitted(emit_product, floats(1 + n % 9, 3), floats(3, n), ()),
    "float pool": lambda n: float_node("MaxPool", floats(1, n, 3, 7), kernel_shape=(2, 3)),
    "float bilinear": lambda n: float_node(
        "Resize", floats(1, n, 2, 3), "", np.float32([1, 1, 2, 2]), mode="linear"
    ),
    "float cubic": lambda n: float_node(
        "Resize", floats(1, 3, n), "", np.float32([1, 2, 1]), mode="cubic"
    ),
    "float tail": float_tail,
    "attention": attend,
    "lstm": lambda n: recur(4, n),
    "rnn": lambda n: recur(1, n),
    "gru": lambda n: recur(3, n),
    "depthwise": lambda n: conv(n, 3, 3, 1, groups=n, padding=n % 2, stride=1 + n % 3 // 2)(
        q(1, 4, 5, n)
    ),
}


def subclasses(kind):
    return {kind}.union(*map(subclasses, kind.__subclasses__()))


def test_every_kernel_on_lengths_1_to_65(isa, fence):
    def child():
        for (name, case), length in itertools.product(CASES.items(), range(1, 66)):
            print(name, length, end="\r", file=sys.stderr, flush=True)  # the last one names a crash
            case(length)
        missed = {kind for kind in subclasses(native.Step) - fence if not kind.__subclasses__()}
        assert not missed, f"add a case for {missed}"

    in_fork(child)


def test_fused_steps(isa, fence):
    def child():
        for seed in range(3):
            network = RandomNetwork([seed, *isa.encode()], shape=(1, 5, 7, 11))
            qnn.Model(network.graph)(*network.random_inputs(3))
        assert fence

    in_fork(child)
