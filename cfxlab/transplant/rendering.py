"""Paste regions into a query at its original size, and verify the flip in float32 on exactly the saved image."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageChops
from torch import Tensor

from cfxlab.inference.scheduler import Deferred, SearchCoroutine, call_batched
from cfxlab.inference.search_network import compute_logit_margin
from cfxlab.models.classifier import Classifier
from cfxlab.regions.compositing import PixelBox, composite_in_place
from cfxlab.regions.geometry import get_box_transform
from cfxlab.regions.overlays import (
    Region,
    Source,
    compute_region_fields,
    extract_source,
    get_pixel_box,
    render_overlays,
)
from cfxlab.transplant.perturbation import create_perturbed_inputs
from cfxlab.transplant.problem import Problem
from cfxlab.transplant.shrinking import Regions
from cfxlab.utils.transfer import upload
from cfxlab.utils.workers import map_parallel


class RenderedRegion(NamedTuple):
    """One region's location in the full-size image.

    Attributes:
        changed_box: The bounding box of the pixels that it changed.
        rendered_box: The box that `is_replaced` covers.
        is_replaced: [h, w] whether it replaced most of each pixel's color.
    """

    changed_box: PixelBox
    rendered_box: PixelBox
    is_replaced: np.ndarray

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Return whether the region replaces most of the color at each of `points` [k, 2], which may be NaN."""
        x, y = (np.floor(np.nan_to_num(points, nan=-1)).astype(int) - self.rendered_box[:2]).T
        height, width = self.is_replaced.shape
        is_inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        return is_inside & self.is_replaced[y.clip(0, height - 1), x.clip(0, width - 1)]


@dataclass
class Rendering:
    """A query with regions pasted in.

    Attributes:
        image: The image at its original size.
        regions: The location of each region.
        logits: [1 + regions, classes] the float32 logits of the query, and then after each region.
        inputs: The model's inputs after each region, until they have been classified.
    """

    image: Image.Image
    regions: list[RenderedRegion]
    logits: Tensor
    inputs: list[np.ndarray] = field(default_factory=list)


class Renderer:
    """Render one query's regions with pixels from the donors' full-size images.

    Args:
        problem: The query.
        classifier: The model that verifies a flip.
        load_image: Decodes the query for 0, and donor n for 1 + n. It runs in worker threads.
    """

    def __init__(self, problem: Problem, classifier: Classifier, load_image: Callable[[int], Image.Image]) -> None:
        self.problem = problem
        self.classifier = classifier
        self.load_image = load_image
        self._rejected: set[Regions] = set()
        self._latest: dict[Regions, Rendering] = {}

    @cached_property
    def query_image(self) -> Image.Image:
        """The query at its original size."""
        return self.load_image(0)

    def verify_flip(self, regions: Regions) -> SearchCoroutine[bool]:
        """Return whether the model predicts the target on the full-size image with `regions`."""
        if regions in self._rejected:
            return False
        logits = (yield from self.render(regions)).logits[-1]
        if logits.isfinite().all() and logits.argmax() == self.problem.target:
            return True
        self._rejected.add(regions)
        return False

    def measure_perturbed_margin(self, regions: Regions) -> SearchCoroutine[float]:
        """Return the target's lowest logit margin over shifted JPEG copies of the full-size image with `regions`."""
        image = (yield from self.render(regions)).image
        logits = torch.from_numpy((yield from call_batched(_classify_perturbed, (self.classifier, image))))
        return float(compute_logit_margin(logits, torch.full((len(logits),), self.problem.target)).min())

    def render(self, regions: Regions) -> SearchCoroutine[Rendering]:
        """Paste `regions` in order, and classify the image after each."""
        if not regions:
            return Rendering(self.query_image, [], self.problem.logits[:1])
        if regions not in self._latest:
            rendering = yield from call_batched(_paste_regions, (self, regions))
            logits = yield from call_batched(_classify_inputs, (self.classifier, rendering.inputs))
            all_logits = torch.cat([rendering.logits, torch.from_numpy(logits)])
            self._latest = {regions: Rendering(rendering.image, rendering.regions, all_logits)}
        return self._latest[regions]

    def get_pixel_transform(self, region: Region) -> np.ndarray:
        """Return the transform [2, 3] from the donor's pixels to the query's."""
        crop_units = (0, 0, *self.problem.query.extent)
        to_donor = get_box_transform(crop_units, self.problem.donors[region.donor].crop_box) @ region.transform
        return (get_box_transform(crop_units, self.problem.query.crop_box) @ np.linalg.inv(to_donor))[:2]


