"""Small Caffe2 nets for the tests."""

import numpy as np

from qnn.formats.caffe2_import.schema import NetDef


def add_op(net, kind, inputs, outputs, engine="", **arguments):
    op = net.op.add(type=kind.encode(), engine=engine.encode())
    op.input.extend(inputs.encode().split())
    op.output.extend(outputs.encode().split())
    for name, value in arguments.items():
        argument = op.arg.add(name=name.encode())
        if isinstance(value, str | bytes):
            argument.s = value.encode() if isinstance(value, str) else value
        elif np.ndim(value):
            values = np.ravel(value)
            (argument.floats if values.dtype.kind == "f" else argument.ints).extend(values.tolist())
        else:
            setattr(argument, "f" if isinstance(value, float) else "i", value)


def steps(scale, zero_point=0):
    return {"Y_scale": scale, "Y_zero_point": zero_point}


class Caffe2Nets:
    """A predict net from `x` to `y`, and its init net. Blobs are listed with spaces between."""

    def __init__(self):
        self.predict, self.init = NetDef(external_input=[b"x"], external_output=[b"y"]), NetDef()

    def op(self, *args, **arguments):
        add_op(self.predict, *args, **arguments)

    def fill(self, name, values, **quantization):
        kind = {"f": "GivenTensorFill", "i": "GivenTensorIntFill"}.get(values.dtype.kind)
        if quantization:
            kind = "Int8GivenTensorFill" if values.itemsize == 1 else "Int8GivenIntTensorFill"
        stored = values.tobytes() if values.itemsize == 1 else values
        add_op(self.init, kind, "", name, shape=values.shape, values=stored, **quantization)
        self.predict.external_input.append(name.encode())

    def save(self, folder):
        if self.init.op:
            (folder / "init_net.pb").write_bytes(self.init.SerializeToString())
        (folder / "predict_net.pb").write_bytes(self.predict.SerializeToString())
        return folder / "predict_net.pb"


def classifier():
    """From (n, 3, 8, 8) floats to (n, 10), writing two blobs in turn as optimized nets do."""
    nets, rng, nhwc = Caffe2Nets(), np.random.default_rng(0), {"order": "NHWC"}
    for name, shape in (("0", (8, 3, 3, 3)), ("1", (8, 2, 2, 4)), ("2", (10, 4))):
        nets.fill(f"w{name}", rng.integers(0, 256, shape, np.uint8), **steps(0.004, 121))
        count = shape[-1] if name == "1" else shape[0]
        nets.fill(f"b{name}", rng.integers(-999, 999, count, np.int32), **steps(1e-4))
    nets.op("NCHW2NHWC", "x", "a")
    nets.op("Int8Quantize", "a", "b", **steps(0.03, 128))
    nets.op("Int8ConvRelu", "b w0 b0", "a", kernel=3, pad=1, **nhwc, **steps(0.03))
    nets.op("Int8ChannelShuffle", "a", "b", group=2, **nhwc, **steps(0.03))
    nets.op("Int8Sum", "a b", "a", **steps(0.05))
    nets.op("Int8MaxPool", "a", "b", kernel=3, stride=2, legacy_pad=3, **nhwc, **steps(0.05))
    nets.op("Int8ConvTranspose", "b w1 b1", "a", kernel=2, stride=2, **nhwc, **steps(0.06, 128))
    nets.op("Int8ResizeNearest", "a", "b", width_scale=2.0, **steps(0.06, 128))
    nets.op("Int8Concat", "b b", "a sizes", axis=1, **steps(0.06, 128))
    nets.op("Int8AveragePool", "a", "b", global_pooling=1, **nhwc, **steps(0.02, 128))
    nets.op("Int8FC", "b w2 b2", "a", **steps(0.02, 128))
    nets.op("Int8Softmax", "a", "b", **steps(1 / 256))
    nets.op("Int8Dequantize", "b", "y")
    return nets
