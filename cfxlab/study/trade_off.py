"""The sections of a sweep's report on the trade-off between its two objectives."""

import re
import shlex
from typing import Any

from cfxlab.report.artifacts import ArtifactWriter
from cfxlab.report.metrics import format_value
from cfxlab.report.page import Section
from cfxlab.runs.config.schema import RunSettings
from cfxlab.runs.storage.run_directory import METRICS_FILE
from cfxlab.study import figures, statistics
from cfxlab.study.study_directory import HELD_OUT_DIRECTORY
from cfxlab.study.trials import StudyResults
from cfxlab.utils.secrets import redact


def build_trade_off_sections(
    study: StudyResults, other_studies: list[StudyResults], writer: ArtifactWriter
) -> list[Section]:
    """Build the sections on the charts, the balanced point, the held-out results, the correlations and the runtime.

    Args:
        study: The sweep to report on.
        other_studies: Sweeps whose fronts are overlaid on its own.
        writer: Saves each table and figure as a file.
    """
    if len(study.table) < 2:
        return [Section("Trade-off", "There is no chart: it needs two completed trials with both of two objectives.")]
    charts = {"front": ("All trials, and the non-dominated ones", figures.plot_pareto_fronts([study]))}
    if other_studies:
        charts["overlay"] = "Studies overlaid", figures.plot_pareto_fronts([study, *other_studies])
    for key in statistics.list_numeric_settings(study):
        charts[f"by_{key}"] = f"Colored by {key}", figures.plot_trials_by_setting(study, key)
    if not study.info.grid:
        charts["hypervolume"] = "The area that the front dominates", figures.plot_hypervolume(study)

    setting_correlations = statistics.tabulate_setting_correlations(study)
    metric_correlations = statistics.tabulate_metric_correlations(study)
    runtime_note = "Trials reuse earlier trials' cached results, so their time depends on what is not cached."
    runtime = writer.write_table("runtime", "Runtime", statistics.tabulate_runtime(study), runtime_note)
    runtime.pictures = [writer.write_figure("runtime", "Seconds of each trial", figures.plot_runtime(study))]
    return [
        Section("Trade-off", pictures=[writer.write_figure(name, *chart) for name, chart in charts.items()]),
        _build_balanced_section(study),
        _build_held_out_section(study, writer),
        writer.write_table("settings", "Spearman correlation of settings with objectives", setting_correlations),
        writer.write_table("metrics", "Spearman correlation between metrics", metric_correlations),
        runtime,
    ]


def _build_balanced_section(study: StudyResults) -> Section:
    """Build the section on the front's trial nearest to the ideal point, with a command that repeats it."""
    row = study.find_balanced_trial()
    args = ["python", "-m", "cfxlab"]
    for uri in study.info.config_dirs:
        args += ["--config-dir", uri.removeprefix("file://")]
    args += [override for override in study.info.overrides if not override.startswith("pictures=")]
    args += [f"{key}={_format_swept_value(row[key.lstrip('+')])}" for key in study.info.swept]
    args += [f"pictures={RunSettings.pictures}", "hydra.mode=RUN"]

    metrics = [study.catalog[name] for name in study.objectives]
    values = " and ".join(f"{metric.label} {format_value(row[metric.name], metric)}" for metric in metrics)
    text = f"Trial {row['trial']} is nearest to the ideal, with {values}. To run it again:"
    return Section("A balanced point", text, code=redact(shlex.join(args)))


def _format_swept_value(value: Any) -> str:
    """Format `value` for an override. A string that Optuna stores for a list or a dict is already in that form."""
    if value is None:
        return "null"
    if not isinstance(value, str) or re.fullmatch(r"[\w./-]+|[\[{].*", value):
        return str(value)
    escaped = value.replace("'", "\\'")
    return f"'{escaped}'"


def _build_held_out_section(study: StudyResults, writer: ArtifactWriter) -> Section:
    """Build the table of the front's objectives beside their values on unseen queries, where those were measured."""
    title = "The front on queries that the study did not see"
    rows = []
    for row in study.get_front_rows():
        directory = study.directory.get_trial_directory(f"{HELD_OUT_DIRECTORY}/{row['trial']}")
        if held_out_metrics := directory.read_json(METRICS_FILE):
            values = [
                format_value(metrics.get(name), study.catalog[name])
                for name in study.objectives
                for metrics in (row, held_out_metrics)
            ]
            query_count = held_out_metrics["flipped"] + held_out_metrics["failed"]
            rows.append([row["trial"], study.format_settings(row), query_count, *values])
    if not rows and not study.info.grid:
        return Section(title, "Not measured: that needs a finished study whose limit leaves some test images unused.")
    labels = [study.catalog[name].label + suffix for name in study.objectives for suffix in ("", ", unseen")]
    return writer.write_table("held_out", title, (["Trial", "Settings", "Unseen queries", *labels], rows))
