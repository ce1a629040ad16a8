"""For drawn models of every source, the probabilities equal those of the source's own pipeline, or loading is refused.

Each `create_*_case` function draws one configuration. An ordinary configuration must load. To draw more of them, set
`CFXLAB_SOURCE_SEEDS` to the number of seeds.
"""

import json
import os
import random
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from unittest import mock

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torchvision import transforms

import cfxlab
from tests.models.exports import save_onnx

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")

SEED_COUNT = int(os.environ.get("CFXLAB_SOURCE_SEEDS", "4"))
PROBABILITY_TOLERANCE = 1e-3
MIN_PROBABILITY_RANGE = 0.05  # across the images, so that a wrong input can't stay within the tolerance
CLASS_NAMES = ["wren", "auk", "tern", "gull", "crow"]  # unsorted, so that a lost order is detected
NORMALIZATIONS = [
    ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ([0.5] * 3, [0.5] * 3),
    ([0.2, 0.6, 0.4], [0.3, 0.1, 0.2]),
]
# For each ending: the function of the logits, and the conversion of its result to probabilities.
ORDINARY_ENDINGS = {
    "logits": (lambda x: x, lambda y: y.softmax(1)),
    "softmax": (lambda x: x.softmax(1), lambda y: y),
    "log-softmax": (lambda x: x.log_softmax(1), lambda y: y.exp()),
    "sigmoid": (lambda x: x.sigmoid(), lambda y: y),
}
UNUSUAL_ENDINGS = {
    "rescaled sigmoid": (lambda x: 0.1 + 0.8 * x.sigmoid(), lambda y: y),
    "softmax in percent": (lambda x: 100 * x.softmax(1), lambda y: y / 100),
    "mean of softmaxes": (lambda x: (x.softmax(1) + (x / 2).softmax(1)) / 2, lambda y: y),
    "rounded softmax": (lambda x: (x.softmax(1) * 256).round() / 256, lambda y: y / y.sum(1, keepdim=True)),
}


@dataclass
class Case:
    """A model as cfxlab loads it, with its class names and its probabilities [images, classes] in its own library."""

    load: Callable
    classes: list
    probabilities: torch.Tensor


class Sampler:
    """A seeded source of options, which records them for the failure message."""

    def __init__(self, source, seed, is_ordinary):
        self.source = source
        self.seed = seed
        self.is_ordinary = is_ordinary
        self.rng = random.Random(f"{source} {seed} {is_ordinary}")
        self.options = {}

    def draw(self, name, ordinary, unusual=()):
        """Return one of the `ordinary` values or, in half of the unusual configurations, one of `unusual`."""
        values = list(ordinary)
        if unusual and not self.is_ordinary:
            values = [*unusual, *self.rng.choices(values, k=len(unusual))]
        # Consecutive seeds draw without replacement, so that a few of them cover most values.
        block, index = divmod(self.seed, len(values))
        random.Random(f"{self.source} {self.is_ordinary} {name} {block}").shuffle(values)
        self.options[name] = values[index]
        return values[index]

    def draw_classes(self):
        return CLASS_NAMES[: self.draw("class count", [2, 3, 5])]

    def draw_images(self):
        """Return a landscape, a portrait and a square image of random color blocks."""
        rng = np.random.default_rng(self.rng.getrandbits(32))
        short_side = self.draw("short side", range(40, 90))
        long_side = self.draw("long side", range(91, 140))
        sizes = [(long_side, short_side), (short_side, long_side), (short_side, short_side)]
        blocks = (Image.fromarray(rng.integers(0, 256, (7, 7, 3), np.uint8)) for _ in sizes)
        return [image.resize(size, Image.Resampling.NEAREST) for image, size in zip(blocks, sizes, strict=True)]

    def draw_transform(self, size):
        """Return a torchvision transform to `size`, and the transform or the equivalent keys as `preprocess`."""
        mean, std = self.draw("normalization", NORMALIZATIONS)
        resize = size + self.draw("margin", [0, 4, 7])
        squash = self.draw("squash", [False, True])
        interpolation = self.draw("interpolation", ["bilinear", "bicubic"], ["nearest", "lanczos"])
        resize_step = transforms.Resize(
            (resize, resize) if squash else resize, transforms.InterpolationMode(interpolation)
        )
        steps = [resize_step, transforms.CenterCrop(size), transforms.ToTensor(), transforms.Normalize(mean, std)]
        transform = transforms.Compose(steps)
        keys = {
            "size": size,
            "resize": resize,
            "squash": squash,
            "interpolation": interpolation,
            "mean": mean,
            "std": std,
        }
        return transform, transform if self.draw("preprocess", ["transform", "keys"]) == "transform" else keys


