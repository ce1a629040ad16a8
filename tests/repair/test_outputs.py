"""The files of a repaired model, read with the loader of the library that the original came from."""

import argparse
import collections
import json
import pathlib

import lightning
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from lightning.fabric.utilities.data import AttributeDict
from omegaconf import OmegaConf
from torch import nn

import cfxlab
from cfxlab.models.last_layer.search import require_last_layer
from cfxlab.models.trainable import create_trainable_copy, restore_network
from cfxlab.repair.outputs import (
    list_output_files,
    require_writable_outputs,
    round_to_stored_precision,
    serialize_repaired,
)
from cfxlab.training.linear_probe import replace_last_layer
from tests.models.exports import save_lora_adapter, save_onnx, save_transformers_model

PREPROCESS = {"size": 32, "resize": 32, "mean": 0.0, "std": 1.0}
IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def create_network(class_count=2, width=4, bias=True):
    layers = [nn.Conv2d(3, width, 1), nn.BatchNorm2d(width), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(width, class_count, bias)).eval()


class LightningNetwork(lightning.LightningModule):
    def __init__(self, config, output_directory=None):
        super().__init__()
        self.save_hyperparameters()
        self.model = create_network(config.num_classes, config.width)

    def forward(self, images):
        return self.model(images)


class FileCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def write_repaired(classifier, directory):
    """Perturb the trainable weights, and write the files. Return the classifier that a repair would measure."""
    trained = create_trainable_copy(classifier)
    for parameter in trained.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 20
    write_files(classifier, trained, directory)
    return round_to_stored_precision(trained).requires_grad_(False)


def write_files(original, repaired, directory):
    files = serialize_repaired(repaired)
    assert list(files) == list_output_files(original)
    directory.mkdir()
    for name, content in files.items():
        (directory / name).write_bytes(content)


def load_checkpoint(directory, content, network=None, **options):
    torch.save(content, directory / "best.pth")
    network = create_network() if network is None else network
    return cfxlab.load_classifier(network, directory / "best.pth", preprocess=PREPROCESS, **options)


def assert_same_logits(network, measured):
    output = network.float().eval()(measured.normalize(IMAGES))
    torch.testing.assert_close(getattr(output, "logits", output), measured(IMAGES), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}])
def test_serialize_repaired_nested_averages_are_repaired(tmp_path, options):
    teacher = create_network(width=6).state_dict()
    content = {
        "model": create_network().state_dict(),
        "ema": {"module": create_network().state_dict(), "updates": 5},
        "callbacks": [{"average": {"state": nn.DataParallel(create_network()).state_dict()}}],
        "torch_ema": {"shadow_params": list(create_network().parameters())},
        "pickled": create_network(),
        "teacher": {"model": teacher},
        "history": collections.defaultdict(collections.OrderedDict, seen={1, 2}, recent=collections.deque([1])),
        "scores": np.arange(4.0).reshape(2, 2),
    }
    torch.save(content, tmp_path / "best.pth", **options)
    classifier = cfxlab.load_classifier(create_network(), tmp_path / "best.pth", preprocess=PREPROCESS)
    expected = write_repaired(classifier, tmp_path / "out").network
    saved = torch.load(tmp_path / "out/model.pth", weights_only=False)
    for state in (saved["model"], saved["ema"]["module"], saved["pickled"].state_dict()):
        torch.testing.assert_close(state, expected.state_dict())
    torch.testing.assert_close(saved["callbacks"][0]["average"]["state"], nn.DataParallel(expected).state_dict())
    torch.testing.assert_close(saved["torch_ema"]["shadow_params"], list(expected.parameters()))
    torch.testing.assert_close(saved["teacher"]["model"], teacher)
    assert saved["ema"]["updates"] == 5
    assert saved["history"] == content["history"]
    assert saved["history"].default_factory is collections.OrderedDict
    assert np.array_equal(saved["scores"], content["scores"])


