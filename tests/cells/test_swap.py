"""`swap_cells` on small heads, verified by evaluating the head directly."""

import itertools
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchvision.models.resnet import Bottleneck

import cfxlab
from cfxlab.cells.beam import Beam
from cfxlab.cells.greedy import Greedy
from cfxlab.cells.parts import compute_part_maps
from cfxlab.cells.query import Ask, Level, ScoreCache
from cfxlab.cells.scoring.scorers import IncrementalScorer
from cfxlab.cells.screening.first_order import FirstOrderScreen
from cfxlab.cells.screening.loss_independent import LossIndependentScreen
from cfxlab.cells.screening.screen import Screen
from tests.support import randomize_batch_norm, set_cpu_policy


@pytest.fixture(autouse=True)
def _always_screen(monkeypatch):
    """These heads are so small that the screened solvers would otherwise score every edit."""
    set_cpu_policy(monkeypatch, max_exhaustive_cost=0)


def create_problem(seed, convolutional=False, grid_size=4, distractor_count=3):
    """Return the first four arguments of `swap_cells`: the head, the query, the distractors and the target."""
    torch.manual_seed(seed)
    layers = [Bottleneck(16, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4, bias=False)]
    head = randomize_batch_norm(
        nn.Sequential(*layers)
        if convolutional
        else nn.Sequential(nn.Flatten(), nn.Linear(16 * grid_size**2, 64), nn.ReLU(), nn.Linear(64, 4))
    )
    maps = torch.randn(1 + distractor_count, 16, grid_size, grid_size) * 2
    return head, maps[0], maps[1:], int(head(maps[:1]).argmin())


def apply_edits(query, distractors, edits):
    result = query.clone().flatten(1)
    cells = distractors.transpose(0, 1).flatten(1)
    for query_cell, source_cell in edits:
        result[:, query_cell] = cells[:, source_cell]
    return result.view_as(query)[None]


@pytest.mark.parametrize("solver", ["greedy", "screened", pytest.param("beam", marks=pytest.mark.slow)])
@given(seed=st.integers(0, 999), convolutional=st.booleans(), keep=st.sampled_from([1, 0.4]))
def test_swap_cells_any_solver_result_matches_direct_evaluation(solver, seed, convolutional, keep):
    head, query, distractors, target = create_problem(seed, convolutional)
    screen = (LossIndependentScreen if keep < 1 else Screen) if convolutional else FirstOrderScreen
    with patch.object(screen, "__call__", autospec=True, side_effect=screen.__call__) as screen_call:
        result = cfxlab.swap_cells(
            head, query, distractors, target, query_aux=query, distractor_aux=distractors, keep=keep, solver=solver
        )
    assert screen_call.called == (solver != "greedy")
    step_logits = [
        head(apply_edits(query, distractors, result.edits[:count]))[0] for count in range(len(result.edits) + 1)
    ]
    assert [int(logits.argmax()) == target for logits in step_logits] == [False] * len(result.edits) + [result.flipped]
    assert result.probabilities == pytest.approx([float(logits.softmax(0)[target]) for logits in step_logits], abs=1e-5)
    assert all(len(set(cells)) == len(result.edits) for cells in zip(*result.edits, strict=True))
    if solver == "beam" and result.flipped:
        for edit_subset in itertools.combinations(result.edits, len(result.edits) - 1):
            assert head(apply_edits(query, distractors, edit_subset)).argmax() != target


@pytest.mark.parametrize("convolutional", [False, True])
def test_screened_first_step_finds_best_edit_with_fraction_of_scores(convolutional, monkeypatch):
    batch_sizes = []
    compute_logits = IncrementalScorer.compute_logits

    def record_batch_size(scorer, bases, states, cells, *args):
        batch_sizes.append(len(cells))
        return compute_logits(scorer, bases, states, cells, *args)

    monkeypatch.setattr(IncrementalScorer, "compute_logits", record_batch_size)
    for seed in range(5):
        task = create_problem(seed, convolutional, grid_size=7, distractor_count=6)
        exact = cfxlab.swap_cells(*task, max_edits=1)
        batch_sizes.clear()
        assert cfxlab.swap_cells(*task, solver="screened", max_edits=1).edits == exact.edits
        assert sum(batch_sizes) < 49 * 294 / 5


@pytest.mark.parametrize("seed", range(4))
def test_screened_saturated_head_matches_greedy(seed):
    torch.manual_seed(seed)
    head = nn.Sequential(nn.Flatten(), nn.Linear(8 * 25, 16), nn.Tanh(), nn.Linear(16, 4)).requires_grad_(False)
    head[1].weight *= 15
    maps = torch.randn(7, 8, 5, 5)
    task = head, maps[0], maps[1:], int(head(maps[:1]).argmin())
    assert cfxlab.swap_cells(*task, solver="screened", max_edits=3).edits == cfxlab.swap_cells(*task, max_edits=3).edits


@pytest.mark.slow
def test_beam_many_problems_needs_fewer_edits_than_greedy():
    edit_counts = {
        solver: sum(len(cfxlab.swap_cells(*create_problem(seed), solver=solver).edits) for seed in range(30))
        for solver in ("greedy", "beam")
    }
    assert edit_counts["beam"] < edit_counts["greedy"]


def test_swap_cells_limit_reached_fails_with_reason():
    head, query, _, target = create_problem(0)
    capped = cfxlab.swap_cells(head, query, query[None] * 0.99, target, max_edits=1)
    assert (capped.flipped, len(capped.edits), capped.reason) == (False, 1, "not flipped after max_edits=1")
    exhausted = cfxlab.swap_cells(head, query, query[None], target, None, None, query, query[None], keep=1e-6)
    assert (exhausted.flipped, exhausted.edits, exhausted.reason) == (False, [], "no allowed edit is left")
    assert cfxlab.swap_cells(head, query, query[None], int(head(query[None]).argmax())).edits == []


