"""The files of a repaired model: their names, their precision and their content."""

import copy
from pathlib import Path

import torch

from cfxlab.core.records import MODEL_FILE
from cfxlab.errors import require
from cfxlab.models.classifier import Classifier
from cfxlab.models.origin import get_named_tensors
from cfxlab.models.saving import serialize_in_original_format
from cfxlab.models.trainable import unmerge_adapter
from cfxlab.utils.manifest import ManagedDirectory


def list_output_files(classifier: Classifier) -> list[str]:
    """Return the names of the files that a repair of `classifier` writes. The first holds the weights.

    This serializes the unrepaired model, so a model that can't be saved raises its error before any training.
    """
    return list(serialize_in_original_format(classifier, MODEL_FILE))


def require_writable_outputs(classifier: Classifier, output_directory: Path) -> None:
    """Raise a `UserError` if a repair of `classifier` would overwrite a file that cfxlab didn't write."""
    ManagedDirectory(output_directory).require_writable(list_output_files(classifier))


@torch.inference_mode(False)
@torch.no_grad()
def round_to_stored_precision(classifier: Classifier) -> Classifier:
    """Return an unprepared float32 copy with exactly the weights that the user gets from the saved files.

    Each tensor is rounded to its dtype in the user's file, and to its dtype in the user's module. An ONNX network
    already has the precision of its file.
    """
    result = copy.deepcopy(unmerge_adapter(classifier).with_spec())
    origin = result.spec.origin
    for name, tensor in get_named_tensors(result.network).items():
        for dtype in {origin.get_stored_dtype(name, tensor), origin.get_network_dtype(name, tensor)} - {tensor.dtype}:
            rounded = tensor.to(dtype)
            require(
                torch.equal(rounded.isinf(), tensor.isinf()),
                f"The repaired tensor {name} exceeds the range of {dtype}. Convert the model to float32 first.",
            )
            tensor.copy_(rounded)
    return result


def serialize_repaired(classifier: Classifier) -> dict[str, bytes]:
    """Return the content of each of the `list_output_files` of the repaired `classifier`, by name."""
    return serialize_in_original_format(round_to_stored_precision(classifier), MODEL_FILE)
