"""Load a classifier from a name, a directory, a file or an object, with or without a checkpoint."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from cfxlab.data.images.preprocess import Preprocess
from cfxlab.errors import UserError, require
from cfxlab.models.adapters.black_box import BlackBoxNetwork, ExportedNetwork, FunctionNetwork
from cfxlab.models.adapters.user_transform import UserTransform
from cfxlab.models.classifier import Classifier, ClassifierSpec
from cfxlab.models.loading.checkpoints import WRAPPER_PATTERN, detect_file_format
from cfxlab.models.loading.class_names import extract_class_names, read_classes
from cfxlab.models.loading.hub import ADAPTER_CONFIG, SAVED_WEIGHT_FILES
from cfxlab.models.loading.onnx_files import load_onnx
from cfxlab.models.loading.preprocessing import resolve_preprocessing
from cfxlab.models.loading.sources import load_from_name, load_from_object
from cfxlab.utils.files import fetch_file


@torch.inference_mode(False)
def load_classifier(
    name: str | Path | Callable[..., Any] | None = None,
    checkpoint: str | Path | None = None,
    *,
    network: Callable[..., Any] | None = None,
    classes: Sequence[str] | str | Path | None = None,
    cut: str | None = None,
    merge: int | None = None,
    preprocess: Mapping[str, Any] | Callable[..., Any] | None = None,
    fit: bool | None = False,
    output: str | int | None = None,
    probabilities: bool | None = None,
    multi_label: bool | None = None,
    label: str | None = None,
    weights: str | None = None,
    arguments: Mapping[str, Any] | None = None,
) -> Classifier:
    """Load a frozen classifier on the CPU. A module that is passed in is copied, and never modified.

    Args:
        name: A timm name, `torchvision/NAME`, a Hugging Face name or directory, an ONNX file, or a `network` value.
        checkpoint: A file, a URL, `hf://owner/repo/file`, or a directory written by `save_pretrained`. Without one,
            a named model gets its ImageNet weights.
        network: A module, an exported program or a function from normalized images [n, channels, h, w] to scores.
        classes: The class names in the model's order, as a list or a file.
        cut: The trunk's last layer, for cell swaps.
        merge: The number of positions of that layer along a cell's side.
        preprocess: Fields of `Preprocess` that override the model's, or your own transform or image processor.
        fit: Whether to fit the last layer to the dataset that the classifier is used with. `None` does so for the
            ImageNet weights of a plain timm or torchvision name, and for a model that has no last layer.
        output: The key, attribute or index of the class scores, if the network returns several outputs.
        probabilities: Whether those scores are probabilities. `None` detects it.
        multi_label: Whether each score is an independent binary label. `None` detects it, except from raw logits.
        label: The label of a multi-label model to explain if the target names none.
        weights: The weight set to load, if the checkpoint holds several. Weights outside it may then be unused.
        arguments: Constructor arguments for a named model.

    Returns:
        The classifier.
    """
    if not isinstance(name, str | Path | None):
        network = name
        name = None
    require(
        network is not None or name or checkpoint, "Name a model, such as model.name=resnet18, or give model.network."
    )
    stated_fields = preprocess if isinstance(preprocess, Mapping) else {"transform": preprocess}
    overrides = {key: value for key, value in stated_fields.items() if value is not None}
    transform = overrides.pop("transform", None)
    require(
        transform is None or not overrides, f"model.preprocess has a transform, so leave {', '.join(overrides)} unset."
    )
    if network is None and not name and Path(str(checkpoint)).expanduser().is_dir():
        name = Path(str(checkpoint))
        checkpoint = None
    checkpoint_path = _resolve_checkpoint(checkpoint) if checkpoint else None
    if network is not None:
        require(not arguments, "model.arguments is for a named model. Give model.network its arguments directly.")
        require(
            not (checkpoint_path and checkpoint_path.is_dir()),
            f"{checkpoint} is a PEFT adapter. Load it with peft.PeftModel.from_pretrained, and pass the result.",
        )
        loaded = load_from_object(network, checkpoint_path, weights)
        display_name = "the function" if isinstance(loaded.network, FunctionNetwork) else type(loaded.network).__name__
    elif onnx_path := _find_onnx_file(checkpoint_path) or _find_onnx_file(name):
        require(checkpoint_path in (None, onnx_path), "An ONNX file holds its weights. Unset model.checkpoint.")
        loaded = load_onnx(onnx_path)
        display_name = onnx_path.name
    else:
        loaded = load_from_name(
            name,
            checkpoint_path,
            size=_get_stated_size(overrides, transform),
            weight_set_name=weights,
            arguments=dict(arguments or {}),
            fit=fit,
        )
        display_name = str(name)

    if cut and str(cut) not in dict(loaded.network.named_modules()):
        cut = re.sub(WRAPPER_PATTERN, "", str(cut))  # the copied network has no wrappers
    class_names = read_classes(classes) if classes else extract_class_names(loaded.checkpoint_content or {})
    spec = ClassifierSpec(
        preprocess=loaded.preprocess,
        name=display_name,
        classes=tuple(class_names or loaded.classes or ()),
        label=None if label is None else str(label),
        cut=cut,
        merge=merge,
        output=output,
        multi_label=True if label is not None and multi_label is None else multi_label,
        probabilities=probabilities,
        fit=loaded.needs_fit if fit is None else fit,
        is_fit_optional=fit is None and loaded.has_imagenet_head,
        checkpoint=(loaded.checkpoint, weights) if loaded.checkpoint else None,
        origin=loaded.record_origin(),
    )
    spec = resolve_preprocessing(spec, loaded, overrides, transform)
    classifier = Classifier(loaded.network.cpu().float(), spec).requires_grad_(False)
    with suppress(UserError):  # a dataset may still determine the size or the output; otherwise the first use raises
        classifier.adapt()
    if classifier.label and classifier.classes and classifier.has_multiple_labels:
        return classifier.select_label(classifier.label)
    return classifier


def require_weights(classifier: Classifier) -> None:
    """Raise a `UserError` if the weights are inaccessible for training, or if the graph is fixed in eval mode."""
    require(
        not isinstance(classifier.network, BlackBoxNetwork | ExportedNetwork),
        f"{classifier.name} is not an ordinary nn.Module, so it can't be trained. Pass the module that it came from.",
    )


def _resolve_checkpoint(checkpoint: str | Path) -> Path:
    """Return the local file for `checkpoint`, the weights in such a directory, or a PEFT adapter's directory."""
    directory = Path(checkpoint).expanduser()
    if (directory / ADAPTER_CONFIG).is_file():
        return directory
    return fetch_file(next(filter(Path.is_file, map(directory.joinpath, SAVED_WEIGHT_FILES)), checkpoint))


def _find_onnx_file(source: str | Path | None) -> Path | None:
    """Return the local file for a path or a URL if it holds ONNX, or has no known format and the suffix `.onnx`."""
    has_suffix = str(source).lower().endswith(".onnx")
    if not source or not (has_suffix or "://" in str(source) or Path(source).expanduser().is_file()):
        return None
    path = fetch_file(source)
    file_format = detect_file_format(path)
    return path if file_format == "onnx" or (has_suffix and not file_format) else None


def _get_stated_size(overrides: Mapping[str, Any], transform: Any) -> Sequence[int] | None:
    """Return the height and width in the user's fields, or those to which their transform maps every image."""
    if transform is None:
        return Preprocess(overrides["size"]).size if "size" in overrides else None
    probed = UserTransform(transform)
    return None if probed.image_size else probed.preprocess.size
