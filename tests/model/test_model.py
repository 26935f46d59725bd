"""Model as its callers see it: the inputs that it takes, its messages, its reports, its copies."""

import copy
import pickle
import threading

import numpy as np
import pytest

import qnn
from qnn import ops
from qnn.graph.ir import Graph, TensorInfo
from tests.support import small_models
from tests.support.arrays import bytes_, floats

X = floats(2, 3, 32, 32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    small_models.quantized(folder).save(folder / "model.qnn")
    small_models.write_tflite(folder / "model.tflite")
    return folder


@pytest.fixture
def model(folder):
    return qnn.load(folder / "model.qnn")


@pytest.fixture
def int8_model(folder):
    return qnn.load(folder / "model.tflite")


def sum_and_difference(dtype):
    a, b, *outputs = (TensorInfo(name, (2,), np.dtype(dtype)) for name in ("a", "b", "sum", "diff"))
    graph = Graph([a, b], outputs)
    graph.add("Add", "a", "b", output="sum")
    graph.add("Sub", "a", "b", output="diff")
    return qnn.Model(graph)


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.astype(np.float64),
        lambda x: x.astype(">f4"),
        np.ndarray.tolist,
        list,
        np.asfortranarray,
        np.ma.asarray,
        memoryview,
        unaligned,
        lambda x: x[..., ::-1].copy()[..., ::-1],
        lambda x: x.repeat(2, axis=2)[:, :, ::2],
    ],
)
def test_forms_of_one_input(model, form):
    expected = model(X)
    for _ in range(2):  # The second call may take the shortcut that the first one left.
        np.testing.assert_array_equal(model(form(X)), expected, strict=True)


@pytest.mark.torch
def test_a_torch_tensor_with_a_gradient(model):
    tensor = pytest.importorskip("torch").tensor(X, requires_grad=True)
    np.testing.assert_array_equal(model(tensor), model(X))


def test_results_are_fresh_and_independent_of_the_batch(model):
    both, again = model(X), model(X)
    assert both.flags.c_contiguous
    assert not np.shares_memory(both, again)
    np.testing.assert_array_equal(np.concatenate([model(X[:1]), model(X[:0]), model(X[1:])]), both)


def test_a_quantized_input_takes_its_integers_or_a_matching_qtensor(int8_model):
    q = qnn.QTensor(bytes_(1, 32, 32, 3, dtype=np.int8), 1 / 255, -128)
    expected = int8_model(q.values)
    for x in (q, q.astype(np.uint8), q.values.astype(np.int64), q.values.tolist()) * 2:
        np.testing.assert_array_equal(int8_model(x), expected, strict=True)
    with pytest.raises(ValueError, match=r"zero point -128, got 0\.5 and -128"):
        int8_model(qnn.QTensor(q.values, 0.5, -128))
    with pytest.raises(TypeError, match=r"pass qnn\.quantize\(x, 0\.0039.*, -128, np\.int8\)"):
        int8_model(q.dequantize())
    with pytest.raises(TypeError, match="would change their meaning"):
        int8_model(np.zeros(q.shape, np.uint8))


def test_a_traced_model_returns_a_qtensor_on_every_call():
    q = qnn.QTensor(np.uint8([[1, 9]]), 0.5, 4)
    model = qnn.trace(ops.ReLU(), q)
    assert [model(q).dequantize().tolist() for _ in range(2)] == [[[0, 2.5]]] * 2


