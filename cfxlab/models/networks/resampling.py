"""Differentiable resizing and pooling, using only operators that every device supports."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from cfxlab.data.images.preprocess import Preprocess
from cfxlab.utils.transfer import cache_constant, upload


class ResizeAndCrop(nn.Module):
    """A model's resize and crop for images [n, 3, h, w] in [0, 1], as one matrix for rows and one for columns.

    It differs from `Preprocess.crop` on the saved image only by the rounding to uint8.
    """

    def __init__(self, preprocess: Preprocess) -> None:
        super().__init__()
        self.preprocess = preprocess

    def forward(self, images: Tensor) -> Tensor:
        """Return the model inputs [n, 3, *preprocess.size] for `images`."""
        height, width = images.shape[2:]
        output_height, output_width = self.preprocess.size
        left, top, right, bottom = self.preprocess.get_crop_box(width, height)
        if (left, top, right, bottom) == (0, 0, output_width, output_height) and (height, width) == (
            output_height,
            output_width,
        ):
            return images
        filter_settings = self.preprocess.interpolation, self.preprocess.antialias
        rows = _get_resampling_matrix(*filter_settings, height, output_height, (top, bottom), images.device)
        columns = _get_resampling_matrix(*filter_settings, width, output_width, (left, right), images.device)
        resized = rows.to(images) @ images @ columns.to(images).T
        if any(self.preprocess.fill_color):  # the weights of a padded row or column are 0
            fill = upload(np.array(self.preprocess.fill_color, np.float32), images.device) / 255
            resized = resized + (fill[:, None, None] * (1 - rows.sum(1)[:, None] * columns.sum(1))).to(images)
        return resized.clamp(0, 1).contiguous(memory_format=torch.channels_last)  # a bicubic filter overshoots


@cache_constant
def _get_resampling_matrix(
    interpolation: str,
    antialias: bool,
    old_count: int,
    new_count: int,
    bounds: tuple[float, float],
    device: torch.device,
) -> Tensor:
    """Return the matrix [new_count, old_count] that resamples the range `bounds` (start, end) of a line of pixels."""
    preprocess = Preprocess(interpolation=interpolation, antialias=antialias)
    return upload(resample_rows(preprocess, np.eye(old_count), new_count, *bounds), device)


def resample_rows(preprocess: Preprocess, matrix: np.ndarray, count: int, start: float, end: float) -> Tensor:
    """Resample a range of rows of a matrix, as `preprocess` resamples the rows of an image.

    Args:
        preprocess: The source of the interpolation filter.
        matrix: The values [rows, columns]. For an identity matrix, the result is the resampling matrix.
        count: The number of output rows.
        start: The start of the range, in rows.
        end: The end of the range, in rows.

    Returns:
        The resampled values [count, columns].
    """
    column_count = matrix.shape[1]
    image = Image.fromarray(matrix.astype(np.float32))
    resampled = preprocess.resample(image, (column_count, count), (0, start, column_count, end))
    return torch.from_numpy(np.array(resampled))


def average_pool(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Apply `adaptive_avg_pool2d` to `maps` [n, d, h, w], also if `size` doesn't divide (h, w), which MPS rejects.

    In that case the summation order is that of torch's CPU kernel, so the result on the CPU is bit-identical. With
    channels last, this holds for a multiple of 16 channels.
    """
    if maps.shape[2] % size[0] == maps.shape[3] % size[1] == 0:
        return F.adaptive_avg_pool2d(maps, (size[0], size[1]))
    rows, row_counts = _get_pooling_windows(maps.shape[2], size[0], maps.device)
    columns, column_counts = _get_pooling_windows(maps.shape[3], size[1], maps.device)
    padded = F.pad(maps, (0, 1, 0, 1))
    total = maps.new_zeros(())
    for row, column in product(rows, columns):
        total = total + padded.index_select(2, row).index_select(3, column)
    if maps.stride(1) == 1:
        return total / (row_counts[:, None] * column_counts)  # torch's kernel for channels last divides once
    return total / row_counts[:, None] / column_counts


@cache_constant
def _get_pooling_windows(input_size: int, output_size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return each window's input indices [max_length, output_size], padded with `input_size`, and the lengths."""
    starts = torch.arange(output_size) * input_size // output_size
    ends = -(-torch.arange(1, output_size + 1) * input_size // output_size)
    indices = starts + torch.arange(int((ends - starts).max()))[:, None]
    return indices.where(indices < ends, input_size).to(device), (ends - starts).to(device)
