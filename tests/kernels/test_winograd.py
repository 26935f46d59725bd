"""Winograd's algorithm gives the direct one's bytes, and steps aside where it could not."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qnn import QTensor, ops
from qnn.kernels.matrix.direct import Direct
from qnn.runtime import settings
from tests.support import reference
from tests.support.layers import Numbers, numbers

pytestmark = pytest.mark.usefixtures("isa", "threaded")

LARGEST_MAGNITUDE = 2**18 - 1  # times 128, the sum stays under 2^25
LARGEST_WEIGHT = 227  # times 144, the transformed weight fits int16
LARGEST_PAIRED_WEIGHT = 138  # and with this one, so does its sum with a transformed input


@pytest.fixture(autouse=True)
def pairing_where_it_exists(isa, monkeypatch):
    """Every CPU with this table can run the paired tile, though only some gain from it."""
    if isa == "avx512vnni":
        monkeypatch.setattr(settings.active.gemm[1], "has_spare_adders", True)


@pytest.fixture
def winograd_preferred(monkeypatch):
    """Leave the choice of algorithm to the bounds alone."""
    cycles = Direct.cycles
    monkeypatch.setattr(Direct, "cycles", lambda *arguments: 1e4 * cycles(*arguments))


@pytest.fixture
def runs_winograd(planned_kernels):
    """Check a 3x3 convolution against the reference, and return whether it was Winograd's."""

    def check(numbers, x, weight, padding=((1, 1), (1, 1))):
        planned_kernels.clear()
        sums = reference.convolution_sums(x, weight, (1, 1), padding, (1, 1), 1)
        numbers.check(ops.Conv2d, x, weight, sums, padding=padding)
        return any(name.startswith("winograd") for name in planned_kernels)

    return check


def test_a_resnet_layer_picks_it(runs_winograd):
    byte_tile, word_tile, _ = settings.active.gemm
    if byte_tile and byte_tile.multiply_adds_per_cycle >= 4 * word_tile.multiply_adds_per_cycle:
        pytest.skip("bytes are so much faster than words that a quarter of the work gains nothing")
    numbers = Numbers()
    assert runs_winograd(numbers, *numbers.operands((1, 28, 28, 64), (64, 3, 3, 64)))


def test_one_pixel_does_not(runs_winograd):
    numbers = Numbers()
    assert not runs_winograd(numbers, *numbers.operands((1, 1, 1, 64), (64, 3, 3, 64)))


@pytest.mark.usefixtures("winograd_preferred")
@given(
    pixels=st.tuples(st.integers(1, 2), st.integers(1, 13), st.integers(1, 13)),
    inputs=st.integers(1, 70) | st.sampled_from([32, 64, 128]),
    outputs=st.integers(1, 70) | st.sampled_from([32, 64, 130]),
    padding=st.tuples(*[st.tuples(st.integers(0, 3), st.integers(0, 3))] * 2),
    numbers=numbers,
)
def test_any_shape(runs_winograd, pixels, inputs, outputs, padding, numbers):
    sizes = np.maximum(pixels[1:], 3 - np.sum(padding, axis=1))
    x, weight = numbers.operands((pixels[0], *sizes, inputs), (outputs, 3, 3, inputs))
    chosen = runs_winograd(numbers, x, weight, padding)
    assert chosen or np.abs(reference.centred(weight)).max() > LARGEST_WEIGHT


@pytest.mark.usefixtures("winograd_preferred")
def test_weights_beyond_the_cache(runs_winograd):
    numbers = Numbers(weights="bell")
    assert runs_winograd(numbers, *numbers.operands((2, 13, 14, 200), (72, 3, 3, 200)))


def spread(total, count):
    """Return `count` integers, as equal as they can be, that add up to `total`."""
    return (total + np.arange(count)) // count


def worst_inputs(channels, zero_point):
    """Images that drive the sums and the transformed inputs to their ends."""
    y, x = np.indices((8, 8))
    masks = [x < 0, x >= 0, (x + y) % 2, x % 2, (x // 2 + y // 2) % 2, (x % 4 < 2) ^ (y % 3 < 1)]
    masks += [(x < 2) ^ (y < 2), (x < 2) == (y < 2)]  # the signs of the first tile's point (1, 1)
    images = 255 * np.array(masks, np.uint8)
    return QTensor(images[..., None].repeat(channels, -1), 0.02, zero_point)


@pytest.mark.usefixtures("winograd_preferred")
@pytest.mark.parametrize("zero_point", [0, 255])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("excess", [0, 1])
def test_both_sides_of_the_bound_on_sums(runs_winograd, excess, sign, zero_point):
    values = np.ones((3, 3, 3, 232), np.int8)
    values[1].flat = sign * spread(LARGEST_MAGNITUDE + excess, values[1].size)
    x, weight = worst_inputs(232, zero_point), QTensor(values, 0.002, 0)
    assert runs_winograd(Numbers(bias=None), x, weight) == (not excess)


@pytest.mark.usefixtures("winograd_preferred")
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("excess", [0, 1])
@pytest.mark.parametrize("bound", [LARGEST_WEIGHT, LARGEST_PAIRED_WEIGHT])
def test_both_sides_of_the_bounds_on_weights(runs_winograd, planned_kernels, bound, excess, sign):
    zero_point = 0 if sign > 0 else 255
    values = np.full((3, 3, 3, 50), 128, np.uint8)
    values[2, :, :, 1:] = sign * (bound + excess) + zero_point
    chosen = runs_winograd(
        Numbers(bias=None), worst_inputs(50, 128), QTensor(values, 0.002, zero_point)
    )
    assert chosen == (bound + excess <= LARGEST_WEIGHT)
    may_pair = settings.active.gemm[1].has_spare_adders and bound + excess <= LARGEST_PAIRED_WEIGHT
    assert any("paired" in name for name in planned_kernels) == may_pair
