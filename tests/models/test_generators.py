"""Loading StyleGAN2 generators."""

import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy.signal import convolve2d

import cfxlab
from cfxlab.models.networks.stylegan2 import ModulatedConv, StyleSpace
from tests.models.layouts import (
    CreatesFileOnUnpickle,
    create_nvidia_weights,
    save_ada_pickle,
    save_rosinality_checkpoint,
)


@pytest.mark.shared
@pytest.mark.parametrize("file_name", ["ada.safetensors", "ada.pkl", "rosinality.safetensors", "rosinality.pt"])
def test_load_generator_golden_weights_match_reference_outputs(shared, tmp_path, file_name):
    layout, suffix = file_name.split(".")
    path = shared / f"golden/stylegan2_{layout}.safetensors"
    if suffix != "safetensors":
        save_checkpoint = save_ada_pickle if layout == "ada" else save_rosinality_checkpoint
        save_checkpoint(tmp_path / file_name, load_file(path))
        path = tmp_path / file_name
    generator = cfxlab.load_generator(path)
    expected = load_file(shared / f"golden/stylegan2_{layout}.expected.safetensors")
    z = expected["z"].clone().requires_grad_()
    image = generator(z)
    image.square().mean().backward()
    for key, actual in {"w": generator.mapping(z), "image": image, "grad": z.grad}.items():
        assert (actual - expected[key]).abs().max() <= 1e-4 * expected[key].abs().max()


def test_load_generator_without_noise_buffers_is_deterministic(tmp_path):
    save_rosinality_checkpoint(tmp_path / "g.pt")
    z = torch.randn(2, 8)
    assert torch.equal(cfxlab.load_generator(tmp_path / "g.pt")(z), cfxlab.load_generator(tmp_path / "g.pt")(z))


def test_load_generator_embedded_code_is_not_executed(tmp_path):
    marker_path = tmp_path / "ran"
    save_ada_pickle(tmp_path / "g.pkl", create_nvidia_weights(), source=f"open({str(marker_path)!r}, 'w')")
    assert cfxlab.load_generator(tmp_path / "g.pkl")(torch.randn(1, 8)).shape == (1, 3, 32, 32)
    (tmp_path / "bad.pkl").write_bytes(pickle.dumps({"G_ema": CreatesFileOnUnpickle(marker_path)}))
    torch.save({"g_ema": CreatesFileOnUnpickle(marker_path)}, tmp_path / "bad.pt")
    for file_name in ("bad.pkl", "bad.pt"):
        with pytest.raises(cfxlab.UserError):
            cfxlab.load_generator(tmp_path / file_name)
    assert not marker_path.exists()


@pytest.mark.parametrize(
    ("bias", "message"), [(None, r"lacks synthesis\.b8\.conv1\.bias"), (torch.zeros(5), r"\[5\] where \[8\]")]
)
def test_load_generator_missing_or_misshapen_weight_raises(tmp_path, bias, message):
    weights = create_nvidia_weights() | {"synthesis.b8.conv1.bias": bias}
    save_file({key: value for key, value in weights.items() if value is not None}, tmp_path / "g.safetensors")
    with pytest.raises(cfxlab.UserError, match=message):
        cfxlab.load_generator(tmp_path / "g.safetensors")


def test_load_generator_pickle_without_suffix_reads_lr_multiplier(tmp_path, capsys):
    weights = create_nvidia_weights()
    z = torch.randn(2, 8)
    weights["mapping.fc0.weight"] /= 100
    save_ada_pickle(tmp_path / "download", weights, bias_gain=0.5)
    save_file(weights, tmp_path / "g.safetensors")
    normalized = z / z.square().mean(1, keepdim=True).sqrt()
    preactivation = normalized @ weights["mapping.fc0.weight"].T * 0.5 / 8**0.5 + weights["mapping.fc0.bias"] * 0.5
    expected = torch.nn.functional.leaky_relu(preactivation, 0.2) * 2**0.5
    torch.testing.assert_close(cfxlab.load_generator(tmp_path / "download").mapping(z), expected)
    generator = cfxlab.load_generator(tmp_path / "g.safetensors", lr_multiplier=0.5)
    torch.testing.assert_close(generator.mapping(z), expected)
    assert not capsys.readouterr().err
    cfxlab.load_generator(tmp_path / "g.safetensors")
    assert "lr_multiplier" in capsys.readouterr().err


def apply_reference_filter(image, taps, padding, output_size):
    """Apply NVIDIA's definition: prepend `padding` zeros, convolve with `taps`, and multiply by 4."""
    start = len(taps) - 1 - padding
    crop = slice(start, start + output_size)
    return torch.tensor(4 * np.pad(convolve2d(image, taps), (0, 2))[crop, crop]).float()


@pytest.mark.parametrize("tap_count", [2, 3, 4, 5, 6])
@torch.no_grad()
def test_load_generator_custom_resampling_filter_matches_reference(tmp_path, tap_count):
    taps = torch.rand(tap_count, tap_count)
    taps /= taps.sum()
    filters = {"synthesis.b8.resample_filter": taps, "synthesis.b8.conv0.resample_filter": taps.T.contiguous()}
    save_ada_pickle(tmp_path / "g.pkl", create_nvidia_weights(levels=2) | filters)
    generator = cfxlab.load_generator(tmp_path / "g.pkl")
    image = torch.rand(1, 3, 4, 4)
    zero_stuffed = torch.zeros(8, 8)
    zero_stuffed[::2, ::2] = image[0, 0]
    expected = apply_reference_filter(zero_stuffed, taps, (tap_count + 1) // 2, 8)
    torch.testing.assert_close(generator.rgbs[1].upsample_image(image)[0, 0], expected)

    # With one channel, a positive kernel of norm 1 and no bias, a layer reduces to its filter times the gain.
    layer = ModulatedConv(1, 1, 1, 8, "up", None)
    layer.weight.abs_().div_(layer.weight.norm())
    layer.smoothing = generator.convs[1].smoothing[:1]
    layer.padding = generator.convs[1].padding
    upsampled = torch.nn.functional.conv_transpose2d(image[:, :1], layer.weight, stride=2)[0, 0]
    expected = apply_reference_filter(upsampled, taps.T, (tap_count + 1) // 2 - 1, 8) * 2**0.5
    torch.testing.assert_close(layer(image[:, :1], torch.zeros(1, 1))[0, 0], expected)


def test_load_generator_unsupported_activation_raises(tmp_path):
    save_ada_pickle(tmp_path / "g.pkl", create_nvidia_weights(), activation="relu")
    with pytest.raises(cfxlab.UserError, match="only lrelu"):
        cfxlab.load_generator(tmp_path / "g.pkl")


def test_style_space_mode_and_dtype_changes_leave_generator_unchanged(tmp_path):
    save_rosinality_checkpoint(tmp_path / "g.pt")
    generator = cfxlab.load_generator(tmp_path / "g.pt").train().requires_grad_()
    StyleSpace(generator).eval().requires_grad_(False).double()
    assert generator.training
    assert all(weight.requires_grad and weight.dtype == torch.float32 for weight in generator.parameters())
