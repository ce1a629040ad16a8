"""Masks, alignment, overlays and augmentation, each against a result that is known by construction."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional as F

from cfxlab.data.birds import Birds
from cfxlab.data.images.preprocess import to_float_images
from cfxlab.regions.alignment import DescriptorBatch, align_donors, compute_similarity
from cfxlab.regions.augmentation import augment_images
from cfxlab.regions.compositing import composite_in_place
from cfxlab.regions.descriptors import ImageDescriptor, describe_crops
from cfxlab.regions.features import FeatureSpace, compute_plain_features, to_feature_grid
from cfxlab.regions.geometry import get_cell_centers, transform_points
from cfxlab.regions.masks import segment_objects
from cfxlab.regions.overlays import (
    Placement,
    Region,
    compute_region_fields,
    extract_source,
    get_pixel_box,
    inpaint_backgrounds,
    render_overlays,
)
from cfxlab.regions.proposals import RegionMask, partition_objects

EXTENT = (1.0, 1.0)
CPU = torch.device("cpu")


def create_descriptor(image, mask, device, features=None):
    pixels = np.array(image)
    features = torch.zeros(16, 16, 2) if features is None else features
    images = to_float_images(torch.from_numpy(pixels)[None])
    arrays = {
        name: value[0].numpy() for name, value in describe_crops(images, mask[None], features[None], EXTENT).items()
    }
    arrays |= {"thumbnail": None, "crop_box": np.array((0, 0, *image.size)), "image_size": np.array(image.size)}
    return ImageDescriptor.from_arrays(arrays | {"image": pixels, "detail": pixels}, device)


def create_pose(scale=1.0, angle=0.0, mirror=1, x=0.5, y=0.5):
    cosine = scale * np.cos(angle)
    sine = scale * np.sin(angle)
    return np.array([[mirror * cosine, -sine, x], [mirror * sine, cosine, y], [0, 0, 1]])


def create_ellipse(pose, device):
    """Describe an ellipse whose features depend only on local coordinates, which `pose` maps to the crop."""

    def get_positions(side):
        centers = get_cell_centers((side, side), EXTENT, CPU).numpy()
        return torch.from_numpy(transform_points(centers, np.linalg.inv(pose))).float()

    waves = get_positions(16) @ (9 * torch.randn(2, 32, generator=torch.Generator().manual_seed(0)))
    inside = (get_positions(224) / torch.tensor([0.3, 0.17])).norm(dim=-1) < 1
    features = F.normalize(torch.cat([waves.sin(), waves.cos()], -1), dim=-1)
    return create_descriptor(Image.new("RGB", (64, 64)), inside.float(), device, features)


def create_discs(discs, color, background, device):
    """Return an image of `discs`, each (x, y, radius), and its descriptor."""
    positions = get_cell_centers((224, 224), EXTENT, CPU)
    mask = torch.stack([(positions - torch.tensor([x, y])).norm(dim=-1) < radius for x, y, radius in discs]).any(0)
    layers = (Image.new("RGB", (224, 224), fill) for fill in (color, background))
    image = Image.composite(*layers, Image.fromarray(mask.numpy()))
    return image, create_descriptor(image, mask.float(), device)


def paste_region(region, query, donor, side):
    """Return the query's pixels at `side`, before and after."""
    query_image, query = query
    donor_image, donor = donor
    before = np.array(query_image.resize((side, side)))
    pixels = torch.tensor(before, device=query.image.device)
    crop_box = (0, 0, side, side)
    placements = [Placement(region, query, inpaint_backgrounds([query])[0], donor)]
    source = extract_source(donor_image, (0, 0, *donor_image.size), region, crop_box)
    box = get_pixel_box([region.mask], crop_box, (side, side))
    composite_in_place(
        pixels, render_overlays(placements, compute_region_fields(placements), [source], crop_box, box), box
    )
    return before, pixels.cpu().numpy()


@settings(max_examples=12)
@given(scale=st.floats(0.75, 1.3), angle=st.floats(-0.6, 0.6), mirror=st.sampled_from([1, -1]), x=st.floats(0.42, 0.58))
def test_align_donors_known_pose_is_recovered(device, scale, angle, mirror, x):
    pose = create_pose(scale, angle, mirror, x, 1 - x)
    batch = DescriptorBatch.from_descriptors([[create_ellipse(create_pose(), device), create_ellipse(pose, device)]], 1)
    signed_distances, exists = partition_objects(batch.features[:, 0], batch.coverage[:, 0], [2], EXTENT)
    transforms, _ = align_donors(batch, signed_distances, compute_similarity(batch))
    assert exists.all()
    for distance, transform in zip(signed_distances[0].cpu().numpy(), transforms[0, 0].cpu().numpy(), strict=True):
        points = RegionMask(distance, EXTENT).positions[distance > 0.05]
        expected = transform_points(points, pose @ np.linalg.inv(create_pose()))
        assert np.linalg.norm(transform_points(points, transform) - expected, axis=1).mean() < 0.03  # half a cell
        assert np.sign(np.linalg.det(transform[:, :2])) == mirror


