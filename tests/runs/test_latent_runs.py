from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torchvision import transforms

import cfxlab
from cfxlab.latent.networks import LatentNetworks
from cfxlab.latent.pcg import PCG
from tests.models.layouts import (
    create_nvidia_weights,
    save_ada_pickle,
    save_robust_checkpoint,
    save_rosinality_checkpoint,
)
from tests.networks import Blur, Patches
from tests.support import (
    LATENT_ON_COLORS,
    UNTRAINED_PCG,
    Colours,
    randomize_batch_norm,
    read_metrics,
    read_records,
    read_report_cards,
    read_trials,
    write_images,
)

JOB = [*UNTRAINED_PCG, "dataset.root=photos"]  # on the `image_root` fixture


@pytest.mark.parametrize("output_mode", ["photo", "generator"])
def test_pcg_run_predictions_match_the_users_pipeline(cli, image_root, output_mode):
    for index, path in enumerate(sorted(image_root.glob("*/*"))):  # wide images, whose sides only the model sees
        wide_image = Image.new("RGB", (64, 32), tuple(200 * np.eye(3, dtype=int)[index % 3] * (index % 2)))
        wide_image.paste(Image.open(path), (16, 0))
        wide_image.save(path)
    overrides = ["model.preprocess.squash=true", "model.preprocess.resize=40", "dataset.test_share=0.5", "limit=18"]
    cli(*JOB, *overrides, f"picture={output_mode}", "hydra.run.dir=run")
    pipeline = transforms.Compose([transforms.Resize((40, 40)), transforms.CenterCrop(32), transforms.ToTensor()])

    def predict_reference(image):
        return Patches()(pipeline(image)[None])[0].softmax(0).detach()

    classes = sorted(path.name for path in image_root.iterdir())
    records = read_records("run")
    metrics = read_metrics("run")
    sources = [classes[predict_reference(Image.open(image_root / record["query"])).argmax()] for record in records]
    assert [record["source"] for record in records] == sources
    assert 0.5 < metrics["accuracy"] == np.mean([record["label"] == record["source"] for record in records]) < 1
    assert metrics["flipped"] >= 5

    report_images = {query: images for query, _, images in read_report_cards("run")}
    run = cfxlab.load_run("run")
    for record in (record for record in records if record["path"]):
        query = record["query"]
        counterfactual = Image.open(Path("run", record["path"]).with_suffix(".png"))
        if output_mode == "photo":  # at the query's size, and changed only in the square that the generator renders
            changed = np.array(Image.open(Path("run", record["counterfactual"]))) != Image.open(image_root / query)
            assert Image.fromarray(changed.any(2)).getbbox() == (16, 0, 48, 32) == tuple(record["regions"][0]["box"])
            assert np.array_equal(run[query].counterfactual, counterfactual)
        probabilities = predict_reference(counterfactual)
        assert classes[probabilities.argmax()] == record["predicted"]
        assert (record["predicted"] == record["target"]) == (record["status"] == "flipped")
        target_probability = probabilities[classes.index(record["target"])].item()
        assert record["probabilities"]["Phase 2"][-1] == pytest.approx(target_probability, abs=1e-4)
        assert np.array_equal(counterfactual, report_images[query][f"Counterfactual: {record['predicted']}"])


@pytest.mark.slow
def test_pcg_run_with_trained_networks_reports_metrics_and_explains_missing_ones(cli, image_root):
    cli("+experiment=folder_pcg", *LATENT_ON_COLORS, "dataset.root=photos", "hydra.run.dir=run")
    metrics = read_metrics("run")
    assert metrics["flipped"] >= 3
    for record in (record for record in read_records("run") if record["path"]):
        arrays = np.load(Path("run", record["path"]))
        expected_l1 = np.abs(arrays["query"] / 255 - arrays["counterfactual"] / 255).mean()
        assert record["measures"]["l1"][0] == pytest.approx(expected_l1, abs=1e-6)

    report = Path("run/report.html").read_text()
    assert metrics["fid"] is None
    assert "needs 50" in metrics["fid_note"]
    assert metrics["lpips_network"].startswith("stand-in")
    for text in (metrics["fid_note"], "LPIPS (stand-in)", "Phase 1", "Phase 2", "Difference", "image/webp"):
        assert text in report


def test_latent_run_with_enough_samples_reports_fid(cli, tmp_path):
    write_images(tmp_path / "photos", count=36)
    overrides = ["dataset.test_share=0.5", "limit=null", "batch=64", "pictures=0"]
    cli(*JOB, *overrides, "solver=vsgd", "hydra.run.dir=run")
    metrics = read_metrics("run")
    assert metrics["fid"] > 0
    assert metrics["r_fid"] > 0
    assert metrics["fid_samples"] == metrics["flipped"] + metrics["failed"]


