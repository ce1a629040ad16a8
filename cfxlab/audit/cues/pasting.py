"""The pixels and the opacity with which cues are pasted."""

from collections.abc import Sequence

from torch import Tensor

from cfxlab.audit.cues.base import Cue, Donors
from cfxlab.audit.images import ImageBatch
from cfxlab.audit.object_masks import load_object_surroundings
from cfxlab.regions.geometry import blur, resize
from cfxlab.regions.inpainting import inpaint_push_pull, inpaint_with_texture

FEATHER_SIGMA = 0.5  # in cells of the region grid
MAX_KNOWN_ALPHA = 0.01  # inpainting reads only the pixels below this opacity


def to_alpha(masks: Tensor, size: Sequence[int]) -> Tensor:
    """Convert `masks` [n, region grid] to an opacity [n, 1, *size] with a soft edge."""
    return resize(blur(masks, FEATHER_SIGMA), size, "area" if size[1] < masks.shape[2] else "bilinear")[:, None]


def fill_bounding_boxes(alpha: Tensor) -> Tensor:
    """Return 1 inside the bounding box of each `alpha` [n, 1, h, w], and 0 outside it."""

    def fill_range(dim: int, other_dim: int) -> Tensor:
        is_covered = (alpha.amax(other_dim, keepdim=True) > 0.5).float()
        return is_covered.cummax(dim).values * is_covered.flip(dim).cummax(dim).values.flip(dim)

    return fill_range(2, 3) * fill_range(3, 2)


def get_kept_objects(cue: Cue, batch: ImageBatch) -> Tensor:
    """Return the opacity [n, 1, h, w] of what stays in front of the scenery `cue`."""
    return fill_bounding_boxes(batch.object_masks) if cue.uses_boxes else batch.object_masks


def inpaint_regions(batch: ImageBatch, masks: Tensor) -> ImageBatch:
    """Fill `masks` [n, region grid] smoothly from the surrounding pixels."""
    alpha = batch.extend(to_alpha(masks, batch.store.size), reflect=False)
    return batch.with_pixels(
        batch.pixels.lerp(inpaint_push_pull(batch.pixels, (alpha < MAX_KNOWN_ALPHA).float()), alpha)
    )


def erase_objects(batch: ImageBatch) -> ImageBatch:
    """Replace the object of each crop by a continuation of its background."""
    alpha = to_alpha(load_object_surroundings(batch.store, batch.samples), batch.store.size)
    return batch.blend(inpaint_with_texture(batch.pixels, (alpha < 0.5).float()), alpha)


def load_positive_donors(cue: Cue, donors: Donors) -> ImageBatch:
    """Load `donors.positives`, without the confounders of `cue` that cover only a region."""
    batch = cue.images.load(donors.positives)
    for confounder in cue.confounders:
        if confounder.has_region:
            batch = confounder.remove_from(batch, donors)
    return batch


def load_negative_donors(cue: Cue, donors: Donors) -> ImageBatch:
    """Load `donors.negatives`, with the whole-image confounders of `cue`. Some, such as blur, can't be removed."""
    batch = cue.images.load(donors.negatives)
    for confounder in cue.confounders:
        if not confounder.has_region:
            batch = confounder.add_to(batch, donors)
    return batch
