"""Repairs that must do no harm, of a model with fixed weights."""

import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import cfxlab
from cfxlab.audit.evidence import Count
from cfxlab.repair import recipes
from cfxlab.repair.evaluation import compute_rate_difference
from cfxlab.repair.settings import RepairTraining
from cfxlab.repair.validation import ValidationResult
from tests.audit.stamps import DISC_COLORS, PREPROCESS, Discs, draw_image, predict_reference, write_dataset


class TrainModeDiscs(Discs):
    """Returns an auxiliary output in train mode, as Inception does."""

    def forward(self, images):
        logits = super().forward(images)
        return (-logits, logits) if self.training else logits


def repair_stamp(model, root, **options):
    classifier = cfxlab.load_classifier(model, preprocess=PREPROCESS, classes=list(DISC_COLORS))
    explainer = cfxlab.Transplant(classifier, root, aux=None)
    image, box = draw_image(DISC_COLORS["1 red"], np.random.default_rng(99), stamped=True)
    return explainer.repair(explainer.audit("red", photo=image, box=box), **options)


def predict_classes(network, *, stamped):
    rng = np.random.default_rng(1)
    return [predict_reference(network, draw_image(color, rng, stamped)[0]) for color in DISC_COLORS.values()]


@pytest.mark.parametrize("recipe", ["last_layer", "fine_tune"])
def test_repair_class_without_images_is_preserved_and_named(tmp_path, recipe):
    write_dataset(tmp_path)
    shutil.rmtree(tmp_path / "3 blue")
    repaired = repair_stamp(Discs(), tmp_path, recipe=recipe, rate=0.6, steps=40, rounds=1)
    assert predict_classes(repaired.network, stamped=True)[:2] == [0, 1]
    assert predict_classes(repaired.network, stamped=False) == [0, 1, 2]
    assert "1 of the model's 3 classes have no training images (3 blue)" in repr(repaired)


def test_repair_model_with_other_outputs_in_train_mode_is_repaired(tmp_path):
    write_dataset(tmp_path)
    repaired = repair_stamp(TrainModeDiscs(), tmp_path, recipe="fine_tune", rate=0.3, steps=40, rounds=1)
    assert predict_classes(repaired.network, stamped=True) == [0, 1, 2]
    assert repaired.metrics["steps"] == 40


def test_repair_missed_tolerance_is_reported(tmp_path):
    write_dataset(tmp_path)
    repaired = repair_stamp(Discs(), tmp_path, recipe="fine_tune", rate=1e-6, steps=1, rounds=1)
    assert "missed train.tolerance" in repr(repaired)
    assert repaired.metrics["effect"] == 1


@pytest.mark.parametrize(("fine_tuned_effect", "expected"), [(0.25, "fine_tune"), (0.5, "last_layer")])
def test_recipe_search_last_layer_wins_only_by_a_clearly_smaller_effect(monkeypatch, fine_tuned_effect, expected):
    def create_candidate(recipe, accuracy, effect):
        return recipes.Candidate(None, recipe, 0, ValidationResult(1, 1, accuracy, accuracy, effect, 0))

    search = object.__new__(recipes.RecipeSearch)
    vars(search).update(original=Mock(), training=RepairTraining(), loss=Mock(needs_original=False))
    search._refit = lambda layer: [create_candidate(None, 0.5, 1), create_candidate("last_layer", 0.95, 0.2)]
    search._fine_tune = lambda baseline: [create_candidate("fine_tune", 0.7, fine_tuned_effect)]
    monkeypatch.setattr(recipes, "supports_fine_tuning", lambda classifier: True)
    monkeypatch.setattr(recipes, "find_last_layer", Mock())
    assert search.run().recipe == expected


def test_repair_test_split_of_copies_is_rejected(tmp_path):
    write_dataset(tmp_path / "train")
    shutil.copytree(tmp_path / "train", tmp_path / "test")
    with pytest.raises(cfxlab.UserError, match="Every test image has a copy"):
        repair_stamp(Discs(), tmp_path)


def test_repair_onnx_file_is_repaired_by_its_last_layer(tmp_path):
    pytest.importorskip("onnxruntime")
    write_dataset(tmp_path / "images")
    torch.onnx.export(Discs(), (torch.zeros(2, 3, 48, 48),), tmp_path / "discs.onnx", dynamo=False)
    repaired = repair_stamp(tmp_path / "discs.onnx", tmp_path / "images")
    assert predict_classes(repaired.classifier, stamped=True) == [0, 1, 2]


def test_rate_difference_matches_newcombe_example():
    # Newcombe (1998), method 10, example (a).
    assert compute_rate_difference(Count(56, 70), Count(48, 80)) == pytest.approx((0.2, 0.0524, 0.3339), abs=1e-4)
