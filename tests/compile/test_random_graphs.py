"""A fused, arena-planned Model gives the bytes of its operators, called one by one."""

import numpy as np
import pytest
from hypothesis import settings

import qnn
from tests.support.layers import VIEWS
from tests.support.random_graphs import RandomNetwork


def seeds(count):
    """`--hypothesis-profile=thorough` multiplies these too. Shrinking a seed would not help."""
    return pytest.mark.parametrize("seed", range(count * settings().max_examples // 40))


def check(network, model, batch, growth=0, view="contiguous", threads=(1, 2, 3)):
    inputs = network.random_inputs(batch, growth)
    inputs = [VIEWS[view](x.view(f"u{x.itemsize}")).view(x.dtype) for x in inputs]
    before = [x.copy() for x in inputs]
    try:
        expected = network.one_by_one(*inputs)
    except ValueError:
        assert growth, "the operators refuse the size that the network was built for"
        with pytest.raises(qnn.ModelError, match="cannot run on inputs of shape"):
            model(*inputs)
        return
    for model.threads in threads:
        for arena in model._planner.arenas:
            arena[...] = 0xA5  # or bytes of the last run would hide a share that nobody computed
        found = model(*inputs)
        found = found if isinstance(found, tuple) else (found,)
        for y, wanted in zip(found, expected, strict=True):
            np.testing.assert_array_equal(y, wanted, strict=True)
            assert not any(np.may_share_memory(y, x) for x in inputs)
    assert all(map(np.array_equal, inputs, before))


@pytest.mark.usefixtures("threaded")
@seeds(10)
def test_any_graph_at_any_size(isa, seed):
    network = RandomNetwork([seed, *isa.encode()])
    model = qnn.Model(network.graph)
    check(network, model, 2)
    assert model.exact
    check(network, model, 1, growth=3, view=network.pick(*VIEWS))
    check(network, model, 5, growth=seed % 3, threads=(3, 1, 2))  # the first shapes the arena


@seeds(8)
def test_batches_beyond_the_cache(seed):
    network = RandomNetwork(seed, shape=(2, 30, 28, 32))
    model = qnn.Model(network.graph)
    for batch in (1, 7, 33):
        check(network, model, batch, threads=(1, 2))


@seeds(8)
def test_through_a_file(tmp_path, seed):
    network, path = RandomNetwork(seed), tmp_path / ("model.qnn" if seed % 2 else "model.onnx")
    qnn.Model(network.graph).save(path)
    check(network, qnn.load(path), 3, threads=(1,))
