"""Results that earlier releases stored. Every later release must open them, and resume those of revision 2.

`fixtures/revision2` was written by commit f398cdc with the commands in its `commands.json`, and its study was killed
during trial 2. Only paths were edited, to make them relative, and the runs' reports were deleted to save space.
`import_paths.txt` lists every built-in `_target_` and `declaration` of that commit. The other fixtures are revision 1.
"""

import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from hydra.utils import get_object
from safetensors.torch import load_file

import cfxlab
from cfxlab.cells.records import CellSwapRecord
from cfxlab.latent.records import PathArrays, PathRecord
from cfxlab.models.networks.small import SmallNet
from cfxlab.runs.config.catalog import CONFIG_DIR, get_declaration, load_method_nodes
from cfxlab.runs.config.schema import get_schemas
from cfxlab.runs.storage.migration import upgrade_config
from cfxlab.runs.storage.run_directory import RunDirectory
from cfxlab.runs.storage.source_hash import compute_source_hash
from tests.support import COLOR_JOB, ROOT, read_directory, read_metrics, read_records, read_trials

FIXTURES = ROOT / "tests/fixtures"
REVISION_2 = FIXTURES / "revision2"
COMMANDS = json.loads((REVISION_2 / "commands.json").read_text())
PLUGIN_MODULES = ("revision2_networks", "revision2_constants")


def read_json(path):
    return json.loads(Path(path).read_text())


def assert_opens_completely(directory):
    """Assert that `load_run` returns every stored record and metric, and return the run."""
    run = cfxlab.load_run(directory)
    records = read_records(directory)
    assert [run[query].record for query in run] == records
    assert [record.to_json() for record in run.records.values()] == records
    assert len(run.table) == run.metrics["queries"] == len(records)
    assert list(run.table["status"]).count("flipped") == run.metrics["flipped"]
    if Path(directory, "metrics.json").exists():
        assert run.metrics == read_metrics(directory)
    return run


def test_read_json_newer_format_is_rejected(tmp_path):
    (tmp_path / "metrics.json").write_text('{"format": 2}')
    with pytest.raises(cfxlab.UserError, match="newer cfxlab"):
        RunDirectory(tmp_path).read_json("metrics.json")


# Revision 1: cfxlab 0.1 and 0.2.


@pytest.mark.parametrize("name", ["run", "latent"])
def test_run_directory_revision_1_records_round_trip(name):
    directory = RunDirectory(FIXTURES / name)
    records = list(directory.read_records(PathRecord if name == "latent" else CellSwapRecord).values())
    metrics = directory.read_json("metrics.json")
    assert len(records) == metrics["queries"] == directory.read_json("run.json")["config"]["limit"] == 3
    assert [record.to_json() for record in records] == read_records(directory.path)
    flipped = [record for record in records if record.status == "flipped"]
    assert len(flipped) == metrics["flipped"] > 0
    if name == "latent":
        assert PathArrays.from_record(flipped[0], directory.read_file).frames.shape == (2, 3, 16, 16, 3)
    else:
        assert sum(len(record.edits) for record in records) / 3 == pytest.approx(metrics["edits"])


