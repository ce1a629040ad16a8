"""Copy data between the host and a device with as few synchronizations as possible."""

from collections.abc import Callable, Sequence
from functools import lru_cache, wraps

import numpy as np
import torch
from torch import Tensor

HOST = torch.device("cpu")
MAX_CACHED_CONSTANTS = 256  # for each function


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy `values` to `device` without waiting for its queued work. On the CPU, the result shares their memory."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def start_download(tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
    """Queue one copy of all `tensors` to the host.

    Args:
        tensors: Tensors on one device, of any shapes and of any dtypes that NumPy has.

    Returns:
        A function that waits for the copy and returns an array for each tensor.
    """
    if all(tensor.device.type == "cpu" for tensor in tensors):
        return lambda: [tensor.detach().numpy() for tensor in tensors]

    # Wide dtypes come first, so that every offset into the buffer is aligned.
    order = sorted(range(len(tensors)), key=lambda index: -tensors[index].element_size())
    layouts = [(index, tensors[index].dtype, tensors[index].shape) for index in order]
    byte_views = [_view_as_bytes(tensors[index]) for index in order]
    byte_counts = [len(view) for view in byte_views]
    device = tensors[0].device
    buffer = torch.cat(byte_views).to(HOST, non_blocking=device.type == "cuda")
    event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def wait_for_arrays() -> list[np.ndarray]:
        if event is not None:
            event.synchronize()
        parts = zip(layouts, buffer.split(byte_counts), strict=True)
        arrays = {index: part.view(dtype).view(shape).numpy() for (index, dtype, shape), part in parts}
        return [arrays[index] for index in range(len(arrays))]

    return wait_for_arrays


def _view_as_bytes(tensor: Tensor) -> Tensor:
    # A tensor of one element counts as contiguous with any stride, which `view` would then refuse.
    return tensor.detach().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def download(*tensors: Tensor) -> list[np.ndarray]:
    """Copy `tensors` to the host with one synchronization, and return an array for each."""
    return start_download(tensors)()


def cache_constant[**P, T](create: Callable[P, T]) -> Callable[P, T]:
    """Memoize a function that builds constant tensors from hashable arguments, such as sizes and a device.

    Callers share the result and must not modify it.
    """
    cached = lru_cache(MAX_CACHED_CONSTANTS)(torch.inference_mode(False)(create))
    return wraps(create)(cached)  # type: ignore[return-value]


def select_columns(matrix: Tensor, columns: Sequence[int]) -> Tensor:
    """Return `matrix[:, columns]`, uploading the indices only once for each device."""
    return matrix.index_select(1, _get_indices(tuple(columns), matrix.device))


@cache_constant
def _get_indices(indices: tuple[int, ...], device: torch.device) -> Tensor:
    return upload(np.array(indices), device)
