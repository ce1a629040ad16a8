"""The screens, on tables with precomputed scores."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cfxlab.cells.query import Level
from cfxlab.cells.screening.effects import AdditiveScoreModel
from cfxlab.cells.screening.first_order import FirstOrderScreen
from cfxlab.cells.screening.loss_independent import LossIndependentScreen
from cfxlab.cells.screening.screen import Screen
from cfxlab.cells.search import EditTable, log_p

ROW_COUNT = 49
COLUMN_COUNT = 490
SCREEN_CLASSES = st.sampled_from([Screen, LossIndependentScreen])


def run_screen(coroutine, scores, norms, slopes=None):
    """Return the screen's result, and the number of distinct scores that it requested. `slopes` defaults to zeros."""
    scored_pairs = set()
    response = None
    try:
        while True:
            request = coroutine.send(response)
            assert len(request.pairs) and (np.diff(request.pairs) > 0).all()
            if request.level is Level.NORM:
                values = norms[request.pairs % len(norms)]
            elif request.level is Level.SLOPE:
                values = np.zeros(len(request.pairs)) if slopes is None else slopes.ravel()[request.pairs]
            else:
                values = scores.ravel()[request.pairs]
                scored_pairs.update(request.pairs.tolist())
            response = np.stack([values, values], axis=1)
    except StopIteration as stop:
        return stop.value, len(scored_pairs)


def create_table(allowed, bonus):
    pairs = np.flatnonzero(allowed).astype(np.int32)
    return EditTable(
        allowed.shape,
        pairs,
        bonus.ravel()[pairs],
        dense=False,
        weights=10**9,
        max_exhaustive_cost=0,
        selects_on_device=False,
    )


@given(
    seed=st.integers(0, 999),
    keep=st.sampled_from([0.2, 1]),
    weight=st.sampled_from([-1, 0, 0.5, 10]),
    screen_class=SCREEN_CLASSES,
)
def test_screen_each_step_finds_best_edit_with_few_scores(seed, keep, weight, screen_class):
    rng = np.random.default_rng(seed)
    norms = rng.gamma(2, 0.2, COLUMN_COUNT)
    scores = 0.5 * rng.normal(size=(ROW_COUNT, 1)) + 2 * norms**2 * rng.random(COLUMN_COUNT) - 8
    table = create_table(
        rng.random((ROW_COUNT, COLUMN_COUNT)) < keep, weight * (rng.random((ROW_COUNT, COLUMN_COUNT)) < 0.01)
    )
    screen = screen_class(table, 24, 4)
    state = ()
    for _ in range(3):
        scores = scores + 0.1 * norms * rng.normal(size=scores.shape)
        (indices, values), score_count = run_screen(screen(state), scores, norms)
        open_indices = table.open(state)
        best = open_indices[(log_p(scores.ravel()[table.pairs[open_indices]]) + table.bonus[open_indices]).argmax()]
        assert best in indices and np.isin(indices, open_indices).all()
        assert np.array_equal(values[:, 0], scores.ravel()[table.pairs[indices]])
        assert score_count < scores.size / 10
        state = tuple(sorted([*state, table.edit(best)]))


@pytest.mark.slow
@given(seed=st.integers(0, 999), noise=st.sampled_from([0.05, 2]))
def test_loss_independent_screen_notes_from_other_loss_do_not_change_candidates(seed, noise):
    rng = np.random.default_rng(seed)
    norms = rng.gamma(2, 0.2, COLUMN_COUNT)
    allowed = rng.random((ROW_COUNT, COLUMN_COUNT)) < 0.2
    scores = norms + noise * rng.normal(size=allowed.shape) - 8
    other_loss_table, warm_table, cold_table = (
        create_table(allowed, weight * (scores > -7.5)) for weight in (0.1, -3, -3)
    )
    warm_table.notes = other_loss_table.notes
    candidates = []
    for table in (other_loss_table, warm_table, cold_table):
        screen = LossIndependentScreen(table, 24, 4)
        candidates.append([run_screen(screen(state), scores, norms)[0][0].tolist() for state in ((), (table.edit(0),))])
    assert len(other_loss_table.notes) == 2 and candidates[1] == candidates[2]


@pytest.mark.parametrize("seed", range(5))
def test_screen_uninformative_norms_finds_best_edit(seed):
    # As in a ViT: a few tokens have a very large norm but an ordinary effect, and one other has a large effect.
    rng = np.random.default_rng(seed)
    norms = 80 + rng.normal(size=COLUMN_COUNT) + 300 * (rng.random(COLUMN_COUNT) < 0.1)
    scores = (
        0.3 * (rng.normal(size=(ROW_COUNT, 1)) + rng.normal(size=COLUMN_COUNT))
        + 0.03 * rng.normal(size=(ROW_COUNT, COLUMN_COUNT))
        - 6
    )
    scores[:, norms.argsort()[100]] += 3
    table = create_table(np.ones(scores.shape, bool), np.zeros(scores.shape))
    assert scores.argmax() in run_screen(Screen(table, 24, 4)(()), scores, norms)[0][0]


@pytest.mark.parametrize("screen_class", [Screen, LossIndependentScreen])
@pytest.mark.parametrize("seed", range(3))
def test_screen_position_specific_edit_is_found_by_gradient(seed, screen_class):
    # As behind a stride: the best cell has an effect only at the position where the other cells have the smallest.
    rng = np.random.default_rng(seed)
    norms = rng.gamma(2, 0.2, COLUMN_COUNT)
    row_effects = rng.normal(size=(ROW_COUNT, 1))
    scores = 0.5 * row_effects + norms**2 + 0.05 * rng.normal(size=(ROW_COUNT, COLUMN_COUNT)) - 12
    scores[row_effects.argmin(), norms.argsort()[100]] = scores.max() + 1
    slopes = scores + 0.2 * rng.normal(size=scores.shape)
    table = create_table(scores < 0, np.zeros(scores.shape))
    (indices, _), score_count = run_screen(screen_class(table, 24, 4)(()), scores, norms, slopes)
    assert scores.argmax() in indices and score_count < scores.size / 10
    assert scores.argmax() not in run_screen(screen_class(table, 24, 4)(()), scores, norms)[0][0]


