"""Transplant metrics. Each function takes a batch of `Transplanted`, and returns the measures of each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image, ImageChops
from torch import Tensor

from cfxlab.core.metrics import Measures
from cfxlab.data.base import Dataset, Sample
from cfxlab.regions.geometry import invert_transform, transform_points
from cfxlab.transplant.parts import compute_part_distances
from cfxlab.transplant.perturbation import perturb_image
from cfxlab.transplant.records import RegionRecord
from cfxlab.utils.workers import map_parallel

MAX_UNCHANGED_DIFFERENCE = 8  # of 255: a pixel counts as changed if some channel differs by more
SHIFT_FRACTION = 0.015  # of the image's short side, to the left and downwards
JPEG_QUALITY = 85
MAX_LANDING_DISTANCE = 0.1  # of the image's short side


@dataclass(kw_only=True)
class Transplanted:
    """The input of a metric for one explanation."""

    dataset: Dataset
    query: Sample
    photo: Image.Image  # the query's image
    counterfactual: Image.Image
    regions: Sequence[RegionRecord]
    donors: Sequence[Sample]  # one for each region
    flipped: bool
    target: int
    classify: Callable[[Sequence[Image.Image]], Tensor]  # the model's logits, through its own preprocessing

    @cached_property
    def changed(self) -> np.ndarray:
        """[h, w] whether each pixel differs visibly."""
        red, green, blue = map(np.asarray, ImageChops.difference(self.photo, self.counterfactual).split())
        return np.maximum(np.maximum(red, green), blue) > MAX_UNCHANGED_DIFFERENCE


def measure_size(explanations: Sequence[Transplanted]) -> list[Measures]:
    """Measure the changed area and the number of regions of each explanation that flips."""

    def measure(explanation: Transplanted) -> Measures:
        if not explanation.flipped:
            return {}
        area = np.count_nonzero(explanation.changed) / explanation.changed.size
        return {"area": (area, 1), "regions": (len(explanation.regions), 1)}

    return map_parallel(measure, explanations)


def measure_robustness(explanations: Sequence[Transplanted]) -> list[Measures]:
    """Measure whether the model still predicts the target once the image is shifted and then saved as a JPEG."""
    images = map_parallel(
        lambda explanation: perturb_image(explanation.counterfactual, -SHIFT_FRACTION, SHIFT_FRACTION, JPEG_QUALITY),
        [explanation for explanation in explanations if explanation.flipped],
    )
    predictions = iter(explanations[0].classify(images).argmax(1).tolist() if images else ())
    return [
        {"robust_flip_rate": (int(explanation.flipped and next(predictions) == explanation.target), 1)}
        for explanation in explanations
    ]


def measure_keypoints(explanations: Sequence[Transplanted]) -> list[Measures]:
    """Count the query's keypoints in each region's box that the donor's keypoint of the same part lands near.

    Left and right count as one part. A keypoint whose part the donor hides has not landed.
    """

    def measure(explanation: Transplanted) -> Measures:
        query_points = explanation.dataset.get_keypoints(explanation.query)
        if not explanation.flipped or explanation.dataset.parts is None or query_points is None:
            return {}
        landed: list[bool] = []
        for region, donor in zip(explanation.regions, explanation.donors, strict=True):
            if (donor_points := explanation.dataset.get_keypoints(donor)) is not None:
                inside = ((query_points >= region["box"][:2]) & (query_points <= region["box"][2:])).all(1)
                moved = transform_points(donor_points, np.array(region["transform"]))
                distances = compute_part_distances(query_points, moved, explanation.dataset.parts.merge_keypoints()[1])
                landed += (distances[inside] <= MAX_LANDING_DISTANCE * min(explanation.photo.size)).tolist()
        return {"keypoints_landed": (sum(landed), len(landed))}

    return [measure(explanation) for explanation in explanations]


def measure_spill(explanations: Sequence[Transplanted]) -> list[Measures]:
    """Count the changed pixels that lie neither on the query's object nor, within its region's box, on a donor's."""

    def measure(explanation: Transplanted) -> Measures:
        if not explanation.flipped or (query_mask := explanation.dataset.get_mask(explanation.query)) is None:
            return {}
        on_object = query_mask.copy()
        for region, donor in zip(explanation.regions, explanation.donors, strict=True):
            if (donor_mask := explanation.dataset.get_mask(donor)) is None:
                return {}
            to_donor = invert_transform(region["transform"])[:2]
            moved = Image.fromarray(donor_mask).transform(
                explanation.photo.size, Image.Transform.AFFINE, tuple(to_donor.ravel())
            )
            left, top, right, bottom = region["box"]
            on_object[top:bottom, left:right] |= np.asarray(moved)[top:bottom, left:right]
        return {"spill": (int((explanation.changed & ~on_object).sum()), int(explanation.changed.sum()))}

    return map_parallel(measure, explanations)
