"""Read users' checkpoint files without running code from them."""

import re
import zipfile
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from cfxlab.errors import UserError, require, summarize_error
from cfxlab.models.copying import TORCHSCRIPT_HINT
from cfxlab.models.loading.class_names import CLASS_KEYS
from cfxlab.models.loading.optional_imports import is_transformers_model
from cfxlab.models.loading.placeholders import decode_placeholders
from cfxlab.models.loading.unpickling import LEGACY_MAGIC, read_raw_torch_file
from cfxlab.utils.console import log_message

Weights = dict[str, Tensor]

MAX_ELEMENT_COUNT = 4_000_000_000
MAX_WEIGHT_SET_COUNT = 32
CONTAINER_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "weights")
EMA_PATTERN = r"(?i)(^|[._])ema($|[._])"
WRAPPER_PATTERN = r"(?<![^.])(module|_orig_mod)\."
# Tensors that are no weights of the classifier: a loss's buffers, counters, and entries that are read as metadata.
NON_WEIGHT_PATTERN = (
    r"(?i)(^|[._])(loss|criterion)(_[a-z]+)?\.(weight|pos_weight|alpha)$|normalizer?\.new_(mean|std)$|"
    rf"(^|\.)(n_averaged|num_updates|initted|step|epoch|total_ops|total_params|{'|'.join(CLASS_KEYS)})$"
)
# A ModelProto starts with its field `ir_version`, and then the tag of one of its next fields.
ONNX_HEADER_PATTERN = rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a\x42]"


def detect_file_format(path: Path) -> str | None:
    """Return "safetensors", "torch", "torchscript", "export", "pickle", "onnx" or None, from the file's content."""
    with path.open("rb") as file:
        header = file.read(32)
    if header[8:9] == b"{" and int.from_bytes(header[:8], "little") < path.stat().st_size:
        return "safetensors"
    if header.startswith(b"PK") and zipfile.is_zipfile(path):
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            if any(name.endswith("/constants.pkl") for name in names):
                return "torchscript"
            if any(name.endswith(("archive_format", "serialized_exported_program.json")) for name in names):
                return "export"
    if header.startswith(b"PK") or LEGACY_MAGIC.to_bytes(10, "little") in header:
        return "torch"
    if re.match(ONNX_HEADER_PATTERN, header):
        return "onnx"
    return "pickle" if header.startswith(b"\x80") else None


def refuse_program(path: Path) -> None:
    """Raise a `UserError` if `path` is a TorchScript or `torch.export` file, because loading one can run code."""
    file_format = detect_file_format(path)
    require(
        file_format != "torchscript",
        f"{path} is a TorchScript program, which cfxlab does not support. {TORCHSCRIPT_HINT}",
    )
    require(
        file_format != "export",
        f"{path} is a torch.export program, and cfxlab runs no code from a file. If you trust it, load it in "
        f"Python: model = cfxlab.load_classifier(torch.export.load({str(path)!r}))",
    )


def read_checkpoint(path: Path) -> Mapping[str, Any]:
    """Return the content of a torch or safetensors file. The tensors of a safetensors file are under "state_dict"."""
    file_format = detect_file_format(path)
    require(
        file_format, f"Cannot read the checkpoint {path}: it is neither a torch file nor a complete safetensors file."
    )
    require(file_format != "onnx", f"{path} is an ONNX file, which holds its own network. Unset model.network.")
    refuse_program(path)
    try:
        if file_format == "safetensors":
            with safe_open(path, "pt") as file:
                tensors = {key: file.get_tensor(key) for key in list(file.keys())}
                return {**(file.metadata() or {}), "state_dict": tensors}
        content = decode_placeholders(read_raw_torch_file(path)[0], {})
    except Exception as error:
        raise UserError(f"Cannot read the checkpoint {path}: {summarize_error(error)}") from error
    require(isinstance(content, Mapping), f"{path} holds a pickled model, which would run code. Save its state_dict().")
    return content


