"""The methods compute the same function as the user's model, however it is written or wrapped."""

import copy
import types

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torchvision.transforms.functional import rgb_to_grayscale

import cfxlab
from cfxlab.data.images.preprocess import Preprocess
from cfxlab.models.graph.cut import cut_classifier
from cfxlab.models.graph.feature_extractor import FeatureExtractor
from cfxlab.training.prepare import prepare_classifier
from tests.models.networks import (
    FORWARD_VARIANTS,
    WRAPPERS,
    ForwardWrapper,
    HubViT,
    Net,
    load_test_classifier,
    open_dataset,
    split_classifier,
)


def assert_log_probabilities_close(actual, expected):
    torch.testing.assert_close(actual.log_softmax(1), expected.log_softmax(1), atol=1e-4, rtol=1e-4)


def compute_input_gradient(compute_logits, images):
    return torch.autograd.grad(compute_logits(images).log_softmax(1)[:, 0].sum(), images)


def assert_equivalent(network, reference, image_root):
    """Assert that the logits, the head's logits on edited cells and the gradients match the `Net` `reference`."""
    split = split_classifier(copy.deepcopy(load_test_classifier(network)), *open_dataset(image_root))
    images = torch.rand(5, 3, 32, 32).contiguous(memory_format=torch.channels_last).requires_grad_()
    assert_log_probabilities_close(split.classifier(images), reference(images))
    assert split.grid == (4, 4)
    maps = reference.features(images).detach()
    torch.testing.assert_close(split.trunk(images), maps)
    maps[:, :, 1, 2] = maps[:, :, 0, 0].roll(1, 0)
    assert_log_probabilities_close(split.head(maps), reference.fc(maps.mean((2, 3))))
    gradient = compute_input_gradient(FeatureExtractor(split.classifier).compute_logits, images)
    torch.testing.assert_close(gradient, compute_input_gradient(reference, images))


@pytest.mark.parametrize("traceable", [True, False])
@pytest.mark.parametrize("variant", FORWARD_VARIANTS)
def test_adapter_forward_variant_matches_plain_network(image_root, variant, traceable):
    net = Net()
    assert_equivalent(ForwardWrapper(net, FORWARD_VARIANTS[variant], traceable), net, image_root)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_adapter_wrapped_model_matches_plain_network(image_root, wrapper):
    net = Net()
    assert_equivalent(WRAPPERS[wrapper](copy.deepcopy(net)), net, image_root)


def test_classifier_created_in_inference_mode_has_gradients(image_root):
    with torch.inference_mode():
        split = split_classifier(load_test_classifier(Net(), fit=True), *open_dataset(image_root))
        extractor = FeatureExtractor(split.classifier)
        maps = split.features.load(split.predictor.dataset.samples[:1])[0]
    images = torch.rand(2, 3, 32, 32, requires_grad=True)
    for compute_logits in (split.classifier, extractor.compute_logits):
        assert torch.autograd.grad(compute_logits(images).sum(), images)[0].abs().sum() > 0
    maps = maps[None].requires_grad_()
    assert torch.autograd.grad(split.head(maps).sum(), maps)[0].abs().sum() > 0


@pytest.mark.parametrize("wrapper", ["patched", "data parallel", "pruned"])
def test_split_classifier_with_fit_leaves_model_and_rng_unchanged(image_root, wrapper):
    network = WRAPPERS[wrapper](Net()).train()
    original_weights = copy.deepcopy(network.state_dict())
    rng_state = torch.get_rng_state()
    split_classifier(load_test_classifier(network, fit=True), *open_dataset(image_root))
    assert torch.equal(rng_state, torch.get_rng_state())
    assert all(layer.training for layer in network.modules())
    assert all(weight.requires_grad for weight in network.parameters())
    torch.testing.assert_close(network.state_dict(), original_weights, atol=0, rtol=0)


def test_adapter_saturated_softmax_recovers_logits():
    net = Net()
    images = torch.rand(4, 3, 32, 32)
    net.fc.bias.data = torch.tensor([-200.0, 0, -300])
    classifier = load_test_classifier(nn.Sequential(net, nn.Softmax(1)))
    cut = cut_classifier(classifier)
    torch.testing.assert_close(classifier(images), net(images))
    torch.testing.assert_close(cut.head(cut.trunk(images)), net(images))


def test_adapter_single_channel_model_receives_grayscale(image_root):
    net = Net(channels=1)
    images = torch.rand(2, 3, 32, 32)
    classifier = load_test_classifier(net, preprocess={"size": 32, "mean": 0.4, "std": [0.2]})
    split = split_classifier(classifier, *open_dataset(image_root))
    expected = net((rgb_to_grayscale(images) - 0.4) / 0.2)
    torch.testing.assert_close(split.head(split.trunk(images)), expected, atol=2e-3, rtol=0)


