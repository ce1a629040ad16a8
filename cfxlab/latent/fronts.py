"""Compare methods by their Pareto fronts of distance from the query against similarity to the target class.

A method's front joins the means over the queries at each of its checkpoints. Methods stop at different semantic
margins, so they are compared by their distances at equal margins, interpolated along their fronts.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from cfxlab.core.metrics import BOOTSTRAP_RESAMPLES, PERCENTILES_95
from cfxlab.latent.records import PathRecord

R_LPIPS_COLUMN = 2  # of `PathRecord.stops`
MARGIN_COLUMN = 3
LPIPS_COLUMN = 4
MARGIN_STEP = 0.05  # methods are compared at the multiples of this that all of them reach
MIN_DISTANCE = 1e-12  # prevents division by zero


@dataclass(frozen=True)
class Comparison:
    """One method at one semantic margin."""

    margin: float
    method: str
    distance: float
    best_baseline: str  # the other method with the lowest distance
    relative_difference: float  # distance / the best baseline's − 1, which is negative if this method is closer
    interval: tuple[float, float]  # the 95% interval of `relative_difference`


def stack_checkpoints(records: Iterable[PathRecord]) -> np.ndarray:
    """Stack the `stops` of the records that have any, as [queries, checkpoints, the columns that all have]."""
    stops = [np.array(record.stops, float) for record in records if record.stops]
    column_count = min((rows.shape[1] for rows in stops), default=0)
    return np.array([rows[:, :column_count] for rows in stops])


def compare_at_equal_margins(checkpoints: Mapping[str, np.ndarray], column: int = R_LPIPS_COLUMN) -> list[Comparison]:
    """Compare methods by the distance in `column`, given the `stack_checkpoints` of each on the same queries.

    The intervals are paired: each bootstrap sample draws the same queries for all methods, and selects the best
    baseline again.
    """
    names = list(checkpoints)
    query_count = len(checkpoints[names[0]])
    probabilities = np.full(query_count, 1 / query_count)
    draw_counts = np.random.default_rng(0).multinomial(query_count, probabilities, BOOTSTRAP_RESAMPLES)
    weights = np.concatenate([np.ones((1, query_count)), draw_counts]) / query_count  # row 0 is the original sample
    fronts = [np.tensordot(weights, checkpoints[name][..., [column, MARGIN_COLUMN]], 1) for name in names]
    min_margin = max(front[0, :, 1].min() for front in fronts)
    max_margin = min(front[0, :, 1].max() for front in fronts)

    comparisons = []
    for step in range(math.ceil(min_margin / MARGIN_STEP), math.floor(max_margin / MARGIN_STEP) + 1):
        margin = step * MARGIN_STEP
        distances = np.array([[_interpolate_distance(margin, sample) for sample in front] for front in fronts])
        for index, name in enumerate(names):
            other_distances = np.delete(distances, index, axis=0)
            differences = distances[index] / other_distances.min(0).clip(MIN_DISTANCE) - 1
            low, high = np.percentile(differences[1:], PERCENTILES_95)
            baseline = [other for other in names if other != name][other_distances[:, 0].argmin()]
            comparisons.append(Comparison(margin, name, distances[index, 0], baseline, differences[0], (low, high)))
    return comparisons


def _interpolate_distance(margin: float, front: np.ndarray) -> float:
    """Interpolate on a `front` [checkpoints, 2] of distances and margins, clamping `margin` to its range."""
    distances, margins = front[front[:, 1].argsort()].T
    return float(np.interp(margin, margins, distances))
