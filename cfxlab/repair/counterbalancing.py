"""Decorrelate cues from labels: every training image of every class is used with a cue and without it."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from cfxlab.audit.cues.base import Cue, Donors
from cfxlab.audit.cues.pasting import erase_objects, inpaint_regions, to_alpha
from cfxlab.audit.cues.region import RegionCue
from cfxlab.audit.cues.translucency import add_detail, remove_detail
from cfxlab.audit.images import ImageBatch, ImageStore
from cfxlab.data.base import Sample
from cfxlab.regions.geometry import blur, resize
from cfxlab.utils.transfer import upload

FRINGE_SIGMA = 0.04  # as a fraction of the crop's side
FRINGE_NOISE_SIDE = 10
FRINGE_THRESHOLD_RANGE = (-0.1, 0.6)  # of the blurred mask; a lower threshold gives a wider fringe
MIN_FRINGE_THRESHOLD = 0.02
MAX_UNPAIRED_CUE_COUNT = 2  # cues that are in both versions of a pair or in neither
OVERLAY_CONTRAST_RANGE = (0.02, 0.12)  # the RMS of a translucent cue

# Probabilities.
ORIGINAL_PROBABILITY = 0.5  # that an image with a small cue is paired with its original, not with the cue added back
ARTIFACT_PROBABILITY = 0.4  # that the cue-free version of any other image has the artifacts of a removal
CONTROL_PROBABILITY = 0.3  # that it is otherwise the control, and not unedited
OVERLAY_PROBABILITY = 0.3  # that a small cue is added as a translucent overlay
FRINGE_PROBABILITY = 0.7

type ImagePair = tuple[ImageBatch, ImageBatch]  # without the cue, and with it


class PairFactory:
    """Edits batches of labeled images on the device.

    An edit leaves artifacts, such as a seam or a smooth spot. All classes get them, so that they predict no label.

    Args:
        images: The store of the dataset's images.
        cues: The cues to counterbalance.
        labels: The model's class index of each image that may be edited.
        donor_samples: Those that may be donors.
        with_overlays: Whether a small cue is sometimes added translucently.

    Attributes:
        containing: For each cue, the images in which it is detected. Only scenery is searched for in other classes.
    """

    def __init__(
        self,
        images: ImageStore,
        cues: Sequence[Cue],
        labels: Mapping[Sample, int],
        donor_samples: Sequence[Sample],
        *,
        with_overlays: bool = True,
    ) -> None:
        self.images = images
        self.cues = cues
        self.labels = labels
        self.overlay_probability = OVERLAY_PROBABILITY * with_overlays
        searched = {cue: [item for item in labels if cue.is_scenery or labels[item] == cue.target] for cue in cues}
        images.compute_features([sample for cue in cues if cue.has_region for sample in searched[cue]])
        self.containing = {cue: set(cue.select_containing(searched[cue])) for cue in cues}
        self._donors = {}
        for cue, containing in self.containing.items():
            positives = [sample for sample in donor_samples if labels[sample] == cue.target and sample in containing]
            negatives = [
                sample for sample in donor_samples if labels[sample] != cue.target and sample not in containing
            ]
            self._donors[cue] = Donors(
                [*positives, *cue.examples[: 0 if positives else None]], negatives or cue.negatives
            )

    def create_pairs(self, batch: ImageBatch, rng: np.random.Generator, paired_cue: Cue | None = None) -> ImagePair:
        """Return `batch` without `paired_cue` and with it. By default that is a random cue, and others are mixed in."""
        if paired_cue is None:
            paired_cue, *other_cues = (self.cues[index] for index in rng.permutation(len(self.cues)).tolist())
            # A new scene replaces every other cue of the context, and would be replaced by a second one.
            for cue in other_cues[:MAX_UNPAIRED_CUE_COUNT]:
                if not (cue.is_scenery and paired_cue.is_scenery):
                    without_cue, with_cue = self.create_pairs(batch, rng, cue)
                    batch = _choose(rng.random(len(batch)) < 0.5, with_cue, without_cue)
        if paired_cue.is_scenery:
            return self._swap_scenes(batch, paired_cue, rng)
        if isinstance(paired_cue, RegionCue) and not paired_cue.is_small:
            return self._edit_detail(batch, paired_cue, rng)
        return self._add_and_remove(batch, paired_cue, rng)

    def _sample_donors(self, cue: Cue, count: int, rng: np.random.Generator) -> Donors:
        return Donors(
            *([pool[index] for index in rng.integers(len(pool), size=count).tolist()] for pool in self._donors[cue])
        )

    def _swap_scenes(self, batch: ImageBatch, cue: Cue, rng: np.random.Generator) -> ImagePair:
        """Place each object in a scene that lacks `cue`, and in one that contains it.

        A mask takes some of the object's old scene along, which would give its label away. So most objects also get
        a ragged fringe from a random scene, which shows that such fringes mean nothing.
        """
        count = len(batch)
        positives, negatives = self._sample_donors(cue, count, rng)
        scenes = erase_objects(self.images.load([*negatives, *positives]))
        objects = self.images.load_object_masks(batch.samples, tight=True)
        decoys = scenes.select(rng.permutation(2 * count).tolist()).pixels.flip(3)
        scenes = scenes.blend(decoys, _sample_fringes(objects.repeat(2, 1, 1, 1), rng))
        without_cue, with_cue = (batch.blend(pixels, 1 - objects) for pixels in scenes.pixels.split(count))

        # An unedited image that contradicts the cue is better evidence than any edit. The others would teach the cue.
        has_cue = np.array([sample in self.containing[cue] for sample in batch.samples])
        keeps_scene = has_cue != np.array([self.labels[sample] == cue.target for sample in batch.samples])
        return _choose(keeps_scene & ~has_cue, batch, without_cue), _choose(keeps_scene & has_cue, batch, with_cue)

    def _edit_detail(self, batch: ImageBatch, cue: RegionCue, rng: np.random.Generator) -> ImagePair:
        """Blur the large, translucent `cue` out of the images that contain it, and lay it over the others."""

        def remove_cue(subset: ImageBatch, donors: Donors) -> ImageBatch:
            return remove_detail(subset, to_alpha(cue.get_removal_masks(subset.samples), self.images.size))

        donors = self._sample_donors(cue, len(batch), rng)
        has_cue = np.array([sample in self.containing[cue] for sample in batch.samples])
        with_cue = _choose(has_cue, batch, _add_overlay(cue, batch, donors, rng))
        return _edit_subset(batch, has_cue, donors, remove_cue), with_cue

    def _add_and_remove(self, batch: ImageBatch, cue: Cue, rng: np.random.Generator) -> ImagePair:
        """Remove `cue` from the images that contain it, and add it to the others."""
        count = len(batch)
        donors = self._sample_donors(cue, count, rng)
        has_cue = np.array([sample in self.containing[cue] for sample in batch.samples])
        cue_free = _edit_subset(batch, has_cue, donors, cue.remove_from)
        with_cue = cue.add_to(cue_free, donors)
        if isinstance(cue, RegionCue):
            with_cue = _choose(
                rng.random(count) < self.overlay_probability, _add_overlay(cue, cue_free, donors, rng), with_cue
            )
            with_artifacts = inpaint_regions(batch, cue.get_removal_masks(donors.positives))
        else:
            with_artifacts = cue.remove_from(with_cue, donors)

        unchanged = _choose(rng.random(count) < CONTROL_PROBABILITY, cue.add_control_to(batch, donors), batch)
        unchanged = _choose(rng.random(count) < ARTIFACT_PROBABILITY, with_artifacts, unchanged)
        is_original = has_cue & (rng.random(count) < ORIGINAL_PROBABILITY)
        return _choose(has_cue, cue_free, unchanged), _choose(is_original, batch, with_cue)


def interleave_pairs(pair: ImagePair) -> Tensor:
    """Return [2n, 3, h, w], in which image 2i lacks the cue and image 2i + 1 contains it."""
    return torch.stack([batch.pixels for batch in pair], 1).flatten(0, 1)


def _choose(condition: np.ndarray, first: ImageBatch, second: ImageBatch) -> ImageBatch:
    """Return the images of `first` where `condition` [n] is true, and those of `second` elsewhere."""
    return first.with_pixels(
        first.pixels.where(upload(condition, first.pixels.device).view(-1, 1, 1, 1), second.pixels)
    )


def _edit_subset(
    batch: ImageBatch, condition: np.ndarray, donors: Donors, edit: Callable[[ImageBatch, Donors], ImageBatch]
) -> ImageBatch:
    """Apply `edit` only where `condition` [n] is true, so that no other image needs to be described."""
    if not (indices := np.flatnonzero(condition).tolist()):
        return batch
    edited = edit(batch.select(indices), Donors(*([pool[index] for index in indices] for pool in donors)))
    return batch.with_pixels(batch.pixels.index_copy(0, upload(np.array(indices), batch.pixels.device), edited.pixels))


def _sample_fringes(masks: Tensor, rng: np.random.Generator) -> Tensor:
    """Return most of `masks` [n, 1, h, w], each grown by a width that varies at random along its outline."""
    noise = rng.uniform(*FRINGE_THRESHOLD_RANGE, (len(masks), 1, FRINGE_NOISE_SIDE, FRINGE_NOISE_SIDE))
    thresholds = resize(upload(noise.astype(np.float32), masks.device), masks.shape[2:]).clamp(min=MIN_FRINGE_THRESHOLD)
    is_used = upload(rng.random((len(masks), 1, 1, 1)) < FRINGE_PROBABILITY, masks.device)
    return ((blur(masks, FRINGE_SIGMA * max(masks.shape[2:])) > thresholds) & is_used).float()


def _add_overlay(cue: RegionCue, batch: ImageBatch, donors: Donors, rng: np.random.Generator) -> ImageBatch:
    """Add only the fine detail of each donor's region, as a watermark would lie on the image."""
    contrasts = rng.uniform(*OVERLAY_CONTRAST_RANGE, len(batch)) * rng.choice((-1, 1), len(batch))
    return add_detail(
        batch,
        cue.images.load(donors.positives).pixels,
        cue.get_addition_alpha(batch, donors),
        upload(contrasts.astype(np.float32), batch.pixels.device).view(-1, 1, 1, 1),
    )
