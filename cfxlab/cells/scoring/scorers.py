"""Compute a head's logits for many single-cell edits of a few feature maps.

The maps before those edits are called states. A scorer is used in three steps:

    bases = scorer.compute_bases(maps)                      # precomputed for each state; callers may cache them
    joined = scorer.join_bases(bases)                       # the states to edit, as one batch
    scorer.compute_logits(joined, states, cells, values)    # edit k writes values[k] over cells[k] of states[k]

`PlainScorer` runs the head on every edited map. `IncrementalScorer` computes only what an edit changes, and returns the
same logits up to rounding. `select_scorer` chooses between them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cfxlab.cells.scoring.incremental import MIN_LOW_PRECISION_WEIGHTS, IncrementalHead
from cfxlab.cells.scoring.patches import Activations
from cfxlab.cells.scoring.quantized_gradients import QuantizedLayers
from cfxlab.models.graph.kernels import MIN_LARGE_WEIGHT_SIZE
from cfxlab.utils.batching import get_batch_policy
from cfxlab.utils.devices import can_use_onednn, has_bfloat16, use_half_precision
from cfxlab.utils.transfer import upload

# The maximum error of a faster scorer on the probe edits, relative to the largest absolute logit.
INCREMENTAL_TOLERANCE = 1e-4
LOW_PRECISION_TOLERANCE = 0.05
# A low-precision pass takes less memory per edit, so its batch size is multiplied by these.
LOW_PRECISION_BATCH_FACTOR = 1.25
LOW_PRECISION_RUN_BATCH_FACTOR = 3  # for edits of one cell of one state
INDEX_BYTES_PER_CELL = 2  # of the masks and counts that each edited cell keeps over the whole grid

Base = dict[str, Tensor]  # the tensors that a scorer precomputes for one state


class Scorer(ABC):
    """The interface between the engine and a head.

    Attributes:
        has_low_precision: Whether the scorer has a faster low-precision pass.
        is_dense: Whether the head is known to start with a linear layer or a pool, rather than a convolution.
        quantized_layers: The head's layers for a gradient in int8, or None. With them, each base has exact "logits".
        batch_size: The approximate number of edits that fit in one call of `compute_logits`.
    """

    has_low_precision = False
    is_dense = False
    quantized_layers: QuantizedLayers | None = None
    batch_size: int

    @abstractmethod
    def compute_bases(self, maps: Tensor, low_precision: bool = False) -> list[Base]:
        """Compute the base of each of the states `maps` [n, d, h, w]."""

    @abstractmethod
    def join_bases(self, bases: list[Base]) -> Any:
        """Join the `bases` of several states into the batch that `compute_logits` takes."""

    @abstractmethod
    def compute_logits(
        self, joined_bases: Any, states: np.ndarray, cells: np.ndarray, values: Tensor, low_precision: bool = False
    ) -> Tensor:
        """Compute the logits after each of a batch of single-cell edits.

        Args:
            joined_bases: The result of `join_bases`.
            states: [edits] the index of each edit's state in `joined_bases`.
            cells: [edits] the cell that each edit overwrites.
            values: [edits, d] the new feature vectors. They may be overwritten.
            low_precision: Whether to use the low-precision pass.

        Returns:
            [edits, classes].
        """

    def split_edits(self, states: np.ndarray, cells: np.ndarray, low_precision: bool) -> list[np.ndarray]:
        """Split the edits given by `states` and `cells` into batches, and return the edit indices of each.

        The batch size may depend on `low_precision`.
        """
        return _split_evenly(np.arange(len(cells)), self.batch_size)


class PlainScorer(Scorer):
    """A scorer that builds each edited map and runs the head on it. It supports any head.

    Args:
        head: Maps feature maps [n, d, h, w] to logits [n, classes].
        example: A feature map [d, h, w] on the head's device.
        has_low_precision: Whether the head can run in bfloat16.
    """

    def __init__(self, head: nn.Module, example: Tensor, *, has_low_precision: bool = False) -> None:
        self.head = head
        self.has_low_precision = has_low_precision
        self.batch_size = max(1, get_batch_policy(example.device).work_bytes // example.nbytes)

    def compute_bases(self, maps: Tensor, low_precision: bool = False) -> list[Base]:
        """Return each state's map as its base."""
        return [{"map": state_map} for state_map in maps]

    def join_bases(self, bases: list[Base]) -> Tensor:
        """Stack the states' maps into [n, d, h, w]."""
        return torch.stack([base["map"] for base in bases]).contiguous()

    def compute_logits(
        self, joined_bases: Any, states: np.ndarray, cells: np.ndarray, values: Tensor, low_precision: bool = False
    ) -> Tensor:
        """Run the head on a full copy of the map for each edit. See `Scorer.compute_logits` for the arguments."""
        maps = joined_bases.index_select(0, upload(states, values.device))
        maps.flatten(2)[torch.arange(len(cells), device=values.device), :, upload(cells, values.device)] = values
        with use_half_precision(maps.device, low_precision):
            return self.head(maps)


