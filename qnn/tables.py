"""Plain-text tables for reports."""

import re
from collections.abc import Sequence

# Control characters, line breaks, changes of writing direction, and undecoded bytes.
_OBEYED = "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def printable(text: str) -> str:
    """Escape what a name from a file may hold, but a terminal would obey rather than show."""
    return re.sub(_OBEYED, lambda found: ascii(found[0])[1:-1], text)


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> str:
    """Align the first `text_columns` to the left and the others to the right."""
    table = [list(map(printable, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in table
    )
