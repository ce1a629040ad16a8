"""DeepLabCut and YOLO pose files."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from cfxlab.data.datasets.image_directory import load_image_directory
from cfxlab.errors import UserError

NAN = np.nan
POINTS = {"cat/v1/img0.png": [[40, 10], [120, 50]], "dog/v2/img0.png": [[20, 80], [NAN, NAN]]}  # nose, tail


@pytest.fixture
def load_dataset(tmp_path):
    for name in POINTS:
        (tmp_path / "images" / name).parent.mkdir(parents=True)
        Image.new("RGB", (200, 100)).save(tmp_path / "images" / name)

    def load_dataset(keypoint_path, files, **keys):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return load_image_directory(tmp_path / "images", tmp_path / keypoint_path, **keys)

    return load_dataset


def assert_points(dataset, names=("nose", "tail")):
    assert list(dataset.parts.keypoints) == list(names)
    np.testing.assert_allclose([sample.keypoints for sample in dataset.samples], list(POINTS.values()))


def create_deeplabcut_csv(values, videos=("v1", "v2"), *, individuals=None, coords=("x", "y"), slash=None, **options):
    """Return the CSV of a DataFrame with multi-level columns, as DeepLabCut writes it."""
    levels = {"scorer": ["me"], "individuals": individuals, "bodyparts": ["nose", "tail"], "coords": coords}
    levels = {name: level for name, level in levels.items() if level}
    paths = [("labeled-data", video, "img0.png") for video in videos]
    index = [slash.join(path) for path in paths] if slash else pd.MultiIndex.from_tuples(paths)
    columns = pd.MultiIndex.from_product(list(levels.values()), names=list(levels))
    return pd.DataFrame(np.reshape(values, (len(videos), -1)), index, columns).to_csv(**options)


@pytest.mark.parametrize("options", [{}, {"slash": "/"}, {"slash": "\\"}, {"sep": ";", "decimal": ","}])
def test_deeplabcut_with_csv_dialects_returns_same_points(load_dataset, options):
    assert_points(load_dataset("k.csv", {"k.csv": create_deeplabcut_csv(list(POINTS.values()), **options)}))


def test_deeplabcut_with_project_directory_reads_collected_data(load_dataset):
    first, second = POINTS.values()
    files = {
        "project/labeled-data/v1/CollectedData_me.csv": create_deeplabcut_csv(first, ["v1"]),
        "project/labeled-data/v2/CollectedData_me.csv": create_deeplabcut_csv(second, ["v2"], slash="\\"),
        "project/labeled-data/v2/machinelabels.csv": create_deeplabcut_csv(first, ["v2"]),
        "project/training-datasets/CollectedData_me.csv": create_deeplabcut_csv(first, ["v2"]),
    }
    assert_points(load_dataset("project", files))


def test_deeplabcut_with_several_individuals_merges_largest_and_unique(load_dataset):
    hidden = [[NAN, NAN]] * 2
    values = [[[[1, 1], [5, 5]], POINTS["cat/v1/img0.png"], hidden], [hidden, hidden, POINTS["dog/v2/img0.png"]]]
    assert_points(load_dataset("k.csv", {"k.csv": create_deeplabcut_csv(values, individuals=["a", "b", "single"])}))


def test_deeplabcut_below_min_likelihood_hides_point(load_dataset):
    text = create_deeplabcut_csv([[40, 10, 0.9, 120, 50, 0.6], [20, 80, 1, 7, 7, 0.2]], coords=["x", "y", "likelihood"])
    assert_points(load_dataset("k.csv", {"k.csv": text}))
    assert load_dataset("k.csv", {}, keypoint_likelihood=0.1).samples[1].keypoints[1].tolist() == [7, 7]


FLAGGED = ["0 .5 .5 .1 .1 .5 .5 2 .5 .5 2\n0 .4 .3 .5 .5 .2 .1 2 .6 .5 2\n", "0 .1 .8 .1 .1 .1 .8 2 .3 .3 1\n"]
UNFLAGGED = ["0 .4 .3 .5 .5 .2 .1 .6 .5\n", "0 .1 .8 .1 .1 .1 .8 0 0\n"]
PREDICTED = ["0 .4 .3 .5 .5 .2 .1 .99 .6 .5 .7\n", "0 .1 .8 .1 .1 .1 .8 .9 .12 .81 .1\n"]


def create_yolo_files(lines, pattern="set/labels/{}/img0.txt"):
    return {pattern.format(video): text for video, text in zip(("v1", "v2"), lines, strict=True)}


@pytest.mark.parametrize(("lines", "dimensions"), [(FLAGGED, 3), (UNFLAGGED, 2), (PREDICTED, 3)])
def test_yolo_with_labels_or_yaml_returns_same_points(load_dataset, lines, dimensions):
    assert_points(
        load_dataset("set/labels", create_yolo_files(lines) | {"set/labels/classes.txt": "pet\n"}), ["0", "1"]
    )
    config = f"path: /gone/set\ntrain: images/v1\nval: [images/v2]\nkpt_shape: [2, {dimensions}]\n"
    assert_points(load_dataset("set/data.yaml", {"set/data.yaml": config + "kpt_names:\n  0: [nose, tail]\n"}))
    assert_points(load_dataset("set/labels", {}))


@pytest.mark.parametrize("suffix", ["", " 0.9", " 7", " 0.9 7"])
@pytest.mark.parametrize("dimensions", [2, 3])
def test_yolo_with_box_confidence_or_track_id_returns_true_shape_or_raises(load_dataset, suffix, dimensions):
    rng = np.random.default_rng(0)
    loaded_count = 0
    for keypoint_count in (1, 2, 3, 4, 5, 6, 17):
        keypoints = rng.uniform([0.1, 0.5, 0.7], [0.4, 0.9, 1], (2, keypoint_count, 3))[..., :dimensions]
        lines = ["0 .25 .7 .3 .4 " + " ".join(map(str, instance.ravel())) + suffix for instance in keypoints]
        files = create_yolo_files(lines, f"set{keypoint_count}/{{}}/img0.txt")
        try:
            dataset = load_dataset(f"set{keypoint_count}", files)
            loaded_count += 1
        except UserError as error:
            assert "kpt_shape" in str(error)
            config = {f"set{keypoint_count}/pose.yaml": f"kpt_shape: [{keypoint_count}, {dimensions}]"}
            dataset = load_dataset(f"set{keypoint_count}", config)
        order = np.argsort(list(map(int, dataset.parts.keypoints)))
        actual = [sample.keypoints[order] for sample in dataset.samples]
        np.testing.assert_allclose(actual, keypoints[..., :2] * (200, 100))
    assert loaded_count >= 5


def test_yolo_with_roboflow_layout_pairs_flipped_keypoints(load_dataset):
    config = "train: ../v1/images\nval: ../v2/images\nkpt_shape: [2, 3]\nflip_idx: [1, 0]\n"
    dataset = load_dataset(
        "set/data.yaml", create_yolo_files(FLAGGED, "set/{}/labels/img0.txt") | {"set/data.yaml": config}
    )
    assert_points(dataset, ["left 0/1", "right 0/1"])
    assert dataset.parts.get_mirror_indices() == [1, 0]


@pytest.mark.parametrize(
    ("keypoint_path", "files", "message"),
    [
        ("k.h5", {"k.h5": "", "k.csv": ""}, r"pickles.*dataset.keypoints=.*k\.csv"),
        ("set", {"set/k.h5": ""}, r"pickles.*Save it as k\.csv"),
        ("k.csv", {"k.csv": "scorer,a,a\nbodyparts,nose,nose\ncoords,x,y\n0,1,2\n"}, "number of a video's frame"),
        ("k.csv", {"k.csv": create_deeplabcut_csv([[1, 2, 3, 4]], ["v3"])}, "matches 2 images"),
        (
            "k.csv",
            {"k.csv": create_deeplabcut_csv([[1, 2, 3, 4]] * 2, ["v1/a", "v1/b"], slash="/")},
            "both .* match the image",
        ),
        ("set", create_yolo_files(["0 .5 .5 .1 .1\n"] * 2), "only boxes"),
        ("set", create_yolo_files(["0 .5 .5 1 1 .1 .2 .3 .4 .5 .6\n"] * 2), "2 or 3 values per keypoint"),
        ("set", create_yolo_files(UNFLAGGED) | {"set/a.yaml": "kpt_shape: [3, 3]"}, "line 1: 4 values after the box"),
        ("a.yaml", {"a.yaml": "kpt_shape: !!python/object/apply:os.getcwd []"}, "not plain YAML"),
    ],
)
def test_read_keypoints_with_invalid_input_raises(load_dataset, keypoint_path, files, message):
    with pytest.raises(UserError, match=message):
        load_dataset(keypoint_path, files)
