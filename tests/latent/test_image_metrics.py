from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import scipy
import timm
import torch
import torchvision
from scipy.ndimage import map_coordinates
from torch_fidelity import feature_extractor_inceptionv3 as fid
from torchmetrics.functional.image import learned_perceptual_image_patch_similarity
from torchvision.models import vgg

import cfxlab
from cfxlab.latent.image_metrics import Realism, compute_frechet_distance
from cfxlab.models.networks.lpips import load_lpips


@pytest.fixture(scope="module")
def vgg_trunk():
    """A VGG-16 trunk with random weights."""
    torch.manual_seed(0)
    trunk = SimpleNamespace(features=vgg.make_layers(vgg.cfgs["D"]))
    for layer in trunk.features:
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    return trunk


@pytest.fixture(scope="module")
def realism(vgg_trunk):
    """The standard metrics on random trunks. The linear weights of LPIPS are the published ones."""
    with (
        mock.patch.object(timm, "create_model", return_value=vgg_trunk),
        mock.patch.object(fid, "load_state_dict_from_url"),
        mock.patch.object(fid.FeatureExtractorInceptionV3, "load_state_dict"),
    ):
        return Realism("standard", "vgg16.tv_in1k")


@pytest.fixture
def allow_legacy_checkpoints(monkeypatch):
    """Let torchmetrics read its own weights, whose format torch's safe loader rejects."""
    monkeypatch.setattr(torch, "load", partial(torch.load, weights_only=False))


@torch.no_grad()
def test_lpips_alexnet_matches_torchmetrics(monkeypatch, allow_legacy_checkpoints):
    trunk = torchvision.models.alexnet()
    monkeypatch.setattr(torchvision.models, "get_model", lambda *name, **options: trunk)
    monkeypatch.setattr(torchvision.models, "alexnet", lambda weights: trunk)
    first, second = 2 * torch.rand(2, 3, 3, 64, 80) - 1
    expected = learned_perceptual_image_patch_similarity(first, second, "alex", reduction="none")
    assert expected.min() > 1e-3
    np.testing.assert_allclose(load_lpips(None)(first, second), expected, rtol=1e-4)


def test_lpips_vgg_matches_torchmetrics(realism, vgg_trunk, monkeypatch, allow_legacy_checkpoints):
    monkeypatch.setattr(torchvision.models, "vgg16", lambda weights: vgg_trunk)
    queries = torch.rand(10, 3, 24, 32)
    images = queries.lerp(torch.rand_like(queries), torch.linspace(0, 1, 10)[:, None, None, None])
    batch = SimpleNamespace(queries=queries, images=images, classifier=None)
    actual = [measures["lpips"][0] for measures in realism(batch)]
    expected = learned_perceptual_image_patch_similarity(queries, images, "vgg", reduction="none", normalize=True)
    assert expected[-1] > 0.01
    np.testing.assert_allclose(actual, expected.detach(), rtol=1e-4, atol=1e-7)


def test_load_lpips_incompatible_trunk_raises():
    with pytest.raises(cfxlab.UserError, match="needs timm's vgg16"):
        load_lpips("vgg16_bn.tv_in1k")


@pytest.mark.parametrize("side", [64, 400])
def test_inception_resize_any_size_matches_tensorflow_1(realism, side):
    """Pixel i of the result is read at i · side / 299, with no half-pixel shift and no antialiasing."""
    inputs = []
    pixels = torch.randint(256, (1, 3, side, side))
    with realism.inception.Conv2d_1a_3x3.register_forward_pre_hook(lambda _, args: inputs.extend(args)):
        assert realism._compute_inception_features(pixels / 255).shape == (1, 2048)
    coordinates = np.mgrid[:299, :299] * side / 299
    expected = [map_coordinates(plane.double().numpy(), coordinates, order=1, mode="nearest") for plane in pixels[0]]
    np.testing.assert_allclose(inputs[0][0] * 128 + 128, expected, atol=0.05)


def test_frechet_distance_gaussian_samples_matches_closed_form():
    a = torch.randn(200, 5).double()
    b = torch.randn(100, 5).double() * 2 + 1
    covariance_a = np.cov(a.T)
    covariance_b = np.cov(b.T)
    trace = np.trace(covariance_a + covariance_b - 2 * scipy.linalg.sqrtm(covariance_a @ covariance_b).real)
    expected = (a.mean(0) - b.mean(0)).square().sum() + trace
    assert compute_frechet_distance(a, b) == pytest.approx(float(expected))


def test_frechet_distance_singular_covariance_is_not_negative():
    features = torch.randn(50, 200)
    assert 0 <= compute_frechet_distance(features, features) < 1e-3
