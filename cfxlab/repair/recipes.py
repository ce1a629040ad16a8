"""Try the ways to repair a model, and choose among them and their stopping points on validation images."""

import math
from dataclasses import dataclass, field

from cfxlab.audit.repairability import supports_fine_tuning
from cfxlab.core.runtime import Runtime
from cfxlab.errors import require
from cfxlab.models.classifier import Classifier
from cfxlab.models.last_layer.base import LastLayer
from cfxlab.models.last_layer.search import find_last_layer, require_last_layer
from cfxlab.models.trainable import get_trainable_parameters
from cfxlab.repair.batches import PairDataModule
from cfxlab.repair.counterbalancing import PairFactory
from cfxlab.repair.fine_tuning import fine_tune
from cfxlab.repair.last_layer import refit_last_layer
from cfxlab.repair.loss import RepairLoss
from cfxlab.repair.settings import FINE_TUNE, LAST_LAYER, RepairTraining
from cfxlab.repair.training_set import TrainingSet
from cfxlab.repair.validation import ValidationResult, Validator
from cfxlab.utils.batching import run_in_batches
from cfxlab.utils.cache import compute_hash
from cfxlab.utils.console import log_message

REFIT_PAIRS_PER_IMAGE = 2
REFIT_PAIR_RANGE = (256, 512)
MIN_SUFFICIENT_ACCURACY = 0.97  # on edited images, relative to the original's on unedited ones, to skip fine-tuning
# The original was trained on the validation images. A new last layer on its features is therefore more accurate on them
# than a fine-tuned model, but not on unseen ones. The two are compared by their effects, with this added to its own.
LAST_LAYER_PENALTY = 0.1
SCENERY_PAIRING_FACTOR = 4  # both versions of such a pair show the whole object, so their logits should be equal
MIN_AGREEMENT = 0.9  # with the original on unedited images, if some classes have no images to show harm on
ABSENT_RATE_DIVISOR = 3  # of the learning rate, in that case
LEARNING_RATE_DIVISOR = 4  # applied after a round that was undone
SEED_STRIDE = 1000  # between the data seeds of consecutive run seeds
CACHE_VERSION = 4  # increment it when the same settings would train different weights


@dataclass(frozen=True, eq=False)
class Candidate:
    """A model, the recipe that gave it (None for the original), its steps of fine-tuning, and its validation."""

    classifier: Classifier
    recipe: str | None
    step_count: int
    validation: ValidationResult


