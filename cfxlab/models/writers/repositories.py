"""Write the directories that transformers, PEFT and timm load."""

import copy
import json
from pathlib import Path
from typing import Any

import torch

from cfxlab.models.classifier import Classifier
from cfxlab.models.loading.checkpoints import Weights
from cfxlab.models.origin import Repository
from cfxlab.models.trainable import restore_network
from cfxlab.models.writers.class_names import ClassNameUpdater, get_output_names
from cfxlab.models.writers.directories import collect_written_files
from cfxlab.utils.files import read_json

CONFIG_FILE = "config.json"
MODEL_CARD_FILE = "README.md"  # PEFT writes an empty template
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"


def serialize_transformers_model(classifier: Classifier, weights: Weights) -> dict[str, bytes]:
    """Serialize `weights` with `save_pretrained`, which alone restores the keys that transformers renames on loading.

    Returns:
        The files by name. There are none if `from_pretrained` would build other layers, as for a replaced head.
    """
    network: Any = restore_network(classifier)
    if names := get_output_names(classifier):
        network.config.id2label = dict(enumerate(names))
        network.config.label2id = {name: index for index, name in enumerate(names)}
    if classifier.spec.origin.fitted_layer:
        network.config.problem_type = None  # the fitted classes are mutually exclusive
    if not getattr(network, "peft_config", None) and not _matches_config(network):
        return {}
    return _save_pretrained(classifier, network, state_dict=dict(weights))


def serialize_adapter(classifier: Classifier, weights: Weights) -> dict[str, bytes]:
    """Return the files of the adapters of a `PeftModel` with the state dict `weights`, the adapter's weights first."""
    files = _save_pretrained(classifier, classifier.network, state_dict=dict(weights), save_embedding_layers=False)
    repository = classifier.spec.origin.repository
    # A config.json makes transformers expect the base model's weights beside it, so only an existing one is kept.
    if repository and (config_path := repository.find_file(CONFIG_FILE)):
        config = read_json(config_path)
        files[CONFIG_FILE] = _encode_json(ClassNameUpdater(classifier, config).update_entries(config))
    return dict(sorted(files.items(), key=lambda item: item[0] != ADAPTER_WEIGHTS_FILE))


def serialize_timm_config(classifier: Classifier, repository: Repository) -> dict[str, bytes]:
    """Return the config.json of a timm `repository` with the current classes and constructor arguments, by name."""
    if not (config_path := repository.find_file(CONFIG_FILE)):
        return {}
    config = read_json(config_path)
    names = get_output_names(classifier)
    if arguments := dict(config.get("model_args") or {}) | dict(repository.arguments):
        config["model_args"] = arguments
    if names:
        for section in (config, config.get("pretrained_cfg", {}), arguments):
            if "num_classes" in section:
                section["num_classes"] = len(names)
            if section.get("label_names", section.get("labels")) != names:
                for key in ("label_names", "labels", "label_descriptions"):
                    section.pop(key, None)
        config |= {"num_classes": len(names), "label_names": names}
    return {CONFIG_FILE: _encode_json(config)}


def redirect_transformers_weights(files: dict[str, bytes], file_name: str, new_name: str) -> dict[str, bytes]:
    """Return `files` with the weights `file_name` renamed to `new_name`, where the config makes transformers look."""
    config = json.loads(files[CONFIG_FILE]) | {"transformers_weights": new_name}
    renamed = {new_name if name == file_name else name: content for name, content in files.items()}
    return renamed | {CONFIG_FILE: _encode_json(config)}


def _matches_config(network: Any) -> bool:
    """Return whether the class of a transformers model builds the same parameters from its config."""
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            expected = type(network)(copy.deepcopy(network.config))
    except Exception:  # a user's subclass may take further arguments
        return True
    expected_shapes = {key: value.shape for key, value in expected.state_dict().items()}
    return expected_shapes == {key: value.shape for key, value in network.state_dict().items()}


def _save_pretrained(classifier: Classifier, network: Any, **options: Any) -> dict[str, bytes]:
    """Return the files of `network.save_pretrained`, and those of the classifier's image processor."""
    processor: Any = classifier.transform and classifier.transform.transform

    def save_files(directory: Path) -> None:
        network.save_pretrained(str(directory), **options)
        if hasattr(processor, "save_pretrained"):
            processor.save_pretrained(directory)

    return {name: content for name, content in collect_written_files(save_files).items() if name != MODEL_CARD_FILE}


def _encode_json(content: Any) -> bytes:
    return (json.dumps(content, indent=2, default=list) + "\n").encode()
