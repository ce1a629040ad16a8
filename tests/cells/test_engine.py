"""Neither the number of concurrent searches nor the base cache changes a result."""

from unittest import mock

import numpy as np
import torch
from torch import nn

from cfxlab.cells.greedy import Greedy
from cfxlab.cells.query import Ask, Level, Outcome, Query
from cfxlab.cells.scoring.engine import Engine
from cfxlab.cells.search import EditTable


def create_engine_and_maps(query_count):
    """Return an engine, and feature maps [query_count, 2, 8, 4, 4] of each query and its distractor."""
    head = nn.Sequential(
        nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)
    )
    maps = 3 * torch.randn(query_count, 2, 8, 4, 4)
    return Engine(head.eval().requires_grad_(False), maps[0, 0]), maps


def test_engine_limited_concurrency_returns_same_edits():
    engine, maps = create_engine_and_maps(7)
    active_searches = set()
    active_counts = []

    def run_search(index):
        active_searches.add(index)
        active_counts.append(len(active_searches))
        table = EditTable((16, 16), np.arange(256, dtype=np.int32), np.zeros(256), False, 1, 0, False)
        outcome = yield from Greedy(max_edits=index).search(table)
        active_searches.remove(index)
        return outcome

    def find_edits(max_concurrent):
        active_counts.clear()
        searches = [(Query(pair.unbind, 16, 1, index % 3), run_search(index)) for index, pair in enumerate(maps)]
        return [outcome.edits for outcome in engine.run(searches, max_concurrent=max_concurrent)]

    expected = find_edits(None)
    assert any(expected)
    assert max(active_counts) == 7
    assert find_edits(2) == expected
    assert max(active_counts) == 2


def test_engine_gradient_requests_share_one_backward_pass():
    engine, maps = create_engine_and_maps(6)
    engine.max_batch_cell_count = 6 * 16  # room for the queries' cells, but not for their distractors'

    def request_estimates():
        return (yield Ask(Level.SLOPE, (), np.arange(256, dtype=np.int32)))

    def compute_estimates(max_concurrent):
        searches = [(Query(pair.unbind, 16, 1, 0), request_estimates()) for pair in maps]
        return np.stack(engine.run(searches, max_concurrent=max_concurrent))

    expected = compute_estimates(1)
    with mock.patch("torch.autograd.grad", wraps=torch.autograd.grad) as compute_gradient:
        np.testing.assert_allclose(compute_estimates(None), expected, atol=1e-5)
    assert compute_gradient.call_count == 1


def test_base_cache_revisited_state_is_cached_within_capacity(monkeypatch):
    engine, (maps,) = create_engine_and_maps(1)
    query = Query(maps.unbind, 16, 1, 0)
    compute_bases = mock.Mock(wraps=engine.scorer.compute_bases)
    monkeypatch.setattr(engine.scorer, "compute_bases", compute_bases)

    def count_base_computations(cell, source=3, first_edit=(0, 0)):
        def run_search():
            ((log_odds, _),) = yield Ask(Level.EXACT, (first_edit,), np.array([cell * 16 + source]))
            return Outcome([], False, [log_odds])

        compute_bases.reset_mock()
        (outcome,) = engine.run([(query, run_search())])
        edited = maps[0].flatten(1).clone()
        edited[:, [first_edit[0], cell]] = maps[1].flatten(1)[:, [first_edit[1], source]]
        expected = engine.head(edited.view(1, 8, 4, 4)).softmax(1)[0, 0].logit()
        assert abs(outcome.probabilities[0] - expected) < 1e-5
        return compute_bases.call_count

    engine.base_cache.resize(1e6)
    assert [count_base_computations(cell) for cell in (1, 2, 3)] == [1, 1, 0]
    engine.base_cache.resize(engine.base_cache.nbytes)  # capacity for one base
    assert [count_base_computations(cell, first_edit=(9, 9)) for cell in (1, 2, 3)] == [1, 1, 0]
    assert count_base_computations(4) == 1
    engine.base_cache.resize(0)
    assert [count_base_computations(cell) for cell in (5, 6)] == [1, 1]
    assert not engine.base_cache.nbytes
