"""Serialize a classifier's weights, in cfxlab's format or in the format that they came in."""

import json
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from torch import Tensor

from cfxlab.errors import require
from cfxlab.models.adapters.black_box import BlackBoxNetwork, ExportedNetwork
from cfxlab.models.classifier import Classifier
from cfxlab.models.loading.architectures import INCEPTION_NAMES
from cfxlab.models.loading.checkpoints import Weights
from cfxlab.models.loading.onnx_files import OnnxNetwork
from cfxlab.models.loading.optional_imports import is_peft_model, is_transformers_model
from cfxlab.models.trainable import unmerge_adapter
from cfxlab.models.writers.checkpoints import UpdatedCheckpoint, copy_tensor
from cfxlab.models.writers.onnx_files import serialize_onnx
from cfxlab.models.writers.repositories import (
    redirect_transformers_weights,
    serialize_adapter,
    serialize_timm_config,
    serialize_transformers_model,
)

TORCH_SUFFIXES = (".pth", ".ckpt", ".bin")  # these are kept, and any other becomes .pt
TRANSFORMERS_WEIGHTS_FILE = "transformers.safetensors"


def serialize_classifier(
    classifier: Classifier, weights: Weights | None = None, original_metadata: Mapping[str, str] | None = None
) -> bytes:
    """Return a safetensors file from which `load_classifier` restores the weights, classes and preprocessing.

    Args:
        classifier: The source of the classes and the preprocessing.
        weights: The tensors. The default is the network's state dict.
        original_metadata: The metadata of the user's file, which is kept except for the preprocessing.
    """
    metadata = {"format": "1", "classes": json.dumps(classifier.labels or classifier.classes)}
    metadata |= {key: value for key, value in (original_metadata or {}).items() if not key.startswith("cfxlab_")}
    metadata["cfxlab_preprocess"] = json.dumps(vars(classifier.preprocess))
    if classifier.adapter and classifier.adapter.color_mode != "rgb":
        metadata["cfxlab_colours"] = classifier.adapter.color_mode
    if classifier.name in INCEPTION_NAMES:
        metadata["transform_input"] = str(classifier.network.transform_input)
    weights = {key: copy_tensor(value) for key, value in (weights or classifier.network.state_dict()).items()}
    return safetensors.torch.save(weights, metadata)


def serialize_in_original_format(classifier: Classifier, file_name: str) -> dict[str, bytes]:
    """Serialize updated weights so that the code that loaded the original model can load them.

    The safetensors file `file_name` has the original's keys, including any prefix, and its dtypes. A torch checkpoint
    also yields a torch file, and a model of transformers, timm or PEFT yields the other files of its directory.
    An ONNX file, or the directory of a PEFT adapter, yields only files of its own format.

    Returns:
        The contents by file name. The first file holds the weights.
    """
    if isinstance(classifier.network, OnnxNetwork):
        return serialize_onnx(classifier, classifier.network)
    require(
        not isinstance(classifier.network, BlackBoxNetwork | ExportedNetwork),
        f"{classifier.name} is neither an ordinary nn.Module nor an ONNX file, so its weights can't be saved.",
    )
    classifier = unmerge_adapter(classifier)
    network = classifier.network
    origin = classifier.spec.origin
    weights = {
        key: copy_tensor(value).to(origin.get_stored_dtype(key, value))
        for key, value in network.state_dict().items()
        if isinstance(value, Tensor)
    }
    files = serialize_transformers_model(classifier, weights) if is_transformers_model(network) else {}
    if classifier.spec.checkpoint:
        return _add_checkpoint_files(files, classifier, classifier.spec.checkpoint[0], file_name)
    if is_peft_model(network) and not origin.fitted_layer:
        files = serialize_adapter(classifier, weights)
        if origin.repository:
            return files
    elif origin.repository and origin.repository.library == "timm":
        files = serialize_timm_config(classifier, origin.repository)
    return {file_name: files.get(file_name) or serialize_classifier(classifier, weights)} | files


def _add_checkpoint_files(
    library_files: dict[str, bytes], classifier: Classifier, path: Path, file_name: str
) -> dict[str, bytes]:
    """Return the files that replace the checkpoint at `path`, followed by the `library_files` of transformers."""
    checkpoint = UpdatedCheckpoint(classifier, path)
    files = {file_name: serialize_classifier(classifier, checkpoint.main_weights, checkpoint.metadata)}
    if checkpoint.is_torch_file:
        suffix = path.suffix if path.suffix in TORCH_SUFFIXES else ".pt"
        files[Path(file_name).with_suffix(suffix).name] = checkpoint.serialize()
    # `from_pretrained` ignores keys with a prefix, and initializes their layers at random.
    content = library_files.get(file_name)
    if content and safetensors.torch.load(content).keys() != checkpoint.main_weights.keys():
        library_files = redirect_transformers_weights(library_files, file_name, TRANSFORMERS_WEIGHTS_FILE)
    return files | {name: content for name, content in library_files.items() if name not in files}
