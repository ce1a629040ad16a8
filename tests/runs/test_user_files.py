"""cfxlab deletes and overwrites only the files that it wrote."""

from pathlib import Path

import pytest

from cfxlab.utils.manifest import ManagedDirectory
from tests.support import COLOR_JOB, read_directory, read_trials

RUN = [*COLOR_JOB, "dataset.root=photos", "limit=2", "logger=wandb", "hydra.run.dir=output"]
SWEEP = ["-m", *RUN, "pictures=0", "seed=0,1"]
RUN_FILES = ("report.html", "metrics.json", "run.json", "explanations.jsonl", "wandb/offline-run-1/a")
SWEEP_FILES = ("0/cat.png", "trials.csv", "report.html", "study.db", "figures/front.png", "wandb/debug.log")


def write_file(path, content="user content"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        *((RUN, name) for name in RUN_FILES),
        ([*RUN, "task=train"], "model.safetensors"),
        *((SWEEP, name) for name in SWEEP_FILES),
    ],
)
def test_cli_with_conflicting_user_file_is_rejected_without_changes(run_cli_expect_error, image_root, arguments, name):
    write_file(f"output/{name}", '{"format": 1}')
    before = read_directory("output")
    assert "was not written by cfxlab" in run_cli_expect_error(*arguments)
    assert read_directory("output") == before


@pytest.mark.slow
def test_rerun_keeps_user_files_and_rejected_rerun_changes_nothing(cli, run_cli_expect_error, image_root):
    write_file("output/notes.txt")
    cli(*RUN)
    user_wandb_file = Path("output/wandb/offline-run-20260101_000000-user/run.wandb")
    write_file(user_wandb_file)
    cli(*RUN, "pictures=1")
    assert len(list(Path("output/wandb").glob("offline-run-*"))) == 2
    assert Path("output/notes.txt").read_text() == "user content"
    assert user_wandb_file.exists()

    before = read_directory("output")
    assert "seed=0, not 1" in run_cli_expect_error(*RUN, "seed=1")
    assert "holds a single run" in run_cli_expect_error(*SWEEP)
    (image_root / "1 red/0.png").unlink()
    assert "The data changed" in run_cli_expect_error(*RUN)
    assert read_directory("output") == before


def test_rerun_with_logger_does_not_claim_user_wandb_directory(cli, run_cli_expect_error, image_root):
    write_file("output/wandb/debug.log")
    cli(*RUN, "logger=none")
    assert "wandb was not written by cfxlab" in run_cli_expect_error(*RUN)


def test_analyze_with_edited_table_does_not_overwrite_it(cli, run_cli_expect_error, image_root):
    cli(*SWEEP, "logger=none")
    write_file("output/trials.csv", "edited")
    assert "has been changed since" in run_cli_expect_error("analyse", "output")
    assert Path("output/trials.csv").read_text() == "edited"


@pytest.mark.slow
def test_sweep_restart_after_all_trials_failed_keeps_user_files(cli, run_cli_expect_error, image_root):
    assert "All 2 trials" in run_cli_expect_error(*SWEEP, "target=Dodo")
    write_file("output/0/notes.txt")
    cli(*SWEEP)
    assert [row["state"] for row in read_trials("output")] == ["COMPLETE"] * 2
    assert Path("output/0/notes.txt").exists()
    assert not Path("output/0/error.txt").exists()


def test_remove_with_manifest_paths_outside_directory_ignores_them(tmp_path):
    write_file(tmp_path / "outside/a.txt")
    names = ("../outside", "..", ".", "", tmp_path / "outside")
    write_file(tmp_path / "run/.cfxlab-files", "\n".join(f'["{name}", "*"]' for name in names))
    write_file(tmp_path / "run/notes.txt")
    ManagedDirectory(tmp_path / "run").remove()
    assert (tmp_path / "outside/a.txt").exists()
    assert (tmp_path / "run/notes.txt").exists()
