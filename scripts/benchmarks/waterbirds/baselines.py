"""The published repairs. Each is tuned by its worst-group accuracy on the group-labeled validation images.

Each function returns its predictions on the test images, and the hyperparameters that it chose.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path

import torch
from torch.nn import functional as F

from benchmarks.waterbirds.data import Split, load_split
from benchmarks.waterbirds.training import Trainer, compute_group_accuracies
from cfxlab.regions.inpainting import inpaint_push_pull
from cfxlab.regions.morphology import dilate

JTT_UPWEIGHTS = (20, 100)  # tried with seed 0; the other seeds take the better one
AFR_GAMMAS = (0, 1, 2, 4, 8, 12, 16)
AFR_DECAYS = (0, 0.001, 0.01, 0.1, 0.4)
DFR_DECAYS = (0.0001, 0.001, 0.01, 0.1, 1)
SCENE_MARGIN = 4  # pixels around a bird that are inpainted with it


@dataclass
class Experiment:
    """The images, and the model that empirical risk minimization (ERM) gives for one seed."""

    directory: Path
    trainer: Trainer
    seed: int
    with_minority: bool = True

    def __post_init__(self):
        self.train = load_split(self.directory, "train", with_minority=self.with_minority)
        self.val = load_split(self.directory, "val")
        self.test = load_split(self.directory, "test")
        self.checkpoint = self.get_path("erm" if self.with_minority else "erm-majority")
        self.network, self.training_seconds = self.trainer.load_or_train(self.checkpoint, self.train, self.seed)

    def get_path(self, name, suffix=".safetensors"):
        return self.directory / f"{name}-{self.seed}{suffix}"

    @cached_property
    def val_features(self):
        return self.trainer.compute_features(self.network, self.val).cpu()

    @cached_property
    def test_features(self):
        return self.trainer.compute_features(self.network, self.test).cpu()

    @cached_property
    def last_layer(self):
        """[2, d + 1] the weights and biases of the ERM model."""
        layer = self.network.get_classifier()
        return torch.cat([layer.weight, layer.bias[:, None]], 1).detach().cpu()


def compute_logits(features, layer):
    return F.linear(features, layer[:, :-1], layer[:, -1])


def fit_last_layer(features, labels, weights, decay, center):
    """Minimize the weighted cross-entropy plus `decay` times the squared distance from the layer `center`."""
    layer = center.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([layer], max_iter=100, line_search_fn="strong_wolfe")

    def compute_loss():
        optimizer.zero_grad()
        losses = F.cross_entropy(compute_logits(features, layer), labels, reduction="none")
        loss = losses @ weights / weights.sum() + decay * (layer - center)[:, :-1].square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return layer.detach()


def compute_worst_accuracy(features, layer, split):
    return min(compute_group_accuracies(compute_logits(features, layer).argmax(1), split))


def compute_balancing_weights(categories):
    return 1 / categories.bincount()[categories]


def run_erm(experiment):
    return compute_logits(experiment.test_features, experiment.last_layer).argmax(1), None


def run_dfr(experiment):
    """Kirichenko et al. (2023): refit the last layer to the validation images, with balanced groups."""
    features = experiment.val_features
    split = experiment.val

    def fit(rows, decay):
        weights = compute_balancing_weights(split.groups[rows])
        return fit_last_layer(
            features[rows], split.labels[rows], weights, decay, torch.zeros_like(experiment.last_layer)
        )

    halves = slice(0, None, 2), slice(1, None, 2)
    decay = max(
        DFR_DECAYS,
        key=lambda decay: sum(
            compute_worst_accuracy(features[second], fit(first, decay), split[second])
            for first, second in (halves, halves[::-1])
        ),
    )
    return compute_logits(experiment.test_features, fit(slice(None), decay)).argmax(1), decay


def run_afr(experiment):
    """Qiu et al. (2023): refit the last layer to unseen training images, weighted toward the model's mistakes."""
    split = experiment.trainer.select_unseen(experiment.train, experiment.seed)
    features = experiment.trainer.compute_features(experiment.network, split).cpu()
    confidences = compute_logits(features, experiment.last_layer).softmax(1)[range(len(split)), split.labels]
    layers = {
        (gamma, decay): fit_last_layer(
            features,
            split.labels,
            compute_balancing_weights(split.labels) * torch.exp(-gamma * confidences),
            decay,
            experiment.last_layer,
        )
        for gamma, decay in product(AFR_GAMMAS, AFR_DECAYS)
    }
    best = max(layers, key=lambda key: compute_worst_accuracy(experiment.val_features, layers[key], experiment.val))
    return compute_logits(experiment.test_features, layers[best]).argmax(1), best


def run_jtt(experiment, upweights=JTT_UPWEIGHTS):
    """Liu et al. (2021): train again, and draw the images that the first model gets wrong more often."""
    trainer = experiment.trainer
    is_error = trainer.predict(experiment.network, experiment.train) != experiment.train.labels
    networks = {
        upweight: trainer.load_or_train(
            experiment.get_path(f"jtt{upweight}"),
            experiment.train,
            experiment.seed,
            weights=torch.where(is_error, upweight, 1.0),
        )[0]
        for upweight in upweights
    }

    def score(upweight):
        return min(compute_group_accuracies(trainer.predict(networks[upweight], experiment.val), experiment.val))

    best = max(networks, key=score) if len(networks) > 1 else upweights[0]
    return trainer.predict(networks[best], experiment.test), best


def run_swap(experiment):
    """Train again on class-balanced batches, with each bird moved to another scene by its true mask."""

    def swap_backgrounds(batch: Split):
        masks = batch.masks / 255
        scenes = inpaint_push_pull(batch.images.float(), 1 - dilate(masks, SCENE_MARGIN))
        return scenes.roll(1, 0).lerp(batch.images.float(), masks)

    network, _ = experiment.trainer.load_or_train(
        experiment.get_path("swap"),
        experiment.train,
        experiment.seed,
        weights=compute_balancing_weights(experiment.train.labels),
        edit=swap_backgrounds,
    )
    return experiment.trainer.predict(network, experiment.test), None
