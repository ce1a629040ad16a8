"""Layers that compute only the cells that an edit has changed.

An edit overwrites one cell of a feature map, and each convolution spreads the change. This module uses these terms:

    state   An unedited map. One batch may contain edits of several states.
    site    A cell that one edit has reached in a layer, so that it may differ from the state's.
    patch   The values at the sites of a batch of edits. All other cells equal the state's.
    base    The states' activations, recorded by one pass over all their cells.

For a linear layer f, such as a convolution, f(edited) = f(state) + W · (edited − state), and the difference is zero
except at the sites. The recording pass uses the same code as the edits: it treats every cell as a site, and the state
as a map of zeros, whose output is the bias.
"""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cfxlab.cells.scoring.matmul import Matmul, QuantizedMatmul, apply_relu_in_place
from cfxlab.cells.scoring.sites import Sites, get_starts
from cfxlab.utils.transfer import HOST, upload

# A linear layer's weight is repacked in this many copies. One copy would double its memory, and one per cell would
# fragment the heap.
WEIGHT_COPY_COUNT = 7


@dataclass
class Patch:
    """A sparse representation of a batch of edited maps.

    Attributes:
        values: [sites, channels] the values at the sites.
        sites: The positions of `values`.
        is_flat: Whether the head has flattened the maps, so that a linear layer may follow.
        signed: False after a ReLU, which leaves no negative value.
    """

    values: Tensor
    sites: Sites
    is_flat: bool = False
    signed: bool = True

    @property
    def shape(self) -> torch.Size:
        """The shape of the full maps: [edits, channels, h, w], or [edits, channels · h · w] if `is_flat`."""
        shape = torch.Size((len(self.sites.states), self.values.shape[1], *self.sites.grid))
        return torch.Size((shape[0], shape[1:].numel())) if self.is_flat else shape

    def with_values(self, values: Tensor, *, signed: bool = True) -> Patch:
        """Return a patch with new `values` at the same sites."""
        return Patch(values, self.sites, self.is_flat, signed)


@dataclass
class Activations:
    """The base: the states' activations, each under a name chosen by the layer that needs it.

    Attributes:
        tensors: Maps as [states · cells, channels], and vectors as [states, features].
        is_recording: Whether this pass fills `tensors`. The methods then write what they would otherwise read.
    """

    tensors: dict[str, Tensor]
    is_recording: bool = False
    _converted: dict[tuple[str, torch.dtype], Tensor] = field(default_factory=dict)

    def gather_rows(self, name: str, indices: Tensor, dtype: torch.dtype) -> Tensor:
        """Return a copy of the rows `indices` of the recorded tensor `name`, converted to `dtype`."""
        if (name, dtype) not in self._converted:
            self._converted[name, dtype] = self.tensors[name].to(dtype)
        return self._converted[name, dtype].index_select(0, indices)

    def compute_difference(self, name: str, patch: Patch) -> Tensor:
        """Return edited − state at the sites of `patch`, as [sites, channels]. While recording, the state is zero."""
        if self.is_recording:
            self.tensors[name] = patch.values.clone()
            return patch.values
        return patch.values - self.gather_rows(name, patch.sites.base_rows, patch.values.dtype)

    def add_state_output(self, name: str, response: Tensor, indices: Tensor, bias: Tensor | None) -> Tensor:
        """Return a linear layer's output, as its response to a difference plus the states' output.

        Args:
            name: The name of the recorded output.
            response: [rows, outputs] W · (edited − state). It may be overwritten.
            indices: [rows] the matching rows of the recorded output.
            bias: [outputs] the output for a state of zeros, which is used while recording.
        """
        if self.is_recording:
            output = response if bias is None else response + bias
            self.tensors[name] = output.clone()
            return output
        return response.add_(self.gather_rows(name, indices, response.dtype))

    def gather_values(self, name: str, patch: Patch, sites: Sites) -> Tensor:
        """Return the edited maps' values [sites, channels] at `sites`, a superset of the sites of `patch`.

        Values outside the patch come from the recorded tensor `name`.
        """
        if self.is_recording:
            self.tensors[name] = patch.values.clone()
        patch_sites = patch.sites
        if patch_sites is sites or np.array_equal(patch_sites.reached, sites.reached):
            return patch.values
        templates = (sites.reached.cumsum(1) - 1)[patch_sites.reached]
        patch_rows = patch_sites.expand_indices(templates, patch_sites.pattern_counts, sites.starts)
        return self.gather_rows(name, sites.base_rows, patch.values.dtype).index_copy_(0, patch_rows, patch.values)


def sum_groups(values: Tensor, indices: Tensor, starts: Tensor, weights: Tensor | None = None) -> Tensor:
    """Sum consecutive groups of the rows `values[indices]`.

    `index_add` is equivalent, but nondeterministic on a GPU.

    Args:
        values: [rows, channels].
        indices: [n] the rows to sum, group by group.
        starts: [groups] the offset of each group in `indices`.
        weights: [n] optional factors.

    Returns:
        [groups, channels].
    """
    return F.embedding_bag(indices, values, starts, mode="sum", per_sample_weights=weights)


