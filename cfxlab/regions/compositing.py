"""Composite overlays onto images. Transplants, the audit's edits and cell-swap composites all use it."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:  # at run time, this import would load the datasets and the disk cache
    from cfxlab.data.images.preprocess import Box

type PixelBox = Box[int]  # its right and bottom are exclusive


class Overlay(NamedTuple):
    """Premultiplied colors to composite onto images.

    Attributes:
        colors: [n, 3, h, w] what is added to each pixel, on the images' scale.
        transparency: [n, 1, h, w] the fraction of each pixel's color that remains.
    """

    colors: Tensor
    transparency: Tensor

    @classmethod
    def from_alpha(cls, colors: Tensor, alpha: Tensor) -> Overlay:
        """Create the overlay that shows `colors` [n, 3, h, w] with the opacity `alpha` [n, 1, h, w]."""
        return cls(alpha * colors, 1 - alpha)

    def select(self, indices: Tensor) -> Overlay:
        """Return the overlays at `indices` [k]."""
        return Overlay(self.colors[indices], self.transparency[indices])


def composite(images: Tensor, overlay: Overlay) -> Tensor:
    """Return `images` [n, 3, h, w] under `overlay`, as floats."""
    return torch.addcmul(overlay.colors, overlay.transparency, images)


def composite_in_place(pixels: Tensor, overlay: Overlay, box: PixelBox) -> Tensor:
    """Composite one `overlay` onto a `box` of uint8 `pixels` [H, W, 3], and return that box of them."""
    left, top, right, bottom = box
    patch = pixels[top:bottom, left:right]
    blended = composite(patch.permute(2, 0, 1)[None].float(), overlay)
    return patch.copy_(blended[0].round_().clamp_(0, 255).permute(1, 2, 0))
