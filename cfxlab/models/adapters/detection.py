"""Detect the input format, the class scores and the final activation of a network by running it on probe images."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from cfxlab.errors import UserError, require, summarize_error
from cfxlab.models.adapters.activation import detect_activation
from cfxlab.models.adapters.adapter import ActivationRecorder, Adapter, is_close
from cfxlab.models.adapters.output_format import OutputPath, find_score_paths, find_tensors, is_distribution


@torch.no_grad()
def detect_adapter(
    network: nn.Module,
    images: Tensor,
    normalize: Callable[[Tensor], Tensor],
    *,
    output: str | int | None = None,
    class_count: int | None = None,
    color_mode: str = "rgb",
    multi_label: bool | None = None,
    probabilities: bool | None = None,
) -> Adapter:
    """Detect the calling convention of `network`, and verify it against the network's output.

    Args:
        network: The user's network, in eval mode.
        images: At least two different images [n, 3, h, w] in [0, 1].
        normalize: The normalization, for one or three channels.
        output: The user's selection among several outputs.
        class_count: The number of classes, if known. It distinguishes logits from an embedding.
        color_mode: See `Adapter`.
        multi_label: Whether each score is an independent binary label, if the user stated that.
        probabilities: Whether the scores are probabilities, if the user stated that.

    Returns:
        The adapter.
    """
    adapter, batch_output, recorder = _detect_input_format(network, images, normalize, color_mode)
    adapter = replace(adapter, output_path=_select_output_path(batch_output, len(images), output, class_count))
    scores = adapter.select_scores(batch_output)
    single_output = network(adapter.prepare_inputs(images[:1], normalize))
    if scores.ndim != 2 or adapter.select_scores(single_output).ndim != 2:  # [n, classes, 1, 1], or squeezed at n = 1
        adapter = replace(adapter, score_count=scores.numel() // len(images))
    scores = adapter.select_scores(batch_output)
    require(scores.isfinite().all(), "The model gives NaN or infinity on the probe images. Check its weights.")
    require(
        is_close(adapter.select_scores(single_output), scores[:1]),
        "The model's output for an image changes from call to call, or with the other images in its batch. Check for "
        "dropout or batch statistics that stay active in eval mode.",
    )

    inputs = adapter.prepare_inputs(images, normalize)
    output_count = scores.shape[1]
    activation = None  # this includes a log-softmax, whose values are valid logits
    if probabilities is not False:
        activation = detect_activation(adapter, network, inputs, probabilities=probabilities, multi_label=multi_label)
    is_observable = activation is not None and activation == recorder.name and recorder.has_output(scores)
    hint = "Leave model.multi_label unset." if output_count > 1 else "Over one output it is always 1: remove it."
    require(
        activation != "softmax" or (output_count > 1 and not multi_label),
        f"The model ends in a softmax, so its scores are not independent binary labels. {hint}",
    )
    if multi_label is None:
        multi_label = activation == "sigmoid" or (not activation and _declares_multi_label(network))
    adapter = replace(
        adapter,
        activation=activation,
        activation_observable=is_observable,
        output_count=output_count,
        multi_label=multi_label or output_count == 1,
    )
    if is_observable and activation == "softmax":
        require(
            is_close(adapter.compute_logits(network, inputs).softmax(1), scores),
            "The model's final softmax could not be inverted. Make the model return logits.",
        )
    return replace(adapter, label=0) if output_count == 1 else adapter


def _detect_input_format(
    network: nn.Module, images: Tensor, normalize: Callable[[Tensor], Tensor], color_mode: str
) -> tuple[Adapter, Any, ActivationRecorder]:
    """Return the first adapter whose input `network` accepts, with the output and the recorder of that call."""
    images = images.contiguous(memory_format=torch.channels_last)
    color_adapter = Adapter(color_mode=color_mode, contiguous=True)
    grayscale_adapter = Adapter(grayscale=True, contiguous=True)
    candidates = [
        Adapter(color_mode=color_mode),
        color_adapter,
        grayscale_adapter,
        replace(color_adapter, channels_last=True),
        replace(grayscale_adapter, channels_last=True),
    ]
    errors: dict[Adapter, Exception] = {}
    for adapter in candidates:
        try:
            with ActivationRecorder() as recorder:
                return adapter, network(adapter.prepare_inputs(images, normalize)), recorder
        except Exception as error:  # user code can raise any exception
            errors[adapter] = error
    first_conv = next((layer for layer in network.modules() if isinstance(layer, nn.Conv2d)), None)
    channel_count = first_conv.in_channels if first_conv else 3
    require(
        channel_count in (1, 3),
        f"The model takes {channel_count} channels, but cfxlab loads images as grayscale or RGB.",
    )
    cause = errors[grayscale_adapter if channel_count == 1 else color_adapter]
    if isinstance(cause, RuntimeError | AssertionError | ValueError):
        hint = "If it takes another size, set model.preprocess.size."
    else:
        hint = "It must take one batch of images, [n, channels, height, width], and no other argument."
    height, width = images.shape[2:]
    raise UserError(f"The model fails on {height}×{width} images ({summarize_error(cause)}). {hint}") from cause


def _select_output_path(
    output: Any, batch_size: int, requested_output: str | int | None, class_count: int | None
) -> OutputPath:
    """Return the path of the tensor in `output` that holds the class scores of `batch_size` images."""

    def has_score_shape(tensor: Tensor) -> bool:
        return tensor.shape[:1] == (batch_size,) and sum(length > 1 for length in tensor.shape[1:]) <= 1

    tensors = find_tensors(output)
    scores = {
        path: tensor.reshape(batch_size, -1)
        for path, tensor in tensors.items()
        if tensor.is_floating_point() and has_score_shape(tensor)
    }
    paths_by_name = {".".join(map(str, path)): path for path in scores}
    names = ", ".join(paths_by_name)
    shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors.values()) or f"a {type(output).__name__}"
    require(scores, f"The model must give a score for each class, but for {batch_size} images it gives {shapes}.")
    if requested_output is not None:
        hint = f"Choose one of {names}." if any(paths_by_name) else "It has a single output, so leave the key unset."
        require(
            str(requested_output) in paths_by_name,
            f"model.output: the model returns no class scores named {requested_output}. {hint}",
        )
        return paths_by_name[str(requested_output)]
    paths = find_score_paths(output, has_score_shape)
    paths = [path for path in paths if scores[path].shape[1] == class_count] or paths
    # Logits and their softmax are equivalent, so either may be selected.
    first, *others = (scores[path] if is_distribution(scores[path]) else scores[path].softmax(1) for path in paths)
    require(
        all(is_close(distribution, first) and distribution.shape[1] > 1 for distribution in others),
        f"The model has several outputs that could be its class scores. Set model.output to one of {names}.",
    )
    return paths[0]


def _declares_multi_label(network: nn.Module) -> bool:
    """Return whether a config of the transformers library marks `network` as multi-label."""
    configs = (getattr(layer, "config", None) for layer in network.modules())
    return any(getattr(config, "problem_type", None) == "multi_label_classification" for config in configs)