def test_adapter_plain_function_classifies_but_rejects_cut_and_gradients(image_root):
    net = Net().requires_grad_(False)
    images = torch.rand(2, 3, 32, 32)
    classifier = load_test_classifier(lambda x: net(x).softmax(1).detach().numpy().astype(np.float64))
    classifier = prepare_classifier(classifier, *open_dataset(image_root))
    assert_log_probabilities_close(classifier(images), net(images))
    with pytest.raises(cfxlab.UserError, match="plain function"):
        cut_classifier(classifier)
    with pytest.raises(cfxlab.UserError, match="need gradients"):
        FeatureExtractor(load_test_classifier(lambda x: net(x).detach().numpy()))


def test_adapter_ambiguous_outputs_require_output_key(image_root):
    net = Net()
    images = torch.rand(2, 3, 32, 32)
    network = ForwardWrapper(net, lambda net, x: (net(x), -net(x)))
    with pytest.raises(cfxlab.UserError, match=r"model\.output to one of 0, 1"):
        prepare_classifier(load_test_classifier(network), *open_dataset(image_root))
    assert_log_probabilities_close(load_test_classifier(network, output=1)(images), -net(images))


def create_multi_label_network():
    net = Net()
    net.config = types.SimpleNamespace(problem_type="multi_label_classification")
    return net


def forward_with_image_skip(net, x):
    return net(x) + x.mean((2, 3))


@pytest.mark.parametrize(
    ("create_network", "message"),
    [
        (lambda: nn.Sequential(Net(), nn.Sigmoid()), "Name the label"),
        (create_multi_label_network, "Name the label"),
        (lambda: Net(classes=1), "one output, for two classes, but the dataset has 3"),
        (lambda: nn.Sequential(Net(classes=1), nn.Softmax(1)), "always 1"),
        (lambda: Net(channels=4), "takes 4 channels"),
        (lambda: Net().features, r"it gives \[2, 16, 4, 4\]"),
        (lambda: ForwardWrapper(Net(), lambda net, x: net(nn.functional.dropout(x))), "changes from call to call"),
        (lambda: ForwardWrapper(Net(), lambda net, x: net(x) / 0), "NaN"),
        (lambda: nn.Bilinear(3, 3, 3), "one batch of images"),
        (lambda: ForwardWrapper(Net(), forward_with_image_skip), "no grid of features|also use the image"),
        (lambda: ForwardWrapper(Net(), forward_with_image_skip, traceable=False), "also use the image"),
    ],
)
def test_split_classifier_unsupported_model_raises(image_root, create_network, message):
    with pytest.raises(cfxlab.UserError, match=message):
        split_classifier(load_test_classifier(create_network()), *open_dataset(image_root))


