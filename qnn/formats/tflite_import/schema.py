"""The flatbuffer as plain records, with every index and size checked against the file."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qnn.arrays import Array, DType, Shape, check_shape
from qnn.errors import import_extra
from qnn.formats.builder import unpack_bits

tflite = import_extra("tflite", "tflite")
flatbuffers = import_extra("flatbuffers", "tflite")
flexbuffers = import_extra("flatbuffers.flexbuffers", "tflite")

MAX_RECORDS = 1 << 18  # tensors and operators in a file
MAX_OPERANDS = 1 << 12
MAX_NAME = 1 << 12
MAX_OPTIONS = 1 << 20  # bytes of a custom operator's options
MAX_SPARSE_GROWTH = 1 << 10  # dense elements for each stored one


TYPE_NAMES = "FLOAT16 FLOAT32 FLOAT64 INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 BOOL"
DTYPES = {name: np.dtype(name.lower()) for name in [*TYPE_NAMES.split(), "COMPLEX64"]}
DTYPES |= {"INT2": np.dtype(np.int8), "INT4": np.dtype(np.int8), "UINT4": np.dtype(np.uint8)}
DTYPES |= {"RESOURCE": np.dtype(np.int32)}
PACKED_BITS = {"INT2": 2, "INT4": 4, "UINT4": 4}

# Fields that the schema package lacks or hides, by their place in their table in schema.fbs.
BUILTIN_CODE, EXTERNAL_BUFFER, QUANT_SPEC = 3, 10, 5
BLOCK_SCALES, BLOCK_ZERO_POINTS, BLOCK_SIZE, BLOCK_SHAPE = range(4)
BLOCKWISE = 2  # in the union QuantizationDetails


def _names(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if not name.startswith("_")}


TYPES = _names(tflite.TensorType)
TYPES |= {19: "INT2", 20: "UINT4", 21: "FLOAT8_E4M3FN", 22: "FLOAT8_E5M2"}
OPERATORS = _names(tflite.BuiltinOperator)
OPTIONS = _names(tflite.BuiltinOptions)
LATER_OPTIONS = _names(tflite.BuiltinOptions2)
INDEX_VECTORS = _names(tflite.SparseIndexVector)
ACTIVATIONS = _names(tflite.ActivationFunctionType)


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    type: str
    shape: Shape
    """As the converter saw it, with 1 for each free dimension."""
    signature: tuple[int | None, ...]
    """The shape with None for each free dimension."""
    data: Array | None = None
    scale: Array | None = None
    """A scalar, or one value for each index of `axis`, or one for each block along it."""
    zero_point: Array | None = None
    axis: int = 0
    is_variable: bool = False
    block_size: int = 0

    @property
    def dtype(self) -> DType:
        if self.type not in DTYPES:
            raise ValueError(f"tensor {self.name!r} has the unsupported type {self.type}")
        return DTYPES[self.type]

    @property
    def rank(self) -> int:
        return len(self.shape)

    def size(self, axis: int) -> int:
        """Return the length of an axis that must not be free."""
        size = self.signature[axis]
        if size is None:
            raise ValueError(f"axis {axis} of {self.name!r} is free; qnn needs a fixed size here")
        return size


@dataclass(frozen=True, eq=False)
class TFLiteOp:
    kind: str
    operands: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    options: Any
    custom_options: Array

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def inputs(self) -> list[Tensor]:
        return [tensor for tensor in self.operands if tensor]

    def optional(self, index: int) -> Tensor | None:
        return self.operands[index] if index < len(self.operands) else None

    def __getitem__(self, index: int) -> Tensor:
        tensor = self.optional(index)
        if tensor is None:
            raise ValueError(f"input {index} is missing")
        return tensor

    def option(self, field: str) -> Any:
        """Return a field of the options table; like LiteRT, 0 where there is no such table."""
        return getattr(self.options, field, int)()

    def custom(self, key: str, default: float | None = None) -> float:
        """Return a number among a custom operator's options."""
        options = flexbuffers.GetRoot(self.custom_options[-MAX_OPTIONS:].tobytes()).AsMap
        try:
            return float(options[key].AsFloat)
        except KeyError:
            if default is None:
                raise
            return default

    @property
    def name(self) -> str:
        # The converter joins the names of all that it fused, with the last operation first.
        return self.output.name.partition(";")[0] if self.outputs else ""


