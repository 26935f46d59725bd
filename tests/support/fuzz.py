"""Damage small models, load them and run them: only a result or a ModelError will do.

`python -m tests.support.fuzz` is the long run. A case follows from its format and number alone, so
`--first N --count 1` repeats one.
"""

import argparse
import contextlib
import copy
import json
import math
import random
import signal
import struct
import sys
import tempfile
import traceback
import warnings
import zlib
from collections import Counter
from pathlib import Path

import flatbuffers
import numpy as np
import onnx

import qnn
from qnn.formats import qnn_file
from qnn.formats.onnx_import import graph_from_onnx
from tests.support import fuzz_models
from tests.support.processes import ROOT, SANITIZED, memory_cap

SPARE_MEMORY, CPU_SECONDS, MOST_INPUT_ELEMENTS = 256 << 20, 20, 1 << 16
INTEGERS = [0, 1, -1, 2, -2, 3, 4, 5, 9, 127, 255, 1 << 16, 2**31 - 1, -(2**31), 2**62, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1e-45, 1e-30, 1e30, 3e38, math.inf, -math.inf, math.nan]


def damage_bytes(rng, contents):
    contents, at = bytearray(contents), rng.randrange(len(contents) or 1)
    change = rng.choice(["flip", "flip", "number", "number", "copy", "cut"])
    if change == "flip" and contents:
        contents[at] ^= 1 << rng.randrange(8)
    elif change == "cut":
        del contents[at : at + rng.choice([1, 4, len(contents)])]
    elif change == "copy":
        contents[at : at + 4] = contents[rng.randrange(len(contents) or 1) :][:4]
    else:
        contents[at & ~3 : (at & ~3) + 4] = struct.pack("<I", rng.choice(INTEGERS) % 2**32)
    return bytes(contents)


def _places(value):
    """Yield (container, key) for everything inside nested lists, dicts and objects."""
    value = getattr(value, "__dict__", value)
    keys = range(len(value)) if isinstance(value, list) else value if type(value) is dict else ()
    for key in keys:
        if value[key] is not None:
            yield value, key
            yield from _places(value[key])


def _other_value(rng, value, others):
    if isinstance(value, np.ndarray) and value.size:
        value = value.copy()
        words = value.view(np.int32) if value.dtype == np.uint8 and value.size % 4 == 0 else value
        numbers = FLOATS if words.dtype.kind == "f" else INTEGERS
        words.flat[rng.randrange(words.size)] = np.array(rng.choice(numbers)).astype(words.dtype)
        return value
    if isinstance(value, list):
        return rng.choice([[], value[1:], value[:-1], value[::-1], value + value[-1:]])
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return rng.choice([value - 1, value + 1, rng.choice(INTEGERS), rng.choice(INTEGERS)])
    if isinstance(value, float):
        return rng.choice(FLOATS)
    return copy.deepcopy(rng.choice([other for other in others if type(other) is type(value)]))


def damage_tree(rng, tree, oddities=()):
    """Change one to three values, each into one of its type or into an oddity."""
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        places = list(_places(tree))
        # A wrong name is refused at once, while a wrong number may get as far as a kernel.
        numbers = [(c, k) for c, k in places if isinstance(c[k], int | float | np.ndarray)]
        container, key = rng.choice(numbers if numbers and rng.random() < 0.6 else places)
        if oddities and rng.random() < 0.1:
            container[key] = rng.choice(oddities)
        else:
            container[key] = _other_value(rng, container[key], (c[k] for c, k in places))


def _message_tree(message):
    """Return a protobuf message as the keywords of its constructor, with tensors as arrays."""
    tree = {}
    for field, value in message.ListFields():
        convert = _message_tree if field.message_type else lambda scalar: scalar
        repeated = hasattr(value, "extend")
        tree[field.name] = list(map(convert, value)) if repeated else convert(value)
    if "raw_data" in tree:
        tree["raw_data"] = onnx.numpy_helper.to_array(message)
    return tree


def damage_onnx(rng, model):
    tree = _message_tree(model)
    damage_tree(rng, tree if rng.random() < 0.1 else tree["graph"])
    for container, key in list(_places(tree)):
        if key == "raw_data":
            container[key] = container[key].tobytes()
    return onnx.ModelProto(**tree).SerializeToString()


