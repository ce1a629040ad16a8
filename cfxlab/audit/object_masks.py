"""Decide whether the object masks hold on a class's images, and whether a region lies on the object."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cfxlab.audit.images import ImageStore
from cfxlab.data.base import Sample
from cfxlab.regions.descriptors import REGION_GRID_SIDE
from cfxlab.regions.geometry import Shape, get_extent, get_grid_shape, resize
from cfxlab.regions.morphology import dilate

MAX_CHECKED_IMAGES = 20
NEIGHBOR_COUNT = 10
MIN_CONSISTENCY = 0.5
MIN_OBJECT_COVERAGE = 0.05  # of a cell of the region grid that counts as object
OBJECT_MARGIN = 2  # cells of the region grid around the object that never count as context
MAX_CONTEXT_OVERLAP = 0.25  # the fraction of a context region that lies on the object or in that margin
MIN_PART_OVERLAP = 0.5  # the fraction of a part that lies on the object
MIN_ATTACHED_OVERLAP = 0.15  # the same for one example, below which it is detached from the object
MAX_DETACHED_FRACTION = 0.15  # of a part's examples; a mark at a random position has more


def get_region_grid(images: ImageStore) -> Shape:
    """Return the rows and columns of the grid on which the masks of cues lie."""
    return get_grid_shape(get_extent(images.size), REGION_GRID_SIDE)


def load_object_coverage(images: ImageStore, samples: Sequence[Sample]) -> Tensor:
    """Return the fraction [n, region grid] of each cell that the object covers."""
    return resize(images.load_object_masks(samples)[:, 0], get_region_grid(images), "area")


def load_object_surroundings(images: ImageStore, samples: Sequence[Sample], margin: int = OBJECT_MARGIN) -> Tensor:
    """Return [n, region grid], 1 on the object and within `margin` cells of it."""
    return dilate((load_object_coverage(images, samples) > MIN_OBJECT_COVERAGE).float(), margin)


def check_object_masks(images: ImageStore, samples: Sequence[Sample]) -> bool:
    """Return whether the object masks of one class's `samples` can tell object from context.

    A user's masks always can. Masks that are estimated without an auxiliary network never can.
    """
    if images.dataset.has_user_masks or not images.extractor.aux:
        return images.dataset.has_user_masks
    samples = samples[:MAX_CHECKED_IMAGES]
    features = images.load_cell_features(samples)
    coverage = resize(images.load_object_masks(samples)[:, 0], features.shape[1:3], "area")
    return compute_mask_consistency(features.flatten(1, 2), coverage.flatten(1)) >= MIN_CONSISTENCY


def compute_mask_consistency(features: Tensor, coverage: Tensor) -> float:
    """Return the mean soft IoU of each mask with the mask that the most similar cells of the other images predict.

    It is near 1 if the masks select the same thing in every image, and low if there is no separable object.

    Args:
        features: Unit vectors [n, cells, d].
        coverage: [n, cells] the fraction of each cell that its image's mask covers.
    """
    predictions = []
    for index, cells in enumerate(features):
        similarity = (cells @ features.flatten(0, 1).T).unflatten(1, coverage.shape)
        similarity[:, index] = -torch.inf
        predictions.append(coverage.flatten()[similarity.flatten(1).topk(NEIGHBOR_COUNT).indices].mean(1))
    predicted = torch.stack(predictions)
    return float(
        (torch.minimum(predicted, coverage).sum(1) / torch.maximum(predicted, coverage).sum(1)).nan_to_num().mean()
    )


def locate_region(images: ImageStore, samples: Sequence[Sample], masks: Tensor) -> bool | None:
    """Return whether `masks` [n, region grid] of `samples` lie on the object, or None if they lie on and off it."""
    if (masks * load_object_surroundings(images, samples)).sum() <= MAX_CONTEXT_OVERLAP * masks.sum():
        return False
    overlaps = (masks * load_object_coverage(images, samples)).sum((1, 2))
    is_detached = overlaps < MIN_ATTACHED_OVERLAP * masks.sum((1, 2))
    is_part = (overlaps.sum() >= MIN_PART_OVERLAP * masks.sum()) & (is_detached.float().mean() <= MAX_DETACHED_FRACTION)
    return True if is_part else None
