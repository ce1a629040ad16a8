"""The paired test of a cue: the model's output on images with the cue added or removed, against their controls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from cfxlab.audit.cues.base import Cue, Donors
from cfxlab.audit.images import ImageBatch
from cfxlab.core.metrics import compute_paired_difference
from cfxlab.core.reference_index import get_top_classes
from cfxlab.data.base import Sample

# The directions of a test. They are also keys in `findings.json` and `repair.json`.
ADDED = "added"
REMOVED = "removed"

FALSE_DISCOVERY_RATE = 0.05
MAX_LOG_ODDS = 1000  # a model that outputs probabilities can have infinite ones
MIN_STANDARD_ERROR = 1e-9

type LogitFunction = Callable[[Tensor], Tensor]  # from crops [n, 3, h, w] to float32 logits [n, classes]


class Effect(NamedTuple):
    """An estimate and the bounds of its 95% interval."""

    value: float
    low: float
    high: float


class Trial(NamedTuple):
    """An image to edit, and its two donors."""

    sample: Sample
    positive: Sample
    negative: Sample


def compute_log_odds(logits: Tensor, target: int) -> np.ndarray:
    """Return log(p / (1 − p)) [n] for the probability p of `target`, or 0 for a row of `logits` that has a NaN."""
    others = torch.cat([logits[:, :target], logits[:, target + 1 :]], 1)
    return (logits[:, target] - others.logsumexp(1)).nan_to_num().clamp(-MAX_LOG_ODDS, MAX_LOG_ODDS).cpu().numpy()


def edit_images(cue: Cue, direction: str, trials: Sequence[Trial]) -> tuple[ImageBatch, ImageBatch]:
    """Return the images of `trials` with `cue` added or removed, according to `direction`, and their controls."""
    samples, positives, negatives = zip(*trials, strict=True)
    batch = cue.images.load(samples)
    donors = Donors(positives, negatives)
    if direction == ADDED:
        return cue.add_to(batch, donors), cue.add_control_to(batch, donors)
    return cue.remove_from(batch, donors), cue.remove_control_from(batch, donors)


@dataclass(frozen=True, eq=False)
class PairedTest:
    """The model's output on edited images and their controls.

    Attributes:
        cue: The tested cue.
        direction: `ADDED` or `REMOVED`.
        trials: The edits so far.
        predictions: [n, 2] the predicted classes of each edited image and of its control.
        log_odds: [n, 2] the log-odds of the cue's class on both.
    """

    cue: Cue
    direction: str
    trials: Sequence[Trial] = ()
    predictions: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), int))
    log_odds: np.ndarray = field(default_factory=lambda: np.zeros((0, 2)))

    def run(self, trials: Sequence[Trial], compute_logits: LogitFunction) -> PairedTest:
        """Return the test with the results of further `trials`, from the model `compute_logits`."""
        if not trials:
            return self
        batches = (
            edit_images(self.cue, self.direction, batch) for batch in batched(trials, self.cue.images.batch_size)
        )
        logits = torch.cat(
            [compute_logits(torch.stack([batch.pixels for batch in pair], 1).flatten(0, 1)) for pair in batches]
        )
        return PairedTest(
            self.cue,
            self.direction,
            [*self.trials, *trials],
            np.r_[self.predictions, get_top_classes(logits).reshape(-1, 2)],
            np.r_[self.log_odds, compute_log_odds(logits, self.cue.target).reshape(-1, 2)],
        )

    @property
    def is_target_with_cue(self) -> np.ndarray:
        """[n] whether the version of each image that contains the cue is predicted as the cue's class."""
        return self.predictions[:, int(self.direction == REMOVED)] == self.cue.target

    @property
    def is_target_without_cue(self) -> np.ndarray:
        """[n] whether the version that lacks the cue is predicted as the cue's class."""
        return self.predictions[:, int(self.direction == ADDED)] == self.cue.target

    @property
    def flipped_indices(self) -> list[int]:
        """The indices of the trials that are predicted as the cue's class with the cue, but not without it."""
        return np.flatnonzero(self.is_target_with_cue & ~self.is_target_without_cue).tolist()

    @property
    def gains(self) -> np.ndarray:
        """[n] the log-odds with the cue minus those without it."""
        return (self.log_odds[:, 0] - self.log_odds[:, 1]) * (1 if self.direction == ADDED else -1)

    @cached_property
    def units(self) -> np.ndarray:
        """[n] the index of each trial's independent unit. Additions from one donor form one, unless all share it."""
        donor_ids, indices = np.unique([trial.positive.id for trial in self.trials], return_inverse=True)
        shares_donors = self.direction == ADDED and self.cue.has_donors and len(donor_ids) > 1
        return indices if shares_donors else np.arange(len(self.trials))

    @cached_property
    def logit_effect(self) -> Effect:
        """The mean gain in log-odds, with a t interval."""
        return estimate_mean(self.gains, self.units)[0]

    @cached_property
    def p_value(self) -> float:
        """The p-value of the one-sided t-test. The null hypothesis is no more gain than the control's."""
        return estimate_mean(self.gains, self.units)[1]

    @cached_property
    def effect(self) -> Effect:
        """The rate of the cue's class with the cue minus that without it.

        Its interval is that of Agresti and Min, widened to the t interval if trials with a common donor are correlated.
        """
        ones = np.ones(len(self.trials))
        rows = np.c_[self.is_target_without_cue, ones], np.c_[self.is_target_with_cue, ones]
        value, low, high = compute_paired_difference(*rows) or (0, -1, 1)
        if len(set(self.units)) < len(self.trials):
            clustered = estimate_mean(rows[1][:, 0] - rows[0][:, 0], self.units)[0]
            low = max(-1, min(low, clustered.low))
            high = min(1, max(high, clustered.high))
        return Effect(float(value), float(low), float(high))


def estimate_mean(values: np.ndarray, units: np.ndarray) -> tuple[Effect, float]:
    """Return the mean of `values` [n] with a cluster-robust t interval, and the p-value of its being positive.

    Args:
        values: The observations.
        units: [n] indices from 0. Only observations of different units are assumed to be independent.
    """
    mean = float(values.mean()) if len(values) else 0.0
    unit_count = len(set(units))
    if unit_count < 2:
        return Effect(mean, -2.0 * MAX_LOG_ODDS, 2.0 * MAX_LOG_ODDS), 1.0
    residuals = np.bincount(units, values - mean)
    error = max(MIN_STANDARD_ERROR, np.sqrt(np.square(residuals).sum() * unit_count / (unit_count - 1)) / len(values))
    low, high = stats.t.interval(0.95, unit_count - 1, mean, error)
    return Effect(mean, float(low), float(high)), float(stats.t.sf(mean / error, unit_count - 1))


def check_significance(tests: Sequence[PairedTest], dropped_count: int = 0) -> list[bool]:
    """Return whether each test has a log-odds interval above 0, and passes the Benjamini-Hochberg procedure.

    Args:
        tests: The finished tests.
        dropped_count: The number of further tests that were stopped early. Each counts with a p-value of 1.
    """
    p_values = [test.p_value for test in tests] + [1.0] * dropped_count
    adjusted_p_values = stats.false_discovery_control(p_values)[: len(tests)] if tests else []
    return [
        bool(p_value <= FALSE_DISCOVERY_RATE and test.logit_effect.low > 0)
        for p_value, test in zip(adjusted_p_values, tests, strict=True)
    ]
