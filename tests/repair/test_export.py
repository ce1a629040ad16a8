"""Exported pairs of images, read again by cfxlab and by torchvision."""

import csv
import json

import pytest
from PIL import Image
from torch import nn
from torchvision.datasets import ImageFolder

import cfxlab
from cfxlab.data.base import Dataset, Sample
from cfxlab.data.datasets.image_directory import load_image_directory
from cfxlab.repair.export import PairExporter, select_export_samples
from cfxlab.utils.manifest import ManagedDirectory


def create_classifier(classes, output_count=None, **options):
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, output_count or len(classes)))
    return cfxlab.load_classifier(network, classes=classes, preprocess={"size": 8}, **options)


def create_dataset(classes):
    return Dataset(classes, [Sample(f"{label}/0.png", label, "train") for label in range(len(classes))])


def export_pairs(directory, dataset, classifier):
    """Export images whose red value is their sample's index, and whose green value is 1 with the cue."""

    def create_pairs(samples):
        for sample in samples:
            yield tuple(Image.new("RGB", (8, 8), (dataset.samples.index(sample), green, 0)) for green in (0, 1))

    samples = select_export_samples(dataset, classifier)
    ManagedDirectory(directory).write_all(PairExporter(dataset, classifier, samples, create_pairs))
    with (directory / "edited/labels.csv").open(encoding="utf-8", newline="") as file:
        return directory / "edited", list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("model_classes", "dataset_classes"),
    [
        (["cat", "dog"], ["cat", "dog"]),
        (["2", "5", "10"], ["2", "5", "10"]),
        ([*"lkjihgfedcba"], [*"abcdefghijkl"]),
        (["ant", "bee", "cat"], ["cat", "ant"]),
        (["test", "train"], ["test", "train"]),
        (["=1+1", "a/b", "labels.csv", "é" * 200], ["=1+1", "a/b", "labels.csv", "é" * 200]),
        (["+ve", "=ve2"], ["+ve", "=ve2"]),
    ],
)
def test_pair_exporter_class_order_survives_reading(tmp_path, model_classes, dataset_classes):
    root, rows = export_pairs(tmp_path, create_dataset(dataset_classes), create_classifier(model_classes))
    expected = [model_classes.index(name) for name in dataset_classes]
    image_folder = ImageFolder(root, allow_empty=True)
    assert len(image_folder.classes) == len(model_classes)
    assert len(image_folder) == len(rows) == 2 * len(dataset_classes)
    assert all(label == expected[image.getpixel((0, 0))[0]] for image, label in image_folder)
    reloaded = load_image_directory(root)
    assert reloaded.classes == model_classes == json.loads((root / "classes.json").read_text("utf-8"))
    assert len(reloaded.samples) == len(rows) == len(load_image_directory(root / "labels.csv").samples)
    assert all(sample.label == expected[reloaded.image(sample).getpixel((0, 0))[0]] for sample in reloaded.samples)
    for row in rows:
        index, has_cue, _ = Image.open(root / row["file_name"]).getpixel((0, 0))
        assert (row["source"], row["cue"]) == (f"{index}/0.png", ["without", "with"][has_cue])
        assert int(row["label_index"]) == expected[index]
        assert not any(cell.startswith(("=", "+", "-", "@")) for cell in row.values())


def test_pair_exporter_table_keeps_class_order(tmp_path):
    root, _ = export_pairs(tmp_path, create_dataset(["a", "b"]), create_classifier(["b", "a"]))
    assert load_image_directory(root / "labels.csv").classes == ["b", "a"]


def test_pair_exporter_multi_label_keeps_all_labels(tmp_path):
    label_sets = [{0, 2}, {1}, set(), {0, 1, 2}]
    samples = [
        Sample(f"{index}.png", None, "train", labels=frozenset(labels)) for index, labels in enumerate(label_sets)
    ]
    samples[1].uncertain_labels = frozenset({2})
    dataset = Dataset(["sea", "sky", "old tree"], samples)
    root, rows = export_pairs(tmp_path, dataset, create_classifier(["sky", "sea"], label="sea"))
    assert load_image_directory(root).classes == ["sky", "sea", "old tree"]
    for reloaded in map(load_image_directory, (root, root / "labels.csv")):
        assert len(reloaded.samples) == 8
        for sample in reloaded.samples:
            expected = {dataset.classes[label] for label in label_sets[reloaded.image(sample).getpixel((0, 0))[0]]}
            assert {reloaded.classes[label] for label in sample.labels} == expected
    assert [json.loads(row["uncertain_labels"]) for row in rows[::2]] == [[], ["old tree"], [], []]
    assert [row["file_name"].partition("/")[0] for row in rows[::2]] == ["sea", "no sea", "no sea", "sea"]


def test_pair_exporter_merged_labels_keep_source_label(tmp_path):
    _, rows = export_pairs(tmp_path, create_dataset(["ant", "bee", "cat"]), create_classifier(["bee"]))
    labels = [(row["label"], row["source_label"]) for row in rows[::2]]
    assert labels == [("no bee", "ant"), ("bee", "bee"), ("no bee", "cat")]


def test_pair_exporter_groups_and_attributes_are_copied(tmp_path):
    dataset = create_dataset(["a", "b"])
    dataset.samples[0].group = "patient 1"
    dataset.samples[0].attributes = {"hospital": "north", "class": "first"}
    root, rows = export_pairs(tmp_path, dataset, create_classifier(["a", "b"]))
    cells = [(row["group"], row["hospital"], row["attribute_class"]) for row in rows[::2]]
    assert cells == [("patient 1", "north", "first"), ("1/0.png", "", "")]
    assert load_image_directory(root).classes == ["a", "b"]


def test_select_export_samples_without_model_class_raises():
    with pytest.raises(cfxlab.UserError, match="nothing to export"):
        select_export_samples(create_dataset(["a", "b"]), create_classifier(["x", "y"]))