def test_align_donors_padded_batch_equals_single_query():
    query, *donors = (create_ellipse(create_pose(1, angle, 1, 0.5 + angle / 9), CPU) for angle in (0, 0.3, -0.4, 0.5))
    results = []
    for groups, donor_count in (([[query, *donors[:2]]], 2), ([[query, *donors[:2]], [donors[0], *donors]], 3)):
        batch = DescriptorBatch.from_descriptors(groups, donor_count)
        signed_distances, _ = partition_objects(batch.features[:, 0], batch.coverage[:, 0], [3], EXTENT)
        results.append([values[0, :2] for values in align_donors(batch, signed_distances, compute_similarity(batch))])
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def test_segment_objects_drawn_birds_without_network_match_true_masks(device):
    birds = Birds(train=2, test=1)
    images = to_float_images(torch.from_numpy(np.stack([birds.image(sample) for sample in birds.samples]))).to(device)
    features = to_feature_grid(compute_plain_features(images), (224, 224)).cpu()
    objectness = FeatureSpace.fit(features[:16], images[:16]).compute_objectness(features[16:])
    actual = segment_objects(images[16:], objectness.to(device)).cpu().numpy() > 0.5
    expected = np.stack([birds.get_mask(sample) for sample in birds.samples[16:]])
    assert ((actual & expected).sum((1, 2)) / (actual | expected).sum((1, 2))).mean() > 0.85


@pytest.mark.parametrize("side", [32, 224, 1500])
def test_render_overlays_masked_region_brings_object_without_background(device, side):
    query = create_discs([(0.5, 0.5, 0.35)], "black", "blue", device)
    donor = create_discs([(0.5, 0.5, 0.2)], "red", "lime", device)
    left_half = RegionMask.from_rectangle(np.array([0.25, 0.5]), np.array([0.25, 0.5]), EXTENT)
    before, after = paste_region(Region(left_half, 0, np.eye(3)), query, donor, side)
    row = after[side // 2].astype(int)
    assert np.abs(row[int(0.4 * side)] - (255, 0, 0)).max() < 20  # the donor's object
    assert (
        np.abs(row[int(0.22 * side)] - (0, 0, 255)).max() < 20
    )  # the query's object is gone, and its background shows
    assert after[..., 1].mean() < 0.5  # almost none of the donor's green
    assert np.array_equal(after[:, int(0.56 * side) :], before[:, int(0.56 * side) :])


def test_render_overlays_detached_donor_component_is_omitted(device):
    query = create_discs([(0.5, 0.5, 0.2)], "black", "blue", device)
    donor = create_discs([(0.5, 0.5, 0.25), (0.12, 0.12, 0.06)], "red", "lime", device)
    everything = RegionMask.from_rectangle(np.array([0.5, 0.5]), np.array([0.6, 0.6]), EXTENT)
    before, after = paste_region(Region(everything, 0, np.eye(3)), query, donor, 224)
    assert np.array_equal(after[:50, :50], before[:50, :50])
    assert after[112, 62].tolist() == [255, 0, 0]  # the attached component extends beyond the query's object


@pytest.mark.parametrize(("image_width", "expected_tail"), [(224, [0, 0, 255]), (300, [0, 0, 0])])
def test_render_overlays_part_that_continues_beyond_crop_is_not_erased(device, image_width, expected_tail):
    query = create_discs([(0.5, 0.5, 0.2), (0.75, 0.5, 0.12), (0.95, 0.5, 0.12)], "black", "blue", device)
    query[1].image_size = np.array((image_width, 224))
    donor = create_discs([(0.5, 0.5, 0.2)], "red", "lime", device)
    everything = RegionMask.from_rectangle(np.array([0.5, 0.5]), np.array([0.6, 0.6]), EXTENT)
    _, after = paste_region(Region(everything, 0, np.eye(3)), query, donor, 224)
    assert after[112, 112].tolist() == [255, 0, 0]
    assert np.abs(after[112, 165:218].astype(int) - expected_tail).max() < 20


def test_render_overlays_fine_pattern_reduced_does_not_alias():
    query = create_discs([(0.5, 0.5, 0.2)], "black", "blue", CPU)
    stripes = Image.fromarray(np.tile(np.uint8([0, 255]), (1000, 500))).convert("RGB")
    center = RegionMask.from_rectangle(np.array([0.5, 0.5]), np.array([0.3, 0.3]), EXTENT)
    _, after = paste_region(Region(center, 0, np.eye(3), masked=False), query, (stripes, query[1]), 97)
    assert np.abs(after[30:66, 30:66] - 127.5).max() < 4


@given(index=st.integers(0, 40))
def test_augment_images_ramp_moves_by_documented_amount(index):
    ramps = get_cell_centers((40, 60), EXTENT, CPU).permute(2, 0, 1)[None].repeat(2, 1, 1, 1)
    unchanged, moved = augment_images(ramps, [0, index])[..., 8:-8, 8:-8]
    torch.testing.assert_close(unchanged, ramps[0, :, 8:-8, 8:-8], atol=1e-5, rtol=0)
    shift = (moved - unchanged).mean((1, 2)).norm()
    zoom = (unchanged.std() / (moved - moved.mean((1, 2), keepdim=True)).std() - 1).abs()
    assert (0.01 < shift < 0.025 and 0.005 < zoom < 0.035) if index else shift < 1e-5
