"""Drop and shrink regions for as long as the class stays flipped."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from cfxlab.inference.scheduler import SearchCoroutine
from cfxlab.regions.overlays import Region
from cfxlab.regions.proposals import FEATHER, RegionMask, compute_distance_to
from cfxlab.transplant.problem import Problem
from cfxlab.transplant.scoring import Trial, measure_margins
from cfxlab.transplant.step import CANDIDATE_BATCH_SIZE

type Regions = tuple[Region, ...]

MIN_AREA = 0.004  # the fraction of the crop below which a region is not shrunk
MIN_REGIONS_TO_DROP = 3
MAX_ROUNDS = 3
UNMASKED_EXTRA_ROUNDS = 6  # unmasked regions start large and carry background
MIN_SLACK = 0.03  # as a fraction of the margin range; with less to spare, shrinking stops
MIN_REMAINDER = 0.05  # of the object that must lie outside a region for it to be eroded, as a fraction of its area
EROSION_FRACTIONS = (0.45, 0.62, 0.8)  # of a part's area that are kept
TRIM_FRACTION = 0.72  # of another region's area that is kept


class _Reduction(NamedTuple):
    """One way to reduce one region, and the regions that result."""

    key: tuple[Region, str]
    regions: Regions


def drop_region(
    problem: Problem, regions: Regions, *, min_margin: float, augmentation_index: int
) -> SearchCoroutine[list[Regions]]:
    """Drop at most one early region that later ones made redundant, for a flip with too little slack to shrink.

    Args:
        problem: The query.
        regions: Regions that flip the class.
        min_margin: The logit margin that the result must keep.
        augmentation_index: The augmentation under which margins are measured.
    """
    if len(regions) < MIN_REGIONS_TO_DROP:
        return []
    options = [regions[:index] + regions[index + 1 :] for index in range(min(len(regions) - 1, CANDIDATE_BATCH_SIZE))]
    margins = yield from measure_margins(problem, [Trial(option, augmentation_index) for option in options])
    return [options[margins.argmax()]] if margins.max() >= min_margin else []


def shrink_regions(
    problem: Problem, regions: Regions, *, min_margin: float, augmentation_index: int
) -> SearchCoroutine[list[Regions]]:
    """Return successively smaller versions of `regions` that keep the flip.

    Each round measures a few reductions, and continues from the smallest that keeps the margin.

    Args:
        problem: The query.
        regions: Regions that flip the class.
        min_margin: The logit margin that each version must keep.
        augmentation_index: The augmentation under which margins are measured.
    """
    versions: list[Regions] = []
    rejected: set[tuple[Region, str]] = set()
    extra_rounds = 0 if all(region.masked for region in regions) else UNMASKED_EXTRA_ROUNDS
    for _ in range(min(1 + len(regions), MAX_ROUNDS) + extra_rounds):
        options = [option for option in _list_reductions(problem, regions) if option.key not in rejected]
        if not options:
            break
        # Large and small reductions are tried together, since the slack of the flip is unknown.
        unique_regions = {region for option in options for region in option.regions}
        areas = {region: float(problem.estimate_change(region).sum()) for region in unique_regions}
        options.sort(key=lambda option: sum(map(areas.__getitem__, option.regions)))
        indices = np.unique(np.linspace(0, len(options) - 1, CANDIDATE_BATCH_SIZE).round().astype(int))
        options = [options[index] for index in indices]
        margins = yield from measure_margins(problem, [Trial(option.regions, augmentation_index) for option in options])
        rejected |= {option.key for option, margin in zip(options, margins, strict=True) if margin < min_margin}
        if (accepted := np.flatnonzero(margins >= min_margin)).size:
            regions = options[accepted[0]].regions
            versions.append(regions)
            if margins[accepted[0]] < min_margin + MIN_SLACK * problem.margin_range:
                break
        elif len(regions) == 1:
            break
    return versions


def _list_reductions(problem: Problem, regions: Regions) -> Iterator[_Reduction]:
    for index, region in enumerate(regions):
        before = regions[:index]
        after = regions[index + 1 :]
        if len(regions) > 1:
            yield _Reduction((region, "drop"), before + after)
        for name, mask in _list_smaller_masks(problem, region, before + after):
            yield _Reduction((region, name), (*before, replace(region, mask=mask), *after))


def _list_smaller_masks(problem: Problem, region: Region, others: Regions) -> Iterator[tuple[str, RegionMask]]:
    """Erode a part from the side of the remaining object, which preserves its boundary. Trim other regions."""
    inside = problem.estimate_change(region) > 0.5
    if inside.mean() < MIN_AREA:
        return
    remainder = (problem.query.coverage > 0.5) & ~inside
    for other in others:  # eroding next to another region would leave a strip of the query between the two
        remainder &= other.mask.signed_distance < 0
    if region.masked and remainder.sum() > MIN_REMAINDER * inside.sum():
        distance = compute_distance_to(torch.from_numpy(remainder)).numpy()
        cuts = [(f"keep {fraction}", distance, fraction) for fraction in EROSION_FRACTIONS]
    else:
        x, y = np.moveaxis(region.mask.positions, -1, 0)
        sides = ("left", x), ("right", -x), ("top", y), ("bottom", -y)
        cuts = [(side, field, TRIM_FRACTION) for side, field in sides]
    for name, field, kept_fraction in cuts:
        values = np.sort(field[inside])
        mask = region.mask.intersect(field - values[round((1 - kept_fraction) * (len(values) - 1))])
        if mask.signed_distance[inside].max() > FEATHER / 2:
            yield name, mask
