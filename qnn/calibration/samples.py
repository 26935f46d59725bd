"""The user's samples: checked once, then kept on disk so that memory does not grow with them."""

import importlib.util
import os
import pickle
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from qnn.arrays import Array, ceil_div
from qnn.calibration.running import Feeds, Runner
from qnn.graph.ir import Graph, TensorInfo
from qnn.model.inputs import as_input

Item = TypeVar("Item")

# Small examples stay together up to this many elements, as long as that leaves enough pieces.
_PIECE, _FEWEST_PIECES = 4096, 64
_HELD_OUT_SHARE, _MOST_HELD_OUT = 5, 64


class Sample(NamedTuple):
    """Some examples of one of the user's batches, and where they lie in the temporary file."""

    number: int
    """The batch's place among the user's samples."""
    examples: int
    file: IO[bytes]
    offset: int

    @classmethod
    def store(cls, feeds: Feeds, number: int, file: IO[bytes]) -> "Sample":
        offset = file.seek(0, os.SEEK_END)
        pickle.dump(feeds, file)
        return cls(
            number, min((len(x) for x in feeds.values() if x.ndim > 1), default=1), file, offset
        )

    def read(self) -> Feeds:
        self.file.seek(self.offset)
        feeds: Feeds = pickle.load(self.file)
        return feeds


@contextmanager
def spooled(samples: Iterable[Any], graph: Graph) -> Iterator[list[Sample]]:
    """Read `samples` once, refusing a bad one before any work is done."""
    inputs = graph.inputs
    if isinstance(samples, str | bytes | Mapping) or not (
        isinstance(samples, Iterable) or hasattr(samples, "__getitem__")
    ):
        raise TypeError(
            f"samples is a {type(samples).__name__}; pass a list or a generator of input batches"
        )
    if len(inputs) == 1 and 0 < getattr(samples, "ndim", 0) <= len(inputs[0].shape or ()):
        samples = _batches(samples, inputs[0])
    with tempfile.TemporaryFile(prefix="qnn-") as file:
        stored = []
        for number, sample in enumerate(progress(samples, "Reading samples")):
            pairs = zip(inputs, _by_position(sample, inputs, number), strict=True)
            feeds = {info.name: _checked(value, info, number) for info, value in pairs}
            stored.append(Sample.store(feeds, number, file))
        if not stored:
            raise ValueError("samples is empty; pass at least one batch of typical inputs")
        yield _in_pieces(stored, graph)


def _in_pieces(samples: list[Sample], graph: Graph) -> list[Sample]:
    """Cut batches up, so that neither memory nor the share held out depends on their size."""
    free = [info.name for info in graph.inputs if not isinstance((info.shape or "n")[0], int)]
    most = sum(sample.examples for sample in samples) // _FEWEST_PIECES
    separable, pieces = None, list[Sample]()
    for sample in samples:
        feeds = sample.read()
        count = next((len(feeds[name]) for name in free if feeds[name].ndim > 1), 1)
        batched = [name for name in free if feeds[name].shape[:1] == (count,)]
        size = max(1, min(most, _PIECE * count // sum(x.size for x in feeds.values())))
        if size < count and separable is None:
            separable = _keeps_examples_apart(graph, feeds, batched)
        if size < count and separable:
            cuts = (_cut(feeds, batched, start, size) for start in range(0, count, size))
            pieces += (Sample.store(cut, sample.number, sample.file) for cut in cuts)
        else:
            pieces.append(sample)
    return pieces


def _cut(feeds: Feeds, batched: list[str], start: int, size: int) -> Feeds:
    return feeds | {name: feeds[name][start : start + size] for name in batched}


def _keeps_examples_apart(graph: Graph, feeds: Feeds, batched: list[str]) -> bool:
    """Try whether the first axis counts examples: it may as well count the steps of a sequence."""
    run = Runner(graph, [info.name for info in graph.outputs])
    try:
        both, *singles = (run(_cut(feeds, batched, *span)) for span in ((0, 2), (0, 1), (1, 1)))
        joined = {name: np.concatenate([single[name] for single in singles]) for name in both}
    except ValueError:
        return False
    return all(
        y.shape == joined[name].shape
        and np.allclose(y, joined[name], 1e-3, 1e-4 * np.abs(y[np.isfinite(y)]).max(initial=0))
        for name, y in both.items()
    )


def hold_out(samples: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Return the samples that calibrate and those that judge. Very few samples must do both."""
    count = min(len(samples) // _HELD_OUT_SHARE, _MOST_HELD_OUT)
    # Not every n-th, which could fall in step with samples that take turns.
    chosen = np.random.default_rng(0).permutation(len(samples))[:count].tolist()
    rest = [sample for index, sample in enumerate(samples) if index not in chosen]
    return rest, [samples[index] for index in chosen] or rest


def spread(samples: list[Sample], most: int) -> list[Sample]:
    return samples[:: ceil_div(len(samples), most)]


def _batches(examples: Any, info: TensorInfo) -> Iterator[Any]:
    """Cut one array that holds all the samples into batches of the size that the model takes."""
    if examples.ndim < len(info.shape or ()):
        return iter([examples])  # Checked whole, it gets the advice to add the batch axis.
    first = info.shape[0] if info.shape else None
    size = first if isinstance(first, int) and first else 1
    if len(examples) % size:
        raise ValueError(
            f"samples holds {len(examples)} examples, and the model takes {size} at a time; "
            f"pass a multiple of {size}"
        )
    return (examples[start : start + size] for start in range(0, len(examples), size))


def _by_position(sample: Any, inputs: Sequence[TensorInfo], number: int) -> Collection[Any]:
    names = [info.name for info in inputs]
    if isinstance(sample, Mapping):
        for keys in names, [info.alias or info.name for info in inputs]:
            if set(sample) == set(keys):
                return [sample[key] for key in keys]
        raise ValueError(f"sample {number} has the keys {list(sample)}; the inputs are {names}")
    # PyTorch's DataLoader gives a list where its data set gives a tuple.
    several = isinstance(sample, tuple) or (
        isinstance(sample, list) and any(hasattr(item, "shape") for item in sample)
    )
    values = sample if several else [sample]
    if len(values) != len(names):
        raise ValueError(
            f"sample {number} holds {len(values)} arrays; it needs one for each of the inputs "
            f"{names}, and no labels"
        )
    return list(values)


def _checked(value: Any, info: TensorInfo, number: int) -> Array:
    try:
        x = as_input(value, info)
    except (TypeError, ValueError) as error:
        raise type(error)(f"sample {number}: {error}") from None
    if not x.size:
        raise ValueError(f"sample {number}: input {info.name!r} has the empty shape {x.shape}")
    if not (x < np.inf).all():  # Masks hold -infinity.
        raise ValueError(f"sample {number}: input {info.name!r} holds NaN or +infinity")
    return x


def progress(items: Iterable[Item], title: str) -> Iterable[Item]:
    """Show a bar on a terminal, for those who installed the `progress` extra."""
    if sys.stderr is None or not sys.stderr.isatty() or not importlib.util.find_spec("tqdm"):
        return items
    from tqdm import tqdm

    bar: Iterable[Item] = tqdm(items, title, leave=False)
    return bar
