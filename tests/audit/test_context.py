"""Audits and repairs of discs on colored backgrounds, with the user's masks."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from torch import nn

import cfxlab

SIZE = 48
PREPROCESS = {"size": SIZE, "resize": SIZE, "squash": False, "mean": 0.0, "std": 1.0}
CLASSES = ("green", "red")
DISC_COLORS = ((40, 220, 40), (220, 40, 40))
BACKGROUND_BLUES = (70, 190)  # the shortcut: red discs lie on blue


def draw_image(label, scene, rng):
    """Return a disc of the class `label` on the background of the class `scene`, and its mask."""
    texture = rng.integers(-12, 12, (6, 6, 3)) + np.array([110, 110, BACKGROUND_BLUES[scene]])
    background = Image.fromarray(texture.astype(np.uint8)).resize((SIZE, SIZE), Image.Resampling.BILINEAR)
    mask = Image.new("L", background.size)
    ImageDraw.Draw(mask).circle(rng.integers(18, 30, 2), 9, 255)
    return Image.composite(Image.new("RGB", mask.size, DISC_COLORS[label]), background, mask), mask


class ColorMeans(nn.Module):
    """Weighs the disc's color by `disc_weight`, and the background's blue by `scene_weight`."""

    def __init__(self, disc_weight, scene_weight, visible_columns=slice(None)):
        super().__init__()
        self.visible_columns = visible_columns
        self.fc = nn.Linear(2, 2)
        weight = torch.tensor([[0, 0], [disc_weight, scene_weight]], dtype=torch.float32)
        self.fc.load_state_dict({"weight": weight, "bias": torch.zeros(2)})

    def forward(self, images):
        red, green, blue = images[..., self.visible_columns].unbind(1)
        disc = nn.functional.softshrink(red - green, 0.3).mean((1, 2))
        return self.fc(torch.stack([20 * disc, 5 * (blue.mean((1, 2)) - 0.47)], 1))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Training images that follow the shortcut, and test images of which half do."""
    root = tmp_path_factory.mktemp("discs")
    rng = np.random.default_rng(0)
    for split, count in (("train", 24), ("test", 32)):
        for label, name in enumerate(CLASSES):
            for index in range(count):
                scene = label if split == "train" else index % 2
                for directory, image in zip(("images", "masks"), draw_image(label, scene, rng), strict=True):
                    path = root / directory / split / name / f"{index}.png"
                    path.parent.mkdir(parents=True, exist_ok=True)
                    image.save(path)
    return root


def create_explainer(model, root, *, with_masks=True):
    classifier = cfxlab.load_classifier(model, preprocess=PREPROCESS, classes=CLASSES)
    return cfxlab.Transplant(classifier, root / "images", aux=None, **{"masks": root / "masks"} if with_masks else {})


@pytest.fixture(scope="module")
def explainer(root):
    return create_explainer(ColorMeans(1, 4), root)


@pytest.fixture(scope="module")
def findings(explainer):
    return explainer.audit()


def test_audit_shortcut_background_is_context_and_precedes_the_object(findings, root):
    locations = [finding["on_object"] for finding in findings]
    assert locations == sorted(locations, key=bool)
    context = [finding for finding in findings if finding["on_object"] is False]
    assert {finding["class"] for finding in context if finding["kind"] == "background"} == set(CLASSES)
    for finding in context:
        for example, mask in zip(finding["examples"], finding.create_masks().values(), strict=True):
            assert not (np.asarray(mask) & (np.asarray(Image.open(root / "masks" / example["photo"])) > 0)).any()


def test_audit_unedited_evidence_and_worst_slice_match_true_groups(findings):
    background = next(finding for finding in findings if finding["kind"] == "background")
    rates = [counts["rate"] for counts in background["unedited"].values()]
    assert rates == [1, 0, 1, 0]
    assert [findings.metrics[name] for name in ("accuracy", "worst_class_recall")] == pytest.approx([0.5] * 2, abs=0.1)
    assert findings.metrics["training_accuracy"] == 1
    assert findings.metrics["accuracy_without_object"] == findings.metrics["accuracy"]
    assert findings.metrics["accuracy_object_only"] == 1
    for sample in findings.report.analysis.slices[0].members.samples:
        assert int(sample.path.stem) % 2 != sample.label
    assert "held-out images" in findings.verdict
    assert "Counterfactual of image" in findings._repr_html_()


def test_audit_model_that_sees_only_the_object_has_no_context_finding(root):
    findings = create_explainer(ColorMeans(4, 0), root).audit()
    assert findings
    assert False not in [finding["on_object"] for finding in findings]


def test_audit_model_that_sees_a_strip_has_no_finding_outside_it(root):
    findings = create_explainer(ColorMeans(0, 4, slice(0, 12)), root, with_masks=False).audit()
    masks = np.array([mask for finding in findings for mask in finding.create_masks().values()])
    assert masks.any()
    assert not masks[..., 14:].any()
    assert {finding["on_object"] for finding in findings} == {None}


def test_repair_background_fixes_minority_groups_and_reports_their_gap(explainer, findings):
    repaired = explainer.repair([finding for finding in findings if finding["kind"] == "background"])
    rng = np.random.default_rng(1)
    images = np.array([draw_image(label, scene, rng)[0] for label in (0, 1) for scene in (0, 1)])
    assert repaired.network(torch.from_numpy(images).permute(0, 3, 1, 2) / 255).argmax(1).tolist() == [0, 0, 1, 1]
    assert (repaired.metrics["effect_before"], repaired.metrics["effect"]) == (1, 0)
    assert repaired.metrics["worst_recall_change"] == 0.5


def test_repair_cue_that_is_the_object_is_rejected(root):
    explainer = create_explainer(ColorMeans(4, 0), root)
    disc = next(finding for finding in explainer.audit("red") if finding["on_object"])
    with pytest.raises(cfxlab.UserError, match="can't be edited apart from the object"):
        explainer.repair(disc)


def test_repair_swapped_classes_are_rejected(root):
    explainer = create_explainer(ColorMeans(-4, 1), root)
    with pytest.raises(cfxlab.UserError, match=r"model\.classes"):
        explainer.repair(next(finding for finding in explainer.audit("red") if finding["kind"] == "background"))


def test_findings_save_writes_each_format_and_overwrites_no_directory(findings, tmp_path):
    for name in ("audit.html", "audit.json", "audit.png", "audit"):
        findings.save(tmp_path / name)
    assert findings[0].id in (tmp_path / "audit.html").read_text("utf-8")
    assert findings[0]["cue_hash"] in (tmp_path / "audit.json").read_text("utf-8")
    assert Image.open(tmp_path / "audit.png").width > 100
    assert (tmp_path / "audit" / findings[0]["examples"][0]["mask"]).is_file()
    with pytest.raises(cfxlab.UserError, match="not an empty directory"):
        findings.save(tmp_path / "audit")
