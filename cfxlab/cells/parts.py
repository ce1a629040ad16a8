"""Part maps: the membership of each cell of a feature grid in each object part, such as a beak or a wing."""

from collections.abc import Sequence

import numpy as np

MIN_TOLERANCE = 1e-30  # keeps a tiny tolerance from rounding to 0 in float32
BOUNDARY_EPSILON = 1e-9  # assigns a keypoint on a cell boundary to the next cell despite rounding errors


def compute_part_maps(
    keypoints: np.ndarray, grid: Sequence[int], part_indices: Sequence[int], tolerance: float = 0
) -> np.ndarray:
    """Compute the part maps of images from their keypoints.

    Args:
        keypoints: [..., keypoints, 2] (x, y) as fractions of the image's width and height. A keypoint that is NaN or
            outside the image counts as hidden.
        grid: (h, w).
        part_indices: The index of each keypoint's part. A part with several keypoints takes their maximum.
        tolerance: If 0, the cell that contains a keypoint gets 1 and all others 0. Otherwise a cell gets
            max(0, 1 − distance / tolerance), with the distance from the keypoint to the cell's rectangle, in cells.

    Returns:
        [..., parts, h, w] with values in [0, 1].
    """
    distances = compute_part_distances(keypoints, grid, part_indices, snap_to_cells=not tolerance)
    return convert_distances_to_maps(distances, tolerance or 1)


def convert_distances_to_maps(distances: np.ndarray, tolerance: float) -> np.ndarray:
    """Convert the `distances` from `compute_part_distances` to part maps, for a `tolerance` above 0."""
    return np.maximum(1 - distances / np.float32(max(tolerance, MIN_TOLERANCE)), 0)


def compute_part_distances(
    keypoints: np.ndarray, grid: Sequence[int], part_indices: Sequence[int], *, snap_to_cells: bool = False
) -> np.ndarray:
    """Compute the distance, in cells, from each cell to the nearest keypoint of each part.

    Args:
        keypoints: [..., keypoints, 2], as in `compute_part_maps`.
        grid: (h, w).
        part_indices: The index of each keypoint's part.
        snap_to_cells: If true, the distance is 0 in the cell that contains the keypoint, and at least 1 in all others.

    Returns:
        [..., parts, h, w], infinite for a part with no visible keypoint.
    """
    # 1. Compute the gaps [..., keypoints, cells] between each keypoint and each row, and each column, of cells.
    gaps = []
    for axis, cell_count in ((1, grid[0]), (0, grid[1])):
        position = keypoints[..., axis, None] * cell_count
        if snap_to_cells:  # the far border belongs to the last cell
            gaps.append(np.minimum(np.floor(position + BOUNDARY_EPSILON), cell_count - 1) != np.arange(cell_count))
        else:
            gaps.append(np.maximum(np.abs(position - np.arange(cell_count) - 0.5) - 0.5, 0))
    y_gaps, x_gaps = (gap.astype(np.float32) for gap in gaps)

    # 2. Compute the distances [..., keypoints, h, w] to each keypoint.
    distances = np.sqrt(y_gaps[..., :, None] ** 2 + x_gaps[..., None, :] ** 2)
    is_visible = ((keypoints >= 0) & (keypoints <= 1)).all(-1)
    distances[~is_visible] = np.inf

    # 3. Take the minimum over the keypoints of each part.
    keypoint_parts = np.asarray(part_indices)
    part_count = max(part_indices) + 1
    return np.stack([distances[..., keypoint_parts == part, :, :].min(-3) for part in range(part_count)], axis=-3)