@pytest.mark.parametrize(
    "name", ["run", "latent", "study/0", "revision1_unfinished/cells", "revision1_unfinished/latent"]
)
def test_load_run_revision_1_opens_completely(tmp_path, name):
    run = assert_opens_completely(FIXTURES / name)
    assert run.metrics["flipped"] > 0
    assert all(get_object(node["_target_"]) for node in run.config["metric"].values() if isinstance(node, dict))
    run[0].save(tmp_path / "first.pdf")
    assert (tmp_path / "first.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(("name", "trial_count"), [("study", 4), ("revision1_unfinished/study", 2)])
def test_analyze_revision_1_study_rebuilds_its_table(cli, tmp_path, name, trial_count):
    # The copy has a single timestamp, as a study has whose tables were not edited after its report.
    shutil.copytree(FIXTURES / name, tmp_path / "study", copy_function=shutil.copyfile)
    Path("study/trials.csv").write_text("outdated")
    cli("analyse", "study")
    expected = read_trials(FIXTURES / name)
    assert len(expected) == trial_count
    assert all(old.items() <= new.items() for old, new in zip(expected, read_trials("study"), strict=True))


def test_analyze_revision_1_runs_compares_them(cli, tmp_path):
    shutil.copytree(FIXTURES / "study", tmp_path / "study")
    cli("analyse", "study/0", "study/1")
    (table,) = tmp_path.glob("study/0/comparisons/*.csv")
    assert "Edits" in table.read_text("utf-8")


def test_explanation_load_revision_1_file_renders():
    explanation = cfxlab.Explanation.load(FIXTURES / "explanation.json")
    assert explanation.flipped
    assert "looked like this" in repr(explanation)
    assert explanation.image().height == 224


def test_load_classifier_revision_1_checkpoint_keeps_metadata():
    classifier = cfxlab.load_classifier(SmallNet(8, (4, 4)), FIXTURES / "model.safetensors")
    assert classifier.classes[0] == "Red-capped Finch"
    assert classifier.preprocess.size == (16, 16)
    assert classifier.preprocess.std == (0.25,) * 3


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("cells", ["hydra.run.dir=stored"]),
        ("latent", ["hydra.run.dir=stored"]),
        ("study", ["-m", "distractors=1,2", "hydra.sweep.dir=stored"]),
    ],
)
def test_resume_revision_1_is_rejected_without_changes(run_cli_expect_error, image_root, tmp_path, name, arguments):
    shutil.copytree(FIXTURES / "revision1_unfinished" / name, tmp_path / "stored")
    before = read_directory("stored")
    message = run_cli_expect_error(*COLOR_JOB, f"dataset.root={image_root}", *arguments)
    assert "cfxlab 0.1 or 0.2 and cannot be resumed" in message
    assert f"Set another {arguments[-1].partition('=')[0]}" in message
    assert read_directory("stored") == before


# Revision 2.


@pytest.fixture
def project(cli, tmp_path):
    """A working directory with the revision 2 results, their plugins and their datasets."""
    shutil.copytree(REVISION_2, tmp_path, dirs_exist_ok=True)
    datasets = runpy.run_path(str(REVISION_2 / "datasets.py"))
    datasets["write_color_images"](tmp_path / "colors")
    datasets["write_stamp_images"](tmp_path / "stamps")
    yield tmp_path
    for name in PLUGIN_MODULES:
        sys.modules.pop(name, None)


def get_arguments(name):
    return COMMANDS[name]["command"].split()


def move_to_default_directory(name):
    directory = Path(COMMANDS[name]["default_directory"])
    directory.parent.mkdir(parents=True)
    return Path(name).rename(directory)


def interrupt_run(directory, finished_count):
    """Leave a run as if it had been killed while it appended the record after the first `finished_count`."""
    journal = Path(directory, "explanations.jsonl")
    lines = journal.read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join(lines[:finished_count]) + lines[finished_count][:40])
    Path(directory, "metrics.json").unlink()


def read_results(directory):
    """Return the files of a directory, without the empty lock files that even a rejected command creates."""
    return {path: content for path, content in read_directory(directory).items() if content}


def test_upgrade_config_revision_2_paths_map_to_current_ones():
    yaml_tokens = {token for file in CONFIG_DIR.rglob("*.yaml") for token in file.read_text("utf-8").split()}
    schema_targets = {target for node in load_method_nodes().values() for target in get_schemas(get_declaration(node))}
    for path in (REVISION_2 / "import_paths.txt").read_text().split():
        upgraded = upgrade_config({"method": {}, "group": {"_target_": path}})["group"]["_target_"]
        assert upgraded in yaml_tokens | schema_targets
        assert get_object(upgraded)


def test_compute_source_hash_revision_2_plugin_matches_stored_hash(monkeypatch):
    monkeypatch.syspath_prepend(REVISION_2 / "plugins")
    info = read_json(REVISION_2 / "cells/run.json")
    assert compute_source_hash(info["config"]) == info["digests"]["code"] != compute_source_hash({})


@pytest.mark.parametrize("name", ["cells", "transplant", "latent", "study/0", "study/2"])
def test_load_run_revision_2_opens_completely_with_images(project, name):
    run = assert_opens_completely(name)
    assert run.metrics["flipped"] == 4
    for query in run:
        assert run.load_image(query).size == (32, 32)
        assert len(run[query].card.pictures) > 1
        assert run[query].boxes


