"""The built-in datasets."""

import gzip
import hashlib
import inspect
import io
import pickle
import struct
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import torchvision
from omegaconf import OmegaConf
from PIL import Image

from cfxlab.data.base import Dataset, Parts, Sample
from cfxlab.data.birds import SPECIES, Birds
from cfxlab.data.datasets import bird_drawing
from cfxlab.data.datasets.cub import KEYPOINTS, load_cub
from cfxlab.data.datasets.image_directory import load_image_directory
from cfxlab.data.datasets.mnist import Mnist
from cfxlab.data.prepare import prepare_dataset
from cfxlab.data.settings import BirdsSettings, CubSettings, FolderSettings, MnistSettings
from cfxlab.errors import UserError
from cfxlab.utils.cache import Cache
from tests.support import ROOT


def test_load_cub_with_download_verifies_and_caches_archive(server, tmp_path):
    server_directory, url = server
    files = {
        "classes.txt": "1 001.Gull",
        "images.txt": "1 a.png",
        "image_class_labels.txt": "1 1",
        "train_test_split.txt": "1 0",
    }
    for name, text in (files | {"parts/part_locs.txt": "1 2 3.0 4.0 1\r\n1 3 0 0 0\r\n", "images/a.png": ""}).items():
        (tmp_path / "source" / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / "source" / name).write_text(text)
    Image.new("RGB", (8, 8)).save(tmp_path / "source/images/a.png")
    with tarfile.open(server_directory / "cub.tgz", "w:gz") as tar:
        tar.add(tmp_path / "source", "CUB_200_2011")
    archive = (server_directory / "cub.tgz").read_bytes()
    source = None, Cache(tmp_path / "cache"), f"{url}/cub.tgz", "md5:" + hashlib.md5(archive).hexdigest()

    (server_directory / "cub.tgz").write_bytes(archive[:-20])
    with pytest.raises(UserError, match="Could not download"):
        load_cub(*source)
    (server_directory / "cub.tgz").write_bytes(archive)
    load_cub(*source)
    (server_directory / "cub.tgz").unlink()
    (sample,) = load_cub(*source).samples
    assert (sample.split, sample.keypoints[1].tolist(), np.isfinite(sample.keypoints).sum()) == ("test", [3, 4], 2)

    (tmp_path / "source/parts/part_locs.txt").write_text("")
    with pytest.raises(UserError, match=r"part_locs\.txt is empty"):
        load_cub(tmp_path / "source")

    cache = source[1]
    dataset = prepare_dataset(load_cub(*source), cache)
    cache.clear("downloads")
    assert dataset.image(dataset.samples[0]).size == (8, 8)
    del dataset
    cache.clear("downloads")
    assert not sample.path.exists()


@pytest.mark.parametrize(
    ("name", "member_type"),
    [
        ("../../../escaped", tarfile.REGTYPE),
        ("{outside}/escaped", tarfile.REGTYPE),
        ("link", tarfile.SYMTYPE),
        ("link", tarfile.LNKTYPE),
        ("pipe", tarfile.FIFOTYPE),
    ],
)
def test_load_cub_with_unsafe_archive_member_raises(server, tmp_path, name, member_type):
    server_directory, url = server
    member = tarfile.TarInfo(name.format(outside=tmp_path))
    member.type = member_type
    member.linkname = str(tmp_path)
    with tarfile.open(server_directory / "cub.tgz", "w:gz") as tar:
        tar.addfile(member, io.BytesIO())
        tar.addfile(tarfile.TarInfo("link/escaped"), io.BytesIO())
    checksum = "md5:" + hashlib.md5((server_directory / "cub.tgz").read_bytes()).hexdigest()
    with pytest.raises(UserError, match="not a regular file inside"):
        load_cub(None, Cache(tmp_path / "cache"), f"{url}/cub.tgz", checksum)
    assert not list(tmp_path.rglob("escaped"))


def test_mnist_without_root_downloads_digits(server, tmp_path, monkeypatch):
    server_directory, url = server
    contents = {
        "images-idx3": struct.pack(">4i", 2051, 2, 28, 28) + b"\7" * 1568,
        "labels-idx1": struct.pack(">2i", 2049, 2) + b"\3\5",
    }
    for split in ("train", "t10k"):
        for file_type, content in contents.items():
            (server_directory / f"{split}-{file_type}-ubyte.gz").write_bytes(gzip.compress(content))
    monkeypatch.setattr(torchvision.datasets.MNIST, "mirrors", [f"{url}/"])
    monkeypatch.setattr(
        torchvision.datasets.MNIST,
        "resources",
        [(file.name, hashlib.md5(file.read_bytes()).hexdigest()) for file in server_directory.iterdir()],
    )
    dataset = Mnist(cache=Cache(tmp_path / "cache"))
    assert [sample.label for sample in dataset.split("test")] == [3, 5]
    assert dataset.image(dataset.samples[0]).getbbox() == (2, 2, 30, 30)


