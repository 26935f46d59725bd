"""Seeded random graphs of floats, whose batch, height and width are free."""

import numpy as np

from qnn.errors import ModelError
from qnn.graph.interpreter import run_graph
from qnn.graph.ir import Graph, TensorInfo
from qnn.operations import evaluate

END = np.iinfo(np.int64).max
FLOAT32 = np.dtype(np.float32)
MOST_ELEMENTS, LARGEST_VALUE = 50_000, 100


class RandomFloats:
    """Tensors have four axes. Only continuous functions occur, so errors stay small."""

    def __init__(self, seed, layers=12):
        self.rng = np.random.default_rng(seed)
        self.channels, self.side = self.pick(1, 3, 8, 16, 35), self.pick(5, 8, 17)
        shape = (None, self.channels, None, None)
        self.graph = Graph([TensorInfo(name, shape, FLOAT32) for name in "ab"])
        self.values = dict(zip("ab", self.inputs(2), strict=True))
        self.tensors = ["a", "b"]
        while len(self.tensors) < layers:
            x = self.tensors[-1] if self.rng.random() < 0.7 else self.pick(*self.tensors)
            count = len(self.graph.nodes)
            try:
                self.tensors.append(self.pick(*self.KINDS)(self, x))
            except ModelError:  # the layer does not fit that tensor
                del self.graph.nodes[count:]
        read = self.graph.consumers()
        results = [name for name in self.tensors[2:] if not read[name] or self.rng.random() < 0.15]
        self.graph.outputs += [TensorInfo(name, None, FLOAT32) for name in results]

    def inputs(self, batch, taller=0, wider=0):
        shape = (batch, self.channels, self.side + taller, self.side + wider)
        return [self.rng.standard_normal(shape, np.float32) for _ in "ab"]

    def reference(self, *inputs):
        return list(run_graph(self.graph, dict(zip("ab", inputs, strict=True))).values())

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def weights(self, *shape):
        return self.rng.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)

    def add(self, op, *inputs, **attrs):
        name = self.graph.add(op, *inputs, **attrs)
        node, known = self.graph.nodes[-1], self.values | self.graph.constants
        (y,) = evaluate(node, [known.get(source) for source in node.inputs])
        if not (0 < y.size <= MOST_ELEMENTS and np.abs(y).max() < LARGEST_VALUE):
            raise ModelError("the result is empty or too large")
        self.values[name] = y
        return name

    def size(self, x, axis):
        return self.values[x].shape[axis]

    def function(self, x):
        kinds = "Relu Neg Abs Tanh Sigmoid Erf Gelu HardSwish Swish LeakyRelu Elu Softplus Sin"
        return self.add(self.pick(*kinds.split()), x)

    def arithmetic(self, x):
        shape = [self.pick(1, 1, size) for size in self.values[x].shape[1:2]]
        constant = self.pick(self.weights(*shape, 1, 1), np.float32(0.7))
        operands = x, self.pick(constant, *self.rng.choice(self.tensors, 2).tolist())
        return self.add(self.pick("Add", "Sub", "Mul", "Max"), *operands[:: self.pick(1, -1)])

    def choice(self, x):
        other = self.function(x)
        return self.add("Where", self.add("Less", x, other), x, other)

    def convolution(self, x):
        channels, size = self.size(x, 1), self.pick(1, 1, 2, 3, 3, 5)
        group = self.pick(1, 1, channels)
        outputs = group * self.pick(1, 1, 2) if group > 1 else self.pick(1, 5, 16, 32, 70)
        weight = self.weights(outputs, channels // group, size, size)
        attrs = {"strides": (self.pick(1, 1, 2),) * 2, "dilations": (self.pick(1, 1, 2), 1)}
        attrs |= self.pick({}, {"pads": (size // 2,) * 4}, {"auto_pad": "SAME_UPPER"})
        return self.add(
            "Conv", x, weight, self.pick("", self.weights(outputs)), group=group, **attrs
        )

    def transposed(self, x):
        weight = self.weights(self.size(x, 1), self.pick(2, 16), *(self.pick(2, 3),) * 2)
        return self.add("ConvTranspose", x, weight, strides=(2, self.pick(1, 2)))

    def linear(self, x):
        y = self.add("Transpose", x, perm=(0, 2, 3, 1))
        y = self.add("MatMul", y, self.weights(self.pick(3, 16, 40), self.size(x, 1)).T)
        if self.rng.random() < 0.5:
            y = self.add("LayerNormalization", y, self.weights(self.size(y, 3)), epsilon=0.1)
        return self.add("Transpose", y, perm=(0, 3, 1, 2))

    def product(self, x):
        x = self.add("Tanh", x)
        scores = self.add("MatMul", x, self.add("Transpose", x, perm=(0, 1, 3, 2)))
        return self.add("MatMul", self.add("Softmax", scores), x) if self.pick(0, 1) else scores

    def pool(self, x):
        attrs = {"kernel_shape": (self.pick(2, 3), 2), "strides": (self.pick(1, 2),) * 2}
        attrs |= {"pads": (self.pick(0, 1),) * 4, "ceil_mode": self.pick(0, 1)}
        return self.add(self.pick("MaxPool", "AveragePool"), x, **attrs)

    def reduction(self, x):
        axes = np.array(self.pick([1], [2], [3], [2, 3], [1, 3], [0]))
        y = self.add(self.pick("ReduceMean", "ReduceMax", "ReduceL2"), x, axes)
        return self.add("Sub", x, y) if self.rng.random() < 0.7 else y

    def along_an_axis(self, x):
        return self.add(self.pick("Softmax", "LogSoftmax"), x, axis=self.pick(1, 2, 3))

    def norm(self, x):
        parameters = (self.weights(self.size(x, 1)) for _ in range(2))
        return self.add("InstanceNormalization", x, *parameters, epsilon=0.1)

    def concat(self, x):
        return self.add("Concat", x, self.pick(x, *self.tensors), axis=self.pick(1, 1, 2, 3))

    def pad(self, x):
        pads = np.array([0, self.pick(0, 0, 1), *self.rng.integers(0, 3, 2), 0, 0, 1, 2])
        return self.add("Pad", x, pads, mode=self.pick("constant", "edge", "reflect"))

    def slice(self, x):
        start, stop, step = self.pick((1, END, 1), (0, -1, 1), (0, END, 2), (-1, -END, -1))
        return self.add("Slice", x, *np.array([[start], [stop], [self.pick(1, 2, 3)], [step]]))

    def gather(self, x):
        return self.add("Gather", x, np.array([-1, 0, 0]), axis=self.pick(1, 2, 3))

    def rearrange(self, x):
        if self.rng.random() < 0.5:
            return self.add("Transpose", x, perm=(0, 1, 3, 2))
        return self.add("Reshape", x, np.array(self.pick([0, 0, -1, 1], [0, 0, 1, -1])))

    def resize(self, x):
        scales = np.float32([1, 1, self.pick(1, 2), self.pick(0.5, 2)])
        return self.add("Resize", x, "", scales, mode=self.pick("nearest", "linear"))

    KINDS = (
        *(function, arithmetic) * 4,
        *(convolution,) * 3,
        *(choice, transposed, linear, product, pool, reduction, along_an_axis, norm),
        *(concat, pad, slice, gather, rearrange, resize),
    )
