"""Recognize a cue that lies translucently on the image, as a watermark does, and edit only its fine detail."""

import torch
from torch import Tensor

from cfxlab.audit.cues.base import Cue
from cfxlab.audit.cues.pasting import inpaint_regions, to_alpha
from cfxlab.audit.images import ImageBatch
from cfxlab.regions.geometry import blur

DETAIL_SIGMA = 0.02  # as a fraction of the crop's side
MAX_AREA = 0.4  # as a fraction of the crop
MAX_COLOR_DIFFERENCE = 0.06  # between a region's smoothed colors and those that its surroundings predict
MIN_CONTRAST = 0.005


def is_translucent(cue: Cue) -> bool:
    """Return whether the surroundings of `cue` continue beneath it, so that it consists of fine detail alone."""
    masks = cue.get_masks(cue.examples)
    if masks.mean() > MAX_AREA:
        return False
    batch = cue.images.load(cue.examples)
    differences = _smooth(batch.pixels - inpaint_regions(batch, masks).pixels).abs().mean(1, keepdim=True)
    return bool(_average_inside(differences, to_alpha(masks, cue.images.size)).median() <= MAX_COLOR_DIFFERENCE)


def remove_detail(batch: ImageBatch, alpha: Tensor) -> ImageBatch:
    """Blur `batch` where `alpha` [n, 1, h, w], over the crop, is 1."""
    return batch.with_pixels(batch.pixels.lerp(_smooth(batch.pixels), batch.extend(alpha, reflect=False)))


def add_detail(batch: ImageBatch, donor_pixels: Tensor, alpha: Tensor, contrasts: Tensor) -> ImageBatch:
    """Add the fine detail of donors to `batch`.

    Args:
        batch: The images to edit.
        donor_pixels: [n, 3, h, w] crops.
        alpha: [n, 1, h, w] the region of each that is added.
        contrasts: [n, 1, 1, 1] the RMS that each region's detail is scaled to. A negative one inverts it.
    """
    detail = donor_pixels - _smooth(donor_pixels)
    rms = _average_inside(detail.square().mean(1, keepdim=True), alpha).sqrt().clamp(min=MIN_CONTRAST)
    return batch.with_pixels(torch.addcmul(batch.pixels, contrasts / rms, batch.extend(detail * alpha, reflect=False)))


def _smooth(pixels: Tensor) -> Tensor:
    return blur(pixels, DETAIL_SIGMA * min(pixels.shape[2:]))


def _average_inside(maps: Tensor, alpha: Tensor) -> Tensor:
    return (maps * alpha).sum((2, 3), keepdim=True) / alpha.sum((2, 3), keepdim=True).clamp(min=1)