def extract_tensors(content: Any, path: Path) -> Weights:
    """Return the named tensors in the mapping `content`, read from `path`. Raise a `UserError` if it has none."""
    require(isinstance(content, Mapping), f"{path} holds no weights under the expected key.")
    weights = {key: value for key, value in content.items() if isinstance(key, str) and isinstance(value, Tensor)}
    require(weights, f"{path} holds no weights. Its first keys are {[str(key)[:40] for key in content][:5]}.")
    element_count = sum(value.numel() for value in weights.values())
    require(element_count <= MAX_ELEMENT_COUNT, f"{path} is over {MAX_ELEMENT_COUNT:,} weights.")
    return weights


def extract_weights(content: Mapping[str, Any], path: Path) -> Weights:
    """Return the tensors under the first of `CONTAINER_KEYS` in `content`, or else those at its top level."""
    container = next((content[key] for key in CONTAINER_KEYS if isinstance(content.get(key), Mapping)), content)
    return extract_tensors(container, path)


def select_weights(
    network: nn.Module, content: Mapping[str, Any], path: Path, weight_set_name: str | None = None
) -> Weights:
    """Return the weights for `network` from a checkpoint, without their containers and key prefixes.

    Args:
        network: The network whose keys identify the weights.
        content: A result of `read_checkpoint`.
        path: The checkpoint's path, for messages.
        weight_set_name: The weight set to select. By default it is the moving average, as in timm's loader, and a
            weight that belongs to no weight set is an error.
    """
    expected = network.state_dict()
    weight_sets, all_weights = list_weight_sets(network, content, path)
    match_counts = {name: len(expected.keys() & weights.keys()) for name, weights in weight_sets.items()}
    names = [name for name in weight_sets if match_counts[name] == max(match_counts.values())]
    if weight_set_name is not None:
        require(
            weight_set_name in weight_sets,
            f"model.weights: {path} holds no {weight_set_name!r}. Its weights are {names}.",
        )
        return weight_sets[weight_set_name]
    if not names or 2 * match_counts[names[0]] < len(expected):  # another architecture, which loading reports
        return extract_weights(content, path)
    # Before saving, MMEngine swaps the average into "state_dict" and the raw weights into "ema_state_dict".
    ema_names = [name for name in names if re.search(EMA_PATTERN, name) and "message_hub" not in content]
    selected_name = (ema_names or names)[0]
    selected_weights = weight_sets[selected_name]
    # A layer that is registered under two names is saved once, so both keys have the same address.
    used_addresses = {value.data_ptr() for name in names for value in weight_sets[name].values()}
    unused_keys = [key for key, value in all_weights.items() if value.data_ptr() not in used_addresses]
    if unused_keys := [key for key in unused_keys if ema_names or not re.search(EMA_PATTERN, key)]:
        raise UserError(
            f"{path} holds weights that {type(network).__name__} would not use: {', '.join(unused_keys[:3])}. Give the "
            f"whole module as model.network or, if they take no part in predictions, set model.weights={selected_name}."
        )
    other_names = [name for name in names if name != selected_name]
    other_names = [
        name for name in other_names if not _are_weights_equal(weight_sets[name], selected_weights, expected)
    ]
    if other_names:
        container_key = selected_name.partition(".")[0]
        require(
            ema_names or (container_key in CONTAINER_KEYS and other_names[0].partition(".")[0] != container_key),
            f"{path} holds several networks: {', '.join(names)}. Select one with model.weights, or give the module "
            "that combines them as model.network.",
        )
        log_message(
            f"The checkpoint holds several sets of weights. Using {selected_name}; "
            f"model.weights={other_names[0]} selects another."
        )
    return selected_weights


