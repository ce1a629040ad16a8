"""Access the layers of an untraceable model through forward hooks."""

from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cfxlab.models.classifier import Classifier
from cfxlab.models.copying import copy_module
from cfxlab.models.fingerprint import create_probe_images
from cfxlab.models.graph.layout import Layout, LayoutDetector


def get_first_tensor(output: Any) -> Any:
    """Return a layer's features. Transformer blocks often return them as the first element of a tuple."""
    return output[0] if isinstance(output, tuple | list) and output else output


@torch.no_grad()
def detect_layer_layouts(classifier: Classifier) -> dict[str, Layout | None]:
    """Return the output layout of each layer that runs exactly once, in order of completion."""
    detect_layout = LayoutDetector(classifier.preprocess.size)
    calls: list[tuple[str, Layout | None]] = []

    def record_call(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        calls.append((name, detect_layout(get_first_tensor(output))))

    with ExitStack() as hooks:
        for name, layer in classifier.network.named_modules():
            if name:
                hooks.enter_context(layer.register_forward_hook(partial(record_call, name)))
        classifier(create_probe_images(classifier.preprocess.size, 1).to(classifier.device))
    call_counts = Counter(name for name, _ in calls)
    return {name: layout for name, layout in calls if call_counts[name] == 1}


class _StopForward(Exception):
    """Aborts a forward pass. Its argument is the output of the last layer that ran."""


class HookedTrunk(nn.Module):
    """A copy of the classifier that stops after one layer.

    Args:
        classifier: The classifier to copy.
        layer: The name of the last layer to run.
        unused_layers: The names of later layers to remove, so that fitting them leaves cached features valid.
    """

    def __init__(self, classifier: Classifier, layer: str, unused_layers: list[str]) -> None:
        super().__init__()
        self.classifier = copy_module(classifier.strip_metadata())
        self.layer = layer
        for name in unused_layers:
            self.classifier.network.set_submodule(name, nn.Identity())

    def forward(self, images: Tensor) -> Tensor:
        """Return the layer's output for `images` [n, 3, h, w] in [0, 1]."""

        def stop_forward(layer: nn.Module, inputs: Any, output: Any) -> None:
            raise _StopForward(get_first_tensor(output))

        with self.classifier.network.get_submodule(self.layer).register_forward_hook(stop_forward):
            try:
                return self.classifier(images)
            except _StopForward as stop:
                return stop.args[0]


class HookedHead(nn.Module):
    """The classifier run on a blank image, with the output of one layer replaced.

    Args:
        classifier: The classifier, whose network is shared.
        layer: The name of the layer whose output is replaced.
        use_full_batch: Whether later layers depend on the input's batch size. Otherwise one blank image suffices.
    """

    blank: Tensor

    def __init__(self, classifier: Classifier, layer: str, use_full_batch: bool) -> None:
        super().__init__()
        self.classifier = classifier.strip_metadata()
        self.layer = layer
        self.use_full_batch = use_full_batch
        self.register_buffer("blank", torch.zeros(1, 3, *classifier.preprocess.size, device=classifier.device))

    def forward(self, features: Tensor) -> Tensor:
        """Return the logits [n, classes] with `features` as the layer's output."""

        def replace_output(layer: nn.Module, inputs: Any, output: Any) -> Any:
            return features.contiguous() if isinstance(output, Tensor) else (features.contiguous(), *output[1:])

        batch_size = len(features)  # `len` also stops a tracer before it enters the model
        with self.classifier.network.get_submodule(self.layer).register_forward_hook(replace_output):
            return self.classifier(self.blank.expand(batch_size if self.use_full_batch else 1, -1, -1, -1))
