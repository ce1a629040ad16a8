"""The settings of an audit. Importing them does not import torch."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from cfxlab.core.settings import MethodSettings
from cfxlab.errors import require, require_number

DEFAULT_LIMIT = 400  # images


def to_name_list(value: Any) -> list[str]:
    """Convert None, one name or several names to a list of strings. Hydra parses some names as numbers."""
    if value is None:
        return []
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(map(str, value))
    return [str(value)]


@dataclass(kw_only=True)
class AuditSettings(MethodSettings):
    """What to audit. The run's `limit` sets the number of images."""

    aux: Any = None  # a self-supervised network whose features measure the similarity of regions
    classes: Any = None  # the names of the classes to audit; null selects the most confused classes
    box: list[float] | None = None  # with `image`, a region to test: left, top, right and bottom in its pixels
    audit: str | None = None  # an earlier audit's directory, whose cues are tested instead of searching for any
    ignore: Any = None  # with `audit`, the ids of the findings that the model should ignore; null tests all of them
    # The image-text model that guesses a name for each cue. `auto` takes SigLIP if transformers is installed and `aux`
    # is set, and `none` gives no names.
    names: str = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.classes != [], "classes is empty. Name a class, or omit it to audit the most confused classes.")
        require(
            self.audit or self.ignore is None, "ignore names an earlier audit's findings, so it needs audit=DIRECTORY."
        )
        require(
            not self.audit or (self.box is None and self.classes is None),
            "audit=DIRECTORY tests that audit's cues, so it takes neither classes nor box. "
            "Choose cues with ignore=[ID,...].",
        )
        if self.box is not None:
            message = f"box must be [left, top, right, bottom] in the image's pixels, but is {list(self.box)}."
            require(len(self.box) == 4, message)
            for coordinate in self.box:
                require_number("Each coordinate of box", coordinate)
            left, top, right, bottom = self.box
            require(right - left >= 1 and bottom - top >= 1, message)
