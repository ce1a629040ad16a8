"""Measure how the cell search's time scales with the distractors, the grid and the classes."""

import itertools

import torch
from torch import nn
from torchvision.models.resnet import Bottleneck

import cfxlab
from benchmarks.harness import run_in_subprocess, time_call
from cfxlab.utils.devices import resolve_device

CHANNEL_COUNT = 256
MAX_EDITS = {"greedy": 1, "screened": 3, "beam": 3}


def _time_grid(options, side):
    """Return a line of timings for each head type, class count and distractor count, on a `side` × `side` grid."""
    torch.manual_seed(0)
    lines = []
    for head_type, class_count, distractor_count in itertools.product(("pooled", "residual"), (10, 1000), (1, 50)):
        blocks = [Bottleneck(CHANNEL_COUNT, CHANNEL_COUNT // Bottleneck.expansion)] if head_type == "residual" else []
        head = nn.Sequential(
            *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(CHANNEL_COUNT, class_count)
        ).eval()
        image_count = 1 + distractor_count
        maps = torch.randn(image_count, CHANNEL_COUNT, side, side).relu() * torch.rand(image_count, 1, side, side) * 2
        with torch.no_grad():
            target = int(head(maps[:1]).argmin())
        head.to(resolve_device(options.device))
        timings = []
        for solver, max_edits in MAX_EDITS.items():
            seconds, result = time_call(
                lambda: cfxlab.swap_cells(head, maps[0], maps[1:], target, solver=solver, max_edits=max_edits)
            )
            timings.append(f"{solver} {1000 * seconds / len(result.edits):,.0f}")
        lines.append(
            f"{head_type} head, {side}×{side}, {class_count} classes, {distractor_count} distractors: "
            f"{', '.join(timings)} ms an edit"
        )
    return lines


def run_scaling(options):
    for side in (7, 14):
        lines, peak = run_in_subprocess(_time_grid, options, side)
        yield from lines
        yield f"Peak memory at {side}×{side}: {peak}"
