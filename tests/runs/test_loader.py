"""`load_run` and `cfxlab analyse RUN RUN`. `tests/test_formats.py` covers the runs of earlier releases."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cfxlab
from tests.support import COLOR_JOB, ROOT, UNTRAINED_PCG, read_metrics, read_records, read_report_cards

JOB = [*COLOR_JOB, "dataset.root=photos", "pictures=0"]


def test_load_run_from_another_working_directory_matches_stored_files(cli, image_root, tmp_path, monkeypatch):
    cli(*JOB, "pictures=null", "hydra.run.dir=run")
    monkeypatch.chdir(image_root)
    directory = tmp_path / "run"
    run = cfxlab.load_run(directory)
    assert run.metrics == read_metrics(directory)
    assert [run[query].record for query in run] == read_records(directory)
    assert run.table["edits"].mean() == pytest.approx(run.metrics["edits"])
    assert run[0] == run[run.table["query"][0]]
    assert list(run.table["edits_list"].map(len)) == list(run.table["edits"])
    for query, sentence, images in read_report_cards(directory):
        card = run[query].card
        assert sentence.startswith(card.sentence.removesuffix("."))
        assert np.array_equal(card.pictures[card.result].image(), [*images.values()][-1])
    with pytest.raises(KeyError, match="no query"):
        run["absent.png"]


def test_load_run_with_moved_or_changed_images_renders_only_unchanged_ones(cli, image_root, tmp_path):
    cli(*JOB, "hydra.run.dir=run")
    moved_root = image_root.rename(tmp_path / "moved")
    assert not cfxlab.load_run("run")[0].card.pictures
    assert cfxlab.load_run("run", photos=moved_root)[0].card.pictures
    shutil.copy(moved_root / "1 red/0.png", moved_root / "1 red/1.png")
    assert not cfxlab.load_run("run", photos=moved_root)[0].card.pictures


def test_load_run_sweep_directory_is_rejected_with_hint():
    with pytest.raises(cfxlab.UserError, match="numbered subdirectories"):
        cfxlab.load_run(ROOT / "tests/fixtures/study")


def test_load_run_with_custom_targets_imports_no_code(tmp_path, monkeypatch):
    directory = shutil.copytree(ROOT / "tests/fixtures/run", tmp_path / "run")
    (tmp_path / "untrusted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    info = json.loads((directory / "run.json").read_text())
    info["config"] |= {"dataset": {"_target_": "untrusted.f"}, "method": {"name": "x", "declaration": "untrusted.X"}}
    (directory / "run.json").write_text(json.dumps(info))
    assert "changed the model's prediction" in repr(cfxlab.load_run(directory)[0])


@pytest.mark.slow
def test_analyze_runs_compares_their_common_queries(cli, run_cli_expect_error, image_root, capsys):
    cli(*JOB, "distractors=1", "hydra.run.dir=few")
    cli(*JOB, "offset=2", "hydra.run.dir=many")
    cli(*UNTRAINED_PCG, "dataset.root=photos", "limit=null", "pictures=0", "hydra.run.dir=pcg")
    cli("analyse", "few", "many", "pcg")
    report = Path(capsys.readouterr().out.split("Report: ")[-1].strip())
    with report.with_suffix(".csv").open(encoding="utf-8") as file:
        rows = {(row["Run"], row["Metric"]): row for row in csv.DictReader(file)}
    edit_counts = {name: [len(record["edits"]) for record in read_records(name)] for name in ("few", "many")}
    expected_difference = np.mean(edit_counts["many"]) - np.mean(edit_counts["few"][2:])
    assert float(rows["many", "Edits"]["Difference"]) == pytest.approx(expected_difference, abs=0.01) != 0
    assert rows["many", "Edits"]["Queries"] == "7"
    assert ("pcg", "Flip rate") in rows
    assert ("pcg", "Edits") not in rows
    assert [report.read_text("utf-8").count(f'alt="{name}"') for name in ("Query", "few", "many", "pcg")] == [7] * 4
    assert "Name a second" in run_cli_expect_error("analyse", "few")
    cli(*JOB, "limit=2", "hydra.run.dir=first")
    assert "no query in common" in run_cli_expect_error("analyse", "first", "many")


@pytest.mark.slow
def test_load_run_transplant_keeps_counterfactual_when_saved(cli, image_root):
    cli(*JOB, "solver=transplant", "aux=none", "limit=1", "hydra.run.dir=run")
    explanation = cfxlab.load_run("run")[0]
    explanation.save("saved.json")
    reloaded = cfxlab.Explanation.load("saved.json")
    assert reloaded == explanation
    assert np.array_equal(reloaded.counterfactual, Image.open(Path("run", explanation.record["counterfactual"])))
    assert explanation.boxes


def write_label_file(image_root, path, base_directory):
    rows = [f"{file.relative_to(base_directory)},{file.parent.name}" for file in sorted(image_root.glob("*/*"))]
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(["path,label", *rows]))


def remove_info_field(directory, name):
    path = Path(directory, "run.json")
    path.write_text(json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key != name}))


@pytest.mark.parametrize("has_image_folder", [True, False])
def test_load_run_label_file_from_another_working_directory_finds_images(
    cli, image_root, tmp_path, monkeypatch, has_image_folder
):
    write_label_file(image_root, tmp_path / "tables/labels.csv", image_root if has_image_folder else tmp_path)
    overrides = ["dataset.image_folder=photos"] if has_image_folder else []
    cli(*JOB, "dataset.root=tables/labels.csv", *overrides, "limit=1", "hydra.run.dir=run")
    run = cfxlab.load_run("run")
    monkeypatch.chdir(image_root / "1 red")
    assert run[0].card.pictures
    assert Path.cwd() == image_root / "1 red"
    if has_image_folder:
        monkeypatch.chdir(tmp_path)
        image_root.rename("moved")
        assert cfxlab.load_run("run", photos="moved")[0].card.pictures


@pytest.mark.parametrize("has_working_directory", [True, False])
def test_load_run_moved_with_its_images_finds_them(cli, image_root, tmp_path, has_working_directory):
    cli(*JOB, "limit=1", "hydra.run.dir=outputs/run")
    if not has_working_directory:  # as in the runs of cfxlab 0.2
        remove_info_field("outputs/run", "working_folder")
    (tmp_path / "project").mkdir()
    for name in ("photos", "outputs"):
        shutil.move(name, "project")
    assert cfxlab.load_run("project/outputs/run")[0].card.pictures


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.classes=['1 red, scarlet','2 green, lime','3 blue']"],
        [
            "model.multi_label=true",
            "model.label=2 green",
            "model.network._target_=tests.models.test_labels.MultiLabelColors",
        ],
    ],
)
def test_analyze_runs_accuracy_equals_stored_metric(cli, image_root, overrides):
    cli(*JOB, *overrides, "hydra.run.dir=first")
    shutil.copytree("first", "second")
    cli("analyse", "first", "second")
    with next(Path("first/comparisons").glob("*.csv")).open(encoding="utf-8") as file:
        accuracy = next(row["first"] for row in csv.DictReader(file) if row["Metric"].startswith("Accuracy"))
    assert accuracy == f"{read_metrics('first')['accuracy']:.1%}" == "100.0%"
