"""Audits and repairs from the command line."""

import base64
import csv
import html
import io
import json
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import cfxlab
from cfxlab.cli import main
from tests.audit.stamps import DISC_COLORS, MODEL_OVERRIDES, Discs, draw_image, predict_reference, write_dataset
from tests.support import read_directory, read_metrics, read_records


@dataclass
class FinishedAudit:
    root: Path  # contains the dataset, the checkpoint and `run_dir`
    run_dir: Path
    stamp_boxes: dict
    overrides: list[str]


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    """An audit of a checkpoint saved from `DataParallel`, on paths that need shell quoting."""
    root = tmp_path_factory.mktemp("it's an audit")
    stamp_boxes = write_dataset(root / "my images")
    weights = {f"module.{key}": value for key, value in Discs().state_dict().items()}
    torch.save({"epoch": 3, "state_dict": weights}, root / "model.pth")
    overrides = [*MODEL_OVERRIDES, f"dataset.root={root / 'my images'}", f"model.checkpoint={root / 'model.pth'}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["cfxlab", "+experiment=audit", *overrides, f"hydra.run.dir={root / 'run'}"])
        main()
    return FinishedAudit(root, root / "run", stamp_boxes, overrides)


def read_findings(run_dir):
    return json.loads((run_dir / "findings.json").read_text())["findings"]


def read_repair_args(run_dir):
    """Return the arguments of the repair command in an audit's report."""
    (command,) = re.findall(r"<pre[^>]*>(cfxlab.*?)</pre>", (run_dir / "report.html").read_text("utf-8"))
    return shlex.split(html.unescape(command).replace("ID,...", "F1"))[1:]


def test_audit_planted_stamp_is_first_finding(audit):
    findings = read_findings(audit.run_dir)
    first = findings[0]
    assert (first["id"], first["class"], first["kind"]) == ("F1", "1 red", "patch")
    assert 0.7 < first["effect_low"] <= first["effect"] <= first["effect_high"] <= 1
    assert "border" not in {finding["kind"] for finding in findings}
    assert first["removed"]["effect"] > 0.7
    assert first["prevalence"] == {"1 red": 1, "2 green": 0, "3 blue": 0}
    effects = [finding["logit_effect"] for finding in findings]
    assert effects == sorted(effects, reverse=True)
    for example in first["examples"]:
        assert np.abs(np.subtract(example["box"], audit.stamp_boxes[example["photo"]])).max() <= 12
        assert list(Image.open(audit.run_dir / example["mask"]).getbbox()) == example["box"]


def test_audit_discovery_and_test_images_are_disjoint(audit):
    records = read_records(audit.run_dir)
    queries = {record["query"] for record in records}
    for finding in read_findings(audit.run_dir):
        example_ids = [example["photo"] for example in finding["examples"]]
        assert len(set(example_ids)) == len(example_ids)
        assert queries.isdisjoint(example_ids)
    metrics = read_metrics(audit.run_dir)
    assert metrics["queries"] == metrics["flipped"] + metrics["failed"] + metrics["skipped"]
    assert metrics["queries"] == len(cfxlab.load_run(audit.run_dir))
    assert any("F1" in record["findings"] for record in records)


def test_audit_report_captions_match_predictions(audit):
    report = (audit.run_dir / "report.html").read_text("utf-8")
    figures = re.findall(r'src="data:image/png;base64,([^"]*)" alt="[^"]*Prediction: (\d)', report)
    assert len(figures) >= 4
    for encoded_image, class_number in figures:
        image = Image.open(io.BytesIO(base64.b64decode(encoded_image)))
        assert predict_reference(Discs(), image) == int(class_number) - 1


def test_audit_wandb_table_lists_findings(audit):
    (table_path,) = audit.run_dir.glob("wandb/offline-run-*/files/media/table/findings_table*")
    logged_ids = [row[0] for row in json.loads(table_path.read_text())["data"]]
    assert logged_ids == [finding["id"] for finding in read_findings(audit.run_dir)]


def test_repair_printed_command_removes_shortcut(audit, cli, tmp_path):
    inputs = read_directory(audit.root)
    cli(*read_repair_args(audit.run_dir), "train.rate=0.3", "train.steps=40", "logger=none", "hydra.run.dir=repair")
    assert read_directory(audit.root) == inputs

    # The user's own code loads both files as it loaded the original.
    checkpoint = torch.load(tmp_path / "repair/model.pth")
    assert checkpoint["epoch"] == 3
    torch.testing.assert_close(checkpoint["state_dict"], load_file(tmp_path / "repair/model.safetensors"))
    network = torch.nn.DataParallel(Discs())
    network.load_state_dict(checkpoint["state_dict"])

    rng = np.random.default_rng(1)
    images = [draw_image(color, rng, stamped=name != "1 red")[0] for name, color in DISC_COLORS.items()]
    assert all(predict_reference(Discs(), image) != label for label, image in enumerate(images))
    assert [predict_reference(network.module, image) for image in images] == [0, 1, 2]

    metrics = read_metrics(tmp_path / "repair")
    assert metrics["effect_before"] > 0.9
    assert metrics["effect"] < 0.1
    cue, *other_cues = json.loads((tmp_path / "repair/repair.json").read_text())["cues"]
    assert cue["ignored"]
    assert [other["id"] for other in other_cues] == [finding["id"] for finding in read_findings(audit.run_dir)[1:]]
    assert cue["classes"][0]["without_cue"] == {"before": 0, "after": 1} == cue["classes"][1]["with_cue"]


def test_audit_saved_cues_fail_gate_until_model_is_fixed(audit, cli, tmp_path):
    gate = "+experiment=audit", *audit.overrides, f"audit={audit.run_dir}", "ignore=[F1]", "logger=none"
    threshold = "+thresholds.largest_effect=0.2"
    with pytest.raises(SystemExit) as exit_info:
        cli(*gate, threshold, "hydra.run.dir=old")
    assert exit_info.value.code == 1
    (finding,) = read_findings(tmp_path / "old")
    assert finding["cue_hash"] == read_findings(audit.run_dir)[0]["cue_hash"]

    torch.save(Discs(uses_shortcut=False).state_dict(), tmp_path / "fixed.pt")
    cli(*gate, threshold, "model.checkpoint=fixed.pt", "hydra.run.dir=new")
    content = json.loads((tmp_path / "new/findings.json").read_text())
    assert (content["findings"], content["not_significant"][0]["id"]) == ([], "F1")
    cli("analyse", "old", "new")
    (cue_table,) = tmp_path.glob("old/comparisons/*/cues.csv")
    rows = cue_table.read_text("utf-8-sig").splitlines()[1:]
    assert ["F1" in row for row in rows] == [True, True]  # the effect on predictions, and in log-odds


def test_audit_predictions_file_has_each_test_image_with_its_cues(audit):
    with (audit.run_dir / "predictions.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 18
    for row in rows:
        assert row["prediction"] == row["label"]
        assert ("F1" in row["cues"].split()) == (row["label"] == "1 red")


def test_export_stamp_is_balanced_in_every_class(audit, cli, tmp_path):
    cli(*read_repair_args(audit.run_dir), "export=true", "logger=none", "hydra.run.dir=export")
    assert sorted(directory.name for directory in tmp_path.glob("export/edited/*/")) == list(DISC_COLORS)
    for name in DISC_COLORS:
        paths = (tmp_path / "export/edited" / name).iterdir()
        is_stamped = [predict_reference(Discs(), Image.open(path)) == 0 for path in paths]
        assert len(is_stamped) == 36
        assert 0.4 <= np.mean(is_stamped) <= 0.6
    assert not (tmp_path / "export/model.safetensors").exists()


def test_export_onto_user_files_is_rejected(audit, run_cli_expect_error, tmp_path):
    write_dataset(tmp_path / "mine/edited", count=1)
    expected = read_directory(tmp_path / "mine")
    message = run_cli_expect_error(*read_repair_args(audit.run_dir), "export=true", "hydra.run.dir=mine")
    assert "not written by cfxlab" in message
    assert read_directory(tmp_path / "mine") == expected


def test_audit_box_outside_dataset_is_found_and_repairable(audit, cli, tmp_path):
    image, box = draw_image(DISC_COLORS["1 red"], np.random.default_rng(5), stamped=True)
    image.save(tmp_path / "mine.png")
    cli("+experiment=audit", *audit.overrides, "image=mine.png", f"box={list(box)}", "logger=none", "hydra.run.dir=run")
    (finding,) = read_findings(tmp_path / "run")
    assert finding["examples"] == [{"photo": "mine.png", "box": list(box), "mask": "masks/F1-1.png"}]
    assert finding["effect"] == 1

    (tmp_path / "mine.png").unlink()
    cli(*read_repair_args(tmp_path / "run"), "export=true", "logger=none", "hydra.run.dir=export")
    assert len(list(tmp_path.glob("export/edited/*/*"))) == 108


def test_audit_box_without_effect_is_no_finding(audit, cli, tmp_path):
    draw_image(DISC_COLORS["1 red"], np.random.default_rng(5), stamped=True)[0].save(tmp_path / "mine.png")
    cli(
        "+experiment=audit", *audit.overrides, "image=mine.png", "box=[20,76,36,92]", "logger=none", "hydra.run.dir=run"
    )
    content = json.loads((tmp_path / "run/findings.json").read_text())
    assert content["findings"] == []
    assert content["suspect"]["effect"] == 0


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["classes=[gren]", "dry_run=true"], "no class 'gren'"),
        (["classes=[7,8]"], "no class '7'"),
        (["box=[1,2,3,4]"], "image and box must be given together"),
        (["box=[9,2,3,4]"], "left, top, right, bottom"),
        (["image=FILE", "box=[0,0,200,50]"], "128 pixels wide"),
        (["image=FILE", "box=[0,0,10,50]"], "outside the model's crop"),
        (["task=train"], "takes no task=train"),
    ],
)
def test_audit_invalid_settings_are_rejected(audit, run_cli_expect_error, overrides, expected):
    overrides = [override.replace("FILE", str(audit.root / "my images/1 red/0.png")) for override in overrides]
    assert expected in run_cli_expect_error("+experiment=audit", *audit.overrides, *overrides, "logger=none")


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("ignore=[1,99]", "no finding 99"),
        ("ignore=F99", "no finding F99"),
        ("ignore=[]", "Name the findings"),
        ("audit=nowhere", "no finished audit"),
        ("model.preprocess.resize=64", "differently from the audit's model"),
        ("dataset.root=other", "this dataset lacks"),
    ],
)
def test_repair_invalid_settings_are_rejected(audit, run_cli_expect_error, tmp_path, override, expected):
    write_dataset(tmp_path / "other", count=4)
    assert expected in run_cli_expect_error(*read_repair_args(audit.run_dir), override, "logger=none")


def test_audit_too_few_images_is_rejected(audit, run_cli_expect_error, tmp_path):
    args = "+experiment=audit", *audit.overrides, "dataset.root=few", "logger=none"
    write_dataset(tmp_path / "few", count=5)
    assert "needs 12 images" in run_cli_expect_error(*args)
    for seed in range(12):
        image, _ = draw_image(DISC_COLORS["1 red"], np.random.default_rng(seed), stamped=True)
        image.save(tmp_path / f"few/1 red/more {seed}.png")
    assert "and there are 10" in run_cli_expect_error(*args)
