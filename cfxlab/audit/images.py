"""Batches of model inputs on the device, with their features and object masks, which are computed on demand."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from cfxlab.data.base import Dataset, Sample
from cfxlab.data.images.preprocess import to_float_images
from cfxlab.inference.predictor import INPUT, OUTPUT
from cfxlab.inference.store import Store
from cfxlab.models.classifier import PreparedClassifier
from cfxlab.regions.compositing import Overlay, composite
from cfxlab.regions.extractor import DenseFeatureExtractor
from cfxlab.regions.features import compute_color_histograms
from cfxlab.regions.geometry import blur, resize
from cfxlab.regions.masks import to_opponent_colors
from cfxlab.regions.segmenter import Segmenter
from cfxlab.utils.batching import get_batch_policy, pad_batch, scale_to_image_size
from cfxlab.utils.cache import Arrays, compute_hash, create_entry_key
from cfxlab.utils.devices import use_strict_float32
from cfxlab.utils.transfer import download, upload
from cfxlab.utils.workers import prefetch

COLOR_WEIGHT = 0.5  # of a cell's color, relative to its unit feature vector
HISTOGRAM_WEIGHT = 3.0  # the same without an auxiliary network, when the features can't isolate a small mark
FEATURE_SIGMA = 0.6  # in cells


@dataclass(frozen=True, eq=False)
class ImageBatch:
    """Images, or edited versions of them. Their features and masks are always those of the unedited crops.

    Attributes:
        store: The store that loaded them.
        samples: Their samples.
        pixels: [n, 3, h, w] in [0, 1].
        margins: How far `pixels` extend beyond the model's crop at the left, right, top and bottom.
    """

    store: ImageStore
    samples: Sequence[Sample]
    pixels: Tensor
    margins: tuple[int, int, int, int] = (0, 0, 0, 0)

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def object_masks(self) -> Tensor:
        """[n, 1, h, w] 1 on the object, over the model's crop."""
        return self.store.load_object_masks(self.samples)

    def select(self, indices: Sequence[int]) -> ImageBatch:
        """Return the images at `indices`."""
        pixels = self.pixels[upload(np.array(indices, int), self.pixels.device)]
        return replace(self, samples=[self.samples[index] for index in indices], pixels=pixels)

    def with_pixels(self, pixels: Tensor) -> ImageBatch:
        """Return the batch with other `pixels`, rounded to 8 bits so that a saved image is exact."""
        return replace(self, pixels=(pixels.clamp(0, 1) * 255).round() / 255)

    def extend(self, maps: Tensor, *, reflect: bool = True) -> Tensor:
        """Extend `maps` [n, channels, h, w] from the crop to `pixels`, by reflection or by repeating their edges."""
        for dim, (before, after) in ((3, self.margins[:2]), (2, self.margins[2:])):
            if before or after:
                length = maps.shape[dim]
                indices = torch.arange(-before, length + after, device=maps.device)
                reflected = torch.minimum(indices % (2 * length), (-1 - indices) % (2 * length))
                maps = maps.index_select(dim, reflected if reflect else indices.clamp(0, length - 1))
        return maps

    def blend(self, colors: Tensor, alpha: Tensor) -> ImageBatch:
        """Return the batch under `colors` [n, 3, h, w] with the opacity `alpha` [n, 1, h, w], both over the crop."""
        overlay = Overlay.from_alpha(self.extend(colors), self.extend(alpha, reflect=False))
        return self.with_pixels(composite(self.pixels, overlay))

    def to_pil(self) -> list[Image.Image]:
        """Return `pixels` as 8-bit images."""
        return list(map(Image.fromarray, (self.pixels * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()))


class ImageStore:
    """Loads and caches the model inputs, the dense features and the object masks of a dataset's images.

    Args:
        classifier: The classifier whose inputs are loaded.
        extractor: Computes the features.
        dataset: The dataset of the samples.
        store: Holds all three.

    Attributes:
        is_grayscale: Whether the model sees no color.
        batch_size: The number of images to edit at a time.
        key: Identifies the features and the masks in the cache.
    """

    def __init__(
        self, classifier: PreparedClassifier, extractor: DenseFeatureExtractor, dataset: Dataset, store: Store
    ) -> None:
        self.classifier = classifier
        self.extractor = extractor
        self.dataset = dataset
        self.store = store
        self.device = classifier.device
        self.size = tuple(classifier.preprocess.size)
        self.is_grayscale = classifier.spec.color_mode == "grey" or bool(
            classifier.adapter and classifier.adapter.grayscale
        )
        self.batch_size = scale_to_image_size(get_batch_policy(self.device).verified_image_count, self.size)
        self.segmenter = Segmenter(extractor, dataset, store)
        self.key = self.segmenter.key
        self._input_key = compute_hash(
            "inputs", classifier.key if classifier.transform else vars(classifier.preprocess)
        )

    def load(self, samples: Sequence[Sample]) -> ImageBatch:
        """Return the model inputs of one or more samples."""
        keys = [self._get_key(sample, self._input_key) for sample in samples]
        samples_by_key = dict(zip(keys, samples, strict=True))

        def load_input(key: str) -> Arrays:
            return {INPUT: np.array(self.classifier.preprocess_image(self.dataset.image(samples_by_key[key])))}

        inputs = self.store.load(
            keys,
            lambda keys: prefetch(load_input, keys),
            lambda arrays: upload(arrays[INPUT], self.device),
            self.device,
        )
        return ImageBatch(self, list(samples), to_float_images(torch.stack(inputs)))

    def load_uncropped(self, sample: Sample) -> ImageBatch:
        """Return one whole image, at the scale to which the model's preprocessing resizes it."""
        image, (left, top, right, bottom) = self.classifier.preprocess.resize_before_crop(self.dataset.image(sample))
        pixels = to_float_images(upload(np.array(image)[None], self.device))
        return ImageBatch(self, [sample], pixels, (left, image.width - right, top, image.height - bottom))

    def iterate_batches(self, samples: Sequence[Sample]) -> Iterator[ImageBatch]:
        """Yield the model inputs of any number of samples."""
        return map(self.load, batched(samples, self.batch_size))

    def compute_features(self, samples: Sequence[Sample]) -> None:
        """Compute the features that the cache lacks, in full batches and under one progress bar."""
        self.segmenter.features.fill([*self.segmenter.references, *samples])

    def load_cell_features(self, samples: Sequence[Sample]) -> Tensor:
        """Return unit vectors [n, rows, columns, d] of each cell's features and color, slightly blurred."""
        keys = {sample: (self.key, self._input_key, self.dataset.get_content_hash(sample)) for sample in samples}
        features = {sample: self.store.get(key) for sample, key in keys.items()}
        for batch in batched([sample for sample in keys if features[sample] is None], self.batch_size):
            for sample, cells in zip(batch, self._compute_cell_features(batch), strict=True):
                features[sample] = cells.clone()
                self.store.put(keys[sample], features[sample], cells.nbytes)
        return torch.stack([features[sample] for sample in samples])

    def load_object_masks(self, samples: Sequence[Sample], *, tight: bool = False) -> Tensor:
        """Return [n, 1, h, w] over the crop, 1 on the object: from `dataset.masks`, or else estimated.

        An estimated mask errs toward including background. If `tight`, it errs toward omitting parts of the object.
        """
        has_user_masks = self.dataset.has_user_masks
        key = compute_hash(self.key, "tight") if tight and not has_user_masks else self.key
        keys = [
            self._get_key(sample, compute_hash(key, has_user_masks and self.dataset.get_mask_hash(sample)))
            for sample in samples
        ]
        samples_by_key = dict(zip(keys, samples, strict=True))

        def compute_masks(keys: list[str]) -> Iterator[Arrays]:
            create_masks = self._load_user_masks if has_user_masks else partial(self._estimate_masks, tight=tight)
            return ({OUTPUT: mask} for mask in create_masks([samples_by_key[key] for key in keys]))

        masks = self.store.load(keys, compute_masks, lambda arrays: upload(arrays[OUTPUT], self.device), self.device)
        return torch.stack(masks)[:, None] / 255

    def _get_key(self, sample: Sample, suffix: str) -> str:
        return create_entry_key(self.dataset.get_content_hash(sample), suffix)

    def _compute_cell_features(self, samples: Sequence[Sample]) -> Tensor:
        features = self.segmenter.center_features(self.segmenter.load_features(samples))
        pixels = self.load(samples).pixels
        if self.extractor.aux:
            colors = COLOR_WEIGHT * to_opponent_colors(resize(pixels, features.shape[1:3], "area").clamp(min=0))
        else:
            colors = HISTOGRAM_WEIGHT * compute_color_histograms(pixels, features.shape[1:3])
        maps = blur(torch.cat([features.movedim(-1, 1), colors], 1), FEATURE_SIGMA)
        return F.normalize(maps.movedim(1, -1), dim=-1)

    def _load_user_masks(self, samples: Sequence[Sample]) -> Iterator[np.ndarray]:
        def load_mask(sample: Sample) -> np.ndarray:
            mask = self.segmenter.crop_user_mask(sample, self.size)
            return np.full(self.size, 255, np.uint8) if mask is None else mask  # no pixel is known to be context

        return prefetch(load_mask, samples)

    @torch.no_grad()
    def _estimate_masks(self, samples: Sequence[Sample], *, tight: bool) -> Iterator[np.ndarray]:
        self.compute_features(samples)
        segmenter = self.segmenter
        batch_size = segmenter.features.batch_size
        for batch in batched(samples, batch_size):
            images = pad_batch(segmenter.load_crops(batch), batch_size)
            with use_strict_float32():
                masks = segmenter.segment(images, pad_batch(segmenter.load_features(batch), batch_size), tight=tight)
            masks = resize(masks, self.size, "area" if self.size[1] < masks.shape[2] else "bilinear")
            yield from download((masks * 255).round().byte())[0][: len(batch)]
