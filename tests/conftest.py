import sys

import pytest
from hypothesis import HealthCheck
from hypothesis import settings as trials

import qnn
from qnn.runtime import link, memory, schedule, settings
from tests.support.processes import SANITIZED
from tests.support.vnni_emulation import emulate, emulated_isas

# `pytest --hypothesis-profile=thorough` tries many more examples, and new ones each time.
trials.register_profile(
    "seeded",
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
trials.register_profile(
    "thorough", trials.get_profile("seeded"), max_examples=600, derandomize=False
)
trials.register_profile(
    "brief", trials.get_profile("seeded"), max_examples=10
)  # where tests are slow
trials.load_profile("seeded")

if SANITIZED:
    memory.SMALLEST_BLOCK = sys.maxsize  # AddressSanitizer knows the ends of malloc's blocks only


@pytest.fixture(params=qnn.supported_isas() + ([] if SANITIZED else emulated_isas()))
def isa(request, monkeypatch):
    """Run a test once for each instruction set. Operators keep the one they were created under."""
    if request.param not in qnn.supported_isas():
        emulate(request.param)
    monkeypatch.setattr(settings, "active", settings.INSTRUCTION_SETS[request.param])
    return request.param


@pytest.fixture
def threaded(monkeypatch):
    """Share even the smallest step among as many threads as the test sets."""
    monkeypatch.setattr(link, "CYCLES_PER_TEAM", 0)
    monkeypatch.setattr(link, "CYCLES_PER_THREAD", 1e-3)
    yield
    qnn.set_num_threads(None)


@pytest.fixture
def planned_kernels(monkeypatch):
    """A list that receives the name of each kernel that is planned."""
    names, emit = [], schedule.Schedule.emit

    def recording(self, step, kernel, *operands, **details):
        names.append(kernel)
        emit(self, step, kernel, *operands, **details)

    monkeypatch.setattr(schedule.Schedule, "emit", recording)
    return names
