"""The store, the predictor, the scheduler and the transfers."""

import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cfxlab.data.images.preprocess import Preprocess
from cfxlab.inference.feature_maps import FeatureMaps
from cfxlab.inference.scheduler import Call, Deferred, run_searches
from cfxlab.inference.store import Store
from cfxlab.utils import batching
from cfxlab.utils.cache import Cache, compute_hash
from cfxlab.utils.transfer import download
from cfxlab.utils.workers import prefetch
from tests.models.networks import Net, open_dataset


@pytest.mark.parametrize("memory_gb", [0, 1e-4, 1])
def test_store_load_any_capacity_computes_once_and_obeys_limit(tmp_path, memory_gb):
    store = Store(Cache(tmp_path), memory_gb)
    numbers = {compute_hash(number): number for number in range(20)}
    computed = []

    def compute(keys):
        computed.extend(keys)
        return ({"values": np.full(2000, numbers[key])} for key in keys)

    for order in ([3, 3, 1], range(20), range(19, -1, -1)):
        values = store.load([compute_hash(number) for number in order], compute, lambda arrays: arrays["values"])
        assert [array[0] for array in values] == list(order)
        assert store.used_bytes <= memory_gb * 1e9
    assert sorted(computed) == sorted(numbers)
    assert (store.used_bytes > 0) == (memory_gb > 0)


def test_store_load_missing_entries_retains_none_until_all_are_computed(tmp_path):
    """Retaining values between a network's passes took 1.6 MB of fragmented heap for each image."""
    store = Store(Cache(tmp_path), 1)

    def compute(keys):
        for _ in keys:
            assert store.used_bytes == 0
            yield {"values": np.zeros(3)}

    store.load([compute_hash(number) for number in range(40)], compute, lambda arrays: arrays["values"])
    assert store.used_bytes > 0


def test_feature_maps_any_request_order_gives_same_bits_from_one_thread(image_root, device):
    dataset, cache, _ = open_dataset(image_root)
    network = Net().features.eval()
    expected = network(Preprocess(32).load_batch(dataset, dataset.samples) / 255).detach()
    together, separate = (
        FeatureMaps(network, Preprocess(32), dataset, Store(disk_cache), device)
        for disk_cache in (cache, Cache(image_root / "cache"))
    )
    calls = set()
    network.register_forward_hook(lambda _, inputs, output: calls.add((threading.current_thread(), len(output))))
    actual = torch.cat(list(together.iterate_batches(dataset.samples))).cpu()
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    for index in (7, 0, 30):
        assert torch.equal(separate.load([dataset.samples[index]])[0].cpu(), actual[index])
    assert calls == {(threading.current_thread(), together.predictor.batch_size)}


@given(round_counts=st.lists(st.integers(0, 5), max_size=150))
def test_run_searches_any_lengths_return_respective_results_in_shared_rounds(device, round_counts):
    batch_sizes = []

    def double(values):
        batch_sizes.append(len(values))
        return Deferred([2 * torch.tensor(values, device=device)], np.ndarray.tolist)

    def increment(values):
        return Deferred([], lambda: [value + 1 for value in values])

    def search(value, round_count):
        for _ in range(round_count):
            value = sum((yield [Call(double, value), Call(increment, value)]))
        return value

    actual = run_searches([search(*arguments) for arguments in enumerate(round_counts)])
    assert actual == [3**count * start + (3**count - 1) // 2 for start, count in enumerate(round_counts)]
    assert len(batch_sizes) <= max(round_counts, default=0) * -(-len(round_counts) // 64)


@given(
    layouts=st.lists(
        st.tuples(
            st.sampled_from([torch.bool, torch.uint8, torch.float16, torch.float32, torch.int64]),
            st.lists(st.integers(0, 3), max_size=3),
        ),
        max_size=6,
    )
)
def test_download_mixed_dtypes_and_shapes_round_trip(device, layouts):
    tensors = [torch.randint(0, 99, shape).to(dtype) for dtype, shape in layouts]
    strided = (torch.stack([tensor.to(device)] * 2, dim=-1)[..., 1] for tensor in tensors)
    for actual, expected in zip(download(*strided), tensors, strict=True):
        np.testing.assert_array_equal(actual, expected.numpy(), strict=True)


@given(count=st.integers(1, 70))
def test_run_in_batches_any_count_uses_few_shapes(accelerator, count):
    sizes = []
    inputs = torch.arange(count, device=accelerator)
    actual = batching.run_in_batches(lambda batch: sizes.append(len(batch)) or -batch, inputs, 32)
    assert actual.tolist() == [-value for value in range(count)]
    assert set(sizes) <= {8, 16, 32}


def test_batch_by_pixel_count_large_images_end_batch_early():
    large = batching.MAX_DECODED_PIXEL_COUNT // 2
    actual = list(batching.batch_by_pixel_count([1, 1, 1, large, large, 1], lambda count: count, 3))
    assert actual == [[1, 1, 1], [large, large], [1]]


def test_prefetch_worker_error_surfaces_in_order_without_reading_far_ahead():
    items = iter([1, 2, 0, *range(1, 1000)])
    results = prefetch(lambda value: 2 // value, items)
    assert [next(results), next(results)] == [2, 1]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert len(list(items)) > 950
