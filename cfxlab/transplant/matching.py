"""Position each donor at each region mask, and score how well it fits there."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cfxlab.regions.alignment import DescriptorBatch, align_donors, compute_similarity, get_padded_indices
from cfxlab.regions.geometry import resize
from cfxlab.regions.proposals import to_alpha
from cfxlab.transplant.parts import mix_part_similarity
from cfxlab.transplant.problem import Problem
from cfxlab.utils.transfer import upload

EDGE_COLOR_WEIGHT = 2  # of the mean color difference on a mask's soft edge, from 0 to 1, beside the features' cosine


def match_donors(problems: Sequence[Problem], batch: DescriptorBatch, signed_distances: Tensor) -> Sequence[Tensor]:
    """Return the transforms and scores of `align_donors` for the masks `signed_distances` [q, m, region grid].

    With a shared layout, every transform is the identity.
    """
    device = batch.features.device
    similarity = compute_similarity(batch)
    indices = [get_padded_indices(len(problem.donors), similarity.shape[1]) for problem in problems]
    if problems[0].shared_layout:
        colors = [
            [(problem.query, *problem.donors)[index].colors for index in row]
            for problem, row in zip(problems, indices, strict=True)
        ]
        scores = _score_in_place(batch, signed_distances, similarity, upload(np.array(colors), device) / 255)
        return torch.eye(2, 3, device=device).repeat(*scores.shape, 1, 1), scores
    if problems[0].keypoints is not None:
        keypoints = [problem.keypoints[row] for problem, row in zip(problems, indices, strict=True)]  # type: ignore[index]
        keypoint_tensor = upload(np.array(keypoints, np.float32), device)
        similarity = mix_part_similarity(similarity, batch, keypoint_tensor, tuple(problems[0].part_indices))
    return align_donors(batch, signed_distances, similarity)


def _score_in_place(batch: DescriptorBatch, signed_distances: Tensor, similarity: Tensor, colors: Tensor) -> Tensor:
    """Return scores [q, d, m] for unmoved donors, given the `colors` [q, 1 + d, 3, region grid] in [0, 1]."""
    alpha = to_alpha(signed_distances)
    cell_weights = F.normalize(resize(alpha, batch.features.shape[2:4], "area").flatten(2), p=1, dim=2)
    edge_weights = F.normalize((alpha * (1 - alpha)).flatten(2), p=1, dim=2)
    differences = (colors[:, 1:] - colors[:, :1]).abs().mean(2).flatten(2)
    return similarity.diagonal(dim1=2, dim2=3) @ cell_weights.mT - EDGE_COLOR_WEIGHT * differences @ edge_weights.mT
