"""The stages of a search. It starts with small parts of the object, and allows more whenever nothing helps."""

from dataclasses import dataclass

from cfxlab.inference.scheduler import SearchCoroutine, call_batched
from cfxlab.transplant.candidates import Candidate, propose_aligned_regions
from cfxlab.transplant.problem import Problem
from cfxlab.transplant.unaligned import get_quadrants, propose_backgrounds, propose_rectangles

INITIAL_PART_COUNTS = (3, 7)


@dataclass(frozen=True, kw_only=True)
class Stage:
    """What the search may use, besides all that the earlier stages allowed.

    Attributes:
        regularization_weight: The weight of a region's fit, area and parts term, beside its gain.
        part_counts: The object is divided into each of these numbers of parts.
        allows_background: Whether the donors' background may be used even if the model does not clearly rely on it.
        allows_rectangles: Whether large rectangles of the donors may be used.
        unaugmented: Whether any flip of the image itself is accepted, however small its margin.
    """

    regularization_weight: float
    part_counts: tuple[int, ...] = ()
    allows_background: bool = False
    allows_rectangles: bool = False
    unaugmented: bool = False

    def propose_candidates(self, problem: Problem) -> SearchCoroutine[list[Candidate]]:
        """Return the candidates that this stage adds."""
        if self.part_counts:
            return (yield from call_batched(propose_aligned_regions, (problem, self.part_counts)))
        if self.unaugmented or not self.allows_background:
            return []
        if self.allows_rectangles:
            return propose_rectangles(problem)
        return propose_backgrounds(problem, get_quadrants(problem.query.extent))


STAGES = (
    Stage(regularization_weight=1.0),
    Stage(regularization_weight=0.6, part_counts=(2, 5)),
    Stage(regularization_weight=0.3, part_counts=(1, 4)),
    Stage(regularization_weight=0.15),
    Stage(regularization_weight=0.5, allows_background=True),
    Stage(regularization_weight=0.1, allows_background=True, allows_rectangles=True),
    Stage(regularization_weight=0.1, allows_background=True, allows_rectangles=True, unaugmented=True),
)
