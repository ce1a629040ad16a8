"""Read YOLO pose labels: one text file per image, and one line `class cx cy w h x1 y1 [v1] ...` per instance."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from cfxlab.data.keypoints.base import MAX_FRACTION_COORDINATE, MAX_PARTS, Annotations
from cfxlab.data.paths import iterate_files
from cfxlab.errors import UserError, require, summarize_error
from cfxlab.utils.files import read_text

YAML_SUFFIXES = (".yaml", ".yml")
KEYPOINT_OFFSET = 5  # the values before the keypoints: the class, and the box's center and size
FLAG_VALUES = (0, 1, 2)
NON_LABEL_STEMS = ("classes", "labels", "train", "val", "valid", "test", "readme", "license")  # other .txt files
MAX_TRAILING_COUNT = 2  # a saved prediction may end in its box's confidence, its track id, or both
# To infer the number of values per keypoint:
MAX_CENTER_OFFSET = 0.55  # how far a point may lie from its box's center, as a fraction of the box's size
MIN_INSIDE_FRACTION = 0.95  # the fraction of the points that must lie that close
MIN_INSIDE_CONFIDENCE = 0.5  # a less confident point may lie anywhere


@dataclass
class _Instance:
    """One line of a label file."""

    location: str
    values: np.ndarray

    @property
    def area(self) -> float:
        """The area of its box."""
        return self.values[3] * self.values[4]

    def get_keypoints(self, keypoint_count: int, dimensions: int) -> np.ndarray:
        """Return [keypoint_count, dimensions]. The box's confidence and track id are dropped."""
        value_count = len(self.values) - KEYPOINT_OFFSET
        expected_count = keypoint_count * dimensions
        suffix = self.values[None, KEYPOINT_OFFSET + expected_count :]
        require(
            value_count >= expected_count and _is_prediction_suffix(suffix),
            f"{self.location}: {value_count} values after the box do not fit {keypoint_count} keypoints of "
            f"{dimensions} values.",
        )
        return _slice_keypoints(self.values[None], (keypoint_count, dimensions))[0]


def read_yaml(path: Path, min_likelihood: float) -> Annotations:
    """Read the keypoints of the dataset that the YAML file `path` describes. Its `download` script is never run."""
    config = _load_config(path)
    require(
        "kpt_shape" in config,
        f"{path} has no kpt_shape, so it is not a YOLO pose dataset. For DeepLabCut, give the project's directory.",
    )
    # The key `path` often refers to the machine that trained the model, so the YAML file's directory is also tried.
    config_root = _to_text(config.get("path"))
    for root in (path.parent / config_root, path.parent / Path(config_root).name, path.parent):
        if directories := _find_label_directories(root, config):
            files = dict.fromkeys(file for directory in directories for file in iterate_files(directory))
            return _read_labels(path, root, list(files), config, min_likelihood)
    raise UserError(f"There is no labels directory where {path} points. Set dataset.keypoints to that directory.")


def read_directory(directory: Path, files: Sequence[Path], min_likelihood: float) -> Annotations:
    """Read the keypoints in a directory of labels.

    Args:
        directory: The directory. A YAML file in it, or up to two levels above it, names the keypoints.
        files: All the files below it.
        min_likelihood: The confidence below which a predicted keypoint is hidden.
    """
    for parent in (directory, *list(directory.resolve().parents)[:2]):
        paths = [file for suffix in YAML_SUFFIXES for file in sorted(parent.glob(f"[!.]*{suffix}")) if file.is_file()]
        if configs := [_load_config(file) for file in paths if b"kpt_shape" in file.read_bytes()]:
            require(
                all(config.get(key) == configs[0].get(key) for config in configs for key in ("kpt_shape", "kpt_names")),
                f"The YAML files in {parent} name different keypoints. Set dataset.keypoints to one of them.",
            )
            return _read_labels(directory, directory, files, configs[0], min_likelihood)
    return _read_labels(directory, directory, files, {}, min_likelihood)


