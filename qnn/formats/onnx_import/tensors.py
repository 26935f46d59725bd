"""Tensors, types and attributes of ONNX files. Every size is checked before it is allocated."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from qnn.arrays import Array, DType, check_shape
from qnn.errors import ModelError, import_extra
from qnn.formats.builder import unpack_bits
from qnn.graph.ir import TensorInfo
from qnn.operations.dtypes import DTYPES

if TYPE_CHECKING:
    import onnx
else:
    onnx = import_extra("onnx", "onnx")

__all__ = ["PACKED", "bits_of", "dtype_of", "onnx", "read_attribute", "read_info", "read_tensor"]


def _packed(dtype: type, bits: int) -> DType:
    return np.dtype(dtype, metadata={"bits": bits})


PACKED = {
    21: _packed(np.uint8, 4),
    22: _packed(np.int8, 4),
    25: _packed(np.uint8, 2),
    26: _packed(np.int8, 2),
}
"""Narrow integers are unpacked into bytes. While importing, their type remembers its bits."""


def bits_of(dtype: DType | None) -> int | None:
    return None if dtype is None or not dtype.metadata else dtype.metadata.get("bits")


def dtype_of(code: int, what: str) -> DType:
    if code not in DTYPES:
        names = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}
        known = ", ".join(dtype.name for dtype in DTYPES.values())
        raise ModelError(f"{what} has the type {names.get(code, code)}; qnn supports {known}")
    return DTYPES[code]


def read_info(value: onnx.ValueInfoProto) -> TensorInfo:
    kind, tensor = value.type.WhichOneof("value"), value.type.tensor_type
    if kind not in ("tensor_type", None):
        raise ModelError(f"{value.name!r} has a {kind}; inputs and outputs must be tensors")
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    check_shape([size if isinstance(size, int) else 1 for size in shape], repr(value.name))
    dtype = dtype_of(tensor.elem_type or onnx.TensorProto.FLOAT, repr(value.name))
    return TensorInfo(value.name, shape if tensor.HasField("shape") else None, dtype)


def _read_external(tensor: onnx.TensorProto, size: int, model_path: Path | None) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    where = f"tensor {tensor.name!r} keeps its data in {location!r}"
    if model_path is None:
        raise ModelError(f"{where}: load the model from its path, or with its external data")
    path = (model_path.parent / location.replace("\\", "/")).resolve()
    # Where the model is itself a link, as in a download cache, the folder it leads to counts too.
    folders = model_path.parent.resolve(), model_path.resolve().parent
    if not any(path.is_relative_to(folder) for folder in folders):
        raise ModelError(f"{where}, which is outside the model's folder: move it there")
    if not path.is_file():
        raise ModelError(f"{where}, which is missing: copy it into {model_path.parent}")
    offset, available = int(entries.get("offset", 0)), path.stat().st_size
    if int(entries.get("length", size)) != size or not 0 <= offset <= available - size:
        raise ModelError(
            f"{where} and needs {size} bytes from offset {offset}, but that file has {available} "
            "bytes: it is truncated, a Git LFS pointer, or from another model"
        )
    with path.open("rb") as file:
        file.seek(offset)
        return bytes(file.read(size))


def read_tensor(tensor: onnx.TensorProto, model_path: Path | None) -> Array:
    what = f"tensor {tensor.name!r}"
    shape, packed = check_shape(tensor.dims, what), PACKED.get(tensor.data_type)
    dtype = dtype_of(tensor.data_type, what) if packed is None else packed
    bits = bits_of(dtype) or 8 * dtype.itemsize
    size = -(-math.prod(shape) * bits // 8)
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        data = _read_external(tensor, size, model_path)
    elif not (data := tensor.raw_data):
        listed = getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type))
        # A float16 is listed as its bits, in an integer.
        stored = np.dtype("<u2") if dtype == np.float16 else dtype.newbyteorder("<")
        data = np.array(listed[:], stored if dtype.itemsize >= 4 else None).astype(stored).tobytes()
    if len(data) != size:
        raise ModelError(f"{what} of shape {shape} needs {size} bytes and has {len(data)}")
    if packed is not None:
        values = unpack_bits(np.frombuffer(data, np.uint8), bits, packed)
        return values[: math.prod(shape)].view(packed).reshape(shape)
    return np.frombuffer(data, dtype.newbyteorder("<")).astype(dtype, copy=False).reshape(shape)


def read_attribute(attribute: onnx.AttributeProto, model_path: Path | None) -> Any:
    """Return a number, a string, a tuple of them, an array or a GraphProto."""
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, list):
        return tuple(item.decode() if isinstance(item, bytes) else item for item in value)
    if isinstance(value, onnx.TensorProto):
        return read_tensor(value, model_path)
    return value.decode() if isinstance(value, bytes) else value
