"""Match a keypoint file to a dataset's images, and convert its points to their upright pixels."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cfxlab.data.base import Dataset, Parts, Sample
from cfxlab.data.images.io import read_size_and_orientation
from cfxlab.data.images.orientation import get_upright_size, orient_points
from cfxlab.data.keypoints import deeplabcut, yolo
from cfxlab.data.keypoints.annotations import read_annotations
from cfxlab.data.keypoints.base import MAX_FRACTION_COORDINATE, Annotations
from cfxlab.data.paths import PathIndex, iterate_files
from cfxlab.data.settings import FolderSettings
from cfxlab.errors import UserError, require, require_number
from cfxlab.utils.console import log_message

UNITS = ("pixels", "shares", "percent")
MAX_PERCENT_COORDINATE = 105  # a point may lie slightly beyond the image's edge
MIN_POINT_COUNT = 6  # fewer points can lie in one corner, or outside the image, by chance
# The fraction of points that may lie outside their images: in general, and when they may also be percentages.
MAX_OUTSIDE_FRACTION = 0.5
MAX_OUTSIDE_FRACTION_IF_AMBIGUOUS = 0.25


@dataclass
class _ImageKeypoints:
    """A file's points for one image, and the coordinate frames that they may be in. Sizes are width and height."""

    sample: Sample
    points: np.ndarray  # [k, 2] as written; NaN where hidden
    annotated_size: tuple[float, float] | None  # as the keypoint file states it
    stored_size: tuple[int, int]  # before the EXIF orientation is applied
    orientation: int

    @property
    def upright_size(self) -> tuple[int, int]:
        """The size after the EXIF orientation is applied."""
        return get_upright_size(self.stored_size, self.orientation)

    def to_upright_pixels(self, units: str, frame: str | None) -> np.ndarray:
        """Return [k, 2] in the upright image's pixels. If `frame` is None, infer a 90° rotation from the sizes."""
        points = self.points
        if frame is None and self.annotated_size and self.upright_size != self.stored_size:
            is_annotated_landscape = self.annotated_size[0] > self.annotated_size[1]
            is_stored_landscape = self.stored_size[0] > self.stored_size[1]
            frame = "stored" if is_annotated_landscape == is_stored_landscape else "upright"
        fits_only_stored = (
            units == "pixels" and (points > self.upright_size).any() and not (points > self.stored_size).any()
        )
        require(
            frame or not fits_only_stored,
            f"The keypoints of {self.sample.id} fit it only before its EXIF rotation. "
            "Set dataset.keypoint_frame=stored or upright.",
        )
        # The coordinates of the bottom right corner. In pixels, they differ if the image was resized after annotation.
        if extent := {"pixels": self.annotated_size, "shares": (1, 1), "percent": (100, 100)}[units]:
            points = points * np.divide(self.stored_size if frame == "stored" else self.upright_size, extent)
        return orient_points(points, self.stored_size, self.orientation) if frame == "stored" else points


def read_keypoints(path: Path, min_likelihood: float = FolderSettings.keypoint_likelihood) -> Annotations:
    """Read a keypoint file or directory in any supported format. Predictions below `min_likelihood` are hidden."""
    suffix = path.suffix.lower()
    if suffix in (".h5", ".hdf5", ".hdf"):
        csv_path = path.with_suffix(".csv")
        hint = f"Set dataset.keypoints={csv_path}" if csv_path.is_file() else f"Save it as {csv_path.name} and use that"
        raise UserError(f"{path} is not read, since HDF5 tables contain pickles, which can run code. {hint}.")
    if suffix in yolo.YAML_SUFFIXES:
        return yolo.read_yaml(path, min_likelihood)
    if path.is_dir():
        files = list(iterate_files(path))
        if tables := deeplabcut.select_tables(files):
            return deeplabcut.read_tables(tables, min_likelihood).validate(path)
        hdf5_path = next((file for file in files if file.suffix.lower() == ".h5"), None)
        if hdf5_path and not any(file.suffix.lower() == ".txt" for file in files):
            return read_keypoints(hdf5_path)
        return yolo.read_directory(path, files, min_likelihood)
    if suffix != ".json" and deeplabcut.is_table(path):
        return deeplabcut.read_tables([path], min_likelihood).validate(path)
    return read_annotations(path)


