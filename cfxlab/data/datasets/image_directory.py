"""Load the user's images from one directory per class, with or without split directories, or from a label file."""

import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path

from cfxlab.data.base import Dataset, Sample
from cfxlab.data.images.io import is_image_file
from cfxlab.data.keypoints.assignment import attach_keypoints
from cfxlab.data.labels.encoding import apply_class_names
from cfxlab.data.labels.label_file import read_label_file
from cfxlab.data.labels.metadata import METADATA_FILES, annotate_from_metadata, read_metadata_files
from cfxlab.data.mask_files import attach_masks, exclude_mask_files, resolve_mask_directory
from cfxlab.data.paths import iterate_files
from cfxlab.data.settings import FolderSettings
from cfxlab.data.splits import SPLITS, assign_split_roles
from cfxlab.errors import require

CSV_KEYS = ("image_folder", "image_column", "label_column", "split_column", "label_separator")


def load_image_directory(
    root: str | Path,
    keypoints: str | Path | None = FolderSettings.keypoints,
    groups: Mapping[str, Sequence[str]] | None = FolderSettings.groups,
    keypoint_frame: str | None = FolderSettings.keypoint_frame,
    test_share: float = FolderSettings.test_share,
    *,
    keypoint_units: str | None = FolderSettings.keypoint_units,
    white_level: float | None = FolderSettings.white_level,
    black_level: float | None = FolderSettings.black_level,
    keypoint_likelihood: float = FolderSettings.keypoint_likelihood,
    classes: Sequence[str] | None = FolderSettings.classes,
    image_folder: str | Path | None = FolderSettings.image_folder,
    image_column: str | int | None = FolderSettings.image_column,
    label_column: str | int | Sequence[str] | None = FolderSettings.label_column,
    split_column: str | int | None = FolderSettings.split_column,
    label_separator: str | None = FolderSettings.label_separator,
    fit_tolerance: float = FolderSettings.fit_tolerance,
    masks: str | Path | None = FolderSettings.masks,
    group_column: str | int | None = FolderSettings.group_column,
    attribute_columns: str | Sequence[str | int] | None = FolderSettings.attribute_columns,
) -> Dataset:
    """Load the images below the directory `root`, or those that the label file `root` lists.

    `FolderSettings` describes the arguments.
    """
    settings = FolderSettings(**locals())  # the arguments are exactly its fields
    path = Path(str(root)).expanduser()
    if masks is not None and path.exists():
        settings.masks = str(resolve_mask_directory(masks, path if path.is_dir() else path.parent))
    if path.is_file():
        return apply_settings(read_label_file(path, settings), settings)
    require(
        path.is_dir(),
        f"There is no {'file' if path.suffix else 'directory'} at {path}. "
        "Set dataset.root to the directory that contains your images, or to a CSV file that lists them.",
    )
    files = sorted(iterate_files(path), key=Path.as_posix)
    images = [file.relative_to(path) for file in files if is_image_file(file)]
    if settings.masks:
        images = exclude_mask_files(path, images, Path(settings.masks))
    require(images, f"{path} contains no images (JPEG, PNG, WebP, TIFF, BMP, GIF, PPM or AVIF).")
    metadata_files = [file for file in files if file.name in METADATA_FILES]
    if metadata_files and (dataset := read_metadata_files(path, metadata_files, images, settings)):
        return apply_settings(dataset, settings)
    for key in CSV_KEYS:
        value = getattr(settings, key)
        require(value is None, f"dataset.{key}={value} is for a CSV file, but dataset.root={path} is a directory.")
    dataset = _read_directory(path, images)
    annotate_from_metadata(dataset, path, metadata_files, settings)
    return apply_settings(apply_class_names(dataset, classes), settings)


def apply_settings(dataset: Dataset, settings: FolderSettings) -> Dataset:
    """Set the test fraction, fit tolerance, levels, keypoints and masks of `dataset` from `settings`, and return it."""
    dataset.test_share = settings.test_share
    dataset.fit_tolerance = settings.fit_tolerance
    dataset.white_level = settings.white_level
    dataset.black_level = settings.black_level
    attach_keypoints(dataset, settings)
    if settings.masks is not None:
        attach_masks(dataset, resolve_mask_directory(settings.masks))
    return dataset


def _read_directory(root: Path, paths: Sequence[Path]) -> Dataset:
    subdirectories = {path.parts[0] for path in paths if len(path.parts) > 1}
    roles = assign_split_roles(SPLITS[name.casefold()] for name in subdirectories if name.casefold() in SPLITS)
    non_splits = sorted(name for name in subdirectories if name.casefold() not in SPLITS)
    # Among other directories, a single one that is named like a split and holds only images is a class.
    has_nested_split = any(len(path.parts) > 2 and path.parts[0].casefold() in SPLITS for path in paths)
    has_splits = has_nested_split or len(roles) > 1 or not non_splits
    require(
        not (has_splits and non_splits),
        f"{root} mixes split directories with {non_splits[:3]}. Move those out, or into a split.",
    )
    class_depth = int(has_splits)

    def get_class_name(path: Path) -> str | None:
        return unicodedata.normalize("NFC", path.parts[class_depth]) if len(path.parts) > class_depth + 1 else None

    def get_split(path: Path) -> str | None:
        return roles[SPLITS[path.parts[0].casefold()]] if has_splits and len(path.parts) > 1 else None

    # Lexicographic order is that of torchvision's ImageFolder, which most users' checkpoints were trained with.
    classes = sorted({name for path in paths if (name := get_class_name(path))})
    class_indices = {name: index for index, name in enumerate(classes)}
    samples = [
        Sample(path.as_posix(), class_indices.get(get_class_name(path) or ""), get_split(path), root / path)
        for path in paths
    ]
    return Dataset(classes, samples)
