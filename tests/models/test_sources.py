"""Models from transformers, timm directories, ONNX files, exported programs and functions match their originals."""

import json
import sys
import zipfile

import numpy as np
import pytest
import timm
import torch
from torch import nn

import cfxlab
from cfxlab.models.graph.feature_extractor import FeatureExtractor
from cfxlab.models.saving import serialize_classifier
from cfxlab.training.prepare import prepare_classifier
from tests.models.exports import CLASS_NAMES, save_onnx, save_transformers_model
from tests.models.layouts import CreatesFileOnUnpickle
from tests.models.networks import (
    IDENTITY_PREPROCESS,
    ForwardWrapper,
    Net,
    create_noise_image,
    load_test_classifier,
    open_dataset,
    split_classifier,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

IMAGE = create_noise_image(np.random.default_rng(0), 70, 45)


def assert_probabilities_close(actual, expected):
    torch.testing.assert_close(actual.softmax(1), expected.softmax(1), atol=1e-5, rtol=1e-4)


@torch.no_grad()
def test_load_classifier_transformers_directory_or_object_matches_original(tmp_path, image_root):
    model, processor = save_transformers_model(tmp_path / "model")
    expected = model(**processor(IMAGE, return_tensors="pt")).logits
    for classifier in (
        cfxlab.load_classifier(str(tmp_path / "model"), fit=None),
        cfxlab.load_classifier(type(model).from_pretrained(tmp_path / "model")),
        cfxlab.load_classifier(model, preprocess=processor),
    ):
        split_classifier(classifier, *open_dataset(image_root))
        assert classifier.classes == CLASS_NAMES
        assert_probabilities_close(classifier.classify([IMAGE]), expected)


@torch.no_grad()
def test_serialize_classifier_fitted_transformers_model_round_trips(tmp_path, image_root):
    save_transformers_model(tmp_path / "model")
    fitted = prepare_classifier(cfxlab.load_classifier(tmp_path / "model", fit=True), *open_dataset(image_root))
    (tmp_path / "fitted.safetensors").write_bytes(serialize_classifier(fitted))
    reloaded = cfxlab.load_classifier(tmp_path / "model", tmp_path / "fitted.safetensors")
    assert reloaded.classes == ["1 red", "2 green", "3 blue"]
    assert_probabilities_close(reloaded.classify([IMAGE]), fitted.classify([IMAGE]))


def test_load_classifier_headless_backbone_requires_fit(tmp_path):
    save_transformers_model(tmp_path, "ResNetModel")
    assert cfxlab.load_classifier(tmp_path, fit=None).spec.fit
    with pytest.raises(cfxlab.UserError, match="no trained last layer"):
        cfxlab.load_classifier(tmp_path)


def test_load_classifier_directory_with_code_raises_without_executing(tmp_path):
    model_dir = tmp_path / "model"
    marker_path = tmp_path / "ran"
    save_transformers_model(model_dir)
    (model_dir / "model.safetensors").unlink()
    torch.save({"weight": CreatesFileOnUnpickle(marker_path)}, model_dir / "pytorch_model.bin")
    with pytest.raises(cfxlab.UserError, match="would run code"):
        cfxlab.load_classifier(model_dir)
    (model_dir / "custom.py").write_text(f"import os\nos.mkdir({str(marker_path)!r})")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (model_dir / "config.json").write_text(json.dumps(config))
    with pytest.raises(cfxlab.UserError, match="code of its own"):
        cfxlab.load_classifier(model_dir)
    assert not marker_path.exists()


@pytest.mark.parametrize("prefix", ["", "local-dir:"])
@torch.no_grad()
def test_load_classifier_timm_directory_matches_original(tmp_path, prefix):
    model = timm.create_model("test_efficientnet", num_classes=4).eval()
    timm.models._hub.save_for_hf(model, tmp_path, model_config={"label_names": CLASS_NAMES}, safe_serialization=True)
    classifier = cfxlab.load_classifier(f"{prefix}{tmp_path}", fit=None)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    assert (classifier.classes, classifier.spec.fit) == (CLASS_NAMES, False)
    torch.testing.assert_close(classifier.classify([IMAGE]), model(transform(IMAGE)[None]))


@pytest.mark.parametrize(
    ("forward", "example", "dynamic_batch"),
    [
        (lambda net, x: net(x), torch.zeros(2, 3, 32, 32), True),
        (lambda net, x: net(x).softmax(1), torch.zeros(1, 3, 32, 32), False),
        (lambda net, x: (net(x), net(x).argmax(1)), torch.zeros(4, 3, 32, 32), False),
        (lambda net, x: net(x.permute(0, 3, 1, 2) / 255), torch.zeros(2, 32, 32, 3, dtype=torch.uint8), True),
    ],
)
@torch.no_grad()
def test_load_classifier_onnx_file_matches_original(tmp_path, forward, example, dynamic_batch):
    net = Net()
    images = torch.randint(256, (5, 3, 32, 32)) / 255
    path = save_onnx(ForwardWrapper(net, forward), tmp_path / "net.onnx", example, dynamic_batch)
    preprocess = {"mean": 0, "std": 1} if example.is_floating_point() else {}
    for classifier in (
        cfxlab.load_classifier(path, preprocess=preprocess, fit=None),
        cfxlab.load_classifier("resnet18", path, preprocess=preprocess, fit=None),
    ):
        assert (classifier.preprocess.size, classifier.spec.fit) == ((32, 32), False)
        assert_probabilities_close(classifier(images), net(images))


@torch.no_grad()
def test_load_classifier_onnx_external_data_reads_weights_and_label_names(tmp_path, image_root):
    onnx = pytest.importorskip("onnx")
    weight_hashes = []
    images = torch.rand(3, 3, 32, 32)
    for model_dir in (tmp_path / "first", tmp_path / "second"):
        model_dir.mkdir()
        net = Net()
        path = save_onnx(nn.Sequential(net, nn.Sigmoid()).eval(), model_dir / "net.onnx")
        model = onnx.load(path)
        onnx.helper.set_model_props(model, {"names": "{0: 'cat', 1: 'dog', 2: 'ox'}"})
        onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
        classifier = prepare_classifier(load_test_classifier(path).select_label("dog"), *open_dataset(image_root))
        torch.testing.assert_close(classifier(images).softmax(1)[:, 1], net(images)[:, 1].sigmoid())
        weight_hashes.append(classifier.fingerprint.weights)
    assert weight_hashes[0] != weight_hashes[1]
    (model_dir / "weights").unlink()
    with pytest.raises(cfxlab.UserError, match="external data"):
        load_test_classifier(path)


@pytest.mark.parametrize("dynamic_batch", [True, False])
@torch.no_grad()
def test_load_classifier_exported_program_matches_original(image_root, dynamic_batch):
    net = Net()
    images = torch.rand(5, 3, 32, 32)
    shapes = [{0: torch.export.Dim.DYNAMIC}] if dynamic_batch else None
    program = torch.export.export(nn.Sequential(net, nn.Softmax(1)), (images[:2],), dynamic_shapes=shapes)
    for model in (program, program.module()):
        classifier = cfxlab.load_classifier(model, preprocess={"mean": 0, "std": 1, "resize": 32})
        classifier = prepare_classifier(classifier, *open_dataset(image_root))
        assert_probabilities_close(classifier(images), net(images))
    if dynamic_batch:
        split = split_classifier(classifier, *open_dataset(image_root))
        assert_probabilities_close(split.head(split.trunk(images)), net(images))
    else:
        with pytest.raises(cfxlab.UserError, match=r"fixed one.*solver=transplant"):
            split_classifier(classifier, *open_dataset(image_root))


def test_load_classifier_exported_file_raises_with_loading_code(tmp_path):
    path = tmp_path / "program.pt2"
    torch.export.save(torch.export.export(Net(), (torch.rand(2, 3, 32, 32),)), path)
    for arguments in ([str(path)], ["resnet18", path]):
        with pytest.raises(cfxlab.UserError, match=r"load_classifier\(torch.export.load\('.*program.pt2'\)\)"):
            cfxlab.load_classifier(*arguments)


def test_load_classifier_torchscript_raises_with_export_hint(tmp_path):
    path = tmp_path / "script.pt"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("script/constants.pkl", b"")
    scripted = torch.jit.ScriptModule()
    for arguments in ([str(path)], ["resnet18", path], [Net(), path], [scripted], [nn.Sequential(scripted)]):
        with pytest.raises(cfxlab.UserError, match=r"TorchScript.*torch\.export"):
            cfxlab.load_classifier(*arguments)


@pytest.mark.parametrize("channels_last", [False, True])
def test_load_classifier_numpy_function_matches_original(channels_last):
    net = Net().requires_grad_(False)
    images = torch.rand(3, 3, 32, 32)

    def predict(batch):
        return net(torch.from_numpy(batch.transpose(0, 3, 1, 2) if channels_last else batch)).softmax(1).numpy()

    assert_probabilities_close(load_test_classifier(predict)(images), net(images))


def test_white_box_methods_onnx_model_raise_before_caching(tmp_path, image_root):
    classifier = cfxlab.load_classifier(save_onnx(Net(), tmp_path / "net.onnx"))
    dataset, cache, device = open_dataset(image_root)
    cached_paths = set(cache.directory.rglob("*"))
    with pytest.raises(cfxlab.UserError, match=r"an ONNX file exposes none.*solver=transplant"):
        split_classifier(classifier, dataset, cache, device)
    assert set(cache.directory.rglob("*")) == cached_paths
    with pytest.raises(cfxlab.UserError, match=r"need gradients.*solver=transplant"):
        FeatureExtractor(classifier)


@pytest.mark.parametrize(
    ("module", "extra", "name"), [("transformers", "transformers", "."), ("onnxruntime", "onnx", "net.onnx")]
)
def test_load_classifier_missing_dependency_names_extra(tmp_path, monkeypatch, module, extra, name):
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    (tmp_path / "net.onnx").touch()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(cfxlab.UserError, match=rf"pip install 'cfxlab\[{extra}\]'"):
        cfxlab.load_classifier(tmp_path / name, preprocess=IDENTITY_PREPROCESS)
