import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cfxlab.study.trials import compute_hypervolume, find_pareto_front

COSTS = st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=1, max_size=12)


@given(COSTS)
def test_pareto_front_random_costs_matches_brute_force(costs):
    expected = {a for a in costs if not any(b != a and b[0] <= a[0] and b[1] <= a[1] for b in costs)}
    assert [costs[index] for index in find_pareto_front(np.array(costs))] == sorted(expected)


@given(COSTS)
def test_hypervolume_random_costs_matches_brute_force(costs):
    expected = sum(any(a <= x and b <= y for a, b in costs) for x in range(5) for y in range(5))
    assert compute_hypervolume(np.array(costs), np.array([5, 5])) == pytest.approx(expected)
