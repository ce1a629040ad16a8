"""Every method on an accelerator: the simulated device, or a GPU if there is one."""

import json

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchvision.models.resnet import Bottleneck

import cfxlab
from cfxlab.cells import greedy
from cfxlab.cells.scoring import scorers
from cfxlab.cells.scoring.incremental import IncrementalHead
from cfxlab.cells.scoring.selection import select_best_edits
from cfxlab.cells.search import RecheckPolicy
from cfxlab.core.method import QueryMethod
from cfxlab.latent.baselines import RSGD, VSGD
from cfxlab.latent.geometry import Energy
from cfxlab.latent.pcg import PCG
from cfxlab.models.networks.stylegan2 import StyleGAN2
from cfxlab.utils.devices import resolve_device
from tests import simulated_device
from tests.audit import stamps
from tests.latent.test_solvers import create_problem
from tests.operators import OperatorRecorder, find_operators_without_kernel
from tests.support import (
    CELLS,
    LATENT,
    UNTRAINED_PCG,
    randomize_batch_norm,
    read_edits,
    read_metrics,
    read_records,
    set_cpu_policy,
)

BATCH_OF_32 = ["+experiment=demo", *CELLS, "limit=32", "pictures=1"]


def create_heads():
    dense = nn.Sequential(nn.Flatten(), nn.Linear(64 * 25, 256), nn.ReLU(), nn.Linear(256, 4))
    convolutional = nn.Sequential(Bottleneck(64, 16), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 4))
    return randomize_batch_norm(dense), randomize_batch_norm(convolutional)


class SingleDeviceMode(TorchDispatchMode):
    """Refuse what a GPU would: an operation on tensors of two devices."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        devices = {leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.ndim}
        assert len(devices) < 2, function
        return function(*args, **(kwargs or {}))


@pytest.fixture
def simulated(accelerator):
    if accelerator.type != simulated_device.NAME:
        pytest.skip("only the simulated device counts synchronizations")
    return accelerator


@pytest.fixture
def batch_counters(monkeypatch):
    """A list that receives the simulated device's counters for each batch of queries."""
    counters = []
    predict_step = QueryMethod.predict_step

    def count_step(method, batch):
        with simulated_device.count_device_activity() as step_counters:
            counters.append(step_counters)
            return predict_step(method, batch)

    monkeypatch.setattr(QueryMethod, "predict_step", count_step)
    return counters


def run_twice_on_device(cli, device, *arguments):
    """Run once to cache the features, and again in `warm`. Return the records of both."""
    for directory in ("cold", "warm"):
        cli(*arguments, f"device={device}", f"hydra.run.dir={directory}")
    return read_records("cold"), read_records("warm")


def test_simulated_device_misuse_raises_or_is_counted(simulated):
    values = torch.arange(4.0, device=simulated)
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(4)
    with pytest.raises(TypeError, match="numpy"):
        values.numpy()
    with simulated_device.count_device_activity() as counters:
        assert (values.tolist(), float(values.sum()), len(values[values > 1])) == ([0, 1, 2, 3], 6, 2)
    assert counters.synchronization_count == 3


def test_choose_device_auto_follows_environment(monkeypatch, accelerator):
    monkeypatch.setenv("CFXLAB_DEVICE", str(accelerator))
    assert (resolve_device("auto"), resolve_device("cpu")) == (accelerator, torch.device("cpu"))
    with pytest.raises(cfxlab.UserError, match="device=meta"):
        resolve_device("meta")


@pytest.mark.parametrize("solver", ["greedy", "screened", "beam"])
def test_swap_cells_on_accelerator_gives_cpu_edits(accelerator, solver):
    for head in create_heads():
        maps = torch.randn(4, 64, 5, 5) * 3
        task = maps[0], maps[1:], int(head(maps[:1]).argmin())
        expected = cfxlab.swap_cells(head, *task, solver=solver)
        actual = cfxlab.swap_cells(head.to(accelerator), *task, solver=solver)
        assert (actual.edits, actual.flipped) == (expected.edits, expected.flipped)
        assert actual.probabilities == pytest.approx(expected.probabilities, abs=1e-4)


