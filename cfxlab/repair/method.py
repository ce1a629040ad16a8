"""The repair as a method: from settings to files and a report."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import nn

from cfxlab.audit.accuracy import Predictions
from cfxlab.audit.cues.base import Cue, create_rng
from cfxlab.audit.findings import format_title
from cfxlab.audit.holdout import Holdout
from cfxlab.audit.method import CueMethod
from cfxlab.audit.repairability import get_inseparable_reason, get_unrepairable_reason
from cfxlab.audit.serialization import NamedCue, StoredCues, resolve_finding_ids
from cfxlab.audit.settings import DEFAULT_LIMIT, to_name_list
from cfxlab.core.conclusion import Conclusion, Scope
from cfxlab.core.reference_index import predict_classes
from cfxlab.data.base import Sample
from cfxlab.data.verified_files import compute_file_hash
from cfxlab.errors import require
from cfxlab.models.classifier import Classifier
from cfxlab.models.trainable import restore_network
from cfxlab.repair.counterbalancing import PairFactory
from cfxlab.repair.declaration import EFFECTS_TABLE, EXPORT_DIRECTORY, REPAIR
from cfxlab.repair.evaluation import RepairEvaluator
from cfxlab.repair.export import PairExporter, select_export_samples
from cfxlab.repair.outputs import require_writable_outputs, round_to_stored_precision, serialize_repaired
from cfxlab.repair.recipes import RecipeSearch
from cfxlab.repair.report import RepairReport
from cfxlab.repair.settings import RepairSettings
from cfxlab.repair.training_set import TrainingSet, require_matching_classes
from cfxlab.report.page import Section, render_sections
from cfxlab.training.prepare import require_label
from cfxlab.utils.devices import use_strict_float32


@dataclass(repr=False)
class Repaired:
    """The result of a repair in Python. A notebook renders its report as HTML.

    Attributes:
        classifier: The repaired model with the original's preprocessing and classes, ready for another audit.
    """

    classifier: Classifier
    conclusion: Conclusion

    @cached_property
    def network(self) -> nn.Module:
        """The fine-tuned copy of the caller's module. It is on the CPU and in eval mode, with its flags and dtypes."""
        return restore_network(self.classifier)

    @property
    def metrics(self) -> dict[str, Any]:
        """The accuracy and the largest effect of a cue, before and after, as in `metrics.json`."""
        return self.conclusion.metrics

    def __repr__(self) -> str:
        return self.conclusion.lead

    def _repr_html_(self) -> str:
        return render_sections([Section("Repair", self.conclusion.lead), *self.conclusion.sections])


