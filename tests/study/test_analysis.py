"""`cfxlab analyse` on dataset methods, which have no per-query explanations."""

import json

from cfxlab.runs.storage.run_directory import RunDirectory, RunInfo
from cfxlab.study.study_directory import TRIALS_JSON_FILE, StudyDirectory, StudyInfo


def write_run_info(path, method_name):
    RunDirectory(path).write_info(RunInfo(config={"method": {"name": method_name}}))


def test_compare_unfinished_repairs_is_rejected_with_hint(run_cli_expect_error, tmp_path):
    for name in ("first", "second"):
        write_run_info(tmp_path / name, "repair")
    message = run_cli_expect_error("analyse", "first", "second")
    assert "first holds an unfinished run" in message


def test_analyze_audit_sweep_tabulates_findings(cli, tmp_path, capsys):
    directory = StudyDirectory(tmp_path / "sweep")
    directory.write_info(
        StudyInfo(name="audit", grid=True, swept=["seed"], objectives={}, overrides=[], study_name="s", elsewhere=True)
    )
    metrics = {"flip_rate": 0.25, "flip_rate_low": 0.1, "flip_rate_high": 0.4, "findings": 3, "strongest_effect": 0.875}
    directory.write(
        TRIALS_JSON_FILE, json.dumps([{"trial": 0, "state": "COMPLETE", "seed": 0, **metrics, "error": None}])
    )
    write_run_info(tmp_path / "sweep/0", "audit")

    cli("analyse", "sweep")
    output = capsys.readouterr().err
    assert all(text in output for text in ("Images flipped", "Findings", "Strongest effect", "87.5%"))
    assert "87.5%" in (tmp_path / "sweep/tables/results.csv").read_text()
