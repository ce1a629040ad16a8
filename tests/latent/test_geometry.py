"""The energy of a path and its minimization, against closed forms and a reference implementation."""

from types import SimpleNamespace

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from cfxlab.latent.geometry import Energy, create_pixel_geometry, create_robust_unit_geometry, resample
from cfxlab.latent.metrics import compute_perceptual_distance
from cfxlab.latent.optimize import minimize
from cfxlab.latent.pcg import PCG
from scripts.benchmarks.plain_geodesic import compute_reference_energy, solve_reference_geodesic


def create_curved_geometry():
    linear = nn.Linear(3, 24).double()
    convolution = nn.Conv2d(2, 5, 2).double()

    def compute_layers(z):
        image = linear(z).tanh().view(-1, 2, 3, 4)
        return [image, convolution(image).sin()]

    return compute_layers


def sample_normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def test_energy_constant_path_is_zero():
    z = sample_normal(2, 3)
    energy, gradient = Energy(create_curved_geometry(), z, z)(z[:, None].expand(-1, 5, -1), torch.arange(2))
    assert energy.max() < 1e-25
    assert gradient.abs().max() < 1e-12


@given(
    path_count=st.integers(1, 4),
    segments=st.integers(2, 7),
    micro_batch_size=st.integers(1, 20),
    free_end=st.booleans(),
)
def test_energy_any_micro_batch_size_matches_reference(path_count, segments, micro_batch_size, free_end):
    geometry = create_curved_geometry()
    z = sample_normal(path_count, segments + 1, 3).requires_grad_()
    free_points = slice(1, None if free_end else -1)
    expected = torch.stack([compute_reference_energy(geometry, path) for path in z])
    expected.sum().backward()
    batch_sizes = []

    def record_batch_size(z):
        batch_sizes.append(len(z))
        return geometry(z)

    compute_energy = Energy(record_batch_size, z[:, 0], None if free_end else z[:, -1], micro_batch_size)
    energy, gradient = compute_energy(z[:, free_points], torch.arange(path_count))
    torch.testing.assert_close(energy, expected.detach())
    torch.testing.assert_close(gradient, z.grad[:, free_points])
    assert max(batch_sizes) <= micro_batch_size


def test_geodesic_linear_generator_is_evenly_spaced_line():
    geometry = create_pixel_geometry(nn.Linear(3, 20).double())
    endpoints = sample_normal(2, 2, 3)
    start, end = endpoints.unbind(1)
    line = resample(endpoints, 8)
    torch.testing.assert_close(PCG().find_geodesic(geometry, start, end), line)
    interior, _ = minimize(Energy(geometry, start, end), line[:, 1:-1] + sample_normal(2, 7, 3), 300, 1e-12)
    torch.testing.assert_close(interior, line[:, 1:-1], atol=1e-4, rtol=0)


def test_energy_more_segments_converges_to_jacobian_form():
    geometry = create_curved_geometry()
    endpoints = sample_normal(1, 2, 3)
    start, end = endpoints.unbind(1)
    points = resample(endpoints, 4000)[0]
    _, velocities = torch.func.jvp(geometry, ((points[1:] + points[:-1]) / 2,), ((end - start).repeat(4000, 1),))
    integral = sum(velocity.square().mean() for velocity in velocities).item() / 2
    errors = []
    for segments in (4, 16, 64):
        energy, _ = Energy(geometry, start, end)(resample(endpoints, segments)[:, 1:-1], torch.arange(1))
        errors.append(abs(energy.item() / integral - 1))
    assert errors[0] > 10 * errors[1] > 100 * errors[2]
    assert errors[2] < 1e-3


def test_geodesic_curved_geometry_reaches_energy_of_adam():
    geometry = create_curved_geometry()
    start = sample_normal(1, 3)
    end = sample_normal(1, 3)
    actual = PCG(steps=100, tolerance=1e-6).find_geodesic(geometry, start, end)[0]
    reference = solve_reference_geodesic(geometry, start[0], end[0], 8, 200, 0.03)
    assert compute_reference_energy(geometry, actual) <= compute_reference_energy(geometry, reference) * 1.0001


def test_robust_unit_geometry_one_segment_equals_perceptual_distance():
    def compute_feature_maps(images):
        return [images, images[:, :2, ::2].sin()]

    z = sample_normal(2, 3, 4, 4)
    geometry = create_robust_unit_geometry(nn.Identity(), SimpleNamespace(compute_feature_maps=compute_feature_maps))
    expected = compute_perceptual_distance(compute_feature_maps(z[:1]), compute_feature_maps(z[1:]))[0]
    torch.testing.assert_close(compute_reference_energy(geometry, z), expected)
