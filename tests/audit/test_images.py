import numpy as np
import pytest
import torch

from tests.audit.stores import create_store, generate_noise


@pytest.fixture(scope="module")
def store():
    sizes = np.random.default_rng(0).integers(8, 200, (12, 2))
    return create_store([generate_noise(seed, *size) for seed, size in enumerate(sizes)], size=24, resize=28)


def test_load_any_size_matches_model_input(store):
    batch = store.load(store.dataset.samples)
    for sample, actual in zip(batch.samples, batch.to_pil(), strict=True):
        assert np.array_equal(actual, store.classifier.preprocess.resize_then_crop(store.dataset.image(sample)))


def test_blend_uncropped_image_gives_same_crop_as_blend_of_crop(store):
    generator = torch.Generator().manual_seed(0)
    colors = torch.rand(1, 3, 24, 24, generator=generator)
    alpha = torch.rand(1, 1, 24, 24, generator=generator)
    for sample in store.dataset.samples:
        (expected,) = store.load([sample]).blend(colors, alpha).to_pil()
        (uncropped,) = store.load_uncropped(sample).blend(colors, alpha).to_pil()
        actual = store.classifier.preprocess.resize_then_crop(uncropped)
        assert np.abs(np.asarray(actual, int) - np.asarray(expected)).max() <= 1
