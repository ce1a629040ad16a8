"""Select the edits to score from a cheap estimate of all edits.

The edits of a state form a table, with a row for each query cell and a column for each distractor cell. The best edit
has the highest total, log p(target) + bonus. The bonus is known for all edits, but log p needs a forward pass. So:

1. Score an initial sample of edits.
2. Fit a statistical model (`effects.py`) to the scores so far. It yields an upper bound for every other edit.
3. Score some of the edits whose upper bound exceeds the best total so far, and repeat from 2 until there are none.
   Scores far above their predictions widen the bounds. After `MAX_ROUNDS`, all such edits are scored in one round.

The model is a row effect plus a column effect, propagated from state to state. It cannot represent an edit that is
effective at one position only, as behind a stride. The gradient can, although alone it is inaccurate for a head that is
not dense. So it is computed once, at the unedited query: its top edits join each initial sample, and its row-column
interaction joins the model, weighted by its agreement with the first scores. Dense heads use `first_order.py`.

Arrays here are [columns, rows], and omit the columns that have no allowed edit. A flat index points into such an
array, as column · rows + row. Scores come from yielding an `Ask`, and their column 0 is the target's log-odds.
"""

import itertools
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cfxlab.cells.query import Ask, Level, SearchCoroutine, State
from cfxlab.cells.screening.effects import AdditiveScoreModel
from cfxlab.cells.search import Candidates, EditTable, get_top_indices, log_p

MAX_ROUNDS = 20  # of limited size; a model that needs more is too inaccurate to benefit from refitting
ROUND_SIZE_DIVISOR = 5  # a round may grow to the number of edits scored so far, divided by this
TOP_NORM_COLUMN_COUNT = 64  # the first state always samples this many columns, those with the largest feature norms
SAMPLE_SIZE = 16  # of the other samples: low-norm columns, the gradient's top edits, and the parent state's top edits
MIN_NORM_EFFECT_RATIO = 3  # of the mean squared effects of high-norm and low-norm columns, for norms to be predictive
MIN_SUM_OF_SQUARES = 1e-30


class ScreenedState(NamedTuple):
    """The result of screening one state, which initializes the screening of the next."""

    model: AdditiveScoreModel
    ranked_edits: np.ndarray  # the flat indices of the scored edits, best first


