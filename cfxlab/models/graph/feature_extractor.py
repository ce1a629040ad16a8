"""Expose a classifier's intermediate activations, for geometries and metrics."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cfxlab.errors import UserError, format_suggestion, require, summarize_error
from cfxlab.models.adapters.adapter import is_close
from cfxlab.models.classifier import Classifier, PreparedClassifier
from cfxlab.models.fingerprint import create_probe_images
from cfxlab.models.graph.hooks import detect_layer_layouts, get_first_tensor
from cfxlab.models.graph.tracing import TracedClassifier, optimize_for_inference
from cfxlab.models.networks.resampling import ResizeAndCrop
from cfxlab.utils.devices import use_strict_float32
from cfxlab.utils.transfer import select_columns


class Activations(NamedTuple):
    """A classifier's activations for a batch of images."""

    maps: list[Tensor]  # the feature map of each stage
    hidden: Tensor  # [n, d], the input of the last layer
    logits: Tensor  # [n, classes]


class FeatureExtractor[ClassifierT: Classifier = PreparedClassifier](nn.Module):
    """A frozen classifier that is differentiable with respect to its input images [n, 3, h, w] in [0, 1].

    Args:
        classifier: The classifier, after any fit of its last layer.
        layers: The layers whose outputs are the stages. By default, a stage is the last feature map of each size.
        any_size: Whether to skip the classifier's resize and crop.
    """

    classifier: ClassifierT

    @torch.inference_mode(False)
    def __init__(self, classifier: ClassifierT, layers: Sequence[str] | None = None, *, any_size: bool = False) -> None:
        super().__init__()
        classifier.adapt()
        vars(self)["classifier"] = classifier  # not a submodule: `body` already holds the weights that are used
        self.name = classifier.name
        self.classes = classifier.classes
        self.training_metrics = classifier.training_metrics
        self.layers = list(layers or ())
        layer_names = [name for name, _ in classifier.network.named_modules()]
        for name in self.layers:
            require(
                name in layer_names, f"layers: {self.name} has no layer {name!r}.{format_suggestion(name, layer_names)}"
            )
        self.resize_and_crop = nn.Identity() if any_size else ResizeAndCrop(classifier.preprocess)
        self.body = _create_traced_body(classifier, self.layers) or _HookedBody(classifier, self.layers)
        self.class_order: list[int] | None = None
        self.eval()

    def reorder_classes(self, class_order: list[int]) -> None:
        """Restrict the logits to the class indices in `class_order`, in that order."""
        self.class_order = class_order
        self.classes = [self.classes[index] for index in class_order]

    def forward(self, images: Tensor) -> Activations:
        """Return the activations for `images`."""
        return self.forward_cropped(self.resize_and_crop(images))

    def forward_cropped(self, crops: Tensor) -> Activations:
        """Return the activations for images that are already resized and cropped."""
        *maps, hidden, logits = self.body(crops)
        if self.class_order:
            logits = select_columns(logits, self.class_order)
        return Activations(maps, hidden.reshape(len(crops), -1).float(), logits.float())

    def compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        """Return the feature map of each stage."""
        maps = self(images).maps
        require(maps, f"{self.name} exposes no feature maps, so it can't measure distances between images.")
        return maps

    def compute_hidden_features(self, images: Tensor) -> Tensor:
        """Return the input [n, d] of the last layer."""
        return self(images).hidden

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return the logits [n, classes]."""
        return self(images).logits


@torch.no_grad()
def _create_traced_body(classifier: Classifier, layers: Sequence[str]) -> nn.Module | None:
    """Return an optimized copy from images to `[*maps, hidden, logits]`, or None if tracing changes the logits."""
    images = create_probe_images(classifier.preprocess.size).to(classifier.device)
    try:
        traced = TracedClassifier(classifier)
        nodes_by_grid = {layout.grid: node for node in traced.find_bottlenecks() if (layout := traced.layouts[node])}
        default_nodes = [node for grid, node in nodes_by_grid.items() if grid != classifier.preprocess.size]
        requested_nodes = [traced.find_output_node(name) for name in layers]
        stage_nodes = filter(None, requested_nodes) if layers else default_nodes
        linear_inputs = [
            node.all_input_nodes[0] for node in traced.nodes if isinstance(traced.get_layer(node), nn.Linear)
        ]
        output_nodes = [*stage_nodes, (linear_inputs or [traced.result])[-1], traced.result]
        body = optimize_for_inference(traced.extract_subgraph(traced.nodes[0], output_nodes))
        with use_strict_float32():
            logits_match = is_close(body(images)[-1].log_softmax(1), classifier(images).log_softmax(1))
    except Exception:  # usually caused by Python control flow on tensors
        return None
    return body if logits_match and all(requested_nodes) else None


class _HookedBody(nn.Module):
    """A module from images to `[*maps, hidden, logits]` for an untraceable classifier."""

    def __init__(self, classifier: Classifier, layers: Sequence[str]) -> None:
        super().__init__()
        self.classifier = classifier.strip_metadata()
        layouts = detect_layer_layouts(classifier)
        for name in layers:
            require(name in layouts, f"layers: {name!r} must run exactly once in {classifier.name}, and doesn't.")
        names_by_grid = {layout.grid: name for name, layout in layouts.items() if layout}
        default_layers = [name for grid, name in names_by_grid.items() if grid != classifier.preprocess.size]
        self.layers = list(layers or default_layers)
        linear_names = [name for name in layouts if isinstance(classifier.network.get_submodule(name), nn.Linear)]
        self.last_linear = linear_names[-1] if linear_names else None
        images = create_probe_images(classifier.preprocess.size, 1).to(classifier.device).requires_grad_()
        try:
            with torch.enable_grad():
                torch.autograd.grad(classifier(images).sum(), images)
        except RuntimeError as error:
            raise UserError(
                f"Latent methods need gradients, and {classifier.name} provides none ({summarize_error(error)}). "
                "Transplants (solver=transplant) need only its predictions."
            ) from error

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the feature map of each stage, the hidden features and the logits."""
        layer_inputs: dict[str, Tensor] = {}
        layer_outputs: dict[str, Tensor] = {}

        def record_call(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
            layer_inputs[name] = get_first_tensor(inputs)
            layer_outputs[name] = get_first_tensor(output)

        with ExitStack() as hooks:
            for name in filter(None, [*self.layers, self.last_linear]):
                layer = self.classifier.network.get_submodule(name)
                hooks.enter_context(layer.register_forward_hook(partial(record_call, name)))
            logits = self.classifier(images)
        hidden = layer_inputs[self.last_linear] if self.last_linear else logits
        return [*(layer_outputs[name] for name in self.layers), hidden, logits]
