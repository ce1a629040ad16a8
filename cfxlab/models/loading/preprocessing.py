"""Read a model's preprocessing from its checkpoint, and combine it with the user's settings."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from cfxlab.data.images.preprocess import MeasuredPreprocess, Preprocess, ScaledPreprocess, deserialize_preprocess
from cfxlab.errors import UserError, require, require_number, summarize_error
from cfxlab.models.adapters.user_transform import UserTransform
from cfxlab.models.classifier import ClassifierSpec
from cfxlab.models.loading.checkpoints import extract_weights
from cfxlab.models.loading.loaded_model import GUESSABLE_FIELDS, IMAGENET_RESIZE, LoadedModel

COLOR_MODES = ("rgb", "bgr", "grey")
# The key prefixes and the preprocessing of the checkpoints of facebookresearch/visual-counterfactuals.
AUTHORS_PREFIXES = ("model.vgg.", "model.resnet.")
AUTHORS_PREPROCESS = Preprocess((224, 224), 256, antialias=False, mean=(0.471, 0.460, 0.454), std=(0.267, 0.266, 0.271))


def extract_preprocess(content: Mapping[str, Any], path: Path) -> Preprocess | None:
    """Return the preprocessing that the `content` of the checkpoint at `path` stores or implies, or None."""
    weights = {}
    with suppress(UserError):  # the weights may be stored under a key that only model.weights names
        weights = extract_weights(content, path)
    try:
        if isinstance(content.get("cfxlab_preprocess"), str):
            return deserialize_preprocess(json.loads(content["cfxlab_preprocess"]))
        weights = {key.removeprefix("module."): value for key, value in weights.items()}
        if "normalizer.new_mean" in weights:  # MadryLab's robust models
            mean, std = (weights[f"normalizer.new_{name}"].view(3).tolist() for name in ("mean", "std"))
            return Preprocess(resize=IMAGENET_RESIZE, mean=mean, std=std)
    except (TypeError, ValueError, KeyError, RuntimeError, AttributeError) as error:
        raise UserError(f"The preprocessing stored in {path} is corrupt: {summarize_error(error)}") from error
    if "pytorch-lightning_version" in content and weights and all(key.startswith(AUTHORS_PREFIXES) for key in weights):
        return AUTHORS_PREPROCESS
    return None


def resolve_preprocessing(
    spec: ClassifierSpec, loaded: LoadedModel, overrides: Mapping[str, Any], transform: Any
) -> ClassifierSpec:
    """Return `spec` with the user's transform or, without one, with the loaded preprocessing and the user's fields.

    Args:
        spec: The spec to update.
        loaded: The model with the preprocessing of its source.
        overrides: The fields of `Preprocess`, and the `color_mode`, that the user stated.
        transform: The user's transform, or None.
    """
    if transform is not None:
        return replace(spec.with_transform(UserTransform(transform)), preprocess_origin="read from your transform")
    origin = f"{', '.join(overrides)} as given, the rest {loaded.origin}" if overrides else loaded.origin
    overrides = _expand_resize(overrides, loaded)
    stated_fields = set(overrides) | ({"squash"} if "resize" in overrides else set())
    is_fully_stated = stated_fields >= GUESSABLE_FIELDS
    guessed_fields = loaded.guessed_fields - stated_fields
    # If all fields are stated, the source's transform is not probed, so an unsupported one raises no error.
    source_transform = UserTransform(loaded.transform) if loaded.transform and not is_fully_stated else None
    if source_transform and not overrides:
        return replace(spec.with_transform(source_transform), preprocess_origin=origin)
    source = source_transform or loaded
    if overrides.keys() & {"size", "resize"} == {"size"} and "resize" in guessed_fields:
        overrides["resize"] = None  # no margin is cropped, unless the images refute that
    if {"mean", "std"} <= guessed_fields and "color_mode" not in overrides and source.color_mode == "rgb":
        guessed_fields |= {"color_mode"}
    color_mode = overrides.pop("color_mode", source.color_mode)
    require(color_mode in COLOR_MODES, f"model.preprocess.color_mode must be rgb, bgr or grey, but is {color_mode!r}.")
    # A timm module with its published head and no checkpoint is described by its config.
    config_class_count = (getattr(loaded.network, "pretrained_cfg", None) or {}).get("num_classes")
    has_config = not loaded.checkpoint and config_class_count == getattr(loaded.network, "num_classes", -1)
    return replace(
        spec,
        preprocess=_apply_overrides(source.preprocess, overrides) if overrides else source.preprocess,
        color_mode=color_mode,
        preprocess_origin="as given" if is_fully_stated else origin,
        guessed_fields=guessed_fields,
        needs_evidence=not has_config and ("size" in guessed_fields or not stated_fields),
    )


def _expand_resize(overrides: Mapping[str, Any], loaded: LoadedModel) -> dict[str, Any]:
    """Return `overrides` with the fields that a lone `size` or `resize` implies: those of torchvision's `Resize`."""
    resize = overrides.get("resize")
    defaults = {"interpolation": "bilinear"} if "resize" in loaded.guessed_fields else {}
    if resize is None and "size" in overrides:
        return defaults | dict(overrides)
    if resize is None or "size" in overrides:
        return dict(overrides)
    if not isinstance(resize, Sequence):
        require_number("model.preprocess.resize", resize, 1)
        if "size" not in loaded.guessed_fields and resize >= min(loaded.preprocess.size):
            return dict(overrides)
    return defaults | {"size": resize, **overrides}


def _apply_overrides(preprocess: Preprocess, overrides: Mapping[str, Any]) -> Preprocess:
    """Replace the user's fields. A new `size` without `resize` keeps the crop fraction."""
    valid_keys = [*(field.name for field in fields(Preprocess)), "color_mode"]
    for key in overrides:
        require(key in valid_keys, f"model.preprocess has no key {key!r}. Its keys are {', '.join(valid_keys)}.")
    if not isinstance(preprocess, ScaledPreprocess) or overrides.keys() & {"resize", "squash"}:
        preprocess = preprocess.to_preprocess()
    preprocess = preprocess.with_size(overrides["size"]) if "size" in overrides else preprocess
    if not isinstance(shape := overrides.get("resize"), Sequence):
        return replace(preprocess, **overrides)
    require(len(shape) == 2, f"model.preprocess.resize must be a side or [height, width], but is {shape!r}.")
    shape = Preprocess(shape).size
    squashed = replace(preprocess, **{**overrides, "resize": min(shape), "squash": True})
    return squashed if shape == squashed.size else MeasuredPreprocess(**vars(squashed), squashed=shape)
