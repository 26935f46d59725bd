"""Seeded random networks, each both as a Graph and as operators to call one by one."""

import numpy as np

from qnn import QTensor, ops
from qnn.graph.ir import Graph, Node, TensorInfo
from qnn.ops.arguments import activation_bounds
from qnn.ops.node import NodeWriter, Traced
from tests.support.layers import random_bytes, random_weight

END = np.iinfo(np.int64).max
MOST_ELEMENTS = 400_000


class Movement:
    """A rearrangement that no operator makes: `function` of an array, or the nodes of `write`."""

    def __init__(self, function, write):
        self.function, self.write = function, write

    def __call__(self, q):
        return QTensor(self.function(q.values).copy(), q.scale, q.zero_point)


class RandomNetwork:
    """Tensors are (n, h, w, c). Each method under `KINDS` appends a layer or a well-known block."""

    def __init__(self, seed, layers=10, shape=None):
        self.rng = rng = np.random.default_rng(seed)
        shape = shape or (2, *rng.integers(4, 14, 2), self.pick(1, 3, 8, 16, 24, 64))
        self.dtype = self.pick(np.uint8, np.int8)
        self.mixes_dtypes, self.mixes_samples = rng.random(2) < 0.25
        self.graph, self.tensors, self.calls = Graph(), [], []
        for name in "ab"[: self.pick(1, 1, 2)]:
            self.add_input(name, shape)
        while len(self.calls) < layers:
            x = len(self.tensors) - 1 if rng.random() < 0.75 else self.any_tensor()
            try:
                self.pick(*self.KINDS)(self, x + (self.example(x).dtype == np.float32))
            except ValueError:  # the layer does not fit that tensor
                continue
        others = (self.any_tensor() for _ in range(self.pick(0, 0, 1, 2)))
        read = {index for _, inputs in self.calls for index in inputs}
        self.outputs = [index for index in range(len(self.tensors)) if index not in read]
        self.outputs += others
        for number, index in enumerate(self.outputs):
            if rng.random() < 0.2 and self.example(index).dtype != np.float32:
                self.outputs[number] = index = self.call(ops.Dequantize(), index)
            name = self.graph.fresh_name("output")
            self.graph.nodes.append(Node("Identity", (self.tensors[index].name,), (name,)))
            self.graph.outputs.append(TensorInfo(name, (None,) * 4, self.example(index).dtype))

    def random_inputs(self, batch, growth=0):
        """Return an array for each input, `growth` pixels higher and wider than the example."""
        _, height, width, channels = self.example(0).shape
        shape = (batch, height + growth, width + growth, channels)
        return [self.random_array(shape, info.dtype) for info in self.graph.inputs]

    def one_by_one(self, *arrays):
        """Return the outputs' arrays as the operators compute them, with nothing fused."""
        remaining, values = iter(arrays), []
        for operator, inputs in self.calls:
            values.append(operator(*(values[i] for i in inputs) if inputs else [next(remaining)]))
        return [getattr(values[index], "values", values[index]) for index in self.outputs]

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def any_tensor(self):
        return int(self.rng.integers(len(self.tensors)))

    def example(self, index):
        return self.tensors[index].example

    def random_array(self, shape, dtype):
        if dtype == np.float32:
            return 3 * self.rng.standard_normal(shape, np.float32)
        return random_bytes(self.rng, shape, dtype)

    def output(self, *activations):
        dtype = self.pick(np.uint8, np.int8) if self.mixes_dtypes else self.dtype
        activation = self.pick(None, *activations)
        zero_point = 0 if activation and self.rng.random() < 0.7 else self.pick(128, 128, 97, 150)
        return {
            "output_scale": self.pick(0.03, 0.05, self.rng.uniform(0.02, 0.08)),
            "output_zero_point": np.iinfo(dtype).min + zero_point,
            "output_dtype": dtype,
            **({"activation": activation} if activations else {}),
        }

    def add_input(self, name, shape):
        scale, zero_point, dtype = self.output().values()
        floats = self.rng.random() < 0.3
        wrap = (lambda x: x) if floats else (lambda x: QTensor(x, scale, zero_point))
        x = self.random_array(shape, np.float32 if floats else dtype)
        name = self.graph.fresh_name(name)
        self.graph.inputs.append(TensorInfo(name, (None, None, None, int(shape[3])), x.dtype))
        self.tensors.append(Traced(name, wrap(x)))
        self.calls.append((wrap, ()))
        if floats:
            self.call(ops.Quantize(scale, zero_point, dtype), len(self.tensors) - 1)

    def call(self, operator, *inputs):
        tensors = [self.tensors[index] for index in inputs]
        result = operator(*(tensor.example for tensor in tensors))
        if not 0 < np.prod(result.shape) <= MOST_ELEMENTS:
            raise ValueError("the result is empty or too large")
        bounds = activation_bounds(getattr(operator, "activation", None))
        call = NodeWriter(
            self.graph, f"{type(operator).__name__}_{len(self.calls)}", tensors, result, bounds
        )
        if not isinstance(operator, Movement):
            name = operator.write(call)
        elif self.rng.random() < 0.5:  # exporters move either the integers or the floats
            name = operator.write(call, tensors[0].name)
        else:
            name = call.finish(operator.write(call, *call.reals()))
        self.tensors.append(Traced(name, result))
        self.calls.append((operator, inputs))
        return len(self.tensors) - 1

    def partner(self, x, axis=None):
        """Return a quantized tensor of the shape of `x` but for `axis`; it may be `x` itself."""

        def key(q):
            return isinstance(q, QTensor) and [n for a, n in enumerate(q.shape) if a != axis]

        indices = range(len(self.tensors))
        return self.pick(*(i for i in indices if key(self.example(i)) == key(self.example(x))))

    def convolve(self, x, outputs, kernel, groups=1, kind=ops.Conv2d, **geometry):
        inputs = self.example(x).shape[3] // groups
        weight = random_weight(self.rng, outputs, kernel, kernel, inputs)
        bias = self.pick(None, self.rng.normal(0, 0.5, outputs), self.rng.normal(0, 0.5, outputs))
        geometry = {"padding": kernel // 2, "groups": groups, **geometry}
        return self.call(kind(weight, bias, **geometry, **self.output("relu", "relu6")), x)

    def convolution(self, x):
        groups = 2 if self.example(x).shape[3] % 2 == 0 and self.rng.random() < 0.15 else 1
        return self.convolve(
            x,
            groups * self.pick(3, 8, 16, 29, 32, 64),
            self.pick(1, 1, 3, 3, 3, 2, 5),
            groups,
            stride=self.pick(1, 1, 1, 2),
            dilation=self.pick(1, 1, 1, 1, 2),
            **self.pick({}, {}, {"padding": "same"}, {"padding": 0}),
        )

    def transposed(self, x):
        return self.convolve(x, self.pick(4, 16), self.pick(2, 3), 1, ops.ConvTranspose2d, stride=2)

    def depthwise(self, x, **geometry):
        channels = self.example(x).shape[3]
        geometry = geometry or {"stride": self.pick(1, 1, 2)}
        return self.convolve(x, channels, self.pick(3, 3, 5), channels, **geometry)

    def linear(self, x):
        weight = random_weight(self.rng, self.pick(5, 16, 48), self.example(x).shape[3])
        return self.call(ops.Linear(weight, **self.output("relu")), x)

    def activation(self, x):
        kind = self.pick(
            ops.ReLU, ops.ReLU6, ops.Requantize, ops.LeakyReLU, ops.Hardswish, ops.SiLU, ops.Tanh
        )
        keeps_scale = kind not in (ops.Hardswish, ops.SiLU, ops.Tanh) and self.rng.random() < 0.5
        return self.call(kind(**{} if keeps_scale else self.output()), x)

    def prelu(self, x):
        slopes = self.rng.normal(0, 0.5, self.example(x).shape[3])
        return self.call(ops.PReLU(slopes, **self.output()), x)

    def arithmetic(self, x, other=None):
        operator = self.pick(ops.Add, ops.Add, ops.Sub, ops.Mul)(**self.output("relu"))
        other = self.partner(x) if other is None else other
        return self.call(operator, *self.pick((x, other), (other, x)))

    def pool(self, x):
        window = (self.pick(2, 3), self.pick(1, 2), self.pick(0, 1))
        ceil_mode = self.pick(False, False, True)
        average = ops.AvgPool2d(*window, ceil_mode, self.pick(True, False), **self.output())
        return self.call(self.pick(ops.MaxPool2d(*window, ceil_mode=ceil_mode), average), x)

    def axis(self):
        return self.pick(0, 0, 1, 3) if self.mixes_samples else self.pick(1, 2, 3, 3, 3, 3)

    def concat(self, x):
        axis = self.axis()
        parts = [x, *(self.partner(x, axis) for _ in range(self.pick(1, 1, 2)))]
        return self.call(ops.Concat(axis, **self.output()), *self.rng.permutation(parts))

    def softmax(self, x):
        return self.call(ops.Softmax(self.axis(), **self.output()), x)

    def pad(self, x):
        widths = self.rng.integers(0, 3, (2, 2)).tolist()
        mode = self.pick("constant", "constant", "reflect", "replicate")
        padded = self.call(ops.Pad(widths, self.pick(0, 0, 1), mode), x)
        return self.convolution(padded) if self.rng.random() < 0.5 else padded

    def resize(self, x):
        output = self.pick({}, self.output())
        return self.call(ops.Resize(None, 2, self.pick("nearest", "bilinear"), **output), x)

    def cut(self, x, axis, start, stop, step):
        bounds = np.array([[start], [stop], [axis], [step]])
        index = (slice(None),) * axis + (slice(start, stop, step),)
        return self.call(
            Movement(lambda a: a[index], lambda call, name: call.add("Slice", name, *bounds)), x
        )

    def slice(self, x):
        bounds = self.pick((1, END, 1), (0, -1, 1), (0, END, 2), (-1, -END, -1), (0, 1, 1))
        return self.cut(x, self.axis(), *bounds)

    def transpose(self, x):
        perm = self.pick((0, 2, 1, 3), (1, 0, 2, 3) if self.mixes_samples else (0, 3, 1, 2))
        return self.call(
            Movement(
                lambda a: a.transpose(perm),
                lambda call, name: call.add("Transpose", name, perm=perm),
            ),
            x,
        )

    def reshape(self, x):
        channels = self.example(x).shape[3]
        target = np.array([1 if self.mixes_samples else 0, -1, 1, channels])
        return self.call(
            Movement(
                lambda a: a.reshape(target[0] or len(a), *target[1:]),
                lambda call, name: call.add("Reshape", name, target),
            ),
            x,
        )

    def residual_block(self, x):
        inner = self.convolve(x, self.pick(16, 32, 64), self.pick(1, 3))
        if self.rng.random() < 0.5:
            inner = self.depthwise(inner, stride=1)
        return self.arithmetic(self.convolve(inner, self.example(x).shape[3], self.pick(1, 3)), x)

    def stem(self, x):
        features = self.convolve(x, self.pick(16, 64), self.pick(3, 7), stride=self.pick(1, 2))
        return self.call(ops.MaxPool2d(*self.pick((3, 2, 1), (2, 2, 0))), features)

    def squeeze_and_excite(self, x):
        means = self.call(ops.GlobalAvgPool(keepdim=True, **self.output()), x)
        gates = self.activation(self.convolve(means, self.example(x).shape[3], 1))
        return self.arithmetic(x, gates)

    def shuffle_block(self, x):
        half = self.example(x).shape[3] // 2
        kept, changed = self.cut(x, 3, 0, half, 1), self.cut(x, 3, half, END, 1)
        joined = self.call(ops.Concat(**self.output()), kept, self.convolve(changed, half, 1))
        return self.call(ops.ChannelShuffle(2), joined)

    KINDS = (
        *(convolution, activation, arithmetic) * 3,
        *(depthwise, concat, pool, residual_block, slice) * 2,
        *(transposed, linear, prelu, softmax, pad, resize, transpose, reshape),
        *(stem, squeeze_and_excite, shuffle_block),
    )
