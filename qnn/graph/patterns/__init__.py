"""Find the layers that exporters spell in small operators, by what they compute.

No pattern passes a QuantizeLinear or a DequantizeLinear, so integer results keep their bytes.
"""

from collections.abc import Callable

from qnn.graph.patterns import attention, formulas, groups, one_hot, products
from qnn.graph.patterns.finder import Finder

PASSES: tuple[tuple[Callable[[Finder], None], ...], ...] = (
    (Finder.skip_casts, products.find),
    (formulas.find, groups.find, one_hot.find, attention.find),
    (attention.skip_rejoined_heads,),
)
"""The searches that can share one look at a graph. It is simplified after each group."""

__all__ = ["PASSES", "Finder"]
