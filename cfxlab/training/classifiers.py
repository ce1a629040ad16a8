"""Train classifiers, optionally against an L2 attack so that their features are robust."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cfxlab.data.base import Dataset
from cfxlab.data.images.preprocess import Preprocess
from cfxlab.inference.store import Store
from cfxlab.models.classifier import Classifier, ClassifierSpec
from cfxlab.models.networks.small import SmallNet
from cfxlab.training.data import Batch, TrainingDataModule
from cfxlab.training.module import TrainingModule
from cfxlab.training.settings import CurveCallback, SmallClassifierSettings, SmallJudgeSettings, SmallRobustSettings
from cfxlab.training.train_cache import load_or_train_network
from cfxlab.utils.cache import compute_hash
from cfxlab.utils.devices import use_half_precision

ATTACK_PATH_LENGTH = 2.5  # the summed length of an attack's steps, in radii
MIN_GRADIENT_NORM = 1e-30
TRAINING_ATTACK_STEPS = 2
EVALUATION_ATTACK_STEPS = 20
RADIUS_WARMUP_FRACTION = 0.25  # of the training steps, over which the attack's radius rises to `epsilon`

SMALL_NETWORK_MEAN = (0.5, 0.5, 0.5)
SMALL_NETWORK_STD = (0.25, 0.25, 0.25)
SMALL_NETWORK_BATCH_SIZE = 64
SMALL_NETWORK_MAX_SHIFT = 0.06  # as a fraction of the image's side


@torch.enable_grad()
def run_pgd_attack(classifier: nn.Module, images: Tensor, labels: Tensor, radius: float, steps: int) -> Tensor:
    """Maximize the cross-entropy within an L2 ball around each image, by projected gradient ascent.

    Args:
        classifier: Maps images to logits.
        images: [n, 3, h, w] in [0, 1].
        labels: [n] true class indices.
        radius: The radius of the ball.
        steps: The number of gradient steps.

    Returns:
        [n, 3, h, w] adversarial images in [0, 1].
    """
    step_size = min(1, ATTACK_PATH_LENGTH / steps) * radius
    adversarial = images
    for _ in range(steps):
        adversarial = adversarial.detach().requires_grad_()
        loss = F.cross_entropy(classifier(adversarial).float(), labels, reduction="sum")
        (gradient,) = torch.autograd.grad(loss, adversarial)
        direction = F.normalize(gradient, dim=(1, 2, 3), eps=MIN_GRADIENT_NORM)  # type: ignore[arg-type]
        perturbation = adversarial.detach() - images + step_size * direction
        adversarial = (images + perturbation.renorm(2, 0, radius)).clamp(0, 1)
    return adversarial


class ClassifierTrainingModule(TrainingModule):
    """Cross-entropy training, on adversarial images if `epsilon` is above 0.

    Args:
        classifier: The classifier, which is trained in place.
        epsilon: The radius of the L2 attack.
        **schedule: The keyword arguments of `TrainingModule`.
    """

    def __init__(self, classifier: nn.Module, *, epsilon: float = 0, **schedule: Any) -> None:
        super().__init__(classifier.requires_grad_(), **schedule)
        self.epsilon = epsilon

    def training_step(self, batch: Batch) -> Tensor:
        """Return the loss of `batch`, under an attack whose radius warms up to `epsilon`."""
        images = batch.images
        radius = self.epsilon * min(1, batch.step / self.steps / RADIUS_WARMUP_FRACTION)
        with use_half_precision(self.device):
            if radius:
                images = run_pgd_attack(self.network, images, batch.labels, radius, TRAINING_ATTACK_STEPS)
            loss = F.cross_entropy(self.network(images).float(), batch.labels)
        self.log_curves({"loss": loss}, batch)
        return loss

    def evaluate_batch(self, batch: Batch, *, final: bool) -> dict[str, Tensor]:
        """Return the accuracy, with the loss for the curves or, if `final`, the accuracy under a stronger attack."""
        logits = self.network(batch.images)
        metrics = {"accuracy": logits.argmax(1) == batch.labels}
        if not final:
            metrics["loss"] = F.cross_entropy(logits, batch.labels, reduction="none")
        elif self.epsilon:
            adversarial = run_pgd_attack(
                self.network, batch.images, batch.labels, self.epsilon, EVALUATION_ATTACK_STEPS
            )
            metrics["accuracy_under_attack"] = self.network(adversarial).argmax(1) == batch.labels
        return metrics


def train_small_classifier(
    dataset: Dataset, store: Store, device: torch.device, log_curves: CurveCallback | None = None, **settings: Any
) -> Classifier:
    """Train a small classifier, or load it from the cache.

    Args:
        dataset: The training and test images.
        store: Caches the decoded images and the trained weights.
        device: The device for training and for the result.
        log_curves: Receives each point of the training curves.
        **settings: The fields of `SmallClassifierSettings`.

    Returns:
        The frozen classifier, with its `training_metrics`.
    """
    return _train_small_network("classifier", SmallClassifierSettings(**settings), dataset, store, device, log_curves)


def train_small_robust_network(
    dataset: Dataset, store: Store, device: torch.device, log_curves: CurveCallback | None = None, **settings: Any
) -> Classifier:
    """Train a small network adversarially, like `train_small_classifier` with `SmallRobustSettings`."""
    return _train_small_network("robust network", SmallRobustSettings(**settings), dataset, store, device, log_curves)


def train_small_judge(
    dataset: Dataset, store: Store, device: torch.device, log_curves: CurveCallback | None = None, **settings: Any
) -> Classifier:
    """Train the robust evaluation model, like `train_small_classifier` with `SmallJudgeSettings`."""
    return _train_small_network("judge", SmallJudgeSettings(**settings), dataset, store, device, log_curves)


@torch.inference_mode(False)
def _train_small_network(
    title: str,
    settings: SmallClassifierSettings,
    dataset: Dataset,
    store: Store,
    device: torch.device,
    log_curves: CurveCallback | None,
) -> Classifier:
    preprocess = Preprocess((settings.size, settings.size), mean=SMALL_NETWORK_MEAN, std=SMALL_NETWORK_STD)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        network = SmallNet(len(dataset.classes), settings.widths, settings.local)
    spec = ClassifierSpec(preprocess, name=f"small {title}", classes=tuple(dataset.classes), cut=settings.cut)
    classifier = Classifier(network, spec)
    data = TrainingDataModule(
        dataset,
        preprocess,
        store,
        batch_size=SMALL_NETWORK_BATCH_SIZE,
        mirror=settings.mirror,
        max_shift=SMALL_NETWORK_MAX_SHIFT,
        seed=settings.seed,
    )
    module = ClassifierTrainingModule(
        classifier, epsilon=settings.epsilon, title=title, steps=settings.steps, rate=settings.rate
    )
    key = compute_hash(title, str(network), settings.epsilon)
    classifier.training_metrics = load_or_train_network(
        module, data, key=key, cache=store.cache, device=device, log_curves=log_curves
    )
    return classifier
