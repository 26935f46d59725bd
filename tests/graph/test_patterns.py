"""Spelled-out layers become one node with the same values, and their near misses stay."""

import numpy as np
import pytest

import qnn
from qnn.graph.interpreter import run_graph
from qnn.graph.ir import Graph, TensorInfo
from qnn.graph.simplify import simplify
from tests.support.arrays import floats
from tests.support.onnx_models import run_onnxruntime

LOWEST = float(np.finfo(np.float32).min)
SCALE, BIAS = floats(2, 8)
FREE = {"n": 2, "t": 5}


class Tensor:
    """A tensor of a graph that is being built. `x("Op", ...)` adds a node with x as first input."""

    __array_ufunc__ = None

    def __init__(self, graph, name):
        self.graph, self.name = graph, name

    def apply(self, op, *inputs, **attrs):
        operands = (
            x.name if isinstance(x, Tensor) else np.float32(x) if type(x) is float else np.array(x)
            for x in inputs
        )
        return Tensor(self.graph, self.graph.add(op, *operands, **attrs))

    def __call__(self, op, *inputs, **attrs):
        return self.apply(op, self, *inputs, **attrs)

    def mean(self, axis=-1, **attrs):
        return self("ReduceMean", [axis], **attrs)

    def transpose(self, *order):
        return self("Transpose", perm=order)

    def reshape(self, *sizes):
        parts = (size if isinstance(size, Tensor) else [size] for size in sizes)
        return self("Reshape", self.apply("Concat", *parts, axis=0))

    def size(self, axis):
        return self("Shape")("Gather", axis)("Unsqueeze", [0])


for method, op in {"add": "Add", "sub": "Sub", "mul": "Mul", "truediv": "Div"}.items():
    setattr(Tensor, f"__{method}__", lambda x, y, op=op: x.apply(op, x, y))
    setattr(Tensor, f"__r{method}__", lambda x, y, op=op: x.apply(op, y, x))