class PositionSensitiveNet(nn.Module):
    """A classifier of 32×32 images, whose output is `ending` of its logits."""

    def __init__(self, class_count, ending=lambda x: x):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 8, 8)
        self.fc = nn.Linear(64, class_count)
        self.ending = ending

    def forward(self, x):
        return self.ending(self.fc(self.conv(x).tanh().flatten(1)))


def apply_transform(transform, images):
    return torch.stack([transform(image) for image in images])


def calibrate_network(network, inputs):
    """Set the batch statistics and the last linear layer, so that the logits vary widely across `inputs`."""
    for layer in network.eval().modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.weight.uniform_(0.5, 1)
            layer.train()
    network(torch.cat([inputs, inputs.flip(2), torch.randn_like(inputs)]))
    calls = []
    layers = [layer for layer in network.eval().modules() if isinstance(layer, nn.Linear)]
    hooks = [layer.register_forward_pre_hook(lambda layer, args: calls.append((layer, args[0]))) for layer in layers]
    network(inputs)
    for hook in hooks:
        hook.remove()
    head, features = calls[-1]
    head.weight.normal_()
    head.weight[1] = -head.weight[0]  # two correlated logits would cancel in the softmax
    head.weight /= (features @ head.weight.T).std(0)[:, None]
    head.bias.copy_(-(features @ head.weight.T).mean(0))
    return network


def create_timm_case(sampler, images, directory):
    name = sampler.draw("architecture", ["test_resnet", "test_efficientnet", "test_convnext", "test_vit"])
    size = sampler.draw("size", [(32, 32), (64, 64)], [(32, 64), (64, 48)])
    mean, std = sampler.draw("normalization", NORMALIZATIONS)
    classes = sampler.draw_classes()
    config = {
        "input_size": (3, *size),
        "test_input_size": None,
        "crop_pct": sampler.draw("crop_pct", [0.875, 0.95, 1.0], [1.15, 0.6]),
        "crop_mode": sampler.draw("crop_mode", ["center", "squash"], ["border"]),
        "interpolation": sampler.draw("interpolation", ["bilinear", "bicubic"], ["nearest"]),
        "mean": mean,
        "std": std,
        "num_classes": len(classes),
        "label_names": classes,
    }
    arguments = {"img_size": size} if name == "test_vit" else {}
    network = timm.create_model(name, num_classes=len(classes), **arguments)
    network.pretrained_cfg |= {key: value for key, value in config.items() if value is not None}
    inputs = apply_transform(timm.data.create_transform(**timm.data.resolve_model_data_config(network)), images)
    calibrate_network(network, inputs)
    timm.models._hub.save_for_hf(
        network,
        directory,
        {"label_names": classes},
        model_args=arguments,
        safe_serialization=sampler.draw("safetensors", [True, False]),
    )
    source = f"{sampler.draw('prefix', ['', 'local-dir:'])}{directory}"
    return Case(partial(cfxlab.load_classifier, source), classes, network(inputs).softmax(1))