def test_serialize_repaired_pickled_call_is_not_run(tmp_path):
    content = {"model": create_network().state_dict(), "hook": FileCreator(tmp_path / "marker")}
    write_repaired(load_checkpoint(tmp_path, content), tmp_path / "out")
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("create_config", [argparse.Namespace, AttributeDict, lambda **keys: OmegaConf.create(keys)])
@pytest.mark.parametrize("classes", [None, ["x", "y", "z"]])
def test_serialize_repaired_lightning_checkpoint_loads(tmp_path, create_config, classes):
    config = create_config(num_classes=2, width=5, class_names=["a", "b"])
    module = LightningNetwork(config, pathlib.Path("runs"))
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.strategy.connect(module)
    trainer.save_checkpoint(tmp_path / "last.ckpt", weights_only=False)
    classifier = cfxlab.load_classifier(create_network(width=5), tmp_path / "last.ckpt", preprocess=PREPROCESS)
    measured = write_repaired(replace_last_layer(classifier, classes) if classes else classifier, tmp_path / "out")

    reloaded = LightningNetwork.load_from_checkpoint(tmp_path / "out/model.ckpt", weights_only=False)
    assert_same_logits(reloaded, measured)
    assert type(reloaded.hparams.config) is type(config)
    assert list(reloaded.hparams.config.class_names) == (classes or ["a", "b"])
    assert reloaded.hparams.output_directory == pathlib.Path("runs")


@pytest.mark.parametrize(
    ("key", "stored", "expected"),
    [
        ("classes", ("a", "b"), ("y", "x")),
        ("class_to_idx", {"b": 1, "a": 0}, {"y": 0, "x": 1}),
        ("id2label", {"1": "a", "2": "b"}, {"1": "y", "2": "x"}),
        ("idx_to_class", {0: "a", 1: "b"}, {0: "y", 1: "x"}),
    ],
)
def test_serialize_repaired_overridden_class_names_keep_form(tmp_path, key, stored, expected):
    content = {"model": create_network().state_dict(), "meta": {key: stored}}
    write_repaired(load_checkpoint(tmp_path, content, classes=["y", "x"]), tmp_path / "out")
    assert torch.load(tmp_path / "out/model.pth")["meta"][key] == expected
    assert cfxlab.load_classifier(create_network(), tmp_path / "out/model.safetensors").classes == ["y", "x"]


def test_serialize_repaired_fitted_layer_adds_bias(tmp_path):
    classifier = load_checkpoint(tmp_path, create_network(bias=False).state_dict(), create_network(bias=False))
    measured = write_repaired(replace_last_layer(classifier, "xyz"), tmp_path / "out")
    network = create_network(3)
    network.load_state_dict(torch.load(tmp_path / "out/model.pth"))
    assert_same_logits(network, measured)


def test_serialize_repaired_safetensors_keeps_metadata_and_all_labels(tmp_path):
    metadata = {"format": "pt", "author": "me"}
    safetensors.torch.save_file(create_network(3).state_dict(), tmp_path / "best.safetensors", metadata)
    classifier = cfxlab.load_classifier(create_network(3), tmp_path / "best.safetensors", classes=[*"abc"], label="b")
    write_repaired(classifier, tmp_path / "out")
    with safetensors.safe_open(tmp_path / "out/model.safetensors", "pt") as file:
        assert file.metadata().items() >= metadata.items()
        assert json.loads(file.metadata()["classes"]) == ["a", "b", "c"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_round_to_stored_precision_half_weights_equal_saved_ones(tmp_path, dtype, has_checkpoint):
    original = create_network().to(dtype)
    if has_checkpoint:
        classifier = load_checkpoint(tmp_path, original.state_dict())
    else:
        classifier = cfxlab.load_classifier(original, preprocess=PREPROCESS)
    measured = write_repaired(classifier, tmp_path / "out")
    saved = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    assert saved["0.weight"].dtype == dtype
    torch.testing.assert_close(saved, measured.network.state_dict(), atol=0, rtol=0, check_dtype=False)
    assert_same_logits(restore_network(measured), measured)


def test_round_to_stored_precision_overflow_raises():
    classifier = cfxlab.load_classifier(create_network().half(), preprocess=PREPROCESS)
    classifier.network[0].weight.fill_(1e6)
    with pytest.raises(cfxlab.UserError, match=r"0\.weight exceeds the range of torch\.float16"):
        round_to_stored_precision(classifier)


@pytest.mark.parametrize("prefix", [None, "", "net."])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_serialize_repaired_transformers_model_loads_completely(tmp_path, prefix, dtype):
    model, _ = save_transformers_model(tmp_path / "base")
    model.to(dtype).save_pretrained(tmp_path / "base")
    checkpoint = None if prefix is None else tmp_path / "best.ckpt"
    if checkpoint:
        torch.save({"state_dict": model.state_dict(prefix=prefix)}, checkpoint)
    measured = write_repaired(
        cfxlab.load_classifier(tmp_path / "base", checkpoint, classes=[*"wxyz"]), tmp_path / "out"
    )

    reloaded, loading_info = type(model).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not loading_info["missing_keys"]
    assert reloaded.dtype == dtype
    assert reloaded.config.id2label == dict(enumerate("wxyz"))
    assert_same_logits(reloaded, measured)
    assert_same_logits(cfxlab.load_classifier(tmp_path / "out").network, measured)
    saved_keys = safetensors.torch.load_file(tmp_path / "out/model.safetensors").keys()
    assert saved_keys == model.state_dict(prefix=prefix or "").keys()


def test_serialize_repaired_transformers_model_with_other_head_has_no_config(tmp_path):
    model, _ = save_transformers_model(tmp_path / "base")
    model.classifier = nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.Linear(8, 4))
    assert list_output_files(cfxlab.load_classifier(model)) == ["model.safetensors"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("source", ["directory", "object"])
def test_serialize_repaired_peft_model_is_an_adapter(tmp_path, dtype, source):
    peft = pytest.importorskip("peft")
    model = save_lora_adapter(tmp_path, dtype)
    measured = write_repaired(
        cfxlab.load_classifier(tmp_path / "adapter" if source == "directory" else model), tmp_path / "out"
    )

    saved, original = (
        safetensors.torch.load_file(tmp_path / name / "adapter_model.safetensors") for name in ("out", "adapter")
    )
    assert {key: value.dtype for key, value in saved.items()} == {key: value.dtype for key, value in original.items()}
    base = type(model.get_base_model()).from_pretrained(tmp_path / "base")
    assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path / "out", torch_device="cpu"), measured)
    assert not (tmp_path / "out/README.md").exists()


