"""Score edited versions of many queries on the device. Each function here is the target of a scheduler `Call`."""

from collections.abc import Iterator, Sequence
from itertools import batched, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cfxlab.data.images.preprocess import to_float_images
from cfxlab.inference.scheduler import Deferred, SearchCoroutine, call_batched
from cfxlab.regions.augmentation import augment_images
from cfxlab.regions.compositing import composite
from cfxlab.regions.geometry import blur, resize
from cfxlab.regions.inpainting import inpaint_push_pull
from cfxlab.regions.overlays import Region, Source, compute_region_fields, get_pixel_box, render_overlays
from cfxlab.regions.proposals import RegionMask
from cfxlab.transplant.problem import Problem
from cfxlab.utils.transfer import upload

COVERAGE_SIGMA = 1  # cells of the region grid
BACKGROUND_EVIDENCE = 0.01  # against 1 on the object


class Trial(NamedTuple):
    """The query with `regions` pasted in order, under one augmentation."""

    regions: tuple[Region, ...]
    augmentation_index: int


def measure_margins(problem: Problem, trials: Sequence[Trial]) -> SearchCoroutine[np.ndarray]:
    """Request the target's logit margin on each of `trials` from within a search."""
    return call_batched(score_trials, (problem, trials))


def score_trials(requests: list[tuple[Problem, Sequence[Trial]]]) -> Deferred[np.ndarray]:
    """Compute the target's logit margin on each trial of each request."""
    network = requests[0][0].network
    items = [(problem, trial) for problem, trials in requests for trial in trials]
    margins = []
    for batch in batched(items, network.batch_size):
        # A region set is composited once, however many augmentations it is tried under.
        region_sets = sorted(
            dict.fromkeys((problem, trial.regions) for problem, trial in batch), key=_get_negative_region_count
        )
        rows = {region_set: row for row, region_set in enumerate(region_sets)}
        indices = np.array([(rows[problem, trial.regions], problem.target) for problem, trial in batch])
        image_rows, targets = upload(indices, network.device).unbind(1)
        images = _composite_region_sets(region_sets)[image_rows]
        images = augment_images(images, [trial.augmentation_index for _, trial in batch])
        margins.append(network.compute_margins(images, targets))
    return Deferred([torch.cat(margins)], lambda values: _split_margins(values, requests))


def score_erasures(requests: list[tuple[Problem, list[RegionMask]]]) -> Deferred[np.ndarray]:
    """Compute the target's logit margin with the query's background inpainted inside each mask of each request."""
    network = requests[0][0].network
    items = [(problem, mask) for problem, masks in requests for mask in masks]
    margins = []
    for batch in batched(items, network.batch_size):
        images, targets = _stack_queries([problem for problem, _ in batch])
        erased = upload(np.array([mask.alpha * ~problem.query.main_object for problem, mask in batch]), network.device)
        inpainted = inpaint_push_pull(images, 1 - resize(erased, images.shape[2:])[:, None])
        margins.append(network.compute_margins(inpainted, targets))
    return Deferred([torch.cat(margins)], lambda values: _split_margins(values, requests))


def compute_evidence(requests: list[tuple[Problem, bool]]) -> Deferred[np.ndarray]:
    """Estimate the saliency of each query, as a map on the region grid that sums to 1.

    The flag of the requests says whether to use gradients. Without them, all of the object counts equally.
    """
    problems = [problem for problem, _ in requests]
    network = problems[0].network
    coverage = upload(np.stack([problem.query.coverage for problem in problems]), network.device)
    evidence = blur(coverage, COVERAGE_SIGMA) + BACKGROUND_EVIDENCE
    if requests[0][1]:
        salient = evidence * resize(network.compute_saliency(*_stack_queries(problems)), evidence.shape[1:], "area")
        totals = salient.sum((1, 2), keepdim=True)
        evidence = torch.where(totals.isfinite() & (totals > 0), salient, evidence)
    return Deferred([evidence / evidence.sum((1, 2), keepdim=True)], list)


def _stack_queries(problems: Sequence[Problem]) -> tuple[Tensor, Tensor]:
    """Return the queries [n, 3, h, w] in [0, 1] and their targets [n], on the device."""
    images = to_float_images(torch.stack([problem.query.image for problem in problems]))
    return images, upload(np.array([problem.target for problem in problems]), images.device)


def _get_negative_region_count(region_set: tuple[Problem, tuple[Region, ...]]) -> int:
    return -len(region_set[1])


def _composite_region_sets(region_sets: Sequence[tuple[Problem, tuple[Region, ...]]]) -> Tensor:
    """Return each query [n, 3, h, w] in [0, 1] with its regions pasted. The longest sets must come first."""
    pixels = torch.stack([problem.query.image for problem, _ in region_sets]).permute(0, 3, 1, 2)
    images = pixels.to(torch.float32, memory_format=torch.contiguous_format)
    placements = {region: problem.get_placement(region) for problem, regions in region_sets for region in regions}
    if placements:
        size = images.shape[3], images.shape[2]
        left, top, right, bottom = box = get_pixel_box([region.mask for region in placements], (0, 0, *size), size)
        unique = list(placements.values())
        sources = [Source.from_descriptor(placement.donor) for placement in unique]
        overlays = render_overlays(unique, compute_region_fields(unique), sources, (0, 0, *size), box)
        overlay_indices = {region: index for index, region in enumerate(placements)}
        for layer in _iterate_layers([regions for _, regions in region_sets]):
            overlay = overlays.select(upload(np.array([overlay_indices[region] for region in layer]), images.device))
            patches = images[: len(layer), :, top:bottom, left:right]
            patches.copy_(composite(patches, overlay))
    return images.div_(255)


def _iterate_layers(region_sets: Sequence[tuple[Region, ...]]) -> Iterator[list[Region]]:
    """Yield the first region of every set, then the second of those that have one, and so on."""
    for layer_index in range(len(region_sets[0])):
        yield [regions[layer_index] for regions in region_sets if layer_index < len(regions)]


def _split_margins(margins: np.ndarray, requests: Sequence[tuple[Problem, Sequence]]) -> list[np.ndarray]:
    """Return each request's margins. An image on which the model returns NaN counts as far from a flip."""
    ends = np.cumsum([0, *(len(items) for _, items in requests)]).tolist()
    margins = margins.astype(float)
    return [
        np.where(np.isfinite(margins[start:end]), margins[start:end], problem.query_margin - problem.margin_range)
        for (problem, _), (start, end) in zip(requests, pairwise(ends), strict=True)
    ]
