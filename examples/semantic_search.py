"""Search a folder of text files by meaning, with an int8 MiniLM.

    pip install ".[onnx]" huggingface_hub "tokenizers<1"
    python examples/semantic_search.py notes/ "how do I get to the islands?"

Without a query, it reads one from each line of standard input. It prints the files that fit best,
each with the cosine, the line and the start of its best passage. Nothing is written to disk but the
hub's cache of the model, all-MiniLM-L6-v2 (Apache-2.0, English).
"""

import argparse
import codecs
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hub
import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer

import qnn

REPOSITORY, FILES = "Xenova/all-MiniLM-L6-v2", ("onnx/model.onnx", "tokenizer.json")
TOKENS, OVERLAP, BATCH = 128, 32, 16
# The mark of UTF-32 begins with that of UTF-16.
MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}


class Passage(NamedTuple):
    path: Path
    line: int
    text: str
    tokens: list[int]


def encoding_of(start: bytes) -> str:
    for encoding, marks in MARKS.items():
        if start.startswith(marks):
            return encoding
    for encoding, high_bytes in ("utf-16-le", start[1::2]), ("utf-16-be", start[::2]):
        if high_bytes.count(0) > len(high_bytes) / 2:  # as for Latin letters
            return encoding
    return "utf-8"


def read_text(path: Path) -> str:
    """Raise ValueError for a binary file, of which only the start is read."""
    with path.open("rb") as file:
        start = file.read(4096)
    encoding = encoding_of(start)
    if re.search(r"[\0-\6]|\A%PDF-", start.decode(encoding, "ignore")):
        raise ValueError("it is not text")
    text = path.read_text(encoding, "replace")
    damaged = text.count("\N{REPLACEMENT CHARACTER}")
    if encoding == "utf-8" and damaged > len(re.findall(r"[^\0-\x7f]", text)) / 2:
        return path.read_text("cp1252", "replace")  # what Windows calls ANSI
    return text


def texts_in(folder: Path) -> Iterator[tuple[Path, str]]:
    """Go through subfolders too, but past hidden ones and hidden files."""
    for parent, folders, names in os.walk(folder, onerror=lambda e: skip(e.filename, e)):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            try:
                if not path.is_file():
                    raise ValueError("it is no regular file")
                yield path, read_text(path)
            except (OSError, ValueError) as error:
                skip(path, error)


def skip(path: Path, error: Exception) -> None:
    print(printable(f"skipped {path}: {getattr(error, 'strerror', error)}"), file=sys.stderr)


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text)


class Encoder:
    def __init__(self, model: Path, tokenizer: Path) -> None:
        self.model = qnn.quantize_model(model)
        self.tokenizer = Tokenizer.from_file(str(tokenizer))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(TOKENS, stride=OVERLAP)

    def passages(self, path: Path, text: str) -> Iterator[Passage]:
        """Yield each paragraph, and a long one in pieces that overlap."""
        line, counted = 1, 0
        for paragraph in re.finditer(r"\S.*(?:\n[^\S\n]*\S.*)*", text):
            first: Encoding = self.tokenizer.encode(paragraph[0])
            for piece in (first, *first.overflowing):
                if spans := [span for span in piece.offsets if span[1]]:  # not [CLS] and [SEP]
                    start, end = paragraph.start() + spans[0][0], paragraph.start() + spans[-1][1]
                    line, counted = line + text.count("\n", counted, start), start
                    yield Passage(path, line, " ".join(text[start:end].split()), piece.ids)

    def embed(self, texts: Sequence[list[int]]) -> NDArray[np.float32]:
        """Return a unit vector for each list of tokens. Its batch changes none of its bytes."""
        vectors = {}
        order = sorted(range(len(texts)), key=lambda index: len(texts[index]))  # pads least
        for batch in (order[start : start + BATCH] for start in range(0, len(order), BATCH)):
            lengths = np.array([len(texts[index]) for index in batch])
            mask = np.arange(lengths.max()) < lengths[:, None]
            ids = np.zeros(mask.shape, np.int64)
            ids[mask] = np.concatenate([texts[index] for index in batch])
            feed = {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
            states = self.model.run(feed | {"token_type_ids": 0 * ids})["last_hidden_state"]
            for index, state, length in zip(batch, states, lengths, strict=True):
                vectors[index] = state[:length].mean(0)
        means: NDArray[np.float32] = np.stack([vectors[index] for index in range(len(texts))])
        means /= np.linalg.norm(means, axis=1, keepdims=True)
        return means


def show_best(passages: list[Passage], cosines: NDArray[np.float32], count: int) -> None:
    best: dict[Path, str] = {}
    for index in np.argsort(-cosines, kind="stable"):
        path, line, text, _ = passages[index]
        best.setdefault(path, f"{cosines[index]:.3f}  {path}:{line}  {text[:100]}")
        if len(best) == count:
            break
    print(*map(printable, best.values()), sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Search a folder of text files by meaning.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("query", nargs="*", help="default: each line of standard input")
    parser.add_argument("--top", type=int, default=5, help="how many files to show (default: 5)")
    parser.add_argument("--model", type=Path, help=f"a folder with {' and '.join(FILES)}")
    options = parser.parse_intermixed_args()
    if options.top < 1:
        parser.error("--top must be at least 1")
    if not options.folder.is_dir():
        parser.error(f"{options.folder} is not a folder")
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        paths = [
            options.model / name if options.model else Path(hub.hf_hub_download(REPOSITORY, name))
            for name in FILES
        ]
        for path in paths:
            path.stat()
    except OSError as error:
        sys.exit(f"cannot get the model: {error}\n--model names a local copy of {REPOSITORY}")
    encoder = Encoder(*paths)
    passages = [each for file in texts_in(options.folder) for each in encoder.passages(*file)]
    if not passages:
        sys.exit(f"{options.folder} holds no text")
    vectors = encoder.embed([passage.tokens for passage in passages])
    for query in filter(str.strip, [" ".join(options.query)] if options.query else sys.stdin):
        (wanted,) = encoder.embed([encoder.tokenizer.encode(query).ids])
        show_best(passages, vectors @ wanted, options.top)


if __name__ == "__main__":
    main()
