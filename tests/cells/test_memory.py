"""A search's memory doesn't grow with the number of edits, and cache eviction changes no edit."""

import tracemalloc
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import cfxlab
from cfxlab.cells import query as query_module
from cfxlab.cells.beam import Beam
from cfxlab.cells.greedy import Greedy, Screened
from cfxlab.cells.objective import BonusInputs, CellLoss, select_allowed_pairs
from cfxlab.cells.query import MAX_SCORE_BYTES, Ask, Level, Query, ScoreCache, validate_pair_count
from cfxlab.cells.scoring.engine import Engine
from cfxlab.cells.scoring.query_cells import compute_cosines
from cfxlab.cells.screening import loss_independent
from cfxlab.cells.screening.screen import Screen
from tests.support import set_cpu_policy


@pytest.fixture(autouse=True)
def _always_screen(monkeypatch):
    set_cpu_policy(monkeypatch, max_exhaustive_cost=0)


class SearchProblem:
    """A query that no edits can flip."""

    def __init__(self, grid_size, distractor_count, convolution=False):
        conv_layers = [nn.Conv2d(8, 8, 3, padding=1), nn.ReLU()] if convolution else []
        head = nn.Sequential(*conv_layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)).requires_grad_(False)
        head[-1].bias[0] = -8
        self.maps = torch.randn(1 + distractor_count, 8, grid_size, grid_size)
        self.engine = Engine(head.eval(), self.maps[0])
        self.bonus_inputs = BonusInputs(
            (grid_size**2, grid_size**2 * distractor_count), lambda: compute_cosines(self.maps.unbind()).numpy(), None
        )

    def create_query(self):
        return Query(self.maps.unbind, self.bonus_inputs.shape[0], len(self.maps) - 1, 0)

    def create_table(self, solver, lambda1=0.0):
        return self.engine.create_table(
            self.bonus_inputs, select_allowed_pairs(self.bonus_inputs, solver.keep), CellLoss(lambda1)
        )

    def run_search(self, solver, query, table=None):
        return self.engine.run([(query, solver.search(table or self.create_table(solver)))])[0]


def count_packed_bytes(scores):
    return sum(array.nbytes for array in scores.pack().values())


def test_screened_fine_grid_memory_is_independent_of_edit_count():
    problem = SearchProblem(28, 1)
    peak_bytes = []
    packed_bytes = []
    for edit_count in (4, 12):
        query = problem.create_query()
        tracemalloc.start()
        try:
            assert len(problem.run_search(Screened(max_edits=edit_count), query).edits) == edit_count
            peak_bytes.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
        packed_bytes.append(count_packed_bytes(query.scores))
        assert query.scores.nbytes <= MAX_SCORE_BYTES
    assert peak_bytes[1] < 1.05 * peak_bytes[0] and packed_bytes[1] < 1.01 * packed_bytes[0]


@pytest.mark.parametrize("convolution", [False, True])
@pytest.mark.parametrize("solver", [Greedy(1, 5), Screened(1, 5), Screened(0.3, 5), Beam(0.3, 4)], ids=repr)
def test_solver_cache_eviction_returns_same_edits(solver, convolution, monkeypatch):
    problem = SearchProblem(5, 3, convolution)
    expected = problem.run_search(solver, problem.create_query())
    monkeypatch.setattr(query_module, "MAX_SCORE_BYTES", 3000)
    monkeypatch.setattr(loss_independent, "MAX_NOTE_BYTES", 2500)
    query = problem.create_query()
    table = problem.create_table(solver)
    for _ in range(2):
        actual = problem.run_search(solver, query, table)
        assert actual.edits == expected.edits and actual.probabilities == pytest.approx(
            expected.probabilities, rel=1e-4
        )
        assert query.scores.nbytes <= 3000 and sum(note.nbytes for note in table.notes.values()) <= 2500


@pytest.mark.parametrize("convolution", [False, True])
@pytest.mark.parametrize("solver", [Screened(1, 3), Screened(0.3, 3)], ids=repr)
def test_screen_scores_from_other_searches_do_not_change_candidates(solver, convolution):
    problem = SearchProblem(5, 6, convolution)
    candidates = []
    cold_query = problem.create_query()
    warm_query = problem.create_query()
    notes = {}
    for other_solver in (Greedy(solver.keep, 3), solver):
        problem.run_search(
            other_solver, warm_query, replace(problem.create_table(other_solver, lambda1=0.05), notes=notes)
        )
    for query, table in (
        (cold_query, problem.create_table(solver)),
        (warm_query, replace(problem.create_table(solver), notes=notes)),
    ):
        find_candidates = solver.create_candidate_finder(table)
        candidates.append(
            [
                problem.engine.run([(query, find_candidates(state))])[0].indices.tolist()
                for state in ((), (table.edit(0),))
            ]
        )
    assert candidates[0] == candidates[1] and len(candidates[0][0]) < len(table.pairs)


