"""Run batched low-precision inference to rank candidates. Flips are verified separately in float32."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cfxlab.utils.batching import get_batch_policy, run_in_batches, scale_to_image_size


def compute_logit_margin(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each row's target logit minus its largest other logit, which is positive if it predicts the target.

    Args:
        logits: [n, classes].
        targets: [n] class indices.
    """
    columns = targets[:, None]
    return logits.gather(1, columns)[:, 0] - logits.scatter(1, columns, -torch.inf).amax(1)


class SearchNetwork:
    """A classifier in the form in which searches run it.

    Args:
        network: Maps images [n, 3, h, w] in [0, 1] to approximate logits.
        device: Its device.
        image_size: Its input height and width.
    """

    def __init__(self, network: Callable[[Tensor], Tensor], device: torch.device, image_size: Sequence[int]) -> None:
        policy = get_batch_policy(device)
        self.network = network
        self.device = device
        self.batch_size = scale_to_image_size(policy.search_image_count, image_size)
        self.gradient_batch_size = scale_to_image_size(policy.gradient_image_count, image_size)

    @torch.no_grad()
    def compute_logits(self, images: Tensor) -> Tensor:
        """Return the logits [n, classes] of `images` [n, 3, h, w]."""
        return self._compute_logits(images, self.batch_size)

    def compute_margins(self, images: Tensor, targets: Tensor) -> Tensor:
        """Return the logit margins [n] of the classes `targets` [n] on `images` [n, 3, h, w]."""
        return compute_logit_margin(self.compute_logits(images), targets)

    @torch.enable_grad()
    def compute_saliency(self, images: Tensor, targets: Tensor) -> Tensor:
        """Return the norm [n, h, w] of each margin's gradient at each pixel, or zeros if the model has no gradient."""
        gradients = []
        size = self.gradient_batch_size
        for batch, batch_targets in zip(images.split(size), targets.split(size), strict=True):
            inputs = batch.detach().requires_grad_()
            try:
                margins = compute_logit_margin(self._compute_logits(inputs, size), batch_targets)
                gradients += torch.autograd.grad(margins.sum(), inputs)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # the model computes outside torch, or has a layer with no derivative
                return torch.zeros_like(images[:, 0])
        return torch.cat(gradients).square().sum(1).sqrt()

    def _compute_logits(self, images: Tensor, batch_size: int) -> Tensor:
        def run_network(batch: Tensor) -> Tensor:
            return self.network(batch.contiguous(memory_format=torch.channels_last))

        return run_in_batches(run_network, images, batch_size).float()