@dataclass(frozen=True)
class Subgraph:
    inputs: list[Tensor]
    outputs: list[Tensor]
    tensors: list[Tensor]
    operators: list[TFLiteOp]


@dataclass(frozen=True)
class Signature:
    """A subgraph that users may call, with their names for its inputs and outputs."""

    key: str
    subgraph: int
    inputs: list[tuple[Tensor, str]]
    outputs: list[tuple[Tensor, str]]


def parse(contents: bytes) -> tuple[list[Subgraph], list[Signature]]:
    model = tflite.Model.GetRootAs(contents)
    tables = _tables(model, "Subgraphs")
    if sum(table.TensorsLength() + table.OperatorsLength() for table in tables) > MAX_RECORDS:
        raise ValueError(f"it has more than {MAX_RECORDS} tensors and operators")
    if not tables:
        raise ValueError("it has no subgraph")
    kinds = [_kind(code) for code in _tables(model, "OperatorCodes")]
    buffers = [
        _bytes(vector(buffer, "Data"), buffer.Offset(), buffer.Size(), contents)
        for buffer in _tables(model, "Buffers")
    ]
    subgraphs = []
    for table in tables:
        records = _tables(table, "Tensors")
        plain = [_tensor(record, buffers) for record in records]
        tensors = [_quantized(*pair, plain) for pair in zip(plain, records, strict=True)]
        operators = [_operator(op, kinds, tensors, contents) for op in _tables(table, "Operators")]
        inputs, outputs = (
            [tensors[index] for index in _indices(table, field)] for field in ("Inputs", "Outputs")
        )
        subgraphs.append(Subgraph(inputs, outputs, tensors, operators))
    signatures = _tables(model, "SignatureDefs")
    if sum(table.InputsLength() + table.OutputsLength() for table in signatures) > MAX_RECORDS:
        raise ValueError(f"its signatures have more than {MAX_RECORDS} names")
    return subgraphs, [_signature(table, subgraphs) for table in signatures]


def _signature(table: Any, subgraphs: list[Subgraph]) -> Signature:
    tensors = subgraphs[table.SubgraphIndex()].tensors
    inputs, outputs = (
        [(tensors[pair.TensorIndex()], _text(pair.Name())) for pair in _tables(table, field)]
        for field in ("Inputs", "Outputs")
    )
    return Signature(_text(table.SignatureKey()), table.SubgraphIndex(), inputs, outputs)


def raw_field(table: Any, place: int) -> int:
    """Return the 32 bits of a field, which are 0 if it is absent."""
    table = getattr(table, "_tab", table)
    return int(table.GetSlot(4 + 2 * place, 0, flatbuffers.number_types.Int32Flags))


def vector(table: Any, field: str) -> Array:
    """Return a vector of numbers as a view of the file; the schema package gives 0 for none."""
    values = getattr(table, field + "AsNumpy", int)()
    return values if isinstance(values, np.ndarray) else np.empty(0, np.uint8)


def _tables(table: Any, field: str) -> list[Any]:
    count = getattr(table, field + "Length")()
    if count > MAX_RECORDS:
        raise ValueError(f"it lists {count} {field}; the limit is {MAX_RECORDS}")
    return [getattr(table, field)(index) for index in range(count)]


def _indices(table: Any, field: str, least: int = 0) -> list[int]:
    values = vector(table, field)
    if len(values) > MAX_OPERANDS or min(indices := values.tolist(), default=0) < least:
        raise ValueError(f"it has a list of {field} that is too long or negative: {values}")
    return list(indices)


def _union(name: str, table: Any) -> Any:
    if table is None or not hasattr(tflite, name):
        return None
    member = getattr(tflite, name)()
    member.Init(table.Bytes, table.Pos)
    return member


