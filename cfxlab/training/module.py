"""The base of the Lightning modules that train a network: the optimizer, its schedule, and the training curves."""

import math
from collections.abc import Mapping
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from cfxlab.errors import require
from cfxlab.training.data import Batch

WARMUP_FRACTION = 0.05  # of the steps, over which the learning rate rises
WEIGHT_DECAY = 0.01


class TrainingModule(L.LightningModule):
    """AdamW training for a fixed number of steps. A subclass implements `training_step` and `evaluate_batch`.

    Args:
        network: The network, which is trained in place.
        title: The network's name in the progress bar and the curves.
        steps: The number of training steps.
        rate: The peak learning rate.
    """

    betas = (0.9, 0.99)

    def __init__(self, network: nn.Module, *, title: str, steps: int, rate: float) -> None:
        super().__init__()
        self.network = network
        self.title = title
        self.steps = steps
        self.learning_rate = rate

    def evaluate_batch(self, batch: Batch, *, final: bool) -> dict[str, Tensor]:
        """Return per-image metrics [n] of a test batch: those to store if `final`, and otherwise those to plot."""
        raise NotImplementedError

    def create_optimizer(self, network: nn.Module, groups: list[dict[str, Any]] | None = None) -> dict[str, Any]:
        """Return AdamW with a linear warm-up and a cosine decay, in the format of `configure_optimizers`.

        `groups` may divide the parameters of `network`, each with an `lr` that multiplies the learning rate.
        """

        def compute_learning_rate(step: int) -> float:
            warmup_factor = min(1, (step + 1) / (WARMUP_FRACTION * self.steps))
            return self.learning_rate * warmup_factor * (1 + math.cos(math.pi * step / self.steps)) / 2

        optimizer = torch.optim.AdamW(groups or network.parameters(), lr=1, betas=self.betas, weight_decay=WEIGHT_DECAY)
        scheduler = LambdaLR(optimizer, compute_learning_rate)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def configure_optimizers(self) -> Any:
        """Return one optimizer, for `network`."""
        return self.create_optimizer(self.network)

    def log_curves(self, values: Mapping[str, Tensor], batch: Batch) -> None:
        """Log `values`, with `title` as the prefix of their names."""
        self.log_dict({f"{self.title}/{name}": value for name, value in values.items()}, batch_size=len(batch.labels))

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        """Seed the global generators, which dropout uses, from `batch`. `load_or_train_network` restores them."""
        assert batch.rng is not None
        if self.device.type in ("cuda", "mps"):
            torch.get_device_module(self.device).manual_seed(batch.rng.initial_seed())
        torch.set_rng_state(batch.rng.get_state())
        if batch.step + 1 == self.steps:  # the last epoch may be incomplete
            self.trainer.should_stop = True

    def validation_step(self, batch: Batch) -> None:
        """Add `batch` to the epoch's validation metrics."""
        metrics = self.evaluate_batch(batch, final=False)
        self.log_curves({f"validation_{name}": values.float().mean() for name, values in metrics.items()}, batch)

    def on_train_epoch_end(self) -> None:
        """Raise a `UserError` before a checkpoint with non-finite weights is saved."""
        is_finite = torch.stack([weight.isfinite().all() for weight in self.parameters()]).all()
        require(
            is_finite,
            f"Training the {self.title} diverged to NaN with rate={self.learning_rate:g}. Lower its learning rate.",
        )
