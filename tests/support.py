"""Small settings and helpers that many tests share."""

import base64
import csv
import html
import io
import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import hydra
import numpy as np
import torch
from omegaconf import OmegaConf
from PIL import Image
from torch import nn

from cfxlab.runs.config.catalog import CONFIG_DIR
from cfxlab.runs.config.schema import register_schemas
from cfxlab.utils import batching

ROOT = Path(__file__).resolve().parents[1]

BIRDS = ["dataset.train=12", "dataset.test=5"]
CELLS = [
    *BIRDS,
    "model.size=64",
    "model.widths=[8,16,16]",
    "model.steps=120",
    "limit=12",
    "distractors=3",
    "logger=none",
]
LATENT = [
    *BIRDS, "generator.size=16", "generator.latent=16", "generator.widths=[16,32]", "generator.spatial=false",
    "generator.steps=200", "model.widths=[8,16]", "model.steps=100", "perceptual.widths=[8,16]", "perceptual.steps=40",
    "perceptual.epsilon=0.1", "judge.widths=[8,12]", "judge.steps=40", "limit=8", "batch=4", "logger=none",
    "check=false",  # on birds, this judge is too weak to give its metrics
]  # fmt: skip
LATENT_ON_COLORS = [
    override for override in LATENT if not override.startswith(("dataset.", "check"))
]  # on `write_photos`


def set_cpu_policy(monkeypatch, **changes):
    monkeypatch.setattr(batching, "CPU_POLICY", replace(batching.CPU_POLICY, **changes))


def read_metrics(directory):
    return json.loads((Path(directory) / "metrics.json").read_text())


def read_records(directory):
    return [json.loads(line) for line in (Path(directory) / "explanations.jsonl").read_text().splitlines()]


def read_edits(directory):
    return [
        (record["query"], record["status"], record.get("distractors"), record.get("edits"))
        for record in read_records(directory)
    ]


def read_trials(directory):
    with (Path(directory) / "trials.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def compose_config(*overrides):
    register_schemas()
    with hydra.initialize_config_dir(str(CONFIG_DIR)):
        return OmegaConf.to_container(hydra.compose("config", list(overrides)), resolve=True)


def read_directory(directory):
    """Return every file below a directory, by its path. W&B's service lives on in a test, so its log is left out."""
    return {
        path: path.read_bytes()
        for path in sorted(Path(directory).rglob("*"))
        if path.is_file() and path.name != "debug-core.log" and "wandb/cache" not in str(path)
    }


def read_report_cards(directory):
    """Return the query, the sentence and the images by caption of each card in a run's report."""
    cards = []
    for card in re.findall(r"<article.*?</article>", (Path(directory) / "report.html").read_text("utf-8"), re.S):
        images = re.findall(r'<img[^>]* src="data:[^,]*,([^"]*)" alt="([^"]*)"', card)
        images_by_caption = {
            html.unescape(name): Image.open(io.BytesIO(base64.b64decode(data))) for data, name in images
        }
        query, sentence = (
            html.unescape(re.search(pattern, card)[1]) for pattern in ("<small>(.*?) · ", "<p>(.*?)</p>")
        )
        cards.append((query, sentence, images_by_caption))
    return cards


def write_images(directory, suffix="png", count=12):
    """Write three classes of noisy images, whose names sort as red, green, blue."""
    rng = np.random.default_rng(0)
    for channel, name in enumerate(["1 red", "2 green", "3 blue"]):
        (directory / name).mkdir(parents=True)
        for number in range(count):
            pixels = rng.integers(0, 120, (4, 4, 3)) + 70 * np.eye(3, dtype=int)[channel]
            Image.fromarray(pixels.astype(np.uint8)).resize((32, 32), 0).save(directory / name / f"{number}.{suffix}")
    return directory


def build_command(*arguments):
    return [sys.executable, "-m", "cfxlab", *map(str, arguments)]


def spawn_cli(*arguments, prefix=(), **options):
    """Run the command line in a subprocess, and assert that it succeeds."""
    process = subprocess.run(
        [*prefix, *build_command(*arguments)], capture_output=True, text=True, timeout=900, **options
    )
    assert process.returncode == 0, process.stderr[-3000:]
    return process


def randomize_batch_norm(network):
    """Return `network` in eval mode, with batch norm that is not the identity."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for values in (layer.running_mean, layer.bias.data):
                values.normal_(0, 0.2)
            for values in (layer.running_var, layer.weight.data):
                values.uniform_(0.5, 1.5)
    return network.eval().requires_grad_(False)


class Colours(nn.Module):
    """A classifier that needs no training: it predicts which of red, green and blue an image has most of."""

    def __init__(self):
        super().__init__()
        self.cells = nn.AvgPool2d(8)
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(3, 3)
        self.fc.load_state_dict({"weight": 4 * torch.eye(3), "bias": torch.zeros(3)})

    def forward(self, images):
        return self.fc(self.pool(self.cells(images)).flatten(1))


COLOR_JOB = [
    "+experiment=folder", "solver=screened", "model=custom", "model.network._target_=tests.support.Colours",
    "model.preprocess.size=32",
    "model.preprocess.resize=32", "model.preprocess.mean=[0,0,0]", "model.preprocess.std=[1,1,1]", "logger=none",
]  # fmt: skip

# PCG with networks that need no training.
UNTRAINED_PCG = [
    "--config-dir", str(ROOT / "tests/conf"), "+experiment=folder_pcg", "model=patches", "generator=blur",
    "perceptual=patches", "judge=patches", "solver.segments=2", "solver.steps=3", "loss.steps=4", "loss.stages=2",
    "inversion.steps=3", "limit=4", "batch=2", "logger=none",
]  # fmt: skip
