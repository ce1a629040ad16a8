"""The last layer of a torch module."""

import copy
from contextlib import ExitStack
from typing import cast

import torch
from torch import Tensor, nn

from cfxlab.models.adapters.adapter import is_close
from cfxlab.models.classifier import Classifier
from cfxlab.models.fingerprint import create_probe_images
from cfxlab.models.last_layer.base import LastLayer, average_positions
from cfxlab.models.trainable import get_trainable_parameters

MIN_LOGIT_NORM = 1e-30


class ModuleLastLayer(LastLayer):
    """An `nn.Linear` or a 1×1 `nn.Conv2d`, given by its `name` in `classifier.network`."""

    def __init__(self, classifier: Classifier, name: str) -> None:
        self.name = name
        self.layer = classifier.network.get_submodule(name)
        weight = cast(Tensor, self.layer.weight)
        bias = cast(Tensor | None, self.layer.bias)
        trainable_ids = set(map(id, get_trainable_parameters(classifier).values()))
        is_trainable = all(id(tensor) in trainable_ids for tensor in (weight, bias) if tensor is not None)
        super().__init__(classifier, weight.flatten(1), bias, has_bias=bias is not None, is_trainable=is_trainable)

    @torch.no_grad()
    def compute_features(self, images: Tensor) -> Tensor:  # noqa: D102
        inputs: list[Tensor] = []
        with self.layer.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0].clone())):
            self.classifier(images)
        return average_positions(inputs[-1], len(images), 1 if isinstance(self.layer, nn.Conv2d) else -1)

    @torch.no_grad()
    def with_weights(self, weight: Tensor, bias: Tensor) -> Classifier:  # noqa: D102
        result = copy.deepcopy(self.classifier.with_spec())
        parameters = dict(result.network.get_submodule(self.name).named_parameters(recurse=False))
        parameters["weight"].copy_(weight.reshape(parameters["weight"].shape))
        if self.has_bias:
            parameters["bias"].copy_(bias)
        return result


@torch.no_grad()
def find_output_layer(classifier: Classifier, *, allow_convolution: bool = False) -> str | None:
    """Return the name in `classifier.network` of the layer that outputs the logits up to a temperature, or None.

    The layer is an `nn.Linear` or, with `allow_convolution`, a 1×1 `nn.Conv2d` whose output may be averaged.
    """
    images = create_probe_images(classifier.preprocess.size).to(classifier.device)
    layer_outputs: list[tuple[nn.Module, Tensor]] = []

    def record_output(layer: nn.Module, _inputs: object, output: Tensor) -> None:
        if isinstance(layer, nn.Linear):
            layer_outputs.append((layer, output.clone()))
        elif len(output) == len(images):
            layer_outputs.append((layer, average_positions(output, len(images), 1)))

    names = {layer: name for name, layer in classifier.network.named_modules()}
    with ExitStack() as hooks:
        for layer in names:
            is_pointwise = isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1) and layer.groups == 1
            if isinstance(layer, nn.Linear) or (allow_convolution and is_pointwise):
                hooks.enter_context(layer.register_forward_hook(record_output))
        logits = classifier.without_label()(images)
    for layer, output in reversed(layer_outputs):
        if output.numel() == logits.numel() and is_close(
            _standardize_logits(output.reshape(logits.shape)), _standardize_logits(logits)
        ):
            return names[layer]
    return None


def _standardize_logits(logits: Tensor) -> Tensor:
    centered = logits - logits.mean(1, keepdim=True) if logits.shape[1] > 1 else logits
    return centered / centered.norm().clamp_min(MIN_LOGIT_NORM)
