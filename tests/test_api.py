import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder

import cfxlab
from cfxlab.api import geodesics
from tests.networks import Blur, Patches
from tests.support import COLOR_JOB, ROOT, Colours, read_records


@pytest.fixture
def model():
    return cfxlab.load_classifier(Colours(), preprocess={"size": 32, "resize": 32, "mean": [0] * 3, "std": [1] * 3})


def test_cell_swap_single_image_matches_command_line(model, image_root, tmp_path, cli, capsys):
    image_path = (image_root / "1 red/0.png").rename(tmp_path / "mine.png")
    explainer = cfxlab.CellSwap(model, image_root)
    result = explainer.explain(image_path, "3 BLUE")
    assert result.flipped and "changes its prediction from 1 red to 3 blue" in repr(result)
    assert result._repr_html_().count("<img") >= 3 and result.image().height == 224
    assert explainer.explain(Image.open(image_path)).flipped
    assert "already in the target class" in repr(explainer.explain(image_path, "1 red"))
    with pytest.raises(cfxlab.UserError, match="Did you mean '3 blue'"):
        explainer.explain(image_path, "3 blu")

    result.save(tmp_path / "saved.json")
    assert cfxlab.Explanation.load(tmp_path / "saved.json") == result
    cli(*COLOR_JOB, f"dataset.root={image_root}", f"image={image_path}", "target=3 blue", "hydra.run.dir=run")
    assert read_records("run") == [result.record] and repr(result) in capsys.readouterr().err


@pytest.mark.slow
def test_geodesics_single_image_flips_and_round_trips(model, image_root, tmp_path, monkeypatch):
    for name in ("train_small_robust_network", "train_small_judge"):
        monkeypatch.setattr(geodesics, name, partial(getattr(geodesics, name), size=16, widths=(8, 8), steps=20))
    monkeypatch.setattr(
        geodesics,
        "train_small_generator",
        partial(geodesics.train_small_generator, size=32, latent=64, widths=(8, 8, 8), steps=120, rate=0.01),
    )
    result = cfxlab.Geodesics(model, image_root, check=False).explain(image_root / "1 red/0.png", "2 green")
    assert model.classify([result.counterfactual]).argmax() == 1
    assert (
        result.flipped
        and result.record["probabilities"]["Phase 2"][-1] > 0.5 > result.record["probabilities"]["Phase 2"][0]
    )
    result.save(tmp_path / "saved.json")
    assert cfxlab.Explanation.load(tmp_path / "saved.json")._repr_html_() == result._repr_html_()


def test_geodesics_padded_input_reports_probability_of_user_pipeline(image_root):
    transform = transforms.Compose([transforms.Resize((24, 24)), transforms.Pad(4, (40, 0, 0)), transforms.ToTensor()])
    model = cfxlab.load_classifier(Patches(), preprocess=transform)
    network = cfxlab.load_classifier(Patches(), preprocess={"size": 32, "mean": 0, "std": 1})
    explainer = cfxlab.Geodesics(model, image_root, generator=Blur(), perceptual=network, judge=network, check=False)
    result = explainer.explain(image_root / "1 red/0.png", "2 green")
    expected = Patches()(transform(result.counterfactual)[None]).softmax(1)[0]
    assert result.flipped and expected.argmax() == 1
    assert result.record["probabilities"]["Phase 2"][-1] == pytest.approx(expected[1].item(), abs=0.02)


def test_explanation_save_any_suffix_writes_format_or_raises(model, image_root, tmp_path):
    result = cfxlab.CellSwap(model, image_root).explain(image_root / "1 red/0.png")
    signatures = {
        "a.PDF": b"%PDF",
        "a.png": b"\x89PNG",
        "a.jpg": b"\xff\xd8",
        "a.svg": b"<?xml",
        "a.html": b"<!doctype",
        "a.json": b"{",
    }
    for name, signature in signatures.items():
        result.save(tmp_path / name)
        assert (tmp_path / name).read_bytes().lstrip().startswith(signature)
    for name in ("a.docx", "a"):
        with pytest.raises(cfxlab.UserError, match="End it in one of"):
            result.save(tmp_path / name)
        assert not (tmp_path / name).exists()


def create_untrained_geodesics(image_root, generator, cache_dir):
    preprocess = {"size": 32, "resize": 32, "mean": [0] * 3, "std": [1] * 3}
    model, robust, judge = (cfxlab.load_classifier(Patches(gain), preprocess=preprocess) for gain in (8, 3, 5))
    return cfxlab.Geodesics(model, image_root, generator=generator, perceptual=robust, judge=judge, cache_dir=cache_dir)