def test_load_run_revision_2_audit_and_repair_open_completely(project):
    audit = assert_opens_completely("audit")
    assert any("F1" in audit[query].record["findings"] for query in audit)
    assert audit[0].card.pictures
    assert assert_opens_completely("repair").metrics["effect_before"] == 1


@pytest.mark.parametrize("name", ["cells", "transplant", "latent"])
def test_resume_revision_2_run_keeps_records_and_adds_the_rest(cli, project, capsys, name):
    expected = read_records(name)
    expected_metrics = read_metrics(name)
    run_id = read_json(f"{name}/run.json")["id"]
    interrupt_run(name, 2)
    directory = move_to_default_directory(name)

    cli(*get_arguments(name), "pictures=1")
    assert "Resuming after 2 finished queries" in capsys.readouterr().err
    assert list(directory.parent.iterdir()) == [directory]
    assert read_json(directory / "run.json")["id"] == run_id
    actual = read_records(directory)
    assert actual[:2] == expected[:2]
    for old, new in zip(expected, actual, strict=True):
        assert new.keys() >= old.keys()
        for key in ("query", "status", "source", "target", "distractors", "edits", "exemplar"):
            assert new.get(key) == old.get(key)
    assert read_metrics(directory).keys() >= expected_metrics.keys()


@pytest.mark.slow
def test_resume_revision_2_study_in_default_directory_equals_uninterrupted_study(cli, project):
    directory = move_to_default_directory("study")
    cli("analyse", directory)
    finished_trials = read_trials(directory)
    finished_files = [read_directory(directory / trial) for trial in "01"]
    interrupted_records = read_records(directory / "2")
    assert len(finished_trials) == 2

    cli(*get_arguments("study"))
    assert list(directory.parent.iterdir()) == [directory]
    assert read_trials(directory)[:2] == finished_trials
    assert [read_results(directory / trial) for trial in "01"] == finished_files
    assert read_records(directory / "2") == interrupted_records
    cli(*get_arguments("study"), "hydra.sweep.dir=uninterrupted")
    actual, expected = (
        [(row["state"], row["distractors"], row["edits"]) for row in read_trials(study)]
        for study in (directory, "uninterrupted")
    )
    assert actual == expected
    assert len(actual) == 4


@pytest.mark.parametrize("name", ["cells", "transplant", "latent", "audit", "repair", "study"])
def test_resume_revision_2_changed_model_is_rejected(run_cli_expect_error, project, monkeypatch, name):
    # The plugin's source is unchanged, so only the model's fingerprint can detect this.
    forward = torch.nn.Linear.forward
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda self, inputs: 3 * forward(self, inputs))
    before = read_results(name)
    message = run_cli_expect_error(*get_arguments(name), f"hydra.run.dir={name}")
    changed_inputs, separator, _ = message.partition(" changed since ")
    assert separator
    assert "model" in changed_inputs
    assert "code" not in changed_inputs
    assert read_results(name) == before


def test_resume_revision_2_edited_plugin_is_rejected(run_cli_expect_error, project):
    with Path("plugins/revision2_constants.py").open("a") as file:
        file.write("GAIN = 2\n")
    assert "The code changed since" in run_cli_expect_error(*get_arguments("cells"), "hydra.run.dir=cells")


@pytest.mark.parametrize("name", ["audit", "repair"])
def test_dry_run_revision_2_audit_and_repair_have_unchanged_identity(cli, project, name):
    before = read_results(name)
    cli(*get_arguments(name), f"hydra.run.dir={name}", "dry_run=true")
    assert read_results(name) == before


@pytest.mark.slow
def test_repair_revision_2_audit_removes_its_cue(cli, project):
    cli(*get_arguments("repair"), "hydra.run.dir=repaired")
    metrics = read_metrics("repaired")
    assert metrics["effect_before"] == read_metrics("repair")["effect_before"] == 1
    assert metrics["effect"] < 0.1
    assert load_file("repaired/model.safetensors").keys() == load_file("repair/model.safetensors").keys()