def create_torchvision_case(sampler, images, directory):
    name = sampler.draw("architecture", ["shufflenet_v2_x0_5", "mnasnet0_5", "mobilenet_v3_small"])
    weights = torchvision.models.get_model_weights(name).DEFAULT
    source = sampler.draw("source", ["published", "checkpoint", "module"])
    if source == "published":
        classes = weights.meta["categories"]
        transform = weights.transforms()
    else:
        classes = sampler.draw_classes()
        transform = weights.transforms(crop_size=64, resize_size=sampler.draw("resize", [64, 73], [50]))
    inputs = apply_transform(transform, images)
    network = calibrate_network(torchvision.models.get_model(name, num_classes=len(classes)), inputs)
    if source == "published":
        list(network.modules())[-1].bias[5:] -= 20  # concentrates the probability on five of the 1,000 classes

    def load():
        if source == "published":
            with mock.patch.object(torchvision.models.WeightsEnum, "get_state_dict", return_value=network.state_dict()):
                return cfxlab.load_classifier(f"torchvision/{name}")
        if source == "module":
            return cfxlab.load_classifier(network, classes=classes, preprocess=transform)
        torch.save({"state_dict": network.state_dict(), "classes": classes}, directory / "model.pt")
        return cfxlab.load_classifier(f"torchvision/{name}", directory / "model.pt", preprocess=transform)

    return Case(load, classes, network(inputs).softmax(1))


def create_transformers_model(sampler, images, architectures):
    """Return a drawn model, its image processor, its class names, and its inputs for `images`."""
    transformers = pytest.importorskip("transformers")
    classes = sampler.draw_classes()
    mean, std = sampler.draw("normalization", NORMALIZATIONS)
    square = {"height": 32, "width": 32}
    processor_options = {
        "ViT": {"size": square},
        "ConvNext": {"size": {"shortest_edge": 32}, "crop_pct": 0.8},
        "Bit": {"size": {"shortest_edge": 37}, "crop_size": square},
        "DeiT": {"size": {"height": 37, "width": 37}, "crop_size": square},
        "MobileViT": {"size": {"shortest_edge": 36}, "crop_size": square},  # BGR
        "EfficientNet": {"size": square, "rescale_offset": True},
        "MobileNetV2": {"size": {"shortest_edge": 28}, "crop_size": square},  # pads
    }
    name = sampler.draw("processor", ["ViT", "ConvNext", "Bit", "DeiT"], ["MobileViT", "EfficientNet", "MobileNetV2"])
    processor = getattr(transformers, f"{name}ImageProcessor")(
        **processor_options[name],
        image_mean=mean,
        image_std=std,
        resample=sampler.draw("resample", [2, 3], [0]),
        do_normalize=sampler.draw("do_normalize", [True], [False]),
    )
    config_options = {
        "ViT": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        | {"image_size": 32, "patch_size": 8, "initializer_range": 0.2},
        "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
        "ConvNext": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "initializer_range": 0.2},
    }
    architecture = sampler.draw("architecture", architectures)
    config = getattr(transformers, f"{architecture}Config")(
        **config_options[architecture],
        id2label=dict(enumerate(classes)),
        problem_type=sampler.draw("problem_type", [None, "single_label_classification", "multi_label_classification"]),
    )
    network = transformers.AutoModelForImageClassification.from_config(config)
    inputs = processor(images, return_tensors="pt")["pixel_values"]
    return calibrate_network(network, inputs), processor, classes, inputs


def compute_transformers_probabilities(network, inputs):
    logits = network(pixel_values=inputs).logits
    return logits.sigmoid() if network.config.problem_type == "multi_label_classification" else logits.softmax(1)


def create_transformers_case(sampler, images, directory):
    network, processor, classes, inputs = create_transformers_model(sampler, images, ["ViT", "ResNet", "ConvNext"])
    network.save_pretrained(directory, max_shard_size=sampler.draw("max_shard_size", ["1GB"], ["4KB"]))
    processor.save_pretrained(directory)
    loaders = {
        "directory": lambda: cfxlab.load_classifier(str(directory)),
        "from_pretrained": lambda: cfxlab.load_classifier(type(network).from_pretrained(directory)),
        "module": lambda: cfxlab.load_classifier(network, preprocess=processor),
        "checkpoint": lambda: cfxlab.load_classifier(
            type(network)(network.config), min(directory.glob("*.safetensors")), preprocess=processor
        ),
    }
    source = sampler.draw("source", ["directory", "from_pretrained", "module"], ["checkpoint"])
    return Case(loaders[source], classes, compute_transformers_probabilities(network, inputs))


