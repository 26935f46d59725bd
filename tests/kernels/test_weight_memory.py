"""Blocks from huge-page regions live as long as any view of them."""

import gc

import numpy as np

from qnn.runtime import memory
from tests.support.processes import ordinary_allocator


@ordinary_allocator
def test_a_view_keeps_its_block_and_spares_its_neighbours():
    blocks = [memory.aligned_memory(memory.SMALLEST_BLOCK + 1) for _ in range(3)]
    for value, block in enumerate(blocks, 1):
        assert block.ctypes.data % memory.CACHE_LINE == 0
        block[:] = value
    first, last = blocks[0][5:].view(np.int8), np.ndarray((100, 100), np.uint8, blocks[2], 16).T
    del blocks, block
    gc.collect()
    assert (first == 1).all()
    assert (last == 3).all()


@ordinary_allocator
def test_only_our_own_read_only_memory_is_kept_without_a_copy():
    ours, theirs = memory.aligned_memory(memory.SMALLEST_BLOCK), np.zeros(9, np.uint8)
    assert memory.frozen(ours) is not ours
    ours.flags.writeable = theirs.flags.writeable = False
    for array in (ours[3:], np.frombuffer(b"abcd", np.uint8)):
        assert memory.frozen(array) is array
    for array in (theirs, np.frombuffer(memoryview(bytearray(4)).toreadonly(), np.uint8)):
        assert memory.frozen(array) is not array
