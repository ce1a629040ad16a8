"""Align each donor with its query at each region mask, by a shift, a scale, a rotation and perhaps a mirroring.

In shapes, q is the number of queries, d that of each query's donors, and m that of its masks. A *pose* is five numbers:
the log of the scale, the angle, the donor's x and y that correspond to the mask's center, and −1 if the donor is
mirrored or else 1.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cfxlab.regions.clustering import sample_by_weight
from cfxlab.regions.descriptors import ImageDescriptor
from cfxlab.regions.geometry import Extent, blur, get_cell_centers, resize, sample_points
from cfxlab.utils.transfer import cache_constant, upload

CLASS_COMPONENT = 0.7  # the fraction of an object's mean feature that is subtracted: it encodes the class, not the part
CELL_COUNT = 32  # feature cells of the query that take part in one alignment
CELL_FALLOFF = 0.03  # in crop units: how fast the weight of a cell decays outside the mask
MAX_CELL_DISTANCE = 0.5
MIN_RELIABILITY = 0.05

MATCH_COUNT = 8  # donor cells that each query cell may match
MATCH_TEMPERATURE = 0.07
BACKGROUND_MATCH_WEIGHT = 0.02  # of a donor cell with no object, against about 1
MATCH_RADII = (0.2, 0.12, 0.08, 0.06)  # the residual at which a match loses weight, in successive iterations
SCALE_STIFFNESS = 0.001  # regularizes the fit toward the ratio of the objects' sizes, with no rotation
SCALE_CORRECTION = 1.15  # soft matches shrink toward their mean, which makes the fitted scale too small
RELATIVE_SCALE_RANGE = (0.3, 3)

BOUNDARY_POINT_COUNT = 96  # positions at which the two objects' masks are compared
BOUNDARY_SIGMA = 2.5  # cells of the region grid
CROSSING_WIDTH = 0.03  # in crop units
INTERIOR_DENSITY = 0.25  # of the points inside the mask, against 1 where its edge crosses the object's boundary
MIN_DENSITY = 1e-4

BOUNDARY_WEIGHT = 0.6  # of the masks' mismatch, beside the features' similarity
DISTORTION_WEIGHT = 0.05
ENLARGEMENT_WEIGHT = 0.1  # an enlarged donor looks blurred
FREE_LOG_ENLARGEMENT = 0.4
STEP_SIZES = (1.0, 1.0, 0.7, 0.7, 0.4, 0.4)  # of the pattern search
UNIT_STEP = (0.14, 0.14, 0.02, 0.02, 0.0)  # in each number of a pose
EPSILON = 1e-3


class DescriptorBatch(NamedTuple):
    """Stacked descriptors on one device. Along the second axis, the query comes first and its donors follow.

    Attributes:
        features: [q, 1 + d, rows, columns, channels].
        cell_coverage: [q, 1 + d, rows, columns].
        coverage: [q, 1 + d, region grid].
        is_counted: [q, d] false for a donor that only pads the batch by repeating an earlier one.
        extent: The extent of the crops.
    """

    features: Tensor
    cell_coverage: Tensor
    coverage: Tensor
    is_counted: Tensor
    extent: Extent

    @classmethod
    def from_descriptors(cls, groups: Sequence[Sequence[ImageDescriptor]], donor_count: int) -> DescriptorBatch:
        """Stack `groups`, each of a query and its donors, which `get_padded_indices` repeats up to `donor_count`."""
        descriptors = [group[index] for group in groups for index in get_padded_indices(len(group) - 1, donor_count)]
        features = torch.stack([descriptor.features for descriptor in descriptors]).float()
        cell_coverage = upload(np.stack([descriptor.cell_coverage for descriptor in descriptors]), features.device)
        coverage = upload(np.stack([descriptor.coverage for descriptor in descriptors]), features.device)
        stacks = (tensor.unflatten(0, (len(groups), -1)) for tensor in (features, cell_coverage, coverage))
        is_counted = np.array([np.arange(donor_count) < len(group) - 1 for group in groups])
        return cls(*stacks, upload(is_counted, features.device), descriptors[0].extent)  # type: ignore[call-arg]


def get_padded_indices(donor_count: int, padded_count: int) -> list[int]:
    """Return 0 for a query, and then `padded_count` indices that cycle through its donors, from 1 to `donor_count`."""
    return [0, *(1 + index % donor_count for index in range(padded_count))]


def compute_similarity(batch: DescriptorBatch) -> Tensor:
    """Return the cosines [q, d, query cells, donor cells] of the features."""
    features = batch.features.flatten(2, 3)
    coverage = batch.cell_coverage.flatten(2)[:, :, None]
    means = coverage @ features / (coverage.sum(3, keepdim=True) + 1)
    centered = F.normalize(features - CLASS_COMPONENT * means, dim=-1)
    return centered[:, :1] @ centered[:, 1:].mT


def align_donors(batch: DescriptorBatch, signed_distances: Tensor, similarity: Tensor) -> tuple[Tensor, Tensor]:
    """Fit a pose to the feature matches, and adjust it so that the objects' boundaries meet too.

    Args:
        batch: The queries and their donors.
        signed_distances: [q, m, region grid] the masks.
        similarity: [q, d, query cells, donor cells].

    Returns:
        The transforms [q, d, m, 2, 3] from the query's crop units to the donor's, and their scores [q, d, m]. A score
        is 1 for equal features within equal boundaries, and otherwise lower.
    """
    grid = batch.features.shape[2], batch.features.shape[3]
    positions = get_cell_centers(grid, batch.extent, similarity.device).flatten(0, 1)
    cell_coverage = batch.cell_coverage.flatten(2)

    # A mask's own cells count most, and among them those that match well, such as an eye. The cells around it help to
    # determine which way the object faces.
    best_matches = F.normalize(batch.is_counted.float(), p=1)[:, None] @ similarity.amax(3)
    reliability = (cell_coverage[:, 0] + EPSILON) * best_matches[:, 0].clamp(min=MIN_RELIABILITY) ** 2
    distances = resize(signed_distances, grid, "area").flatten(2).clamp(-MAX_CELL_DISTANCE, 0)
    weights, cells = (torch.exp(distances / CELL_FALLOFF) * reliability[:, None]).topk(min(CELL_COUNT, len(positions)))
    weights = weights / weights.sum(2, keepdim=True)
    centers = weights[:, :, None] @ positions[cells]  # [q, m, 1, 2]
    offsets = positions[cells] - centers
    similarity = similarity.take_along_dim(cells.flatten(1)[:, None, :, None], 2).unflatten(2, cells.shape[1:])

    areas = cell_coverage.mean(2) + EPSILON
    size_ratios = (areas[:, 1:] / areas[:, :1]).sqrt()[..., None, None]
    priors = (cell_coverage[:, 1:, None, None] + BACKGROUND_MATCH_WEIGHT).log()
    match_logits, matches = torch.add(priors, similarity, alpha=1 / MATCH_TEMPERATURE).topk(MATCH_COUNT)
    poses = _fit_poses(match_logits, positions[matches], offsets, weights, size_ratios)

    boundary_points, on_object = _select_boundary_points(batch.coverage[:, 0], signed_distances, batch.extent)
    cell_points, boundary_points = (
        F.pad(points, (0, 1), value=1)[:, None] for points in (offsets, boundary_points - centers)
    )
    similarity_maps = similarity.unflatten(-1, grid)

    def score_poses(poses: Tensor) -> Tensor:
        """Return the scores [q, d, m, n] of `poses` [q, d, m, n, 5]."""
        matrices = _to_matrices(poses).flatten(-3, -2).mT
        cell_similarity = sample_points(similarity_maps, (cell_points @ matrices).unflatten(-1, (-1, 2)), batch.extent)
        boundary_coverage = sample_points(
            batch.coverage[:, 1:], (boundary_points @ matrices).unflatten(-1, (-1, 2)), batch.extent
        )
        log_scale = poses[..., 0]
        angle = poses[..., 1]
        return (
            (weights[:, None, :, None] @ cell_similarity)[..., 0, :]
            - BOUNDARY_WEIGHT * (boundary_coverage - on_object[:, None, :, :, None]).abs_().mean(3)
            - DISTORTION_WEIGHT * ((log_scale - size_ratios.log()) ** 2 + angle**2)
            - ENLARGEMENT_WEIGHT * (-log_scale - FREE_LOG_ENLARGEMENT).clamp(min=0)
        )

    # Choose the mirroring, and then run a pattern search: stay, or take one step in scale, angle or position.
    for step_size in (*STEP_SIZES, 0):
        scores, best = score_poses(poses).max(-1)
        poses = poses.take_along_dim(best[..., None, None], 3) + step_size * _get_moves(poses.device)
    matrices = _to_matrices(poses[..., 0, :])
    origins = matrices[..., 2:] - matrices[..., :2] @ centers[:, None].mT
    return torch.cat([matrices[..., :2], origins], dim=-1), scores


def _fit_poses(match_logits: Tensor, matches: Tensor, offsets: Tensor, weights: Tensor, size_ratios: Tensor) -> Tensor:
    """Return the poses [q, d, m, 2, 5] that best explain the matches, without mirroring and with it.

    The fit is iteratively reweighted least squares.

    Args:
        match_logits: [q, d, m, cells, MATCH_COUNT] the logits of each query cell's matches.
        matches: [q, d, m, cells, MATCH_COUNT, 2] their positions in the donor.
        offsets: [q, m, cells, 2] the query cells' positions, from the mask's center.
        weights: [q, m, cells] the cells' weights.
        size_ratios: [q, d, 1, 1] the size of the donor's object over that of the query's.
    """
    signs = 1 - 2 * torch.arange(2, dtype=offsets.dtype, device=offsets.device)
    x = offsets[:, None, :, None, :, 0] * signs[:, None]
    y = offsets[:, None, :, None, :, 1]
    # The axis of the matches goes first, since reductions over a short last axis are slow.
    logits, match_x, match_y = (
        values.movedim(-1, 0).contiguous()[..., None, :] for values in (match_logits, *matches.unbind(-1))
    )
    size_ratios = size_ratios[..., None]
    residuals = torch.zeros_like(logits)

    for radius in MATCH_RADII:
        probabilities = (logits - residuals).softmax(0)
        robust_weights = F.normalize(weights[:, None, :, None] / (1 + (probabilities * residuals).sum(0)), p=1, dim=-1)
        matched = [(probabilities * coordinate).sum(0) for coordinate in (match_x, match_y)]
        points = torch.stack(torch.broadcast_tensors(x, y, *matched))
        means = (robust_weights * points).sum(-1, keepdim=True)
        query_x, query_y, donor_x, donor_y = points - means
        cosine_sum = (robust_weights * (query_x * donor_x + query_y * donor_y)).sum(-1, keepdim=True)
        cosine_sum += SCALE_STIFFNESS * size_ratios
        sine_sum = (robust_weights * (query_x * donor_y - query_y * donor_x)).sum(-1, keepdim=True)
        variance = (robust_weights * (query_x**2 + query_y**2)).sum(-1, keepdim=True) + SCALE_STIFFNESS
        relative_scale = SCALE_CORRECTION * (cosine_sum**2 + sine_sum**2).sqrt() / variance / size_ratios
        scale = relative_scale.clamp(*RELATIVE_SCALE_RANGE) * size_ratios
        angle = torch.atan2(sine_sum, cosine_sum)
        cosine = scale * angle.cos()
        sine = scale * angle.sin()
        anchor_x = means[2] - cosine * means[0] + sine * means[1]
        anchor_y = means[3] - sine * means[0] - cosine * means[1]
        error_x = cosine * x - sine * y + anchor_x - match_x
        error_y = sine * x + cosine * y + anchor_y - match_y
        residuals = (error_x**2 + error_y**2) / radius**2
    return torch.cat([scale.log(), angle, anchor_x, anchor_y, signs[:, None].expand_as(angle)], dim=-1)


def _select_boundary_points(coverage: Tensor, signed_distances: Tensor, extent: Extent) -> tuple[Tensor, Tensor]:
    """Return positions [q, m, n, 2] near the object's boundary in each mask, and the `coverage` [q, m, n] at them.

    Most lie where the mask's edge crosses the boundary, because a discontinuity would be visible there.
    """
    smooth = blur(coverage, BOUNDARY_SIGMA)[:, None]
    near_edge = torch.exp(-((signed_distances / CROSSING_WIDTH) ** 2)) + INTERIOR_DENSITY * (signed_distances > 0)
    cells = sample_by_weight(((smooth * (1 - smooth) + MIN_DENSITY) * near_edge).flatten(2), BOUNDARY_POINT_COUNT)
    positions = get_cell_centers((coverage.shape[1], coverage.shape[2]), extent, coverage.device).flatten(0, 1)
    return positions[cells], coverage.flatten(1)[:, None].take_along_dim(cells, 2)


def _to_matrices(poses: Tensor) -> Tensor:
    """Convert `poses` [..., 5] to transforms [..., 2, 3] from offsets in the query to positions in the donor."""
    log_scale, angle, x, y, sign = poses.unbind(-1)
    scale = log_scale.exp()
    cosine = scale * angle.cos()
    sine = scale * angle.sin()
    return torch.stack([sign * cosine, -sine, x, sign * sine, cosine, y], dim=-1).unflatten(-1, (2, 3))


@cache_constant
def _get_moves(device: torch.device) -> Tensor:
    """Return the moves [9, 5] of the pattern search. The first is no move."""
    steps = np.diag(UNIT_STEP)[:-1]
    return upload(np.concatenate([np.zeros((1, len(UNIT_STEP))), steps, -steps], dtype=np.float32), device)
