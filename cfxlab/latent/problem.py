"""The input and the output of a latent solver.

A latent solver moves each query's latent until the classifier assigns the counterfactual to the target class. In
shapes, n is the number of queries, m the size of a subset of them, and d the size of a latent.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from cfxlab.latent.geometry import Geometry
from cfxlab.latent.loss import LatentLoss, compute_log_odds

Network = Callable[[Tensor], Tensor]
# Takes generated images [m, 3, h, w], and the indices [m] of their queries.
QueryImageFunction = Callable[[Tensor, Tensor], Tensor]


@dataclass
class Problem:
    """A batch of queries, with the networks that a solver may use.

    Attributes:
        generator: Maps latents to images.
        logits: Maps images to the classifier's logits.
        hidden: Maps images to the classifier's last hidden layer.
        geometry: Maps latents to the layers in which a path's length is measured.
        loss: The classification loss.
        images: [n, 3, h, w] the query images.
        start: [n, d] their latents.
        target: [n] their target classes.
        exemplar: [n, d] the latent of an image of each target class, for solvers with `needs_exemplar`.
        remember: `remember(settings, compute)` returns `compute()`, cached by the settings and the queries. The
            default caches nothing.
        picture: Maps generated images to their counterfactuals, at the generator's size.
        picture_logits: Maps generated images to the classifier's logits for those counterfactuals. By default a
            counterfactual is the generated image itself.
        robust_logits: Maps images to the robust network's logits, if its class loss is to be added.
    """

    generator: Network
    logits: Network
    hidden: Network
    geometry: Geometry
    loss: LatentLoss
    images: Tensor
    start: Tensor
    target: Tensor
    exemplar: Tensor | None = None
    remember: Callable[[Any, Callable[[], Tensor]], Tensor] = lambda settings, compute: compute()
    picture: QueryImageFunction = lambda generated, rows: generated
    picture_logits: QueryImageFunction | None = None
    robust_logits: Network | None = None

    def classify(self, z: Tensor) -> Tensor:
        """Return the classifier's logits [m, classes] for the generated images of `z` [m, d]."""
        return self.logits(self.generator(z))

    def class_loss(self, z: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the classification loss of counterfactuals, which every solver minimizes.

        Args:
            z: [m, d] the latents.
            rows: [m] the indices of their queries.

        Returns:
            The loss [m], and the target's log-odds [m]. With the robust network in the loss, the log-odds are the
            minimum over the two models.
        """
        generated = self.generator(z)
        target = self.target[rows]
        model_logits = [self.picture_logits(generated, rows) if self.picture_logits else self.logits(generated)]
        if self.robust_logits:
            model_logits.append(self.loss.robust * self.robust_logits(self.picture(generated, rows)))
        loss = torch.stack([self.loss(logits, target) for logits in model_logits]).sum(0)
        return loss, torch.stack([compute_log_odds(logits.detach(), target) for logits in model_logits]).amin(0)


@dataclass
class Solution:
    """The paths that a solver found for a batch of queries.

    Attributes:
        paths: [n, points, d] for each phase, by its name. The last point of the last phase is the counterfactual.
        stops: Checkpoints: the latents [n, d] at which the solver would have ended, for each value of the setting that
            trades distance against confidence. That is λ for PCG, and the target's probability for a baseline.
    """

    paths: dict[str, Tensor]
    stops: dict[float, Tensor]


class LatentSolver(Protocol):
    """The interface of a latent solver.

    A solver that holds several autograd graphs for each image also sets `graphs_per_image`, which lowers `chunk`.

    Attributes:
        needs_exemplar: Whether `Problem.exemplar` is required.
        chunk: The maximum number of images per forward pass.
    """

    needs_exemplar: bool
    chunk: int

    def solve(self, problem: Problem) -> Solution:
        """Find a path for each query. A query's path must not depend on the others in the batch."""