def test_geodesics_under_inference_mode_gives_same_record_and_keeps_generator_state(image_root, tmp_path):
    generator = Blur().train()
    with torch.inference_mode():
        actual = create_untrained_geodesics(image_root, generator, tmp_path / "first").explain(
            image_root / "1 red/0.png"
        )
    expected = create_untrained_geodesics(image_root, generator, tmp_path / "second").explain(
        image_root / "1 red/0.png"
    )
    assert actual.flipped
    assert actual.record == expected.record
    assert generator.training and generator.gain.requires_grad


def test_geodesics_mismatched_classes_raises_before_training(image_root, monkeypatch):
    monkeypatch.delattr("cfxlab.training.classifiers.load_or_train_network")
    model = cfxlab.load_classifier(Colours(), classes=["cat", "dog", "cow"], preprocess={"size": 32})
    with pytest.raises(cfxlab.UserError, match="other classes than the dataset"):
        cfxlab.Geodesics(model, image_root, check=False)


@pytest.mark.slow
def test_library_after_explaining_leaves_process_settings_unchanged(image_root):
    script = """
import logging, os, sys, warnings
from functools import partial
import lightning, numpy, timm, torch, torch._dynamo, torchvision  # their import side effects are not ours

def read_settings():
    loggers = [logging.getLogger(name) for name in ("", "lightning", "lightning.pytorch", "lightning.fabric")]
    backends = torch.backends
    return {
        "levels": [(logger.level, list(logger.handlers)) for logger in loggers],
        "filters": list(warnings.filters),
        "environment": dict(os.environ),
        "random": (torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist()),
        "torch": (torch.is_grad_enabled(), torch.get_num_threads(), torch.get_float32_matmul_precision()),
        "cudnn": (backends.cudnn.conv.fp32_precision, backends.cudnn.benchmark, backends.cudnn.deterministic),
    }

import scipy.special
from tests.support import Colours
network = Colours()
before = read_settings()
import cfxlab
from cfxlab.api import geodesics
for name in ("train_small_robust_network", "train_small_judge"):
    setattr(geodesics, name, partial(getattr(geodesics, name), size=16, widths=[4, 4], steps=3))
geodesics.train_small_generator = partial(geodesics.train_small_generator, size=16, latent=16, widths=[4, 4], steps=3)
model = cfxlab.load_classifier(network, preprocess={"size": 32})
for explainer_class in (cfxlab.CellSwap, partial(cfxlab.Geodesics, check=False)):
    explainer_class(model, sys.argv[1]).explain(sys.argv[1] + "/1 red/0.png")
print([name for name, value in read_settings().items() if value != before[name]])
"""
    process = subprocess.run([sys.executable, "-c", script, image_root], cwd=ROOT, capture_output=True, text=True)
    assert process.stdout.strip() == "[]", process.stderr[-3000:]


def test_explain_many_resized_images_match_single_results_with_pixel_boxes(image_root):
    for path in image_root.glob("*/*"):
        Image.open(path).resize((300, 200)).save(path)
    model = cfxlab.load_classifier(Colours(), preprocess={"size": 32, "resize": 40, "mean": [0] * 3, "std": [1] * 3})
    explainer = cfxlab.CellSwap(model, image_root)
    queries = sorted(image_root.glob("*/1*.png"))
    results = explainer.explain_many(iter(queries), distractors=2)
    assert results == [explainer.explain(query, distractors=2) for query in queries] and len(results) == 9
    for result in results:  # the model sees the 160 pixels around the center, as 4 cells of 40
        corners = [(70 + 40 * (cell % 4), 20 + 40 * (cell // 4)) for cell, _ in result.record["edits"]]
        assert result.boxes == [(x, y, x + 40, y + 40) for x, y in corners] != []
    with pytest.raises(cfxlab.UserError, match="call explain"):
        explainer.explain_many(queries[0])


def test_explain_many_any_input_type_gives_same_result(model, image_root, tmp_path):
    files = sorted(image_root.glob("*/*"))
    (tmp_path / "labels.csv").write_text("".join(f"{file};{file.parent.name}\n" for file in files))
    pairs = [(np.array(Image.open(file)), file.parent.name) for file in files]
    queries = [files[0], Image.open(files[0]), pairs[0][0], torch.from_numpy(pairs[0][0]).permute(2, 0, 1) / 255]
    for data in (image_root, tmp_path / "labels.csv", ImageFolder(image_root, lambda image: 0), pairs):
        explainer = cfxlab.CellSwap(model, data)
        results = explainer.explain_many(queries, "3 blue")
        assert (
            len({(result.flipped, result.record["source"], result.record["probabilities"][0]) for result in results})
            == 1
        )
        assert [result.record["source"] for result in explainer.explain_many(data, distractors=1)] == [
            name for _, name in pairs
        ]
