"""Sweeps from the command line, in one process."""

import html
import re
import shlex
from pathlib import Path

import optuna
import pytest
from scipy import stats

from cfxlab.cells.method import CellSwapMethod
from cfxlab.cells.scoring.engine import Engine
from tests.support import CELLS, COLOR_JOB, read_edits, read_metrics, read_records, read_trials, set_cpu_policy

STUDY = "+experiment=demo_study", *CELLS


def read_points(sweep_dir):
    columns = "trial", "state", "loss.lambda2", "loss.tolerance", "edits", "same_kp"
    return [tuple(row[column] for column in columns) for row in read_trials(sweep_dir)]


@pytest.mark.slow
def test_study_end_to_end_reports_reproduces_and_resumes(cli, run_cli_expect_error, tmp_path):
    cli(*STUDY, "hydra.sweeper.n_trials=13", "hydra.sweep.dir=whole")
    rows = read_trials("whole")
    points = read_points("whole")
    assert [point[:4] for point in points[:2]] == [("0", "COMPLETE", "0.0", "0.0"), ("1", "COMPLETE", "10.0", "0.0")]
    assert len({point[2:4] for point in points}) == 13
    expected = stats.spearmanr(*([float(row[key]) for row in rows] for key in ("loss.lambda2", "same_kp"))).statistic
    assert f"loss.lambda2,{expected:+.2f}," in (tmp_path / "whole/tables/settings.csv").read_text()
    for name in ("front", "by_loss.lambda2", "by_loss.tolerance", "hypervolume"):
        assert (tmp_path / f"whole/figures/{name}.pdf").read_bytes().startswith(b"%PDF")
    report = (tmp_path / "whole/report.html").read_text()
    assert report.index("Trade-off") < report.index("Pareto front")

    # With an empty cache, the suggested command reproduces its trial's edits. The held-out queries are disjoint.
    number, command = re.search(r"Trial (\d+) is nearest.*?<pre>python -m cfxlab (.*?)</pre>", report, re.S).groups()
    cli(*shlex.split(html.unescape(command)), "cache_dir=empty", "hydra.run.dir=single")
    assert read_edits("single") == read_edits(f"whole/{number}")
    held_out_queries = {query for query, *_ in read_edits(f"whole/held_out/{number}")}
    assert held_out_queries.isdisjoint(query for query, *_ in read_edits("single"))

    # An extended study keeps its finished trials, and samples the same points as the uninterrupted one.
    cli(*STUDY, "hydra.sweeper.n_trials=11", "hydra.sweep.dir=extended")
    metrics_path = tmp_path / "extended/3/metrics.json"
    mtime = metrics_path.stat().st_mtime_ns
    cli(*STUDY, "hydra.sweeper.n_trials=13", "hydra.sweep.dir=extended")
    assert read_points("extended") == points
    assert metrics_path.stat().st_mtime_ns == mtime
    assert "limit=12, not 5" in run_cli_expect_error(*STUDY, "limit=5", "hydra.sweep.dir=extended")

    (tmp_path / "whole/trials.csv").unlink()
    cli("analyse", "whole", "extended")
    assert read_trials("whole") == rows
    assert (tmp_path / "whole/figures/overlay.png").exists()


def test_scores_second_run_reads_disk_cache(cli, image_root, monkeypatch):
    args = *COLOR_JOB, f"dataset.root={image_root}", "limit=4", "cache_dir=cache"
    cli(*args, "hydra.run.dir=first")
    assert read_metrics("first")["edits"] > 0
    monkeypatch.delattr(Engine, "_score_edits")
    cli(*args, "hydra.run.dir=second")
    assert read_metrics("second") == read_metrics("first")


@pytest.fixture
def batch_sizes(monkeypatch):
    """The size of each batch that is explained, under a policy of two concurrent searches with three distractors."""
    set_cpu_policy(monkeypatch, cell_pair_count=2 * 16**2 * 3)
    sizes = []
    explain = CellSwapMethod.explain

    def record_batch_size(method, requests):
        sizes.append(len(requests))
        return explain(method, requests)

    monkeypatch.setattr(CellSwapMethod, "explain", record_batch_size)
    return sizes


@pytest.mark.parametrize(("solver", "expected"), [("screened", [6]), ("greedy", [2, 2, 2]), ("beam", [2, 2, 2])])
def test_batch_size_large_head_grows_only_for_small_rounds(cli, image_root, monkeypatch, batch_sizes, solver, expected):
    monkeypatch.setattr("cfxlab.cells.method.MIN_LARGE_HEAD_WEIGHTS", 0)
    cli(*COLOR_JOB, f"dataset.root={image_root}", "limit=6", "distractors=3", "pictures=0", f"solver={solver}")
    assert batch_sizes == expected


