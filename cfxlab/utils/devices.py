"""Select a device, control floating-point precision, and retry after out-of-memory errors."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch

from cfxlab.errors import UserError, require, summarize_error

TORCH_WITH_KNOWN_OPERATORS = (2, 11), (2, 16)  # the oldest and the newest version, as (major, minor)
DEVICE_TYPES = ("cuda", "mps", "cpu")  # the types that `auto` can select
HEAP_REUSE_BYTES = 31 << 20  # just below the largest value that glibc's dynamic mmap threshold can take

# Only CUDA has an exception type for a failed allocation. Elsewhere it is a RuntimeError with one of these messages.
HOST_OOM_MESSAGES = ("can't allocate memory", "not enough memory", "std::bad_alloc")
DEVICE_OOM_MESSAGE = "out of memory"


def get_default_device() -> torch.device:
    """Return a CUDA or Apple GPU if one is available, and otherwise the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator if accelerator and accelerator.type in DEVICE_TYPES else torch.device("cpu")


def resolve_device(name: str | torch.device) -> torch.device:
    """Return the device `name`, which may be any that torch has registered.

    `auto` resolves to `$CFXLAB_DEVICE`, or else to `get_default_device()`.

    Raises:
        UserError: If the device is unavailable.
    """
    if name == "auto":
        name = os.environ.get("CFXLAB_DEVICE") or get_default_device()
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"device={name} is not available: {summarize_error(error)}") from error
    require(device.type != "meta", "device=meta is not supported, because its tensors hold no values.")
    return device


def get_module_device(module: torch.nn.Module) -> torch.device:
    """Return the device of the first parameter or buffer of `module`, or the CPU if it has none."""
    return next((tensor.device for tensor in module.state_dict().values()), torch.device("cpu"))


@cache
def has_bfloat16(device_type: str) -> bool:
    """Return whether `device_type` supports bfloat16 in hardware. Emulated bfloat16 is slower than float32."""
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device_type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def has_onednn(device_type: str) -> bool:
    """Return whether `device_type` is an x86 CPU on which oneDNN has fast float and 8-bit matrix products."""
    return (
        device_type == "cpu"
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    )


def can_use_onednn(device_type: str) -> bool:
    """Return whether the device has oneDNN, and this version of torch has the private operators that cfxlab calls."""
    oldest, newest = TORCH_WITH_KNOWN_OPERATORS
    major, minor = map(int, torch.__version__.split(".")[:2])
    return oldest <= (major, minor) <= newest and has_onednn(device_type)


def use_half_precision(device: torch.device, enabled: bool = True) -> torch.autocast:
    """Return a context that computes in bfloat16 if `enabled` and `device` supports it, and otherwise in float32."""
    device_type = device.type if device.type in DEVICE_TYPES else "cpu"  # other backends may have no autocast
    return torch.autocast(device_type, torch.bfloat16, enabled=enabled and has_bfloat16(device.type))


@contextmanager
def use_deterministic_cudnn() -> Iterator[None]:
    """Make cuDNN bitwise reproducible within the context. By default it accumulates gradients in any order."""
    cudnn = torch.backends.cudnn
    previous_deterministic = cudnn.deterministic
    previous_benchmark = cudnn.benchmark
    cudnn.deterministic = True
    cudnn.benchmark = False
    try:
        yield
    finally:
        cudnn.deterministic = previous_deterministic
        cudnn.benchmark = previous_benchmark


@contextmanager
def use_strict_float32() -> Iterator[None]:
    """Run float32 operations deterministically and in IEEE precision, whatever the caller has configured.

    CUDA convolutions round to TF32 by default, and a caller's autocast or precision settings round further. That is too
    coarse to rank edits or verify a flip. `use_half_precision` still works inside, and all settings are restored.

    Precision settings are process-wide, so enter this context before starting threads that enter it too.
    Inside, reading the legacy flag `cudnn.allow_tf32` can raise, as it does whenever `fp32_precision` has been set.
    """
    with use_deterministic_cudnn(), ExitStack() as exit_stack:
        for device_type in DEVICE_TYPES:
            if torch.is_autocast_enabled(device_type):
                exit_stack.enter_context(torch.autocast(device_type, enabled=False))
        _set_ieee_precision(exit_stack)
        yield