@pytest.mark.parametrize(
    ("x", "kind", "message"),
    [
        (X[0], ValueError, r"the batch axis is missing: pass x\[None\]"),
        (X.transpose(0, 2, 3, 1), ValueError, r"looks like NHWC.*x\.transpose\(0, 3, 1, 2\)"),
        (X[0].T, ValueError, r"x\[None\]\.transpose\(0, 3, 1, 2\)"),
        (X[..., :9], ValueError, r"'x' must have shape \('n', 3, 32, 32\), got \(2, 3, 32, 9\)"),
        (X.astype(np.uint8), TypeError, "raw pixels.*with_pixel_input"),
        (X.astype(np.complex64), TypeError, "must be float32, got complex64"),
        (qnn.quantize(X, 0.1, 128), TypeError, "is not quantized"),
        ({"x": X}, TypeError, r"model\.run"),
        ("cat.jpg", TypeError, "must be an array of float32, got str"),
        (None, TypeError, "got NoneType"),
    ],
)
def test_a_wrong_input_says_what_would_work(model, x, kind, message):
    model(X)
    with pytest.raises(kind, match=message):
        model(x)


def test_several_inputs_by_position_and_by_name():
    model = sum_and_difference(np.int32)
    assert [y.tolist() for y in model([5, 7], np.int64([1, 2]))] == [[6, 9], [4, 5]]
    named = model.run({"b": [1, 2], "a": [5, 7]})
    assert {name: y.tolist() for name, y in named.items()} == {"sum": [6, 9], "diff": [4, 5]}
    with pytest.raises(TypeError, match=r"takes 2 input\(s\), \['a', 'b'\], got 1"):
        model([5, 7])
    with pytest.raises(ValueError, match=r"inputs are \['a', 'b'\], got \['a', 'c'\]"):
        model.run({"a": [5, 7], "c": [1, 2]})
    with pytest.raises(TypeError, match="run takes a dict"):
        model.run([[5, 7], [1, 2]])
    with pytest.raises(TypeError, match="would change their meaning"):
        model([5, 7], [1, 2**40])


def test_summary_and_repr(model):
    assert repr(model) == "<qnn.Model x: float32[n, 3, 32, 32] -> y: float32[n, 10]>"
    lines = model.summary().splitlines()
    assert any(line.split()[:2] == ["conv1", "1x16x16x16"] for line in lines)
    assert "all native" in lines[-1]
    assert "2x16x16x16" in model.summary(X)


def test_numpy_steps_are_named_or_refused():
    graph = Graph([TensorInfo("x", (2, 3), X.dtype)], [TensorInfo("y", None, np.dtype(np.int64))])
    graph.add("NonZero", "x", name="rare", output="y")
    model = qnn.Model(graph)
    assert not model.exact
    assert list(model.fallbacks) == ["NonZero node 'rare'"]
    assert "NumPy NonZero" in model.summary()
    with pytest.raises(qnn.ModelError, match="rare"):
        qnn.Model(graph, strict=True)


def test_profile_counts_the_work_and_changes_no_byte(model):
    before, profile = model(X), model.profile(X, repeats=2)
    work = {step.name: step.multiply_adds for step in profile if step.multiply_adds}
    assert work == {"conv1": 2 * 256 * 16 * 27, "conv2": 2 * 256 * 16 * 144, "fc": 2 * 10 * 16}
    assert sum(step.share for step in profile) == pytest.approx(1)
    assert str(profile).splitlines()[-1].startswith("total")
    np.testing.assert_array_equal(model(X), before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_keep_bytes_and_threads(model, duplicate):
    model.threads, expected = 3, model(X)
    other = duplicate(model)
    assert (other.threads, other.arena_bytes) == (3, 0)
    np.testing.assert_array_equal(other(X), expected)


def test_a_path_is_sent_to_load():
    with pytest.raises(TypeError, match=r"got str; qnn\.load reads files"):
        qnn.Model("net.onnx")


def test_thread_counts_are_checked(model):
    assert model.threads is None
    with pytest.raises(ValueError, match="threads must be from 1"):
        model.threads = 0


def test_threads_share_a_model_with_more_shapes_than_it_caches(model):
    x = floats(12, 3, 32, 32)
    expected, right = copy.deepcopy(model)(x), []

    def work(seed):
        for count in np.random.default_rng(seed).integers(1, 13, 20):
            right.append(np.array_equal(model(x[:count]), expected[:count]))

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert right == [True] * 80
