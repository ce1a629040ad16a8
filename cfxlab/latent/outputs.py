"""Render the images that are saved, and verify the model's prediction on exactly those pixels."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cfxlab.data.images.io import encode_png
from cfxlab.data.images.preprocess import stack_images
from cfxlab.latent.networks import LatentNetworks
from cfxlab.latent.rendering import Renderer
from cfxlab.utils.workers import map_parallel


@dataclass
class RenderedCounterfactuals:
    """k images for each of n queries, on the CPU. The first is the counterfactual, and the rest are checkpoints."""

    squares: Tensor  # [n, k, 3, side, side] uint8: the center crops at the generator's size
    logits: Tensor  # [n, k, classes] of the full images, with the model's own preprocessing
    model_inputs: Tensor  # [n, 3, h, w] uint8: the counterfactuals after the model's resize and crop
    files: list[bytes]  # the counterfactuals as PNG

    @classmethod
    def from_latents(cls, latents: Tensor, renderer: Renderer, networks: LatentNetworks, micro_batch_size: int) -> Self:
        """Render and classify latents. Each worker holds the full-size images of one query.

        Args:
            latents: [n, k, d] the latents.
            renderer: Converts generated images to counterfactuals.
            networks: Provides the generator and the classifier.
            micro_batch_size: The number of latents per forward pass of the generator.
        """
        model = networks.classifier.classifier
        batches = latents.flatten(0, 1).split(micro_batch_size)
        generated = torch.cat(list(map(networks.generator, batches))).cpu().unflatten(0, latents.shape[:2])

        def render_query(row: int) -> tuple[Tensor, list[np.ndarray], Image.Image, bytes]:
            images = list(renderer.render_images(generated[row], row))
            squares = stack_images(list(map(networks.preprocess.crop, images)))
            inputs = list(map(model.preprocess_image, images))
            return squares, inputs, model.preprocess.resize_then_crop(images[0]), encode_png(images[0])

        squares, inputs, crops, files = zip(*map_parallel(render_query, range(len(latents))), strict=True)
        logits = model.classify_inputs([pixels for query_inputs in inputs for pixels in query_inputs]).cpu()
        return cls(torch.stack(squares), logits.unflatten(0, latents.shape[:2]), stack_images(crops), list(files))
