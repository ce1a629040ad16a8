"""The cache while another process clears or trims it."""

import gc
import os
import pickle
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from cfxlab.utils.cache import NAMESPACES, Cache, compute_hash
from tests.support import ROOT

CLEAR_LOOP_SCRIPT = """
import sys
from cfxlab.utils.cache import Cache
cache = Cache(sys.argv[1], capacity_gb=0)
print(flush=True)
while not (cache.directory / "stop").exists():
    cache.clear("features")
    cache.get_sizes()
    cache.trim()
"""
ARRAYS = {"values": np.arange(500)}


@pytest.mark.slow
def test_cache_concurrent_put_and_clear_both_succeed(tmp_path):
    cache = Cache(tmp_path)
    miss_count = 0
    iteration = 0
    with subprocess.Popen(
        [sys.executable, "-c", CLEAR_LOOP_SCRIPT, tmp_path], cwd=ROOT, stdout=subprocess.PIPE
    ) as process:
        try:
            process.stdout.readline()
            deadline = time.monotonic() + 60
            while miss_count < 200 and time.monotonic() < deadline and process.poll() is None:
                iteration += 1
                cache.put("features", compute_hash(iteration), {"values": np.full(500, iteration)})
                entry = cache.get("features", compute_hash(iteration - 1))
                assert entry is None or (entry["values"] == iteration - 1).all()
                miss_count += entry is None
                if iteration % 50 == 0:
                    cache.get_sizes()
                    cache.trim()
        finally:
            (tmp_path / "stop").touch()
    assert process.returncode == 0 and miss_count >= 200


@pytest.mark.parametrize(
    ("interrupt", "survives"),
    [
        (lambda cache: cache.clear("features"), True),
        (lambda cache: Cache(cache.directory, capacity_gb=0).trim(), True),
        (lambda cache: shutil.rmtree(cache.directory), False),
    ],
)
def test_put_interrupted_before_rename_survives_unless_directory_is_deleted(tmp_path, monkeypatch, interrupt, survives):
    cache = Cache(tmp_path / "cache")
    replace = Path.replace
    monkeypatch.setattr(Path, "replace", lambda *paths: (interrupt(cache), replace(*paths)))
    cache.put("features", "key", ARRAYS)
    assert (cache.get("features", "key") is not None) == survives


def test_trim_stale_partial_file_is_removed(tmp_path):
    cache = Cache(tmp_path)
    cache.put("tables", "key", ARRAYS)
    partial_path = cache.get_directory("tables") / "ke/.0123.partial"
    partial_path.touch()
    os.utime(partial_path, (0, 0))
    cache.trim()
    assert not partial_path.exists() and cache.has("tables", "key")


def test_clear_while_lock_is_held_keeps_training_directory(tmp_path, capsys):
    cache = Cache(tmp_path)
    cache.put("networks", "finished", ARRAYS)
    checkpoint = cache.get_directory("networks") / "training-key/latest.ckpt"
    checkpoint.parent.mkdir()
    checkpoint.write_text("weights")
    with cache.lock("key"):
        Cache(tmp_path).clear("networks")
        assert checkpoint.exists() and not cache.has("networks", "finished")
    assert "a running job may need it" in capsys.readouterr().err
    cache.clear("networks")
    assert cache.get_sizes() == dict.fromkeys(NAMESPACES, 0)


def test_reservation_pickled_copy_protects_downloads_until_deleted(tmp_path):
    cache = Cache(tmp_path)
    download = cache.get_directory("downloads") / "images"
    download.mkdir(parents=True)
    reservation = pickle.loads(pickle.dumps(cache.reserve()))
    gc.collect()
    cache.clear("downloads")
    assert download.exists()
    del reservation
    cache.clear("downloads")
    assert not any(cache.get_directory("downloads").iterdir())


def test_clear_with_symlinks_keeps_user_files(tmp_path):
    cache = Cache(tmp_path / "cache")
    user_directory = tmp_path / "user"
    files = [user_directory / "notes.txt", user_directory / "v1/v1.png", user_directory / "birds/1.png"]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    cache.get_directory("networks").mkdir(parents=True)
    cache.get_directory("downloads").symlink_to(user_directory)
    (cache.get_directory("networks") / "linked").symlink_to(user_directory)
    for namespace in NAMESPACES:
        cache.clear(namespace)
    assert all(file.exists() for file in files)
