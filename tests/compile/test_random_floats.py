"""However a float graph is fused, bound and shared out, it gives one result, near NumPy's."""

import numpy as np
import pytest

import qnn
from qnn.runtime import settings
from tests.compile.test_random_graphs import seeds
from tests.support.random_floats import RandomFloats


def results(model, inputs):
    for arena in model._planner.arenas:
        arena[...] = 0xFF  # NaN, wherever a step reads what none has written
    found = model(*inputs)
    return found if isinstance(found, tuple) else (found,)


@pytest.mark.usefixtures("threaded")
@seeds(24)
def test_any_float_graph_at_any_size(seed, monkeypatch):
    network = RandomFloats(seed)
    model = qnn.Model(network.graph, strict=True)
    others = qnn.supported_isas()
    monkeypatch.setattr(settings, "active", settings.INSTRUCTION_SETS[others[seed % len(others)]])
    for turn, sizes in enumerate([(2, 0, 0), (3, 2, 4), (1, 0, 1), (2, 4, 9)]):
        inputs, model.threads = network.inputs(*sizes), 1 + turn
        try:
            expected = network.reference(*inputs)
        except qnn.ModelError:
            assert turn, "the reference refuses the size that the graph was built for"
            with pytest.raises(qnn.ModelError, match="cannot run on inputs of shape"):
                model(*inputs)
            continue
        fresh = results(qnn.Model(network.graph, threads=1), inputs)
        for y, again, wanted in zip(results(model, inputs), fresh, expected, strict=True):
            np.testing.assert_allclose(y, wanted, 1e-3, 1e-3, strict=True)
            assert y.tobytes() == again.tobytes()
