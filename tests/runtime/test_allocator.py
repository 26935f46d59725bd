"""CachingAllocator, through the NumPy arrays that it serves."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name

import qnn
from qnn import ops
from tests.support.layers import assert_same, random_weight


def new(size):
    return np.empty(size, np.uint8)


@pytest.mark.parametrize("channels", [(8, 8, 8, 8, 8), (3, 16, 32, 16, 8)])
def test_a_chain_of_plain_calls_skips_its_setups(channels):
    rng = np.random.default_rng(0)
    weights = [random_weight(rng, channels[i + 1], 3, 3, channels[i]) for i in range(4)]
    cached, plain = (
        [ops.Conv2d(w, padding=1, output_scale=0.03, output_zero_point=128) for w in weights]
        for _ in range(2)
    )

    def chain(layers, frame):
        x = qnn.quantize(frame, 0.02, 128)
        for layer in layers:
            x = layer(x)
        return x.values.tobytes()

    frames = rng.normal(size=(100, 1, 12, 12, channels[0])).astype(np.float32)
    with qnn.CachingAllocator():
        results = [chain(cached, frame) for frame in frames]
    assert sum(layer.stats.skipped for layer in cached) >= 380
    assert results == [chain(plain, frame) for frame in frames]


def test_results_that_are_still_held_are_not_reused():
    relu = ops.ReLU()
    with qnn.CachingAllocator():
        inputs = [qnn.QTensor(np.full(99, n, np.uint8), 1, 1) for n in range(1, 6)]
        for x, y in zip(inputs, [relu(x) for x in inputs], strict=True):
            assert_same(y, x)


def test_the_lowest_free_address_comes_back_first():
    with qnn.CachingAllocator():
        arrays = [new(1000) for _ in range(4)]
        addresses = sorted(array.ctypes.data for array in arrays)
        for index in (2, 0, 3, 1):
            arrays[index] = None
        arrays = [new(1000) for _ in range(4)]
    assert [array.ctypes.data for array in arrays] == addresses
    assert not any(address % 64 for address in addresses)


def test_counts_and_release():
    with qnn.CachingAllocator() as cache:
        new(1000), new(500)
        kept = new(1000)
    assert (cache.hits, cache.misses) == (1, 2)
    assert (cache.live_bytes, cache.cached_bytes, cache.peak_bytes) == (1000, 500, 1500)
    with cache:
        new(500)
    assert cache.hits == 2
    cache.release()
    assert (cache.live_bytes, cache.cached_bytes) == (kept.size, 0)


def test_the_cap_drops_the_oldest_blocks():
    with qnn.CachingAllocator(max_bytes=2500) as cache:
        for size in (1000, 1001, 1002, 9000):
            new(size)
    assert cache.cached_bytes == 1001 + 1002


def test_many_sizes_do_not_pile_up():
    with qnn.CachingAllocator() as cache:
        for size in range(1, 5000):
            new(size)
    assert 0 < cache.cached_bytes < 5000 * 1000


def test_zeros_and_resize_on_used_blocks():
    with qnn.CachingAllocator() as cache:
        np.full(800, 255, np.uint8)
        array = np.zeros(100)
        assert cache.hits and not array.any()
        array[:] = range(100)
        array.resize(5000, refcheck=False)
        assert array.tolist() == [*range(100)] + [0] * 4900
        array.resize(3, refcheck=False)
        assert array.tolist() == [0, 1, 2]
        assert np.fromiter(range(3000), int).sum() == 2999 * 1500
        assert new((0, 4)).size == 0
        with pytest.raises(MemoryError):
            new(2**60)
    del array
    assert cache.live_bytes == 0


def test_nesting_and_errors_restore_the_outer_allocator():
    before, outer, inner = get_handler_name(), qnn.CachingAllocator(), qnn.CachingAllocator()
    with outer:
        with pytest.raises(KeyError), inner:
            with outer:
                new(10)
            new(20)
            raise KeyError
        new(40)
    assert (outer.cached_bytes, inner.cached_bytes) == (50, 20)
    assert get_handler_name() == before


def test_arrays_outlive_their_allocator():
    with qnn.CachingAllocator():
        array = np.arange(1000)
    gc.collect()
    array.resize(100_000, refcheck=False)
    assert array.sum() == 999 * 500
    assert get_handler_name(array) == "qnn.CachingAllocator"


def test_threads_share_one_allocator():
    cache, before = qnn.CachingAllocator(max_bytes=100_000), get_handler_name()

    def work(seed):
        with cache:
            for size in range(4000, 4200):
                assert (np.full(size, seed) + 1).sum() == size * (seed + 1)
        return get_handler_name()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [before] * 4
    assert cache.live_bytes == 0 < cache.cached_bytes <= 100_000


@pytest.mark.parametrize(("value", "error"), [(-1, ValueError), (1.5, TypeError)])
def test_a_bad_cap_is_refused(value, error):
    with pytest.raises(error, match="max_bytes"):
        qnn.CachingAllocator(value)
