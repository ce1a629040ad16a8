"""Keypoints in pixels, fractions and percent."""

import json

import numpy as np
import pytest
from PIL import Image

from cfxlab.data.datasets.image_directory import load_image_directory
from cfxlab.errors import UserError

FRACTIONS = np.array([[0.4, 0.35], [0.625, 0.7], [0.9, 0.1], [1.0, 0.55]])
SIZES = [(300, 200), (240, 400)]


def write_keypoint_file(directory, points, sizes=SIZES, coco=False, suffix="", orientation=1):
    """Write two images and a keypoint file, in which `points(size)` gives each image's coordinates."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    rows = ["image,part,x,y"]
    images = []
    annotations = []
    for index, size in enumerate(sizes):
        Image.new("RGB", size).save(directory / f"{index}.png", exif=exif)
        rows += [
            f"{index}.png,{part},{x}{suffix},{y}{suffix}" for part, (x, y) in zip("abcd", points(size), strict=True)
        ]
        images.append({"id": index, "file_name": f"{index}.png", "width": size[0], "height": size[1]})
        annotations.append(
            {"image_id": index, "category_id": 1, "keypoints": np.c_[points(size), [2] * 4].ravel().tolist()}
        )
    content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "keypoints": list("abcd")}]}
    path = directory / ("k.json" if coco else "k.csv")
    path.write_text(json.dumps(content) if coco else "\n".join(rows))
    return path


def assert_keypoints(dataset, fractions=FRACTIONS):
    for sample in dataset.samples:
        np.testing.assert_allclose(sample.keypoints, fractions * dataset.get_image_size(sample))


@pytest.mark.parametrize("coco", [False, True])
def test_attach_keypoints_in_any_units_gives_same_pixels(tmp_path, coco, capsys):
    assert_keypoints(
        load_image_directory(tmp_path, write_keypoint_file(tmp_path, lambda size: FRACTIONS * size, coco=coco))
    )
    assert not capsys.readouterr().err
    assert_keypoints(load_image_directory(tmp_path, write_keypoint_file(tmp_path, lambda _: FRACTIONS, coco=coco)))
    assert "read as fractions" in capsys.readouterr().err
    assert_keypoints(
        load_image_directory(
            tmp_path, write_keypoint_file(tmp_path, lambda _: FRACTIONS * 100, coco=coco), keypoint_units="percent"
        )
    )


def test_attach_keypoints_with_percent_signs_uses_percent(tmp_path):
    path = write_keypoint_file(tmp_path, lambda _: FRACTIONS * 100, suffix=" %")
    assert_keypoints(load_image_directory(tmp_path, path))
    path.write_text(path.read_text() + "\n0.png,e,120,80")
    with pytest.raises(UserError, match="line 10: only some coordinates"):
        load_image_directory(tmp_path, path)


@pytest.mark.parametrize(
    ("points", "sizes", "cause"),
    [
        (FRACTIONS * 100, SIZES, "either percent"),
        (FRACTIONS * 100, [(64, 64)] * 2, "outside their images"),
        (FRACTIONS * 2000, SIZES, "outside their images"),
        (FRACTIONS - 0.65, SIZES, "outside their images"),
    ],
)
def test_infer_units_with_ambiguous_values_names_config_key(tmp_path, points, sizes, cause):
    path = write_keypoint_file(tmp_path, lambda _: points, sizes)
    with pytest.raises(UserError, match=rf"{cause}.*dataset\.keypoint_units"):
        load_image_directory(tmp_path, path)
    np.testing.assert_equal(load_image_directory(tmp_path, path, keypoint_units="pixels").samples[0].keypoints, points)


def test_infer_units_with_small_images_returns_pixels(tmp_path):
    assert_keypoints(
        load_image_directory(
            tmp_path, write_keypoint_file(tmp_path, lambda size: FRACTIONS * size, [(96, 96), (32, 48)])
        )
    )


@pytest.mark.parametrize("points", [np.ones((4, 2)), FRACTIONS * 30])
def test_infer_units_with_points_near_origin_returns_pixels(tmp_path, points):
    np.testing.assert_equal(
        load_image_directory(tmp_path, write_keypoint_file(tmp_path, lambda _: points)).samples[0].keypoints, points
    )


def test_infer_units_with_placeholder_points_ignores_them(tmp_path):
    fractions = np.array([[-1, -1], [-1, -1], [-1, -1], [0.5, 1.02]])
    assert_keypoints(load_image_directory(tmp_path, write_keypoint_file(tmp_path, lambda _: fractions)), fractions)


def test_attach_keypoints_in_fractions_follows_exif_orientation(tmp_path):
    path = write_keypoint_file(tmp_path, lambda _: FRACTIONS, orientation=6)
    assert_keypoints(load_image_directory(tmp_path, path))
    assert_keypoints(
        load_image_directory(tmp_path, path, keypoint_frame="stored"), np.c_[1 - FRACTIONS[:, 1], FRACTIONS[:, 0]]
    )
