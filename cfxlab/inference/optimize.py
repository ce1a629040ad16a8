"""Find the fastest form of a classifier that approximates its logits."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor, nn

from cfxlab.models.classifier import Classifier
from cfxlab.models.graph.tracing import TracedClassifier, optimize_for_inference
from cfxlab.utils.devices import can_use_onednn, has_bfloat16, use_half_precision, use_strict_float32

Network = Callable[[Tensor], Tensor]
LOGIT_TOLERANCE = 1e-4  # as a fraction of the range of the logits
HALF_LOGIT_TOLERANCE = 0.05


@torch.no_grad()
def optimize_classifier(classifier: Classifier, images: Tensor, *, half: bool = True) -> Network:
    """Return the classifier with batch norm folded in.

    Args:
        classifier: The prepared classifier. It is returned if no faster form is accurate enough.
        images: [n, 3, h, w] inputs on which each form is compared with the classifier.
        half: Whether to use bfloat16 if the device supports it. Otherwise the result differs only by float32 rounding.
    """
    tolerance = HALF_LOGIT_TOLERANCE if half else LOGIT_TOLERANCE
    dtype = torch.bfloat16 if half and has_bfloat16(classifier.device.type) else torch.float32

    def create_folded_network() -> Network:
        traced = TracedClassifier(classifier)
        network = optimize_for_inference(traced.extract_subgraph(traced.nodes[0], traced.result)).to(dtype)
        if can_use_onednn(classifier.device.type):
            _pack_convolutions(network)
        return lambda images: network(images.to(dtype))

    def create_autocast_network() -> Network:
        return use_half_precision(classifier.device, half)(classifier)

    with use_strict_float32():
        expected = classifier(images).log_softmax(1)
        for create_network in (create_folded_network, create_autocast_network):
            with suppress(Exception):  # a user's model can fail in any way when it is traced or run in bfloat16
                network = create_network()
                error = network(images).float().log_softmax(1) - expected
                if error.abs().max() <= tolerance * (expected.max() - expected.min()):
                    return network
    return classifier


class _PackedConvolution(nn.Module):
    """A convolution whose weight is reordered for oneDNN once. `nn.Conv2d` reorders it in every call."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        self.layer = layer
        self.geometry = layer.padding, layer.stride, layer.dilation, layer.groups
        self.packed_weight: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad:  # the private operator has no gradient
            return self.layer(x)
        onednn = torch.ops.mkldnn
        if self.packed_weight is None:  # the best layout depends on the input size
            self.packed_weight = onednn._reorder_convolution_weight(self.layer.weight, *self.geometry, list(x.shape))
        return onednn._convolution_pointwise(x, self.packed_weight, self.layer.bias, *self.geometry, "none", [], "")


def _pack_convolutions(network: nn.Module) -> None:
    for name, layer in list(network.named_modules()):
        is_plain = type(layer) is nn.Conv2d and not (layer._forward_hooks or layer._forward_pre_hooks)
        if is_plain and layer.padding_mode == "zeros" and not isinstance(layer.padding, str):
            network.set_submodule(name, _PackedConvolution(layer))
