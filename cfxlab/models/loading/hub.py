"""Load transformers and timm classifiers, and PEFT adapters, from a directory or a Hugging Face repository."""

import pickle
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cfxlab.data.images.preprocess import Preprocess
from cfxlab.errors import UserError, require, summarize_error
from cfxlab.models.loading.architectures import (
    IMAGENET_CLASS_COUNT,
    get_default_preprocess,
    get_imagenet_classes,
    replace_head,
)
from cfxlab.models.loading.checkpoints import Weights, extract_weights, read_checkpoint
from cfxlab.models.loading.class_names import extract_class_names
from cfxlab.models.loading.loaded_model import GUESSABLE_FIELDS, IMAGENET_RESIZE, LoadedModel
from cfxlab.models.loading.optional_imports import import_extra
from cfxlab.models.origin import Origin, Repository, get_float_dtypes
from cfxlab.utils.console import log_message
from cfxlab.utils.files import fetch_file, read_json

TIMM_PREFIXES = ("hf-hub:", "hf_hub:", "local-dir:")
ADAPTER_CONFIG = "adapter_config.json"
SAVED_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # as `save_pretrained` names them
PEFT_PREFIX = "base_model.model."  # of the base model's keys in a `PeftModel`
ADAPTER_TYPES = ("LORA", "ADALORA", "LOHA", "LOKR", "IA3")  # others can compile kernels or load further adapters
MANUAL_LOAD_HINT = "If you trust it, load it yourself and pass the model to cfxlab.load_classifier."
# A config can also name an attention implementation on the Hub, which would be downloaded and run.
SAFE_LOAD_OPTIONS = {"trust_remote_code": False, "weights_only": True, "attn_implementation": "eager"}


def is_repository(name: str) -> bool:
    """Return whether `name` refers to a directory or a repository, rather than a timm or torchvision architecture."""
    if name.startswith(("timm/", "torchvision/")):
        return Path(name, "config.json").is_file()
    if name.startswith(TIMM_PREFIXES) or "/" in name:
        return True
    import timm

    return Path(name).expanduser().is_dir() and not timm.is_model(name)


def load_repository(name: str, arguments: Mapping[str, Any], base_name: str | None = None) -> LoadedModel:
    """Load a model with its weights, labels and preprocessing. Its config determines the library.

    For a PEFT adapter, `base_name` overrides the base model that its config names.
    """
    if name.startswith(("hf-hub:", "hf_hub:")):
        return _load_timm_model(name, arguments)
    location, config = _read_config(name)
    if "peft_type" in config:
        base_name = base_name or config.get("base_model_name_or_path")
        return _merge_adapter(_load_adapter(Repository("peft", location, arguments, base_name)))
    if "architecture" in config and "model_type" not in config:
        return _load_timm_model(("local-dir:" if Path(location).is_dir() else "hf-hub:") + location, arguments)
    return _load_transformers_model(location, config, arguments)


def _read_config(name: str) -> tuple[str, Mapping[str, Any]]:
    """Return the directory or repository id that `name` refers to, and its adapter config or model config."""
    directory = Path(name.removeprefix("local-dir:")).expanduser()
    if directory.is_dir():
        name = str(directory)
        path = directory / (ADAPTER_CONFIG if (directory / ADAPTER_CONFIG).is_file() else "config.json")
        require(path.is_file(), f"{directory} holds no config.json, so it is not a model directory.")
    else:
        require(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name), f"model.name: there is no directory {directory}.")
        try:
            path = fetch_file(f"hf://{name}/config.json")
        except UserError as error:
            with suppress(UserError):
                return name, read_json(fetch_file(f"hf://{name}/{ADAPTER_CONFIG}"))
            raise UserError(f"{name} is neither a local directory nor a model on the Hub. {error}") from error
    config = read_json(path)
    require(isinstance(config, Mapping), f"The {path.name} of {name} is not a model config.")
    return name, config


def describe_transformers_model(network: Any) -> LoadedModel:
    """Collect a transformers model's labels, and the image processor of the location that it was loaded from."""
    preprocess = Preprocess(resize=IMAGENET_RESIZE)
    if size := getattr(network.config, "image_size", None):
        preprocess = preprocess.with_size(size)
    loaded = LoadedModel(network, preprocess, "guessed to be ImageNet's", GUESSABLE_FIELDS, _get_labels(network.config))
    return _apply_image_processor(loaded, str(network.name_or_path))


def apply_saved_files(loaded: LoadedModel, location: str) -> LoadedModel:
    """Return `loaded` with the labels and the image processor that were saved in `location` beside newer weights."""
    if Path(location, "config.json").is_file():
        loaded = replace(loaded, classes=_get_labels(read_json(Path(location, "config.json"))))
    return _apply_image_processor(loaded, location)


