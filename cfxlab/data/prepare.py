"""Prepare a dataset for use: validate its images, choose their intensity ranges, and split the readable ones."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cfxlab.data.base import Dataset, Sample
from cfxlab.data.holdout import assign_splits
from cfxlab.data.images.intensity import (
    ValueRange,
    choose_intensity_ranges,
    describe_intensity_range,
    hash_with_intensity_range,
)
from cfxlab.data.images.io import passes_integrity_check
from cfxlab.data.mask_files import validate_masks
from cfxlab.data.verified_files import UnstableImageError, compute_file_hash
from cfxlab.errors import UserError, require, require_number
from cfxlab.utils.cache import Cache, compute_hash
from cfxlab.utils.console import log_message, track_progress

MAX_LOGGED_ERRORS = 50  # unreadable images that are logged individually
MAX_DECODED_IMAGES = 1000  # in a larger dataset, a file that passes the integrity check is not decoded to validate it
MIN_FILE_AGE_SECONDS = 3  # a file that changed more recently may change again and keep its timestamps
MAX_INTENSITY_LEVEL = 1e20
THREAD_COUNT = 4
MAX_FILE_BATCH_SIZE = 64
TARGET_BATCH_COUNT = 16  # fewer files are divided into about this many batches, to keep all threads busy


def prepare_dataset(dataset: Dataset, cache: Cache) -> Dataset:
    """Return a copy of `dataset` that is ready for use.

    Unreadable images move from `samples` to `damaged`, high-bit-depth images get their intensity range, and every
    sample gets a split.
    """
    require_number("dataset.test_share", dataset.test_share, 0, 1)
    require_number("dataset.fit_tolerance", dataset.fit_tolerance, 0, 1)
    for key, level in (("white_level", dataset.white_level), ("black_level", dataset.black_level)):
        if level is not None:
            require_number(f"dataset.{key}", level, -MAX_INTENSITY_LEVEL, MAX_INTENSITY_LEVEL)
    dataset = dataset.copy()
    value_ranges, errors = _validate_images(dataset, cache)
    dataset.damaged = dataset.damaged | errors
    for reason in list(dataset.damaged.values())[:MAX_LOGGED_ERRORS]:
        log_message(f"Skipping an image. {reason}")
    if len(dataset.damaged) > MAX_LOGGED_ERRORS:
        log_message(f"Skipping {len(dataset.damaged) - MAX_LOGGED_ERRORS:,} more unreadable images.")
    dataset.samples = [sample for sample in dataset.samples if sample.id not in dataset.damaged]
    require(dataset.samples, "The dataset has no readable image.")
    _set_intensity_ranges(
        dataset, {sample: value_ranges[sample.id] for sample in dataset.samples if sample.id in value_ranges}
    )
    assign_splits(dataset.samples, dataset.test_share)
    if dataset.has_user_masks:
        _prepare_masks(dataset, cache)
    return dataset


def _validate_images(dataset: Dataset, cache: Cache) -> tuple[dict[str, ValueRange], dict[str, str]]:
    """Return, by sample id, the value range of each high-bit-depth image and the error of each unreadable image.

    Only successes are cached. A failure may be transient, as an out-of-memory or I/O error is, so every run retries it.
    """
    samples = list(filter(dataset.needs_validation, dataset.samples))
    paths = {sample: sample.path for sample in samples if sample.path and not sample.digest}
    hashes, errors = _hash_files(paths, "photo", cache)
    for sample, file_hash in hashes.items():
        sample.source_hash = file_hash
    identities = {
        sample: (sample.id, str(sample.path), dataset.get_content_hash(sample))
        for sample in samples
        if sample.id not in errors
    }
    key = compute_hash("readable photos", list(identities.values()))
    readable: dict[str, tuple | None] = _load_json(cache, key) or {}
    uncached = [sample for sample in identities if sample.id not in readable]
    if len(identities) > MAX_DECODED_IMAGES:  # single-threaded, since this check mostly holds the GIL
        progress = track_progress("Checking images", uncached, len(uncached))
        readable |= {sample.id: None for sample in progress if sample.path and passes_integrity_check(sample.path)}
    unverified = [sample for sample in uncached if sample.id not in readable]
    results = _map_in_threads("Decoding images", partial(_validate_image, dataset), unverified)
    for sample, result in zip(unverified, results, strict=True):
        if isinstance(result, str):
            result = _validate_image(dataset, sample)  # retry, now that no other image competes for memory
        if isinstance(result, str):
            errors[sample.id] = result
        else:
            readable[sample.id] = astuple(result) if result else None
    if any(sample.id in readable for sample in uncached):
        _store_json(cache, key, readable)
    return {sample_id: ValueRange(*values) for sample_id, values in readable.items() if values}, errors


def _prepare_masks(dataset: Dataset, cache: Cache) -> None:
    """Hash and validate the mask files, and set `dataset.has_unrotated_masks`."""
    paths = {sample: sample.mask_path for sample in dataset.samples if sample.mask_path}
    hashes, errors = _hash_files(paths, "mask", cache)
    require(not errors, next(iter(errors.values()), ""))
    for sample, file_hash in hashes.items():
        sample.mask_file_hash = file_hash
    key = compute_hash("valid masks", list(hashes.values()), list(map(dataset.get_content_hash, paths)))
    if (is_unrotated := _load_json(cache, key)) is None:
        is_unrotated = bool(paths) and validate_masks(dataset, list(paths))
        _store_json(cache, key, is_unrotated)
    dataset.has_unrotated_masks = is_unrotated


def _hash_files(paths: dict[Sample, Path], subject: str, cache: Cache) -> tuple[dict[Sample, str], dict[str, str]]:
    """Return the hash of each sample's file in `paths`, and the error of each unreadable `subject` by id.

    The files are reread only after a size or a timestamp has changed. No program can reset a file's ctime, so every
    edit is detected.
    """
    errors: dict[str, str] = {}

    def try_read[R](read: Callable[[Sample], R], sample: Sample) -> R | None:
        try:
            return read(sample)
        except OSError as error:
            errors[sample.id] = f"Cannot read the {subject} {paths[sample]}: {error.strerror}"  # stored as a `reason`
            return None

    get_status = partial(try_read, lambda sample: _get_file_status(paths[sample]))
    statuses = {sample: status for sample in paths if (status := get_status(sample))}
    key = compute_hash("file hashes", str(Path.cwd()), list(statuses.values()))
    if not (hashes := _load_json(cache, key)):
        is_cacheable = all(status.ctime < time.time() - MIN_FILE_AGE_SECONDS for status in statuses.values())
        hash_file = partial(try_read, lambda sample: compute_file_hash(paths[sample]))
        hashes = _map_in_threads("Reading images", hash_file, list(statuses))
        if hashes and all(hashes) and is_cacheable:
            _store_json(cache, key, hashes)
    return {sample: file_hash or "" for sample, file_hash in zip(statuses, hashes, strict=True)}, errors


def _load_json(cache: Cache, key: str) -> Any:
    entry = cache.get("tables", key)
    return json.loads(entry["json"].tobytes()) if entry else None


def _store_json(cache: Cache, key: str, value: object) -> None:
    cache.put("tables", key, {"json": np.frombuffer(json.dumps(value).encode(), np.uint8)})


class _FileStatus(NamedTuple):
    """The file system metadata that changes when a file does."""

    path: str
    inode: int
    size: int
    mtime: float
    ctime: float


def _get_file_status(path: Path) -> _FileStatus:
    status = path.stat()
    return _FileStatus(str(path), status.st_ino, status.st_size, status.st_mtime, status.st_ctime)


def _map_in_threads[R](description: str, function: Callable[[Sample], R], samples: Sequence[Sample]) -> list[R]:
    """Apply `function` to each sample. Each task is a batch, since most calls take well under a millisecond."""
    batch_size = min(MAX_FILE_BATCH_SIZE, len(samples) // TARGET_BATCH_COUNT + 1)
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        results = chain.from_iterable(pool.map(lambda batch: list(map(function, batch)), batched(samples, batch_size)))
        return list(track_progress(description, results, len(samples)))


def _validate_image(dataset: Dataset, sample: Sample) -> ValueRange | str | None:
    """Return the result of `dataset.get_value_range`, or an error message if the image is unreadable."""
    try:
        return dataset.get_value_range(sample)
    except UnstableImageError:
        raise
    except UserError as error:
        return str(error)
    except MemoryError:
        return f"There is not enough memory to read {sample.path or sample.id}. The next run will try it again."


def _set_intensity_ranges(dataset: Dataset, value_ranges: dict[Sample, ValueRange]) -> None:
    """Choose and log the intensity ranges of the high-bit-depth images, and include them in their content hashes."""
    dataset.levels = choose_intensity_ranges(
        list(value_ranges.values()), black=dataset.black_level, white=dataset.white_level
    )
    groups = defaultdict(list)
    for sample, value_range in value_ranges.items():
        sample.levels = dataset.levels[value_range.number_format]
        sample.digest = hash_with_intensity_range(dataset.get_content_hash(sample), value_range, sample.levels)
        groups[sample.levels].append(value_range)
    for levels, group in groups.items():
        subject = f"{len(group):,} images have" if len(group) > 1 else "One image has"
        log_message(describe_intensity_range(group, levels, subject))
