"""A fingerprint changes if and only if the model's computation does."""

import copy
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

from cfxlab.models.fingerprint import compute_code_hash, compute_fingerprint, create_probe_images
from cfxlab.utils.cache import Cache
from tests.models.networks import Net
from tests.support import ROOT

PROBE_IMAGES = create_probe_images((32, 32))


class AttentionNet(Net):
    def __init__(self, head_count=2):
        torch.manual_seed(0)
        super().__init__()
        self.block = nn.TransformerEncoderLayer(16, head_count, 16, batch_first=True).eval()
        self.max_logit = 1e6

    def forward(self, x):
        return self.fc(self.block(self.features(x).flatten(2).transpose(1, 2)).mean(1)).clamp_max(self.max_logit)


def create_modified_network(modify):
    network = AttentionNet()
    modify(network)
    return network


@pytest.mark.parametrize(
    ("create_variant", "is_mismatch"),
    [
        (lambda: AttentionNet(head_count=4), True),
        (lambda: create_modified_network(lambda net: net.fc.register_forward_hook(lambda _, __, out: out * 2)), True),
        (lambda: create_modified_network(lambda net: setattr(net.fc, "forward", lambda x: x[:, :3])), True),
        (lambda: create_modified_network(lambda net: net.fc.bias.data.add_(1e-6)), True),
        (lambda: create_modified_network(lambda net: setattr(net, "max_logit", 1e5)), False),
        (
            lambda: create_modified_network(
                lambda net: net.register_forward_hook(lambda _, __, out: out.clamp_min(-1e5))
            ),
            False,
        ),
    ],
)
def test_fingerprint_different_models_with_same_repr_have_different_keys(tmp_path, create_variant, is_mismatch):
    assert str(create_variant()) == str(AttentionNet())
    original = compute_fingerprint(AttentionNet(), PROBE_IMAGES)
    variant = compute_fingerprint(create_variant(), PROBE_IMAGES)
    cache = Cache(tmp_path)
    assert original.get_cache_key(cache) != variant.get_cache_key(cache)
    assert original.matches(variant) != is_mismatch


def scale_response(fingerprint, factor):
    return replace(fingerprint, response=tuple(value * factor for value in fingerprint.response))


def test_fingerprint_rounding_keeps_key_and_larger_change_does_not(tmp_path):
    cache = Cache(tmp_path)
    network = AttentionNet()
    original = compute_fingerprint(network, PROBE_IMAGES)
    key = original.get_cache_key(cache)
    changed = scale_response(original, 1.01)
    assert changed.get_cache_key(cache) != key
    assert not changed.matches(original)
    channels_last_network = copy.deepcopy(network).to(memory_format=torch.channels_last).train()
    for equivalent in (scale_response(original, 1 + 3e-6), compute_fingerprint(channels_last_network, PROBE_IMAGES)):
        assert equivalent.get_cache_key(cache) == key
        assert equivalent.matches(original)


@pytest.mark.slow
def test_fingerprint_other_process_has_same_structure():
    code = f"from {__name__} import *; print(compute_fingerprint(AttentionNet(), PROBE_IMAGES).structure)"
    process = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert process.stdout.strip() == compute_fingerprint(AttentionNet(), PROBE_IMAGES).structure


NOTEBOOK_CELL = """
import functools
SCALE = 2
@functools.cache
def helper(x):
    return x * SCALE + 1
class Base:
    offset = 5
    @staticmethod
    def shift(x):
        return x - 7
class Metric(Base):
    def __init__(self, weight=3):
        self.weight = weight
    def __call__(self, x):
        return [self.shift(helper(value)) for value in x if value not in {"a", "b"}]
metric = Metric(4)
"""


def hash_cell(source):
    """Return the code hash of the `metric` that `source` defines. As in a notebook, the code has no file."""
    namespace = {"__name__": "notebook"}
    exec(source, namespace)
    return compute_code_hash(namespace["metric"])


@pytest.mark.parametrize("edit", ["= 2/= 9", "+ 1/- 1", "= 5/= 9", "- 7/- 9", "=3/=9", "(4)/(9)", '"b"/"c"'])
def test_code_hash_edited_notebook_code_changes(edit):
    assert hash_cell(NOTEBOOK_CELL.replace(*edit.split("/"))) != hash_cell(NOTEBOOK_CELL)


def test_code_hash_added_comment_is_unchanged():
    assert hash_cell("# a comment\n\n" + NOTEBOOK_CELL) == hash_cell(NOTEBOOK_CELL)


def test_code_hash_annotated_class_ignores_line_numbers():
    source = "class Metric:\n    scale: float = 2\nmetric = Metric()"
    assert hash_cell("# a comment\n\n" + source) == hash_cell(source) != hash_cell(source.replace("2", "3"))
