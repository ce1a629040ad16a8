"""Real offline W&B runs, read back from their files."""

import json
import struct
from pathlib import Path

import pytest
from wandb.proto.wandb_internal_pb2 import Record

from cfxlab.report.tracking import WandbLogger
from cfxlab.runs.storage.identity import flatten_config
from cfxlab.study.dashboard import build_workspace
from cfxlab.utils.manifest import ManagedDirectory
from tests.support import CELLS, LATENT_ON_COLORS, read_metrics

# LevelDB's log format.
BLOCK_SIZE = 32768
HEADER_SIZE = 7
FULL_CHUNK = 1
LAST_CHUNK = 4


def iterate_wandb_records(path):
    """Yield the protobuf records of a `.wandb` file, which is a LevelDB log that follows a 7-byte header."""
    content = path.read_bytes()
    offset = HEADER_SIZE
    payload = b""
    while offset + HEADER_SIZE <= len(content):
        _, length, chunk_type = struct.unpack_from("<IHB", content, offset)
        offset += HEADER_SIZE
        payload += content[offset : offset + length]
        offset += length
        if (padding := -offset % BLOCK_SIZE) < HEADER_SIZE:
            offset += padding
        if chunk_type in (FULL_CHUNK, LAST_CHUNK):
            yield Record.FromString(payload)
            payload = b""


def read_wandb_run(directory):
    (path,) = directory.glob("wandb/offline-run-*/*.wandb")
    run = {"files": path.parent / "files", "history": {}, "rows": []}
    for record in iterate_wandb_records(path):
        if record.HasField("run"):
            config = {item.key: json.loads(item.value_json) for item in record.run.config.update}
            run |= {"group": record.run.run_group, "type": record.run.job_type, "config": flatten_config(config)}
        if record.HasField("exit"):
            run["exit"] = record.exit.exit_code
        row = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        run["history"] |= row
        run["rows"].append(row)
    return run


def read_wandb_table(run, name):
    return json.loads((run["files"] / run["history"][f"{name}.path"]).read_text())


def iterate_plotted_names(node):
    """Yield the metrics and config keys that a panel's specification refers to."""
    if isinstance(node, list):
        for value in node:
            yield from iterate_plotted_names(value)
    elif isinstance(node, dict):
        for key, value in node.items():
            if key in ("xAxis", "yAxis", "accessor", "groupBy"):
                yield value
            elif key == "metrics":
                yield from value
            else:
                yield from iterate_plotted_names(value)


@pytest.mark.slow
def test_sweep_logs_one_run_per_trial_and_a_summary(cli, tmp_path):
    overrides = ["logger=wandb", "pictures=3", "solver.max_edits=9", "target=runner_up,Dodo,Blue-winged Robin"]
    cli("-m", "+experiment=demo", *CELLS, *overrides, "hydra.sweep.dir=grid")
    complete, failed, summary = (read_wandb_run(tmp_path / "grid" / name) for name in ("0", "1", ""))
    assert [(run["group"], run["type"], run["exit"]) for run in (complete, failed, summary)] == [
        ("grid", "trial", 0),
        ("grid", "trial", 1),
        ("grid", "summary", 0),
    ]
    assert complete["config"]["loss.lambda2"] == 0.51
    assert complete["history"]["same_kp"] == read_metrics("grid/0")["same_kp"]
    table = read_wandb_table(complete, "explanations")
    assert len(table["data"]) == 3
    assert "feature cell" in table["data"][0][table["columns"].index("sentence")]
    assert sum(path.read_bytes()[:2] == b"\xff\xd8" for path in tmp_path.glob("grid/0/wandb/data/*/*/*")) == 3
    assert read_wandb_table(summary, "front")["data"]
    assert summary["history"]["failed_trials"] == 1


def test_wandb_logger_after_chdir_writes_to_the_run_directory(tmp_path, monkeypatch):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        with WandbLogger("offline", "cfxlab", None).open(ManagedDirectory(Path()), name) as run:
            run.log_sweep({"trials": 2}, ["trial"], [[0]], {})
        assert read_wandb_run(tmp_path / name)["history"]["trials"] == 2


@pytest.mark.parametrize(
    ("section_index", "method", "arguments"),
    [
        (0, "cells", ["+experiment=demo", *CELLS]),
        pytest.param(
            1, "latent", ["+experiment=folder_pcg", "dataset.root=photos", *LATENT_ON_COLORS], marks=pytest.mark.slow
        ),
    ],
)
def test_dashboard_plots_only_logged_names(cli, image_root, tmp_path, section_index, method, arguments):
    cli(*arguments, "logger=wandb", "pictures=1", "hydra.run.dir=run")
    run = read_wandb_run(tmp_path / "run")
    panels = build_workspace("entity", "cfxlab").sections[section_index].panels
    specs = [panel._to_model().model_dump(by_alias=True, exclude_none=True) for panel in panels]
    plotted = set(iterate_plotted_names(specs))
    logged = {*run["history"], *run["config"]}
    assert run["config"]["method.name"] == method
    assert len(plotted) > 6
    assert {name.split(":")[-1].replace(".value", "") for name in plotted} <= logged
    assert "explanations.path" in logged


def test_run_with_logger_none_writes_no_wandb_files(cli, tmp_path):
    cli("+experiment=demo", *CELLS, "logger=none", "limit=1", "hydra.run.dir=run")
    assert not list(tmp_path.rglob("wandb"))


@pytest.mark.slow
def test_train_task_with_cold_or_warm_cache_logs_same_curves(cli, tmp_path):
    def train_and_read_curves(name):
        cli("+experiment=demo", *CELLS, "logger=wandb", "task=train", "cache_dir=cache", f"hydra.run.dir={name}")
        rows = read_wandb_run(tmp_path / name)["rows"]
        return {
            curve: {row["classifier/step"]: row[key] for row in rows if (key := f"classifier/{curve}") in row}
            for curve in ("loss", "validation_loss", "validation_accuracy")
        }

    curves = train_and_read_curves("cold")
    assert train_and_read_curves("warm") == curves
    assert list(curves["loss"]) == list(range(10, 121, 10))
    assert curves["loss"][120] < curves["loss"][10]
    assert list(curves["validation_accuracy"]) == [100, 120]
    assert curves["validation_accuracy"][120] == pytest.approx(read_metrics("cold")["accuracy"])
