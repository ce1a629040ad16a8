"""The audit as a method: from settings to files and a report."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from cfxlab.audit.auditor import Auditor
from cfxlab.audit.declaration import AUDIT, FINDINGS_TABLE, AuditRecord
from cfxlab.audit.findings import Finding
from cfxlab.audit.images import ImageStore
from cfxlab.audit.naming import guess_names
from cfxlab.audit.repairability import get_inseparable_reason, get_unrepairable_reason
from cfxlab.audit.report import AuditReport
from cfxlab.audit.serialization import StoredCues, resolve_finding_ids
from cfxlab.audit.settings import DEFAULT_LIMIT, AuditSettings, to_name_list
from cfxlab.core.conclusion import Conclusion, Scope
from cfxlab.core.method import DatasetMethod
from cfxlab.core.records import Status, round_box
from cfxlab.core.reference_index import predict_classes
from cfxlab.core.settings import MethodSettings
from cfxlab.core.targets import TARGET_RULES, Request, resolve_class_name
from cfxlab.data.base import Sample
from cfxlab.data.verified_files import compute_file_hash
from cfxlab.errors import require
from cfxlab.models.labels import NO_CLASS
from cfxlab.regions.extractor import DenseFeatureExtractor
from cfxlab.report.card import tile_images
from cfxlab.report.checklist import Checklist
from cfxlab.report.page import Section
from cfxlab.training.prepare import require_label, require_supported_size
from cfxlab.utils.console import log_message
from cfxlab.utils.devices import use_strict_float32

TABLE_COLUMNS = (
    "id",
    "class",
    "kind",
    "name",
    "on_object",
    "logit_effect",
    "effect",
    "effect_low",
    "effect_high",
    "sentence",
)


class CueMethod[SettingsT: MethodSettings](DatasetMethod[SettingsT, AuditRecord]):
    """The base of the audit and the repair: a classifier, and its images with their features and masks."""

    def build(self) -> None:
        """Load the classifier and the auxiliary network."""
        self.load_prepared_classifier()
        runtime = self.runtime
        source = self.settings.aux  # type: ignore[attr-defined]

        def create_store() -> ImageStore:
            extractor = DenseFeatureExtractor(self.classifier, runtime.build(source) or None, runtime.cache, half=True)
            if not extractor.aux:
                log_message(f"Regions are compared by {extractor.source}.")
            return ImageStore(self.classifier, extractor, runtime.dataset, runtime.store)

        self.images = runtime.reuse("audit images", [self.classifier, source], create_store)
        if fingerprint := self.images.extractor.fingerprint:
            self.fingerprints["aux"] = fingerprint


class AuditMethod(CueMethod[AuditSettings]):
    """Discovers and tests the cues that the model relies on, or tests a user's region or an earlier audit's cues."""

    declaration = AUDIT

    def check(self, scope: Scope) -> dict[str, str]:
        """Reject an unknown class or finding, and `image` without `box` or the reverse."""
        settings = self.settings
        require_label(self.classifier)
        self._resolve_requested_classes()
        require(
            (settings.box is None) == (scope.photo is None),
            "image and box must be given together, as in image=FILE box=[left,top,right,bottom].",
        )
        if not settings.audit:
            return {}
        self.stored_cues = StoredCues(settings.audit)
        self.finding_ids = list(self.stored_cues.entries)
        if settings.ignore is not None:
            self.finding_ids = resolve_finding_ids(to_name_list(settings.ignore), self.finding_ids)
        return {"audit": compute_file_hash(self.stored_cues.path)}

    def examine(self, scope: Scope) -> Conclusion:
        """Run the audit, and return its files, records and report."""
        report = self.audit(scope)
        findings = report.findings
        repair_sections = [self._build_repair_section(findings, scope)] if findings else []
        illustrated = findings[: scope.pictures]
        table_rows = [_build_table_row(finding, with_figures=finding in illustrated) for finding in findings]
        return Conclusion(
            lead=report.verdict,
            sections=report.build_sections(scope.pictures, repair_sections),
            printed=[*report.build_overview(), *repair_sections],
            metrics=report.compute_metrics(),
            records=self._create_records(report),
            files=report.iterate_files(),
            tables={FINDINGS_TABLE: ([*TABLE_COLUMNS, "picture"], table_rows)},
        )

    def audit(self, scope: Scope) -> AuditReport:
        """Run the audit."""
        self.check(scope)
        limit = scope.limit or DEFAULT_LIMIT
        with torch.inference_mode(False), torch.no_grad(), use_strict_float32():
            auditor = Auditor(self.images, self.predictor, self.settings.seed)
            if self.settings.audit:
                tested = self._test_stored_cues(auditor, limit)
            elif self.settings.box and scope.photo:
                tested = [self._test_region(auditor, scope.photo, self.settings.box, limit)]
            else:
                tested = self._search_cues(auditor, limit)
            report = AuditReport(auditor, tested, limit)
            assert report.verdict  # it is cached, and so computed in float32
        return report

    def _search_cues(self, auditor: Auditor, limit: int) -> list[Finding]:
        auditor.select_images(self._resolve_requested_classes(), limit)
        results = auditor.test_classes()
        names = guess_names([result.cue for result in results], self.settings.names, self.images)
        return [Finding(f"F{rank}", *pair) for rank, pair in enumerate(zip(results, names, strict=True), 1)]

    def _test_region(self, auditor: Auditor, sample: Sample, box: Sequence[float], limit: int) -> Finding:
        target = self._select_region_class(sample, self._resolve_requested_classes())
        auditor.select_images([target], limit, [sample])
        (result,) = auditor.test_cues([auditor.create_region_cue(sample, box, target)])
        return Finding("F1" if result.is_significant else "Suspect", result, suspect=round_box(box))

    def _test_stored_cues(self, auditor: Auditor, limit: int) -> list[Finding]:
        stored = self.stored_cues.load(self.images, self.finding_ids)
        cues = [cue for cue, _ in stored.values()]
        sources = [sample for cue in cues for sample in cue.source_samples]
        auditor.select_images(list(dict.fromkeys(cue.target for cue in cues)), limit, sources)
        results = auditor.test_cues(cues)
        return [Finding(key, result, stored[key].name) for key, result in zip(stored, results, strict=True)]

    def _resolve_requested_classes(self) -> list[int]:
        """Return the indices of `classes`, or else that of `target` if it names a class."""
        names = to_name_list(self.settings.classes)
        if not names and self.settings.target not in TARGET_RULES:
            names = [self.settings.target]
        labels = (resolve_class_name(name, self.classifier.classes, key="classes")[-1] for name in names)
        return list(dict.fromkeys(labels))

    def _select_region_class(self, sample: Sample, requested_classes: Sequence[int]) -> int:
        """Return the class to test the user's region for: the requested one, the true label, or the prediction."""
        require(
            len(requested_classes) < 2,
            f"classes names {len(requested_classes)} classes, but a box is tested for one. Name at most one.",
        )
        require_supported_size(self.classifier, self.dataset, sample)
        true_label = self.get_true_label(sample)
        prediction = int(predict_classes(self.predictor, [sample])[0])
        labels = [label for label in (*requested_classes, true_label, prediction) if label != NO_CLASS]
        require(labels, f"The model outputs NaN on {sample.id}. Name its class in classes.")
        return labels[0]

    def _build_repair_section(self, findings: Sequence[Finding], scope: Scope) -> Section:
        """Build the section in which the user ticks the findings to repair."""
        args = ["cfxlab", "+experiment=repair", f"audit={scope.folder}", *scope.inputs]
        if self.classifier.labels and not any(arg.startswith("model.label=") for arg in args):
            args.append(f"model.label={self.classifier.label}")
        sentences = ["Choose the findings that the model should not rely on. A repair needs labeled images."]
        if reason := get_unrepairable_reason(self.classifier):
            args.append("export=true")
        sentences.append(reason or "Add export=true to get images instead of a model.")
        labels = {
            finding.id: f"{finding.display_class_name}: {finding.title}"
            for finding in findings
            if not get_inseparable_reason(finding.cue)
        }
        if inseparable_ids := [finding.id for finding in findings if finding.id not in labels]:
            sentences.append(f"These can't be edited apart from the object: {', '.join(inseparable_ids)}.")
        return Section("Repair", " ".join(sentences), checklist=Checklist(labels, args, "ignore") if labels else None)

    def _create_records(self, report: AuditReport) -> list[AuditRecord]:
        """Create a record for each image that was set aside to test cues on."""
        edited_predictions: dict[Sample, dict[str, int]] = defaultdict(dict)  # by sample and finding id
        for finding in report.findings:
            for test in (finding.tested.addition, finding.tested.removal):
                for index in test.flipped_indices:
                    edited_predictions[test.trials[index].sample][finding.id] = int(test.predictions[index, 0])

        records = []
        samples = report.auditor.selection.test_samples
        for sample, source in zip(samples, predict_classes(self.predictor, samples).tolist(), strict=True):
            flips = {finding_id: label for finding_id, label in edited_predictions[sample].items() if label != source}
            request = Request(sample, source, next(iter(flips.values()), NO_CLASS))
            record = self.new_record(request, bool(flips), findings=list(flips))
            determiner = "a" if record.status is Status.FLIPPED else "no"
            record.reason = f"{determiner} finding's cue changed its prediction in the tests"
            records.append(record)
        return records


def _build_table_row(finding: Finding, *, with_figures: bool) -> list[Any]:
    """Return the row of `finding` in the W&B table. Its last cell is a strip of the figures, or None."""
    strip = tile_images([[figure.to_display_image() for figure in finding.pictures]]) if with_figures else None
    return [*(finding[column] for column in TABLE_COLUMNS), strip]