@pytest.mark.parametrize("noise", [1e-4, 0.3])
def test_device_selection_with_noisy_scores_gives_exact_edits(accelerator, monkeypatch, noise):
    head = create_heads()[1]
    maps = torch.randn(4, 64, 5, 5) * 3
    task = maps[0], maps[1:], int(head(maps[:1]).argmin())
    expected = cfxlab.swap_cells(head, *task, max_edits=3)
    compute_logits = IncrementalHead.compute_edit_logits

    def compute_noisy_logits(*arguments, low_precision):
        logits = compute_logits(*arguments, low_precision=False)
        return logits + low_precision * noise * torch.randn(logits.shape).to(logits.device)

    monkeypatch.setattr(IncrementalHead, "compute_edit_logits", compute_noisy_logits)
    monkeypatch.setattr(scorers, "_is_large_head", lambda head: True)
    monkeypatch.setattr(scorers, "has_bfloat16", lambda device_type: True)
    monkeypatch.setattr(greedy, "DEVICE_RECHECK_POLICY", greedy.DEVICE_RECHECK_POLICY._replace(top_count=2))
    assert cfxlab.swap_cells(head.to(accelerator), *task, max_edits=3).edits == expected.edits


def test_select_best_edits_forbidden_and_padded_columns_never_win():
    log_odds = torch.tensor([[9.0, 9, 9, 1, 2], [0, 1, 9, 9, 9]])
    bonuses = torch.tensor([[-torch.inf] * 3 + [0, 0], [0, 0] + [-torch.inf] * 3])

    def score_exactly(columns):
        return log_odds.gather(1, columns)[..., None].expand(-1, -1, 2)

    for policy in (None, RecheckPolicy(top_count=3, sample_count=2, std_multiplier=8)):
        winners = select_best_edits(log_odds, bonuses, torch.tensor([[5], [2]]), score_exactly, policy)
        assert (winners.columns.tolist(), winners.is_conclusive.tolist()) == ([4, 1], [True, True])


def test_device_selection_with_nan_scores_reports_nan(accelerator):
    class Root(nn.Module):
        def forward(self, maps):
            return maps.sqrt().mean((2, 3))

    query = torch.ones(2, 3, 3, device=accelerator) * torch.tensor([2.0, 1.0], device=accelerator)[:, None, None]
    assert cfxlab.swap_cells(Root(), query, -query[None], 1).reason == "the model gave NaN"


@pytest.mark.slow
def test_cell_swaps_on_accelerator_give_cpu_edits_within_budget(cli, accelerator, batch_counters):
    cli(*BATCH_OF_32, "solver=greedy", "hydra.run.dir=cpu")
    cold, warm = run_twice_on_device(cli, accelerator, *BATCH_OF_32, "solver=greedy")
    assert cold == warm
    assert sum(actual == expected for actual, expected in zip(read_edits("warm"), read_edits("cpu"), strict=True)) >= 30
    assert batch_counters[-1].synchronization_count <= 32


@pytest.mark.slow
def test_transplants_on_accelerator_match_cpu_within_budget(cli, accelerator, batch_counters):
    command = *BATCH_OF_32, "solver=transplant", "aux=none", "distractors=1", "solver.tries=3"
    cli(*command, "hydra.run.dir=cpu")
    cold, warm = run_twice_on_device(cli, accelerator, *command)
    assert cold == warm
    assert read_metrics("warm")["flipped"] >= read_metrics("cpu")["flipped"] - 1 > 24
    assert read_metrics("warm")["area"] == pytest.approx(read_metrics("cpu")["area"], rel=0.3)
    assert batch_counters[-1].synchronization_count <= 2 * 32


