"""Logistic regression, on as many of the training rows as its accuracy needs."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

MIN_SAMPLE_SIZE = 500  # rows; the first sample also has at least `MIN_ROWS_PER_CLASS` times the number of classes
MIN_ROWS_PER_CLASS = 16
FOLD_COUNT = 4
MAX_HELD_OUT_ROWS = 2000  # cross-validation starts no further fold after this many
TOLERANCE_SAFETY_FACTOR = 0.6  # allows for the error of the estimated gain

MAX_ITERATIONS = 200
LBFGS_HISTORY_SIZE = 20
MIN_FEATURE_SCALE = 1e-12


def fit_logistic_regression(
    features: Tensor, labels: Tensor, class_count: int, penalty: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Fit a multinomial logistic regression with L-BFGS.

    Args:
        features: [n, d].
        labels: [n] class indices.
        class_count: The number of classes.
        penalty: The weight of the L2 penalty, which applies to features scaled to unit variance on average.

    Returns:
        The weight [class_count, d] and the bias [class_count].
    """
    with torch.inference_mode(False), torch.enable_grad():
        features = features.nan_to_num()
        labels = labels.to(features.device, copy=True)
        mean = features.mean(0)
        scale = features.var(0).mean().sqrt().clamp_min(MIN_FEATURE_SCALE)
        inputs = (features - mean) / scale
        weight = inputs.new_zeros(class_count, inputs.shape[1], requires_grad=True)
        bias = inputs.new_zeros(class_count, requires_grad=True)
        optimizer = torch.optim.LBFGS(
            [weight, bias], max_iter=MAX_ITERATIONS, history_size=LBFGS_HISTORY_SIZE, line_search_fn="strong_wolfe"
        )

        def compute_loss() -> Tensor:
            optimizer.zero_grad()
            loss = F.cross_entropy(F.linear(inputs, weight, bias), labels)
            loss = loss + penalty * weight.square().sum() / (2 * len(inputs))
            loss.backward()
            return loss.detach()

        optimizer.step(compute_loss)
    return weight.detach() / scale, bias.detach() - weight.detach() @ mean / scale


def can_subsample(row_count: int, class_count: int, tolerance: float) -> bool:
    """Return whether `fit_on_subsample` tries a sample, which requires that it can omit at least half of the rows."""
    return tolerance > 0 and row_count > 2 * _get_initial_sample_size(class_count)


def fit_on_subsample(
    load_features: Callable[[Sequence[int]], Tensor], labels: Tensor, class_count: int, tolerance: float
) -> tuple[Tensor, Tensor, int]:
    """Fit a logistic regression on a stratified sample, which doubles until more rows would gain little accuracy.

    Args:
        load_features: Maps n row indices to features [n, d]. It is called only for the rows of the sample.
        labels: [rows] class indices, on the CPU.
        class_count: The number of classes.
        tolerance: The largest acceptable loss of accuracy relative to a fit on all rows. 0 uses all rows.

    Returns:
        The weight [class_count, d], the bias [class_count], and the number of rows in the sample.
    """
    row_count = len(labels)
    if not can_subsample(row_count, class_count, tolerance):
        return *fit_logistic_regression(load_features(range(row_count)), labels, class_count), row_count
    order = _compute_stratified_order(labels)
    sample_size = _get_initial_sample_size(class_count)
    max_gain = TOLERANCE_SAFETY_FACTOR * tolerance
    features = load_features(order[:sample_size].tolist())
    while sample_size < row_count:
        if _estimate_accuracy_gain(features, labels[order[:sample_size]], class_count, row_count) < max_gain:
            break
        features = torch.cat([features, load_features(order[sample_size : 2 * sample_size].tolist())])
        sample_size *= 2
    return *fit_logistic_regression(features, labels[order[:sample_size]], class_count), len(features)


def _get_initial_sample_size(class_count: int) -> int:
    return max(MIN_SAMPLE_SIZE, MIN_ROWS_PER_CLASS * class_count)


def _compute_stratified_order(labels: Tensor) -> Tensor:
    """Return the row indices in a fixed random order: a few rows of every class, then the rest in class proportions."""
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    rows_by_class = shuffled[labels[shuffled].argsort(stable=True)]
    class_sizes = labels.bincount()
    sorted_labels = labels[rows_by_class]
    rank_in_class = torch.arange(len(labels)) - (class_sizes.cumsum(0) - class_sizes)[sorted_labels]
    quantiles = (rank_in_class + 0.5) / class_sizes[sorted_labels]
    return rows_by_class[quantiles.where(rank_in_class >= MIN_ROWS_PER_CLASS // 2, 0).argsort(stable=True)]


def _estimate_accuracy_gain(features: Tensor, labels: Tensor, class_count: int, row_count: int) -> float:
    """Estimate the accuracy that a fit on `row_count` rows would gain over a fit on the sample `features`.

    The error rate falls roughly as a power of the number of rows. Cross-validation gives two points of that curve: fits
    on the other folds, and fits on a quarter of those. Real curves flatten, so the estimate is biased toward more rows.
    """
    sample_size = len(labels)
    rows_by_class = labels.argsort(stable=True)  # so that every n-th row is a stratified sample

    def compute_error_rate(train_rows: Tensor, test_rows: Tensor) -> float:
        weight, bias = fit_logistic_regression(features[train_rows], labels[train_rows], class_count)
        predictions = F.linear(features[test_rows], weight, bias).argmax(1).cpu()
        return float((predictions != labels[test_rows]).float().mean())

    error_rates = []
    for fold in range(min(FOLD_COUNT, math.ceil(FOLD_COUNT * MAX_HELD_OUT_ROWS / sample_size))):
        is_held_out = torch.arange(sample_size) % FOLD_COUNT == fold
        train_rows = rows_by_class[~is_held_out]
        test_rows = rows_by_class[is_held_out]
        fold_error = compute_error_rate(train_rows, test_rows)
        quarter_errors = [compute_error_rate(train_rows[start::4], test_rows) for start in (0, 2)]
        error_rates.append([fold_error, sum(quarter_errors) / 2])
    full_error, quarter_error = torch.tensor(error_rates).mean(0).tolist()
    if not full_error:
        return 0.0
    # One extra error for the smaller fits prevents a curve that is flat by chance from ending the search.
    exponent = max(0.0, math.log((quarter_error + 1 / sample_size) / full_error, 4))
    return full_error * (1 - (sample_size / row_count) ** exponent)
