"""Checkpoint files with random weights, narrow by default, in the key layouts of the published ones."""

import argparse
import pickle
import re
import sys
import types
from unittest import mock

import torch
from torch import nn


def _list_layers(levels):
    convs = [(4, "conv1")] + [(4 << level, name) for level in range(1, levels) for name in ("conv0", "conv1")]
    return convs, [4 << level for level in range(levels)]


def create_nvidia_weights(levels=4, width=8, depth=1, channel_base=32768):
    """Return a state dict with `depth` mapping layers, and `min(width, channel_base / resolution)` block channels."""
    convs, resolutions = _list_layers(levels)
    shapes = {}
    for index in range(depth):
        shapes |= {f"mapping.fc{index}.weight": (width, width), f"mapping.fc{index}.bias": (width,)}
    shapes["synthesis.b4.const"] = width, 4, 4
    for resolution, name in convs + [(resolution, "torgb") for resolution in resolutions]:
        input_resolution = resolution // 2 if name == "conv0" else resolution
        in_channels = min(width, channel_base // input_resolution)
        out_channels = min(width, channel_base // resolution)
        if name == "torgb":
            layer_shapes = {"weight": (3, in_channels, 1, 1), "bias": (3,)}
        else:
            layer_shapes = {
                "weight": (out_channels, in_channels, 3, 3),
                "bias": (out_channels,),
                "noise_const": (resolution, resolution),
                "noise_strength": (),
            }
        layer_shapes |= {"affine.weight": (in_channels, width), "affine.bias": (in_channels,)}
        shapes |= {f"synthesis.b{resolution}.{name}.{key}": shape for key, shape in layer_shapes.items()}
    return {
        key: torch.randn(shape) * (100 if re.search(r"fc\d+\.weight", key) else 0.2 if "torgb" in key else 1)
        for key, shape in shapes.items()
    }


def save_rosinality_checkpoint(path, weights=None, levels=4, width=8):
    if weights is None:
        convs = ["conv1"] + [f"convs.{index}" for index in range(2 * levels - 2)]
        shapes = {"style.1.weight": (width, width), "style.1.bias": (width,), "input.input": (1, width, 4, 4)}
        for name in [*convs, "to_rgb1", *(f"to_rgbs.{index}" for index in range(levels - 1))]:
            if name in convs:
                layer_shapes = {"conv.weight": (1, width, width, 3, 3), "activate.bias": (width,), "noise.weight": (1,)}
            else:
                layer_shapes = {"conv.weight": (1, 3, width, 1, 1), "bias": (1, 3, 1, 1)}
            layer_shapes |= {"conv.modulation.weight": (width, width), "conv.modulation.bias": (width,)}
            shapes |= {f"{name}.{key}": shape for key, shape in layer_shapes.items()}
        weights = {
            key: torch.randn(shape) * (100 if key == "style.1.weight" else 0.2 if "rgb" in key else 1)
            for key, shape in shapes.items()
        }
    torch.save({"g_ema": weights, "args": argparse.Namespace(size=64)}, path, _use_new_zipfile_serialization=False)


def save_ada_pickle(path, weights, source="", **fields):
    """Pickle each module as a call of NVIDIA's reconstruction function on `source` and its attributes."""

    def _reconstruct_persistent_obj(meta):
        raise AssertionError("the reader must not call this")

    class Persistent(nn.Module):
        def __reduce__(self):
            return _reconstruct_persistent_obj, ({"type": "class", "module_src": source, "state": self.__dict__},)

    _reconstruct_persistent_obj.__module__ = "torch_utils.persistence"
    _reconstruct_persistent_obj.__qualname__ = "_reconstruct_persistent_obj"
    persistence_module = types.SimpleNamespace(_reconstruct_persistent_obj=_reconstruct_persistent_obj)
    root = Persistent()
    for key, value in weights.items():
        *names, leaf = key.split(".")
        module = root
        for name in names:
            if not hasattr(module, name):
                module.add_module(name, Persistent())
            module = getattr(module, name)
        module.conv_clamp = 256
        module.weight_gain = torch.ones(1).double().numpy()[0]
        vars(module).update(fields)
        module.register_parameter(leaf, nn.Parameter(value))
    with mock.patch.dict(
        sys.modules, {"torch_utils": persistence_module, "torch_utils.persistence": persistence_module}
    ):
        path.write_bytes(pickle.dumps({"G": None, "G_ema": root, "training_set_kwargs": {}}))


def save_robust_checkpoint(path, network):
    """Save `network` in MadryLab's checkpoint layout."""
    weights = {
        f"module.{prefix}.{key}": value
        for prefix in ("model", "attacker.model")
        for key, value in network.state_dict().items()
    }
    weights |= {
        "module.normalizer.new_mean": torch.full((3, 1, 1), 0.25),
        "module.normalizer.new_std": torch.full((3, 1, 1), 0.5),
    }
    torch.save({"model": weights, "epoch": 90}, path)


class CreatesFileOnUnpickle:
    """An object that creates the file `path` if an unrestricted unpickler loads it."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")