def expand_patch(base: Activations, name: str, patch: Patch) -> Tensor:
    """Expand `patch` to full maps of its `shape`, filling the other cells from the tensor `name` of `base`."""
    sites = patch.sites
    values = base.gather_values(name, patch, sites.with_reached(np.ones_like(sites.reached)))
    return values.float().view(len(sites.states), *sites.grid, -1).permute(0, 3, 1, 2).contiguous().view(patch.shape)


def add_patches(base: Activations, name: str, first: Patch, second: Patch, *, may_overwrite_first: bool) -> Patch:
    """Return the sum of two patches, at the union of their sites.

    Args:
        base: The states' activations.
        name: The prefix of the operands' names in `base`.
        first: The first operand.
        second: The second operand.
        may_overwrite_first: Whether the sum may be computed in place in `first`.
    """
    reached = first.sites.reached | second.sites.reached
    # Usually one patch's sites include the other's. Reusing them avoids recomputing their indices.
    matching_sites = (patch.sites for patch in (first, second) if np.array_equal(patch.sites.reached, reached))
    sites = next(matching_sites, None) or first.sites.with_reached(reached)
    can_overwrite = may_overwrite_first and sites is first.sites and first.values.dtype == second.values.dtype
    if can_overwrite and not base.is_recording and sites.is_single_run and second.sites.is_single_run:
        return _add_single_run(base, f"{name}:1", first, second)
    first_values = base.gather_values(f"{name}:0", first, sites)
    second_values = base.gather_values(f"{name}:1", second, sites)
    if second_values is not second.values:  # a copy, which may be overwritten
        return Patch(second_values.add_(first_values), sites)
    return Patch(first_values + second_values, sites)


def _add_single_run(base: Activations, name: str, outer: Patch, inner: Patch) -> Patch:
    """Add `inner` in place to `outer`, whose sites include its own.

    All edits have the same sites, so one copy of the base's rows is broadcast over them.
    """
    sites = outer.sites
    channel_count = outer.values.shape[1]
    total = outer.values.view(len(sites.states), sites.counts[0], channel_count)  # [edits, sites per edit, channels]
    inner_indices = upload(np.flatnonzero(inner.sites.reached[0, sites.reached[0]]), total.device)
    total += base.gather_rows(name, sites.base_rows[: sites.counts[0]], total.dtype).index_fill_(0, inner_indices, 0)
    total.index_add_(1, inner_indices, inner.values.view(len(total), len(inner_indices), channel_count))
    return Patch(outer.values, sites)


def pool_patch(base: Activations, name: str, patch: Patch) -> Tensor:
    """Return the mean [edits, channels] of `patch` over all cells.

    It is (the state's sum + the sites' new values − their old values) / cells, with the state under `name` in `base`.
    """
    sites = patch.sites
    values = patch.values
    device = values.device
    if base.is_recording:  # in float32, since the rounding error of a sum over all cells would shift every score
        values = values.to(torch.float32, copy=True)
        base.tensors[f"{name}:in"] = values
    change = sum_groups(values, torch.arange(len(values), device=device), upload(sites.starts, device)).float()
    if not base.is_recording:
        # The edits of a run replace the same old values, so sum those once per run.
        runs = replace(sites, patterns=sites.patterns[sites.is_run_start], states=sites.states[sites.is_run_start])
        old_sums = sum_groups(base.tensors[f"{name}:in"], runs.base_rows, upload(runs.starts, device))
        change -= old_sums.index_select(0, upload(sites.is_run_start.cumsum() - 1, device))
    return base.add_state_output(name, change, upload(sites.states, device), None) / sites.reached.shape[1]


