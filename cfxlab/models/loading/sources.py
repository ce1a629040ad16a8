"""Build a network from a name or an object, and load a checkpoint into it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from cfxlab.errors import UserError, require
from cfxlab.models.adapters.black_box import ExportedNetwork, FunctionNetwork, get_exported_module
from cfxlab.models.adapters.user_transform import UserTransform
from cfxlab.models.copying import copy_module
from cfxlab.models.loading.architectures import (
    IMAGENET_CLASS_COUNT,
    INCEPTION_NAMES,
    build_network,
    get_default_preprocess,
    get_imagenet_classes,
    get_size_arguments,
    infer_arguments,
    replace_head,
    reshape_replaced_layers,
)
from cfxlab.models.loading.checkpoints import (
    Weights,
    load_weights_strictly,
    read_checkpoint,
    refuse_program,
    select_weights,
)
from cfxlab.models.loading.hub import (
    SAVED_WEIGHT_FILES,
    apply_saved_files,
    describe_transformers_model,
    get_timm_classes,
    is_repository,
    load_repository,
)
from cfxlab.models.loading.loaded_model import GUESSABLE_FIELDS, LoadedModel
from cfxlab.models.loading.optional_imports import is_peft_model, is_transformers_model
from cfxlab.models.loading.preprocessing import extract_preprocess
from cfxlab.models.origin import get_float_dtypes


def load_from_name(
    name: str | Path | None,
    checkpoint_path: Path | None,
    *,
    weight_set_name: str | None,
    arguments: dict[str, Any],
    fit: bool | None,
    size: Sequence[int] | None,
) -> LoadedModel:
    """Load a named model with its published weights, or with those of a checkpoint.

    Args:
        name: A timm name, `torchvision/NAME`, or a Hugging Face name or directory.
        checkpoint_path: The checkpoint or a PEFT adapter's directory, or None for the published weights.
        weight_set_name: The weight set to load, if the checkpoint holds several.
        arguments: Constructor arguments.
        fit: The value of `model.fit`.
        size: The input's height and width, if the user stated them.
    """
    if checkpoint_path and checkpoint_path.is_dir():
        return _require_head(load_repository(str(checkpoint_path), arguments, str(name)), checkpoint_path, fit)
    if checkpoint_path:
        refuse_program(checkpoint_path)
    require(name, "Name the checkpoint's architecture, such as model.name=resnet18, or give model.network.")
    name_path = Path(str(name)).expanduser()
    if name_path.is_file() and (name_path.suffix or "/" in str(name)):
        refuse_program(name_path)
        raise UserError(
            f"{name} names no architecture. Give it as model.checkpoint, with a model.name such as resnet18."
        )
    if isinstance(name, Path) or is_repository(str(name)):
        loaded = load_repository(str(name), arguments)
        if checkpoint_path:
            return _load_checkpoint(
                replace(loaded, needs_fit=False), checkpoint_path, weight_set_name, resize_head=True
            )
        return _require_head(loaded, name, fit)
    if checkpoint_path:
        return _build_from_checkpoint(str(name), checkpoint_path, weight_set_name, arguments, size)
    network, preprocess = build_network(str(name), pretrained=True, arguments=arguments)
    if size_arguments := get_size_arguments(network, size):
        network, preprocess = build_network(str(name), pretrained=True, arguments=size_arguments | arguments)
    classes = _get_default_classes(network, arguments)
    loaded = LoadedModel(network, preprocess, "from the config of its weights", classes=classes, needs_fit=True)
    return replace(loaded, has_imagenet_head=bool(classes) and "num_classes" not in arguments)


def load_from_object(model: Any, checkpoint_path: Path | None, weight_set_name: str | None) -> LoadedModel:
    """Copy or wrap a user's model.

    Args:
        model: A module, a `torch.export` program or a function.
        checkpoint_path: A checkpoint to load into the copy, or None.
        weight_set_name: The weight set to load, if the checkpoint holds several.
    """
    require(not isinstance(model, type), f"Give an instance of {getattr(model, '__name__', '')}, not the class.")
    if program := get_exported_module(model):
        network: nn.Module = ExportedNetwork(program)
    else:
        require(
            callable(model), f"A model must be a name, a module or a function, but this is a {type(model).__name__}."
        )
        network = copy_module(model) if isinstance(model, nn.Module) else FunctionNetwork(model)
    origin = "guessed from its timm config" if hasattr(network, "pretrained_cfg") else "guessed to be ImageNet's"
    loaded = LoadedModel(network, get_default_preprocess(network), origin, GUESSABLE_FIELDS, get_timm_classes(network))
    base_model = network.get_base_model() if is_peft_model(network) else network  # type: ignore[operator]
    if is_transformers_model(base_model):
        loaded = replace(describe_transformers_model(base_model), network=network)
    elif isinstance(network, ExportedNetwork) and network.size:
        preprocess = loaded.preprocess.with_size(network.size)
        loaded = replace(loaded, preprocess=preprocess, guessed_fields=GUESSABLE_FIELDS - {"size"})
    return _load_checkpoint(loaded, checkpoint_path, weight_set_name) if checkpoint_path else loaded


def _require_head(loaded: LoadedModel, name: str | Path | None, fit: bool | None) -> LoadedModel:
    require(
        not loaded.needs_fit or fit is not False,
        f"{name} has no trained last layer for these classes. Set model.fit=true to fit one to your images.",
    )
    return loaded


def _load_checkpoint(
    loaded: LoadedModel, path: Path, weight_set_name: str | None, *, resize_head: bool = False
) -> LoadedModel:
    """Load a checkpoint into a built network. With `resize_head`, its last layer takes the checkpoint's size."""
    network = loaded.network
    require(network.state_dict(), "model.checkpoint is set, but the model has no weights to load.")
    content = read_checkpoint(path)
    weights = select_weights(network, content, path, weight_set_name)
    if resize_head and replace_head(network, weights):
        loaded = replace(loaded, classes=None)
    hint = "Build the module as it was built for training."
    if is_transformers_model(network) and path.name in SAVED_WEIGHT_FILES:
        hint = "Give its directory as model.name, without model.checkpoint."
        loaded = apply_saved_files(loaded, str(path.parent))
    load_weights_strictly(network, weights, path, hint)
    return _apply_checkpoint_metadata(loaded, content, weights, path)


