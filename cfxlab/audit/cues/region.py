"""A cue that covers a region of the image: a part of the object, a patch such as a tag or snow, or a border."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional as F

from cfxlab.audit.concepts import MIN_CELL_COUNT, MIN_RELATIVE_CELL_COUNT
from cfxlab.audit.cues.base import Cue, Donors
from cfxlab.audit.cues.detector import CellDetector
from cfxlab.audit.cues.pasting import (
    erase_objects,
    fill_bounding_boxes,
    get_kept_objects,
    inpaint_regions,
    load_negative_donors,
    load_positive_donors,
    to_alpha,
)
from cfxlab.audit.images import ImageBatch
from cfxlab.audit.object_masks import load_object_surroundings
from cfxlab.data.base import Sample
from cfxlab.regions.geometry import resize
from cfxlab.regions.morphology import dilate

PART = "part"
PATCH = "patch"
BORDER = "border"
REGION_KINDS = (PART, PATCH, BORDER)

MIN_RELATIVE_COVERAGE = 0.6  # of an example's best-covered feature cell, for a cell to be a positive of the detector
MAX_SMALL_AREA = 0.18  # as a fraction of the crop
MIN_FIXED_FREQUENCY = 0.6  # of the examples that cover a cell, for it to be a fixed position of the cue
MIN_FIXED_FRACTION = 0.7  # of the examples' area that lies in such cells, for the cue to have a fixed position
ADDITION_MARGIN = 1  # in cells of the region grid
REMOVAL_MARGIN = 3
CONTROL_SHIFTS = ((0.5, 0.5), (0, 0.5), (0.5, 0), (0.25, 0.25), (0.75, 0.25), (0.25, 0.75))  # fractions of the crop

POSITION_QUANTILE = 0.85  # a patch is described by its position if this fraction of its examples' centers...
MAX_POSITION_SPREAD = 0.15  # ...lies within this distance of their median, as a fraction of the crop's side
BORDER_WIDTH = 0.15  # as a fraction of the crop's side
MIN_BORDER_COVERAGE = 0.6  # of the crop's outermost cells
MAX_BORDER_INTERIOR_COVERAGE = 0.05


@dataclass(eq=False, kw_only=True)
class RegionCue(Cue):
    """Similar regions of several images, and a detector fitted to them.

    An addition pastes a donor's region at its own position. Its control fills the same region from an image of another
    class, which in expectation leaves the edited image as it was. A context cue never carries pixels of either donor's
    object, and a large one goes behind the object of the edited image.

    Attributes:
        masks: [examples, region grid] from 0 to 1.
    """

    masks: Tensor

    @cached_property
    def is_small(self) -> bool:
        """Whether the cue covers little of the crop, or is a thin border."""
        return float(self.masks.mean()) <= MAX_SMALL_AREA or is_border(self.masks)

    def add_to(self, batch: ImageBatch, donors: Donors) -> ImageBatch:
        """Paste the region of each positive donor."""
        return batch.blend(load_positive_donors(self, donors).pixels, self.get_addition_alpha(batch, donors))

    def add_control_to(self, batch: ImageBatch, donors: Donors) -> ImageBatch:
        """Fill the same region from each negative donor."""
        fill = self._keep_context(load_negative_donors(self, donors))
        return batch.blend(fill.pixels, self.get_addition_alpha(batch, donors))

    def remove_from(self, batch: ImageBatch, donors: Donors) -> ImageBatch:
        """Inpaint a small cue. Fill a large one from each negative donor."""
        if self.is_small:
            return inpaint_regions(batch, self.get_removal_masks(batch.samples))
        return self._fill_own_region(batch, self.images.load(donors.negatives))

    def remove_control_from(self, batch: ImageBatch, donors: Donors) -> ImageBatch:
        """Inpaint the shape of a small cue elsewhere. Fill a large one from each positive donor."""
        if not self.is_small:
            return self._fill_own_region(batch, self.images.load(donors.positives))
        masks = self.get_removal_masks(batch.samples)
        shifts = (np.array(CONTROL_SHIFTS) * masks.shape[1:]).astype(int).tolist()
        # A mirrored region is as far from the center as the cue, and so as likely to damage the object. It wins a tie.
        mirrored = [masks.flip(dims) for dims in ((2,), (1,), (1, 2))]
        candidates = torch.stack([*mirrored, *(masks.roll(shift, (1, 2)) for shift in shifts)], 1)
        least_overlapping = (candidates * masks[:, None]).sum((2, 3), keepdim=True).argmin(1, keepdim=True)
        return inpaint_regions(batch, candidates.take_along_dim(least_overlapping, 1)[:, 0])

    def compute_batch_strength(self, samples: Sequence[Sample]) -> Tensor:
        """Return the number of detected cells, relative to the minimum for an image that contains the cue."""
        return (self._score_cells(samples) > 0).sum((1, 2)) / self._min_cell_count

    def get_masks(self, samples: Sequence[Sample]) -> Tensor:
        """Return the regions of `samples`. That of a context cue keeps clear of the object."""
        masks = self._find_regions(samples)
        return masks * (1 - load_object_surroundings(self.images, samples)) if self.on_object is False else masks

    def get_addition_alpha(self, batch: ImageBatch, donors: Donors) -> Tensor:
        """Return the opacity [n, 1, h, w] with which the positive donors are pasted into `batch`."""
        masks = dilate(self.get_masks(donors.positives), ADDITION_MARGIN)
        alpha = to_alpha(masks, self.images.size)
        if self.is_scenery:
            return alpha * (1 - get_kept_objects(self, batch))
        return fill_bounding_boxes(alpha) if self.uses_boxes and not is_border(self.masks) else alpha

    def get_removal_masks(self, samples: Sequence[Sample]) -> Tensor:
        """Return the regions [n, region grid] that are inpainted to remove a small cue."""
        return dilate(self._find_regions(samples), REMOVAL_MARGIN)

    def describe(self) -> str:
        """Name the kind of the cue and, for a small patch, its position in the crop."""
        if self.kind != PATCH:
            return "A region on the object" if self.kind == PART else "The border of the image"
        if not self.is_small:
            return "A large region"
        centers = np.array([ndimage.center_of_mass(mask + 1e-9) for mask in self.masks.cpu().numpy()])
        centers /= self.masks.shape[1:]
        median_center = np.median(centers, 0)
        if np.quantile(np.linalg.norm(centers - median_center, axis=1), POSITION_QUANTILE) > MAX_POSITION_SPREAD:
            return "A patch"
        row, column = (3 * median_center).astype(int).clip(0, 2)
        position = " ".join(filter(None, [("top", "", "bottom")[row], ("left", "", "right")[column]]))
        return f"A patch at the {position or 'center'}"

    def _keep_context(self, fill: ImageBatch) -> ImageBatch:
        return erase_objects(fill) if self.on_object is False else fill

    def _fill_own_region(self, batch: ImageBatch, fill: ImageBatch) -> ImageBatch:
        alpha = to_alpha(dilate(self._find_regions(batch.samples), ADDITION_MARGIN), self.images.size)
        if self.on_object is False:
            alpha = alpha * (1 - batch.object_masks)
        return batch.blend(self._keep_context(fill).pixels, alpha)

    def _find_regions(self, samples: Sequence[Sample]) -> Tensor:
        """Return an example's own mask, and for any other sample the detected region, as [n, region grid]."""
        detected = (resize(self._score_cells(samples), self.masks.shape[1:]) > 0).float()
        masks_by_example = dict(zip(self.examples, self.masks, strict=True))
        masks = torch.stack(
            [masks_by_example.get(sample, mask) for sample, mask in zip(samples, detected, strict=True)]
        )
        return torch.maximum(masks, self._fixed_mask)

    def _score_cells(self, samples: Sequence[Sample]) -> Tensor:
        return self._detector(self.images.load_cell_features(samples))

    @cached_property
    def _fixed_mask(self) -> Tensor:
        """[region grid] the cells of a small cue that has a fixed position, which the detector need not find."""
        is_frequent = self.masks.mean(0) >= MIN_FIXED_FREQUENCY
        is_fixed = float((self.masks * is_frequent).sum() / self.masks.sum()) >= MIN_FIXED_FRACTION
        return is_frequent.float() * (is_fixed and self.is_small and len(self.masks) > 1)

    @cached_property
    def _positive_cells(self) -> Tensor:
        """[examples, cells] the cells of the feature grid that each example covers most."""
        coverage = resize(self.masks, self.images.load_cell_features(self.examples[:1]).shape[1:3], "area").flatten(1)
        return coverage >= MIN_RELATIVE_COVERAGE * coverage.amax(1, keepdim=True)

    @cached_property
    def _min_cell_count(self) -> float:
        median_count = float(self._positive_cells.sum(1).median())
        return min(median_count, max(MIN_CELL_COUNT, MIN_RELATIVE_CELL_COUNT * median_count))

    @cached_property
    def _detector(self) -> CellDetector:
        features = self.images.load_cell_features([*self.examples, *self.counterexamples]).flatten(1, 2)
        is_positive = F.pad(self._positive_cells, (0, 0, 0, len(self.counterexamples)))
        negative_features = self.images.load_cell_features(self.negatives).flatten(1, 2)
        return CellDetector.fit(features, is_positive, negative_features)


def is_border(masks: Tensor) -> bool:
    """Return whether `masks` [n, region grid] run along all edges of the crop, and leave its interior free."""
    frequency = masks.mean(0)
    rows, columns = (round(BORDER_WIDTH * side) + 1 for side in frequency.shape)
    edges = torch.cat([frequency[0], frequency[-1], frequency[:, 0], frequency[:, -1]])
    interior = frequency[rows:-rows, columns:-columns]
    return bool((edges.mean() >= MIN_BORDER_COVERAGE) & (interior.mean() <= MAX_BORDER_INTERIOR_COVERAGE))
