"""Compare each method's results on an accelerator with the CPU's, and time them. It downloads nothing."""

import argparse
import io
import json
import math
import sys
import tempfile
import time
import traceback
from contextlib import redirect_stdout
from functools import cached_property, partial
from pathlib import Path
from unittest import mock

import timm
import torch
from PIL import Image

from benchmarks.harness import build_method
from benchmarks.latent_solvers import AFHQ_WIDTHS, time_step
from benchmarks.throughput import measure_throughput, select_test_queries
from cfxlab import cli
from cfxlab.data.birds import Birds
from cfxlab.data.prepare import prepare_dataset
from cfxlab.inference.store import Store
from cfxlab.models.loading.classifiers import load_classifier
from cfxlab.models.networks.auxiliary import Dino
from cfxlab.training.fine_tuning import fine_tune_classifier
from cfxlab.training.prepare import prepare_classifier
from cfxlab.training.settings import FineTuning
from cfxlab.utils.cache import Cache
from cfxlab.utils.devices import resolve_device

TIME_LIMIT_SECONDS = 420  # no check starts later than this
SMALL_JOB = ["dataset.train=30", "dataset.test=6", "model.steps=200", "limit=16"]
CELL_JOB = ["+experiment=demo", *SMALL_JOB]
TRANSPLANT_JOB = [*CELL_JOB, "solver=transplant", "aux=none", "limit=12"]
PCG_JOB = [
    "+experiment=demo_pcg", "dataset.train=30", "dataset.test=6", "generator.size=32", "generator.latent=32",
    "generator.widths=[16,32,32]", "generator.spatial=false", "generator.steps=300", "model.steps=150",
    "perceptual.steps=40", "judge.steps=40", "check=false", "limit=8",
]  # fmt: skip
MIN_SAME_EDITS = 0.9  # of the queries; near-ties may break differently on another device
MAX_AREA_RATIO = 1.5
MAX_FLIP_COUNT_DIFFERENCE = 2
TIMED_BIRDS = {"train": 50, "test": 40}  # images of each of the 8 species
TIMED_EPOCHS = 8


