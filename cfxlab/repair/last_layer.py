"""Refit only the last layer of a classifier to counterbalanced images, which takes one forward pass of each."""

from collections.abc import Iterator

import torch
from torch import Tensor

from cfxlab.models.last_layer.base import LastLayer
from cfxlab.repair.batches import PairDataModule
from cfxlab.repair.loss import RepairLoss
from cfxlab.utils.batching import run_in_batches
from cfxlab.utils.console import track_progress

DECAYS = (1, 0.1, 0.01, 0.001)  # toward the original weights, relative to the features' variance
ITERATION_COUNT = 50
MIN_VARIANCE = 1e-12


def refit_last_layer(
    layer: LastLayer, data: PairDataModule, loss: RepairLoss, batch_count: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield a weight and a bias for each of `DECAYS`, fitted to `batch_count` batches of `data` with `loss`."""
    pair_features = []
    replay_features = []
    pair_labels = []
    for step in track_progress("Refitting the last layer", range(batch_count), batch_count):
        batch = data.sample_batch(step)
        rows = run_in_batches(
            layer.compute_features, loss.append_replay(batch.images, step), data.pairs.images.batch_size
        )
        pair_features.append(rows[: len(batch.labels)])
        replay_features.append(rows[len(batch.labels) :])
        pair_labels.append(batch.labels)
    features = torch.cat([*pair_features, *replay_features]).nan_to_num()
    labels = torch.cat(pair_labels)
    original_logits = layer.compute_logits(features, layer.weight, layer.bias) if loss.needs_original else None

    # The change is optimized for centered features of unit mean variance, on which L-BFGS converges quickly.
    mean = features.mean(0) * layer.has_bias
    scale = (features - mean).square().mean().clamp(min=MIN_VARIANCE).rsqrt()
    weight_change = torch.zeros_like(layer.weight, requires_grad=True)
    bias_change = torch.zeros_like(layer.bias, requires_grad=True)

    def get_weights() -> tuple[Tensor, Tensor]:
        return layer.weight + scale * weight_change, layer.bias + bias_change - scale * weight_change @ mean

    for decay in DECAYS:
        optimizer = torch.optim.LBFGS(
            [weight_change, bias_change], max_iter=ITERATION_COUNT, history_size=10, line_search_fn="strong_wolfe"
        )

        def compute_objective(decay: float = decay) -> Tensor:
            weight_change.grad = None
            bias_change.grad = None
            objective = loss(layer.compute_logits(features, *get_weights()), labels, original_logits)
            objective = objective + decay * weight_change.square().sum()
            objective.backward()
            return objective

        optimizer.step(compute_objective)
        weight, bias = get_weights()
        yield weight.detach(), bias.detach()
