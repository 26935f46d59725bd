"""Class names, from the files that come with models."""

import ast
import csv
import json
import re
from collections.abc import Iterable
from itertools import zip_longest
from pathlib import Path
from typing import Any

_DELIMITERS = "\t;,"  # the likeliest to be part of a name comes last
# Spreadsheets and data frames write a whole number as 2.0 or 2,00 too.
_NUMBER = re.compile(r"(\d+)(?:[.,]0*)?")
_NUMBERED = re.compile(r"(\d+)(?:\.0*)?(?:(?:\s*[:,;]\s*|\s+)(\S.*)|\s*[:,;]?)")
_TITLE = re.compile(r"(?i)((class|display|label|category)[ _]?)?name|label|class|category")


def read_labels(path: Path, classes: int) -> dict[int, str]:
    """Map class numbers to names. Unless the numbers show gaps, there must be one for each."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 at byte {error.start}: save it as UTF-8") from None
    suffix, bare = path.suffix.lower(), text.strip()
    if suffix == ".json" or (bare[:1] + bare[-1:] in ("{}", "[]") and re.search("[\"']", bare)):
        names = _from_literal(path, bare)
    else:
        try:
            lines = _table_lines(text) if suffix in (".csv", ".tsv") else text.splitlines()
            names = _from_table(path, text) or _from_lines(lines, classes)
        except csv.Error as error:
            raise ValueError(f"{path} cannot be parsed: {error}") from None
    if isinstance(names, dict):
        if wrong := [number for number in names if not 0 <= number < classes]:
            raise ValueError(f"{path} names class {wrong[0]}, but the model has 0 to {classes - 1}")
        if len(names) <= max(names):
            return names
        names = [names[number] for number in sorted(names)]
    if len(names) != classes:
        advice = {
            -1: ": if class 0 is the background, add it",
            1: ": if the first line is a header or a background class, remove it",
        }.get(len(names) - classes, "")
        raise ValueError(f"{path} has {len(names)} labels, but the model has {classes}{advice}")
    return dict(enumerate(names))


def _from_literal(path: Path, text: str) -> list[str] | dict[int, str]:
    def name(entry: Any) -> str:
        parts = entry if isinstance(entry, list | tuple) else [entry]
        return " ".join(word for part in parts if part is not None for word in str(part).split())

    try:
        data = json.loads(text) if path.suffix.lower() == ".json" else ast.literal_eval(text)
    except (ValueError, SyntaxError) as error:
        raise ValueError(f"{path} cannot be parsed: {error}") from None
    if isinstance(data, dict):
        data = data.get("id2label", data)  # a Hugging Face config.json
    if isinstance(data, list) and not any(isinstance(entry, dict) for entry in data):
        return [name(entry) for entry in data]
    if isinstance(data, dict) and data:
        pairs = list(data.items())
        if all(type(number) in (int, float) for number in data.values()):  # PyTorch's class_to_idx
            pairs = [(number, key) for key, number in pairs]
        numbers = [_NUMBER.fullmatch(str(number)) for number, _ in pairs]
        names = {int(n[1]): name(entry) for n, (_, entry) in zip(numbers, pairs, strict=True) if n}
        if len(names) == len(pairs):
            return names
    raise ValueError(f"{path} must hold a list of names, or a map between numbers and names")


def _from_table(path: Path, text: str) -> dict[int, str] | None:
    """Read rows that each have a class number in the same column, below any title and header."""
    for delimiter in _DELIMITERS:
        columns = list(zip_longest(*_rows(text, delimiter), fillvalue=""))
        numbers = [_class_numbers(map(_NUMBER.fullmatch, column)) for column in columns]
        if not (found := list(filter(None, numbers))):
            continue
        if any(other != found[0] for other in found):
            raise ValueError(f"{path} has several columns of class numbers that differ: keep one")
        others = [column for column, each in zip(columns, numbers, strict=True) if not each]
        titled = [c for c in others if any(map(_TITLE.fullmatch, c[: min(found[0])]))]
        names = {n: _joined(c[row] for c in titled or others) for row, n in found[0].items()}
        if any(names.values()):
            return names
        if titled:
            raise ValueError(f"{path} has class numbers, but its column of names is empty")
        if len(found) > 1:  # As for handwritten digits, the numbers are the names too.
            return {number: str(number) for number in names}
    return None


def _rows(text: str, delimiter: str) -> list[list[str]]:
    rows = csv.reader(text.splitlines(keepends=True), delimiter=delimiter, skipinitialspace=True)
    return list(filter(any, ([" ".join(cell.split()) for cell in row] for row in rows)))


def _joined(cells: Iterable[str]) -> str:
    return ", ".join(filter(None, cells))


def _table_lines(text: str) -> list[str]:
    """Join the cells of each row, in a table that has no column of class numbers."""
    delimiter = max(_DELIMITERS, key=lambda mark: sum(len(row) > 1 for row in _rows(text, mark)))
    return list(map(_joined, _rows(text, delimiter)))


def _from_lines(lines: list[str], classes: int) -> list[str] | dict[int, str]:
    lines = [" ".join(words) for words in map(str.split, lines) if words]
    matches = list(map(_NUMBERED.fullmatch, lines))
    names = [(match and match[2]) or "" for match in matches]
    numbered = {number: names[row] for row, number in _class_numbers(matches).items()}
    if not any(numbered.values()):
        return lines
    # "0 degrees", "90 degrees" and so on are names too, if there is one for each class.
    return lines if len(numbered) == len(lines) == classes <= max(numbered) else numbered


def _class_numbers(matches: Iterable[re.Match[str] | None]) -> dict[int, int]:
    """Map rows to their numbers, if each row below the header has one of its own."""
    rows = list(matches)
    numbers = {row: int(match[1]) for row, match in enumerate(rows) if match}
    start, distinct = min(numbers, default=0), set(numbers.values())
    # Names may start with a number, as "30 km/h" does, so only numbers from 0 count as classes.
    return numbers if len(distinct) == len(rows) - start > start and 0 in distinct else {}
