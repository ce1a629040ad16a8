"""A statistical model that predicts the scores of all edits in one state from a scored sample.

The edits form a table. Row i is the query cell that is overwritten, column j the distractor cell that is copied, and
y_ij the target's log-odds after that edit. The model is

    y_ij = o_ij + a_i + b_j + ε_ij,        ε_ij ~ N(0, σ² · r_i · c_j)

    o_ij   a known offset: the gradient's estimate of the interaction of this row and this column
    a_i    the effect of overwriting query cell i
    b_j    the effect of copying distractor cell j
    c_j    the column's relative noise, which is fixed in advance: low-norm feature vectors have little effect
    r_i    the row's relative noise, which is estimated

The effects a and b have normal priors (see `Effects`). A fit yields their posterior means, and their posterior
variances σ² · u_i and σ² · v_j. With the confidence multiplier z, an unscored edit has the upper bound

    U_ij = o_ij + a_i + b_j + w · z · σ · √(r_i · c_j + u_i + v_j)

and is scored if it would win at that bound. Each new score is compared with its prediction to calibrate the bounds:
they are scaled by w = max(1, the largest z-score / EXPECTED_MAX_Z_SCORE).

The best edit has the highest total, log p(target) + bonus, where the bonus is known for every edit. A state is the set
of edits made so far. All variances in the code are in units of σ², so that nothing depends on the scale of the logits.
Arrays over the table are [columns, rows].
"""

from typing import NamedTuple

import numpy as np

from cfxlab.cells.search import log_p

SLOPE_RIDGE_PENALTY = 0.3  # on β² in the prior of `Effects`
EXPECTED_MAX_Z_SCORE = 3.1  # the largest z-score among a few hundred scores when the model holds
ROW_NOISE_PRIOR_COUNT = 4  # the prior r_i = 1 counts as this many scores
PARENT_SIGMA_PRIOR_COUNT = 100  # the σ of the parent state counts as this many scores
INITIAL_EFFECT_STD = 3  # the prior standard deviation of an effect in the first state, in units of σ
EFFECT_DRIFT_STD = 1  # the standard deviation of an effect's change after one more edit, in units of σ
REFERENCE_NORM_QUANTILE = 0.95  # feature norms are divided by this quantile
MIN_REFERENCE_NORM = 1e-30
COLUMN_NOISE_RANGE = 0.2, 1.5  # the bounds of c_j
MIN_DEGREES_OF_FREEDOM = 0.1  # per residual
MIN_SIGMA = 1e-9


class Effects:
    """The effects of all rows, or of all columns. The effect of a row or column (a group g) has the prior

        e_g = α + β · x_g + δ_g,        δ_g ~ N(0, σ² · s_g)

    so a group with no scores is predicted from its covariate x_g, and a group with many scores from those scores.

    Attributes:
        covariate: [groups] x_g, a known predictor of the effect, such as its value in the parent state.
        prior_variance: [groups] s_g.
        mean: [groups] the posterior mean of e_g. Before the first fit it is `initial_mean`, or zero.
        variance: [groups] the posterior variance of e_g.
        squared_deviations: Σ δ_g² / s_g at the posterior mean. It is large if the prior was too narrow.
    """

    def __init__(
        self, covariate: np.ndarray, prior_variance: np.ndarray, initial_mean: np.ndarray | None = None
    ) -> None:
        self.covariate = covariate
        self.prior_variance = prior_variance
        self.mean = np.zeros(len(covariate)) if initial_mean is None else initial_mean
        self.variance = prior_variance
        self.squared_deviations = 0.0

    def fit(self, groups: np.ndarray, weights: np.ndarray, observations: np.ndarray) -> np.ndarray:
        """Compute the posterior from observations y_k ~ N(e_groups[k], σ² / weights[k]).

        With n_g the sum of a group's weights and ȳ_g its weighted mean, the posterior is

            k_g = 1 / (1 + n_g · s_g),    mean = k_g · (α + β · x_g) + (1 − k_g) · ȳ_g,    variance = k_g · s_g

        Args:
            groups: [observations] the group of each observation.
            weights: [observations] the relative precision of each.
            observations: [observations] y.

        Returns:
            [observations] the fitted values.
        """
        # 1. Compute n_g, n_g · ȳ_g and k_g.
        counts = np.bincount(groups, weights, len(self.covariate))
        sums = np.bincount(groups, weights * observations, len(self.covariate))
        shrinkage = 1 / (1 + counts * self.prior_variance)

        # 2. Fit the line α + β · x_g by ridge regression of ȳ_g, whose precision about the line is n_g · k_g.
        precision = counts * shrinkage
        weighted_means = sums * shrinkage
        total_precision = precision.sum()
        centered = self.covariate - precision @ self.covariate / total_precision
        slope = weighted_means @ centered / (precision @ centered**2 + SLOPE_RIDGE_PENALTY)
        line = weighted_means.sum() / total_precision + slope * centered

        # 3. Add each group's deviation from the line, δ_g = s_g · n_g · k_g · (ȳ_g − line).
        weighted_residuals = weighted_means - precision * line
        self.mean = line + self.prior_variance * weighted_residuals
        self.variance = self.prior_variance * shrinkage
        self.squared_deviations = weighted_residuals**2 @ self.prior_variance
        return self.mean[groups]


