"""The control of a transplant, and the margin that the model's noise requires."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import cfxlab
from cfxlab.transplant.perturbation import perturb_image
from tests.transplant.scenes import (
    classify_blue_or_red,
    create_explainer,
    draw_scene,
    find_changed_pixels,
    predict_reference,
    write_scenes,
)

BLUE = (30, 60, 220)
RED = (220, 40, 30)


@pytest.fixture(scope="module")
def discs(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("discs"), {"blue": {"color": BLUE}, "red": {"color": RED}})


def test_control_from_other_images_of_own_class_does_not_flip(discs, tmp_path):
    query_image = draw_scene(np.random.default_rng(3), (60, 110, 190))
    result = create_explainer(classify_blue_or_red, discs).explain(query_image)
    control = result.record["control"]
    assert [donor.split("/")[0] for donor in control["donors"]] == ["blue"] * len(result.regions)
    assert control["probability"] == pytest.approx(predict_reference(classify_blue_or_red, result.control)[1], abs=1e-3)
    assert (control["answer"], result.record["measures"]["control_flip_rate"]) == ("blue", [0, 1])
    assert "control" not in repr(result)
    assert any(picture.caption.startswith("Control") for picture in result.card.pictures)

    actual, expected = (find_changed_pixels(query_image, image) for image in (result.control, result.counterfactual))
    assert (actual & expected).sum() > 0.7 * (actual | expected).sum()
    result.save(tmp_path / "result.json")
    assert cfxlab.Explanation.load(tmp_path / "result.json").control.tobytes() == result.control.tobytes()


def test_control_that_flips_is_reported(discs):
    def classify_red_or_two_colored(images):
        """Predict red for a red disc, and for any disc that is partly blue and partly cyan."""
        red, green, blue = images.unbind(1)
        is_cyan = (green - red > 0.5).float().mean((1, 2))
        is_blue = (blue - green > 0.4).float().mean((1, 2))
        evidence = (red - blue > 0.4).float().mean((1, 2)) + torch.minimum(is_cyan, is_blue) * 9
        return torch.stack([torch.full_like(evidence, 3), 400 * evidence], dim=1)

    query_image = draw_scene(np.random.default_rng(3), (20, 230, 230))
    result = create_explainer(classify_red_or_two_colored, discs).explain(query_image)
    assert predict_reference(classify_red_or_two_colored, result.control).argmax() == 1
    assert result.record["measures"]["control_flip_rate"] == [1, 1]
    assert "It fails its control" in repr(result)


def test_control_is_omitted_if_disabled_or_own_class_has_only_the_query(discs, tmp_path):
    disabled = create_explainer(classify_blue_or_red, discs).explain(discs / "blue/0.png", control=False)
    write_scenes(tmp_path, {"blue": {"color": BLUE}, "red": {"color": RED}})
    for index in range(1, 5):
        (tmp_path / f"blue/{index}.png").unlink()
    alone = create_explainer(classify_blue_or_red, tmp_path).explain(tmp_path / "blue/0.png")
    for result in (disabled, alone):
        assert (result.flipped, result.control) == (True, None)
        assert "control_flip_rate" not in result.record["measures"]


def test_explain_noisy_model_gets_wider_margin(discs):
    def classify_with_noise(images):
        noise = torch.sin(1e4 * images.double().mean((1, 2, 3))).float()
        return 3 * torch.as_tensor(classify_blue_or_red(images)) + torch.stack([noise, -noise], dim=1)

    explainer = create_explainer(classify_with_noise, discs)
    # The margin has the noise 2 sin(x) for a uniform x, whose standard deviation is √2.
    assert explainer.method.networks.logit_noise == pytest.approx(2**0.5, rel=0.3)
    paths = sorted(discs.glob("blue/*"))
    narrow, wide = (
        sum(result.record["measures"]["area"][0] for result in explainer.explain_many(paths, noise_factor=factor))
        for factor in (0, 5)
    )
    assert wide > narrow


def test_explain_flip_that_compression_undoes_is_extended(discs, monkeypatch):
    def weaken_red(image, *_):
        return Image.fromarray((np.asarray(image) * (0.88, 1, 1)).astype(np.uint8))

    explainer = create_explainer(classify_blue_or_red, discs)
    monkeypatch.setattr("cfxlab.transplant.perturbation.perturb_image", weaken_red)
    paths = sorted(discs.glob("blue/*"))
    unchecked, checked = (
        [
            predict_reference(classify_blue_or_red, weaken_red(result.counterfactual)).argmax() == 1
            for result in explainer.explain_many(paths, noise_factor=factor)
        ]
        for factor in (0, 1)
    )
    assert all(checked)
    assert not all(unchecked)


@given(st.integers(-3, 3), st.integers(-3, 3))
def test_perturb_image_moves_content_by_whole_pixels(step_x, step_y):
    pixels = np.zeros((20, 30, 3), np.uint8)
    pixels[8:11, 14:17] = 255
    actual = np.asarray(perturb_image(Image.fromarray(pixels), step_x / 20, step_y / 20, 95))
    assert np.array_equal(actual > 127, np.roll(pixels, (step_y, step_x), (0, 1)) > 127)
