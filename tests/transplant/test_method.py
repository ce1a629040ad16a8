"""Transplants from Python and from the command line. Every flip is verified by running the model on the image."""

import pickle
import shutil
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torchvision import transforms

import cfxlab
from cfxlab.data.birds import GOLD, RED, Birds
from cfxlab.regions import segmenter
from cfxlab.transplant.settings import TransplantLoss
from tests.support import (
    BIRDS,
    COLOR_JOB,
    Colours,
    read_metrics,
    read_records,
    read_report_cards,
    read_trials,
    write_images,
)
from tests.transplant.scenes import (
    NO_NORMALIZATION,
    assert_untouched_outside,
    classify_blue_or_red,
    classify_tagged,
    create_explainer,
    draw_scene,
    find_changed_pixels,
    predict_reference,
    write_scenes,
)

DIRECTORY_JOB = [override for override in COLOR_JOB if override != "solver=screened"] + ["aux=none", "distractors=3"]


@pytest.fixture(scope="module")
def discs(tmp_path_factory):
    classes = {"blue": {"color": (30, 60, 220)}, "red": {"color": (220, 40, 30)}}
    return write_scenes(tmp_path_factory.mktemp("discs"), classes)


@pytest.fixture(scope="module")
def disc_explainer(discs):
    return create_explainer(classify_blue_or_red, discs)


@pytest.mark.parametrize("size", [(32, 32), (60, 400), (1600, 1200)])
def test_explain_function_model_flips_image_at_original_size(disc_explainer, discs, size):
    query_image = draw_scene(np.random.default_rng(1), (30, 60, 220), size)
    result = disc_explainer.explain(query_image)
    assert result.flipped
    assert_untouched_outside(result.regions, query_image, result.counterfactual)
    red = predict_reference(classify_blue_or_red, result.counterfactual)[1]
    assert red > 0.5
    assert result.regions[-1]["probability"] == pytest.approx(red, abs=1e-3)
    assert result.record["probability"] == pytest.approx(
        predict_reference(classify_blue_or_red, query_image)[1], abs=1e-3
    )
    assert f"predicts red ({result.regions[-1]['probability']:.1%}) instead of blue" in repr(result)

    # The last region's transform takes the donor's red pixels to where the counterfactual is red.
    region = result.regions[-1]
    to_donor = np.linalg.inv([*region["transform"], [0, 0, 1]])[:2].ravel()
    moved = Image.open(discs / region["donor"]).transform(size, Image.Transform.AFFINE, tuple(to_donor))
    actual_red, expected_red = (
        np.asarray(image.crop(region["box"]))[..., 0] > 190 for image in (result.counterfactual, moved)
    )
    assert (actual_red & expected_red).sum() > 0.8 * actual_red.sum() > 0


def test_explain_non_square_model_input_flips(discs):
    result = create_explainer(classify_blue_or_red, discs, [32, 56]).explain(discs / "blue/0.png")
    model_input = result.counterfactual.resize((56, 42), Image.Resampling.BILINEAR).crop((0, 5, 56, 37))
    assert result.flipped
    assert classify_blue_or_red(transforms.ToTensor()(model_input)[None]).argmax() == 1


@settings(max_examples=8)
@given(st.integers(1, 90), st.integers(1, 90), st.sampled_from([0, 1, 255]), st.integers(0, 99))
def test_explain_degenerate_images_reports_true_prediction(disc_explainer, width, height, noise, seed):
    rng = np.random.default_rng(seed)
    pixels = rng.integers(0, 256, 3) + rng.integers(-noise, noise + 1, (height, width, 3))
    query_image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    result = disc_explainer.explain(query_image, max_edits=2, distractors=2)
    prediction = ["blue", "red"][predict_reference(classify_blue_or_red, result.counterfactual).argmax()]
    assert result.counterfactual.size == query_image.size
    assert (result.record["answer"], result.flipped) == (prediction, prediction == result.record["target"])


def test_explain_uniform_images_flips(tmp_path):
    for name, channel in (("blue", 2), ("red", 0)):
        (tmp_path / name).mkdir()
        for level in (60, 120, 180):
            Image.new("RGB", (40, 40), tuple(level * np.eye(3, dtype=int)[channel])).save(
                tmp_path / name / f"{level}.png"
            )
    result = create_explainer(classify_blue_or_red, tmp_path).explain(tmp_path / "blue/120.png")
    assert result.flipped
    assert predict_reference(classify_blue_or_red, result.counterfactual).argmax() == 1


def test_explain_many_warm_or_cold_cache_gives_same_results(disc_explainer, discs, tmp_path):
    images = [discs / "blue/1.png", discs / "red/2.png", discs / "blue/3.png"]
    disc_explainer.explain(discs / "red/0.png")
    cold = cfxlab.Transplant(disc_explainer.method.classifier, discs, aux=None, cache_dir=tmp_path)
    for actual, expected in zip(disc_explainer.explain_many(images), cold.explain_many(images), strict=True):
        assert actual.record == expected.record
        assert actual.counterfactual.tobytes() == expected.counterfactual.tobytes()


