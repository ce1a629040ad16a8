"""Each real launcher, device strategy and database gives the same explanations as a single process."""

import importlib.util
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import CELLS, COLOR_JOB, ROOT, build_command, read_edits, read_trials, spawn_cli

pytestmark = pytest.mark.slow  # every worker process imports torch

GRID = "-m", "+experiment=demo", *CELLS, "loss.lambda2=0,10", "pictures=0"
POSTGRES_BIN_DIR = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
TIMEOUT_SECONDS = 900


def assert_grid_matches_single_process(cli, sweep_dir):
    cli("cache", "clear", "states")
    cli(*GRID, "hydra.sweep.dir=single")
    assert [row["state"] for row in read_trials(sweep_dir)] == ["COMPLETE"] * 2
    for number in range(2):
        assert read_edits(f"{sweep_dir}/{number}") == read_edits(f"single/{number}")


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_launcher_grid_matches_single_process(cli, launcher):
    spawn_cli(*GRID, f"launcher={launcher}", "hydra.sweep.dir=parallel")
    assert_grid_matches_single_process(cli, "parallel")


def test_run_two_ranks_explains_each_query_once(cli):
    args = "+experiment=demo", *CELLS, "dataset.test=10", "limit=77", "device=cpu"
    spawn_cli(*args, "devices=2", "hydra.run.dir=ranks")
    cli("cache", "clear", "states")
    cli(*args, "hydra.run.dir=single")
    assert read_edits("ranks") == read_edits("single")
    assert len(read_edits("ranks")) == 77


def can_isolate_network():
    return shutil.which("unshare") and shutil.which("ip") and subprocess.run(["unshare", "-n", "true"]).returncode == 0


@pytest.mark.skipif(
    not importlib.util.find_spec("ray") or not can_isolate_network(), reason="needs the ray extra and `unshare -n`"
)
def test_ray_two_node_cluster_matches_single_process(cli):
    # Ray queries cloud metadata addresses, so it is started only in a network namespace with nothing but loopback.
    script = f"""
import os, subprocess, ray
from ray.cluster_utils import Cluster
cluster = Cluster(True, head_node_args={{"num_cpus": 1, "include_dashboard": False, "object_store_memory": 10**8}})
try:
    cluster.add_node(num_cpus=1, object_store_memory=10**8)
    command = {build_command(*GRID, "launcher=ray", "hydra.sweep.dir=parallel")!r}
    subprocess.run(command, env=os.environ | {{"RAY_ADDRESS": cluster.address}}, check=True)
    ray.init(cluster.address)
    assert len(ray.nodes()) == 2
finally:
    ray.shutdown()
    cluster.shutdown()
"""
    command = ["unshare", "-n", "sh", "-c", f"ip link set lo up && exec {shlex.join([sys.executable, '-c', script])}"]
    environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert process.returncode == 0, process.stderr[-3000:]
    assert_grid_matches_single_process(cli, "parallel")


@pytest.fixture
def postgres_url():
    user_options = {"user": "postgres"} if os.geteuid() == 0 else {}  # the server does not run as root
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as directory:
        if user_options:
            shutil.chown(directory, "postgres")

        def run_postgres(program, *args):
            command = [POSTGRES_BIN_DIR / program, "-D", f"{directory}/data", *args]
            subprocess.run(command, check=True, cwd=directory, stdout=subprocess.DEVNULL, **user_options)

        run_postgres("initdb", "-U", "cfx", "-A", "trust", "--no-sync")
        run_postgres("pg_ctl", "-w", "-l", f"{directory}/log", "-o", f"-h 127.0.0.1 -p {port} -k {directory}", "start")
        yield f"postgresql+psycopg://cfx:hidden-word@127.0.0.1:{port}/postgres"
        run_postgres("pg_ctl", "-m", "immediate", "stop")


@pytest.mark.skipif(not POSTGRES_BIN_DIR, reason="needs PostgreSQL")
def test_postgres_study_two_processes_run_each_trial_once(cli, postgres_url, tmp_path):
    sweep_args = "hydra.sweeper.n_trials=9", f"hydra.sweeper.storage={postgres_url}", "hydra.sweep.dir=study"
    command = build_command("+experiment=demo_study", *CELLS, *sweep_args)
    processes = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    for process in processes:
        _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        assert process.returncode == 0, stderr[-3000:]

    cli("analyse", "study")
    rows = read_trials("study")
    assert [(row["trial"], row["state"]) for row in rows] == [(str(number), "COMPLETE") for number in range(9)]
    assert len({row["loss.lambda2"] for row in rows}) == 9
    assert not any(b"hidden-word" in path.read_bytes() for path in (tmp_path / "study").rglob("*") if path.is_file())

    cli("cache", "clear", "states")
    last_point = [f"{key}={rows[8][key]}" for key in ("loss.lambda2", "loss.tolerance")]
    cli("+experiment=demo", *CELLS, *last_point, "hydra.run.dir=single")
    assert read_edits("single") == read_edits("study/8")


CRASHING_METRIC_SOURCE = """
import os, pathlib, signal

def measure(swaps, crash):
    pathlib.Path("gpus.txt").write_text(os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
    if crash:
        os.kill(os.getpid(), signal.SIGKILL)
    return [{} for _ in swaps]
"""


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_launcher_killed_job_fails_only_its_trial_and_jobs_see_gpus(cli, image_root, tmp_path, launcher):
    (tmp_path / "crashing.py").write_text(CRASHING_METRIC_SOURCE)
    metric = "+metric.crashing={_target_: crashing.measure, _partial_: true, crash: false}"
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(tmp_path)]),
        "CUDA_VISIBLE_DEVICES": "1,2",
    }
    args = *COLOR_JOB, f"dataset.root={image_root}", "limit=1", metric, "metric.crashing.crash=true,false", "device=cpu"
    spawn_cli("-m", *args, f"launcher={launcher}", "hydra.sweep.dir=sweep", env=environment)
    outcomes = [(row["state"], "killed" in row["error"]) for row in read_trials("sweep")]
    assert outcomes == [("FAIL", True), ("COMPLETE", False)]
    assert (tmp_path / "gpus.txt").read_text() == "1,2"
