"""`cfxlab analyse RUN RUN` on two models: the paired accuracy, the images that changed, and the cues."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cfxlab.data.base import Dataset, Sample
from cfxlab.report.predictions import PREDICTIONS_FILE, serialize_predictions
from cfxlab.runs.storage.run_directory import RunDirectory, RunInfo
from tests.support import COLOR_JOB, ROOT, Colours


def read_table(baseline, pattern="*.csv"):
    (path,) = Path(baseline, "comparisons").glob(pattern)
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_report(baseline):
    return next(Path(baseline, "comparisons").glob("*.html")).read_text("utf-8")


def write_run(name, method, content, correct, *, model=None, groups=None, digest_prefix="", **options):
    """Write an audit or a repair whose model classifies image n correctly if `correct[n]`."""
    directory = RunDirectory(name)
    directory.write_info(RunInfo(config={"method": {"name": method}}, digests={"model": model or name}))
    directory.write_json("findings.json" if method == "audit" else "repair.json", content)
    samples = [
        Sample(f"{n}.png", 0, "test", digest=f"{digest_prefix}{n}", group=groups and groups[n])
        for n in range(len(correct))
    ]
    logits = np.array([[1, 0] if is_correct else [0, 1] for is_correct in correct], float)
    classes = ["a", "b"]
    content = serialize_predictions(Dataset(classes, samples), samples, classes, [0] * len(samples), logits, **options)
    directory.write(PREDICTIONS_FILE, content)


def create_finding(finding_id, cue_hash, effect, name=None):
    estimates = {"effect": effect, "effect_low": effect - 0.1, "effect_high": effect + 0.1}
    estimates |= {f"logit_{key}": 10 * value for key, value in estimates.items()}
    return {"id": finding_id, "class": "a", "kind": "patch", "name": name, "cue_hash": cue_hash, **estimates}


def test_compare_two_models_few_queries_gives_accuracy_of_whole_test_split(cli, image_root):
    accuracies = {}
    for name, bias in (("old", [1.1, 0, 0]), ("new", [0, 0, 0])):
        network = Colours()
        network.fc.bias.data = torch.tensor(bias, dtype=torch.float32)
        torch.save(network.state_dict(), f"{name}.pt")
        overrides = [f"model.checkpoint={name}.pt", "dataset.test_share=0.5", f"offset={len(accuracies)}", "limit=1"]
        cli(*COLOR_JOB, "dataset.root=photos", "pictures=0", *overrides, f"hydra.run.dir={name}")
        with Path(name, PREDICTIONS_FILE).open(encoding="utf-8") as file:
            images = [row["image"] for row in csv.DictReader(file)]
        scores = {image: 4 * np.mean(Image.open(image_root / image), (0, 1)) / 255 + bias for image in images}
        accuracies[name] = {image: score.argmax() + 1 == int(image[0]) for image, score in scores.items()}
    cli("analyse", "old", "new")

    before, after = (np.mean(list(values.values())) for values in accuracies.values())
    (row,) = read_table("old")
    assert before < after
    expected = ["18", f"{before:.1%}", f"{after:.1%}", f"{after - before:+.1%}"]
    assert [row[key] for key in ("Queries", "old", "This run", "Difference")] == expected
    fixed = [image for image, is_correct in accuracies["new"].items() if is_correct > accuracies["old"][image]]
    assert [row["image"] for row in read_table("old", "*/images.csv") if row["change"] == "fixed"] == fixed
    assert read_report("old").count("<figcaption>") == len(fixed)


def test_compare_retested_audit_pairs_cues_by_hash(cli):
    findings = [create_finding("F1", "x", 0.6, "snow"), create_finding("F2", "y", 0.3), create_finding("F3", "z", 0.2)]
    write_run("old", "audit", {"findings": findings}, [0] * 20 + [1] * 80)
    retested = {
        "findings": [create_finding("F2", "y", 0.4), create_finding("F3", "other", 0.25)],
        "not_significant": [create_finding("F1", "x", 0.0)],
    }
    write_run("new", "audit", retested, [1] * 18 + [0] * 4 + [1] * 78)
    cli("analyse", "old", "new")

    (accuracy,) = read_table("old")
    assert (accuracy["Queries"], accuracy["Difference"]) == ("100", "+16.0%")
    rows = [row for row in read_table("old", "*/cues.csv") if row["Measure"] == "Effect"]
    assert [(row["Cue"], row["old"], row["This run"], row["Note"]) for row in rows] == [
        ('F1 (patch, perhaps "snow")', "60.0% [50.0%, 70.0%]", "0.0% [-10.0%, 10.0%]", "no longer significant"),
        ("F2 (patch)", "30.0% [20.0%, 40.0%]", "40.0% [30.0%, 50.0%]", "still significant"),
        ("F3 (patch)", "20.0% [10.0%, 30.0%]", "not tested", ""),
        ("F3 (patch)", "not tested", "25.0% [15.0%, 35.0%]", "significant in new"),
    ]
    report = read_report("old")
    assert "18 fixed and 2 broken" in report
    assert "The largest in new is 40.0% (F2)" in report
    assert "did not test 1 of the cues" in report


@pytest.mark.parametrize("order", [("audit", "repair"), ("repair", "audit")])
def test_compare_audit_with_its_repair_uses_repair_estimates(cli, order):
    write_run("audit", "audit", {"findings": [create_finding("F1", "x", 0.6)]}, [0, 1], model="m")
    cue = {"id": "F1", "class": "a", "cue_hash": "x", "ignored": True}
    cue |= {"before": {"added": [0.5, 0.4, 0.6], "removed": None}, "after": {"added": [0, -0.1, 0.1], "removed": None}}
    write_run("repair", "repair", {"cues": [cue]}, [1, 1], model="m")
    cli("analyse", *order)
    (row,) = read_table(order[0], "*/cues.csv")
    expected = {"audit": "50.0% [40.0%, 60.0%]", "repair": "0.0% [-10.0%, 10.0%]"}
    assert (row["Cue"], row[order[0]], row["This run"]) == ("F1 (patch)", *map(expected.get, order))


def test_compare_released_audit_and_repair_shows_effects_and_no_statuses(cli):
    for name in ("audit", "repair"):
        shutil.copytree(ROOT / "tests/fixtures/revision2" / name, name)
    info = json.loads(Path("repair/run.json").read_text())
    Path("repair/run.json").write_text(json.dumps(info | {"working_folder": str(Path.cwd())}))
    cli("analyse", "audit", "repair")
    rows = read_table("audit", "*/cues.csv")
    assert [row["Difference"] for row in rows if row["Cue"].startswith("F1")] == ["-100.0%"] * 2
    assert {row["This run"] for row in rows if not row["Cue"].startswith("F1")} == {"not tested"}
    assert "<td>failed" not in read_report("audit")
    assert "no accuracy is compared" in read_report("audit")


def test_compare_groups_and_duplicates_count_once(cli):
    before = [0, 0, 1, 1, 1]
    after = [1, 1, 0, 1, 1]
    variants = {
        "plain": (1, {}),
        "grouped": (20, {"groups": list("abcde") * 20}),
        "duplicated": (20, {"is_counted": [True] * 5 + [False] * 95}),
    }
    intervals = set()
    for name, (count, options) in variants.items():
        write_run(f"{name}_old", "audit", {"findings": []}, before * count, **options)
        write_run(f"{name}_new", "audit", {"findings": []}, after * count, **options)
        cli("analyse", f"{name}_old", f"{name}_new")
        intervals.add(read_table(f"{name}_old")[0]["95% interval"])
    assert len(intervals) == 1


def test_compare_same_ids_with_other_content_pairs_nothing(cli):
    write_run("old", "audit", {"findings": []}, [0, 1])
    write_run("new", "audit", {"findings": []}, [1, 1], digest_prefix="other")
    cli("analyse", "old", "new")
    assert read_table("old") == []
    assert "no test image in common" in read_report("old")
