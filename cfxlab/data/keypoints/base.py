"""The content of a keypoint file, in a form that is common to all formats."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from cfxlab.data.names import find_matching_names, normalize_name, normalize_unnumbered_name
from cfxlab.errors import require

MAX_PARTS = 500
MAX_FRACTION_COORDINATE = 1.5  # in fractions of the image's size; a point may lie slightly beyond the edge
VISIBLE_FLAG = 2  # in COCO and YOLO files, 0 is unlabeled, 1 is occluded and 2 is visible


@dataclass
class Annotations:
    """Keypoints, with the image names and coordinates as the file has them."""

    parts: dict[str, str] = field(default_factory=dict)  # normalized name -> the name as first written
    points: dict[str, dict[str, tuple[float, float]]] = field(default_factory=dict)  # image -> normalized name -> x, y
    sizes: dict[str, tuple[float, float]] = field(default_factory=dict)  # image -> its width and height when annotated
    units: str | None = None  # set if the format or a % sign determines them
    # Whether the names include the directories of an annotation tool's project, from which the images may have moved.
    has_project_paths: bool = False

    def add_keypoint(self, location: str, image: str, part: str, x: float, y: float, visible: bool) -> None:
        """Record one keypoint.

        Args:
            location: The file and line, for error messages.
            image: The image's name in the file.
            part: The keypoint's name in the file.
            x: The x coordinate, or NaN.
            y: The y coordinate, or NaN.
            visible: If False, only the two names are recorded.
        """
        key = normalize_unnumbered_name(part)
        if self.parts.get(key, part) != part and not find_matching_names(part, [self.parts[key]]):
            key = normalize_name(part)  # only their numeric prefixes differ, as in 1.toe and 2.toe
        self.parts.setdefault(key, part)
        require(len(self.parts) <= MAX_PARTS, f"{location}: over the limit of {MAX_PARTS} part names.")
        points = self.points.setdefault(image, {})
        if visible and math.isfinite(x + y):
            is_consistent = points.setdefault(key, (x, y)) == (x, y)
            require(is_consistent, f"{location}: {image!r} has two positions for {part!r}. Keep one.")

    def validate(self, path: Path) -> Annotations:
        """Return these annotations, or raise `UserError` if their file `path` has no visible keypoint."""
        require(any(self.points.values()), f"{path} has no visible keypoint.")
        return self


def compute_bounding_area(points: Iterable[tuple[float, float]]) -> float:
    """Return the area of the bounding box of `points`, which must not be empty."""
    return math.prod(max(axis) - min(axis) for axis in zip(*points, strict=True))