@pytest.mark.parametrize("classes", [None, ["x", "y"]])
def test_serialize_repaired_timm_directory_loads(tmp_path, classes):
    model = timm.create_model("test_resnet", num_classes=3).bfloat16()
    timm.models.save_for_hf(model, tmp_path / "base", {"label_names": [*"abc"]}, safe_serialization=True)
    classifier = cfxlab.load_classifier(tmp_path / "base")
    measured = write_repaired(replace_last_layer(classifier, classes) if classes else classifier, tmp_path / "out")

    reloaded = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True)
    assert_same_logits(reloaded, measured)
    assert reloaded.pretrained_cfg["label_names"] == (classes or [*"abc"])
    assert safetensors.torch.load_file(tmp_path / "out/model.safetensors")["fc.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize("has_external_data", [False, True])
def test_serialize_repaired_onnx_keeps_signature_and_metadata(tmp_path, has_external_data):
    onnx = pytest.importorskip("onnx")
    runtime = pytest.importorskip("onnxruntime")
    metadata = {"names": "{0: 'a', 1: 'b'}", "license": "MIT"}
    (tmp_path / "original").mkdir()
    path = save_onnx(create_network(), tmp_path / "original/a.onnx", metadata=metadata)
    original = onnx.load(path)
    onnx.save(onnx.load(path), path, save_as_external_data=has_external_data, location="weights", size_threshold=20)
    classifier = cfxlab.load_classifier(path, preprocess=PREPROCESS, classes=["a", "c"])
    layer = require_last_layer(classifier)
    repaired = layer.with_weights(layer.weight.flip(0), layer.bias + 1)
    write_files(classifier, repaired, tmp_path / "out")
    assert list_output_files(classifier) == ["model.onnx", "model.onnx.data"][: 1 + has_external_data]

    onnx.checker.check_model(tmp_path / "out/model.onnx", full_check=True)
    saved = onnx.load(tmp_path / "out/model.onnx")
    assert (saved.graph.input, saved.graph.output) == (original.graph.input, original.graph.output)
    assert {entry.key: entry.value for entry in saved.metadata_props} == metadata | {"names": "{0: 'a', 1: 'c'}"}
    (logits,) = runtime.InferenceSession(tmp_path / "out/model.onnx").run(None, {"x": IMAGES.numpy()})
    expected = layer.compute_logits(layer.compute_features(IMAGES), layer.weight.flip(0), layer.bias + 1)
    torch.testing.assert_close(torch.from_numpy(logits), expected)


def test_require_writable_outputs_user_file_raises(tmp_path):
    classifier = load_checkpoint(tmp_path, create_network().state_dict())
    require_writable_outputs(classifier, tmp_path)
    (tmp_path / "model.pth").write_text("mine")
    with pytest.raises(cfxlab.UserError, match=r"model\.pth was not written by cfxlab"):
        require_writable_outputs(classifier, tmp_path)
