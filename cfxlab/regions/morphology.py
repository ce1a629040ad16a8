"""Connected components and distance transforms of batches of maps, with no synchronization."""

import torch
from torch import Tensor
from torch.nn import functional as F

from cfxlab.utils.batching import get_batch_policy

LABELING_ITERATIONS = 6  # each merges whole groups of runs, so the number needed grows with the log of a shape's turns
GEODESIC_SWEEPS = 6  # in each of the four directions; a path can turn twice per sweep


def dilate(maps: Tensor, radius: int = 1) -> Tensor:
    """Return the maximum of `maps` [..., rows, columns] over a square that extends `radius` cells in each direction."""
    for dim, padding in ((-1, (radius, radius)), (-2, (0, 0, radius, radius))):
        padded = F.pad(maps, padding)  # with zeros, so values must not be negative
        maps = padded.narrow(dim, 0, maps.shape[dim])
        for offset in range(1, 2 * radius + 1):
            maps = torch.maximum(maps, padded.narrow(dim, offset, maps.shape[dim]))
    return maps


def label_components(inside: Tensor, *, diagonal: bool = False) -> Tensor:
    """Label the connected components of boolean maps.

    Args:
        inside: [..., rows, columns].
        diagonal: Whether cells that share only a corner are connected.

    Returns:
        Labels in the same shape: 0 outside, and otherwise 1 + the flat index of the component's last cell. A maze may
        need more than `LABELING_ITERATIONS`, and is then split into several components.
    """
    shape = inside.shape
    inside = inside.reshape(-1, *shape[-2:])
    cell_count = shape[-2] * shape[-1]
    indices = torch.arange(cell_count + 1, dtype=torch.int32, device=inside.device).expand(len(inside), -1)
    labels = indices[:, 1:] * inside.flatten(1)
    # A run is a stretch of a row or a column that lies inside. Each cell refers to its run's last cell.
    runs = [_find_run_ends(labels.view_as(inside), dim).flatten(1).long() for dim in (2, 1)]
    for _ in range(LABELING_ITERATIONS):
        merged = dilate(labels.view_as(inside)).mul_(inside).flatten(1) if diagonal else labels
        for run in runs:
            merged = indices.scatter_reduce(1, run, merged, "amax").gather(1, run)
        if inside.device.type == "cpu" and torch.equal(merged, labels):
            break
        # Each label is redirected to the largest that any of its cells has met, and those links are followed.
        parents = indices.scatter_reduce(1, labels.long(), merged, "amax")
        for _ in range(2):
            parents = parents.gather(1, parents.long())
        labels = parents.gather(1, merged.long())
    return labels.long().view(shape)


def _find_run_ends(indices: Tensor, dim: int) -> Tensor:
    """Return the last index of each cell's run along `dim`, given `indices` [n, rows, columns] that are 0 outside."""
    following = F.pad(indices, (-1, 1) if dim == 2 else (0, 0, -1, 1))
    sentinel = torch.iinfo(indices.dtype).max
    ends = indices.where(following == 0, sentinel)
    return ends.where(indices > 0, sentinel).flip(dim).cummin(dim).values.flip(dim) * (indices > 0)


def sum_components(labels: Tensor, weights: Tensor) -> Tensor:
    """Sum integer or boolean `weights` over each component, and return each cell's sum. Both are [..., rows, columns].

    Sums of integers do not depend on the order of addition, which varies on a GPU.
    """
    flat_labels = labels.flatten(-2)
    totals = torch.zeros((*flat_labels.shape[:-1], flat_labels.shape[-1] + 1), dtype=torch.int32, device=labels.device)
    totals.scatter_add_(-1, flat_labels, weights.flatten(-2).int())
    return totals.gather(-1, flat_labels).view_as(labels)


def get_largest_component(inside: Tensor) -> Tensor:
    """Return the largest connected component of each boolean map [..., rows, columns]. An empty map stays empty."""
    labels = label_components(inside, diagonal=True)
    largest_cell = sum_components(labels, inside).flatten(-2).argmax(-1, keepdim=True)
    return inside & (labels == labels.flatten(-2).gather(-1, largest_cell)[..., None])


def compute_distance_transform(targets: Tensor) -> Tensor:
    """Return the Euclidean distance, in cells, to the nearest true cell of `targets` [..., rows, columns].

    It is exact, and infinite in a map with no true cell.
    """
    y, x = (torch.arange(count, dtype=torch.float32, device=targets.device) for count in targets.shape[-2:])
    left = x - torch.where(targets, x, -torch.inf).cummax(-1).values
    right = torch.where(targets, x, torch.inf).flip(-1).cummin(-1).values.flip(-1) - x
    squared_x = torch.minimum(left, right).square_().reshape(-1, 1, len(y), len(x))
    squared_y = (y[:, None] - y).square_()[..., None]
    chunk_size = max(1, get_batch_policy(targets.device).work_bytes // (torch.float32.itemsize * len(y) ** 2 * len(x)))
    squared = torch.cat([(chunk + squared_y).amin(2) for chunk in squared_x.split(chunk_size)])
    return squared.sqrt_().view(targets.shape)


def compute_geodesic_distance(x_costs: Tensor, y_costs: Tensor, seeds: Tensor) -> Tensor:
    """Return the cost of the cheapest path from any seed to each cell, among paths with few turns.

    Args:
        x_costs: [n, rows, columns - 1] the cost of a step between horizontal neighbors.
        y_costs: [n, rows - 1, columns] the same for vertical neighbors.
        seeds: [n, rows, columns] booleans. With no seed, the result is infinite.
    """
    # Along a line, the cost between two cells is the difference of the cumulative costs.
    x_totals = F.pad(x_costs, (1, 0)).cumsum(2)
    y_totals = F.pad(y_costs.mT, (1, 0)).cumsum(2)
    distance = torch.where(seeds, 0, torch.inf)
    for _ in range(GEODESIC_SWEEPS):
        for totals in (x_totals, y_totals):
            forward = (distance - totals).cummin(2).values + totals
            backward = (distance + totals).flip(2).cummin(2).values.flip(2) - totals
            distance = torch.minimum(forward, backward).mT.contiguous()
    return distance.clamp_(min=0)
