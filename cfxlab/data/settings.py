"""The `dataset.` config keys of each built-in dataset. The loaders take their defaults from here."""

from dataclasses import dataclass
from typing import Any


@dataclass
class BirdsSettings:
    """The drawn birds."""

    train: int = 150  # the number of training images per species
    test: int = 25  # the number of test images per species
    seed: int = 0  # the seed of every bird's pose and background


@dataclass
class MarkedBirdsSettings(BirdsSettings):
    """Three species of the drawn birds, one of them with a stamp."""

    test: int = 50
    share: float = 1.0  # the fraction of that species' images that have the stamp


@dataclass
class FolderSettings:
    """The user's own images, in one directory per class or listed in a label file."""

    root: str = "???"  # the directory that contains the class or split directories, or a CSV, Parquet or JSONL file
    keypoints: str | None = None  # a COCO, CSV or DeepLabCut file, a YOLO dataset's YAML file, or a directory of them
    groups: dict[str, list[str]] | None = None  # the parts that `loss.simplify` merges, such as `{head: [beak, eye]}`
    # The coordinate frame of keypoints in images with an EXIF orientation, `upright` or `stored`; None infers it.
    keypoint_frame: str | None = None
    test_share: float = 0.25  # the fraction of each class held out when there are no train and test directories
    # The units of the keypoints: `pixels`, `shares` (fractions from 0 to 1) or `percent`; None infers them.
    keypoint_units: str | None = None
    # The value of white in high-bit-depth images, such as 4095; None infers it.
    white_level: float | None = None
    # The value of black in high-bit-depth images; None means 0, unless they have negative values.
    black_level: float | None = None
    # The likelihood below which a predicted keypoint counts as hidden, as in DeepLabCut.
    keypoint_likelihood: float = 0.6
    classes: list[str] | None = None  # the class names in the model's order; None takes them from the data
    image_folder: str | None = None  # the base directory of a CSV file's paths; None means the file's own directory
    # A CSV file's column of paths, as a heading or a 1-based index; None infers it.
    image_column: str | None = None
    label_column: Any = None  # its column of labels, given in the same way, or a list of columns of 0 and 1, or `none`
    split_column: str | None = None  # its column of splits, given in the same way, or `none`
    # The separator of multiple labels in one cell: `space`, `comma`, any text, or `none`.
    label_separator: str | None = None
    fit_tolerance: float = 0.01  # the accuracy that fitting a last layer on a subset may lose; 0 uses every image
    masks: str | None = None  # a directory of object masks, as PNG files at the images' relative paths
    # A label file's column of patients, videos or the like. A group is one unit in every split and interval.
    group_column: str | None = None
    attribute_columns: Any = None  # a list of its columns, such as `[hospital, sex]`, by which accuracy is broken down


@dataclass
class CubSettings:
    """The birds of CUB-200-2011, with their keypoints."""

    root: str | None = None  # the directory that contains images.txt; None downloads it into the cache
    # A directory of object masks, such as `segmentations`. Without it, CUB's own masks serve only the metrics.
    masks: str | None = None


@dataclass
class MnistSettings:
    """The handwritten digits of MNIST."""

    root: str | None = None  # the directory that contains MNIST/; None downloads it into the cache
