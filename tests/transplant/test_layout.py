"""Transplants between images that share one layout, and with the user's masks."""

import numpy as np
import pytest
import torch
from PIL import Image

from cfxlab.regions.layout import detect_shared_layout
from tests.transplant.scenes import (
    classify_blue_or_red,
    create_explainer,
    draw_scene,
    find_changed_pixels,
    predict_reference,
    write_scenes,
)

SIDE = 96
Y, X = np.mgrid[:SIDE, :SIDE] / SIDE


def draw_ribs(rng, *, lesion=False, phase=0.0):
    """Draw stripes that fill the image, with a red spot in the upper left if `lesion`."""
    gray = (
        120 + rng.uniform(-15, 15) + 50 * np.sin(20 * (Y + 0.2 * np.abs(X - 0.5)) + phase) + rng.normal(0, 3, X.shape)
    )
    spot = lesion * 70 * np.exp(-((X - 0.3) ** 2 + (Y - 0.35) ** 2) / 0.01)
    return Image.fromarray(np.dstack([gray + spot, gray, gray]).clip(0, 255).astype(np.uint8))


def classify_lesion(images):
    redness = 3000 * (images[:, 0] - images[:, 1]).mean((1, 2))
    return torch.stack([torch.full_like(redness, 10), redness], dim=1)


def write_images_with_masks(root, mask):
    rng = np.random.default_rng(0)
    for name in ("clear", "lesion"):
        for index in range(6):
            for directory, image in (("images", draw_ribs(rng, lesion=name == "lesion")), ("masks", mask)):
                (root / directory / name).mkdir(parents=True, exist_ok=True)
                image.save(root / directory / name / f"{index}.png")


@pytest.mark.parametrize("kind", ["aligned", "unaligned", "centered object", "fixed camera"])
def test_detect_shared_layout_holds_only_for_aligned_images_without_object(kind):
    rng = np.random.default_rng(0)
    objectness = torch.ones(12, SIDE, SIDE)
    if kind == "centered object":
        images = [np.array(draw_scene(rng, (250, 250, 250), (SIDE, SIDE))) for _ in objectness]
    else:
        images = [np.array(draw_ribs(rng, phase=(kind == "unaligned") * index * np.pi / 6)) for index in range(12)]
    if kind == "fixed camera":
        for image, weights, (top, left) in zip(images, objectness.zero_(), rng.integers(0, 50, (12, 2)), strict=True):
            image[top : top + 44, left : left + 44] = np.kron(rng.integers(80, 160, (4, 4, 1)), np.ones((11, 11, 3)))
            weights[top + 5 : top + 39, left + 5 : left + 39] = 1
    pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255
    assert bool(detect_shared_layout(pixels, objectness)) == (kind == "aligned")


@pytest.mark.parametrize("with_masks", [False, True])
def test_explain_shared_layout_blends_soft_regions_in_place(tmp_path, with_masks):
    allowed = X < 0.55
    write_images_with_masks(tmp_path, Image.fromarray(allowed))
    dataset = {"masks": tmp_path / "masks"} if with_masks else {}
    query_image = Image.open(tmp_path / "images/clear/0.png")
    result = create_explainer(classify_lesion, tmp_path / "images", **dataset).explain(tmp_path / "images/clear/0.png")
    assert predict_reference(classify_lesion, result.counterfactual).argmax() == 1
    for region in result.regions:
        np.testing.assert_allclose(region["transform"], np.eye(2, 3), atol=1e-4)

    # The stripes survive, and no seam is sharper than the donors' noise.
    before, after = (np.asarray(image, float)[..., 1] for image in (query_image, result.counterfactual))
    assert np.corrcoef(before.ravel(), after.ravel())[0, 1] > 0.95
    changed = find_changed_pixels(query_image, result.counterfactual)
    assert result.record["measures"]["area"][0] < 0.15
    assert not (with_masks and changed[X > 0.57].any())


def test_explain_with_user_masks_pastes_only_what_they_cover(tmp_path):
    write_scenes(tmp_path / "images", {"blue": {"color": (30, 60, 220)}, "red": {"color": (220, 40, 30)}})
    for path in (tmp_path / "images").glob("*/*"):
        mask = np.ptp(np.asarray(Image.open(path)), axis=2) > 100
        mask[:, :44] = False  # leaves out the left part of each disc
        (tmp_path / "masks" / path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(mask).save(tmp_path / "masks" / path.parent.name / path.name)
    explainer = create_explainer(classify_blue_or_red, tmp_path / "images", masks=tmp_path / "masks")
    result = explainer.explain(tmp_path / "images/blue/0.png")
    difference = np.abs(np.asarray(result.counterfactual, int) - Image.open(tmp_path / "images/blue/0.png")).max(2)
    assert result.flipped
    assert (difference[:, :40] > 50).sum() < 0.03 * (difference > 50).sum()