@pytest.mark.shared
def test_load_cub_with_real_data_has_official_split(shared):
    dataset = load_cub(shared / "data/CUB_200_2011")
    assert (len(dataset.classes), len(dataset.split("train")), len(dataset.split("test"))) == (50, 1500, 1389)
    assert dataset.samples[0].keypoints[KEYPOINTS.index("beak")].tolist() == [312, 182]


def test_birds_keypoints_lie_on_their_parts():
    birds = Birds(train=1, test=4)
    for sample in birds.split("test"):
        plumage = SPECIES[birds.classes[sample.label]]
        for part in ("crown", "breast"):
            x, y = birds.get_keypoints(sample)[KEYPOINTS.index(part)]
            assert birds.image(sample).getpixel((int(x), int(y))) == pytest.approx(getattr(plumage, part), abs=32)
    assert birds.get_differing_parts(0, 2) == {"beak", "tail"}


def test_birds_mask_covers_only_the_bird(monkeypatch):
    birds = Birds(train=1, test=1)
    images = {sample: np.asarray(birds.image(sample)) for sample in birds.split("test")}
    # The same birds on magenta: every pixel that is neither magenta nor the branch's brown belongs to the bird.
    draw_background = bird_drawing._draw_background
    monkeypatch.setattr(
        bird_drawing, "_draw_background", lambda rng: Image.new("RGB", draw_background(rng).size, "magenta")
    )
    keyed_birds = Birds(train=1, test=1)
    for sample, image in images.items():
        mask = birds.get_mask(sample)
        keyed = np.asarray(keyed_birds.image(sample)).astype(int)
        is_background = (keyed == (255, 0, 255)).all(2)
        is_opaque = (keyed == image).all(2)
        is_branch = np.ptp(keyed / bird_drawing.BRANCH_COLOR, axis=2) < 0.03
        assert (mask.dtype, mask.shape) == (bool, (224, 224))
        assert (
            not mask[is_background].any()
            and mask[is_opaque & ~is_branch].mean() > 0.99
            and mask[is_opaque & is_branch].mean() < 0.2
        )
    assert birds.get_mask(birds.create_query_sample(Image.new("RGB", (8, 8)))) is None


def test_dataset_mirrored_samples_flip_masks_and_keypoints():
    birds = Birds(train=1, test=1)
    for sample, mirrored in zip(birds.samples, birds.mirrored, strict=True):
        np.testing.assert_equal(birds.get_mask(mirrored), np.fliplr(birds.get_mask(sample)))
        for name, mirrored_name in (("crown", "crown"), ("left eye", "right eye"), ("right wing", "left wing")):
            x, y = birds.get_keypoints(sample)[KEYPOINTS.index(name)]
            np.testing.assert_equal(birds.get_keypoints(mirrored)[KEYPOINTS.index(mirrored_name)], [224 - x, y])

    annotated = Sample("a", 0, picture=Image.new("RGB", (40, 20)), keypoints=np.array([[1.0, 2], [30, 4], [5, 6]]))
    unannotated = Sample("b", 0, picture=annotated.picture)
    dataset = Dataset(["c"], [annotated, unannotated], Parts.named(["Ear_Left", "tip", "ear_right"]))
    assert dataset.get_keypoints(dataset.mirrored[0]).tolist() == [[35, 6], [10, 4], [39, 2]]
    assert dataset.get_keypoints(dataset.mirrored[1]) is None and dataset.get_mask(dataset.mirrored[0]) is None


def test_birds_after_pickling_are_unchanged():
    birds = Birds(train=1, test=1)
    image = birds.image(birds.samples[0])
    copy = pickle.loads(pickle.dumps(birds))
    assert copy.digest == birds.digest and copy.image(copy.samples[0]) == image


@pytest.mark.parametrize(
    ("settings", "loader"),
    [(BirdsSettings, Birds), (FolderSettings, load_image_directory), (CubSettings, load_cub), (MnistSettings, Mnist)],
)
def test_settings_as_structured_configs_match_loader_defaults(settings, loader):
    parameters = inspect.signature(loader).parameters
    for key, value in OmegaConf.to_container(OmegaConf.structured(settings)).items():
        assert parameters[key].default == (inspect.Parameter.empty if value == "???" else value)


def test_dataset_modules_on_import_do_not_load_torch():
    modules = ", ".join(
        f"cfxlab.data.{name}" for name in ("datasets.image_directory", "prepare", "birds", "datasets.cub", "settings")
    )
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], cwd=ROOT, check=True
    )
