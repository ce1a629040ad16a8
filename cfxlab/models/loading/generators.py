"""Load StyleGAN2 weights in rosinality's or NVIDIA's key layout."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cfxlab.errors import UserError, require, require_number, summarize_error
from cfxlab.models.loading.ada_pickle import read_ada_pickle
from cfxlab.models.loading.checkpoints import (
    Weights,
    detect_file_format,
    extract_tensors,
    extract_weights,
    load_weights_strictly,
    read_checkpoint,
)
from cfxlab.models.networks.stylegan2 import StyleGAN2, StyleSpace
from cfxlab.utils.console import log_message
from cfxlab.utils.files import fetch_file

DEFAULT_LR_MULTIPLIER = 0.01  # the mapping network's weights are stored divided by the multiplier
MIN_LR_MULTIPLIER = 1e-9
MAX_LR_MULTIPLIER_RATIO = 20  # between the default and the estimate from the weights, above which a warning is logged
DEFAULT_CONV_CLAMP = 256  # in NVIDIA's generators
MAX_TAP_COUNT = 32
MAX_LEVEL_COUNT = 10  # 2048 px
MAX_LAYER_WIDTH = 4096


@torch.inference_mode(False)
def load_generator(path: str | Path, *, lr_multiplier: float | None = None) -> StyleGAN2:
    """Load a frozen StyleGAN2, a module from z to an image, from an NVIDIA pickle, a torch or a safetensors file.

    `lr_multiplier` is that of the mapping network. A pickle records it, and for other files the default is 0.01.
    """
    if lr_multiplier is not None:
        require_number("generator.lr_multiplier", lr_multiplier, MIN_LR_MULTIPLIER)
    path = fetch_file(path)
    if detect_file_format(path) == "pickle":
        content = read_ada_pickle(path)
        weights = extract_tensors(content, path)
    else:
        content = dict(read_checkpoint(path))
        weights = extract_tensors(content["g_ema"], path) if "g_ema" in content else extract_weights(content, path)
    weights = {re.sub(r"^(module|g_ema|G_ema)\.", "", key): value for key, value in weights.items()}
    is_nvidia = any(key.startswith(("synthesis.", "mapping.")) for key in weights)
    _require_supported_variant(content, weights, path)
    try:
        clamp = content.get("synthesis.b4.conv1.conv_clamp", DEFAULT_CONV_CLAMP) if is_nvidia else None
        state = _convert_nvidia_weights(weights) if is_nvidia else _convert_rosinality_weights(weights)
        _apply_lr_multiplier(state, lr_multiplier or content.get("mapping.fc0.bias_gain"))
        filters = {key.removesuffix(".filter"): state.pop(key) for key in list(state) if key.endswith(".filter")}
        generator = _build_generator(state, filters, clamp, path)
    except KeyError as error:
        raise UserError(f"{path} is not a complete StyleGAN2 generator: it lacks {error.args[0]}.") from error
    except (RuntimeError, IndexError, TypeError, ZeroDivisionError) as error:
        raise UserError(f"{path} has a StyleGAN2 weight of invalid shape: {summarize_error(error)}") from error
    load_weights_strictly(generator, state, path)
    return generator.eval().requires_grad_(False).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def load_stylegan2(checkpoint: str | Path, *, space: str, size: int | None, lr_multiplier: float | None) -> StyleSpace:
    """Load the generator for `generator=stylegan2`.

    Args:
        checkpoint: The path or URL of the weights.
        space: The latent space, "w" or "z".
        size: The side to which larger images are downsampled, or None to keep the generator's size.
        lr_multiplier: See `load_generator`.
    """
    require(space in ("w", "z"), f"generator.space must be w or z, but is {space!r}.")
    return StyleSpace(load_generator(checkpoint, lr_multiplier=lr_multiplier), space, size)


def _require_supported_variant(content: Mapping[str, Any], weights: Weights, path: Path) -> None:
    """Raise a `UserError` for the variants of NVIDIA's generator that `StyleGAN2` doesn't implement."""
    require(
        not any(key.startswith("mapping.embed") for key in weights),
        f"{path} is a conditional generator; those are not supported.",
    )
    require(not any(".skip." in key for key in weights), f"{path} has the resnet architecture; only skip is supported.")
    for key, value in content.items():
        if re.fullmatch(r"(mapping\.fc\d+|synthesis\.b\d+\.conv\d)\.activation", str(key)):
            require(value == "lrelu", f"{path} uses the activation {value!r}; only lrelu is supported.")


def _build_generator(state: Weights, filters: Weights, clamp: Any, path: Path) -> StyleGAN2:
    """Build a generator with the layer sizes of `state` and the resampling `filters`, without loading `state`."""
    dense_weights = [state[f"dense.{index}.weight"] for index in range(_count_layers(state, r"dense\.(\d+)\."))]
    sizes = [state["dense.0.weight"].shape[1], *map(len, dense_weights)]
    widths = [state[f"rgbs.{level}.weight"].shape[1] for level in range(_count_layers(state, r"rgbs\.(\d+)\."))]
    channel_count = len(state["rgbs.0.weight"])
    require(
        max(*sizes, *widths, channel_count) <= MAX_LAYER_WIDTH,
        f"{path} has layers wider than the limit of {MAX_LAYER_WIDTH}.",
    )
    with torch.random.fork_rng(devices=[]):
        generator = StyleGAN2(sizes, widths, channel_count, None if clamp is None else float(clamp))
    for name, taps in filters.items():
        is_valid = taps.shape in ((len(taps),), (len(taps), len(taps))) and 0 < len(taps) <= MAX_TAP_COUNT
        require(is_valid, f"{path} has a resampling filter that is not a square of up to {MAX_TAP_COUNT} taps.")
        generator.get_submodule(name).set_filter(taps)  # type: ignore[operator]
    return generator


def _apply_lr_multiplier(state: Weights, lr_multiplier: float | None) -> None:
    # The weights are initialized with a standard deviation of 1 / lr_multiplier, which training barely changes.
    weight_std = float(state["dense.0.weight"].square().sum(1).mean().sqrt())
    is_default_plausible = 1 / MAX_LR_MULTIPLIER_RATIO < weight_std * DEFAULT_LR_MULTIPLIER < MAX_LR_MULTIPLIER_RATIO
    if lr_multiplier is None and weight_std and not is_default_plausible:
        log_message(
            f"The generator's file doesn't record lr_multiplier, so the default {DEFAULT_LR_MULTIPLIER} is used, but "
            f"its weights suggest about {1 / weight_std:.1g}. If its images look wrong, set generator.lr_multiplier."
        )
    for key in state:
        if key.startswith("dense."):
            state[key] = state[key] * (lr_multiplier or DEFAULT_LR_MULTIPLIER)


def _count_layers(weights: Weights, pattern: str) -> int:
    """Return the number of distinct values of the first group of `pattern` in the keys of `weights`."""
    return len({match[1] for key in weights if (match := re.match(pattern, key))})


def _get_level_range(level_count: int) -> range:
    require(
        level_count <= MAX_LEVEL_COUNT,
        f"The generator has {level_count} resolutions; the limit is {MAX_LEVEL_COUNT}, or 2048 px.",
    )
    return range(max(level_count, 1))


def _apply_equalized_scale(weight: Tensor) -> Tensor:
    """Fold the scale of the equalized learning rate into `weight`."""
    return weight.float() / math.sqrt(weight[0].numel())


def _convert_mapping_layers(weights: Weights, layer_names: list[str]) -> Weights:
    state = {}
    for index, name in enumerate(layer_names):
        state[f"dense.{index}.weight"] = _apply_equalized_scale(weights[f"{name}.weight"])
        state[f"dense.{index}.bias"] = weights[f"{name}.bias"]
    return state


def _convert_modulated_conv(name: str, weights: Weights, affine_name: str, kernel: Tensor, bias: Tensor) -> Weights:
    return {
        f"{name}.affine.weight": _apply_equalized_scale(weights[f"{affine_name}.weight"]),
        f"{name}.affine.bias": weights[f"{affine_name}.bias"],
        f"{name}.weight": _apply_equalized_scale(kernel),
        f"{name}.bias": bias.flatten(),
    }


def _convert_nvidia_weights(weights: Weights) -> Weights:
    mapping_depth = max(1, _count_layers(weights, r"mapping\.fc(\d+)\."))
    state = _convert_mapping_layers(weights, [f"mapping.fc{index}" for index in range(mapping_depth)])
    state["constant"] = weights["synthesis.b4.const"]
    levels = _get_level_range(_count_layers(weights, r"synthesis\.b(\d+)\."))
    blocks = [f"synthesis.b{4 << level}" for level in levels]
    conv_names = [f"{block}.conv{index}" for block in blocks for index in (0, 1)][1:]
    rgb_names = [f"{block}.torgb" for block in blocks]
    for group, layer_names in (("convs", conv_names), ("rgbs", rgb_names)):
        for index, layer in enumerate(layer_names):
            kernel = weights[f"{layer}.weight"]
            bias = weights[f"{layer}.bias"]
            state |= _convert_modulated_conv(f"{group}.{index}", weights, f"{layer}.affine", kernel, bias)
    for index, layer in enumerate(conv_names):
        state[f"convs.{index}.noise"] = weights[f"{layer}.noise_const"] * weights[f"{layer}.noise_strength"]
    for group, filter_owners in (("convs", conv_names), ("rgbs", blocks)):
        for index, owner in enumerate(filter_owners):
            if (taps := weights.get(f"{owner}.resample_filter")) is not None:
                state[f"{group}.{index}.filter"] = taps
    return state


def _convert_rosinality_weights(weights: Weights) -> Weights:
    mapping_depth = max(1, _count_layers(weights, r"style\.(\d+)\."))
    state = _convert_mapping_layers(weights, [f"style.{index + 1}" for index in range(mapping_depth)])
    state["constant"] = weights["input.input"].squeeze(0)
    level_count = 1 + max(_count_layers(weights, r"to_rgbs\.(\d+)\."), _count_layers(weights, r"convs\.(\d+)\.") // 2)
    upsampling_count = len(_get_level_range(level_count)) - 1
    conv_names = ["conv1", *(f"convs.{index}" for index in range(2 * upsampling_count))]
    rgb_names = ["to_rgb1", *(f"to_rgbs.{index}" for index in range(upsampling_count))]
    for group, layer_names, bias_key in (("convs", conv_names, "activate.bias"), ("rgbs", rgb_names, "bias")):
        for index, layer in enumerate(layer_names):
            kernel = weights[f"{layer}.conv.weight"].squeeze(0)
            bias = weights[f"{layer}.{bias_key}"]
            state |= _convert_modulated_conv(f"{group}.{index}", weights, f"{layer}.conv.modulation", kernel, bias)
            if (taps := weights.get(f"{layer}.conv.blur.kernel", weights.get(f"{layer}.upsample.kernel"))) is not None:
                state[f"{group}.{index}.filter"] = taps / 4  # the stored kernel includes the upsampling gain
    for index, layer in enumerate(conv_names):
        side = 4 << (index + 1) // 2
        default_noise = torch.randn(1, 1, side, side, generator=torch.Generator().manual_seed(index))
        noise = weights.get(f"noises.noise_{index}", default_noise)  # older files store no noise
        state[f"convs.{index}.noise"] = noise[0, 0] * weights[f"{layer}.noise.weight"]
    return state