@pytest.mark.slow
def test_solver_sweep_writes_comparison_figures_and_table(cli, image_root):
    cli("-m", *JOB, "solver=revise,vsgd,rsgd,rsgd_c,pcg", "solver.steps=10", "pictures=1", "hydra.sweep.dir=sweep")
    assert [row["state"] for row in read_trials("sweep")] == ["COMPLETE"] * 5
    for name in ("figures/counterfactuals.pdf", "figures/fronts.png", "tables/results.tex"):
        assert Path("sweep", name).stat().st_size > 200


@pytest.mark.slow
def test_geometry_sweep_bends_paths_between_the_same_endpoints(cli, image_root):
    geometries = "geometry=straight,pixel,standard,robust"
    cli("-m", *JOB, "solver.segments=4", geometries, "pictures=1", "hydra.sweep.dir=sweep")
    assert [row["state"] for row in read_trials("sweep")] == ["COMPLETE"] * 4
    for name in ("tables/equal_margins.tex", "figures/geometries.png"):
        assert Path("sweep", name).stat().st_size > 200
    path = next(record["path"] for record in read_records("sweep/0") if record["path"])
    straight, *curved_paths = (np.load(f"sweep/{trial}/{path}")["latents"][0] for trial in range(4))
    np.testing.assert_allclose(straight, np.linspace(straight[0], straight[-1], 5), atol=1e-4)
    for curved in curved_paths:
        assert np.abs(curved - straight).max() > 0.01
        assert np.array_equal(curved[[0, -1]], straight[[0, -1]])


@pytest.mark.slow
def test_lambda_study_computes_phase_one_once(cli, private_cache, image_root, monkeypatch):
    phase_one_calls = []
    compute_cached = LatentNetworks.compute_cached

    def compute_and_count(self, arguments, compute, *rest):
        def record_call():
            phase_one_calls.append(isinstance(arguments[0], PCG))
            return compute()

        return compute_cached(self, arguments, record_call, *rest)

    monkeypatch.setattr(LatentNetworks, "compute_cached", compute_and_count)
    cli(
        "+experiment=pcg_study_lambda",
        *LATENT_ON_COLORS,
        "generator.grey=false",
        "dataset=folder",
        "dataset.root=photos",
        "solver.segments=3",
        "limit=4",
        "objectives=[+semantic_margin,-r_lpips]",
        "hydra.sweeper.n_trials=4",
        "hydra.sweep.dir=study",
    )
    assert len({row["r_lpips"] for row in read_trials("study")}) == 4
    assert sum(phase_one_calls) == 2  # for the study's queries, and for the held-out ones


@pytest.mark.slow
@pytest.mark.parametrize("experiment", ["afhq_pcg", "ffhq_pcg"])
def test_poster_experiment_with_narrow_networks_flips_queries(cli, image_root, tmp_path, monkeypatch, experiment):
    if experiment == "afhq_pcg":
        generator_path = tmp_path / "generator.pkl"
        save_ada_pickle(generator_path, create_nvidia_weights())
    else:
        generator_path = tmp_path / "generator.pt"
        save_rosinality_checkpoint(generator_path)

    def create_narrow_model(name, weights=None, **options):
        if name == "resnet50":
            block = torchvision.models.resnet.Bottleneck
            return torchvision.models.ResNet(block, [1] * 4, width_per_group=4, **options)
        return timm.create_model(name, channels=(8, 8, 8, 8), **options)

    monkeypatch.setattr(torchvision.models, "get_model", create_narrow_model)
    for name in ("resnet50", "resnet18"):
        save_robust_checkpoint(tmp_path / f"{name}.ckpt", randomize_batch_norm(create_narrow_model(name)))
    cli(
        f"+experiment={experiment}",
        "dataset.root=photos",
        f"generator.checkpoint={generator_path}",
        "perceptual.checkpoint=resnet50.ckpt",
        "judge.checkpoint=resnet18.ckpt",
        "model=custom",
        f"model.network._target_={Colours.__module__}.{Colours.__name__}",
        "model.preprocess.size=32",
        "metric=stand_in",
        "inversion.steps=25",
        "+inversion.agreement=5",
        "solver.steps=3",
        "loss.steps=5",
        "solver.chunk=5",
        "limit=3",
        "logger=none",
        "hydra.run.dir=run",
    )
    assert read_metrics("run")["flipped"]
    assert read_metrics("run")["r_lpips"] > 0


def test_pcg_run_query_misreconstructed_by_generator_is_skipped(cli, image_root):
    # Bright red lines on blue: the model responds most strongly to the lines, which the generator blurs away.
    pixels = np.zeros((32, 32, 3), np.uint8) + np.uint8([0, 0, 120])
    pixels[::8] = 255, 0, 0
    Image.fromarray(pixels).save("lines.png")
    model = "model.network._target_=tests.networks.Brightest"
    cli(*JOB, model, "image=lines.png", "picture=generator", "hydra.run.dir=run")
    (record,) = read_records("run")
    assert record["source"] == "1 red"
    assert record["status"] == "skipped"
    assert read_metrics("run")["changed_by_generator"] == 1


