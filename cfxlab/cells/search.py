"""The parts that all cell solvers share: the edit table, float32 rescoring, and flip verification.

An edit overwrites a query cell with a distractor cell, and a state is the set of edits made so far. A solver ranks the
next edits by their total,

    total = log p(target | state and the edit) + bonus

where the bonus is the rest of the objective (see `objective.py`). It obtains log p by yielding requests, whose
responses are scores [edits, 2]: the target's log-odds and its logit margin (see `query.py`).
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy.special import expit

from cfxlab.cells.query import Ask, Edit, Level, Outcome, SearchCoroutine, State, create_state


class Candidates(NamedTuple):
    """The edits that could be the best next edit in a state."""

    indices: np.ndarray  # into the edit table, ascending
    scores: np.ndarray  # [indices, 2], possibly in low precision

    @classmethod
    def create_empty(cls) -> Candidates:
        """Return the candidates of a state in which no edit is left."""
        return cls(np.zeros(0, int), np.zeros((0, 2)))


def log_p(odds: np.ndarray) -> np.ndarray:
    """Convert the log-odds `odds` to log-probabilities without overflow."""
    return np.minimum(odds, 0) - np.log1p(np.exp(-np.abs(odds)))


def get_top_indices(values: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` largest `values`, in ascending order of index."""
    return np.sort(np.argpartition(-values, count)[:count]) if count < len(values) else np.arange(len(values))


@dataclass
class EditTable:
    """The allowed edits of one query, as a sparse table. Rows are query cells, and columns are distractor cells.

    A solver refers to an edit by its index in `pairs`.

    Attributes:
        shape: The number of rows and of columns.
        pairs: [edits] each allowed edit as row · columns + column, ascending.
        bonus: [edits] the objective's terms other than log p.
        dense: Whether the head's first costly layer is a linear layer or a pool, rather than a convolution.
        weights: The number of parameters in the head, as a proxy for the cost of a score.
        max_exhaustive_cost: The number of edits times `weights`, up to which scoring all is as fast as screening.
        selects_on_device: Whether the engine accepts a `BestEditRequest`, as it does on an accelerator.
        notes: Arrays that a solver caches for later searches of the same query and pairs, such as a study's other
            trials. They must be independent of the bonus, and the solver must bound their size.
    """

    shape: tuple[int, int]
    pairs: np.ndarray
    bonus: np.ndarray
    dense: bool
    weights: int
    max_exhaustive_cost: float
    selects_on_device: bool
    notes: dict[Any, np.ndarray] = field(default_factory=dict)

    @cached_property
    def rows(self) -> np.ndarray:
        """[edits] the query cell of each allowed edit."""
        return (self.pairs // self.shape[1]).astype(np.intp)

    @cached_property
    def columns(self) -> np.ndarray:
        """[edits] the distractor cell of each allowed edit."""
        return self.pairs - self.rows * self.shape[1]

    def only(self, mask: np.ndarray) -> EditTable:
        """Return a table of the edits for which `mask` [edits] is true, with empty `notes`."""
        return replace(self, pairs=self.pairs[mask], bonus=self.bonus[mask], notes={})

    def as_matrix(self, values: np.ndarray, *, elsewhere: float) -> np.ndarray:
        """Scatter `values` [edits] into a matrix [rows, columns] whose other entries equal `elsewhere`."""
        matrix = np.full(self.shape, elsewhere, float)
        matrix.ravel()[self.pairs] = values
        return matrix

    def edit(self, index: int) -> Edit:
        """Return the (query cell, distractor cell) of the edit at `index`."""
        return int(self.rows[index]), int(self.columns[index])

    def open(self, state: State) -> np.ndarray:
        """Return the indices of the edits that may follow `state`, which are those that reuse none of its cells."""
        is_available = np.ones(len(self.pairs), bool)
        for row, column in state:
            is_available &= (self.rows != row) & (self.columns != column)
        return is_available.nonzero()[0]


class CellSolver(Protocol):
    """The interface of a cell solver.

    A solver that requests few scores at a time may also set `has_small_rounds = True`. With a large head, its batches
    then have more queries, so that fewer rounds read the head's weights for only a few unfinished searches.

    Attributes:
        keep: The fraction of all pairs that the table allows, selected by auxiliary similarity. 1 allows all.
    """

    keep: float

    def search(self, table: EditTable) -> SearchCoroutine[Outcome]:
        """Search one query's `table`: yield score requests, receive their responses, and return the outcome."""


class RecheckPolicy(NamedTuple):
    """Which low-precision scores are recomputed in float32 before an edit is selected."""

    top_count: int  # this many edits with the highest totals
    sample_count: int  # and this many evenly spaced edits, since the errors of the top edits may be unrepresentative
    std_multiplier: float  # then any that would win with an error this many standard deviations above the mean


class BestEditRequest(NamedTuple):
    """A request to score the edits `indices` of `table` in `state`, and to select the best on the device.

    The response is the best edit's index, its scores [2] from the original head, and whether `policy` rechecked every
    edit that could be better.
    """

    table: EditTable
    state: State
    indices: np.ndarray
    policy: RecheckPolicy


def rescore_exactly(
    table: EditTable, state: State, candidates: Candidates, policy: RecheckPolicy
) -> SearchCoroutine[tuple[int, np.ndarray]]:
    """Find the candidate with the highest total in float32.

    Args:
        table: The allowed edits.
        state: The state in which the candidates were scored.
        candidates: At least one edit, with its approximate scores.
        policy: Which candidates to rescore.

    Returns:
        The best edit's index in `table`, and its scores [2].
    """
    indices = candidates.indices
    approximate_log_odds = candidates.scores[:, 0]
    bonus = table.bonus[indices]
    is_checked = np.zeros(len(indices), bool)
    is_checked[get_top_indices(log_p(approximate_log_odds) + bonus, policy.top_count)] = True
    is_checked[np.arange(policy.sample_count) * len(indices) // max(1, policy.sample_count)] = True
    while True:
        exact_scores = yield Ask(Level.EXACT, state, table.pairs[indices[is_checked]])
        totals = log_p(exact_scores[:, 0]) + bonus[is_checked]
        errors = exact_scores[:, 0] - approximate_log_odds[is_checked]
        # On arrays this small, the overhead of `np.mean` and `np.std` would dominate the loop.
        error_mean = errors.sum() / len(errors)
        error_std = math.sqrt(((errors - error_mean) ** 2).sum() / len(errors))
        upper_bounds = log_p(approximate_log_odds + error_mean + policy.std_multiplier * error_std) + bonus
        could_win = ~is_checked & (upper_bounds >= totals.max())
        if not could_win.any():
            return int(indices[is_checked][totals.argmax()]), exact_scores[totals.argmax()]
        is_checked |= could_win


def verdict(edits: list[Edit] | State) -> SearchCoroutine[tuple[bool, float]]:
    """Verify `edits` on the original head in float32. Return whether it predicts the target, and p(target)."""
    ((log_odds, logit_margin),) = yield Ask(Level.VERDICT, create_state(edits))
    return bool(logit_margin > 0), float(expit(log_odds))


def create_failed_outcome(edits: list[Edit], probabilities: list[float], max_edits: int | None) -> Outcome:
    """Create the outcome of a search that ended without a flip.

    Args:
        edits: The edits made.
        probabilities: The target's probability before the first edit, and after each edit.
        max_edits: The solver's limit. A search with fewer edits has exhausted the allowed edits.
    """
    reason = f"not flipped after max_edits={max_edits}" if len(edits) == max_edits else "no allowed edit is left"
    return Outcome(edits, False, probabilities, reason)
