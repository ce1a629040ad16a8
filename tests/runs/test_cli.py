import re
import subprocess
import sys

import pytest
from hydra.utils import get_object
from omegaconf import OmegaConf

from cfxlab.runs.config.catalog import get_declaration, list_experiments
from cfxlab.runs.config.run_config import require_same_family
from cfxlab.runs.config.schema import get_schemas, validate_node
from cfxlab.runs.storage.identity import flatten_config
from tests.support import COLOR_JOB, compose_config, read_metrics


@pytest.mark.parametrize("name", list_experiments())
def test_experiment_composes_and_names_importable_targets(name):
    config = compose_config(f"+experiment={name}")
    require_same_family(config)
    for key, node in config.items():
        validate_node(key, node, get_schemas(get_declaration(config["method"])))
    targets = [value for key, value in flatten_config(config).items() if key.endswith("_target_")]
    assert all(callable(get_object(target)) for target in targets)


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "goyal": (1, 1, 0, 0, 0),
        "goyal_multi": (20, 0.2, 0, 0, 0),
        "semantic": (20, 0.2, 0.4, 0, 0),
        "parts": (20, 0.2, 0, 0.51, 0.09),
        "parts_max": (20, 0.2, 0, 10, 0),
    }.items(),
)
def test_cub_preset_with_another_solver_keeps_published_values(name, expected):
    config = flatten_config(compose_config(f"+experiment=cub_{name}", "solver=screened"))
    keys = ("distractors", "solver.keep", "loss.lambda1", "loss.lambda2", "loss.tolerance")
    assert tuple(config[key] for key in keys) == expected


def test_help_lists_every_experiment(cli, capsys):
    cli("--help")
    listed = re.findall(r"^  (\w+) +[A-Z]", capsys.readouterr().out, flags=re.M)
    assert listed == list(list_experiments())


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("loss.lamda2=1", "no setting 'loss.lamda2'"),
        ("+loss.lamda2=1", "Did you mean 'lambda2'"),
        ("+limt=3", "Did you mean 'limit'"),
        ("+experiment=cub_part", "Did you mean 'cub_parts'"),
        ("solver=pcg", "latent family"),
        ("+experiment=demo_pcg solver=beam", "cells family"),
        ("generator=small", "no setting 'generator'"),
        ("loss.lambda2=-1", "loss.lambda2 must be a number of at least 0"),
        ("+experiment=mnist_pcg loss.weight=-1", "loss.weight must be"),
        ("limit=2.5", "limit has the wrong type"),
        ("loss.lambda2=much", "loss.lambda2 has the wrong type"),
        ("+model.dept=3", "no setting 'model.dept'"),
        ("+experiment=demo_pcg solver.segments=1", "solver.segments must be"),
        ("+experiment=demo_pcg +inversion.prio=1", "Did you mean 'prior'"),
        ("+experiment=demo solver=pcg", "latent family"),
        ("+experiment=folder dataset.root=photos target=" + "a,b" * 100, "Add -m"),
        ("solver=null", "names no option"),
        ("-m +limt=3 seed=1,2", "Error: There is no setting 'limt'"),
        ("--config-name mine", "+experiment=mine"),
        ("-cn=mine.yaml limit=3", "DIRECTORY/experiment/mine.yaml"),
        ("--config-path mine", "with --config-dir"),
        ("limit=0", "limit must be"),
        ("memory_gb=-1", "memory_gb must be"),
        ("task=test", "task must be"),
        ("seed=1,2", "Add -m"),
        ("seed=(", "seed"),
        ("+experiment=folder", "needs a value for dataset.root"),
        ("+experiment=folder dataset.root=nowhere", "no directory at nowhere"),
        ("+experiment=cub_parts dataset.root=photos", "holds images.txt"),
        ("+experiment=cub_study_parts dataset.root=photos", "holds images.txt"),
        ("+experiment=mnist_pcg dataset.root=photos", "holds MNIST/"),
        ("+experiment=folder dataset.root=photos loss.lambda2=1", "needs keypoints"),
        ("+experiment=folder dataset.root=photos model.name=resnet81", "Did you mean"),
        ("+experiment=folder dataset.root=photos solver=screened model.cut=layer5", "has no layer 'layer5'"),
        ("+experiment=folder dataset.root=photos model.checkpoint=gone.pt", "no file at gone.pt"),
        ("+experiment=photo dataset.root=photos image=gone.jpg", "no file at gone.jpg"),
        ("device=cuda:99", "not available"),
        ("cache clear everything", "Usage: cfxlab cache"),
        ("analyse", "Usage: cfxlab analyse"),
    ],
)
def test_cli_invalid_arguments_print_one_message(run_cli_expect_error, image_root, arguments, expected):
    assert expected in run_cli_expect_error(*arguments.split())


@pytest.mark.parametrize(
    ("overrides", "method", "solver"),
    [
        ("+experiment=folder", "transplant", "TransplantSolver"),
        ("+experiment=folder loss.lambda2=1 solver.max_edits=3", "transplant", "TransplantSolver"),
        ("+experiment=folder solver=beam", "cells", "Beam"),
        ("+experiment=folder loss=cells", "cells", "Screened"),
        ("+experiment=folder metric=keypoints", "cells", "Screened"),
        ("+experiment=folder loss.lambda1=0.4 solver.keep=0.2", "cells", "Screened"),
        ("+experiment=demo_study solver=transplant", "transplant", "TransplantSolver"),
    ],
)
def test_cli_overrides_select_the_method(cli, capsys, overrides, method, solver):
    cli(*overrides.split(), "--cfg", "job")
    config = OmegaConf.create(capsys.readouterr().out)
    assert config.method.name == config.loss.family == config.metric.family == method
    assert config.solver._target_.endswith(solver)


def test_cli_model_name_selects_the_named_group(cli, capsys):
    cli("+experiment=folder_pcg", "dataset.root=photos", "model.name=resnet34", "--cfg", "job", "-p", "model")
    assert "name: resnet34" in capsys.readouterr().out


def test_cli_path_with_special_characters_needs_no_quoting(cli, image_root):
    root = image_root.rename(image_root.with_name("Jo's 写真 (2026), a=b"))
    cli(*COLOR_JOB, f"dataset.root={root}", "target=3 Blue", "hydra.run.dir=my run")
    assert read_metrics("my run")["flipped"] == 6
    assert read_metrics("my run")["skipped"] == 3


def list_imported_frameworks(directory, *statements):
    """Run `statements` in a new process, and return the frameworks that are imported after each."""
    report = 'print(*sorted({"torch", "hydra", "wandb", "lightning", "optuna"} & set(sys.modules)))'
    script = "import contextlib, sys\n" + "".join(f"{statement}\n{report}\n" for statement in statements)
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=directory, check=True)
    return process.stdout.splitlines()


def test_cli_invalid_arguments_import_only_hydra(tmp_path):
    statement = (
        "import cfxlab.cli; sys.argv[1:] = ['loss.lambda2=-1']\nwith contextlib.suppress(SystemExit): cfxlab.cli.main()"
    )
    assert list_imported_frameworks(tmp_path, "import cfxlab", statement) == ["", "hydra"]


@pytest.mark.slow
def test_package_attributes_import_only_their_dependencies(tmp_path):
    imported = list_imported_frameworks(tmp_path, "import cfxlab; cfxlab.swap_cells", "cfxlab.CellSwap")
    assert imported == ["torch", "lightning torch"]
