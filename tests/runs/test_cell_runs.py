import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import cfxlab
from cfxlab.cells.pairings import PairingStore
from cfxlab.cells.scoring.engine import Engine
from tests.support import CELLS, COLOR_JOB, Colours, read_edits, read_metrics, read_records

# A run on the `image_root` fixture. Rendering the report's figures would take most of its time.
JOB = [*COLOR_JOB, "dataset.root=photos", "pictures=0"]


def write_keypoints(image_root, x):
    """Write keypoints.csv with the part `tip` at (x, 3) in every image."""
    rows = "".join(f"{path.relative_to(image_root)},tip,{x},3\n" for path in image_root.glob("*/*"))
    Path("keypoints.csv").write_text("image,part,x,y\n" + rows)


def test_demo_writes_consistent_records_metrics_and_report(cli, tmp_path, capsys):
    cli("+experiment=demo", *CELLS, "solver.max_edits=3")
    (directory,) = tmp_path.glob("outputs/demo/*")
    metrics = read_metrics(directory)
    records = read_records(directory)
    assert metrics["format"] == 1
    assert metrics["queries"] == len(records) == 12 == metrics["flipped"] + metrics["failed"] + metrics["skipped"]
    assert metrics["flipped"] and metrics["failed"]
    assert metrics["flip_rate"] == metrics["flipped"] / 12
    assert metrics["edits"] == pytest.approx(np.mean([len(record["edits"]) for record in records]))
    assert metrics["edits_low"] < metrics["edits"] < metrics["edits_high"]
    assert len({record["label"] for record in records}) == 8
    assert {(record["status"], record["reason"]) for record in records} == {
        ("flipped", "the model predicts the target"),
        ("failed", "not flipped after max_edits=3"),
    }

    report = (directory / "report.html").read_text()
    assert report.count("inside the model changes its prediction") == metrics["flipped"]
    assert report.count("Swapping feature cells did not change") == metrics["failed"]
    assert str(directory / "report.html") in capsys.readouterr().out
    info = json.loads((directory / "run.json").read_text())
    assert info["config"]["solver"]["max_edits"] == 3
    assert info["versions"]["torch"]
    assert set(info["digests"]) == {"data", "keypoints", "code", "model"}


def test_run_probabilities_equal_those_of_swap_cells(cli, image_root):
    cli(*JOB, "hydra.run.dir=run")
    network = Colours()

    def compute_cells(name):
        return network.cells(torch.from_numpy(np.array(Image.open(image_root / name))).permute(2, 0, 1) / 255)

    head = torch.nn.Sequential(network.pool, torch.nn.Flatten(), network.fc)
    assert read_metrics("run")["accuracy"] == read_metrics("run")["flip_rate"] == 1
    for record in read_records("run"):
        distractors = torch.stack(list(map(compute_cells, record["distractors"])))
        expected = cfxlab.swap_cells(head, compute_cells(record["query"]), distractors, int(record["target"][0]) - 1)
        assert record["probabilities"] == pytest.approx(expected.probabilities, abs=1e-4)


@pytest.mark.slow
def test_run_with_cleared_cache_and_fewer_queries_gives_same_edits(cli, private_cache):
    cli("+experiment=demo", *CELLS, "pictures=0", "hydra.run.dir=all")
    cli("cache", "clear")
    cli("+experiment=demo", *CELLS, "pictures=0", "offset=7", "limit=3", "hydra.run.dir=subset")
    assert read_edits("subset") == read_edits("all")[7:10]


@pytest.mark.parametrize(("mode", "expected_count"), [([], 0), (["-m"], 12), (["-m", "memory_gb=0"], 0)])
def test_pairing_store_retains_scores_only_in_sweeps(cli, monkeypatch, mode, expected_count):
    stores = set()
    put = PairingStore.put
    monkeypatch.setattr(PairingStore, "put", lambda self, pairing: stores.add(self) or put(self, pairing))
    cli(*mode, "+experiment=demo", *CELLS, "pictures=0")
    assert [len(store._retained_sizes) for store in stores] == [expected_count]


