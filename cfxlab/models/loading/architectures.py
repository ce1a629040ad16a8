"""Build timm and torchvision classifiers by name, with the arguments that a checkpoint's shapes imply."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from cfxlab.data.images.preprocess import Preprocess, create_timm_preprocess
from cfxlab.errors import UserError, format_suggestion, require, summarize_error
from cfxlab.models.loading.checkpoints import Weights
from cfxlab.models.loading.loaded_model import IMAGENET_RESIZE
from cfxlab.utils.console import log_message

IMAGENET_CLASS_COUNT = 1000
# These have auxiliary heads for training, and rescale their input if they were built with ImageNet weights.
INCEPTION_NAMES = ("torchvision/inception_v3", "torchvision/googlenet")
POSITION_EMBEDDING_KEYS = ("pos_embed", "encoder.pos_embedding")  # in timm and in torchvision


def build_network(name: str, *, pretrained: bool, arguments: Mapping[str, Any]) -> tuple[nn.Module, Preprocess]:
    """Build a network by name.

    Args:
        name: A timm name or `torchvision/NAME`.
        pretrained: Whether to load the ImageNet weights.
        arguments: Constructor arguments.

    Returns:
        The network, and the preprocessing of its ImageNet weights.
    """
    import torchvision

    library, _, model_name = name.partition("/")
    if library == "torchvision":
        available_names = torchvision.models.list_models(torchvision.models)
        require(
            model_name in available_names,
            f"torchvision has no classifier {model_name!r}.{format_suggestion(model_name, available_names)}",
        )
    else:
        import timm

        name = name.removeprefix("timm/")
        require(timm.is_model(name), f"timm has no model {name!r}.{format_suggestion(name, timm.list_models())}")
    try:
        with torch.random.fork_rng(devices=[]):
            if library != "torchvision":
                network = timm.create_model(name, pretrained=pretrained, **arguments)
                return network, get_default_preprocess(network)
            weights = torchvision.models.get_model_weights(model_name)["DEFAULT"]
            arguments = {"init_weights": False, **arguments} if name in INCEPTION_NAMES else arguments
            network = torchvision.models.get_model(model_name, weights=weights if pretrained else None, **arguments)
    except Exception as error:
        is_download_error = pretrained and not isinstance(error, TypeError)
        hint = "Check the connection, or set model.checkpoint." if is_download_error else "Check model.arguments."
        raise UserError(f"Could not get {name} ({summarize_error(error)}). {hint}") from error
    preset = weights.transforms()
    side = arguments.get("image_size", preset.crop_size[0])
    resize = preset.resize_size[0] * side // preset.crop_size[0]
    return network, Preprocess((side, side), resize, preset.interpolation.value, mean=preset.mean, std=preset.std)


def get_imagenet_classes() -> list[str]:
    """Return the names of ImageNet's 1,000 classes."""
    import torchvision

    return list(torchvision.models.ResNet18_Weights.DEFAULT.meta["categories"])


def get_default_preprocess(network: nn.Module) -> Preprocess:
    """Return the preprocessing in a timm model's config, or ImageNet's standard preprocessing for other modules."""
    if not getattr(network, "pretrained_cfg", None):
        return Preprocess(resize=IMAGENET_RESIZE)
    from timm.data import resolve_model_data_config

    config = resolve_model_data_config(network)
    # The config keeps the size of the published weights, even in a transformer that was built for another size.
    size = getattr(getattr(network, "patch_embed", None), "img_size", None) or config["input_size"][1:]
    return create_timm_preprocess(config | {"input_size": (3, *Preprocess(size).size)})


def get_size_arguments(network: nn.Module, size: Sequence[int] | None) -> dict[str, Any]:
    """Return the constructor argument with which a timm transformer that accepts only one size accepts `size`."""
    embedding: Any = getattr(network, "patch_embed", None)
    is_fixed = getattr(embedding, "strict_img_size", False) and embedding.img_size
    return {"img_size": size} if size and is_fixed and tuple(embedding.img_size) != tuple(size) else {}


