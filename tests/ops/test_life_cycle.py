"""Create, setup and run: what is redone, what is held, and what is refused."""

import copy
import gc
import pickle
import weakref
from dataclasses import astuple

import numpy as np
import pytest

import qnn
from qnn import QTensor, ops
from qnn.runtime import settings
from tests.support.layers import VIEWS, assert_same, random_tensor, random_weight

UNIT = {"output_scale": 1, "output_zero_point": 0}
OUT = {"output_scale": 0.05, "output_zero_point": 120}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def filled(value, shape=(1, 2, 2, 1)):
    return QTensor(np.full(shape, value, np.uint8), 1, 0)


def box_filter(kind=ops.Conv2d, side=3, **options):
    ones = QTensor(np.ones((1, side, side, 1), np.int8), 1, 0)
    return kind(ones, padding=side // 2, **{**UNIT, **options})


def like(q, values):
    return QTensor(values, q.scale, q.zero_point)


def set_up_and_run(op, *inputs, out=None):
    op.setup(*inputs, out=out)
    return op.run()


@pytest.fixture(params=[ops.Conv2d.__call__, set_up_and_run], ids=["call", "setup"])
def apply(request):
    return request.param


def test_the_three_outcomes(apply):
    conv, x, other, out = box_filter(), filled(1), filled(2), filled(0)
    for operand, planned_rebound_skipped in [
        (x, (1, 0, 0)),
        (x, (1, 0, 1)),
        (like(x, x.values[:]), (1, 0, 2)),
        (other, (1, 1, 2)),
        (QTensor(other.values, 0.5, 0), (2, 1, 2)),
        (QTensor(other.values, 0.5, 1), (3, 1, 2)),
        (other.transpose(0, 2, 1, 3), (4, 1, 2)),
    ]:
        apply(conv, operand, out=out)
        assert astuple(conv.stats) == planned_rebound_skipped


def test_setup_keeps_its_own_output_until_it_plans_again():
    conv, x, other = box_filter(), filled(1), filled(2)
    results = [set_up_and_run(conv, each) for each in (x, x, other, other, x)]
    assert astuple(conv.stats) == (1, 2, 2)
    assert all(y is results[0] for y in results)


@pytest.mark.parametrize("view", [lambda a: a, lambda a: a[:]], ids=["itself", "a view"])
def test_a_result_may_be_fed_back(rng, view):
    conv = ops.Conv2d(random_weight(rng, 128, 1, 1, 128), **OUT)
    y = expected = random_tensor(rng, (1, 4, 4, 128))
    for _ in range(3):
        y, expected = set_up_and_run(conv, like(y, view(y.values))), conv(expected)
        assert_same(y, expected)
        assert_same(conv.run(), expected)


def test_changed_inputs_leave_nothing_stale(isa, apply):
    conv = box_filter()
    assert (apply(conv, filled(1)).values == 4).all()
    x = filled(2)
    assert (apply(conv, x).values == 8).all()
    x.values[:] = 3
    assert (apply(conv, x).values == 12).all()
    row = like(x, x.values.reshape(1, 1, 4, 1))
    assert apply(conv, row).values.ravel().tolist() == [6, 9, 9, 6]


@pytest.mark.parametrize("kind", [ops.Conv2d, ops.ConvTranspose2d])
def test_changed_quantization_at_the_same_address(isa, apply, kind):
    conv, values = box_filter(kind, side=1), filled(10).values
    for scale, zero_point, expected in [(1, 0, 10), (1, 3, 7), (1, 0, 10), (2, 0, 20), (1, 0, 10)]:
        assert (apply(conv, QTensor(values, scale, zero_point)).values == expected).all()
    y = apply(conv, QTensor(values.view(np.int8).reshape(1, 4, 1, 1), 1, -1))
    np.testing.assert_array_equal(y.values, np.full((1, 4, 1, 1), 11, np.int8), strict=True)


def test_a_new_zero_point_keeps_the_kernel(isa, rng, planned_kernels):
    conv = ops.Conv2d(random_weight(rng, 32, 3, 3, 32), padding=1, **OUT)
    values = random_tensor(rng, (1, 16, 16, 32)).values
    conv(QTensor(values, 0.05, 0))
    first = planned_kernels.copy()
    conv(QTensor(values, 0.02, 255))
    assert planned_kernels == first * 2


def test_a_plan_is_found_again(planned_kernels):
    conv, inputs = box_filter(), [filled(1), filled(1, (1, 3, 3, 1))]
    for x in inputs:
        conv(x)
    planned_kernels.clear()
    for x in inputs:
        conv.setup(x)
    assert not planned_kernels


def test_setup_holds_its_input_and_a_call_does_not(isa):
    conv, bound, called = box_filter(), filled(1), filled(2)
    conv.setup(bound)
    held, passed, result = (weakref.ref(q.values) for q in (bound, called, conv(called)))
    del bound, called
    gc.collect(0)
    assert held() is not None and passed() is None and result() is None
    assert (conv.run().values == 4).all()


@pytest.mark.parametrize("view", VIEWS)
def test_run_reads_what_the_input_holds_now(rng, view):
    conv = ops.Conv2d(random_weight(rng, 4, 3, 3, 5), padding=1, **OUT)
    x = random_tensor(rng, (1, 6, 7, 5), np.int8)
    memory = VIEWS[view](x.values)
    conv.setup(like(x, memory))
    first = conv.run()
    if memory.flags.writeable:
        memory[:] = random_tensor(rng, x.shape, np.int8).values
    assert_same(conv.run(), conv(like(x, memory.copy())))
    assert conv.run().values is first.values


def test_a_call_leaves_the_binding_and_earlier_results_alone():
    conv = box_filter()
    bound = set_up_and_run(conv, filled(1))
    results = [conv(filled(value)) for value in (2, 3)]
    assert [y.values.max() for y in (bound, conv.run(), *results)] == [4, 4, 8, 12]


def test_a_refused_setup_keeps_the_binding():
    conv = box_filter()
    conv.setup(filled(1))
    with pytest.raises(ValueError, match="channels"):
        conv.setup(filled(1, (1, 2, 2, 3)))
    assert (conv.run().values == 4).all()


def test_an_input_resized_after_setup_is_noticed():
    conv, x = box_filter(), filled(1, (1, 50, 50, 1))
    conv.setup(x)
    x.values.resize((1, 1, 1, 1), refcheck=False)
    with pytest.raises(ValueError, match="resized"):
        conv.run()
    assert set_up_and_run(conv, x).values.item() == 1


def test_an_operator_keeps_its_own_weights(rng):
    weight, bias = random_weight(rng, 32, 3, 3, 32), rng.normal(size=32)
    x = random_tensor(rng, (1, 16, 16, 32))
    expected, conv = ops.Conv2d(weight, bias, **OUT)(x), ops.Conv2d(weight, bias, **OUT)
    weight.values[:], bias[:] = 0, 0
    assert_same(conv(x), expected)


def layers(rng):
    return {
        "dense": ops.Conv2d(random_weight(rng, 20, 3, 3, 20), rng.normal(size=20), **OUT),
        "depthwise": ops.Conv2d(random_weight(rng, 20, 3, 3, 1), groups=20, **OUT),
        "transposed": ops.ConvTranspose2d(random_weight(rng, 20, 3, 3, 20), stride=2, **OUT),
        "linear": ops.Linear(random_weight(rng, 20, 20), **OUT),
        "pool": ops.MaxPool2d(2),
        "table": ops.Tanh(**OUT),
        "unchanged": ops.Requantize(),
    }


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("view", [name for name in VIEWS if name not in ("broadcast", "read-only")])
def test_out_may_be_any_view(rng, apply, view, dtype):
    x = random_tensor(rng, (2, 10, 10, 20), dtype)
    for op in layers(rng).values():
        expected = op(x)
        out = like(expected, VIEWS[view](~expected.values))
        assert apply(op, x, out=out) is out
        assert_same(out, expected)


def test_nothing_around_out_is_written(isa, rng):
    x = random_tensor(rng, (1, 10, 10, 20))
    for op in layers(rng).values():
        expected = op(x)
        memory = np.full(np.add(expected.shape, 2), 77, np.uint8)
        assert_same(op(x, out=memory[1:-1, 1:-1, 1:-1, 1:-1]), expected)
        np.testing.assert_array_equal(memory, np.pad(expected.values, 1, constant_values=77))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("view", ["contiguous", "channels first", "every other channel"])
def test_element_wise_operators_work_in_place(isa, rng, apply, dtype, view):
    other = random_tensor(rng, (2, 9, 70), dtype, 0.02)
    sub, tanh = ops.Sub(**OUT), ops.Tanh(**OUT)
    for op, operands in [(tanh, "x"), (sub, "xo"), (sub, "ox"), (ops.Add(**OUT), "xx")]:
        x = like(other, VIEWS[view](random_tensor(rng, other.shape, dtype).values))
        inputs = [x if name == "x" else other for name in operands]
        expected = op(*inputs)
        assert_same(apply(op, *inputs, out=x.values), expected)


def test_an_out_that_overlaps_is_refused(apply):
    x, memory = filled(1), np.zeros(9, np.uint8)
    conv, relu = box_filter(), ops.ReLU()
    apply(conv, x, out=filled(0))
    for op, source, out in [
        (conv, x, x),
        (relu, x, x.transpose(0, 2, 1, 3)),
        (relu, like(x, memory[1:]), memory[:-1]),
    ]:
        for _ in range(2):
            with pytest.raises(ValueError, match="out overlaps"):
                apply(op, source, out=out)
    assert (x.values == 1).all()
    memory[:] = range(9)
    apply(relu, like(x, memory[1::2]), out=memory[:-1:2])
    assert memory.tolist() == [1, 1, 3, 3, 5, 5, 7, 7, 8]


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        ([0], TypeError, "out must be a QTensor or an array, got list"),
        (np.zeros((1, 2, 2, 1)), TypeError, "dtype of out must be uint8, got float64"),
        (filled(0, (1, 2, 3, 1)), ValueError, r"out must have shape \(1, 2, 2, 1\)"),
        (QTensor(filled(0).values, 2, 0), ValueError, "out must have the scale"),
        (VIEWS["read-only"](filled(0).values), ValueError, "out is read-only"),
        (VIEWS["broadcast"](filled(0).values), ValueError, "out is a broadcast view"),
        (np.ndarray((1, 2, 2, 1), "u1", bytearray(3), 0, (1,) * 4), ValueError, "overlaps itself"),
    ],
)
def test_an_unfit_out_is_refused(apply, out, error, message):
    conv = box_filter()
    apply(conv, filled(1), out=filled(0))
    with pytest.raises(error, match=message):
        apply(conv, filled(1), out=out)


