"""`cfxlab analyze RUN RUN`: compare runs with the first, the baseline: their models, their cues and their queries."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cfxlab.core.metrics import compute_paired_difference
from cfxlab.core.records import Status
from cfxlab.errors import require
from cfxlab.report.artifacts import Table
from cfxlab.report.card import Picture
from cfxlab.report.metrics import format_difference, format_value
from cfxlab.report.page import Section, render_page
from cfxlab.report.tables import format_csv, print_table
from cfxlab.runs.storage.identity import compute_identity
from cfxlab.runs.storage.loader import Run, load_run
from cfxlab.runs.storage.run_directory import REPORT_FILE
from cfxlab.study.cue_comparison import CueComparison, has_cues, has_same_input_model
from cfxlab.study.model_comparison import IMAGE_COLUMNS, ModelComparison
from cfxlab.utils.cache import compute_hash
from cfxlab.utils.console import log_message

MAX_SHOWN_QUERIES = 24  # whose figures are shown side by side
FIGURE_HEIGHT = 224  # in pixels
DIFFERENCES_TEXT = (
    "Each difference is a run's value minus the first run's. The accuracy covers the test images that both runs "
    "classified, and any other metric the queries on which both measured it."
)
CUES_TEXT = (
    "Brackets hold 95% intervals. Where one run is a repair of the other's model, both estimates are the repair's."
)


def compare_runs(directories: Sequence[Path]) -> None:
    """Write the comparison into `comparisons/` in the first run's directory, and print the differences."""
    require(len(directories) > 1, f"{directories[0]} holds a single run. Name a second one to compare it with.")
    runs = dict(zip(_get_unique_names(directories), map(load_run, directories), strict=True))
    for run in runs.values():
        require(
            run.declaration.per_query or has_cues(run) or any(record.all_measures for record in run.records.values()),
            f"{run.directory.path} holds an unfinished run, or one with no queries or cues to compare. Repeat its "
            f"command to finish it, or read its {REPORT_FILE}.",
        )
    (baseline_name, baseline), *other_runs = runs.items()
    models = [ModelComparison(baseline_name, baseline, name, run) for name, run in other_runs]
    cues = [CueComparison(baseline_name, baseline, name, run) for name, run in other_runs]
    # The records of an audit say whether a cue changed a prediction, so `failed` there is no failure of a search.
    query_runs = {} if has_cues(baseline) else {name: run for name, run in runs.items() if not has_cues(run)}
    queries = [query for query in baseline if len(query_runs) > 1 and all(query in run for run in query_runs.values())]
    has_other_model = any(model.accuracy_cells and not has_same_input_model(*model.runs.values()) for model in models)
    require(
        queries or has_other_model or any(map(has_cues, runs.values())),
        "The runs have no query in common. Give them the same dataset, seed and offset.",
    )

    header = ["Run", "Metric", "Queries", baseline_name, "This run", "Difference", "95% interval", "Better when"]
    rows = []
    sentences = []
    for (name, run), model, cue_comparison in zip(other_runs, models, cues, strict=True):
        rows += model.build_accuracy_rows()
        sentences += [*model.describe(), *cue_comparison.describe()]
        if queries and name in query_runs:
            rows += _compute_difference_rows(baseline, run, name, queries)
    if queries:
        sentences.append(f"The runs have {len(queries)} queries in common.")
        for name, run in list(query_runs.items())[1:]:
            sentences += _list_caveats(baseline, run, name, queries)
    summary = " ".join(sentences)
    cue_header = ["Run", "Cue", "Class", "Measure", baseline_name, "This run", "Difference", "Note"]
    cue_rows = [row for cue_comparison in cues for row in cue_comparison.build_rows()]
    sections = [
        Section("Paired differences", DIFFERENCES_TEXT if rows else "", header, rows),
        Section("Cues", CUES_TEXT if cue_rows else "", cue_header, cue_rows),
        *(section for model in models for section in model.build_sections()),
        Section("Outcomes of the searches", "", *_tabulate_statuses(query_runs, queries)),
        *_build_query_sections(query_runs, queries),
        Section("Settings that differ", "", *_tabulate_differing_settings(runs)),
    ]

    stem = f"comparisons/{compute_hash([str(directory.resolve()) for directory in directories[1:]])[:8]}"
    files = {
        f"{stem}.csv": format_csv(header, rows),
        f"{stem}.html": render_page(" against ".join(runs), summary, sections),
    }
    if cue_rows:
        files[f"{stem}/cues.csv"] = format_csv(cue_header, cue_rows)
    if image_rows := [row for model in models for row in model.build_image_rows()]:
        files[f"{stem}/images.csv"] = format_csv(IMAGE_COLUMNS, image_rows)
    baseline.directory.require_writable(files)
    baseline.directory.remove(f"{stem}/")  # the tables of an earlier comparison
    for name, content in files.items():
        baseline.directory.write(name, content)
    log_message(f"\n{summary}")
    for table_header, table_rows in ((header, rows), (cue_header, cue_rows)):
        if table_rows:
            print_table(table_header, table_rows)
    print(f"Report: {baseline.directory.path.absolute() / stem}.html")


