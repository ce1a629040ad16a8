"""Comparisons with the outputs of the published implementation."""

import json

import numpy as np
import pytest
from safetensors.torch import load_file
from torch import nn
from torchvision.models.resnet import Bottleneck

import cfxlab
from cfxlab.cells.metrics import compute_keypoint_measures
from cfxlab.cells.parts import compute_part_maps
from cfxlab.cells.scoring.scorers import IncrementalScorer, select_scorer
from cfxlab.core.metrics import MetricCatalog, summarize_measures
from cfxlab.data.datasets.cub import BIRD_PARTS

pytestmark = pytest.mark.shared

GROUP_COUNT = 21
# The published implementation's channel order, by the number of parts.
PART_ORDERS = {
    "12": "back beak belly breast crown forehead eye leg wing nape tail throat",
    "7": "back belly breast head leg wing tail",
}


@pytest.fixture(scope="module")
def tensors(shared):
    return load_file(shared / "golden/cells.safetensors")


@pytest.fixture(scope="module")
def groups(shared):
    return json.loads((shared / "golden/cells.json").read_text())


def load_golden_head(name, tensors):
    pooled = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 6)]
    mlp = [nn.Flatten(), nn.Linear(1568, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 6)]
    layers = {"mlp": mlp, "pooled": pooled, "bottleneck": [Bottleneck(32, 8), Bottleneck(32, 8), *pooled]}
    head = nn.Sequential(*layers[name])
    prefix = f"{name}."
    head.load_state_dict({key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)})
    return head.eval()


def compute_bird_part_maps(tensors, tolerance, simplify):
    _, part_indices = BIRD_PARTS.merge_keypoints(simplify)
    return compute_part_maps(tensors["keypoints"].double().numpy() / 224, (7, 7), part_indices, tolerance)


def test_compute_part_maps_golden_keypoints_match_published_maps(tensors):
    keys = [key for key in tensors if key.startswith("parts.")]
    assert keys
    for key in keys:
        tolerance, part_count = key.removeprefix("parts.").rsplit(".", 1)
        simplify = part_count == "7"
        part_names, _ = BIRD_PARTS.merge_keypoints(simplify)
        channels = [part_names.index(name) for name in PART_ORDERS[part_count].split()]
        actual = compute_bird_part_maps(tensors, float(tolerance), simplify)[:, channels]
        np.testing.assert_allclose(actual, tensors[key], atol=1e-5)


@pytest.mark.parametrize("solver", ["greedy", "screened"])
@pytest.mark.parametrize("group_index", range(GROUP_COUNT))
@pytest.mark.parametrize("device", ["cpu", pytest.param("accelerator", marks=pytest.mark.slow)], indirect=True)
def test_swap_cells_golden_cases_match_published_edits_and_metrics(groups, tensors, group_index, solver, device):
    group = groups[group_index]
    head = load_golden_head(group["head"], tensors)
    features = tensors["features"]
    aux = tensors["aux"]
    assert isinstance(select_scorer(head, features[0]), IncrementalScorer)
    parts = compute_bird_part_maps(tensors, group["tolerance"], group["simplify"])
    binary_parts = compute_bird_part_maps(tensors, 0, False)
    settings = {key: group[key] for key in ("lambda1", "lambda2", "tau", "keep")}
    measures = []
    for case in group["cases"]:
        query = case["query"]
        distractors = case["distractors"]
        result = cfxlab.swap_cells(
            head.to(device),
            features[query],
            features[distractors],
            case["target"],
            parts[query],
            parts[distractors],
            aux[query],
            aux[distractors],
            solver=solver,
            **settings,
        )
        assert result.flipped
        assert result.edits == [tuple(edit) for edit in case["edits"]]
        keypoint_measures = compute_keypoint_measures(binary_parts[[query, *distractors]], result.edits)
        measures.append({"edits": (len(result.edits), 1), **keypoint_measures})
    summary = summarize_measures(measures, MetricCatalog())
    assert {name: summary[name] for name in group["metrics"]} == pytest.approx(group["metrics"])
