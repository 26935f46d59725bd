"""Small TFLite files for the tests, and LiteRT to run them."""

from pathlib import Path
from tempfile import TemporaryDirectory

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import qnn

IMAGE = (1, 6, 8, 4)
RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4
SAME, VALID = 0, 1


class TFLiteFile:
    """Tensors are indices into the current subgraph; an array as an operand becomes a constant."""

    def __init__(self):
        self.model = schema.ModelT()
        self.model.version, self.model.operatorCodes = 3, []
        self.model.buffers, self.model.subgraphs = [schema.BufferT()], []
        self.new_subgraph()

    def new_subgraph(self):
        self.graph = graph = schema.SubGraphT()
        graph.tensors, graph.operators, graph.inputs, graph.outputs = [], [], [], []
        self.model.subgraphs.append(graph)

    def tensor(self, shape=(), dtype="float32", scale=None, zero=0, axis=0, **fields):
        tensor = schema.TensorT()
        tensor.name, tensor.shape = f"t{len(self.graph.tensors)}", [abs(size) for size in shape]
        tensor.shapeSignature = list(shape) if -1 in shape else None
        tensor.type = getattr(schema.TensorType, str(dtype).upper())
        if scale is not None:
            tensor.quantization = parameters = schema.QuantizationParametersT()
            parameters.scale, parameters.quantizedDimension = np.ravel(scale).tolist(), axis
            parameters.zeroPoint = [zero] * np.size(scale)
        vars(tensor).update(fields)
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def constant(self, values, *args, shape=None, dtype=None, **fields):
        buffer = schema.BufferT()
        buffer.data = np.frombuffer(values.tobytes(), np.uint8)
        self.model.buffers.append(buffer)
        fields["buffer"] = len(self.model.buffers) - 1
        return self.tensor(shape or values.shape, dtype or values.dtype, *args, **fields)

    def input(self, *args, **fields):
        self.graph.inputs.append(self.tensor(*args, **fields))
        return self.graph.inputs[-1]

    def output(self, *args, **fields):
        self.graph.outputs.append(self.tensor(*args, **fields))
        return self.graph.outputs[-1]

    def op(self, kind, inputs, outputs, options=None, custom=None, **fields):
        code, op = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.version = 2 if kind == "BROADCAST_TO" else 1  # LiteRT has no version 1 of it
        code.customCode = kind if code.builtinCode == schema.BuiltinOperator.CUSTOM else None
        op.opcodeIndex, op.customOptions = len(self.model.operatorCodes), custom and list(custom)
        op.inputs = [x if isinstance(x, int) else self.constant(np.asarray(x)) for x in inputs]
        op.outputs = np.ravel(outputs).tolist()
        if options:
            op.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            op.builtinOptions = getattr(schema, f"{options}OptionsT")()
            assert set(fields) <= set(vars(op.builtinOptions))
            vars(op.builtinOptions).update(fields)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(op)
        return outputs

    def save(self, path):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        path.write_bytes(builder.Output())
        return path


def litert(path, kernels="BUILTIN_WITHOUT_DEFAULT_DELEGATES", keep_tensors=False):
    return Interpreter(
        str(path),
        num_threads=1,
        experimental_op_resolver_type=OpResolverType[kernels],
        experimental_preserve_all_tensors=keep_tensors,
    )


def invoke(interpreter, *inputs):
    details = interpreter.get_input_details()
    for detail, x in zip(details, inputs, strict=True):
        if tuple(detail["shape"]) != x.shape:
            interpreter.resize_tensor_input(detail["index"], x.shape)
    interpreter.allocate_tensors()
    for detail, x in zip(details, inputs, strict=True):
        interpreter.set_tensor(detail["index"], x)
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]


def random_values(shape, dtype="float32", seed=0):
    rng, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    if dtype.kind == "f":
        return rng.standard_normal(shape).astype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    low, high = (-9, 9) if dtype.itemsize > 2 else (np.iinfo(dtype).min + 1, np.iinfo(dtype).max)
    return rng.integers(low, high, shape, dtype, endpoint=True)


def ints(*values):
    return np.array(values, np.int32)


def run(model, *inputs):
    results = model(*inputs)
    return results if isinstance(results, tuple) else (results,)


def assert_agree(ours, theirs, steps=0, atol=2e-5):
    for y, expected in zip(ours, theirs, strict=True):
        assert (y.shape, y.dtype) == (expected.shape, expected.dtype)
        if y.dtype.kind == "f":
            np.testing.assert_allclose(y, expected, rtol=2e-5, atol=atol)
        else:
            np.testing.assert_allclose(y.astype(np.int64), expected, rtol=0, atol=steps)


def check(file, *inputs, carry_state=None, **tolerance):
    """Compare with LiteRT, on random inputs by default, and return qnn's model of the file.

    Where the batch is free, each sample of a batch must also match its own run.
    """
    main, given = file.model.subgraphs[0], bool(inputs)
    with TemporaryDirectory() as folder:
        interpreter = litert(file.save(Path(folder, "draft.tflite")))
        details = enumerate(interpreter.get_input_details())
        inputs = inputs or [random_values(d["shape"], d["dtype"], seed) for seed, d in details]
        expected = invoke(interpreter, *inputs)
        for index, y in zip(main.outputs, expected, strict=True):
            main.tensors[index].shape = y.shape  # as a converter would record it
        model = qnn.load(file.save(Path(folder, "model.tflite")), carry_state=carry_state)
    assert_agree(run(model, *inputs), expected, **tolerance)
    if model.inputs[0].shape[:1] == (None,) and not given:
        others = [random_values(x.shape, x.dtype, 9 + seed) for seed, x in enumerate(inputs)]
        both = run(model, *map(np.concatenate, zip(inputs, others, strict=True)))
        apart = zip(run(model, *inputs), run(model, *others), strict=True)
        assert_agree(both, map(np.concatenate, apart), **tolerance)
    return model
