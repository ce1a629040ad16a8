"""Fine-tune the trainable weights of a classifier on counterbalanced images."""

from bisect import bisect
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor

from cfxlab.core.runtime import Runtime
from cfxlab.models.classifier import Classifier
from cfxlab.models.trainable import create_trainable_copy
from cfxlab.repair.batches import PairDataModule
from cfxlab.repair.loss import RepairLoss
from cfxlab.training.data import Batch
from cfxlab.training.module import TrainingModule
from cfxlab.training.train_cache import load_or_train_network
from cfxlab.utils.devices import use_half_precision

MAX_GRADIENT_NORM = 1
EARLY_WEIGHT_FRACTION = 0.25  # of the trainable weights, in the order of their definition


class RepairModule(TrainingModule):
    """Minimizes a `RepairLoss`, whose pairing weight rises linearly from 0 over the steps.

    At its full weight from the start, pairing collapses a model that relies on the cue alone to constant logits,
    before cross-entropy has found other features.

    Args:
        classifier: The classifier, which is trained in place.
        original: The unrepaired classifier.
        loss: The loss.
        **schedule: The keyword arguments of `TrainingModule`.
    """

    def __init__(self, classifier: Classifier, original: Classifier, loss: RepairLoss, **schedule: Any) -> None:
        super().__init__(classifier, **schedule)
        self.compute_original_logits = original.forward  # not a submodule, so it is neither trained nor saved
        self.loss = loss

    def configure_optimizers(self) -> Any:
        """Return the optimizer. The later layers' rate is scaled by the fraction of classes that have images.

        Those layers tell the absent classes apart, whereas early ones can learn to ignore a cue for all classes.
        """
        parameters = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        ends = list(accumulate(parameter.numel() for parameter in parameters))
        early_count = max(1, bisect(ends, EARLY_WEIGHT_FRACTION * ends[-1]))
        groups: list[dict[str, Any]] = [
            {"params": parameters[:early_count]},
            {"params": parameters[early_count:], "lr": self.loss.present_fraction},
        ]
        return self.create_optimizer(self.network, groups)

    def training_step(self, batch: Batch) -> Tensor:
        """Return the loss on a `batch` in which images 2i and 2i + 1 are a pair."""
        images = self.loss.append_replay(batch.images, batch.step)
        with use_half_precision(self.device):
            logits = self.network(images).float()
            with torch.no_grad():
                original_logits = self.compute_original_logits(images).float() if self.loss.needs_original else None
        loss = self.loss(logits, batch.labels, original_logits, pairing_factor=batch.step / self.steps)
        self.log_curves({"loss": loss}, batch)
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Clip the gradients, so that the large first ones don't damp Adam's later steps."""
        torch.nn.utils.clip_grad_norm_(self.parameters(), MAX_GRADIENT_NORM)

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, so that the function that is trained is the one that is deployed.

        In train mode a model may have other outputs, and batches of edited images would degrade its batch norm.
        """
        return super().train(False)


def fine_tune(
    classifier: Classifier, data: PairDataModule, loss: RepairLoss, runtime: Runtime, *, key: str, **schedule: Any
) -> Classifier:
    """Return a fine-tuned copy of `classifier`, from the cache if possible.

    Args:
        classifier: The model to start from.
        data: The batches.
        loss: The loss.
        runtime: The cache, the device and the callback for training curves.
        key: A hash of `classifier` and `loss`.
        **schedule: The keyword arguments of `TrainingModule`.
    """
    with torch.inference_mode(False), torch.enable_grad():
        candidate = create_trainable_copy(classifier)
        module = RepairModule(candidate, data.pairs.images.classifier, loss, **schedule)
        load_or_train_network(
            module, data, key=key, cache=runtime.cache, device=runtime.device, log_curves=runtime.log_curves
        )
    return candidate