class CustomSolver:
    """A solver that is not a dataclass, and has no `max_edits`."""

    keep = 1.0

    def search(self, table):
        return Greedy().search(table)


@pytest.mark.parametrize(
    ("solver", "limits", "equivalent_options"),
    [
        (Greedy(), {"keep": 0.05, "max_edits": 1}, {"keep": 0.05, "max_edits": 1}),
        (Greedy(keep=0.05, max_edits=0), {"max_edits": 1}, {"keep": 0.05, "max_edits": 1}),
        (Beam(max_edits=1), {"keep": 0.05}, {"solver": "beam", "keep": 0.05, "max_edits": 1}),
        (CustomSolver(), {"keep": 0.05}, {"keep": 0.05}),
    ],
)
def test_swap_cells_solver_instance_applies_limits_to_copy(solver, limits, equivalent_options):
    head, query, distractors, target = create_problem(0)
    task = (head, query, distractors, target, None, None, query, distractors)
    original_fields = dict(vars(solver))
    actual = cfxlab.swap_cells(*task, solver=solver, **limits)
    assert actual == cfxlab.swap_cells(*task, **equivalent_options) != cfxlab.swap_cells(*task, solver=solver)
    assert vars(solver) == original_fields


def test_swap_cells_in_place_head_leaves_arguments_unchanged():
    head, query, distractors, target = create_problem(1, convolutional=True)
    head = nn.Sequential(nn.ReLU(inplace=True), head)
    expected = cfxlab.swap_cells(head, query, distractors, target)
    original_query = query.clone()
    original_distractors = distractors.clone()
    head.train().requires_grad_()
    with torch.inference_mode():
        assert cfxlab.swap_cells(head, query, distractors, target).edits == expected.edits
    assert all(layer.training for layer in head.modules())
    assert torch.equal(query, original_query) and torch.equal(distractors, original_distractors)


@pytest.mark.parametrize("solver", ["greedy", "screened", "beam"])
def test_swap_cells_head_created_in_inference_mode_returns_same_result(solver):
    expected = cfxlab.swap_cells(*create_problem(4), solver=solver)
    with torch.inference_mode():
        task = create_problem(4)
        assert cfxlab.swap_cells(*task, solver=solver) == expected
    assert cfxlab.swap_cells(*task, solver=solver) == expected


@pytest.mark.parametrize("bypass_version_counter", [False, True])
def test_swap_cells_changed_weights_invalidate_scorer(bypass_version_counter):
    head, *task = create_problem(2)
    cfxlab.swap_cells(head, *task)
    other_head = create_problem(3)[0]
    for weight, other_weight in zip(head.parameters(), other_head.parameters(), strict=True):
        (weight.data if bypass_version_counter else weight).copy_(other_weight)
    assert cfxlab.swap_cells(head, *task).edits == cfxlab.swap_cells(other_head, *task).edits


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"lambda2": -1}, "lambda2 must be"),
        ({"lambda2": 1}, "query_parts"),
        ({"keep": 0.2}, "query_aux"),
        ({"keep": 0}, "keep must be"),
        ({"tau": float("nan")}, "tau must be"),
        ({"target": 4}, "target must be"),
        ({"solver": "fast"}, "solver must be"),
        ({"solver": Greedy}, "solver must be"),
        ({"solver": CustomSolver(), "max_edits": 2}, "CustomSolver has no `max_edits`"),
        ({"solver": CustomSolver(), "keep": 2}, "keep must be"),
        ({"head": torch.relu}, "must be an nn.Module"),
        ({"distractors": torch.zeros(0, 16, 4, 4)}, "must be"),
        ({"query": torch.full((16, 4, 4), torch.nan)}, "NaN"),
        ({"query": torch.zeros(1, 70, 70), "distractors": torch.zeros(1, 1, 70, 70)}, "the limit is 20,000,000"),
    ],
)
def test_swap_cells_invalid_argument_raises(overrides, message):
    with pytest.raises(cfxlab.UserError, match=message):
        cfxlab.swap_cells(
            **dict(zip(("head", "query", "distractors", "target"), create_problem(0), strict=True)) | overrides
        )


@pytest.mark.parametrize(
    ("point", "cells"),
    [
        ((0, 0), [0]),
        ((1, 1), [11]),
        ((1, 0), [3]),
        ((0.5, 0.5), [6]),
        ((-0.01, 0.5), []),
        ((0.5, 1.01), []),
        ((np.nan, np.nan), []),
    ],
)
def test_compute_part_maps_boundary_keypoints_do_not_wrap(point, cells):
    maps = compute_part_maps(np.array([[np.nan, np.nan], point]), (3, 4), [0, 1])
    assert np.flatnonzero(maps[1]).tolist() == cells
    assert not maps[0].any()


def test_score_cache_pack_round_trips():
    scores = ScoreCache()
    unpacked = ScoreCache()
    state = ((1, 2), (3, 4))
    scores.add(Ask(Level.EXACT, state, np.array([5, 9])), np.float32([[1, 2], [3, 4]]))
    scores.add(Ask(Level.EXACT, state, np.array([7])), np.float32([[5, 6]]))
    scores.add(Ask(Level.VERDICT, ()), np.float32([[7, 8]]))
    unpacked.unpack(scores.pack())
    assert unpacked.find(Ask(Level.EXACT, state, np.array([7, 9])))[0].tolist() == [[5, 6], [3, 4]]
    assert unpacked.find(Ask(Level.EXACT, state, np.array([6, 9, 11])))[1].tolist() == [6, 11]
    assert unpacked.find(Ask(Level.VERDICT, ()))[0].tolist() == [[7, 8]]
