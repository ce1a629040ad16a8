"""A classifier split into trunk and head for one dataset, with the trunk's features cached."""

from functools import partial

import torch
from torch import Tensor, nn

from cfxlab.cells.query import validate_pair_count
from cfxlab.data.base import Dataset
from cfxlab.data.images.preprocess import to_float_tensor
from cfxlab.inference.feature_maps import FeatureMaps
from cfxlab.inference.predictor import HeadPredictor
from cfxlab.inference.store import Store
from cfxlab.models.classifier import Classifier
from cfxlab.models.graph.cut import cut_classifier, require_layers
from cfxlab.training.prepare import configure_classifier, finalize_classifier
from cfxlab.utils.cache import compute_hash

PROBE_IMAGE_COUNT = 3  # the images on which a cut is validated


class SplitClassifier:
    """A prepared classifier, cut so that `head(trunk(images))` returns its logits.

    Args:
        classifier: The unprepared classifier.
        dataset: The images to prepare it for.
        store: The cache of features and logits.
        device: The device to run it on.
        max_distractors: A grid too fine for this many distractors is rejected before any features are computed.

    Attributes:
        classifier: The prepared classifier.
        trunk: Maps images [n, 3, height, width] in [0, 1] to feature maps [n, d, rows, w].
        head: Maps those feature maps to logits.
        grid: The rows and columns of editable cells. A transformer's maps have one more row.
        features: The trunk's feature maps of the dataset's images.
        predictor: The head's logits on those maps.
        key: The cache key of the classifier with this cut.
    """

    @torch.inference_mode(False)
    def __init__(
        self, classifier: Classifier, dataset: Dataset, store: Store, device: torch.device, *, max_distractors: int = 0
    ) -> None:
        require_layers(classifier)
        classifier = configure_classifier(classifier, dataset, store.cache, device)
        probe_images = classifier.preprocess.load_batch(dataset, dataset.samples[:PROBE_IMAGE_COUNT])
        cut = cut_classifier(classifier, to_float_tensor(probe_images, device))
        validate_pair_count(cut.grid[0] * cut.grid[1], min(max_distractors, len(dataset.samples)))
        self.classifier = finalize_classifier(classifier, dataset, store.cache, cut=cut)
        self.trunk = cut.trunk
        self.head = cut.head
        self.grid = cut.grid
        self.features = FeatureMaps(cut.trunk, classifier.preprocess, dataset, store, device)
        self.key = compute_hash(self.features.predictor.key, self.classifier.key)
        self.predictor = HeadPredictor(self.key, self.features.predictor, partial(_classify_cells, cut.head))


def _classify_cells(head: nn.Module, cells: Tensor) -> Tensor:
    return head(cells.permute(0, 3, 1, 2).contiguous())
