"""Write an ONNX network, with its external data if it has any."""

from pathlib import Path

from cfxlab.errors import UserError, summarize_error
from cfxlab.models.classifier import Classifier
from cfxlab.models.loading.onnx_files import OnnxNetwork, parse_literal
from cfxlab.models.writers.class_names import ClassNameUpdater
from cfxlab.models.writers.directories import collect_written_files

ONNX_FILE = "model.onnx"
EXTERNAL_DATA_FILE = "model.onnx.data"


def serialize_onnx(classifier: Classifier, network: OnnxNetwork) -> dict[str, bytes]:
    """Return the files of `network`, by name. They keep the original's inputs, outputs and metadata."""
    import onnx
    from onnx import external_data_helper

    model = network.read_model()
    names = parse_literal(network.metadata.get("names"))  # as Ultralytics stores them
    metadata = ClassNameUpdater(classifier, network.metadata).update_entries(network.metadata)
    if (updated_names := ClassNameUpdater(classifier, {"classes": names}).update_value(names)) is not names:
        metadata["names"] = repr(updated_names)
    for entry in model.metadata_props:
        entry.value = metadata.get(entry.key, entry.value)

    external_tensors = list(filter(external_data_helper.uses_external_data, model.graph.initializer))
    try:
        external_data_helper.load_external_data_for_model(model, str(network.path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise UserError(f"Cannot copy the external data of {network.path}: {summarize_error(error)}") from error
    for tensor in external_tensors:
        external_data_helper.set_external_data(tensor, EXTERNAL_DATA_FILE)

    def save_model(directory: Path) -> None:
        onnx.save_model(model, directory / ONNX_FILE)

    return collect_written_files(save_model)
