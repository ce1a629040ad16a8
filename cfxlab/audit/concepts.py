"""Cluster the dense features of a class's images into concepts: things that recur in them."""

import numpy as np
import torch
from scipy.cluster import hierarchy
from torch import Tensor
from torch.nn import functional as F

from cfxlab.regions.clustering import compute_center_affinity, refine_k_means, select_farthest_points
from cfxlab.utils.transfer import upload

FINE_CLUSTER_COUNT = 32  # enough that a tag of a few cells gets a cluster of its own
CONCEPT_COUNT = 8
ITERATION_COUNT = 8
MIN_SIMILARITY = 0.35  # the cosine between a cell and its concept's center
MIN_DUPLICATE_SIMILARITY = 0.92  # the cosine between the centers of two concepts that are one
MIN_IMAGE_COUNT = 3  # in which a concept occurs
MIN_CELL_COUNT = 2  # of an image in which a concept occurs
MIN_RELATIVE_CELL_COUNT = 0.2  # the same, as a fraction of the count in the image that ranks `MIN_IMAGE_COUNT`
MIN_NORM = 1e-6


def cluster_concepts(features: Tensor) -> Tensor:
    """Return disjoint boolean masks [concepts, n, rows, columns]. A cell that resembles no other image is in none.

    Args:
        features: Unit vectors [n, rows, columns, d] of the images of one class.
    """
    cells = features.flatten(1, 2)
    members = _initialize_concepts(cells)
    for _ in range(ITERATION_COUNT):
        # An image's weight in a center grows with the square root of its cell count, so that none dominates.
        sums = members.mT.float() @ cells / members.sum(1).clamp(min=1).sqrt()[..., None]
        # A cell is compared with the center of the other images, so a concept has to recur.
        similarity = cells @ F.normalize(sums.sum(0) - sums, dim=-1, eps=MIN_NORM).mT
        members = _select_maximum(similarity) & (similarity >= MIN_SIMILARITY)
    masks = _merge_similar_concepts(members, sums.sum(0)).movedim(2, 0).unflatten(2, features.shape[1:3])
    occurs = find_occurrences(masks)
    return (masks & occurs[..., None, None])[occurs.sum(1) >= MIN_IMAGE_COUNT]


def find_occurrences(masks: Tensor) -> Tensor:
    """Return whether each concept occurs in each image [concepts, n], given `masks` [concepts, n, rows, columns]."""
    counts = masks.sum((2, 3))
    typical_counts = counts.topk(min(MIN_IMAGE_COUNT, counts.shape[1])).values[:, -1:]
    return counts >= (MIN_RELATIVE_CELL_COUNT * typical_counts).clamp(min=MIN_CELL_COUNT)


def _initialize_concepts(cells: Tensor) -> Tensor:
    """Return the membership [n, cells, concepts] of `cells` [n, cells, d], by merging many small k-means clusters.

    The clusters' sizes play no part in the merging, so a small, distinctive concept survives beside large ones.
    """
    points = cells.flatten(0, 1)[None]
    weights = torch.ones_like(points[..., 0])
    centers = select_farthest_points(points, weights, FINE_CLUSTER_COUNT)
    centers = refine_k_means(points, weights, centers, ITERATION_COUNT)
    members = _select_maximum(compute_center_affinity(points, centers)).view(*cells.shape[:2], -1)
    image_counts = (members.sum(1) >= MIN_CELL_COUNT).sum(0).cpu().numpy()
    # Prefer the clusters that recur, but keep enough of them to fill every concept.
    kept_count = max(2 * CONCEPT_COUNT, int((image_counts >= MIN_IMAGE_COUNT).sum()))
    kept = np.argsort(-image_counts, kind="stable")[:kept_count]
    linkage = hierarchy.linkage(F.normalize(centers[0]).cpu().numpy()[kept], "ward")
    labels = np.zeros(FINE_CLUSTER_COUNT, int)
    labels[kept] = hierarchy.fcluster(linkage, CONCEPT_COUNT, "maxclust")
    return members.float() @ upload(labels[:, None] == np.arange(1, CONCEPT_COUNT + 1), cells.device).float() > 0


def _merge_similar_concepts(members: Tensor, centers: Tensor) -> Tensor:
    """Move the cells of each concept to the first one whose center [concepts, d] is nearly the same."""
    is_similar = F.normalize(centers) @ F.normalize(centers).T >= MIN_DUPLICATE_SIMILARITY
    return members.float() @ _select_maximum(is_similar.float()).float() > 0


def _select_maximum(scores: Tensor) -> Tensor:
    return scores.argmax(-1, keepdim=True) == torch.arange(scores.shape[-1], device=scores.device)
