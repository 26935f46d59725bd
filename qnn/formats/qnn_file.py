"""qnn's own file: a fixed prefix, the Graph as JSON, then the raw constants.

docs/importing.md gives the layout. A loaded constant is a read-only view of the file's bytes.
"""

import json
import math
import os
import struct
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from qnn.arrays import Array, check_shape
from qnn.errors import ModelError
from qnn.formats.annotations import annotate, describe_annotations
from qnn.formats.atomic import atomic_write
from qnn.graph.ir import Graph, Node, TensorInfo
from qnn.graph.validate import validate
from qnn.migration import upgrade_graph
from qnn.runtime.memory import aligned_memory

MAGIC = b"\x89QNN\r\n\x1a\n"  # as in PNG, a transfer in text mode changes these bytes
VERSION = 2
PREFIX = struct.Struct("<8sIIQQ")  # magic, version, CRC-32 of the rest, header size, data size
ALIGNMENT = 16
DTYPES = {dtype.name: dtype for dtype in (np.dtype("<" + code) for code in "?bBhHiIqQefd")}


def encode(graph: Graph) -> list[bytes | memoryview]:
    """Return the contents of a file, in pieces."""
    records, chunks, offset = [], [], 0
    for name, array in graph.constants.items():
        if array.dtype.name not in DTYPES:
            raise ModelError(
                f"constant {name!r} is {array.dtype}; a .qnn file holds {', '.join(DTYPES)}"
            )
        order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        if array.itemsize == 1 and array.ndim > 2:
            order = [0, *range(2, array.ndim), 1]  # filters pack fastest from channels last
        stored = np.ascontiguousarray(array.transpose(order), DTYPES[array.dtype.name])
        records.append([name, array.dtype.name, array.shape, order, offset])
        padding = bytes(-stored.nbytes % ALIGNMENT)
        chunks += [stored.reshape(-1).data, memoryview(padding)]
        offset += stored.nbytes + len(padding)
    description = {
        "inputs": [_describe(info) for info in graph.inputs],
        "outputs": [_describe(info) for info in graph.outputs],
        "nodes": [[n.op, n.inputs, n.outputs, n.attrs, n.name] for n in graph.nodes],
        "constants": records,
        **describe_annotations(graph),
    }
    header = json.dumps(description, separators=(",", ":"), default=np.generic.item).encode()
    header += b" " * (-len(header) % ALIGNMENT)
    checksum = zlib.crc32(header)
    for chunk in chunks:
        checksum = zlib.crc32(chunk, checksum)
    return [PREFIX.pack(MAGIC, VERSION, checksum, len(header), offset) + header, *chunks]


def write_qnn(graph: Graph, path: str | os.PathLike[str]) -> None:
    pieces = encode(graph)
    with atomic_write(path) as file:
        file.writelines(pieces)


def _describe(info: TensorInfo) -> list[Any]:
    return [info.name, info.dtype.name, info.shape, info.scale, info.zero_point, info.as_qtensor]


def read_qnn(path: str | os.PathLike[str]) -> Graph:
    with open(path, "rb") as file:
        contents = aligned_memory(os.fstat(file.fileno()).st_size)  # huge pages halve the time
        contents = contents[: file.readinto(contents.data)]
    contents.flags.writeable = False
    return decode(contents, os.fspath(path))


def decode(contents: Array, path: str) -> Graph:
    if not MAGIC.startswith(first := contents[: len(MAGIC)].tobytes()):
        raise ModelError(f"{path} is not a .qnn file: it starts with {first!r}")
    if len(contents) < PREFIX.size:
        raise ModelError(f"{path} is truncated: it has only {len(contents)} bytes")
    _, version, checksum, header_size, data_size = PREFIX.unpack_from(contents.data)
    if not 1 <= version <= VERSION:
        raise ModelError(
            f"{path} has format version {version} and this qnn reads versions 1 to {VERSION}: "
            "load it with the qnn that wrote it, or a newer one"
        )
    start = PREFIX.size + header_size
    if len(contents) != start + data_size:
        fault = "truncated" if len(contents) < start + data_size else "damaged"
        raise ModelError(f"{path} is {fault}: it has {len(contents)} of {start + data_size} bytes")
    if zlib.crc32(contents[PREFIX.size :].data) != checksum:
        raise ModelError(f"{path} is damaged: its checksum does not match its contents")
    try:
        header = json.loads(contents[PREFIX.size : start].tobytes())
        graph = Graph(
            [_tensor_info(*record) for record in header["inputs"]],
            [_tensor_info(*record) for record in header["outputs"]],
            [_node(*record) for record in header["nodes"]],
            _constants(header["constants"], contents, start),
        )
        annotate(graph, header)
        validate(graph := upgrade_graph(graph) if version == 1 else graph)
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise ModelError(f"{path} holds a graph that this qnn cannot read: {error}") from error
    return graph


def _expect(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:  # to isinstance, JSON's true would be an int
        names = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"found {value!r:.60} in place of a {names}")
    return value


def _tensor_info(
    name: Any, dtype: Any, shape: Any, scale: Any, zero_point: Any, as_qtensor: Any
) -> TensorInfo:
    if shape is not None:
        shape = tuple(_expect(size, int, str, type(None)) for size in _expect(shape, list))
        check_shape([size if isinstance(size, int) else 1 for size in shape], f"tensor {name!r}")
    return TensorInfo(
        _expect(name, str),
        shape,
        np.dtype(DTYPES[dtype].name),
        _expect(scale, float, int, type(None)),
        _expect(zero_point, int, type(None)),
        _expect(as_qtensor, bool),
    )


def _node(op: Any, inputs: Any, outputs: Any, attrs: Any, name: Any) -> Node:
    attrs = {key: _attribute(value) for key, value in _expect(attrs, dict).items()}
    sources, results = (tuple(_expect(names, list)) for names in (inputs, outputs))
    for text in (op, name, *sources, *results):
        _expect(text, str)
    return Node(op, sources, results, attrs, name)


def _attribute(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_attribute, value))
    return _expect(value, int, bool, float, str)


def _constants(records: Iterable[Any], contents: Array, start: int) -> dict[str, Array]:
    """Constants may not overlap, so together they are never larger than the file."""
    constants, end = {}, 0
    for name, dtype_name, shape, order, offset in records:
        dtype, shape = DTYPES[dtype_name], check_shape(shape, f"constant {name!r}")
        if sorted(order) != list(range(len(shape))):
            raise ValueError(f"constant {name!r} has shape {shape} and axis order {order}")
        size = math.prod(shape) * dtype.itemsize
        if offset % ALIGNMENT or not end <= offset <= len(contents) - start - size:
            raise ValueError(f"constant {name!r} cannot have its {size} bytes at offset {offset}")
        end = offset + size
        array: Array = np.ndarray([shape[axis] for axis in order], dtype, contents, start + offset)
        if len(shape) > 1:
            array = array.transpose([order.index(axis) for axis in range(len(shape))])
        constants[_expect(name, str)] = array
    return constants
