import numpy as np
import pytest
import torch

from cfxlab.audit.cues.region import RegionCue
from cfxlab.audit.repairability import get_inseparable_reason
from tests.audit.stores import create_store


@pytest.mark.parametrize(("offsets", "is_separable"), [((15, -15), True), ((75, 45), False)])
def test_large_band_is_separable_only_if_the_image_continues_beneath_it(offsets, is_separable):
    arrays = [np.full((56, 56, 3), 60.0 + 10 * index) for index in range(8)]
    for array in arrays:
        array[20:36] += np.resize(offsets, 56)[:, None]
    store = create_store(arrays)
    masks = torch.zeros(8, 56, 56)
    masks[:, 20:36] = 1
    samples = store.dataset.samples
    cue = RegionCue(kind="patch", target=0, images=store, examples=samples, negatives=samples[:1], masks=masks)
    assert (get_inseparable_reason(cue) is None) == is_separable
