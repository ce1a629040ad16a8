"""COCO and CSV keypoint files."""

import json

import numpy as np
import pytest

from cfxlab.data.datasets.image_directory import load_image_directory
from cfxlab.data.keypoints.annotations import read_annotations
from cfxlab.errors import UserError

CLEAN = "image,part,x,y,visible\ncafé/a b.png,beak,1.5,2,1\ncafé/a b.png,tail,0,0,0\nb.png,tail,30,4.25,1\n"
EXPECTED = {"café/a b.png": {"beak": (1.5, 2)}, "b.png": {"tail": (30, 4.25)}}
DECIMAL_COMMA = CLEAN.replace(",", ";").replace("1.5", "1,5").replace("4.25", "4,25")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace(",", "\t").encode("utf-16"),
        DECIMAL_COMMA.encode("cp1252"),
        f"sep=;\n{DECIMAL_COMMA};;;;\n".encode(),
        f"Keypoints, spring 2026\n,,,\n\n{CLEAN}\n".encode(),
        CLEAN.replace("image,part,x,y,visible", " File Name , Part, X ,Y,Visible").replace("beak", "BEAK ").encode(),
        CLEAN.replace("1.5", "１．５").replace("beak", "beak\0\0").encode(),
        CLEAN.replace(",1\n", ",TRUE\n").replace(",0\n", ",FALSE\n").encode(),
        "image,beak_x,beak_y,Tail X,Tail Y\ncafé/a b.png,1.5,2,,\nb.png,NA,NA,30,4.25\n".encode(),
    ],
)
def test_read_annotations_with_csv_dialects_returns_same_points(tmp_path, content):
    (tmp_path / "k.csv").write_bytes(content)
    annotations = read_annotations(tmp_path / "k.csv")
    assert (annotations.points, list(annotations.parts)) == (EXPECTED, ["beak", "tail"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n", "needs a header"),
        (CLEAN + "b.png,tail,31,4,1\n", "line 5: 'b.png' has two positions"),
        (CLEAN + "c.png,tail,left,4,1\n", "line 5: 'left' is not a number"),
        (CLEAN + 'c.png,tail,"1,234",4,1\n', "thousands or a fraction"),
        (CLEAN + "c.png,tail,1,5,2,5,1\n", "more values than"),
    ],
)
def test_read_annotations_with_ambiguous_csv_raises(tmp_path, content, message):
    (tmp_path / "k.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        read_annotations(tmp_path / "k.csv")


def test_read_annotations_with_space_grouped_thousands_parses_numbers(tmp_path):
    (tmp_path / "k.csv").write_text("image;part;x;y\na.png;tip;1\u00a0020,5;2 300\n", "utf-8")
    assert read_annotations(tmp_path / "k.csv").points == {"a.png": {"tip": (1020.5, 2300)}}


def test_attach_keypoints_from_coco_and_csv_gives_same_parts(image_root, tmp_path):
    coco = {
        "images": [{"id": 7, "file_name": "C:\\data\\1 red\\3.PNG", "width": 64, "height": 64}],
        "categories": [{"id": 1, "keypoints": ["tip", "left_ear", "right_ear"]}],
        "annotations": [{"image_id": 7, "category_id": 1, "keypoints": [10, 12, 2, 6, 6, 1, 40, 8, 2]}],
    }
    (tmp_path / "k.json").write_text(json.dumps(coco), "utf-8-sig")
    (tmp_path / "k.csv").write_text(
        "image,part,x,y\n1 red/3.png,right ear,20,4\n1 red/3.png,left ear,,\n1 red/3.png,tip,5,6\n"
    )
    for name in ("k.json", "k.csv"):
        dataset = load_image_directory(image_root, tmp_path / name, {"face": ["tip", "Ear"]})
        assert (dataset.parts.merge_keypoints(), dataset.parts.merge_keypoints(True)) == (
            (["ear", "tip"], [0, 0, 1]),
            (["face"], [0, 0, 0]),
        )
        keypoints_by_id = {
            sample.id: sample.keypoints for sample in dataset.samples if np.isfinite(sample.keypoints).any()
        }
        np.testing.assert_equal(keypoints_by_id, {"1 red/3.png": [[np.nan, np.nan], [20, 4], [5, 6]]})
    (tmp_path / "k.csv").write_text("image,part,x,y\n3.png,tip,5,6\n")
    with pytest.raises(UserError, match="matches 3 images"):
        load_image_directory(image_root, tmp_path / "k.csv")


def create_coco():
    """Return a COCO file whose larger bird comes first, so that taking the last one fails. Its wing is hidden."""
    large = {"area": 1000, "bbox": [0, 0, 50, 40], "keypoints": [10, 5, 2, 45, 35, 2, 20, 20, 1]}
    small = {"area": 900, "bbox": [60, 0, 30, 30], "keypoints": [62, 5, 2, 70, 9, 2, 0, 0, 0]}
    return {
        "images": [{"id": 7, "file_name": "a.png", "width": 100, "height": 50}],
        "categories": [{"id": 1, "keypoints": ["beak", "tail", "wing"]}, {"id": 2, "name": "branch"}],
        "annotations": [{"image_id": 7, "category_id": 1, "iscrowd": 0, **bird} for bird in (large, small)],
    }


def map_field(field, convert):
    return lambda coco: [entry.update({field: convert(entry[field])}) for entry in coco["annotations"]]


def remove_fields(*fields, start=0, stop=None):
    return lambda coco: [entry.pop(field) for entry in coco["annotations"][start:stop] for field in fields]


def replace_flags(*replacements):
    return map_field(
        "keypoints",
        lambda values: [replacements[value] if index % 3 == 2 else value for index, value in enumerate(values)],
    )


def append_annotation(**fields):
    return lambda coco: coco["annotations"].append({"image_id": 7, "category_id": 1, "area": 9999, **fields})


@pytest.mark.parametrize(
    "mutate",
    [
        lambda coco: None,
        remove_fields("area"),
        remove_fields("area", stop=1),
        remove_fields("area", "bbox"),
        remove_fields("iscrowd", "category_id"),
        map_field("area", str),
        map_field("area", lambda _: 0),
        map_field("area", lambda _: None),
        map_field("iscrowd", str),
        map_field("iscrowd", lambda _: "false"),
        map_field("image_id", lambda _: "007"),
        map_field("category_id", float),
        map_field("keypoints", lambda values: [str(value) for value in values]),
        map_field("keypoints", lambda values: [values[:3], values[3:6], values[6:]]),
        map_field("keypoints", lambda values: [*values[:2], *values[3:5], 0, 0]),
        map_field("keypoints", lambda values: [*values[:6], None, None, 0]),
        replace_flags(0, 0, 1),
        replace_flags(False, False, True),
        replace_flags("0.0", "1.0", "2.0"),
        replace_flags("", "occluded", "Visible"),
        append_annotation(iscrowd="1", keypoints=[1, 1, 2] * 3),
        append_annotation(keypoints=["0"] * 9),
        append_annotation(category_id=2, keypoints=[]),
        lambda coco: coco["images"][0].update(id="7", width="100", height="50"),
        lambda coco: coco["images"][0].update(width="0", height=None),
    ],
)
def test_read_annotations_with_coco_variants_returns_largest_instance(tmp_path, mutate):
    coco = create_coco()
    mutate(coco)
    (tmp_path / "k.json").write_text(json.dumps(coco))
    annotations = read_annotations(tmp_path / "k.json")
    assert annotations.points == {"a.png": {"beak": (10, 5), "tail": (45, 35)}}
    assert annotations.sizes == ({"a.png": (100, 50)} if coco["images"][0]["height"] else {})


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (replace_flags(0, 0.4, 1), "a flag must be 0, 1, 2"),
        (map_field("image_id", lambda _: 8), "image 8, which is not in images"),
        (map_field("category_id", lambda _: 2), "no list of names"),
        (lambda coco: coco["images"].append({"id": "7", "file_name": "b.png"}), "two images have the id 7"),
    ],
)
def test_read_annotations_with_inconsistent_coco_raises(tmp_path, mutate, message):
    coco = create_coco()
    mutate(coco)
    (tmp_path / "k.json").write_text(json.dumps(coco))
    with pytest.raises(UserError, match=message):
        read_annotations(tmp_path / "k.json")


def test_read_annotations_with_numbered_parts_keeps_them_distinct(tmp_path):
    (tmp_path / "k.csv").write_text("image,part,x,y\na.png,1.toe,1,2\na.png,2.toe,3,4\nb.png,2.Toe,5,6\n")
    annotations = read_annotations(tmp_path / "k.csv")
    points_by_image = {
        image: {annotations.parts[key]: point for key, point in points.items()}
        for image, points in annotations.points.items()
    }
    assert points_by_image == {"a.png": {"1.toe": (1, 2), "2.toe": (3, 4)}, "b.png": {"2.toe": (5, 6)}}
