"""The ends of memory and disk: limits, failed allocations, growth, and offsets beyond 32 bits."""

import errno
import gc
import os
import resource
import signal

import numpy as np
import onnx
import pytest
from onnx import helper

import qnn
from qnn import QTensor, ops
from qnn.graph.ir import Graph, TensorInfo
from tests.support import fuzz
from tests.support.arrays import floats
from tests.support.layers import assert_same, random_weight
from tests.support.onnx_models import make_model, one_node
from tests.support.processes import in_fork, measures_memory, memory_cap, resident_bytes
from tests.support.workers import OUTPUT, block, convolution, image

MB = 1 << 20


@pytest.mark.parametrize("suffix", ["onnx", "qnn", "tflite", "pb"])
def test_damaged_files_give_a_result_or_a_clear_error(tmp_path, suffix):
    def child():
        outcomes, faults = fuzz.fuzz(tmp_path / f"case.{suffix}", range(300), *formats[suffix])
        assert not faults, "\n".join(faults)
        assert outcomes["ran"] > 30 and outcomes["refused"] > 30

    formats = fuzz.corpus(tmp_path)
    in_fork(child)


def chain(length):
    nodes = [helper.make_node("Neg", [str(i)], [str(i + 1)]) for i in range(length)]
    return make_model(nodes, {"0": floats(1)}, outputs=[str(length)])


HUGE = 1 << 20
BEYOND_A_LIMIT = {
    "nodes": lambda: chain(100_001),
    "rank": lambda: one_node("Reshape", floats(1), np.ones(9, np.int64))[0],
    "expand": lambda: one_node("Expand", floats(1), np.array([HUGE, HUGE]))[0],
    "tile": lambda: one_node("Tile", floats(1, 1), np.array([HUGE, HUGE]))[0],
    "pad": lambda: one_node("Pad", floats(1, 1), np.full(4, HUGE))[0],
    "resize": lambda: one_node("Resize", floats(1, 1), None, np.float32([HUGE, HUGE]))[0],
    "conv": lambda: one_node("Conv", floats(1, 1, 1, 1), floats(1, 1, 1, 1), pads=[HUGE] * 4)[0],
}


@measures_memory
@pytest.mark.parametrize("kind", BEYOND_A_LIMIT)
def test_a_file_beyond_a_limit_is_refused_before_it_allocates(tmp_path, kind):
    def child():
        onnx.save(BEYOND_A_LIMIT[kind](), tmp_path / "model.onnx")
        with memory_cap(128 * MB), pytest.raises(qnn.ModelError, match="limit"):
            model = qnn.load(tmp_path / "model.onnx")
            model(floats(*model.inputs[0].shape))

    in_fork(child)


def numpy_between_native_steps():
    graph = Graph([TensorInfo("x", None, np.dtype(np.uint8), 0.05, 128)])
    real = graph.add("DequantizeLinear", "x", np.float32(0.05), np.uint8(128))
    y = graph.add("QuantizeLinear", graph.add("CumSum", real, np.array(1)), np.float32(1))
    graph.outputs.append(TensorInfo(y, None, np.dtype(np.uint8)))
    return qnn.Model(graph)


@measures_memory
@pytest.mark.parametrize("create", [convolution, block, numpy_between_native_steps])
def test_running_out_of_memory_leaves_the_object_usable(create):
    def child():
        qnn.set_num_threads(2)
        function, x = create(), image()
        expected = function(x)
        large = QTensor(np.broadcast_to(x.values, (8192, *x.shape[1:])), x.scale, x.zero_point)
        with memory_cap(200 * MB):
            for _ in range(2):
                with pytest.raises(MemoryError):
                    function(large)
                assert_same(function(x), expected)

    in_fork(child)


@measures_memory
def test_a_setup_that_runs_out_of_memory_keeps_the_binding():
    def child():
        conv, x = convolution(), image(8)
        conv.setup(x)
        large = QTensor(np.broadcast_to(x.values, (HUGE, *x.shape[1:])), x.scale, x.zero_point)
        with memory_cap(200 * MB), pytest.raises(MemoryError):
            conv.setup(large)
        assert_same(conv.run(), conv(x))

    in_fork(child)


@pytest.mark.parametrize("name", ["model.qnn", "model.onnx"])
def test_a_full_disk_leaves_the_old_file_whole(tmp_path, name):
    def child():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
            block().save(tmp_path / name)

    (tmp_path / name).write_bytes(b"the old model")
    in_fork(child)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {name: b"the old model"}


@pytest.mark.parametrize("change", ["resized", "read-only"])
def test_an_out_that_changed_after_setup_is_refused(change):
    relu, x, out = ops.ReLU(), image(8), np.zeros((1, 8, 8, 32), np.uint8)
    relu.setup(x, out=out)
    if change == "resized":
        out.resize(1, refcheck=False)
    else:
        out.flags.writeable = False
    with pytest.raises(ValueError, match=change):
        relu.run()
    assert not out.any()


def test_arrays_that_the_caller_dropped_or_reshaped_after_setup():
    conv, x = convolution(), image(8)
    expected, values = conv(x), x.values
    conv.setup(x, out=np.empty(x.shape, np.uint8))
    x.values = None
    values.resize(values.size)
    del x, values
    gc.collect()
    assert conv.run().values.tobytes() == expected.values.tobytes()


def growth(step, count):
    """Return how far resident memory rises over `count` steps, after some more to warm up.

    A huge page arrives whole and leaves in pieces, so the lowest of many readings counts.
    """

    def lowest(indices):
        return min((step(index), resident_bytes())[1] for index in indices)

    tenth = count // 10
    lowest(range(tenth))
    before = lowest(range(tenth))
    lowest(range(count - tenth))
    return lowest(range(count - tenth, count)) - before


@measures_memory
def test_changing_shapes_leave_memory_flat(monkeypatch):
    monkeypatch.setattr("qnn.compile.planner.PROGRAM_BYTES", MB // 4)  # full after the warm-up

    def child():
        model, x = block(threads=1), image(2).values.repeat(201, axis=2)
        assert growth(lambda index: model(x[:, :, index:]), 400) < MB

    in_fork(child)


@measures_memory
def test_creating_and_dropping_leaves_memory_flat():
    def child():
        weight, x = random_weight(np.random.default_rng(0), 1024, 32), image(2)
        assert growth(lambda _: ops.Linear(weight, **OUTPUT)(x), 1000) < MB

    in_fork(child)


@measures_memory
def test_offsets_beyond_32_bits():
    """Two images 5 GiB apart, in memory that is otherwise never touched and so takes no room."""
    x = image(6, batch=2)
    pages = np.empty(5 * 2**30 + x.values.size, np.uint8)
    strides = (5 * 2**30, *x.values.strides[1:])
    far, out = (np.ndarray(x.shape, np.uint8, pages, at, strides) for at in (0, x.values[0].size))
    far[...] = x.values
    for op in (convolution(), ops.Tanh(**OUTPUT), ops.MaxPool2d(3, 1, 1), ops.Softmax()):
        assert_same(op(QTensor(far, x.scale, x.zero_point), out=out), op(x))
