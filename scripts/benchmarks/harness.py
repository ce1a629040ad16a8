"""Time functions and commands, each in a separate process so that its peak memory is measured in isolation."""

import json
import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import batched, islice
from pathlib import Path

import hydra
import torch
from omegaconf import OmegaConf

import cfxlab
from cfxlab.core.runtime import ObjectCache
from cfxlab.data.ordering import interleave_classes
from cfxlab.models.saving import serialize_classifier
from cfxlab.runs.config.catalog import CONFIG_DIR
from cfxlab.runs.config.run_config import RunConfig
from cfxlab.runs.config.schema import register_schemas
from cfxlab.utils.devices import get_default_device

FIRST_HELD_OUT_CLASS = 50  # of CUB's 200
# On Linux a new process inherits its parent's peak memory, so a small launcher starts the measured command.
LAUNCHER_SCRIPT = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""
multiprocessing.set_forkserver_preload([])


def time_call(function):
    """Return the seconds that `function()` takes, including its queued device work, and its result."""
    synchronize = torch.accelerator.synchronize if get_default_device().type != "cpu" else lambda: None
    synchronize()
    start = time.perf_counter()
    result = function()
    synchronize()
    return time.perf_counter() - start, result


def format_peak_memory(max_rss):
    """Format `ru_maxrss`, which is in bytes on macOS and in KiB elsewhere, as gigabytes."""
    return f"{max_rss * (1 if sys.platform == 'darwin' else 1024) / 1e9:.2f} GB"


def _call_with_peak_memory(function, *args):
    result = function(*args)
    peak_memory = format_peak_memory(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    if torch.cuda.is_initialized():
        peak_memory += f" + {torch.cuda.max_memory_allocated() / 1e9:.2f} GB on the GPU"
    return result, peak_memory


def run_in_subprocess(function, *args):
    """Call `function(*args)` in a new process. Return its result, and that process's formatted peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_call_with_peak_memory, function, *args).result()


def build_method(options, experiment, dataset_root, *overrides, **settings):
    """Build the method of `experiment` as the command line does, with `overrides`, and with `settings` replaced."""
    register_schemas()
    with hydra.initialize_config_dir(str(CONFIG_DIR)):
        config = hydra.compose("config", [f"+experiment={experiment}", *overrides])
    config.device = options.device
    if dataset_root is not None:
        config.dataset.root = dataset_root
    run_config = RunConfig.from_config(OmegaConf.to_container(config, resolve=True))
    method_settings = replace(run_config.settings, **settings)
    return run_config.method_class.create(method_settings, run_config.create_runtime(ObjectCache()))


def measure_command(*args):
    """Run `cfxlab ARGS`, and return its seconds and peak memory as text."""
    command = [sys.executable, "-c", LAUNCHER_SCRIPT, sys.executable, "-m", "cfxlab", *map(str, args)]
    start = time.perf_counter()
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-2000:]
    return f"{time.perf_counter() - start:.0f} s in {format_peak_memory(int(process.stdout))}"


def measure_run(options, *overrides):
    """Run cfxlab in a temporary run directory. Return the text of `measure_command`, and the run's metrics."""
    with tempfile.TemporaryDirectory() as directory:
        cost = measure_command(*overrides, f"device={options.device}", f"hydra.run.dir={directory}/run")
        return cost, json.loads(min(Path(directory).rglob("metrics.json")).read_bytes())


def write_fitted_checkpoint(model_name, image_root, directory, **options):
    """Simulate a user's classifier: fit the last layer of an ImageNet model to `image_root`, and return its file."""
    classifier = cfxlab.load_classifier(model_name, fit=True, **options)
    explainer = cfxlab.CellSwap(classifier, image_root, cache_dir=directory / "fit")
    path = directory / "model.safetensors"
    path.write_bytes(serialize_classifier(explainer.method.classifier))
    return path


@contextmanager
def open_work_directory(options):
    """Yield `--work`, which keeps models, features and finished rows for resuming, or else a temporary directory."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(options.work or temporary_directory)
        directory.mkdir(parents=True, exist_ok=True)
        yield directory


def load_or_compute(path, compute):
    """Return the JSON value at `path`, after writing `compute()` there if it is missing."""
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def select_held_out_birds(dataset):
    """Return CUB's test images of the classes that nothing was tuned on, with the classes interleaved."""
    return [sample for sample in interleave_classes(dataset.split("test"), 0) if sample.label >= FIRST_HELD_OUT_CLASS]


def select_attempted_queries(method, samples, count):
    """Return an iterator over the first `count` of `samples` that have a target."""
    requests = (request for batch in batched(samples, method.batch_size) for request in method.requests(batch))
    return islice((request.sample for request in requests if not request.skip), count)


def measure_queries(method, samples, count, name, options):
    """Return the measures of the first `count` of `samples` that have a target. Batches are stored under `name`."""
    rows = []
    with open_work_directory(options) as directory:
        for index, batch in enumerate(batched(select_attempted_queries(method, samples, count), method.batch_size)):
            rows += load_or_compute(
                directory / f"{name}-{index}-{len(batch)}.json",
                lambda: [result.record.all_measures for result in method.predict_step(batch)],
            )
    return rows
