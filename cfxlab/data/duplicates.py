"""Find the copies of an image: identical, resized, recompressed or mirrored."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
from PIL import Image
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import KDTree

from cfxlab.data.base import Dataset, Sample
from cfxlab.data.images.comparison import (
    MAX_MEAN_LUMA_DIFFERENCE,
    compute_thumbnail_distances,
    create_thumbnail,
    is_same_image,
)
from cfxlab.data.summaries import load_image_summaries
from cfxlab.utils.cache import Arrays, Cache, compute_hash
from cfxlab.utils.console import track_progress

VERSION = 2  # increase it when stored clusters would differ
MAX_SIDE = 1024  # larger images are compared at this size
CACHED_IMAGE_COUNT = 32
SIGNATURE_GRID_SIDE = 4
NEIGHBOR_COUNT = 8  # by signature, whose thumbnails are compared with an image's
MAX_COMPARISON_COUNT = 2  # of these neighbors, which are compared in full detail
# Where this many neighbors have failed a comparison, as among a fixed camera's frames, an image is compared only with
# its nearest neighbor, and only if that is closer than this fraction of the distance to the next.
MIN_DISTINCT_NEIGHBOR_COUNT = 2
MAX_DISTANCE_RATIO = 0.8
NEIGHBOR_SEARCH_EPSILON = 2.0  # of the approximate search; an exact one is quadratic on a fixed camera's frames


class DuplicateChecker:
    """Compares the images of `dataset`, and queries from outside it. Each pair is compared in detail only once."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._load_image = lru_cache(CACHED_IMAGE_COUNT)(self._load_reduced_image)
        self._results: dict[frozenset[str], bool] = {}  # by the two content hashes

    def is_duplicate(self, first: Sample, second: Sample, thumbnails: Sequence[np.ndarray] | None = None) -> bool:
        """Return whether the samples show the same image, perhaps resized, compressed or mirrored.

        Args:
            first: One sample.
            second: The other sample.
            thumbnails: Their results of `create_thumbnail`, if known. Most pairs then need no decoding.
        """
        thumbnails = thumbnails or [create_thumbnail(self._load_image(sample)) for sample in (first, second)]
        if np.isinf(compute_thumbnail_distances(thumbnails[0], thumbnails[1][None])[0]):
            return False
        key = frozenset(map(self._dataset.get_content_hash, (first, second)))
        if key not in self._results:
            self._results[key] = len(key) == 1 or is_same_image(self._load_image(first), self._load_image(second))
        return self._results[key]

    def _load_reduced_image(self, sample: Sample) -> Image.Image:
        image = self._dataset.image(sample)
        return image.resize((min(image.width, MAX_SIDE), min(image.height, MAX_SIDE)), Image.Resampling.LANCZOS)


def find_duplicate_clusters(dataset: Dataset, samples: Sequence[Sample], cache: Cache) -> list[list[Sample]]:
    """Return the clusters of two or more `samples` that are copies of one image, in the order of `samples`.

    Each image is compared with a bounded number of its nearest neighbors, so the time is about linear.

    Args:
        dataset: The dataset of the samples.
        samples: The samples to search.
        cache: Stores the thumbnails and the result.
    """
    content_hashes = list(map(dataset.get_content_hash, samples))
    key = compute_hash("duplicate clusters", VERSION, content_hashes)

    def compute_entry() -> Arrays:
        thumbnails = load_image_summaries(dataset, samples, cache).thumbnails
        return {"cluster_ids": _compute_cluster_ids(DuplicateChecker(dataset), samples, content_hashes, thumbnails)}

    entry = cache.get_or_compute("tables", key, compute_entry)
    clusters = defaultdict(list)
    for sample, cluster_id in zip(samples, entry["cluster_ids"].tolist(), strict=True):
        clusters[cluster_id].append(sample)
    return [cluster for cluster in clusters.values() if len(cluster) > 1]


def _compute_cluster_ids(
    checker: DuplicateChecker, samples: Sequence[Sample], content_hashes: Sequence[str], thumbnails: np.ndarray
) -> np.ndarray:
    """Return each sample's cluster id.

    Many copies of one image fill each other's neighbor lists. So after each round, every cluster is reduced to one
    representative, and those of the clusters that grew are searched again.
    """
    clusters = DisjointSet(range(len(samples)))
    first_indices: dict[str, int] = {}
    for index, content_hash in enumerate(content_hashes):
        clusters.merge(first_indices.setdefault(content_hash, index), index)
    signatures = _compute_signatures(thumbnails)
    representatives = sorted({clusters[index] for index in range(len(samples))})
    queries = representatives
    has_failed = np.zeros(len(samples), bool)
    while queries:
        merged = []
        for first, neighbors, distances in _find_neighbors(queries, representatives, signatures, thumbnails):
            count = MAX_COMPARISON_COUNT
            if has_failed[neighbors].sum() >= MIN_DISTINCT_NEIGHBOR_COUNT:
                count = int(distances[0] <= MAX_DISTANCE_RATIO * distances[1])
            for second in neighbors[:count].tolist():
                if clusters.connected(first, second):
                    continue
                if checker.is_duplicate(samples[first], samples[second], (thumbnails[first], thumbnails[second])):
                    clusters.merge(first, second)
                    merged.append(first)
                else:
                    has_failed[[first, second]] = True
        representatives = sorted({clusters[index] for index in representatives})
        queries = sorted({clusters[index] for index in merged})
    return np.array([clusters[index] for index in range(len(samples))], np.int64)


def _find_neighbors(
    queries: Sequence[int], candidates: Sequence[int], signatures: np.ndarray, thumbnails: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield each of the image indices `queries` with the `candidates` that may be its copies, and their distances.

    The candidates are sorted by the distance between the thumbnails. A query without any may be omitted.
    """
    indices = np.array(candidates)
    distances, positions = KDTree(signatures[indices]).query(
        signatures[queries],
        NEIGHBOR_COUNT + 1,
        eps=NEIGHBOR_SEARCH_EPSILON,
        distance_upper_bound=(1 + NEIGHBOR_SEARCH_EPSILON) * MAX_MEAN_LUMA_DIFFERENCE,
    )
    rows = np.flatnonzero(np.isfinite(distances[:, 1])).tolist()
    for row in track_progress("Comparing similar images", rows, len(rows)):
        neighbors = indices[positions[row, np.isfinite(distances[row])]]
        neighbors = neighbors[neighbors != queries[row]]
        thumbnail_distances = compute_thumbnail_distances(thumbnails[queries[row]], thumbnails[neighbors])
        order = np.argsort(thumbnail_distances, kind="stable")[: np.isfinite(thumbnail_distances).sum()]
        yield queries[row], neighbors[order], thumbnail_distances[order]


def _compute_signatures(thumbnails: np.ndarray) -> np.ndarray:
    """Return mirror-invariant vectors [n, 16] whose distance is at most the RMS difference of the coarse gray grids."""
    side = SIGNATURE_GRID_SIDE
    cell_side = thumbnails.shape[1] // side
    cells = thumbnails.reshape(len(thumbnails), side, cell_side, side, cell_side * 3).mean((2, 4), dtype=np.float32)
    left = cells[:, :, : side // 2]
    right = cells[:, :, ::-1][:, :, : side // 2]
    return np.concatenate([left + right, np.abs(left - right)], 2).reshape(-1, side**2) / (side * np.sqrt(2))