class PossibleWinners(NamedTuple):
    """The edits whose upper bound exceeds the best total so far, ordered by column and then by row."""

    columns: np.ndarray
    rows: np.ndarray
    upper_bounds: np.ndarray  # of their totals, log p(U_ij) + bonus


class AdditiveScoreModel:
    """The score model of one state's table. Call `fit` before any other method.

    Attributes:
        rows: The effects a_i.
        columns: The effects b_j.
        column_noise: [columns] c_j.
        offsets: [columns, rows] o_ij.
        parent_sigma: The σ of the parent state, if there is one.
        bound_scale: w, which `calibrate_bounds` increases.
        sigma: σ, which `fit` sets.
        row_noise: [rows] r_i, which `fit` sets.
    """

    sigma: float
    row_noise: np.ndarray

    def __init__(
        self,
        rows: Effects,
        columns: Effects,
        column_noise: np.ndarray,
        *,
        offsets: np.ndarray,
        parent_sigma: float | None = None,
    ) -> None:
        self.rows = rows
        self.columns = columns
        self.column_noise = column_noise
        self.offsets = offsets
        self.parent_sigma = parent_sigma
        self.bound_scale = 1.0
        self._max_offsets = offsets.max(1)

    @classmethod
    def create_for_first_state(
        cls, column_scores: np.ndarray, norms: np.ndarray, offsets: np.ndarray
    ) -> AdditiveScoreModel:
        """Create the model of the state with no edits.

        Args:
            column_scores: [rows] the log-odds in one column, minus its offsets.
            norms: [columns] the norm of each column's feature vector. A larger norm predicts a larger, less certain
                and noisier effect.
            offsets: [columns, rows] o_ij.
        """
        norms = norms / max(np.quantile(norms, REFERENCE_NORM_QUANTILE), MIN_REFERENCE_NORM)
        column_noise = norms.clip(*COLUMN_NOISE_RANGE)
        row_count = len(column_scores)
        row_variance = np.full(row_count, INITIAL_EFFECT_STD**2, float)
        rows = Effects(np.zeros(row_count), row_variance, column_scores - column_scores.mean())
        columns = Effects(INITIAL_EFFECT_STD * norms, (INITIAL_EFFECT_STD * column_noise**2) ** 2)
        return cls(rows, columns, column_noise, offsets=offsets)

    def create_for_next_state(self) -> AdditiveScoreModel:
        """Create the model of a state with one more edit. Its priors are this model's posteriors plus the drift."""
        rows = self.rows
        columns = self.columns
        return AdditiveScoreModel(
            Effects(rows.mean / self.sigma, rows.variance + EFFECT_DRIFT_STD**2, rows.mean),
            Effects(columns.mean / self.sigma, columns.variance + (EFFECT_DRIFT_STD * self.column_noise**2) ** 2),
            self.column_noise,
            offsets=self.offsets,
            parent_sigma=self.sigma,
        )

    def fit(self, column_indices: np.ndarray, row_indices: np.ndarray, log_odds: np.ndarray) -> None:
        """Fit the model to all edits scored in this state.

        Args:
            column_indices: [edits] the column of each edit.
            row_indices: [edits] its row.
            log_odds: [edits] the target's log-odds after it.
        """
        rows = self.rows
        columns = self.columns
        weights = 1 / self.column_noise[column_indices]
        observations = log_odds - self.offsets[column_indices, row_indices]

        # 1. Fit b given a, and then a given b. One sweep suffices, since the next round's fit starts from this one.
        column_effects = columns.fit(column_indices, weights, observations - rows.mean[row_indices])
        row_effects = rows.fit(row_indices, weights, observations - column_effects)
        squared_errors = weights * (observations - column_effects - row_effects) ** 2

        # 2. Estimate σ² from the residuals and their degrees of freedom. Effects that are wider than their priors
        #    yield a second estimate. Take the larger one, and pool it with the parent state's.
        leverage = weights * (rows.variance[row_indices] + columns.variance[column_indices])
        degrees_of_freedom = np.maximum(1 - leverage, MIN_DEGREES_OF_FREEDOM)
        count = len(observations)
        residual_variance = squared_errors.sum() / degrees_of_freedom.sum()
        total_variance = (squared_errors.sum() + rows.squared_deviations + columns.squared_deviations) / count
        sum_of_squares = count * max(residual_variance, total_variance)
        if self.parent_sigma is not None:
            sum_of_squares += PARENT_SIGMA_PRIOR_COUNT * self.parent_sigma**2
            count += PARENT_SIGMA_PRIOR_COUNT
        self.sigma = max(MIN_SIGMA, float(np.sqrt(sum_of_squares / count)))

        # 3. Estimate r_i, since some query cells are much more sensitive to their new value than others.
        observed = np.bincount(row_indices, squared_errors / self.sigma**2, len(rows.mean))
        expected = np.bincount(row_indices, degrees_of_freedom, len(rows.mean))
        self.row_noise = (observed + ROW_NOISE_PRIOR_COUNT) / (expected + ROW_NOISE_PRIOR_COUNT)

    def calibrate_bounds(self, column_indices: np.ndarray, row_indices: np.ndarray, log_odds: np.ndarray) -> None:
        """Widen the bounds if an edit that was not used in `fit` scores far above its prediction.

        Args:
            column_indices: [edits] the column of each new edit.
            row_indices: [edits] its row.
            log_odds: [edits] the target's log-odds after it.
        """
        observations = log_odds - self.offsets[column_indices, row_indices]
        errors = observations - self.rows.mean[row_indices] - self.columns.mean[column_indices]
        max_z_score = (errors / (self.sigma * np.sqrt(self._compute_variance(column_indices, row_indices)))).max()
        self.bound_scale = max(self.bound_scale, max_z_score / EXPECTED_MAX_Z_SCORE)

    def find_possible_winners(
        self, bonus: np.ndarray, *, max_bonus: np.ndarray, best_total: float, confidence_multiplier: float
    ) -> PossibleWinners:
        """Find the edits for which log p(U_ij) + bonus exceeds `best_total`.

        Args:
            bonus: [columns, rows] the term that the objective adds to log p, or −∞ to exclude an edit.
            max_bonus: [columns] an upper bound on the bonus in each column.
            best_total: The total to exceed.
            confidence_multiplier: The number of standard errors in the upper bound U.
        """
        rows = self.rows
        columns = self.columns
        bound_width = self.bound_scale * confidence_multiplier * self.sigma

        # Steps 1 and 2 are prefilters. They use each column's maximum variance, and log p(y) ≤ min(y, 0).
        # 1. Drop the columns that cannot win even in the best row.
        max_variance = self.row_noise.max() * self.column_noise + (columns.variance + rows.variance.max())
        column_bounds = columns.mean + bound_width * np.sqrt(max_variance)
        best_row_effects = rows.mean.max() + self._max_offsets
        kept_columns = (np.minimum(column_bounds + best_row_effects, 0) + max_bonus > best_total).nonzero()[0]

        # 2. In the remaining columns, drop the edits that cannot win.
        bonus = bonus[kept_columns]
        loose_bounds = column_bounds[kept_columns, None] + rows.mean
        loose_bounds += self.offsets[kept_columns]
        flat_indices = np.flatnonzero((bonus > best_total) & (loose_bounds + bonus > best_total))
        kept_column_indices, row_indices = np.divmod(flat_indices, len(rows.mean))
        column_indices = kept_columns[kept_column_indices]

        # 3. Replace the maximum variance with each remaining edit's own, which yields U_ij.
        variance = self._compute_variance(column_indices, row_indices)
        correction = bound_width * (np.sqrt(variance) - np.sqrt(max_variance[column_indices]))
        totals = log_p(loose_bounds.take(flat_indices) + correction) + bonus.take(flat_indices)
        could_win = totals > best_total
        return PossibleWinners(column_indices[could_win], row_indices[could_win], totals[could_win])

    def _compute_variance(self, column_indices: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
        """Compute r_i · c_j + u_i + v_j for each edit."""
        noise = self.column_noise[column_indices] * self.row_noise[row_indices]
        return noise + self.rows.variance[row_indices] + self.columns.variance[column_indices]
