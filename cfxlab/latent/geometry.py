"""Geometries of the latent space, and the energy of a path under one.

A geometry defines the distance between two latents. It maps a latent z to a list of layers h_k(z), such as the
generated image or a network's activations on it, and distance is measured in those layers. The config group `geometry`
chooses among the functions below.

In shapes, n is the number of paths and d the size of a latent.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from cfxlab.errors import require_number
from cfxlab.latent.solver_settings import PCGSettings
from cfxlab.utils.devices import enable_heap_reuse

Geometry = Callable[[Tensor], list[Tensor]]  # maps latents [m, d] to the layers h_k, each [m, ...]


class FeatureMapNetwork(Protocol):
    """A network that exposes its intermediate layers."""

    def compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        """Return the activations [m, channels, h, w] of the selected layers, from first to last."""


def create_straight_geometry() -> Geometry:
    """Measure distance between the latents themselves, so that geodesics are straight lines."""
    return lambda z: [z]


def create_pixel_geometry(generator: Callable[[Tensor], Tensor]) -> Geometry:
    """Measure distance between the generated images' pixels."""
    return lambda z: [generator(z)]


def create_standard_geometry(
    generator: Callable[[Tensor], Tensor], classifier: FeatureMapNetwork, depth: int | None = None
) -> Geometry:
    """Measure distance in the first layers of the classifier that is being explained.

    Args:
        generator: Maps latents to images.
        classifier: The network whose layers are compared.
        depth: The number of layers to use, from the first, or None for all.
    """
    if depth is not None:
        require_number("energy_layers", depth, 1, integer=True)
    return lambda z: classifier.compute_feature_maps(generator(z))[:depth]


def create_robust_geometry(
    generator: Callable[[Tensor], Tensor], perceptual: FeatureMapNetwork, depth: int | None = None
) -> Geometry:
    """Measure distance in the first layers of an adversarially robust network, as the PCG paper does.

    Args:
        generator: Maps latents to images.
        perceptual: The network whose layers are compared.
        depth: The number of layers to use, from the first, or None for all.
    """
    return create_standard_geometry(generator, perceptual, depth)


def create_robust_unit_geometry(
    generator: Callable[[Tensor], Tensor], perceptual: FeatureMapNetwork, depth: int | None = None
) -> Geometry:
    """Measure distance as `robust` does, with the feature vector at each position scaled to a root mean square of 1.

    All layers and positions then have equal weight, as in LPIPS. In raw features, changes at positions with weak
    activations cost little.

    Args:
        generator: Maps latents to images.
        perceptual: The network whose layers are compared.
        depth: The number of layers to use, from the first, or None for all.
    """
    geometry = create_robust_geometry(generator, perceptual, depth)
    return lambda z: [F.normalize(layer, dim=1) * layer.shape[1] ** 0.5 for layer in geometry(z)]


def resample(paths: Tensor, segments: int, until: Tensor | None = None) -> Tensor:
    """Resample paths by linear interpolation, at evenly spaced waypoint indices.

    Args:
        paths: [n, points, d] the waypoints.
        segments: The number of segments in the result.
        until: [n] the index of the waypoint at which each path is truncated. The default is the last.

    Returns:
        The new waypoints [n, segments + 1, d].
    """
    last_index = paths.shape[1] - 1
    end_indices = torch.full((len(paths),), last_index, device=paths.device) if until is None else until
    positions = torch.linspace(0, 1, segments + 1, device=paths.device, dtype=paths.dtype) * end_indices[:, None]
    lower_indices = positions.floor().long()
    lower = paths.take_along_dim(lower_indices[..., None], 1)
    upper = paths.take_along_dim((lower_indices + 1).clamp_max(last_index)[..., None], 1)
    return lower.lerp(upper, (positions - lower_indices)[..., None])


