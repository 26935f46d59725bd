"""`compare`: the error of each layer."""

import numpy as np
import pytest

import qnn
from qnn.calibration import quantize
from tests.support.float_graphs import (
    accuracy,
    batches,
    conv,
    fastest,
    float_model,
    residual_classifier,
    weights,
)

SAMPLES = batches(1, 3, 12, 12)


@pytest.fixture(scope="module")
def pair():
    source = float_model(residual_classifier, x=("n", 3, "h", "w"))
    return source, qnn.quantize_model(source, SAMPLES)


def test_layers_come_worst_first_and_the_last_has_the_model_s_error(pair):
    report = qnn.compare(*pair, iter(SAMPLES))
    names = [layer.name for layer in report.in_order]
    assert names == ["stem", "first", "second", "sum", "pool", "head"]
    assert [layer.effect for layer in report] == sorted(layer.effect for layer in report.in_order)
    assert report.in_order[0].ops == ("Conv", "Relu")
    assert report.in_order[-1].accumulated == pytest.approx(accuracy(*pair, SAMPLES), abs=0.5)
    assert [line.split()[-1] for line in str(report).splitlines()[1:]] == [e.name for e in report]


def test_saved_files_compare_like_the_models(pair, tmp_path):
    paths = tmp_path / "float.qnn", tmp_path / "quantized.onnx"
    for model, path in zip(pair, paths, strict=True):
        model.save(path)
    assert str(qnn.compare(*paths, SAMPLES)) == str(qnn.compare(*pair, SAMPLES))


def test_equalized_channels_are_no_error():
    gains = np.float32([1, 0, 10, 1, 1, 0.3, 1, 1])

    def build(add, x):
        y = add("Relu", conv(add, x, "wide", 3, gains=gains))
        return add("Conv", y, weights(8, 8, 1, 1) / (gains + 0.1)[:, None, None], name="last")

    source = float_model(build, x=None)
    model = qnn.quantize_model(source, SAMPLES)
    assert any(node.output.endswith(".equalized") for node in model.graph.nodes)
    assert min(layer.accumulated for layer in qnn.compare(source, model, SAMPLES)) > 33


def test_the_faulty_layer_leads_and_excluding_it_helps(monkeypatch):
    monkeypatch.setattr(quantize, "choose", fastest)

    def build(add, x):
        weight = weights(8, 8, 1, 1)
        weight[:, 0] = 60  # on a dead channel
        y = add("Tanh", conv(add, x, "before", 3, gains=[0] + [1] * 7))
        return conv(add, add("Tanh", add("Conv", y, weight, name="faulty")), "after")

    source = float_model(build, x=None)
    model = qnn.quantize_model(source, SAMPLES)
    report = qnn.compare(source, model, SAMPLES)
    assert report[0].name == "faulty"
    assert report.in_order[-1].local > report.in_order[-1].accumulated + 15
    mended = qnn.quantize_model(source, SAMPLES, exclude=[report[0].name])
    assert accuracy(source, mended, SAMPLES) > accuracy(source, model, SAMPLES) + 15
    assert qnn.compare(source, mended, SAMPLES)[0].local > 30


def test_the_plot_has_the_errors_of_each_layer(pair):
    pytest.importorskip("matplotlib").use("agg")
    report = qnn.compare(*pair, SAMPLES[:1])
    (axes,) = report.plot().axes
    assert [list(line.get_xdata()) for line in axes.lines] == [
        [getattr(layer, kind) for layer in report.in_order]
        for kind in ("local", "accumulated", "effect")
    ]


def test_models_that_do_not_belong_together_are_refused(pair):
    source, model = pair
    with pytest.raises(ValueError, match="the order is float_model, quantized_model"):
        qnn.compare(model, source, SAMPLES)
    with pytest.raises(ValueError, match="no QuantizeLinear"):
        qnn.compare(source, source, SAMPLES)
    with pytest.raises(ValueError, match="quantized from this one"):
        qnn.compare(float_model(lambda add, x: add("Relu", x), x=None), model, SAMPLES)


def test_an_exported_file_compares_as_its_model_does(tmp_path):
    def build(add, x):  # On tokens, Linear is exported as a MatMul and an Add.
        uneven = weights(8, 12) * np.geomspace(0.02, 1, 8, dtype=np.float32)[:, None]
        return add("Linear", add("Relu", add("Linear", x, uneven)), weights(4, 8) / uneven.std(1))

    source, samples = float_model(build, x=(2, 9, 12)), batches(2, 9, 12)
    model = qnn.quantize_model(source, samples)
    assert any(node.output.endswith(".equalized") for node in model.graph.nodes)
    model.save(path := tmp_path / "quantized.onnx")
    assert list(qnn.compare(source, path, samples)) == list(qnn.compare(source, model, samples))


def test_a_move_that_loses_nothing_has_no_row():
    def build(add, x):
        return conv(add, add("Transpose", x, perm=(0, 3, 1, 2)), "conv", 3)

    source, samples = float_model(build, x=(1, 8, 8, 3)), batches(1, 8, 8, 3)
    report = qnn.compare(source, qnn.quantize_model(source, samples), samples)
    assert [row.name for row in report.in_order] == ["conv"]


def test_a_large_local_error_that_reaches_no_output_ranks_last(monkeypatch):
    monkeypatch.setattr(quantize, "choose", fastest)

    def build(add, x):
        weight = weights(8, 3, 1, 1)
        weight[:, 0] = 60  # on a dead channel
        faint = add("Tanh", add("Conv", x, weight, name="faint"))
        return add("Add", conv(add, x, "main", 3), add("Mul", faint, np.float32(1e-3)))

    source, samples = (
        float_model(build, x=None),
        [x * np.float32([[[0]], [[1]], [[1]]]) for x in SAMPLES],
    )
    main, faint = qnn.compare(source, qnn.quantize_model(source, samples), samples)
    assert (main.name, faint.name) == ("main", "faint")
    assert faint.local < main.local - 10


@pytest.mark.parametrize("columns", [70, 120])
def test_the_table_fits_the_terminal(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    name = "/encoder" + "/block" * 40 + "/conv"
    source = float_model(lambda add, x: conv(add, x, name, 3), x=None)
    report = qnn.compare(source, qnn.quantize_model(source, SAMPLES), SAMPLES)
    row = str(report).splitlines()[1]
    assert (len(row) <= columns, row[-5:], report[0].name) == (True, "/conv", name)
