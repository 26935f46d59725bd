"""Operator objects: created once, set up when something changed, run."""

from qnn.ops.activations import (
    ELU,
    GELU,
    Clamp,
    Hardsigmoid,
    Hardswish,
    LeakyReLU,
    PReLU,
    ReLU,
    ReLU6,
    Requantize,
    Sigmoid,
    SiLU,
    Tanh,
)
from qnn.ops.arithmetic import Add, Mul, Sub
from qnn.ops.attention import Attention
from qnn.ops.conversion import Dequantize, Quantize
from qnn.ops.convolution import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    Linear,
)
from qnn.ops.dynamic import DynamicLinear
from qnn.ops.movement import ChannelShuffle, Concat, Pad
from qnn.ops.pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AvgPool1d,
    AvgPool2d,
    GlobalAvgPool,
    MaxPool1d,
    MaxPool2d,
)
from qnn.ops.reductions import LayerNorm, RMSNorm, Softmax
from qnn.ops.resize import Resize

__all__ = [
    "ELU",
    "GELU",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "Add",
    "Attention",
    "AvgPool1d",
    "AvgPool2d",
    "ChannelShuffle",
    "Clamp",
    "Concat",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Dequantize",
    "DynamicLinear",
    "GlobalAvgPool",
    "Hardsigmoid",
    "Hardswish",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "MaxPool1d",
    "MaxPool2d",
    "Mul",
    "PReLU",
    "Pad",
    "Quantize",
    "RMSNorm",
    "ReLU",
    "ReLU6",
    "Requantize",
    "Resize",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Sub",
    "Tanh",
]

for _name in __all__:  # Pickles then hold the public names.
    globals()[_name].__module__ = __name__
