"""A finished audit, and the files and the report that are made from it."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cfxlab.audit.auditor import Auditor
from cfxlab.audit.dataset_checks.sections import build_issue_sections
from cfxlab.audit.declaration import CUES_FILE, FINDINGS_FILE
from cfxlab.audit.error_analysis import ErrorAnalysis
from cfxlab.audit.error_sections import build_error_sections
from cfxlab.audit.findings import Finding, build_overview, format_log_odds
from cfxlab.audit.serialization import NamedCue, serialize_cues
from cfxlab.audit.verdict import NO_FINDINGS_MESSAGE, format_verdict
from cfxlab.data.base import Sample
from cfxlab.data.images.io import encode_png
from cfxlab.data.names import format_class_names
from cfxlab.report.page import Section
from cfxlab.report.predictions import PREDICTIONS_FILE, serialize_predictions

READING_GUIDE = (
    "Each cue was discovered in some images and tested on others. It is added to images of other classes, and compared "
    "with a control: an edit of the same size that lacks the cue. Its effect is the difference in the log-odds of its "
    "class, and in the fraction of images predicted as that class; brackets give 95% intervals. A name after "
    "“perhaps” is an image-text model's guess. A finding says that the model relies on a cue. Only you can say whether "
    "it should."
)


@dataclass(eq=False)
class AuditReport:
    """The results of an audit.

    Attributes:
        auditor: The auditor that produced them.
        tested: The tested cues in the order of the report. Only a user's box or a stored cue can be not significant.
        limit: The approximate number of images that the audit was allowed.
    """

    auditor: Auditor
    tested: list[Finding]
    limit: int

    @property
    def findings(self) -> list[Finding]:
        """The significant cues."""
        return [finding for finding in self.tested if finding.tested.is_significant]

    @property
    def not_significant(self) -> list[Finding]:
        """The other cues."""
        return [finding for finding in self.tested if not finding.tested.is_significant]

    @cached_property
    def analysis(self) -> ErrorAnalysis:
        """The model's errors and the data's faults."""
        return ErrorAnalysis.run(self.auditor, self.findings, self.limit)

    @cached_property
    def verdict(self) -> str:
        """The report's opening sentences. Those about a user's box or about stored cues come first."""
        opening = ""
        if suspect := next((finding for finding in self.tested if finding.suspect), None):
            effect = format_log_odds(suspect.tested.addition.logit_effect)
            opening = f"The effect of the box, {effect} in log-odds, is not significant. "
            opening = "The model relies on the content of the box. " if self.findings else opening
        elif self.not_significant:
            opening = f"No longer significant: {', '.join(finding.id for finding in self.not_significant)}. "
        return opening + format_verdict(self.auditor, self.analysis, self.findings)

    def compute_metrics(self) -> dict[str, Any]:
        """Return the entries of `metrics.json`."""
        off_object = [finding for finding in self.tested if not finding.cue.on_object]
        return self.analysis.compute_metrics() | {
            "findings": len(self.findings),
            "cues_tested": self.auditor.tested_count,
            "strongest_effect": self.findings[0].effect if self.findings else 0.0,
            "largest_effect": max((finding.effect for finding in self.tested), default=0.0),
            "largest_context_effect": max((finding.effect for finding in off_object), default=0.0),
        }

    def build_overview(self) -> list[Section]:
        """Build the tables of the findings and of the cues that are not significant."""
        overview = build_overview(self.findings)
        overview.text = "" if self.findings else NO_FINDINGS_MESSAGE
        return [overview, build_overview(self.not_significant, "Not significant")]

    def build_sections(self, figure_count: int | None, repair_sections: Sequence[Section] = ()) -> list[Section]:
        """Build the report, with figures for the first `figure_count` findings, and with `repair_sections`."""
        illustrated = self.tested[:figure_count]
        with_figures = figure_count != 0
        return [
            *self.build_overview(),
            *build_issue_sections(self.analysis.dataset_issues, self.auditor.dataset, with_images=with_figures),
            *build_error_sections(self.analysis, self.auditor, self.findings, with_figures=with_figures),
            *(finding.build_section(with_figures=finding in illustrated) for finding in self.tested),
            *repair_sections,
            Section("How to read this", f"{READING_GUIDE} {self._describe_scope()}"),
        ]

    def iterate_files(self) -> Iterator[tuple[str, bytes]]:
        """Yield the path and the content of each of the audit's own files. `FINDINGS_FILE` comes last."""
        stored = [finding for finding in self.tested if finding.tested.is_significant or not finding.suspect]
        cues = {finding.id: NamedCue(finding.cue, finding.guessed_name) for finding in stored}
        yield CUES_FILE, serialize_cues(cues, self.auditor.images)
        for finding in self.tested:
            yield from ((path, encode_png(mask)) for path, mask in finding.create_masks().items())
        yield PREDICTIONS_FILE, self._serialize_predictions()
        yield FINDINGS_FILE, (json.dumps(self.to_json(with_masks=True), indent=2) + "\n").encode()

    def to_json(self, *, with_masks: bool) -> dict[str, Any]:
        """Return the content of `FINDINGS_FILE`. `with_masks` keeps the paths of the examples' mask files."""

        def create_record(finding: Finding) -> dict[str, Any]:
            examples = [{"photo": example["photo"], "box": example["box"]} for example in finding["examples"]]
            return finding.record if with_masks else finding.record | {"examples": examples}

        classes = self.auditor.classifier.classes
        content: dict[str, Any] = {
            "format": 1,
            "verdict": self.verdict,
            "findings": [create_record(finding) for finding in self.findings],
            "not_significant": [create_record(finding) for finding in self.not_significant],
            "classes": [classes[label] for label in self.auditor.selection.positives],
            "masks_hold": {classes[label]: holds for label, holds in self.auditor.has_valid_masks.items()},
            "is_held_out": bool(self.analysis.held_out) and not self.auditor.holdout.caveat,
            "slices": [subset.to_json(classes) for subset in self.analysis.slices],
            "dataset_issues": [issue.to_json() for issue in self.analysis.dataset_issues],
        }
        if self.not_significant and self.not_significant[0].suspect:
            content["suspect"] = content["not_significant"].pop()
        return content

    def _describe_scope(self) -> str:
        auditor = self.auditor
        selection = auditor.selection
        names = format_class_names(auditor.classifier.classes)
        sentences = [
            f"The audit covers {', '.join(names[label] for label in selection.positives)}. It set aside "
            f"{len(selection.discovery_samples)} images to discover cues in, and {len(selection.test_samples)} others "
            "to test them on."
        ]
        if selection.unaudited_count:
            sentences.append(
                f"It skipped {selection.unaudited_count} classes: name any in classes=[...], or raise limit."
            )
        if unmasked := [names[label] for label, holds in auditor.has_valid_masks.items() if not holds]:
            sentences.append(
                f"To tell object from context for {', '.join(unmasked)}, give dataset.masks: the estimated masks were "
                "not shown to hold."
            )
        return " ".join(sentences)

    def _serialize_predictions(self) -> bytes:
        auditor = self.auditor
        samples = auditor.dataset.split("test")
        counted = set(auditor.held_out.samples)
        searched = set(auditor.searched_samples)
        cue_ids: dict[Sample, list[str]] = defaultdict(list)
        for finding in self.tested:
            for sample, is_present in finding.tested.has_cue.items():
                cue_ids[sample] += [finding.id] * is_present
        return serialize_predictions(
            auditor.dataset,
            samples,
            auditor.classifier.classes,
            list(map(auditor.get_true_label, samples)),
            auditor.logits.predict_on_host(samples) if samples else np.zeros((0, 0)),
            is_counted=[sample in counted for sample in samples],
            cues=[cue_ids[sample] for sample in samples],
            extra_columns={"cues_searched": [str(sample in searched).lower() for sample in samples]},
        )
