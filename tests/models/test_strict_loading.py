"""A checkpoint gives exactly the network that wrote it, with its class names, or is refused."""

import argparse
import io
import json

import numpy as np
import pytest
import timm
import torch
import torchvision
from omegaconf import OmegaConf
from PIL import Image
from torch import nn

import cfxlab
from cfxlab.models.graph.cut import cut_classifier
from cfxlab.models.saving import serialize_classifier, serialize_in_original_format
from cfxlab.models.trainable import create_trainable_copy
from cfxlab.repair.fine_tuning import RepairModule
from tests.models.exports import save_onnx
from tests.models.networks import Net, create_noise_image, load_test_classifier
from tests.support import read_records

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

CLASS_NAMES = ["c", "a", "b"]
IMAGE = create_noise_image(np.random.default_rng(0), 70, 45)


def get_weights(**modules):
    return nn.ModuleDict(modules).state_dict()


def save_checkpoint(directory, content):
    torch.save(content, directory / "a.pt")
    return directory / "a.pt"


@pytest.mark.parametrize(
    ("create_content", "message"),
    [
        (lambda net: get_weights(backbone=net, head=nn.Linear(3, 2)), r"head\.weight"),
        (lambda net: {"state_dict": get_weights(ema=net, head=nn.Linear(3, 2))}, r"head\.weight"),
        (lambda net: net.state_dict() | get_weights(head=nn.Linear(3, 2)), r"head\.weight"),
        (lambda net: net.state_dict() | {"temperature": torch.ones(())}, "temperature"),
        (lambda net: get_weights(net=net) | {"mean": torch.ones(3)}, "mean"),
        (lambda net: {"model": net.state_dict(), "head": nn.Linear(3, 2).state_dict()}, r"head\.weight"),
        (lambda net: get_weights(net=net, head=nn.ModuleDict({"features": Net().features[:1]})), r"head\.features"),
        (lambda net: get_weights(left=net, right=Net()), "several networks"),
    ],
)
def test_load_classifier_unused_weights_raise(tmp_path, create_content, message):
    with pytest.raises(cfxlab.UserError, match=message):
        load_test_classifier(Net(), checkpoint=save_checkpoint(tmp_path, create_content(Net())))


def test_load_classifier_named_weight_set_ignores_other_modules(tmp_path):
    net = Net()
    path = save_checkpoint(tmp_path, {"state_dict": get_weights(teacher=nn.Linear(3, 2), student=net)})
    classifier = load_test_classifier(Net(), checkpoint=path, weights="state_dict.student")
    torch.testing.assert_close(classifier.network.state_dict(), net.state_dict())


def test_load_classifier_training_state_is_not_a_weight(tmp_path):
    net = Net()
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.rand(1, 3, 32, 32)).sum().backward()
    optimizer.step()
    weights = get_weights(net=net, alias=net.fc, criterion=nn.BCEWithLogitsLoss(pos_weight=torch.ones(3)))
    content = {"state_dict": weights, "optimizer": optimizer.state_dict(), "rng": torch.get_rng_state()}
    classifier = load_test_classifier(Net(), checkpoint=save_checkpoint(tmp_path, content))
    torch.testing.assert_close(classifier.network.state_dict(), net.state_dict())


@pytest.mark.parametrize(
    ("name", "layer", "create_head"),
    [
        ("test_resnet", "fc", lambda: nn.Sequential(nn.Dropout(), nn.Linear(96, 3))),
        ("test_resnet", "fc", lambda: nn.Sequential(nn.Linear(96, 3, bias=False))),
        ("test_convnext", "head.fc", lambda: nn.Sequential(nn.Dropout(), nn.Linear(64, 3))),
        ("torchvision/mobilenet_v3_small", "classifier", lambda: nn.Sequential(nn.Dropout(), nn.Linear(576, 3))),
        ("torchvision/mnasnet0_5", "classifier", lambda: nn.Linear(1280, 3)),
    ],
)
@torch.no_grad()
def test_load_classifier_replaced_head_matches_original(tmp_path, name, layer, create_head):
    library, _, architecture = name.partition("/")
    network = torchvision.models.get_model(architecture) if library == "torchvision" else timm.create_model(name)
    network.set_submodule(layer, create_head())
    classifier = load_test_classifier(name, checkpoint=save_checkpoint(tmp_path, network.state_dict()))
    images = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(classifier(images), network.eval()(images))
    assert classifier.classes == []
    network.load_state_dict(torch.load(io.BytesIO(serialize_in_original_format(classifier, "a.safetensors")["a.pt"])))


