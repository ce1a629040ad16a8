"""The record of a cell-swap explanation."""

from dataclasses import dataclass, field
from typing import Any

from cfxlab.core.records import Record


@dataclass(kw_only=True)
class CellSwapRecord(Record):
    """The edits made to one query's feature map of h × w cells."""

    # An edit overwrites a cell of the query's map with a cell of a distractor, an image of the target class.
    # Each is [w * row + column in the query, h * w * distractor + w * row + column].
    edits: list[list[int]] = field(default_factory=list)
    distractors: list[str] | None = None  # sample ids
    probabilities: list[float] | None = None  # of the target: before the first edit, then after each edit
    parts: list[list[str]] | None = None  # for each edit, the parts in both cells, or else those in the query's cell
    grid: list[int] | None = None  # h, w
    # For each edit: the `box` of the query's cell and the `donor_box` of the distractor's, each in its own image's
    # pixels, the distractor's id as `donor`, and the names of the `parts` and `donor_parts` in the two cells.
    regions: list[dict[str, Any]] | None = None
