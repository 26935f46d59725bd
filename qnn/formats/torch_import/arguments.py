"""From what the user passes to `from_torch` to a Subject."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qnn.formats.torch_import.calls import numbered
from qnn.formats.torch_import.modules import Subject, pytree
from qnn.formats.torch_import.sizes import torch


def subject_of(module: Any, example: Any) -> Subject:
    if isinstance(module, torch.export.ExportedProgram):
        return _program(module, example)
    if not callable(module):
        raise TypeError(
            f"module must be a torch.nn.Module, not {type(module).__name__}: load a state dict "
            "into its module, or a TorchScript file with torch.jit.load"
        )
    if example is None:
        raise TypeError("example is missing; only a program of torch.export brings its own")
    module = getattr(module, "_orig_mod", module)  # what torch.compile wrapped
    owner, tensors = getattr(module, "__self__", module), _tensors(example)
    if isinstance(example, Mapping):
        names = list(example)
        return Subject(
            owner, lambda xs: module(**dict(zip(names, xs, strict=True))), tensors, names
        )
    return Subject(owner, lambda xs: module(*xs), tensors, numbered("input", len(tensors)))


def _program(program: Any, example: Any) -> Subject:
    """The program's module checks the conditions that export found, and so makes them guards."""
    nodes = {node.name: node for node in program.graph.nodes}
    arguments = [
        spec.arg for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"
    ]
    declared = [nodes[x.name].meta["val"] if x.name in nodes else x.value for x in arguments]
    places = [index for index, x in enumerate(declared) if isinstance(x, torch.Tensor)]
    names, structure = [arguments[index].name for index in places], program.call_spec.in_spec
    if program.example_inputs is not None:
        args, kwargs = program.example_inputs
        _, keywords = pytree.tree_unflatten(declared, structure)  # in the program's order
        flat = pytree.tree_leaves((args, {key: kwargs[key] for key in keywords}))
    elif example is None:
        raise TypeError("this program holds no example; pass one")
    else:
        flat = list(declared)

    def arguments_with(tensors: Sequence[Any]) -> Any:
        given = dict(zip(places, tensors, strict=True))
        return pytree.tree_unflatten([given.get(*pair) for pair in enumerate(flat)], structure)

    if isinstance(example, Mapping) and set(example) == set(names):
        example = [example[name] for name in names]
    tensors = _tensors([flat[index] for index in places] if example is None else example)
    if len(tensors) != len(names):
        raise ValueError(f"example has {len(tensors)} tensor(s), but the program takes {names}")
    if program.example_inputs is None:  # without them its module would check nothing
        program = copy.copy(program)
        program.example_inputs = arguments_with(tensors)
    module = program.module()

    def call(tensors: Sequence[Any]) -> Any:
        args, kwargs = arguments_with(tensors)
        return module(*args, **kwargs)

    results = [nodes.get(name) for name in program.graph_signature.user_outputs]
    ends = [declared[index] for index in places], [y.meta["val"] for y in results if y]
    return Subject(module, call, tensors, names, (_dynamic(ends[0]), _dynamic(ends[1])))


def _dynamic(tensors: Sequence[Any]) -> set[tuple[int, int]]:
    return {
        (index, axis)
        for index, x in enumerate(tensors)
        for axis, size in enumerate(getattr(x, "shape", ()))
        if isinstance(size, torch.SymInt) and not size.node.expr.is_number
    }


def _tensors(example: Any) -> list[Any]:
    example = list(example.values()) if isinstance(example, Mapping) else example
    tensors = [_as_tensor(x) for x in (example if isinstance(example, tuple | list) else [example])]
    if not tensors:
        raise ValueError("example is empty; pass one tensor for each of the module's inputs")
    return tensors


def _as_tensor(example: Any) -> Any:
    if isinstance(example, np.ndarray):
        example = torch.from_numpy(example.astype(example.dtype.name, order="C"))
    if not isinstance(example, torch.Tensor):
        raise TypeError(
            "example must be a tensor, an array, or a tuple or dict of them, not "
            + type(example).__name__
        )
    if example.device.type != "cpu" or not example.numel():
        raise ValueError(f"example is {example.shape} on {example.device}; qnn needs CPU values")
    if example.is_quantized and example.qscheme() != torch.per_tensor_affine:
        raise ValueError(f"example is quantized as {example.qscheme()}; qnn needs one scale")
    return example.detach().as_subclass(torch.Tensor)
