"""The inputs' `Preprocessing` as JSON, for the header of a .qnn file and the metadata of ONNX."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from qnn.errors import ModelError
from qnn.graph.ir import Preprocessing, TensorInfo

KEY = "qnn.preprocessing"


def describe_preprocessing(inputs: Sequence[TensorInfo]) -> dict[str, Any]:
    """Return the entry for a file, or none if no input has anything to record."""
    records = {info.name: asdict(info.preprocessing) for info in inputs if info.preprocessing}
    return {KEY: records} if records else {}


def with_preprocessing(inputs: list[TensorInfo], entries: Mapping[str, Any]) -> list[TensorInfo]:
    """Give inputs what a file's entries record. `with_pixel_input` checks the values it uses."""
    try:
        found = {name: _parse(**record) for name, record in entries.get(KEY, {}).items()}
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise ModelError(f"the file's {KEY} is damaged: {error}") from error
    return [replace(info, preprocessing=found.get(info.name)) for info in inputs]


def _parse(mean: Any, std: Any, divisor: Any, size: Any, **others: Any) -> Preprocessing:
    mean, std = (tuple(map(float, values)) for values in (mean, std))
    return Preprocessing(mean, std, float(divisor), size=size and tuple(size), **others)
