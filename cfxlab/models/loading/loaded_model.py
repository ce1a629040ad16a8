"""The common result of all classifier loaders."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cfxlab.data.images.preprocess import Preprocess
from cfxlab.models.loading.optional_imports import is_peft_model
from cfxlab.models.origin import Origin, Repository, get_float_dtypes, get_named_tensors

GUESSABLE_FIELDS = frozenset({"size", "resize", "squash", "mean", "std"})
IMAGENET_RESIZE = 256  # the short side before the standard 224×224 crop


@dataclass
class LoadedModel:
    """A network with the metadata of its source.

    Attributes:
        network: The network, which takes normalized images.
        preprocess: Its preprocessing, unless that is derived from `transform`.
        origin: A phrase that describes the source of the preprocessing.
        guessed_fields: The fields of `preprocess` that the source doesn't state.
        classes: The names of its outputs, if the source has them.
        transform: The source's function from an image to the network's input.
        needs_fit: Whether its last layer is fitted by default.
        has_imagenet_head: Whether that layer is the published ImageNet one.
        color_mode: The color mode of the transform that a checkpoint was saved with: "rgb", "bgr" or "grey".
        checkpoint: The user's file that the weights were loaded from.
        checkpoint_content: Its content, whose class names take precedence over `classes`.
        stored_dtypes: The dtype of each floating-point tensor in the file that the weights were loaded from.
        repository: The directory or Hugging Face repository that the network was loaded from.
    """

    network: nn.Module
    preprocess: Preprocess
    origin: str
    guessed_fields: frozenset[str] = frozenset()
    classes: list[str] | None = None
    transform: Callable[..., Any] | None = None
    needs_fit: bool = False
    has_imagenet_head: bool = False
    color_mode: str = "rgb"
    checkpoint: Path | None = None
    checkpoint_content: Mapping[str, Any] | None = None
    stored_dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)
    repository: Repository | None = None

    def record_origin(self) -> Origin:
        """Return the network's current flags and dtypes, with the properties of its source."""
        library = self.repository and self.repository.library
        network_dtypes = get_float_dtypes(get_named_tensors(self.network))
        if library == "transformers":  # `from_pretrained` converts a replaced head to the dtype of the other layers
            network_dtypes |= {name: next(iter(network_dtypes.values())) for name, _ in self.network.named_parameters()}
        return Origin(
            trainable_names=frozenset(name for name, value in self.network.named_parameters() if value.requires_grad),
            network_dtypes=network_dtypes,
            stored_dtypes=self.stored_dtypes,
            repository=self.repository,
            is_adapter_merged=library == "peft" and not is_peft_model(self.network),
        )
