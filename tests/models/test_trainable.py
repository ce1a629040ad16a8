"""The parameters that training may change, and the flags and dtypes that a user's module gets back."""

import pytest
import torch
from torch import nn

import cfxlab
from cfxlab.models.last_layer.search import find_last_layer
from cfxlab.models.trainable import create_trainable_copy, get_trainable_parameters, restore_network
from cfxlab.training.linear_probe import replace_last_layer
from tests.models.exports import save_lora_adapter

ALL_NAMES = {"0.weight", "0.bias", "3.weight", "3.bias"}


def create_network(frozen_names=()):
    network = nn.Sequential(nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
    for name in frozen_names:
        network.get_parameter(name).requires_grad_(False)
    return network


def get_flagged_names(network):
    return {name for name, value in network.named_parameters() if value.requires_grad}


@pytest.mark.parametrize(
    ("frozen_names", "expected"),
    [(set(), ALL_NAMES), ({"0.weight", "3.bias"}, {"0.bias", "3.weight"}), (ALL_NAMES, ALL_NAMES)],
)
def test_create_trainable_copy_user_flags_are_kept_unless_all_frozen(frozen_names, expected):
    network = nn.DataParallel(create_network(frozen_names).bfloat16())
    classifier = cfxlab.load_classifier(network, preprocess={"size": 8})
    trainable = create_trainable_copy(classifier)
    assert get_flagged_names(trainable.network) == expected
    assert not get_flagged_names(classifier)
    restored = restore_network(trainable)
    assert get_flagged_names(restored) == ALL_NAMES - frozen_names
    torch.testing.assert_close(restored.state_dict(), network.module.state_dict(), atol=0, rtol=0)


def test_get_trainable_parameters_fitted_layer_is_trainable():
    classifier = cfxlab.load_classifier(create_network(ALL_NAMES - {"0.bias"}), preprocess={"size": 8})
    assert get_trainable_parameters(replace_last_layer(classifier, "abc")).keys() == ALL_NAMES - {"0.weight"}


@pytest.mark.parametrize("inject", [False, True])
def test_get_trainable_parameters_frozen_peft_model_has_only_adapter(inject):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["0"])
    model = (
        peft.inject_adapter_in_model(config, create_network())
        if inject
        else peft.get_peft_model(create_network(), config)
    )
    expected = get_flagged_names(model)
    classifier = cfxlab.load_classifier(model.requires_grad_(False), preprocess={"size": 8})
    assert get_trainable_parameters(classifier).keys() == expected
    assert not find_last_layer(classifier).is_trainable


def test_create_trainable_copy_adapter_directory_is_unmerged(tmp_path):
    model = save_lora_adapter(tmp_path)
    classifier = cfxlab.load_classifier(tmp_path / "adapter")
    layer = find_last_layer(classifier)
    assert layer.is_trainable
    changed = layer.with_weights(layer.weight + 1, layer.bias)
    trainable = create_trainable_copy(changed)
    assert get_flagged_names(trainable.network) == get_flagged_names(model)
    images = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(trainable(images), changed(images), atol=1e-4, rtol=1e-4)
    assert find_last_layer(trainable).is_trainable