def test_resume_completes_journal_and_rejects_other_settings_or_data(cli, run_cli_expect_error, image_root):
    arguments = [*JOB, "hydra.run.dir=run"]
    cli(*arguments)
    journal = Path("run/explanations.jsonl")
    expected_journal = journal.read_bytes()
    expected_metrics = read_metrics("run")
    journal.write_bytes(expected_journal[: len(expected_journal) // 2])
    cli(*arguments, "pictures=2")
    assert journal.read_bytes() == expected_journal
    assert read_metrics("run") == expected_metrics
    assert "holds results for seed=0, not 1" in run_cli_expect_error(*arguments, "seed=1")
    shutil.copy(image_root / "1 red/0.png", image_root / "1 red/1.png")
    assert "The data changed" in run_cli_expect_error(*arguments)
    assert journal.read_bytes() == expected_journal


@pytest.mark.parametrize("has_other_key", [False, True])
def test_repeated_command_resumes_in_its_unfinished_directory(cli, image_root, tmp_path, has_other_key):
    cli(*JOB)
    (directory,) = tmp_path.glob("outputs/folder/*")
    (directory / "report.html").unlink()
    if has_other_key:  # as after a release that adds a config key
        directory = directory.rename(directory.with_name("2026-12-01_10-00-00-0a1b2c3d"))
    cli(*JOB)
    assert list(tmp_path.glob("outputs/folder/*/report.html")) == [directory / "report.html"]


def test_repeated_command_after_revision_1_run_starts_new_directory(cli, image_root, tmp_path):
    cli(*JOB)
    (directory,) = tmp_path.glob("outputs/folder/*")
    directory = directory.rename(directory.with_name("2026-12-01_10-00-00-0a1b2c3d"))
    (directory / "report.html").unlink()
    info = json.loads((directory / "run.json").read_text())
    del info["revision"]
    (directory / "run.json").write_text(json.dumps(info))
    cli(*JOB)
    (report,) = tmp_path.glob("outputs/folder/*/report.html")
    assert report.parent != directory


@pytest.mark.slow
def test_run_with_changed_keypoints_weights_or_images_ignores_stale_cache(cli, image_root):
    def run_with_warm_and_cold_cache(name):
        arguments = [*JOB, "dataset.keypoints=keypoints.csv", "model.checkpoint=weights.pt", "loss.lambda2=1"]
        cli(*arguments, f"hydra.run.dir={name}")
        cli(*arguments, f"hydra.run.dir={name}-cold", f"cache_dir={name}-cache")
        assert read_records(name) == read_records(f"{name}-cold")
        return read_records(name)

    write_keypoints(image_root, 3)
    torch.save(Colours().state_dict(), "weights.pt")
    original = run_with_warm_and_cold_cache("original")
    assert all(record["edits"][0][0] == 0 and record["parts"][0] == ["tip"] for record in original)
    write_keypoints(image_root, 30)
    new_keypoints = run_with_warm_and_cold_cache("keypoints")
    torch.save({key: value * 2 for key, value in Colours().state_dict().items()}, "weights.pt")
    new_weights = run_with_warm_and_cold_cache("weights")
    for path in image_root.glob("*/*"):
        Image.open(path).rotate(90).save(path)
    new_images = run_with_warm_and_cold_cache("images")
    assert original != new_keypoints != new_weights != new_images


def test_run_with_corrupt_image_skips_only_that_image(cli, image_root, capsys):
    cli(*JOB, "hydra.run.dir=clean")
    (image_root / "1 red/bad.jpg").write_bytes(b"\xff\xd8 not an image")
    cli(*JOB, "pictures=null", "hydra.run.dir=corrupt")
    *others, skipped = read_records("corrupt")
    assert others == read_records("clean")
    assert skipped["query"] == "1 red/bad.jpg"
    assert read_metrics("corrupt")["skipped"] == 1
    assert "bad.jpg" in capsys.readouterr().err


def test_run_with_confusion_target_uses_the_confusion_matrix(cli, image_root):
    for index in range(6):
        (image_root / f"3 blue/{index}.png").rename(image_root / f"1 red/blue {index}.png")
    cli(*JOB, "target=confusion", "dataset.test_share=1", "hydra.run.dir=run")
    keys = ("label", "source", "target", "reason")
    assert {tuple(record[key] for key in keys) for record in read_records("run")} == {
        ("1 red", "1 red", "3 blue", "the model predicts the target"),
        ("1 red", "3 blue", None, "misclassified"),
        ("2 green", "2 green", None, "its class is never mistaken for another"),
        ("3 blue", "3 blue", None, "its class is never mistaken for another"),
    }


def test_run_with_wrong_class_order_warns_until_classes_are_given(cli, image_root, capsys):
    (image_root / "1 red").rename(image_root / "red")
    cli(*JOB, "hydra.run.dir=wrong")
    assert "near chance" in capsys.readouterr().err
    Path("classes.txt").write_text("RED\r\n2 green\r\n\r\n3 blue\r\n", "utf-8-sig")
    cli(*JOB, "model.classes=classes.txt", "hydra.run.dir=right")
    assert read_metrics("right")["accuracy"] == 1
    assert "near chance" not in capsys.readouterr().err


def test_sweep_with_markup_in_class_names_escapes_them(cli, image_root):
    (image_root / "1 red").rename(image_root / "<script>é")
    (image_root / "2 green").rename(image_root / "=1+1 $x_")
    classes = "model.classes=['<script>é','=1+1 $x_','3 blue']"
    cli("-m", *JOB, "pictures=2", classes, "target='<script>é','=1+1 $x_'", "hydra.sweep.dir=sweep")
    for report in Path("sweep").rglob("report.html"):
        assert "<script>é" not in report.read_text()
        assert "&lt;script&gt;" in report.read_text()
    for table in ("trials.csv", "tables/results.csv"):
        assert ",'=1+1 $x_," in Path("sweep", table).read_text()
    assert r"=1+1 \$x\_" in Path("sweep/tables/results.tex").read_text()


@pytest.mark.slow
def test_run_out_of_memory_halves_the_batch(cli, run_cli_expect_error, image_root, monkeypatch):
    cli(*JOB, "hydra.run.dir=unlimited")
    run = Engine.run
    max_batch_size = 2

    def run_with_limited_memory(self, searches, **options):
        if len(searches) > max_batch_size:
            raise torch.OutOfMemoryError
        return run(self, searches, **options)

    monkeypatch.setattr(Engine, "run", run_with_limited_memory)
    cli(*JOB, "hydra.run.dir=limited")
    assert read_records("limited") == read_records("unlimited")
    max_batch_size = 0
    assert "ran out of memory" in run_cli_expect_error(*JOB, "hydra.run.dir=exhausted")


def test_run_with_nan_logits_skips_only_that_query(cli, run_cli_expect_error, image_root, monkeypatch):
    Image.new("RGB", (32, 32), "white").save(image_root / "3 blue/white.png")
    forward = Colours.forward
    monkeypatch.setattr(Colours, "forward", lambda self, images: forward(self, images + 0 * (0.99 - images).log()))
    cli(*JOB, "dataset.test_share=1", "hydra.run.dir=run")
    unflipped = [(record["query"], record["reason"]) for record in read_records("run") if record["status"] != "flipped"]
    assert unflipped == [("3 blue/white.png", "the model gave NaN")]
    torch.save({key: value * torch.nan for key, value in Colours().state_dict().items()}, "nan.pt")
    assert "gives NaN" in run_cli_expect_error(*JOB, "model.checkpoint=nan.pt")


@pytest.mark.slow
def test_train_task_writes_a_checkpoint_that_a_run_loads(cli, image_root):
    arguments = ["+experiment=folder", "solver=screened", "dataset.root=photos", "logger=none", "pictures=1"]
    cli(*arguments, "model.preprocess.size=64", "task=train", "train.epochs=2", "train.batch=8", "hydra.run.dir=train")
    cli(*arguments, "model.checkpoint=train/model.safetensors", "hydra.run.dir=run")
    tuned = cfxlab.load_classifier("resnet18.a1_in1k", "train/model.safetensors")
    pretrained = cfxlab.load_classifier("resnet18.a1_in1k")
    assert not torch.equal(tuned.network.conv1.weight, pretrained.network.conv1.weight)
    assert read_metrics("run")["accuracy"] == pytest.approx(read_metrics("train")["accuracy"])
    assert read_metrics("run")["flipped"]


@pytest.mark.slow
@pytest.mark.shared
def test_cub_table_on_real_images_ranks_parts_loss_above_baseline(cli, shared, tmp_path):
    source = shared / "data/CUB_200_2011"
    subset = tmp_path / "cub"
    subset.mkdir()
    for path in source.iterdir():
        if path.name != "images.txt":
            (subset / path.name).symlink_to(path)
    crows = [line for line in (source / "images.txt").read_text().splitlines() if "_Crow/" in line]
    (subset / "images.txt").write_text("\n".join(crows[::2]))
    overrides = [f"dataset.root={subset}", "solver=screened", "limit=8", "pictures=1", "logger=none"]
    cli("+experiment=cub_table", *overrides, "hydra.sweep.dir=table")
    rows = [read_metrics(f"table/{trial}") for trial in range(5)]
    assert all(row["flipped"] >= 3 for row in rows)
    assert rows[4]["same_kp"] > rows[1]["same_kp"] + 0.3


def test_run_with_mirrored_distractors_mirrors_their_keypoints(cli, image_root):
    write_keypoints(image_root, 3)
    parts = ["dataset.keypoints=keypoints.csv", "loss.lambda2=10", "solver=beam", "solver.rewarded_only=true"]
    cli(*JOB, *parts, "pool=mirrored", "pictures=2", "hydra.run.dir=run")
    cell_count = 16
    used_cells = {
        (record["distractors"][cell // cell_count].endswith("(mirrored)"), cell % cell_count)
        for record in read_records("run")
        for _, cell in record["edits"]
    }
    assert used_cells == {(False, 0), (True, 3)}
