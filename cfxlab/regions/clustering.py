"""Weighted k-means for batches of point sets. It uses no random numbers."""

import torch
from torch import Tensor

CENTER_INERTIA = 1e-3  # the weight of a center's previous position, which keeps an empty cluster in place


def sample_by_weight(weights: Tensor, count: int) -> Tensor:
    """Return `count` indices [..., count] at evenly spaced quantiles of the positive `weights` [..., n]."""
    cumulative = weights.cumsum(-1)
    quantiles = torch.arange(0.5, count, device=weights.device) / count
    return torch.searchsorted(cumulative, quantiles * cumulative[..., -1:]).clamp_(max=weights.shape[-1] - 1)


def compute_center_affinity(points: Tensor, centers: Tensor) -> Tensor:
    """Return (|p|² − |p − c|²) / 2 as [n, m, k], for `points` [n, m, d] and `centers` [n, k, d]."""
    return torch.baddbmm(centers.square().sum(-1)[:, None], points, centers.mT, beta=-0.5)


def refine_k_means(points: Tensor, weights: Tensor, centers: Tensor, iteration_count: int) -> Tensor:
    """Run Lloyd's algorithm, and return the new centers [n, k, d].

    Args:
        points: [n, m, d] the points of n independent problems.
        weights: [n, m] their weights.
        centers: [n, k, d] the initial centers.
        iteration_count: The number of iterations.
    """
    cluster_indices = torch.arange(centers.shape[1], device=points.device)[:, None]
    for _ in range(iteration_count):
        nearest = compute_center_affinity(points, centers).argmax(-1)
        members = (nearest[:, None] == cluster_indices) * weights[:, None]
        sums = torch.baddbmm(centers, members, points, beta=CENTER_INERTIA)
        centers = sums / (members.sum(2, keepdim=True) + CENTER_INERTIA)
    return centers


def select_farthest_points(points: Tensor, weights: Tensor, count: int) -> Tensor:
    """Return `count` initial centers [n, count, d] far apart, among `points` [n, m, d] of nonzero `weights`."""
    centers = weights[:, None] @ points / (weights.sum(1)[:, None, None] + CENTER_INERTIA)
    half_norms = (points.square().sum(-1) / 2).where(weights > 0, -torch.inf)
    for _ in range(count):
        farthest = (half_norms - compute_center_affinity(points, centers).amax(-1)).argmax(1)
        centers = torch.cat([centers, points.take_along_dim(farthest[:, None, None], 1)], dim=1)
    return centers[:, 1:]