def _get_unique_names(directories: Sequence[Path]) -> list[str]:
    """Return the shortest path suffixes that distinguish `directories`."""
    paths = [directory.resolve().parts for directory in directories]
    require(len(set(paths)) == len(paths), "The same run is named twice.")
    depths = range(1, 1 + max(map(len, paths)))
    depth = next(depth for depth in depths if len({parts[-depth:] for parts in paths}) == len(paths))
    return ["/".join(parts[-depth:]) for parts in paths]


def _compute_difference_rows(baseline: Run, run: Run, run_name: str, queries: Sequence[str]) -> list[list[object]]:
    """Return a table row for each metric, with both runs' values and their paired difference."""
    columns = defaultdict(list)
    groups = defaultdict(list)
    for query in queries:
        first = baseline.records[query]
        second = run.records[query]
        second_measures = second.all_measures
        for key, pair in first.all_measures.items():
            if key in second_measures:
                columns[key].append((pair, second_measures[key]))
                groups[key].append(first.group or second.group)
    rows: list[list[object]] = []
    for key, column in columns.items():
        pairs = np.array(column, float)  # [queries, 2 runs, numerator and denominator]
        if difference := compute_paired_difference(pairs[:, 0], pairs[:, 1], groups[key]):
            metric = baseline.catalogue[key]
            values = [format_value(float(total / count), metric) for total, count in pairs.sum(0)]
            cells = [*values, *format_difference(difference, metric)]
            rows.append([run_name, metric.label, len(pairs), *cells, metric.direction or ""])
    return rows


def _list_caveats(baseline: Run, run: Run, run_name: str, queries: Sequence[str]) -> list[str]:
    """Return a sentence for each difference that makes the two runs less comparable."""
    caveats = []
    targets = [(baseline.records[query].target, run.records[query].target) for query in queries]
    if mismatch_count := sum(None not in pair and pair[0] != pair[1] for pair in targets):
        caveats.append(f"In {run_name}, {mismatch_count} of them have another target.")
    if baseline.info.digests.get("data") != run.info.digests.get("data"):
        caveats.append(f"The dataset of {run_name} differs, so a query's id may refer to another image.")
    return caveats


def _tabulate_statuses(runs: dict[str, Run], queries: Sequence[str]) -> Table:
    """Count the queries with each combination of statuses in `runs`."""
    counts = Counter(tuple(run.records[query].status.value for run in runs.values()) for query in queries)
    return [*runs, "Queries"], [[*statuses, count] for statuses, count in counts.most_common()]


def _build_query_sections(runs: dict[str, Run], queries: Sequence[str]) -> list[Section]:
    """Build a section with each run's figure for some `queries`. Disagreements come first, and fill up to half."""
    records = {query: [run.records[query] for run in runs.values()] for query in queries}
    attempted = [query for query in queries if any(record.status is not Status.SKIPPED for record in records[query])]
    disputed = [query for query in attempted if len({(record.status, record.source) for record in records[query]}) > 1]
    sections = []
    for query in list(dict.fromkeys([*disputed[: MAX_SHOWN_QUERIES // 2], *attempted]))[:MAX_SHOWN_QUERIES]:
        cards = {name: run[query].card for name, run in runs.items()}
        image = next(filter(None, (run.load_image(query) for run in runs.values())), None)
        figures = [Picture.create_preview("Query", image)] if image else []
        figures += [
            replace(card.pictures[card.result], caption=name, height=FIGURE_HEIGHT)
            for name, card in cards.items()
            if card.pictures
        ]
        rows = [[name, card.classification, card.status, card.sentence] for name, card in cards.items()]
        header = ("Run", "Query", "Status", "Explanation")
        sections.append(Section(query, header=header, rows=rows, pictures=figures))
    return sections


def _tabulate_differing_settings(runs: dict[str, Run]) -> Table:
    """Tabulate the settings in which `runs` differ, among those that results depend on."""
    identities = [compute_identity(run.config, run.declaration) for run in runs.values()]
    keys = dict.fromkeys(key for identity in identities for key in identity if "._partial_" not in key)
    rows = [[key, *(identity.get(key, "") for identity in identities)] for key in keys]
    return ["Key", *runs], [row for row in rows if any(value != row[1] for value in row[2:])]
