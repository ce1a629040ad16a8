"""Run a network's layers with faster kernels than torch selects. The results differ only by float32 rounding."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from cfxlab.utils.devices import can_use_onednn

CONV2D_ARGUMENT_COUNT = 7  # as `nn.Conv2d` calls `torch.conv2d`
LINEAR_ARGUMENT_COUNT = 3  # as `nn.Linear` calls `F.linear`
MIN_ONEDNN_ROW_COUNT = 64  # with fewer rows, repacking a linear layer's weight costs more than oneDNN saves
MIN_LARGE_WEIGHT_SIZE = 1 << 24  # from this many elements, oneDNN is at least as fast as MKL for any number of rows


def is_full_size_kernel(input_shape: torch.Size, weight: Tensor, padding: Any, dilation: Any) -> bool:
    """Return whether a convolution's kernel is as large as its input, which makes it a linear layer.

    Args:
        input_shape: [n, channels, h, w].
        weight: [out channels, in channels, kernel height, kernel width].
        padding: The convolution's padding.
        dilation: Its dilation.
    """
    return input_shape[1:] == weight.shape[1:] and padding == (0, 0) and dilation == (1, 1)


def use_fast_kernels(device: torch.device) -> AbstractContextManager:
    """Return a `FastKernelMode` for a CPU `device`. On an accelerator it would only add host time to each operator."""
    return FastKernelMode() if device.type == "cpu" else nullcontext()


class FastKernelMode(TorchFunctionMode):
    """A context manager that replaces the CPU kernels that are slow.

    - A convolution with a full-size kernel, as in timm's VGG, runs as a linear layer, whose weight is not repacked.
    - Without gradients, linear layers and 1×1 convolutions run in oneDNN. torch gives the former to MKL, and on one
      thread the latter too, and MKL has half of oneDNN's speed on AMD processors with AVX-512.
    - A linear layer with a large, frozen weight also runs in oneDNN with few rows, and with gradients for its input.

    Args:
        linear_kernel: Replaces `apply_linear` for linear layers and the convolutions that are equivalent to one.
    """

    def __init__(self, linear_kernel: Callable[[Tensor, Tensor, Tensor | None], Tensor] | None = None) -> None:
        super().__init__()
        self.linear_kernel = linear_kernel or apply_linear

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():  # a compiled model selects its own kernels
            return func(*args, **kwargs or {})
        if func is torch.conv2d and len(args) == CONV2D_ARGUMENT_COUNT:
            x, weight, bias, stride, padding, dilation, groups = args
            if is_full_size_kernel(x.shape, weight, padding, dilation):
                if not weight.is_contiguous():  # channels last, which flattens without a copy in this order
                    x, weight = x.permute(0, 2, 3, 1), weight.permute(0, 2, 3, 1)
                return self.linear_kernel(x.flatten(1), weight.flatten(1), bias)[..., None, None]
            is_pointwise = weight.shape[2:] == stride == dilation == (1, 1) and padding == (0, 0)
            if is_pointwise and x.ndim == 4 and not torch.is_grad_enabled() and _is_onednn_input(x, weight, bias):
                return torch.mkldnn_convolution(x, weight, bias, padding, stride, dilation, groups)
        elif func is F.linear and len(args) == LINEAR_ARGUMENT_COUNT:
            return self.linear_kernel(*args)
        return func(*args, **kwargs or {})


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `F.linear(x, weight, bias)`, computed by the fastest kernel that supports the arguments."""
    if weight.ndim == 2 and _is_onednn_input(x, weight, bias):
        row_count = math.prod(x.shape[:-1])
        is_large = weight.numel() >= MIN_LARGE_WEIGHT_SIZE and row_count > 0
        if not torch.is_grad_enabled():
            if is_large or row_count >= MIN_ONEDNN_ROW_COUNT:
                return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        elif is_large and x.ndim == 2 and weight.is_contiguous() and not weight.requires_grad:
            return torch.ops.aten.mkldnn_linear(x.to_mkldnn(), weight, bias).to_dense()  # supports autograd
    return F.linear(x, weight, bias)


def _is_onednn_input(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Return whether oneDNN's operators accept a layer's arguments. They do not support autocast."""
    return (
        not torch.is_autocast_enabled("cpu")
        and all(map(_is_dense_float32, (x, weight)))
        and (bias is None or (_is_dense_float32(bias) and bias.stride() == (1,) and len(bias) == len(weight)))
        and can_use_onednn(x.device.type)
    )


def _is_dense_float32(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.dtype == torch.float32 and tensor.layout == torch.strided