def test_load_classifier_head_with_unrecorded_activation_raises(tmp_path):
    network = timm.create_model("test_resnet")
    network.fc = nn.Sequential(nn.Linear(96, 8), nn.GELU(), nn.Linear(8, 3))
    with pytest.raises(cfxlab.UserError, match=r"fc\.0\.weight.*model\.network"):
        cfxlab.load_classifier("test_resnet", save_checkpoint(tmp_path, network.state_dict()))


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ({"classes": np.array(CLASS_NAMES)}, CLASS_NAMES),
        ({"classes": np.array(CLASS_NAMES, object)}, CLASS_NAMES),
        ({"classes": np.array(CLASS_NAMES, "S")}, CLASS_NAMES),
        ({"classes": list(np.array(CLASS_NAMES))}, CLASS_NAMES),
        ({"classes": torch.tensor([7, 3, 5])}, ["7", "3", "5"]),
        ({"class_to_idx": dict(zip(np.array(["a", "b", "c"]), np.array([1, 2, 0]), strict=True))}, CLASS_NAMES),
        ({"hyper_parameters": OmegaConf.create({"classes": CLASS_NAMES})}, CLASS_NAMES),
        ({"cfg": OmegaConf.create({"classes": "${data.classes}", "data": {"classes": CLASS_NAMES}})}, CLASS_NAMES),
        ({"args": argparse.Namespace(classes=3, class_names=CLASS_NAMES)}, CLASS_NAMES),
    ],
)
def test_load_classifier_class_names_in_any_container_keep_order(tmp_path, entries, expected):
    path = save_checkpoint(tmp_path, {"model": Net().state_dict(), **entries})
    assert load_test_classifier(Net(), checkpoint=path).classes == expected


@pytest.mark.parametrize(
    "entries", [{"classes": set(CLASS_NAMES)}, {"a": {"classes": CLASS_NAMES}, "b": {"classes": CLASS_NAMES[::-1]}}]
)
def test_load_classifier_ambiguous_class_names_require_classes(tmp_path, entries):
    path = save_checkpoint(tmp_path, {"model": Net().state_dict(), **entries})
    with pytest.raises(cfxlab.UserError, match=r"model\.classes"):
        load_test_classifier(Net(), checkpoint=path)
    assert load_test_classifier(Net(), checkpoint=path, classes=CLASS_NAMES).classes == CLASS_NAMES


@pytest.mark.parametrize("size", [(64, 96), (32, 128)])  # the second has a square number of patches
@torch.no_grad()
def test_load_classifier_rectangular_vit_matches_original(tmp_path, size):
    network = timm.create_model("test_vit", img_size=size, num_classes=3).eval()
    path = save_checkpoint(tmp_path, network.state_dict())
    classifier = cfxlab.load_classifier("test_vit", path, preprocess={"size": list(size)})
    (tmp_path / "b").write_bytes(serialize_classifier(classifier))
    images = torch.rand(2, 3, *size)
    for loaded in (
        classifier,
        cfxlab.load_classifier("test_vit", tmp_path / "b"),
        cfxlab.load_classifier("test_vit", path, arguments={"img_size": list(size)}),
    ):
        assert loaded.preprocess.size == size
        torch.testing.assert_close(loaded(images), network(loaded.normalize(images)))
    assert cut_classifier(classifier).grid == (size[0] // 16, size[1] // 16)


def test_load_classifier_onnx_without_suffix_is_detected(tmp_path):
    net = Net()
    images = torch.rand(2, 3, 32, 32)
    path = save_onnx(net, tmp_path / "net.onnx").rename(tmp_path / "model")
    for classifier in (load_test_classifier(str(path)), load_test_classifier(None, checkpoint=path)):
        torch.testing.assert_close(classifier(images), net(images), atol=1e-4, rtol=1e-4)


def save_vit(directory, class_names=CLASS_NAMES, side=32):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=side, id2label=dict(enumerate(class_names)), **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(directory)
    processor = transformers.ViTImageProcessor(size={"height": side, "width": side})
    processor.save_pretrained(directory)
    return transformers.AutoModelForImageClassification.from_pretrained(directory), processor


@torch.no_grad()
def test_load_classifier_save_pretrained_weights_match_original(tmp_path):
    base, _ = save_vit(tmp_path / "base", ["x", "y", "z"])
    model, processor = save_vit(tmp_path / "tuned")
    expected = model(**processor(IMAGE, return_tensors="pt")).logits
    for source, checkpoint in ((None, "tuned"), (base, "tuned"), (tmp_path / "base", "tuned/model.safetensors")):
        classifier = cfxlab.load_classifier(source, tmp_path / checkpoint)
        assert classifier.classes == CLASS_NAMES
        torch.testing.assert_close(classifier.classify([IMAGE]), expected)
    for weight in classifier.parameters():
        weight += 1
    for file_name, content in serialize_in_original_format(classifier, "model.safetensors").items():
        (tmp_path / file_name).write_bytes(content)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path).state_dict(), classifier.network.state_dict())


