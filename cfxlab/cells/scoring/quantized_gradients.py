"""Run a head's large linear layers in int8, forward and backward, for the gradient that a screen estimates from.

With few rows, such a layer costs the time to read its weight, so int8 is four times as fast as float32. Its error of 1
to 2% is small beside that of a first-order estimate, and the screen measures both together.
"""

from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from torch import Tensor

from cfxlab.cells.scoring.matmul import QuantizedMatmul
from cfxlab.models.graph.kernels import MIN_LARGE_WEIGHT_SIZE, FastKernelMode, apply_linear

type Product = Callable[[Tensor], Tensor]


class QuantizedLayers:
    """The int8 weights of one head's large linear layers. They are quantized in its first forward pass.

    A layer is identified by the index of its call, so the head must make the same calls in every pass.

    Args:
        dtype: The dtype that inputs are quantized from: bfloat16 if the processor has it, and otherwise float32.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._products: dict[int, tuple[Product, Product]] = {}

    def create_mode(self) -> FastKernelMode:
        """Create the context for one forward pass. It computes gradients for the head's input only."""
        call_indices = count()

        def apply_quantized(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            if x.ndim != 2 or x.dtype != torch.float32 or weight.numel() < MIN_LARGE_WEIGHT_SIZE:
                return apply_linear(x, weight, bias)
            if (call_index := next(call_indices)) not in self._products:
                self._products[call_index] = self._create_product(weight), self._create_product(weight.T)
            y = _LinearMap.apply(x, *self._products[call_index])
            return y if bias is None else y + bias

        return FastKernelMode(apply_quantized)

    def _create_product(self, weight: Tensor) -> Product:
        """Create the function `x @ weight.T`."""
        matmul = QuantizedMatmul(weight.detach()).restrict_to_int8()
        dtype = self.dtype
        return lambda x: matmul(x.to(dtype), low_precision=True).float()


class _LinearMap(torch.autograd.Function):
    """A linear map, given by its `product` and that of its transpose."""

    @staticmethod
    def forward(context: Any, x: Tensor, product: Product, transposed_product: Product) -> Tensor:
        context.transposed_product = transposed_product
        return product(x)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return context.transposed_product(gradients[0]), None, None