@pytest.mark.parametrize("solver", ["pcg", "rsgd"])
@pytest.mark.slow
def test_latent_solvers_on_accelerator_match_cpu_within_budget(cli, image_root, accelerator, batch_counters, solver):
    command = *UNTRAINED_PCG, f"dataset.root={image_root}", f"solver={solver}", "batch=4", "solver.steps=8"
    cli(*command, "hydra.run.dir=cpu")
    run_twice_on_device(cli, accelerator, *command)
    for actual, expected in zip(read_records("warm"), read_records("cpu"), strict=True):
        assert actual["status"] == expected["status"]
        assert actual["measures"]["l2"] == pytest.approx(expected["measures"]["l2"], abs=0.01)
    assert batch_counters[-1].synchronization_count <= 48


@pytest.mark.slow
def test_latent_networks_train_on_accelerator(cli, accelerator):
    few_steps = [f"{network}.steps=3" for network in ("model", "generator", "perceptual", "judge")]
    cli("+experiment=demo_pcg", *LATENT, *few_steps, "task=train", f"device={accelerator}", "hydra.run.dir=run")
    assert 0 < read_metrics("run")["reconstruction_error"] < 1


@pytest.mark.parametrize("solver", [PCG(), VSGD(steps=30)])
def test_latent_solver_with_rare_convergence_checks_gives_same_paths(monkeypatch, solver):
    problem = create_problem()
    expected = solver.solve(problem)
    set_cpu_policy(monkeypatch, convergence_check_interval=4)
    torch.testing.assert_close(solver.solve(problem).paths, expected.paths)


@pytest.mark.slow
def test_audit_and_repair_on_accelerator_remove_stamp_effect(cli, tmp_path, accelerator):
    stamps.write_dataset(tmp_path / "images")
    inputs = *stamps.MODEL_OVERRIDES, "dataset.root=images", f"device={accelerator}", "logger=none"
    cli("+experiment=audit", *inputs, "classes=[red]", "hydra.run.dir=audit")
    finding = json.loads((tmp_path / "audit/findings.json").read_text())["findings"][0]
    assert (finding["kind"], finding["effect"] > 0.8) == ("patch", True)
    training = "train.rate=0.3", "train.steps=40", "train.recipe=fine_tune"
    cli("+experiment=repair", *inputs, *training, "audit=audit", "ignore=[F1]", "hydra.run.dir=repair")
    assert read_metrics("repair")["effect"] < 0.2 < 0.8 < read_metrics("repair")["effect_before"]


def test_energy_on_meta_device_never_synchronizes():
    generator = StyleGAN2([4, 4], [4, 4]).to("meta")
    z = torch.zeros(2, 5, 4, device="meta")
    with SingleDeviceMode():
        _, gradient = Energy(lambda z: [generator(z)], z[:, 0], z[:, -1], micro_batch_size=2)(
            z[:, 1:-1], torch.arange(2, device="meta")
        )
    assert gradient.shape == (2, 3, 4)


@pytest.mark.parametrize("solver", [PCG(), RSGD(steps=5)])
def test_latent_solver_ignores_default_device(solver):
    problem = create_problem()
    expected = solver.solve(problem)
    with torch.device("meta"):
        torch.testing.assert_close(solver.solve(problem).paths, expected.paths)


@pytest.mark.parametrize(
    "arguments",
    [
        ["+experiment=folder", "dataset.root=photos", "limit=1", "distractors=2"],
        ["+experiment=folder", "dataset.root=photos", "limit=1", "distractors=2", "solver=screened", "loss.lambda1=1"],
        [
            "+experiment=demo_pcg",
            *LATENT,
            "model.size=24",
            "limit=2",
            *(f"{net}.steps=2" for net in ("model", "generator", "perceptual", "judge")),
        ],
    ],
    ids=["default", "cells", "latent"],
)
@pytest.mark.slow
def test_whole_run_uses_only_operators_with_gpu_kernels(cli, small_image_root, arguments):
    with OperatorRecorder() as operators:
        cli(*arguments, "logger=none", "cache_dir=cache", "device=cpu")
    assert "aten::convolution" in operators.used and not operators.unsupported_on_mps
    # torch itself chooses the kernels that are named after the CPU.
    unsupported = operators.used & (find_operators_without_kernel("MPS") | find_operators_without_kernel("CUDA"))
    assert sorted(name for name in unsupported if "_for_cpu" not in name) == []
