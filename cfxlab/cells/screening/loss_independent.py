"""A screen whose estimate is independent of the loss, so that the trials of a study share it.

A screen searches for the edit with the highest total, log p(target) + bonus, while scoring few edits. `Screen` samples
edits by their bonus, so each trial of a study, with its own λ₁ and λ₂, would request different scores. This screen
samples each state once, ignoring the bonus, and caches an upper bound on every edit's log p in `EditTable.notes`. A
trial adds its own bonus to those bounds, and scores only the edits that could then win. Most of those scores are
already cached from earlier trials.

As in `screen.py`, arrays over the table are [columns, rows], and a flat index is column · rows + row.
"""

import numpy as np

from cfxlab.cells.query import Ask, Level, SearchCoroutine, State
from cfxlab.cells.screening.screen import Screen, ScreenedState
from cfxlab.cells.search import Candidates, get_top_indices, log_p

SAMPLING_ROUND_COUNT = 2
SECOND_ROUND_SIZE = 80  # the maximum number of edits in the second sampling round
SAMPLING_QUANTILE = 0.8  # a bonus can make any good edit the best, so sample those that could exceed this quantile
MAX_POSSIBLE_WINNERS = 300  # with more than this many left, refitting after each round as `Screen` does is cheaper
MAX_NOTE_BYTES = 8 << 20  # per table; on a 7×7 grid with 20 distractors and keep=0.2, the bounds of 436 states


class LossIndependentScreen(Screen):
    """A screen that scores edits in descending order of their cached upper bounds, until no other could win."""

    root: ScreenedState | None = None  # the fit of the state with no edits, once this search has needed it

    def __call__(self, state: State) -> SearchCoroutine[Candidates]:
        """Return the allowed edits that were scored in `state`, which very likely include the best."""
        table = self.table
        if not len(indices := table.open(state)):
            return Candidates.create_empty()
        bonus = table.bonus[indices]
        upper_bounds = (yield from self._get_log_p_bounds(state))[indices] + bonus

        # `pending`, `scored` and `contenders` index into `indices`.
        pending = get_top_indices(upper_bounds, self.shortlist)
        scored = pending
        while True:
            scores = yield Ask(Level.ROUGH, state, table.pairs[indices[scored]])
            upper_bounds[pending] = -np.inf  # so that no edit is selected twice
            contenders = (upper_bounds > (log_p(scores[:, 0]) + bonus[scored]).max()).nonzero()[0]
            if not len(contenders):
                return Candidates(indices[scored], scores)
            if len(contenders) > MAX_POSSIBLE_WINNERS and len(scored) > self.shortlist:
                # The bounds are still too loose after two rounds. Fall back to `Screen`, which needs a parent state.
                if state and () not in self.screened_states:
                    self.screened_states[()], _ = yield from self._fit_without_bonus(())
                return (yield from super().__call__(state))
            pending = contenders[get_top_indices(upper_bounds[contenders], len(scored))]  # at most doubles `scored`
            scored = np.sort(np.concatenate([scored, pending]))

    def _get_log_p_bounds(self, state: State) -> SearchCoroutine[np.ndarray]:
        """Return an upper confidence bound on log p for each allowed edit. Cache it within `MAX_NOTE_BYTES`."""
        table = self.table
        key = self.confidence_multiplier, state
        if key in table.notes:
            return table.notes[key]
        (model, sampled_edits), log_odds = yield from self._fit_without_bonus(state)
        # With no bonus and a best total of −∞, every edit is a possible winner, so these are ordered by flat index.
        bounds = model.find_possible_winners(
            np.zeros_like(self.bonus),
            max_bonus=np.zeros(len(self.sources)),
            best_total=-np.inf,
            confidence_multiplier=self.confidence_multiplier,
        ).upper_bounds
        bounds[sampled_edits] = log_p(log_odds)
        bounds = bounds[self.sources.searchsorted(table.columns) * self.row_count + table.rows].astype(np.float16)
        if bounds.nbytes + sum(cached.nbytes for cached in table.notes.values()) <= MAX_NOTE_BYTES:
            table.notes[key] = bounds
        return bounds

    def _fit_without_bonus(self, state: State) -> SearchCoroutine[tuple[ScreenedState, np.ndarray]]:
        """Fit a model to two broad rounds of scores. Return the result, and the log-odds of its `ranked_edits`.

        Every fit is initialized from the state with no edits, so it is independent of how a trial reached `state`.
        """
        zero_bonus = np.where(self._mask_bonus(state) > -np.inf, 0, -np.inf)
        if state:
            root = self.root or (yield from self._fit_without_bonus(()))[0]
            model, pending = self._initialize_from_parent(root, state, zero_bonus, row_sample_size=self.row_count)
        else:
            model, pending = yield from self._initialize_first_state(zero_bonus)

        scored = np.zeros(0, int)
        log_odds = np.zeros(0)
        for round_index in range(SAMPLING_ROUND_COUNT):
            new_edits, new_scores = yield from self._score_edits(state, pending)
            if round_index:
                model.calibrate_bounds(new_edits // self.row_count, new_edits % self.row_count, new_scores[:, 0])
            scored = np.concatenate([scored, new_edits])
            log_odds = np.concatenate([log_odds, new_scores[:, 0]])
            zero_bonus.put(new_edits, -np.inf)
            model.fit(*np.divmod(scored, self.row_count), log_odds)
            threshold = float(log_p(np.quantile(log_odds, [SAMPLING_QUANTILE]))[0])
            max_bonus = np.zeros(len(zero_bonus))
            pending = self._select_next_round(
                model, zero_bonus, max_bonus=max_bonus, best_total=threshold, round_size=SECOND_ROUND_SIZE
            )
            if not len(pending):
                break
        order = np.argsort(-log_odds, kind="stable")
        result = ScreenedState(model, scored[order])
        if not state:
            self.root = result
        return result, log_odds[order]
