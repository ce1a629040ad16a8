"""Matrix products with a fixed weight, using the fastest kernels of the device.

These products dominate the cost of scoring edits. On x86 processors oneDNN, with the weight prepacked in its own
layout, is two to three times as fast as torch's default matmul, and twice as fast again in int8. torch exposes those
kernels only through private operators, which may change in any release, so they are used only with the torch versions
that `can_use_onednn` accepts. Any other version or device uses `F.linear`.
"""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from cfxlab.utils.devices import can_use_onednn

LARGE_ROW_COUNT = 768  # above this, the cost of copying an input to pad it is significant
MAX_UNPADDED_ROW_COUNTS = 32  # the number of distinct large row counts that get their own kernel, per weight
PREPACK_ROW_COUNT = 256  # the batch size for which oneDNN optimizes a weight's layout
QUANTIZATION_ROW_COUNT = 64  # of a weight, quantized at once so that the temporaries stay in the cache
INT8_MAX = 127
MIN_QUANTIZATION_RANGE = 1e-30  # avoids a scale of 0 for a row of zeros


def _round_up_row_count(row_count: int) -> int:
    """Round up to one of few sizes. oneDNN compiles and caches a kernel per row count, which can take gigabytes."""
    if row_count <= 4:
        return row_count
    multiple = 8 if row_count <= 128 else 32 if row_count <= 2048 else 64
    return row_count + -row_count % multiple


class Matmul:
    """`x @ weight.T + bias` for a `weight` [outputs, inputs], in the dtype of `x`."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.output_count = len(weight)
        self.uses_onednn = can_use_onednn(weight.device.type)
        self._parameters = weight, bias
        self._packed_parameters: dict[torch.dtype, tuple[Tensor, Tensor | None]] = {}
        self._unpadded_row_counts: set[int] = set()

    def __call__(self, x: Tensor, *, relu: bool = False) -> Tensor:
        """Return the product [rows, outputs] for `x` [rows, inputs], followed by a ReLU if `relu` is set."""
        if x.dtype not in self._packed_parameters:
            self._pack_parameters(x.dtype)
        weight, bias = self._packed_parameters[x.dtype]
        if not self.uses_onednn:
            y = F.linear(x, weight, bias)
            return y.relu_() if relu else y
        row_count = len(x)
        if row_count > LARGE_ROW_COUNT and len(self._unpadded_row_counts) < MAX_UNPADDED_ROW_COUNTS:
            self._unpadded_row_counts.add(row_count)
        if row_count not in self._unpadded_row_counts and (padding := _round_up_row_count(row_count) - row_count):
            x = F.pad(x, (0, 0, 0, padding))
        y = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "relu" if relu else "none", [], "")
        return y[:row_count]

    def restrict_to_float32(self) -> Matmul:
        """Pack the float32 weight, release the original to save memory, and return `self`."""
        self._pack_parameters(torch.float32)
        del self._parameters
        return self

    def _pack_parameters(self, dtype: torch.dtype) -> None:
        """Cache the weight and the bias in `dtype`, with the weight in oneDNN's layout if that is used."""
        weight, bias = self._parameters
        weight = weight.to(dtype).contiguous()
        if self.uses_onednn:
            weight = torch.ops.mkldnn._reorder_linear_weight(weight, PREPACK_ROW_COUNT)
        self._packed_parameters[dtype] = weight, None if bias is None else bias.to(dtype)


