"""A sweep's correlation tables and runtime analysis, following Tables 2 to 4 of Böttger et al. (2023)."""

import warnings
from typing import Any

import pandas as pd
from scipy import stats

from cfxlab.report.artifacts import Table
from cfxlab.study.trials import StudyResults

MIN_SAMPLE_SIZE = 3
MIN_PRINTED_P_VALUE = 0.001


def format_correlation(first: pd.Series, second: pd.Series, test: Any = stats.spearmanr) -> tuple[str, str]:
    """Return the coefficient and p-value of `test` on `first` and `second`, or dashes if they are undefined."""
    if len(first) < MIN_SAMPLE_SIZE or first.nunique() < 2 or second.nunique() < 2:
        return "–", "–"
    with warnings.catch_warnings(action="ignore"):
        result = test(first.astype(float), second.astype(float))
    p_value = f"< {MIN_PRINTED_P_VALUE}" if result.pvalue < MIN_PRINTED_P_VALUE else f"{result.pvalue:.3f}"
    return f"{result.statistic:+.2f}", p_value


def list_numeric_settings(study: StudyResults) -> list[str]:
    """Return the swept keys whose values are numbers or booleans."""
    return [key for key in study.swept_keys if pd.api.types.is_numeric_dtype(study.table[key])]


def tabulate_setting_correlations(study: StudyResults) -> Table:
    """Tabulate Spearman's correlation of each numeric swept setting with each objective."""
    table = study.table
    header = ["Setting"]
    for name in study.objectives:
        header += [f"r with {study.catalog[name].label}", "p"]
    rows = [
        [key, *(cell for name in study.objectives for cell in format_correlation(table[key], table[name]))]
        for key in list_numeric_settings(study)
    ]
    return header, rows


def tabulate_metric_correlations(study: StudyResults) -> Table:
    """Tabulate Spearman's correlation between the metrics that vary. Those where lower is better are negated."""
    columns = {}
    for metric in study.catalog.values():
        values = study.table.get(metric.name)
        if metric.direction and values is not None and values.notna().all() and values.nunique() > 1:
            if metric.direction == "lower":
                columns[f"{metric.label}, negated"] = -values
            else:
                columns[metric.label] = values
    rows = [
        [label, *(_format_correlation_cell(values, other_values) for other_values in columns.values())]
        for label, values in columns.items()
    ]
    return ["Metric", *columns], rows


def tabulate_runtime(study: StudyResults) -> Table:
    """Tabulate the trials' seconds, and their correlation with the search's step count if the method has one."""
    table = study.table
    seconds = table["seconds"]
    rows = [[f"Seconds a trial, {name}", f"{seconds.agg(name):.2f}"] for name in ("min", "median", "mean", "max")]
    rows.append(["Seconds in all", f"{seconds.sum():.0f}"])
    step_metric = study.declaration.steps if study.declaration else None
    if step_metric and step_metric.name in table and table[step_metric.name].notna().all():
        # The metric is a mean over the attempted queries, so this is each trial's total.
        steps = table[step_metric.name] * (table["flipped"] + table["failed"])
        label = step_metric.label.lower()
        rows.append([f"Milliseconds for each of the {label}", f"{1000 * seconds.sum() / max(steps.sum(), 1):.2f}"])
        for name, test in (("Pearson", stats.pearsonr), ("Spearman", stats.spearmanr)):
            rows.append([f"{name} r of seconds with {label}", _format_correlation_cell(steps, seconds, test)])
    return ["Runtime", "Value"], rows


def _format_correlation_cell(first: pd.Series, second: pd.Series, test: Any = stats.spearmanr) -> str:
    coefficient, p_value = format_correlation(first, second, test)
    return f"{coefficient} (p {p_value})"