class Energy:
    """The energy of paths with waypoints z_0 ... z_T, and its gradient.

        E = ½ Σ_i Σ_k (T / N_k) · ‖h_k(z_{i+1}) − h_k(z_i)‖²

    N_k is the number of values in layer k. The gradient with respect to a waypoint's layer is known in closed form,

        ∂E / ∂h_k(z_i) = (T / N_k) · ((h_k(z_i) − h_k(z_{i−1})) − (h_k(z_{i+1}) − h_k(z_i)))

    and needs only the values of its neighbors. So a long path can be backpropagated a few waypoints at a time.

    Args:
        geometry: Computes the layers h_k.
        start: [n, d] the fixed first waypoints.
        end: [n, d] the fixed last waypoints, or None if the last waypoints are free.
        micro_batch_size: The maximum number of waypoints per forward pass.
    """

    def __init__(
        self, geometry: Geometry, start: Tensor, end: Tensor | None = None, micro_batch_size: int = PCGSettings.chunk
    ) -> None:
        enable_heap_reuse()
        self.geometry = geometry
        self.micro_batch_size = micro_batch_size
        self.start_layers = self._compute_fixed_layers(start)
        self.end_layers = None if end is None else self._compute_fixed_layers(end)

    def __call__(self, points: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the energies of a subset of the paths, and their gradients.

        Args:
            points: [m, free waypoints, d] the waypoints without the fixed ends.
            rows: [m] the indices of the paths.

        Returns:
            The energies [m], and their gradients in the shape of `points`.
        """
        path_count = max(1, self.micro_batch_size // points.shape[1])
        results = map(self._compute_energy_and_gradient, points.split(path_count), rows.split(path_count), strict=True)
        energies, gradients = zip(*results, strict=True)
        return torch.cat(energies), torch.cat(gradients)

    def _compute_layers(self, z: Tensor) -> list[Tensor]:
        """Return each layer as [m, waypoints, N_k], for `z` [m, waypoints, d]."""
        layers = self.geometry(z.flatten(0, 1))
        # The order of a layer's values doesn't matter, and flattening channels-last maps this way needs no copy.
        return [layer.movedim(1, -1).reshape(*z.shape[:2], -1) for layer in layers]

    @torch.no_grad()
    def _compute_fixed_layers(self, z: Tensor) -> list[Tensor]:
        """Return each layer as [m, 1, N_k], without gradients, for one waypoint `z` [m, d] of each path."""
        batches = map(self._compute_layers, z[:, None].split(self.micro_batch_size))
        return [torch.cat(parts) for parts in zip(*batches, strict=True)]

    def _compute_energy_and_gradient(self, points: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Evaluate a few paths as `__call__` does, in blocks of at most `micro_batch_size` waypoints."""
        segment_count = points.shape[1] + (self.end_layers is not None)
        blocks = points.split(self.micro_batch_size, dim=1)
        energy = points.new_zeros(len(points))
        gradients: list[Tensor] = []
        previous_layers = [layer[rows] for layer in self.start_layers]
        for block_index, block in enumerate(blocks):
            # 1. Compute the layers of the block, and of the waypoint that follows it.
            is_last = block_index == len(blocks) - 1
            if is_last:
                next_layers = None if self.end_layers is None else [layer[rows] for layer in self.end_layers]
            else:
                next_layers = self._compute_fixed_layers(blocks[block_index + 1][:, 0])
            with torch.enable_grad():
                block = block.detach().requires_grad_()
                layers = self._compute_layers(block)

            # 2. Compute each layer's term of E, and ∂E/∂h.
            layer_gradients = []
            for k, layer in enumerate(h.detach() for h in layers):
                # With a free end the last waypoint repeats, which adds a segment of length zero.
                next_layer = next_layers[k] if next_layers else layer[:, -1:]
                differences = torch.cat([previous_layers[k], layer, next_layer], dim=1).diff(dim=1)
                weight = segment_count / layer.shape[2]
                counted = differences if is_last else differences[:, :-1]  # the next block counts the last segment
                energy += weight / 2 * torch.linalg.vector_norm(counted, dim=(1, 2), dtype=energy.dtype).square()
                layer_gradients.append((differences[:, :-1] - differences[:, 1:]).mul_(weight))

            # 3. Backpropagate through the networks to the latents.
            gradients += torch.autograd.grad(layers, block, layer_gradients)
            previous_layers = [layer.detach()[:, -1:] for layer in layers]
        return energy, torch.cat(gradients, dim=1)
