"""L-BFGS and conjugate gradients for a batch of independent problems.

Each row of a tensor (its first dimension) is a separate problem, with its own step sizes and stopping criterion. So
the networks run on whole batches, and yet no row's result depends on the others. torch's L-BFGS would treat a batch as
one problem.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cfxlab.utils.batching import get_batch_policy

# Maps the points [m, ...] of a subset of the rows, and the indices [m] of those rows, to values [m] and gradients.
Objective = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

EPSILON = 1e-30  # prevents division by zero

HISTORY_SIZE = 12  # the curvature pairs that L-BFGS keeps
MAX_STALLED_STEPS = 3  # consecutive stalled steps after which a row has converged
INITIAL_RELATIVE_DECREASE = 0.1  # the first step is scaled to lower the value by this fraction
MIN_CURVATURE_COSINE = 1e-4  # a curvature pair is used only if the cosine of s and y exceeds this
REJECTED_STEP_WEIGHT = 0.5  # a rejected step counts as this fraction of a stalled step
STEP_GROWTH_FACTOR = 2  # after an accepted step
STEP_BACKOFF_FACTOR = 0.4  # after a rejected step

RESIDUAL_TOLERANCE = 1e-12  # of conjugate gradients, on the squared residual relative to bᵀb


class _CurvaturePair(NamedTuple):
    """One entry of L-BFGS's history. The usual symbols are s, y and ρ."""

    update: Tensor
    gradient_change: Tensor
    inverse_curvature: Tensor  # 1 / (s · y), or 0 in rows where the pair is to be ignored


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Compute the inner product of each row of `a` with that of `b`, shaped [n, 1, ...] to broadcast over the rows."""
    return (a * b).sum(tuple(range(1, a.ndim)), keepdim=True)


def compute_value_and_gradient(function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the values [n] of a function that is independent across rows, and their gradients in the shape of `x`."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        values = function(x)
        return values.detach(), torch.autograd.grad(values.sum(), x)[0]


def minimize(
    objective: Objective,
    x: Tensor,
    steps: int,
    tolerance: float,
    *,
    precondition: Callable[[Tensor], Tensor] = lambda gradient: gradient,
) -> tuple[Tensor, Tensor]:
    """Minimize each row's objective with L-BFGS.

    There is no line search, so a step costs one call of the objective. A step that doesn't lower the value is
    rejected, but it still updates the curvature estimate, and the next step is shorter.

    Args:
        objective: Returns values and gradients. Converged rows are dropped from its calls at the next check.
        x: [n, ...] the initial points.
        steps: The maximum number of steps for any row.
        tolerance: A step has stalled if it lowers the value by less than the fraction `tolerance / MAX_STALLED_STEPS`.
            A row stops after `MAX_STALLED_STEPS` consecutive stalled steps, where a rejected one counts as half.
        precondition: Multiplies a gradient by an approximation of the inverse Hessian, of any scale.

    Returns:
        The best point [n, ...] of each row, and its value [n].
    """
    rows = torch.arange(len(x), device=x.device)
    value, gradient = objective(x, rows)
    best_x = x.clone()
    best_value = value.clone()
    # The initial estimate of the inverse Hessian is `scale · precondition`.
    initial_decrease = INITIAL_RELATIVE_DECREASE * value.view_as(dot(x, x)).abs()
    scale = initial_decrease / dot(gradient, precondition(gradient)).clamp_min(EPSILON)
    step_size = torch.ones_like(scale)
    stalled_steps = torch.zeros_like(value)
    history: deque[_CurvaturePair] = deque(maxlen=HISTORY_SIZE)
    check_interval = get_batch_policy(x.device).convergence_check_interval

    for step in range(steps):
        # 1. Evaluate a quasi-Newton step.
        update = -step_size * _apply_inverse_hessian(gradient, history, scale, precondition)
        new_value, new_gradient = objective(x + update, rows)

        # 2. Update the curvature estimate in the rows where the curvature is clearly positive.
        change = (new_gradient - gradient).nan_to_num()
        curvature = dot(update, change)
        is_convex = curvature > MIN_CURVATURE_COSINE * (dot(update, update) * dot(change, change)).sqrt() + EPSILON
        history.append(_CurvaturePair(update, change, torch.where(is_convex, 1 / curvature, 0)))
        scale = torch.where(is_convex, curvature / dot(change, precondition(change)), scale)

        # 3. Count the stalled steps. A converged row stays unchanged until it is dropped.
        is_improved = (new_value < value) & ((stalled_steps < MAX_STALLED_STEPS) | (step <= MAX_STALLED_STEPS))
        decrease = torch.where(is_improved, value - new_value, 0)
        is_stalled = decrease < tolerance / MAX_STALLED_STEPS * value.abs() + EPSILON
        stalled_steps = torch.where(is_stalled, stalled_steps + torch.where(is_improved, 1.0, REJECTED_STEP_WEIGHT), 0)

        # 4. Accept the step where the value fell, and grow the next: up to the full step if the curvature is positive.
        is_accepted = is_improved.view_as(scale)
        x = torch.where(is_accepted, x + update, x)
        gradient = torch.where(is_accepted, new_gradient, gradient)
        value = value - decrease
        grown_size = STEP_GROWTH_FACTOR * step_size
        grown_size = torch.where(is_convex, grown_size.clamp_max(1), grown_size)
        step_size = torch.where(is_accepted, grown_size, STEP_BACKOFF_FACTOR * step_size)
        best_x[rows] = x
        best_value[rows] = value

        # 5. Drop the converged rows. This synchronizes with the device, so most steps skip it.
        should_check = step >= MAX_STALLED_STEPS and (step - MAX_STALLED_STEPS) % check_interval == 0
        active = (stalled_steps < MAX_STALLED_STEPS).nonzero()[:, 0] if should_check else rows
        if not len(active):
            break
        if len(active) < len(rows):
            rows, x, value, gradient, scale, step_size, stalled_steps = (
                tensor[active] for tensor in (rows, x, value, gradient, scale, step_size, stalled_steps)
            )
            history = deque((_CurvaturePair(*(part[active] for part in pair)) for pair in history), HISTORY_SIZE)
    return best_x, best_value


def _apply_inverse_hessian(
    q: Tensor, history: deque[_CurvaturePair], scale: Tensor, precondition: Callable[[Tensor], Tensor]
) -> Tensor:
    """Multiply `q` by L-BFGS's estimate of the inverse Hessian, with the two-loop recursion."""
    alphas = []
    for update, change, inverse_curvature in reversed(history):
        alphas.append(inverse_curvature * dot(update, q))
        q = q - alphas[-1] * change
    q = scale * precondition(q)
    for update, change, inverse_curvature in history:
        q = q + (alphas.pop() - inverse_curvature * dot(change, q)) * update
    return q


def solve_conjugate_gradient(multiply: Callable[[Tensor], Tensor], b: Tensor, steps: int, damping: float) -> Tensor:
    """Solve (A + εI) x = b for each row.

    Args:
        multiply: Maps v [n, d] to A v, for a symmetric positive semidefinite A.
        b: [n, d] the right-hand sides.
        steps: The number of iterations.
        damping: ε as a multiple of bᵀA b / bᵀb, so that it doesn't depend on the scale of A.

    Returns:
        The solutions x [n, d].
    """
    x = torch.zeros_like(b)
    residual = b
    direction = b
    threshold = RESIDUAL_TOLERANCE * dot(b, b)  # a row whose squared residual is below this is no longer updated
    for step in range(steps):
        product = multiply(direction)
        squared_residual = dot(residual, residual)
        if step == 0:  # the first direction is b
            ridge = damping * dot(b, product) / squared_residual.clamp_min(EPSILON)
        product = product + ridge * direction
        step_size = squared_residual / dot(direction, product).clamp_min(EPSILON)
        step_size = torch.where(squared_residual > threshold, step_size, 0)
        x = x + step_size * direction
        residual = residual - step_size * product
        direction = residual + dot(residual, residual) / squared_residual.clamp_min(EPSILON) * direction
    return x
