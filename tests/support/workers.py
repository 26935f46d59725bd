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


def cpu_share_in_pauses():
    """Return the share of a core that the process uses between calls."""
    model, x, used, pause = block(threads=2), image(), [], 0.03
    for _ in range(10):
        model(x)
        before = time.process_time()
        time.sleep(pause)
        used.append(time.process_time() - before)
    return np.median(used) / pause


def check_fork():
    model = block(threads=2)
    assert workers_started(model) == 1
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(workers_started(model) != 1)
    assert os.waitpid(child, 0)[1] == 0


def check_beside_pytorch():
    import torch

    torch.set_num_threads(2)
    torch.ones(1 << 20).exp()
    model = block(threads=2)
    expected = model(image()).values

    class Forked(torch.utils.data.Dataset):
        def __getitem__(self, index):
            return workers_started(model), model(image()).values

    loader = torch.utils.data.DataLoader(
        Forked(), None, sampler=[0], num_workers=1, multiprocessing_context="fork"
    )
    ((workers, found),) = loader
    assert workers >= 1 and np.array_equal(found, expected)
    assert np.array_equal(model(image()).values, expected)
    assert torch.ones(1 << 20).sum() == 1 << 20 and torch.get_num_threads() == 2


if __name__ == "__main__":
    check_beside_pytorch()
