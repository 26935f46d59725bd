"""PyTorch modules to the Graph, by running them and recording the operators that they call.

`reader` has the stages in order:

    record      `watching` shows the module `sizes` in place of integers, and `recorder` logs calls
    translate   `translation` applies the rules of `layers`, `maths`, `movement` and their siblings
    check       `checking` compares each call's nodes with what PyTorch computed
    declare     `probing` finds the axes worth calling free, and `guards` keeps them right
"""

from qnn.formats.torch_import.reader import graph_from_torch

__all__ = ["graph_from_torch"]