class RepairMethod(CueMethod[RepairSettings]):
    """Trains a copy of the model to ignore some of an audit's cues, or exports the training images for that."""

    declaration = REPAIR

    def check(self, scope: Scope) -> dict[str, str]:
        """Read the audit's cues, and reject a model that cannot be trained unless `export` is set."""
        require_label(self.classifier)
        require(scope.photo is None, "A repair takes no image. Name the findings in ignore.")
        if not self.settings.export:
            self._require_repairable()
            require_writable_outputs(self.classifier, scope.folder)
        self.stored_cues = StoredCues(self.settings.audit)
        self.ignored_ids = resolve_finding_ids(to_name_list(self.settings.ignore), list(self.stored_cues.entries))
        return {"audit": compute_file_hash(self.stored_cues.path)}

    @torch.inference_mode(False)
    @torch.no_grad()
    def examine(self, scope: Scope) -> Conclusion:
        """Return the repaired model's files, or the exported images, and the report."""
        if self.settings.export:
            return self._export(self.stored_cues.load(self.images, self.ignored_ids), scope)
        cues = self.stored_cues.load(self.images, list(self.stored_cues.entries))
        classifier, conclusion = self.repair(cues, self.ignored_ids, scope)
        model_files = serialize_repaired(classifier)
        conclusion.files = [*model_files.items(), *conclusion.files]
        conclusion.lead += f" The repaired model is {scope.folder / next(iter(model_files))}."
        return conclusion

    @torch.inference_mode(False)
    @torch.no_grad()
    def repair(
        self, cues: Mapping[str, NamedCue], ignored_ids: Collection[str], scope: Scope
    ) -> tuple[Classifier, Conclusion]:
        """Train a copy of the classifier, and evaluate it.

        Args:
            cues: The cues of all findings, by id. A repair can strengthen one that it doesn't train against.
            ignored_ids: The findings that the model should ignore.
            scope: The run's options, whose `limit` bounds the number of test images in which cues are searched.

        Returns:
            The repaired classifier, and the report that compares it with the original.
        """
        settings = self.settings
        classes = self.classifier.classes
        self._require_repairable()
        ignored_cues = _require_separable({key: cues[key] for key in ignored_ids})
        holdout = Holdout.from_dataset(self.dataset, self.classifier, self.runtime.cache)
        training_set = TrainingSet.select(self.dataset, classes, holdout, ignored_cues)
        all_cues = {key: cue for key, (cue, _) in cues.items()}
        with use_strict_float32():
            limit = scope.limit or DEFAULT_LIMIT
            evaluator = RepairEvaluator(self.images, holdout, all_cues, ignored_ids, limit=limit, seed=settings.seed)
            checked_samples = [*holdout.samples, *training_set.validation_samples]
            predictions = Predictions.from_samples(
                checked_samples, self.get_true_label, lambda samples: predict_classes(self.predictor, samples)
            )
            require_matching_classes(predictions, classes)
            pairs = PairFactory(self.images, ignored_cues, training_set.labels, training_set.train_samples)

        search = RecipeSearch(pairs, training_set, self.runtime, settings.train, settings.seed)
        repaired = search.run()
        classifier = round_to_stored_precision(repaired.classifier)
        with use_strict_float32():
            before = evaluator.evaluate(self.classifier, self.predictor)
            after = evaluator.evaluate(classifier)
        titles = {key: format_title(*named_cue) for key, named_cue in cues.items()}
        report = RepairReport(evaluator, search, repaired, titles, before, after)
        tables = report.build_tables()
        return classifier, Conclusion(
            lead=report.format_summary(),
            sections=[*tables.values(), *report.build_figure_sections()],
            printed=[tables[EFFECTS_TABLE]],
            metrics=report.compute_metrics(),
            files=list(report.iterate_files()),
            tables={name: (section.header, section.rows) for name, section in tables.items()},
        )

    def _export(self, cues: Mapping[str, NamedCue], scope: Scope) -> Conclusion:
        exported_samples = select_export_samples(self.dataset, self.classifier)
        labels = {sample: self.get_true_label(sample) for sample in exported_samples}
        pairs = PairFactory(self.images, _require_separable(cues), labels, exported_samples, with_overlays=False)

        def create_pairs(samples: Sequence[Sample]) -> Iterator[tuple[Image.Image, Image.Image]]:
            for sample in samples:  # one at a time, since whole images differ in size
                rng = create_rng(sample.id, "export", self.settings.seed)
                without_cue, with_cue = pairs.create_pairs(self.images.load_uncropped(sample), rng)
                yield without_cue.to_pil()[0], with_cue.to_pil()[0]

        summary = (
            f"{scope.folder / EXPORT_DIRECTORY} contains {2 * len(exported_samples):,} images: each training image "
            "with a cue and without it. Train on these instead of the originals."
        )
        return Conclusion(
            lead=summary, files=PairExporter(self.dataset, self.classifier, exported_samples, create_pairs)
        )

    def _require_repairable(self) -> None:
        reason = get_unrepairable_reason(self.classifier)
        require(not reason, f"{reason} Add export=true to get the edited images, and train on them yourself.")


def _require_separable(cues: Mapping[str, NamedCue]) -> list[Cue]:
    """Return the cues, or raise a `UserError` for one that can't be edited apart from the object."""
    for finding_id, (cue, _) in cues.items():
        reason = get_inseparable_reason(cue)
        require(not reason, f"{finding_id} can't be edited apart from the object, so a repair would do harm. {reason}")
    return [cue for cue, _ in cues.values()]