def test_descriptors_small_model_pad_one_image_to_at_most_two(discs, monkeypatch):
    explainer = create_explainer(classify_blue_or_red, discs, size=16)
    segment_objects = Mock(wraps=segmenter.segment_objects)
    monkeypatch.setattr(segmenter, "segment_objects", segment_objects)
    explainer.explain(draw_scene(np.random.default_rng(7), RED))
    assert {len(call.args[0]) for call in segment_objects.call_args_list} == {2}


def test_explanation_card_after_images_are_deleted_is_unchanged(discs, tmp_path):
    directory = shutil.copytree(discs, tmp_path / "images")
    transplant = create_explainer(classify_blue_or_red, directory)
    actual, expected = (transplant.explain(directory / "blue/1.png") for _ in range(2))
    assert len(expected.card.pictures) > 3
    shutil.rmtree(directory)
    assert pickle.loads(pickle.dumps(actual)) == expected


def test_explain_with_shrink_reduces_area_within_max_edits(disc_explainer, discs):
    paths = sorted(discs.glob("blue/*"))
    unshrunk, shrunk = (
        disc_explainer.explain_many(paths, max_edits=1, shrink=shrink, margin=0.3) for shrink in (False, True)
    )
    assert all(result.flipped and len(result.regions) == 1 for result in unshrunk + shrunk)
    before, after = (sum(result.record["measures"]["area"][0] for result in results) for results in (unshrunk, shrunk))
    assert after < before


def test_explain_with_second_flips_with_disjoint_pixels(discs):
    def classify_any_red(images):
        red = (images[:, 0] - images[:, 2] - 0.2).clamp(min=0).mean((1, 2))
        return torch.stack([torch.full_like(red, 3), 400 * red], dim=1)

    query_image = Image.open(discs / "blue/0.png")
    result = create_explainer(classify_any_red, discs).explain(query_image, second=True)
    first = find_changed_pixels(query_image, result.counterfactual)
    second = find_changed_pixels(query_image, result.second)
    assert predict_reference(classify_any_red, result.second)[1] > 0.5
    assert (first & second).sum() < 0.05 * second.sum()
    assert_untouched_outside(result.record["second"]["regions"], query_image, result.second)
    assert "second explanation" in repr(result)


@pytest.mark.parametrize("gradients", [True, False])
def test_explain_tag_without_counterpart_is_added_or_removed(tmp_path, gradients):
    classes = {"plain": {"color": (30, 60, 220)}, "tagged": {"color": (30, 60, 220), "tag": True}}
    tag_explainer = create_explainer(classify_tagged, write_scenes(tmp_path, classes))
    for target, name in ((1, "plain"), (0, "tagged")):
        query_image = Image.open(tmp_path / name / "0.png")
        result = tag_explainer.explain(query_image, gradients=gradients)
        assert predict_reference(classify_tagged, result.counterfactual).argmax() == target
        assert [region["outlined"] for region in result.regions] == [False]
        assert find_changed_pixels(query_image, result.counterfactual).mean() < 0.06
        assert "background included" in repr(result)


def test_explain_near_duplicate_donors_are_excluded(tmp_path):
    def classify_left_or_right(images):
        blue = (images[:, 2] - images[:, 0]).mean(1)
        return 40 * torch.stack([blue[:, :24].mean(1), blue[:, 24:].mean(1)], dim=1)

    rng = np.random.default_rng(0)
    left_images = [draw_scene(rng, (30, 60, 220), (96, 72)).crop((24, 0, 96, 72)) for _ in range(4)]
    for name in ("left", "right"):
        (tmp_path / name).mkdir()
    for index, left in enumerate(left_images):
        left.save(tmp_path / f"left/{index}.png")
    ImageOps.mirror(left_images[0]).save(tmp_path / "right/mirror.png")
    ImageOps.mirror(left_images[0]).resize((144, 144)).save(tmp_path / "right/larger.jpg", quality=95, subsampling=0)
    skipped = create_explainer(classify_left_or_right, tmp_path).explain(left_images[0])
    assert (skipped.record["status"], skipped.counterfactual) == ("skipped", None)
    assert "copies" in skipped.record["reason"]

    ImageOps.mirror(left_images[1]).save(tmp_path / "right/other.png")
    result = create_explainer(classify_left_or_right, tmp_path).explain(left_images[0], distractors=1)
    assert {region["donor"] for region in result.regions} == {"right/other.png"}


