"""The transplant search: add the best region until the class flips, then drop and shrink regions, and verify."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cfxlab.inference.scheduler import Call, SearchCoroutine
from cfxlab.regions.overlays import Region
from cfxlab.regions.proposals import FEATHER
from cfxlab.transplant.candidates import Candidate, propose_aligned_regions
from cfxlab.transplant.insertions import propose_insertions
from cfxlab.transplant.parts import compute_parts_terms
from cfxlab.transplant.problem import Problem
from cfxlab.transplant.ranking import GainModel
from cfxlab.transplant.rendering import Renderer
from cfxlab.transplant.scoring import Trial, compute_evidence, measure_margins, score_erasures
from cfxlab.transplant.settings import TransplantLoss, TransplantSolver
from cfxlab.transplant.shrinking import Regions, drop_region, shrink_regions
from cfxlab.transplant.stages import INITIAL_PART_COUNTS, STAGES, Stage
from cfxlab.transplant.step import CANDIDATE_BATCH_SIZE, State, Step
from cfxlab.transplant.unaligned import get_first_erasures, propose_removals

NEAR_FLIP_COUNT = 3  # the latest region sets near a flip that are verified before the background is used
MIN_USABLE_FRACTION = 0.3  # of a mask that must remain outside the masks to avoid
CHECKED_VERSION_COUNT = 2  # the smallest versions from shrinking that are checked
SHRINK_HEADROOM = 0.25  # of the required margin, which a shrunk version must keep beyond the goal
PERTURBED_MARGIN_FRACTION = 0.75  # of the margin that the model's noise requires, which every JPEG copy must keep
CHECK_WEIGHT = 2 / 3  # of the check's measurements, beside the search's own estimate


@dataclass(frozen=True)
class TransplantSearchResult:
    """The regions that a search ends with, and the reason if it failed."""

    regions: Regions
    failure: str = ""


class Proposals(NamedTuple):
    """The inputs that all searches of one query share: the first `candidates`, and the map of `compute_evidence`."""

    candidates: list[Candidate]
    evidence: np.ndarray


def propose_initial_candidates(problem: Problem, *, gradients: bool) -> SearchCoroutine[Proposals]:
    """Compute the `Proposals` of a query, with the model's `gradients` or without."""
    evidence, insertions, erased_margins, aligned = yield [
        Call(compute_evidence, (problem, gradients)),
        Call(propose_insertions, problem),
        Call(score_erasures, (problem, get_first_erasures(problem.query.extent))),
        Call(propose_aligned_regions, (problem, INITIAL_PART_COUNTS)),
    ]
    removals = yield from propose_removals(problem, erased_margins)
    return Proposals([*insertions, *removals, *aligned], evidence)


