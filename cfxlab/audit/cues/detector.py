"""A linear detector that finds the cells of a concept in other images."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from cfxlab.regions.features import solve_ridge

RIDGE = 10.0  # it is large, because a concept may have only three examples
NEGATIVE_WEIGHT = 0.2  # of a cell of another class, which may contain the concept too, against 1 for the class's own
RECALL_WEIGHT = 0.4  # in the F score, against 1 for precision: a false cell would carry something else into an edit


@dataclass(frozen=True)
class CellDetector:
    """Fisher's discriminant between a concept's cells and all other cells."""

    weights: Tensor  # [d]
    threshold: Tensor  # a scalar

    @classmethod
    def fit(cls, features: Tensor, is_positive: Tensor, negative_features: Tensor) -> CellDetector:
        """Fit the weights, and choose the threshold with the best F score on left-out images.

        Args:
            features: [n, cells, d] of the class's images, with and without the concept.
            is_positive: [n, cells] whether each of their cells belongs to it.
            negative_features: [m, cells, d] of images of other classes.
        """
        cells = torch.cat([features, negative_features]).flatten(0, 1)
        labels = F.pad(is_positive.flatten().float(), (0, len(cells) - is_positive.numel()))
        cell_weights = torch.ones_like(labels)
        cell_weights[is_positive.numel() :] = NEGATIVE_WEIGHT
        other_weights = cell_weights * (1 - labels)
        other_mean = other_weights @ cells / other_weights.sum()
        sums = (is_positive[:, None].float() @ (features - other_mean))[:, 0]
        offsets = sums / is_positive.sum(1, keepdim=True).clamp(min=1).sqrt()
        # The small system is solved on the host, since not every device has a solver.
        directions = solve_ridge(cells[::2].T.cov().cpu(), offsets.T.cpu(), RIDGE).T.to(cells.device)
        weights = F.normalize(directions.sum(0), dim=0)
        has_several_examples = bool(is_positive.any(1).sum() > 1)
        left_out_weights = F.normalize(directions.sum(0) - directions * has_several_examples)

        class_scores = ((features - other_mean) @ left_out_weights[..., None]).flatten()
        negative_scores = ((negative_features - other_mean) @ weights).flatten()
        scores, order = torch.cat([class_scores, negative_scores]).sort(descending=True, stable=True)
        f_scores = labels[order].cumsum(0) / (cell_weights[order].cumsum(0) + RECALL_WEIGHT * labels.sum())
        best_index = int(f_scores.argmax())
        return cls(weights, scores[best_index : best_index + 2].mean() + other_mean @ weights)

    def __call__(self, features: Tensor) -> Tensor:
        """Return scores [...] for `features` [..., d], which are positive on the concept."""
        return features @ self.weights - self.threshold
