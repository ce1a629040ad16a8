"""Metric descriptions, and the aggregation of per-query measures into a run's metrics with confidence intervals."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Literal

import numpy as np

Measures = dict[str, tuple[float, float]]
"""One query's numerator and denominator for each metric, such as 2 matching edits out of 3.

A run's value is the sum of the numerators over the sum of the denominators. With denominators of 1 that is a mean.
"""

type Groups = Sequence[str | None]
"""Each row's group, such as its patient. The rows of a group are not independent. None is a group of one row."""

SHARE = "share"  # the unit of a fraction in [0, 1], which is displayed as a percentage
BOOTSTRAP_RESAMPLES = 1000
PERCENTILES_95 = (2.5, 97.5)  # the bounds of a two-sided 95% interval
Z_95 = 1.959963984540054  # the normal quantile of a two-sided 95% interval
MIN_VARIANCE = 1e-18  # a lower variance is rounding error


@dataclass(frozen=True)
class Metric:
    """A metric's description, which reports, tables, the dashboard and sweeps all use."""

    name: str  # its key in metrics.json
    label: str  # its display name
    definition: str = ""  # one line
    direction: Literal["higher", "lower"] | None = None  # which is better, or None if it describes the setup
    unit: str = ""
    needs_keypoints: bool = False

    @classmethod
    def from_name(cls, name: str) -> Metric:
        """Infer the description of an undeclared metric from its name."""
        is_fraction = name.endswith(("_rate", "accuracy", "agreement"))
        return cls(name, name.replace("_", " ").capitalize(), unit=SHARE if is_fraction else "")


FLIP_RATE = Metric("flip_rate", "Flip rate", "The fraction of attempted queries that flipped", "higher", SHARE)
ACCURACY = Metric("accuracy", "Accuracy", "The classifier's accuracy on the test images", "higher", SHARE)


class MetricCatalog(dict[str, Metric]):
    """Metric descriptions by name, in display order. An unknown name gets an inferred description."""

    def __init__(self, metrics: Iterable[Metric] = ()) -> None:
        super().__init__((metric.name, metric) for metric in metrics)

    def __missing__(self, name: str) -> Metric:
        return Metric.from_name(name)


def measures[F: Callable](*metrics: Metric) -> Callable[[F], F]:
    """Decorate a metric function with the descriptions of the metrics that it returns."""

    def decorate(function: F) -> F:
        function.metrics = metrics  # type: ignore[attr-defined]
        return function

    return decorate


def summarize_measures(
    query_measures: Iterable[Mapping[str, Sequence[float]]], catalog: MetricCatalog, groups: Groups | None = None
) -> dict[str, float | None]:
    """Compute each metric's value over all queries, with a 95% interval as `NAME_low` and `NAME_high`.

    Args:
        query_measures: Each query's numerator and denominator for each metric.
        catalog: The descriptions of the metrics.
        groups: Each query's group.
    """
    columns = defaultdict(list)
    column_groups = defaultdict(list)
    for index, row in enumerate(query_measures):
        for name, pair in row.items():
            columns[name].append(pair)
            column_groups[name].append(None if groups is None else groups[index])
    summary: dict[str, float | None] = {}
    for name, column in columns.items():
        pairs = np.array(column, float)
        numerator, denominator = pairs.sum(0)
        summary[name] = float(numerator / denominator) if denominator else None
        if denominator and catalog[name].unit == SHARE and 0 <= numerator <= denominator:
            summary[f"{name}_low"], summary[f"{name}_high"] = compute_wilson_interval(pairs, column_groups[name])
        elif denominator and len(group_sums := sum_by_group(pairs, column_groups[name])) > 1:
            summary[f"{name}_low"], summary[f"{name}_high"] = compute_bootstrap_interval(group_sums)
    return summary


def sum_by_group(rows: np.ndarray, groups: Groups | None) -> np.ndarray:
    """Sum the `rows` [n, k] of each of their `groups`, and return [distinct groups, k]."""
    if groups is None:
        return rows
    indices: dict[str | int, int] = {}
    row_indices = [
        indices.setdefault(index if group is None else group, len(indices)) for index, group in enumerate(groups)
    ]
    sums = np.zeros((len(indices), rows.shape[1]))
    np.add.at(sums, row_indices, rows)
    return sums


def compute_design_effect(residuals: np.ndarray, groups: Groups | None) -> float:
    """Estimate the factor by which the dependence within groups multiplies the variance of a mean.

    It is the cluster-robust variance over that of independent rows, enlarged by Student's t for few groups. It lies
    between 1 and its value for groups of identical rows, which is also used if there is no variance to estimate from.

    Args:
        residuals: Each row's difference [n] from its expected value.
        groups: Each row's group.
    """
    sizes, sums = sum_by_group(np.column_stack([np.ones(len(residuals)), residuals]), groups).T
    group_count = len(sizes)
    maximum = float((sizes**2).sum() / len(residuals))
    sum_of_squares = (residuals**2).sum()
    if group_count in (1, len(residuals)) or sum_of_squares <= MIN_VARIANCE:
        return maximum
    from scipy.special import stdtrit  # deferred, so that an invalid command fails fast

    correction = group_count / (group_count - 1) * (stdtrit(group_count - 1, PERCENTILES_95[1] / 100) / Z_95) ** 2
    return float(np.clip(correction * (sums**2).sum() / sum_of_squares, 1, maximum))


