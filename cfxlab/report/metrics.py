"""Format a run's metrics for display."""

import math
from collections.abc import Mapping
from typing import Any

from cfxlab.core.metrics import SHARE, Metric, MetricCatalog

COUNT_KEYS = ("queries", "flipped", "failed", "skipped")
DETAIL_SUFFIXES = ("_low", "_high", "_samples", "_network", "_note")  # of the keys that accompany a metric's value
HEADER = ("Metric", "Value", "95% interval", "Basis", "Definition")


def format_label(metric: Metric, values: Mapping[str, Any]) -> str:
    """Return the metric's label, marked "(stand-in)" if `values` show that it was measured on a proxy network."""
    is_proxy = str(values.get(f"{metric.name}_network")).startswith("stand-in")
    return f"{metric.label} (stand-in)" if is_proxy else metric.label


def format_value(value: Any, metric: Metric | None = None) -> str:
    """Format a fraction as a percentage, another float to three significant digits, and None or NaN as a dash."""
    if value is None or value != value:
        return "–"
    if not isinstance(value, float):
        return str(value)
    if metric and metric.unit == SHARE:
        return f"{value:.1%}"
    return f"{value:.3g}" if value < 1000 else f"{value:.0f}"


def format_signed(value: float, metric: Metric) -> str:
    """Format a difference in `metric`, with a plus sign if it is positive."""
    text = format_value(float(value), metric)
    return f"+{text}" if value > 0 else text


def format_difference(difference: tuple[float, float, float], metric: Metric) -> tuple[str, str]:
    """Format a difference in `metric` and its interval, from the value and two bounds, which may be NaN."""
    value, low, high = (format_signed(number, metric) for number in difference)
    return value, "" if math.isnan(difference[1]) else f"{low} to {high}"


def list_metrics(values: Mapping[str, Any], catalog: MetricCatalog) -> list[Metric]:
    """List the metrics in `values`, without counts and details. Declared metrics come first."""
    names = [name for name in values if name not in (*COUNT_KEYS, "format") and not name.endswith(DETAIL_SUFFIXES)]
    return [catalog[name] for name in dict.fromkeys([*catalog, *names]) if name in names]


def format_metric_rows(values: Mapping[str, Any], catalog: MetricCatalog) -> list[list[str]]:
    """Format a row with the columns of `HEADER` for each metric that has a value or a note."""
    rows = []
    for metric in list_metrics(values, catalog):
        value = values[metric.name]
        low, high, sample_count, network, note = (values.get(metric.name + suffix) for suffix in DETAIL_SUFFIXES)
        if value is None and not note:
            continue
        interval = "" if low is None else f"{format_value(low, metric)} to {format_value(high, metric)}"
        basis = note or ", ".join(filter(None, [sample_count and f"n = {sample_count}", network]))
        direction = f"{metric.direction.title()} is better" if metric.direction else ""
        definition = ". ".join(filter(None, [metric.definition, direction]))
        rows.append([format_label(metric, values), format_value(value, metric), interval, basis, definition])
    return rows
