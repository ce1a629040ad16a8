"""Reading torch's file formats returns what was saved, and executes no code."""

import argparse
import io
import pickle
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

import cfxlab
from cfxlab.models.loading.checkpoints import read_checkpoint
from cfxlab.models.loading.placeholders import InertObject
from cfxlab.models.loading.unpickling import STORAGE_TYPES, read_legacy
from tests.models.layouts import CreatesFileOnUnpickle
from tests.support import Colours


def serialize_legacy(content):
    buffer = io.BytesIO()
    torch.save(content, buffer, _use_new_zipfile_serialization=False)
    return buffer.getvalue()


@given(st.sampled_from(list(STORAGE_TYPES.values())), st.integers(0, 5), st.integers(1, 5))
def test_read_legacy_tensors_and_views_round_trip(dtype, row_count, column_count):
    base = (100 * torch.rand(row_count, column_count)).to(dtype)
    expected = {"base": base, "transposed": base.T, "slice": base[1:, ::2], "scalar": torch.tensor(3), "names": ["é"]}
    actual = read_legacy(io.BytesIO(serialize_legacy(expected)))
    assert actual.pop("names") == expected.pop("names")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class ConfigNode(dict):
    pass


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("is_zip", [True, False])
def test_read_checkpoint_any_protocol_keeps_data_and_runs_no_code(tmp_path, protocol, is_zip):
    base = torch.rand(3, 4)
    tagged = torch.rand(2)
    tagged.tag = "a"
    tensors = {"view": base[1:, ::2].T, "half": base.bfloat16(), "empty": torch.empty(0), "tagged": tagged}
    objects = [deque([1]), Path("a"), np.ones((2, 2)), torch.device("cpu"), CreatesFileOnUnpickle(tmp_path / "ran")]
    settings = [
        argparse.Namespace(rate=np.float32(2)),
        OmegaConf.create({"a": {"b": [1, "c"]}}),
        defaultdict(list, names=np.array(["é", "bc"])),
    ]
    content = ConfigNode(objects=objects, settings=settings, model=ConfigNode(tensors, weight=torch.nn.Parameter(base)))
    torch.save(content, tmp_path / "a.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)

    actual = read_checkpoint(tmp_path / "a.pt")
    torch.testing.assert_close(actual["model"], tensors | {"weight": base}, rtol=0, atol=0)
    assert actual["settings"] == [{"rate": 2}, {"a": {"b": [1, "c"]}}, {"names": ["é", "bc"]}]
    assert [isinstance(value, InertObject) for value in actual["objects"]] == [True] * len(objects)
    assert not (tmp_path / "ran").exists()


def test_read_checkpoint_truncated_zip_raises(tmp_path):
    torch.save({"weight": torch.rand(3)}, tmp_path / "a.pt")
    content = (tmp_path / "a.pt").read_bytes()
    for length in range(2, len(content), 97):
        (tmp_path / "b.pt").write_bytes(content[:length])
        with pytest.raises(cfxlab.UserError, match="Cannot read"):
            read_checkpoint(tmp_path / "b.pt")


def test_read_legacy_truncated_file_raises():
    content = serialize_legacy({"weight": torch.rand(3)})
    for length in range(len(content)):
        with pytest.raises((pickle.UnpicklingError, EOFError)):
            read_legacy(io.BytesIO(content[:length]))


def test_read_legacy_storage_larger_than_file_raises_before_allocation():
    with pytest.raises(pickle.UnpicklingError, match="larger than the file"):
        read_legacy(io.BytesIO(serialize_legacy(torch.zeros(100_000))[:1000]))


def test_load_classifier_pickled_model_or_plain_pickle_raises(tmp_path):
    for content, message in ((serialize_legacy(Colours()), "pickled model"), (pickle.dumps({"a": 1}), "plain pickle")):
        (tmp_path / "model.pt").write_bytes(content)
        with pytest.raises(cfxlab.UserError, match=message):
            cfxlab.load_classifier(Colours(), tmp_path / "model.pt")
