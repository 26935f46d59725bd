"""The part of caffe2.proto that inference needs, and a net as plain records."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qnn.arrays import Array
from qnn.errors import ModelError, import_extra
from qnn.shapes.limits import MAX_NODES

descriptors = import_extra("google.protobuf.descriptor_pb2", "caffe2")
factory = import_extra("google.protobuf.message_factory", "caffe2")
protobuf = import_extra("google.protobuf.message", "caffe2")

# Each field's number and type; a star marks a list. Text is read as bytes, since it may be damaged.
_MESSAGES = {
    "Argument": {
        "name": (1, "bytes"),
        "f": (2, "float"),
        "i": (3, "int64"),
        "s": (4, "bytes"),
        "floats": (5, "*float"),
        "ints": (6, "*int64"),
        "strings": (7, "*bytes"),
    },
    "OperatorDef": {
        "input": (1, "*bytes"),
        "output": (2, "*bytes"),
        "name": (3, "bytes"),
        "type": (4, "bytes"),
        "arg": (5, "*Argument"),
        "engine": (7, "bytes"),
    },
    "NetDef": {
        "op": (2, "*OperatorDef"),
        "external_input": (7, "*bytes"),
        "external_output": (8, "*bytes"),
    },
}


def _message_classes() -> Any:
    file, kinds = descriptors.FileDescriptorProto(name="net"), descriptors.FieldDescriptorProto
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for key, (number, spelling) in fields.items():
            kind = spelling.lstrip("*")
            field = message.field.add(name=key, number=number)
            field.label = kinds.LABEL_OPTIONAL if kind == spelling else kinds.LABEL_REPEATED
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    return factory.GetMessages([file])


_CLASSES = _message_classes()  # protobuf 4 crashes once the class of a nested message is collected
NetDef = _CLASSES["NetDef"]


@dataclass(frozen=True)
class Caffe2Op:
    kind: str
    name: str
    inputs: list[str]
    outputs: list[str]
    arguments: dict[str, Any]
    """The Argument messages by name."""
    engine: str

    @property
    def is_int8(self) -> bool:
        return self.kind.startswith("Int8")

    @property
    def base(self) -> str:
        """The float operator that this one is, or is the Int8 form of."""
        return self.kind.removeprefix("Int8")

    @property
    def on_server(self) -> bool:
        """Whether the file asks for FBGEMM's kernels, whose conventions are not all QNNPACK's."""
        return self.engine.startswith("DNNLOWP")

    @property
    def channels_last(self) -> bool:
        default = "NHWC" if self.kind == "Int8RoIAlign" else "NCHW"
        if (order := self.text("order", default).upper()) not in ("NCHW", "NHWC"):
            raise ValueError(f"its order is {order!r}")
        return order == "NHWC"

    def __contains__(self, name: str) -> bool:
        return name in self.arguments

    def _single(self, name: str, field: str, default: Any) -> Any:
        if name not in self and default is not None:
            return default
        if not self.arguments[name].HasField(field):
            raise ValueError(f"its argument {name!r} has the wrong type")
        return getattr(self.arguments[name], field)

    def integer(self, name: str, default: int | None = None) -> int:
        return int(self._single(name, "i", default))

    def real(self, name: str, default: float | None = None) -> float:
        return float(self._single(name, "f", default))

    def text(self, name: str, default: str) -> str:
        return _text(self._single(name, "s", default.encode()))

    def integers(self, name: str) -> tuple[int, ...]:
        return tuple(self.arguments[name].ints) if name in self else ()

    def values(self, dtype: type[np.generic]) -> Array:
        """Return what a fill holds. Bytes are stored as one string."""
        argument = self.arguments["values"]
        if dtype is np.uint8:
            return np.frombuffer(argument.s or b"".join(argument.strings), dtype)
        return np.array(argument.floats if dtype is np.float32 else argument.ints, dtype)


@dataclass(frozen=True)
class Net:
    operators: list[Caffe2Op]
    inputs: list[str]
    """The blobs that it expects to find: the model's inputs, and its weights."""
    outputs: list[str]


def read_net(path: Path) -> Net:
    try:
        net = NetDef.FromString(path.read_bytes())
    except protobuf.DecodeError as error:
        raise ModelError(f"{path} is truncated, damaged or not a Caffe2 net") from error
    if not net.op or not all(op.type and op.output for op in net.op):
        raise ModelError(
            f"{path} is truncated or not a Caffe2 net; convert a TensorFlow graph to TFLite or ONNX"
        )
    if len(net.op) > MAX_NODES:
        raise ModelError(f"{path} has {len(net.op)} operators; the limit is {MAX_NODES}")
    operators = [
        Caffe2Op(
            _text(op.type),
            _text(op.name) or f"{_text(op.type)}_{index}",  # blobs' names repeat
            _texts(op.input),
            _texts(op.output),
            {_text(argument.name): argument for argument in op.arg},
            _text(op.engine),
        )
        for index, op in enumerate(net.op)
    ]
    return Net(operators, _texts(net.external_input), _texts(net.external_output))


def _text(raw: bytes) -> str:
    return raw.decode(errors="backslashreplace")


def _texts(raws: list[bytes]) -> list[str]:
    return list(map(_text, raws))