class Screen:
    """The additive-model screen of one search. Call it with states in ascending order of their edit counts.

    Args:
        table: The allowed edits and their bonuses.
        shortlist: The maximum number of edits scored in one round, or a fifth of those scored so far if that is more.
        confidence_multiplier: The number of standard errors between an edit's estimate and its upper bound.
    """

    gradient_log_p: np.ndarray  # [columns, rows] the first-order estimate of log p, set in the first state

    def __init__(self, table: EditTable, shortlist: int, confidence_multiplier: float) -> None:
        self.table = table
        self.shortlist = shortlist
        self.confidence_multiplier = confidence_multiplier
        self.row_count = table.shape[0]
        self.screened_states: dict[State, ScreenedState] = {}

    @cached_property
    def sources(self) -> np.ndarray:
        """[columns] the distractor cell of each column."""
        return np.flatnonzero(np.bincount(self.table.columns[self.table.bonus > -np.inf]))

    @cached_property
    def bonus(self) -> np.ndarray:
        """[columns, rows] the bonus, with −∞ where an edit is disallowed."""
        return self.table.as_matrix(self.table.bonus, elsewhere=-np.inf).T[self.sources]

    @cached_property
    def max_bonus(self) -> np.ndarray:
        """[columns] the largest bonus in each column."""
        return self.bonus.max(1)

    def __call__(self, state: State) -> SearchCoroutine[Candidates]:
        """Return the allowed edits that were scored in `state`, which very likely include the best."""
        masked_bonus = self._mask_bonus(state)
        if masked_bonus.max(initial=-np.inf) == -np.inf:
            return Candidates.create_empty()

        # 1. Initialize the model and the first sample.
        if state:
            parent = self._get_parent(state)
            model, pending = self._initialize_from_parent(parent, state, masked_bonus, row_sample_size=SAMPLE_SIZE)
        else:
            model, pending = yield from self._initialize_first_state(masked_bonus)

        # 2 and 3. Score, calibrate, fit, and select the next round.
        scored = np.zeros(0, int)
        scores = np.zeros((0, 2))
        bonus = np.zeros(0)
        for round_index in itertools.count():
            new_edits, new_scores = yield from self._score_edits(state, pending)
            if round_index:
                model.calibrate_bounds(new_edits // self.row_count, new_edits % self.row_count, new_scores[:, 0])
            scored = np.concatenate([scored, new_edits])
            scores = np.concatenate([scores, new_scores])
            bonus = np.concatenate([bonus, masked_bonus.take(new_edits)])
            masked_bonus.put(new_edits, -np.inf)  # so that no edit is selected twice
            totals = log_p(scores[:, 0]) + bonus
            model.fit(*np.divmod(scored, self.row_count), scores[:, 0])
            if round_index < MAX_ROUNDS:
                round_size = max(self.shortlist, len(scored) // ROUND_SIZE_DIVISOR)
            else:
                round_size = masked_bonus.size
            pending = self._select_next_round(
                model, masked_bonus, max_bonus=self.max_bonus, best_total=totals.max(), round_size=round_size
            )
            if not len(pending):
                break
        self._store_result(state, ScreenedState(model, scored[np.argsort(-totals, kind="stable")]))

        # A sample may contain disallowed edits. They inform the model, but are not candidates.
        allowed = np.flatnonzero(bonus > -np.inf)
        indices = self.table.pairs.searchsorted(self._to_pairs(scored[allowed]))
        order = indices.argsort()
        return Candidates(indices[order], scores[allowed[order]])

    def _mask_bonus(self, state: State) -> np.ndarray:
        """Return a copy of the bonus [columns, rows], with −∞ where an edit is disallowed or reuses a cell."""
        bonus = self.bonus.copy()
        for row, source in state:
            bonus[:, row] = -np.inf
            bonus[self.sources.searchsorted(source)] = -np.inf
        return bonus

    def _store_result(self, state: State, result: ScreenedState) -> None:
        """Store the `result` of `state`, and evict the results that `_get_parent` can no longer return."""
        kept_lengths = 0, len(state) - 1, len(state)
        self.screened_states = {key: value for key, value in self.screened_states.items() if len(key) in kept_lengths}
        self.screened_states[state] = result

    def _get_parent(self, state: State) -> ScreenedState:
        """Return the result of a screened state with one edit fewer, or else that of the state with no edits."""
        parents = (*(state[:index] + state[index + 1 :] for index in range(len(state))), ())
        return next(self.screened_states[parent] for parent in parents if parent in self.screened_states)

    def _select_next_round(
        self, model: AdditiveScoreModel, bonus: np.ndarray, *, max_bonus: np.ndarray, best_total: float, round_size: int
    ) -> np.ndarray:
        """Return the flat indices of up to `round_size` edits whose upper bounds exceed `best_total`."""
        columns, rows, bounds = model.find_possible_winners(
            bonus, max_bonus=max_bonus, best_total=best_total, confidence_multiplier=self.confidence_multiplier
        )
        flat_indices = columns * self.row_count + rows
        if len(flat_indices) <= round_size:
            return flat_indices
        # One score is informative about its whole row and column, so select only among the maxima of each.
        maxima = (_is_group_maximum(columns, bounds) | _is_group_maximum(rows, bounds)).nonzero()[0]
        return flat_indices[maxima[get_top_indices(bounds[maxima], round_size)]]

    def _initialize_first_state(
        self, masked_bonus: np.ndarray
    ) -> SearchCoroutine[tuple[AdditiveScoreModel, np.ndarray]]:
        """Return the model and the initial sample for the state with no edits.

        The sample is two columns, part of a row, and the gradient's top edits.
        """
        # Score the whole column with the largest feature norm. In row 0, a pair equals its source.
        norms = (yield Ask(Level.NORM, (), self.sources.astype(np.int32)))[:, 0]
        column_starts = np.argsort(-norms, kind="stable") * self.row_count  # flat indices of row 0, by descending norm
        all_rows = np.arange(self.row_count)
        first_column, first_scores = yield from self._score_edits((), column_starts[0] + all_rows)
        best_row = first_scores[:, 0].argmax()

        # In its best row, score the high-norm columns and a sample of the rest; or all, if the norm is not predictive.
        low_norm_starts = column_starts[TOP_NORM_COLUMN_COUNT :: 1 + len(column_starts) // SAMPLE_SIZE]
        sampled_starts = np.concatenate([column_starts[:TOP_NORM_COLUMN_COUNT], low_norm_starts])
        row_edits, row_scores = yield from self._score_edits((), sampled_starts + best_row)
        if not _is_norm_predictive(norms[row_edits // self.row_count], row_scores[:, 0]):
            norms = np.ones_like(norms)
            row_edits, row_scores = yield from self._score_edits((), column_starts + best_row)

        # Score the best other column, which measures the deviation from a sum of row and column effects.
        best_other_edit = row_edits[np.where(np.isin(row_edits, first_column), -np.inf, row_scores[:, 0]).argmax()]
        second_column, second_scores = yield from self._score_edits((), best_other_edit - best_row + all_rows)

        # The two columns also determine the weight of the gradient's interactions.
        pairs = (all_rows[:, None] * self.table.shape[1] + self.sources).astype(np.int32)
        estimates = (yield Ask(Level.SLOPE, (), pairs.ravel()))[:, 0].reshape(pairs.shape).T.copy()
        self.gradient_log_p = log_p(estimates)
        offsets = estimates - estimates.mean(0) - estimates.mean(1, keepdims=True) + estimates.mean()
        offsets *= _fit_interaction_weight(
            offsets.take(first_column) - offsets.take(second_column), first_scores[:, 0] - second_scores[:, 0]
        )
        column_scores = first_scores[:, 0] - offsets.take(first_column)
        model = AdditiveScoreModel.create_for_first_state(column_scores, norms, offsets)
        gradient_edits = self._select_by_gradient(masked_bonus)
        return model, np.unique(np.concatenate([first_column, row_edits, second_column, gradient_edits]))

    def _initialize_from_parent(
        self, parent: ScreenedState, state: State, masked_bonus: np.ndarray, *, row_sample_size: int
    ) -> tuple[AdditiveScoreModel, np.ndarray]:
        """Return the model and the initial sample for a later `state`.

        One edit barely changes the scores of the others, so the sample is taken from `parent`: the best rows of its
        best column, the best columns of its best row, and its best edits. The gradient's top edits are added.
        """
        row_effects = parent.model.rows.mean.copy()
        column_effects = parent.model.columns.mean.copy()
        for row, source in state:
            row_effects[row] = -np.inf
            column_effects[self.sources.searchsorted(source)] = -np.inf
        column_edits = column_effects.argmax() * self.row_count + get_top_indices(row_effects, row_sample_size)
        row_edits = get_top_indices(column_effects, SAMPLE_SIZE) * self.row_count + row_effects.argmax()
        best_edits = parent.ranked_edits[masked_bonus.take(parent.ranked_edits) > -np.inf][:SAMPLE_SIZE]
        gradient_edits = self._select_by_gradient(masked_bonus)
        sample = np.unique(np.concatenate([column_edits, row_edits, best_edits, gradient_edits]))
        is_available = np.isfinite(column_effects[sample // self.row_count] + row_effects[sample % self.row_count])
        return parent.model.create_for_next_state(), sample[is_available]

    def _select_by_gradient(self, masked_bonus: np.ndarray) -> np.ndarray:
        """Return the flat indices of the edits with the highest first-order estimates of their totals."""
        return get_top_indices((self.gradient_log_p + masked_bonus).ravel(), SAMPLE_SIZE)

    def _score_edits(self, state: State, flat_indices: np.ndarray) -> SearchCoroutine[tuple[np.ndarray, np.ndarray]]:
        """Request the scores of `flat_indices`. Return the indices sorted by pair, and their scores [edits, 2]."""
        pairs = self._to_pairs(flat_indices)
        order = pairs.argsort()
        return flat_indices[order], (yield Ask(Level.ROUGH, state, pairs[order]))

    def _to_pairs(self, flat_indices: np.ndarray) -> np.ndarray:
        """Convert `flat_indices` to the numbering of `EditTable.pairs`."""
        columns, rows = np.divmod(flat_indices, self.row_count)
        return (rows * self.table.shape[1] + self.sources[columns]).astype(np.int32)


def _is_group_maximum(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return a mask of the `values` that are the maximum of their group."""
    maxima = np.full(groups.max() + 1, -np.inf)
    np.maximum.at(maxima, groups, values)
    return values == maxima[groups]


def _fit_interaction_weight(predicted: np.ndarray, observed: np.ndarray) -> float:
    """Return the slope of the regression of `observed` on the zero-mean `predicted`, clipped to [0, 1]."""
    return float(np.clip(predicted @ observed / max(predicted @ predicted, MIN_SUM_OF_SQUARES), 0, 1))


def _is_norm_predictive(norms: np.ndarray, scores: np.ndarray) -> bool:
    """Return whether high-norm feature vectors change the score substantially more than low-norm ones.

    They do after a ReLU, where a low-norm vector is nearly all zeros, but not in a transformer.
    """
    if len(norms) <= TOP_NORM_COLUMN_COUNT:
        return False
    scores_by_norm = scores[np.argsort(norms, kind="stable")]
    squares = (scores_by_norm - np.median(scores_by_norm[:SAMPLE_SIZE])) ** 2
    return bool(squares[-SAMPLE_SIZE:].mean() > MIN_NORM_EFFECT_RATIO * squares[:SAMPLE_SIZE].mean())
