"""Extract the dense features of images: an auxiliary network's, else the classifier's, else plain ones."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from cfxlab.data.images.preprocess import Box, clip_box
from cfxlab.models.classifier import Classifier, PreparedClassifier
from cfxlab.models.fingerprint import Fingerprint, compute_fingerprint, create_probe_images
from cfxlab.models.graph.hooks import HookedTrunk, detect_layer_layouts
from cfxlab.models.graph.layout import ToCells
from cfxlab.regions.features import compute_plain_features, to_feature_grid
from cfxlab.regions.geometry import get_box_transform, resize, transform_points
from cfxlab.regions.masks import MASK_SIDE
from cfxlab.utils.cache import Cache
from cfxlab.utils.devices import has_bfloat16, use_half_precision

MIN_CLASSIFIER_GRID_SIDE = 12  # of a classifier layer that is fine enough for alignment
MIN_CLASSIFIER_CHANNELS = 16  # fewer are less informative than plain features
CLASSIFIER_FEATURE_WEIGHT = 0.5


class DenseFeatureExtractor:
    """Maps the classifier's crop of an image to a grid of features.

    Args:
        classifier: The prepared classifier, whose crop is described.
        aux: Maps images in [0, 1] to feature maps [n, d, h, w], or None.
        cache: The cache that `key` refers to.
        half: Whether `aux` may run in bfloat16.

    Attributes:
        fingerprint: That of `aux`, if there is one.
        source: A phrase that names the features in use.
        key: The values that identify the features in the cache.
    """

    def __init__(self, classifier: PreparedClassifier, aux: nn.Module | None, cache: Cache, *, half: bool) -> None:
        self.device = classifier.device
        self.preprocess = classifier.preprocess
        self.half = half and has_bfloat16(self.device.type)
        self.fingerprint: Fingerprint | None = None
        if aux:
            probe = create_probe_images((MASK_SIDE,) * 2, 1)
            self.fingerprint = compute_fingerprint(aux.eval().requires_grad_(False), probe)
        self.aux = aux and aux.to(self.device)
        self._classifier_features = None if aux else _find_classifier_features(classifier)
        if self.fingerprint:
            self.source = "aux"
            network_key = [self.fingerprint.get_cache_key(cache), self.half]
        elif self._classifier_features:
            self.source = "the classifier's own features"
            network_key = [classifier.key]
        else:
            self.source = "plain image descriptors"
            network_key = []
        self.key = network_key, vars(self.preprocess), self.device.type

    def crop_image(self, image: Image.Image) -> np.ndarray:
        """Return the crop [h, w, 3] of `image` at the size of a mask. This is safe to call from worker threads."""
        zoom = MASK_SIDE / float(np.sqrt(np.prod(self.preprocess.size)))
        pixels = np.asarray(self.preprocess.crop(image, zoom))
        return _replicate_edges(pixels, self.preprocess.get_crop_box(*image.size), image.size)

    def __call__(self, images: Tensor) -> Tensor:
        """Return the raw features [n, rows, columns, d] of `images` [n, 3, h, w] at the size of a mask."""
        size = self.preprocess.size
        if self.aux:
            with use_half_precision(self.device, self.half):
                maps = self.aux(images)
            return to_feature_grid(maps.nan_to_num(0, 0, 0), size)
        plain = to_feature_grid(compute_plain_features(images), size)
        if not self._classifier_features:
            return plain
        # A classifier's features carry little information about boundaries, so the plain ones are appended.
        maps = self._classifier_features(resize(images, size, "area" if size[1] < images.shape[3] else "bilinear"))
        features = F.normalize(to_feature_grid(maps.nan_to_num(0, 0, 0), size), dim=-1)
        return torch.cat([CLASSIFIER_FEATURE_WEIGHT * features, plain], dim=-1)


class _ClassifierFeatures(nn.Module):
    """The maps [n, d, h, w] of one layer of a classifier."""

    def __init__(self, trunk: HookedTrunk, to_cells: ToCells) -> None:
        super().__init__()
        self.trunk = trunk
        self.to_cells = to_cells

    def forward(self, images: Tensor) -> Tensor:
        """Return the maps of `images` in [0, 1], without the row that holds a transformer's class token."""
        return self.to_cells(self.trunk(images))[:, :, : self.to_cells.layout.grid[0]]


def _replicate_edges(pixels: np.ndarray, crop_box: Box, image_size: tuple[int, int]) -> np.ndarray:
    """Replace any padding in the crop `pixels` [h, w, 3] by the image's edges.

    Segmentation takes the crop's border for background, so with constant padding the whole image would be the object.
    """
    if (visible_box := clip_box(crop_box, image_size)) == crop_box:
        return pixels
    to_pixels = get_box_transform(crop_box, (0, 0, *pixels.shape[1::-1]))
    start, end = transform_points(np.reshape(visible_box, (2, 2)), to_pixels).round().astype(int)
    columns, rows = (np.arange(pixels.shape[1 - axis]).clip(start[axis], end[axis] - 1) for axis in (0, 1))
    return pixels[rows[:, None], columns]


def _find_classifier_features(classifier: Classifier) -> _ClassifierFeatures | None:
    """Return the last layer whose grid is fine enough for alignment, or None if the model exposes none."""
    try:
        layouts = detect_layer_layouts(classifier).items()
        fine_layers = [
            (name, layout) for name, layout in layouts if layout and min(layout.grid) >= MIN_CLASSIFIER_GRID_SIDE
        ]
        name, layout = fine_layers[-1]
        features = _ClassifierFeatures(HookedTrunk(classifier, name, []), ToCells(layout, 1))
        maps = features(create_probe_images(classifier.preprocess.size, 1).to(classifier.device))
    except IndexError, RuntimeError:
        return None
    return features if maps.shape[1] >= MIN_CLASSIFIER_CHANNELS else None
