"""The feature vectors of one query and its distractors, resident on the device during its search."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cfxlab.cells.query import Query, State
from cfxlab.utils.transfer import upload


class QueryCells:
    """The cells of the feature maps of `query`, laid out for gathering.

    Attributes:
        query_map: [h, w, d] the query's feature map.
        blocks: The distractors' cells, as matrices [cells, d] of equal size. An accelerator has a single block, so that
            a gather is one kernel. On the CPU, they are views of the distractors' maps, so that nothing is copied.
    """

    def __init__(self, query: Query) -> None:
        query_map, *distractor_maps = (feature_map.permute(1, 2, 0) for feature_map in query.load_maps())
        self.query_map = query_map
        self.blocks = [feature_map.flatten(0, 1)[: query.cell_count] for feature_map in distractor_maps]
        if query_map.device.type != "cpu":
            self.blocks = [torch.cat(self.blocks)]

    def gather_sources(self, sources: np.ndarray) -> list[Tensor]:
        """Return the vectors of the distractor cells `sources`, in order, as one or more matrices [cells, d]."""
        block_indices, rows = np.divmod(sources, len(self.blocks[0]))
        starts = np.flatnonzero(np.diff(block_indices, prepend=-1))
        row_groups = upload(rows, self.query_map.device).tensor_split(starts[1:].tolist())
        return [
            self.blocks[index].index_select(0, group)
            for index, group in zip(block_indices[starts].tolist(), row_groups, strict=False)
        ]


def create_edited_maps(states: Sequence[tuple[QueryCells, State]]) -> Tensor:
    """Return each query with the edits of its state applied, as [n, d, h, w] with channels last in memory."""
    maps = torch.stack([cells.query_map for cells, _ in states])
    cell_count = maps.shape[1] * maps.shape[2]
    rows = [index * cell_count + cell for index, (_, state) in enumerate(states) for cell, _ in state]
    if rows:
        sources = [(cells, np.array([source for _, source in state])) for cells, state in states if state]
        vectors = torch.cat([matrix for cells, indices in sources for matrix in cells.gather_sources(indices)])
        maps.view(-1, maps.shape[3])[upload(np.array(rows), maps.device)] = vectors
    return maps.permute(0, 3, 1, 2)


def compute_cosines(maps: Sequence[Tensor]) -> Tensor:
    """Return the cosine similarities [query cells, distractor cells] of `maps` [a, h, w], with the query's first."""
    cells = F.normalize(torch.stack([feature_map.permute(1, 2, 0) for feature_map in maps]).flatten(1, 2), dim=2)
    return cells[0] @ cells[1:].flatten(0, 1).T
