"""The published greedy search (Goyal et al., 2019): apply the best edit repeatedly until the class flips.

An edit overwrites a query cell with a distractor cell, and no cell is used twice. The best edit has the highest total,
log p(target) + bonus, where the bonus is the rest of the objective (see `objective.py`). A state is the set of edits
made so far. Each step finds candidates with low-precision scores, and then selects among them in float32. `Greedy` and
`Screened` differ only in how they find the candidates.

The searches are coroutines: `scores = yield Ask(...)` makes the engine compute scores [edits, 2], which are the
target's log-odds and its logit margin.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from scipy.special import expit

from cfxlab.cells.query import Ask, Edit, Level, Outcome, SearchCoroutine, State, create_state
from cfxlab.cells.screening.first_order import FirstOrderScreen
from cfxlab.cells.screening.loss_independent import LossIndependentScreen
from cfxlab.cells.screening.screen import Screen
from cfxlab.cells.search import (
    BestEditRequest,
    Candidates,
    EditTable,
    RecheckPolicy,
    create_failed_outcome,
    log_p,
    rescore_exactly,
    verdict,
)
from cfxlab.errors import require_number

# Larger than the host's policies, since a retry costs a synchronization.
DEVICE_RECHECK_POLICY = RecheckPolicy(top_count=20, sample_count=12, std_multiplier=8)
RECHECK_GROWTH_FACTOR = 4  # multiplies `top_count` on each retry
MIN_MARGIN_TO_VERIFY = -1e-3  # above this logit margin the original head, which rounds differently, may flip
MIN_KEEP = 1e-9
FIRST_PASS_BONUS_RANGE = 1  # the exact search first scores the edits whose bonus is this close to the maximum

CandidateFinder = Callable[[State], SearchCoroutine[Candidates]]
type Selection = tuple[int, float, bool]  # an edit's index, the target's log-odds after it, and whether it flips


@dataclass
class Greedy:
    """The exact search, which scores every edit that could be the best.

    Attributes:
        keep: The fraction of cell pairs that are allowed: those whose auxiliary features are most similar.
        max_edits: The number of edits after which a query fails, or None for no limit.
    """

    keep: float = 1.0
    max_edits: int | None = None

    recheck_policy: ClassVar[RecheckPolicy] = RecheckPolicy(top_count=8, sample_count=12, std_multiplier=8)

    def __post_init__(self) -> None:
        require_number("solver.keep", self.keep, MIN_KEEP, 1)
        if self.max_edits is not None:
            require_number("solver.max_edits", self.max_edits, integer=True)

    def create_candidate_finder(self, table: EditTable) -> CandidateFinder:
        """Create the function that finds the candidates of each state in one search."""
        return partial(_score_possible_winners, table)

    def search(self, table: EditTable) -> SearchCoroutine[Outcome]:
        """Edit one query until the head predicts the target, `max_edits` is reached, or no edit is left."""
        find_candidates = self.create_candidate_finder(table)
        is_exhaustive = getattr(find_candidates, "func", None) in (_score_all_edits, _score_possible_winners)
        if is_exhaustive and table.selects_on_device:
            select_edit = partial(_select_on_device, table)
        else:
            select_edit = partial(self._select_on_host, table, find_candidates)
        edits: list[Edit] = []
        flipped, initial_probability = yield from verdict(edits)
        probabilities = [initial_probability]
        while not flipped:
            selection = None if len(edits) == self.max_edits else (yield from select_edit(create_state(edits)))
            if selection is None:
                return create_failed_outcome(edits, probabilities, self.max_edits)
            index, log_odds, flipped = selection
            edits.append(table.edit(index))
            probabilities.append(float(expit(log_odds)))
        return Outcome(edits, True, probabilities)

    def _select_on_host(
        self, table: EditTable, find_candidates: CandidateFinder, state: State
    ) -> SearchCoroutine[Selection | None]:
        """Find the candidates in `state`, and select the one that is best in float32."""
        candidates = yield from find_candidates(state)
        if not len(candidates.indices):
            return None
        index, (log_odds, logit_margin) = yield from rescore_exactly(table, state, candidates, self.recheck_policy)
        # A flip counts only if the original head verifies it.
        flipped = logit_margin > MIN_MARGIN_TO_VERIFY and (yield from verdict([*state, table.edit(index)]))[0]
        return index, log_odds, bool(flipped)


@dataclass
class Screened(Greedy):
    """The greedy search with screening: it estimates every edit, and scores only those that could be the best.

    It is much faster on large heads, and can miss the best edit. It compares its estimates with the computed scores,
    and scores more edits, up to all, where the estimates are inaccurate.

    Attributes:
        shortlist: The maximum number of edits scored in one round, or a fifth of those scored so far if that is more.
        doubt: An edit is scored if it would win with this many standard errors added to its estimate. The number
            is scaled by the observed accuracy of the estimates.
    """

    shortlist: int = 24
    doubt: float = 4.0

    recheck_policy: ClassVar[RecheckPolicy] = RecheckPolicy(top_count=5, sample_count=0, std_multiplier=5)
    has_small_rounds: ClassVar[bool] = True  # it requests few scores at a time, so batching many queries pays off

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("solver.shortlist", self.shortlist, 1, integer=True)
        require_number("solver.doubt", self.doubt)

    def create_candidate_finder(self, table: EditTable) -> CandidateFinder:
        """Create a screen, unless `table` is cheap enough to score exhaustively."""
        if len(table.pairs) * table.weights <= table.max_exhaustive_cost:
            return partial(_score_all_edits, table)
        if table.dense:
            return FirstOrderScreen(table, self.shortlist, self.doubt)
        # Studies use `keep` < 1. The loss-independent screen needs more scores, but their trials share them.
        # A dense head's estimate, the gradient, is already independent of the loss.
        if self.keep < 1:
            return LossIndependentScreen(table, self.shortlist, self.doubt)
        return Screen(table, self.shortlist, self.doubt)


def _select_on_device(table: EditTable, state: State) -> SearchCoroutine[Selection | None]:
    """Score every edit that may follow `state` on the device, and download only the best."""
    if not len(indices := table.open(state)):
        return None
    policy = DEVICE_RECHECK_POLICY
    while True:
        index, (log_odds, logit_margin), is_conclusive = yield BestEditRequest(table, state, indices, policy)
        if is_conclusive:
            return index, log_odds, logit_margin > 0
        policy = policy._replace(top_count=RECHECK_GROWTH_FACTOR * policy.top_count)


def _score_all_edits(table: EditTable, state: State) -> SearchCoroutine[Candidates]:
    """Score every edit that may follow `state` in low precision."""
    if not len(indices := table.open(state)):
        return Candidates.create_empty()
    return Candidates(indices, (yield Ask(Level.ROUGH, state, table.pairs[indices])))


def _score_possible_winners(table: EditTable, state: State) -> SearchCoroutine[Candidates]:
    """Score the edits that may follow `state`, except those whose bonus is below another edit's total.

    Since log p ≤ 0, those cannot win.
    """
    if not len(indices := table.open(state)):
        return Candidates.create_empty()
    # Score the edits with the highest bonuses first. The best of them sets the total that the rest must reach.
    bonus = table.bonus[indices]
    is_scored = bonus >= bonus.max() - FIRST_PASS_BONUS_RANGE
    scores = yield Ask(Level.ROUGH, state, table.pairs[indices[is_scored]])
    if not is_scored.all():
        best_index = (log_p(scores[:, 0]) + bonus[is_scored]).argmax()
        ((log_odds, _),) = yield Ask(Level.EXACT, state, table.pairs[indices[is_scored][[best_index]]])
        is_scored |= bonus >= log_p(log_odds) + bonus[is_scored][best_index]
        scores = yield Ask(Level.ROUGH, state, table.pairs[indices[is_scored]])
    return Candidates(indices[is_scored], scores)
