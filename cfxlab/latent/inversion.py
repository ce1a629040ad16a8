"""Invert the generator: find the latent z at which the generator g reconstructs an image x.

Starting from the encoder's estimate, L-BFGS minimizes

    mean_k [ mean((h_k(g(z)) − h_k(x))²) / var(h_k(x)) ]  +  agreement · KL(p(x) ‖ p(g(z)))  +  prior · mean(z²)

where h_0 is the image itself, the other h_k are layers of a perceptual network, and p is the classifier's prediction.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from cfxlab.latent.optimize import compute_value_and_gradient, minimize
from cfxlab.latent.problem import Network
from cfxlab.latent.solver_settings import InversionSettings

TOLERANCE = 0.005  # an image has converged once three steps lower its loss by less than about this fraction
MIN_LAYER_VARIANCE = 1e-6


@dataclass
class Inversion(InversionSettings):
    """Finds the latents of a batch of images, each independently of the others."""

    @torch.no_grad()
    def __call__(
        self,
        images: Tensor,
        initial_latents: Tensor,
        generator: Network,
        compute_feature_maps: Callable[[Tensor], list[Tensor]],
        compute_logits: Network,
    ) -> Tensor:
        """Return the latents [n, d] that best reconstruct the images.

        Args:
            images: [n, 3, h, w] the images to reconstruct.
            initial_latents: [n, d] the latents to start from.
            generator: Maps latents to images.
            compute_feature_maps: Maps images to the perceptual network's layers.
            compute_logits: Maps images to the classifier's logits.
        """
        target_layers = [images, *compute_feature_maps(images)]
        target_probabilities = compute_logits(images).softmax(1)
        layer_weights = [
            1 / layer.flatten(1).var(1).clamp_min(MIN_LAYER_VARIANCE) / len(target_layers) for layer in target_layers
        ]

        def compute_loss(z: Tensor, rows: Tensor) -> Tensor:
            """Return the loss [m] at the latents `z` of the images with the indices `rows`."""
            generated = generator(z)
            loss = self.prior * z.square().mean(1)
            log_probabilities = compute_logits(generated).log_softmax(1)
            divergence = F.kl_div(log_probabilities, target_probabilities[rows], reduction="none")
            loss = loss + self.agreement * divergence.sum(1)
            layers = [generated, *compute_feature_maps(generated)]
            for layer, target_layer, weight in zip(layers, target_layers, layer_weights, strict=True):
                loss = loss + weight[rows] * (layer - target_layer[rows]).square().mean(tuple(range(1, layer.ndim)))
            return loss

        def evaluate_objective(z: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            return compute_value_and_gradient(lambda z: compute_loss(z, rows), z)

        latents, _ = minimize(evaluate_objective, initial_latents, self.steps, TOLERANCE)
        return latents