class QuantizedMatmul(Matmul):
    """A `Matmul` that also has an int8 product, with a relative error of 1 to 2%. That product needs oneDNN.

    Each row of `x` and of the weight is quantized with its own scale, so a row's result is independent of its batch.
    """

    def __call__(self, x: Tensor, *, relu: bool = False, low_precision: bool = False, signed: bool = True) -> Tensor:
        """Return the product [rows, outputs].

        Args:
            x: [rows, inputs].
            relu: Whether to apply a ReLU to the result.
            low_precision: Whether to use int8, if it is available.
            signed: Pass False only if `x` has no negative value.
        """
        if not (low_precision and self._can_quantize(x)):
            return super().__call__(x, relu=relu)
        y, scale = self._multiply_quantized(x, signed)
        torch.addcmul(self._bias.to(y.dtype), y, scale, out=y)
        return apply_relu_in_place(y) if relu else y

    def multiply_unscaled(self, x: Tensor, *, low_precision: bool) -> tuple[Tensor, Tensor | None]:
        """Return a product with no bias, and the scale [rows, 1] that dequantizes it, or None if it needs none.

        A caller that sums the rows can apply the scale in that sum, which saves a pass over them.
        """
        if low_precision and self._can_quantize(x):
            return self._multiply_quantized(x, signed=True)
        return self(x), None

    def restrict_to_int8(self) -> QuantizedMatmul:
        """Quantize the weight, release the original to save memory, and return `self`."""
        _ = self._quantized_weight, self._bias
        del self._parameters
        return self

    def _can_quantize(self, x: Tensor) -> bool:
        return self.uses_onednn and x.numel() > 0

    def _multiply_quantized(self, x: Tensor, signed: bool) -> tuple[Tensor, Tensor]:
        """Return round(x / scale) @ weight.T as [rows, outputs], and the scale [rows, 1]."""
        row_count, input_count = x.shape
        # 1. Choose the zero point, since oneDNN has a fast kernel only for uint8. Processors without bfloat16 may
        #    accumulate pairs of products in 16 bits, which overflows unless each byte is below 128.
        zero_point = 0 if not signed else 128 if x.dtype == torch.bfloat16 else 64
        max_quantized_value = (zero_point or 128) - 2

        # 2. Scale each row by its largest magnitude. Positive floats sort as their bits do, and integers are faster.
        bits = (x.abs() if signed else x).view(torch.int16 if x.dtype == torch.bfloat16 else torch.int32)
        scale = bits.amax(1, keepdim=True).view(x.dtype).clamp_(min=MIN_QUANTIZATION_RANGE).div_(max_quantized_value)
        quantized = torch.empty(_round_up_row_count(row_count), input_count, dtype=torch.int8, device=x.device)
        quantized[:row_count] = torch.div(x, scale).round_()
        quantized = quantized.view(torch.uint8)
        if signed:
            quantized += zero_point  # negative values wrap around to below the zero point

        # 3. Multiply. The arguments are x with its scale and zero point, the same for the weight, the bias, the
        #    output's scale, zero point and dtype, and an activation with its options.
        y = torch.ops.onednn.qlinear_pointwise.default(
            quantized, 1.0, zero_point, *self._quantized_weight, None, 1.0, 0, x.dtype, "none", [], ""
        )
        return y[:row_count], scale

    @cached_property
    def _quantized_weight(self) -> tuple[Tensor, Tensor, Tensor]:
        """The int8 weight in oneDNN's layout, each output's scale, and each output's zero point."""
        weight = self._parameters[0].detach()
        scale = torch.maximum(weight.amax(1), -weight.amin(1)).clamp(min=MIN_QUANTIZATION_RANGE) / INT8_MAX
        quantized = torch.empty(weight.shape, dtype=torch.int8)
        chunks = (tensor.split(QUANTIZATION_ROW_COUNT) for tensor in (quantized, weight, scale[:, None]))
        for quantized_rows, rows, row_scales in zip(*chunks, strict=True):
            quantized_rows.copy_((rows / row_scales).round_().to(torch.int8))
        packed = torch.ops.onednn.qlinear_prepack(quantized, [PREPACK_ROW_COUNT, weight.shape[1]])
        return packed, scale, torch.zeros_like(scale).long()

    @cached_property
    def _bias(self) -> Tensor:
        weight, bias = self._parameters
        return weight.new_zeros(self.output_count) if bias is None else bias


def apply_relu_in_place(x: Tensor) -> Tensor:
    """Apply a ReLU in place. A bfloat16 has the sign of its int16 view, which a CPU clamps five times as fast."""
    (x.view(torch.int16) if x.dtype == torch.bfloat16 else x).clamp_min_(0)
    return x
