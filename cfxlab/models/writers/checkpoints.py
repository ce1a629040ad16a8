"""Update the weights and class names in a user's checkpoint, and keep everything else that it holds."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cfxlab.errors import require
from cfxlab.models.classifier import Classifier
from cfxlab.models.loading.checkpoints import (
    EMA_PATTERN,
    Weights,
    detect_file_format,
    expects_pruning_masks,
    list_weight_sets,
    read_checkpoint,
)
from cfxlab.models.loading.placeholders import decode_placeholders
from cfxlab.models.loading.unpickling import read_raw_torch_file
from cfxlab.models.writers.class_names import STORED_NAME_KEYS, ClassNameUpdater
from cfxlab.models.writers.entries import Entry, iterate_entries
from cfxlab.models.writers.pickling import serialize_torch_file

AVERAGE_PATTERN = rf"{EMA_PATTERN}|(^|\.)(ema|shadow)"  # of a path to a moving average, which may omit the buffers
CLASS_COUNT_KEYS = ("num_classes", "n_classes", "num_labels")
MAX_MAIN_DEPTH = 2  # of the tensors that `select_weights` loads


class UpdatedCheckpoint:
    """The checkpoint at `path` with the classifier's weights in every set of weights, since any of them may be loaded.

    Attributes:
        main_weights: The tensors of the container that a safetensors file mirrors, with their original keys.
        metadata: The metadata of a safetensors file, with current class names. It is empty for a torch file.
        is_torch_file: Whether `torch.save` wrote the original.
    """

    def __init__(self, classifier: Classifier, path: Path) -> None:
        self._classifier = classifier
        self._state = {
            key: value for key, value in classifier.network.state_dict().items() if isinstance(value, Tensor)
        }
        self.is_torch_file = detect_file_format(path) == "torch"
        decoded = read_checkpoint(path)
        self._content: Any
        self._content, self._protocol = read_raw_torch_file(path) if self.is_torch_file else (decoded, 0)
        self._entries = list(iterate_entries(self._content))
        fitted_layer = classifier.spec.origin.fitted_layer
        self._fitted_keys = (f"{fitted_layer}.weight", f"{fitted_layer}.bias") if fitted_layer else ()

        weight_sets = self._find_weight_sets(path)
        main_sets = [entries for entries in weight_sets if _get_first(entries).path[MAX_MAIN_DEPTH:] == ()]
        require(main_sets, f"{path} no longer holds the weights that were loaded from it.")
        main_set = max(main_sets, key=self._rank_main_set)
        main_container = _get_first(main_set).container
        self._update_class_metadata(ClassNameUpdater(classifier, decoded), main_set)
        self._update_parameter_lists()
        for entries in weight_sets:
            self._update_weight_set(entries)
        self.main_weights: Weights = {
            str(key): value for key, value in main_container.items() if isinstance(value, Tensor)
        }
        items = () if self.is_torch_file else self._content.items()
        self.metadata: dict[str, str] = {key: value for key, value in items if isinstance(value, str)}

    def serialize(self) -> bytes:
        """Return the torch file."""
        return serialize_torch_file(self._content, self._protocol)

    def _find_weight_sets(self, path: Path) -> list[dict[str, Entry]]:
        """Return the entries of each copy of the network's weights, by state-dict key, the most likely copy first."""
        network = self._classifier.network
        has_masks = expects_pruning_masks(self._state)
        entries_by_id = {}
        containers: dict[str, Any] = defaultdict(dict)  # the tensors below each top-level key, by dotted path
        for entry in self._entries:
            if isinstance(entry.value, Tensor) and entry.path:
                tensor = entry.value.detach()  # a new object, even if the checkpoint holds this tensor twice
                entries_by_id[id(tensor)] = entry
                name = ".".join(entry.path[1:] or entry.path)
                name = name.removesuffix("_orig") if not has_masks and _find_mask_key(entry) else name
                (containers[entry.path[0]] if entry.path[1:] else containers)[name] = tensor
        parameter_names = {name for name, _ in network.named_parameters()}
        weight_sets = []
        for name, weights in list_weight_sets(network, dict(containers), path)[0].items():
            entries = {key: entries_by_id[id(weights[key])] for key in self._state if key in weights}
            required_keys = parameter_names if re.search(AVERAGE_PATTERN, name) else self._state.keys()
            missing_keys = required_keys - entries.keys() - set(self._fitted_keys[1:])
            if all(key.endswith("num_batches_tracked") for key in missing_keys) and all(
                self._has_original_shape(key, entry.value) for key, entry in entries.items()
            ):
                weight_sets.append(entries)
        return weight_sets

    def _has_original_shape(self, key: str, tensor: Tensor) -> bool:
        first_dim = int(key in self._fitted_keys)  # a fitted layer may have another number of outputs
        return tensor.shape[first_dim:] == self._state[key].shape[first_dim:]

    def _rank_main_set(self, entries: Mapping[str, Entry]) -> tuple[bool, bool]:
        """Prefer a complete state dict, and then one with the dtypes of the weights that were loaded."""
        dtypes = self._classifier.spec.origin.stored_dtypes
        loaded_keys = dtypes.keys() & self._state.keys()
        has_loaded_dtypes = all(
            dtypes.get(key, entry.value.dtype) == entry.value.dtype for key, entry in entries.items()
        )
        return loaded_keys <= entries.keys(), has_loaded_dtypes

    def _update_weight_set(self, entries: Mapping[str, Entry]) -> None:
        for key, entry in entries.items():
            entry.set_tensor(copy_tensor(self._state[key]).to(entry.value.dtype))
            if not key.endswith("_orig") and (mask_key := _find_mask_key(entry)):
                # Training may have changed a pruned weight from 0, which the mask must then let through.
                mask = entry.container[mask_key]
                is_kept = mask != 0 if mask.shape == entry.value.shape else True
                entry.container[mask_key] = ((entry.value != 0) | is_kept).to(mask.dtype)
        if self._fitted_keys and self._fitted_keys[1] not in entries:
            weight = entries[self._fitted_keys[0]]
            bias_key = weight.key.removesuffix("_orig").removesuffix("weight") + "bias"
            bias = Entry(weight.container, bias_key, weight.path, weight.is_parameter)
            bias.set_tensor(copy_tensor(self._state[self._fitted_keys[1]]).to(weight.value.dtype))

    def _update_parameter_lists(self) -> None:
        """Update moving averages that are lists of all parameters or of the trainable ones, as in torch_ema."""
        names = [name for name, _ in self._classifier.network.named_parameters()]
        trainable_names = [name for name in names if name in (self._classifier.spec.origin.trainable_names or ())]
        for entry in self._entries:
            tensors = entry.value
            if not isinstance(tensors, list) or not re.search(AVERAGE_PATTERN, ".".join(entry.path)):
                continue
            keys = names if len(tensors) == len(names) else trainable_names
            if len(keys) == len(tensors) and all(
                isinstance(tensor, Tensor) and key in self._state and self._has_original_shape(key, tensor)
                for key, tensor in zip(keys, tensors, strict=True)
            ):
                tensors[:] = [
                    copy_tensor(self._state[key]).to(tensor.dtype) for key, tensor in zip(keys, tensors, strict=True)
                ]

    def _update_class_metadata(self, updater: ClassNameUpdater, original_set: Mapping[str, Entry]) -> None:
        """Update the class names, and the class count among the hyperparameters if a fitted layer changed it."""
        for entry in self._entries:
            if entry.key in STORED_NAME_KEYS:
                value = decode_placeholders(entry.value, {})
                if (updated := updater.update_value(value)) is not value:
                    entry.set_plain_value(updated)
            elif entry.key in CLASS_COUNT_KEYS and self._fitted_keys:
                count = decode_placeholders(entry.value, {})
                if isinstance(count, int) and count == len(original_set[self._fitted_keys[0]].value):
                    entry.set_plain_value(len(self._state[self._fitted_keys[0]]))


def copy_tensor(tensor: Tensor) -> Tensor:
    """Return a contiguous copy of `tensor` on the CPU that shares no storage."""
    return tensor.detach().cpu().clone(memory_format=torch.contiguous_format)


def _get_first(entries: Mapping[str, Entry]) -> Entry:
    return next(iter(entries.values()))


def _find_mask_key(entry: Entry) -> str | None:
    """Return the key NAME_mask if `entry` is the NAME_orig that `torch.nn.utils.prune` saves beside it."""
    if not isinstance(entry.key, str) or not entry.key.endswith("_orig"):
        return None
    mask_key = entry.key.removesuffix("_orig") + "_mask"
    return mask_key if isinstance(entry.container.get(mask_key), Tensor) else None
