"""Limit the number of images whose autograd graphs are in memory together.

One image's graph takes about a megabyte with the small networks and gigabytes with a published StyleGAN2, so no fixed
count suits both. The graph is measured instead, which accounts for each network's actual input size.
"""

from collections.abc import Callable
from copy import copy
from typing import Any

import torch
from torch import Tensor

from cfxlab.latent.problem import LatentSolver
from cfxlab.utils.batching import get_batch_policy


def measure_graph_bytes(function: Callable[[Tensor], Any], x: Tensor) -> int:
    """Measure the memory that autograd saves for the gradient of `function` at `x`, excluding frozen weights."""
    storages: dict[int, torch.UntypedStorage] = {}  # by identity, since several operators may save one tensor

    def record_storage(tensor: Tensor) -> None:
        if tensor.requires_grad or not tensor.is_floating_point():  # an activation, or a max pool's indices
            storage = tensor.untyped_storage()
            storages[id(storage)] = storage

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(record_storage, lambda packed: packed):
        function(x.detach().requires_grad_())
    return sum(storage.nbytes() for storage in storages.values())


def count_fitting_graphs(graph_bytes: int, device: torch.device) -> int:
    """Return how many autograd graphs of `graph_bytes` may be held together on `device`, which is at least one."""
    return max(1, get_batch_policy(device).graph_bytes // max(1, graph_bytes))


def limit_micro_batch_size(solver: LatentSolver, image_bytes: int, device: torch.device) -> LatentSolver:
    """Return `solver`, or a copy with a lower `chunk` if its graphs, each of `image_bytes`, don't fit on `device`."""
    max_size = count_fitting_graphs(getattr(solver, "graphs_per_image", 1) * image_bytes, device)
    if max_size < solver.chunk:
        solver = copy(solver)
        object.__setattr__(solver, "chunk", max_size)  # a user's solver may be a frozen dataclass
    return solver
