"""Run an audit: select images, discover candidate cues, and test them on other images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch import Tensor

from cfxlab.audit.accuracy import Predictions
from cfxlab.audit.cues.base import Cue
from cfxlab.audit.cues.user_region import create_user_cue
from cfxlab.audit.cues.whole_image import WholeImageCue
from cfxlab.audit.discovery import discover_cues
from cfxlab.audit.evidence import Evidence, compute_prevalence
from cfxlab.audit.holdout import Holdout
from cfxlab.audit.images import ImageStore
from cfxlab.audit.object_masks import check_object_masks
from cfxlab.audit.receptive_field import find_visible_cells
from cfxlab.audit.selection import Selection, select_classes
from cfxlab.audit.significance import ADDED, REMOVED, PairedTest, Trial, check_significance, compute_log_odds
from cfxlab.audit.trials import (
    MIN_DONOR_COUNT,
    get_addition_count,
    plan_additions,
    plan_removals,
    select_cue_free,
    select_donors,
)
from cfxlab.core.reference_index import predict_classes
from cfxlab.data.base import Sample
from cfxlab.data.ordering import interleave_classes
from cfxlab.errors import require
from cfxlab.inference.optimize import optimize_classifier
from cfxlab.inference.predictor import Predictor
from cfxlab.inference.search_network import SearchNetwork
from cfxlab.models.labels import create_true_label_getter
from cfxlab.utils.console import track_progress

PROBE_IMAGE_COUNT = 8
PILOT_COUNT = 4  # additions after which the test of a cue without effect is stopped
MIN_RELATIVE_GAIN = 0.05  # as a fraction of the gap in log-odds between a class's images and the negatives
MIN_GAIN_RANGE = (0.1, 0.5)  # in log-odds
MAX_TESTED_COUNT = 6  # cues of a class whose test is finished
MAX_TESTED_PART_COUNT = 2  # of those, the cues on the object
CONTEXT_WEIGHT = 3  # of a context cue's gain in the choice of those, since the object's is always larger
MIN_PATCH_GAIN_RATIO = 0.6  # of a large cue's gain, at which a small one counts as its confounder
MIN_FILTER_GAIN_RATIO = 0.3  # the same for a whole-image cue, whose filter only approximates it
REMOVAL_FRACTION = 0.25  # of the number of additions
ERROR_FRACTION = 0.1  # of `limit`: further misclassified images in which the cues are searched


@dataclass(frozen=True)
class CueTestResult:
    """A cue, its two tests, and what unedited images show."""

    addition: PairedTest  # defines the cue's effect
    removal: PairedTest
    is_significant: bool
    has_cue: Mapping[Sample, bool]  # for each image in which the audit searched for cues
    prevalence: dict[int, float]  # by class, among the test samples
    evidence: Evidence
    misled: list[Sample]  # images of other classes that contain the cue, and are predicted as its class

    @property
    def cue(self) -> Cue:
        """The tested cue."""
        return self.addition.cue


class Auditor:
    """Audits one classifier on one dataset. Call `select_images`, and then one of the `test_` methods.

    Args:
        images: The store of the dataset's images, with the classifier.
        logits: The classifier's cached logits.
        seed: The seed of the sample order.

    Attributes:
        tested_count: The number of candidate cues so far.
        has_valid_masks: Whether the object masks hold on each class in which cues were searched.
    """

    selection: Selection

    def __init__(self, images: ImageStore, logits: Predictor, seed: int) -> None:
        self.images = images
        self.logits = logits
        self.seed = seed
        self.dataset = images.dataset
        self.classifier = images.classifier
        self.get_true_label = create_true_label_getter(self.classifier.classes, self.dataset)
        self.holdout = Holdout.from_dataset(self.dataset, self.classifier, images.store.cache)
        self.tested_count = 0
        self.has_valid_masks: dict[int, bool] = {}

    def select_images(self, classes: Sequence[int], limit: int, excluded_samples: Sequence[Sample] = ()) -> None:
        """Select about `limit` images of `classes`, or of the most confused ones, and measure the accuracy.

        No cue is tested on `excluded_samples`.
        """
        self.selection = select_classes(
            self.dataset,
            self.holdout,
            self.classifier.classes,
            self.logits.predict_on_host,
            requested_classes=classes,
            excluded_samples=excluded_samples,
            limit=limit,
            seed=self.seed,
        )
        discovery_samples = set(self.selection.discovery_samples)
        self.held_out = self.classify([sample for sample in self.holdout.samples if sample not in discovery_samples])
        errors = self.held_out.errors
        is_audited = np.isin(errors.predicted, list(self.selection.positives))
        misclassified = interleave_classes(errors.select(is_audited).samples, self.seed)[: int(ERROR_FRACTION * limit)]
        self.searched_samples = list(dict.fromkeys([*self.selection.test_samples, *misclassified]))
        self.images.compute_features([*self.selection.discovery_samples, *self.searched_samples])

    def classify(self, samples: Sequence[Sample]) -> Predictions:
        """Return the model's predictions on the labeled `samples`."""
        return Predictions.from_samples(samples, self.get_true_label, lambda batch: predict_classes(self.logits, batch))

    def test_classes(self) -> list[CueTestResult]:
        """Discover and test the cues of each selected class. Return the significant ones, in the order of a report."""
        targets = self.selection.positives
        progress = track_progress("Finding and testing cues", targets, len(targets))
        additions = [addition for target in progress for addition in self._test_class(target)]
        is_significant = check_significance(additions, self.tested_count - len(additions))
        significant = [
            addition
            for addition, passes in zip(additions, is_significant, strict=True)
            if passes and self._is_substantial(addition)
        ]
        significant.sort(key=lambda addition: (self._get_priority(addition.cue), -addition.logit_effect.value))
        remaining = track_progress("Removing cues", significant, len(significant))
        return [self._complete_test(addition, is_significant=True) for addition in remaining]

    def test_cues(self, cues: Sequence[Cue]) -> list[CueTestResult]:
        """Test `cues` that were discovered earlier, and return a result for each."""
        self.tested_count = len(cues)
        additions = [
            PairedTest(cue, ADDED).run(self._plan_additions(cue, use_examples=True), self.compute_logits)
            for cue in track_progress("Testing cues", cues, len(cues))
        ]
        return [
            self._complete_test(addition, is_significant=passes and self._is_substantial(addition))
            for addition, passes in zip(additions, check_significance(additions), strict=True)
        ]

    def create_region_cue(self, sample: Sample, box: Sequence[float], target: int) -> Cue:
        """Create the cue of the class `target` that consists of `box` in the pixels of `sample`."""
        negatives = self.selection.negatives[target].discovery_samples
        return create_user_cue(self.images, target, sample, box, negatives, has_valid_masks=self._check_masks(target))

    def compute_logits(self, crops: Tensor) -> Tensor:
        """Return the classifier's float32 logits [n, classes] on `crops` [n, 3, h, w]."""
        return self._network.compute_logits(crops)

    @cached_property
    def _network(self) -> SearchNetwork:
        probe = self.images.load(self.selection.test_samples[:2]).pixels
        network = optimize_classifier(self.classifier, probe, half=False)
        return SearchNetwork(network, self.images.device, self.images.size)

    @cached_property
    def _visible_cells(self) -> Tensor | None:
        samples = interleave_classes(self.selection.discovery_samples, self.seed)[:PROBE_IMAGE_COUNT]
        return find_visible_cells(self._network, self.images.load(samples))

    def _get_priority(self, cue: Cue) -> int:
        """Return 0 for context, 1 where the masks can't tell, and 2 for the object.

        A whole-image cue, or a patch that lies on and off a known object, is no part of the object either.
        """
        if cue.on_object is None:
            return int(not (cue.is_carried_along and self.has_valid_masks[cue.target]))
        return 2 * cue.on_object

    def _check_masks(self, target: int) -> bool:
        samples = self.selection.positives[target].discovery_samples
        self.has_valid_masks[target] = check_object_masks(self.images, samples)
        return self.has_valid_masks[target]

    def _test_class(self, target: int) -> list[PairedTest]:
        """Try each candidate cue of `target` on a few images, and finish the tests of those that show an effect."""
        cues = discover_cues(
            self.images,
            target,
            self.selection.positives[target].discovery_samples,
            self.selection.negatives[target].discovery_samples,
            has_valid_masks=self._check_masks(target),
            visible_cells=self._visible_cells,
        )
        # A whole-image cue is fitted to the discovery images, so it can seem typical of them by chance.
        test_samples = self.selection.positives[target].test_samples, self.selection.negatives[target].test_samples
        cues = [cue for cue in cues if not isinstance(cue, WholeImageCue) or cue.is_typical(*test_samples)]
        plans = {cue: plan for cue in cues if (plan := self._plan_additions(cue))}
        self.tested_count += len(plans)

        def run_pilot(cue: Cue, plan: Sequence[Trial]) -> PairedTest:
            return PairedTest(cue, ADDED).run(plan[:PILOT_COUNT], self.compute_logits)

        min_gain = self._compute_min_gain(target)
        pilots = {cue: run_pilot(cue, plan) for cue, plan in plans.items()}
        gains = {cue: pilot.gains.mean() for cue, pilot in pilots.items() if _is_promising(pilot, min_gain)}
        for cue in gains:
            if confounders := _select_confounders(cue, gains):
                pilots[cue] = run_pilot(replace(cue, confounders=confounders), plans[cue])

        promising = [cue for cue in gains if _is_promising(pilots[cue], min_gain)]
        ranked = sorted(
            promising, key=lambda cue: -pilots[cue].gains.mean() * (CONTEXT_WEIGHT if cue.on_object is False else 1)
        )
        parts = [cue for cue in ranked if cue.on_object][:MAX_TESTED_PART_COUNT]
        others = [cue for cue in ranked if not cue.on_object][: MAX_TESTED_COUNT - len(parts)]
        return [pilots[cue].run(plans[cue][PILOT_COUNT:], self.compute_logits) for cue in (*others, *parts)]

    def _plan_additions(self, cue: Cue, *, use_examples: bool = False) -> list[Trial]:
        """Return no trials if too few test samples contain `cue`, unless `use_examples` lets its examples be donors."""
        positives = self.selection.positives[cue.target].test_samples
        negatives = self.selection.negatives[cue.target].test_samples
        require(len(negatives) > 1, "The other classes have no images left to test a cue on. Add distinct images.")
        is_user_region = len(cue.examples) == 1
        donors = [] if is_user_region else select_donors(cue, positives, self._certainly_held_out)
        if len(donors) < MIN_DONOR_COUNT:
            donors = list(cue.examples) if use_examples else []
        return plan_additions(donors, select_cue_free(cue, negatives), get_addition_count(cue, len(positives)))

    @cached_property
    def _certainly_held_out(self) -> set[Sample]:
        return set() if self.holdout.caveat else set(self.holdout.samples)

    def _compute_min_gain(self, target: int) -> float:
        """Return the smallest gain in log-odds that matters for `target`."""
        positive_median, negative_median = (
            np.median(compute_log_odds(self.logits.predict_on_host(splits[target].test_samples), target))
            for splits in (self.selection.positives, self.selection.negatives)
        )
        return float(np.clip(MIN_RELATIVE_GAIN * (positive_median - negative_median), *MIN_GAIN_RANGE))

    def _is_substantial(self, addition: PairedTest) -> bool:
        """Return whether the gain matters, and is typical: a few faulty masks must not make a finding."""
        min_gain = self._compute_min_gain(addition.cue.target)
        return bool(addition.gains.mean() >= min_gain and np.median(addition.gains) >= min_gain / 2)

    def _complete_test(self, addition: PairedTest, *, is_significant: bool) -> CueTestResult:
        """Detect the cue in unedited images, and remove it from those of its own class that contain it."""
        cue = addition.cue
        selection = self.selection
        has_cue = dict(zip(self.searched_samples, cue.detect(self.searched_samples).tolist(), strict=True))
        containing = [sample for sample in selection.positives[cue.target].test_samples if has_cue[sample]]
        removal_count = round(REMOVAL_FRACTION * len(addition.trials))
        trials = plan_removals(containing, [trial.sample for trial in addition.trials], removal_count)
        removal = PairedTest(cue, REMOVED).run(trials if len(containing) > 1 else [], self.compute_logits)

        # The further errors are no random sample, so they enter no rate.
        unedited = self.held_out.restrict_to(selection.test_samples)
        is_present = np.array([has_cue[sample] for sample in unedited.samples], bool)
        errors = self.held_out.errors.restrict_to(self.searched_samples)
        return CueTestResult(
            addition,
            removal,
            is_significant,
            has_cue,
            compute_prevalence({sample: has_cue[sample] for sample in selection.test_samples}, selection.labels, cue),
            Evidence.from_predictions(cue.target, is_present, unedited.labels, unedited.predicted),
            [sample for sample in errors.select(errors.predicted == cue.target).samples if has_cue[sample]],
        )


def _is_promising(pilot: PairedTest, min_gain: float) -> bool:
    """Return whether the first trials show some gain, and are too few to rule out `min_gain`."""
    gains = pilot.gains
    return bool(gains.mean() > 0 and gains.mean() + gains.std() / np.sqrt(len(gains)) >= min_gain)


def _select_confounders(cue: Cue, gains: Mapping[Cue, float]) -> list[Cue]:
    """Return the cues that `cue` would carry along, and that could account for much of its gain."""
    if cue.is_carried_along:
        return []
    return [
        other
        for other, gain in gains.items()
        if other.is_carried_along
        and gain >= gains[cue] * (MIN_PATCH_GAIN_RATIO if other.has_region else MIN_FILTER_GAIN_RATIO)
    ]
