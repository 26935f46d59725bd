"""Random tensors and layers, and their comparison with the reference."""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

import qnn
from qnn import QTensor
from tests.support import reference


def _unaligned(a):
    moved = np.empty(a.size + 1, a.dtype)[1:].reshape(a.shape)
    moved[...] = a
    return moved


def _read_only(a):
    return np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape)


VIEWS = {
    "contiguous": lambda a: a,
    "channels first": lambda a: np.moveaxis(np.moveaxis(a, -1, a.ndim > 1).copy(), a.ndim > 1, -1),
    "fortran": np.asfortranarray,
    "some channels": lambda a: np.concatenate([~a, a], -1)[..., a.shape[-1] :],
    "every other channel": lambda a: a.repeat(2, -1)[..., ::2],
    "cropped": lambda a: np.pad(a, [(1, 1)] * (a.ndim - 1) + [(0, 0)])[
        (slice(1, -1),) * (a.ndim - 1)
    ],
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "broadcast": lambda a: np.broadcast_to(a[..., :1, :] if a.ndim > 1 else a[:1], a.shape),
    "unaligned": _unaligned,
    "read-only": _read_only,
}


def random_bytes(rng, shape, dtype=np.uint8, extreme=False):
    values = rng.integers(0, 256, shape, np.uint8)
    if extreme:
        values = np.where(values < 200, 255, 0).astype(np.uint8)
    return (values.astype(np.int16) + np.iinfo(dtype).min).astype(dtype)


def random_tensor(rng, shape, dtype=np.uint8, scale=0.05):
    return QTensor(random_bytes(rng, shape, dtype), scale, np.iinfo(dtype).min + 120)


def random_weight(rng, *shape):
    """Return int8 weights with a scale for each output, which keep the size of their input."""
    scales = rng.uniform(0.5, 1.5, shape[0]) / (74 * np.sqrt(np.prod(shape[1:])))
    return QTensor(random_bytes(rng, shape, np.int8), scales, 0, axis=0)


def assert_same(found, expected):
    """Compare QTensors or arrays exactly."""
    assert type(found) is type(expected)
    if isinstance(expected, QTensor):
        assert (found.scale, found.zero_point) == (expected.scale, expected.zero_point)
        found, expected = found.values, expected.values
    np.testing.assert_array_equal(found, expected, strict=True)


@dataclass
class Numbers:
    """Everything about a test of a layer but its geometry."""

    seed: int = 0
    x_dtype: str = "uint8"
    weight_dtype: str = "int8"
    output_dtype: str | None = None
    weights: str = "symmetric"
    per_channel: bool = True
    extreme: bool = False
    bias: str | None = "float"
    activation: str | None = None
    view: str = "contiguous"

    def operands(self, x_shape, weight_shape):
        rng = np.random.default_rng(self.seed)
        values = VIEWS[self.view](random_bytes(rng, x_shape, self.x_dtype, self.extreme))
        x = QTensor(values, rng.uniform(0.01, 0.1), random_bytes(rng, (), self.x_dtype))
        channels = weight_shape[:1] if self.per_channel else ()
        values = random_bytes(rng, weight_shape, self.weight_dtype, self.extreme)
        zero_point = np.full(channels, np.iinfo(self.weight_dtype).min + 128)
        if self.weights == "any zero point":
            zero_point = random_bytes(rng, channels, self.weight_dtype)
        elif self.weights in ("bell", "bell off centre"):  # as trained: few reach the ends
            if self.weights == "bell off centre":
                zero_point = zero_point + rng.integers(-30, 30, channels)
            limits = np.iinfo(self.weight_dtype)
            values = (rng.laplace(0, 16, weight_shape).T + zero_point).T
            values = values.clip(limits.min, limits.max).astype(self.weight_dtype)
        scale = rng.uniform(0.001, 0.003, channels)
        return x, QTensor(values, scale, zero_point, 0 if self.per_channel else None)

    def check(self, layer, x, weight, sums, **geometry):
        """Create a layer whose outputs spread over their range, and run it on 1 to 4 threads."""
        rng = np.random.default_rng(self.seed + 1)
        unit = np.float32(x.scale) * np.float32(weight.scale)
        spread = max(np.sqrt(np.mean(np.square(sums, dtype=float))), 1)
        steps = rng.normal(0, spread / 2, weight.shape[0])
        bias = {
            None: None,
            "float": np.float32(steps * unit),
            "int32": QTensor(steps.astype(np.int32), unit, 0, weight.axis),
        }[self.bias]
        lowest = np.iinfo(self.output_dtype or x.dtype).min
        output = {
            "output_scale": spread * np.mean(unit) / 60,
            "output_zero_point": lowest + int(rng.integers(64, 192)),
            "output_dtype": self.output_dtype,
            "activation": self.activation,
        }
        values = reference.requantize(sums, x, weight, bias, **output)
        expected = QTensor(values, output["output_scale"], output["output_zero_point"])
        op = layer(weight, bias, **output, **geometry)
        for threads in (1, 2, 3, 4):
            qnn.set_num_threads(threads)
            # Every byte starts wrong, so that a share that no thread takes is noticed.
            assert_same(op(x, out=~values), expected)
        assert_same(op(x), expected)


dtypes = st.sampled_from(["uint8", "int8"])
numbers = st.builds(
    Numbers,
    seed=st.integers(0, 2**16),
    x_dtype=dtypes,
    weight_dtype=dtypes,
    output_dtype=st.none() | dtypes,
    weights=st.sampled_from(["symmetric", "any zero point", "bell", "bell off centre"]),
    per_channel=st.booleans(),
    extreme=st.sampled_from([False, False, True]),
    bias=st.sampled_from(["float", "int32", None]),
    activation=st.sampled_from([None, None, "relu", "relu6"]),
    view=st.just("contiguous") | st.sampled_from(list(VIEWS)),
)


def with_real_result(op):
    """Let a layer give floats, as it does in a model where nothing quantizes its result."""
    op.quantization = lambda *inputs: None
    return op
