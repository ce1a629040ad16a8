"""After a change to one setting or input, a run with a warm cache equals a cold one, and resuming is rejected."""

import importlib
import shutil
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from cfxlab.runs.storage.identity import flatten_config
from tests.support import (
    COLOR_JOB,
    UNTRAINED_PCG,
    Colours,
    compose_config,
    read_directory,
    read_metrics,
    read_records,
    read_trials,
    write_images,
)

PLUGIN_SOURCE = """
from tests.support import Colours

class GammaClassifier(Colours):
    def forward(self, images):
        import plugin_constants
        return super().forward(images ** plugin_constants.GAMMA)
"""
INPUT_FILES = {
    "plugins/plugin_network.py": PLUGIN_SOURCE,
    "plugins/plugin_constants.py": "GAMMA = 1.0",
    "classes.txt": "1_red\n2 green\n3 blue",
    "keypoints.csv": "image,part,x,y\n"
    + "".join(f"{name}/{index}.png,tip,3,3\n" for name in ("1 red", "2 green", "3 blue") for index in range(12)),
}
CELL_JOB = [
    "--config-dir", "plugins", *COLOR_JOB, "model.network._target_=plugin_network.GammaClassifier",
    "model.checkpoint=weights.pt", "model.classes=classes.txt", "dataset.keypoints=keypoints.csv", "loss.lambda2=0.5",
    "limit=3",
]  # fmt: skip


def replace_text(path, old, new):
    Path(path).write_text(Path(path).read_text().replace(old, new))


def swap_classes():
    replace_text("classes.txt", "2 green\n3 blue", "3 blue\n2 green")


def edit_plugin():
    replace_text("plugins/plugin_constants.py", "1.0", "2.00")


def move_keypoints():
    replace_text("keypoints.csv", "3,3", "30,3")


def scale_weights():
    torch.save({key: 2 * value for key, value in Colours().state_dict().items()}, "weights.pt")


def rotate_images():
    for path in Path("photos").glob("*/*"):
        Image.open(path).rotate(90).save(path)


# A change is an override, or a function that modifies an input.
CELL_CHANGES = [
    "metric=keypoints", "model.preprocess.resize=48", "model.preprocess.mean=[0.1,0,0]", "model.merge=2",
    swap_classes, edit_plugin, move_keypoints, scale_weights, rotate_images,
]  # fmt: skip
PCG_CHANGES = [
    "model.preprocess.size=16", "layers=[coarse]", "+inversion.prior=5", "energy_layers=1", "geometry=pixel",
    "judge.preprocess.resize=48", "perceptual.preprocess.std=[1,0.1,1]", rotate_images,
]  # fmt: skip
NUMERIC_SETTINGS = [
    (arguments, key, value)
    for arguments, experiment in ((CELL_JOB, "+experiment=demo"), (UNTRAINED_PCG, "+experiment=folder_pcg"))
    for key, value in flatten_config(compose_config(experiment)).items()
    if type(value) in (int, float)
    and key.split(".")[0] in ("loss", "solver", "inversion", "seed", "offset", "distractors", "batch")
    and key not in ("solver.chunk", "solver.keep", "loss.lambda1")
]


@pytest.fixture
def run_job(cli):
    """Write the inputs, and return a function that runs a command on them."""

    def run(arguments, directory, cache_dir):
        for name in ("plugin_network", "plugin_constants"):  # as in a new process
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        cli(*arguments, "dataset.root=photos", "pictures=0", f"cache_dir={cache_dir}", f"hydra.run.dir={directory}")

    write_images(Path("photos"))
    torch.save(Colours().state_dict(), "weights.pt")
    for name, content in INPUT_FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(content)
    return run


def assert_no_stale_results(run_job, capsys, arguments, change):
    """Run in `original`, apply `change`, and compare a run in `warm` with one in `cold`."""
    run_job(arguments, "original", "cache")
    before = read_directory("original")
    if callable(change):
        change()
    else:
        arguments = [*arguments, change]
    run_job(arguments, "warm", "cache")
    run_job(arguments, "cold", "empty_cache")
    assert read_records("warm") == read_records("cold")
    assert read_metrics("warm") == read_metrics("cold")
    with pytest.raises(SystemExit):
        run_job(arguments, "original", "cache")
    assert "another hydra.run.dir" in capsys.readouterr().err
    assert read_directory("original") == before


@pytest.mark.slow
@pytest.mark.parametrize("change", CELL_CHANGES)
def test_cell_run_after_change_uses_no_stale_results(run_job, capsys, change):
    assert_no_stale_results(run_job, capsys, CELL_JOB, change)
    assert read_records("original") != read_records("cold")


@pytest.mark.slow
@pytest.mark.parametrize("change", PCG_CHANGES)
def test_pcg_run_after_change_uses_no_stale_results(run_job, capsys, change):
    assert_no_stale_results(run_job, capsys, UNTRAINED_PCG, change)
    assert read_records("original") != read_records("cold")


@pytest.mark.slow
@settings(max_examples=4)
@given(st.sampled_from(NUMERIC_SETTINGS))
def test_run_after_any_numeric_change_uses_no_stale_results(run_job, capsys, setting):
    arguments, key, value = setting
    for directory in ("original", "warm", "cold", "empty_cache"):
        shutil.rmtree(directory, ignore_errors=True)
    assert_no_stale_results(run_job, capsys, arguments, f"{key}={value + 1}")


@pytest.mark.slow
@pytest.mark.parametrize("change", [scale_weights, edit_plugin, rotate_images])
def test_sweep_after_input_change_is_rejected_with_or_without_remaining_trials(run_job, capsys, change):
    sweep = ["-m", *CELL_JOB, "seed=0,1,2"]
    run_job([*sweep, "hydra.sweeper.n_trials=2"], "sweep", "cache")
    before = read_directory("sweep")
    change()
    for trial_count in (2, 3):
        with pytest.raises(SystemExit):
            run_job([*sweep, f"hydra.sweeper.n_trials={trial_count}"], "sweep", "cache")
        assert "changed since" in capsys.readouterr().err
        assert read_directory("sweep") == before
    assert len(read_trials("sweep")) == 2


@pytest.mark.parametrize("arguments", [[*CELL_JOB, "model.fit=true", "model.classes=null"], UNTRAINED_PCG])
def test_run_after_result_independent_changes_resumes(run_job, capsys, arguments):
    run_job([*arguments, "device=auto"], "run", "cache")
    journal = Path("run/explanations.jsonl")
    expected = journal.read_bytes()
    journal.write_bytes(b"".join(expected.splitlines(keepends=True)[:2]))
    replace_text("plugins/plugin_constants.py", "1.0", "1.0  # a comment")
    run_job([*arguments, "device=cpu", "memory_gb=0"], "run", "another cache")
    assert "Resuming after 2" in capsys.readouterr().err
    assert journal.read_bytes() == expected
