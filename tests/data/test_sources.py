"""`as_dataset`, and queries from arrays and tensors."""

import io
import pickle
import random

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from cfxlab.data.base import Dataset
from cfxlab.data.prepare import prepare_dataset
from cfxlab.data.sources import as_dataset
from cfxlab.errors import UserError
from cfxlab.utils.cache import Cache

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 10, 3), dtype=np.uint8)
LABELS = [0, 0, 0, 1, 1, 1]
TENSORS = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255
AUGMENT = transforms.Compose(
    [transforms.RandomHorizontalFlip(), transforms.ToTensor(), transforms.Normalize(0.5, 0.2), lambda x: x]
)


class Pets(torch.utils.data.Dataset):
    def __init__(self, transform=None):
        self.transform = transform
        self.classes = ["cat", "dog"]
        self.cache = {}

    def __len__(self):
        return len(PIXELS)

    def __getitem__(self, index):
        self.cache[index] = self.transform(Image.fromarray(PIXELS[index]))
        return self.cache[index], LABELS[index]


class RandomlyFlippedPets(Pets):
    def __getitem__(self, index):
        return TENSORS[index].flip(2) if random.random() < torch.rand(1) else TENSORS[index], LABELS[index]


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / "pets" / ["cat", "dog"][label] / f"{index}.png" for index, label in enumerate(LABELS)]
    for path, pixels in zip(paths, PIXELS, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return paths


def assert_contains(dataset, indices=range(6), classes=("cat", "dog")):
    dataset = pickle.loads(pickle.dumps(prepare_dataset(dataset, Cache())))
    np.testing.assert_array_equal([dataset.image(sample) for sample in dataset.samples], PIXELS[list(indices)])
    assert [dataset.classes[sample.label] for sample in dataset.samples] == [
        classes[LABELS[index]] for index in indices
    ]


def test_as_dataset_with_lists_returns_same_images(files):
    names = [["cat", "dog"][label] for label in LABELS]
    opened = [Image.open(path) for path in files]
    for images in (files, map(str, files), opened, list(map(Image.fromarray, PIXELS)), PIXELS, TENSORS, list(TENSORS)):
        assert_contains(as_dataset(images, labels=names))
    assert all(image.tile for image in opened), "the caller's images were decoded"
    for image in opened:
        image.close()
    assert_contains(as_dataset(zip(PIXELS, torch.tensor(LABELS), strict=True), classes=["cat", "dog"]))
    assert_contains(as_dataset(PIXELS, labels=np.eye(2)[LABELS]), classes="01")
    assert_contains(as_dataset([{"image": path, "label": path.parent.name} for path in files]))
    assert as_dataset(pd.Series(files[:2]), labels=pd.array([0, None], "Int64")).samples[1].label is None
    assert as_dataset(PIXELS[:2], labels=[["a", "b"], []]).samples[0].labels == {0, 1}


def test_as_dataset_with_image_folder_keeps_files_and_class_order(files, tmp_path):
    class ReversedImageFolder(ImageFolder):
        def find_classes(self, directory):
            return ["dog", "cat"], {"dog": 0, "cat": 1}

    assert as_dataset(ImageFolder(tmp_path / "pets", AUGMENT)).digest == as_dataset(tmp_path / "pets").digest
    dataset = as_dataset(ReversedImageFolder(tmp_path / "pets", AUGMENT))
    assert dataset.classes == ["dog", "cat"]
    assert_contains(dataset)


def test_as_dataset_with_transform_disables_it_on_a_copy():
    source = Pets(AUGMENT)
    assert_contains(as_dataset(source))
    assert source.transform is AUGMENT and not source.cache


def test_as_dataset_with_subsets_and_concatenations_lists_their_items(files, tmp_path):
    concatenated = ConcatDataset(
        [Subset(Pets(AUGMENT), [5, 0]), ImageFolder(tmp_path / "pets", AUGMENT), Pets(AUGMENT)]
    )
    assert_contains(as_dataset(Subset(concatenated, torch.tensor([4, 0, -2, 0, 1]))), [2, 5, 4, 0])
    other = Pets(AUGMENT)
    other.classes = ["dog", "ant"]
    dataset = as_dataset({"train": Subset(Pets(AUGMENT), [3]), "validation": Subset(other, [0, 3])})
    actual = [(dataset.classes[sample.label], sample.split) for sample in dataset.samples]
    assert actual == [("dog", "train"), ("dog", "test"), ("ant", "test")]


@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        (TensorDataset((TENSORS - 0.5) / 0.2, torch.tensor(LABELS)), {}, "looks normalized"),
        ([TENSORS[0], TENSORS[1] * 2 - 1], {}, "Image 1 .* looks normalized"),
        (RandomlyFlippedPets(), {}, "random augmentation"),
        (DataLoader(Pets()), {}, "DataLoader's dataset"),
        (PIXELS[0], {}, "may be one image"),
        (PIXELS, {"labels": [0, 1]}, "6 images but 2 labels"),
        (PIXELS, {"labels": [0.5] * 6}, "an integer"),
        (PIXELS, {"labels": ["cot"] * 6, "classes": ["cat"]}, "Did you mean 'cat'"),
        (PIXELS, {"clases": ["cat"]}, "Did you mean 'classes'"),
        ([], {}, "empty"),
        (7, {}, "not a dataset"),
    ],
)
def test_as_dataset_with_invalid_source_raises_and_keeps_random_state(source, keys, message):
    before = random.getstate(), torch.get_rng_state().tolist()
    with pytest.raises(UserError, match=message):
        as_dataset(source, **keys)
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


