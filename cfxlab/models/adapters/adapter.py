"""The adapter between a user's network and the methods, which expect RGB images as input and logits as output."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from cfxlab.models.adapters.output_format import OutputPath, invert_sigmoid, invert_softmax, select_output

LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # of the grayscale conversion in Pillow and torchvision
RELATIVE_TOLERANCE = 2e-3  # of the largest absolute value
ABSOLUTE_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Adapter:
    """The calling convention of a network. The defaults describe a network from RGB images to a tensor of logits.

    Attributes:
        grayscale: Whether the network takes one channel.
        color_mode: The content of three input channels: "rgb", "bgr", or "grey" for three equal channels.
        channels_last: Whether the network takes images as [n, h, w, channels].
        contiguous: Whether the network fails on the channels-last memory format, as `x.view` does.
        output_path: The location of the class scores in the network's output.
        score_count: The number of scores per image, if they must be reshaped to [n, classes].
        activation: "softmax" or "sigmoid", if the scores are probabilities.
        activation_observable: Whether the call of that activation can be intercepted to obtain its input.
        output_count: The number of scores per image.
        multi_label: Whether each score is an independent binary label. This includes a network with one output.
        label: The index of the score that is exposed as two classes, absent and present. None exposes all scores.
    """

    grayscale: bool = False
    color_mode: str = "rgb"
    channels_last: bool = False
    contiguous: bool = False
    output_path: OutputPath = ()
    score_count: int | None = None
    activation: str | None = None
    activation_observable: bool = False
    output_count: int = 0
    multi_label: bool = False
    label: int | None = None

    def prepare_inputs(self, images: Tensor, normalize: Callable[[Tensor], Tensor]) -> Tensor:
        """Convert `images` [n, 3, h, w] in [0, 1] to the network's input."""
        if self.grayscale or self.color_mode == "grey":
            red, green, blue = LUMA_WEIGHTS
            images = red * images[:, 0:1] + green * images[:, 1:2] + blue * images[:, 2:3]
            images = images if self.grayscale else images.expand(-1, 3, -1, -1)
        images = normalize(images).flip(1) if self.color_mode == "bgr" else normalize(images)
        images = images.permute(0, 2, 3, 1) if self.channels_last else images
        return images.contiguous() if self.contiguous else images

    def select_scores(self, output: Any) -> Tensor:
        """Return the class scores [n, classes] in the network's `output`, without inverting any activation."""
        scores = select_output(output, self.output_path)
        if isinstance(scores, tuple):  # in training mode, Inception appends the logits of its auxiliary heads
            scores = scores[0]
        return scores.reshape(-1, self.score_count) if self.score_count else scores

    def compute_logits(self, network: nn.Module, inputs: Tensor) -> Tensor:
        """Run `network` on `inputs`, and return logits [n, classes] whose softmax equals its probabilities."""
        return self.select_label(self._compute_pre_activation(network, inputs))

    def select_label(self, logits: Tensor) -> Tensor:
        """Return the two-class logits of `label` from `logits` [n, outputs], or all `logits` if it is None."""
        if self.label is None:
            return logits
        return F.pad(logits[:, self.label : self.label + 1], (1, 0))  # softmax([0, z]) is [1 - sigmoid(z), sigmoid(z)]

    def _compute_scores(self, network: nn.Module, inputs: Tensor) -> Tensor:
        with _ViewAsReshape() if self.contiguous else nullcontext():
            return self.select_scores(network(inputs))

    def _compute_pre_activation(self, network: nn.Module, inputs: Tensor) -> Tensor:
        if self.activation is None:
            return self._compute_scores(network, inputs)
        # The activation's input is exact, whereas the logarithm of a very small probability is not.
        with ActivationRecorder() as recorder:
            probabilities = self._compute_scores(network, inputs)
        # A tracer hides the activation, and a network that splits its batch exposes only the last part.
        is_recorded = self.activation_observable and recorder.name == self.activation
        if is_recorded and recorder.input.numel() == probabilities.numel():
            return recorder.input.reshape(probabilities.shape).to(probabilities)
        return invert_sigmoid(probabilities) if self.activation == "sigmoid" else invert_softmax(probabilities)


class ActivationRecorder(TorchFunctionMode):
    """A context that counts softmax, sigmoid and linear calls, and records the name, input and output of the last."""

    input: Tensor
    output: Tensor
    name: str | None = None
    call_count: int = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function_name = getattr(func, "__name__", "").partition(".")[0]  # an exported program calls `sigmoid.default`
        name = function_name.removeprefix("special_").strip("_").replace("expit", "sigmoid")
        if name not in ("softmax", "sigmoid", "linear") or not args or not isinstance(args[0], Tensor):
            return func(*args, **(kwargs or {}))
        self.name = name
        self.call_count += 1
        self.input = args[0].clone() if function_name.endswith("_") else args[0]
        self.output = func(*args, **(kwargs or {}))
        return self.output

    def has_output(self, scores: Tensor) -> bool:
        """Return whether `scores` equal the output of the recorded call."""
        return bool(self.name) and torch.equal(self.output.flatten().to(scores), scores.flatten())


class _ViewAsReshape(TorchFunctionMode):
    """A context in which `x.view` accepts any memory format. After training, weights and maps are channels last."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            func = Tensor.reshape
        return func(*args, **(kwargs or {}))


def is_close(actual: Tensor, expected: Tensor) -> bool:
    """Return whether two tensors differ by no more than reordered float32 arithmetic explains."""
    if actual.shape != expected.shape:
        return False
    return bool((actual - expected).abs().max() <= RELATIVE_TOLERANCE * expected.abs().max() + ABSOLUTE_TOLERANCE)
