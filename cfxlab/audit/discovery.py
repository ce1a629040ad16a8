"""Propose the candidate cues of one class. The model's predictions play no part in that."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from cfxlab.audit.concepts import cluster_concepts
from cfxlab.audit.cues.background import BACKGROUND, Background
from cfxlab.audit.cues.base import Cue
from cfxlab.audit.cues.region import BORDER, PART, PATCH, RegionCue, is_border
from cfxlab.audit.cues.whole_image import WHOLE_IMAGE_KINDS, Saturation, Tone
from cfxlab.audit.images import ImageStore
from cfxlab.audit.object_masks import get_region_grid, load_object_coverage, load_object_surroundings, locate_region
from cfxlab.data.base import Sample
from cfxlab.regions.geometry import resize

MIN_SHARED_TONE = 0.2  # of the backgrounds' shift in color that the objects share, for it to be a tone
LIGHTNESS_WEIGHT = 0.2
MIN_INTENSITY = 0.02
MIN_OBJECT_OVERLAP = 0.35  # of a concept that may be the object
MAX_OBJECT_LEAK = 0.08  # of the background that such concepts cover, for it to be tested as a whole
MASK_THRESHOLD = 0.45  # of a concept's interpolated cells


def discover_cues(
    images: ImageStore,
    target: int,
    positives: Sequence[Sample],
    negatives: Sequence[Sample],
    *,
    has_valid_masks: bool,
    visible_cells: Tensor | None,
) -> list[Cue]:
    """Return the concepts of a class, its background, and the whole-image cues that are typical of it.

    Args:
        images: The store of the dataset's images.
        target: The model's index of the class.
        positives: Discovery images of the class.
        negatives: Discovery images of other classes.
        has_valid_masks: Whether the object masks hold on this class. If not, every cue has `on_object=None`.
        visible_cells: [region grid] the part of the crop that the model can see, or None for all. No cue lies outside.
    """
    concepts = list(_discover_concepts(images, target, positives, negatives, has_valid_masks, visible_cells))
    cues: list[Cue] = [*concepts]
    has_background = has_valid_masks and visible_cells is None
    has_background = has_background and _measure_object_leak(images, positives, concepts) <= MAX_OBJECT_LEAK
    if has_background:
        cues.append(
            Background(
                kind=BACKGROUND, target=target, images=images, examples=positives, negatives=negatives, on_object=False
            )
        )
    for kind, cue_class in WHOLE_IMAGE_KINDS.items():
        if cue_class is Saturation and images.is_grayscale:
            continue
        if cue_class is Tone and has_background and not _is_tone_shared_by_object(images, positives, negatives):
            continue
        cue = cue_class(kind=kind, target=target, images=images, examples=positives, negatives=negatives)
        if cue.is_typical(positives, negatives):
            cues.append(cue)
    return cues


def _is_tone_shared_by_object(images: ImageStore, positives: Sequence[Sample], negatives: Sequence[Sample]) -> bool:
    """Return whether the objects' colors differ from the negatives' as the backgrounds' do, as under a color cast."""

    def compute_log_colors(samples: Sequence[Sample]) -> Tensor:
        """Return [2, 3] the median log color of the objects and of the backgrounds."""
        batch = images.load(samples)
        weights = torch.cat([batch.object_masks, 1 - batch.object_masks], 1).flatten(2)
        colors = weights @ batch.pixels.flatten(2).mT / weights.sum(2, keepdim=True).clamp(min=1)
        return (colors + MIN_INTENSITY).log().median(0).values

    shifts = compute_log_colors(positives) - compute_log_colors(negatives)
    # Objects differ much more in lightness than in hue, so lightness counts less.
    object_shift, background_shift = shifts - (1 - LIGHTNESS_WEIGHT) * shifts.mean(1, keepdim=True)
    return bool(object_shift @ background_shift >= MIN_SHARED_TONE * background_shift.square().sum())


def _measure_object_leak(images: ImageStore, positives: Sequence[Sample], concepts: Sequence[RegionCue]) -> float:
    """Return the fraction of the backgrounds of `positives` that shows a concept which the masks often call object."""
    leaked_area = 0.0
    for cue in concepts:
        if (cue.masks * load_object_coverage(images, cue.examples)).sum() >= MIN_OBJECT_OVERLAP * cue.masks.sum():
            leaked_area += float((cue.masks * (1 - load_object_surroundings(images, cue.examples))).sum())
    return leaked_area / max(1, float((1 - load_object_surroundings(images, positives)).sum()))


def _discover_concepts(
    images: ImageStore,
    target: int,
    positives: Sequence[Sample],
    negatives: Sequence[Sample],
    has_valid_masks: bool,
    visible_cells: Tensor | None,
) -> Iterator[RegionCue]:
    features = images.load_cell_features(positives)
    if visible_cells is not None:
        features = features * (resize(visible_cells, features.shape[1:3], "area") > MASK_THRESHOLD)[..., None]
    for cells in cluster_concepts(features):
        indices = cells.any((1, 2)).nonzero()[:, 0]
        examples = [positives[index] for index in indices.tolist()]
        masks = (resize(cells[indices].float(), get_region_grid(images)) > MASK_THRESHOLD).float()
        on_object = locate_region(images, examples, masks) if has_valid_masks else None
        yield RegionCue(
            kind=PART if on_object else BORDER if on_object is False and is_border(masks) else PATCH,
            target=target,
            images=images,
            examples=examples,
            counterexamples=[sample for sample in positives if sample not in examples],
            negatives=negatives,
            on_object=on_object,
            masks=masks,
        )
