"""The properties of a user's model that loading discards, and that training and saving must restore."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Repository:
    """The directory or Hugging Face repository that a model was loaded from.

    Attributes:
        library: The library that reads it.
        location: Its path or repository id.
        arguments: The user's constructor arguments.
        base_name: The base model of a PEFT adapter.
    """

    library: Literal["timm", "transformers", "peft"]
    location: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    base_name: str | None = None

    def find_file(self, name: str) -> Path | None:
        """Return the file `name` in the directory or in the Hub's local cache, or None. Nothing is downloaded."""
        if Path(self.location).is_dir():
            return path if (path := Path(self.location, name)).is_file() else None
        from huggingface_hub import try_to_load_from_cache

        repository_id, _, revision = self.location.partition("@")
        cached_path = try_to_load_from_cache(repository_id, name, revision=revision or None)
        return Path(cached_path) if isinstance(cached_path, str) else None


@dataclass(frozen=True)
class Origin:
    """The state of a network before `load_classifier` froze it and converted it to float32.

    Attributes:
        trainable_names: The parameters that required gradients, or None if cfxlab created the network.
        network_dtypes: The dtype of each floating-point parameter and buffer.
        stored_dtypes: The dtype of each floating-point tensor in the file that it was loaded from.
        repository: The directory or repository that it was loaded from, if any.
        is_adapter_merged: Whether the PEFT adapter of `repository` is merged into the weights.
        fitted_layer: The name of the last layer, if cfxlab replaced it.
    """

    trainable_names: frozenset[str] | None = None
    network_dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)
    stored_dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)
    repository: Repository | None = None
    is_adapter_merged: bool = False
    fitted_layer: str | None = None

    def with_fitted_layer(self, name: str | None) -> Origin:
        """Return a copy whose layer `name` is replaced. A merged adapter can't store that layer, so it stays merged."""
        if self.is_adapter_merged:
            return replace(self, fitted_layer=name, trainable_names=None, repository=None, is_adapter_merged=False)
        return replace(self, fitted_layer=name)

    def get_network_dtype(self, name: str, tensor: Tensor) -> torch.dtype:
        """Return the dtype that the parameter or buffer `name` had. The default is that of `tensor`."""
        return _look_up_dtype(self.network_dtypes, name) or tensor.dtype

    def get_stored_dtype(self, name: str, tensor: Tensor) -> torch.dtype:
        """Return the dtype in which the tensor `name` was stored. The default is its dtype in the network."""
        return _look_up_dtype(self.stored_dtypes, name) or self.get_network_dtype(name, tensor)


def get_named_tensors(network: nn.Module) -> dict[str, Tensor]:
    """Return the floating-point parameters and buffers of `network`. A shared tensor appears under each name."""
    tensors = chain(network.named_parameters(remove_duplicate=False), network.named_buffers(remove_duplicate=False))
    return {name: tensor for name, tensor in tensors if tensor.is_floating_point()}


def get_float_dtypes(tensors: Mapping[str, Tensor]) -> dict[str, torch.dtype]:
    """Return the dtype of each floating-point tensor."""
    return {name: tensor.dtype for name, tensor in tensors.items() if tensor.is_floating_point()}


def _look_up_dtype(dtypes: Mapping[str, torch.dtype], name: str) -> torch.dtype | None:
    """Return the dtype of `name`. A bias that a fitted layer added has the dtype of that layer's weight."""
    return dtypes.get(name) or (dtypes.get(name.removesuffix("bias") + "weight") if name.endswith("bias") else None)
