"""What a command hands back, how that is printed, and how a command speaks on standard error."""

import json
import math
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from qnn.tables import printable


@dataclass(frozen=True)
class Result:
    text: str
    """For standard output, with its names made `printable`; or for standard error, if it failed."""
    data: Any
    """The same facts for --json."""
    failed: bool = False


Results = Result | Iterator[Result]


def show(results: Results, as_json: bool) -> bool:
    """Print results as they come, and return whether none failed.

    In JSON, several make a list, which is closed whatever ends them.
    """
    if isinstance(results, Result):
        _write((_json(results) if as_json else results.text) + "\n")
        return True
    succeeded, is_open = True, False
    try:
        for result in results:
            if result.failed:
                succeeded = False
                tell(f"error: {result.text}")
            if as_json:
                text = (",\n" if is_open else "[\n") + textwrap.indent(_json(result), "  ")
                is_open = True
                _write(text)
            elif not result.failed:
                _write(result.text + "\n")
    finally:
        if is_open:
            _write("\n]\n")
    return succeeded


def _json(result: Result) -> str:
    return json.dumps(result.data, indent=2, allow_nan=False)


def _write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def tell(message: str) -> None:
    print("qnn:", *(printable(line.strip()) for line in message.splitlines()), file=sys.stderr)


def describe_error(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error) or type(error).__name__


def json_number(value: float) -> float | None:
    """JSON has no NaN and no infinity."""
    return float(value) if math.isfinite(value) else None
