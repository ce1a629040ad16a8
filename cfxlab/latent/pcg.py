"""Perceptual Counterfactual Geodesics (Zaher et al., 2026).

A path is a sequence of waypoints in the generator's latent space. Its energy E is low when the images along it change
little and evenly, as measured by a geometry. A path of minimum energy is a geodesic.

Phase 1 finds the geodesic from the query to an exemplar, an image of the target class.
Phase 2 frees the endpoint and minimizes E + λ · loss(endpoint) for increasing λ. The energy pulls the endpoint toward
the query, and the classification loss keeps it in the target class. The final endpoint is the counterfactual.

The settings are described in `solver_settings.py`. In shapes, n is the number of queries and d the size of a latent.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from cfxlab.latent.geometry import Energy, Geometry, resample
from cfxlab.latent.optimize import compute_value_and_gradient, minimize
from cfxlab.latent.problem import Problem, Solution
from cfxlab.latent.solver_settings import MAX_SEGMENTS, MIN_PCG_SEGMENTS, PCGSettings
from cfxlab.utils.devices import use_half_precision

MIN_ENERGY_SCALE = 1e-12  # prevents division by zero when the exemplar equals the query


def create_path_preconditioner(point_count: int, *, free_end: bool, like: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function that multiplies a gradient [n, point_count, d] by the energy's inverse Hessian in flat space.

    That Hessian is the second difference along the path. Its inverse spreads the gradient at one waypoint over all of
    them, so that one step moves the whole path. For waypoints i, j = 1 ... point_count it is min(i, j) with a free
    endpoint, and min(i, j) − i·j / (point_count + 1) with a fixed one.

    Args:
        point_count: The number of free waypoints.
        free_end: Whether the endpoint is one of them.
        like: A tensor with the required device and dtype.
    """
    index = torch.arange(1, point_count + 1, device=like.device, dtype=like.dtype)
    inverse_hessian = torch.minimum(index[:, None], index)
    if not free_end:
        inverse_hessian = inverse_hessian - torch.outer(index, index) / (point_count + 1)
    return lambda gradient: inverse_hessian @ gradient


@dataclass
class PCG(PCGSettings):
    """The two-phase solver."""

    needs_exemplar = True

    def solve(self, problem: Problem) -> Solution:
        """Find the paths of both phases. The solution's `stops` are the endpoints of Phase 2, keyed by λ."""
        exemplar = problem.exemplar
        assert exemplar is not None

        # Phase 1 doesn't depend on the loss, so the trials of a study over λ reuse it.
        geodesic = problem.remember(self, lambda: self.find_geodesic(problem.geometry, problem.start, exemplar))

        # Phase 2 divides the energy by that of Phase 1, so that one λ suits all datasets.
        energy = self.create_energy(problem.geometry, problem.start)
        rows = torch.arange(len(geodesic), device=geodesic.device)
        energy_scale = energy(geodesic[:, 1:], rows)[0].clamp_min(MIN_ENERGY_SCALE)
        path = geodesic
        checkpoints = {}
        for weight in problem.loss.schedule():
            path = self._optimize_with_free_end(problem, self._reanchor(problem, path), energy, energy_scale, weight)
            checkpoints[weight] = path[:, -1]
        return Solution({"Phase 1": geodesic, "Phase 2": path}, checkpoints)

    def create_energy(self, geometry: Geometry, start: Tensor, end: Tensor | None = None) -> Energy:
        """Create the energy under `geometry` of paths from `start` [n, d] to `end` [n, d], or to a free endpoint."""

        def compute_layers(z: Tensor) -> list[Tensor]:
            with use_half_precision(z.device, self.half):
                return geometry(z)

        return Energy(compute_layers, start, end, self.chunk)

    def find_geodesic(self, geometry: Geometry, start: Tensor, end: Tensor) -> Tensor:
        """Run Phase 1: minimize the energy of paths with fixed endpoints.

        Args:
            geometry: Defines the energy.
            start: [n, d] the first waypoints.
            end: [n, d] the last waypoints.

        Returns:
            The paths [n, segments + 1, d].
        """
        energy = self.create_energy(geometry, start, end)
        path = torch.stack([start, end], dim=1)
        # Go from coarse to fine, such as 2, 4 and 8 segments. A coarse path is cheap, and initializes the next.
        shifts = range(MAX_SEGMENTS.bit_length())
        for segments in sorted({max(MIN_PCG_SEGMENTS, self.segments >> shift) for shift in shifts}):
            interior = resample(path, segments)[:, 1:-1]
            precondition = create_path_preconditioner(segments - 1, free_end=False, like=interior)
            interior, _ = minimize(energy, interior, self.steps, self.tolerance, precondition=precondition)
            path = torch.cat([start[:, None], interior, end[:, None]], dim=1)
        return path

    def _optimize_with_free_end(
        self, problem: Problem, path: Tensor, energy: Energy, energy_scale: Tensor, weight: float
    ) -> Tensor:
        """Run one stage of Phase 2: minimize E / energy_scale + weight · loss over all waypoints but the first."""

        def compute_loss_and_gradient(endpoints: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            return compute_value_and_gradient(lambda z: problem.class_loss(z, rows)[0], endpoints)

        def evaluate_objective(points: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            energies, gradient = energy(points, rows)
            gradient /= energy_scale[rows, None, None]
            endpoints = points[:, -1]
            results = map(compute_loss_and_gradient, endpoints.split(self.chunk), rows.split(self.chunk), strict=True)
            loss, loss_gradient = map(torch.cat, zip(*results, strict=True))
            gradient[:, -1] += weight * loss_gradient
            return energies / energy_scale[rows] + weight * loss, gradient

        precondition = create_path_preconditioner(self.segments, free_end=True, like=path)
        steps = problem.loss.steps
        points, _ = minimize(evaluate_objective, path[:, 1:], steps, self.tolerance, precondition=precondition)
        return torch.cat([path[:, :1], points], dim=1)

    @torch.no_grad()
    def _reanchor(self, problem: Problem, path: Tensor) -> Tensor:
        """Truncate each path at its first waypoint where the target's probability exceeds 0.5, and resample it."""
        rows = torch.arange(len(path), device=path.device).repeat_interleave(self.segments)
        waypoints = path[:, 1:].flatten(0, 1)
        results = map(problem.class_loss, waypoints.split(self.chunk), rows.split(self.chunk), strict=True)
        is_outside = torch.cat([log_odds for _, log_odds in results]).view(len(path), -1) <= 0  # [n, segments]
        first_inside = is_outside.cumprod(1).sum(1) + 1  # the product counts the waypoints before it, besides the start
        return resample(path, self.segments, first_inside.clamp_max(self.segments))
