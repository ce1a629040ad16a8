from dataclasses import dataclass

import pytest
import torch
from torch import nn

from cfxlab.latent.baselines import RSGD, RSGDC, VSGD
from cfxlab.latent.memory import limit_micro_batch_size, measure_graph_bytes
from cfxlab.latent.networks import LatentNetworks
from cfxlab.utils.batching import CPU_POLICY
from tests.networks import Blur
from tests.support import UNTRAINED_PCG, read_metrics, set_cpu_policy


def test_measure_graph_bytes_frozen_network_counts_each_activation_once():
    network = nn.Sequential(nn.Conv2d(3, 5, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(5, 700, 1)).requires_grad_(False)
    with torch.no_grad():
        byte_count = measure_graph_bytes(network, torch.rand(1, 3, 8, 8))
    # The input, the ReLU's output (which the pool saves too), and the pool's output with its 64-bit indices.
    assert byte_count == 4 * 3 * 64 + 4 * 5 * 64 + (4 + 8) * 5 * 16


@dataclass(frozen=True)
class FrozenSolver:
    chunk: int


@pytest.mark.parametrize(("memory_fraction", "expected"), [(0, 16), (0.01, 16), (0.3, 3), (5, 1)])
def test_limit_micro_batch_size_large_graph_lowers_chunk_in_copy(memory_fraction, expected):
    solver = FrozenSolver(16)
    image_bytes = int(memory_fraction * CPU_POLICY.graph_bytes)
    assert limit_micro_batch_size(solver, image_bytes, torch.device("cpu")).chunk == expected
    assert solver.chunk == 16


@pytest.mark.parametrize(("solver_class", "expected"), [(VSGD, 6), (RSGD, 3), (RSGDC, 3)])
def test_limit_micro_batch_size_second_order_solver_halves_chunk(solver_class, expected):
    assert limit_micro_batch_size(solver_class(), CPU_POLICY.graph_bytes // 6, torch.device("cpu")).chunk == expected


@pytest.mark.parametrize("solver", ["pcg", "vsgd"])
@pytest.mark.slow
def test_run_larger_classifier_input_uses_smaller_batches(cli, image_root, monkeypatch, solver):
    """The generator's images are 24 px in both runs. At 224 px, the graph of the classifier's input alone is 0.6 MB."""
    gradient_batch_sizes = []
    inference_batch_sizes = []
    forward = Blur.forward
    load_images = LatentNetworks.load_images

    def record_forward(self, z):
        if z.requires_grad:
            gradient_batch_sizes.append(len(z))
        return forward(self, z)

    def record_load_images(self, samples):
        inference_batch_sizes.append(self.batch_size)
        return load_images(self, samples)

    monkeypatch.setattr(Blur, "forward", record_forward)
    monkeypatch.setattr(LatentNetworks, "load_images", record_load_images)
    set_cpu_policy(monkeypatch, graph_bytes=1_000_000)
    command = *UNTRAINED_PCG, f"dataset.root={image_root}", f"solver={solver}", "batch=4", "solver.chunk=4"
    for side, expected_gradient_size, expected_inference_size in ((32, 4, 256), (224, 1, 5)):
        gradient_batch_sizes.clear()
        cli(*command, f"model.preprocess.size={side}", f"model.preprocess.resize={side}", f"hydra.run.dir={side}px")
        assert read_metrics(f"{side}px")["lpips_samples"] == 4
        assert max(gradient_batch_sizes) == expected_gradient_size
        assert inference_batch_sizes[-1] == expected_inference_size
