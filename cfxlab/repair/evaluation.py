"""Measure a model and its repaired copy on held-out images: recall by class, and the effect of every finding's cue."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from cfxlab.audit.accuracy import Predictions
from cfxlab.audit.cues.base import Cue
from cfxlab.audit.evidence import Count, Evidence
from cfxlab.audit.holdout import Holdout
from cfxlab.audit.images import ImageStore
from cfxlab.audit.significance import ADDED, REMOVED, Effect, PairedTest, Trial
from cfxlab.audit.trials import MIN_DONOR_COUNT, plan_additions, plan_removals, select_cue_free
from cfxlab.core.reference_index import get_top_classes
from cfxlab.data.ordering import interleave_classes
from cfxlab.errors import require
from cfxlab.inference.optimize import optimize_classifier
from cfxlab.inference.predictor import Predictor
from cfxlab.inference.search_network import SearchNetwork
from cfxlab.models.classifier import Classifier
from cfxlab.models.labels import NO_CLASS, create_true_label_getter
from cfxlab.utils.console import track_progress

ADDED_IN_BOXES = "added_in_boxes"
RECALL_GAP = "recall_gap"
FALSE_POSITIVE_GAP = "false_positive_gap"

SEARCHED_FRACTION = 0.7  # of `limit`; an audit with that limit has described about as many held-out images
MIN_TARGET_IMAGE_COUNT = 40  # test images of a cue's class that are searched even if `limit` would allow fewer
MAX_TRIAL_COUNT = 48  # for each test of an ignored cue
OTHER_TRIAL_COUNT = 16  # for the addition of any other cue
MIN_SUBSET_SIZE = 15  # unedited images with a cue, and without it, for their difference to count


class Measurement(NamedTuple):
    """The effect of a cue by one method, and the number of images that it rests on."""

    effect: Effect
    image_count: int


@dataclass(frozen=True)
class Evaluation:
    """One model's results.

    Attributes:
        logits: [n, classes] on the host, for the whole test split.
        predictions: Those on the held-out images.
        tests: By finding id and method: `ADDED`, `REMOVED` or `ADDED_IN_BOXES`.
        effects: By finding id and method: those, `RECALL_GAP` or `FALSE_POSITIVE_GAP`.
    """

    logits: Tensor
    predictions: Predictions
    tests: dict[str, dict[str, PairedTest]]
    effects: dict[str, dict[str, Measurement]]

    def get_largest_effect(self, finding_ids: Collection[str]) -> tuple[str, str, Effect]:
        """Return the finding, the method and the effect that is largest in magnitude among `finding_ids`."""
        rows = [(key, method, row.effect) for key in finding_ids for method, row in self.effects[key].items()]
        return max(rows, key=lambda row: abs(row[2].value))


class RepairEvaluator:
    """Tests models on the same held-out images, with the same edits, whose donors are held out too where possible.

    Args:
        images: The store of the dataset's images. Its classifier is the original model.
        holdout: The held-out images.
        cues: The cues of all findings, by id.
        ignored_ids: The findings that the repair trains against.
        limit: The approximate number of images in which cues are searched.
        seed: The seed of their order.
    """

    def __init__(
        self,
        images: ImageStore,
        holdout: Holdout,
        cues: Mapping[str, Cue],
        ignored_ids: Collection[str],
        *,
        limit: int,
        seed: int,
    ) -> None:
        self.images = images
        self.holdout = holdout
        self.cues = cues
        self.ignored_ids = ignored_ids
        self.get_true_label = create_true_label_getter(images.classifier.classes, images.dataset)
        self.test_samples = images.dataset.split("test")
        held_out = set(holdout.samples)
        ordered = [
            sample
            for sample in holdout.select_independent(interleave_classes(images.dataset.samples, seed))
            if sample in held_out and self.get_true_label(sample) != NO_CLASS
        ]
        samples_by_class = defaultdict(list)
        for sample in ordered:
            samples_by_class[self.get_true_label(sample)].append(sample)
        require(
            not holdout.is_leaked,
            "Every test image has a copy or its group in the training split, so a repair can't be measured. Add "
            "distinct test images.",
        )
        require(
            len(samples_by_class) > 1,
            "A repair needs labeled test images of at least two of the model's classes, but found "
            f"{len(samples_by_class)}. Add some, or raise dataset.test_share.",
        )
        own_samples = (
            sample for cue in cues.values() for sample in samples_by_class[cue.target][:MIN_TARGET_IMAGE_COUNT]
        )
        self.searched_samples = list(dict.fromkeys([*ordered[: round(SEARCHED_FRACTION * limit)], *own_samples]))
        images.compute_features(self.searched_samples)
        self.has_cue = {
            key: dict(zip(self.searched_samples, cue.detect(self.searched_samples).tolist(), strict=True))
            for key, cue in cues.items()
        }
        self._plans = {key: self._plan_tests(key) for key in cues}

    def evaluate(self, classifier: Classifier, cached_logits: Predictor | None = None) -> Evaluation:
        """Test `classifier` in float32. `cached_logits` are its logits, if it has been prepared."""
        images = self.images
        probe = images.load(self.searched_samples[:2]).pixels
        network = SearchNetwork(optimize_classifier(classifier, probe, half=False), images.device, images.size)
        if cached_logits:
            logits = cached_logits.predict_on_host(self.test_samples)
        else:
            batches = images.iterate_batches(self.test_samples)
            progress = track_progress("Classifying", batches, -(-len(self.test_samples) // images.batch_size))
            logits = torch.cat([network.compute_logits(batch.pixels) for batch in progress]).cpu()
        predicted = dict(zip(self.test_samples, get_top_classes(logits).tolist(), strict=True))
        predictions = Predictions.from_samples(
            self.holdout.samples, self.get_true_label, lambda samples: np.array([predicted[item] for item in samples])
        )

        tests = {
            key: {
                method: test.run(trials, network.compute_logits) for method, (test, trials) in plans.items() if trials
            }
            for key, plans in track_progress("Testing cues", self._plans.items(), len(self._plans))
        }
        unedited = predictions.restrict_to(self.searched_samples)
        effects = {
            key: {method: Measurement(test.effect, len(test.trials)) for method, test in tests[key].items()}
            | self._measure_gaps(key, unedited)
            for key in self.cues
        }
        return Evaluation(logits, predictions, tests, effects)

    def _plan_tests(self, finding_id: str) -> dict[str, tuple[PairedTest, Sequence[Trial]]]:
        cue = self.cues[finding_id]
        has_cue = self.has_cue[finding_id]
        containing = [sample for sample in has_cue if has_cue[sample] and self.get_true_label(sample) == cue.target]
        negatives = select_cue_free(cue, [sample for sample in has_cue if self.get_true_label(sample) != cue.target])
        has_donors = len(containing) >= MIN_DONOR_COUNT and len(cue.examples) > 1
        is_ignored = finding_id in self.ignored_ids
        count = MAX_TRIAL_COUNT if is_ignored else OTHER_TRIAL_COUNT
        additions = plan_additions(containing if has_donors else cue.examples, negatives, count)
        plans = {ADDED: (PairedTest(cue, ADDED), additions)}
        if is_ignored and len(containing) > 1:
            plans[REMOVED] = PairedTest(cue, REMOVED), plan_removals(containing, negatives, count)
        if is_ignored and cue.has_region:
            plans[ADDED_IN_BOXES] = PairedTest(replace(cue, uses_boxes=True), ADDED), additions
        return dict(plans)

    def _measure_gaps(self, finding_id: str, unedited: Predictions) -> dict[str, Measurement]:
        """Compare the rate of the cue's class on unedited images with and without the cue."""
        has_cue = np.array([self.has_cue[finding_id][sample] for sample in unedited.samples])
        evidence = Evidence.from_predictions(self.cues[finding_id].target, has_cue, unedited.labels, unedited.predicted)
        comparisons = {
            RECALL_GAP: (evidence.recall_with_cue, evidence.recall_without_cue),
            FALSE_POSITIVE_GAP: (evidence.false_positives_with_cue, evidence.false_positives_without_cue),
        }
        return {
            method: Measurement(compute_rate_difference(first, second), first.total + second.total)
            for method, (first, second) in comparisons.items()
            if min(first.total, second.total) >= MIN_SUBSET_SIZE
        }


def compute_rate_difference(first: Count, second: Count) -> Effect:
    """Return the rate of `first` minus that of the independent `second`, with Newcombe's 95% interval."""
    rates = np.array([count.predicted / count.total for count in (first, second)])
    intervals = np.array([stats.binomtest(*count).proportion_ci(method="wilson") for count in (first, second)])
    below, above = np.abs(intervals - rates[:, None]).T
    difference = float(rates[0] - rates[1])
    return Effect(
        difference, difference - float(np.hypot(below[0], above[1])), difference + float(np.hypot(above[0], below[1]))
    )