@dataclass(eq=False)
class RecipeSearch:
    """Repairs the classifier of `pairs.images`. No decision depends on test images.

    Attributes:
        pairs: Edits the images.
        training_set: The images to train and to validate on.
        runtime: The cache, the device and the callback for training curves.
        training: The schedule.
        seed: The seed of the batches and the edits.
        notes: Sentences for the report, about each round that was undone.
        history: Every candidate's description and validation, in order.
    """

    pairs: PairFactory
    training_set: TrainingSet
    runtime: Runtime
    training: RepairTraining
    seed: int
    notes: list[str] = field(default_factory=list)
    history: list[tuple[str, ValidationResult]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.original = self.pairs.images.classifier
        self.validator = Validator(self.pairs, self.training_set, self.seed)
        targets = [cue.target for cue in self.pairs.cues]
        class_count = len(self.original.classes)
        absent_classes = self.training_set.absent_classes
        has_scenery = any(cue.is_scenery for cue in self.pairs.cues)
        pairing_weight = self.training.pairing * (SCENERY_PAIRING_FACTOR if has_scenery else 1)
        self.loss = RepairLoss(pairing_weight, class_count, absent_classes, targets, self.runtime.device)

    def run(self) -> Candidate:
        """Refit the last layer, and fine-tune unless that was enough. Return the best candidate."""
        recipe = self.training.recipe
        can_fine_tune = supports_fine_tuning(self.original) and recipe != LAST_LAYER
        require(can_fine_tune or recipe != FINE_TUNE, f"{self.original.name} can't be fine-tuned. Omit train.recipe.")
        layer = (
            None if recipe == FINE_TUNE else (find_last_layer if can_fine_tune else require_last_layer)(self.original)
        )
        require(can_fine_tune or (layer and layer.is_trainable), "The last layer is frozen. Omit train.recipe.")

        if layer and layer.is_trainable:
            baseline, *candidates = self._refit(layer)
        else:
            baseline, candidates = self._validate(self.original, None, 0, "The original"), []
        is_sufficient = any(self._is_sufficient(candidate, baseline) for candidate in candidates)
        if can_fine_tune and not is_sufficient:
            candidates += self._fine_tune(baseline)
        acceptable = [candidate for candidate in candidates if self._is_acceptable(candidate, baseline)]
        require(
            acceptable,
            "No repair did as well as the original on the validation images. Either the model cannot separate the "
            f"classes without these cues, or train.rate={self.training.rate:g} is too high for it.",
        )
        return min(
            acceptable, key=lambda item: item.validation.effect + LAST_LAYER_PENALTY * (item.recipe == LAST_LAYER)
        )

    def _is_acceptable(self, candidate: Candidate, previous: Candidate) -> bool:
        is_faithful = not self.loss.needs_original or candidate.validation.agreement >= MIN_AGREEMENT
        return is_faithful and candidate.validation.score >= previous.validation.score

    def _is_sufficient(self, candidate: Candidate, baseline: Candidate) -> bool:
        result = candidate.validation
        is_accurate = result.edited_accuracy >= MIN_SUFFICIENT_ACCURACY * baseline.validation.accuracy
        return is_accurate and result.effect <= self.training.tolerance and self._is_acceptable(candidate, baseline)

    def _create_data(self, round_number: int) -> PairDataModule:
        seed = self.seed * SEED_STRIDE + round_number
        return PairDataModule(self.pairs, self.training_set, batch_size=self.training.batch, seed=seed)

    def _record(self, description: str, result: ValidationResult) -> ValidationResult:
        self.history.append((description, result))
        return result

    def _validate(self, classifier: Classifier, recipe: str | None, step_count: int, description: str) -> Candidate:
        logits = self.validator.map_images(
            lambda images: run_in_batches(classifier, images, self.pairs.images.batch_size)
        )
        return Candidate(
            classifier, recipe, step_count, self._record(description, self.validator.evaluate(logits.float()))
        )

    def _refit(self, layer: LastLayer) -> list[Candidate]:
        """Return the original, and the best refitted last layer if any is acceptable."""
        batch_size = self.pairs.images.batch_size
        features = self.validator.map_images(lambda images: run_in_batches(layer.compute_features, images, batch_size))
        original_result = self.validator.evaluate(layer.compute_logits(features, layer.weight, layer.bias))
        baseline = Candidate(self.original, None, 0, self._record("The original", original_result))

        min_count, max_count = REFIT_PAIR_RANGE
        pair_count = min(max(REFIT_PAIRS_PER_IMAGE * len(self.training_set.train_samples), min_count), max_count)
        solutions = refit_last_layer(
            layer, self._create_data(0), self.loss, math.ceil(pair_count / self.training.batch)
        )
        results = {
            Candidate(
                self.original, LAST_LAYER, 0, self.validator.evaluate(layer.compute_logits(features, *weights))
            ): weights
            for weights in solutions
        }
        best = max(results, key=lambda item: (self._is_acceptable(item, baseline), item.validation.score))
        self._record("Last layer", best.validation)
        return [baseline, Candidate(layer.with_weights(*results[best]), LAST_LAYER, 0, best.validation)]

    def _fine_tune(self, baseline: Candidate) -> list[Candidate]:
        """Train in rounds while an effect is clearly above the tolerance. Undo a round that does harm."""
        training = self.training
        current = baseline
        key = compute_hash("repair", CACHE_VERSION, self.original.key, training.pairing, self._get_trainable_names())
        rate = training.rate / (ABSENT_RATE_DIVISOR if self.loss.needs_original else 1)
        for round_number in range(1, training.rounds + 1):
            data = self._create_data(round_number)
            schedule = {"title": f"repair {round_number}", "steps": training.steps, "rate": rate}
            trained = fine_tune(current.classifier, data, self.loss, self.runtime, key=key, **schedule)
            candidate = self._validate(trained, FINE_TUNE, current.step_count + training.steps, f"Round {round_number}")
            if not self._is_acceptable(candidate, current):
                self.notes.append(
                    f"Round {round_number} of fine-tuning did worse on the validation images, and was undone."
                )
                log_message(self.notes[-1])
                rate /= LEARNING_RATE_DIVISOR
                continue
            current = candidate
            key = compute_hash(key, data.key, training.steps, rate)
            effect = candidate.validation.effect
            log_message(
                f"After round {round_number}, the largest effect on validation images is {100 * effect:.0f} points."
            )
            if candidate.validation.effect_low <= training.tolerance:
                break
        return [current] if current.recipe else []

    def _get_trainable_names(self) -> list[str]:
        return list(get_trainable_parameters(self.original))
