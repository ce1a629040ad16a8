"""The examples in the docs, run as they are written."""

import json
import re
import shlex
import shutil
from functools import partial, partialmethod
from pathlib import Path

import hydra
import pandas as pd
import pytest
import torch
import torchvision
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

import cfxlab
from cfxlab.runs.config.catalog import CONFIG_DIR
from cfxlab.runs.config.command import Command
from cfxlab.runs.config.run_config import RunConfig, require_same_family
from tests.audit import stamps
from tests.docs.pages import PAGES, TUTORIAL, find_code_blocks, read_markdown
from tests.runs.test_tracking import read_wandb_run
from tests.support import (
    CELLS,
    COLOR_JOB,
    LATENT,
    LATENT_ON_COLORS,
    ROOT,
    Colours,
    read_metrics,
    read_records,
    read_trials,
)

QUICK = ["limit=3", "logger=none", "hydra.run.dir=run"]
SMALL_IMAGES = ["+model.preprocess.size=64", "aux=none"]  # the README's first command on images runs without these


def write_examples(page, directory):
    for name, content in re.findall(r"`(mine/\S+)`\n```\w+\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)


def parse_arguments(line):
    return [arg.replace("PHOTOS", "photos") for arg in shlex.split(line, comments=True)[1:]]


def run_extension_example(cli, tmp_path, topic, *overrides):
    page = f"docs/extending/{topic}.md"
    write_examples(page, tmp_path)
    cli(*parse_arguments(find_code_blocks(page, "sh")[0]), *QUICK, *overrides)
    assert read_metrics("run")["flipped"]
    return [record for record in read_records("run") if record["status"] == "flipped"]


@pytest.mark.slow
def test_dataset_example_lists_queries_by_csv_path(cli, image_root, tmp_path):
    rows = {str(path.relative_to(tmp_path)): path.parent.name for path in image_root.glob("*/*")}
    (tmp_path / "labels.csv").write_text("".join(f"{path},{label}\n" for path, label in rows.items()))
    for record in run_extension_example(cli, tmp_path, "dataset", *SMALL_IMAGES):
        assert record["label"] == rows[record["query"]]


@pytest.mark.slow
def test_model_example_runs_users_network_at_its_size(cli, image_root, tmp_path, capsys):
    run_extension_example(cli, tmp_path, "model", "aux=none")
    assert re.search(r"Preprocessing for Sequential: .*56×56", capsys.readouterr().err)


@pytest.mark.slow
def test_loss_example_selects_same_position_edits(cli, image_root, tmp_path):
    edits = [edit for record in run_extension_example(cli, tmp_path, "loss") for edit in record["edits"]]
    assert edits
    assert all(query_cell == distractor_cell % 49 for query_cell, distractor_cell in edits)


@pytest.mark.slow
def test_solver_example_is_used_for_search(cli, image_root, tmp_path):
    flipped = run_extension_example(cli, tmp_path, "solver")
    assert all(len(record["probabilities"]) == len(record["edits"]) + 1 for record in flipped)
    assert json.loads(Path("run/run.json").read_text())["config"]["solver"]["_target_"] == "one_pass.OnePass"


@pytest.mark.slow
def test_metric_example_counts_distractors_of_edits(cli, image_root, tmp_path):
    flipped = run_extension_example(cli, tmp_path, "metric")
    counts = [len({distractor_cell // 49 for _, distractor_cell in record["edits"]}) for record in flipped]
    assert read_metrics("run")["distractors_used"] == pytest.approx(sum(counts) / len(counts))


@pytest.mark.slow
def test_method_example_runs_sweeps_and_reports(cli, run_cli_expect_error, image_root, tmp_path):
    write_examples("docs/extending/method.md", tmp_path)
    run, sweep = map(parse_arguments, find_code_blocks("docs/extending/method.md", "sh")[0].splitlines())
    cli(*run, "hydra.run.dir=run")
    run_metrics = read_metrics("run")
    report = Path("run/report.html").read_text("utf-8")
    assert run_metrics["flip_rate"] == 1 and run_metrics["faded"] == pytest.approx(run_metrics["tries"] / 10)
    assert re.search("The (share|fraction) of the other", report)
    assert len(re.findall(r"<p>On the faded \w+ the model", report)) == 9
    assert all(Path("run", line["counterfactual"]).is_file() for line in read_records("run"))
    assert read_wandb_run(tmp_path / "run")["history"]["faded"] == run_metrics["faded"]
    assert "step has the wrong type" in run_cli_expect_error(*run, "step=far")

    cli(*sweep, "limit=3", "hydra.sweep.dir=sweep")
    tries = [float(row["tries"]) for row in read_trials("sweep")]
    assert tries[0] > tries[1] > tries[2] and Path("sweep/figures/front.png").is_file()
    cli("analyse", "sweep")  # with no --config-dir, from the descriptions that the trials stored
    assert "shown to the model" in Path("sweep/report.html").read_text("utf-8")


def test_config_dir_with_new_group_is_interpolated(cli, image_root, tmp_path):
    (tmp_path / "mine/budget").mkdir(parents=True)
    (tmp_path / "mine/budget/tight.yaml").write_text("edits: 1")
    cli(
        "--config-dir",
        "mine",
        *COLOR_JOB,
        "dataset.root=photos",
        "+budget=tight",
        "solver.max_edits=${budget.edits}",
        *QUICK,
    )
    assert read_metrics("run")["edits"] == 1


def test_config_dir_with_built_in_option_name_is_refused(run_cli_expect_error, tmp_path):
    (tmp_path / "mine/solver").mkdir(parents=True)
    (tmp_path / "mine/solver/beam.yaml").touch()
    assert "name of a built-in" in run_cli_expect_error("--config-dir", "mine")


README_COMMANDS = [
    line
    for block in find_code_blocks("README.md", "sh")
    for line in block.splitlines()
    if line.startswith("scripts/run")
]


@pytest.mark.slow
@pytest.mark.parametrize("line", README_COMMANDS)
def test_readme_command_on_small_inputs_flips_queries(cli, request, tmp_path, line):
    image_root = request.getfixturevalue("image_root" if "folder_pcg" in line else "small_image_root")
    shutil.copy(image_root / "1 red/0.png", tmp_path / "bird.jpg")
    args = parse_arguments(line)
    if "cub_" in line:  # at full size it needs the whole dataset; test_cell_runs.py uses a small one in CUB's layout
        args += ["dataset=birds", "model=small", "solver.keep=1", "target=runner_up", *CELLS]
    elif "folder_pcg" in line:
        args += LATENT_ON_COLORS
    elif "pcg" in line:
        args += ["dataset=birds", *LATENT]
    else:
        args += ["limit=1", "distractors=2"] if "PHOTOS" in line else CELLS
        args += ["aux=none"] if "model=vit" in line else []
    sweep = "study" in line or "table" in line or "-m" in args
    cli(*args, *(["hydra.sweeper.n_trials=2"] if sweep else []), "hydra.run.dir=run")
    assert read_metrics("run/0" if sweep else "run")["flipped"]
    assert (tmp_path / "run/report.html").exists()


def find_commands(page):
    """Return the commands in code blocks, after any variables, and those within a sentence."""
    code = "\n".join(find_code_blocks(page, "sh|bash|shell|console")).replace("\\\n", " ")
    lines = re.findall(r"^[$ ]*(?:\w+=\S+ )*((?:cfxlab|scripts/run)(?: .*)?)$", code, re.M)
    lines += re.findall(r"`((?:cfxlab|scripts/run) (?!analyse`)[^`]+)`", read_markdown(page))
    return [shlex.join(["cfxlab", *shlex.split(line, comments=True)[1:]]) for line in lines]


def validate_command(args):
    """Validate a command, or each value of its sweep, as a run does before it opens the data."""
    for index, arg in enumerate(args):
        if arg.startswith("-") or "=" not in arg or '"' in arg or " " in arg or "://" in arg:
            continue
        override = OverridesParser.create().parse_override(arg)
        if override.is_sweep_override():
            assert Command(args).is_sweep
            sweep = override.value()
            for value in (sweep.start, sweep.end) if override.is_interval_sweep() else override.sweep_string_iterator():
                validate_command([*args[:index], f"{override.get_key_element()}={value}", *args[index + 1 :]])
            return
    overrides = [arg for arg in Command(args).arguments if "=" in arg]
    with hydra.initialize_config_dir(str(CONFIG_DIR)):
        composed = hydra.compose("config", overrides, return_hydra_config=True)
    config = OmegaConf.masked_copy(composed, [key for key in composed if key != "hydra"])
    require_same_family(config)
    resolved = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    for name in (resolved["image"], resolved["model"].get("checkpoint")):
        if name and name == Path(name).name:  # a placeholder, such as FILE
            Path(name).touch()
    RunConfig.from_config(resolved, composed.hydra.runtime.choices)


# The tests above run the commands of the other pages and lines in full.
EXECUTED_COMMANDS = {shlex.join(["cfxlab", *shlex.split(line, comments=True)[1:]]) for line in README_COMMANDS}
EXECUTED_COMMANDS |= {
    line for page in PAGES if page.startswith("docs/extending/") for line in find_commands(page) if "mine" in line
}


@pytest.mark.parametrize("line", sorted({line for page in PAGES for line in find_commands(page)} - EXECUTED_COMMANDS))
def test_documented_command_is_valid(cli, tmp_path, monkeypatch, capsys, line):
    monkeypatch.setenv("CFXLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CFXLAB_SECRETS", "")
    args = shlex.split(line.replace("experiment=NAME", "experiment=demo"))[1:]
    if args[:1] in (["cache"], ["--help"]):
        cli(*args)
    elif args[:1] == ["analyse"]:
        for path in args[1:]:  # stored results stand in for the placeholders
            shutil.copytree(ROOT / "tests/fixtures" / ("study" if "study" in path else "run"), path)
        cli(*args)
        assert "<table" in Path(capsys.readouterr().out.split("Report: ")[-1].strip()).read_text("utf-8")
    else:
        validate_command(args)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("+experiment=dmeo", "dmeo"),
        ("+experiment=demo limt=3", "limt"),
        ("+experiment=demo limit=many", "limit"),
        ("+experiment=folder", "dataset.root"),
        ("+experiment=demo solver=pcg", "family"),
        ("-m +experiment=demo loss.lambda2=0,-1", "lambda2"),
    ],
)
def test_validate_command_with_error_raises(line, message):
    with pytest.raises((cfxlab.UserError, HydraException, OmegaConfBaseException), match=message):
        validate_command(line.split())


def test_find_commands_multiline_and_inline_are_found():
    assert any(
        line.endswith("hydra.sweeper.study_name=parts") for line in find_commands("docs/scaling.md")
    )  # on two lines
    assert "cfxlab +experiment=demo_audit" in find_commands("docs/audit.md")  # within a sentence
    assert any("+experiment=repair" in line for line in find_commands(TUTORIAL))


RESNET_PAGES = ["README.md", "docs/your-own.md"]


@pytest.mark.slow
@pytest.mark.parametrize("page", RESNET_PAGES)
def test_python_example_with_resnet_flips_query(small_image_root, tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    shutil.copy(small_image_root / "1 red/0.png", "bird.jpg")
    names = {}
    exec(find_code_blocks(page, "python")[0].replace("PHOTOS", "photos"), names)
    assert names["result"].flipped


def test_results_example_saves_pdf(cli, image_root):
    cli(*COLOR_JOB, "dataset.root=photos", "limit=3", "hydra.run.dir=RUN")
    exec(find_code_blocks("docs/results.md", "python")[0], {})
    assert Path("why.pdf").read_bytes().startswith(b"%PDF")


def test_audit_example_reduces_effect(tmp_path, monkeypatch):
    """Use a tiny model with a shortcut in place of ResNet-18, and shorten the audit and the repair."""
    monkeypatch.chdir(tmp_path)
    stamps.write_dataset(Path("PHOTOS"))
    model = cfxlab.load_classifier(stamps.Discs(), preprocess=stamps.PREPROCESS)
    transplant = cfxlab.Transplant
    monkeypatch.setattr(transplant, "audit", partialmethod(transplant.audit, classes="red", limit=40))
    monkeypatch.setattr(transplant, "repair", partialmethod(transplant.repair, rate=0.3, steps=20, rounds=1))
    monkeypatch.setattr(cfxlab, "Transplant", lambda name, images: transplant(model, images, aux=None))
    names = {}
    exec("\n".join(find_code_blocks("docs/audit.md", "python")), names)
    assert type(names["findings"][0]["effect_low"]) is float
    assert names["repaired"].metrics["effect"] < names["repaired"].metrics["effect_before"]


EXECUTED_PAGES = (*RESNET_PAGES, "docs/results.md", "docs/audit.md", "docs/extending/")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page, "py|python") and not page.startswith(EXECUTED_PAGES)]
)
def test_python_example_with_substitutes_runs(image_root, tmp_path, monkeypatch, page):
    """Define small substitutes for the names and files that the examples leave to the reader."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cfxlab, "Transplant", partial(cfxlab.Transplant, aux=None))
    for name in ("photo.jpg", "one.jpg", "two.jpg"):
        shutil.copy(image_root / "1 red/0.png", name)
    shutil.copytree(image_root, "pets")
    network = Colours()
    feature_maps = torch.eye(3).view(3, 3, 1, 1).expand(3, 3, 2, 2)
    files = sorted(image_root.glob("*/*"))
    if "net.pt2" in read_markdown(page):
        torch.export.save(torch.export.export(network, (torch.zeros(2, 3, 32, 32),)), "net.pt2")
    transform = torchvision.transforms.Compose(
        [torchvision.transforms.Resize((32, 32)), torchvision.transforms.ToTensor()]
    )
    names = {
        "cfxlab": cfxlab, "torch": torch, "torchvision": torchvision,
        "network": network, "model": cfxlab.load_classifier(network, preprocess=transform),
        "eval_transform": transform, "augment": transform,
        "head": torch.nn.Sequential(network.pool, torch.nn.Flatten(), network.fc),
        "query": feature_maps[0], "distractors": feature_maps[1:2], "target": 1,
        "frame": pd.DataFrame({"path": files, "breed": [file.parent.name for file in files]}).assign(
            owner=[file.stem for file in files], camera="phone"
        ),
        "train_set": [(files[0], "cat"), (files[1], "dog")], "test_set": [(files[2], "cat"), (files[3], "dog")],
    }  # fmt: skip
    for block in find_code_blocks(page, "py|python"):
        exec(block.replace("PHOTOS", "photos"), names)
    assert "result" not in names or names["result"].flipped


def test_explainer_with_model_argument_suggests_load_classifier(image_root):
    with pytest.raises(cfxlab.UserError, match=r"load_classifier\(model, preprocess="):
        cfxlab.Transplant(Colours(), image_root, transform=print)
