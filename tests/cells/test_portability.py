"""The algorithms on devices and versions of torch that are not available to the tests."""

import pytest
import torch
from torch import nn
from torchvision.models.resnet import Bottleneck

import cfxlab
from cfxlab.cells.scoring import incremental, matmul, scorers
from cfxlab.latent.baselines import REVISE, RSGD, RSGDC, VSGD
from cfxlab.latent.inversion import Inversion
from cfxlab.latent.pcg import PCG
from cfxlab.utils.devices import has_onednn
from tests.latent.test_solvers import create_problem
from tests.operators import OperatorRecorder, find_operators_without_kernel
from tests.support import randomize_batch_norm, set_cpu_policy


@pytest.fixture
def missing_on_mps():
    return find_operators_without_kernel("MPS")


@pytest.fixture(autouse=True)
def _treat_heads_as_large(monkeypatch):
    set_cpu_policy(monkeypatch, max_exhaustive_cost=0)
    for module in (incremental, scorers):
        monkeypatch.setattr(module, "MIN_LOW_PRECISION_WEIGHTS", 0)


def run_searches(solvers=("greedy", "screened", "beam")):
    torch.manual_seed(0)
    pooled = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4)]
    head_layers = (
        [nn.Flatten(), nn.Linear(144, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)],
        [Bottleneck(16, 4), *pooled],
        [nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 4)],
    )
    maps = 2 * torch.randn(3, 16, 3, 3)
    edits = []
    for head in (randomize_batch_norm(nn.Sequential(*layers)) for layers in head_layers):
        task = head, maps[0], maps[1:], int(head(maps[:1]).argmin())
        edits += [cfxlab.swap_cells(*task, solver=solver, max_edits=2).edits for solver in solvers]
    return edits


def test_swap_cells_all_solvers_use_only_mps_operators(missing_on_mps):
    with OperatorRecorder() as operators:
        run_searches()
    assert "aten::index_select" in operators.used
    assert not operators.used & missing_on_mps


def test_latent_solvers_use_only_mps_operators(missing_on_mps):
    problem = create_problem()
    with OperatorRecorder() as operators:
        for solver in (PCG(steps=5), VSGD(steps=2), REVISE(steps=2), RSGD(steps=2), RSGDC(steps=2)):
            solver.solve(problem)
        Inversion()(problem.images, problem.exemplar, problem.generator, lambda images: [], problem.logits)
    assert "aten::tanh_backward" in operators.used
    assert not operators.used & missing_on_mps


@pytest.mark.skipif(not matmul.can_use_onednn("cpu"), reason="the private operators aren't used here")
@pytest.mark.parametrize("version", ["2.10.0", "2.17.0.dev20270101+cpu", "3.12.0"])
def test_swap_cells_untested_torch_version_uses_public_operators(version, monkeypatch):
    with OperatorRecorder() as tested_version:
        expected = run_searches(["greedy"])
    monkeypatch.setattr(torch, "__version__", version)
    with OperatorRecorder() as untested_version:
        assert run_searches(["greedy"]) == expected
    assert tested_version.private
    assert not untested_version.private


@pytest.mark.parametrize("version", ["2.11.0+cu128", "2.16.1"])
def test_can_use_onednn_tested_version_range_includes_both_ends(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    assert matmul.can_use_onednn("cpu") == has_onednn("cpu")
