"""The summary, the tables, the metrics and the files that compare a repaired model with the original."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from cfxlab.audit.findings import format_effect
from cfxlab.audit.serialization import compute_cue_hash
from cfxlab.audit.significance import ADDED, REMOVED, Effect, edit_images
from cfxlab.audit.visualization import create_figure, get_prediction_names
from cfxlab.core.metrics import compute_paired_difference
from cfxlab.core.reference_index import get_top_classes
from cfxlab.repair.declaration import EFFECTS_TABLE, REPAIR_FILE
from cfxlab.repair.evaluation import ADDED_IN_BOXES, FALSE_POSITIVE_GAP, RECALL_GAP, Evaluation, RepairEvaluator
from cfxlab.repair.recipes import Candidate, RecipeSearch
from cfxlab.repair.settings import LAST_LAYER
from cfxlab.report.card import Picture
from cfxlab.report.page import Section
from cfxlab.report.predictions import PREDICTIONS_FILE, serialize_predictions

METHOD_TITLES = {
    ADDED: "added to other classes",
    REMOVED: "removed from its class",
    ADDED_IN_BOXES: "added in boxes, unlike in training",
    RECALL_GAP: "unedited images of its class",
    FALSE_POSITIVE_GAP: "unedited images of other classes",
}
MAX_FIGURE_COUNT = 4  # per cue
MAX_ROW_COUNT = 30
MAX_LISTED_CLASSES = 5
MAX_UNREMARKED_DROP = 0.03  # in accuracy


@dataclass(eq=False)
class RepairReport:
    """Compares the evaluations `before` and `after` a repair.

    Attributes:
        evaluator: The evaluator that made both.
        search: The finished search for a recipe.
        repaired: Its result.
        titles: The description of each finding's cue, by id.
    """

    evaluator: RepairEvaluator
    search: RecipeSearch
    repaired: Candidate
    titles: Mapping[str, str]
    before: Evaluation
    after: Evaluation

    def __post_init__(self) -> None:
        self.classes = self.evaluator.images.classifier.classes
        self.names = get_prediction_names(self.evaluator.images.classifier)
        changes = {label: self._compute_recall_change(label) for label in self.before.predictions.by_class}
        self.recall_changes = dict(sorted(changes.items(), key=lambda item: item[1].value))

    def compute_metrics(self) -> dict[str, Any]:
        """Return the accuracy, the worst recall and the largest effects, before and after."""
        metrics: dict[str, Any] = {"steps": self.repaired.step_count}
        estimates = {"worst_recall_change": next(iter(self.recall_changes.values()))}
        for suffix, result in (("_before", self.before), ("", self.after)):
            estimates[f"accuracy{suffix}"] = result.predictions.accuracy
            estimates[f"worst_class_recall{suffix}"] = next(iter(result.predictions.by_class.values())).accuracy
            estimates[f"effect{suffix}"] = _to_magnitude(result.get_largest_effect(self.evaluator.ignored_ids)[2])
            estimates[f"largest_effect{suffix}"] = _to_magnitude(result.get_largest_effect(self.evaluator.cues)[2])
        for name, estimate in estimates.items():
            metrics |= zip((name, f"{name}_low", f"{name}_high"), estimate, strict=True)
        return metrics

    def format_summary(self) -> str:
        """Return the headline: the accuracy, the worst change in recall, the largest effects, and what went amiss."""
        evaluator = self.evaluator
        before = self.before.predictions
        after = self.after.predictions
        label, change = next(iter(self.recall_changes.items()))
        action = "Refitting the last layer" if self.repaired.recipe == LAST_LAYER else "Fine-tuning"
        sentences = [
            f"{action} took the accuracy on {len(after):,} test images from {before.accuracy.value:.1%} to "
            f"{after.accuracy.value:.1%}.",
            f"The worst change in a class's recall is that of {self.names[label]}, from "
            f"{before.by_class[label].accuracy.value:.0%} to {after.by_class[label].accuracy.value:.0%}: "
            f"{format_effect(change)}.",
            self._describe_largest_effect("an ignored cue", list(evaluator.ignored_ids)),
        ]
        if other_ids := [key for key in evaluator.cues if key not in evaluator.ignored_ids]:
            sentences.append(self._describe_largest_effect("any other finding", other_ids))
        if after.accuracy.value < before.accuracy.value - MAX_UNREMARKED_DROP:
            sentences.append(
                "The accuracy fell. If the test images contain the shortcut too, its first value is inflated."
            )
        if whole_image_ids := [key for key in evaluator.ignored_ids if not evaluator.cues[key].has_region]:
            sentences.append(
                f"A filter can't restore what {', '.join(whole_image_ids)} destroyed, so the model may still do worse "
                "on unaffected images than one that was trained on them."
            )
        tolerance = self.search.training.tolerance
        if (effect := self.repaired.validation.effect) > tolerance:
            sentences.append(
                f"The repair missed train.tolerance={tolerance:g}: an effect of {100 * effect:.0f} points remains on "
                "its validation images."
            )
        return " ".join([*sentences, *self.search.notes, *self._describe_coverage()])

    def build_tables(self) -> dict[str, Section]:
        """Build the report's sections, by the names of their tables in W&B."""
        effect_rows = [
            [
                key + " (ignored)" * (key in self.evaluator.ignored_ids),
                self.names[cue.target],
                METHOD_TITLES[method],
                before.image_count,
                format_effect(before.effect),
                format_effect(self.after.effects[key][method].effect),
            ]
            for key, cue in self.evaluator.cues.items()
            for method, before in self.before.effects[key].items()
        ]
        recall_rows = [
            [
                self.names[label],
                len(self.before.predictions.by_class[label]),
                *(f"{result.predictions.by_class[label].accuracy.value:.0%}" for result in (self.before, self.after)),
                format_effect(change),
            ]
            for label, change in list(self.recall_changes.items())[:MAX_ROW_COUNT]
        ]
        validation_rows = [
            [name, *(f"{value:.0%}" for value in (row.accuracy, row.edited_accuracy, row.worst_accuracy, row.effect))]
            for name, row in self.search.history
        ]
        return {
            EFFECTS_TABLE: Section(
                "Effects", "", ("Id", "Class", "Measured on", "Images", "Before", "After"), effect_rows
            ),
            "recall_table": Section(
                "Recall, the worst change first", "", ("Class", "Images", "Before", "After", "Change"), recall_rows
            ),
            "validation_table": Section(
                "Candidates",
                "Their accuracy on validation images from the training split, by which the repair chose among them.",
                ("Model", "Unedited", "Edited", "Worst edited subset", "Largest effect"),
                validation_rows,
            ),
        }

    def build_figure_sections(self) -> list[Section]:
        """Build a section for each ignored cue, with images that it flipped before the repair."""
        return [
            Section(f"{key} · {self.titles[key]}", pictures=self._render_figures(key))
            for key in self.evaluator.ignored_ids
        ]

    def iterate_files(self) -> Iterator[tuple[str, bytes]]:
        """Yield the names and the contents of `PREDICTIONS_FILE` and `REPAIR_FILE`."""
        evaluator = self.evaluator
        samples = evaluator.test_samples
        counted = set(self.after.predictions.samples)
        previous_names = [[*self.classes, ""][label] for label in get_top_classes(self.before.logits).tolist()]
        yield (
            PREDICTIONS_FILE,
            serialize_predictions(
                evaluator.images.dataset,
                samples,
                self.classes,
                list(map(evaluator.get_true_label, samples)),
                self.after.logits,
                is_counted=[sample in counted for sample in samples],
                cues=[[key for key, has_cue in evaluator.has_cue.items() if has_cue.get(sample)] for sample in samples],
                extra_columns={"prediction_before": previous_names},
            ),
        )
        content = {
            "format": 1,
            "recipe": self.repaired.recipe,
            "candidates": [{"name": name} | asdict(result) for name, result in self.search.history],
            "absent_classes": [self.classes[label] for label in self.search.training_set.absent_classes],
            "cues": [
                self._create_cue_record(key)
                for key in sorted(evaluator.cues, key=lambda key: key not in evaluator.ignored_ids)
            ],
        }
        yield REPAIR_FILE, (json.dumps(content, indent=2) + "\n").encode()

    def _compute_recall_change(self, label: int) -> Effect:
        before, after = (result.predictions.by_class[label] for result in (self.before, self.after))
        old, new = (np.c_[subset.is_correct, np.ones(len(subset))] for subset in (before, after))
        return Effect(*map(float, compute_paired_difference(old, new, groups=before.groups) or (0, -1, 1)))

    def _describe_largest_effect(self, subject: str, finding_ids: list[str]) -> str:
        (old_id, _, old), (key, method, new) = (
            result.get_largest_effect(finding_ids) for result in (self.before, self.after)
        )
        location = ", which lies on the object" * bool(self.evaluator.cues[key].on_object)
        return (
            f"The largest effect of {subject} was {format_effect(old)}, for {old_id}. It is now {format_effect(new)}, "
            f"for {key}{location} ({METHOD_TITLES[method]})."
        )

    def _describe_coverage(self) -> Iterator[str]:
        if omitted_count := len(self.evaluator.test_samples) - len(self.evaluator.holdout.samples):
            yield f"{omitted_count:,} test images were left out, as copies or as members of a training group."
        if absent := self.search.training_set.absent_classes:
            listed = ", ".join(self.names[label] for label in absent[:MAX_LISTED_CLASSES]) + ", …" * (
                len(absent) > MAX_LISTED_CLASSES
            )
            yield (
                f"{len(absent):,} of the model's {len(self.classes):,} classes have no training images ({listed}). "
                "The repair holds their logits near the original's; check them on your own images."
            )

    def _create_cue_record(self, finding_id: str) -> dict[str, Any]:
        cue = self.evaluator.cues[finding_id]
        stages = {"before": self.before, "after": self.after}
        record = {
            "id": finding_id,
            "class": self.classes[cue.target],
            "cue_hash": compute_cue_hash(cue),
            "ignored": finding_id in self.evaluator.ignored_ids,
        }
        for stage, result in stages.items():
            effects = {method: row.effect for method, row in result.effects[finding_id].items()}
            record[stage] = dict.fromkeys(METHOD_TITLES) | effects
        return record | {"classes": self._create_class_records(finding_id, stages)}

    def _create_class_records(self, finding_id: str, stages: Mapping[str, Evaluation]) -> list[dict[str, Any]]:
        """Return the accuracy of each edited class, unedited and with and without the cue. Its own class is first."""
        target = self.evaluator.cues[finding_id].target
        records: dict[int, dict[str, Any]] = {}
        for stage, result in stages.items():
            for direction in (REMOVED, ADDED):
                if not (test := result.tests[finding_id].get(direction)):
                    continue
                labels = np.array([self.evaluator.get_true_label(trial.sample) for trial in test.trials])
                conditions = ("with_cue", "without_cue")[:: 1 if direction == ADDED else -1]
                for label in np.unique(labels).tolist():
                    subset = result.predictions.by_class[label]
                    record = records.setdefault(label, {"class": self.classes[label], "photos": len(subset)})
                    accuracies = (test.predictions[labels == label] == label).mean(0).tolist()
                    for name, accuracy in zip(
                        ("as_they_are", *conditions), (subset.accuracy.value, *accuracies), strict=True
                    ):
                        record.setdefault(name, {})[stage] = accuracy
        return [records[label] for label in sorted(records, key=lambda label: (label != target, label))]

    def _render_figures(self, finding_id: str) -> list[Picture]:
        before = self.before.tests[finding_id][ADDED]
        after = self.after.tests[finding_id][ADDED]
        figures = []
        for index in before.flipped_indices[:MAX_FIGURE_COUNT]:
            trial = before.trials[index]
            caption = (
                f"Cue added. Label: {self.names[self.evaluator.get_true_label(trial.sample)]}. Prediction before the "
                f"repair: {self.names[before.predictions[index, 0]]}. After: {self.names[after.predictions[index, 0]]}."
            )
            figures.append(create_figure(caption, edit_images(before.cue, ADDED, [trial])[0].to_pil()[0]))
        return figures


def _to_magnitude(effect: Effect) -> Effect:
    return effect if effect.value >= 0 else Effect(-effect.value, -effect.high, -effect.low)
