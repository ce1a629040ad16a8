"""Candidate regions that keep their position and bring the donor's background."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from cfxlab.inference.scheduler import SearchCoroutine, call_batched
from cfxlab.regions.geometry import Extent
from cfxlab.regions.overlays import Region
from cfxlab.regions.proposals import FEATHER, RegionMask, compute_distance_to
from cfxlab.transplant.candidates import Candidate
from cfxlab.transplant.problem import Problem
from cfxlab.transplant.scoring import score_erasures

MIN_BACKGROUND_GAIN = 0.5  # as a fraction of the margin range; from this, the model is taken to rely on the background
CORNER_DIRECTIONS = np.array([(-1, -1), (1, -1), (-1, 1), (1, 1)])
SUBDIVISION_COUNT = 3
# Quadrants overlap, so that anything on a dividing line is whole in one of them.
QUADRANT_SCALE = 0.62
REMOVAL_MASK_COUNT = 2  # the smallest quadrants that become candidates
CENTRAL_HALF_SIZES = (0.25, 0.4)  # as fractions of the crop's extent
DONOR_COUNT = 2  # for each mask
EDGE_WIDTH = 0.04  # in crop units: the band around a mask's edge in which colors are compared
MAX_EDGE_DISTANCE = 5  # in edge widths
OBJECT_MARGIN = FEATHER + 0.01  # in crop units, around the objects that a background region leaves out
EPSILON = 1e-6


def get_first_erasures(extent: Extent) -> list[RegionMask]:
    """Return the masks whose margins `propose_removals` starts from."""
    half_size = np.array(extent) / 2
    return _subdivide(half_size, half_size, extent)[1]


def propose_removals(problem: Problem, margins: np.ndarray) -> SearchCoroutine[list[Candidate]]:
    """Propose covers for anything in the query's background that counts against the target.

    The background is erased one quadrant at a time. If that helps, the best quadrant is divided again. `margins` are
    the `score_erasures` of `get_first_erasures`.
    """
    extent = problem.query.extent
    center = half_size = np.array(extent) / 2
    best_masks: list[RegionMask] = []
    for level in range(SUBDIVISION_COUNT):
        centers, masks = _subdivide(center, half_size, extent)
        if level:
            margins = yield from call_batched(score_erasures, (problem, masks))
        if margins.max() - problem.query_margin < MIN_BACKGROUND_GAIN * problem.margin_range:
            break
        center = centers[margins.argmax()]
        half_size = QUADRANT_SCALE * half_size
        best_masks.append(masks[margins.argmax()])
    return propose_backgrounds(problem, best_masks[-REMOVAL_MASK_COUNT:])


def propose_backgrounds(problem: Problem, masks: Sequence[RegionMask]) -> list[Candidate]:
    """Propose the background that two donors have in each mask, leaving out their main objects and the query's."""
    if not masks or (problem.shared_layout and problem.query.main_object.all()):
        return []
    masks = [mask.soften() if problem.shared_layout else mask for mask in masks]
    regions = [region for mask in masks for region in _match_edge_colors(problem, mask, avoid_objects=True)]
    objects = np.array([problem.query.main_object | problem.donors[region.donor].main_object for region in regions])
    clearances = compute_distance_to(torch.from_numpy(objects)).numpy() - OBJECT_MARGIN
    return [
        Candidate(replace(region, mask=region.mask.intersect(clearance)))
        for region, clearance in zip(regions, clearances, strict=True)
    ]


def propose_rectangles(problem: Problem) -> list[Candidate]:
    """Propose large rectangles of the donors, unmasked and unaligned. A shared layout has its soft regions instead."""
    if problem.shared_layout:
        return []
    extent = problem.query.extent
    size = np.array(extent)
    central = [RegionMask.from_rectangle(size / 2, size * half_size, extent) for half_size in CENTRAL_HALF_SIZES]
    masks = *get_quadrants(extent), *central
    return [Candidate(region) for mask in masks for region in _match_edge_colors(problem, mask, avoid_objects=False)]


def get_quadrants(extent: Extent) -> list[RegionMask]:
    """Return the four quadrants of a crop."""
    half_size = np.array(extent) / 4
    return [
        RegionMask.from_rectangle(half_size * (2 + direction), half_size + FEATHER, extent)
        for direction in CORNER_DIRECTIONS
    ]


def _subdivide(center: np.ndarray, half_size: np.ndarray, extent: Extent) -> tuple[np.ndarray, list[RegionMask]]:
    """Return the centers [4, 2] and the masks of a rectangle's overlapping quadrants."""
    centers = center + (1 - QUADRANT_SCALE) * half_size * CORNER_DIRECTIONS
    return centers, [
        RegionMask.from_rectangle(point, QUADRANT_SCALE * half_size + FEATHER, extent) for point in centers
    ]


def _match_edge_colors(problem: Problem, mask: RegionMask, *, avoid_objects: bool) -> list[Region]:
    donors = rank_by_edge_colors(problem, mask, avoid_objects=avoid_objects)[:DONOR_COUNT]
    return [Region(mask, donor, np.eye(3), masked=False) for donor in donors]


def rank_by_edge_colors(problem: Problem, mask: RegionMask, *, avoid_objects: bool) -> list[int]:
    """Return the donors' indices, from that whose colors are closest to the query's around the edge of `mask`.

    With `avoid_objects`, donors whose object lies elsewhere are preferred.
    """
    edge = np.exp(-((mask.signed_distance / EDGE_WIDTH).clip(-MAX_EDGE_DISTANCE, MAX_EDGE_DISTANCE) ** 2))
    differences = np.abs(np.array([donor.colors for donor in problem.donors], np.float32) - problem.query.colors)
    costs = np.einsum("dchw,hw->d", differences, edge) / 255 / (edge.sum() + EPSILON)
    if avoid_objects:
        coverage = np.array([donor.coverage for donor in problem.donors])
        costs += np.einsum("dhw,hw->d", coverage, mask.alpha) / (mask.alpha.sum() + EPSILON)
    return np.argsort(costs, kind="stable").tolist()
