"""A replay of planning gives what planning itself would, or says that it cannot."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qnn.runtime.link import Template
from qnn.runtime.memory import aligned_memory
from qnn.runtime.schedule import Schedule
from qnn.runtime.sizes import clamp, derive_sizes, least, most


def planned(formula, length):
    """Return a function from other lengths to the formula's replay, or None if a guard fails."""
    schedule = Schedule((np.zeros(length, np.uint8),))
    value = formula(schedule.input(free=[0]).shape[0])
    template = Template(schedule)

    def replay(length):
        arrays = (np.zeros(length, np.uint8),)
        fits = template.bind(arrays, [], aligned_memory, False)
        return template.resolve(arrays, value) if fits else None

    return replay


@pytest.mark.parametrize(
    "formula",
    [
        lambda n: (n + 2 - 5) // 2 + 1,
        lambda n: -(-n // 8) * 8,
        lambda n: (3 - n) % 7 + 100 % n,
        lambda n: abs(50 - n) / 4,
        lambda n: clamp(n * n, 9, 400) + least(n, 20) - most(n, 30),
        lambda n: (n > 10) * n + (n == 7),
        lambda n: derive_sizes(lambda plain: divmod(plain, 3), n)[1],
    ],
)
@given(st.integers(2, 99), st.integers(0, 99))
def test_arithmetic_serves_every_length(formula, first, second):
    assert planned(formula, first)(second + 1) == formula(second + 1)


def test_a_branch_serves_the_lengths_that_take_the_same_way():
    replay = planned(lambda n: n * 2 if n < 10 else n, 5)
    assert [replay(n) for n in (3, 9, 10, 50)] == [6, 18, None, None]


@pytest.mark.parametrize("plain", [int, float, hash, lambda n: len(range(n))])
def test_a_plain_number_serves_one_length(plain):
    replay = planned(plain, 5)
    assert [replay(n) for n in (4, 5, 6)] == [None, 5, None]


def test_a_size_cannot_outlive_its_planning():
    kept = []
    planned(kept.append, 5)
    with pytest.raises(RuntimeError, match="after the end of the planning"):
        kept[0] + 1
