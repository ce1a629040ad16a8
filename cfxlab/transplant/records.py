"""The record of a transplant."""

from dataclasses import dataclass, field
from typing import TypedDict

from cfxlab.core.records import Record


class RegionRecord(TypedDict):
    """One region, in the pixels of the upright images. The first pixel spans 0 to 1, so its center is at 0.5."""

    box: list[int]  # left, top, right and bottom of what the region changed; the last two lie just outside
    donor: str  # the donor's id
    transform: list[list[float]]  # 2×3, from (x, y, 1) in the donor to (x, y) in the query
    outlined: bool  # whether only the donor's object was taken; if not, its background came too
    parts: list[str]  # the query's parts that it covers, where the dataset has keypoints
    probability: float  # of the target, on the full-size image with this region and those before it


class SecondRecord(TypedDict):
    """Another explanation that flips the class too, and leaves the first one's regions unchanged."""

    counterfactual: str
    regions: list[RegionRecord]


class ControlRecord(TypedDict):
    """The same regions, filled from images of the query's own predicted class."""

    counterfactual: str  # the path of its PNG
    donors: list[str]  # the id of each region's donor
    probability: float  # of the target
    answer: str  # the predicted class; if that is the target, the explanation fails its control


@dataclass(kw_only=True)
class TransplantRecord(Record):
    """What was transplanted into one query. A failed record holds the search's last attempt."""

    counterfactual: str | None = None  # the path of its PNG, relative to the run directory
    regions: list[RegionRecord] = field(default_factory=list)  # in the order in which they are pasted
    probability: float | None = None  # of the target, on the query
    answer: str | None = None  # the predicted class of the PNG
    second: SecondRecord | None = None  # if `solver.second` is set and the second search succeeded
    control: ControlRecord | None = None  # if the query flipped, and its own class has another image
