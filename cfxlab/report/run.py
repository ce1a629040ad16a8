"""The report of one run."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cfxlab.core.conclusion import Conclusion
from cfxlab.core.metrics import MetricCatalog
from cfxlab.core.records import Record, Status
from cfxlab.report.card import Card
from cfxlab.report.metrics import HEADER, format_metric_rows
from cfxlab.report.page import Section, render_page
from cfxlab.report.tables import print_table
from cfxlab.utils.console import log_message


def select_records_to_render[RecordT: Record](records: Sequence[RecordT], count: int | None) -> list[RecordT]:
    """Select up to `count` explanations (None for all).

    A third is reserved for failures, however rare they are. So is a third of each status for misclassified queries.
    """
    explained = [record for record in records if record.measures is not None]
    flipped = [record for record in explained if record.status is Status.FLIPPED]
    failed = [record for record in explained if record.status is Status.FAILED]
    count = len(records) if count is None else count
    failed = _select_with_errors(failed, max(math.ceil(count / 3), count - len(flipped)))
    return _select_with_errors(flipped, count - len(failed)) + failed


def _select_with_errors[RecordT: Record](records: Sequence[RecordT], count: int) -> list[RecordT]:
    """Select up to `count` records in their order, with priority for as many misclassified ones as fill a third."""
    error_indices = [index for index, record in enumerate(records) if record.is_correct is False]
    indices = list(dict.fromkeys([*error_indices[: math.ceil(count / 3)], *range(len(records))]))
    return [records[index] for index in sorted(indices[:count])]


@dataclass(kw_only=True)
class RunReport:
    """The results of a finished run, for HTML, the terminal and W&B."""

    metrics: dict[str, Any]
    catalog: MetricCatalog
    records: Sequence[Record] = ()
    cards: Sequence[Card] = ()
    sections: Sequence[Section] = ()  # added by the method
    notes: dict[str, str] = field(default_factory=dict)  # listed above the settings, such as the preprocessing
    conclusion: Conclusion | None = None  # of a `DatasetMethod`; the report opens with it
    introduction: str = ""  # a sentence that precedes the counts in `summary`
    thresholds: Section = field(default_factory=lambda: Section("Thresholds"))  # it follows the summary

    @property
    def summary(self) -> str:
        """The report's first line."""
        if self.conclusion:
            return self.conclusion.lead
        template = "{queries} queries: {flipped} flipped, {failed} failed, {skipped} skipped."
        counts = template.format(**self.metrics) if self.records else ""
        return f"{self.introduction} {counts}".strip()

    def render_html(self, title: str, settings: Mapping[str, Any]) -> str:
        """Render the HTML page. `settings` must be flat, with secrets redacted."""
        setting_rows = [[key, value] for key, value in {**self.notes, **settings}.items() if "._partial_" not in key]
        sections = [
            self.thresholds,
            *(self.conclusion.sections if self.conclusion else ()),
            Section("Metrics", header=HEADER, rows=format_metric_rows(self.metrics, self.catalog)),
            *self.sections,
            self._build_unflipped_section(),
            Section("Explanations", cards=self.cards),
            Section("Settings", header=("Key", "Value"), rows=setting_rows),
        ]
        return render_page(title, self.summary, sections)

    def print_summary(self) -> None:
        """Print the summary, the results and the thresholds."""
        log_message(f"\n{self.summary}")
        self._print_results()
        if self.thresholds.rows:
            print_table(self.thresholds.header, self.thresholds.rows)

    def _print_results(self) -> None:
        """Print the conclusion, or else the metrics, and the explanation's sentence if there is only one query."""
        if self.conclusion:
            for section in self.conclusion.printed:
                log_message(section.text)
                if section.rows:
                    print_table(section.header, section.rows)
                log_message(section.code)
                if section.checklist:
                    log_message(f"{section.checklist.template_hint}\n{section.checklist.template}")
            return
        print_table(HEADER[:-1], [row[:-1] for row in format_metric_rows(self.metrics, self.catalog)])
        if len(self.records) == 1:
            log_message(self.cards[0].sentence if self.cards else f"Nothing to explain: {self.records[0].reason}.")

    def _build_unflipped_section(self) -> Section:
        """Count the failed and skipped queries by reason."""
        unflipped = [record for record in self.records if record.status is not Status.FLIPPED]
        example_queries = {(record.status.value, record.reason): record.query for record in unflipped}
        counts = Counter((record.status.value, record.reason) for record in unflipped)
        rows = [[*cause, count, example_queries[cause]] for cause, count in counts.most_common()]
        return Section("Queries that did not flip", header=("Status", "Reason", "Queries", "For example"), rows=rows)
