"""`+thresholds.METRIC=VALUE` on runs and sweeps."""

import math
from pathlib import Path

import pytest

from cfxlab.cells.declaration import CELL_SWAPS
from cfxlab.runs.thresholds import InvalidThresholdError, check_thresholds, validate_declared_thresholds
from tests.support import COLOR_JOB, read_metrics, read_records, read_trials

JOB = [*COLOR_JOB, "dataset.root=photos", "pictures=0", "limit=2"]


def run_expect_unmet(cli, capsys, *arguments):
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit_info:
        cli(*arguments)
    assert exit_info.value.code == 1
    return capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("name", "threshold", "value", "expected"),
    [
        ("accuracy", 0.9, 0.91, True),
        ("accuracy", 0.9, 0.8999, False),
        ("accuracy", 0.1 + 0.2, 0.3, True),
        ("accuracy", 0, 0.0, True),
        ("edits", 3, 2.5, True),
        ("edits", 3, 3, True),
        ("edits", 3, 3.1, False),
        ("edits", 3, None, False),
        ("edits", 3, math.nan, False),
        ("edits_high", 3, 3.1, False),
        ("flip_rate_low", 0.5, 0.6, True),
    ],
)
def test_check_thresholds_any_value_follows_declared_direction(name, threshold, value, expected):
    (check,) = check_thresholds({name: threshold, "same_kp": None}, {name: value}, CELL_SWAPS.create_catalog())
    assert check.is_met == expected


def test_validate_declared_thresholds_user_metric_group_defers_unknown_names():
    validate_declared_thresholds({"mine": 1}, CELL_SWAPS, {"a": {"_target_": "plugin.measure"}})
    with pytest.raises(InvalidThresholdError, match="no metric 'mine'"):
        validate_declared_thresholds({"mine": 1}, CELL_SWAPS, {"a": {"_target_": "cfxlab.cells.metrics.measure"}})


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["+thresholds.acuracy=0.9"], "Did you mean 'accuracy'"),
        (["+thresholds.skipped=0"], "no direction"),
        (["+thresholds.accuracy=90%"], "must be a number"),
        (["+thresholds.accuracy=nan"], "must be a number"),
        (["thresholds.accuracy=0.9"], "+thresholds.accuracy=VALUE"),
        (["-m", "seed=0,1", "+thresholds.acuracy=0.9"], "Did you mean 'accuracy'"),
        (["-m", "+thresholds.accuracy=0.8,0.9"], "can't be swept"),
    ],
)
def test_thresholds_invalid_are_rejected_before_loading_data(run_cli_expect_error, arguments, expected):
    assert expected in run_cli_expect_error(*JOB, *arguments)  # dataset.root does not exist


def test_thresholds_finished_run_is_gated_again_with_other_values(cli, capsys, image_root):
    job = [*JOB, "hydra.run.dir=run"]
    message = run_expect_unmet(cli, capsys, *job, "+thresholds.edits=0.5", "+thresholds.accuracy=0.9")
    assert message == f"Threshold not met: edits is {read_metrics('run')['edits']:g}, and must be at most 0.5."
    assert "NOT MET" in Path("run/report.html").read_text("utf-8")
    records = read_records("run")

    cli(*job, "+thresholds.edits=100", "+thresholds.accuracy=1")
    assert "NOT MET" not in Path("run/report.html").read_text("utf-8")
    assert "same_kp has no value" in run_expect_unmet(cli, capsys, *job, "+thresholds.same_kp=0")
    assert read_records("run") == records


@pytest.mark.slow
@pytest.mark.parametrize("is_grid", [True, False])
def test_thresholds_sweep_requires_all_grid_trials_or_one_search_trial(cli, capsys, image_root, is_grid):
    search = ["hydra/sweeper/sampler=tpe", "hydra.sweeper.n_trials=2", "objectives=[edits]", "limit=null"]
    search += ["hydra.sweeper.queue=[{solver.max_edits:1},{solver.max_edits:16}]"]
    job = ["-m", *JOB, "solver.max_edits=1,16", "hydra.sweep.dir=sweep", *([] if is_grid else search)]
    assert "0 of 2 trials meet" in run_expect_unmet(cli, capsys, *job, "+thresholds.edits=0.5")
    trials = read_trials("sweep")
    assert [row["state"] for row in trials] == ["COMPLETE"] * 2

    if is_grid:
        assert "1 of 2 trials meet" in run_expect_unmet(cli, capsys, *job, "+thresholds.edits=1")
    cli(*job, f"+thresholds.edits={16 if is_grid else 1}")
    assert read_trials("sweep") == trials
    assert f"{2 if is_grid else 1} of 2 trials meet" in Path("sweep/report.html").read_text("utf-8")
