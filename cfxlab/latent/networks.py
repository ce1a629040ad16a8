"""The latent method's four networks, with the image loading and the disk cache that the algorithms access them by."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from cfxlab.core.reference_index import predict_classes
from cfxlab.core.runtime import Runtime
from cfxlab.data.base import Sample
from cfxlab.data.images.preprocess import Preprocess, to_float_tensor
from cfxlab.errors import require
from cfxlab.inference.predictor import create_feature_predictor, create_logit_predictor
from cfxlab.latent.inversion import Inversion
from cfxlab.latent.memory import measure_graph_bytes
from cfxlab.latent.problem import Network
from cfxlab.latent.rendering import to_uint8
from cfxlab.models.fingerprint import Fingerprint, compute_code_hash, compute_fingerprint
from cfxlab.models.graph.feature_extractor import FeatureExtractor
from cfxlab.utils.batching import get_batch_policy
from cfxlab.utils.cache import compute_hash
from cfxlab.utils.devices import enable_heap_reuse, use_strict_float32
from cfxlab.utils.transfer import upload

CACHE_NAMESPACE = "paths"


@dataclass(kw_only=True, eq=False)
class LatentNetworks:
    """The four networks. They take square images of the generator's size, with values in [0, 1]."""

    generator: Any  # a frozen module from latents to images, with `size` and `encode(images)`
    classifier: FeatureExtractor  # the model to explain
    perceptual: FeatureExtractor  # the robust network that measures a path's length
    judge: FeatureExtractor  # another robust network, which only the metrics use
    inversion: Inversion  # finds the latent of an image
    runtime: Runtime
    robust_logits: Network | None = None  # those of `perceptual` for the classifier's classes, if it is accurate
    fingerprints: dict[str, Fingerprint] = field(init=False)  # by config group

    def __post_init__(self) -> None:
        enable_heap_reuse()
        side = self.generator.size
        device = self.runtime.device
        with torch.no_grad():
            latent_shape = self.generator.cpu().encode(torch.full((1, 3, side, side), 0.5)).shape
        probe_latent = torch.randn(latent_shape, generator=torch.Generator().manual_seed(0))
        self.fingerprints = {
            "generator": compute_fingerprint(self.generator, probe_latent),
            "model": self.classifier.classifier.fingerprint,
            "perceptual": self.perceptual.classifier.fingerprint,
            "judge": self.judge.classifier.fingerprint,
        }
        require(
            self.fingerprints["judge"].weights != self.fingerprints["perceptual"].weights,
            "judge and perceptual have the same weights. The judge must be another network than the one that PCG "
            "optimizes.",
        )
        for network in (self.generator, self.classifier, self.perceptual, self.judge):
            network.to(device)
        self.preprocess = Preprocess((side, side))
        # The classifier and the judge resize an image to their own input size, which may be larger.
        sizes = (side, side), self.classifier.classifier.preprocess.size, self.judge.classifier.preprocess.size
        self.largest_size = max(sizes, key=math.prod)
        self.batch_size = max(1, get_batch_policy(device).latent_pixel_count // math.prod(self.largest_size))
        self.image_bytes = measure_graph_bytes(self._run_search_networks, probe_latent.to(device))  # of one graph

    @cached_property
    def key(self) -> str:
        """A hash of the networks, the dataset and the device type, which is part of every cached tensor's key."""
        extractors = self.classifier, self.perceptual, self.judge
        networks = [self.fingerprints["generator"].get_cache_key(self.runtime.cache), self.generator.size]
        networks += [[extractor.classifier.key, extractor.layers] for extractor in extractors]
        return compute_hash(networks, self.judge.classes, self.runtime.dataset.digest, self.runtime.device.type)

    def load_images(self, samples: Sequence[Sample]) -> Tensor:
        """Load the center crops [n, 3, side, side] of the samples onto the device."""
        return to_float_tensor(self.preprocess.load_batch(self.runtime.dataset, samples), self.runtime.device)

    def iterate_batches(self, samples: Sequence[Sample]) -> Iterator[Tensor]:
        """Yield the result of `load_images` in batches of `batch_size`."""
        return map(self.load_images, batched(samples, self.batch_size))

    def compute_cached(self, arguments: Sequence[Any], compute: Callable[[], Tensor]) -> Tensor:
        """Return `compute()`, cached on disk by these networks and `arguments` (tensors, settings or plain values)."""
        parts = (argument.cpu().numpy() if isinstance(argument, Tensor) else argument for argument in arguments)
        key = compute_hash(self.key, *parts)
        entry = self.runtime.cache.get_or_compute(CACHE_NAMESPACE, key, lambda: {"values": compute().cpu().numpy()})
        return torch.from_numpy(entry["values"]).to(self.runtime.device)

    def extract_features(self, label: str, samples: Sequence[Sample], network: Network) -> Tensor:
        """Return the outputs [n, ...] of `network` on `samples`. `label` names their cache and progress bar."""
        runtime = self.runtime
        predictor = create_feature_predictor(
            compute_hash(self.key, label),
            network,
            self.preprocess,
            dataset=runtime.dataset,
            store=runtime.store,
            device=runtime.device,
            image_size=self.largest_size,
            label=label,
        )
        return upload(predictor.predict_on_host(samples), runtime.device)

    def invert(self, images: Tensor, micro_batch_size: int) -> Tensor:
        """Find the latents [n, d] that reconstruct `images` [n, 3, side, side], `micro_batch_size` at a time."""

        def invert_batch(batch: Tensor) -> Tensor:
            networks = self.generator, self.perceptual.compute_feature_maps, self.classifier.compute_logits
            return self.inversion(batch, self.generator.encode(batch), *networks)

        def invert_all() -> Tensor:
            return torch.cat(list(map(invert_batch, images.split(micro_batch_size))))

        arguments = ["inversion", self.inversion, compute_code_hash(self.inversion), micro_batch_size, images]
        return self.compute_cached(arguments, invert_all)

    def classify_latents(self, z: Tensor, micro_batch_size: int) -> list[int]:
        """Predict the class of the generated image of each latent in `z` [n, d], with the model's own preprocessing."""
        dataset = self.runtime.dataset
        with use_strict_float32():
            pixels = torch.cat([to_uint8(self.generator(batch)) for batch in z.split(micro_batch_size)])
        images = map(Image.fromarray, pixels.movedim(1, -1).cpu().numpy())
        predictor = create_logit_predictor(self.classifier.classifier, dataset, self.runtime.store)
        return predict_classes(predictor, list(map(dataset.create_query_sample, images))).tolist()

    def _run_search_networks(self, z: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Run every network that a search backpropagates through."""
        images = self.generator(z)
        return self.classifier.compute_logits(images), self.perceptual(images).maps
