"""What the release at commit 1dea362 stored still opens, and gives the bytes that it gave there.

Each entry of the pickle holds an operator or a model, its inputs, and its result.
"""

import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest

import qnn

DATA = Path(__file__).parent / "data"
STORED = pickle.loads((DATA / "version1.pickle").read_bytes())


def assert_same(found, expected):
    if isinstance(expected, qnn.QTensor):
        assert (found.scale, found.zero_point) == (expected.scale, expected.zero_point)
        found, expected = found.values, expected.values
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("name", STORED)
def test_a_released_pickle_opens_and_is_stored_again_without_internal_names(name):
    runner, inputs, expected = STORED[name]
    assert_same(runner(*inputs), expected)
    again = pickle.dumps(runner)
    assert_same(pickle.loads(again)(*inputs), expected)
    texts = {text for _, text, _ in pickletools.genops(again) if isinstance(text, str)}
    modules = {text for text in texts if text.startswith("qnn.")}
    assert modules <= {type(runner).__module__, "qnn.tensor"}


@pytest.mark.parametrize("branch", ["then", "otherwise"])
def test_the_branches_of_a_version_1_file(branch):
    _, inputs, expected = STORED[branch]
    assert_same(qnn.load(DATA / "version1_if.qnn")(*inputs), expected)
