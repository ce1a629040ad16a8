"""Loading classifiers by name and from checkpoints."""

from pathlib import Path

import pytest
import timm
import torch
import torchvision
from omegaconf import OmegaConf
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel

import cfxlab
from cfxlab.cells.scoring.scorers import IncrementalScorer, select_scorer
from cfxlab.data.images.preprocess import IMAGENET_MEAN, IMAGENET_STD
from cfxlab.models.graph.cut import cut_classifier
from cfxlab.models.loading.preprocessing import AUTHORS_PREPROCESS
from cfxlab.models.networks.auxiliary import GridPooledNetwork, load_swav
from cfxlab.models.saving import serialize_classifier
from tests.models.layouts import CreatesFileOnUnpickle, save_robust_checkpoint
from tests.models.networks import WRAPPERS, Net
from tests.support import randomize_batch_norm


def create_model(name, **options):
    library, _, architecture = name.partition("/")
    if library == "torchvision":
        return torchvision.models.get_model(architecture, num_classes=5, **options)
    return timm.create_model(name, num_classes=5, **options)


def get_prefixed_weights(network, prefix):
    return {prefix + key: value for key, value in network.state_dict().items()}


@pytest.mark.parametrize(
    ("name", "size", "cut_layer", "grid", "is_incremental"),
    [
        ("torchvision/resnet18", (96, 160), None, (3, 5), True),
        ("torchvision/resnet18", (96, 96), "layer3", (6, 6), True),
        ("resnet50", (64, 64), "layer4.0", (2, 2), True),
        ("torchvision/mobilenet_v3_small", (96, 96), None, (3, 3), True),
        ("torchvision/densenet121", (64, 64), None, (2, 2), True),
        ("torchvision/swin_t", (64, 64), None, (2, 2), None),
        ("efficientnet_b0", (96, 96), None, (3, 3), True),
        ("convnext_atto", (96, 96), None, (3, 3), True),
        ("vit_tiny_patch16_224", (224, 224), None, (7, 7), False),
        ("deit_tiny_distilled_patch16_224", (224, 224), "blocks.10", (7, 7), False),
    ],
)
@torch.no_grad()
def test_cut_classifier_library_architecture_composes_to_model(name, size, cut_layer, grid, is_incremental):
    network = randomize_batch_norm(create_model(name))
    classifier = cfxlab.load_classifier(network, cut=cut_layer, preprocess={"size": size})
    cut = cut_classifier(classifier)
    images = torch.rand(2, 3, *size)
    maps = cut.trunk(images)
    assert cut.grid == grid
    torch.testing.assert_close(cut.head(maps), classifier(images), atol=1e-3, rtol=1e-3)
    edited_maps = maps.clone()
    edited_maps[0, :, 0, 0] += torch.randn(maps.shape[1])
    assert not torch.equal(cut.head(edited_maps), cut.head(maps))
    assert is_incremental in (None, isinstance(select_scorer(cut.head, maps[0]), IncrementalScorer))


def test_load_classifier_common_checkpoint_layouts_restore_weights_and_classes(tmp_path):
    network = randomize_batch_norm(create_model("resnet10t"))
    class_names = ["e", "d", "c", "b", "a"]
    hyperparameters = {
        "classes": class_names,
        "root": Path("data"),
        "config": OmegaConf.create({"a": {"b": [1]}}),
        "payload": CreatesFileOnUnpickle(tmp_path / "ran"),
    }
    lightning_weights = get_prefixed_weights(network, "net._orig_mod.") | {"loss.weight": torch.ones(5)}
    class_indices = {"a": 4, "b": 3, "c": 2, "d": 1, "e": 0}
    torch.save(get_prefixed_weights(network, "module."), tmp_path / "plain.pth")
    torch.save({"state_dict": lightning_weights, "hyper_parameters": hyperparameters}, tmp_path / "a.ckpt")
    torch.save({"model_state_dict": network.state_dict(), "class_to_idx": class_indices}, tmp_path / "b.pt")
    save_file(network.state_dict(), tmp_path / "c.safetensors")
    (tmp_path / "d.safetensors").write_bytes(
        serialize_classifier(cfxlab.load_classifier(network, classes=class_names, preprocess={"size": 64}))
    )
    images = torch.rand(1, 3, 64, 64)
    expected_classes = {
        "plain.pth": [],
        "a.ckpt": class_names,
        "b.pt": class_names,
        "c.safetensors": [],
        "d.safetensors": class_names,
    }
    for file_name, classes in expected_classes.items():
        classifier = cfxlab.load_classifier("resnet10t", tmp_path / file_name)
        torch.testing.assert_close(classifier.network(images), network(images))
        assert classifier.classes == classes
    assert classifier.preprocess.size == (64, 64)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "prefix", "model_name", "cut_layer"),
    [("vgg16_bn", "vgg", "torchvision/vgg16_bn", "features"), ("resnet50", "resnet", "resnet50.a1_in1k", "layer4.0")],
)
@torch.no_grad()
def test_load_classifier_authors_checkpoint_uses_their_preprocessing(
    tmp_path, architecture, prefix, model_name, cut_layer
):
    network = randomize_batch_norm(create_model(f"torchvision/{architecture}"))
    path = tmp_path / "a.ckpt"
    weights = get_prefixed_weights(network, f"model.{prefix}.")
    torch.save({"state_dict": weights, "pytorch-lightning_version": "1.5.10"}, path)
    classifier = cfxlab.load_classifier(model_name, path, cut=cut_layer)
    path.unlink()
    cut = cut_classifier(classifier)
    images = torch.rand(1, 3, 224, 224)
    maps = cut.trunk(images)
    assert (classifier.preprocess, cut.grid) == (AUTHORS_PREPROCESS, (7, 7))
    torch.testing.assert_close(cut.head(maps), network(classifier.normalize(images)), atol=1e-3, rtol=1e-3)
    assert isinstance(select_scorer(cut.head, maps[0]), IncrementalScorer)


