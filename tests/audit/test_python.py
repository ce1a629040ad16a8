"""Audits and repairs through `cfxlab.Transplant`."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

import cfxlab
from tests.audit.stamps import DISC_COLORS, PREPROCESS, Discs, draw_image, predict_reference, write_dataset


@pytest.fixture(scope="module")
def dataset_root(tmp_path_factory):
    return tmp_path_factory.mktemp("stamped")


@pytest.fixture(scope="module", autouse=True)
def stamp_boxes(dataset_root):
    return write_dataset(dataset_root)


def create_explainer(model, images):
    return cfxlab.Transplant(cfxlab.load_classifier(model, preprocess=PREPROCESS), images, aux=None)


def test_audit_model_without_shortcut_finds_disc_not_stamp(dataset_root, stamp_boxes):
    findings = create_explainer(Discs(uses_shortcut=False), dataset_root).audit("red")
    assert findings
    assert (findings[0]["class"], findings[0]["kind"]) == ("1 red", "patch")
    assert "part" not in [finding["kind"] for finding in findings]  # there is no auxiliary network
    examples = [example for finding in findings for example in finding["examples"] if example["box"]]
    assert len(examples) >= 2
    for example in examples:
        assert example["box"][3] > stamp_boxes[example["photo"]][3] + 12  # the disc lies below the stamp


def test_repair_returns_copy_and_keeps_original(dataset_root):
    network = Discs()
    explainer = create_explainer(network, dataset_root)
    finding = explainer.audit("red")[0]
    repaired = explainer.repair(finding, rate=0.3, steps=40)

    image, _ = draw_image(DISC_COLORS["2 green"], np.random.default_rng(1), stamped=True)
    assert predict_reference(network, image) == 0
    assert predict_reference(repaired.network, image) == 1
    assert all(weight.requires_grad and weight.is_contiguous() for weight in repaired.network.parameters())
    assert explainer.explain(image, "blue").record["source"] == "1 red"
    assert finding.sentence in repr(finding)
    assert "<table>" in finding._repr_html_()
    assert "<table>" in repaired._repr_html_()
    with pytest.raises(cfxlab.UserError, match="Did you mean 'steps'"):
        explainer.repair(finding, step=1)


def test_repair_function_model_is_rejected_after_audit(dataset_root):
    explainer = create_explainer(lambda images: Discs()(images), dataset_root)
    image, box = draw_image(DISC_COLORS["1 red"], np.random.default_rng(1), stamped=True)
    (finding,) = explainer.audit(photo=image, box=box)
    with pytest.raises(cfxlab.UserError, match="export=true"):
        explainer.repair(finding)


def darken(image):
    return image.point(lambda value: 0.6 * value)


def blur(image):
    return image.filter(ImageFilter.GaussianBlur(3))


def classify_by_brightness(images):
    return torch.stack([20 * (0.38 - images.mean((1, 2, 3))), torch.zeros(len(images))], 1)


def classify_by_local_contrast(images):
    return torch.stack([100 * (0.03 - images.diff().abs().mean((1, 2, 3))), torch.zeros(len(images))], 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant_shortcut", "model", "expected_kind", "expected_phrase"),
    [(darken, classify_by_brightness, "tone", "darker"), (blur, classify_by_local_contrast, "sharpness", "Blur")],
)
def test_audit_whole_image_shortcut_is_named(plant_shortcut, model, expected_kind, expected_phrase):
    rng = np.random.default_rng(0)
    images = [Image.fromarray(rng.integers(60, 190, (24, 24, 3), np.uint8)).resize((96, 96), 0) for _ in range(32)]
    dataset = [(plant_shortcut(image), "a") for image in images[:16]] + [(image, "b") for image in images[16:]]
    finding = create_explainer(model, dataset).audit("a")[0]
    assert finding["kind"] == expected_kind
    assert expected_phrase in finding.sentence
    assert finding.effect > 0.9
    assert {example["box"] for example in finding["examples"]} == {None}


class GrayBrightness(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(1, 1, 1)
        self.load_state_dict({"weight": torch.ones(1, 1, 1, 1), "bias": torch.zeros(1)})

    def forward(self, images):
        return classify_by_brightness(super().forward(images))


def test_audit_one_channel_model_has_no_color_finding():
    rng = np.random.default_rng(0)
    offsets = {"a": (-70, -20, 30), "b": (0, 0, 0)}
    dataset = [
        (Image.fromarray((rng.integers(90, 130, (8, 8, 1)) + offset).astype(np.uint8)).resize((48, 48)), label)
        for label, offset in offsets.items()
        for _ in range(16)
    ]
    names = [finding["name"] for finding in create_explainer(GrayBrightness(), dataset).audit("a")]
    assert set(names) - {None} == {"a darker tone"}


@pytest.mark.slow
def test_audit_model_fitted_to_noise_has_chance_accuracy_and_no_finding():
    rng = np.random.default_rng(0)
    dataset = [
        (Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8)).resize((48, 48), 0), label) for label in "ab" * 80
    ]
    torch.manual_seed(0)
    network = torch.nn.Sequential(
        torch.nn.Conv2d(3, 16, 8, 8), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(576, 2)
    )
    findings = cfxlab.Transplant(
        cfxlab.load_classifier(network, preprocess=PREPROCESS, fit=True), dataset, aux=None
    ).audit()
    assert findings.metrics["accuracy"] < 0.7 < findings.metrics["training_accuracy"]
    assert not findings
