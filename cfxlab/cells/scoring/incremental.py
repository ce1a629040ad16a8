"""Run an ordinary head on only the cells that an edit changes.

An edit overwrites one cell of a feature map. After a 3×3 convolution, 9 cells differ from those of the unedited map,
after another 25, and so on. `IncrementalHead` interprets the head's traced graph, and passes a `Patch`, which holds
only those cells, where the head would pass a full map. The other cells equal the unedited map's, and are recorded once.

On its first visit, each node is assigned a rule: a function that implements the node on patches, mostly by calling
`patches.py`. Pools and linear layers consume the patch, and return ordinary tensors. A node with no known rule receives
full maps, so any traceable head yields the correct logits, although more slowly.
"""

import operator
from collections.abc import Callable, Set
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_weights

from cfxlab.cells.scoring import patches
from cfxlab.cells.scoring.matmul import QuantizedMatmul, apply_relu_in_place
from cfxlab.cells.scoring.patches import Activations, Patch
from cfxlab.cells.scoring.sites import Sites
from cfxlab.cells.scoring.tracing import HeadInterpreter, get_layer_type
from cfxlab.models.graph.kernels import is_full_size_kernel
from cfxlab.utils.devices import has_bfloat16

# A node's operation is a layer's class, a function, or the name of a tensor method.
RELU_OPS = frozenset({nn.ReLU, F.relu, torch.relu, "relu"})
POINTWISE_OPS = RELU_OPS | {
    nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish, nn.Tanh,
    nn.Sigmoid, F.leaky_relu, F.gelu, F.silu, F.dropout, torch.tanh, torch.sigmoid, "contiguous", "float",
}  # fmt: skip
FLATTEN_OPS = frozenset({nn.Flatten, torch.flatten, torch.reshape, "flatten", "view", "reshape"})
ADAPTIVE_POOL_OPS = frozenset({nn.AdaptiveAvgPool2d, F.adaptive_avg_pool2d})

MIN_LOW_PRECISION_WEIGHTS = 1 << 21  # with fewer weights, a low-precision pass is no faster

Rule = Callable[..., Any]  # maps a node's arguments, with patches instead of maps, to its result