def test_grid_later_trial_uses_larger_batch_and_matches_single_run(cli, image_root, batch_sizes):
    args = *COLOR_JOB, f"dataset.root={image_root}", "limit=6", "distractors=3", "pictures=0"
    cli("-m", *args, "solver.max_edits=1,null", "cache_dir=shared", "hydra.sweep.dir=grid")
    assert batch_sizes == [2, 2, 2, 6]
    cli(*args, "cache_dir=empty", "hydra.run.dir=single")
    assert read_records("grid/1") == read_records("single")
    assert read_metrics("grid/1") == read_metrics("single")
    assert read_edits("grid/0") != read_edits("single")


@pytest.mark.slow
def test_grid_failed_trial_is_recorded_and_others_run(cli):
    cli(
        "-m",
        "+experiment=demo",
        *CELLS,
        "loss.lambda2=-1,0,10",
        "solver=greedy,beam",
        "pictures=0",
        "hydra.sweep.dir=grid",
    )
    rows = read_trials("grid")
    assert [(row["loss.lambda2"], row["solver"], row["state"]) for row in rows] == [
        (weight, solver, "FAIL" if weight == "-1" else "COMPLETE")
        for weight in ("-1", "0", "10")
        for solver in ("greedy", "beam")
    ]
    assert "must be a number" in rows[0]["error"]
    assert float(rows[4]["same_kp"]) > float(rows[2]["same_kp"])


@pytest.mark.slow
def test_study_all_trials_failing_aborts_and_can_restart(cli, run_cli_expect_error):
    message = run_cli_expect_error(*STUDY, "solver.max_edits=0", "hydra.sweep.dir=study")
    assert "All 3 trials" in message
    assert "same_kp has no value" in message
    cli(*STUDY, "hydra.sweeper.n_trials=2", "hydra.sweep.dir=study")
    assert [row["state"] for row in read_trials("study")] == ["COMPLETE"] * 2


@pytest.mark.parametrize(
    "sweep_args",
    [["distractors=1,9"], ["distractors=range(1,9)", "hydra/sweeper/sampler=tpe", "hydra.sweeper.n_trials=2"]],
    ids=["grid", "search"],
)
def test_sweep_without_keypoints_uses_next_trade_off(cli, image_root, sweep_args):
    cli("-m", *COLOR_JOB, f"dataset.root={image_root}", "pictures=0", *sweep_args, "hydra.sweep.dir=sweep")
    assert "Flips as pixels" in Path("sweep/tables/settings.csv").read_text()
    assert Path("sweep/figures/front.png").exists()


@pytest.mark.slow
def test_grid_two_methods_reports_metrics_of_each(cli, image_root):
    sweep_args = "solver=transplant,screened", "aux=none", "limit=2", "hydra.sweep.dir=grid"
    cli("-m", *COLOR_JOB, f"dataset.root={image_root}", *sweep_args)
    assert [(row["state"], bool(row["area"]), bool(row["edits"])) for row in read_trials("grid")] == [
        ("COMPLETE", True, False),
        ("COMPLETE", False, True),
    ]


def test_search_one_objective_ranks_trials(cli, image_root):
    sampler_args = "hydra/sweeper/sampler=random", "hydra.sweeper.sampler.seed=0", "hydra.sweeper.n_trials=4"
    sweep_args = "distractors=range(1,9)", "objectives=[edits]", "pictures=0", "hydra.sweep.dir=search"
    cli("-m", *COLOR_JOB, f"dataset.root={image_root}", *sampler_args, *sweep_args)
    ranked = [line.split(",")[0] for line in Path("search/tables/results.csv").read_text().splitlines()[1:]]
    assert ranked == [row["trial"] for row in sorted(read_trials("search"), key=lambda row: float(row["edits"]))]


def test_resume_legacy_study_in_shared_database_is_rejected(run_cli_expect_error, image_root, tmp_path):
    url = f"sqlite:///{tmp_path / 'shared.db'}"
    optuna.create_study(storage=url, study_name="cfxlab").set_user_attr("identity", {"solver._target_": "a.b"})
    sweep_args = "distractors=1,9", f"hydra.sweeper.storage={url}", "hydra.sweep.dir=sweep"
    message = run_cli_expect_error("-m", *COLOR_JOB, f"dataset.root={image_root}", *sweep_args)
    assert "0.1 or 0.2" in message
    assert "hydra.sweeper.study_name" in message
