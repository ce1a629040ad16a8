"""Train the head of a cut classifier on the cached feature maps of its frozen trunk."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from cfxlab.data.base import Sample
from cfxlab.inference.feature_maps import FeatureMaps
from cfxlab.models.graph.kernels import use_fast_kernels
from cfxlab.training.classifiers import ClassifierTrainingModule
from cfxlab.training.data import Batch, TrainingDataModule

FEATURE_DROPOUT = 0.5  # the regularization that replaces image augmentation, which cached features exclude


class FeatureDataModule(TrainingDataModule):
    """Batches whose `images` are unaugmented feature maps [n, d, h, w].

    Args:
        features: The trunk's feature maps.
        *args: The positional arguments of `TrainingDataModule`.
        **kwargs: Its `batch_size` and `seed`.
    """

    def __init__(self, features: FeatureMaps, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, mirror=False, max_shift=0, **kwargs)
        self.features = features

    def load_batch(self, samples: Sequence[Sample]) -> Batch:
        """Load the feature maps of `samples` on the CPU."""
        maps = self.features.predictor.predict_on_host(samples).permute(0, 3, 1, 2)
        return Batch(maps, torch.tensor([sample.label for sample in samples]))


class HeadTrainingModule(ClassifierTrainingModule):
    """Cross-entropy training of a head, with dropout on its input."""

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode for any `mode`: a hooked head runs the trunk, whose statistics must not change."""
        return super().train(False)

    def training_step(self, batch: Batch) -> Tensor:
        """Return the loss of `batch`."""
        with use_fast_kernels(batch.images.device):
            return super().training_step(replace(batch, images=F.dropout(batch.images, FEATURE_DROPOUT)))

    def evaluate_batch(self, batch: Batch, *, final: bool) -> dict[str, Tensor]:
        """Return the metrics of `ClassifierTrainingModule` for `batch` and `final`."""
        with use_fast_kernels(batch.images.device):
            return super().evaluate_batch(batch, final=final)