class IncrementalHead(HeadInterpreter):
    """A head that runs on patches. Call `record_activations` on the unedited maps, and then `compute_edit_logits`.

    The first three attributes are valid once both have run.

    Attributes:
        saves_work: Whether any pool, or any layer with weights, runs on patches.
        has_convolution: Whether a convolution does.
        max_values_per_edit: The maximum number of values that one edit has had in any layer.
        low_precision_dtype: The dtype of a low-precision pass.
    """

    def __init__(self, head: nn.Module, example: Tensor) -> None:
        super().__init__(head, example)
        self.saves_work = False
        self.has_convolution = False
        self.max_values_per_edit = 0
        self.low_precision_dtype = torch.bfloat16 if has_bfloat16(example.device.type) else torch.float32
        self.grid = example.shape[1], example.shape[2]
        self.rules: dict[fx.Node, Rule] = {}
        # The context of the current pass, which the rules read.
        self.base = Activations({})
        self.low_precision = False
        self.edit_count = 0

    def record_activations(self, maps: Tensor, low_precision: bool) -> tuple[Tensor, Activations]:
        """Run the unedited `maps` [n, d, h, w]. Return their logits [n, classes], and the base for their edits."""
        self.base = Activations({}, is_recording=True)
        self.low_precision = low_precision
        reached = np.ones((1, maps[0, 0].numel()), bool)
        all_sites = Sites(reached, np.zeros(len(maps), int), np.arange(len(maps)), self.grid, maps.device)
        dtype = self.low_precision_dtype if low_precision else maps.dtype
        values = maps.permute(0, 2, 3, 1).flatten(0, 2).to(dtype, copy=True)
        logits = self.run(Patch(values, all_sites))
        return logits, Activations(self.base.tensors)

    def compute_edit_logits(
        self, base: Activations, states: np.ndarray, cells: np.ndarray, values: Tensor, *, low_precision: bool
    ) -> Tensor:
        """Compute the logits [edits, classes] after each of a batch of single-cell edits.

        Args:
            base: The recorded activations of the unedited maps.
            states: [edits] the index of each edit's map in `base`.
            cells: [edits] the cell that each edit overwrites.
            values: [edits, d] the new feature vectors.
            low_precision: Whether to use the low-precision pass.
        """
        self.base = base
        self.low_precision = low_precision
        self.edit_count = len(cells)
        sites = Sites.from_edits(states, cells, self.grid, values.device)
        if low_precision and self.has_convolution:
            values = values.to(self.low_precision_dtype)
        return self.run(Patch(values, sites))

    def run_node(self, node: fx.Node) -> Any:
        """Apply the rule of `node`. `fx.Interpreter.run` calls this for each node in order."""
        if node.op in ("placeholder", "get_attr"):
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if node not in self.rules:
            self.rules[node] = self._find_rule(node, args, kwargs) or self._create_fallback_rule(node)
        result = self.rules[node](*args, **kwargs)
        if node in self.shapes and not self.base.is_recording:
            values = result.values if isinstance(result, Patch) else result
            self.max_values_per_edit = max(self.max_values_per_edit, values.numel() // self.edit_count)
        return result

    # Rules. A rule must not capture a layer, which would keep the head alive.

    def _find_rule(self, node: fx.Node, args: tuple, kwargs: dict) -> Rule | None:
        """Return the rule for `node` with these arguments, or None if there is none."""
        operation = self._get_operation(node)
        layer = self._get_layer(node)
        x = args[0] if args else None

        # 1. Linear layers and equivalent convolutions have rules for tensors too, which use a faster matmul.
        if operation is nn.Linear and (x.is_flat if isinstance(x, Patch) else isinstance(x, Tensor) and x.ndim == 2):
            return self._create_linear_rule(node, layer, x)
        is_convolution = operation is nn.Conv2d and x is not None
        if is_convolution and is_full_size_kernel(args[0].shape, layer.weight, layer.padding, layer.dilation):
            apply_linear = self._create_linear_rule(node, layer, x)
            return lambda x: apply_linear(x if isinstance(x, Patch) else x.flatten(1))[..., None, None]
        if not isinstance(x, Patch) or node.op == "output":
            return None

        # 2. Nodes that read the shape, are elementwise, or flatten the map.
        if operation == "size":
            return lambda x, dim=None: x.shape if dim is None else x.shape[dim]
        if operation is getattr and args[1] == "shape":
            return getattr
        if operation in POINTWISE_OPS:
            return lambda x, *args, **kwargs: x.with_values(self._call_node(node, x.values, *args, **kwargs))
        input_shape = tuple(x.shape[1:])
        output_shape = self.shapes.get(node)
        if operation in FLATTEN_OPS and output_shape == (x.shape[1:].numel(),):
            return lambda x, *args, **kwargs: Patch(x.values, x.sites, is_flat=True)
        if x.is_flat or output_shape is None:
            return None

        # 3. Spatial nodes.
        if operation is nn.Conv2d and layer.groups == 1 and layer.padding_mode == "zeros":
            return self._create_convolution_rule(node, layer, x)
        if operation is nn.BatchNorm2d and layer.track_running_stats:  # treat each cell as a 1×1 map
            return lambda x: x.with_values(self._call_node(node, x.values.float()[..., None, None]).flatten(1))
        is_addition = operation in (operator.add, torch.add) and not kwargs
        if is_addition and isinstance(args[1], Patch) and args[1].shape == x.shape:
            return self._create_addition_rule(node, has_identical_operands=args[0] is args[1])
        if operation in ADAPTIVE_POOL_OPS and output_shape == input_shape:
            return lambda x, *args, **kwargs: x
        dims = args[1] if len(args) > 1 else kwargs.get("dim")
        if _is_global_average_pool(operation, layer, dims, input_shape, output_shape):
            self.saves_work = True
            return lambda x, *args, **kwargs: patches.pool_patch(self.base, node.name, x).view(-1, *output_shape)
        return None

    def _create_fallback_rule(self, node: fx.Node) -> Rule:
        """Create a rule that expands any patches among the arguments to full maps, and runs `node` unchanged."""

        def run_on_full_maps(*args: Any, **kwargs: Any) -> Any:
            names = (f"{node.name}:{index}" for index in count())

            def expand_argument(value: Any) -> Any:
                return patches.expand_patch(self.base, next(names), value) if isinstance(value, Patch) else value

            args, kwargs = fx.node.map_aggregate((args, kwargs), expand_argument)  # type: ignore[misc]
            return self._call_node(node, *args, **kwargs)

        return run_on_full_maps

    def _create_convolution_rule(self, node: fx.Node, layer: nn.Conv2d, x: Patch) -> Rule:
        """Create the rule for a convolution, fused with any batch norm and ReLU that follow it."""
        weight = layer.weight
        bias = layer.bias
        norm = self._get_layer(next(iter(node.users)))
        has_running_stats = getattr(norm, "track_running_stats", False)
        norm_node = self._fuse_next_node(node, {nn.BatchNorm2d}) if has_running_stats else None
        if norm_node:
            weight, bias = fuse_conv_bn_weights(
                weight, bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            )
        has_relu = bool(self._fuse_next_node(norm_node or node, RELU_OPS))
        convolution = patches.PatchConvolution(layer, weight, bias, x.sites.grid)
        self.saves_work = True
        self.has_convolution = True

        def apply_convolution(x: Patch) -> Patch:
            if self.low_precision:
                x = x.with_values(x.values.to(self.low_precision_dtype), signed=x.signed)
            return convolution(self.base, node.name, x, relu=has_relu, low_precision=self.low_precision)

        return apply_convolution

    def _create_addition_rule(self, node: fx.Node, has_identical_operands: bool) -> Rule:
        """Create the rule for the sum of two patches, as in a residual block, fused with any ReLU that follows it."""
        has_relu = bool(self._fuse_next_node(node, RELU_OPS))
        may_overwrite_first = not has_identical_operands and self._is_unshared_convolution(node.args[0])

        def apply_addition(first: Patch, second: Patch) -> Patch:
            total = patches.add_patches(self.base, node.name, first, second, may_overwrite_first=may_overwrite_first)
            return total.with_values(apply_relu_in_place(total.values), signed=False) if has_relu else total

        return apply_addition

    def _create_linear_rule(self, node: fx.Node, layer: nn.Linear | nn.Conv2d, x: Any) -> Rule:
        """Create the rule for a linear layer on a patch, or on a tensor [edits, features] fused with any ReLU."""
        weight = layer.weight.flatten(1)
        if isinstance(x, Patch):
            self.saves_work = True
            linear = patches.PatchLinear(weight, layer.bias, x.sites.reached.shape[1])
            return lambda x: linear(self.base, node.name, x)
        matmul = QuantizedMatmul(weight, layer.bias)
        has_relu = bool(self._fuse_next_node(node, RELU_OPS))
        # Requiring a ReLU keeps the output layer in float32.
        allows_low_precision = weight.numel() >= MIN_LOW_PRECISION_WEIGHTS and has_relu

        def apply_linear(x: Tensor) -> Tensor:
            if self.low_precision and allows_low_precision:
                return matmul(x.to(self.low_precision_dtype), relu=has_relu, low_precision=True).float()
            return matmul(x, relu=has_relu)

        return apply_linear

    # Graph inspection.

    def _get_layer(self, node: fx.Node) -> Any:
        """Return the layer that `node` calls, or None."""
        return self.fetch_attr(str(node.target)) if node.op == "call_module" else None

    def _get_operation(self, node: fx.Node) -> Any:
        """Return the operation of `node`: a layer's class, a function or a method's name."""
        return node.target if (layer := self._get_layer(node)) is None else get_layer_type(layer)

    def _call_node(self, node: fx.Node, *args: Any, **kwargs: Any) -> Any:
        """Run the original operation of `node` on these arguments."""
        return getattr(self, node.op)(node.target, args, kwargs)

    def _fuse_next_node(self, node: fx.Node, operations: Set) -> fx.Node | None:
        """Replace the only consumer of `node` with the identity and return it, if it is one of `operations`.

        The caller's rule must then apply the consumer's operation too.
        """
        consumer = next(iter(node.users), None)
        if len(node.users) != 1 or consumer is None or consumer.op == "output":
            return None
        if self._get_operation(consumer) not in operations:
            return None
        self.rules[consumer] = lambda x, *args, **kwargs: x
        return consumer

    def _is_unshared_convolution(self, node: Any) -> bool:
        """Return whether `node` is a convolution, with or without batch norm, that has a single consumer."""
        if len(node.users) != 1:
            return False
        if self._get_operation(node) is nn.BatchNorm2d:
            return self._is_unshared_convolution(node.args[0])
        return self._get_operation(node) is nn.Conv2d


def _is_global_average_pool(operation: Any, layer: Any, dims: Any, input_shape: tuple, output_shape: tuple) -> bool:
    """Return whether a node averages all cells. `dims` is its `dim` argument, and the shapes are [channels, h, w]."""
    if operation in ("mean", torch.mean):
        return isinstance(dims, tuple | list) and sorted(dim % 4 for dim in dims) == [2, 3]
    if operation is nn.AvgPool2d:
        covers_map = tuple(np.broadcast_to(layer.kernel_size, 2)) == input_shape[1:]
        return covers_map and not np.any(layer.padding) and not layer.divisor_override
    return operation in ADAPTIVE_POOL_OPS and output_shape[1:] == (1, 1)