def pack_tflite(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def damage_tflite(rng, model):
    model = copy.deepcopy(model)
    if rng.random() < 0.2:  # another operator, on the operands and options of this one
        code = rng.choice(model.operatorCodes)
        code.builtinCode = rng.randrange(162)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    else:
        damage_tree(rng, model)
    return pack_tflite(model)


def damage_caffe2(rng, net):
    tree = _message_tree(net)
    damage_tree(rng, tree)
    return type(net)(**tree).SerializeToString()


def damage_qnn(rng, contents):
    """The checksum is made right again, or it would stop every case."""
    magic, version, _, header_size, _ = qnn_file.PREFIX.unpack_from(contents)
    rest = contents[qnn_file.PREFIX.size :]
    tree, data = json.loads(rest[:header_size]), rest[header_size:]
    if rng.random() < 0.25:
        data = damage_bytes(rng, data)
    else:
        damage_tree(rng, tree, [None, "", [], {}, 1.5, True, 10**30, [[1]]])
    header = json.dumps(tree).encode()
    header += b" " * (-len(header) % qnn_file.ALIGNMENT)
    prefix = qnn_file.PREFIX.pack(magic, version, zlib.crc32(header + data), len(header), len(data))
    return prefix + header + data


def corpus(folder, large=False):
    """Return for each suffix its models, a function to write one, and one to damage one."""
    models = fuzz_models.onnx_models(folder, 40 if large else 8)
    if large:
        models = models * 20 + fuzz_models.onnx_node_models()
    saved = {}
    for model in models:
        if id(model) not in saved:
            qnn_file.write_qnn(graph_from_onnx(model), folder / "seed.qnn")
            saved[id(model)] = (folder / "seed.qnn").read_bytes()
    return {
        "onnx": (models, onnx.ModelProto.SerializeToString, damage_onnx),
        "qnn": ([saved[id(model)] for model in models], bytes, damage_qnn),
        "tflite": (fuzz_models.tflite_models(), pack_tflite, damage_tflite),
        "pb": (fuzz_models.caffe2_models(), lambda net: net.SerializeToString(), damage_caffe2),
    }


def damaged_file(number, models, write, damage):
    rng = random.Random(number)
    model = rng.choice(models)
    if rng.random() < 0.8:
        # What the format's own writer refuses, such as a number too large for its field.
        with contextlib.suppress(TypeError, ValueError, OverflowError, AttributeError):
            return damage(rng, model)
    return damage_bytes(rng, write(model))


def load_and_run(path):
    """Return how far a file got."""
    stage = "refused"
    try:
        model, stage = qnn.load(path, threads=1), "refused at the first run"
        shapes = [
            [size if isinstance(size, int) else (2, 6, 5, 4)[axis % 4] for axis, size in sizes]
            for sizes in (enumerate(info.shape or ()) for info in model.inputs)
        ]
        if sum(map(math.prod, shapes)) > MOST_INPUT_ELEMENTS:
            return "loaded"
        model(*map(np.ones, shapes, (info.dtype for info in model.inputs)))
        repr(model)
    except qnn.ModelError:
        return stage
    except MemoryError:
        return "out of memory"
    return "ran"


def _stalled(*_):
    raise TimeoutError(f"no end after {CPU_SECONDS} s")


def fuzz(path, numbers, models, write, damage):
    """Return a count of the outcomes, and the traceback of each kind of fault."""
    outcomes, faults = Counter(), {}
    signal.signal(signal.SIGVTALRM, _stalled)
    for number in numbers:
        print(path.name, number, end="\r", file=sys.stderr, flush=True)  # the last names a crash
        with warnings.catch_warnings(action="ignore"):
            path.write_bytes(damaged_file(number, models, write, damage))
        signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
        try:
            with contextlib.nullcontext() if SANITIZED else memory_cap(SPARE_MEMORY):
                outcomes[load_and_run(path)] += 1
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [f for f in frames if f.filename.startswith(str(ROOT / "qnn"))] or frames
            text = f"{path.suffix} case {number}:\n{traceback.format_exc(-6, chain=False)}"
            faults.setdefault((type(error), own[-1].filename, own[-1].lineno), text)
            outcomes["FAULT"] += 1
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return outcomes, list(faults.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=["onnx", "qnn", "tflite", "pb"])
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=20_000, help="cases for each format")
    options, failed = parser.parse_args(), False
    numbers = range(options.first, options.first + options.count)
    with tempfile.TemporaryDirectory() as name:
        formats = corpus(Path(name), large=True)
        for suffix in options.formats:
            outcomes, faults = fuzz(Path(name, f"case.{suffix}"), numbers, *formats[suffix])
            print(f"\n{suffix}: {dict(outcomes)}", *faults, sep="\n", flush=True)
            failed |= bool(faults)
    return failed


if __name__ == "__main__":
    sys.exit(main())
