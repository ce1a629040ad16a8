"""Detect how an activation stores a grid of cells, and convert each such layout to and from one format."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional as F

MIN_PATCH_SIZE = 4


@dataclass(frozen=True)
class Layout:
    """The arrangement of a grid of cells in one activation."""

    kind: str  # "channels first", "channels last" or "tokens"
    grid: tuple[int, int]
    extra_token_count: int = 0  # class and register tokens, which precede the grid's tokens


class LayoutDetector:
    """A stateful detector of the layouts of one image's activations, which must be passed in execution order."""

    def __init__(self, image_size: Sequence[int]) -> None:
        self.image_size = tuple(image_size)
        # A map flattened to [1, channels, positions] resembles tokens, and tokens split into attention heads resemble a
        # map. The first activation of each size therefore determines the interpretation of that size.
        self.first_ndim: dict[tuple[int, int], int] = {}
        self.channel_count = 0  # of the latest grid
        self.token_counts: set[int] = set()
        self.sequence_lengths: set[int] = set()  # including sequences that form no grid

    def __call__(self, activation: object) -> Layout | None:
        """Return the layout of `activation`, or None if it is not a feature grid."""
        if not isinstance(activation, Tensor) or activation.ndim not in (3, 4) or len(activation) != 1:
            return None
        shape = activation.shape
        first_ndim = self.first_ndim.setdefault((shape[1], shape[2:].numel()), activation.ndim)
        if activation.ndim == 3:
            return self._detect_sequence_layout(shape[1], shape[2], first_ndim)
        return self._detect_map_layout(shape[1:], first_ndim)

    def _detect_sequence_layout(self, token_count: int, channel_count: int, first_ndim: int) -> Layout | None:
        if first_ndim == 4:
            return None
        self.sequence_lengths.add(token_count)
        is_transposed = token_count == self.channel_count != channel_count and token_count not in self.token_counts
        layout = None if is_transposed or channel_count == 1 else self._find_token_grid(token_count)
        if layout:
            self.token_counts.add(token_count)
            self.channel_count = channel_count
        return layout

    def _detect_map_layout(self, shape: Sequence[int], first_ndim: int) -> Layout | None:
        image_height, image_width = self.image_size
        channel_count, height, width = shape  # if it is channels first
        aspect_error = height * image_width - width * image_height
        if shape[0] * image_width == shape[1] * image_height and aspect_error != 0 and height * width > 1:
            return Layout("channels last", (shape[0], shape[1])) if shape[0] * shape[1] > 1 else None
        is_pooled_along_axis = 1 in (height, width) and abs(aspect_error) >= max(self.image_size)
        is_image = (height, width) == self.image_size and channel_count <= 3
        is_attention = height in self.sequence_lengths and aspect_error != 0  # [1, heads, tokens, d]
        if height * width == 1 or is_pooled_along_axis or is_image or is_attention:
            return None
        if first_ndim == 4 and aspect_error == 0:
            self.channel_count = channel_count
        return Layout("channels first", (height, width))

    def _find_token_grid(self, token_count: int) -> Layout | None:
        image_height, image_width = self.image_size
        for patch_size in range(MIN_PATCH_SIZE, min(self.image_size) // 2 + 1):
            height = image_height // patch_size
            width = image_width // patch_size
            extra_token_count = token_count - height * width
            if image_height % patch_size == image_width % patch_size == 0 and 0 <= extra_token_count <= width:
                return Layout("tokens", (height, width), extra_token_count)
        return None


class ToCells(nn.Module):
    """A conversion from any layout to [n, d, rows, w], where a cell covers `merge` × `merge` grid positions.

    Tokens outside the grid are stored in one additional row, which is never edited.
    """

    def __init__(self, layout: Layout, merge: int) -> None:
        super().__init__()
        self.layout = layout
        self.merge = merge

    def forward(self, x: Tensor) -> Tensor:
        """Convert the activation `x` to cells."""
        if self.layout.kind == "tokens":
            extra_count = self.layout.extra_token_count
            width = self.layout.grid[1]
            x = F.pad(x.roll(-extra_count, 1), (0, 0, 0, -extra_count % (width * self.merge))).unflatten(1, (-1, width))
        x = x if self.layout.kind == "channels first" else x.permute(0, 3, 1, 2)
        return x if self.merge == 1 else F.pixel_unshuffle(x, self.merge)


class FromCells(ToCells):
    """The inverse of `ToCells`."""

    def forward(self, x: Tensor) -> Tensor:
        """Convert the cells `x` to an activation."""
        x = x if self.merge == 1 else F.pixel_shuffle(x, self.merge)
        if self.layout.kind == "channels first":
            return x.contiguous()  # users' heads may flatten with `view`
        x = x.permute(0, 2, 3, 1)
        if self.layout.kind != "tokens":
            return x
        extra_count = self.layout.extra_token_count
        height, width = self.layout.grid
        return x.flatten(1, 2)[:, : height * width + extra_count].roll(extra_count, 1)
