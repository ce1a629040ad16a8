"""Each file parser reads corrupted input or raises a `UserError`, within a time and a memory limit.

CFXLAB_FUZZ sets the number of corrupted files for each parser.
"""

import json
import os
import random
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import cfxlab
from cfxlab.data.datasets.cub import load_cub
from cfxlab.data.keypoints.annotations import read_annotations
from cfxlab.runs.storage.run_directory import RunDirectory
from tests.models.layouts import (
    CreatesFileOnUnpickle,
    create_nvidia_weights,
    save_ada_pickle,
    save_rosinality_checkpoint,
)
from tests.support import ROOT, Colours

TIMEOUT_SECONDS = 10
MAX_EXTRA_BYTES = 2 << 30
TOKENS = [
    b"",
    b"null",
    b"-1",
    b"1e999",
    b"[]",
    b"{}",
    b'"',
    b",",
    b";",
    b"\n",
    b"\0",
    b"\xff\xfe",
    b"9" * 30,
    b"[" * 5000,
]


def mutate_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 8])):
        index = rng.randrange(min(len(content), rng.choice([300, 10**9])) + 1)
        content[index : index + rng.choice([0, 1, 1, 4, 10**9 * (rng.random() < 0.2)])] = rng.choice(
            [rng.randbytes(1), rng.choice(TOKENS)]
        )
    return bytes(content)


def create_parsers():
    coco = {
        "images": [{"id": 1, "file_name": "a.png", "width": 9, "height": 9}],
        "categories": [{"id": 1, "keypoints": ["tip"]}],
        "annotations": [{"image_id": 1, "category_id": 1, "area": 4, "keypoints": [1, 2, 2]}],
    }
    texts = {
        "k.csv": "image;part;x;y\na.png;tip;1,5;2\n",
        "k.json": json.dumps(coco),
        "classes.txt": "1 a",
        "images.txt": "1 a.png",
    }
    texts |= {"image_class_labels.txt": "1 1", "train_test_split.txt": "1 0", "parts/part_locs.txt": "1 2 3.0 4.0 1\n"}
    Path("parts").mkdir()
    for name, text in texts.items():
        Path(name).write_text(text)
    for name in ("explanations.jsonl", "run.json"):
        Path(name).write_bytes((ROOT / "tests/fixtures/run" / name).read_bytes())
    Path("saved.json").write_bytes((ROOT / "tests/fixtures/explanation.json").read_bytes())
    save_ada_pickle(Path("g.pkl"), create_nvidia_weights(2, 2), source="open('ran', 'w')")
    save_rosinality_checkpoint("g.pt", levels=2, width=2)
    save_file(create_nvidia_weights(2, 2), "g.safetensors")
    torch.save(
        {"state_dict": Colours().state_dict(), "classes": ["a", "b", "c"], "mark": CreatesFileOnUnpickle("ran")},
        "f.ckpt",
    )
    return {
        **dict.fromkeys(("k.csv", "k.json"), read_annotations),
        **dict.fromkeys(("images.txt", "parts/part_locs.txt"), lambda _: load_cub(".")),
        **dict.fromkeys(("g.pkl", "g.pt", "g.safetensors"), cfxlab.load_generator),
        "f.ckpt": lambda path: cfxlab.load_classifier(Colours(), path),
        "explanations.jsonl": lambda _: RunDirectory(".").read_journal(),
        "run.json": lambda _: RunDirectory(".").read_info(),
        "saved.json": lambda path: cfxlab.Explanation.load(path)._repr_html_(),
    }


def run_fuzzer():
    parsers = create_parsers()
    rng = random.Random(0)
    for name, parse in parsers.items():
        parse(Path(name))
    if sys.platform == "linux":
        mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes + MAX_EXTRA_BYTES,) * 2)
    for name, parse in parsers.items():
        path = Path(name)
        error_count = 0
        original = path.read_bytes()
        for _ in range(int(os.environ.get("CFXLAB_FUZZ", 150))):
            path.unlink()
            path.write_bytes(mutate_bytes(original, rng))
            signal.alarm(TIMEOUT_SECONDS)
            try:
                parse(path)
            except cfxlab.UserError:
                error_count += 1
        path.write_bytes(original)
        assert error_count, name


@pytest.mark.slow
def test_parsers_corrupted_files_load_or_raise_user_error(tmp_path):
    script = "from tests.test_fuzz import run_fuzzer; run_fuzzer()"
    process = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr[-3000:]
    assert not (tmp_path / "ran").exists()
