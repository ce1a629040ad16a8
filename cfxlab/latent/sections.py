"""The latent method's sections of a run's report and of a sweep's.

A solver could have stopped earlier: PCG at a lower λ, a baseline at a lower confidence. A run's Pareto front shows, for
each such checkpoint, the distance from the query (R-LPIPS) and the similarity to the target class (semantic margin).
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from cfxlab.core.declaration import ComparedRun
from cfxlab.latent.fronts import (
    LPIPS_COLUMN,
    MARGIN_COLUMN,
    R_LPIPS_COLUMN,
    compare_at_equal_margins,
    stack_checkpoints,
)
from cfxlab.latent.records import PathArrays, PathRecord
from cfxlab.report.page import Section

if TYPE_CHECKING:
    from cfxlab.report.artifacts import ArtifactWriter

MAX_GRID_QUERIES = 8
MAX_GEOMETRY_QUERIES = 3
TITLE = "Closeness against meaning"
HEADER = ("Stopped at", "Flip rate", "R-LPIPS", "Semantic margin", "LPIPS")
FILE_SUFFIXES = {R_LPIPS_COLUMN: "", LPIPS_COLUMN: "_lpips"}  # by the column of a distance


def compute_front(records: Iterable[PathRecord]) -> list[list[float]]:
    """Average the queries' checkpoints. Return a row for each checkpoint, with its columns of `HEADER`."""
    checkpoints = stack_checkpoints(records)
    return sorted(checkpoints.mean(0).tolist()) if len(checkpoints) else []


def build_front_section(records: Iterable[PathRecord]) -> Section:
    """Build the table of one run's front."""
    rows = [_format_row(row) for row in compute_front(records)]
    return Section(TITLE, header=HEADER[: len(rows[0]) if rows else LPIPS_COLUMN], rows=rows)


def build_comparison_sections(runs: Sequence[ComparedRun], artifacts: ArtifactWriter) -> list[Section]:
    """Compare the counterfactuals and fronts of a few runs, on the queries that all of them explained.

    If the runs differ in their geometry, the paths of their first phase are shown too.
    """
    from cfxlab.report import charts  # Matplotlib is slow to import, and every command imports the declaration

    names = [run.name for run in runs]
    run_records = [cast(dict[str, PathRecord], run.records) for run in runs]
    queries = [
        query for query in run_records[0] if all(query in records and records[query].path for records in run_records)
    ]
    arrays = [  # by query, then by run
        [PathArrays.from_record(records[query], run.read_file) for run, records in zip(runs, run_records, strict=True)]
        for query in queries[:MAX_GRID_QUERIES]
    ]
    if len({path.query.shape for paths in arrays for path in paths}) != 1:
        return []

    grid = [[paths[0].query, *(path.counterfactual for path in paths)] for paths in arrays]
    chart = charts.plot_image_grid(grid, ["query", *names])
    figures = [artifacts.write_figure("counterfactuals", "Counterfactuals of the same queries", chart)]
    if "geometry" in runs[0].swept_keys and len({path.frames.shape for path in arrays[0]}) == 1:
        displayed = arrays[:MAX_GEOMETRY_QUERIES]
        first_phases = [list(path.frames[0]) for paths in displayed for path in paths]
        chart = charts.plot_image_grid(first_phases, [], names * len(displayed))
        figures.append(artifacts.write_figure("geometries", "Paths between the same ends", chart))
    image_section = Section("Side by side", pictures=figures)

    common = {name: [records[query] for query in queries] for name, records in zip(names, run_records, strict=True)}
    fronts = {name: compute_front(records) for name, records in common.items()}
    if not all(fronts.values()):
        return [image_section]
    column_count = min(len(front[0]) for front in fronts.values())
    rows = [[name, *_format_row(row[:column_count])] for name, front in fronts.items() for row in front]
    text = f"On the same {len(queries)} queries. PCG stops at each λ, and a baseline at each confidence."
    front_section = artifacts.write_table("fronts", TITLE, (["Method", *HEADER[:column_count]], rows), text)
    checkpoints = {name: stack_checkpoints(records) for name, records in common.items()}
    sections = [image_section, front_section]
    for column, suffix in FILE_SUFFIXES.items():
        if column < column_count:
            lines = {
                name: ([row[MARGIN_COLUMN] for row in front], [row[column] for row in front])
                for name, front in fronts.items()
            }
            chart = charts.plot_lines(lines, x=HEADER[MARGIN_COLUMN], y=HEADER[column])
            figure = artifacts.write_figure(f"fronts{suffix}", "Lower and further right is better", chart)
            front_section.pictures = [*front_section.pictures, figure]
            sections += _build_equal_margin_sections(checkpoints, column, artifacts)
    return sections


def _build_equal_margin_sections(
    checkpoints: Mapping[str, np.ndarray], column: int, artifacts: ArtifactWriter
) -> list[Section]:
    """Build the table of each method against its best baseline in `column`, if the fronts have a margin in common."""
    comparisons = compare_at_equal_margins(checkpoints, column) if len(checkpoints) > 1 else []
    rows = [
        [
            f"{comparison.margin:.2f}",
            comparison.method,
            f"{comparison.distance:.3f}",
            comparison.best_baseline,
            f"{comparison.relative_difference:+.1%}",
            "{:+.1%} to {:+.1%}".format(*comparison.interval),
        ]
        for comparison in comparisons
    ]
    header = ["Semantic margin", "Method", HEADER[column], "Closest other", "Difference", "95% interval"]
    text = "Interpolated between the checkpoints. The intervals come from a bootstrap that pairs the queries."
    title = "Closeness at equal meaning" + ", by standard LPIPS" * (column == LPIPS_COLUMN)
    return [artifacts.write_table(f"equal_margins{FILE_SUFFIXES[column]}", title, (header, rows), text)] if rows else []


def _format_row(row: Sequence[float]) -> list[str]:
    return [f"{value:.4g}" for value in row]
