"""The classification loss of the latent solvers."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cfxlab.errors import require_number

if TYPE_CHECKING:  # so that an invalid setting is rejected before torch is imported
    from torch import Tensor

MAX_STAGES = 50
MAX_GROWTH = 1000


def compute_log_odds(logits: Tensor, target: Tensor) -> Tensor:
    """Compute log(p / (1 − p)) [n] for the probability p of each row's `target` [n], from `logits` [n, classes]."""
    other_logits = logits.scatter(1, target[:, None], -math.inf)
    return logits.gather(1, target[:, None])[:, 0] - other_logits.logsumexp(1)


@dataclass
class LatentLoss:
    """The classification loss, and the schedule on which PCG raises its weight λ against the path's energy.

    Attributes:
        weight: The last and largest λ.
        stages: The number of values that λ takes.
        growth: The factor by which λ grows from one stage to the next.
        steps: The maximum number of L-BFGS steps at each λ.
        robust: If above 0, every solver also minimizes the class loss of the robust network, whose logits are
            multiplied by this. The lower it is, the more confident of the target that network has to become.
    """

    weight: float = 1000.0
    stages: int = 4
    growth: float = 10.0
    steps: int = 20
    robust: float = 0.0

    def __post_init__(self) -> None:
        require_number("loss.weight", self.weight)
        require_number("loss.stages", self.stages, 1, MAX_STAGES, integer=True)
        require_number("loss.growth", self.growth, 1, MAX_GROWTH)
        require_number("loss.steps", self.steps, integer=True)
        require_number("loss.robust", self.robust)

    def __call__(self, logits: Tensor, target: Tensor) -> Tensor:
        """Compute the cross-entropy [n] of `logits` [n, classes] with the classes `target` [n].

        It is computed as log(1 + exp(−log-odds)), which keeps its gradient when the target's probability rounds to 1.
        """
        log_odds = compute_log_odds(logits, target)
        return (-log_odds).logaddexp(log_odds.new_zeros(()))

    def schedule(self) -> list[float]:
        """Return the values of λ in ascending order, ending at `weight`."""
        return [self.weight / self.growth**stage for stage in reversed(range(self.stages))]
