"""Directories with metadata files or cfxlab's own outputs in them, and images that change while they are in use."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from cfxlab.data.base import Dataset, Sample
from cfxlab.data.datasets.image_directory import load_image_directory
from cfxlab.data.prepare import prepare_dataset
from cfxlab.data.verified_files import UnstableImageError
from cfxlab.errors import UserError
from cfxlab.utils.cache import Cache
from cfxlab.utils.manifest import ManagedDirectory
from tests.support import ROOT


def write_images(root, *names):
    for shade, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (shade, 0, 0)).save(root / name)


def load_rows(root, **keys):
    dataset = load_image_directory(root, **keys)
    return {
        sample.id: (None if sample.label is None else dataset.classes[sample.label], sample.split)
        for sample in dataset.samples
    }


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("subdirectory", ["", "images/"])
def test_load_image_directory_with_metadata_matches_hugging_face(tmp_path, suffix, subdirectory):
    datasets = pytest.importorskip("datasets")
    root = tmp_path / "pets"
    for split, labels in {"train": ["dog", "cat"], "test": ["cat", "ant"]}.items():
        names = [f"{subdirectory}{index}.png" for index in range(3)]
        write_images(root / split, *names)
        frame = pd.DataFrame({"file_name": names[:2], "label": labels, "text": ["a pet, asleep", "a pet"]})
        options = {"orient": "records", "lines": True} if suffix == "jsonl" else {"index": False}
        getattr(frame, f"to_{suffix.removesuffix('l')}")(root / split / f"metadata.{suffix}", **options)
    splits = datasets.load_dataset("imagefolder", data_dir=root, cache_dir=tmp_path / "cache")
    expected = {
        row["image"]["path"].removeprefix(f"{root}/"): (row["label"], split)
        for split, table in splits.items()
        for row in table.with_format("arrow")[:].to_pylist()
    }
    assert load_rows(root) == expected and len(expected) == 4


def test_load_image_directory_with_flat_splits_has_no_split_classes(tmp_path):
    write_images(tmp_path, "train/0.png", "test/0.png")
    assert load_rows(tmp_path) == {"test/0.png": (None, "test"), "train/0.png": (None, "train")}
    (tmp_path / "train/metadata.csv").write_text("file_name,breed\n0.png,pug\n")
    (tmp_path / "test/metadata.csv").write_text("file_name\n0.png\n")
    with pytest.raises(UserError, match=r"metadata\.csv has no column named label\. Set dataset\.label_column"):
        load_rows(tmp_path)
    assert load_rows(tmp_path, label_column="breed") == {"test/0.png": (None, "test"), "train/0.png": ("pug", "train")}


@pytest.mark.parametrize(
    ("content", "expected_labels"),
    [
        ("file_name,label\ncar/0.png,old\ntrain/0.png,new\nbus/0.png,old\n", ["old", "old", "new"]),
        ("file_name,text\ncar/0.png,a red car\n", ["bus", "car", "train"]),
        ("camera,lens\nA,B\n", ["bus", "car", "train"]),
    ],
)
def test_load_image_directory_with_class_directories_prefers_declared_labels(tmp_path, content, expected_labels):
    write_images(tmp_path, "bus/0.png", "car/0.png", "train/0.png")
    (tmp_path / "metadata.csv").write_text(content)
    assert list(load_rows(tmp_path).values()) == [(label, None) for label in expected_labels]


def test_load_image_directory_with_own_outputs_ignores_them(tmp_path):
    write_images(tmp_path, "cat/0.png", "outputs/0.png")
    (tmp_path / "cat/run.json").write_text('{"format": "raw"}')
    expected = load_rows(tmp_path)
    content = (tmp_path / "cat/0.png").read_bytes()
    for name in (".", "outputs/folder/today", "cat/results"):
        ManagedDirectory(tmp_path / name).write("counterfactuals/0.png", content)
    write_images(ManagedDirectory(tmp_path).reserve("wandb"), "media/0.png")
    write_images(Cache(tmp_path / "cache").get_directory("downloads"), "birds/0.png")
    for name, file_name in {"run": "run.json", "study": "study.json"}.items():  # as cfxlab 0.2 wrote them
        write_images(tmp_path / name, "figures/0.png")
        shutil.copy(ROOT / "tests/fixtures" / name / file_name, tmp_path / name)
    assert load_rows(tmp_path) == expected == {"cat/0.png": ("cat", None), "outputs/0.png": ("outputs", None)}


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_image_after_file_edit_raises_until_prepared_again(tmp_path, dtype):
    path = tmp_path / "0.png"
    Image.fromarray(np.full((8, 8), 200, dtype)).save(path)
    dataset = prepare_dataset(Dataset(["a"], [Sample("0", 0, path=path)]), Cache(tmp_path / "cache"))
    (sample,) = dataset.samples
    path.write_bytes(path.read_bytes())
    assert dataset.image(sample).getpixel((0, 0)) == (200,) * 3
    Image.fromarray(np.full((8, 8), 100, dtype)).save(path)
    for read in (dataset.image, dataset.snapshot_image):
        for edited_sample in (sample, *dataset.mirrored):
            with pytest.raises(UnstableImageError, match=r"0\.png has changed"):
                read(edited_sample)
    reloaded = prepare_dataset(dataset, Cache(tmp_path / "cache"))
    assert reloaded.image(reloaded.samples[0]).getpixel((0, 0)) == (100,) * 3
    assert reloaded.samples[0].digest != sample.digest


def test_image_after_in_place_edit_raises():
    sample = Sample("0", 0, picture=Image.new("RGB", (8, 8)))
    dataset = Dataset(["a"], [sample])
    dataset.get_content_hash(sample)
    sample.picture.putpixel((0, 0), (1, 0, 0))
    with pytest.raises(UnstableImageError, match="has changed"):
        dataset.image(sample)