def _get_labels(config: Any) -> list[str] | None:
    """Return the labels of a transformers config or its JSON, unless they are the library's placeholders."""
    id2label = config.get("id2label") if isinstance(config, Mapping) else config.id2label
    labels = extract_class_names({"id2label": id2label}) or []
    return None if all(re.fullmatch(r"LABEL_\d+", label) for label in labels) else labels


def get_timm_classes(network: nn.Module) -> list[str] | None:
    """Return the class names in a timm model's config, or None if there are none or its head was replaced."""
    config = getattr(network, "pretrained_cfg", None) or {}
    names = extract_class_names({"label_names": config.get("label_names")})
    return names if names and len(names) == getattr(network, "num_classes", None) else None


def _load_timm_model(name: str, arguments: Mapping[str, Any]) -> LoadedModel:
    import timm
    from timm.data import create_transform, resolve_model_data_config

    try:
        with torch.random.fork_rng(devices=[]):
            network: Any = timm.create_model(name, pretrained=True, **arguments)
            if is_headless := network.num_classes == 0:
                network.reset_classifier(2)
    except Exception as error:
        message = f"Could not get {name} ({summarize_error(error)}). Check the name and model.arguments."
        raise UserError(message) from error
    class_count = network.num_classes
    classes = get_timm_classes(network) or (get_imagenet_classes() if class_count == IMAGENET_CLASS_COUNT else None)
    loaded = LoadedModel(network, get_default_preprocess(network), "from the config of its weights", classes=classes)
    loaded.repository = Repository("timm", name.partition(":")[2], arguments)
    loaded.stored_dtypes = _read_stored_dtypes(loaded.repository, network)
    loaded.needs_fit = is_headless or class_count != network.pretrained_cfg.get("num_classes", class_count)
    if len(loaded.preprocess.mean) == 3:  # timm's transform has no grayscale conversion
        config = resolve_model_data_config(network) | {"input_size": (3, *loaded.preprocess.size)}
        loaded.transform = create_transform(**config)
    return loaded


def _load_transformers_model(location: str, config: Mapping[str, Any], arguments: Mapping[str, Any]) -> LoadedModel:
    transformers = import_extra("transformers", "transformers", f"{location}, a model of the transformers library,")
    require(
        "auto_map" not in config or config.get("model_type") in transformers.CONFIG_MAPPING,
        f"{location} comes with code of its own, and cfxlab runs no code from a model's files. {MANUAL_LOAD_HINT}",
    )
    require(
        not config.get("quantization_config"),
        f"{location} is quantized, and loading it may download and run kernels. {MANUAL_LOAD_HINT}",
    )
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # initializes a head that the files lack
            network, loading_info = transformers.AutoModelForImageClassification.from_pretrained(
                location, **{**arguments, **SAFE_LOAD_OPTIONS}, output_loading_info=True
            )
    except pickle.UnpicklingError as error:
        message = f"The weights of {location} are corrupt, or hold more than tensors and would run code."
        raise UserError(message) from error
    except Exception as error:
        message = f"Could not load {location} as an image classifier of transformers: {summarize_error(error)}"
        raise UserError(message) from error
    missing_keys = sorted(key for key in loading_info["missing_keys"] if not key.endswith("num_batches_tracked"))
    if missing_trunk_keys := [key for key in missing_keys if "classifier" not in key]:
        raise UserError(f"The weights of {location} lack {missing_trunk_keys[0]}, so they don't fit its config.")
    # A backbone's pooler or pretraining head is replaced by the fitted layer.
    if (unused_keys := sorted(loading_info["unexpected_keys"])) and not missing_keys:
        raise UserError(
            f"{location} holds weights that {type(network).__name__} would not use: {', '.join(unused_keys[:3])}. "
            "Give the module that they belong to as model.network."
        )
    repository = Repository("transformers", location, arguments)
    return replace(
        describe_transformers_model(network),
        needs_fit=bool(missing_keys),
        repository=repository,
        stored_dtypes=_read_stored_dtypes(repository, network),
    )


def _read_stored_dtypes(repository: Repository, network: nn.Module) -> dict[str, torch.dtype]:
    """Return the dtypes of the weights of `network` in `repository`, or none if its weights file is not found."""
    if path := next(filter(None, map(repository.find_file, SAVED_WEIGHT_FILES)), None):
        with suppress(UserError):
            return _match_stored_dtypes(extract_weights(read_checkpoint(path), path), network.state_dict())
    return {}


