"""Choose every batch size from the device, and run a network in batches."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

REFERENCE_PIXEL_COUNT = 224 * 224  # the image size that the counts of a `BatchPolicy` refer to
BYTES_PER_SCALE_STEP = 8 * 10**9  # an accelerator's batch sizes double each time its memory doubles from this
MAX_SCALE = 4
MIN_PADDED_BATCH_SIZE = 8
MAX_SCALED_UP_COUNT = 16
MAX_DECODED_PIXEL_COUNT = 64_000_000  # of the full-size query images in one batch


@dataclass(frozen=True, kw_only=True)
class BatchPolicy:
    """The batch sizes for one device.

    Attributes:
        cached_image_count: Images per forward pass whose outputs are cached.
        verified_image_count: Images per strict float32 forward pass.
        head_input_count: Feature maps per forward pass of a head.
        search_image_count: Images per low-precision forward pass of a search.
        gradient_image_count: Images per backward pass of a search.
        transplant_query_count: Transplant queries per batch.
        aligned_donor_count: Donors, summed over queries, that are aligned in one call. It takes at least one query.
        cell_pair_count: Candidate cell edits, summed over the queries that are searched together.
        max_cell_query_count: The maximum number of those queries.
        max_exhaustive_cost: Candidate edits times head parameters, up to which scoring all is faster than screening.
        latent_pixel_count: Pixels per forward pass of the latent methods.
        convergence_check_interval: Optimizer steps between the checks for finished rows, which synchronize.
        work_bytes: The target size of one intermediate tensor.
        graph_bytes: The memory that autograd graphs may take.
        pads_batches: Whether batch sizes are rounded up to powers of two, so that few kernels have to be selected.
    """

    cached_image_count: int
    verified_image_count: int
    head_input_count: int
    search_image_count: int
    gradient_image_count: int
    transplant_query_count: int
    aligned_donor_count: int
    cell_pair_count: int
    max_cell_query_count: int
    max_exhaustive_cost: float
    latent_pixel_count: int
    convergence_check_interval: int
    work_bytes: int
    graph_bytes: int
    pads_batches: bool


CPU_POLICY = BatchPolicy(
    cached_image_count=2,
    verified_image_count=8,
    head_input_count=32,
    search_image_count=4,
    gradient_image_count=2,
    transplant_query_count=2,
    aligned_donor_count=1,
    cell_pair_count=4_000_000,
    max_cell_query_count=64,
    max_exhaustive_cost=1e8,
    latent_pixel_count=256 * 32**2,
    convergence_check_interval=1,
    work_bytes=1 << 24,
    graph_bytes=4_500_000_000,
    pads_batches=False,
)


def get_batch_policy(device: torch.device) -> BatchPolicy:
    """Return the batch sizes for `device`. They depend on its total memory and never on its load, so runs repeat."""
    return CPU_POLICY if device.type == "cpu" else _create_accelerator_policy(device)


@cache
def _create_accelerator_policy(device: torch.device) -> BatchPolicy:
    is_cuda = device.type == "cuda"
    memory_bytes = torch.cuda.get_device_properties(device).total_memory if is_cuda else BYTES_PER_SCALE_STEP
    scale = min(MAX_SCALE, _round_down_to_power_of_two(memory_bytes / BYTES_PER_SCALE_STEP))
    return BatchPolicy(
        cached_image_count=16 * scale,
        verified_image_count=32 * scale,
        head_input_count=64 * scale,
        search_image_count=64 * scale,
        gradient_image_count=16 * scale,
        transplant_query_count=32 * scale,
        aligned_donor_count=512 * scale,
        cell_pair_count=8_000_000,
        max_cell_query_count=128,
        max_exhaustive_cost=2.5e10 * scale,
        latent_pixel_count=32 * 256**2,
        convergence_check_interval=4,
        work_bytes=min(1 << 30, memory_bytes // 64),
        graph_bytes=memory_bytes // 3 if is_cuda else CPU_POLICY.graph_bytes,
        pads_batches=True,
    )


def scale_to_image_size(image_count: int, image_size: Sequence[int]) -> int:
    """Adjust a policy's `image_count` to inputs of `image_size` (height, width). Only a small count can grow."""
    scaled_count = _round_down_to_power_of_two(image_count * REFERENCE_PIXEL_COUNT / math.prod(image_size))
    return min(scaled_count, max(image_count, MAX_SCALED_UP_COUNT))


def pad_batch(batch: Tensor, batch_size: int) -> Tensor:
    """Repeat the last row of `batch` until it has `batch_size` rows."""
    if len(batch) >= batch_size:
        return batch
    return batch[torch.arange(batch_size, device=batch.device).clamp_(max=len(batch) - 1)]


def run_in_batches(network: Callable[[Tensor], Tensor], inputs: Tensor, batch_size: int) -> Tensor:
    """Apply `network` to `inputs` [n, ...], at most `batch_size` rows at a time, and concatenate its outputs."""
    pads_batches = get_batch_policy(inputs.device).pads_batches
    outputs = []
    for batch in inputs.split(batch_size):
        padded_size = min(batch_size, max(MIN_PADDED_BATCH_SIZE, 1 << (len(batch) - 1).bit_length()))
        outputs.append(network(pad_batch(batch, padded_size) if pads_batches else batch)[: len(batch)])
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def batch_by_pixel_count[T](items: Iterable[T], count_pixels: Callable[[T], int], max_size: int) -> Iterator[list[T]]:
    """Group full-size images into batches that are small enough to hold in memory.

    Args:
        items: The images, or objects that represent them.
        count_pixels: Returns the number of pixels of an item.
        max_size: The maximum number of items in a batch.
    """
    batch: list[T] = []
    pixel_count = 0
    for item in items:
        batch.append(item)
        pixel_count += count_pixels(item)
        if len(batch) == max_size or pixel_count >= MAX_DECODED_PIXEL_COUNT:
            yield batch
            batch = []
            pixel_count = 0
    if batch:
        yield batch


def _round_down_to_power_of_two(value: float) -> int:
    return 1 << (max(1, int(value)).bit_length() - 1)
