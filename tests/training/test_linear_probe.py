"""Replacing and fitting a classifier's last layer."""

import copy
import shutil

import pytest
import timm
import torch
from PIL import Image
from torch import nn

import cfxlab
from cfxlab.training import logistic
from cfxlab.training.prepare import prepare_classifier
from tests.models.networks import WRAPPERS, ForwardWrapper, HubViT, Net, load_test_classifier, open_dataset
from tests.support import COLOR_JOB, read_metrics


class UnusedHeadNet(Net):
    """A `Net` whose last registered linear layer never runs."""

    def __init__(self):
        super().__init__(classes=7)
        self.unused_head = nn.Linear(16, 7)


@pytest.mark.parametrize(
    "create_network",
    [
        lambda: timm.create_model("mobilenetv3_small_050"),
        lambda: timm.create_model("ghostnet_050"),
        UnusedHeadNet,
        HubViT,
        lambda: WRAPPERS["pruned"](Net(classes=1)),
        lambda: nn.Sequential(Net(classes=7), nn.Softmax(1)),
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(3072, 32), nn.ReLU(), nn.Linear(32, 7)),  # can't be cut
    ],
)
def test_fit_last_layer_any_architecture_learns_training_set(image_root, create_network):
    dataset, cache, device = open_dataset(image_root)
    classifier = prepare_classifier(load_test_classifier(create_network(), fit=True), dataset, cache, device)
    samples = dataset.split("train")
    predictions = classifier.classify([dataset.image(sample) for sample in samples]).argmax(1)
    assert (predictions == torch.tensor([sample.label for sample in samples])).float().mean() > 0.9


@pytest.mark.parametrize("identical_heads", [False, True])
def test_replace_last_layer_two_averaged_heads_raises(image_root, identical_heads):
    net = Net()
    nets = nn.ModuleList([net, copy.deepcopy(net) if identical_heads else Net()])
    network = ForwardWrapper(nets, lambda nets, x: (nets[0](x) + nets[1](x)) / 2)
    with pytest.raises(cfxlab.UserError, match=r"model\.fit=false"):
        prepare_classifier(load_test_classifier(network, fit=True), *open_dataset(image_root))


@pytest.mark.parametrize("output_count", [1, 5])
def test_fit_last_layer_sigmoid_model_gets_mutually_exclusive_classes(image_root, output_count):
    classifier = load_test_classifier(nn.Sequential(Net(classes=output_count), nn.Sigmoid()), fit=True)
    classifier = prepare_classifier(classifier, *open_dataset(image_root))
    images = [Image.open(image_root / name / "0.png") for name in classifier.classes]
    assert classifier.classify(images).argmax(1).tolist() == [0, 1, 2]


def test_fit_last_layer_single_class_raises(image_root):
    for class_name in ("2 green", "3 blue"):
        shutil.rmtree(image_root / class_name)
    with pytest.raises(cfxlab.UserError, match="at least two classes, but the dataset has 1"):
        prepare_classifier(load_test_classifier(Net(), fit=True), *open_dataset(image_root))


def test_cli_subsampled_fit_is_reported_and_required_to_resume(
    cli, run_cli_expect_error, image_root, tmp_path, monkeypatch
):
    monkeypatch.setattr(logistic, "MIN_SAMPLE_SIZE", 12)
    monkeypatch.setattr(logistic, "MIN_ROWS_PER_CLASS", 4)
    overrides = [*COLOR_JOB, f"dataset.root={image_root}", "model.fit=true", "limit=2"]
    overrides += ["cache_dir=cache", "hydra.run.dir=run"]
    for _ in ("cold cache", "warm cache"):
        cli(*overrides, "dataset.fit_tolerance=1")
        assert "a sample of 12 of the 27 training images" in (tmp_path / "run/report.html").read_text()
    assert read_metrics("run")["flipped"] == 2
    assert "model changed" in run_cli_expect_error(*overrides, "dataset.fit_tolerance=0")