class PatchConvolution:
    """A convolution on patches. A tap is one position in its kernel.

    One matmul computes each site's response through every tap, and each response is then added to the tap's output
    cell.

    Args:
        layer: Provides the stride, the padding and the dilation.
        weight: [out channels, in channels, kernel height, kernel width], possibly with a batch norm folded in.
        bias: [out channels], likewise.
        grid: The input's height and width.
    """

    def __init__(self, layer: nn.Conv2d, weight: Tensor, bias: Tensor | None, grid: tuple[int, int]) -> None:
        self.bias = bias
        # Convolving a map of 1-based cell indices with one-hot kernels yields the cell that each tap reads.
        cell_count = grid[0] * grid[1]
        index_map = torch.arange(1, cell_count + 1, dtype=torch.float64, device="cpu").view(1, 1, *grid)
        kernels = torch.eye(weight[0, 0].numel(), dtype=torch.float64, device="cpu").view(-1, 1, *weight.shape[2:])
        read_indices = F.conv2d(index_map, kernels, None, layer.stride, layer.padding, layer.dilation)[0]
        self.output_grid = read_indices.shape[1], read_indices.shape[2]
        input_cells = read_indices.flatten(1).long().numpy() - 1  # [taps, output cells], and −1 in the padding

        taps, output_cells = (input_cells >= 0).nonzero()
        self.output_cells = np.full((cell_count, len(input_cells)), -1)  # [input cells, taps], and −1 for none
        self.output_cells[input_cells[taps, output_cells], taps] = output_cells
        self.is_pointwise = np.array_equal(input_cells, np.arange(cell_count)[None])  # 1×1, so no change spreads
        weight_by_tap = weight.permute(2, 3, 0, 1).flatten(0, 2)  # [taps · out channels, in channels]
        self.matmul = QuantizedMatmul(weight_by_tap, bias if self.is_pointwise else None)

    def __call__(self, base: Activations, name: str, patch: Patch, *, relu: bool, low_precision: bool) -> Patch:
        """Return the output patch.

        Args:
            base: The states' activations.
            name: The layer's name in `base`.
            patch: The input.
            relu: Whether to apply a ReLU to the output.
            low_precision: Whether to allow int8 products.
        """
        if self.is_pointwise:
            values = self.matmul(patch.values, relu=relu, low_precision=low_precision, signed=patch.signed)
            return patch.with_values(values, signed=not relu)

        # 1. For each pattern, find the destination of each response (index site · taps + tap): the output's sites.
        input_sites = patch.sites
        patterns, cells = input_sites.reached.nonzero()
        cell_count = self.output_grid[0] * self.output_grid[1]
        tap_count = self.output_cells.shape[1]
        output_cells = self.output_cells[cells]  # [sites of all patterns, taps]
        valid_responses = np.flatnonzero(output_cells >= 0)
        destinations = (patterns[:, None] * cell_count + output_cells).ravel()[valid_responses]
        counts = np.bincount(destinations, minlength=len(input_sites.reached) * cell_count).reshape(-1, cell_count)
        sites = replace(input_sites, reached=(counts > 0) | base.is_recording, grid=self.output_grid)
        order = valid_responses[np.argsort(destinations, kind="stable")]
        order -= tap_count * get_starts(input_sites.pattern_counts)[patterns[order // tap_count]]  # within its pattern
        lengths = counts.sum(1)
        response_indices = input_sites.expand_indices(order, lengths, tap_count * input_sites.starts)
        group_starts = (counts.cumsum(1) - counts)[sites.reached]
        starts = sites.expand_indices(group_starts, sites.pattern_counts, get_starts(lengths[sites.patterns]))

        # 2. Compute the responses to the change of the input, and sum those of each output site.
        responses, scale = self.matmul.multiply_unscaled(
            base.compute_difference(f"{name}:in", patch), low_precision=low_precision
        )
        scales = None if scale is None else scale.flatten().index_select(0, response_indices // tap_count)
        responses = responses.view(-1, self.matmul.output_count // tap_count)  # [sites · taps, out channels]
        change = sum_groups(responses, response_indices, starts, scales)

        # 3. Add the state's output.
        values = base.add_state_output(name, change, sites.base_rows, self.bias)
        return Patch(apply_relu_in_place(values) if relu else values, sites, signed=not relu)


class PatchLinear:
    """A linear layer on flattened patches. Each cell has its own block of the `weight` [outputs, channels · cells]."""

    def __init__(self, weight: Tensor, bias: Tensor | None, cell_count: int) -> None:
        self.bias = bias
        weight_by_cell = weight.unflatten(1, (-1, cell_count)).permute(2, 0, 1)  # [cells, outputs, channels]
        self.blocks = [
            Matmul(block).restrict_to_float32()
            for chunk in weight_by_cell.chunk(WEIGHT_COPY_COUNT)
            for block in chunk.contiguous()
        ]

    def __call__(self, base: Activations, name: str, patch: Patch) -> Tensor:
        """Return the output [edits, outputs] for `patch`. `name` is the layer's name in `base`."""
        # This stays in float32 in a low-precision pass, since a second copy of these weights would dominate memory.
        difference = base.compute_difference(f"{name}:in", patch).float()
        sites = patch.sites
        device = difference.device
        cells = replace(sites, device=HOST).base_rows.numpy() % len(self.blocks)

        # 1. Sort the sites by cell, and multiply those of each cell by its block.
        order = np.argsort(cells.astype(np.int16), kind="stable")
        group_sizes = np.bincount(cells, minlength=len(self.blocks))
        groups = difference.index_select(0, upload(order, device)).split(group_sizes.tolist())
        responses = [block(group) for block, group in zip(self.blocks, groups, strict=True) if len(group)]
        if not responses:  # a strided convolution can skip every edited cell
            responses = [difference.new_zeros(0, self.blocks[0].output_count)]
        response = responses[0] if len(responses) == 1 else torch.cat(responses)

        # 2. Sum the responses of each edit, unless each has exactly one and they are already in order.
        if (sites.counts != 1).any() or (np.diff(cells) < 0).any():
            response = sum_groups(response, upload(np.argsort(order), device), upload(sites.starts, device))
        return base.add_state_output(name, response, upload(sites.states, device), self.bias)
