"""Metrics of cell-swap explanations. Each metric function maps a batch of `Swap`s to the measures of each.

An edit overwrites a cell of the query's feature grid with a cell of a distractor, an image of the target class. A
measure is a numerator and a denominator, which a run sums over its queries. Near-KP is the fraction of edited cells
that contain any keypoint, and Same-KP the fraction of edits whose two cells contain the same part.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
from PIL import Image
from torch import Tensor

from cfxlab.cells.query import Edit
from cfxlab.core.metrics import Measures

COMPOSITE_BATCH_SIZE = 128


@dataclass(kw_only=True)
class Swap:
    """One explanation, as the input of a metric function."""

    edits: list[Edit]
    flipped: bool
    target: int
    grid: tuple[int, int]  # h, w
    # Which cells contain each part's keypoint, in the query and then in each distractor: [1 + n, parts, h, w].
    parts: np.ndarray | None
    differing: np.ndarray | None  # [parts] true where the source and target classes differ; None if unknown
    composite: Callable[[], Image.Image]  # renders the composite image that the card shows
    classify: Callable[[Sequence[Image.Image]], Tensor]  # returns the model's logits, including its preprocessing


def get_edit_parts(part_maps: np.ndarray, edits: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Look up the parts in the two cells of each edit.

    Args:
        part_maps: [1 + distractors, parts, h, w], query first.
        edits: Pairs of a query cell and a distractor cell.

    Returns:
        Two boolean masks [edits, parts], for the query cells and for the distractor cells.
    """
    flat_maps = part_maps.reshape(*part_maps.shape[:2], part_maps.shape[2] * part_maps.shape[3])
    query_cells, sources = np.array(edits, int).reshape(-1, 2).T
    distractor_indices, distractor_cells = np.divmod(sources, flat_maps.shape[2])
    return flat_maps[0, :, query_cells] > 0, flat_maps[1 + distractor_indices, :, distractor_cells] > 0


def compute_keypoint_measures(part_maps: np.ndarray, edits: Sequence[Edit]) -> Measures:
    """Compute Near-KP and Same-KP of all `edits`, and of the first edit. `part_maps` is as in `Swap.parts`."""
    query_parts, distractor_parts = get_edit_parts(part_maps, edits)
    values_by_metric = {
        "near_kp": query_parts.any(1) / 2 + distractor_parts.any(1) / 2,
        "same_kp": (query_parts & distractor_parts).any(1),
    }
    return {
        name + suffix: (float(values[:edit_count].sum()), len(values[:edit_count]))
        for suffix, edit_count in (("", None), ("_first", 1))
        for name, values in values_by_metric.items()
    }


def measure_keypoints(swaps: Sequence[Swap]) -> list[Measures]:
    """Measure the papers' keypoint metrics, if the dataset has keypoints."""
    return [{} if swap.parts is None else compute_keypoint_measures(swap.parts, swap.edits) for swap in swaps]


def measure_true_parts(swaps: Sequence[Swap]) -> list[Measures]:
    """Measure the fraction of edits whose query cell contains a part in which the two classes differ."""

    def measure_swap(swap: Swap) -> Measures:
        if swap.parts is None or swap.differing is None:
            return {}
        is_on_differing_part = (get_edit_parts(swap.parts, swap.edits)[0] & swap.differing).any(1)
        return {"true_part": (int(is_on_differing_part.sum()), len(swap.edits))}

    return [measure_swap(swap) for swap in swaps]


def measure_pixel_flips(swaps: Sequence[Swap]) -> list[Measures]:
    """Measure the fraction of flipped explanations on whose composite image the model also predicts the target."""
    predictions = (
        int(logits.argmax())
        for batch in batched((swap for swap in swaps if swap.flipped), COMPOSITE_BATCH_SIZE)
        for logits in batch[0].classify([swap.composite() for swap in batch])
    )
    return [
        {"pixel_flip_rate": (int(next(predictions) == swap.target), 1) if swap.flipped else (0, 0)} for swap in swaps
    ]
