"""What must hold on any CPU with nothing selected; tests/emulated.sh runs it on foreign ones."""

import os
from pathlib import Path

import numpy as np
import pytest

import qnn
from qnn import QTensor, ops
from tests.support import reference
from tests.support.layers import Numbers, assert_same
from tests.support.saved_models import image, outputs_of

# The first holds `python -m tests.support.saved_models tests/data/x86`, run on an x86-64 CPU.
FOLDERS = [Path(__file__).parents[1] / "data" / "x86", os.environ.get("QNN_TEST_SAVED")]
SAVED = [path for folder in FOLDERS if folder for path in sorted(Path(folder).glob("*.qnn"))]


@pytest.mark.parametrize(("layer", "size"), [(ops.Conv1d, (748,)), (ops.Conv2d, (28, 28))])
@pytest.mark.usefixtures("threaded")
def test_one_channel_to_32(layer, size):
    """PyTorch's quantized Conv1d(1, 32, 3) and Conv2d(1, 32, 3) fail on a Cortex-A72."""
    numbers, ones = Numbers(view="channels first"), (1,) * len(size)
    x, weight = numbers.operands((1, *size, 1), (32, *(3,) * len(size), 1))
    sums = reference.convolution_sums(x, weight, ones, [(0, 0)] * len(size), ones, 1)
    numbers.check(layer, x, weight, sums)


@pytest.mark.usefixtures("isa", "threaded")
@pytest.mark.parametrize("inputs", [16, 24, 61])
def test_the_largest_products_side_by_side(inputs):
    """Two products of -128 and -128 overflow the int16 in which some tiles add them."""
    rng = np.random.default_rng(inputs)
    weights = rng.choice(np.int8([-128, 127]), (12, 200), p=[0.1, 0.9])
    weights[:, :inputs] = -128
    x = QTensor(np.zeros((5, 200), np.uint8), 1.0, 128)
    weight = QTensor(weights, 1.0, 0)
    Numbers(bias=None).check(ops.Linear, x, weight, reference.linear_sums(x, weight))


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.stem)
def test_a_model_saved_on_another_cpu_gives_the_same_bytes(path):
    model = qnn.load(path)
    with np.load(path.with_suffix(".npz")) as there:
        for index, found in enumerate(outputs_of(model, image(there["shape"]))):
            expected = there[f"arr_{index}"]
            assert len(np.unique(expected)) > 5
            assert_same(found.view(np.uint8), expected.view(np.uint8))
    assert model.exact
