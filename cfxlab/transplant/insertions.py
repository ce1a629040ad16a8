"""Candidate regions that add something which the donors share and the query lacks, such as a tag."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cfxlab.inference.scheduler import Deferred
from cfxlab.regions.alignment import DescriptorBatch, get_padded_indices
from cfxlab.regions.descriptors import REGION_GRID_SIDE
from cfxlab.regions.geometry import blur, resize
from cfxlab.regions.morphology import label_components
from cfxlab.regions.overlays import Region
from cfxlab.regions.proposals import RegionMask, compute_distance_to
from cfxlab.transplant.candidates import Candidate
from cfxlab.transplant.donor_batches import map_donor_batches
from cfxlab.transplant.problem import Problem
from cfxlab.utils.transfer import upload

INSERTION_COUNT = 3  # donors whose most novel spot is tried
COMPARED_DONOR_COUNT = 4  # other donors in which a feature must recur
SURROUND_SIGMA = 3  # cells of the feature grid
SURROUND_WEIGHT = 0.5
PEAK_FRACTION = 0.5  # of the highest novelty, which bounds the inserted area
INSERTION_MARGIN = 0.05  # in crop units
MAX_OBJECT_OVERLAP = 0.25  # covering the query's object would change the prediction too, but for another reason


def propose_insertions(problems: list[Problem]) -> Deferred[list[Candidate]]:
    """Propose each problem's most novel spots at their own positions, and the first also at a free position."""
    return Deferred(
        map_donor_batches(_find_novel_spots, problems),
        lambda *arrays: [_create_candidates(*row) for row in zip(problems, *arrays, strict=True)],
    )


def _find_novel_spots(problems: Sequence[Problem], batch: DescriptorBatch) -> list[Tensor]:
    """Return the arguments of `_create_candidates` after the first, each with a leading axis of problems."""
    device = batch.features.device
    query_cells, donor_cells = batch.features.flatten(2, 3).tensor_split([1], dim=1)
    padded_count = donor_cells.shape[1]
    counts = upload(np.array([len(problem.donors) for problem in problems]), device)[:, None]
    rows = torch.arange(len(problems), device=device)[:, None]

    # A feature recurs if the preceding few donors have one like it. A single donor's features all count as recurring.
    recurrence = (counts == 1).float()[..., None]
    for step in range(1, min(padded_count, 1 + COMPARED_DONOR_COUNT)):
        others = donor_cells[rows, (torch.arange(padded_count, device=device) - step) % counts]
        weights = (step < counts) / (counts - 1).clamp(1, COMPARED_DONOR_COUNT)
        recurrence = recurrence + weights[..., None] * (donor_cells @ others.mT).amax(3)
    novelty = (recurrence - (donor_cells @ query_cells.mT).amax(3)).unflatten(2, batch.features.shape[2:4])

    # Plain sky or water recurs too, so a spot must also stand out from its surroundings.
    free_cells = [
        [problem.donors[index - 1].free_cells for index in get_padded_indices(len(problem.donors), padded_count)[1:]]
        for problem in problems
    ]
    novelty = (novelty - SURROUND_WEIGHT * blur(novelty, SURROUND_SIGMA)) * upload(np.array(free_cells), device)
    novelty = novelty * batch.is_counted[..., None, None]
    donors = novelty.amax((2, 3)).argsort(dim=1, descending=True, stable=True)[:, :INSERTION_COUNT]
    fine = resize(novelty[rows, donors], batch.coverage.shape[2:])
    peaks, peak_cells = fine.flatten(2).max(2, keepdim=True)
    labels = label_components(fine > PEAK_FRACTION * peaks[..., None])
    spots = labels == labels.flatten(2).gather(2, peak_cells)[..., None]

    occupied = F.pad(batch.coverage[:, :1, 1:-1, 1:-1], (1, 1, 1, 1), value=1) > 0.5
    to_occupied, to_spots = compute_distance_to(torch.cat([occupied, spots], dim=1)).tensor_split([1], dim=1)
    return [donors, peaks[..., 0] > 0, INSERTION_MARGIN - to_spots, to_occupied.flatten(1).argmax(1)]


def _create_candidates(
    problem: Problem, donors: np.ndarray, exists: np.ndarray, signed_distances: np.ndarray, free_cell: np.ndarray
) -> list[Candidate]:
    """Create the candidates of the spots that exist. `free_cell` lies farthest from the object and the border."""
    regions = [
        Region(RegionMask(distance, problem.query.extent), donor, np.eye(3), masked=False)
        for donor, distance in zip(donors[exists].tolist(), signed_distances[exists], strict=True)
    ]
    regions += [_move_region(first, int(free_cell)) for first in regions[:1]]
    return [
        Candidate(region)
        for region in regions
        if region.mask.alpha[problem.query.main_object].sum() < MAX_OBJECT_OVERLAP * region.mask.alpha.sum()
    ]


def _move_region(region: Region, cell: int) -> Region:
    """Shift an unaligned region so that its center lies on `cell`, a flat index into the region grid."""
    distance = region.mask.signed_distance
    height, width = distance.shape
    center = np.rint(np.argwhere(distance > 0).mean(0)).astype(int)
    y, x = (divmod(cell, width) - center).tolist()
    padded = np.pad(distance, ((height, height), (width, width)), constant_values=-1)
    moved = RegionMask(padded[height - y : 2 * height - y, width - x : 2 * width - x].copy(), region.mask.extent)
    transform = np.array([[1, 0, -x / REGION_GRID_SIDE], [0, 1, -y / REGION_GRID_SIDE], [0, 0, 1]])
    return Region(moved, region.donor, transform, masked=False)
