"""The loss of a repair, for all weights and for the last layer alone."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cfxlab.utils.transfer import upload

REPLAY_STRIDE = 4  # one image of so many in a batch gives a replay image
MIN_TARGET_WEIGHT = 0.25  # of the cross-entropy, which is otherwise weighted by the fraction of classes with images


class RepairLoss:
    """Cross-entropy, plus counterfactual logit pairing (Garg et al., 2019) between the two versions of each image.

    Pairing also counters a cue that cannot be removed well, such as blur, through its effect on other classes.

    Cross-entropy would suppress a class that has no images. If there is one, it applies only to the cues' classes. All
    other images keep the logits that the original model gives them without the cue, and so do replay images, which
    stand in for the absent classes.

    Args:
        pairing_weight: The weight of the pairing term.
        class_count: The number of the model's classes.
        absent_classes: Those without training images.
        targets: The cues' classes.
        device: The device of the logits.
    """

    def __init__(
        self,
        pairing_weight: float,
        class_count: int,
        absent_classes: Sequence[int],
        targets: Sequence[int],
        device: torch.device,
    ) -> None:
        self.pairing_weight = pairing_weight
        self.needs_original = bool(absent_classes)
        self.present_fraction = 1 - len(absent_classes) / class_count
        self._is_absent = upload(np.isin(np.arange(class_count), absent_classes), device)
        self._is_target = upload(np.isin(np.arange(class_count), targets), device)

    def append_replay(self, images: Tensor, step: int) -> Tensor:
        """Return `images` [2n, 3, h, w], followed by replay images if the loss needs them.

        These are blends of two images, with the channels permuted. `step` selects the permutation and the blend.
        """
        if not self.needs_original:
            return images
        rng = np.random.default_rng(step)
        sources = images[::REPLAY_STRIDE]
        mixing = np.eye(3, dtype=np.float32)[rng.permuted(np.tile(np.arange(3), (len(sources), 1)), axis=1)]
        recolored = torch.einsum("noc,nchw->nohw", upload(mixing, images.device), sources)
        weights = upload(rng.beta(0.3, 0.3, (len(sources), 1, 1, 1)).astype(np.float32), images.device)
        return torch.cat([images, recolored.lerp(recolored.roll(1, 0), weights)])

    def __call__(
        self, logits: Tensor, labels: Tensor, original_logits: Tensor | None, *, pairing_factor: float = 1
    ) -> Tensor:
        """Return the mean loss.

        Args:
            logits: [2n + m, classes] of n pairs, each without the cue and then with it, and of m replay images.
            labels: [2n] the classes of the pairs' images.
            original_logits: The original model's `logits`, if `needs_original`.
            pairing_factor: Multiplies `pairing_weight`.
        """
        pair_logits = logits[: len(labels)]
        loss = pairing_factor * self.pairing_weight * compute_logit_distance(pair_logits[1::2], pair_logits[::2]).mean()
        if original_logits is None:
            return loss + F.cross_entropy(pair_logits, labels)

        is_target = self._is_target[labels]
        cue_free_logits = original_logits[: len(labels) : 2].repeat_interleave(2, 0)
        anchored_logits = pair_logits.where(~self._is_absent, cue_free_logits)
        absent_logits = pair_logits.where(self._is_absent, cue_free_logits)
        # At full weight among many absent classes, it would make the cue's class take their images.
        target_losses = max(MIN_TARGET_WEIGHT, self.present_fraction) * F.cross_entropy(
            anchored_logits, labels, reduction="none"
        )
        target_losses = target_losses + (absent_logits - cue_free_logits).square().mean(1)
        loss = loss + target_losses.where(is_target, (pair_logits - cue_free_logits).var(1)).mean()
        return loss + (logits - original_logits)[len(labels) :].var(1).mean()


def compute_logit_distance(first: Tensor, second: Tensor) -> Tensor:
    """Return the weighted variance [n] of the differences between two sets of logits [n, classes].

    It is a variance because softmax ignores a constant offset. The weights favor the probable classes.
    """
    differences = first - second
    weights = (first.detach().softmax(1) + second.detach().softmax(1)) / 4 + 0.5 / first.shape[1]
    return (weights * (differences - (weights * differences).sum(1, keepdim=True)).square()).sum(1)