@pytest.mark.parametrize("depth", [1, 2, 5])
def test_cut_untraceable_vit_selects_layer_where_edits_change_prediction(image_root, depth):
    vit = HubViT(depth)
    dataset, cache, device = open_dataset(image_root)
    images = Preprocess(32).load_batch(dataset, dataset.samples) / 255
    labels = torch.tensor([sample.label for sample in dataset.samples])
    optimizer = torch.optim.Adam(vit.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(vit(images).logits, labels).backward()
        optimizer.step()
    split = split_classifier(load_test_classifier(vit), dataset, cache, device)
    maps = split.trunk(images)
    assert split.grid == (4, 4)
    assert_log_probabilities_close(split.head(maps), vit(images).logits)
    maps[:, :, :4] = maps.roll(12, 0)[:, :, :4]  # the cells of another class, with the query's class token
    assert torch.equal(split.head(maps).argmax(1), labels.roll(12))
    with pytest.raises(cfxlab.UserError, match="no edit of its cells changes the output"):
        cut_classifier(load_test_classifier(vit, cut="layernorm"))


@torch.no_grad()
def test_cut_timm_swin_matches_its_features_and_head():
    swin = timm.create_model(
        "swin_tiny_patch4_window7_224", img_size=64, embed_dim=8, depths=(2, 2), num_heads=(1, 2), window_size=4
    ).eval()
    classifier = cfxlab.load_classifier(swin)
    images = torch.rand(3, 3, 64, 64)
    cut = cut_classifier(classifier)
    maps = cut.trunk(images)
    torch.testing.assert_close(maps.permute(0, 2, 3, 1), swin.forward_features(classifier.normalize(images)))
    assert_log_probabilities_close(cut.head(maps), swin.forward_head(maps.permute(0, 2, 3, 1)))


def test_cut_hook_on_foldable_layer_still_runs(image_root):
    net = Net()
    net.features[1].register_forward_hook(lambda layer, inputs, output: output.abs())
    assert_equivalent(net, net, image_root)


@torch.no_grad()
def test_cut_exported_transformer_accepts_any_batch_size():
    vit = timm.create_model("test_vit", img_size=64, depth=3).eval()
    images = torch.rand(5, 3, 64, 64)
    program = torch.export.export(vit, (images,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    classifier = load_test_classifier(program, preprocess={"size": 64})
    cut = cut_classifier(classifier)
    assert cut.grid == (4, 4)
    assert_log_probabilities_close(cut.head(cut.trunk(images)), vit(classifier.normalize(images)))


class AuxiliaryOutputNet(Net):
    """A `Net` that returns a second output in training mode."""

    def forward(self, x):
        logits = self.fc(self.features(x).view(-1, 256).view(-1, 16, 16).mean(2))
        return (logits, -logits) if self.training else logits


def test_classifier_training_mode_returns_main_logits():
    net = AuxiliaryOutputNet()
    images = torch.rand(4, 3, 32, 32)
    classifier = load_test_classifier(net).to(memory_format=torch.channels_last).train()
    assert_log_probabilities_close(classifier(images), net.train()(images)[0])


def rescale_sigmoid(net, x):
    """Map each label's threshold of 0.8 to 0.5, by masked assignment."""
    probabilities = net(x).sigmoid()
    is_above = probabilities > 0.8
    scores = probabilities / 1.6
    scores[is_above] = 1 - (1 - probabilities[is_above]) / 0.4
    return scores


@pytest.mark.parametrize(
    "forward",
    [
        rescale_sigmoid,
        lambda net, x: (net(x).sigmoid() + net(x.flip(3)).sigmoid()) / 2,
        lambda net, x: net(x).sigmoid().clamp(0.2, 0.8),
    ],
)
@pytest.mark.parametrize("as_function", [False, True])
@torch.no_grad()
def test_adapter_transformed_sigmoid_keeps_model_probabilities(forward, as_function):
    network = ForwardWrapper(Net(), forward)
    images = torch.rand(4, 3, 32, 32)
    classifier = load_test_classifier(network.forward if as_function else network, classes=["a", "b", "c"])
    assert classifier.has_multiple_labels
    torch.testing.assert_close(classifier.select_label("b")(images).softmax(1)[:, 1], network(images)[:, 1])


@pytest.mark.parametrize("class_count", [2, 7, 1000])
@pytest.mark.parametrize(
    "quantize",
    [
        lambda p: (p * 256).round().clamp_max(255) / 256,
        lambda p: (p * 255).floor() / 255,
        lambda p: p.round(decimals=2),
        lambda p: p.bfloat16().float(),
    ],
)
@torch.no_grad()
def test_adapter_quantized_softmax_has_exclusive_classes(quantize, class_count):
    net = Net(classes=class_count)
    net.fc.weight *= 4 if class_count == 1000 else 1  # so that no row rounds to all zeros
    images = torch.rand(4, 3, 32, 32)
    scores = quantize(net(images).softmax(1))
    for model in (
        lambda x: quantize(net(x).softmax(1)).numpy(),
        ForwardWrapper(net, lambda n, x: quantize(n(x).softmax(1))),
    ):
        classifier = load_test_classifier(model)
        assert not classifier.has_multiple_labels
        torch.testing.assert_close(classifier(images).softmax(1), scores / scores.sum(1, keepdim=True))


@torch.no_grad()
def test_adapter_quantized_sigmoid_stays_multi_label():
    net = Net(classes=14)
    assert load_test_classifier(lambda x: (net(x).sigmoid() * 255).round() / 255).has_multiple_labels


@pytest.mark.parametrize(
    "forward",
    [
        lambda net, x: 100 * net(x).softmax(1),
        lambda net, x: 100 * net(x).log_softmax(1).exp(),
        lambda net, x: 100 * net(x).sigmoid(),
        lambda net, x: 2 * net(x).sigmoid() - 1,
        lambda net, x: net(x).clamp(0, 1),
    ],
)
@torch.no_grad()
def test_adapter_undetermined_scores_require_probabilities_key(forward):
    network = ForwardWrapper(Net(classes=5), forward)
    images = torch.rand(2, 3, 32, 32)
    with pytest.raises(cfxlab.UserError, match=r"model\.probabilities"):
        load_test_classifier(network).adapt()
    torch.testing.assert_close(load_test_classifier(network, probabilities=False)(images), network(images))


@pytest.mark.parametrize(
    "forward",
    [
        lambda net, x: {"logits": (logits := net(x) / 2), "probabilities": logits.softmax(1)},
        lambda net, x: (net(x).softmax(1) + 1e-12).log(),
        lambda net, x: net(x) * x.mean((1, 2, 3)).sigmoid()[:, None],
    ],
)
@torch.no_grad()
def test_adapter_logits_near_an_activation_are_not_refused(forward):
    network = ForwardWrapper(Net(), forward)
    images = torch.rand(2, 3, 32, 32)
    output = network(images)
    classifier = load_test_classifier(network)
    classifier.adapt()
    torch.testing.assert_close(classifier(images), output["logits"] if isinstance(output, dict) else output)
