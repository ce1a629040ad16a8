"""Predict each candidate's gain from the few that have been measured, so that few need measuring.

The gain of candidate a, as a fraction of the margin range, is modeled as a Gaussian process:

    mean(a)     = overlap(a, a) · MEAN_GAIN · (1 + its donor's margin above the donors' median, over the margin range)
    cov(a, b)   = overlap(a, b) · (MASK_STD² + DONOR_STD² · [same donor]) + NOISE_STD² · [a is b]

overlap(a, b) is the fraction of the query's evidence that both cover and that no earlier region has replaced. The
constants are rounded from a fit to 1,944 measured candidates of 36 CUB queries.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from cfxlab.transplant.problem import Problem

MEAN_GAIN = 0.8
MASK_STD = 0.33
DONOR_STD = 0.36
NOISE_STD = 0.04
UCB_STD_MULTIPLIER = 1.0  # standard deviations that the upper confidence bound adds to a prediction


class GainModel:
    """The gains measured on one query, and the predictions that follow from them.

    Args:
        problem: The query.
        evidence: A map on the region grid that sums to 1: the estimated saliency.
    """

    def __init__(self, problem: Problem, evidence: np.ndarray) -> None:
        self._root_evidence = np.sqrt(evidence.ravel())
        above_median = (problem.donor_margins - np.median(problem.donor_margins)) / problem.margin_range
        self._donor_strengths = MEAN_GAIN * (1 + above_median.clip(-1, 1))
        # Each row is a vector over the region grid, and the product of two is their overlap.
        self._covers = np.zeros((0, evidence.size), np.float32)
        self._overlaps = np.zeros((0, 0))
        self._measured_rows = np.zeros(0, int)
        self._measured_donors = np.zeros(0, int)
        self._gains = np.zeros(0)
        self._first_row = 0  # that of the current step's first mask

    def start_step(self, alphas: np.ndarray) -> None:
        """Set the masks [m, cells] that later indices refer to, each reduced by what earlier regions have replaced."""
        kept_rows, self._measured_rows = np.unique(self._measured_rows, return_inverse=True)
        self._first_row = len(kept_rows)
        self._covers = np.concatenate([self._covers[kept_rows], alphas * self._root_evidence])
        covers = torch.from_numpy(self._covers)
        self._overlaps = (covers @ covers.T).double().numpy()  # NumPy's BLAS threads would compete with torch's

    def observe(self, mask_indices: np.ndarray, donors: np.ndarray, gains: np.ndarray) -> None:
        """Record the measured `gains` of the candidates with these `mask_indices` and `donors`."""
        self._measured_rows = np.concatenate([self._measured_rows, self._first_row + mask_indices])
        self._measured_donors = np.concatenate([self._measured_donors, donors])
        self._gains = np.concatenate([self._gains, gains])

    def select_by_ucb(
        self, mask_indices: np.ndarray, donors: np.ndarray, score: Callable[[np.ndarray], np.ndarray], count: int
    ) -> Sequence[int]:
        """Return the indices of the `count` candidates to measure next, by their upper confidence bounds.

        Args:
            mask_indices: [n] each candidate's mask.
            donors: [n] its donor.
            score: Returns each candidate's value, given a gain for each.
            count: How many to select.
        """
        rows = np.concatenate([self._measured_rows, self._first_row + mask_indices])
        donors = np.concatenate([self._measured_donors, donors])
        measured_count = len(self._gains)

        def get_covariance(index: int | slice) -> np.ndarray:
            is_same_donor = donors[index, None] == donors
            return self._overlaps[rows[index]][..., rows] * (MASK_STD**2 + DONOR_STD**2 * is_same_donor)

        self_overlaps = self._overlaps.diagonal()[rows]
        means = self_overlaps * self._donor_strengths[donors]
        covariance = get_covariance(slice(measured_count))
        whitening = np.linalg.inv(
            np.linalg.cholesky(covariance[:, :measured_count] + NOISE_STD**2 * np.eye(measured_count))
        )
        factors = whitening @ covariance  # the posterior covariance is the prior's − FᵀF
        means += (whitening @ (self._gains - means[:measured_count])) @ factors
        variances = self_overlaps * (MASK_STD**2 + DONOR_STD**2) - (factors**2).sum(0)

        selected: list[int] = []
        for _ in range(min(count, len(mask_indices))):
            bounds = score((means + UCB_STD_MULTIPLIER * np.sqrt(variances.clip(0)))[measured_count:])
            bounds[selected] = -np.inf
            selected.append(int(bounds.argmax()))
            # Measuring it will inform about similar candidates, so the next choice should be a different one.
            index = measured_count + selected[-1]
            row = get_covariance(index) - factors[:, index] @ factors
            factors = np.vstack([factors, row / np.sqrt(max(row[index], 0) + NOISE_STD**2)])
            variances -= factors[-1] ** 2
        return selected
