"""Morphology on tensors, against SciPy."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, sparse
from scipy.sparse.csgraph import dijkstra

from cfxlab.regions.morphology import (
    compute_distance_transform,
    compute_geodesic_distance,
    dilate,
    get_largest_component,
    label_components,
)


@st.composite
def boolean_maps(draw):
    shape = 2, draw(st.integers(1, 60)), draw(st.integers(1, 60))
    noise = np.random.default_rng(draw(st.integers(0, 999))).normal(size=shape)
    smooth = ndimage.gaussian_filter(noise, (0, *[draw(st.sampled_from([0, 1, 3]))] * 2))
    return smooth > np.quantile(smooth, draw(st.sampled_from([0, 0.3, 0.5, 0.7, 1])))


@given(inside=boolean_maps(), diagonal=st.booleans())
def test_label_components_random_maps_match_scipy(device, inside, diagonal):
    actual = label_components(torch.from_numpy(inside).to(device), diagonal=diagonal).cpu().numpy()
    for labels, cells in zip(actual, inside, strict=True):
        expected, count = ndimage.label(cells, np.ones((3, 3)) if diagonal else None)
        assert np.array_equal(labels > 0, cells)
        assert len(set(zip(labels[cells], expected[cells], strict=True))) == len(set(labels[cells])) == count


@given(inside=boolean_maps())
def test_largest_component_random_maps_has_scipy_size(inside):
    for actual, cells in zip(get_largest_component(torch.from_numpy(inside)).numpy(), inside, strict=True):
        labels, _ = ndimage.label(cells, np.ones((3, 3)))
        assert actual.sum() == np.bincount(labels[cells]).max(initial=0)
        assert len(set(labels[actual])) == cells.any()


@given(targets=boolean_maps())
def test_distance_transform_random_maps_match_scipy(device, targets):
    actual = compute_distance_transform(torch.from_numpy(targets).to(device)).cpu().numpy()
    for distances, cells in zip(actual, targets, strict=True):
        np.testing.assert_allclose(distances, ndimage.distance_transform_edt(~cells) if cells.any() else np.inf, 1e-6)


@given(inside=boolean_maps(), radius=st.integers(1, 3))
def test_dilate_random_maps_match_scipy(inside, radius):
    expected = ndimage.maximum_filter(inside, (1, 2 * radius + 1, 2 * radius + 1), mode="constant")
    assert np.array_equal(dilate(torch.from_numpy(inside), radius), expected)


@given(seed=st.integers(0, 999))
def test_geodesic_distance_small_grid_matches_dijkstra(device, seed):
    rng = np.random.default_rng(seed)
    x_costs = rng.uniform(0.01, 1, (6, 6)).astype(np.float32)
    y_costs = rng.uniform(0.01, 1, (5, 7)).astype(np.float32)
    index = np.arange(42).reshape(6, 7)
    seeds = np.isin(index, rng.choice(42, 2))
    edges = np.r_[index[:, :-1].ravel(), index[:-1].ravel()], np.r_[index[:, 1:].ravel(), index[1:].ravel()]
    graph = sparse.csr_array((np.r_[x_costs.ravel(), y_costs.ravel()], edges), shape=(42, 42))
    expected = dijkstra(graph, directed=False, indices=index[seeds], min_only=True)
    actual = compute_geodesic_distance(
        *(torch.from_numpy(array[None]).to(device) for array in (x_costs, y_costs, seeds))
    )
    np.testing.assert_allclose(actual.cpu().flatten(), expected, atol=1e-5)