def test_score_model_large_positive_residual_widens_bounds():
    rng = np.random.default_rng(0)
    model = AdditiveScoreModel.create_for_first_state(np.zeros(9), np.ones(30), np.zeros((30, 9)))
    model.fit(*np.divmod(np.arange(1, 270), 9), 0.1 * rng.normal(size=269) - 5)
    winner_counts = []
    for score in (-4.9, -9, -3):
        model.calibrate_bounds(np.zeros(1, int), np.zeros(1, int), np.array([score]))
        winners = model.find_possible_winners(
            np.zeros((30, 9)), max_bonus=np.zeros(30), best_total=-4, confidence_multiplier=4
        )
        winner_counts.append(len(winners.rows))
    assert winner_counts == [0, 0, 270]


@pytest.mark.parametrize(
    ("error", "min_fraction", "max_fraction"), [(0, 0, 0.002), (0.2, 0, 0.02), (2, 0.1, 1), (8, 1, 1)]
)
@pytest.mark.parametrize("seed", range(3))
def test_first_order_screen_noisier_gradient_scores_more_edits(seed, error, min_fraction, max_fraction):
    rng = np.random.default_rng(seed)
    slopes = rng.normal(size=(ROW_COUNT, COLUMN_COUNT)) - 50
    scores = slopes + error * rng.normal(size=slopes.shape)
    table = create_table(np.ones(scores.shape, bool), np.zeros(scores.shape))
    (indices, values), score_count = run_screen(FirstOrderScreen(table, 24, 4)(()), scores, None, slopes)
    assert scores.argmax() in indices and np.array_equal(values[:, 0], scores.ravel()[indices])
    assert min_fraction <= score_count / scores.size <= max_fraction


@pytest.mark.parametrize("saturating", [False, True])
def test_first_order_screen_saturating_scores_scores_more_edits(saturating):
    change = np.random.default_rng(0).normal(size=(ROW_COUNT, COLUMN_COUNT))
    scores = (np.tanh(change) if saturating else np.minimum(change, 0.9 + 0.1 * change)) - 9
    table = create_table(np.ones(scores.shape, bool), np.zeros(scores.shape))
    (indices, _), score_count = run_screen(FirstOrderScreen(table, 24, 4)(()), scores, None, change - 9)
    assert scores.argmax() in indices and (score_count > scores.size / 5) == saturating


def test_first_order_screen_zero_gradient_scores_all_viable_edits():
    scores = np.full((ROW_COUNT, COLUMN_COUNT), -1.0)
    bonus = np.zeros((ROW_COUNT, COLUMN_COUNT))
    scores[30, 300] = 0
    bonus[40:] = -2
    table = create_table(np.ones(scores.shape, bool), bonus)
    (indices, _), _ = run_screen(FirstOrderScreen(table, 24, 4)(()), scores, None, np.full_like(scores, -1))
    assert indices[: 40 * COLUMN_COUNT].tolist() == list(range(40 * COLUMN_COUNT))
    assert len(indices) < 40 * COLUMN_COUNT + ROW_COUNT  # the remaining edits validate the estimate


@pytest.mark.parametrize("screen_class", [Screen, LossIndependentScreen, FirstOrderScreen])
@given(row_count=st.integers(1, 4), column_count=st.integers(1, 5), constant=st.booleans(), seed=st.integers(0, 999))
def test_screen_small_or_constant_table_exhausts_all_edits(row_count, column_count, constant, seed, screen_class):
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(row_count, column_count)) * (not constant)
    norms = rng.random(column_count) * (not constant)
    table = create_table(rng.random(scores.shape) < 0.7, np.zeros(scores.shape))
    screen = screen_class(table, 24, 4)
    state = ()
    while len(indices := run_screen(screen(state), scores, norms)[0][0]):
        assert np.isin(indices, table.open(state)).all()
        state = tuple(sorted([*state, table.edit(indices[0])]))
    assert not len(table.open(state))


@given(seed=st.integers(0, 999), has_offsets=st.booleans(), confidence_multiplier=st.floats(0, 6))
def test_find_possible_winners_matches_dense_bounds(seed, has_offsets, confidence_multiplier):
    rng = np.random.default_rng(seed)
    offsets = rng.normal(size=(30, 9)) * has_offsets
    bonus = rng.random((30, 9)) * 2
    model = AdditiveScoreModel.create_for_first_state(rng.normal(size=9), rng.random(30), offsets)
    model.fit(*np.divmod(rng.choice(270, 60, replace=False), 9), rng.normal(size=60) - 3)
    variance = np.outer(model.column_noise, model.row_noise) + model.rows.variance + model.columns.variance[:, None]
    estimate = offsets + model.rows.mean + model.columns.mean[:, None]
    totals = log_p(estimate + confidence_multiplier * model.sigma * np.sqrt(variance)) + bonus
    best = np.sort(totals, axis=None)[-21:-19].mean()
    columns, rows, bounds = model.find_possible_winners(
        bonus, max_bonus=bonus.max(1), best_total=best, confidence_multiplier=confidence_multiplier
    )
    assert np.array_equal([columns, rows], np.nonzero(totals > best))
    assert bounds == pytest.approx(totals[columns, rows])
