"""The `qnn` command, compared with the same work done in Python."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper
from PIL import Image

import qnn
from qnn import images
from qnn.cli import main
from tests.support import small_models
from tests.support.arrays import floats
from tests.support.caffe2_nets import Caffe2Nets
from tests.support.float_graphs import float_model, quantized_layers, weights
from tests.support.onnx_models import make_model
from tests.support.small_models import photo
from tests.support.tflite_files import TFLiteFile

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
IMAGENET = "--mean imagenet --std 0.229,0.224,0.225"
PHOTOS = {"photos/a.png": photo(seed=1), "photos/b é.PNG": photo(seed=2), "photos/c/a.png": photo()}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    small_models.quantized(folder, ("n", 3, "h", "w")).save(folder / "free.qnn")
    small_models.quantized(folder).save(folder / "model.onnx")
    small_models.write_tflite(folder / "model.tflite")
    nodes = [helper.make_node("Add", ["a", "b"], ["sum"]), helper.make_node("Log", ["a"], ["log"])]
    onnx.save(
        make_model(nodes, dict.fromkeys("ab", floats(1, 4)), {}, ["sum", "log"]),
        folder / "two.onnx",
    )
    (folder / "photos/c").mkdir(parents=True)
    for name, pixels in PHOTOS.items():
        Image.fromarray(pixels).save(folder / name)
    (folder / "labels.txt").write_text("\n".join(f"name{n}" for n in range(10)))
    np.save(folder / "x.npy", floats(3, 3, 32, 32))
    return folder


@pytest.fixture
def command(files, tmp_path, monkeypatch, capsys):
    """Run a command line in a fresh copy of the files; return its output and its error lines."""
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "files"))

    def run(line, status=0):
        try:
            found = main(line.split())
        except SystemExit as stop:
            found = stop.code
        # Windows separates folders by a backslash, which JSON doubles.
        out, err = (re.sub(r"(?<=\w)\\+", "/", text) for text in capsys.readouterr())
        assert found == status, err
        return json.loads(out) if out and "--json" in line else out, err.splitlines()

    return run


def normalized(pixels):
    return ((pixels.astype(np.float32) / 255 - MEAN) / STD)[None].transpose(0, 3, 1, 2)


def assert_top(entry, scores, count=5):
    order = np.argsort(-scores, kind="stable")[:count]
    assert [(rank["class"], rank["score"]) for rank in entry["top"]] == [
        (n, scores[n]) for n in order
    ]


def test_python_dash_m():
    line = [sys.executable, "-m", "qnn", "info", "--json"]
    report = json.loads(subprocess.run(line, capture_output=True, check=True).stdout)
    assert (report["isa"], report["supported_isas"]) == (qnn.isa(), qnn.supported_isas())


def test_a_bad_instruction_set_is_one_line():
    line, variables = [sys.executable, "-m", "qnn", "info"], os.environ | {"QNN_ISA": "mmx"}
    done = subprocess.run(line, capture_output=True, text=True, env=variables)
    (error,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert error.startswith("qnn: error: QNN_ISA is 'mmx'")


def test_info(command):
    assert f"kernels  {qnn.isa()}" in command("info")[0]
    text, report = command("info model.onnx")[0], command("info model.onnx --json")[0]
    assert "x: float32[n, 3, 32, 32]" in text
    assert f"arena {report['arena_bytes']:,} bytes" in text
    assert report["exact"]
    assert {"conv1", "fc"} <= {step["name"] for step in report["steps"]}
    assert "give --shape" in command("info free.qnn")[0]
    assert (
        command("info free.qnn --shape 4x3x64x64 --json")[0]["arena_bytes"] > report["arena_bytes"]
    )


def test_run_on_a_folder_with_stray_files(command):
    for name in ("Thumbs.db", "notes.txt", ".DS_Store", "._a.png"):
        Path("photos", name).write_text("stray")
    entries, errors = command(f"run model.onnx photos {IMAGENET} --labels labels.txt -k 3 --json")
    assert [entry["file"] for entry in entries] == list(PHOTOS)
    for entry, pixels in zip(entries, PHOTOS.values(), strict=True):
        assert_top(entry, qnn.load("model.onnx")(normalized(pixels))[0], 3)
        assert all(rank["label"] == f"name{rank['class']}" for rank in entry["top"])
    assert errors == ["qnn: skipped 2 file(s), neither images nor arrays, such as photos/Thumbs.db"]
    lines = command(f"run model.onnx photos {IMAGENET} --labels labels.txt")[0].splitlines()
    assert (lines[0], lines[1].split()[-1]) == ("photos/a.png", entries[0]["top"][0]["label"])


def test_a_bad_file_does_not_cost_the_other_results(command):
    Path("photos/0.jpg").write_text("broken")
    entries, errors = command(f"run model.onnx photos {IMAGENET} --json", status=1)
    assert errors == ["qnn: error: photos/0.jpg is not an image that Pillow can read"]
    assert ["top" in entry for entry in entries] == [False, True, True, True]


def test_damaged_arrays_and_closed_folders_do_not_either(command, monkeypatch):
    np.savez_compressed("photos/0.npz", np.load("x.npy"))
    with open("photos/0.npz", "r+b") as file:
        file.seek(60)
        file.write(b"\xff" * 30)

    def scandir(path, original=os.scandir):  # Permissions would not hold root back.
        if Path(path).name == "c":
            raise PermissionError(13, "Permission denied", path)
        return original(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        entries, errors = command(f"run model.onnx photos {IMAGENET} --json", status=1)
        assert "Permission denied" in command("quantize float.onnx photos -o q.qnn", 1)[1][0]
    assert ["top" in entry for entry in entries] == [False, False, True, True]
    assert errors[0].endswith("c: Permission denied")
    assert errors[1].endswith("0.npz is not a whole NumPy file of numbers")


@pytest.mark.parametrize("form", ["", "--json"])
def test_ctrl_c_keeps_the_results_so_far(command, monkeypatch, form):
    def read_image(path, *others, original=images.read_image, **options):
        if path.name != "a.png":
            raise KeyboardInterrupt
        return original(path, *others, **options)

    expected, _ = command(f"run model.tflite {Path('photos/a.png')} {form}")
    monkeypatch.setattr(images, "read_image", read_image)
    assert command(f"run model.tflite photos {form}", status=130) == (expected, [])


def write_pooling(shape, last):
    """Write a model that averages each image, and then does `last`."""
    nodes = [helper.make_node("GlobalAveragePool", ["x"], ["p"]), last]
    model = make_model(nodes, {}, {}, ["y"])
    model.graph.input.append(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape))
    onnx.save(model, "pool.onnx")


@pytest.mark.parametrize(
    "last",
    [
        helper.make_node("Softmax", ["p"], ["y"], axis=0),
        helper.make_node("Transpose", ["p"], ["y"], perm=[1, 0, 2, 3]),
    ],
)
def test_a_free_first_axis_is_not_cut(command, last):
    write_pooling(("frames", 3, 32, 32), last)
    command("run pool.onnx x.npy -o out")
    expected = qnn.load("pool.onnx")(np.load("x.npy"))
    np.testing.assert_array_equal(np.load("out/x.npy.out.npy"), expected, strict=True)


def test_pieces_are_joined_only_along_a_batch_axis(command):
    write_pooling((1, 3, 32, 32), helper.make_node("Transpose", ["p"], ["y"], perm=[1, 0, 2, 3]))
    assert "has no row for each" in command("run pool.onnx x.npy", status=1)[1][0]


def test_an_8_bit_input_gets_the_pixels_and_scores_are_real(command):
    (entry,), errors = command("run model.tflite photos/a.png --json")
    y = qnn.load("model.tflite")((PHOTOS["photos/a.png"][None] ^ 128).view(np.int8))
    assert_top(entry, qnn.QTensor(y[0], 0.02, -128).dequantize())
    assert not errors


def test_a_float_input_without_options_says_what_it_got(command):
    (entry,), errors = command("run model.onnx photos/a.png --softmax -k 99 --json")
    y = qnn.load("model.onnx").with_pixel_input()(PHOTOS["photos/a.png"][None])[0]
    assert [rank["score"] for rank in entry["top"]] == pytest.approx(
        np.sort(np.exp(y) / np.exp(y).sum())[::-1], 1e-5
    )
    assert "scaled to 0..1" in errors[0]


@pytest.mark.parametrize(
    ("options", "cut"),
    [("", np.s_[:]), ("--size 20", np.s_[:, 5:25]), ("--swap-red-blue", np.s_[..., ::-1])],
)
def test_free_sizes(command, options, cut):
    Image.fromarray(photo(20, 30)).save("wide.png")
    (entry,), _ = command(f"run free.qnn wide.png {IMAGENET} {options} --json")
    assert_top(entry, qnn.load("free.qnn")(normalized(photo(20, 30)[cut]))[0])


def test_run_on_arrays(command):
    expected = qnn.load("model.onnx")(x := np.load("x.npy"))
    np.save("one.npy", x[2].astype(np.float64))
    entries, _ = command("run model.onnx x.npy one.npy -o out --json")
    assert [entry.get("row") for entry in entries] == [0, 1, 2, None]
    for entry, scores in zip(entries, expected[[0, 1, 2, 2]], strict=True):
        assert_top(entry, scores)
    np.testing.assert_array_equal(np.load("out/x.npy.out.npy"), expected)


def test_floats_are_quantized_for_a_model_of_a_fixed_batch(command):
    np.save("real.npy", np.stack(list(PHOTOS.values())) / 255)
    tops = [
        [e["top"] for e in command(f"run model.tflite {x} --json")[0]]
        for x in ("real.npy", "photos")
    ]
    assert tops[0] == tops[1]


def test_several_inputs_and_outputs(command):
    np.savez("in.npz", b=np.float32([[1, 1, 1, 1]]), a=np.float32([[0, 1, 2, 3]]))
    (entry,), _ = command("run two.onnx in.npz --output out --json")
    assert [(y["name"], y["min"]) for y in entry["outputs"]] == [("sum", 1), ("log", None)]
    with np.load("out/in.npz.out.npz") as saved:
        assert saved["sum"].tolist() == [[1, 2, 3, 4]]
    assert "sum: float32[1, 4]  min 1  mean 2.5  max 4" in command("run two.onnx in.npz")[0]


def test_quantize(command):
    report, _ = command(f"quantize float.onnx photos -o q.qnn {IMAGENET} --plot e.png --json")
    samples = [normalized(pixels) for pixels in PHOTOS.values()]
    expected = qnn.quantize_model("float.onnx", samples)
    np.testing.assert_array_equal(qnn.load("q.qnn")(samples[0]), expected(samples[0]))
    errors = qnn.compare("float.onnx", expected, samples)
    assert [layer["name"] for layer in report["layers"]] == [layer.name for layer in errors]
    assert Path("e.png").read_bytes().startswith(b"\x89PNG")
    text, _ = command("quantize float.onnx x.npy -o q.onnx --exclude fc --method mse")
    assert "conv1" in text
    assert "fc" not in quantized_layers(qnn.load("q.onnx"))


def test_quantize_keeps_a_floor(command):
    report, _ = command("quantize float.onnx x.npy -o q.qnn --min-db 30 --json")
    assert report["accuracy"] == qnn.load("q.qnn").accuracy
    assert min(report["accuracy"].values()) >= 30
    assert "dB against float" in command("info q.qnn")[0]


def test_quantize_needs_no_samples_for_linear_layers(command):
    float_model(lambda add, x: add("Linear", x, weights(8, 8)), x=("n", 8)).save("linear.qnn")
    command("quantize linear.qnn -o q.qnn")
    assert quantized_layers(qnn.load("q.qnn")) == {"Linear": "DynamicLinear"}


def test_convert(command):
    pixels, expected = photo(), qnn.load("model.onnx")(normalized(photo()))
    assert "all steps native" in command("convert model.onnx plain.qnn")[0]
    np.testing.assert_array_equal(qnn.load("plain.qnn")(normalized(pixels)), expected)
    command(f"convert plain.qnn camera.qnn {IMAGENET}")
    np.testing.assert_array_equal(qnn.load("camera.qnn")(pixels[None]), expected)
    assert_top(command("run camera.qnn photos/c --json")[0][0], expected[0])


@pytest.mark.parametrize("name", ["q.qnn", "q.onnx"])
def test_quantize_records_the_image_options(command, name):
    Image.fromarray(photo(20, 50)).save("wide.png")
    options = f"{IMAGENET} --swap-red-blue --stretch"
    command(f"quantize float.onnx photos -o {name} {options}")
    command(f"convert {name} copy.qnn")
    expected = command(f"run {name} wide.png {options} --json")
    assert command("run copy.qnn wide.png --json") == expected
    assert command(f"run copy.qnn wide.png {IMAGENET} --json") == expected
    for other in ("--no-swap-red-blue", "--divisor 255"):
        assert command(f"run copy.qnn wide.png {other} --json") != expected
    model = qnn.load(name)
    scores = model(normalized(photo()[..., ::-1]))
    np.testing.assert_array_equal(model.with_pixel_input()(photo()[None]), scores)


@pytest.mark.parametrize("options", ["--swap-red-blue", "--layout nhwc", "--mean 0.1"])
def test_convert_feeds_an_8_bit_input_as_run_does(command, options):
    file = TFLiteFile()
    x = file.input((1, 32, 32, 3), "int8", 0.0187, -14)
    file.op("MEAN", [x, np.int32([1, 2])], file.output((1, 3), "int8", 0.0187, -14), "Reducer")
    file.save(Path("bytes.tflite"))
    command(f"convert bytes.tflite c.qnn {options}")
    assert command("run c.qnn photos") == command(f"run bytes.tflite photos {options}")


@pytest.mark.parametrize("fit", ["crop", "stretch", "letterbox"])
def test_fit(command, fit):
    Image.fromarray(pixels := photo(45, 80)).save("wide.png")
    expected = qnn.load("free.qnn").with_pixel_input(MEAN, STD, fit=fit, size=16)(pixels[None])
    options = f"{IMAGENET} --fit {fit} --size 16"
    assert_top(command(f"run free.qnn wide.png {options} --json")[0][0], expected[0])
    command(f"convert free.qnn camera.qnn {options}")
    assert_top(command("run camera.qnn wide.png --json")[0][0], expected[0])
    assert "fits frames by itself" in command("run camera.qnn wide.png --fit crop", 1)[1][0]


@pytest.mark.parametrize("samples", ["", "rows.npy"])
def test_quantize_reads_the_model_with_the_options_given(command, samples):
    nets = Caffe2Nets()
    nets.fill("w", weight := floats(5, 16))
    nets.fill("b", np.zeros(5, np.float32))
    nets.op("FC", "x w b", "y")
    nets.save(Path())
    Path("init_net.pb").rename("weights.pb")
    np.save("rows.npy", x := floats(20, 16))
    command(f"quantize predict_net.pb {samples} -o net.qnn --init-net weights.pb")
    np.testing.assert_allclose(qnn.load("net.qnn")(x), x @ weight.T, atol=0.3)


def test_bench(command):
    report, _ = command("bench model.onnx --runs 3 --threads 1 --profile --trace t.json --json")
    assert (report["runs"], report["threads"], report["shapes"]) == (3, 1, [[1, 3, 32, 32]])
    assert list(report["latency_ms"].values()) == sorted(report["latency_ms"].values())
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    assert [event["name"] for event in events] == [step["name"] for step in report["profile"]]
    text, _ = command("bench free.qnn --shape 2,3,8,8 --runs 2 --profile")
    assert "2 calls on 2x3x8x8" in text
    assert "conv2" in text


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "required: COMMAND"),
        ("bench model.onnx --runs 0", 2, "'0' is not a positive whole number"),
        ("info absent.onnx", 1, "absent.onnx: No such file"),
        ("info labels.txt", 1, "has the suffix '.txt'"),
        ("run model.onnx absent.jpg", 1, "absent.jpg: "),
        ("run model.onnx empty", 1, "empty holds no images"),
        ("run model.onnx cut.npy", 1, "cut.npy is not a whole NumPy file"),
        ("run model.onnx x.npy --mean 0.5", 1, "the image options need images"),
        ("run model.onnx photos --mean 124,116,104", 1, "set divisor to 1"),
        ("run model.onnx photos --size 64", 1, "size 64x64 does not fit"),
        ("run model.onnx x.npy -o y.npy", 1, "--output names a folder"),
        ("run model.tflite photos/a.png photos/c/a.png -o out", 1, "would overwrite"),
        ("run model.tflite x.npy", 1, "x.npy: input 't0' must have shape"),
        ("run two.onnx x.npy", 1, "arrays named ['a', 'b']"),
        ("run two.onnx photos", 1, "has 2 inputs"),
        ("quantize model.onnx x.npy -o q.qnn", 1, "already quantized"),
        ("quantize float.onnx x.npy -o float.onnx", 1, "is the model being read"),
        ("quantize float.onnx x.npy -o absent/q.qnn", 1, "there is no folder absent"),
        ("convert model.onnx model.tflite", 1, "must end in .qnn or .onnx"),
        ("bench model.onnx --trace model.onnx", 1, "must end in .json"),
        ("run model.onnx \x1b[2J.jpg", 1, r"\x1b[2J.jpg: "),
        ("bench free.qnn", 1, "give --shape"),
    ],
)
def test_errors_are_one_line(command, line, status, message):
    Path("empty").mkdir()
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:999])
    out, (error,) = command(line, status)
    assert not out
    assert error.startswith("qnn: error: ")
    assert message in error
