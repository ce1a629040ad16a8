"""Train a generator with its encoder, for domains that have no published generator."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from cfxlab.data.base import Dataset
from cfxlab.data.images.preprocess import Preprocess
from cfxlab.inference.store import Store
from cfxlab.models.graph.feature_extractor import FeatureExtractor
from cfxlab.models.networks.small import Autoencoder, PatchCritic
from cfxlab.training.data import Batch, TrainingDataModule
from cfxlab.training.module import TrainingModule
from cfxlab.training.settings import CurveCallback, SmallGeneratorSettings
from cfxlab.training.train_cache import load_or_train_network
from cfxlab.utils.cache import compute_hash
from cfxlab.utils.devices import use_half_precision

BATCH_SIZE = 32
MAX_SHIFT = 0.04  # as a fraction of the image's side
FEATURE_LOSS_WEIGHT = 0.5  # relative to the pixel loss
CRITIC_START_FRACTION = 0.5  # of the training steps
CRITIC_INPUT_RANGE = 4  # the critic's inputs span this range, centered on 0

AUTOENCODER_OPTIMIZER_INDEX = 0
CRITIC_OPTIMIZER_INDEX = 1


class AutoencoderTrainingModule(TrainingModule):
    """VAE training. Pixel and feature losses preserve the content, and in the later steps a patch critic adds texture.

    Args:
        autoencoder: The network, which is trained in place.
        perceptual: The robust network that defines the feature loss.
        settings: The schedule and the loss weights.
    """

    betas = (0.8, 0.99)
    network: Autoencoder

    def __init__(
        self, autoencoder: Autoencoder, perceptual: FeatureExtractor, settings: SmallGeneratorSettings
    ) -> None:
        super().__init__(autoencoder, title="generator", steps=settings.steps, rate=settings.rate)
        self.perceptual = perceptual
        self.critic = PatchCritic()
        self.settings = settings
        self.automatic_optimization = False  # two optimizers alternate

    def configure_optimizers(self) -> Any:
        """Return one optimizer for the autoencoder and one for the critic."""
        return [self.create_optimizer(self.network), self.create_optimizer(self.critic)]

    def training_step(self, batch: Batch) -> None:
        """Update the autoencoder, and then the critic if it is active."""
        images = batch.images
        is_critic_active = self.settings.critic > 0 and batch.step > self.steps * CRITIC_START_FRACTION
        self.perceptual.eval()
        with use_half_precision(self.device):
            mean, log_variance = self.network.compute_posterior(images)
            reconstructions = self.network(mean + torch.randn_like(mean) * (log_variance / 2).exp())
            loss = self._compute_reconstruction_loss(reconstructions, images)
            twice_kl = (mean.square() + log_variance.exp() - log_variance - 1).sum(1).mean()
            loss = loss + self.settings.prior * twice_kl / 2
            if is_critic_active:
                loss = loss + self.settings.critic * F.softplus(-self._compute_critic_logits(reconstructions)).mean()
        self._step_optimizer(AUTOENCODER_OPTIMIZER_INDEX, loss)
        self.log_curves({"loss": loss}, batch)

        if is_critic_active:
            with use_half_precision(self.device):
                critic_logits = self._compute_critic_logits(torch.cat([reconstructions.detach(), images]))
            fake_logits, real_logits = critic_logits.chunk(2)
            critic_loss = F.softplus(fake_logits).mean() + F.softplus(-real_logits).mean()
            self._step_optimizer(CRITIC_OPTIMIZER_INDEX, critic_loss)
        for config in self.trainer.lr_scheduler_configs:
            config.scheduler.step()  # type: ignore[call-arg]

    def _compute_reconstruction_loss(self, reconstructions: Tensor, images: Tensor) -> Tensor:
        reconstruction_maps = self.perceptual.compute_feature_maps(reconstructions)
        image_maps = self.perceptual.compute_feature_maps(images)
        map_pairs = list(zip(reconstruction_maps, image_maps, strict=True))
        pixel_loss = F.l1_loss(reconstructions, images)
        feature_loss = sum(F.mse_loss(actual, expected) / expected.float().var() for actual, expected in map_pairs)
        return pixel_loss + feature_loss / len(map_pairs) * FEATURE_LOSS_WEIGHT

    def _compute_critic_logits(self, images: Tensor) -> Tensor:
        return self.critic(images * CRITIC_INPUT_RANGE - CRITIC_INPUT_RANGE / 2).float()

    def _step_optimizer(self, index: int, loss: Tensor) -> None:
        optimizer = self.optimizers()[index]  # type: ignore[index]
        optimizer.zero_grad()
        self.manual_backward(loss, inputs=optimizer.param_groups[0]["params"])
        optimizer.step()

    def evaluate_batch(self, batch: Batch, *, final: bool) -> dict[str, Tensor]:
        """Return the mean absolute error of each image's reconstruction."""
        reconstructions = self.network(self.network.encode(batch.images))
        return {"reconstruction_error": (reconstructions - batch.images).abs().mean((1, 2, 3))}


def train_small_generator(
    dataset: Dataset,
    store: Store,
    device: torch.device,
    perceptual: FeatureExtractor,
    log_curves: CurveCallback | None = None,
    **settings: Any,
) -> Autoencoder:
    """Train a variational autoencoder, or load it from the cache.

    Args:
        dataset: The training and test images.
        store: Caches the decoded images and the trained weights.
        device: The device for training and for the result.
        perceptual: The robust network that defines the feature loss.
        log_curves: Receives each point of the training curves.
        **settings: The fields of `SmallGeneratorSettings`.

    Returns:
        The frozen autoencoder, with its `training_metrics`.
    """
    config = SmallGeneratorSettings(**settings)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        autoencoder = Autoencoder(config.size, config.latent, config.widths, config.spatial, config.grey)
        module = AutoencoderTrainingModule(autoencoder, perceptual, config)  # initializes the critic from the seed
    data = TrainingDataModule(
        dataset,
        Preprocess((config.size, config.size)),
        store,
        batch_size=BATCH_SIZE,
        mirror=config.mirror,
        max_shift=MAX_SHIFT,
        seed=config.seed,
    )
    key = compute_hash(vars(config), str(autoencoder), perceptual.classifier.key, perceptual.layers)
    autoencoder.training_metrics = load_or_train_network(
        module, data, key=key, cache=store.cache, device=device, log_curves=log_curves
    )
    return autoencoder
