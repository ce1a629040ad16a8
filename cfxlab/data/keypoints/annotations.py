"""Read a keypoint file in one of the general-purpose formats, COCO JSON and CSV."""

from pathlib import Path

from cfxlab.data.keypoints.base import Annotations
from cfxlab.data.keypoints.coco import read_coco
from cfxlab.data.keypoints.csv_format import read_keypoint_csv


def read_annotations(path: Path) -> Annotations:
    """Read `path` as a COCO file if its suffix is .json, and otherwise as a CSV file."""
    return read_coco(path) if path.suffix.lower() == ".json" else read_keypoint_csv(path)
