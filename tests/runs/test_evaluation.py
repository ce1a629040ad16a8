"""`queries=errors`, and the `predictions.csv` of a per-query run."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from scipy.stats import binomtest

from cfxlab.core import method
from cfxlab.core.records import Record, Status
from cfxlab.report.run import select_records_to_render
from cfxlab.runs import evaluation
from tests.support import COLOR_JOB, UNTRAINED_PCG, read_metrics, read_records, write_images

JOB = [*COLOR_JOB, "dataset.root=photos", "hydra.run.dir=run"]
METHODS = {
    "cells": [*JOB, "target=confusion"],
    "transplant": [*JOB, "solver=transplant", "aux=none", "distractors=2"],
    "latent": [*UNTRAINED_PCG, "dataset.root=photos", "hydra.run.dir=run"],
}
ERRORS = {"test/1 red/0.png": "2 green", "test/1 red/1.png": "3 blue", "test/2 green/0.png": "3 blue"}


@pytest.fixture
def mislabeled_root(tmp_path):
    """A dataset with 12 test images, of which those in `ERRORS` have the color of another class."""
    source = write_images(tmp_path / "source", count=8)
    root = tmp_path / "photos"
    for path in source.glob("*/*"):
        destination = root / ("test" if int(path.stem) < 4 else "train") / path.relative_to(source)
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, destination)
    extra = write_images(tmp_path / "extra", count=11)
    for index, (name, color) in enumerate(ERRORS.items()):
        shutil.copy(extra / color / f"{8 + index}.png", root / name)
    return root


@pytest.mark.parametrize(
    "name", ["cells", *(pytest.param(name, marks=pytest.mark.slow) for name in ("transplant", "latent"))]
)
def test_queries_errors_with_limit_explains_mistakes_toward_true_class(cli, mislabeled_root, capsys, name):
    cli(*METHODS[name], "queries=errors", "limit=2")
    records = read_records("run")
    assert sorted(record["label"] for record in records) == ["1 red", "2 green"]
    for record in records:
        assert (record["source"], record["target"]) == (ERRORS[record["query"]], record["label"])
        assert record["is_correct"] is False
    assert "misclassifies 3 of the 12 labeled test images" in capsys.readouterr().err
    assert "Label: 2 green · Prediction: 3 blue (misclassified)" in Path("run/report.html").read_text("utf-8")
    table = pd.read_csv("run/predictions.csv").set_index("image")
    assert table.loc[~table["correct"], "prediction"].to_dict() == ERRORS
    assert table["correct"].mean() == read_metrics("run")["accuracy"] == 0.75


@pytest.mark.parametrize("name", ["cells", pytest.param("latent", marks=pytest.mark.slow)])
def test_queries_errors_perfect_model_finishes_with_message(cli, image_root, capsys, name):
    cli(*METHODS[name], "queries=errors", "+thresholds.accuracy=1")
    assert "no errors to explain" in capsys.readouterr().err
    assert read_metrics("run")["queries"] == 0


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["queries=mistakes"], "must be all or errors"),
        (["queries=errors", "offset=3"], "misclassifies 3 test images, and offset=3"),
        (["queries=errors", "image=photos/test/1 red/0.png"], "can't be combined with image"),
        (["queries=errors", "dataset.root=photos/test/1 red", "model.classes=[a,b,c]"], "needs labels"),
        (["queries=errors", "model.classes=[a,b,c]", "model.fit=false"], "labels that are classes of the model"),
    ],
)
def test_queries_errors_unusable_is_rejected(run_cli_expect_error, mislabeled_root, arguments, expected):
    assert expected in run_cli_expect_error(*JOB, *arguments)


def test_accuracy_images_large_test_split_is_sampled_unless_all(cli, mislabeled_root, monkeypatch):
    for module in (method, evaluation):
        monkeypatch.setattr(module, "ACCURACY_SAMPLE_SIZE", 5)
    monkeypatch.setattr(evaluation, "MAX_AUTO_TEST_IMAGES", 11)
    for option, expected_count in (("auto", 5), ("all", 12)):
        cli(*JOB, "limit=1", "pictures=0", f"accuracy_images={option}")
        metrics = read_metrics("run")
        correct = pd.read_csv("run/predictions.csv")["correct"]
        assert (len(correct), correct.mean()) == (expected_count, metrics["accuracy"])
        assert ("accuracy_note" in metrics) == ("accuracy_low" in metrics) == (option == "auto")


def test_select_records_to_render_late_mistakes_fill_a_third():
    records = [Record(query=str(n), status=Status.FLIPPED, measures={}, is_correct=n < 20) for n in range(30)]
    assert [int(record.query) for record in select_records_to_render(records, 6)] == [0, 1, 2, 3, 20, 21]


def test_group_column_run_counts_each_group_once_in_intervals(cli, image_root):
    rows = [
        f"{path.relative_to(image_root)},{path.parent.name},"
        + (f"test,{path.parent.name}" if int(path.stem) < 4 else "train,")
        for path in sorted(image_root.glob("*/*"))
    ]
    (image_root / "labels.csv").write_text("\n".join(["path,label,split,patient", *rows]))
    cli(*JOB, "dataset.root=photos/labels.csv", "dataset.group_column=patient", "limit=null", "pictures=0")
    metrics = read_metrics("run")
    assert metrics["flipped"] == metrics["queries"] == 12
    assert metrics["flip_rate_low"] == pytest.approx(binomtest(3, 3).proportion_ci(method="wilson").low)
    assert pd.read_csv("run/predictions.csv")["group"].nunique() == 3