def _build_from_checkpoint(
    name: str, path: Path, weight_set_name: str | None, arguments: dict[str, Any], size: Sequence[int] | None
) -> LoadedModel:
    """Build the architecture `name` with the arguments that the checkpoint implies, and load the checkpoint."""
    content = read_checkpoint(path)
    network, preprocess = build_network(name, pretrained=False, arguments=arguments)
    weights = select_weights(network, content, path, weight_set_name)
    size = size or getattr(extract_preprocess(content, path), "size", None)
    all_arguments = infer_arguments(name, network, weights, size) | arguments
    if all_arguments != arguments:
        network, preprocess = build_network(name, pretrained=False, arguments=all_arguments)
    reshape_replaced_layers(network, weights)
    classes = None if replace_head(network, weights) else _get_default_classes(network, all_arguments)
    hint = "Check model.name, model.arguments and model.preprocess.size, or give your own module as model.network."
    load_weights_strictly(network, weights, path, hint)
    loaded = LoadedModel(network, preprocess, "guessed from the architecture's config", GUESSABLE_FIELDS, classes)
    if name in INCEPTION_NAMES and "transform_input" not in arguments:
        require(
            "transform_input" in content,
            f"{path} doesn't record transform_input. Set +model.arguments.transform_input=true if the model was "
            "fine-tuned from torchvision's weights, and false otherwise.",
        )
        vars(network)["transform_input"] = str(content["transform_input"]) == "True"
    return _apply_checkpoint_metadata(loaded, content, weights, path)


def _get_default_classes(network: nn.Module, arguments: Mapping[str, Any]) -> list[str] | None:
    """Return ImageNet's class names if the network has that many outputs, otherwise None."""
    class_count = arguments.get("num_classes", getattr(network, "num_classes", IMAGENET_CLASS_COUNT))
    return get_imagenet_classes() if class_count == IMAGENET_CLASS_COUNT else None


def _apply_checkpoint_metadata(
    loaded: LoadedModel, content: Mapping[str, Any], weights: Weights, path: Path
) -> LoadedModel:
    """Return a copy of `loaded` with the checkpoint, the dtypes of its `weights`, and its preprocessing."""
    color_mode = content.get("cfxlab_colours", "rgb")
    loaded = replace(loaded, color_mode=color_mode, checkpoint=path, checkpoint_content=content)
    loaded.stored_dtypes = get_float_dtypes(weights)
    preprocess = extract_preprocess(content, path)
    if preprocess is None or (loaded.transform and preprocess == UserTransform(loaded.transform).preprocess):
        return loaded
    return replace(
        loaded, preprocess=preprocess, origin="from the checkpoint", guessed_fields=frozenset(), transform=None
    )