def attach_keypoints(dataset: Dataset, settings: FolderSettings) -> None:
    """Set the parts of `dataset` and its samples' keypoints from `settings.keypoints`, unless that is None."""
    if not settings.keypoints:
        return
    path = Path(settings.keypoints).expanduser()
    frame = settings.keypoint_frame
    units = settings.keypoint_units
    require(frame in (None, "upright", "stored"), f"dataset.keypoint_frame must be upright or stored, not {frame!r}.")
    require(units in (None, *UNITS), f"dataset.keypoint_units must be pixels, shares or percent, not {units!r}.")
    require_number("dataset.keypoint_likelihood", settings.keypoint_likelihood, 0, 1)
    annotations = read_keypoints(path, settings.keypoint_likelihood)
    samples = dataset.samples
    parts = sorted(annotations.parts)
    for sample in samples:
        sample.keypoints = np.full((len(parts), 2), np.nan)

    matched = _match_images(path, annotations, samples)
    unmatched = [name for name in annotations.points if name not in matched]
    require(matched, f"{path} names no image under dataset.root, such as {unmatched[:1]}.")
    images = []
    for name, sample in matched.items():
        if geometry := _read_geometry(dataset, sample):
            points = np.array([annotations.points[name].get(part, (np.nan, np.nan)) for part in parts])
            images.append(_ImageKeypoints(sample, points, annotations.sizes.get(name), *geometry))
    if not units and annotations.units in (None, "pixels"):
        units = _infer_units(path, images, frame, only_pixels=annotations.units == "pixels")
    units = units or annotations.units
    assert units is not None
    for image in images:
        points = image.to_upright_pixels(units, frame)
        # One image may appear under two spellings, each with some of its keypoints.
        image.sample.keypoints = np.where(np.isnan(points), np.asarray(image.sample.keypoints), points)

    if unmatched:
        log_message(f"{path} names {len(unmatched)} images that are not under dataset.root, such as {unmatched[0]!r}.")
    if unannotated_count := sum(np.isnan(np.asarray(sample.keypoints)).all() for sample in samples):
        log_message(
            f"{unannotated_count} of {len(samples)} images have no keypoint in {path}. Their edits count as on no part."
        )
    dataset.parts = Parts.named([annotations.parts[part] for part in parts], settings.groups)


def _match_images(path: Path, annotations: Annotations, samples: list[Sample]) -> dict[str, Sample]:
    """Return the sample for each image name in `annotations` that matches one."""
    path_index = PathIndex([sample.id for sample in samples])
    matched: dict[str, Sample] = {}
    first_names: dict[int, str] = {}  # by sample index
    for name in annotations.points:
        matches = path_index.find(name) or (path_index.find_moved(name) if annotations.has_project_paths else [])
        require(len(matches) < 2, f"{path}: {name!r} matches {len(matches)} images. Give its path from dataset.root.")
        if matches:
            matched[name] = samples[matches[0]]
            first_name = first_names.setdefault(matches[0], name)
            require(
                first_name == name or not annotations.has_project_paths,
                f"{path}: both {first_name!r} and {name!r} match the image {matched[name].id}. "
                "Keep each image in a directory with the name that it has in that file.",
            )
    return matched


def _infer_units(path: Path, images: list[_ImageKeypoints], frame: str | None, *, only_pixels: bool) -> str:
    """Infer the units from all the coordinates in a file. Raise `UserError` if they are ambiguous."""
    all_points = np.concatenate([np.empty((0, 2)), *(image.points for image in images)])
    # Some tools write (0, 0) or (-1, -1) for a missing point, which is no evidence of the units.
    is_placeholder = (all_points[:, 0] == all_points[:, 1]) & (all_points[:, 0] <= 0)
    is_informative = np.isfinite(all_points).all(1) & ~is_placeholder
    if not is_informative.any():
        return "pixels"
    points = all_points[is_informative]
    maximum = points.max()
    has_enough_points = len(points) >= MIN_POINT_COUNT
    units = "shares" if not only_pixels and maximum <= MAX_FRACTION_COORDINATE and (points % 1).any() else "pixels"
    fractions = np.concatenate([image.to_upright_pixels(units, frame) / image.upright_size for image in images])
    outside_fraction = ((fractions < 0) | (fractions > 1))[is_informative].any(1).mean()
    may_be_percent = not only_pixels and units == "pixels" and maximum <= MAX_PERCENT_COORDINATE
    max_outside_fraction = MAX_OUTSIDE_FRACTION_IF_AMBIGUOUS if may_be_percent else MAX_OUTSIDE_FRACTION
    hint = "Set dataset.keypoint_units=pixels, shares or percent."
    require(
        not has_enough_points or outside_fraction <= max_outside_fraction,
        f"Read as {units}, {outside_fraction:.0%} of the keypoints in {path} lie outside their images. They may be in "
        f"other units, or annotated on copies of another size. {hint}",
    )
    if units == "shares":
        log_message(
            f"No keypoint in {path} is above {maximum:g}, so they are read as fractions "
            "(dataset.keypoint_units=shares)."
        )
    elif may_be_percent:
        # Real keypoints extend past the center of some image. These are ambiguous if they do so only as percentages.
        max_fraction = (points / np.concatenate([_broadcast_size(image) for image in images])[is_informative]).max()
        require(
            not (has_enough_points and max_fraction < 0.5 <= maximum / 100),
            f"No keypoint in {path} is above {maximum:g}. They are either percent of each image's width and height, "
            f"or pixels that all lie in its top left quarter. {hint}",
        )
        if outside_fraction or any(_broadcast_size(image).max() > MAX_PERCENT_COORDINATE for image in images):
            log_message(
                f"The keypoints in {path} are read as pixels. If they are percent, set dataset.keypoint_units=percent."
            )
    return units


def _broadcast_size(image: _ImageKeypoints) -> np.ndarray:
    """Return [k, 2]: for each point, the size at which the image was annotated."""
    return np.broadcast_to(image.annotated_size or image.upright_size, image.points.shape)


def _read_geometry(dataset: Dataset, sample: Sample) -> tuple[tuple[int, int], int] | None:
    """Return the stored size and the EXIF orientation, or None for a corrupt image, which `prepare_dataset` reports."""
    try:
        return read_size_and_orientation(sample.path) if sample.path else (dataset.get_image_size(sample), 1)
    except UserError:
        return None