def _text(raw: bytes | None) -> str:
    return (raw or b"")[:MAX_NAME].decode(errors="replace")


def _kind(code: Any) -> str:
    # Old writers fill only the first field, and some new ones only the second.
    number = max(code.DeprecatedBuiltinCode(), raw_field(code, BUILTIN_CODE))
    kind = OPERATORS.get(number, f"operator {number}")
    return _text(code.CustomCode()) if kind == "CUSTOM" else kind


def _bytes(inside: Array, offset: int, size: int, contents: bytes) -> Array:
    """Large models keep their weights and custom options after the flatbuffer."""
    return np.frombuffer(contents, np.uint8, size, offset) if offset > 1 else inside


def _operator(table: Any, kinds: list[str], tensors: list[Tensor], contents: bytes) -> TFLiteOp:
    options = _union(OPTIONS.get(table.BuiltinOptionsType(), ""), table.BuiltinOptions())
    return TFLiteOp(
        kinds[table.OpcodeIndex()],
        tuple(tensors[index] if index >= 0 else None for index in _indices(table, "Inputs", -1)),
        tuple(tensors[index] for index in _indices(table, "Outputs")),
        options
        or _union(LATER_OPTIONS.get(table.BuiltinOptions2Type(), ""), table.BuiltinOptions2()),
        _bytes(
            vector(table, "CustomOptions"),
            table.LargeCustomOptionsOffset(),
            table.LargeCustomOptionsSize(),
            contents,
        ),
    )


def _tensor(table: Any, buffers: list[Array]) -> Tensor:
    name, kind = _text(table.Name()), TYPES.get(table.Type(), f"number {table.Type()}")
    # Some converters write -1 into the shape itself.
    sizes = _indices(table, "Shape", -1)
    shape = check_shape([abs(size) for size in sizes], f"tensor {name!r}")
    marks = _indices(table, "ShapeSignature", -1)
    marks = marks if len(marks) == len(shape) else sizes
    signature = tuple(None if mark < 0 else size for mark, size in zip(marks, shape, strict=True))
    data = None
    if raw_field(table, EXTERNAL_BUFFER):
        kind += " with its values in another file"
    if kind in DTYPES:
        raw = buffers[index] if (index := table.Buffer()) else None
        if raw is not None and raw.size:
            data = _data(raw, name, kind, shape, table.Sparsity())
    return Tensor(name, kind, shape, signature, data, is_variable=table.IsVariable())