def _match_stored_dtypes(stored: Weights, state: Weights) -> dict[str, torch.dtype]:
    """Return the dtype in `stored` for each key of `state`.

    Libraries rename keys on loading. A renamed tensor gets the most common dtype, if that represents it exactly.
    """
    dtypes = get_float_dtypes(stored)
    for common_dtype, _ in Counter(dtypes.values()).most_common(1):
        for key in get_float_dtypes(state).keys() - dtypes.keys():
            if torch.equal(state[key].to(common_dtype).to(state[key].dtype), state[key]):
                dtypes[key] = common_dtype
    return dtypes


def load_unmerged_adapter(repository: Repository) -> tuple[nn.Module, Origin]:
    """Return the adapter in `repository` as a `PeftModel` around its base model, and the origin of that network."""
    loaded = _load_adapter(repository)
    return loaded.network, loaded.record_origin()


def get_base_key(key: str) -> str:
    """Return the base model's key for a key of a `PeftModel`, or of its adapter's file."""
    return key.removeprefix(PEFT_PREFIX).replace(".modules_to_save.default", "")


def _load_adapter(repository: Repository) -> LoadedModel:
    """Load a PEFT adapter as a `PeftModel` around its transformers model, with the adapter's weights trainable."""
    location, config = _read_config(repository.location)
    base_name = repository.base_name
    peft = import_extra("peft", "peft", f"{location}, a PEFT adapter,")
    require(
        config["peft_type"] in ADAPTER_TYPES and not config.get("megatron_config"),  # that imports a named module
        f"{location} is a type of PEFT adapter whose loading can run code. {MANUAL_LOAD_HINT}",
    )
    try:
        base_location, base_config = _read_config(str(base_name))
        require("model_type" in base_config, f"{base_name} is not a model of the transformers library.")
    except UserError as error:
        hint = "Give the base model as model.name, and the adapter's directory as model.checkpoint."
        raise UserError(f"The PEFT adapter {location} needs its base model: {error} {hint}") from error
    loaded = _load_transformers_model(base_location, base_config, repository.arguments)
    try:
        saved = peft.load_peft_weights(location, device="cpu")
        weights = {get_base_key(key): value for key, value in saved.items()}
        if replace_head(loaded.network, weights):
            loaded.classes = None
        with torch.random.fork_rng(devices=[]):
            model = peft.PeftModel.from_pretrained(
                loaded.network, location, torch_device="cpu", strict_adapter_check="error"
            )
    except Exception as error:
        raise UserError(f"Could not load the PEFT adapter {location}: {summarize_error(error)}") from error
    state = model.state_dict()
    loaded.needs_fit &= not any("classifier" in key for key in weights.keys() & set(map(get_base_key, state)))
    addresses = get_adapter_addresses(model)
    adapter_state = {key: value for key, value in state.items() if value.data_ptr() in addresses}
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.data_ptr() in addresses)
    stored_dtypes = _match_stored_dtypes(saved, adapter_state)
    loaded = replace(loaded, network=model, repository=repository, stored_dtypes=stored_dtypes)
    return apply_saved_files(loaded, location)


def _merge_adapter(loaded: LoadedModel) -> LoadedModel:
    """Merge a result of `_load_adapter` for inference. The layers that the adapter stores in full stay trainable."""
    model: Any = loaded.network
    trainable_keys = {get_base_key(name) for name, value in model.named_parameters() if value.requires_grad}
    try:
        network = model.merge_and_unload()
    except Exception as error:
        raise UserError(f"Could not merge the PEFT adapter into its base model: {summarize_error(error)}") from error
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(name in trainable_keys)
    return replace(loaded, network=network, stored_dtypes={})


def get_adapter_addresses(module: Any) -> set[int]:
    """Return the addresses of the tensors that PEFT saves for `module`. The set is empty if it has no adapter."""
    if not isinstance(configs := getattr(module, "peft_config", None), dict):
        return set()
    from peft import get_peft_model_state_dict

    state = module.state_dict()
    saved = [get_peft_model_state_dict(module, dict(state), name, save_embedding_layers=False) for name in configs]
    return {tensor.data_ptr() for weights in saved for tensor in weights.values()}


def _apply_image_processor(loaded: LoadedModel, location: str) -> LoadedModel:
    """Return `loaded` with the image processor in a directory or a repository, or unchanged if that has none."""
    if not location:
        return loaded
    transformers = import_extra("transformers", "transformers", "An image processor")
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(location, trust_remote_code=False)
    except OSError:
        return loaded
    except Exception as error:
        log_message(f"The image processor of {location} can't be loaded ({summarize_error(error)}), so it is not used.")
        return loaded
    return replace(loaded, origin="from its image processor", guessed_fields=frozenset(), transform=processor)
