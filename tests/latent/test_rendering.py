"""The full-size counterfactual, against Pillow and torchvision."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional as F
from torchvision import transforms

from cfxlab.data.images.preprocess import Preprocess
from cfxlab.latent.rendering import ResidualRenderer

SIDE = 16


def create_noise_image(width, height):
    """Return mid-gray noise, which no residual of these tests clips."""
    return Image.fromarray(np.random.default_rng(0).integers(70, 180, (height, width, 3), dtype=np.uint8))


def create_smooth_residual():
    return F.interpolate(torch.rand(1, 3, 5, 5) * 0.4 - 0.2, SIDE, mode="bilinear")


def render_image(query, residual):
    (image,) = ResidualRenderer(lambda row: query, torch.zeros_like(residual), Preprocess(24)).render_images(
        residual, 0
    )
    return image


@given(width=st.integers(9, 150), height=st.integers(9, 150), squash=st.booleans())
def test_render_model_inputs_any_size_matches_preprocessed_saved_image(width, height, squash):
    query = create_noise_image(width, height)
    reconstruction = torch.rand(1, 3, SIDE, SIDE)
    generated = reconstruction + create_smooth_residual()
    renderer = ResidualRenderer(lambda row: query, reconstruction, Preprocess(24, resize=28, squash=squash))
    unchanged, saved = renderer.render_images(torch.cat([reconstruction, generated]), 0)
    assert np.array_equal(unchanged, query)
    assert saved.size == query.size
    transform = transforms.Compose([transforms.Resize((28, 28) if squash else 28), transforms.CenterCrop(24), np.array])
    model_input = renderer.render_model_inputs(generated, torch.tensor([0]))[0].permute(1, 2, 0).numpy() * 255
    assert np.abs(model_input - transform(saved)).max() < 2.5 < np.abs(model_input - transform(query)).max()


def test_render_images_square_query_adds_bicubic_residual():
    query = create_noise_image(50, 50)
    residual = create_smooth_residual()
    upsampled = [Image.fromarray(channel.numpy()).resize((50, 50), Image.Resampling.BICUBIC) for channel in residual[0]]
    assert np.abs(np.array(query) + 255 * np.dstack(upsampled) - render_image(query, residual)).max() < 0.501


def test_render_images_wide_query_fades_residual_at_crop_edges():
    query = Image.new("RGB", (400, 200), (100, 100, 100))
    change = np.array(render_image(query, torch.full((1, 3, SIDE, SIDE), 0.4)))[..., 0].astype(int) - 100
    assert not change[:, :100].any()
    assert not change[:, 300:].any()
    assert (change[:, 115:285] == 102).all()
    assert np.abs(np.diff(change)).max() < 10
