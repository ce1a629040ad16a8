"""The screen for a dense head, which starts with a linear layer or a pool. It estimates scores from the gradient.

Let o_ij be the first-order estimate of the target's log-odds after writing distractor cell j over query cell i, and
y_ij the true value. The scored edits measure the accuracy of the estimate:

    ρ = rms(y − o) / rms(o − ō)        its error relative to the predicted change; ō is the median of o
    σ = √2 · rms((y − o)₊ / s)         its error in units of s_ij, the typical change in row i and column j

σ counts only scores above their estimates, since an overestimated edit is never missed. The √2 makes σ the usual
standard error when the errors are symmetric. With the confidence multiplier z, an unscored edit has the upper bound

    U_ij = o_ij + max(z · (MIN_BOUND_SCALE + (ρ / HIGH_RELATIVE_ERROR)²) · σ · s_ij, the largest y − o so far)

and is scored if it would win at that bound. The bound grows faster than the errors, because a strongly nonlinear head
also has outliers that exceed anything in a sample. At ρ ≥ 1 every edit is scored.

Above ρ = HIGH_RELATIVE_ERROR / 2 the estimate is also probed away from its best edits: on the whole column of the best
edit so far, where outliers often lie, and on the edits with the lowest estimates. If no score exceeds its estimate even
there, U_ij is o_ij. That holds for any linear head, whose log-odds are concave, however large its errors are.
"""

import numpy as np

from cfxlab.cells.query import Ask, Level, SearchCoroutine, State
from cfxlab.cells.search import Candidates, EditTable, get_top_indices, log_p

MIN_BOUND_SCALE = 0.5  # scales the confidence multiplier when the estimate is nearly exact
HIGH_RELATIVE_ERROR = 0.3  # the ρ from which the gradient's top edits often exclude the true best
SCALE_FLOOR = 0.1  # the fraction of the mean squared change added to every edit, since a gradient can vanish
LOW_ESTIMATE_PROBE_COUNT = 8  # a saturating head scores the edits with the lowest estimates above those estimates
ROUNDING_TOLERANCE = 1e-3  # the fraction of the predicted change by which a score may exceed an equal estimate
MAX_EXACT_ROUND_SIZE = 100  # up to this many edits cost the same in float32 as in low precision


class FirstOrderScreen:
    """The gradient-based screen of one search.

    Args:
        table: The allowed edits and their bonuses.
        shortlist: The number of edits in the first round. Each later round about doubles the number scored.
        confidence_multiplier: The standard errors between an edit's estimate and its upper bound, before calibration.
    """

    def __init__(self, table: EditTable, shortlist: int, confidence_multiplier: float) -> None:
        self.table = table
        self.shortlist = shortlist
        self.confidence_multiplier = confidence_multiplier

    def __call__(self, state: State) -> SearchCoroutine[Candidates]:
        """Return the allowed edits that were scored in `state`, which very likely include the best."""
        table = self.table
        if not len(indices := table.open(state)):
            return Candidates.create_empty()
        estimates = (yield Ask(Level.SLOPE, state, table.pairs))[indices, 0]
        bonus = table.bonus[indices]
        changes = estimates - np.median(estimates)
        columns = table.columns[indices]
        scales = _compute_change_scales(changes, table.rows[indices], columns)

        # `scored`, `pending` and `probes` index into `indices`.
        scored = np.zeros(0, int)
        scores = np.zeros((0, 2))
        relative_error = 0.0
        pending = get_top_indices(log_p(estimates) + bonus, self.shortlist)
        is_unscored = np.ones(len(indices), bool)
        while len(pending):
            # 1. Score the pending edits, and compare the scores with the estimates.
            level = Level.EXACT if len(pending) <= MAX_EXACT_ROUND_SIZE else Level.ROUGH
            new_scores = yield Ask(level, state, table.pairs[indices[pending]])
            scored = np.concatenate([scored, pending])
            scores = np.concatenate([scores, new_scores])
            is_unscored[pending] = False
            errors = scores[:, 0] - estimates[scored]
            change_rms = _compute_rms(changes[scored])
            relative_error = max(relative_error, _compute_rms(errors) / change_rms if change_rms else np.inf)
            totals = log_p(scores[:, 0]) + bonus[scored]
            best_index = scored[totals.argmax()]
            best_total = totals.max()

            # 2. Set the width of the bounds, and select edits that probe an inaccurate estimate.
            bound_width = np.inf
            probes = np.zeros(0, int)
            if relative_error < 1:
                sigma = np.sqrt(2) * _compute_rms((errors / scales[scored]).clip(0))
                bound_scale = MIN_BOUND_SCALE + (relative_error / HIGH_RELATIVE_ERROR) ** 2
                bound_width = self.confidence_multiplier * bound_scale * sigma
            if relative_error > HIGH_RELATIVE_ERROR / 2:
                best_column = (columns == columns[best_index]).nonzero()[0]
                probes = np.union1d(best_column, get_top_indices(-estimates, LOW_ESTIMATE_PROBE_COUNT))
                if errors.max() < ROUNDING_TOLERANCE * change_rms:
                    bound_width = 0

            # 3. Find the edits that could still win. Since log p ≤ 0, they need a bonus of at least the best total.
            pending = (is_unscored & (bonus >= best_total)).nonzero()[0]
            if bound_width < np.inf:
                bounds = estimates[pending] + np.maximum(bound_width * scales[pending], errors.max())
                could_win = bounds + bonus[pending] > best_total  # a cheap prefilter, since log p(y) < y
                pending = pending[could_win]
                bounds = log_p(bounds[could_win]) + bonus[pending]
                top_indices = get_top_indices(bounds, len(scored))
                pending = pending[top_indices[bounds[top_indices] > best_total]]
            pending = np.union1d(pending, probes[is_unscored[probes]])
        order = scored.argsort()
        return Candidates(indices[scored[order]], scores[order])


def _compute_change_scales(changes: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Compute s_ij up to a constant factor: the RMS of the `changes` in an edit's row, times that in its column."""
    squares = changes**2
    squares += SCALE_FLOOR * squares.mean()
    row_means, column_means = (np.bincount(group, squares) / np.bincount(group).clip(1) for group in (rows, columns))
    return np.sqrt(row_means[rows] * column_means[columns])


def _compute_rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))
