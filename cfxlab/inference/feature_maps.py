"""Cached feature maps of a dataset's images."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from cfxlab.data.base import Dataset, Sample
from cfxlab.data.images.preprocess import Preprocess
from cfxlab.inference.predictor import create_feature_predictor
from cfxlab.inference.store import Store
from cfxlab.models.fingerprint import compute_fingerprint, create_probe_images


class FeatureMaps:
    """The feature maps of one network, stored as [h, w, channels] so that each cell's vector is contiguous.

    Args:
        network: Maps images [n, 3, height, width] in [0, 1] to maps [n, channels, h, w]. It is frozen and moved.
        preprocess: The resize and crop.
        dataset: The dataset of the samples.
        store: Holds the maps.
        device: The device to compute on.
        image_size: The size that the network works at, if it resizes its input.

    Attributes:
        fingerprint: Identifies the network and the preprocessing on any device.
        predictor: Returns the maps as [h, w, channels].
    """

    def __init__(
        self,
        network: nn.Module,
        preprocess: Preprocess,
        dataset: Dataset,
        store: Store,
        device: torch.device,
        image_size: Sequence[int] | None = None,
    ) -> None:
        network.eval().requires_grad_(False)
        self.fingerprint = compute_fingerprint(network, create_probe_images(preprocess.size, 1)).with_settings(
            vars(preprocess)
        )
        with torch.inference_mode(False):
            network.to(device)
        self.predictor = create_feature_predictor(
            self.fingerprint.get_cache_key(store.cache),
            lambda images: network(images).permute(0, 2, 3, 1),
            preprocess,
            dataset=dataset,
            store=store,
            device=device,
            image_size=image_size or preprocess.size,
        )

    def load(self, samples: Sequence[Sample]) -> list[Tensor]:
        """Return each sample's map [channels, h, w] on the device, channels last in memory."""
        return [cells.permute(2, 0, 1) for cells in self.predictor.predict(samples)]

    def iterate_batches(self, samples: Sequence[Sample]) -> Iterator[Tensor]:
        """Return an iterator over the maps [batch, channels, h, w] on the device, as contiguous copies."""
        return (cells.permute(0, 3, 1, 2).contiguous() for cells in self.predictor.iterate_batches(samples))