def create_peft_case(sampler, images, directory):
    peft = pytest.importorskip("peft")
    base, processor, classes, inputs = create_transformers_model(sampler, images, ["ViT"])
    base.save_pretrained(directory / "base")
    processor.save_pretrained(directory / "base")
    options = {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["classifier"]}
    configs = {
        "LoRA": partial(peft.LoraConfig, r=2, lora_alpha=4, init_lora_weights=False),
        "rsLoRA": partial(peft.LoraConfig, r=4, use_rslora=True, init_lora_weights=False),
        "DoRA": partial(peft.LoraConfig, r=2, use_dora=True, init_lora_weights=False),
        "LoHa": partial(peft.LoHaConfig, r=2, init_weights=False),
    }
    config = configs[sampler.draw("method", ["LoRA", "rsLoRA"], ["DoRA", "LoHa"])](**options)
    network = calibrate_network(peft.get_peft_model(type(base).from_pretrained(directory / "base"), config), inputs)
    network.save_pretrained(directory / "adapter")
    if sampler.draw("processor beside adapter", [True, False]):
        processor.save_pretrained(directory / "adapter")
    source = network if sampler.draw("source", ["module", "directory"]) == "module" else str(directory / "adapter")
    return Case(partial(cfxlab.load_classifier, source), classes, compute_transformers_probabilities(network, inputs))


def draw_ending(sampler):
    return (ORDINARY_ENDINGS | UNUSUAL_ENDINGS)[sampler.draw("ending", ORDINARY_ENDINGS, UNUSUAL_ENDINGS)]


def create_onnx_case(sampler, images, directory):
    runtime = pytest.importorskip("onnxruntime")
    classes = sampler.draw_classes()
    ending, to_probabilities = draw_ending(sampler)
    exporter = sampler.draw("exporter", ["torch", "Ultralytics"], ["ONNX image metadata"])
    preprocess = None
    metadata = {"classes": json.dumps(classes)}
    transform = transforms.Compose([transforms.Resize(32), transforms.CenterCrop(32), transforms.ToTensor()])
    if exporter == "torch":
        transform, preprocess = sampler.draw_transform(32)
    elif exporter == "Ultralytics":
        metadata = {"author": exporter, "task": "classify", "imgsz": "[32, 32]", "names": str(dict(enumerate(classes)))}
    else:
        metadata |= {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "Normalized_1_1"}
        transform.transforms.append(lambda x: 2 * x.flip(0) - 1)
        preprocess = {"resize": 32}
    inputs = apply_transform(transform, images)
    network = calibrate_network(PositionSensitiveNet(len(classes), ending), inputs)
    if exporter == "torch" and sampler.draw("channels last", [False, True]):
        network = nn.Sequential(torchvision.ops.Permute([0, 3, 1, 2]), network).eval()
        inputs = inputs.permute(0, 2, 3, 1).contiguous()
    path = directory / sampler.draw("file name", ["net.onnx"], ["net", "net.bin"])
    save_onnx(network, path, inputs[:1], sampler.draw("dynamic batch", [True, False]), metadata)
    session = runtime.InferenceSession(path)
    outputs = np.concatenate([session.run(None, {"x": row[None].numpy()})[0] for row in inputs])
    load = partial(cfxlab.load_classifier, checkpoint=path, preprocess=preprocess)
    return Case(load, classes, to_probabilities(torch.from_numpy(outputs)))


