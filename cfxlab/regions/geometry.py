"""Coordinates, transforms and resampling of maps.

The *crop* is the part of an image that the model sees. Positions in it are in *crop units*: x runs right and y runs
down from its top left corner, and the crop's area is 1. Nothing in a search therefore depends on the size of the image
or of the model's input. Transforms are 3×3 matrices that act on (x, y, 1).
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cfxlab.utils.transfer import cache_constant, upload

type Extent = tuple[float, float]  # the width and height of a crop, in crop units
type Shape = tuple[int, ...]  # rows and columns
type BoxLike = Sequence[float] | np.ndarray  # the four values of a `Box`, in any container

NORMALIZED_BOX = (-1, -1, 1, 1)  # the coordinates that `grid_sample` takes
GAUSSIAN_RADIUS = 6  # in standard deviations; beyond it, weights would be denormal numbers, which are slow


def get_extent(shape: Sequence[int]) -> Extent:
    """Return the width and height, in crop units, of a crop of `shape` (rows, columns)."""
    width = (shape[1] / shape[0]) ** 0.5
    return width, 1 / width


def get_grid_shape(extent: Extent, side: int) -> Shape:
    """Return the rows and columns of a grid of about `side` × `side` square cells over a crop."""
    return max(2, round(extent[1] * side)), max(2, round(extent[0] * side))


@cache_constant
def get_cell_centers(shape: Shape, extent: Extent, device: torch.device) -> Tensor:
    """Return the centers [rows, columns, 2], on `device`, of a grid of `shape` that covers a crop of `extent`."""
    x = (np.arange(shape[1]) + 0.5) * (extent[0] / shape[1])
    y = (np.arange(shape[0]) + 0.5) * (extent[1] / shape[0])
    return upload(np.stack(np.meshgrid(x, y), axis=-1, dtype=np.float32), device)


def get_box_transform(source: BoxLike, destination: BoxLike) -> np.ndarray:
    """Return the transform that maps one box to another."""
    scale_x = (destination[2] - destination[0]) / (source[2] - source[0])
    scale_y = (destination[3] - destination[1]) / (source[3] - source[1])
    shift_x = destination[0] - scale_x * source[0]
    shift_y = destination[1] - scale_y * source[1]
    return np.array([[scale_x, 0, shift_x], [0, scale_y, shift_y], [0, 0, 1]])


def invert_transform(rows: Sequence[Sequence[float]]) -> np.ndarray:
    """Return the 3×3 inverse of a transform that is given as its first two rows, as records store it."""
    return np.linalg.inv(np.vstack([rows, (0, 0, 1)]))


def transform_points[T: (np.ndarray, Tensor)](points: T, transforms: T) -> T:
    """Apply `transforms` [..., 2 or 3, 3] to `points` [..., n, 2]."""
    return points @ transforms[..., :2, :2].mT + transforms[..., None, :2, 2]


def get_scale(transforms: np.ndarray) -> np.ndarray:
    """Return the factor [...] by which each of `transforms` [..., 3, 3] multiplies lengths."""
    determinant = transforms[..., 0, 0] * transforms[..., 1, 1] - transforms[..., 0, 1] * transforms[..., 1, 0]
    return np.sqrt(np.abs(determinant))


def compute_gaussian(distances: Tensor) -> Tensor:
    """Return exp(−d² / 2) for `distances` in standard deviations, and 0 beyond `GAUSSIAN_RADIUS`."""
    return torch.exp(-0.5 * distances.clamp(max=GAUSSIAN_RADIUS) ** 2) * (distances < GAUSSIAN_RADIUS)


def blur(maps: Tensor, sigma: float) -> Tensor:
    """Smooth `maps` [..., rows, columns] with a Gaussian of `sigma` cells that is renormalized at the borders."""
    row_weights, column_weights = (_get_blur_matrix(count, sigma, maps.device) for count in maps.shape[-2:])
    return row_weights @ (maps @ column_weights.T)


def resize(maps: Tensor, shape: Sequence[int], mode: str = "bilinear") -> Tensor:
    """Resample `maps` [..., rows, columns] to a grid of `shape` over the same crop. `mode="area"` averages."""
    if maps.shape[-2:] == tuple(shape):
        return maps
    if mode == "area":
        row_weights = _get_overlap_matrix(shape[0], maps.shape[-2], maps.device)
        column_weights = _get_overlap_matrix(shape[1], maps.shape[-1], maps.device)
        return row_weights @ (maps @ column_weights.T)
    flat = maps.reshape(-1, 1, *maps.shape[-2:])
    return F.interpolate(flat, tuple(shape), mode=mode).reshape(*maps.shape[:-2], *shape)


def sample_points(maps: Tensor, points: Tensor, extent: Extent) -> Tensor:
    """Interpolate `maps` [..., rows, columns] at `points` [..., more axes, 2] in crop units.

    The maps cover a crop of `extent`, and are 0 outside it.
    """
    flat = maps.reshape(-1, 1, *maps.shape[-2:])
    grid = (points * _get_normalization(extent, points.device)).sub_(1).reshape(len(flat), 1, -1, 2)
    return F.grid_sample(flat, grid, align_corners=False).view(points.shape[:-1])


def create_sampling_grid(transforms: Tensor, shape: Sequence[int]) -> Tensor:
    """Return `transforms` [n, 2, 3] applied to the pixel centers of an image of `shape`, as [n, rows, columns, 2]."""
    y, x = (torch.arange(0.5, count, device=transforms.device) for count in shape)
    x_step, y_step, origin = transforms[..., None, None].unbind(2)
    return torch.addcmul(torch.addcmul(origin, y_step, y[:, None]), x_step, x).permute(0, 2, 3, 1)


def warp_images(images: Tensor, grid: Tensor, mode: str = "bilinear") -> Tensor:
    """Sample `images` [n, channels, H, W] at a normalized `grid` [n or 1, h, w, 2], reflected at their edges.

    `mode` is the interpolation mode of `grid_sample`.
    """
    return F.grid_sample(images, grid.expand(len(images), -1, -1, -1), mode, "reflection", align_corners=False)


@cache_constant
def _get_normalization(extent: Extent, device: torch.device) -> Tensor:
    return upload(2 / np.array(extent, np.float32), device)


@cache_constant
def _get_blur_matrix(count: int, sigma: float, device: torch.device) -> Tensor:
    positions = torch.arange(count, dtype=torch.float32, device=device)
    kernel = compute_gaussian((positions[:, None] - positions).abs() / sigma)
    return kernel / kernel.sum(1, keepdim=True)


@cache_constant
def _get_overlap_matrix(new_count: int, old_count: int, device: torch.device) -> Tensor:
    """Return the fraction [new_count, old_count] of each new cell that each old cell covers."""
    edges = np.linspace(0, new_count, old_count + 1) - np.arange(new_count)[:, None]
    return upload(np.diff(edges.clip(0, 1)).astype(np.float32), device)