def _set_ieee_precision(exit_stack: ExitStack) -> None:
    """Set every operator's `fp32_precision` to "ieee", and push the callbacks that restore it onto `exit_stack`.

    The settings form a tree: all of torch, then a backend, then an operator. A setting that is "none" reads as its
    parent's value, so its stored value can be saved only while its parents are "none" too.
    """
    backends: Any = torch.backends
    cudnn = backends.cudnn
    mkldnn = backends.mkldnn
    cudnn_operators = cudnn.conv, cudnn.rnn
    other_operators = backends.cuda.matmul, mkldnn.matmul, mkldnn.conv, mkldnn.rnn
    if all(operator.fp32_precision == "ieee" for operator in (*cudnn_operators, *other_operators)):
        return  # a nested call must not change the settings under concurrent threads

    def set_precision(setting: Any, precision: str) -> None:
        exit_stack.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
        setting.fp32_precision = precision

    set_precision(backends, "none")
    set_precision(cudnn, "none")
    # Assigning to mkldnn.fp32_precision would set the root of the tree instead.
    exit_stack.enter_context(mkldnn.flags(enabled=None, deterministic=None, allow_tf32=None, fp32_precision="none"))
    for operator in other_operators:
        set_precision(operator, "ieee")
    # cuDNN's operators default to "TF32 unless a parent overrides it", a state that no assignment can restore.
    set_precision(cudnn, "ieee")
    for operator in cudnn_operators:
        if operator.fp32_precision != "ieee":
            set_precision(operator, "ieee")
    # torch raises when the legacy setting for matrix products disagrees with the newer ones.
    exit_stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")


def enable_heap_reuse() -> None:
    """Allocate and free one large block, after which glibc reuses smaller blocks and avoids their page faults."""
    torch.empty(HEAP_REUSE_BYTES, dtype=torch.uint8, device="cpu")


def run_with_oom_retry[T, R](
    function: Callable[[Sequence[T]], list[R]],
    items: Sequence[T],
    *,
    hint: str = "",
    device: torch.device | str | None = None,
) -> list[R]:
    """Return `function(items)`, splitting `items` in half recursively after each out-of-memory error.

    Args:
        function: Processes a batch of items. The results of all batches are concatenated.
        items: The whole batch.
        hint: A sentence for the error message, which names the settings that reduce memory use.
        device: The device that `function` runs on. The message suggests the CPU only if GPU memory ran out.

    Raises:
        UserError: If a single item does not fit in memory.
    """
    try:
        return function(items)
    except (RuntimeError, MemoryError) as error:
        is_host_oom = isinstance(error, MemoryError) or any(message in str(error) for message in HOST_OOM_MESSAGES)
        if not (is_host_oom or isinstance(error, torch.OutOfMemoryError) or DEVICE_OOM_MESSAGE in str(error)):
            raise
    # Retry outside the handler, whose traceback would keep the failed attempt's tensors alive.
    if len(items) > 1:
        halves = items[: len(items) // 2], items[len(items) // 2 :]
        return [result for half in halves for result in run_with_oom_retry(function, half, hint=hint, device=device)]
    if is_host_oom or (device is not None and torch.device(device).type == "cpu"):
        hardware = "computer"
        suggestion = "Closing other programs or using a machine with more memory may help."
    else:
        hardware = "GPU"
        suggestion = "You can set device=cpu, which is slower but usually has more memory."
    sentences = f"The {hardware} ran out of memory on a single image.", hint, suggestion, "Finished work is kept."
    raise UserError(" ".join(filter(None, sentences)))