def built(build, **shapes):
    shapes = shapes or {"x": ("n", "t", 8)}
    graph = Graph([TensorInfo(name, shape, np.dtype("f")) for name, shape in shapes.items()])
    results = build(*(Tensor(graph, name) for name in shapes))
    results = results if isinstance(results, tuple) else (results,)
    graph.outputs = [TensorInfo(y.name, None, np.dtype("f")) for y in results]
    feeds = {
        name: floats(*(FREE.get(size, size) for size in shape), seed=seed)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    return graph, feeds


def found(build, **shapes):
    """Return the simplified graph, after checking its values against the spelling's."""
    graph, feeds = built(build, **shapes)
    simple = simplify(graph)
    for name, expected in run_graph(graph, feeds).items():
        actual = run_graph(simple, feeds)[name]
        np.testing.assert_allclose(actual, expected, 1e-4, 2e-5, strict=True)
    return simple


def ops(graph):
    return [node.op for node in graph.nodes]


def layer_norm(x, axis=-1):
    centred = x - x.mean(axis)
    return centred / (centred("Pow", 2.0).mean(axis) + 1e-2)("Sqrt")


def keras_norm(x):
    mean = x.mean()
    factor = (((x - mean) * (x - mean)).mean() + 1e-3)("Sqrt")("Reciprocal") * SCALE
    return x * factor + (BIAS - mean * factor)


def flax_norm(x):
    mean, square = (y("ReduceSum", [2], keepdims=0) * 0.125 for y in (x, x * x))
    variance = x.apply("Max", 0.0, square - mean * mean)("Unsqueeze", [2])
    return (x - mean("Unsqueeze", [2])) * ((variance + 1e-6)("Pow", -0.5) * SCALE) + BIAS


def rms_norm(x):
    wide = x("Cast", to=1)
    return SCALE * (wide * (1.0 / (wide("Pow", 2.0).mean() + 1e-3)("Sqrt")))("Cast", to=1)


def softmax(x):
    powers = (x - x("ReduceMax", [1]))("Exp")
    return powers / powers("ReduceSum", [1])


SPELLINGS = [
    ("Gelu", lambda x: x * ((x / 1.4142135)("Erf") + 1.0) * 0.5),
    ("Gelu", lambda x: (0.5 * x) * (1.0 - (x("Neg") * 0.70710677)("Erf"))),
    ("Gelu", lambda x: 0.5 * x * (1.0 + (0.7978846 * (x + 0.044715 * x("Pow", 3.0)))("Tanh"))),
    ("Gelu", lambda x: x * (0.5 + 0.5 * (x * 0.7978846 * (1.0 + 0.044715 * x * x))("Tanh"))),
    ("Swish", lambda x: (x * np.float32([1]))("Sigmoid") * x),
    ("Swish", lambda x: x / (x("Neg")("Exp") + 1.0)),
    ("Mish", lambda x: x("Softplus")("Tanh") * x),
    ("HardSwish", lambda x: x * (x + 3.0)("Clip", 0.0, 6.0) / 6.0),
    ("HardSwish", lambda x: x * x("HardSigmoid", alpha=1 / 6)),
    ("LayerNormalization", layer_norm),
    ("LayerNormalization", lambda x: layer_norm(x) * SCALE + BIAS.reshape(1, 1, 8)),
    ("LayerNormalization", keras_norm),
    ("LayerNormalization", flax_norm),
    ("RMSNormalization", rms_norm),
    ("Softmax", softmax),
]


@pytest.mark.parametrize(("op", "build"), SPELLINGS)
def test_a_spelling_becomes_one_node(op, build):
    assert ops(found(build)) == [op]


def test_constants_may_be_rounded_to_float16():
    graph, _ = built(lambda x: x * ((x / float(np.float16(2**0.5)))("Erf") + 1.0) * 0.5)
    assert ops(simplify(graph)) == ["Gelu"]


def test_a_mean_that_is_broadcast_across_the_rows_is_no_centring():
    def build(x):
        centred = x - x.mean(keepdims=0)
        return centred / ((centred * centred).mean() + 1e-3)("Sqrt")

    assert ops(found(build, x=(8, 8))) == ["ReduceMean", "Sub", "RMSNormalization"]


@pytest.mark.parametrize(
    "build",
    [
        lambda x: x * ((x / 1.41)("Erf") + 1.0) * 0.5,
        lambda x: x * (x * 1.702)("Sigmoid"),
        lambda x: x * x("HardSigmoid"),
        lambda x: x * (x * np.ones((1, 1, 1), "f"))("Sigmoid"),
        lambda x: (x - x.mean(0)) / ((x * x).mean(1) + 1e-3)("Sqrt"),
        lambda x: x / ((x * x).mean()("Sqrt") + 1e-3),
    ],
)
def test_a_near_miss_stays(build):
    assert not {op for op, _ in SPELLINGS} & set(ops(found(build, x=(8, 8))))


def test_a_norm_along_another_axis_goes_between_transposes():
    graph = found(lambda x: layer_norm(x, 1) * SCALE.reshape(8, 1, 1), x=("n", 8, "t", 3))
    assert ops(graph) == ["Transpose", "LayerNormalization", "Transpose"]


@pytest.mark.parametrize(("channels", "groups"), [(8, 2), (8, 8), (6, 4)])
def test_an_instance_norm_between_reshapes_is_a_group_norm_if_of_whole_channels(channels, groups):
    def build(x):
        normalized = x.reshape(0, groups, -1)(
            "InstanceNormalization", SCALE[:groups], BIAS[:groups]
        )
        return normalized("Reshape", x("Shape"))

    graph = found(build, x=("n", channels, "t", 2))
    assert (ops(graph) == ["GroupNormalization"]) == (channels % groups == 0)


@pytest.mark.parametrize("classes", [range(5), [0, 1, 2, 4, 3]])
@pytest.mark.parametrize("spread", [[1], [5]])
def test_a_product_with_one_hot_rows_is_a_lookup(classes, spread):
    def build(x):
        ids = (x * 6.0)("Cast", to=7)("Unsqueeze", [-1])("Expand", spread)
        return ids("Equal", classes)("Cast", to=1)("MatMul", floats(5, 8)) + BIAS

    assert ("Gather" in ops(found(build))) == (classes == range(5))


def test_a_layer_norm_spelled_as_a_batch_norm_of_its_rows():
    def build(x):
        mean = x("ReduceMean", [0, 1, 2], keepdims=0)
        variance = ((x - mean) * (x - mean))("ReduceMean", [0, 1, 2], keepdims=0)
        factor = (variance + 1e-3)("Sqrt")("Reciprocal")
        return x * factor + (np.zeros(5, "f") - mean * factor)

    assert ops(found(build, x=(1, 8, 1, 5))) == ["Transpose", "LayerNormalization", "Transpose"]


def test_a_norm_takes_in_only_what_runs_along_its_rows_and_has_no_other_use():
    positions = found(lambda x: layer_norm(x) + floats(8, 1), x=(8, 8))
    assert ops(positions) == ["LayerNormalization", "Add"]
    assert ops(found(lambda x: (y := layer_norm(x), y * SCALE))) == ["LayerNormalization", "Mul"]


def rounded(x):
    return x("QuantizeLinear", 0.05, np.uint8(128))("DequantizeLinear", 0.05, np.uint8(128))


@pytest.mark.parametrize(
    "build", [lambda x: x * rounded(x("Sigmoid")), lambda x: (y := rounded(x)) * y("Sigmoid")]
)
def test_quantized_activations_keep_their_steps(build):
    assert "Swish" not in ops(found(build))


def project(x, seed, width=8):
    return x("MatMul", floats(8, width, seed=seed) / 3)


def heads(x, seed):
    return project(x, seed).reshape(x.size(0), x.size(1), -1, 4).transpose(0, 2, 1, 3)


def joined(y):
    return y.transpose(0, 2, 1, 3).reshape(y.size(0), y.size(2), 8)


def attend(q, k, v, adjust=lambda scores: scores):
    return adjust(q("MatMul", k.transpose(0, 1, 3, 2)) / 2.0)("Softmax", axis=-1)("MatMul", v)


def counts(padding):
    return padding("Greater", -0.5)("Unsqueeze", [1, 2])


def bert(x, padding):
    q, k, v = (heads(x, seed) for seed in range(3))
    mask = (1.0 - counts(padding)("Cast", to=1)) * LOWEST
    return joined(attend(q, k, v, lambda scores: scores + mask))


def filled(x, padding):
    def fill(scores):
        return x.apply("Where", counts(padding)("Not")("Expand", scores("Shape")), LOWEST, scores)

    return joined(attend(*(heads(x, seed) for seed in range(3)), fill))


def scaled_dot_product(x, padding):
    q, k, v = (heads(x, seed) for seed in range(3))
    k = k.reshape(-1, k.size(2), k.size(3)).transpose(0, 2, 1).reshape(x.size(0), 2, 4, -1)
    root = (1.0 / q.size(3)("Cast", to=1)("Sqrt"))("Sqrt")
    queries = x.apply("Range", 0, x("Shape")("Gather", 1), 1)("Unsqueeze", [0, 1, 3])
    mask = x.apply("Where", queries("GreaterOrEqual", 0)("And", counts(padding)), 0.0, -np.inf)
    weights = ((q * root)("MatMul", k * root) + mask)("Softmax", axis=3)
    return joined(x.apply("Where", weights("IsNaN"), 0.0, weights)("MatMul", v))


def packed(x, padding):
    parts = project(x, 0, 24).reshape(0, 0, 3, 2, 4).transpose(2, 0, 3, 1, 4)
    return joined(attend(*(parts("Gather", index) for index in range(3))))


def heads_in_the_batch(x, padding):
    q, k, v = (heads(x, seed).reshape(-1, x.size(1), 4) for seed in range(3))
    y = (q * 0.5)("MatMul", k.transpose(0, 2, 1))("Softmax", axis=-1)("MatMul", v)
    return joined(y.reshape(x.size(0), 2, x.size(1), 4))


def masked_between_reshapes(x, padding):
    q, k, v = (heads(x, seed).reshape(-1, x.size(1), 4) for seed in range(3))
    scores = (q * 0.5)("MatMul", k.transpose(0, 2, 1)).reshape(x.size(0), 2, x.size(1), x.size(1))
    scores = scores + x.apply("Where", counts(padding), 0.0, LOWEST)
    y = scores.reshape(-1, x.size(1), x.size(1))("Softmax", axis=-1)("MatMul", v)
    return joined(y.reshape(x.size(0), 2, x.size(1), 4))


def filled_with_a_billion(x, padding):
    def fill(scores):
        return x.apply("Where", counts(padding), scores, -1e9)

    return joined(attend(*(heads(x, seed) for seed in range(3)), fill))


def given(x, padding):
    q, k, v = (heads(x, seed) for seed in range(3))
    return joined(
        q("Attention", k, v, counts(padding)("Expand", q("Shape")("Gather", [0, 1, 2, 2])))
    )


def keras(x, padding):
    q, k, v = (x("Einsum", floats(8, 2, 4, seed=n), equation="abc,cde->abde") for n in range(3))
    weights = k("Einsum", q * 0.5, equation="aecd,abcd->acbe")("Softmax", axis=-1)
    return weights("Einsum", v, equation="acbe,aecd->abcd").reshape(0, 0, 8)


def keys_first(x, padding):
    q, k, v = (heads(x, seed) for seed in range(3))
    scores = k("MatMul", (q * 0.5).transpose(0, 1, 3, 2)).transpose(0, 1, 3, 2)
    return joined(scores("Softmax", axis=-1)("MatMul", v))


PADDED = {"x": ("n", "t", 8), "padding": ("n", "t")}


@pytest.mark.parametrize(
    "build",
    [
        bert,
        filled,
        scaled_dot_product,
        packed,
        heads_in_the_batch,
        given,
        masked_between_reshapes,
        filled_with_a_billion,
        keras,
        keys_first,
    ],
)
def test_attention_reads_its_projections_and_a_mask_of_the_keys(build, tmp_path):
    graph, feeds = found(build, **PADDED), built(build, **PADDED)[1]
    assert graph.nodes[-1].op == "Attention"
    assert not {"Reshape", "Transpose", "Expand", "Shape"} & set(ops(graph))
    assert graph.nodes[-1].attrs == {
        "scale": pytest.approx(0.5),
        "q_num_heads": 2,
        "kv_num_heads": 2,
    }
    operands = {}
    run_graph(graph, feeds, lambda node, inputs, _: operands.update({node.op: inputs}))
    assert all(mask.shape == (2, 1, 1, 5) for mask in operands["Attention"][3:])

    model = qnn.Model(graph)
    (y,) = model.run(feeds).values()
    for suffix in ("qnn", "onnx"):
        model.save(path := tmp_path / f"model.{suffix}")
        assert ops(qnn.load(path).graph) == ops(graph)
        np.testing.assert_array_equal(*qnn.load(path).run(feeds).values(), y)
    np.testing.assert_allclose(*run_onnxruntime(path, feeds).values(), y, atol=1e-5)


@pytest.mark.parametrize("shared", ["q", "kv"])
def test_a_batch_may_share_one_sample_of_queries_or_of_keys_and_values(shared):
    graph, feeds = built(attend, q=("n", 2, 3, 4), k=("t", 2, 6, 4), v=("t", 2, 6, 4))
    feeds |= {name: feeds[name][:1] for name in shared}
    model = qnn.Model(graph)
    assert ops(model.graph) == ["Attention"]
    np.testing.assert_allclose(model(*feeds.values()), *run_graph(graph, feeds).values(), atol=1e-5)


def test_heads_that_are_not_a_plain_split_stay_four_dimensional():
    def build(x):
        q, k, v = (project(x, seed).reshape(0, 0, 4, 2).transpose(0, 3, 1, 2) for seed in range(3))
        return attend(q, k, v)

    (node,) = (node for node in found(build).nodes if node.op == "Attention")
    assert "q_num_heads" not in node.attrs


def test_a_selection_overrides_what_was_added_before_it():
    def mask(scores):
        padded = scores + np.float32([0, 0, 0, LOWEST, LOWEST])
        return scores.apply("Where", np.tri(5, k=-1, dtype=bool), padded, LOWEST)

    assert "Attention" in ops(found(lambda x: attend(x, x, x, mask), x=(1, 2, 5, 4)))


def test_keys_that_are_transposed_through_reshapes_are_read_where_they_are():
    def build(x):
        k = x.reshape(-1, x.size(2), 4).transpose(0, 2, 1).reshape(x.size(0), 2, 4, -1)
        return x("MatMul", k)("Softmax", axis=-1)("MatMul", x)

    assert ops(found(build, x=("n", 2, "t", 4))) == ["Attention"]


def test_a_query_that_sees_only_a_fill_takes_the_mean():
    def build(x):
        return attend(
            x, x, x, lambda s: x.apply("Where", np.tri(5, k=-1, dtype=bool), s * 99.0, -1e9)
        )

    assert "Attention" in ops(found(build, x=(1, 2, 5, 4)))


def test_a_mask_for_each_sample_of_single_headed_attention():
    def build(x, bias):
        return (x("MatMul", x.transpose(0, 2, 1)) + bias)("Softmax", axis=-1)("MatMul", x)

    assert "Attention" in ops(found(build, x=("n", "t", 8), bias=("n", 1, "t")))


@pytest.mark.parametrize(
    "build",
    [
        lambda x: attend(x, x, x, rounded),
        lambda x: attend(x, x, x, lambda scores: (scores + floats(5)) * 3.0),
        lambda x: attend(x, x, x, lambda s: x.apply("Where", np.tri(5, k=-1, dtype=bool), s, -9.0)),
        lambda x: attend(x, x, x, lambda scores: scores + floats(3, 1, 1, 5)),
        lambda x: attend(
            x, x, x, lambda s: (s.reshape(1, 5, 2, 5) + floats(2, 5)).reshape(1, 2, 5, 5)
        ),
        lambda x: attend(x, *[x("Slice", [0], [1], [1])] * 2),
        lambda x: (w := x("MatMul", x.transpose(0, 1, 3, 2))("Softmax"), w("MatMul", x)),
        lambda x: x("MatMul", x.transpose(0, 1, 3, 2))("Softmax", axis=2)("MatMul", x),
    ],
)
def test_what_attention_cannot_express_stays(build):
    assert "Attention" not in ops(found(build, x=(1, 2, 5, 4)))


@pytest.mark.parametrize(
    ("equation", "shapes", "stays"),
    [
        ("abcd,cde->abe", [(2, 3, 4, 5), (4, 5, 6)], False),
        ("...id, ...jd -> ...ji", [(2, 3, 4, 5), (2, 3, 6, 5)], False),
        ("...ij->...ji", [(2, 3, 4)], False),
        ("ab,cb->ac", [(2, 3), (4, 3)], False),
        ("ab,cd->ac", [(2, 3), (4, 5)], True),
        ("aab,bc->ac", [(2, 2, 3), (3, 4)], True),
        ("ab->a", [(2, 3)], True),
    ],
)
def test_an_einsum_becomes_a_product_where_it_is_one(equation, shapes, stays):
    inputs = dict(zip("xy", shapes, strict=False))
    graph = found(lambda x, *rest: x("Einsum", *rest, equation=equation), **inputs)
    assert ("Einsum" in ops(graph)) == stays


def test_spaces_in_an_einsum_are_no_axes():
    def build(x, y):
        return x("Einsum", y, equation="b i, b j -> b i j")("MatMul", floats(4, 6))

    graph, feeds = built(build, x=(2, 3), y=(2, 4))
    np.testing.assert_allclose(
        qnn.Model(graph)(*feeds.values()), *run_graph(graph, feeds).values(), atol=1e-5
    )


def test_an_ellipsis_stays_where_the_rank_is_unknown():
    graph, feeds = built(lambda x: x("Einsum", equation="...ij->...ji"))
    graph.inputs = [TensorInfo("x", None, np.dtype("f"))]
    np.testing.assert_array_equal(qnn.Model(graph)(feeds["x"]), feeds["x"].mT)
