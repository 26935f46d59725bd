"""The Python side of the extension: views of buffers, and the schedule of steps."""

import os

# libgomp reads its wait policy once, as it loads. Its default spins for milliseconds after each
# call, which costs a camera pipeline a whole core; this count bridges only back-to-back calls.
_choose_policy = "GOMP_SPINCOUNT" not in os.environ and "OMP_WAIT_POLICY" not in os.environ
if _choose_policy:
    os.environ["GOMP_SPINCOUNT"] = "10000"
try:
    import qnn._kernels as native
except ModuleNotFoundError as error:
    raise ImportError(
        f"the qnn in {os.path.dirname(os.path.dirname(__file__))} is not compiled: start Python "
        "outside the clone to use an installed qnn, or run `pip install -e .` in it"
    ) from error
finally:
    if _choose_policy:
        del os.environ["GOMP_SPINCOUNT"]

__all__ = ["native"]
