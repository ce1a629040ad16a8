"""Estimate object masks from dense features, with linear maps that are fitted to a few images of the dataset."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cached_property

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from cfxlab.data.base import Dataset, Sample
from cfxlab.data.images.preprocess import to_float_images
from cfxlab.data.ordering import interleave_classes
from cfxlab.inference.predictor import INPUT, Predictor
from cfxlab.inference.store import DISK_NAMESPACE, Store
from cfxlab.regions.extractor import DenseFeatureExtractor
from cfxlab.regions.features import FeatureSpace
from cfxlab.regions.geometry import resize
from cfxlab.regions.layout import detect_shared_layout
from cfxlab.regions.masks import MASK_SIDE, segment_objects
from cfxlab.regions.morphology import get_largest_component
from cfxlab.regions.tightening import fit_tight_objectness, tighten_objectness
from cfxlab.utils.cache import Arrays, compute_hash
from cfxlab.utils.devices import use_strict_float32
from cfxlab.utils.transfer import HOST, upload
from cfxlab.utils.workers import map_parallel

VERSION = 1  # increase it when a mask would differ
REFERENCE_COUNT = 48
MIN_FRAGMENT_SIMILARITY = 0.5  # between a detached cell and some cell of the main object, for it to count as object


class Segmenter:
    """Separates the object from its background in the images of one dataset. It uses no labels.

    Args:
        extractor: Computes the raw features.
        dataset: The dataset of the samples.
        store: Holds the features and the fitted maps.

    Attributes:
        references: The images that the maps are fitted to.
        features: The cached raw features of each image.
        key: Identifies the masks in the cache.
    """

    def __init__(self, extractor: DenseFeatureExtractor, dataset: Dataset, store: Store) -> None:
        self.extractor = extractor
        self.dataset = dataset
        self.store = store
        self.references = interleave_classes(dataset.split("train") or dataset.samples, 0)[:REFERENCE_COUNT]
        self.features = Predictor(
            compute_hash("dense features", *extractor.key),
            lambda sample: {INPUT: extractor.crop_image(dataset.image(sample))},
            lambda pixels: extractor(to_float_images(pixels)).half(),
            dataset=dataset,
            store=store,
            device=extractor.device,
            image_size=(MASK_SIDE, MASK_SIDE),
            label="Describing the images",
        )
        reference_hashes = list(map(dataset.get_content_hash, self.references))
        self.key = compute_hash("object masks", VERSION, self.features.key, reference_hashes)

    @cached_property
    def feature_space(self) -> FeatureSpace:
        """The feature space of this dataset, on the device."""

        def fit_space() -> dict[str, Tensor]:
            features = self.load_features(self.references, HOST)
            return asdict(FeatureSpace.fit(features, self.load_crops(self.references)))

        return FeatureSpace(**self._load_or_fit(self.key, fit_space))

    @cached_property
    def has_shared_layout(self) -> bool:
        """Whether the images show the same structures at the same positions, and no separable object."""

        def detect_layout() -> dict[str, Tensor]:
            images = self.load_crops(self.references)
            objectness = self.feature_space.compute_objectness(self.load_features(self.references))
            return {"is_shared": detect_shared_layout(images, objectness)}

        return bool(self._load_or_fit(compute_hash(self.key, "layout"), detect_layout)["is_shared"])

    def load_features(self, samples: Sequence[Sample], device: torch.device | None = None) -> Tensor:
        """Return the raw features [n, rows, columns, d] on `device`, by default the extractor's."""
        return torch.stack(self.features.predict(samples, device)).float()

    def load_crops(self, samples: Sequence[Sample]) -> Tensor:
        """Return the crops [n, 3, h, w] in [0, 1], at the size of a mask."""
        crops = map_parallel(lambda sample: self.extractor.crop_image(self.dataset.image(sample)), samples)
        return to_float_images(upload(np.stack(crops), self.extractor.device))

    def center_features(self, features: Tensor) -> Tensor:
        """Map raw `features` [..., d] to unit vectors from the dataset's mean."""
        return F.normalize(features - self.feature_space.mean, dim=-1)

    def segment(self, images: Tensor, features: Tensor, *, tight: bool) -> Tensor:
        """Return the masks [n, h, w] of `images` from `load_crops`, given their raw `features`.

        A mask errs toward including background. If `tight`, it errs toward omitting parts of the object.
        """
        objectness = self.feature_space.compute_objectness(features)
        if tight:
            objectness = tighten_objectness(objectness, features, self._tight_objectness)
        return _remove_foreign_components(segment_objects(images, objectness), self.center_features(features))

    def crop_user_mask(self, sample: Sample, shape: Sequence[int]) -> np.ndarray | None:
        """Return the uint8 mask of `sample` from `dataset.masks` over the crop, in `shape`, or None if it has none."""
        if (mask := self.dataset.get_mask(sample)) is None:
            return None
        preprocess = self.extractor.preprocess
        image = Image.fromarray(mask).convert("L")
        return np.array(preprocess.resample(image, (shape[1], shape[0]), preprocess.get_crop_box(*image.size)))

    @cached_property
    def _tight_objectness(self) -> Tensor:
        def fit_objectness() -> dict[str, Tensor]:
            features = self.load_features(self.references)
            objectness = self.feature_space.compute_objectness(features)
            return {"affine": fit_tight_objectness(objectness, features, self.load_crops(self.references))}

        return self._load_or_fit(compute_hash(self.key, "tight"), fit_objectness)["affine"]

    def _load_or_fit(self, key: str, fit: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        @torch.no_grad()
        def compute_arrays() -> Arrays:
            with use_strict_float32():
                return {name: values.cpu().contiguous().numpy() for name, values in fit().items()}

        arrays = self.store.cache.get_or_compute(DISK_NAMESPACE, key, compute_arrays)
        return {name: upload(values, self.extractor.device).clone() for name, values in arrays.items()}


def _remove_foreign_components(masks: Tensor, features: Tensor) -> Tensor:
    """Remove from `masks` [n, h, w] what is detached from the main object and unlike it, such as a tag."""
    cells = resize(masks, features.shape[1:3], "area") > 0.5
    is_main = get_largest_component(cells).flatten(1)
    similarity = (features.flatten(1, 2) @ features.flatten(1, 2).mT * is_main[:, None]).amax(2).view_as(cells)
    is_foreign = cells & (similarity < MIN_FRAGMENT_SIMILARITY)
    return masks * (resize(is_foreign.float(), masks.shape[1:]) == 0)
