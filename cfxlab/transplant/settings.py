"""The settings of the transplant search and of its objective. Reading them needs no torch."""

from dataclasses import dataclass

from cfxlab.errors import require, require_number

LAYOUTS = ("auto", "object", "shared")


@dataclass(kw_only=True)
class TransplantSolver:
    """The limits of the transplant search, and how it runs the model."""

    max_edits: int = 8  # the maximum number of regions in one explanation
    tries: int = 8  # the number of candidates that the model scores for each region; the first gets four more
    margin: float = 0.8  # the target's required mean logit margin under small shifts and zooms
    # Raises `margin` to this many standard deviations of the model's logits under JPEG. 0 also skips the JPEG check.
    noise_factor: float = 1.0
    shrink: bool = True  # whether to drop and shrink regions once the class has flipped
    gradients: bool = True  # whether the search uses the model's gradients, or forward passes alone
    half: bool = True  # whether to rank candidates in bfloat16 if the hardware has it; flips are verified in float32
    second: bool = False  # whether to search for a second explanation, which avoids the first one's regions
    control: bool = True  # whether to fill the same regions from the query's own class too, which should not flip it
    # `object` aligns parts of an object, `shared` blends soft regions at the same position, and `auto` detects which
    layout: str = "auto"

    def __post_init__(self) -> None:
        require_number("solver.max_edits", self.max_edits, 1, 1000, integer=True)
        require_number("solver.tries", self.tries, 1, 1000, integer=True)
        require_number("solver.margin", self.margin)
        require_number("solver.noise_factor", self.noise_factor)
        require(self.layout in LAYOUTS, f"solver.layout must be one of {', '.join(LAYOUTS)}, but is {self.layout!r}.")
        for name in ("shrink", "gradients", "half", "second", "control"):
            _require_boolean(f"solver.{name}", getattr(self, name))


@dataclass(kw_only=True)
class TransplantLoss:
    """The parts term, which rewards a region whose keypoints land on the donor's keypoints of the same parts."""

    lambda2: float = 0.0  # the weight of the parts term, in logits
    tolerance: float = 0.0  # D: over how many cells, each a seventh of the crop, the credit for a near miss decays
    simplify: bool = False  # S: whether the parts of one group, such as the head, count as one

    def __post_init__(self) -> None:
        require_number("loss.lambda2", self.lambda2)
        require_number("loss.tolerance", self.tolerance)
        _require_boolean("loss.simplify", self.simplify)


def _require_boolean(name: str, value: object) -> None:
    require(value in (True, False), f"{name} must be true or false, but is {value!r}.")
