"""From a module to a Graph: record a run, translate it, check it, and keep its guards."""

import warnings
from collections.abc import Sequence
from typing import Any

from qnn.errors import ModelError
from qnn.formats.torch_import import (  # noqa: F401 (they register)
    attention,
    conversions,
    indexing,
    layers,
    maths,
    movement,
    recurrent,
    resampling,
)
from qnn.formats.torch_import.arguments import subject_of
from qnn.formats.torch_import.calls import Trace, Value
from qnn.formats.torch_import.checking import check_calls, check_outputs
from qnn.formats.torch_import.guards import add_guards
from qnn.formats.torch_import.modules import Snapshot, Subject, set_eval
from qnn.formats.torch_import.probing import Freedom, find_freedom, first_difference, other_values
from qnn.formats.torch_import.sizes import Expression
from qnn.formats.torch_import.stand_ins import Places, places_in
from qnn.formats.torch_import.translation import RULES, TorchBuilder, follows_from_sizes
from qnn.formats.torch_import.watching import record
from qnn.graph.ir import Graph, TensorInfo


def graph_from_torch(module: Any, example: Any = None) -> Graph:
    """Return what a module does in eval mode, and leave the module as it was."""
    subject = subject_of(module, example)
    original = Snapshot(subject.module)
    try:
        set_eval(subject.module)
        return _Import(subject).graph()
    finally:
        original.restore()


class _Import:
    def __init__(self, subject: Subject) -> None:
        self.subject, self.fresh = subject, Snapshot(subject.module)
        self.places: Places | None = None

    def graph(self) -> Graph:
        example, expected = self.subject.example, self._steady_outputs()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they would be repeats, or not about the user's inputs
            others = self._other_inputs()
            trace = self._freest_trace(others, expected)
            b = self._translate(trace)
            again = self._translate(self._record(others, after=example, like=trace))
            if place := first_difference(b, again):
                raise ModelError(
                    f"the module does something else on other values, first at {place}: it is "
                    "random, keeps state, or computes outside PyTorch, and qnn cannot record that"
                )
            check_outputs(trace, expected)
            check_calls(b)
            return _finish(b, self.subject.names, self._freedom(b))

    def _steady_outputs(self) -> dict[str, Any]:
        """A first call may fill caches, but a second with the same input must change nothing."""
        outputs = self.subject.run(self.subject.example)
        state = Snapshot(self.subject.module)
        self.subject.run(self.subject.example)
        if name := state.changed():
            raise ModelError(
                f"the module keeps state: each call changes {name!r}; make that an input and an "
                "output of the module"
            )
        return outputs

    def _other_inputs(self) -> list[Any]:
        others = [other_values(x, x.shape) for x in self.subject.example]
        try:
            self.subject.run(others)
        except Exception:  # a module may refuse an input in any way that it likes
            return [x.flip(list(range(x.ndim))) for x in self.subject.example]
        return others

    def _freest_trace(self, others: Sequence[Any], expected: dict[str, Any]) -> Trace:
        """Record the example with sizes, and with each stand-in that helps and does no harm."""

        def attempt(places: Places) -> Trace | None:
            before, self.places = self.places, places
            try:
                check_outputs(trace := self._record(self.subject.example, after=others), expected)
            except Exception:  # the module can tell them from the real things
                self.places = before
                return None
            return trace

        if not (trace := attempt({})):
            return self._record(self.subject.example, after=others)
        places: Places = {}
        for types in (True, False):
            while (more := places_in(trace.guards, types)).keys() - places.keys():
                if not (freer := attempt(places | more)):
                    break
                trace, places = freer, places | more
        return trace

    def _record(
        self, inputs: Sequence[Any], after: Sequence[Any], like: Trace | None = None
    ) -> Trace:
        """Whatever the module keeps of the input before, shows as a constant that differs."""
        self.fresh.restore()
        self.subject.run(after)
        return record(self.subject, inputs, RULES, self.places, like)

    def _translate(self, trace: Trace) -> TorchBuilder:
        calls = [call for call in trace.calls if not follows_from_sizes(call)]
        if any("fake_quantize" in call.op or "_obs_fq_" in call.op for call in calls):
            raise ModelError(
                "the module only simulates quantization: pass it through convert_pt2e, or "
                "torch.ao.quantization's convert or convert_fx first"
            )
        RULES.refuse_others((call.op, call.name) for call in calls)
        b = TorchBuilder(trace, self.subject.names)
        for name, y in b.outputs.items():
            if not isinstance(y, Value) or y.number not in b.names:
                raise ModelError(
                    f"{name!r} is a constant, or a side result such as pooling indices"
                )
        return b

    def _freedom(self, b: TorchBuilder) -> Freedom:
        subject, warm = self.subject, Snapshot(self.subject.module, tensors=False)
        if subject.free is not None:
            return Freedom(*subject.free)

        def convert(inputs: Sequence[Any]) -> TorchBuilder:
            warm.restore()
            return self._translate(record(subject, inputs, RULES, self.places, b.trace))

        return find_freedom(convert, subject.example, b)


def _finish(b: TorchBuilder, names: Sequence[str], freedom: Freedom) -> Graph:
    def describe(name: str, x: Value, index: int, free: set[tuple[int, int]]) -> TensorInfo:
        shape = tuple(None if (index, i) in free else n for i, n in enumerate(x.example_shape))
        return TensorInfo(name, shape, x.dtype, x.scale, x.zero_point)

    def can_change(leaf: Expression) -> bool:
        is_input = leaf.op == "size" and leaf.args[0] < len(names)
        return leaf.args in freedom.inputs if is_input else bool(freedom.inputs)

    graph, trace = b.graph, b.trace
    inputs = enumerate(zip(names, trace.inputs, strict=True))
    graph.inputs = [describe(*pair, i, freedom.inputs) for i, pair in inputs]
    graph.outputs = [
        describe(*pair, i, freedom.outputs) for i, pair in enumerate(b.outputs.items())
    ]
    guards = {c: guard for c, guard in trace.guards.items() if any(map(can_change, c.leaves()))}
    zero = add_guards(b, guards, freedom.flips)
    for name, y in b.outputs.items():
        result = b.raw(y)
        if zero:  # an output has to need the guards, or they would be dropped
            with b.translating("an output", name):
                shape = b.add("Add", b.add("Shape", result), zero)
                result, zero = b.add("Reshape", result, shape, allowzero=1), ""
        b.write("Identity", [result], [name], f"{name}/Identity")
    return graph
