"""Per-query metrics of latent counterfactuals."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from cfxlab.core.metrics import Measures
from cfxlab.latent.optimize import EPSILON
from cfxlab.models.graph.feature_extractor import FeatureExtractor
from cfxlab.utils.batching import get_batch_policy

COUT_STEPS = 50  # the steps in which COUT turns a query into its counterfactual
NEIGHBOR_COUNT = 16  # the references inside and outside the target class that the semantic margin averages over


@dataclass(kw_only=True)
class Counterfactuals:
    """A batch of explanations, as the input of a metric function."""

    queries: Tensor  # [n, 3, h, w] in [0, 1]: the center crops at the generator's size
    images: Tensor  # the counterfactuals, in the same format
    views: tuple[Tensor, Tensor]  # the full queries and counterfactuals after the classifier's resize and crop
    source: Tensor  # [n] the predicted classes of the queries
    target: Tensor  # [n] the target classes
    classifier: FeatureExtractor
    judge: FeatureExtractor  # a robust network that no solver uses, with the classifier's classes
    references: Callable[[], tuple[Tensor, Tensor]]  # the judge's hidden features of training images, and their classes

    @cached_property
    def r_lpips(self) -> Tensor:
        """[n] perceptual distances from the queries, in the judge's features."""
        return compute_perceptual_distance(*map(self.judge.compute_feature_maps, (self.queries, self.images)))

    @cached_property
    def semantic_margin(self) -> Tensor:
        """[n] semantic margins, in the judge's last hidden layer."""
        return compute_semantic_margin(self.judge.compute_hidden_features(self.images), self.target, *self.references())


def to_measures(**columns: Tensor) -> list[Measures]:
    """Convert an [n] tensor for each metric to per-query measures, which a run averages."""
    rows = torch.stack([column.float() for column in columns.values()], dim=1).tolist()
    return [{name: (value, 1) for name, value in zip(columns, row, strict=True)} for row in rows]


def compute_perceptual_distance(first: list[Tensor], second: list[Tensor]) -> Tensor:
    """Compute LPIPS with equal weights, between two lists of feature maps [n, channels, h, w].

    Returns:
        [n] squared distances between unit feature vectors, averaged over positions and layers.
    """
    distances = [
        (F.normalize(a, dim=1) - F.normalize(b, dim=1)).square().sum(1) for a, b in zip(first, second, strict=True)
    ]
    return torch.stack([distance.flatten(1).mean(1) for distance in distances]).mean(0)


def compute_semantic_margin(features: Tensor, target: Tensor, references: Tensor, classes: Tensor) -> Tensor:
    """Compute (b − a) / (a + b), for the mean distances a and b to the nearest references in and outside the target.

    Args:
        features: [n, f] the counterfactuals' features.
        target: [n] their target classes.
        references: [m, f] the features of the reference images.
        classes: [m] their classes.

    Returns:
        [n] margins in [-1, 1].
    """
    distances = torch.cdist(features, references)
    neighbor_count = min(NEIGHBOR_COUNT, len(references))

    def compute_mean_distance(mask: Tensor) -> Tensor:
        nearest = distances.where(mask, torch.inf).topk(neighbor_count, largest=False).values
        return nearest.where(nearest.isfinite(), torch.nan).nanmean(1)  # a class may have fewer references

    is_target = classes == target[:, None]
    target_distance = compute_mean_distance(is_target)
    other_distance = compute_mean_distance(~is_target)
    return (other_distance - target_distance) / (target_distance + other_distance).clamp_min(EPSILON)


def compute_cout(
    queries: Tensor, images: Tensor, source: Tensor, target: Tensor, compute_logits: Callable[[Tensor], Tensor]
) -> Tensor:
    """Compute COUT: the area under p(target) − p(source) as the counterfactual's pixels are copied into the query.

    The pixels with the largest change are copied first.

    Args:
        queries: [n, 3, h, w] the query images.
        images: [n, 3, h, w] the counterfactuals.
        source: [n] the queries' predicted classes.
        target: [n] their target classes.
        compute_logits: Maps images to the classifier's logits.

    Returns:
        [n] areas in [-1, 1].
    """
    change = (images - queries).abs().sum(1, keepdim=True)
    rank = change.flatten(1).argsort(dim=1, descending=True, stable=True).argsort(dim=1).view_as(change)
    thresholds = torch.arange(COUT_STEPS + 1, device=rank.device)[:, None, None, None, None] * change[0].numel()
    steps_per_pass = max(1, get_batch_policy(rank.device).latent_pixel_count // change.numel())
    probabilities = []
    for batch in thresholds.split(steps_per_pass):
        mixed = torch.where(rank * COUT_STEPS < batch, images, queries).flatten(0, 1)
        probabilities.append(compute_logits(mixed.contiguous(memory_format=torch.channels_last)).softmax(1))
    curves = torch.cat(probabilities).unflatten(0, (-1, len(images))).permute(1, 2, 0)  # [n, classes, steps]
    rows = torch.arange(len(images), device=rank.device)
    return torch.trapezoid(curves[rows, target] - curves[rows, source], dx=1 / COUT_STEPS)


def measure_closeness(batch: Counterfactuals) -> list[Measures]:
    """Measure each counterfactual's distance from its query: R-LPIPS, L1 and L2."""
    change = (batch.images - batch.queries).flatten(1)
    return to_measures(r_lpips=batch.r_lpips, l1=change.abs().mean(1), l2=change.square().mean(1).sqrt())


def measure_faithfulness(batch: Counterfactuals) -> list[Measures]:
    """Measure each counterfactual's similarity to the target class: semantic margin, judge agreement and COUT."""

    def compute_logits(model_inputs: Tensor) -> Tensor:
        return batch.classifier.forward_cropped(model_inputs).logits

    return to_measures(
        semantic_margin=batch.semantic_margin,
        judge_agreement=batch.judge.compute_logits(batch.images).argmax(1) == batch.target,
        cout=compute_cout(*batch.views, batch.source, batch.target, compute_logits),
    )