def compute_wilson_interval(pairs: np.ndarray, groups: Groups | None = None) -> tuple[float, float]:
    """Compute the 95% Wilson score interval of a fraction.

    The trials within one query, such as its edits, are not independent. So n is the effective sample size: the number
    of independent trials that would give the observed variance between queries. With one binary outcome per query,
    that is the number of queries. With groups, it is divided by their design effect.

    Args:
        pairs: [queries, 2] numerators and denominators.
        groups: Each query's group.
    """
    has_trials = pairs[:, 1] > 0
    successes, trials = pairs[has_trials].T
    fraction = successes.sum() / trials.sum()
    residuals = successes - fraction * trials
    variance = (residuals**2).sum() / trials.sum() ** 2
    n = fraction * (1 - fraction) / variance if variance > MIN_VARIANCE else len(successes)
    # If the numerators are counts (Near-KP counts in halves), n is at most the number of trials.
    if not (2 * successes % 1).any():
        n = min(n, trials.sum())
    if groups is not None:
        n /= compute_design_effect(residuals, list(compress(groups, has_trials)))
    center = fraction + Z_95**2 / (2 * n)
    margin = Z_95 * math.sqrt(fraction * (1 - fraction) / n + Z_95**2 / (4 * n**2))
    low, high = (center + np.array([-margin, margin])) / (1 + Z_95**2 / n)
    return float(np.clip(low, 0, fraction)), float(np.clip(high, fraction, 1))


def compute_bootstrap_interval(pairs: np.ndarray) -> tuple[float, float]:
    """Compute the 95% percentile bootstrap interval of a ratio of sums, by resampling `pairs` [queries, 2]."""
    sums = _resample_sums(pairs)
    ratios = sums[:, 0] / sums[:, 1]
    low, high = np.percentile(ratios, PERCENTILES_95)
    return float(low), float(high)


def compute_paired_difference(
    first: np.ndarray, second: np.ndarray, groups: Groups | None = None
) -> tuple[float, float, float] | None:
    """Compute a metric's second value minus its first, with a 95% interval.

    Binary outcomes get the interval of Agresti and Min (2005), which stays wide when few queries disagree, on counts
    divided by the groups' design effect. Any other measure gets a percentile bootstrap over the groups.

    Args:
        first: [queries, 2] numerators and denominators.
        second: [queries, 2] the same for the same queries.
        groups: Each query's group.

    Returns:
        The difference and its two bounds, or None if all denominators of either side are 0. The bootstrap's bounds
        are NaN for a single group.
    """
    if not (first[:, 1].sum() and second[:, 1].sum()):
        return None
    rows = np.concatenate([first, second], axis=1)  # the first numerator and denominator, then the second
    sums = rows.sum(0)
    difference = float(sums[2] / sums[3] - sums[0] / sums[1])
    is_binary = np.isin(rows[:, ::2], (0, 1)).all() and (rows[:, 1::2] == 1).all()
    if is_binary:
        changes = second[:, 0].astype(float) - first[:, 0]
        design_effect = compute_design_effect(changes - changes.mean(), groups)
        # Add 0.5 to each of the four cells of the contingency table.
        lost, gained = ((changes == sign).sum() / design_effect + 0.5 for sign in (-1, 1))
        n = len(changes) / design_effect + 2
        center = (gained - lost) / n
        margin = Z_95 * math.sqrt(gained + lost - (gained - lost) ** 2 / n) / n
        return difference, max(-1, min(center - margin, difference)), min(1, max(center + margin, difference))
    group_sums = sum_by_group(rows, groups)
    if len(group_sums) == 1:
        return difference, math.nan, math.nan
    sums = _resample_sums(group_sums)
    low, high = np.percentile(sums[:, 2] / sums[:, 3] - sums[:, 0] / sums[:, 1], PERCENTILES_95)
    return difference, float(low), float(high)


def _resample_sums(rows: np.ndarray) -> np.ndarray:
    """Return the column sums of bootstrap samples of `rows`, omitting samples in which a denominator is 0."""
    # Most measures take few distinct values, and resampling their counts costs the same for any number of queries.
    values, counts = np.unique(rows, axis=0, return_counts=True)
    sums = np.random.default_rng(0).multinomial(len(rows), counts / len(rows), BOOTSTRAP_RESAMPLES) @ values
    return sums[(sums[:, 1::2] > 0).all(1)]
