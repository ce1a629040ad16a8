"""Wrap plain functions and `torch.export` programs as modules."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_map

from cfxlab.errors import require


class BlackBoxNetwork(nn.Module):
    """A network whose layers are inaccessible.

    Attributes:
        description: Its type, for messages.
        final_operations: "softmax", "sigmoid" or "linear" by output name, where its source declares that.
    """

    description: str
    final_operations: Mapping[str | int, str | None] = {}


def run_in_fixed_batches(function: Callable[[Tensor], Any], images: Tensor, batch_size: int | None) -> Any:
    """Apply a function that takes a fixed batch size to any number of images.

    Args:
        function: Maps a batch of images to a tensor, or to a container of tensors.
        images: A batch [n, ...]. The last image is repeated to fill the last batch.
        batch_size: The only batch size that `function` accepts, or None if it accepts any.

    Returns:
        The concatenated outputs, with n rows in each tensor.
    """
    if batch_size is None:
        return function(images)
    padded = torch.cat([images, images[-1:].expand(-len(images) % batch_size, *images.shape[1:])])

    def concatenate_outputs(*outputs: Any) -> Any:
        if not isinstance(outputs[0], Tensor):
            return outputs[0]
        has_batch_axis = outputs[0].shape[:1] == (batch_size,)
        return (torch.cat(outputs) if has_batch_axis else torch.stack(outputs))[: len(images)]

    return tree_map(concatenate_outputs, *(function(batch.contiguous()) for batch in padded.split(batch_size)))


class FunctionNetwork(BlackBoxNetwork):
    """A plain function as a module. The function receives a CPU tensor, or a NumPy array if it fails on a tensor."""

    description = "a plain function"

    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__()
        self.function = function
        self.takes_numpy: bool | None = None  # set by the first successful call

    def forward(self, images: Tensor) -> Any:
        """Return the function's output as tensors on the device of `images`."""
        require(not isinstance(images, fx.Proxy), f"it is {self.description}")
        return _convert_to_tensors(self._call_function(images.cpu().contiguous()), images.device)

    def _call_function(self, images: Tensor) -> Any:
        if self.takes_numpy is not None:
            return self.function(images.detach().numpy() if self.takes_numpy else images)
        try:
            output = self.function(images)
            self.takes_numpy = False
        except Exception as tensor_error:  # user code can raise any exception
            try:
                output = self.function(images.detach().numpy())
                self.takes_numpy = True
            except TypeError, AttributeError:  # the function takes no array, so the first error is the relevant one
                raise tensor_error from None
        return output


def _is_float_data(value: Any) -> bool:
    """Return whether `value` is a float, or a non-empty nested list of floats."""
    return isinstance(value, float) or (isinstance(value, list) and bool(value) and all(map(_is_float_data, value)))


def _convert_to_tensors(output: Any, device: torch.device) -> Any:
    def convert_leaf(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.float().to(device)
        if _is_float_data(value) or (hasattr(value, "__array__") and np.asarray(value).dtype.kind == "f"):
            return torch.from_numpy(np.array(value, np.float32)).to(device)
        return value

    return tree_map(convert_leaf, output, is_leaf=_is_float_data)


class ExportedNetwork(nn.Module):
    """The module of a `torch.export` program, for any batch size.

    Attributes:
        batch_size: The only batch size that the program accepts, or None if it was exported as dynamic.
        size: The only height and width that it accepts, or None.
    """

    def __init__(self, program: fx.GraphModule) -> None:
        """Copy `program`, a result of `ExportedProgram.module()`."""
        super().__init__()
        inputs = program.graph.find_nodes(op="placeholder")
        require(len(inputs) == 1, f"The exported program takes {len(inputs)} inputs, but must take only the images.")
        input_shape = [length if isinstance(length, int) else None for length in inputs[0].meta["val"].shape]
        self.batch_size = input_shape[0]
        self.size = get_fixed_image_size(input_shape[1:])
        # A plain GraphModule has none of the original's hooks, and unlike the original supports eval mode.
        graph = copy.deepcopy(program.graph)
        for node in list(graph.nodes):
            node.meta = {}
            if node.target == "_guards_fn" and self.batch_size is None:  # it rejects sizes outside the exported range
                graph.erase_node(node)
            elif node.target is torch.ops.aten.view.default:  # the memory format may differ from the example input's
                node.target = torch.ops.aten.reshape.default
        self.program = copy.deepcopy(fx.GraphModule(program, graph))

    def forward(self, images: Tensor) -> Any:
        """Return the program's output."""
        require(not isinstance(images, fx.Proxy), "it is an exported program")
        return run_in_fixed_batches(self.program, images, self.batch_size)


def get_exported_module(model: Any) -> fx.GraphModule | None:
    """Return the module of a `torch.export` program, given the program or its module. Return None for other models."""
    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    return model if isinstance(model, fx.GraphModule) and hasattr(model, "range_constraints") else None


def is_channels_last(shape: Sequence[int | None]) -> bool:
    """Return whether the `shape` of one image is [height, width, channels]. None marks a dynamic dimension."""
    return shape[-1] in (1, 3) and shape[0] not in (1, 3)


def get_fixed_image_size(shape: Sequence[int | None]) -> tuple[int, int] | None:
    """Return the height and width in the `shape` of one image, or None unless both are fixed."""
    if len(shape) != 3:
        return None
    height, width = shape[:2] if is_channels_last(shape) else shape[1:]
    return (height, width) if height and width else None
