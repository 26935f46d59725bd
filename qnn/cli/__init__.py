"""The `qnn` command: results on standard output, and each error as one line on standard error."""

import os
import sys
import warnings
from collections.abc import Sequence

from qnn.cli.arguments import make_parser
from qnn.cli.result import describe_error, show, tell


def main(argv: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: tell(f"warning: {message}")
            return 0 if show(options.command(options), options.json) else 1
    except BrokenPipeError:  # `qnn run ... | head`; Python must not try to flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, ValueError, TypeError, ImportError, MemoryError) as error:
        tell(f"error: {describe_error(error)}")
        return 1
    except KeyboardInterrupt:
        return 130
