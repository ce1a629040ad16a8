"""Track which cells each edit of a batch has reached, and build the indices that layers need on the device.

Edits of the same cell reach the same cells in every layer. The host therefore works on one *pattern* for each distinct
edited cell, and only the device handles arrays with an entry for each site of each edit.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cfxlab.utils.transfer import upload


@dataclass(eq=False)
class Sites:
    """The cells that each edit has reached. Sites are ordered by edit, and then by cell.

    Attributes:
        reached: [patterns, cells] whether the edits of a pattern have reached the cell.
        patterns: [edits] the index of each edit's pattern.
        states: [edits] the index of each edit's state.
        grid: The map's height and width.
        device: The device of the maps.
    """

    reached: np.ndarray
    patterns: np.ndarray
    states: np.ndarray
    grid: tuple[int, int]
    device: torch.device

    @classmethod
    def from_edits(cls, states: np.ndarray, cells: np.ndarray, grid: tuple[int, int], device: torch.device) -> Sites:
        """Create the sites of single-cell edits at the head's input.

        Args:
            states: [edits] the index of each edit's state.
            cells: [edits] the cell that each edit overwrites.
            grid: The map's height and width.
            device: The device of the maps.
        """
        is_edited = np.bincount(cells, minlength=grid[0] * grid[1]) > 0
        reached = np.flatnonzero(is_edited)[:, None] == np.arange(len(is_edited))
        return cls(reached, (is_edited.cumsum() - 1)[cells], states, grid, device)

    def with_reached(self, reached: np.ndarray) -> Sites:
        """Return the sites of the same edits with the mask `reached` [patterns, cells]."""
        return replace(self, reached=reached)

    @cached_property
    def pattern_counts(self) -> np.ndarray:
        """[patterns] the number of sites in each pattern."""
        return self.reached.sum(1)

    @cached_property
    def counts(self) -> np.ndarray:
        """[edits] the number of sites of each edit."""
        return self.pattern_counts[self.patterns]

    @cached_property
    def starts(self) -> np.ndarray:
        """[edits] the index of each edit's first site."""
        return get_starts(self.counts)

    @cached_property
    def base_rows(self) -> Tensor:
        """[sites] each site's row in a recorded map [states · cells, channels]."""
        return self.expand_indices(self.reached.nonzero()[1], self.pattern_counts, self.states * self.reached.shape[1])

    @cached_property
    def is_run_start(self) -> np.ndarray:
        """[edits] whether an edit's state or pattern differs from that of the previous edit."""
        is_start = np.ones(len(self.states), bool)
        is_start[1:] = (self.states[1:] != self.states[:-1]) | (self.patterns[1:] != self.patterns[:-1])
        return is_start

    @property
    def is_single_run(self) -> bool:
        """Whether all edits have reached the same cells of the same state."""
        return not self.is_run_start[1:].any()

    def expand_indices(self, templates: np.ndarray, lengths: np.ndarray, offsets: np.ndarray) -> Tensor:
        """Concatenate, on the device, each edit's template plus its offset.

        Args:
            templates: One list of indices for each pattern, concatenated.
            lengths: [patterns] the length of each list.
            offsets: [edits] the value to add to the list of each edit's pattern.
        """
        counts = lengths[self.patterns]
        output_size = int(counts.sum())
        shifts = get_starts(lengths)[self.patterns] - get_starts(counts)
        packed = upload(np.concatenate([counts, shifts, offsets, templates]), self.device)
        repeats, shift_tensor, offset_tensor, template_tensor = packed.split([len(counts)] * 3 + [len(templates)])
        edit_indices = torch.repeat_interleave(repeats, output_size=output_size)
        positions = shift_tensor.index_select(0, edit_indices).add_(torch.arange(output_size, device=self.device))
        return template_tensor.index_select(0, positions).add_(offset_tensor.index_select(0, edit_indices))


def get_starts(counts: np.ndarray) -> np.ndarray:
    """Return the start offset of each of several consecutive groups, given their `counts`."""
    return counts.cumsum() - counts
