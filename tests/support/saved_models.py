"""Models saved on one CPU, each beside an input and its outputs there, for others to repeat.

python -m tests.support.saved_models FOLDER MODEL...   saves these models, or else the built-in ones
"""

import argparse
from pathlib import Path

import numpy as np

import qnn
from qnn import ops
from tests.support.layers import random_weight

OUTPUT = {"output_scale": 0.05, "output_zero_point": 120}
RECTIFIED = {"output_scale": 0.025, "output_zero_point": 0}


def conv(rng, x, outputs, size, stride=1, groups=1, activation=None):
    weight = random_weight(rng, outputs, size, size, x.shape[-1] // groups)
    options = {"stride": stride, "padding": size // 2, "groups": groups, "activation": activation}
    bias = rng.normal(0, 0.5, outputs)
    return ops.Conv2d(weight, bias, **options, **(RECTIFIED if activation else OUTPUT))(x)


def features_and_scores(rng, x):
    """Pooling could hide a wrong byte, so the last feature map is an output too."""
    scores = ops.Linear(random_weight(rng, 10, x.shape[-1]), **OUTPUT)(ops.GlobalAvgPool()(x))
    return ops.Dequantize()(x), ops.Dequantize()(scores)


def resnet(x):
    rng = np.random.default_rng(0)
    x = conv(rng, ops.Quantize(**OUTPUT)(x), 32, 7, 2, activation="relu")
    x = ops.MaxPool2d(3, stride=2, padding=1)(x)
    for channels, stride in [(32, 1), (24, 2)]:
        branch = conv(rng, conv(rng, x, channels, 3, stride, activation="relu"), channels, 3)
        shortcut = x if stride == 1 else conv(rng, x, channels, 1, stride)
        x = ops.Add(activation="relu", **RECTIFIED)(branch, shortcut)
    return features_and_scores(rng, x)


def mobilenet(x):
    rng = np.random.default_rng(1)
    x = ops.Hardswish(**OUTPUT)(conv(rng, ops.Quantize(**OUTPUT)(x), 16, 3, 2))
    for wide, channels, size, stride in [(48, 24, 3, 2), (72, 24, 3, 1), (56, 20, 5, 2)]:
        y = conv(rng, x, wide, 1, activation="relu6")
        y = conv(rng, conv(rng, y, wide, size, stride, wide, "relu6"), channels, 1)
        x = ops.Add(**OUTPUT)(x, y) if stride == 1 else y
    return features_and_scores(rng, x)


def encoder(x):
    """Float layers, and linear ones with a range for each row."""
    rng = np.random.default_rng(2)
    for *shape, stride, groups in [(8, 5, 5, 3, 4, 1), (20, 3, 3, 8, 1, 1), (20, 3, 3, 1, 2, 20)]:
        weight = rng.standard_normal(shape, np.float32) / 6
        x = ops.SiLU()(ops.Conv2d(weight, stride=stride, padding=1, groups=groups)(x))
    x = ops.LayerNorm(*rng.standard_normal((2, 20), np.float32))(ops.AvgPool2d(2, 1)(x))
    query, key, value = (ops.DynamicLinear(random_weight(rng, 20, 20))(x) for _ in range(3))
    x = ops.Add()(x, ops.Attention(x.shape[1])(query, key, value))
    x = ops.GELU()(ops.Linear(rng.standard_normal((30, 20), np.float32) / 4)(x))
    return ops.Tanh()(x), ops.Softmax()(x)


def outputs_of(model, x):
    y = model(x)
    return y if isinstance(y, tuple) else (y,)


def image(shape):
    """Return floats that need no file, and that no version of NumPy will draw differently."""
    return np.float32(np.arange(np.prod(shape)) ** 2 % 251 - 125).reshape(shape) / 64


def save(folder, name, model, shape):
    model.save(folder / f"{name}.qnn")
    np.savez_compressed(folder / name, *outputs_of(model, image(shape)), shape=shape)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", type=Path, nargs="*", help="each takes one NCHW 224 x 224 image")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for path in arguments.models:
        save(arguments.folder, path.name.split(".")[0], qnn.load(path), (1, 3, 224, 224))
    for network in [] if arguments.models else [resnet, mobilenet, encoder]:
        shape = (1, 62, 58, 3)
        save(arguments.folder, network.__name__, qnn.trace(network, image(shape)), shape)
