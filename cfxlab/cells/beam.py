"""A beam search over sets of edits, which finds shorter explanations than the greedy search.

An edit overwrites a query cell with a distractor cell. The beam holds the best edit sequences (paths) of one length,
ranked by

    total = log p(target | all edits of the path) + the sum of their bonuses

where an edit's bonus is the rest of the objective, such as a reward for cells that show the same part. Each step
extends the paths by one edit. The search ends as soon as a scored extension flips the class without losing bonus, even
if another has a higher total. Redundant edits are then pruned.

The search is a coroutine that yields requests to the engine. The responses are scores [edits, 2]: the target's
log-odds, and its logit margin, which is positive when the class has flipped.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from cfxlab.cells.greedy import Screened
from cfxlab.cells.query import Edit, Outcome, SearchCoroutine, State, create_state
from cfxlab.cells.search import EditTable, create_failed_outcome, get_top_indices, log_p, verdict
from cfxlab.errors import require_number

FLIPS_PER_PATH = 2  # the number of flipping extensions considered per path, regardless of their rank by total
MAX_BEAM_WIDTH = 256
BONUS_TOLERANCE = 1e-9  # absorbs rounding errors in sums of bonuses


class _Path(NamedTuple):
    """A sequence of edits. Paths sort by `total`."""

    total: float
    bonus: float  # summed over the edits
    edits: list[Edit]


@dataclass
class Beam(Screened):
    """The beam search. It finds each path's candidate edits as `Screened` does.

    Attributes:
        doubt: As in `Screened`, but lower, since a beam tolerates missing the best edit of one state.
        width: The number of paths in the beam.
        slack: How far a flipping path's bonus may be below that of the beam's best path, and still end the search.
        rewarded_only: Whether to exclude the distractor cells that have no edit with a positive bonus, such as those
            with no part. That makes a search over many more distractors affordable.
    """

    doubt: float = 1.0
    width: int = 4
    slack: float = 0.0
    rewarded_only: bool = False

    has_small_rounds: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("solver.width", self.width, 1, MAX_BEAM_WIDTH, integer=True)
        require_number("solver.slack", self.slack)

    def search(self, table: EditTable) -> SearchCoroutine[Outcome]:
        """Extend the beam until a path flips the class, `max_edits` is reached, or no edit is left."""
        if self.rewarded_only and (table.bonus > 0).any():
            is_rewarded_column = np.bincount(table.columns, table.bonus > 0) > 0
            table = table.only(is_rewarded_column[table.columns])
        find_candidates = self.create_candidate_finder(table)
        beam = [_Path(0, 0, [])]
        if (yield from verdict([]))[0]:
            return (yield from _replay_edits([]))

        while len(beam[0].edits) != self.max_edits:
            # 1. Extend each path by its best edits, and by its best edits that flip the class.
            extensions: dict[State, _Path] = {}  # keyed by state, so that permutations of a path count once
            flipping_paths: list[_Path] = []
            for path in beam:
                indices, scores = yield from find_candidates(create_state(path.edits))
                bonus = path.bonus + table.bonus[indices]
                totals = log_p(scores[:, 0]) + bonus
                is_flip = scores[:, 1] > 0
                best_flips = get_top_indices(np.where(is_flip, totals, -np.inf), FLIPS_PER_PATH)
                for candidate in {*get_top_indices(totals, self.width).tolist(), *best_flips.tolist()}:
                    child = _Path(totals[candidate], bonus[candidate], [*path.edits, table.edit(indices[candidate])])
                    extensions.setdefault(create_state(child.edits), child)
                    if is_flip[candidate]:
                        flipping_paths.append(child)
            if not extensions:
                break

            # 2. Keep the best extensions as the next beam.
            beam = sorted(extensions.values(), reverse=True)[: self.width]

            # 3. Return a flipping path with enough bonus. Its score is approximate, so verify it on the original head.
            min_bonus = beam[0].bonus - self.slack - BONUS_TOLERANCE
            for path in sorted(flipping_paths, key=lambda path: (path.bonus, path.total), reverse=True):
                if path.bonus >= min_bonus and (yield from verdict(path.edits))[0]:
                    required_edits = yield from _prune_redundant_edits(path.edits)
                    return (yield from _replay_edits(required_edits))

        outcome = yield from _replay_edits(beam[0].edits)
        if outcome.flipped:
            return outcome
        return create_failed_outcome(outcome.edits, outcome.probabilities, self.max_edits)


def _prune_redundant_edits(edits: list[Edit]) -> SearchCoroutine[list[Edit]]:
    """Remove one edit at a time while the class stays flipped."""
    for edit in edits:
        remaining_edits = [other for other in edits if other != edit]
        if remaining_edits and (yield from verdict(remaining_edits))[0]:
            return (yield from _prune_redundant_edits(remaining_edits))
    return edits


def _replay_edits(edits: list[Edit]) -> SearchCoroutine[Outcome]:
    """Apply `edits` in order, verify each prefix on the original head, and stop at the first flip."""
    probabilities = []
    for edit_count in range(len(edits) + 1):
        flipped, probability = yield from verdict(edits[:edit_count])
        probabilities.append(probability)
        if flipped:
            break
    return Outcome(edits[:edit_count], flipped, probabilities)
