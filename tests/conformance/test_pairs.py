"""Habits two at a time. How they meet is a matter of capture, so the pairs take the two reducers in turn."""

import itertools

import pytest

from tests.conformance import loops
from tests.conformance.oracle import check

PAIRS = [pair for groups in itertools.combinations(loops.HABITS, 2) for pair in itertools.product(*groups)]
POSSIBLE = [pair for pair in PAIRS if loops.possible(set(pair))]


@pytest.mark.parametrize("habits", POSSIBLE, ids="+".join)
@pytest.mark.slow
@pytest.mark.sampled
def test_pair(habits, tmp_path, monkeypatch):
    monkeypatch.setenv("TRACKDIAG_REDUCER", ("fused", "plain")[POSSIBLE.index(habits) % 2])
    check(loops.with_habits(*habits), tmp_path)
