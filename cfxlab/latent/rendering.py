"""Render counterfactuals from generated images, both differentiably for the search and at full size for saving.

With `picture=photo` the counterfactual is x + g(z) − g(z₀): the full-size query x, plus the change in the generated
image between the query's latent z₀ and z. This preserves whatever the generator can't reconstruct. With
`picture=generator` it is g(z).

In shapes, n is the number of queries, m the size of a subset `rows` of them, and s the side of the generator's images.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cfxlab.core.records import round_box
from cfxlab.data.images.preprocess import Preprocess, to_float_images
from cfxlab.models.networks.resampling import ResizeAndCrop, resample_rows
from cfxlab.utils.transfer import upload
from cfxlab.utils.workers import map_parallel

FADE_FRACTION = 0.06  # of the center crop's side, over which the change fades out where the image extends beyond it


class Renderer(Protocol):
    """Renders the counterfactuals of a batch of queries from generated images [m, 3, s, s]."""

    def render_squares(self, generated: Tensor, rows: Tensor) -> Tensor:
        """Return the center crop [m, 3, s, s] of each counterfactual, with gradients."""

    def render_model_inputs(self, generated: Tensor, rows: Tensor) -> Tensor:
        """Return each counterfactual [m, 3, h, w] after the model's resize and crop, with gradients."""

    def get_query_inputs(self, squares: Tensor) -> Tensor:
        """Return the queries [n, 3, h, w] after the model's resize and crop, given their center crops."""

    def render_images(self, generated: Tensor, row: int) -> Iterator[Image.Image]:
        """Yield the images to save, for several generated images of one query on the host. It runs in a worker."""


class GeneratorRenderer:
    """Uses the generated image itself as the counterfactual."""

    def __init__(self, model_preprocess: Preprocess) -> None:
        self.resize_and_crop = ResizeAndCrop(model_preprocess)

    def render_squares(self, generated: Tensor, rows: Tensor) -> Tensor:
        """Return `generated` unchanged."""
        return generated

    def render_model_inputs(self, generated: Tensor, rows: Tensor) -> Tensor:
        """Resize and crop `generated`."""
        return self.resize_and_crop(generated)

    def get_query_inputs(self, squares: Tensor) -> Tensor:
        """Resize and crop `squares`."""
        return self.resize_and_crop(squares)

    def render_images(self, generated: Tensor, row: int) -> Iterator[Image.Image]:
        """Yield `generated` as 8-bit images."""
        return map(Image.fromarray, to_uint8(generated).movedim(1, -1).numpy())


class ResidualRenderer:
    """Upsamples the residual g(z) − g(z₀) to the query's center crop, and adds it to the query.

    Upsampling the residual and downsampling the result are both linear, so a search needs no full-size image. Its
    input differs from the saved image only by quantization to 8 bits, and where that image is clipped.

    Args:
        load_image: Returns a query's full-size image, given its row.
        reconstructions: [n, 3, s, s] the images g(z₀).
        model_preprocess: The classifier's resize and crop.
    """

    def __init__(
        self, load_image: Callable[[int], Image.Image], reconstructions: Tensor, model_preprocess: Preprocess
    ) -> None:
        self.load_image = load_image
        self.reconstructions = reconstructions
        self.side = reconstructions.shape[-1]
        self._host_reconstructions = reconstructions.cpu()
        preprocessors = Preprocess((self.side, self.side)), model_preprocess

        def project_query(row: int) -> list[tuple[Tensor, Tensor, Tensor]]:
            image = load_image(row)
            matrices = create_upsampling_matrices(image.size, self.side)
            return [_project_image(image, matrices, preprocess) for preprocess in preprocessors]

        squares, model_inputs = zip(*map_parallel(project_query, range(len(reconstructions))), strict=True)
        self._squares = _ProjectedQueries(squares, reconstructions.device)
        self._model_inputs = _ProjectedQueries(model_inputs, reconstructions.device)

    def render_squares(self, generated: Tensor, rows: Tensor) -> Tensor:
        """Return the edited queries, cropped and resized to the generator's size."""
        return self._squares.add_residual(generated - self.reconstructions[rows], rows)

    def render_model_inputs(self, generated: Tensor, rows: Tensor) -> Tensor:
        """Return the edited queries after the model's resize and crop."""
        return self._model_inputs.add_residual(generated - self.reconstructions[rows], rows)

    def get_query_inputs(self, squares: Tensor) -> Tensor:
        """Return the full queries after the model's resize and crop."""
        return self._model_inputs.images

    def render_images(self, generated: Tensor, row: int) -> Iterator[Image.Image]:
        """Yield the edited query at full size, for each generated image."""
        image = self.load_image(row)
        y_matrix, x_matrix = create_upsampling_matrices(image.size, self.side)
        pixels = torch.from_numpy(np.array(image)).movedim(-1, 0)
        for residual in generated - self._host_reconstructions[row]:
            edited = (y_matrix @ (255 * residual.nan_to_num()) @ x_matrix.T).add_(pixels).round_().clamp_(0, 255)
            yield Image.fromarray(edited.byte().movedim(0, -1).numpy())


def _project_image(
    image: Image.Image, upsampling_matrices: Sequence[Tensor], preprocess: Preprocess
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the crop [h, w, 3] of `image`, and the two matrices that map a residual to the same pixels."""
    left, top, right, bottom = preprocess.get_crop_box(*image.size)
    y_matrix = resample_rows(preprocess, upsampling_matrices[0].numpy(), preprocess.size[0], top, bottom)
    x_matrix = resample_rows(preprocess, upsampling_matrices[1].numpy(), preprocess.size[1], left, right)
    return torch.from_numpy(np.array(preprocess.resize_then_crop(image))), y_matrix[None], x_matrix.T[None]


class _ProjectedQueries:
    """The results of `_project_image` for all queries, stacked on the device."""

    def __init__(self, projections: Sequence[tuple[Tensor, Tensor, Tensor]], device: torch.device) -> None:
        columns = zip(*projections, strict=True)
        pixels, self.y_matrices, self.x_matrices = (upload(torch.stack(column), device) for column in columns)
        self.images = to_float_images(pixels)

    def add_residual(self, residual: Tensor, rows: Tensor) -> Tensor:
        edited = self.images[rows] + self.y_matrices[rows] @ residual @ self.x_matrices[rows]
        return edited.clamp(0, 1).contiguous(memory_format=torch.channels_last)


def create_upsampling_matrices(size: tuple[int, int], side: int) -> tuple[Tensor, Tensor]:
    """Return matrices [height, side] and [width, side] that map a residual to the center crop of a `size` image."""
    width, height = size
    bicubic = Preprocess((side, side), interpolation="bicubic")
    left, top, right, bottom = round_box(bicubic.get_crop_box(width, height))

    def create_matrix(length: int, start: int, end: int) -> Tensor:
        matrix = torch.zeros(length, side, device="cpu")
        crop_length = end - start
        matrix[start:end] = resample_rows(bicubic, np.eye(side), crop_length, 0, side)
        if crop_length < length:  # without a fade, the crop's edge would be visible
            centers = torch.arange(crop_length, device="cpu") + 0.5
            edge_distances = centers.minimum(centers.flip(0))
            matrix[start:end] *= (edge_distances / (FADE_FRACTION * crop_length)).clamp_max(1)[:, None]
        return matrix

    return create_matrix(height, top, bottom), create_matrix(width, left, right)


def to_uint8(images: Tensor) -> Tensor:
    """Quantize values in [0, 1] to 0 ... 255. NaN becomes 0."""
    return (images.nan_to_num().clamp(0, 1) * 255).round().byte()