class Checks:
    """Each `check_` method returns metrics, or raises if a result is wrong."""

    def __init__(self, device, directory, query_count):
        self.device = str(device)
        self.directory = directory
        self.query_count = query_count

    def run_command(self, device, *overrides, run_directory=None):
        """Run cfxlab, and return its directory, metrics and records. Both devices share the trained networks."""
        run_directory = Path(run_directory or tempfile.mkdtemp(dir=self.directory))
        directories = f"cache_dir='{self.directory}/cache'", f"hydra.run.dir='{run_directory}'"
        arguments = ["cfxlab", *overrides, *directories, f"device={device}", "logger=none", "pictures=1"]
        with mock.patch.object(sys, "argv", arguments), redirect_stdout(io.StringIO()):
            cli.main()
        records = [json.loads(line) for line in (run_directory / "explanations.jsonl").read_text().splitlines()]
        return run_directory, json.loads((run_directory / "metrics.json").read_bytes()), records

    def check_cell_swaps(self, solver):
        actual, expected = (
            self.run_command(device, *CELL_JOB, f"solver={solver}")[2] for device in (self.device, "cpu")
        )
        same_count = sum(first["edits"] == second["edits"] for first, second in zip(actual, expected, strict=True))
        assert any(record["status"] == "flipped" for record in actual), "no query flipped"
        assert same_count >= MIN_SAME_EDITS * len(expected), f"{same_count} of {len(expected)} have the CPU's edits"
        return {"queries": len(expected), "same_edits_as_cpu": same_count}

    def check_transplants(self):
        directory, actual, records = self.run_command(self.device, *TRANSPLANT_JOB)
        assert self.run_command(self.device, *TRANSPLANT_JOB)[2] == records, "a warm cache gave other records"
        expected = self.run_command("cpu", *TRANSPLANT_JOB)[1]
        assert abs(actual["flipped"] - expected["flipped"]) <= MAX_FLIP_COUNT_DIFFERENCE, (actual, expected)
        assert abs(math.log(actual["area"] / expected["area"])) < math.log(MAX_AREA_RATIO), (actual, expected)

        options = argparse.Namespace(device="cpu")
        classifier = build_method(options, "demo", None, *SMALL_JOB, f"cache_dir='{self.directory}/cache'").classifier
        for record in (record for record in records if record["status"] == "flipped"):
            prediction = classifier.classify([Image.open(directory / record["counterfactual"])]).argmax()
            assert classifier.classes[prediction] == record["target"], f"{record['query']} does not flip on the CPU"
        return {name: [actual[name], expected[name]] for name in ("flipped", "area", "robust_flip_rate")}

    def check_pcg(self):
        actual, expected = (self.run_command(device, *PCG_JOB)[1] for device in (self.device, "cpu"))
        assert actual["flipped"], "no query flipped"
        assert abs(actual["flipped"] - expected["flipped"]) <= MAX_FLIP_COUNT_DIFFERENCE, (actual, expected)
        return {name: [actual[name], expected[name]] for name in ("flipped", "l2")}

    def check_audit_and_repair(self):
        directories = [self.run_command(device, "+experiment=demo_audit")[0] for device in (self.device, "cpu")]
        actual, expected = (json.loads((path / "findings.json").read_bytes())["findings"][0] for path in directories)
        assert (actual["class"], actual["kind"]) == (expected["class"], expected["kind"]), (actual, expected)
        repair = "+experiment=demo_audit", "method=repair", f"audit='{directories[0]}'", "ignore=[F1]"
        metrics = self.run_command(self.device, *repair, "train.rounds=1")[1]
        assert metrics["effect"] < metrics["effect_before"], metrics
        return {"effect": [actual["effect"], expected["effect"]], "effect_after_repair": metrics["effect"]}

    @cached_property
    def benchmark_networks(self):
        """A ResNet-50 trained on the drawn birds, and DINOv2's architecture with random weights."""
        torch.manual_seed(0)
        cache = Cache(self.directory / "cache")
        dataset = prepare_dataset(Birds(**TIMED_BIRDS), cache)
        network = timm.create_model("resnet50", num_classes=len(dataset.classes))
        classifier = load_classifier(network, classes=dataset.classes, cut="layer4.0", preprocess=_PREPROCESS)
        device = torch.device(self.device)
        classifier = prepare_classifier(classifier, dataset, cache, device)
        settings = FineTuning(epochs=TIMED_EPOCHS, rate=1e-3, batch=16)
        fine_tune_classifier(classifier, dataset, Store(cache, 1), device, settings, seed=0)
        with mock.patch("timm.create_model", lambda name, pretrained, **options: _create_model(name, **options)):
            return {"model": classifier, "aux": Dino()}

    def time_search(self, experiment):
        overrides = [f"dataset.{name}={count}" for name, count in TIMED_BIRDS.items()]
        overrides += ["dataset=birds", "target=runner_up", f"cache_dir='{self.directory}/cache'"]
        method = build_method(
            argparse.Namespace(device=self.device), experiment, None, *overrides, **self.benchmark_networks
        )
        return measure_throughput(method, select_test_queries(method, self.query_count))

    def time_pcg_step(self):
        options = argparse.Namespace(device=self.device)
        reference, actual = (time_step(options, is_reference, True, AFHQ_WIDTHS) for is_reference in (True, False))
        return {
            "ms": round(1000 * actual, 1),
            "plain_ms": round(1000 * reference, 1),
            "speedup": round(reference / actual, 1),
        }

    def list_checks(self):
        return {
            **{f"cells-{name}": partial(self.check_cell_swaps, name) for name in ("greedy", "screened", "beam")},
            "transplants": self.check_transplants,
            "pcg": self.check_pcg,
            "audit": self.check_audit_and_repair,
            "time-cells": partial(self.time_search, "cub_parts"),
            "time-transplants": partial(self.time_search, "cub_transplant"),
            "time-pcg": self.time_pcg_step,
        }


_PREPROCESS = {"size": 224, "resize": 224, "squash": False, "mean": 0.5, "std": 0.25}
_create_model = timm.create_model


def run_checks(checks, log_file):
    """Run the named `checks`, and write a JSON line as each ends. Return whether all passed."""
    start = time.perf_counter()
    statuses = set()
    for name, check in checks.items():
        check_start = time.perf_counter()
        try:
            entry = (
                {"status": "passed"} | check() if check_start - start < TIME_LIMIT_SECONDS else {"status": "skipped"}
            )
        except Exception, SystemExit:
            entry = {"status": "failed", "error": traceback.format_exc()}
        statuses.add(entry["status"])
        line = json.dumps({"check": name, "seconds": round(time.perf_counter() - check_start, 1)} | entry)
        for file in (sys.stdout, log_file):
            print(line, file=file, flush=True)
    return statuses == {"passed"}


def main():
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help="the checks to run; all by default")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--queries", type=int, default=256, help="how many queries each timed search takes")
    parser.add_argument("--output", type=Path, default=Path("outputs/gpu-check.jsonl"), help="the log to append to")
    options = parser.parse_args()
    try:
        device = resolve_device(options.device)
    except cli.UserError as error:
        parser.error(str(error))
    if device.type == "cpu":
        parser.error(f"--device {options.device} gives the CPU, so there is no accelerator to check")
    with tempfile.TemporaryDirectory() as directory:
        checks = Checks(device, Path(directory), options.queries).list_checks()
        if unknown := set(options.checks) - checks.keys():
            parser.error(f"no such check: {', '.join(sorted(unknown))}; choose from {', '.join(checks)}")
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
        selected = {"device": lambda: {"name": name, "torch": torch.__version__, "threads": torch.get_num_threads()}}
        selected |= {name: checks[name] for name in options.checks or checks}
        options.output.parent.mkdir(parents=True, exist_ok=True)
        with options.output.open("a") as log_file:
            sys.exit(0 if run_checks(selected, log_file) else 1)


if __name__ == "__main__":
    main()
