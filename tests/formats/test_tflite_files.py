"""What a TFLite file says around its operators: codes, free axes, signatures, packed weights."""

import pickle

import numpy as np
import pytest
from flatbuffers import flexbuffers

import qnn
from tests.support.tflite_files import (
    TFLiteFile,
    assert_agree,
    check,
    ints,
    invoke,
    litert,
    random_values,
    run,
    schema,
)


@pytest.mark.parametrize("unset", ["deprecatedBuiltinCode", "builtinCode"])
def test_an_operators_code_may_be_in_either_field(unset):
    file = TFLiteFile()
    file.op("MUL", [file.input((3,)), file.input((3,))], file.output(), "Mul")
    setattr(file.model.operatorCodes[0], unset, 0)
    check(file)


def first_row(file, x):
    return file.op("SLICE", [x, ints(0, 0), ints(1, 2)], file.output((1, 2)))


def later_rows(file, x):
    inputs = [x, ints(1, 0), ints(0, 0), ints(1, 1)]
    return file.op("STRIDED_SLICE", inputs, file.output((-1, 2)), "StridedSlice", endMask=3)


def one_sequence(file, x):
    return file.op("RESHAPE", [x, ints(1, -1, 2)], file.output((1, -1, 2)))


@pytest.mark.parametrize("operator", [first_row, later_rows, one_sequence])
def test_a_first_axis_that_is_declared_free_is_not_a_batch(tmp_path, operator):
    file, x = TFLiteFile(), random_values((3, 2))
    operator(file, file.input((-1, 2)))
    path = file.save(tmp_path / "model.tflite")
    assert_agree(run(qnn.load(path), x), invoke(litert(path), x))


def signature(key, subgraph, inputs, outputs):
    def pairs(names):
        return [schema.TensorMapT(name=name, tensorIndex=index) for name, index in names.items()]

    return schema.SignatureDefT(pairs(inputs), pairs(outputs), key, subgraph)


@pytest.fixture
def signed(tmp_path):
    file = TFLiteFile()
    a, b, y, z = file.input((2,)), file.input((2,)), file.output((2,)), file.output((2,))
    file.op("SUB", [a, b], y, "Sub")
    file.op("NEG", [a], z)
    file.model.signatureDefs = [signature("serve", 0, {"b": b, "a": a}, {"neg": z, "sub": y})]
    for index, kind in enumerate(["ABS", "MATRIX_DIAG"], 1):
        file.new_subgraph()
        file.op(kind, [file.input((2,))], file.output((2,)))
        file.model.signatureDefs.append(signature(kind.lower(), index, {"x": 0}, {"y": 1}))
    return file.save(tmp_path / "model.tflite")


def test_inputs_and_outputs_have_their_signatures_names_too(signed, tmp_path):
    a, b = np.float32([[5, 7], [1, 2]])
    model = qnn.load(signed)
    model.save(tmp_path / "model.qnn")
    for each in (model, qnn.load(tmp_path / "model.qnn"), pickle.loads(pickle.dumps(model))):
        assert [info.alias for info in each.inputs + each.outputs] == ["a", "b", "sub", "neg"]
        by_alias, by_name = each.run({"b": b, "a": a}), each.run({"t0": a, "t1": b})
        assert (list(by_alias), list(by_name)) == (["sub", "neg"], ["t2", "t3"])
        for results in (by_alias, by_name):
            assert results["sub"].tolist() == results.get("t2").tolist() == [4, 5]
            assert "neg" in results and "other" not in results
    with pytest.raises(ValueError, match=r"\['t0', 't1'\], or \['a', 'b'\] by its signature"):
        model.run({"a": a})


def test_another_signature(signed, tmp_path):
    model = qnn.load(signed, signature="abs")
    assert model.run({"x": [-1.0, 2.0]})["y"].tolist() == [1, 2]
    with pytest.raises(qnn.ModelError, match="MATRIX_DIAG"):
        qnn.load(signed, signature="matrix_diag")
    with pytest.raises(qnn.ModelError, match=r"no signature 'train': it has \['serve', 'abs'"):
        qnn.load(signed, signature="train")
    model.save(tmp_path / "model.qnn")
    with pytest.raises(ValueError, match=r"signature is for \.tflite files"):
        qnn.load(tmp_path / "model.qnn", signature="abs")


def in_blocks(file, dtype, shape=(6, 64)):
    count = np.prod(shape) * int(dtype[-1]) // 8
    weights = file.constant(random_values((count,), "uint8"), shape=shape, dtype=dtype)
    scales = file.constant(np.abs(random_values((shape[0], shape[1] // 32), "float16")) / 8)
    details = schema.BlockwiseQuantizationT(scales=scales, zeroPoints=-1, blockSize=32)
    file.graph.tensors[weights].quantization = schema.QuantizationParametersT(
        detailsType=schema.QuantizationDetails.BlockwiseQuantization, details=details
    )
    return weights


@pytest.mark.parametrize("dtype", ["int4", "int2"])
def test_embedding_with_a_scale_for_each_block(dtype):
    file = TFLiteFile()
    file.op("EMBEDDING_LOOKUP", [file.input((3,), "int32"), in_blocks(file, dtype)], file.output())
    check(file, ints(5, 0, 2))


def test_layer_with_a_scale_for_each_block():
    file, x = TFLiteFile(), random_values((2, 64), "int8").astype(np.float32)
    x[:, :2] = -128, 127  # LiteRT then quantizes the rows without error
    inputs = [file.input(x.shape), in_blocks(file, "int4"), random_values((6,))]
    file.op("FULLY_CONNECTED", inputs, file.output(), "FullyConnected")
    check(file, x, atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: setattr(t.quantization, "detailsType", 1), "custom or multi-axis"),
        (lambda t: setattr(t, "externalBuffer", 1), "values in another file"),
        (lambda t: setattr(t, "type", schema.TensorType.FLOAT8_E5M2), "FLOAT8_E5M2"),
    ],
)
def test_valid_weights_that_qnn_cannot_read_are_not_called_damaged(tmp_path, change, message):
    file = TFLiteFile()
    weights = in_blocks(file, "int4")
    file.op("FULLY_CONNECTED", [file.input((1, 64)), weights, -1], file.output(), "FullyConnected")
    change(file.graph.tensors[weights])
    with pytest.raises(qnn.ModelError, match=f"unsupported type .*{message}") as caught:
        qnn.load(file.save(tmp_path / "model.tflite"))
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize("size", [4, 256])
def test_hadamard_rotation(size):
    file, shape = TFLiteFile(), (2, 3, 512)
    options = flexbuffers.Dumps({"hadamard_size": size, "random_binary_vector": [1] * 5000})
    file.op("aeq.hadamard_rotation", [file.input(shape)], file.output(shape), custom=options)
    check(file)


def test_custom_options_after_the_flatbuffer(tmp_path):
    file, x = TFLiteFile(), random_values((16, 1))
    options = flexbuffers.Dumps({"window_size": 8, "stride": 4, "magnitude_squared": True})
    file.op("AudioSpectrogram", [file.input(x.shape)], file.output((1, 3, 5)))
    vars(file.graph.operators[0]).update(
        largeCustomOptionsOffset=1024, largeCustomOptionsSize=len(options)
    )
    path = file.save(tmp_path / "model.tflite")
    path.write_bytes(path.read_bytes().ljust(1024, b"\0") + options)
    assert_agree(run(qnn.load(path), x), invoke(litert(path), x))
