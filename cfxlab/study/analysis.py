"""Build a sweep's tables, figures and report from the trials that have finished.

A sweep is either a grid, whose report lists all trials, or a search, whose report lists its Pareto front.
"""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cfxlab.core.declaration import ComparedRun, Declaration
from cfxlab.core.metrics import ACCURACY, FLIP_RATE, Metric
from cfxlab.errors import require
from cfxlab.report.artifacts import ArtifactWriter, Table
from cfxlab.report.metrics import COUNT_KEYS, format_label, format_value, list_metrics
from cfxlab.report.page import Section, render_page
from cfxlab.report.tables import format_csv, print_table
from cfxlab.runs.storage.identity import flatten_config
from cfxlab.runs.storage.run_directory import REPORT_FILE
from cfxlab.study.study_directory import TRIALS_CSV_FILE, TRIALS_JSON_FILE
from cfxlab.study.thresholds import check_study_thresholds
from cfxlab.study.trade_off import build_trade_off_sections
from cfxlab.study.trials import StudyResults, TrialRow
from cfxlab.utils.cache import compute_hash
from cfxlab.utils.console import log_message
from cfxlab.utils.secrets import redact_settings

MAX_PRINTED_ROWS = 12
MAX_COMPARED_TRIALS = 8  # that a method is asked to show side by side
SEARCH_LEADING_SECTION_COUNT = 2  # the charts and the balanced point, which precede a search's long table


def analyze_study(
    path: Path,
    other_paths: Sequence[Path] = (),
    *,
    storage: str | None = None,
    logger: Any = None,
    declaration: Declaration | None = None,
) -> str:
    """Write the analysis of a sweep into its directory, and print a summary.

    Args:
        path: The sweep's directory.
        other_paths: The directories of sweeps whose fronts are overlaid on its own.
        storage: The URL of its database, if that is on a server.
        logger: If given, it logs one run that summarizes the sweep.
        declaration: That of the sweep's method. A built-in method's is looked up if it is not given.

    Returns:
        A sentence on the sweep's thresholds if it fails them, and otherwise an empty string.
    """
    study = StudyResults.load(path, storage, declaration)
    other_studies = [StudyResults.load(other_path) for other_path in other_paths]
    for other in other_studies:
        is_comparable = other.objectives == study.objectives and len(other.table)
        require(is_comparable, f"{other.directory.path} has no trials with the same objectives as {path}.")

    directory = study.directory
    directory.require_writable([TRIALS_CSV_FILE, REPORT_FILE, *([TRIALS_JSON_FILE] if storage else [])])
    row_keys = [key for row in study.completed_rows + study.rows for key in row]
    columns = list(dict.fromkeys(["trial", "state", *study.swept_keys, *row_keys]))
    directory.write(TRIALS_CSV_FILE, format_csv(columns, _select_columns(study.rows, columns)))
    if storage:
        directory.write(TRIALS_JSON_FILE, json.dumps(study.rows, indent=2) + "\n")

    writer = ArtifactWriter(directory)
    failures = [[row["trial"], study.format_settings(row), row["error"]] for row in study.rows if row["error"]]
    failure_section = Section("Failed trials", "", ("Trial", "Settings", "Cause"), failures)
    if study.completed_rows:
        sections = _build_sections(study, other_studies, failure_section, writer)
    else:
        sections = [failure_section]

    if logger:
        counts = {"trials": len(study.rows), "failed_trials": len(failures)}
        group = path.absolute().name
        run_id = compute_hash(str(path.resolve()))[:12]
        with logger.open(directory, run_id, name=f"{group} summary", group=group, job_type="summary") as run:
            run.log_sweep(counts, columns, _select_columns(study.get_front_rows(), columns), writer.figures)

    summary = f"{len(study.completed_rows)} trials complete, {len(failures)} failed."
    threshold_section, is_met = check_study_thresholds(study)
    directory.write(REPORT_FILE, render_page(study.name, summary, [threshold_section, *sections]))
    log_message(f"\n{summary}")
    if study.completed_rows:
        _print_results(study)
    if threshold_section.rows:
        print_table(threshold_section.header, threshold_section.rows[:MAX_PRINTED_ROWS])
    print(f"Report: {path.absolute() / REPORT_FILE}")
    return "" if is_met else threshold_section.text


def _select_columns(rows: Sequence[TrialRow], columns: Sequence[str]) -> list[list[Any]]:
    return [[row.get(column) for column in columns] for row in rows]


