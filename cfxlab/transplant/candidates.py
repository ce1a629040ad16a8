"""Candidate regions that replace a part of the query's object with the aligned part of a donor's."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from cfxlab.inference.scheduler import Deferred
from cfxlab.regions.alignment import DescriptorBatch
from cfxlab.regions.geometry import get_cell_centers, sample_points, transform_points
from cfxlab.regions.overlays import Region
from cfxlab.regions.proposals import SHARED_LAYOUT_SOFTNESS, RegionMask, partition_objects, soften_parts
from cfxlab.transplant.donor_batches import map_donor_batches
from cfxlab.transplant.matching import match_donors
from cfxlab.transplant.problem import Problem

MASK_FIT_WEIGHT = 0.5  # of a mask's best alignment score, beside a donor's shortfall from that
SHARED_LAYOUT_PART_FACTOR = 3  # a whole crop is divided into this many times as many parts as an object
OVERHANG_STRIDE = 2  # between the cells of the region grid at which the overhang is sampled


class Candidate(NamedTuple):
    """A region that a search may add.

    Attributes:
        region: The region.
        fit: About 0 for the best aligned donor of a typical mask, and lower for others.
        overhang: The fraction of the crop in which the donor's object would extend beyond the query's.
        bonus: Its weighted parts term, in logits.
    """

    region: Region
    fit: float = 0.0
    overhang: float = 0.0
    bonus: float = 0.0


def propose_aligned_regions(requests: list[tuple[Problem, tuple[int, ...]]]) -> Deferred[list[Candidate]]:
    """Divide each query's object into each of the requested numbers of parts, and align every donor at every part."""
    groups = {counts: [problem for problem, other in requests if other == counts] for _, counts in requests}
    tensors = [
        tensor
        for counts, problems in groups.items()
        for tensor in map_donor_batches(partial(_align_batch, part_counts=counts), problems)
    ]

    def create_all_candidates(*arrays: np.ndarray) -> list[list[Candidate]]:
        array_count = len(arrays) // len(groups)
        rows = {
            counts: zip(*arrays[index * array_count : (index + 1) * array_count], strict=True)
            for index, counts in enumerate(groups)
        }
        return [_create_candidates(problem, *next(rows[counts])) for problem, counts in requests]

    return Deferred(tensors, create_all_candidates)


def _align_batch(problems: Sequence[Problem], batch: DescriptorBatch, part_counts: Sequence[int]) -> list[Tensor]:
    """Return the arguments of `_create_candidates` after the first, each with a leading axis of problems."""
    device = batch.features.device
    shared_layout = problems[0].shared_layout
    part_counts = [count * (SHARED_LAYOUT_PART_FACTOR if shared_layout else 1) for count in part_counts]
    signed_distances, exists = partition_objects(batch.features[:, 0], batch.coverage[:, 0], part_counts, batch.extent)
    if shared_layout:
        signed_distances = soften_parts(signed_distances, batch.coverage[:, 0])
    transforms, scores = match_donors(problems, batch, signed_distances)

    cells = slice(OVERHANG_STRIDE // 2, None, OVERHANG_STRIDE)
    positions = get_cell_centers(batch.coverage.shape[2:], batch.extent, device)[cells, cells].flatten(0, 1)
    outside = ((signed_distances > 0) & (batch.coverage[:, :1] < 0.5))[..., cells, cells].flatten(2)
    donor_coverage = sample_points(batch.coverage[:, 1:], transform_points(positions, transforms), batch.extent)
    return [signed_distances, exists, transforms, scores, (donor_coverage * outside[:, None]).mean(3)]


def _create_candidates(
    problem: Problem,
    signed_distances: np.ndarray,
    exists: np.ndarray,
    transforms: np.ndarray,
    scores: np.ndarray,
    overhangs: np.ndarray,
) -> list[Candidate]:
    """Create a candidate for each donor at each mask that exists. The last three arrays are [donors, masks, ...]."""
    if not exists.any():
        return []
    softness = SHARED_LAYOUT_SOFTNESS if problem.shared_layout else 1
    masks = [RegionMask(distance, problem.query.extent, softness) for distance in signed_distances[exists]]
    transforms, scores, overhangs = (
        values[: len(problem.donors), exists] for values in (transforms, scores, overhangs)
    )
    matrices = np.zeros((*scores.shape, 3, 3))
    matrices[..., :2, :] = transforms
    matrices[..., 2, 2] = 1
    # A mask that no donor matches well may still decide the class, so that counts for less than a poor donor.
    best = scores.max(0)
    fits = scores - best + MASK_FIT_WEIGHT * (best - np.median(best))
    columns = zip(masks, matrices.swapaxes(0, 1), fits.T.tolist(), overhangs.T.tolist(), strict=True)
    return [
        Candidate(Region(mask, donor, transform), fit, overhang)
        for mask, *column in columns
        for donor, (transform, fit, overhang) in enumerate(zip(*column, strict=True))
    ]
