"""One step of the search: measure a few candidates on top of the current regions, and add the best.

Gains in the target's logit margin are fractions of `Problem.margin_range`. A region's score is

    min(gain, gain still needed) + regularization weight · (FIT_WEIGHT · fit − AREA_PENALTY · area + parts bonus)

so among regions that would flip the class, the small and well aligned ones win.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from cfxlab.inference.scheduler import SearchCoroutine
from cfxlab.regions.overlays import Region
from cfxlab.transplant.candidates import Candidate
from cfxlab.transplant.problem import Problem
from cfxlab.transplant.ranking import GainModel
from cfxlab.transplant.scoring import Trial, measure_margins
from cfxlab.transplant.stages import Stage
from cfxlab.transplant.unaligned import MIN_BACKGROUND_GAIN

CANDIDATE_BATCH_SIZE = 4  # images that a search requests in one round
AREA_PENALTY = 0.6  # for the geometric mean of the object's area and `REFERENCE_AREA`
REFERENCE_AREA = 0.2
MIN_OBJECT_AREA = 0.02
OVERHANG_WEIGHT = 2
FIT_WEIGHT = 1.5
SAME_DONOR_BONUS = 0.05  # for a donor that is already in use, since one bird looks more natural than two
MIN_GAIN = 0.05  # that counts as progress
MIN_RECTANGLE_PROGRESS = 0.25  # of the gain still needed
SURPLUS_WEIGHT = 0.5  # of the gain beyond what is needed, which makes a flip more robust
MAX_SURPLUS = 0.15
MIN_FIRST_STEP_ROUNDS = 2
CONFIRMED_COUNT = 2  # best candidates that are measured again
CONFIRMATION_WEIGHT = 0.8  # of those measurements, beside the one on which a candidate was chosen
HIDDEN_FRACTION = 0.9  # of a region that a new one must cover to replace it


@dataclass(frozen=True, kw_only=True)
class State:
    """The progress of a search.

    A model's logits change with a shift of a pixel or two. Each step therefore measures under a new augmentation, so
    that no region is chosen because of the noise of one.

    Attributes:
        regions: The regions so far, in the order of pasting.
        margin: An estimate of the target's mean logit margin over augmentations.
        goal: The margin at which to check for a flip.
        augmentation_index: The latest augmentation.
        augmented_margin: The margin under that augmentation.
    """

    regions: tuple[Region, ...]
    margin: float
    goal: float
    augmentation_index: int
    augmented_margin: float


class Step:
    """The choice of one more region from `pool`, for a search that may have at most `max_regions`."""

    def __init__(
        self, problem: Problem, state: State, stage: Stage, pool: Sequence[Candidate], max_regions: int
    ) -> None:
        self.problem = problem
        self.state = state
        self.stage = stage
        self.needed_gain = (state.goal - state.margin) / problem.margin_range

        # Many candidates share a mask, so what depends on the mask alone is computed once for each.
        self.regions = [candidate.region for candidate in pool]
        by_mask = {region.mask: region for region in self.regions}
        rows = {mask: row for row, mask in enumerate(by_mask)}
        self.mask_indices = np.array([rows[region.mask] for region in self.regions])
        self.donors = np.array([region.donor for region in self.regions])
        alphas = np.array([mask.alpha.ravel() for mask in by_mask])
        is_masked = np.array([region.masked for region in by_mask.values()])
        self.is_masked = is_masked[self.mask_indices]

        self.is_visible = np.ones((len(by_mask), len(state.regions)), bool)  # each current region, under each mask
        self.remaining_alphas = alphas
        for column, region in enumerate(state.regions):
            change = problem.estimate_change(region).ravel()
            is_covered = np.einsum("mc,c->m", alphas, change) > HIDDEN_FRACTION * change.sum()
            self.is_visible[:, column] = ~(is_covered & (region.masked | ~is_masked))
            self.remaining_alphas = self.remaining_alphas * (1 - region.mask.alpha.ravel())
        # At the limit, a candidate must replace a region that it hides.
        current = set(state.regions)
        self.is_allowed = (self.is_visible.sum(1) < max_regions)[self.mask_indices]
        self.is_allowed &= [region not in current for region in self.regions]

        coverage = problem.query.coverage.ravel()
        object_areas = np.einsum("mc,c->m", self.remaining_alphas, coverage)
        areas = np.where(is_masked, object_areas, self.remaining_alphas.sum(1)) / len(coverage)
        area_unit = (REFERENCE_AREA * max(float(coverage.mean()), MIN_OBJECT_AREA)) ** 0.5
        fits, overhangs, bonuses = np.array([candidate[1:] for candidate in pool]).T
        self.regularization = stage.regularization_weight * (
            FIT_WEIGHT * fits
            - AREA_PENALTY * (areas[self.mask_indices] + OVERHANG_WEIGHT * overhangs) / area_unit
            + SAME_DONOR_BONUS * np.isin(self.donors, [region.donor for region in current])
            + bonuses / problem.margin_range
        )
        min_gain = min(MIN_GAIN, self.needed_gain * (MIN_RECTANGLE_PROGRESS if stage.allows_rectangles else 1))
        self.min_gains = np.where(self.is_masked | stage.allows_background, min_gain, MIN_BACKGROUND_GAIN)
        self.gains = np.full(len(pool), np.nan)  # NaN until measured

    def choose_region(self, gain_model: GainModel, num_candidates: int) -> SearchCoroutine[State | None]:
        """Return the state with the best region added, or None if none helps.

        About `num_candidates` masked regions are measured, and all unmasked ones, whose gains nothing predicts.
        """
        gain_model.start_step(self.remaining_alphas)
        is_first_step = not self.state.regions
        round_count = 1 if self.stage.allows_background else -(-num_candidates // CANDIDATE_BATCH_SIZE) + is_first_step
        for round_index in range(round_count):
            is_open = self.is_allowed & np.isnan(self.gains)
            ranked = np.flatnonzero(is_open & self.is_masked)
            score = partial(self._score, ranked)
            ranks = gain_model.select_by_ucb(
                self.mask_indices[ranked], self.donors[ranked], score, CANDIDATE_BATCH_SIZE
            )
            selected = ranked[ranks]
            yield from self._measure_gains([*np.flatnonzero(is_open & ~self.is_masked), *selected])
            gain_model.observe(self.mask_indices[selected], self.donors[selected], self.gains[selected])
            is_sufficient = (self.gains >= self.min_gains) & (self.gains > self.needed_gain + MIN_GAIN)
            if is_sufficient.any() and (round_index + 1 >= MIN_FIRST_STEP_ROUNDS or not is_first_step):
                break

        helpful = np.flatnonzero(self.gains >= self.min_gains)
        if not len(helpful):
            return None
        order = np.argsort(-self._score(helpful, self.gains[helpful]), kind="stable")
        return (yield from self._confirm_best(helpful[order[:CONFIRMED_COUNT]]))

    def get_unhelpful_regions(self) -> set[Region]:
        """Return the unmasked regions that were measured and gained too little."""
        return {self.regions[index] for index in np.flatnonzero((self.gains < self.min_gains) & ~self.is_masked)}

    def _confirm_best(self, best: np.ndarray) -> SearchCoroutine[State | None]:
        """Measure the `best` candidates again under new augmentations, and return the state with the better one."""
        state = self.state
        margin_range = self.problem.margin_range
        first_index = state.augmentation_index + 1
        augmentations = range(first_index, first_index + CANDIDATE_BATCH_SIZE // len(best))
        if self.stage.unaugmented:
            augmentations = range(1)
        region_sets = [self._extend_regions(index) for index in best]
        trials = [Trial(regions, augmentation) for regions in region_sets for augmentation in augmentations]
        margins = (yield from measure_margins(self.problem, trials)).reshape(len(best), -1)
        confirmed_gains = (margins.mean(1) - state.margin) / margin_range
        gains = CONFIRMATION_WEIGHT * confirmed_gains + (1 - CONFIRMATION_WEIGHT) * self.gains[best]
        is_helpful = gains >= self.min_gains[best]
        if not is_helpful.any():
            return None
        winner = int(np.where(is_helpful, self._score(best, gains), -np.inf).argmax())
        return replace(
            state,
            regions=region_sets[winner],
            margin=state.margin + gains[winner] * margin_range,
            augmentation_index=augmentations[-1],
            augmented_margin=margins[winner, -1],
        )

    def _measure_gains(self, indices: list[int]) -> SearchCoroutine[None]:
        if indices:
            trials = [Trial(self._extend_regions(index), self.state.augmentation_index) for index in indices]
            margins = yield from measure_margins(self.problem, trials)
            self.gains[indices] = (margins - self.state.augmented_margin) / self.problem.margin_range

    def _score(self, indices: np.ndarray, gains: np.ndarray) -> np.ndarray:
        surplus = np.minimum(gains - self.needed_gain, MAX_SURPLUS)
        return np.minimum(gains, self.needed_gain + SURPLUS_WEIGHT * surplus) + self.regularization[indices]

    def _extend_regions(self, index: int) -> tuple[Region, ...]:
        """Return the current regions that candidate `index` does not hide, followed by that candidate."""
        is_visible = self.is_visible[self.mask_indices[index]].tolist()
        kept = (region for region, visible in zip(self.state.regions, is_visible, strict=True) if visible)
        return *kept, self.regions[index]
