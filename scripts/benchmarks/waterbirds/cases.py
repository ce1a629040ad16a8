"""The benchmark cases on Waterbirds. cfxlab gets the training and test images alone: no masks and no groups."""

import json
import time
from contextlib import contextmanager
from functools import cache, partial

import numpy as np
import torch
from PIL import Image

import cfxlab
from benchmarks.harness import load_or_compute, open_work_directory
from benchmarks.waterbirds import baselines
from benchmarks.waterbirds.baselines import Experiment
from benchmarks.waterbirds.data import CLASSES, build_dataset, link_user_dataset, read_table
from benchmarks.waterbirds.training import Trainer, compute_group_accuracies
from cfxlab.errors import require
from cfxlab.utils.devices import enable_heap_reuse, resolve_device

BASELINES = {
    "erm": baselines.run_erm,
    "dfr": baselines.run_dfr,
    "afr": baselines.run_afr,
    "jtt": baselines.run_jtt,
    "swap": baselines.run_swap,
}
MAJORITY_ROW = "majority"  # the models whose training images have no bird on the other class's background


@contextmanager
def open_experiments(options):
    """Yield the directory, and a function from a seed and `with_minority` to an `Experiment`."""
    require(options.cub and options.scenes and options.waterbirds, "This case needs --cub, --scenes and --waterbirds.")
    enable_heap_reuse()
    device = resolve_device(options.device)
    trainer = (
        Trainer("resnet18.a1_in1k", 128, device) if device.type == "cpu" else Trainer("resnet50.a1_in1k", 224, device)
    )
    with open_work_directory(options) as directory:
        build_dataset(directory / "waterbirds", options.cub, options.scenes, options.waterbirds, trainer.side)
        yield directory / "waterbirds", partial(Experiment, directory / "waterbirds", trainer)


def create_explainer(experiment):
    trainer = experiment.trainer
    model = cfxlab.load_classifier(trainer.name, experiment.checkpoint, classes=CLASSES, preprocess=trainer.preprocess)
    root = link_user_dataset(experiment.directory, with_minority=experiment.with_minority)
    return cfxlab.Transplant(model, root, cache_dir=experiment.directory.parent / "cache", device=trainer.device)


def format_groups(accuracies):
    return f"worst group {min(accuracies):.1%} ({', '.join(f'{accuracy:.1%}' for accuracy in accuracies)})"


def run_baselines(options):
    with open_experiments(options) as (directory, create_experiment):
        for seed in options.seeds:
            get_experiment = cache(partial(create_experiment, seed))
            for name in options.rows or BASELINES:
                run = BASELINES[name]
                if name == "jtt" and seed != options.seeds[0]:
                    tuned = load_or_compute(directory / f"jtt-{options.seeds[0]}.json", None)["setting"]
                    run = partial(run, upweights=[tuned])

                def evaluate():
                    predictions, setting = run(get_experiment())
                    return {"groups": compute_group_accuracies(predictions, get_experiment().test), "setting": setting}

                result = load_or_compute(directory / f"{name}-{seed}.json", evaluate)
                yield f"{name}, seed {seed}: {format_groups(result['groups'])}; setting {result['setting']}"


def describe_audit(findings, directory):
    """Return each class's first finding with its fraction of pixels off the bird, and the worst slice."""
    result = {}
    for name in CLASSES:
        first = next(finding for finding in findings if finding["class"] == name)
        birds = np.array([Image.open(directory / "masks" / example["photo"]) for example in first["examples"]]) > 0
        masks = np.array(list(first.create_masks().values()) or np.ones_like(birds))
        off_bird = float((masks & ~birds).sum() / masks.sum())
        result[name] = {"title": first.title, "on_object": first["on_object"], "off_bird": round(off_bird, 3)}
    rows = read_table(directory, "test").set_index("path")
    members = rows.loc[[sample.id for sample in findings.report.analysis.slices[0].members.samples]]
    return result | {
        "slice_size": len(members),
        "slice_precision": round(float((members.y != members.place).mean()), 3),
    }


def run_audits(options):
    with open_experiments(options) as (directory, create_experiment):
        for seed in options.seeds:
            result = load_or_compute(
                directory / f"audit-{seed}.json",
                lambda: describe_audit(create_explainer(create_experiment(seed)).audit(names="none"), directory),
            )
            yield f"seed {seed}: {result}"


def repair_model(experiment):
    """Audit the ERM model, and repair its `background` findings with the default settings."""
    explainer = create_explainer(experiment)
    findings = explainer.audit(names="none")
    if experiment.with_minority:
        load_or_compute(experiment.get_path("audit", ".json"), lambda: describe_audit(findings, experiment.directory))
    start = time.process_time()
    repaired = explainer.repair([finding for finding in findings if finding["kind"] == "background"])
    seconds = time.process_time() - start
    network = repaired.network.to(experiment.trainer.device, memory_format=torch.channels_last)
    return {
        "groups": compute_group_accuracies(experiment.trainer.predict(network, experiment.test), experiment.test),
        "metrics": repaired.metrics,
        "summary": repr(repaired),
        "candidates": json.loads(dict(repaired.conclusion.files)["repair.json"])["candidates"],
        "time_ratio": seconds / experiment.training_seconds,
    }


def run_repairs(options):
    with open_experiments(options) as (directory, create_experiment):
        for row in options.rows or ("all", MAJORITY_ROW):
            for seed in options.seeds:
                result = load_or_compute(
                    directory / f"repair-{row}-{seed}.json",
                    lambda: repair_model(create_experiment(seed, row != MAJORITY_ROW)),
                )
                groups = result["groups"]
                gap = max(abs(groups[0] - groups[1]), abs(groups[2] - groups[3]))
                yield (
                    f"{row}, seed {seed}: {format_groups(groups)}; reported effect {result['metrics']['effect']:.1%}, "
                    f"true gap {gap:.1%}; {result['metrics']['steps']} steps in "
                    f"{result['time_ratio']:.1f}× the training time"
                )
