"""Refit an objectness so that its masks omit parts of the object sooner than they include background."""

import torch
from torch import Tensor

from cfxlab.regions.features import solve_ridge
from cfxlab.regions.geometry import resize
from cfxlab.regions.masks import NEUTRAL_OBJECTNESS, segment_objects

FIT_OFFSETS = (0.2, 0.08)  # subtracted from the objectness in each round of self-training
RIDGE = 0.05
TIGHT_OFFSET = 0.16
MIN_RELATIVE_AREA = 0.35  # of the loose object, below which the refitted objectness has lost it


def fit_tight_objectness(objectness: Tensor, features: Tensor, images: Tensor) -> Tensor:
    """Return the weights and bias [d + 1] of a regression to the masks that its own lowered output leads to.

    Args:
        objectness: [n, rows, columns] the objectness to start from.
        features: [n, rows, columns, d] raw features.
        images: [n, 3, h, w] their crops in [0, 1].
    """
    mean = features.mean((0, 1, 2))
    cells = (features - mean).flatten(0, 2)
    covariance = (cells.T @ cells / len(cells)).cpu()
    for offset in FIT_OFFSETS:
        coverage = resize(segment_objects(images, objectness - offset), objectness.shape[1:], "area").flatten()
        weights = solve_ridge(covariance, (coverage @ cells / len(cells)).cpu(), RIDGE).to(cells.device)
        objectness = (cells @ weights + coverage.mean()).view_as(objectness)
    return torch.cat([weights, (coverage.mean() - mean @ weights)[None]])


def tighten_objectness(objectness: Tensor, features: Tensor, affine: Tensor) -> Tensor:
    """Return the objectness [n, rows, columns] of `features` under `affine`, a result of `fit_tight_objectness`.

    An image whose object would be lost gets its loose `objectness`, lowered.
    """
    tight = features @ affine[:-1] + affine[-1] - TIGHT_OFFSET
    tight_area, loose_area = ((maps > NEUTRAL_OBJECTNESS).sum((1, 2), keepdim=True) for maps in (tight, objectness))
    return tight.where(tight_area >= MIN_RELATIVE_AREA * loose_area, objectness - FIT_OFFSETS[0])