def _load_config(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        config = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not plain YAML: {summarize_error(error)}") from error
    return config if isinstance(config, dict) else {}


def _to_text(value: object) -> str:
    return str(value).replace("\\", "/") if isinstance(value, str | int) else ""


def _find_label_directories(root: Path, config: dict[str, Any]) -> list[Path]:
    """Return each split's label directory: its image directory, with the last `images` replaced by `labels`."""
    directories = []
    for entries in (config.get(split) for split in ("train", "val", "test")):
        for entry in filter(None, map(_to_text, entries if isinstance(entries, list) else [entries])):
            label_path = "labels".join(entry.rsplit("images", 1))
            # Roboflow writes ../train/images for a directory that is next to the YAML file.
            candidates = (root / label_path.removeprefix("../"), root / label_path, root / "labels")
            directories += list(filter(os.path.isdir, candidates))[:1]  # unlike Path.is_dir, it accepts any name
    return directories or list(filter(os.path.isdir, [root / "labels"]))


def _read_labels(
    source: Path, root: Path, files: Sequence[Path], config: dict[str, Any], min_likelihood: float
) -> Annotations:
    label_files = [file for file in files if file.suffix.lower() == ".txt" and not _is_non_label_file(file)]
    require(label_files, f"{source} contains neither DeepLabCut's CSV files nor YOLO's .txt files.")
    instances_by_file = {file: _read_instances(file) for file in label_files}
    all_instances = [instance for instances in instances_by_file.values() for instance in instances]
    require(all_instances, f"{source} contains no keypoint. YOLO labels with only boxes have none.")
    shape = _get_keypoint_shape(source, config, all_instances)
    keypoint_count, dimensions = shape
    keypoints = np.stack([instance.get_keypoints(*shape) for instance in all_instances])  # [instances, *shape]
    if dimensions == 2:
        min_flag = None
    elif np.isin(keypoints[..., 2], FLAG_VALUES).all():  # as in COCO, 1 means hidden unless the files have no 2
        min_flag = max(keypoints[..., 2].max(), 1)
    else:
        min_flag = min_likelihood
    is_normalized = np.median(keypoints[..., :2].max((1, 2))) <= MAX_FRACTION_COORDINATE
    annotations = Annotations(units="shares" if is_normalized else None, has_project_paths=True)
    for file, instances in instances_by_file.items():
        if labeled := [instance for instance in instances if instance.get_keypoints(*shape)[:, :2].max() > 0]:
            largest = max(labeled, key=lambda instance: instance.area)
            names = _get_keypoint_names(source, config, int(largest.values[0]), keypoint_count)
            relative_path = file.relative_to(root) if file.is_relative_to(root) else file
            directories = ["images" if name == "labels" else name for name in relative_path.parts[:-1]]
            image = "/".join([*directories, file.stem])
            for name, (x, y, *flag) in zip(names, largest.get_keypoints(*shape).tolist(), strict=True):
                is_visible = min(x, y) >= 0 and (x, y) != (0, 0) and (min_flag is None or flag[0] >= min_flag)
                annotations.add_keypoint(largest.location, image, name, x, y, is_visible)
    return annotations.validate(source)


def _is_non_label_file(file: Path) -> bool:
    return file.stem.casefold() in NON_LABEL_STEMS or file.name.casefold().startswith("readme.")


def _read_instances(file: Path) -> list[_Instance]:
    """Read the instances in `file` that have keypoints."""
    instances = []
    for line_number, line in enumerate(read_text(file).splitlines(), 1):
        location = f"{file}, line {line_number}"
        try:
            values = np.array(line.replace(",", ".").split(), float)
        except ValueError as error:
            raise UserError(f"{location} is not a YOLO label, which is space-separated numbers.") from error
        has_box = len(values) >= KEYPOINT_OFFSET and np.isfinite(values[:KEYPOINT_OFFSET]).all()
        require(has_box or not len(values), f"{location} does not start with a class and a box.")
        if len(values) > KEYPOINT_OFFSET + 1:
            instances.append(_Instance(location, np.nan_to_num(values, nan=-1)))
    return instances


def _get_keypoint_shape(source: Path, config: dict[str, Any], instances: list[_Instance]) -> tuple[int, int]:
    """Return the number of keypoints and of values per keypoint, from `kpt_shape` or else inferred from the values."""
    if "kpt_shape" in config:
        shape = config["kpt_shape"]
        is_integer_pair = isinstance(shape, list) and len(shape) == 2 and all(isinstance(size, int) for size in shape)
        require(
            is_integer_pair and 0 < shape[0] <= MAX_PARTS and shape[1] in (2, 3),
            f"{source}: kpt_shape must be [keypoints, 2] or [keypoints, 3], with at most {MAX_PARTS} keypoints.",
        )
        return shape[0], shape[1]
    value_count = len(instances[0].values) - KEYPOINT_OFFSET
    for instance in instances:
        require(
            len(instance.values) - KEYPOINT_OFFSET == value_count,
            f"{instance.location} has a different number of values than {instances[0].location}.",
        )
    values = np.stack([instance.values for instance in instances])
    readings = {
        (keypoint_count, dimensions): _slice_keypoints(values, (keypoint_count, dimensions))
        for dimensions in (2, 3)
        for keypoint_count in range(1, value_count // dimensions + 1)
        if _is_prediction_suffix(values[:, KEYPOINT_OFFSET + keypoint_count * dimensions :])
    }
    flagged = [shape for shape in readings if shape[1] == 3 and np.isin(readings[shape][..., 2], FLAG_VALUES).all()]
    candidates = flagged or [shape for shape in readings if _are_inside_boxes(values, readings[shape])]
    require(
        len(candidates) == 1,
        f"The labels in {source} may have 2 or 3 values per keypoint. Set dataset.keypoints to the dataset's YAML "
        "file, or put one in that directory, with a line such as kpt_shape: [17, 3].",
    )
    return candidates[0]


def _is_prediction_suffix(values: np.ndarray) -> bool:
    """Return whether the last `values` [lines, n] of some lines are nothing, a confidence, a track id, or both."""
    if not 0 < values.shape[1] <= MAX_TRAILING_COUNT:
        return not values.size
    is_confidence = ((values[:, 0] > 0) & (values[:, 0] <= 1)).all()
    is_track_id = ((values[:, -1] >= 1) & (values[:, -1] % 1 == 0)).all()
    return bool(is_confidence or is_track_id if values.shape[1] == 1 else is_confidence and is_track_id)


def _slice_keypoints(values: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    return values[:, KEYPOINT_OFFSET : KEYPOINT_OFFSET + shape[0] * shape[1]].reshape(-1, *shape)


def _are_inside_boxes(values: np.ndarray, keypoints: np.ndarray) -> bool:
    """Return whether nearly all visible `keypoints` [lines, k, 2 or 3] lie in or near the boxes of their lines."""
    points = keypoints[..., :2]
    is_inside = (abs(points - values[:, None, 1:3]) <= MAX_CENTER_OFFSET * values[:, None, 3:5]).all(2)
    is_visible = (points > 0).any(2) & (keypoints[..., 2:] >= MIN_INSIDE_CONFIDENCE).all(2)
    return bool(is_visible.any() and is_inside[is_visible].mean() >= MIN_INSIDE_FRACTION)


def _get_keypoint_names(source: Path, config: dict[str, Any], label: int, keypoint_count: int) -> list[str]:
    """Return the `kpt_names` of the class `label`, or else the keypoints' indices, paired by `flip_idx`."""
    names = config.get("kpt_names")
    names = names.get(label, names.get(str(label))) if isinstance(names, dict) else names
    if names:
        names = [_to_text(name) for name in names] if isinstance(names, list) else []
        require(
            len(set(names) - {""}) == len(names) == keypoint_count,
            f"{source}: kpt_names needs {keypoint_count} different names.",
        )
        return names
    flip_indices = config.get("flip_idx")
    names = [str(index) for index in range(keypoint_count)]
    if isinstance(flip_indices, list) and len(flip_indices) == keypoint_count:
        for left, right in enumerate(flip_indices):
            if isinstance(right, int) and left < right < keypoint_count and flip_indices[right] == left:
                names[left] = f"left {left}/{right}"
                names[right] = f"right {left}/{right}"
    return names
