"""Compare the search with an independent brute-force implementation, through that implementation's stored edits.

`python -m tests.cells.test_reference` regenerates the stored edits with the brute-force search alone.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.models.resnet import Bottleneck

import cfxlab
from tests.support import set_cpu_policy

REFERENCE_PATH = Path(__file__).with_name("reference_edits.json")
HEADS = {
    "mlp": lambda: [nn.Flatten(), nn.Linear(16 * 20, 24), nn.ReLU(), nn.Linear(24, 4)],
    "pooled": lambda: [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4)],
    "bottleneck": lambda: [Bottleneck(16, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4)],
    "max_pool": lambda: [nn.AdaptiveMaxPool2d(2), nn.Flatten(), nn.Linear(64, 4)],
}
SETTINGS = {
    "goyal": {},
    "semantic": {"lambda1": 0.05, "tau": 0.2, "keep": 0.3},
    "parts": {"lambda2": 0.5},
}
CASES = [f"{head} {settings}" for head in HEADS for settings in SETTINGS]


def create_arguments(case):
    """Return the arguments of `swap_cells`, sampled with NumPy's legacy generator, whose stream never changes."""
    name, settings = case.split()
    rng = np.random.RandomState(CASES.index(case))

    def sample_normal(*shape):
        return torch.tensor(rng.normal(size=shape), dtype=torch.float32)

    head = nn.Sequential(*HEADS[name]()).eval().requires_grad_(False)
    for weight in head.parameters():
        weight.copy_(sample_normal(*weight.shape) * (weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.2))
    maps = 2 * sample_normal(4, 16, 4, 5)
    aux = sample_normal(4, 6, 4, 5)
    parts = (sample_normal(4, 3, 4, 5) - 0.8).clamp(0, 1)
    tensors = {"query": maps[0], "distractors": maps[1:], "query_aux": aux[0], "distractor_aux": aux[1:]}
    tensors |= {"query_parts": parts[0], "distractor_parts": parts[1:]}
    return {"head": head, "target": int(head(maps[:1]).argmin()), "max_edits": 8, **tensors, **SETTINGS[settings]}


def flatten_cells(maps):
    return maps.double().movedim(-3, -1).flatten(0, -2)


def run_brute_force_search(
    head, query, distractors, target, max_edits, lambda1=0, tau=1, lambda2=0, keep=1, **bonus_inputs
):
    """Run the published algorithm in float64.

    Returns:
        The edits, whether they flip the prediction, and the smallest gap between a step's two best scores.
    """
    head = head.double()
    current = query.double()
    sources = flatten_cells(distractors)
    cosine = F.cosine_similarity(
        flatten_cells(bonus_inputs["query_aux"])[:, None], flatten_cells(bonus_inputs["distractor_aux"]), dim=2
    )
    overlap = (
        flatten_cells(bonus_inputs["query_parts"])[:, None] * flatten_cells(bonus_inputs["distractor_parts"])
    ).amax(2)
    bonus = lambda1 * (cosine / tau).log_softmax(1) + lambda2 * overlap
    allowed = [
        divmod(index, len(sources)) for index in cosine.flatten().topk(int(keep * cosine.numel())).indices.tolist()
    ]
    edits = []
    min_gap = np.inf
    while head(current[None]).argmax() != target and len(edits) < max_edits:
        maps = current.repeat(len(allowed), 1, 1, 1)
        for edited, (cell, source) in zip(maps, allowed, strict=True):
            edited.flatten(1)[:, cell] = sources[source]
        totals = head(maps).log_softmax(1)[:, target] + torch.stack([bonus[pair] for pair in allowed])
        (best_total, second_total), (best, _) = totals.topk(2)
        current = maps[best]
        (cell, source) = allowed[best]
        min_gap = min(min_gap, float(best_total - second_total))
        edits.append([cell, source])
        allowed = [pair for pair in allowed if pair[0] != cell and pair[1] != source]
    return edits, bool(head(current[None]).argmax() == target), min_gap


@pytest.mark.parametrize("case", CASES)
def test_brute_force_search_each_case_matches_stored_edits(case):
    edits, flipped, min_gap = run_brute_force_search(**create_arguments(case))
    assert {"edits": edits, "flipped": flipped} == json.loads(REFERENCE_PATH.read_text())[case]
    assert edits and min_gap > 1e-5  # so that rounding can't change an edit


@pytest.mark.parametrize("solver", ["greedy", "screened"])
@pytest.mark.parametrize("case", CASES)
def test_swap_cells_each_case_matches_stored_edits(case, solver, monkeypatch):
    set_cpu_policy(monkeypatch, max_exhaustive_cost=0)
    result = cfxlab.swap_cells(**create_arguments(case), solver=solver)
    actual = {"edits": [list(edit) for edit in result.edits], "flipped": result.flipped}
    assert actual == json.loads(REFERENCE_PATH.read_text())[case]


if __name__ == "__main__":
    results = {
        case: dict(zip(("edits", "flipped"), run_brute_force_search(**create_arguments(case)), strict=False))
        for case in CASES
    }
    lines = (f"  {json.dumps(case)}: {json.dumps(result)}" for case, result in results.items())
    REFERENCE_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