@pytest.mark.parametrize("robust_weight", [3, 0])
def test_pcg_run_reports_robust_loss_only_if_used(cli, image_root, robust_weight):
    cli(*JOB, "limit=1", f"loss.robust={robust_weight}", "hydra.run.dir=run")
    ((_, sentence, _),) = read_report_cards("run")
    assert ("second_model" in read_records("run")[0]) == ("a second model" in sentence) == bool(robust_weight)


def test_pcg_run_without_second_model_has_the_posters_loss_and_geometry(cli, image_root):
    cli(*JOB, "limit=1", "second_model=none", "hydra.run.dir=run")
    config = cfxlab.load_run("run").config
    assert "second_model" not in read_records("run")[0]
    assert (config["loss"]["robust"], config["loss"]["weight"], config["energy_layers"]) == (0, 10000, 2)
    assert config["geometry"]["_target_"].endswith("create_robust_geometry")


@pytest.mark.slow
def test_solver_sweep_with_standard_lpips_compares_fronts_by_it_too(cli, image_root, monkeypatch):
    class MeanDifference(torch.nn.Module):
        def forward(self, first, second):
            return (first - second).abs().mean((1, 2, 3)) / 2  # its inputs are in [-1, 1]

    monkeypatch.setattr("cfxlab.latent.image_metrics.load_lpips", lambda name: MeanDifference())
    cli("-m", *JOB, "metric=lpips", "geometry=pixel,robust", "pictures=1", "hydra.sweep.dir=sweep")
    for record in read_records("sweep/0"):
        assert record["stops"][-1][4] == pytest.approx(record["measures"]["l1"][0], abs=1e-5)
    assert read_metrics("sweep/0")["lpips_network"] == "standard: VGG-16"
    assert read_metrics("sweep/0")["fid_network"].startswith("stand-in")
    assert Path("sweep/figures/fronts_lpips.png").stat().st_size > 200


@pytest.mark.parametrize(("exemplars", "expects_nearest"), [("32", False), ("null", True)])
def test_pcg_run_exemplar_is_typical_unless_exemplars_is_null(cli, image_root, exemplars, expects_nearest):
    Image.new("RGB", (32, 32), (130, 60, 60)).save("query.png")
    for name in ("a", "b", "c", "d"):  # several, so that one is in the training split
        Image.new("RGB", (32, 32), (100, 110 + ord(name) % 4, 60)).save(image_root / f"2 green/borderline {name}.png")
    cli(*JOB, "image=query.png", "target=2 green", f"exemplars={exemplars}", "pictures=0", "hydra.run.dir=run")
    assert ("borderline" in read_records("run")[0]["exemplar"]) == expects_nearest


@pytest.mark.parametrize("task", ["explain", "train"])
def test_pcg_run_with_too_few_images_is_rejected_before_training(run_cli_expect_error, image_root, monkeypatch, task):
    monkeypatch.delattr("cfxlab.training.classifiers.load_or_train_network")
    message = run_cli_expect_error("+experiment=folder_pcg", "dataset.root=photos", f"task={task}", "logger=none")
    assert "at least 512 training images" in message
    assert "+experiment=folder" in message


def test_pcg_run_with_weak_judge_is_rejected_before_loading_generator(run_cli_expect_error, image_root):
    message = run_cli_expect_error(*JOB, "judge.network.gain=0", "generator._target_=tests.networks.Missing")
    assert "judges its results is right on 33%" in message
    assert "Transplants" in message


def test_pcg_run_with_weak_judge_and_no_check_omits_its_metrics(cli, image_root):
    cli(*JOB, "judge.network.gain=0", "check=false", "hydra.run.dir=run")
    metrics = read_metrics("run")
    assert metrics["flipped"]
    assert metrics["cout"] is not None
    assert metrics["lpips"] > 0
    for name in ("judge_agreement", "semantic_margin", "r_lpips", "r_fid"):
        assert metrics[name] is None
        assert "too weak" in metrics[f"{name}_note"]
        assert not any(name in record["measures"] or record["stops"] for record in read_records("run"))


def test_pcg_run_with_generator_that_loses_the_class_is_rejected(run_cli_expect_error, image_root, monkeypatch):
    forward = Blur.forward
    monkeypatch.setattr(Blur, "forward", lambda self, z: forward(self, z)[:, :1].expand(-1, 3, -1, -1))
    assert "keeps the model's class for 33%" in run_cli_expect_error(*JOB)


def test_pcg_run_with_nan_path_skips_only_that_query(cli, image_root, monkeypatch):
    solve = PCG.solve

    def solve_with_nan(self, problem):
        solution = solve(self, problem)
        solution.paths["Phase 2"][0, -1] = torch.nan
        return solution

    monkeypatch.setattr(PCG, "solve", solve_with_nan)
    cli(*JOB, "limit=2", "hydra.run.dir=run")
    outcomes = [(record["status"], "NaN" in record["reason"]) for record in read_records("run")]
    assert outcomes == [("skipped", True), ("flipped", False)]
