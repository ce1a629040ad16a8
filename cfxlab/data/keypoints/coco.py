"""Read COCO keypoint files."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

from cfxlab.data.csv_reader import MISSING_VALUES, parse_flag
from cfxlab.data.keypoints.base import VISIBLE_FLAG, Annotations, compute_bounding_area
from cfxlab.errors import UserError, require, summarize_error
from cfxlab.utils.files import read_json


@dataclass
class _Instance:
    """One entry of COCO's `annotations`."""

    parts: list[str]
    keypoints: list[tuple[float, float, int]]  # x, y and flag of each part
    areas: tuple[float, float, float]  # from `area`, from `bbox`, and of the keypoints' bounding box; 0 if unknown


def read_coco(path: Path) -> Annotations:
    """Read the keypoints of the largest instance in each image."""
    coco = read_json(path)
    annotations = Annotations()
    try:
        images: dict[str, dict] = {}
        for image in coco["images"]:
            is_consistent = images.setdefault(_normalize_id(image["id"]), image) == image
            require(is_consistent, f"{path}: two images have the id {image['id']}. Give each a unique id.")
        parts_by_category = {_normalize_id(entry["id"]): entry.get("keypoints") for entry in coco["categories"]}
        instances_by_image = defaultdict(list)
        for entry in coco["annotations"]:
            image_id = _normalize_id(entry["image_id"])
            if instance := _parse_instance(entry, parts_by_category, f"{path}, image {image_id}"):
                require(
                    image_id in images, f"{path}: an annotation belongs to image {image_id}, which is not in images."
                )
                instances_by_image[image_id].append(instance)
        # COCO's flag 1 means hidden, but some tools write only 0 and 1.
        visible_flag = max(
            (flag for group in instances_by_image.values() for instance in group for _, _, flag in instance.keypoints),
            default=VISIBLE_FLAG,
        )
        for image_id, instances in instances_by_image.items():
            image = images[image_id]
            largest = _select_largest(instances)
            name = str(image.get("file_name") or image.get("coco_url") or image["file_name"]).strip()
            width = _parse_optional_number(image.get("width"))
            height = _parse_optional_number(image.get("height"))
            if width > 0 and height > 0:
                annotations.sizes[name] = width, height
            for part, (x, y, flag) in zip(largest.parts, largest.keypoints, strict=True):
                annotations.add_keypoint(f"{path}, image {image_id}", name, part, x, y, flag == visible_flag)
    except UserError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise UserError(
            f"{path} is not a COCO keypoint file: a field is missing or invalid ({summarize_error(error)})."
        ) from error
    return annotations.validate(path)


def _parse_instance(entry: dict[str, Any], parts_by_category: dict[str, Any], location: str) -> _Instance | None:
    """Parse one annotation, or return None for a crowd or an instance without labeled keypoints."""
    values = [value for item in entry.get("keypoints") or [] for value in (item if isinstance(item, list) else [item])]
    if all(str(value).strip() in ("0", "0.0") for value in values) or parse_flag(entry.get("iscrowd"), location):
        return None
    part_lists = [parts for parts in parts_by_category.values() if parts]
    if entry.get("category_id") is None and len(part_lists) == 1:
        parts = part_lists[0]
    else:
        parts = parts_by_category[_normalize_id(entry["category_id"])]
    require(isinstance(parts, list) and parts, f"{location}: its category has no list of names under keypoints.")
    if len(values) == 2 * len(parts):  # x and y without a flag, where (0, 0) means a missing point
        values = [
            value
            for x, y in batched(values, 2)
            for value in (x, y, bool(_parse_optional_number(x) or _parse_optional_number(y)))
        ]
    require(len(values) == 3 * len(parts), f"{location}: {len(values)} values do not fit {len(parts)} keypoints.")
    keypoints = [
        (_parse_optional_number(x, math.nan), _parse_optional_number(y, math.nan), parse_flag(flag, location) or 0)
        for x, y, flag in batched(values, 3)
    ]
    labeled_points = [(x, y) for x, y, flag in keypoints if flag and math.isfinite(x + y)]
    if not labeled_points:
        return None
    bbox = [_parse_optional_number(value) for value in entry.get("bbox") or []]
    bbox_area = bbox[2] * bbox[3] if len(bbox) == 4 else 0
    areas = (_parse_optional_number(entry.get("area")), bbox_area, compute_bounding_area(labeled_points))
    return _Instance([str(part).strip() for part in parts], keypoints, areas)


def _select_largest(instances: list[_Instance]) -> _Instance:
    """Return the instance that most likely determines the class, by the first of `areas` that all of them have."""
    area_index = next((index for index in (0, 1) if all(instance.areas[index] > 0 for instance in instances)), 2)
    return max(reversed(instances), key=lambda instance: instance.areas[area_index])


def _normalize_id(value: object) -> str:
    """Return the same text for 7, 7.0, "7" and "007"."""
    return re.sub(r"^0*(\d+)(\.0*)?$", r"\1", str(value).strip())


def _parse_optional_number(value: object, default: float = 0) -> float:
    """Parse a JSON number that may be a string, or return `default` if it is missing."""
    text = str(value).strip()
    return default if text.casefold() in MISSING_VALUES else float(text)
