"""Cache each query's pairing with its distractors, together with the scores and arrays computed for it.

Distractors are the images of the target class whose feature cells may be copied into the query's map. A pairing's
scores are the head's outputs after such edits. They depend on its images and the model, but not on the loss. The trials
of a study therefore share them: in memory up to a limit, and beyond that through the disk cache.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial

import numpy as np
from torch import nn

from cfxlab.cells.objective import BonusInputs
from cfxlab.cells.parts import compute_part_distances, compute_part_maps, convert_distances_to_maps
from cfxlab.cells.query import Query
from cfxlab.cells.scoring.engine import Engine
from cfxlab.cells.scoring.query_cells import compute_cosines
from cfxlab.cells.split import SplitClassifier
from cfxlab.core.runtime import Runtime
from cfxlab.data.base import Sample
from cfxlab.errors import UserError
from cfxlab.inference.feature_maps import FeatureMaps
from cfxlab.models.networks.auxiliary import GridPooledNetwork
from cfxlab.models.settings import DinoSettings
from cfxlab.utils.cache import compute_hash
from cfxlab.utils.devices import has_bfloat16
from cfxlab.utils.transfer import download

SCORES_NAMESPACE = "states"  # in the disk cache
SCORES_VERSION = 3  # increment it when a code change alters the cached scores
RESAVE_GROWTH_FACTOR = 1.25  # a pairing in memory is saved again once its entry count has grown by this factor
PAIRING_OVERHEAD_BYTES = 2000  # of the Python objects around a pairing's arrays


@dataclass(eq=False)
class Pairing:
    """A query with its distractors, and the loss-independent arrays computed for them.

    Attributes:
        key: The key of its scores in the disk cache.
        samples: The query, and then the distractors.
        query: The input of the search, with the scores computed so far.
        keypoints: [1 + distractors, k, 2] as fractions of the model's crop.
        similarity: [query cells, distractor cells] the cosine similarities of the auxiliary features.
        binary_part_maps: The part maps at tolerance 0, keyed by `loss.simplify`.
        part_distances: The distances from each cell to each part, keyed by `loss.simplify`.
        allowed_pairs: The pairs that pass the similarity filter, keyed by `solver.keep`.
        notes: `EditTable.notes`, keyed by `solver.keep`.
        saved_entry_count: The number of score entries when this process last saved them.
    """

    key: str
    samples: list[Sample]
    query: Query
    keypoints: np.ndarray | None = None
    similarity: np.ndarray | None = None
    binary_part_maps: dict[bool, np.ndarray] = field(default_factory=dict)
    part_distances: dict[bool, np.ndarray] = field(default_factory=dict)
    allowed_pairs: dict[float, np.ndarray] = field(default_factory=dict)
    notes: dict[float, dict[Hashable, np.ndarray]] = field(default_factory=dict)
    saved_entry_count: int = 0

    @property
    def nbytes(self) -> int:
        """Its approximate size in memory."""
        mappings: list[dict] = [self.binary_part_maps, self.part_distances, self.allowed_pairs, *self.notes.values()]
        arrays = [self.keypoints, self.similarity, *(array for mapping in mappings for array in mapping.values())]
        array_bytes = sum(array.nbytes for array in arrays if array is not None)
        return self.query.scores.nbytes + array_bytes + PAIRING_OVERHEAD_BYTES


class PairingStore:
    """The factory and cache of the pairings of one classifier and dataset.

    Args:
        split: The classifier.
        load_aux: Loads the auxiliary network. It is called only if the loss or the similarity filter needs it.
        runtime: Provides the dataset, the device and the caches.
    """

    def __init__(self, split: SplitClassifier, load_aux: Callable[[], nn.Module | None], runtime: Runtime) -> None:
        self.split = split
        self.runtime = runtime
        self.dataset = runtime.dataset
        self.cache = runtime.cache
        self.get_image_size = cache(self.dataset.get_image_size)  # avoids reading each image's file in every trial
        self._load_aux = load_aux
        self._token = object()  # distinguishes its pairings in the store from those of other networks
        self._retained_sizes: dict[tuple, int] = {}  # the bytes of each pairing that has been kept in memory
        self._keypoints: dict[Sample, np.ndarray] = {}

    @cached_property
    def engine(self) -> Engine:
        """The engine that scores edits with the classifier's head."""
        return Engine(self.split.head, self.split.features.load(self.dataset.samples[:1])[0])

    @cached_property
    def aux(self) -> FeatureMaps:
        """The auxiliary network's features, pooled to the classifier's grid."""
        if (network := self._load_aux()) is None:
            raise UserError("loss.lambda1 > 0 and solver.keep < 1 need an auxiliary network, such as aux=dino.")
        preprocess = self.split.classifier.preprocess
        image_size = max(preprocess.size, (DinoSettings.size,) * 2, key=math.prod)  # the network may resize its input
        pooled_network = GridPooledNetwork(network, self.split.grid)
        runtime = self.runtime
        return FeatureMaps(pooled_network, preprocess, self.dataset, runtime.store, runtime.device, image_size)

    @property
    def capacity(self) -> int:
        """The number of pairings of the mean retained size that fit in memory, or 0 if none has been retained."""
        sizes = self._retained_sizes.values()
        return int(self.runtime.store.capacity_bytes * len(sizes) / max(sum(sizes), 1))

    def get(self, samples: list[Sample], target: int) -> Pairing:
        """Return the pairing of the query `samples[0]` with the distractors `samples[1:]`, with any cached scores."""
        identity = self._get_identity(samples, target)
        if (pairing := self.runtime.store.get((self._token, identity))) is not None and pairing.samples == samples:
            return pairing
        query = Query(partial(self.split.features.load, samples), math.prod(self.split.grid), len(samples) - 1, target)
        device_type = self.runtime.device.type
        precision = device_type, has_bfloat16(device_type), self.engine.scorer.has_low_precision
        key = compute_hash(SCORES_VERSION, self.split.key, *precision, identity)
        if packed_scores := self.cache.get(SCORES_NAMESPACE, key):
            query.scores.unpack(packed_scores)
            query.scores.is_dirty = False
        return Pairing(key, samples, query)

    def put(self, pairing: Pairing) -> None:
        """Save the new scores of `pairing` to the disk cache. In a sweep, also keep it in memory if it fits."""
        scores = pairing.query.scores
        store = self.runtime.store
        identity = self._get_identity(pairing.samples, pairing.query.target)
        is_retained = False
        if self.runtime.is_sweep:
            byte_count = pairing.nbytes
            is_retained = store.put((self._token, identity), pairing, byte_count)
        has_grown = len(scores.entries) >= RESAVE_GROWTH_FACTOR * pairing.saved_entry_count
        if scores.is_dirty and (not is_retained or has_grown):
            self.cache.put(SCORES_NAMESPACE, pairing.key, scores.pack())
            scores.is_dirty = False
            pairing.saved_entry_count = len(scores.entries)
        if is_retained:
            self._retained_sizes[identity] = byte_count
            self.engine.base_cache.resize(store.capacity_bytes - store.used_bytes)  # bases use the remaining memory

    def compute_similarities(self, pairings: Sequence[Pairing]) -> None:
        """Set the `similarity` of the `pairings` that lack it, with one synchronization."""
        if missing := [pairing for pairing in pairings if pairing.similarity is None]:
            self.aux.predictor.fill([sample for pairing in missing for sample in pairing.samples])
            cosines = download(*(compute_cosines(self.aux.load(pairing.samples)) for pairing in missing))
            for pairing, similarity in zip(missing, cosines, strict=True):
                pairing.similarity = similarity.copy()  # so that it does not keep the whole download alive

    def create_bonus_inputs(self, pairing: Pairing) -> BonusInputs:
        """Create the loss's lazy inputs for `pairing`."""

        def get_similarity() -> np.ndarray:
            self.compute_similarities([pairing])
            assert pairing.similarity is not None
            return pairing.similarity

        shape = pairing.query.cell_count, pairing.query.source_count
        return BonusInputs(shape, get_similarity, partial(self.get_part_maps, pairing))

    def get_part_maps(self, pairing: Pairing, tolerance: float = 0, simplify: bool = False) -> np.ndarray:
        """Return the part maps [1 + distractors, parts, h, w] of `pairing` for a loss's `tolerance` and `simplify`."""
        if not self.dataset.parts:
            raise UserError("The loss needs part maps, but the dataset has no keypoints. Set dataset.keypoints.")
        if pairing.keypoints is None:
            pairing.keypoints = np.stack([self._get_normalized_keypoints(sample) for sample in pairing.samples])
        _, part_indices = self.dataset.parts.merge_keypoints(simplify)
        grid = self.split.grid
        if tolerance:
            if simplify not in pairing.part_distances:
                pairing.part_distances[simplify] = compute_part_distances(pairing.keypoints, grid, part_indices)
            return convert_distances_to_maps(pairing.part_distances[simplify], tolerance)
        if simplify not in pairing.binary_part_maps:
            pairing.binary_part_maps[simplify] = compute_part_maps(pairing.keypoints, grid, part_indices) > 0
        return pairing.binary_part_maps[simplify]

    def _get_identity(self, samples: Sequence[Sample], target: int) -> tuple:
        """Return the values that identify a pairing: the content hashes of its images, and the target."""
        return *map(self.dataset.get_content_hash, samples), target

    def _get_normalized_keypoints(self, sample: Sample) -> np.ndarray:
        """Return the keypoints [k, 2] of `sample` as fractions of the model's crop, with NaN where hidden."""
        assert self.dataset.parts is not None
        if sample.mirrors:  # the crop is centered, so it is mirrored with the image
            return self._get_normalized_keypoints(sample.mirrors) * (-1, 1) + (1, 0)
        if sample not in self._keypoints:
            if (keypoints := self.dataset.get_keypoints(sample)) is None:
                return np.full((len(self.dataset.parts.keypoints), 2), np.nan)
            preprocess = self.split.classifier.preprocess
            self._keypoints[sample] = preprocess.normalize_keypoints(keypoints, *self.get_image_size(sample))
        return self._keypoints[sample]