def test_explain_unreachable_target_reports_failure(discs):
    def classify_exact_donor(images):
        """Predict red only for an image that equals a donor everywhere."""
        gaps = (images[:, None] - donors).abs().amax((2, 3, 4)).amin(1)
        return torch.stack([gaps, torch.full_like(gaps, 0.01)], dim=1) * 100

    crop = transforms.Compose([transforms.Resize(48), transforms.CenterCrop(48), transforms.ToTensor()])
    donors = torch.stack([crop(Image.open(path)) for path in discs.glob("red/*")])
    result = create_explainer(classify_exact_donor, discs).explain(discs / "blue/0.png", max_edits=1, distractors=2)
    assert (result.record["status"], result.record["answer"]) == ("failed", "blue")
    assert repr(result).startswith("No counterfactual was found for target=red")
    assert result.record["measures"] == {"robust_flip_rate": [0, 1]}


def test_search_with_keypoints_changes_only_through_parts_term():
    birds = Birds(train=2, test=1)
    without_keypoints = Birds(train=2, test=1)
    without_keypoints.get_keypoints = lambda sample: np.full((15, 2), np.nan)
    aux = torch.nn.Sequential(torch.nn.AvgPool2d(2), torch.nn.Conv2d(3, 8, 7, 7))

    def classify_by_color(images):
        return 300 * (images[:, :, None] - palette).square().sum(1).neg().div(0.01).exp().mean((2, 3))

    # Each species gets a logit, which separates red caps from gold ones.
    palette = torch.tensor([RED, GOLD, *[(255, 0, 255)] * 6]).T[None, :, :, None, None] / 255
    model = cfxlab.load_classifier(classify_by_color, preprocess={"size": 56, "resize": 56, **NO_NORMALIZATION})
    transforms_by_setting = {}
    for name, dataset in (("with_keypoints", birds), ("without_keypoints", without_keypoints)):
        method = cfxlab.Transplant(model, dataset, aux=aux).method
        for weight in (0, 100):
            weighted = method.create(replace(method.settings, loss=TransplantLoss(lambda2=weight)), method.runtime)
            record = weighted.predict_step(dataset.samples[:1])[0].record
            transforms_by_setting[name, weight] = [region["transform"] for region in record.regions]
    assert (
        transforms_by_setting["with_keypoints", 0]
        == transforms_by_setting["without_keypoints", 0]
        == transforms_by_setting["without_keypoints", 100]
        != transforms_by_setting["with_keypoints", 100]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [({"max_edit": 2}, "max_edits"), ({"margin": -1}, "solver.margin"), ({"lambda2": 1}, "keypoints")],
)
def test_explain_invalid_option_error_names_it(disc_explainer, discs, options, message):
    with pytest.raises(cfxlab.UserError, match=message):
        disc_explainer.explain(discs / "blue/0.png", **options)


@pytest.mark.slow
def test_cli_image_directory_run_saves_transplants_and_resumes(cli, tmp_path):
    image_root = write_images(tmp_path / "images")
    run = tmp_path / "run"
    command = [*DIRECTORY_JOB, f"dataset.root={image_root}", "limit=4", f"hydra.run.dir={run}"]
    cli(*command)
    records = read_records(run)
    areas = []
    for record in records:
        before = Image.open(image_root / record["query"])
        after = Image.open(run / record["counterfactual"])
        assert record["status"] == "flipped"
        assert ["1 red", "2 green", "3 blue"][predict_reference(Colours(), after, 32).argmax()] == record["target"]
        assert_untouched_outside(record["regions"], before, after)
        areas.append((np.abs(np.asarray(before, int) - np.asarray(after)).max(2) > 8).mean())
    assert read_metrics(run)["area"] == pytest.approx(np.mean(areas))
    assert read_metrics(run)["spill"] is None

    for (_, _, figures), record in zip(read_report_cards(run), records, strict=True):
        assert figures[f"After: {record['target']}"].tobytes() == Image.open(run / record["counterfactual"]).tobytes()

    assert cfxlab.load_run(run)[0].card.sentence == read_report_cards(run)[0][1]

    journal = run / "explanations.jsonl"
    journal.write_text(journal.read_text().splitlines(keepends=True)[0])
    (run / "metrics.json").unlink()
    cli(*command)
    assert read_records(run) == records


@pytest.mark.slow
def test_cli_parts_term_sweep_lands_keypoints(cli, tmp_path):
    small = ["model.size=64", "model.widths=[8,16,16]", "model.steps=120", "limit=4", "distractors=3", "logger=none"]
    cli("-m", "solver=transplant", "aux=none", *BIRDS, *small, "loss.lambda2=0,50", f"hydra.sweep.dir={tmp_path}/sweep")
    without, with_parts = read_trials(tmp_path / "sweep")
    assert float(with_parts["flip_rate"]) >= 0.75
    assert float(with_parts["keypoints_landed"]) >= 0.8
    assert float(without["spill"]) < 0.2
    assert any(region["parts"] for record in read_records(tmp_path / "sweep/1") for region in record["regions"])
