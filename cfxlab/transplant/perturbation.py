"""Shift and recompress images, and measure how much that moves a model's logits."""

import io
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image

from cfxlab.data.base import Dataset, Sample
from cfxlab.models.classifier import Classifier, PreparedClassifier
from cfxlab.utils.workers import map_parallel

MAX_PERTURBED_SIDE = 1024  # pixels; larger images are reduced first
# Each is a shift to the right and down, as fractions of the short side, and a JPEG quality. The metric's differs.
PERTURBATIONS = ((0.02, 0.01, 80), (-0.01, -0.02, 90), (0.015, -0.01, 83))


def perturb_image(image: Image.Image, shift_x: float, shift_y: float, quality: int) -> Image.Image:
    """Shift an RGB `image` by whole pixels, repeating its edges, and compress it as a JPEG of `quality`.

    `shift_x` and `shift_y` are fractions of the short side, to the right and down. Each gives at least one pixel.
    """
    steps = [int(np.sign(shift)) * max(1, round(abs(shift) * min(image.size))) for shift in (shift_y, shift_x)]
    padded = np.pad(np.asarray(image), [*((max(step, 0), max(-step, 0)) for step in steps), (0, 0)], "edge")
    top, left = (max(-step, 0) for step in steps)
    file = io.BytesIO()
    Image.fromarray(padded[top : top + image.height, left : left + image.width]).save(file, "jpeg", quality=quality)
    return Image.open(file)


def create_perturbed_inputs(classifier: Classifier, image: Image.Image) -> list[np.ndarray]:
    """Return the model's inputs for `image` under each of `PERTURBATIONS`."""
    image = _reduce_image(image)
    return [classifier.preprocess_image(perturb_image(image, *perturbation)) for perturbation in PERTURBATIONS]


@torch.no_grad()
def estimate_logit_noise(classifier: PreparedClassifier, dataset: Dataset, samples: Sequence[Sample]) -> float:
    """Return the pooled standard deviation of the margin between each sample's top two classes under perturbations."""

    def create_inputs(sample: Sample) -> list[np.ndarray]:
        image = _reduce_image(dataset.image(sample))
        return [classifier.preprocess_image(image), *create_perturbed_inputs(classifier, image)]

    inputs = [pixels for versions in map_parallel(create_inputs, samples) for pixels in versions]
    logits = classifier.classify_inputs(inputs).cpu().unflatten(0, (len(samples), -1))
    margins = logits.take_along_dim(logits[:, :1].topk(2).indices, 2).diff()
    return float(margins.var(1).nan_to_num(0, 0).mean().sqrt())


def _reduce_image(image: Image.Image) -> Image.Image:
    return image.reduce(-(-max(image.size) // MAX_PERTURBED_SIDE))
