"""`+thresholds.METRIC=VALUE`: compare a run's metrics with the worst values that the user accepts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from cfxlab.core.declaration import Declaration
from cfxlab.core.metrics import SHARE, MetricCatalog
from cfxlab.errors import UserError, format_suggestion
from cfxlab.report.metrics import COUNT_KEYS

HEADER = ("Metric", "Value", "Threshold", "Result", "Note")

type Thresholds = Mapping[str, float | None]  # by metric name; None disables a threshold that a YAML file sets


class InvalidThresholdError(UserError):
    """A threshold names a metric that can't be compared with it. In a sweep, it is not the fault of one trial."""


@dataclass(frozen=True)
class ThresholdCheck:
    """The comparison of one metric with its threshold."""

    name: str  # the metric's key in metrics.json
    threshold: float
    is_minimum: bool  # whether higher values are better
    value: float | None  # None if the run did not measure it
    note: str = ""

    @property
    def is_met(self) -> bool:
        """Whether the metric has a value that is no worse than the threshold."""
        if self.value is None:
            return False
        return math.isclose(self.value, self.threshold) or (self.value > self.threshold) == self.is_minimum

    def format_row(self) -> list[str]:
        """Format the cells of `HEADER`. Values are in the units of metrics.json, as the thresholds are."""
        return [
            self.name,
            "no value" if self.value is None else f"{self.value:.6g}",
            f"{'at least' if self.is_minimum else 'at most'} {self.threshold:.6g}",
            "met" if self.is_met else "NOT MET",
            self.note,
        ]

    def describe(self) -> str:
        """Describe the check, as in "accuracy is 0.83, and must be at least 0.9"."""
        name, value, threshold, *_ = self.format_row()
        return f"{name} {'has' if self.value is None else 'is'} {value}, and must be {threshold}"


def validate_thresholds(thresholds: Thresholds, catalog: MetricCatalog) -> None:
    """Raise `InvalidThresholdError` unless each of `thresholds` names a metric of `catalog` that has a direction."""
    valid_names = [metric.name for metric in catalog.values() if metric.direction]
    for name, threshold in thresholds.items():
        metric_name = _get_metric_name(name, catalog)
        if threshold is None or metric_name in valid_names:
            continue
        if metric_name in catalog or name in COUNT_KEYS:
            cause = f"{name} has no direction, so no value of it is worse than another."
        else:
            cause = f"this run has no metric {name!r}.{format_suggestion(name, valid_names)}"
        raise InvalidThresholdError(f"thresholds.{name}: {cause} Choose from {', '.join(valid_names)}.")


def validate_declared_thresholds(thresholds: Thresholds, declaration: Declaration, metric_group: Any) -> None:
    """Validate as many of `thresholds` as is possible before the method is built.

    Args:
        thresholds: The run's thresholds.
        declaration: That of its method.
        metric_group: The config's `metric` node. A user's function in it may add metrics once it is loaded.
    """
    catalog = declaration.create_catalog()
    nodes = metric_group.values() if isinstance(metric_group, Mapping) else ()
    if any(isinstance(node, Mapping) and not str(node.get("_target_")).startswith("cfxlab.") for node in nodes):
        thresholds = {name: value for name, value in thresholds.items() if _get_metric_name(name, catalog) in catalog}
    validate_thresholds(thresholds, catalog)


def check_thresholds(
    thresholds: Thresholds, metrics: Mapping[str, Any], catalog: MetricCatalog
) -> list[ThresholdCheck]:
    """Compare `metrics` with `thresholds`, in the directions that `catalog` gives."""
    checks = []
    for name, threshold in thresholds.items():
        if threshold is None:
            continue
        metric = catalog[_get_metric_name(name, catalog)]
        value = metrics.get(name)
        note = metrics.get(f"{metric.name}_note") or ""
        if metric.unit == SHARE and threshold > 1:
            note = f"This metric is a fraction of 1: for {threshold:g}%, write {threshold / 100:g}"
        number = float(value) if isinstance(value, Real) and not math.isnan(value) else None
        checks.append(ThresholdCheck(name, threshold, metric.direction == "higher", number, note))
    return checks


def describe_failures(checks: Sequence[ThresholdCheck]) -> str:
    """Describe the `checks` that are not met, or return an empty string if all are."""
    return "; ".join(check.describe() for check in checks if not check.is_met)


def _get_metric_name(name: str, catalog: MetricCatalog) -> str:
    """Return the metric that `name` is a bound of, as with `flip_rate_low`, or else `name`."""
    stem, _, suffix = name.rpartition("_")
    return stem if name not in catalog and suffix in ("low", "high") else name
