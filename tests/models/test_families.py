"""A seeded sample of the sweep over the model families of timm and torchvision."""

import importlib.util
import random

import pytest

from tests.support import ROOT

spec = importlib.util.spec_from_file_location("families", ROOT / "scripts/benchmarks/families.py")
families = importlib.util.module_from_spec(spec)
spec.loader.exec_module(families)

# The families whose smallest model takes a few seconds at most.
FAST_FAMILIES = [
    "timm.byobnet", "timm.convnext", "timm.efficientnet", "timm.mobilenetv3", "timm.nfnet", "timm.resnet",
    "timm.vision_transformer", "timm.regnet", "timm.dla", "torchvision.shufflenetv2", "torchvision.mnasnet",
]  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("family", random.Random(0).sample(FAST_FAMILIES, 3))
def test_methods_smallest_model_of_family_flip_query(tmp_path, family):
    model_name = families.find_smallest_model(families.list_families()[family])
    _, results = families.explain_with_model(model_name, families.create_run_configs(tmp_path))
    assert [status for status, _ in results.values()] == ["flipped", "flipped"], results