class Search:
    """One search for one query.

    Args:
        renderer: Holds the query's `problem`, and verifies a flip on the full-size image.
        proposals: Its `propose_initial_candidates`.
        solver: The search's settings.
        loss: The settings of the parts term.
        avoid: Regions whose masks must stay unchanged.
    """

    def __init__(
        self,
        renderer: Renderer,
        proposals: Proposals,
        solver: TransplantSolver,
        loss: TransplantLoss,
        *,
        avoid: Sequence[Region] = (),
    ) -> None:
        self.problem = problem = renderer.problem
        self.solver = solver
        self.loss = loss
        self.renderer = renderer
        self.avoid = avoid
        margin = max(solver.margin, solver.noise_factor * problem.logit_noise)
        # A model whose logits are all small cannot be held to a margin that its own examples do not reach.
        self.margin = min(margin, max(float(problem.donor_margins.max()), 0) / 2)
        self.gain_model = GainModel(problem, proposals.evidence)
        self.pool: list[Candidate] = []
        self.unhelpful: set[Region] = set()  # unmasked regions that were measured and gained too little
        self.state = self._create_state((), problem.query_margin, self.margin)
        self._add_candidates(proposals.candidates)

    def run(self) -> SearchCoroutine[TransplantSearchResult]:
        """Find regions that flip the class."""
        near_flips: list[Regions] = []  # the latest first
        for stage in STAGES:
            # A flip with a small margin is better than an image full of the donors' background.
            for regions in near_flips[:NEAR_FLIP_COUNT] if stage.allows_background else ():
                if (yield from self.renderer.verify_flip(regions)):
                    return TransplantSearchResult(regions)
            self._add_candidates((yield from stage.propose_candidates(self.problem)))
            if stage.unaugmented:
                (margin,) = yield from measure_margins(self.problem, [Trial(self.state.regions, 0)])
                self.state = self._create_state(self.state.regions, margin, max(margin, 0) + self.margin)
            for _ in range(self.solver.max_edits):
                if not (yield from self._add_region(stage)):
                    break
                state = self.state
                if state.margin > -self.margin / 2:
                    near_flips.insert(0, state.regions)
                if stage.unaugmented:
                    if state.margin > 0 and (yield from self.renderer.verify_flip(state.regions)):
                        return TransplantSearchResult(state.regions)
                elif state.margin >= state.goal and (verified := (yield from self._shrink_and_verify())):
                    return TransplantSearchResult(verified)
        regions = self.state.regions
        if regions and (yield from self.renderer.verify_flip(regions)):
            return TransplantSearchResult(regions)
        is_at_limit = len(regions) == self.solver.max_edits
        return TransplantSearchResult(
            regions, "solver.max_edits was reached" if is_at_limit else "no further region helps"
        )

    @staticmethod
    def _create_state(regions: Regions, margin: float, goal: float) -> State:
        return State(regions=regions, margin=margin, goal=goal, augmentation_index=0, augmented_margin=margin)

    def _add_candidates(self, candidates: list[Candidate]) -> None:
        """Add `candidates` to the pool, with their parts bonuses and without the masks to avoid."""
        if self.avoid:
            allowed = -np.max([region.mask.signed_distance for region in self.avoid], axis=0) - FEATHER
            cut = {mask: mask.intersect(allowed) for mask in {candidate.region.mask for candidate in candidates}}
            usable = {old: new for old, new in cut.items() if new.alpha.sum() > MIN_USABLE_FRACTION * old.alpha.sum()}
            candidates = [
                candidate._replace(region=replace(candidate.region, mask=usable[candidate.region.mask]))
                for candidate in candidates
                if candidate.region.mask in usable
            ]
        if candidates and self.loss.lambda2 and self.problem.keypoints is not None:
            regions = [candidate.region for candidate in candidates]
            terms = compute_parts_terms(regions, self.problem.keypoints, self.problem.part_indices, self.loss.tolerance)
            candidates = [
                candidate._replace(bonus=self.loss.lambda2 * term)
                for candidate, term in zip(candidates, terms.tolist(), strict=True)
            ]
        self.pool += candidates

    def _add_region(self, stage: Stage) -> SearchCoroutine[bool]:
        """Take one step, and return whether it found a region that helps."""
        pool = [
            candidate for candidate in self.pool if stage.allows_background or candidate.region not in self.unhelpful
        ]
        if not pool:
            return False
        step = Step(self.problem, self.state, stage, pool, self.solver.max_edits)
        improved = yield from step.choose_region(self.gain_model, self.solver.tries)
        self.unhelpful |= step.get_unhelpful_regions()
        self.state = improved or self.state
        return improved is not None

    def _shrink_and_verify(self) -> SearchCoroutine[Regions]:
        """Return the smallest version of the regions that keeps the margin under new augmentations and is verified.

        If there is none, raise the goal and return no regions.
        """
        state = self.state
        versions = [state.regions]
        if self.solver.shrink:
            slack = state.margin - state.goal
            reduce_regions = shrink_regions if slack > self.margin / 2 else drop_region
            smaller = yield from reduce_regions(
                self.problem,
                state.regions,
                min_margin=state.augmented_margin - slack + SHRINK_HEADROOM * self.margin,
                augmentation_index=state.augmentation_index,
            )
            versions += smaller[-CHECKED_VERSION_COUNT:]
        augmentations = range(state.augmentation_index + 1, state.augmentation_index + 1 + CANDIDATE_BATCH_SIZE)
        for regions in reversed(versions):
            margins = yield from measure_margins(self.problem, [Trial(regions, index) for index in augmentations])
            margin = margins.mean()
            if regions is state.regions:
                margin = CHECK_WEIGHT * margin + (1 - CHECK_WEIGHT) * state.margin
            if margin >= self.margin and (yield from self._verify_robust_flip(regions)):
                return regions
        self.state = replace(
            state,
            margin=margin,
            goal=max(self.margin, margin + self.margin / 2),
            augmentation_index=augmentations[-1],
            augmented_margin=margins[-1],
        )
        return ()

    def _verify_robust_flip(self, regions: Regions) -> SearchCoroutine[bool]:
        """Return whether `regions` flip the full-size image and, unless `noise_factor` is 0, its JPEG copies."""
        is_flipped = yield from self.renderer.verify_flip(regions)
        if not (is_flipped and self.solver.noise_factor):
            return is_flipped
        noise_margin = min(self.margin, self.solver.noise_factor * self.problem.logit_noise)
        return (yield from self.renderer.measure_perturbed_margin(regions)) > PERTURBED_MARGIN_FRACTION * noise_margin
