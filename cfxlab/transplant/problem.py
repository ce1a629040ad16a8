"""One query with its donors and its target."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cfxlab.inference.search_network import SearchNetwork, compute_logit_margin
from cfxlab.regions.descriptors import ImageDescriptor
from cfxlab.regions.overlays import Placement, Region

LOGIT_SPREAD_WEIGHT = 0.7
MIN_MARGIN_RANGE = 1e-6


@dataclass(eq=False, kw_only=True)
class Problem:
    """The inputs of a search.

    Attributes:
        query: The image to explain.
        background: Its `inpaint_backgrounds`.
        donors: The images to take regions from.
        target: The index of the target class.
        network: Ranks the candidates.
        logits: [1 + donors, classes] the float32 logits on the host, with the query's first.
        keypoints: [1 + donors, k, 2] in crop units and NaN where hidden, or None if the search uses none.
        part_indices: The part that each keypoint belongs to.
        logit_noise: The model's `estimate_logit_noise`.
        shared_layout: Whether regions keep their position and have wide soft edges, since there is no object to align.
    """

    query: ImageDescriptor
    background: Tensor
    donors: Sequence[ImageDescriptor]
    target: int
    network: SearchNetwork
    logits: Tensor
    keypoints: np.ndarray | None = None
    part_indices: Sequence[int] = ()
    logit_noise: float = 0
    shared_layout: bool = False

    def __post_init__(self) -> None:
        margins = compute_logit_margin(self.logits, torch.full((len(self.logits),), self.target, device="cpu")).numpy()
        self.query_margin = float(margins[0])
        self.donor_margins = margins[1:]

    @cached_property
    def margin_range(self) -> float:
        """The gain in logit margin from the query to a typical donor. Gains are measured as fractions of it."""
        # Near the decision boundary, that gain is no larger than the noise of any edit, so the logits set a minimum.
        logits = self.logits[0]
        spread = float(logits.max() - logits.median()) if len(logits) > 2 else 0
        gain = float(np.median(self.donor_margins)) - self.query_margin
        return max(gain, LOGIT_SPREAD_WEIGHT * spread, MIN_MARGIN_RANGE)

    def estimate_change(self, region: Region) -> np.ndarray:
        """Estimate the fraction of each cell of the region grid that `region` changes."""
        return region.mask.alpha * self.query.coverage if region.masked else region.mask.alpha

    def get_placement(self, region: Region) -> Placement:
        """Return `region` together with the images that rendering it needs."""
        return Placement(region, self.query, self.background, self.donors[region.donor])