def _paste_regions(requests: list[tuple[Renderer, Regions]]) -> Deferred[Rendering]:
    """Composite each request on the device, and download the patch that each region leaves."""
    placements = [[renderer.problem.get_placement(region) for region in regions] for renderer, regions in requests]
    all_fields = iter(compute_region_fields([placement for group in placements for placement in group]).split(1))
    tensors = []
    boxes: list[list[PixelBox]] = []
    for group, (query_pixels, sources) in zip(placements, map_parallel(_load_pixels, requests), strict=True):
        pixels = upload(query_pixels, group[0].background.device)
        crop_box = group[0].query.crop_box.tolist()
        boxes.append(
            [get_pixel_box([placement.region.mask], crop_box, query_pixels.shape[1::-1]) for placement in group]
        )
        for placement, source, box in zip(group, sources, boxes[-1], strict=True):
            overlay = render_overlays([placement], next(all_fields), [source], crop_box, box)
            tensors += [composite_in_place(pixels, overlay, box).clone(), overlay.transparency[0, 0] < 0.5]

    def create_renderings(*arrays: np.ndarray) -> list[Rendering]:
        patches = zip(arrays[::2], arrays[1::2], strict=True)
        jobs = [
            (renderer, region_boxes, list(islice(patches, len(region_boxes))))
            for (renderer, _), region_boxes in zip(requests, boxes, strict=True)
        ]
        return map_parallel(lambda job: _assemble_rendering(*job), jobs)

    return Deferred(tensors, create_renderings)


def _load_pixels(request: tuple[Renderer, Regions]) -> tuple[np.ndarray, list[Source]]:
    """Return a copy of the query's pixels [H, W, 3], and the source of each region."""
    renderer, regions = request
    problem = renderer.problem
    load_image = cache(renderer.load_image)
    sources = [
        extract_source(
            load_image(1 + region.donor), problem.donors[region.donor].crop_box, region, problem.query.crop_box
        )
        for region in regions
    ]
    return np.array(renderer.query_image), sources


def _assemble_rendering(
    renderer: Renderer, boxes: list[PixelBox], patches: list[tuple[np.ndarray, np.ndarray]]
) -> Rendering:
    """Paste the downloaded `patches`, each with its `is_replaced`, into `boxes` of the query."""
    rendering = Rendering(renderer.query_image.copy(), [], renderer.problem.logits[:1])
    for box, (pixels, is_replaced) in zip(boxes, patches, strict=True):
        patch = Image.fromarray(pixels)
        left, top, right, bottom = ImageChops.difference(rendering.image.crop(box), patch).getbbox() or (0, 0, 1, 1)
        changed_box = box[0] + left, box[1] + top, box[0] + right, box[1] + bottom
        rendering.image.paste(patch, box)
        rendering.regions.append(RenderedRegion(changed_box, box, is_replaced))
        rendering.inputs.append(renderer.classifier.preprocess_image(rendering.image))
    return rendering


def _classify_perturbed(requests: list[tuple[Classifier, Image.Image]]) -> Deferred[np.ndarray]:
    return _classify_inputs(map_parallel(lambda request: (request[0], create_perturbed_inputs(*request)), requests))


def _classify_inputs(requests: list[tuple[Classifier, list[np.ndarray]]]) -> Deferred[np.ndarray]:
    logits = requests[0][0].classify_inputs([pixels for _, inputs in requests for pixels in inputs])
    ends = np.cumsum([0, *(len(inputs) for _, inputs in requests)])
    return Deferred([logits], lambda values: [values[start:end] for start, end in pairwise(ends)])