def test_load_classifier_robust_checkpoint_uses_its_normalizer(tmp_path):
    network = randomize_batch_norm(create_model("torchvision/resnet18"))
    save_robust_checkpoint(tmp_path / "r.ckpt", network)
    images = torch.rand(1, 3, 32, 32)
    classifier = cfxlab.load_classifier("torchvision/resnet18", tmp_path / "r.ckpt")
    torch.testing.assert_close(classifier(images), network((images - 0.25) / 0.5))


def test_load_swav_url_loads_into_torchvision_resnet(server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    served_dir, url = server
    network = randomize_batch_norm(torchvision.models.resnet50())
    network.fc = nn.Identity()
    weights = get_prefixed_weights(network, "module.") | {"module.prototypes.weight": torch.ones(3)}
    torch.save(weights, served_dir / "swav.pth.tar")
    aux = load_swav(f"{url}/swav.pth.tar")
    assert torch.equal(aux[-1].conv3.weight, network.layer4[0].conv3.weight)
    assert GridPooledNetwork(aux, (2, 3))(torch.rand(2, 3, 96, 96)).shape == (2, 2048, 2, 3)


@pytest.mark.parametrize(
    ("create_content", "message"),
    [
        (lambda: create_model("resnet34").state_dict(), "has an extra layer1.2"),
        (lambda: create_model("resnet10t").state_dict(), "does not fit"),
        (lambda: nn.Linear(2, 2), "pickled model"),
        (lambda: {"epoch": 3}, "holds no weights"),
    ],
)
def test_load_classifier_mismatched_checkpoint_raises(tmp_path, create_content, message):
    torch.save(create_content(), tmp_path / "a.pt")
    with pytest.raises(cfxlab.UserError, match=message):
        cfxlab.load_classifier("resnet18", tmp_path / "a.pt")


def test_load_classifier_empty_class_file_raises(tmp_path):
    (tmp_path / "classes.txt").touch()
    with pytest.raises(cfxlab.UserError, match="lists no class"):
        cfxlab.load_classifier(nn.Linear(2, 2), classes=tmp_path / "classes.txt")


@pytest.mark.parametrize("file_format", ["safetensors", "zip", "legacy"])
def test_load_classifier_url_without_suffix_detects_format(server, tmp_path, monkeypatch, file_format):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    served_dir, url = server
    net = Net()
    if file_format == "safetensors":
        save_file(net.state_dict(), served_dir / "download")
    else:
        torch.save(net.state_dict(), served_dir / "download", _use_new_zipfile_serialization=file_format == "zip")
    assert torch.equal(cfxlab.load_classifier(Net(), f"{url}/download").network.fc.weight, net.fc.weight)


def test_load_classifier_html_file_raises(tmp_path):
    (tmp_path / "page.pt").write_text("<!doctype html><p>Please log in")
    with pytest.raises(cfxlab.UserError, match="neither a torch file"):
        cfxlab.load_classifier(Net(), tmp_path / "page.pt")


@pytest.mark.parametrize(
    ("create_checkpoint", "plain_key"),
    [
        (lambda plain, ema: {"state_dict": plain.state_dict(), "state_dict_ema": ema.state_dict()}, "state_dict"),
        (lambda plain, ema: {"model": plain.state_dict(), "model_ema": AveragedModel(ema).state_dict()}, "model"),
        (
            lambda plain, ema: {
                "state_dict": get_prefixed_weights(plain, "net.") | get_prefixed_weights(ema, "ema.module.")
            },
            "state_dict.net",
        ),
        (
            lambda plain, ema: {
                "state_dict": ema.state_dict(),
                "ema_state_dict": plain.state_dict(),
                "message_hub": {},
            },
            "ema_state_dict",
        ),
    ],
)
def test_load_classifier_several_weight_sets_defaults_to_ema(tmp_path, capsys, create_checkpoint, plain_key):
    plain = Net()
    ema = Net()
    torch.save(create_checkpoint(plain, ema), tmp_path / "a.pt")
    assert torch.equal(cfxlab.load_classifier(Net(), tmp_path / "a.pt").network.fc.weight, ema.fc.weight)
    assert f"model.weights={plain_key} " in capsys.readouterr().err
    classifier = cfxlab.load_classifier(Net(), tmp_path / "a.pt", weights=plain_key)
    assert torch.equal(classifier.network.fc.weight, plain.fc.weight)


def test_load_classifier_partly_parallel_checkpoint_restores_weights(tmp_path):
    net = WRAPPERS["partly parallel"](Net())
    torch.save(net.state_dict(), tmp_path / "a.pt")
    assert torch.equal(cfxlab.load_classifier(Net(), tmp_path / "a.pt").network.fc.weight, net.fc.weight)


def create_grayscale_resnet():
    network = create_model("torchvision/resnet18")
    network.conv1 = nn.Conv2d(1, 64, 7, 2, 3, bias=False)
    return network


@pytest.mark.parametrize(
    ("name", "create_network", "input_shape"),
    [
        ("test_resnet", lambda: create_model("test_resnet", in_chans=1), (1, 160, 160)),
        ("test_vit", lambda: create_model("test_vit", img_size=64, global_pool="avg"), (3, 64, 64)),
        ("torchvision/resnet18", create_grayscale_resnet, (1, 224, 224)),
    ],
)
@torch.no_grad()
def test_load_classifier_nondefault_shapes_infers_constructor_arguments(tmp_path, name, create_network, input_shape):
    network = create_network().eval()
    images = torch.rand(1, *input_shape)
    torch.save(network.state_dict(), tmp_path / "a.pt")
    classifier = cfxlab.load_classifier(name, tmp_path / "a.pt", preprocess={"mean": 0, "std": 1})
    assert classifier.preprocess.size == input_shape[1:]
    torch.testing.assert_close(classifier(images.expand(-1, 3, -1, -1)), network(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("aux_logits", [False, True])
@torch.no_grad()
def test_load_classifier_fine_tuned_googlenet_requires_transform_input(tmp_path, aux_logits):
    network = torchvision.models.googlenet(aux_logits=aux_logits, transform_input=True, init_weights=False)
    network.fc = nn.Linear(1024, 3)
    images = torch.rand(2, 3, 64, 64)
    for layer in network.modules():  # so that the output still depends on the input after 22 layers
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    torch.save(network.state_dict(), tmp_path / "a.pt")
    expected = network.eval()(torchvision.transforms.functional.normalize(images, IMAGENET_MEAN, IMAGENET_STD))

    def load_googlenet(file_name, **options):
        return cfxlab.load_classifier("torchvision/googlenet", tmp_path / file_name, **options)

    with pytest.raises(cfxlab.UserError, match="transform_input=true"):
        load_googlenet("a.pt")
    classifier = load_googlenet("a.pt", preprocess={"size": 64}, arguments={"transform_input": True})
    torch.testing.assert_close(classifier(images), expected, atol=1e-3, rtol=1e-3)
    (tmp_path / "b").write_bytes(serialize_classifier(classifier))
    torch.testing.assert_close(load_googlenet("b")(images), expected, atol=1e-3, rtol=1e-3)


def test_load_classifier_pruned_checkpoint_applies_masks(tmp_path):
    net = Net()
    images = torch.rand(2, 3, 32, 32)
    prune.l1_unstructured(net.features[0], "weight", 0.5)
    torch.save(net.state_dict(), tmp_path / "a.pt")
    torch.testing.assert_close(cfxlab.load_classifier(Net(), tmp_path / "a.pt").network(images), net(images))
