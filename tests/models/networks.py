"""Small classifiers in the styles that users write, and helpers that load them."""

import dataclasses
import threading
from collections import namedtuple

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn.utils import prune

import cfxlab
from cfxlab.cells.split import SplitClassifier
from cfxlab.data.datasets.image_directory import load_image_directory
from cfxlab.data.prepare import prepare_dataset
from cfxlab.inference.store import Store
from cfxlab.utils.cache import Cache

CPU = torch.device("cpu")
IDENTITY_PREPROCESS = {"size": 32, "resize": 32, "mean": [0] * 3, "std": [1] * 3}


def load_test_classifier(network, **options):
    return cfxlab.load_classifier(network, **{"preprocess": IDENTITY_PREPROCESS} | options)


def open_dataset(image_root, cache_name="cache"):
    """Return the dataset, cache and device arguments of `prepare_classifier`."""
    cache = Cache(image_root.parent / cache_name)
    return prepare_dataset(load_image_directory(image_root), cache), cache, CPU


def create_noise_image(rng, width, height):
    return Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8))


def split_classifier(classifier, dataset, cache, device, **options):
    return SplitClassifier(classifier, dataset, Store(cache), device, **options)


class Net(nn.Module):
    def __init__(self, channels=3, classes=3):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(channels, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 16, 4, 4), nn.ReLU()
        )
        self.fc = nn.Linear(16, classes)
        nn.init.normal_(self.fc.weight, std=3)
        nn.init.normal_(self.features[1].running_mean, std=0.3)
        self.eval()

    def forward(self, x):
        return self.fc(self.features(x).mean((2, 3)))


class ForwardWrapper(nn.Module):
    """A `Net` whose forward pass is `call(net, x)`. With `traceable=False` it branches on its input."""

    def __init__(self, net, call, traceable=True):
        super().__init__()
        self.net = net
        self.call = call
        self.traceable = traceable
        self.eval()

    def forward(self, x):
        if not self.traceable and x.ndim == 3:
            x = x[None]
        return self.call(self.net, x)


@dataclasses.dataclass
class Output:
    hidden: torch.Tensor
    logits: torch.Tensor


Pair = namedtuple("Pair", ["maps", "scores"])


def _compute_embedding(net, x):
    return net.features(x).mean((2, 3))


def _forward_with_input_sizes(net, x):
    batch_size, _, height, _ = x.shape
    return net.fc(net.features(x).view(batch_size, 16, height // 2).mean(2).to(x.dtype).view(x.size(0), -1))


FORWARD_VARIANTS = {
    "tuple": lambda net, x: (net.fc((maps := net.features(x)).mean((2, 3))), maps),
    "embedding first": lambda net, x: (hidden := _compute_embedding(net, x), net.fc(hidden)),
    "logits and probabilities": lambda net, x: ((logits := net(x)).softmax(1), logits),
    "named tuple": lambda net, x: Pair(maps := net.features(x), net.fc(maps.mean((2, 3)))),
    "dict": lambda net, x: {"loss": None, "out": net(x)},
    "object": lambda net, x: Output(hidden := _compute_embedding(net, x), net.fc(hidden)),
    "softmax method": lambda net, x: net(x).softmax(-1),
    "softmax function": lambda net, x: {"p": nn.functional.softmax(net(x), dim=1)},
    "manual softmax": lambda net, x: net(x).log_softmax(1).exp(),
    "log-softmax": lambda net, x: net(x).log_softmax(1),
    "1x1 maps": lambda net, x: net(x)[:, :, None, None],
    "squeeze": lambda net, x: net.fc(net.features(x).mean((2, 3), keepdim=True).squeeze()),
    "view": lambda net, x: net.fc(net.features(x).view(-1, 256).view(-1, 16, 16).mean(2)),
    "flattened map": lambda net, x: net.fc(net.features(x).flatten(2).mean(2)),
    "pooled one axis at a time": lambda net, x: net.fc(net.features(x).mean(2, keepdim=True).mean(3).flatten(1)),
    "pooled as a sequence": lambda net, x: net.fc(
        nn.functional.avg_pool1d(net.features(x).flatten(2), 8).mean(2, keepdim=True).flatten(1)
    ),
    "sizes from the input": _forward_with_input_sizes,
}


def _prune_layers(net):
    prune.identity(net.features[0], "weight")
    prune.identity(net.fc, "weight")
    return net


def _add_uncopyable_attributes(net):
    net.lock = threading.Lock()
    net.non_leaf_tensors = [net.fc.weight * 2]
    return net


def _parallelize_features(net):
    net.features = nn.DataParallel(net.features)
    return net


def _patch_forward(net):
    original = net.forward
    net.forward = lambda x: original(x) + 0
    return net


WRAPPERS = {
    "softmax layer": lambda net: nn.Sequential(net, nn.Softmax(1)),
    "data parallel": nn.DataParallel,
    "partly parallel": _parallelize_features,
    "averaged": torch.optim.swa_utils.AveragedModel,
    "compiled": lambda net: torch.compile(net, backend="eager"),
    "fx": torch.fx.symbolic_trace,
    "pruned": _prune_layers,
    "weight norm": lambda net: nn.utils.parametrizations.weight_norm(net.features[0]) and net,
    "uncopyable": _add_uncopyable_attributes,
    "patched": _patch_forward,
    "double": lambda net: net.double(),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, x):
        normed = self.norm(x)
        return (x + self.attention(normed, normed, normed)[0],)


class HubViT(nn.Module):
    """A ViT like that of the transformers library, which can't be traced and normalizes every token at the end."""

    def __init__(self, depth=4):
        super().__init__()
        self.patches = nn.Conv2d(3, 16, 8, 8)
        self.token = nn.Parameter(torch.randn(1, 1, 16))
        self.dropout = nn.Dropout()
        self.layer = nn.ModuleList(Block() for _ in range(depth))
        self.layernorm = nn.LayerNorm(16)
        self.classifier = nn.Linear(16, 3)
        self.eval()

    def forward(self, pixel_values=None):
        if pixel_values.shape[2:] != (32, 32):
            raise ValueError("Input image size doesn't match model")
        patches = self.patches(pixel_values).flatten(2).transpose(1, 2)
        x = self.dropout(torch.cat([self.token.expand(len(patches), -1, -1), patches], 1))
        for block in self.layer:
            x = block(x)[0]
        return Output(x, self.classifier(self.layernorm(x)[:, 0]))
