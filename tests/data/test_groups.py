"""`dataset.group_column`, `dataset.attribute_columns`, and the split that cfxlab draws."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from cfxlab.data.base import Dataset, Sample, shuffle_by_id
from cfxlab.data.holdout import assign_splits
from cfxlab.data.prepare import prepare_dataset
from cfxlab.data.sources import as_dataset
from cfxlab.errors import UserError
from cfxlab.utils.cache import Cache
from tests.support import COLOR_JOB, read_metrics

TABLE = pd.DataFrame(
    {
        "file_name": ["a/0.png", "a/1.png", "b/2.png", "b/3.png"],
        "diagnosis": ["a", "a", "b", "b"],
        "patient": [7, 7, 8, None],
        "site": ["north", None, "south", "south"],
    }
)
KEYS = {"group_column": "patient", "attribute_columns": ["site"]}
EXPECTED = [(0, "7", {"site": "north"}), (0, "7", {}), (1, "8", {"site": "south"}), (1, None, {"site": "south"})]


@pytest.fixture
def paths(tmp_path):
    paths = [tmp_path / name for name in TABLE.file_name]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        Image.new("RGB", (8, 8)).save(path)
    return paths


def get_annotations(dataset):
    return [(sample.label, sample.group, sample.attributes) for sample in dataset.samples]


def test_as_dataset_label_file_reads_groups_and_infers_remaining_label_column(tmp_path, paths):
    TABLE.to_csv(tmp_path / "labels.csv", index=False)
    assert get_annotations(as_dataset(tmp_path / "labels.csv", **KEYS)) == EXPECTED


def test_as_dataset_class_directories_with_metadata_reads_groups(tmp_path, paths):
    with pytest.raises(UserError, match=r"without a metadata\.csv"):
        as_dataset(tmp_path, **KEYS)
    TABLE.drop(columns="diagnosis").to_csv(tmp_path / "metadata.csv", index=False)
    assert get_annotations(as_dataset(tmp_path, **KEYS)) == EXPECTED


def test_as_dataset_python_sources_reads_groups(tmp_path, paths):
    values = {"group_column": TABLE.patient, "attribute_columns": TABLE[["site"]]}
    items = TABLE.assign(image=paths, label=TABLE.diagnosis).to_dict("records")
    assert get_annotations(as_dataset(items, **KEYS)) == EXPECTED
    assert get_annotations(as_dataset(paths, labels=TABLE.diagnosis, **values)) == EXPECTED
    assert get_annotations(as_dataset(as_dataset(tmp_path), **values)) == EXPECTED
    with pytest.raises(UserError, match="no key 'patient'"):
        as_dataset(paths, **KEYS)


def test_as_dataset_hugging_face_reads_groups(paths):
    datasets = pytest.importorskip("datasets")
    columns = {"image": list(map(str, paths)), "label": [0, 0, 1, 1], "patient": [7, 7, 8, None], "site": [0, -1, 1, 1]}
    source = datasets.Dataset.from_dict(columns).cast_column("site", datasets.ClassLabel(names=["north", "south"]))
    assert get_annotations(as_dataset(source, **KEYS)) == EXPECTED


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.rename(columns={"patient": "patients"}), "has no column 'patient'"),
        (TABLE.assign(patient=None), "is empty"),
        (pd.concat([TABLE, TABLE[:1].assign(patient=9)]), "line 6: a/0.png has '9'"),
    ],
)
def test_as_dataset_invalid_group_column_raises_user_error(tmp_path, paths, table, message):
    table.to_csv(tmp_path / "labels.csv", index=False)
    with pytest.raises(UserError, match=message):
        as_dataset(tmp_path / "labels.csv", **KEYS)


@pytest.mark.parametrize("seed", range(6))
def test_assign_splits_groups_stay_whole_and_classes_stay_balanced(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(0, 80, 600)
    labels = groups % 3 if seed % 2 else rng.integers(0, 3, 600)
    samples = [Sample(str(index), int(labels[index]), group=str(groups[index])) for index in range(600)]
    assign_splits(samples, 0.25)
    assert len({(sample.group, sample.split) for sample in samples}) == len(set(groups))
    test_counts = Counter(sample.label for sample in samples if sample.split == "test")
    assert [test_counts[label] / np.sum(labels == label) for label in range(3)] == pytest.approx([0.25] * 3, abs=0.05)


@pytest.mark.parametrize("fraction", [0, 0.25, 0.8, 1])
def test_assign_splits_no_groups_holds_out_first_shuffled_ids(fraction):
    classes = [[Sample(f"{size}/{index}", size) for index in range(size)] for size in (1, 2, 3, 10)]
    assign_splits([sample for samples in classes for sample in samples], fraction)
    for samples in classes:
        count = max(1, round(len(samples) * fraction)) if len(samples) > 1 else 0
        expected = ["test"] * count + ["train"] * (len(samples) - count)
        assert [sample.split for sample in shuffle_by_id(samples)] == expected


def test_assign_splits_few_large_groups_holds_out_one_or_raises():
    samples = [Sample(str(index), 0, group=str(index % 2)) for index in range(10)]
    assign_splits(samples, 0.1)
    assert Counter(sample.split for sample in samples) == {"train": 5, "test": 5}
    with pytest.raises(UserError, match="none can be held out"):
        assign_splits([Sample(str(index), index % 2, group=str(index % 2)) for index in range(10)], 0.25)


@pytest.mark.parametrize(
    ("splits", "expected"), [([None] * 4, False), (["train", "test"] * 2, True), (["train", "test", None, None], False)]
)
def test_is_split_given_prepared_twice_reports_origin(tmp_path, splits, expected):
    image = Image.new("RGB", (8, 8))
    dataset = Dataset(["a"], [Sample(str(index), 0, split, picture=image) for index, split in enumerate(splits)])
    assert prepare_dataset(prepare_dataset(dataset, Cache(tmp_path)), Cache(tmp_path)).is_split_given == expected


@pytest.mark.slow
def test_cli_with_masks_and_groups_rejects_changed_groups(cli, run_cli_expect_error, image_root, tmp_path):
    names = sorted(path.relative_to(image_root) for path in image_root.glob("*/*"))
    for name in names:
        (tmp_path / "masks" / name.parent).mkdir(parents=True, exist_ok=True)
        mask = np.pad(np.ones((16, 16), bool), 8)
        Image.fromarray(mask).save((tmp_path / "masks" / name).with_suffix(".png"))
    table = pd.DataFrame({"file_name": names, "patient": np.arange(len(names)) // 2, "site": "north"})
    table.to_csv(image_root / "metadata.csv", index=False)
    overrides = [*COLOR_JOB, f"dataset.root={image_root}", "limit=2", "hydra.run.dir=run", "dataset.masks=masks"]
    overrides += ["dataset.group_column=patient", "dataset.attribute_columns=[site]"]
    overrides = [override for override in overrides if override != "solver=screened"] + ["aux=none"]
    cli(*overrides)
    assert 0 <= read_metrics("run")["spill"] <= 1
    table.assign(patient=table.patient + 1).to_csv(image_root / "metadata.csv", index=False)
    assert "groups changed" in run_cli_expect_error(*overrides)