def test_dataset_digest_after_pixel_change_differs(tmp_path):
    pixels = PIXELS.copy()
    dataset = as_dataset(pixels, labels=LABELS)
    assert dataset.digest == as_dataset(TENSORS, labels=LABELS).digest
    pixels[2, 0, 0, 0] ^= 1
    assert as_dataset(pixels, labels=LABELS).digest != dataset.digest
    with pytest.raises(UserError, match="Image 2 differs"):
        dataset.image(dataset.samples[2])
    with pytest.raises(UserError, match="Image 2 differs"):
        prepare_dataset(dataset, Cache(tmp_path))


def test_prepare_dataset_with_16_bit_arrays_uses_one_range():
    values = [np.full((5, 6, 3), value, np.uint16) for value in (273, 4095)]
    dataset = prepare_dataset(as_dataset(values), Cache())
    assert [dataset.image(sample).getpixel((0, 0)) for sample in dataset.samples] == [(17,) * 3, (255,) * 3]
    for query in (values[0], values[0].astype(float), values[0] / 4095):
        assert dataset.image(dataset.create_query_sample(query)).getpixel((0, 0)) == (17,) * 3
    assert prepare_dataset(as_dataset(values, white_level=8191), Cache()).digest != dataset.digest


def test_as_dataset_with_dataset_and_keys_modifies_a_copy(tmp_path):
    source = as_dataset(Pets(AUGMENT), test_share=0.5)
    assert as_dataset(source, keypoints=None) is source
    (tmp_path / "k.csv").write_text("image,part,x,y\n1,nose,3,4\n")
    changed = as_dataset(source, classes=["Dog", "Cat"], keypoints=tmp_path / "k.csv")
    assert_contains(changed, classes=["Cat", "Dog"])
    assert changed.samples[1].keypoints.tolist() == [[3, 4]] and changed.test_share == 0.5
    assert source.parts is None and source.classes == ["cat", "dog"] and source.samples[0].label == 0