def create_export_case(sampler, images, directory):
    classes = sampler.draw_classes()
    ending, to_probabilities = draw_ending(sampler)
    transform, preprocess = sampler.draw_transform(32)
    inputs = apply_transform(transform, images)
    network = calibrate_network(PositionSensitiveNet(len(classes), ending), inputs)
    shapes = [{0: torch.export.Dim.DYNAMIC}] if sampler.draw("dynamic batch", [True, False]) else None
    program = torch.export.export(network, (inputs,), dynamic_shapes=shapes)
    if sampler.draw("decomposed", [False], [True]):
        program = program.run_decompositions()
    source = program if sampler.draw("source", ["program", "module"]) == "program" else program.module()
    load = partial(cfxlab.load_classifier, source, classes=classes, preprocess=preprocess)
    return Case(load, classes, to_probabilities(program.module()(inputs)))


def create_checkpoint_case(sampler, images, directory):
    classes = sampler.draw_classes()
    transform, preprocess = sampler.draw_transform(64)
    inputs = apply_transform(transform, images)
    head = sampler.draw("head", ["linear", "dropout"], ["hidden layer", "after backbone"])
    network = timm.create_model("test_resnet", num_classes=1000 if head == "after backbone" else len(classes))
    feature_count = network.num_features
    if head == "dropout":
        network.fc = nn.Sequential(nn.Dropout(0.3), nn.Linear(feature_count, len(classes)))
    elif head == "hidden layer":  # the checkpoint doesn't record the activation
        network.fc = nn.Sequential(nn.Linear(feature_count, 8), nn.Tanh(), nn.Linear(8, len(classes)))
    elif head == "after backbone":
        network = nn.Sequential(OrderedDict(backbone=network, head=nn.Linear(1000, len(classes))))
    calibrate_network(network, inputs)
    prefix = sampler.draw("prefix", ["", "module.", "model."], ["_orig_mod.", "module.net."])
    weights = {prefix + key: value for key, value in network.state_dict().items()}
    names = {
        "list": {"classes": classes},
        "class_to_idx": {"class_to_idx": dict(sorted((name, index) for index, name in enumerate(classes)))},
        "hyper_parameters": {"hyper_parameters": {"class_names": classes}},
        "array": {"classes": np.array(classes)},
    }
    path = directory / "checkpoint"
    stated_classes = None
    if (container := sampler.draw("container", ["state_dict", "model", "safetensors"])) == "safetensors":
        save_file(weights, path)
        stated_classes = classes
    else:
        content = {container: weights, "epoch": 3} | names[sampler.draw("names", list(names)[:3], ["array"])]
        is_zip = sampler.draw("zip format", [True], [False])
        protocol = sampler.draw("pickle protocol", [2], [4, 5])
        torch.save(content, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    load = partial(cfxlab.load_classifier, "test_resnet", path, classes=stated_classes, preprocess=preprocess)
    return Case(load, classes, network(inputs).softmax(1))


CASE_FACTORIES = {
    "timm": create_timm_case,
    "torchvision": create_torchvision_case,
    "transformers": create_transformers_case,
    "peft": create_peft_case,
    "onnx": create_onnx_case,
    "export": create_export_case,
    "checkpoint": create_checkpoint_case,
}


@pytest.mark.parametrize("seed", range(SEED_COUNT))
@pytest.mark.parametrize("is_ordinary", [True, False], ids=["ordinary", "unusual"])
@pytest.mark.parametrize("source", CASE_FACTORIES)
@torch.no_grad()
def test_load_classifier_drawn_model_matches_its_library_or_is_refused(tmp_path, source, is_ordinary, seed):
    torch.manual_seed(seed)
    sampler = Sampler(source, seed, is_ordinary)
    images = sampler.draw_images()
    case = CASE_FACTORIES[source](sampler, images, tmp_path)
    assert (case.probabilities.amax(0) - case.probabilities.amin(0)).max() > MIN_PROBABILITY_RANGE
    try:
        classifier = case.load()
        logits = classifier.classify(images)
    except cfxlab.UserError as error:
        assert not is_ordinary, f"{sampler.options} was refused: {error}"
        return
    probabilities = logits.sigmoid() if classifier.has_multiple_labels else logits.softmax(1)
    assert classifier.classes == case.classes, str(sampler.options)
    difference = float((probabilities - case.probabilities).abs().max())
    assert difference < PROBABILITY_TOLERANCE, str(sampler.options)
