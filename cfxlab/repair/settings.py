"""The settings of a repair. Importing them does not import torch."""

from dataclasses import dataclass, field
from typing import Any

from cfxlab.core.settings import MethodSettings
from cfxlab.errors import require, require_number

LAST_LAYER = "last_layer"
FINE_TUNE = "fine_tune"
RECIPES = ("auto", LAST_LAYER, FINE_TUNE)


@dataclass
class RepairTraining:
    """How a repair trains. Fine-tuning runs in rounds until the cues have no effect."""

    recipe: str = "auto"  # `last_layer`, `fine_tune`, or `auto` to choose between them on validation images
    steps: int = 100  # the number of steps in a round
    rounds: int = 3  # the maximum number of rounds
    tolerance: float = 0.05  # training stops once no cue is shown to have a larger effect
    rate: float = 0.0003  # the peak learning rate
    batch: int = 16  # the number of images in a step; each is used with a cue and without it
    pairing: float = 0.1  # the weight of the squared difference between the logits of those two versions

    def __post_init__(self) -> None:
        require(self.recipe in RECIPES, f"train.recipe must be one of {', '.join(RECIPES)}, but is {self.recipe!r}.")
        for name in ("steps", "rounds", "batch"):
            require_number(f"train.{name}", getattr(self, name), 1, integer=True)
        for name in ("tolerance", "rate", "pairing"):
            require_number(f"train.{name}", getattr(self, name))


@dataclass(kw_only=True)
class RepairSettings(MethodSettings):
    """Which of an audit's cues the model should ignore, and whether to train it or export images."""

    aux: Any = None  # as in the audit
    audit: str = ""  # the audit's directory
    ignore: Any = None  # the ids of the findings to ignore, such as `[F1]`
    export: bool = False  # whether to write the edited images instead of training
    train: RepairTraining = field(default_factory=RepairTraining)  # type: ignore[assignment]
