"""The control of a counterfactual: the same regions, filled from images of the query's own class."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from cfxlab.inference.scheduler import Deferred, SearchCoroutine, call_batched
from cfxlab.regions.alignment import DescriptorBatch
from cfxlab.regions.overlays import Region
from cfxlab.transplant.donor_batches import map_donor_batches
from cfxlab.transplant.matching import match_donors
from cfxlab.transplant.problem import Problem
from cfxlab.transplant.shrinking import Regions
from cfxlab.transplant.unaligned import rank_by_edge_colors
from cfxlab.utils.transfer import upload

CONTROL_DONOR_COUNT = 4  # drawn; the misclassified ones and the query itself are then dropped


def create_control_regions(problem: Problem, regions: Regions) -> SearchCoroutine[Regions]:
    """Refill each of `regions` from the donor of `problem` that fits it best. The model has no say in the choice."""
    transforms, scores = yield from call_batched(_match_regions, (problem, regions))

    def refill_region(index: int, region: Region) -> Region:
        if not region.masked:
            avoid_objects = not problem.query.main_object[region.mask.alpha > 0.5].any()
            return replace(region, donor=rank_by_edge_colors(problem, region.mask, avoid_objects=avoid_objects)[0])
        donor = int(scores[: len(problem.donors), index].argmax())
        return replace(region, donor=donor, transform=np.vstack([transforms[donor, index], (0, 0, 1)]))

    return tuple(refill_region(index, region) for index, region in enumerate(regions))


def _match_regions(requests: list[tuple[Problem, Regions]]) -> Deferred[tuple[np.ndarray, np.ndarray]]:
    """Apply `match_donors` at the masks of each request's regions, which are repeated to a common number."""
    regions_by_problem = dict(requests)
    region_count = max(map(len, regions_by_problem.values()))

    def match_batch(problems: Sequence[Problem], batch: DescriptorBatch) -> Sequence[Tensor]:
        signed_distances = [
            [region.mask.signed_distance for region in (regions_by_problem[problem] * region_count)[:region_count]]
            for problem in problems
        ]
        return match_donors(problems, batch, upload(np.array(signed_distances), batch.features.device))

    tensors = map_donor_batches(match_batch, list(regions_by_problem))
    return Deferred(tensors, lambda *arrays: list(zip(*arrays, strict=True)))