def test_engine_two_searches_of_one_query_do_not_evict_each_other(monkeypatch):
    problem = SearchProblem(4, 2)
    solver = Greedy(max_edits=3)
    tables = [problem.create_table(solver, lambda1) for lambda1 in (0, 5)]
    expected = [problem.run_search(solver, problem.create_query(), table).edits for table in tables]
    monkeypatch.setattr(query_module, "MAX_SCORE_BYTES", 0)
    query = problem.create_query()
    outcomes = problem.engine.run([(query, solver.search(table)) for table in tables])
    assert [outcome.edits for outcome in outcomes] == expected and expected[0] != expected[1]
    ScoreCache().unpack(query.scores.pack())
    assert count_packed_bytes(query.scores) == 0


def test_screen_long_search_retains_three_states(monkeypatch):
    problem = SearchProblem(5, 3, convolution=True)
    state_counts = []
    store_result = Screen._store_result

    def record_state_count(screen, *args):
        store_result(screen, *args)
        state_counts.append(len(screen.screened_states))

    monkeypatch.setattr(Screen, "_store_result", record_state_count)
    problem.run_search(Screened(max_edits=10), problem.create_query())
    assert state_counts == [1, 2] + [3] * 8


@pytest.mark.parametrize("solver", [Greedy(0.2, 6), Screened(1, 6), Screened(0.2, 6)], ids=repr)
def test_score_cache_paper_grid_retains_scores_of_all_trials(solver):
    problem = SearchProblem(7, 20)
    original_query = problem.create_query()
    restored_query = problem.create_query()
    tables = [problem.create_table(solver, lambda1) for lambda1 in (0, 0.001, 0.4)]
    expected = [problem.run_search(solver, original_query, table) for table in tables]
    restored_query.scores.unpack(original_query.scores.pack())
    restored_query.scores.is_dirty = False
    assert [problem.run_search(solver, restored_query, table) for table in tables] == expected
    assert not restored_query.scores.is_dirty


@given(sizes=st.lists(st.integers(1, 900_000), min_size=1, max_size=5))
def test_score_cache_pack_respects_limit_and_preserves_values(sizes):
    scores = ScoreCache()
    unpacked = ScoreCache()
    for depth, size in enumerate(sizes):
        state = tuple((cell, cell) for cell in range(depth))
        scores.add(Ask(Level.ROUGH, state, np.arange(size)), np.full((size, 2), depth, np.float32))
    assert count_packed_bytes(scores) <= MAX_SCORE_BYTES
    unpacked.unpack(scores.pack())
    assert (Level.ROUGH, ()) in unpacked.entries
    for (_, state), (pairs, values) in unpacked.entries.items():
        assert len(pairs) == sizes[len(state)] and (values == len(state)).all()


@given(
    requests=st.lists(
        st.tuples(st.sampled_from([Level.EXACT, Level.SLOPE]), st.integers(0, 3), st.sampled_from([1, 2, 3])),
        max_size=8,
    )
)
def test_score_cache_mixed_levels_survive_pack_and_eviction(requests):
    def create_entry(level, depth, step):
        pairs = np.arange(0, 60, step, dtype=np.int32)
        values = np.stack([pairs + 100 * depth, -pairs], axis=1).astype(np.float32)
        state = tuple((cell, cell) for cell in range(depth))
        return Ask(level, state, pairs), values[:, :1] if level is Level.SLOPE else values

    scores = ScoreCache()
    unpacked = ScoreCache()
    entries = [create_entry(*request) for request in requests]
    for request, values in entries:
        scores.add(request, values)
    unpacked.unpack(scores.pack())
    for request, values in entries:
        np.testing.assert_array_equal(unpacked.find(request)[0], values, strict=True)

    with mock.patch.object(query_module, "MAX_SCORE_BYTES", 0):
        scores.trim()
    assert not scores.entries
    assert scores.nbytes == count_packed_bytes(scores)  # only the shared pairs remain


def test_score_cache_estimates_take_four_bytes_per_pair():
    problem = SearchProblem(7, 20)
    query = problem.create_query()
    problem.run_search(Screened(0.2, 10), query)
    estimate_count = sum(len(pairs) for (level, _), (pairs, _) in query.scores.entries.items() if level is Level.SLOPE)
    assert estimate_count == 10 * 9604
    query.scores.entries = {key: entry for key, entry in query.scores.entries.items() if key[0] is Level.SLOPE}
    assert count_packed_bytes(query.scores) < 4.5 * estimate_count


@given(cell_count=st.integers(1001, 6000), distractor_count=st.integers(20, 99))
def test_validate_pair_count_too_many_pairs_suggests_valid_count(cell_count, distractor_count):
    with pytest.raises(cfxlab.UserError) as error:
        validate_pair_count(cell_count, distractor_count)
    valid_counts = [count for count in range(1, distractor_count) if cell_count * cell_count * count <= 20_000_000]
    assert (f"distractors to {valid_counts[-1]}," if valid_counts else "Even one distractor is too many") in str(
        error.value
    )
