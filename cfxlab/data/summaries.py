"""Read and cache a thumbnail and the file properties of each image, which the checks of a whole dataset need."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain

import numpy as np

from cfxlab.data.base import Dataset, Sample
from cfxlab.data.images.comparison import THUMBNAIL_SIDE, create_thumbnail
from cfxlab.data.images.io import FileProperties, load_thumbnail
from cfxlab.utils.cache import Cache, compute_hash
from cfxlab.utils.console import track_progress
from cfxlab.utils.workers import map_parallel

VERSION = 1  # increase it when a stored summary would differ
ENTRY_IMAGE_COUNT = 1024  # images per cache entry
TASK_IMAGE_COUNT = 32  # images per task of a worker


@dataclass(frozen=True)
class ImageSummaries:
    """The thumbnails [n, 24, 24, 3] uint8 and the file properties of n images."""

    thumbnails: np.ndarray
    properties: list[FileProperties]


def load_image_summaries(dataset: Dataset, samples: Sequence[Sample], cache: Cache) -> ImageSummaries:
    """Return the summaries of `samples`. The cache serves a later call with the same samples in the same order."""
    thumbnails = np.empty((len(samples), THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3), np.uint8)
    properties: list[FileProperties] = []
    batches = list(batched(samples, ENTRY_IMAGE_COUNT))
    for batch in track_progress("Reading thumbnails", batches, len(batches)):
        key = compute_hash("image summaries", VERSION, list(map(dataset.get_content_hash, batch)))
        entry = cache.get_or_compute("tables", key, partial(_create_entry, dataset, batch))
        thumbnails[len(properties) : len(properties) + len(batch)] = entry["thumbnails"]
        properties += [FileProperties(*values) for values in json.loads(entry["properties"].tobytes())]
    return ImageSummaries(thumbnails, properties)


def _create_entry(dataset: Dataset, samples: Sequence[Sample]) -> dict[str, np.ndarray]:
    tasks = list(batched(samples, TASK_IMAGE_COUNT))
    results = map_parallel(lambda task: [_summarize_image(dataset, sample) for sample in task], tasks)
    thumbnails, properties = zip(*chain.from_iterable(results), strict=True)
    return {"thumbnails": np.stack(thumbnails), "properties": np.frombuffer(json.dumps(properties).encode(), np.uint8)}


def _summarize_image(dataset: Dataset, sample: Sample) -> tuple[np.ndarray, FileProperties]:
    if file := dataset.open_file(sample):
        thumbnail, properties = load_thumbnail(file, THUMBNAIL_SIDE, levels=sample.levels)
        return np.asarray(thumbnail), properties
    image = dataset.image(sample)
    return create_thumbnail(image), FileProperties("", "", *image.size)