def with_scale(scale):
    x = filled(1)
    x.scale = scale
    return x


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (filled(1).values, TypeError, "x of Conv2d must be a QTensor.*got ndarray"),
        (None, TypeError, "x of Conv2d must be a QTensor.*got NoneType"),
        (QTensor(np.ones((1, 2, 2, 1), np.int32), 1, 0), TypeError, "dtype of x.*got int32"),
        (filled(1, (2, 2, 1)), ValueError, r"x of Conv2d must have 4 dim.*\(2, 2, 1\)"),
        (filled(1, (1, 1, 2, 2)), ValueError, "x of Conv2d must have 1 channels.*transpose"),
        (filled(1, (1, 0, 2, 1)), ValueError, "x of Conv2d, of shape.*window of 3 does not fit"),
        (QTensor(filled(1).values, [1, 2], 0, 1), ValueError, "x of Conv2d must have one scale"),
        (with_scale(0.0), ValueError, "scale of x of Conv2d must be positive"),
    ],
)
def test_an_unfit_input_is_refused(apply, x, error, message):
    conv = box_filter()
    apply(conv, filled(1))
    with pytest.raises(error, match=message):
        apply(conv, x)


def test_misuse_is_explained():
    with pytest.raises(ValueError, match=r"needs an input x: call setup\(x\)"):
        box_filter().run()
    with pytest.raises(TypeError, match="Add takes 2 input"):
        ops.Add(**OUT)(filled(1))
    with pytest.raises(TypeError, match="give both output_scale and output_zero_point"):
        ops.ReLU(output_zero_point=3)
    with pytest.raises(TypeError, match="output_dtype must be uint8 or int8, got None"):
        ops.Quantize(1, 0, None)
    with pytest.raises(TypeError, match="padding must be an integer, got 'same'"):
        ops.Pad("same")
    with pytest.raises(ValueError, match="either dim or axis"):
        ops.Concat(1, axis=2)
    with pytest.raises(ValueError, match="scale must be one number without an axis, got 2"):
        qnn.quantize([1, 2], [0.5, 1], 0)
    with pytest.raises(TypeError, match="x of Quantize must be float32, got float64"):
        ops.Quantize(1, 0).setup(np.zeros(3))  # run() could not see later writes through a copy


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("output_scale", value) for value in (0, -1, np.nan, np.inf, 1e-50, "1", [1, 2])),
        *(("output_zero_point", value) for value in (256, -129, 0.5, None)),
        *(("padding", value) for value in (-1, "full", (1, 1, 1), 1.5)),
        *(("weight", value) for value in (np.ones((2, 1, 1, 1), np.int8), filled(1, (2, 1, 1)))),
        *(("bias", value) for value in ([1.0], [1, np.nan], filled(1, (2,)), "12")),
        *(("output_dtype", value) for value in (np.float32, "qint8")),
        ("stride", 0),
        ("dilation", (1, 2, 3)),
        ("groups", 3),
        *(("activation", value) for value in ("gelu", (0, None), (6, 0), ("0", "6"))),
    ],
)
def test_create_names_the_bad_argument(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        ops.Conv2d(**{"weight": filled(1, (2, 1, 1, 1)), **UNIT, name: value})


def test_copies_are_unbound_and_repack_for_their_cpu(isa, rng, monkeypatch):
    x, originals = random_tensor(rng, (1, 10, 10, 20)), layers(rng).values()
    results = [set_up_and_run(op, x) for op in originals]
    monkeypatch.setattr(settings, "active", settings.PORTABLE)
    for op, expected in zip(originals, results, strict=True):
        for other in (pickle.loads(pickle.dumps(op)), copy.deepcopy(op), copy.copy(op)):
            assert astuple(other.stats) == (0, 0, 0)
            with pytest.raises(ValueError, match="setup"):
                other.run()
            assert_same(other(x), expected)


def test_run_allocates_nothing(rng):
    x = random_tensor(rng, (1, 10, 10, 20), np.int8)
    for op in layers(rng).values():
        op.setup(x)
        with qnn.CachingAllocator() as cache:
            op.run()
        assert cache.hits + cache.misses == 0


def test_a_steady_call_allocates_only_its_output(rng):
    x, chain = random_tensor(rng, (1, 16, 16, 20)), layers(rng)

    def network(x):
        for op in chain.values():
            x = op(x)
        return x

    for function in (chain["dense"], qnn.trace(network, x)):
        function(x)
        with qnn.CachingAllocator() as cache:
            y = function(x)
        assert (cache.hits, cache.misses, cache.peak_bytes) == (0, 1, y.values.nbytes)