class IncrementalScorer(Scorer):
    """A scorer that computes only the cells that an edit changes in each layer, and reads the rest from the base.

    Args:
        head: The constructor raises if it cannot be traced. It is referenced weakly, so the caller must keep it alive.
        example: A feature map [d, h, w] on the head's device.
    """

    def __init__(self, head: nn.Module, example: Tensor) -> None:
        self.incremental_head = IncrementalHead(head, example)
        # An edit of the central cell spreads furthest, so it measures the peak memory of one edit.
        _, height, width = example.shape
        center_cell = np.array([height // 2 * width + width // 2])
        joined_bases = self.join_bases(self.compute_bases(example[None]))
        self.compute_logits(joined_bases, np.zeros(1, int), center_cell, example[None, :, 0, 0].clone())
        # On a fine grid, the index arrays can be larger than an edit's values.
        value_bytes = torch.float32.itemsize * self.incremental_head.max_values_per_edit
        bytes_per_edit = max(value_bytes, INDEX_BYTES_PER_CELL * height * width)
        self.batch_size = max(1, get_batch_policy(example.device).work_bytes // bytes_per_edit)
        self.is_dense = not self.incremental_head.has_convolution
        device_type = example.device.type
        self.has_low_precision = _is_large_head(head) and (has_bfloat16(device_type) or can_use_onednn(device_type))
        # Only the screen of a dense head takes the gradient in every state.
        has_large_weight = any(weight.numel() >= MIN_LARGE_WEIGHT_SIZE for weight in head.parameters())
        if self.is_dense and has_large_weight and can_use_onednn(device_type):
            self.quantized_layers = QuantizedLayers(self.incremental_head.low_precision_dtype)

    def compute_bases(self, maps: Tensor, low_precision: bool = False) -> list[Base]:
        """Record each state's "logits", and its activations in the layers that need them."""
        logits, activations = self.incremental_head.record_activations(maps, low_precision)
        tensors = activations.tensors | {"logits": logits}
        chunks_by_state = zip(*(tensor.chunk(len(maps)) for tensor in tensors.values()), strict=True)
        # Clone, so that a cached base does not keep its whole batch in memory.
        return [
            {name: chunk.clone() for name, chunk in zip(tensors, chunks, strict=True)} for chunks in chunks_by_state
        ]

    def join_bases(self, bases: list[Base]) -> Activations:
        """Concatenate the states' activations in each layer."""
        if len(bases) == 1:
            return Activations(bases[0])
        return Activations({name: torch.cat([base[name] for base in bases]) for name in bases[0]})

    def compute_logits(
        self, joined_bases: Any, states: np.ndarray, cells: np.ndarray, values: Tensor, low_precision: bool = False
    ) -> Tensor:
        """Compute the logits from the changed cells alone. See `Scorer.compute_logits` for the arguments."""
        return self.incremental_head.compute_edit_logits(
            joined_bases, states, cells, values, low_precision=low_precision
        )

    def split_edits(self, states: np.ndarray, cells: np.ndarray, low_precision: bool) -> list[np.ndarray]:
        """Batch edits with equal `states` and `cells` together, since they share work.

        With `low_precision`, the batches are larger.
        """
        if self.is_dense:  # edits of one cell use the same block of the first layer's weight
            return _split_evenly(np.argsort(cells.astype(np.int16), kind="stable"), self.batch_size)
        # A run of edits of one cell of one state reaches the same cells in every layer, which has a fast path.
        # Separate batches for each run are faster only if the runs are about `batch_size` long.
        edit_indices = np.arange(len(cells))
        run_starts = np.flatnonzero(np.diff(cells) | np.diff(states)) + 1
        if len(cells) < self.batch_size * (len(run_starts) + 1):
            batch_size = int(self.batch_size * LOW_PRECISION_BATCH_FACTOR) if low_precision else self.batch_size
            return _split_evenly(edit_indices, batch_size)
        batch_size = self.batch_size * LOW_PRECISION_RUN_BATCH_FACTOR if low_precision else self.batch_size
        return [batch for run in np.split(edit_indices, run_starts) for batch in _split_evenly(run, batch_size)]


@torch.no_grad()
def select_scorer(head: nn.Module, example: Tensor) -> Scorer:
    """Return an incremental scorer if it saves work and matches `head` on probe edits, and otherwise a plain one.

    `example` is a feature map [d, h, w] on the head's device.
    """
    plain_scorer = PlainScorer(head, example)
    expected = _compute_probe_logits(plain_scorer, example, low_precision=False)
    with _suppress_head_errors():
        incremental_scorer = IncrementalScorer(head, example)
        if incremental_scorer.incremental_head.saves_work:
            actual = _compute_probe_logits(incremental_scorer, example, low_precision=False)
            if _is_close(actual, expected, INCREMENTAL_TOLERANCE):
                return incremental_scorer
    if _is_large_head(head) and has_bfloat16(example.device.type):
        with _suppress_head_errors():
            actual = _compute_probe_logits(plain_scorer, example, low_precision=True)
            plain_scorer.has_low_precision = _is_close(actual, expected, LOW_PRECISION_TOLERANCE)
    return plain_scorer


def _split_evenly(indices: np.ndarray, max_size: int) -> list[np.ndarray]:
    """Split `indices` into the fewest batches of about equal size that do not exceed `max_size`."""
    return np.array_split(indices, -(-len(indices) // max_size))


def _is_large_head(head: nn.Module) -> bool:
    return sum(weight.numel() for weight in head.parameters()) >= MIN_LOW_PRECISION_WEIGHTS


@contextmanager
def _suppress_head_errors() -> Iterator[None]:
    """Suppress errors other than out-of-memory, since a user's `forward` can raise anything if traced or autocast."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception:
        pass


def _compute_probe_logits(scorer: Scorer, example: Tensor, low_precision: bool) -> Tensor:
    """Compute the logits after edits of the first, middle and last cell, with new values on the scale of `example`."""
    cell_count = example[0].numel()
    cells = np.array([0, cell_count // 2, cell_count - 1])
    values = example.flatten(1).T[upload(cells[::-1].copy(), example.device)].roll(1, 1) + example.std()
    joined_bases = scorer.join_bases(scorer.compute_bases(example[None]))
    return scorer.compute_logits(joined_bases, np.zeros(len(cells), int), cells, values, low_precision)


def _is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Return whether the maximum error is at most `tolerance` times the largest absolute `expected` value."""
    return actual.shape == expected.shape and bool((actual - expected).abs().max() <= tolerance * expected.abs().max())