def infer_arguments(name: str, network: nn.Module, weights: Weights, size: Sequence[int] | None) -> dict[str, Any]:
    """Infer the constructor arguments in which a checkpoint's network differs from `network`.

    Args:
        name: The architecture's timm name or `torchvision/NAME`.
        network: The architecture, as built so far.
        weights: The checkpoint's weights.
        size: The input's height and width, if they are stated.
    """
    state = network.state_dict()
    is_timm = not name.startswith("torchvision/")
    matrix_keys = [key for key, value in state.items() if value.ndim > 1 and key.endswith("weight")]
    first_key = matrix_keys[0]
    last_key = matrix_keys[-1]
    arguments: dict[str, Any] = {}
    if _differs_only_in_dim(0, last_key, state, weights):
        arguments["num_classes"] = len(weights[last_key])
    if is_timm and _differs_only_in_dim(1, first_key, state, weights):
        arguments["in_chans"] = weights[first_key].shape[1]
    if is_timm and "fc_norm.weight" in weights and "norm.weight" in state and "norm.weight" not in weights:
        arguments["global_pool"] = "avg"
    for key in POSITION_EMBEDDING_KEYS:
        if _differs_only_in_dim(1, key, state, weights):
            patch_size = state[first_key].shape[-1]
            token_count = state[key].shape[1]
            extra_token_count = token_count - math.isqrt(token_count) ** 2  # class and register tokens
            patch_count = weights[key].shape[1] - extra_token_count
            if is_timm and size and patch_count == math.prod(side // patch_size for side in size):
                arguments["img_size"] = size
            elif patch_count > 0 and math.isqrt(patch_count) ** 2 == patch_count:
                arguments["img_size" if is_timm else "image_size"] = patch_size * math.isqrt(patch_count)
    if name in INCEPTION_NAMES:
        arguments["aux_logits"] = any(_is_in_auxiliary_head(key) for key in weights)
    return arguments | get_size_arguments(network, size)


def reshape_replaced_layers(network: nn.Module, weights: Weights) -> None:
    """Match common manual changes in `weights`: the first layer's input channels, and an auxiliary head's classes."""
    state = network.state_dict()
    first_conv = next((layer for layer in network.modules() if isinstance(layer, nn.Conv2d)), None)
    for name, layer in network.named_modules():
        key = f"{name}.weight"
        is_auxiliary = _is_in_auxiliary_head(name)
        if isinstance(layer, nn.Conv2d) and layer is first_conv and _differs_only_in_dim(1, key, state, weights):
            layer.in_channels = weights[key].shape[1]
            layer.weight = nn.Parameter(torch.zeros(weights[key].shape))
        elif isinstance(layer, nn.Linear) and is_auxiliary and _differs_only_in_dim(0, key, state, weights):
            layer.out_features = len(weights[key])
            layer.weight = nn.Parameter(torch.zeros(weights[key].shape))
            layer.bias = nn.Parameter(torch.zeros(layer.out_features))


def replace_head(network: nn.Module, weights: Weights) -> bool:
    """Rebuild the head if `weights` has another single linear layer in its position, and return whether it did.

    The head is the last linear layer or an `nn.Sequential` around it. The new layer may follow one without weights.
    """
    name = next((name for name, layer in reversed([*network.named_modules()]) if isinstance(layer, nn.Linear)), "")
    shapes = {key: value.shape for key, value in network.state_dict().items()}
    while name and isinstance(head := network.get_submodule(name), nn.Linear | nn.Sequential):
        actual = {key: value.shape for key, value in weights.items() if key.startswith(f"{name}.")}
        if actual == {key: shape for key, shape in shapes.items() if key.startswith(f"{name}.")}:
            return False
        feature_count = next(layer.in_features for layer in head.modules() if isinstance(layer, nn.Linear))
        for depth, prefix in enumerate((name, f"{name}.0", f"{name}.1")):
            shape = actual.get(f"{prefix}.weight", torch.Size())
            if shape[1:] == (feature_count,) and actual.keys() <= {f"{prefix}.weight", f"{prefix}.bias"}:
                linear = nn.utils.skip_init(nn.Linear, feature_count, shape[0], f"{prefix}.bias" in actual)
                filler = next((layer for layer in head.modules() if isinstance(layer, nn.Flatten)), nn.Identity())
                network.set_submodule(name, nn.Sequential(*[filler, linear][-depth:]) if depth else linear)
                if depth == 2 and f"{prefix}.weight" not in shapes:
                    log_message(f"{name}.0 has no weights and is read as dropout. If it isn't, give model.network.")
                return True
        name = name.rpartition(".")[0]
    return False


def _is_in_auxiliary_head(name: str) -> bool:
    return name.startswith(("AuxLogits.", "aux1.", "aux2."))


def _differs_only_in_dim(dim: int, key: str, expected: Weights, actual: Weights) -> bool:
    """Return whether both have the tensor `key`, with shapes that differ in dimension `dim` and in no other."""
    if key not in expected or key not in actual or expected[key].ndim != actual[key].ndim:
        return False
    return [axis for axis, length in enumerate(expected[key].shape) if length != actual[key].shape[axis]] == [dim]