def _build_sections(
    study: StudyResults, other_studies: list[StudyResults], failure_section: Section, writer: ArtifactWriter
) -> list[Section]:
    """Build the report of a sweep that has a completed trial."""
    title, rows = _select_listed_trials(study)
    metrics = _select_table_metrics(study)
    results = writer.write_table(
        "results", title, _tabulate_results(study, rows, metrics), "Brackets hold 95% intervals."
    )
    trade_off = build_trade_off_sections(study, other_studies, writer)
    leading_count = 0 if study.info.grid else SEARCH_LEADING_SECTION_COUNT
    return [
        *trade_off[:leading_count],
        results,
        *_build_method_sections(study, writer),
        failure_section,
        *trade_off[leading_count:],
        _build_definitions_section(metrics),
        _build_settings_section(study),
    ]


def _print_results(study: StudyResults) -> None:
    """Print the objectives of evenly spaced rows of the main table."""
    _, rows = _select_listed_trials(study)
    metrics = _select_table_metrics(study)
    if study.objectives:
        metrics = [metric for metric in metrics if metric.name in (*study.objectives, FLIP_RATE.name)] or metrics
    stride = math.ceil(len(rows) / MAX_PRINTED_ROWS)
    print_table(*_tabulate_results(study, rows[::stride], metrics, compact=True))


def _select_listed_trials(study: StudyResults) -> tuple[str, list[TrialRow]]:
    """Return the title and rows of the main table: a grid's trials in order, or a search's front or ranking."""
    if study.info.grid:
        return "Results", study.completed_rows
    if len(study.objectives) == 2:
        return "Pareto front", study.get_front_rows()
    name, direction = next(iter(study.objectives.items()))
    ranked = sorted(study.completed_rows, key=lambda row: row[name], reverse=direction == "maximize")
    return f"Trials by {study.catalog[name].label}, the best first", ranked


def _collect_metric_values(study: StudyResults) -> dict[str, Any]:
    """Return the last value of each metric that some trial measured."""
    excluded_keys = ("trial", "state", "seconds", "error", *study.swept_keys)
    return {
        key: value
        for row in study.completed_rows
        for key, value in row.items()
        if value is not None and key not in excluded_keys
    }


def _select_table_metrics(study: StudyResults) -> list[Metric]:
    """Return the measured metrics, without those that describe the setup, which all trials share."""
    values = _collect_metric_values(study)
    metrics = list_metrics(values, study.catalog)
    if not any(metric.direction for metric in metrics):  # as in an audit, where no result is better than another
        return metrics
    accuracies = {row.get(ACCURACY.name) for row in study.completed_rows}
    shares_model = len(accuracies) == 1 and ACCURACY.name not in study.objectives
    return [
        metric
        for metric in metrics
        if f"{metric.name}_low" in values or (metric.direction and not (shares_model and metric == ACCURACY))
    ]


def _tabulate_results(study: StudyResults, rows: list[TrialRow], metrics: list[Metric], compact: bool = False) -> Table:
    """Tabulate the swept settings and `metrics` of `rows`. A `compact` table has no counts and no intervals."""
    values = _collect_metric_values(study)
    columns = metrics if compact else [Metric.from_name(name) for name in COUNT_KEYS if name in values] + metrics

    def format_cell(row: TrialRow, metric: Metric) -> str:
        value, low, high = (row.get(metric.name + suffix) for suffix in ("", "_low", "_high"))
        if compact or low is None:
            return format_value(value, metric)
        return f"{format_value(value, metric)} [{format_value(low, metric)}, {format_value(high, metric)}]"

    header = ["Trial", *study.swept_keys, *(format_label(metric, values) for metric in columns)]
    return header, [
        [
            row["trial"],
            *(format_value(row[key]) for key in study.swept_keys),
            *(format_cell(row, metric) for metric in columns),
        ]
        for row in rows
    ]


def _build_method_sections(study: StudyResults, writer: ArtifactWriter) -> list[Section]:
    """Build the method's own comparison, if there are few trials and all of them ran that method."""
    declaration = study.declaration
    if not declaration or not declaration.compare:
        return []
    if len(study.completed_rows) > MAX_COMPARED_TRIALS or len(study.method_names) != 1:
        return []
    runs = []
    for row in study.completed_rows:
        directory = study.directory.get_trial_directory(row["trial"])
        records = directory.read_records(declaration.record)
        runs.append(ComparedRun(study.format_settings(row), study.swept_keys, records, directory.read_file))
    return declaration.compare(runs, writer)


def _build_definitions_section(metrics: list[Metric]) -> Section:
    rows = [[metric.label, metric.definition, metric.unit, metric.direction or ""] for metric in metrics]
    return Section("Metrics", header=("Metric", "Definition", "Unit", "Better when"), rows=rows)


def _build_settings_section(study: StudyResults) -> Section:
    info = study.directory.get_trial_directory(study.completed_rows[0]["trial"]).read_info()
    settings = flatten_config(redact_settings(info.config)) if info else {}
    rows = [[key, value] for key, value in settings.items() if key not in study.swept_keys]
    return Section("Settings of the first trial", header=("Key", "Value"), rows=rows)
