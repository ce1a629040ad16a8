"""The objective of a cell swap, and the filter that allows only similar cells to be swapped.

The edit that overwrites query cell i with distractor cell j is ranked by

    log p(target | edited map)  +  λ₁ · log softmax_j(cos(u_i, u_j) / τ)  +  λ₂ · max_k(r_ik · r_jk)

The first term comes from the classifier's head. The other two are the bonus, which this module computes:

- The semantic term (Vandenhende et al., 2022) rewards similar cells. u is a cell's feature vector in an auxiliary,
  self-supervised network, and the softmax runs over the cells of all distractors.
- The parts term (Böttger et al., 2023) rewards cells that show the same part. r_ik is cell i's membership in part k.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax

from cfxlab.errors import require, require_number

MIN_TAU = 1e-9


@dataclass
class BonusInputs:
    """The inputs from which a loss computes its bonus for one query and its distractors.

    `cosine` and `parts` are lazy, since a run may have no auxiliary network or no keypoints.

    Attributes:
        shape: The number of query cells and of distractor cells.
        cosine: Returns cos(u_i, u_j) in that shape.
        parts: Maps a loss's `tolerance` and `simplify` to the part maps r [1 + distractors, parts, h, w], query first.
    """

    shape: tuple[int, int]
    cosine: Callable[[], np.ndarray]
    parts: Callable[[float, bool], np.ndarray]


@dataclass
class CellLoss:
    """The weights of the objective. With the defaults the bonus is zero, as in Goyal et al. (2019).

    Attributes:
        lambda1: λ₁, the weight of the semantic term.
        tau: τ, the temperature of its softmax.
        lambda2: λ₂, the weight of the parts term.
        tolerance: The paper's D: the distance from a keypoint, in cells, at which r reaches 0.
        simplify: The paper's S: whether related parts are merged, so that CUB's 12 become 7.
    """

    lambda1: float = 0.0
    tau: float = 0.1
    lambda2: float = 0.0
    tolerance: float = 0.0
    simplify: bool = False

    def __post_init__(self) -> None:
        for name in ("lambda1", "lambda2", "tolerance"):
            require_number(f"loss.{name}", getattr(self, name))
        require_number("loss.tau", self.tau, MIN_TAU)
        require(self.simplify in (True, False), f"loss.simplify must be true or false, but is {self.simplify!r}.")

    def bonus(self, inputs: BonusInputs) -> np.ndarray:
        """Compute the term added to log p(target) for each edit, as [query cells, distractor cells]."""
        if self.lambda2:
            bonus = compute_part_overlap(inputs.parts(self.tolerance, self.simplify)).astype(float)
            bonus *= self.lambda2
        else:
            bonus = np.zeros(inputs.shape)
        if self.lambda1:
            bonus += self.lambda1 * log_softmax(inputs.cosine().astype(float) / self.tau, axis=1)
        return bonus


def compute_part_overlap(part_maps: np.ndarray) -> np.ndarray:
    """Compute max_k r_ik · r_jk [query cells, distractor cells] from `part_maps` r [1 + distractors, parts, h, w]."""
    part_count = part_maps.shape[1]
    query_parts = part_maps[0].reshape(part_count, -1)  # [parts, query cells]
    distractor_parts = part_maps[1:].swapaxes(0, 1).reshape(part_count, -1)  # [parts, distractor cells]
    overlap = np.zeros((query_parts.shape[1], distractor_parts.shape[1]), np.float32)
    for query_part, distractor_part in zip(query_parts, distractor_parts, strict=True):
        if len(cells := query_part.nonzero()[0]):  # a part covers few, adjacent cells, so the slice is short
            rows = slice(cells[0], cells[-1] + 1)
            np.maximum(overlap[rows], query_part[rows, None] * distractor_part, out=overlap[rows])
    return overlap


def select_allowed_pairs(inputs: BonusInputs, keep: float) -> np.ndarray:
    """Select the fraction `keep` of all edits whose auxiliary features are most similar.

    Returns:
        Each edit as query cell · distractor cells + distractor cell, in ascending order.
    """
    pair_count = inputs.shape[0] * inputs.shape[1]
    if keep == 1:
        return np.arange(pair_count, dtype=np.int32)
    # Equivalent to a stable sort: ties at the threshold go to the lowest pairs.
    similarity = np.nan_to_num(inputs.cosine().ravel(), nan=-np.inf)
    kept_count = int(keep * pair_count)
    threshold_rank = pair_count - max(1, kept_count)
    threshold = np.partition(similarity, threshold_rank)[threshold_rank]
    is_kept = similarity > threshold
    is_kept[np.flatnonzero(similarity == threshold)[: kept_count - is_kept.sum()]] = True
    return np.flatnonzero(is_kept).astype(np.int32)
