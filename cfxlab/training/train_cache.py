"""Train a network on first use, and load it from the cache afterwards."""

import json
import math
import shutil
import zipfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger

from cfxlab.training.data import STEPS_PER_EPOCH, Batch, TrainingDataModule
from cfxlab.training.module import TrainingModule
from cfxlab.training.settings import MAX_EVALUATION_IMAGES, CurveCallback
from cfxlab.training.trainer import create_quiet_trainer
from cfxlab.utils.cache import Cache, compute_hash
from cfxlab.utils.console import create_progress_bar
from cfxlab.utils.devices import enable_heap_reuse

LOG_INTERVAL_STEPS = 10

# The prefixes of the array names in a cache entry.
WEIGHT_PREFIX = "weight/"
METRIC_PREFIX = "fact/"


def load_or_train_network(
    module: TrainingModule,
    data: TrainingDataModule,
    *,
    key: str,
    cache: Cache,
    device: torch.device,
    log_curves: CurveCallback | None = None,
) -> dict[str, float]:
    """Load the trained weights of `module.network` from the cache, and train it first if they are missing.

    Args:
        module: Holds the network, which ends up trained, frozen and on `device`.
        data: The training and test batches.
        key: A hash of everything that the weights depend on, except `data`, the step count and the learning rate.
        cache: Stores the weights, the metrics and the training curves.
        device: The device for training and for the result.
        log_curves: Receives each point of the training curves, also when they come from the cache.

    Returns:
        The network's metrics on the test split.
    """
    key = compute_hash(key, data.key, module.steps, module.learning_rate)
    network = module.network
    curve_logger = _CurveLogger(module.title, log_curves)
    with cache.lock(key):
        if entry := cache.get("networks", key):
            curve_logger.add_points(json.loads(entry["curves"].tobytes()))
        else:
            checkpoint_dir = cache.get_directory("networks") / f"training-{key}"
            _train_network(module, data, curve_logger, checkpoint_dir, device)
            metrics = _evaluate_network(module, data, device)
            entry = {WEIGHT_PREFIX + name: value.cpu().numpy() for name, value in network.state_dict().items()}
            entry |= {METRIC_PREFIX + name: np.array(value) for name, value in metrics.items()}
            entry["curves"] = np.frombuffer(json.dumps(curve_logger.points).encode(), np.uint8)
            cache.put("networks", key, entry)
            shutil.rmtree(checkpoint_dir, ignore_errors=True)
    network.load_state_dict({name: torch.from_numpy(entry[WEIGHT_PREFIX + name]) for name in network.state_dict()})
    network.to(device, memory_format=torch.channels_last).eval().requires_grad_(False)  # type: ignore[call-overload]
    metric_names = sorted(name for name in entry if name.startswith(METRIC_PREFIX))
    return {name.removeprefix(METRIC_PREFIX): float(entry[name]) for name in metric_names}


class _CurveLogger(Logger):
    """A logger that collects the points of the training curves, and forwards each to `callback`."""

    name = "curves"
    version = 0

    def __init__(self, title: str, callback: CurveCallback | None) -> None:
        super().__init__()
        self.title = title
        self.callback = callback
        self.points: list[dict[str, float]] = []

    def add_points(self, points: list[dict[str, float]]) -> None:
        self.points += points
        if self.callback:
            for point in points:
                self.callback(point)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        values = {name: value for name, value in metrics.items() if name != "epoch"}
        self.add_points([values | {f"{self.title}/step": (step or 0) + 1}])

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        pass


class _Progress(L.Callback):
    """A callback that shows a progress bar, and saves the curves in checkpoints under this class's name."""

    def __init__(self, curve_logger: _CurveLogger) -> None:
        self.curve_logger = curve_logger

    def state_dict(self) -> dict[str, Any]:
        return {"points": self.curve_logger.points}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.curve_logger.add_points(state_dict["points"])

    def on_train_start(self, trainer: L.Trainer, module: Any) -> None:
        completed_steps = trainer.current_epoch * STEPS_PER_EPOCH
        self.progress_bar = create_progress_bar(f"Training the {module.title}", module.steps, completed_steps)

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.progress_bar.update()

    def on_train_end(self, *args: Any) -> None:
        self.progress_bar.close()


def _train_network(
    module: TrainingModule,
    data: TrainingDataModule,
    curve_logger: _CurveLogger,
    checkpoint_dir: Path,
    device: torch.device,
) -> None:
    """Train `module`. An interrupted run resumes from its checkpoint in `checkpoint_dir`, with identical results."""
    enable_heap_reuse()
    is_gpu = device.type in ("cuda", "mps")
    checkpoint_path = checkpoint_dir / "latest.ckpt"
    checkpoint_callback = ModelCheckpoint(
        checkpoint_dir, checkpoint_path.stem, save_on_train_epoch_end=True, enable_version_counter=False
    )
    module.to(memory_format=torch.channels_last).train()
    with (
        torch.random.fork_rng([device], device_type=device.type) if is_gpu else torch.random.fork_rng([]),
        torch.inference_mode(False),
        create_quiet_trainer(
            device,
            callbacks=[_Progress(curve_logger), checkpoint_callback],
            logger=curve_logger,
            enable_checkpointing=True,
            max_epochs=math.ceil(module.steps / STEPS_PER_EPOCH),
            log_every_n_steps=min(LOG_INTERVAL_STEPS, module.steps),
            num_sanity_val_steps=0,
        ) as trainer,
    ):
        resume_path = checkpoint_path if zipfile.is_zipfile(checkpoint_path) else None
        trainer.fit(module, data, ckpt_path=resume_path, weights_only=True)
    module.to(device).eval().requires_grad_(False)


@torch.no_grad()
def _evaluate_network(module: TrainingModule, data: TrainingDataModule, device: torch.device) -> dict[str, float]:
    batch_metrics = defaultdict(list)
    for batch in data.iterate_test_batches(MAX_EVALUATION_IMAGES):
        device_batch = Batch(batch.images.to(device), batch.labels.to(device))
        for name, values in module.evaluate_batch(device_batch, final=True).items():
            batch_metrics[name].append(values.float())
    return {name: float(torch.cat(values).mean()) for name, values in batch_metrics.items()}