def test_cli_checkpoint_directory_supplies_weights_and_classes(cli, image_root, tmp_path):
    save_vit(tmp_path / "base", ["x", "y", "z"])
    model, processor = save_vit(tmp_path / "tuned")
    image = image_root / "1 red/0.png"
    expected = CLASS_NAMES[model(**processor(Image.open(image), return_tensors="pt")).logits.argmax()]
    inputs = [f"model.name={tmp_path / 'base'}", "model.checkpoint=tuned", f"dataset.root={image.parent}"]
    cli("+experiment=photo", *inputs, f"image={image}", "solver=screened", "logger=none", "hydra.run.dir=run")
    assert [record["source"] for record in read_records("run")] == [expected]


def test_load_classifier_transformers_directory_with_unused_weights_raises(tmp_path):
    model, _ = save_vit(tmp_path / "base")
    model.head = nn.Linear(3, 2)
    model.save_pretrained(tmp_path / "tuned")
    with pytest.raises(cfxlab.UserError, match=r"head\.weight"):
        cfxlab.load_classifier(tmp_path / "tuned")


@pytest.mark.parametrize(("class_count", "expected_classes"), [(3, CLASS_NAMES), (2, [])])
@torch.no_grad()
def test_load_classifier_lora_matches_original(tmp_path, class_count, expected_classes):
    peft = pytest.importorskip("peft")
    base, processor = save_vit(tmp_path / "base")
    base.classifier = nn.Linear(8, class_count)
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], modules_to_save=["classifier"], init_lora_weights=False)
    model = peft.get_peft_model(base, config).eval()
    model.save_pretrained(tmp_path / "adapter")
    expected = model(**processor(IMAGE, return_tensors="pt")).logits
    sources = [[tmp_path / "adapter"], [tmp_path / "base", tmp_path / "adapter"]]
    for source in [*sources, [model]] if expected_classes else sources:
        classifier = cfxlab.load_classifier(*source)
        assert classifier.classes == expected_classes
        torch.testing.assert_close(classifier.classify([IMAGE]), expected)


@pytest.mark.parametrize(
    ("entries", "message"), [({"megatron_config": {"a": 1}}, "can run code"), ({}, "needs its base model")]
)
def test_load_classifier_unloadable_adapter_raises(tmp_path, entries, message):
    pytest.importorskip("peft")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", **entries}))
    with pytest.raises(cfxlab.UserError, match=message):
        cfxlab.load_classifier(tmp_path)


def test_repair_module_peft_model_trains_only_saved_weights():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(Net(), peft.LoraConfig(r=2, target_modules=["features.0"], modules_to_save=["fc"]))
    original = load_test_classifier(model)
    classifier = create_trainable_copy(original)
    RepairModule(classifier, original, loss=None, title="repair", steps=1, rate=1e-3)
    actual = [weight.requires_grad for weight in classifier.network.parameters()]
    assert actual == [weight.requires_grad for weight in model.parameters()]
