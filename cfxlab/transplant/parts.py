"""Match positions by keypoints, and compute the parts term of the objective."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cfxlab.regions.alignment import DescriptorBatch
from cfxlab.regions.geometry import compute_gaussian, get_cell_centers, sample_points, transform_points
from cfxlab.regions.overlays import Region
from cfxlab.utils.transfer import cache_constant, upload

CELL_SIDE = 1 / 7  # in crop units: a cell of the papers' 7×7 grid, which is the unit of the tolerance D
PART_SIGMA = 0.07  # in crop units: how far from a keypoint a position still counts as that part
MIN_PART_NORM = 0.5
MIN_TOLERANCE = 1e-9


def compute_part_distances(keypoints: np.ndarray, others: np.ndarray, part_indices: Sequence[int]) -> np.ndarray:
    """Return the distance [..., k] from each of `keypoints` [k, 2] to the nearest of `others` of the same part.

    `others` is [..., k, 2], and `part_indices` gives each keypoint's part. A distance is infinite if either is hidden.
    """
    is_same_part = np.equal.outer(part_indices, part_indices)
    offsets: np.ndarray = keypoints[:, None] - others[..., None, :, :]
    distances = np.linalg.norm(offsets, axis=-1)
    return np.where(is_same_part & ~np.isnan(distances), distances, np.inf).min(-1)


def compute_parts_terms(
    regions: Sequence[Region], keypoints: np.ndarray, part_indices: Sequence[int], tolerance: float
) -> np.ndarray:
    """Return the mean credit, from 0 to 1, of the query's keypoints in each region. It is 0 in a region with none.

    A keypoint gets full credit if the donor's keypoint of the same part lands within half a cell of it. Beyond that,
    the credit falls to 0 over `tolerance` cells.

    Args:
        regions: One or more regions.
        keypoints: [1 + donors, k, 2] in crop units, with the query's first.
        part_indices: The part of each keypoint.
        tolerance: The paper's D.
    """
    mask_rows = {mask: row for row, mask in enumerate(dict.fromkeys(region.mask for region in regions))}
    signed_distances = torch.from_numpy(np.array([mask.signed_distance for mask in mask_rows]))
    points = torch.from_numpy(np.nan_to_num(keypoints[0], nan=-1)).float().expand(len(mask_rows), -1, -1)
    inside = sample_points(signed_distances, points, regions[0].mask.extent).numpy() > 0
    inside = inside[[mask_rows[region.mask] for region in regions]]

    to_query = np.linalg.inv([region.transform for region in regions])
    moved = transform_points(keypoints[[1 + region.donor for region in regions]], to_query)
    excess = compute_part_distances(keypoints[0], moved, part_indices) / CELL_SIDE - 0.5
    credits = (1 - excess / max(tolerance, MIN_TOLERANCE)).clip(0, 1)
    return (credits * inside).sum(1) / inside.sum(1).clip(1)


def mix_part_similarity(
    similarity: Tensor, batch: DescriptorBatch, keypoints: Tensor, part_indices: tuple[int, ...]
) -> Tensor:
    """Average the features' `similarity` with that of the parts, wherever both images have keypoints.

    Args:
        similarity: [queries, donors, query cells, donor cells].
        batch: The images.
        keypoints: [queries, 1 + donors, k, 2] in crop units, NaN where hidden.
        part_indices: The part of each keypoint.
    """
    positions = get_cell_centers(batch.features.shape[2:4], batch.extent, similarity.device).flatten(0, 1)
    distances = (positions[:, None] - keypoints[:, :, None]).square().sum(-1).sqrt().nan_to_num(nan=torch.inf)
    maps = compute_gaussian(distances / PART_SIGMA) @ _get_membership(part_indices, similarity.device)
    maps = maps / maps.norm(dim=-1, keepdim=True).clamp(min=MIN_PART_NORM)
    has_keypoints = maps.amax((2, 3), keepdim=True) > 0
    return similarity.lerp(maps[:, :1] @ maps[:, 1:].mT, (has_keypoints[:, :1] & has_keypoints[:, 1:]) / 2)


@cache_constant
def _get_membership(part_indices: tuple[int, ...], device: torch.device) -> Tensor:
    """Return the one-hot matrix [keypoints, parts]."""
    return upload(np.eye(max(part_indices) + 1, dtype=np.float32)[list(part_indices)], device)
