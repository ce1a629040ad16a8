"""Load the networks that transplants use."""

from typing import Any, NamedTuple

import numpy as np

from cfxlab.core.method import Method
from cfxlab.data.base import Sample
from cfxlab.data.images.preprocess import to_float_images
from cfxlab.inference.optimize import optimize_classifier
from cfxlab.inference.predictor import Predictor
from cfxlab.inference.search_network import SearchNetwork
from cfxlab.models.classifier import PreparedClassifier
from cfxlab.regions.descriptor_store import DescriptorStore
from cfxlab.regions.extractor import DenseFeatureExtractor
from cfxlab.regions.segmenter import Segmenter
from cfxlab.transplant.perturbation import PERTURBATIONS, estimate_logit_noise
from cfxlab.utils.cache import compute_hash
from cfxlab.utils.console import log_message
from cfxlab.utils.transfer import upload

NOISE_IMAGE_COUNT = 12
PROBE_IMAGE_COUNT = 4  # on which the search network is compared with the classifier


class Networks(NamedTuple):
    """The classifier, its cached `logits`, its fast `search` form, the `descriptors` and the `logit_noise`."""

    classifier: PreparedClassifier
    logits: Predictor
    search: SearchNetwork
    descriptors: DescriptorStore
    logit_noise: float


def load_networks(method: Method[Any, Any], *, half: bool, layout: str) -> Networks:
    """Load what `method` needs besides its classifier, or reuse it. `half` and `layout` are the solver's settings."""
    settings = method.settings
    runtime = method.runtime
    dataset = runtime.dataset
    classifier = method.classifier

    def create_networks() -> Networks:
        aux = runtime.build(settings.aux) or None
        extractor = DenseFeatureExtractor(classifier, aux, runtime.cache, half=half)
        if not aux:
            log_message(f"Positions are matched by {extractor.source}{', and by keypoints' if dataset.parts else ''}.")
        segmenter = Segmenter(extractor, dataset, runtime.store)
        is_detected = layout == "auto" and segmenter.has_shared_layout
        if is_detected:
            log_message(
                "The images share one layout, so regions keep their position. solver.layout=object aligns them."
            )
        descriptors = DescriptorStore(segmenter, shared_layout=is_detected or layout == "shared")
        references = segmenter.references
        crops = [classifier.preprocess.crop(dataset.image(sample)) for sample in references[:PROBE_IMAGE_COUNT]]
        probe = to_float_images(upload(np.stack(crops), runtime.device))
        network = optimize_classifier(classifier, probe) if half else classifier
        search = SearchNetwork(network, runtime.device, classifier.preprocess.size)
        logit_noise = _load_logit_noise(method, references[:NOISE_IMAGE_COUNT])
        return Networks(classifier, method.predictor, search, descriptors, logit_noise)

    networks = runtime.reuse("descriptors", [classifier, settings.aux, half, layout], create_networks)
    if networks.descriptors.extractor.fingerprint:
        method.fingerprints["aux"] = networks.descriptors.extractor.fingerprint
    return networks


def _load_logit_noise(method: Method[Any, Any], samples: list[Sample]) -> float:
    """Return the classifier's `estimate_logit_noise` on `samples`, from the cache if possible."""
    classifier = method.classifier
    content_hashes = list(map(method.dataset.get_content_hash, samples))
    key = compute_hash("logit noise", classifier.key, classifier.device.type, content_hashes, PERTURBATIONS)
    arrays = method.runtime.cache.get_or_compute(
        "tables", key, lambda: {"noise": np.array([estimate_logit_noise(classifier, method.dataset, samples)])}
    )
    return float(arrays["noise"][0])
