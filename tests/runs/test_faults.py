"""Signals, full disks and corrupt caches. CFXLAB_KILLS sets how many times each workload is killed."""

import os
import random
import resource
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from cfxlab.utils.cache import Cache
from tests.support import CELLS, COLOR_JOB, LATENT, ROOT, build_command, read_metrics, read_records, read_trials

KILL_COUNT = int(os.environ.get("CFXLAB_KILLS", 1))
SIGNALS = (signal.SIGKILL, signal.SIGINT, signal.SIGTERM)
JOB = [*COLOR_JOB, "dataset.root=photos", "pictures=0"]

# By name: the arguments, and a glob pattern for the files that show progress.
WORKLOADS = {
    "cells": (
        ["+experiment=demo", *CELLS, f"dataset.test={24 * (KILL_COUNT + 1)}", "limit=null", "solver.max_edits=3"],
        "run/explanations.jsonl",
    ),
    "latent": (
        ["+experiment=demo_pcg", *LATENT, f"dataset.test={4 * (KILL_COUNT + 1)}", "limit=null"],
        "run/explanations.jsonl",
    ),
    "training": (
        ["+experiment=demo", *CELLS, f"model.steps={200 * (KILL_COUNT + 1)}", "model.size=32", "task=train"],
        "cache/*/*/*.ckpt",
    ),
    "sweep": (["+experiment=demo_study", *CELLS, f"hydra.sweeper.n_trials={6 + 2 * KILL_COUNT}"], "run/*/metrics.json"),
}


def get_progress_marker(directory, pattern):
    """Return a value that changes whenever the files that match `pattern` show progress."""
    try:
        stats = [path.stat() for path in directory.glob(pattern)]
    except FileNotFoundError:
        return 0
    if pattern.endswith(".ckpt"):  # a checkpoint is replaced by one of the same size
        return max((stat.st_mtime for stat in stats), default=0)
    return sum(stat.st_size for stat in stats)


def read_results(workload, directory):
    if workload == "sweep":
        return [row | {"seconds": None} for row in read_trials(directory)]
    if workload == "training":
        weights = {name: values.tolist() for name, values in load_file(directory / "model.safetensors").items()}
        return read_metrics(directory), weights
    return read_metrics(directory), read_records(directory)


@pytest.mark.slow
@pytest.mark.parametrize("workload", WORKLOADS)
def test_resume_after_signal_equals_uninterrupted_run(workload, cli, private_cache, tmp_path, monkeypatch):
    arguments, pattern = WORKLOADS[workload]
    arguments = [*arguments, "pictures=0", "hydra.run.dir=run"]
    if workload == "training":  # each directory trains its own network
        arguments.append("cache_dir=cache")
    rng = random.Random(workload)
    interrupted = tmp_path / "interrupted"
    uninterrupted = tmp_path / "uninterrupted"
    interrupted.mkdir()
    uninterrupted.mkdir()
    for kill_index in range(KILL_COUNT):
        marker = get_progress_marker(interrupted, pattern)
        with subprocess.Popen(build_command(*arguments), cwd=interrupted, stderr=subprocess.PIPE, text=True) as process:
            if kill_index % 4 == 3:  # during startup
                time.sleep(rng.uniform(1, 7))
            else:
                while get_progress_marker(interrupted, pattern) == marker and process.poll() is None:
                    time.sleep(0.01)
                time.sleep(rng.uniform(0, 0.25))
            process.send_signal(SIGNALS[(kill_index + list(WORKLOADS).index(workload)) % len(SIGNALS)])
            stderr = process.communicate(timeout=60)[1]
        assert process.returncode in (-signal.SIGKILL, -signal.SIGTERM, 130), stderr
    for directory in (interrupted, uninterrupted):
        monkeypatch.chdir(directory)
        cli(*arguments)
        Cache().clear("states")
        Cache().clear("paths")
    assert read_results(workload, interrupted / "run") == read_results(workload, uninterrupted / "run")


@pytest.mark.slow
def test_run_on_full_disk_keeps_finished_records(cli, image_root):
    arguments = [*JOB, "dataset.test_share=1"]
    cli(*arguments, "hydra.run.dir=unlimited")
    max_file_size = Path("unlimited/explanations.jsonl").stat().st_size - 100
    process = subprocess.run(
        build_command(*arguments, "hydra.run.dir=full"),
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size)),
    )
    assert process.returncode == 2
    assert "Traceback" not in process.stderr
    # Nothing follows the message, such as nanobind's report of leaked objects at exit.
    assert "Free some space" in process.stderr.splitlines()[-1]
    assert Path("full/explanations.jsonl").read_bytes().count(b"\n") == 35
    cli(*arguments, "hydra.run.dir=full")
    assert read_records("full") == read_records("unlimited")


def test_run_with_unwritable_directory_is_rejected(run_cli_expect_error):
    Path("file").touch()
    assert "writable directories" in run_cli_expect_error("+experiment=demo", "hydra.run.dir=file/run")


def test_run_with_corrupt_cache_entries_recomputes_them(cli, image_root):
    cli(*JOB, "cache_dir=cache", "hydra.run.dir=first")
    entries = sorted(Path("cache").glob("*/*/*"))
    contents = [entry.read_bytes() for entry in entries]
    for index, (entry, content) in enumerate(zip(entries, contents, strict=True)):
        corruptions = [content[:-5], content[:-1] + bytes([content[-1] ^ 64]), contents[index - 1], b""]
        entry.write_bytes(corruptions[index % len(corruptions)])
    cli(*JOB, "cache_dir=cache", "hydra.run.dir=second")
    assert len(entries) > 40
    assert read_records("second") == read_records("first")


def test_cache_evicts_to_capacity_and_clear_keeps_other_files(cli, tmp_path, capsys):
    cache = Cache(tmp_path, capacity_gb=1e-4)
    (tmp_path / "features").mkdir()
    cache.put("networks", "trained", {"values": np.zeros(50_000)})
    for index in range(30):
        cache.put("features", f"key{index}", {"values": np.zeros(2000)})
        time.sleep(0.005)
    assert 0 < cache.get_sizes()["features"] <= 100_000
    assert cache.has("features", "key29")
    assert not cache.has("features", "key0")
    cli("cache", "clear", f"cache_dir={tmp_path}")
    assert cache.get_sizes()["features"] == 0
    assert cache.has("networks", "trained")
    assert (tmp_path / "features").exists()
    assert "0.4 MB" in capsys.readouterr().out