def _data(raw: Array, name: str, kind: str, shape: Shape, sparsity: Any) -> Array:
    dtype = DTYPES[kind]
    if bits := PACKED_BITS.get(kind):
        raw = unpack_bits(raw[: math.prod(shape)], bits, dtype)
    values = np.frombuffer(raw, dtype, raw.size // dtype.itemsize)
    if sparsity:
        return _densify(values, name, shape, sparsity)
    if values.size < math.prod(shape):
        raise ValueError(f"tensor {name!r} has shape {shape} but only {values.size} values")
    return np.require(values[: math.prod(shape)].reshape(shape), requirements="A")


def _densify(values: Array, name: str, shape: Shape, sparsity: Any) -> Array:
    """Expand a tensor whose axes, and the axes of its blocks, are each dense or compressed."""
    order, blocked = _indices(sparsity, "TraversalOrder"), _indices(sparsity, "BlockMap")
    levels = _tables(sparsity, "DimMetadata")
    if math.prod(shape) > MAX_SPARSE_GROWTH * max(values.size, MAX_SPARSE_GROWTH):
        raise ValueError(f"sparse tensor {name!r} has shape {shape} and {values.size} values")
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for block, axis in enumerate(blocked):
        steps.append(steps[axis])
        steps[axis] *= levels[order.index(len(shape) + block)].DenseSize()
    positions = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level.Format() == tflite.DimensionType.DENSE:
            if positions.size * level.DenseSize() > math.prod(shape):
                raise ValueError(f"sparse tensor {name!r} does not fit its shape {shape}")
            positions = np.add.outer(positions, np.arange(level.DenseSize()) * steps[axis]).ravel()
        else:
            segments, indices = (
                vector(_union(INDEX_VECTORS[kind], table), "Values").astype(np.int64)
                for kind, table in [
                    (level.ArraySegmentsType(), level.ArraySegments()),
                    (level.ArrayIndicesType(), level.ArrayIndices()),
                ]
            )
            if segments[-1] - segments[0] != indices.size:
                raise ValueError(f"the segments of sparse tensor {name!r} miss its indices")
            positions = np.repeat(positions, np.diff(segments)) + indices * steps[axis]
    dense = np.zeros(shape, values.dtype)
    dense.reshape(-1)[positions] = values[: positions.size]
    return dense


def _quantized(tensor: Tensor, record: Any, tensors: list[Tensor]) -> Tensor:
    """Add a tensor's scales. What qnn cannot read gets a type that is refused where it is used."""
    table = record.Quantization()
    if table is None or "INT" not in tensor.type or tensor.type not in DTYPES:
        return tensor
    if not table.DetailsType():
        scale, zero_point, axis = _scales(table, tensor.name, tensor.type, tensor.shape)
        return replace(tensor, scale=scale, zero_point=zero_point, axis=axis)
    details = table.Details()
    if table.DetailsType() != BLOCKWISE or details is None or raw_field(details, BLOCK_SHAPE):
        return replace(tensor, type=f"{tensor.type} with custom or multi-axis quantization")
    return _in_blocks(tensor, details, tensors)


def _in_blocks(tensor: Tensor, details: Any, tensors: list[Tensor]) -> Tensor:
    """Each run of `size` values along the last axis has a scale, which another tensor holds."""
    size, zero_index = raw_field(details, BLOCK_SIZE), raw_field(details, BLOCK_ZERO_POINTS)
    scale = tensors[raw_field(details, BLOCK_SCALES)].data
    zeros = np.zeros(()) if zero_index < 0 else tensors[zero_index].data
    if scale is None or zeros is None or size < 1 or tensor.shape[-1] % size:
        raise ValueError(f"tensor {tensor.name!r} lacks the scales for its blocks of {size}")
    scale = scale.astype(np.float32).reshape(*tensor.shape[:-1], tensor.shape[-1] // size)
    if not np.isfinite(scale).all() or (zeros != zeros.astype(tensor.dtype)).any():
        raise ValueError(f"tensor {tensor.name!r} has a block with a bad scale or zero point")
    zeros = np.resize(zeros.astype(tensor.dtype), scale.shape)
    return replace(tensor, scale=scale, zero_point=zeros, axis=tensor.rank - 1, block_size=size)


def _scales(
    table: Any, name: str, kind: str, shape: Shape
) -> tuple[Array | None, Array | None, int]:
    scale, zero_point = vector(table, "Scale"), vector(table, "ZeroPoint")
    if not scale.any():
        return None, None, 0
    if not (np.isfinite(scale).all() and scale.min() >= 0):
        raise ValueError(f"tensor {name!r} has the scale {scale}; it must be positive and finite")
    zeros = np.broadcast_to(zero_point if zero_point.size else 0, scale.shape).astype(DTYPES[kind])
    if zero_point.size and (zeros != zero_point).any():
        raise ValueError(f"tensor {name!r} has the zero point {zero_point}, which is not {kind}")
    if scale.size == 1:
        return scale.reshape(()), zeros.reshape(()), 0
    # A bias often carries the axis of its weights.
    axis = table.QuantizedDimension() if len(shape) > 1 else 0
    if shape[axis : axis + 1] != scale.shape:
        raise ValueError(
            f"tensor {name!r} has shape {shape} and {scale.size} scales on axis {axis}"
        )
    # Old converters give a channel of zeros the scale 0, which no kernel accepts.
    return np.where(scale > 0, scale, np.float32(1e-20)), zeros, axis
