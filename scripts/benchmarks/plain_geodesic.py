"""Unoptimized reference implementations of the published PCG loops: the tests' oracle and the benchmarks' baseline."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from cfxlab.latent.geometry import Geometry, resample
from cfxlab.latent.networks import LatentNetworks
from cfxlab.latent.problem import Problem


def compute_reference_energy(geometry: Geometry, path: Tensor) -> Tensor:
    """Return the energy of one `path` [T + 1, d], computed one segment at a time."""
    segment_count = len(path) - 1
    energy = path.new_zeros(())
    for index in range(segment_count):
        for start, end in zip(geometry(path[index : index + 1]), geometry(path[index + 1 : index + 2]), strict=True):
            energy = energy + (end - start).square().mean() * segment_count / 2
    return energy


@torch.enable_grad()
def minimize_with_adam(objective: Callable[[Tensor], Tensor], x: Tensor, steps: int, learning_rate: float) -> Tensor:
    """Return `x` after `steps` steps of Adam on `objective`."""
    x = x.detach().clone().requires_grad_()
    optimizer = torch.optim.Adam([x], lr=learning_rate)
    for _ in range(steps):
        optimizer.zero_grad()
        objective(x).backward()
        optimizer.step()
    return x.detach()


def solve_reference_geodesic(
    geometry: Geometry, start: Tensor, end: Tensor, segments: int, steps: int, learning_rate: float
) -> Tensor:
    """Return the path [segments + 1, d] from `start` to `end` after running Adam on a straight line's inner points."""
    line = start.lerp(end, torch.linspace(0, 1, segments + 1, device=start.device, dtype=start.dtype)[1:-1, None])

    def add_endpoints(inner_points: Tensor) -> Tensor:
        return torch.cat([start[None], inner_points, end[None]])

    def compute_energy(inner_points: Tensor) -> Tensor:
        return compute_reference_energy(geometry, add_endpoints(inner_points))

    return add_endpoints(minimize_with_adam(compute_energy, line, steps, learning_rate))


def create_inversion_loss(networks: LatentNetworks, image: Tensor) -> Callable[[Tensor], Tensor]:
    """Return the loss for inverting one `image` [1, 3, h, w], as a function of its latent [1, d]."""
    with torch.no_grad():
        target_maps = [image, *networks.perceptual.compute_feature_maps(image)]
        probabilities = networks.classifier.compute_logits(image).softmax(1)

    def compute_loss(z: Tensor) -> Tensor:
        generated = networks.generator(z)
        weights = networks.inversion
        pairs = zip([generated, *networks.perceptual.compute_feature_maps(generated)], target_maps, strict=True)
        error = sum(F.mse_loss(actual, expected) / expected.var() for actual, expected in pairs) / len(target_maps)
        log_probabilities = networks.classifier.compute_logits(generated).log_softmax(1)
        divergence = F.kl_div(log_probabilities, probabilities, reduction="sum")
        return error + weights.agreement * divergence + weights.prior * z.square().mean()

    return compute_loss


def compute_reference_objective(problem: Problem, path: Tensor, energy_scale: Tensor, weight: float) -> Tensor:
    """Return Phase 2's objective for a `problem` of one query: energy / `energy_scale` + `weight` × class loss."""
    loss, _ = problem.class_loss(path[-1:], torch.zeros_like(problem.target))
    return compute_reference_energy(problem.geometry, path) / energy_scale + weight * loss[0]


def solve_reference_phase_two(problem: Problem, path: Tensor, steps: int, learning_rate: float) -> Tensor:
    """Re-anchor the geodesic `path` of a `problem` of one query and run Adam at each λ, for `steps` steps in total."""
    segment_count = len(path) - 1
    schedule = problem.loss.schedule()
    start = path[:1]
    energy_scale = compute_reference_energy(problem.geometry, path).detach()
    row = torch.zeros_like(problem.target)
    for weight in schedule:
        flipped_indices = (
            index for index in range(1, segment_count) if problem.class_loss(path[index : index + 1], row)[1] > 0
        )
        path = resample(path[None, : next(flipped_indices, segment_count) + 1], segment_count)[0]

        def compute_objective(points: Tensor, weight: float = weight) -> Tensor:
            return compute_reference_objective(problem, torch.cat([start, points]), energy_scale, weight)

        path = torch.cat(
            [start, minimize_with_adam(compute_objective, path[1:], steps // len(schedule), learning_rate)]
        )
    return path
