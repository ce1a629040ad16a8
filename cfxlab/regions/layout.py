"""Detect images that share one layout and have no separable object, such as X-rays and aligned faces."""

import torch
from torch import Tensor
from torch.nn import functional as F

from cfxlab.regions.geometry import blur, get_extent, get_grid_shape, resize

GRID_SIDE = 32
BAND_SIGMAS = (1, 3)  # in cells; coarser structure, such as a sky or a centered blob, is no layout
MIN_CORRELATION = 0.4
MIN_BORDER_VARIANCE = 0.6  # relative to the whole crop's; a plainer border is a background around an object


def detect_shared_layout(images: Tensor, objectness: Tensor) -> Tensor:
    """Return whether most of `images` correlate with the others' mean, and have no plain background, as a bool [1].

    The correlation is over the object alone, so that a frame or a fixed camera's scene is not taken for a layout.

    Args:
        images: [n, 3, h, w] in [0, 1].
        objectness: [n, rows, columns] about 1 on the object and 0 on the background.
    """
    grid = get_grid_shape(get_extent(images.shape[2:]), GRID_SIDE)
    colors = resize(images, grid, "area")
    lightness = colors.mean(1)
    bands = F.normalize((blur(lightness, BAND_SIGMAS[0]) - blur(lightness, BAND_SIGMAS[1])).flatten(1))
    weights = resize(objectness, grid).clamp(0, 1).flatten(1)
    is_correlated = F.cosine_similarity(weights * bands, weights * (bands.sum(0) - bands)) > MIN_CORRELATION
    border = torch.cat([colors[..., 0, :], colors[..., -1, :], colors[..., 0], colors[..., -1]], dim=2)
    fills_crop = border.var(2).sum(1) > MIN_BORDER_VARIANCE * colors.var((2, 3)).sum(1)
    return (is_correlated & fills_crop).float().mean(0, keepdim=True) > 0.5
