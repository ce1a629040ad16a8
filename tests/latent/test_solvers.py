"""PCG and its baselines on a toy problem."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from cfxlab.latent.baselines import REVISE, RSGD, RSGDC, VSGD
from cfxlab.latent.geometry import create_pixel_geometry
from cfxlab.latent.loss import LatentLoss
from cfxlab.latent.pcg import PCG
from cfxlab.latent.problem import Problem

SOLVERS = [PCG(), VSGD(), REVISE(distance=3, decay=0.8), RSGD(), RSGDC()]


def sample_normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def create_problem():
    """Create five queries for a nearest-centroid classifier on a small random generator."""
    generator = nn.Sequential(nn.Linear(3, 12), nn.Tanh(), nn.Unflatten(1, (3, 2, 2))).double().requires_grad_(False)
    start = sample_normal(1, 3) + sample_normal(5, 3) / 5
    exemplar = sample_normal(1, 3) * 2 + sample_normal(5, 3) / 5
    centroids = torch.cat([generator(z).mean(0, keepdim=True).flatten(1) for z in (start, exemplar)])
    return Problem(
        generator=generator,
        logits=lambda images: -3 * (images.flatten(1)[:, None] - centroids).square().sum(2),
        hidden=lambda images: images.flatten(1).sin(),
        geometry=create_pixel_geometry(generator),
        loss=LatentLoss(),
        images=generator(start),
        start=start,
        target=torch.ones(5, dtype=torch.long),
        exemplar=exemplar,
    )


def get_final_path(solution):
    return list(solution.paths.values())[-1]


@pytest.mark.parametrize("solver", SOLVERS)
def test_solve_any_batch_reaches_target_with_same_path(solver):
    problem = create_problem()
    solution = solver.solve(problem)
    path = get_final_path(solution)
    torch.testing.assert_close(path[:, 0], problem.start)
    confidence = torch.stack([problem.classify(z).softmax(1)[:, 1] for z in solution.stops.values()])
    assert (confidence[-1] > 0.99).all()
    assert (confidence.diff(dim=0) >= 0).all()

    for name in ("images", "start", "target", "exemplar"):
        setattr(problem, name, getattr(problem, name)[2:3])
    # Fixed-length steps across the non-differentiable points of L1 amplify rounding errors.
    tolerance = 1e-2 if isinstance(solver, REVISE) else 1e-6
    torch.testing.assert_close(get_final_path(solver.solve(problem)), path[2:3], atol=tolerance, rtol=0)


def test_rsgd_direction_without_damping_is_natural_gradient():
    problem = create_problem()
    gradient = F.normalize(sample_normal(5, 3))
    jacobian = torch.func.vmap(torch.func.jacrev(lambda z: problem.generator(z[None]).flatten()))(problem.start)
    actual = RSGD(damping=0, iterations=3).direction(problem, problem.start, torch.arange(5), gradient, 0)
    torch.testing.assert_close(actual, torch.linalg.solve(jacobian.mT @ jacobian, gradient))


def test_reanchor_path_crossing_boundary_is_truncated_at_first_target_waypoint():
    problem = create_problem()
    problem.generator = nn.Identity()
    problem.logits = lambda z: torch.stack([2.5 - z[:, 0], z[:, 0] * 0], dim=1)
    path = torch.arange(9.0)[None, :, None].expand(5, -1, 3)
    torch.testing.assert_close(PCG()._reanchor(problem, path), path * 3 / 8)


@pytest.mark.parametrize("solver", SOLVERS)
def test_solve_with_rendered_and_robust_logits_flips_both_models(solver):
    problem = create_problem()
    offsets = sample_normal(5, 2)

    def compute_log_odds(z):
        """Return the model's log-odds for the rendered counterfactuals, and the robust network's."""
        logits = problem.logits(problem.generator(z))
        return (logits + offsets).diff()[:, 0], (logits / 4).diff()[:, 0] - 2

    problem.loss = LatentLoss(robust=3)
    problem.picture_logits = lambda generated, rows: problem.logits(generated) + offsets[rows]
    problem.robust_logits = lambda images: problem.logits(images) / 4 + torch.tensor([2, 0])
    model_log_odds, robust_log_odds = compute_log_odds(problem.start)
    loss, min_log_odds = problem.class_loss(problem.start, torch.arange(5))
    torch.testing.assert_close(loss, -F.logsigmoid(model_log_odds) - F.logsigmoid(3 * robust_log_odds))
    torch.testing.assert_close(min_log_odds, torch.minimum(model_log_odds, 3 * robust_log_odds))
    assert torch.stack(compute_log_odds(get_final_path(solver.solve(problem))[:, -1])).min() > 1