def list_weight_sets(network: nn.Module, content: Mapping[str, Any], path: Path) -> tuple[dict[str, Weights], Weights]:
    """Find each group of tensors in `content`, the checkpoint at `path`, that contains the first key of `network`.

    Returns:
        The weight sets, named by container and prefix, the most likely first; and all weights by full key.
    """
    expected_keys = list(network.state_dict())
    renamed_keys = _get_renamed_keys(network)
    first_keys = (expected_keys[0], *(key for key in renamed_keys if renamed_keys[key] == expected_keys[0]))
    weight_sets = {}
    all_weights: Weights = {}
    for container_key in dict.fromkeys([*CONTAINER_KEYS, "", *content]):
        container = content.get(container_key) if container_key else content
        if not isinstance(container, Mapping) or not any(isinstance(value, Tensor) for value in container.values()):
            continue
        weights = {str(key): value for key, value in container.items() if isinstance(value, Tensor)}
        weights = extract_tensors(weights, path)
        # DataParallel and torch.compile add a key component, for the whole network or for a submodule.
        if not any(re.search(WRAPPER_PATTERN, key) for key in expected_keys):
            weights = {re.sub(WRAPPER_PATTERN, "", key): value for key, value in weights.items()}
        if not expects_pruning_masks(expected_keys):
            weights = _apply_pruning_masks(weights)
        prefixes = [key.removesuffix(end) for key in weights for end in first_keys if f".{key}".endswith(f".{end}")]
        prefixes = sorted(prefixes, key=len)[:MAX_WEIGHT_SET_COUNT]
        for prefix in prefixes:
            name = ".".join(filter(None, [str(container_key), prefix.rstrip(".")])) or "top"
            stripped = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
            weight_sets[name] = {renamed_keys.get(key, key): value for key, value in stripped.items()}
        # Beside the network's container, only a layer's weight tells a module from statistics and optimizer state.
        if prefixes or any(f".{key}".endswith(".weight") for key in weights):
            all_weights |= {f"{container_key}.{key}".lstrip("."): value for key, value in weights.items()}
    return weight_sets, {key: value for key, value in all_weights.items() if not re.search(NON_WEIGHT_PATTERN, key)}


def expects_pruning_masks(keys: Collection[str]) -> bool:
    """Return whether the state-dict `keys` are those of a network that is itself pruned."""
    return any(key.endswith("_mask") and f"{key.removesuffix('_mask')}_orig" in keys for key in keys)


def _get_renamed_keys(network: Any) -> dict[str, str]:
    """Map the keys that transformers' `save_pretrained` writes to those of the state dict of `network`."""
    if not is_transformers_model(network):
        return {}
    from transformers.core_model_loading import revert_weight_conversion

    state = network.state_dict()
    keys_by_id = {id(value): key for key, value in state.items()}
    saved = revert_weight_conversion(network, dict(state))
    return {key: keys_by_id[id(value)] for key, value in saved.items() if id(value) in keys_by_id and key not in state}


def _apply_pruning_masks(weights: Weights) -> Weights:
    """Replace NAME_orig and NAME_mask, as `torch.nn.utils.prune` saves them, with their product NAME."""
    weights = dict(weights)
    for name in [key.removesuffix("_orig") for key in weights if key.endswith("_orig")]:
        if (mask := weights.get(f"{name}_mask")) is not None and mask.shape == weights[f"{name}_orig"].shape:
            weights[name] = weights.pop(f"{name}_orig") * weights.pop(f"{name}_mask")
    return weights


def _are_weights_equal(first: Weights, second: Weights, keys: Iterable[str]) -> bool:
    return all(torch.equal(first[key], second[key]) for key in keys if key in first and key in second)


def load_weights_strictly(network: nn.Module, weights: Weights, path: Path, hint: str = "") -> None:
    """Load `weights` into `network`. Raise a `UserError` for a missing key, a wrong shape or an unused weight.

    Args:
        network: The network to modify.
        weights: The tensors by state-dict key.
        path: The checkpoint's path, for the error message.
        hint: A sentence to append to the error message.
    """
    expected = network.state_dict()
    weights = {key: value for key, value in expected.items() if key.endswith("num_batches_tracked")} | weights
    extra_keys = [key for key in weights if key not in expected and not re.search(NON_WEIGHT_PATTERN, key)]
    errors = [f"it has an extra {key}" for key in extra_keys]
    errors += [f"it lacks {key}" for key in expected if key not in weights]
    errors += [
        f"{key} is {list(weights[key].shape)} where {list(value.shape)} is needed"
        for key, value in expected.items()
        if key in weights and weights[key].shape != value.shape
    ]
    if errors:
        suffix = f", and {len(errors) - 1} more" if len(errors) > 1 else ""
        raise UserError(f"{path} does not fit {type(network).__name__}: {errors[0]}{suffix}. {hint}".strip())
    expected.update({key: weights[key] for key in expected})  # keeps `_metadata`, whose layer versions MNASNet needs
    network.load_state_dict(expected)
