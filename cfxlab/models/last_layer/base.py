"""The interface of a classifier's last layer, and the numerical check that it determines the logits."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional as F

from cfxlab.models.classifier import Classifier
from cfxlab.models.fingerprint import create_probe_images

PROBE_IMAGE_COUNT = 4
FLOAT32_TOLERANCE = 1e-3  # of the largest logit


class LastLayer(ABC):
    """The linear layer whose outputs determine a classifier's logits.

    Attributes:
        classifier: The classifier that contains it.
        weight: A float32 copy of its weight [outputs, d], on the classifier's device.
        bias: A copy of its bias [outputs], or zeros if it has none.
        has_bias: Whether `bias` can be set. Otherwise the methods ignore it, and its gradient is 0.
        is_trainable: Whether training may change it. This is False if it belongs to a frozen base.
    """

    tolerance = FLOAT32_TOLERANCE

    def __init__(
        self, classifier: Classifier, weight: Tensor, bias: Tensor | None, *, has_bias: bool, is_trainable: bool
    ) -> None:
        self.classifier = classifier
        self.weight = weight.detach().to(classifier.device, torch.float32).clone(memory_format=torch.contiguous_format)
        self.bias = self.weight.new_zeros(len(weight)) if bias is None else bias.detach().to(self.weight).clone()
        self.has_bias = has_bias
        self.is_trainable = is_trainable
        self._scale = 1.0  # the inverse of a temperature that follows the layer
        self._is_normalized = False  # whether a log-softmax follows it

    @abstractmethod
    def compute_features(self, images: Tensor) -> Tensor:
        """Return the layer's float32 inputs [n, d], without gradients, for `images` [n, 3, h, w] in [0, 1].

        Inputs at several positions, whose outputs the network averages, are averaged.
        """

    @abstractmethod
    def with_weights(self, weight: Tensor, bias: Tensor) -> Classifier:
        """Return an unprepared copy of the classifier whose last layer has `weight` [outputs, d] and `bias`."""

    def compute_logits(self, features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Return the logits [n, classes] of `with_weights(weight, bias)` for `features` [n, d], differentiably."""
        logits = self._scale * F.linear(features, weight, bias * self.has_bias)
        logits = logits.log_softmax(1) if self._is_normalized else logits
        return self.classifier.adapter.select_label(logits) if self.classifier.adapter else logits

    @torch.no_grad()
    def calibrate(self) -> bool:
        """Detect a temperature or a log-softmax after the layer. Return whether `compute_logits` is then exact.

        The check uses the layer's own weights, and random ones that give logits too small to saturate an activation.
        """
        classifier = self.classifier
        images = create_probe_images(classifier.preprocess.size, PROBE_IMAGE_COUNT).to(classifier.device)
        features = self.compute_features(images)
        generator = torch.Generator().manual_seed(0)
        weight = torch.randn(self.weight.shape, generator=generator).to(features) / features.norm(dim=1).max().clamp(1)
        bias = torch.randn(self.bias.shape, generator=generator).to(features) / 2
        expected = self.with_weights(weight, bias)(images)
        unscaled = self.compute_logits(features, weight, bias)
        if unscaled.shape != expected.shape:
            return False
        centered = unscaled - unscaled.mean(1, keepdim=True)
        scale = float((centered * expected).sum() / centered.square().sum())
        self._scale = 1.0 if abs(scale - 1) <= self.tolerance else scale
        self._is_normalized = not self._is_close(self.compute_logits(features, weight, bias), expected)
        if not self._is_close(self.compute_logits(features, weight, bias), expected):
            return False
        actual = self.compute_logits(features, self.weight, self.bias)
        expected = classifier(images)
        if classifier.adapter and classifier.adapter.activation and not classifier.adapter.activation_observable:
            # The logarithm of a saturated probability is inexact.
            return bool(((actual.softmax(1) - expected.softmax(1)).abs() <= self.tolerance).all())
        return self._is_close(actual, expected)

    def _is_close(self, actual: Tensor, expected: Tensor) -> bool:
        return bool((actual - expected).abs().max() <= self.tolerance * expected.abs().max())


def average_positions(values: Tensor, image_count: int, channel_dim: int) -> Tensor:
    """Return the mean [image_count, channels] of `values` over all dimensions but the batch and `channel_dim`."""
    return values.movedim(channel_dim, -1).reshape(image_count, -1, values.shape[channel_dim]).float().mean(1)
