"""Region masks: the areas of a crop in which a transplant is tried."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cfxlab.regions.clustering import compute_center_affinity, refine_k_means, select_farthest_points
from cfxlab.regions.compositing import PixelBox
from cfxlab.regions.descriptors import REGION_GRID_SIDE
from cfxlab.regions.geometry import Extent, get_cell_centers, get_grid_shape, resize
from cfxlab.regions.morphology import compute_distance_transform, get_largest_component
from cfxlab.utils.transfer import HOST

FEATHER = 0.03  # the width of a mask's soft edge, in crop units
SHARED_LAYOUT_SOFTNESS = 5  # how many times wider that edge is where no object's outline hides it
MAX_DISTANCE = 2.0  # in crop units; the distance to an empty set of cells
MIN_OBJECT_COVERAGE = 0.3  # of a cell that counts as object
MIN_CELLS_PER_PART = 4
COMPACTNESS = 0.8  # the weight of a cell's position beside its features, when an object is divided into parts
K_MEANS_ITERATIONS = 10
BOUNDARY_SLOPE = 0.7  # turns the difference of the distances to two parts into a signed distance
MAX_OVERHANG = 0.25  # how far a donor's part may extend beyond the query's object, as a fraction of the object's size


@dataclass(frozen=True, eq=False)
class RegionMask:
    """An area of a crop, stored on the host as a signed distance so that it is easy to grow and shrink.

    Attributes:
        signed_distance: [region grid] float32 in crop units divided by `softness`, positive inside.
        extent: The extent of the crop.
        softness: The width of the soft edge, as a multiple of `FEATHER`.
    """

    signed_distance: np.ndarray
    extent: Extent
    softness: float = 1

    @classmethod
    def from_rectangle(cls, center: np.ndarray, half_size: np.ndarray, extent: Extent) -> RegionMask:
        """Create an axis-aligned rectangle from its `center` [2] and `half_size` [2], in a crop of `extent`."""
        positions = get_cell_centers(get_grid_shape(extent, REGION_GRID_SIDE), extent, HOST).numpy()
        x_distance = half_size[0] - np.abs(positions[0, :, 0] - center[0])
        y_distance = half_size[1] - np.abs(positions[:, 0, 1] - center[1])
        return cls(np.minimum.outer(y_distance, x_distance).astype(np.float32), extent)

    @cached_property
    def alpha(self) -> np.ndarray:
        """1 inside and 0 outside, with a soft edge, on the region grid."""
        return to_alpha(self.signed_distance)

    @cached_property
    def cell_box(self) -> PixelBox:
        """Left, top, right and bottom of the cells that interpolation can give any alpha, or of one if it is empty."""
        rows, columns = (np.flatnonzero(self.alpha.any(axis)).tolist() or [0] for axis in (1, 0))
        height, width = self.alpha.shape
        return max(0, columns[0] - 1), max(0, rows[0] - 1), min(width, columns[-1] + 2), min(height, rows[-1] + 2)

    @property
    def positions(self) -> np.ndarray:
        """[rows, columns, 2] the centers of the cells of `signed_distance`."""
        return get_cell_centers(self.signed_distance.shape, self.extent, HOST).numpy()

    def intersect(self, signed_distance: np.ndarray) -> RegionMask:
        """Return the part of this mask in which another `signed_distance`, in crop units, is positive too."""
        minimum = np.minimum(self.signed_distance, signed_distance / self.softness, dtype=np.float32)
        return replace(self, signed_distance=minimum)

    def soften(self) -> RegionMask:
        """Return this mask with the wider edge of a shared layout."""
        return RegionMask(self.signed_distance / SHARED_LAYOUT_SOFTNESS, self.extent, SHARED_LAYOUT_SOFTNESS)


def to_alpha[T: (np.ndarray, Tensor)](signed_distance: T) -> T:
    """Convert a signed distance to an opacity that rises from 0 to 1 over `FEATHER`."""
    return (signed_distance / FEATHER + 0.5).clip(0, 1)


def compute_distance_to(cells: Tensor) -> Tensor:
    """Return the distance in crop units to the nearest true cell of `cells` [..., region grid]."""
    return (compute_distance_transform(cells) / REGION_GRID_SIDE).clamp_(max=MAX_DISTANCE)


def soften_parts(signed_distances: Tensor, coverage: Tensor) -> Tensor:
    """Widen the edges of `signed_distances` [n, m, region grid], and confine them to `coverage` [n, region grid]."""
    depth = compute_distance_to(coverage[:, None] <= MIN_OBJECT_COVERAGE)
    return torch.minimum(signed_distances / SHARED_LAYOUT_SOFTNESS + FEATHER / 4, (depth - FEATHER) / 2)


def partition_objects(
    features: Tensor, coverage: Tensor, part_counts: Sequence[int], extent: Extent
) -> tuple[Tensor, Tensor]:
    """Divide objects into parts, such as head, wing and tail, by k-means on features and positions.

    Each part also takes the nearest background, so that a longer beak fits in.

    Args:
        features: [n, rows, columns, d] on the feature grid.
        coverage: [n, region grid] the objects' coverage.
        part_counts: The number of parts in each of several divisions.
        extent: The extent of the crops.

    Returns:
        The parts' signed distances [n, sum(part_counts), region grid], and whether each exists [n, sum(part_counts)].
        An object that is too small has fewer parts.
    """
    grid = coverage.shape[1], coverage.shape[2]
    inside = coverage > MIN_OBJECT_COVERAGE
    weights = inside.flatten(1).float()
    object_size = weights.mean(1).sqrt()[:, None, None, None]
    positions = get_cell_centers(grid, extent, coverage.device) * COMPACTNESS / object_size.clamp(min=1 / grid[0])
    points = torch.cat([resize(features.permute(0, 3, 1, 2), grid).permute(0, 2, 3, 1), positions], -1).flatten(1, 2)

    divisions = []
    for count in part_counts:
        centers = refine_k_means(points, weights, select_farthest_points(points, weights, count), K_MEANS_ITERATIONS)
        nearest = compute_center_affinity(points, centers).argmax(-1).view(-1, 1, *grid)
        is_divisible = (weights.sum(1) >= MIN_CELLS_PER_PART * count)[:, None, None, None]
        parts = (nearest == torch.arange(count, device=points.device)[:, None, None]) & inside[:, None] & is_divisible
        divisions.append(torch.stack([get_largest_component(parts) if count > 1 else parts, inside[:, None] & ~parts]))
    cells = torch.cat(divisions, dim=2)
    to_part, to_others = compute_distance_to(cells)
    # Neighboring masks overlap by their soft edges, so that together they leave no seam of the query.
    to_boundary = BOUNDARY_SLOPE * (to_others - to_part) + FEATHER / 2
    return torch.minimum(to_boundary, MAX_OVERHANG * object_size - to_part), cells[0].flatten(2).any(2)
