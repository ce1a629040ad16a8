"""Compute each image's descriptor once, and cache it."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cfxlab.data.base import Sample
from cfxlab.data.images.comparison import create_thumbnail
from cfxlab.data.images.preprocess import to_float_images
from cfxlab.inference.predictor import INPUT, Predictor
from cfxlab.regions.descriptors import ImageDescriptor, describe_crops
from cfxlab.regions.geometry import get_extent
from cfxlab.regions.masks import MASK_SIDE
from cfxlab.regions.segmenter import Segmenter
from cfxlab.utils.cache import Arrays, compute_hash

VERSION = 3  # increase it when a stored descriptor would differ
DETAIL_ZOOM = 1.5


class DescriptorStore:
    """The `ImageDescriptor` of each image. Its mask is from `dataset.masks` if it has one there, or else estimated.

    Args:
        segmenter: Provides the dataset, the features and the estimated masks.
        shared_layout: Whether the images have no separable object. Then nothing is cut out of a crop, and only a mask
            from `dataset.masks` limits its `coverage`.
    """

    def __init__(self, segmenter: Segmenter, *, shared_layout: bool) -> None:
        self.segmenter = segmenter
        self.shared_layout = shared_layout
        self.dataset = segmenter.dataset
        self.extractor = segmenter.extractor
        self.predictor = Predictor(
            compute_hash("descriptors", VERSION, segmenter.key, shared_layout),
            self._load_input,
            self._describe_batch,
            dataset=self.dataset,
            store=segmenter.store,
            device=self.extractor.device,
            image_size=(MASK_SIDE, MASK_SIDE),
            label="Describing the images",
            get_input_hash=self._get_masked_input_hash if self.dataset.has_user_masks else None,
        )

    def load(self, samples: Sequence[Sample], device: torch.device | None = None) -> list[ImageDescriptor]:
        """Return each sample's descriptor on `device`, by default the classifier's."""
        device = device or self.extractor.device
        return self.predictor.load(samples, partial(ImageDescriptor.from_arrays, device=device), device)

    def _get_masked_input_hash(self, sample: Sample) -> str:
        return compute_hash(self.dataset.get_content_hash(sample), self.dataset.get_mask_hash(sample))

    def _load_input(self, sample: Sample) -> Arrays:
        """Return the arrays of `sample`. The input's fourth channel is the user's mask, or 0 if there is none."""
        image = self.dataset.image(sample)
        preprocess = self.extractor.preprocess
        crop = self.extractor.crop_image(image)
        mask = self.segmenter.crop_user_mask(sample, crop.shape[:2]) if self.dataset.has_user_masks else None
        return {
            INPUT: np.dstack([crop, np.zeros_like(crop[..., 0]) if mask is None else mask]),
            "image": np.array(preprocess.resize_then_crop(image)),
            "detail": np.array(preprocess.crop(image, DETAIL_ZOOM)),
            "thumbnail": create_thumbnail(image),
            "crop_box": np.array(preprocess.get_crop_box(*image.size)),
            "image_size": np.array(image.size),
        }

    def _describe_batch(self, pixels: Tensor) -> dict[str, Tensor]:
        images = to_float_images(pixels[..., :3].contiguous())
        user_masks = pixels[..., 3] / 255
        features = self.extractor(images)
        if self.shared_layout:
            estimated_masks = torch.ones_like(user_masks)
        else:
            estimated_masks = self.segmenter.segment(images, features, tight=True)
        masks = user_masks.where(user_masks.amax((1, 2), keepdim=True) > 0, estimated_masks)
        extent = get_extent(self.extractor.preprocess.size)
        attributes = describe_crops(images, masks, self.segmenter.feature_space.project(features), extent)
        if self.shared_layout:
            attributes["mask"].fill_(255)
        return attributes