def test_create_query_sample_from_any_type_gives_same_pixels():
    dataset = Dataset([], [])
    pixels = PIXELS[0]
    tensor = TENSORS[0]
    sources = [
        Image.fromarray(pixels),
        pixels,
        pixels[None],
        pixels / 255,
        pixels.astype(np.float32),
        pixels.astype(int),
    ]
    sources += [tensor, tensor[None], tensor.half(), tensor.clone().requires_grad_(), pixels.astype(np.uint16) * 257]
    queries = [dataset.create_query_sample(source) for source in sources]
    np.testing.assert_array_equal([dataset.image(query) for query in queries], [pixels] * len(sources))
    assert len({query.id for query in queries}) == 1 and queries[0].id != dataset.create_query_sample(PIXELS[1]).id
    for gray in (pixels[..., 0], pixels[..., :1], tensor[:1]):
        np.testing.assert_array_equal(dataset.image(dataset.create_query_sample(gray)), pixels[..., [0, 0, 0]])
    assert (
        dataset.create_query_sample(np.full((5, 5), 40.5)).picture.getpixel((0, 0)) == (40,) * 3
    )  # a dark image is not rescaled
    signed = Dataset([], [], black_level=-1, white_level=1)
    np.testing.assert_array_equal(signed.create_query_sample(tensor * 2 - 1).picture, pixels)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ((TENSORS[0] - 0.45) / 0.22, "normalized"),
        (TENSORS[0] + 1.3, "normalized"),
        (PIXELS[0] - 110.0, "normalized"),
        (TENSORS[0] * np.nan, "NaN"),
        (TENSORS, "batch of 6"),
        (np.zeros((3, 9, 3)), "first or last"),
        (np.zeros((9, 9, 2)), "no axis"),
        (None, "NoneType"),
    ],
)
def test_create_query_sample_with_ambiguous_array_raises(query, message):
    with pytest.raises(UserError, match=message):
        Dataset([], []).create_query_sample(query)


def test_as_dataset_with_hugging_face_reads_stored_files(files):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features({"img": datasets.Image(), "kind": datasets.ClassLabel(names=["cat", "dog"])})

    def create_table(images, labels=LABELS):
        return datasets.Dataset.from_dict({"img": images, "kind": labels}, features)

    embedded = create_table([path.read_bytes() for path in files])
    augmented = embedded.with_transform(lambda rows: {"x": list(map(AUGMENT, rows["img"]))})
    for source in (embedded, create_table(list(map(str, files))), augmented, embedded.with_format("torch")):
        assert_contains(as_dataset(source))
    assert "x" in augmented[0]
    assert_contains(as_dataset(embedded.select([4, 1])), [4, 1])
    assert_contains(as_dataset(Subset(embedded, [4, 1])), [4, 1])
    assert as_dataset(embedded).create_query_sample(files[3]).picture == Image.fromarray(PIXELS[3])

    png_16_bit = io.BytesIO()
    Image.fromarray(np.full((4, 4), 4095, np.uint16)).save(png_16_bit, "PNG")
    test = create_table([png_16_bit.getvalue(), b"broken", None], [-1, 0, 0])
    dataset = prepare_dataset(as_dataset(datasets.DatasetDict(train=embedded, test=test)), Cache())
    (query,) = dataset.split("test")
    assert (query.label, dataset.image(query).getpixel((0, 0))) == (None, (255,) * 3)
    assert set(dataset.damaged) == {"test/1", "test/2"} and len(dataset.split("train")) == 6
    with pytest.raises(UserError, match="stream"):
        as_dataset(embedded.to_iterable_dataset())


@pytest.mark.parametrize("labels", [["no", "yes"], [0, 1]])
def test_as_dataset_with_hugging_face_label_column_beats_other_class_labels(files, labels):
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"image": list(map(str, files[:2])), "site": [1, 0], "label": labels})
    dataset = as_dataset(table.cast_column("site", datasets.ClassLabel(names=["north", "south"])))
    assert (dataset.classes, [sample.label for sample in dataset.samples]) == (list(map(str, labels)), [0, 1])
