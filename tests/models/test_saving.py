"""Saving changed weights in the format of the original checkpoint."""

import argparse
import io

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import prune

import cfxlab
from cfxlab.models.saving import serialize_in_original_format


def create_network():
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))


def create_pruned_network():
    network = create_network()
    prune.l1_unstructured(network[0], "weight", 0.5)
    return network


def increment_weights(classifier):
    for weight in classifier.parameters():
        weight += 1
    return classifier


def get_dtypes(state_dict):
    return {key: value.dtype for key, value in state_dict.items()}


@pytest.mark.parametrize(
    "create_original",
    [
        create_network,
        create_pruned_network,
        lambda: create_network().half(),
        lambda: nn.DataParallel(create_network()),
        lambda: nn.ModuleDict({"model": create_network(), "loss": nn.CrossEntropyLoss(torch.ones(2))}),
    ],
)
@pytest.mark.parametrize("container", [None, "state_dict"])
def test_serialize_changed_weights_keeps_original_layout(tmp_path, create_original, container):
    original = create_original().state_dict()
    checkpoint = {container: original, "epoch": 2, "args": argparse.Namespace(a=1)} if container else original
    torch.save(checkpoint, tmp_path / "best.ckpt")
    classifier = increment_weights(cfxlab.load_classifier(create_network(), tmp_path / "best.ckpt"))
    files = serialize_in_original_format(classifier, "model.safetensors")

    assert get_dtypes(safetensors.torch.load(files["model.safetensors"])) == get_dtypes(original)
    saved_checkpoint = torch.load(io.BytesIO(files["model.ckpt"]), weights_only=False)
    create_original().load_state_dict(saved_checkpoint[container] if container else saved_checkpoint)
    for file_name, content in files.items():
        (tmp_path / file_name).write_bytes(content)
        reloaded = cfxlab.load_classifier(create_network(), tmp_path / file_name).network.state_dict()
        torch.testing.assert_close(reloaded, classifier.network.state_dict(), atol=2e-3, rtol=0)


def test_serialize_several_weight_sets_updates_all(tmp_path):
    torch.save(
        {"state_dict": create_network().state_dict(), "ema": create_network().state_dict()}, tmp_path / "best.pt"
    )
    classifier = increment_weights(cfxlab.load_classifier(create_network(), tmp_path / "best.pt"))
    saved = torch.load(io.BytesIO(serialize_in_original_format(classifier, "model.safetensors")["model.pt"]))
    torch.testing.assert_close(saved, dict.fromkeys(saved, classifier.network.state_dict()))


def test_serialize_transformers_model_writes_loadable_directory(tmp_path):
    transformers = pytest.importorskip("transformers")
    original_dir = tmp_path / "original"
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=32, num_labels=2, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(original_dir)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(original_dir)
    classifier = increment_weights(cfxlab.load_classifier(original_dir)).with_spec(classes=("a", "b"))
    for file_name, content in serialize_in_original_format(classifier, "model.safetensors").items():
        (tmp_path / file_name).write_bytes(content)

    original_weights = safetensors.torch.load_file(original_dir / "model.safetensors")
    assert safetensors.torch.load_file(tmp_path / "model.safetensors").keys() == original_weights.keys()
    assert (tmp_path / "preprocessor_config.json").exists()
    reloaded = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
    torch.testing.assert_close(reloaded.state_dict(), classifier.network.state_dict())
