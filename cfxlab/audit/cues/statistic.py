"""The base of the cues that are detected by one statistic of an image."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from itertools import batched

import torch
from scipy import stats
from torch import Tensor

from cfxlab.audit.cues.base import Cue
from cfxlab.data.base import Sample
from cfxlab.utils.transfer import upload

TRIMMED_FRACTION = 0.2  # of the images at each end, left out of a class's mean because not all contain the cue
MIN_SQUARED_DISTANCE = 1e-12


class StatisticCue(Cue):
    """A cue that an image contains if its statistic is nearer to the examples' mean than to the negatives' mean."""

    @abstractmethod
    def compute_statistic(self, samples: Sequence[Sample]) -> Tensor:
        """Return the values [n, d] that measure the cue in the unedited images."""

    @cached_property
    def negative_mean(self) -> Tensor:
        """[d] the trimmed mean statistic of the negatives."""
        return self._compute_mean(self.negatives)

    @cached_property
    def mean_difference(self) -> Tensor:
        """[d] the examples' trimmed mean statistic minus the negatives'."""
        return self._compute_mean(self.examples) - self.negative_mean

    def compute_batch_strength(self, samples: Sequence[Sample]) -> Tensor:
        """Project each statistic onto the line from the negatives' mean (0) to the examples' mean (2)."""
        offsets = self.compute_statistic(samples) - self.negative_mean
        return 2 * offsets @ self.mean_difference / (self.mean_difference.square().sum() + MIN_SQUARED_DISTANCE)

    def _compute_mean(self, samples: Sequence[Sample]) -> Tensor:
        statistics = torch.cat([self.compute_statistic(batch) for batch in batched(samples, self.images.batch_size)])
        return upload(stats.trim_mean(statistics.cpu().numpy(), TRIMMED_FRACTION), self.images.device)
