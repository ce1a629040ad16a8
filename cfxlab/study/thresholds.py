"""Apply `+thresholds.METRIC=VALUE` to a sweep's trials."""

from cfxlab.report.page import Section
from cfxlab.runs.thresholds import check_thresholds, describe_failures
from cfxlab.study.trials import StudyResults


def check_study_thresholds(study: StudyResults) -> tuple[Section, bool]:
    """Return the report's section on the thresholds of `study`, and whether it meets them.

    Every trial of a grid must meet them. A search tries bad settings by design, so one of its trials suffices.
    """
    checks = [check_thresholds(study.info.thresholds, row, study.catalog) for row in study.rows]
    if not any(checks):
        return Section("Thresholds"), True
    failures = list(map(describe_failures, checks))
    met_count = failures.count("")
    if study.info.grid:
        is_met = met_count == len(failures)
        rule = "In a grid, all must."
    else:
        is_met = met_count > 0
        rule = "In a search, at least one must."
    rows = [
        [row["trial"], study.format_settings(row), failure or "met"]
        for row, failure in zip(study.rows, failures, strict=True)
        if study.info.grid or not failure
    ]
    text = f"{met_count} of {len(failures)} trials meet every threshold. {rule}"
    return Section("Thresholds", text, ("Trial", "Settings", "Result"), rows), is_met
