"""Checks of OpenMP's workers that need a new process, and nothing but qnn and NumPy in it.

`python tests/workers.py torch qnn`, or `qnn torch`, imports those in that order and forks. That
serves for an installed wheel too.
"""

import importlib
import os
import signal
import sys
import time

if __name__ == "__main__":
    for module in sys.argv[1:]:
        importlib.import_module(module)

import numpy as np

import qnn
from qnn import QTensor, ops

OUTPUT = {"output_scale": 0.05, "output_zero_point": 128}


def convolution(channels=32):
    values = np.random.default_rng(0).integers(-127, 128, (channels, 3, 3, channels), np.int8)
    return ops.Conv2d(QTensor(values, 0.005 / channels**0.5, 0), padding=1, **OUTPUT)


def image(size=64, channels=32, batch=1):
    values = np.random.default_rng(size).integers(0, 256, (batch, size, size, channels), np.uint8)
    return QTensor(values, 0.05, 128)


def block(threads=None):
    conv, add, pool = convolution(), ops.Add(**OUTPUT), ops.MaxPool2d(2)
    return qnn.trace(lambda x: pool(add(conv(conv(x)), x)), image(4), threads=threads)


def workers_started(model):
    """Count the threads that a call starts, and check its bytes against those of one thread."""
    before, threads = set(os.listdir("/proc/self/task")), model.threads
    found = model(image())
    started, model.threads = set(os.listdir("/proc/self/task")) - before, 1
    assert np.array_equal(found.values, model(image()).values)
    model.threads = threads
    return len(started)


def workers_left_idle():
    """Count the threads that remain in the pauses between lone calls."""
    model, x, before = block(threads=2), image(), len(os.listdir("/proc/self/task"))
    for _ in range(3):
        model(x)
        time.sleep(0.1)
    return len(os.listdir("/proc/self/task")) - before


def check_fork_in_a_burst():
    """Calls that follow each other keep their workers, which a child must not wait for."""
    model, x = block(threads=2), image()
    expected = [model(x).values for _ in range(50)]
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(not np.array_equal([model(x).values for _ in range(50)], expected))
    assert os.waitpid(child, 0)[1] == 0


def check_beside_pytorch():
    import torch

    torch.set_num_threads(2)
    torch.ones(1 << 20).exp()
    model = block(threads=2)
    expected = model(image()).values

    class Forked(torch.utils.data.Dataset):
        def __getitem__(self, index):
            return model(image()).values

    loader = torch.utils.data.DataLoader(
        Forked(), None, sampler=[0], num_workers=1, multiprocessing_context="fork"
    )
    (found,) = loader
    assert np.array_equal(found, expected)
    assert np.array_equal(model(image()).values, expected)
    assert torch.ones(1 << 20).sum() == 1 << 20 and torch.get_num_threads() == 2


if __name__ == "__main__":
    check_beside_pytorch()
