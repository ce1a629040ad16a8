"""Identify a network by its weights, its structure and its output on a probe input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cfxlab.models.copying import copy_module, refuse_torchscript
from cfxlab.models.structure import StructureEncoder, get_tensor_bytes
from cfxlab.utils.cache import Cache, compute_hash
from cfxlab.utils.devices import use_strict_float32

RESPONSE_LENGTH = 32
RESPONSE_TOLERANCE = 2e-5  # of the largest value; real networks differ from their float64 results by up to 2e-6
PROBE_GRID_SIDE = 4  # blocks along each side of a probe image
# Probe values avoid pure black and white, where a model that takes a logarithm may return NaN.
PROBE_MIN_VALUE = 0.03
PROBE_BLOCK_AMPLITUDE = 0.66
PROBE_NOISE_AMPLITUDE = 0.28


@dataclass(frozen=True)
class Fingerprint:
    """The identity of a network.

    Attributes:
        weights: A hash of the values in its state dict.
        structure: A hash of its layers' classes, code, plain attributes and hooks. It may change with the version
            of Python or of a library.
        response: Fixed random projections of its output on a probe input, computed on the CPU.
    """

    weights: str
    structure: str
    response: tuple[float, ...]

    def matches(self, other: Fingerprint) -> bool:
        """Return whether both have equal weights and responses, up to the rounding differences between machines."""
        return self.weights == other.weights and _are_responses_close(self.response, other.response)

    def get_cache_key(self, cache: Cache) -> str:
        """Return a key for entries of `cache` that is invariant to rounding. Another cache may yield another key.

        The cache stores the responses seen for these weights and this structure. The first match determines the key.
        """
        entry_key = compute_hash("responses", self.weights, self.structure)
        with cache.lock(entry_key):
            responses = list((cache.get("networks", entry_key) or {}).get("responses", []))
            match = next((response for response in responses if _are_responses_close(response, self.response)), None)
            if match is None:
                match = np.array(self.response)
                cache.put("networks", entry_key, {"responses": np.array([*responses, match])})
        return compute_hash(entry_key, match)

    def with_settings(self, *settings: Any) -> Fingerprint:
        """Return a fingerprint that also covers JSON-like `settings`, which must match exactly."""
        return Fingerprint(compute_hash(self.weights, *settings), self.structure, self.response)


def create_probe_images(size: Sequence[int], count: int = 2) -> Tensor:
    """Return machine-independent images [count, 3, *size] in [0, 1], of colored blocks with added noise."""
    rng = np.random.RandomState(0)  # NumPy guarantees that this generator's stream never changes
    rows, columns = (np.arange(side) * PROBE_GRID_SIDE // side for side in size)
    blocks = rng.rand(count, 3, PROBE_GRID_SIDE, PROBE_GRID_SIDE).round()[:, :, rows][:, :, :, columns]
    images = PROBE_MIN_VALUE + PROBE_BLOCK_AMPLITUDE * blocks + PROBE_NOISE_AMPLITUDE * rng.rand(count, 3, *size)
    return torch.tensor(images, dtype=torch.float32).contiguous()


def compute_fingerprint(module: nn.Module, probe: Tensor) -> Fingerprint:
    """Return the fingerprint of `module`, on any device, for a fixed `probe` input such as probe images."""
    refuse_torchscript(module)
    device = next((tensor.device for tensor in chain(module.parameters(), module.buffers())), torch.device("cpu"))
    if device.type != "cpu" or any(layer.training for layer in module.modules()):
        module = copy_module(module).cpu().eval()
    tensors = (value for value in module.state_dict().values() if isinstance(value, Tensor))
    weights_hash = compute_hash(*map(get_tensor_bytes, tensors))
    try:
        values = _compute_flat_output(module, probe.cpu())
    except RuntimeError:
        if device.type == "cpu":
            raise
        values = _compute_flat_output(module.to(device), probe.to(device))  # it hard-codes a device, as in `x.cuda()`
    # Each projection sums every 32nd value, with a random sign.
    signs = np.random.RandomState(0).choice([-1, 1], len(values))
    signed_values = np.nan_to_num(values, posinf=0, neginf=0) * signs
    response = np.bincount(np.arange(len(values)) % RESPONSE_LENGTH, signed_values, RESPONSE_LENGTH)
    # The structure is hashed last, so that any activations that a layer stores are those of the probe.
    structure_hash = compute_hash(StructureEncoder().encode_module(module))
    return Fingerprint(weights_hash, structure_hash, tuple(response.tolist()))


def compute_code_hash(obj: Any) -> str:
    """Hash a function, a class, or an instance with its attributes. No source file is needed.

    The hash covers the functions, classes and constants that user code references, but no comments or line numbers.
    """
    return compute_hash(StructureEncoder().encode_value(obj))


def _are_responses_close(expected: Any, actual: Any) -> bool:
    expected = np.asarray(expected)
    actual = np.asarray(actual)
    if expected.shape != actual.shape:
        return False
    return bool(np.abs(expected - actual).max() <= RESPONSE_TOLERANCE * np.abs(expected).max())


@torch.no_grad()
def _compute_flat_output(module: nn.Module, probe: Tensor) -> np.ndarray:
    """Return all output values of `module`, independently of the caller's precision settings and random state."""
    with use_strict_float32(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return _flatten_output(module(probe.clone()))


def _flatten_output(output: Any) -> np.ndarray:
    if isinstance(output, Tensor):
        return output.flatten().float().cpu().numpy()
    children = output.values() if isinstance(output, Mapping) else output
    return np.concatenate([_flatten_output(child) for child in children])
