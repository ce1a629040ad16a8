import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cfxlab.latent.optimize import compute_value_and_gradient, minimize, solve_conjugate_gradient


@given(size=st.integers(1, 8), damping=st.floats(0.001, 1))
def test_conjugate_gradient_damped_system_matches_direct_solve(size, damping):
    jacobian = torch.randn(3, 12, size, dtype=torch.float64)
    b = torch.randn(3, size, dtype=torch.float64)
    a = jacobian.mT @ jacobian
    epsilon = damping * (b[:, None] @ a @ b[..., None]) / b.square().sum(1)[:, None, None]
    actual = solve_conjugate_gradient(lambda v: (a @ v[..., None])[..., 0], b, 3 * size, damping)
    torch.testing.assert_close(actual, torch.linalg.solve(a + epsilon * torch.eye(size), b), atol=1e-5, rtol=1e-5)


def test_minimize_well_conditioned_row_stops_earlier():
    scales = torch.stack([torch.ones(30), torch.logspace(0, 3, 30)]).double()
    evaluated_rows = []

    def evaluate_objective(x, rows):
        evaluated_rows.append(rows.tolist())
        return compute_value_and_gradient(lambda x: 1 + (scales[rows] * x.square()).sum(1), x)

    _, values = minimize(evaluate_objective, torch.randn(2, 30, dtype=torch.float64), 500, 1e-9)
    assert values.tolist() == pytest.approx([1, 1], abs=1e-4)
    assert evaluated_rows[-1] == [1]
    assert sum(0 in rows for rows in evaluated_rows) < len(evaluated_rows) / 3
