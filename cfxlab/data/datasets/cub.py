"""CUB-200-2011 (Wah, Branson, Welinder, Perona and Belongie) in its official layout."""

import shutil
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cfxlab.data.base import Dataset, Parts, Sample
from cfxlab.data.mask_files import attach_masks, resolve_mask_directory
from cfxlab.data.settings import CubSettings
from cfxlab.errors import UserError, require, summarize_error
from cfxlab.utils.cache import Cache
from cfxlab.utils.files import fetch_file, read_text

URL = "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz"
CHECKSUM = "md5:97eceeb196236b17998738112f37df78"

KEYPOINTS = (
    "back", "beak", "belly", "breast", "crown", "forehead", "left eye", "left leg", "left wing", "nape",
    "right eye", "right leg", "right wing", "tail", "throat",
)  # fmt: skip
BIRD_PARTS = Parts.named(KEYPOINTS, {"head": ["beak", "crown", "forehead", "eye", "nape", "throat"]})


def load_cub(
    root: str | Path | None = CubSettings.root,
    cache: Cache | None = None,
    url: str = URL,
    checksum: str = CHECKSUM,
    *,
    masks: str | Path | None = CubSettings.masks,
) -> Dataset:
    """Load CUB with its official split and keypoints.

    Args:
        root: The directory that contains images.txt. None downloads the dataset.
        cache: The cache to download into.
        url: The URL of the archive.
        checksum: The archive's checksum, as `algorithm:hex`.
        masks: A directory of object masks. None uses `segmentations`, if it exists, for the metrics alone.
    """
    if root:
        return _read_directory(Path(root).expanduser(), masks)
    cache = cache or Cache()
    reservation = cache.reserve()  # images are read throughout a run, so the download must survive `cache clear`
    dataset = _read_directory(_download_and_extract(cache, url, checksum), masks)
    dataset.reservation = reservation
    return dataset


def _read_directory(root: Path, masks: str | Path | None) -> Dataset:
    if (root / "CUB_200_2011").is_dir():
        root /= "CUB_200_2011"
    require(
        (root / "images.txt").is_file(), f"dataset.root must be the directory that holds images.txt; {root} does not."
    )

    classes = dict(sorted(_read_rows(root / "classes.txt", int, str)))
    class_indices = {class_id: index for index, class_id in enumerate(classes)}
    names = dict(_read_rows(root / "images.txt", int, str))
    labels = dict(_read_rows(root / "image_class_labels.txt", int, lambda class_id: class_indices[int(class_id)]))
    splits = dict(_read_rows(root / "train_test_split.txt", int, {"0": "test", "1": "train"}.__getitem__))
    for table, file_name in ((labels, "image_class_labels.txt"), (splits, "train_test_split.txt")):
        missing = names.keys() - table.keys()
        require(not missing, f"{root / file_name} has no row for image {min(missing, default=0)}.")

    keypoints = {image_id: np.full((len(KEYPOINTS), 2), np.nan) for image_id in names}
    part_indices = {str(index + 1): index for index in range(len(KEYPOINTS))}
    rows = _read_rows(root / "parts" / "part_locs.txt", int, part_indices.__getitem__, float, float, float)
    for image_id, part_index, x, y, visible in rows:
        if visible and image_id in keypoints:
            keypoints[image_id][part_index] = x, y
    samples = [
        Sample(name, labels[image_id], splits[image_id], root / "images" / name, keypoints[image_id])
        for image_id, name in sorted(names.items())
    ]
    dataset = Dataset(list(classes.values()), samples, BIRD_PARTS, fit_tolerance=0)  # the papers train on every image
    if masks is not None:
        attach_masks(dataset, resolve_mask_directory(masks, root))
    elif (root / "segmentations").is_dir():
        for sample in samples:
            path = (root / "segmentations" / sample.id).with_suffix(".png")
            sample.mask_path = path if path.is_file() else None
    return dataset


def _read_rows(path: Path, *parsers: Callable[[str], Any]) -> Iterator[tuple]:
    """Yield the rows of one of CUB's text files, with one parser per column. The last column may contain spaces."""
    text = read_text(path)
    require(text.strip(), f"{path} is empty. Copy it again from the CUB archive.")
    for line_number, line in enumerate(text.splitlines(), 1):
        if cells := line.strip().split(maxsplit=len(parsers) - 1):
            try:
                yield tuple(parse(cell) for parse, cell in zip(parsers, cells, strict=True))
            except (ValueError, KeyError) as error:
                raise UserError(f"{path}, line {line_number}: {line[:80]!r} is not a row of this CUB file.") from error


def _download_and_extract(cache: Cache, url: str, checksum: str) -> Path:
    """Return the directory of the extracted archive, which is created atomically."""
    directory = cache.get_directory("downloads") / "cub"
    with cache.lock("cub"):
        if not directory.is_dir():
            archive = fetch_file(url, directory.parent, checksum)
            partial_directory = directory.with_suffix(".partial")
            shutil.rmtree(partial_directory, ignore_errors=True)
            _extract_archive(archive, partial_directory)
            partial_directory.rename(directory)
            archive.unlink()
    return directory


def _extract_archive(archive: Path, directory: Path) -> None:
    """Extract the regular files of `archive` into `directory`. Reject links, devices and paths that escape it."""

    def filter_member(member: tarfile.TarInfo, destination: str) -> tarfile.TarInfo | None:
        if member.isdir():
            return None
        if not (member.isfile() and directory.resolve() in (directory / member.name).resolve().parents):
            raise UserError(f"{archive} is not CUB: {member.name!r} is not a regular file inside the archive.")
        return tarfile.data_filter(member, destination)

    try:
        with tarfile.open(archive) as tar:
            tar.extractall(directory, filter=filter_member)
    except (tarfile.TarError, EOFError) as error:
        raise UserError(f"Cannot extract {archive} ({summarize_error(error)}). Delete it and run again.") from error
