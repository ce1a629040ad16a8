"""The four gradient descent baselines for PCG: VSGD, REVISE, RSGD and RSGD-C.

Each starts at the query's latent z and takes steps of a fixed length until the classifier assigns the counterfactual
to the target class with the requested confidence. They differ only in the direction of a step, so a new baseline is a
subclass of `VSGD` that overrides `direction`. Their settings are described in `solver_settings.py`.

In shapes, n is the number of queries and d the size of a latent.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from cfxlab.latent.geometry import resample
from cfxlab.latent.optimize import EPSILON, compute_value_and_gradient, solve_conjugate_gradient
from cfxlab.latent.problem import Network, Problem, Solution
from cfxlab.latent.solver_settings import REVISESettings, RSGDCSettings, RSGDSettings, VSGDSettings
from cfxlab.utils.batching import get_batch_policy
from cfxlab.utils.devices import enable_heap_reuse


@dataclass
class VSGD(VSGDSettings):
    """Gradient descent on the classification loss. Steps are normalized, since the gradient vanishes as p nears 1."""

    needs_exemplar = False

    def direction(self, problem: Problem, z: Tensor, rows: Tensor, slope: Tensor, step: int) -> Tensor:
        """Return the ascent direction [m, d], of any length. The solver steps against it.

        Args:
            problem: The whole batch of queries.
            z: [m, d] the current latents of a subset of the queries.
            rows: [m] the indices of those queries in `problem`.
            slope: [m, d] the gradient of the classification loss at `z`.
            step: The number of steps taken so far.
        """
        return slope

    def solve(self, problem: Problem) -> Solution:
        """Descend from each query's latent. The solution's `stops` are keyed by the target's probability."""
        enable_heap_reuse()
        z = problem.start.clone()
        trajectory = [problem.start]
        thresholds = [*sorted(threshold for threshold in self.marks if threshold < self.confidence), self.confidence]
        threshold_log_odds = z.new_tensor([math.log(p / (1 - p)) for p in thresholds])
        # [n, thresholds]: the step at which each threshold was first exceeded, or `steps` if it hasn't been.
        crossing_steps = torch.full((len(z), len(thresholds)), self.steps, device=z.device)
        active_rows = torch.arange(len(z), device=z.device)
        check_interval = get_batch_policy(z.device).convergence_check_interval

        for step in range(self.steps):
            for rows in active_rows.split(self.chunk):
                # 1. Record which thresholds the current latents exceed.
                gradient, log_odds = self._compute_gradient_and_log_odds(problem, z[rows], rows)
                previous = crossing_steps[rows]
                is_exceeded = log_odds[:, None] > threshold_log_odds
                crossing_steps[rows] = torch.where(is_exceeded, previous.clamp_max(step), previous)
                # 2. Step. A unit vector times √d has a root mean square of 1.
                direction = self.direction(problem, z[rows], rows, gradient, step)
                z[rows] -= self.rate * z.shape[1] ** 0.5 * F.normalize(direction.nan_to_num(), eps=EPSILON)
            trajectory.append(z.clone())
            if (step + 1) % check_interval == 0:  # this synchronizes with the device
                active_rows = (crossing_steps[:, -1] == self.steps).nonzero()[:, 0]
            if not len(active_rows):
                break

        # 3. Truncate each path where it reached the final confidence.
        paths = torch.stack(trajectory, dim=1)  # [n, steps taken + 1, d]
        checkpoints = paths.take_along_dim(crossing_steps[..., None], 1).unbind(1)
        truncated_paths = resample(paths, self.segments, crossing_steps[:, -1])
        return Solution({"Descent": truncated_paths}, dict(zip(thresholds, checkpoints, strict=True)))

    @staticmethod
    @torch.enable_grad()
    def _compute_gradient_and_log_odds(problem: Problem, z: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss's gradient [m, d] and the target's log-odds [m] at the latents `z` of the queries `rows`."""
        loss, log_odds = problem.class_loss(z.requires_grad_(), rows)
        return torch.autograd.grad(loss.sum(), z)[0], log_odds


@dataclass
class REVISE(REVISESettings, VSGD):
    """Descent on the loss plus the image's mean absolute distance from the query, whose weight decays at each step."""

    def direction(self, problem: Problem, z: Tensor, rows: Tensor, slope: Tensor, step: int) -> Tensor:
        """Return the gradient of loss + distance · decay^step · mean |g(z) − query|. See `VSGD.direction`."""

        def compute_distance(z: Tensor) -> Tensor:
            return (problem.generator(z) - problem.images[rows]).abs().mean((1, 2, 3))

        _, distance_gradient = compute_value_and_gradient(compute_distance, z)
        return slope + self.distance * self.decay**step * distance_gradient


@dataclass
class RSGD(RSGDSettings, VSGD):
    """Riemannian descent: the steepest direction when length is measured in the generated image's pixels."""

    graphs_per_image = 2  # `direction` differentiates a backward pass, whose graph is as large as the forward pass's

    def pullback(self, problem: Problem) -> Network:
        """Return the map from latents to the space in which length is measured. J is its Jacobian."""
        return problem.generator

    def direction(self, problem: Problem, z: Tensor, rows: Tensor, slope: Tensor, step: int) -> Tensor:
        """Solve (JᵀJ + εI) r = ∇loss for r. See `VSGD.direction`."""
        # v ↦ Jᵀv is linear, so its own transpose is v ↦ Jv. The networks thus run once for all the iterations.
        output, vjp, *_ = torch.func.vjp(self.pullback(problem), z)
        _, jvp, *_ = torch.func.vjp(vjp, torch.zeros_like(output))
        unit_gradient = F.normalize(slope, eps=EPSILON)
        return solve_conjugate_gradient(lambda v: vjp(*jvp((v,)))[0], unit_gradient, self.iterations, self.damping)


@dataclass
class RSGDC(RSGDCSettings, RSGD):
    """Riemannian descent with length measured in the classifier's last hidden layer."""

    def pullback(self, problem: Problem) -> Network:
        """Return the generator composed with the classifier up to its last hidden layer."""
        return lambda z: problem.hidden(problem.generator(z))
