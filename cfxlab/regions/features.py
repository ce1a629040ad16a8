"""The features that match positions between images, and that separate an object from its background."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from cfxlab.regions.geometry import blur, get_cell_centers, get_extent, get_grid_shape, resize
from cfxlab.regions.masks import segment_objects, to_opponent_colors
from cfxlab.utils.transfer import HOST, upload

FEATURE_GRID_SIDE = 16
FEATURE_COUNT = 64

PLAIN_GRID_SIDE = 4 * FEATURE_GRID_SIDE
PLAIN_SIGMAS = (1, 3, 8)
PLAIN_CONTRAST_WEIGHT = 2  # of the edge and border features, beside the colors
BORDER_QUANTILE = 0.05  # of a color's distances to the border's colors

HISTOGRAM_LEVEL_COUNT = 6  # for each channel
HISTOGRAM_CELL_SIDE = 3  # in pixels

CENTER_RADIUS = 0.55  # as a fraction of half the crop's side
LOOSE_FIT_OFFSET = 0.28  # subtracted from the loose objectness while the tight one is fitted
LOOSE_OFFSET = 0.25  # and afterwards
TIGHT_RIDGE = 0.02
DISCRIMINANT_RIDGE = 0.1
DISCRIMINANT_ITERATIONS = 3
THRESHOLD_ITERATIONS = 5
MIN_SEPARATION = 1e-6
MIN_RIDGE = 1e-9


def to_feature_grid(maps: Tensor, crop_shape: Sequence[int]) -> Tensor:
    """Resample `maps` [n, d, h, w] of crops of `crop_shape` to the feature grid, as [n, rows, columns, d]."""
    grid = get_grid_shape(get_extent(crop_shape), FEATURE_GRID_SIDE)
    return resize(maps.float(), grid, "area" if maps.shape[-1] > grid[1] else "bilinear").permute(0, 2, 3, 1)


def compute_plain_features(images: Tensor) -> Tensor:
    """Return features [n, d, h, w] that need no network: color, contrast and edge direction, each at three scales.

    `images` is [n, 3, H, W] in [0, 1]. The features of a mirrored image are the mirrored features.
    """
    grid = get_grid_shape(get_extent(images.shape[2:]), PLAIN_GRID_SIDE)
    colors = resize(to_opponent_colors(images.contiguous()), grid, "area")
    edges = torch.stack([gradient.square().sum(1).sqrt() for gradient in torch.gradient(colors, dim=(2, 3))], dim=1)
    border = torch.cat([colors[..., 0, :], colors[..., -1, :], colors[..., 0], colors[..., -1]], dim=2)
    rank, fraction = divmod(BORDER_QUANTILE * (border.shape[2] - 1), 1)  # `quantile` would sort all the distances
    nearest = torch.cdist(colors.flatten(2).mT, border.mT).topk(int(rank) + 2, largest=False).values
    border_distance = nearest[..., -2].lerp(nearest[..., -1], fraction).view(-1, 1, *grid)
    local = torch.cat(
        [colors, PLAIN_CONTRAST_WEIGHT * edges.sqrt(), PLAIN_CONTRAST_WEIGHT * border_distance.sqrt()], dim=1
    )
    return torch.cat([blur(local, sigma) for sigma in PLAIN_SIGMAS], dim=1)


@dataclass(frozen=True)
class FeatureSpace:
    """Linear maps from raw features to those that a search uses, fitted to a few unlabeled images of a dataset.

    Attributes:
        mean: [d].
        basis: [d, at most FEATURE_COUNT] the principal components.
        loose: [d + 1] the weights and bias of an objectness that covers the object with a wide margin.
        tight: [d + 1] those of an objectness that follows the object's boundary, but may include adjacent objects.
    """

    mean: Tensor
    basis: Tensor
    loose: Tensor
    tight: Tensor

    @classmethod
    def fit(cls, features: Tensor, images: Tensor) -> FeatureSpace:
        """Fit the maps, assuming only that the object lies at the center more often than at the border.

        Args:
            features: [n, rows, columns, d] raw features on the host, where the small linear systems are solved.
            images: [n, 3, h, w] their crops in [0, 1], on the device that is to segment them.
        """
        cells = features.flatten(0, 2)
        mean = cells.mean(0)
        cells = cells - mean
        covariance = cells.T @ cells / len(cells)
        basis = torch.linalg.eigh(covariance).eigenvectors[:, -FEATURE_COUNT:].contiguous()

        grid = features.shape[1], features.shape[2]
        positions = (get_cell_centers(grid, (2, 2), HOST) - 1).flatten(0, 1).repeat(len(features), 1)
        at_center = positions.norm(dim=1) < CENTER_RADIUS
        at_border = positions.abs().amax(1) >= positions.max()
        direction, bias = _fit_objectness(cells @ basis, at_center, at_border)
        loose = torch.cat([basis @ direction, bias[None]])

        # The masks that the loose objectness leads to are the labels of the tight one.
        objectness = (cells @ loose[:-1] + bias).view(len(features), *grid) - LOOSE_FIT_OFFSET
        coverage = resize(segment_objects(images, upload(objectness, images.device)), grid, "area").flatten().cpu()
        weights = solve_ridge(covariance, cells.T @ (coverage - coverage.mean()) / len(cells), TIGHT_RIDGE)
        return cls(mean, basis, loose, torch.cat([weights, coverage.mean()[None]]))

    def project(self, features: Tensor) -> Tensor:
        """Map raw `features` [..., d] to unit vectors of at most `FEATURE_COUNT` values."""
        return F.normalize((features - self.mean) @ self.basis, dim=-1)

    def compute_objectness(self, features: Tensor) -> Tensor:
        """Estimate the fraction [...] of each cell that the object covers, from raw `features` [..., d]."""
        loose, tight = ((features - self.mean) @ affine[:-1] + affine[-1] for affine in (self.loose, self.tight))
        return torch.minimum(tight, loose - LOOSE_OFFSET)


def solve_ridge(covariance: Tensor, right_side: Tensor, ridge: float) -> Tensor:
    """Solve (`covariance` + λI) x = `right_side`, where λ is `ridge` times the mean variance."""
    damping = ridge * covariance.diag().mean() + MIN_RIDGE
    return torch.linalg.solve(covariance + damping * torch.eye(len(covariance), device=covariance.device), right_side)


def fit_fisher_discriminant(covariance: Tensor, positives: Tensor, negatives: Tensor, ridge: float) -> Tensor:
    """Return the direction [d] of Fisher's linear discriminant, along which `positives` score higher.

    Args:
        covariance: [d, d] the covariance of the features.
        positives: [n, d] the features of one class.
        negatives: [m, d] the features of the other class.
        ridge: The regularization, as in `solve_ridge`.
    """
    return solve_ridge(covariance, positives.mean(0) - negatives.mean(0), ridge)


def _fit_objectness(cells: Tensor, inside: Tensor, outside: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights and bias of Fisher's discriminant, scaled to about 1 on the object and 0 on the background.

    It starts from the `inside` and `outside` rows of `cells` [n, d], and is refitted to its own predictions.
    """
    weights = cells.new_zeros(cells.shape[1])
    bias = cells.new_ones(())  # images with no structure are all object
    for _ in range(DISCRIMINANT_ITERATIONS):
        if min(inside.sum(), outside.sum()) < 2:
            break
        scatter = torch.atleast_2d(cells[inside].T.cov() + cells[outside].T.cov()) / 2
        direction = fit_fisher_discriminant(scatter, cells[inside], cells[outside], DISCRIMINANT_RIDGE)
        scores = cells @ direction
        low = scores[outside].median()
        high = scores[inside].median()
        for _ in range(THRESHOLD_ITERATIONS):  # two-medians clustering
            inside = scores > (low + high) / 2
            low = scores[~inside].median()
            high = scores[inside].median()
        if not high - low > MIN_SEPARATION:
            break
        outside = ~inside
        weights = direction / (high - low)
        bias = -low / (high - low)
    return weights, bias


def compute_color_histograms(images: Tensor, grid: Sequence[int]) -> Tensor:
    """Return unit vectors [n, bins, *grid]: the square roots of each cell's soft RGB histogram in `images`."""
    pixels = resize(images, [HISTOGRAM_CELL_SIDE * side for side in grid], "area")
    levels = torch.linspace(0, 1, HISTOGRAM_LEVEL_COUNT, device=images.device).view(-1, 1, 1)
    red, green, blue = (1 - (pixels[:, :, None] - levels).abs() * (HISTOGRAM_LEVEL_COUNT - 1)).clamp(min=0).unbind(1)
    memberships = red[:, :, None, None] * green[:, None, :, None] * blue[:, None, None]
    return F.normalize(resize(memberships.flatten(1, 3), grid, "area").sqrt(), dim=1)
