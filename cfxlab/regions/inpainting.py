"""Inpaint parts of images smoothly from their surroundings."""

import torch
from torch import Tensor

from cfxlab.regions.geometry import blur, resize

MIN_WEIGHT = 1e-6
PIXELS_PER_COARSE_PIXEL = 4
DETAIL_SIGMA = 0.06  # as a fraction of the longer side
# Vertical and horizontal fractions of the size. Horizontal shifts come first, because scenes vary less along that axis.
DETAIL_SHIFTS = ((0, 0.5), (0, 0.25), (0, 0.75), (0.5, 0), (0.5, 0.5))


def inpaint_push_pull(images: Tensor, known: Tensor) -> Tensor:
    """Interpolate `images` [n, channels, h, w] wherever `known` [n, 1, h, w] is 0 from where it is 1."""
    if max(known.shape[-2:]) == 1:
        return images
    half_shape = [(side + 1) // 2 for side in known.shape[-2:]]
    weights = known + MIN_WEIGHT
    coarse_weights = resize(weights, half_shape, "area")
    coarse = resize(images * weights, half_shape, "area") / coarse_weights
    filled = inpaint_push_pull(coarse, (PIXELS_PER_COARSE_PIXEL * coarse_weights).clamp_(max=1))
    return torch.lerp(resize(filled, known.shape[-2:]), images, known)


def inpaint_with_texture(images: Tensor, known: Tensor) -> Tensor:
    """Interpolate as `inpaint_push_pull` does, and add fine detail from other known parts of the same image."""
    sigma = DETAIL_SIGMA * max(images.shape[2:])
    smooth = blur(images * known, sigma) / (blur(known, sigma) + MIN_WEIGHT)
    known_detail = (images - smooth) * known
    filled = inpaint_push_pull(images, known)
    remaining = 1 - known
    for fractions in DETAIL_SHIFTS:
        shift = [round(fraction * side) for fraction, side in zip(fractions, images.shape[2:], strict=True)]
        filled = torch.addcmul(filled, remaining, known_detail.roll(shift, (2, 3)))
        remaining = remaining * (1 - known.roll(shift, (2, 3)))
    return filled
