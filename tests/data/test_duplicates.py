"""The comparison that tells copies from the frames of a fixed camera."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw, ImageOps

from cfxlab.data import duplicates
from cfxlab.data.base import Dataset, Sample
from cfxlab.data.duplicates import DuplicateChecker, find_duplicate_clusters
from cfxlab.data.images.comparison import is_same_image
from cfxlab.data.sources import as_dataset
from cfxlab.utils.cache import Cache

SIZE = (192, 160)


def capture_frame(seed, exposure, *, noise=3, defect=None):
    """Return a frame of the scene `seed`, with the sensor noise of `exposure` and a scratch of the RGB `defect`."""
    rng = np.random.default_rng(seed)
    scene = Image.fromarray(rng.integers(60, 160, (5, 5, 3), np.uint8)).resize(SIZE, Image.Resampling.BICUBIC)
    if seed % 2:
        ImageDraw.Draw(scene).circle((40, 40), 25, (220, 200, 40), "black", 2)
    scratch = Image.new("1", SIZE)
    x, y = rng.integers(80, 130, 2)
    ImageDraw.Draw(scratch).line((x, y, x + 20, y + 6), 1, 2)
    pixels = np.asarray(scene) + np.asarray(scratch)[..., None] * np.array(defect or 0)
    pixels = pixels + np.random.default_rng(exposure).normal(0, noise, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def reencode_image(image, file_format, quality):
    file = io.BytesIO()
    image.save(file, file_format, quality=quality)
    return Image.open(file).convert("RGB")


@pytest.mark.parametrize("seed", range(4))
def test_is_same_image_reencoded_resized_or_mirrored_returns_true(seed):
    image = capture_frame(seed, 0)
    copies = [reencode_image(image, "jpeg", quality) for quality in (50, 75, 95)]
    copies += [reencode_image(image, "webp", 80), ImageOps.mirror(image), image.resize((96, 80)).resize(SIZE)]
    copies += [image.resize((300, 250)), reencode_image(ImageOps.mirror(image).resize((100, 100)), "jpeg", 80)]
    assert [is_same_image(image, copy) for copy in copies] == [True] * len(copies)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("defect", [(35, 35, 35), (-35, -35, -35), (90, -45, 0)])
def test_is_same_image_frames_with_scratch_returns_false(seed, defect):
    assert not is_same_image(capture_frame(seed, 0, noise=0), capture_frame(seed, 1, noise=0, defect=defect))
    assert not is_same_image(capture_frame(seed, 0), capture_frame(seed, 1, defect=defect))


def test_is_duplicate_frames_with_independent_noise_returns_false():
    images = [capture_frame(0, 0), capture_frame(0, 0), capture_frame(0, 1)]
    first, *others = samples = [Sample(str(index), 0, picture=image) for index, image in enumerate(images)]
    checker = DuplicateChecker(Dataset(["a"], samples))
    assert [checker.is_duplicate(first, other) for other in others] == [True, False]


def test_find_duplicate_clusters_copies_among_distinct_files_returns_each_cluster(tmp_path):
    for seed in range(8):
        capture_frame(seed, 0).save(tmp_path / f"{seed}.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    capture_frame(0, 0).save(tmp_path / "0-identical.png")
    capture_frame(1, 0).resize((403, 301)).save(tmp_path / "1-resized.jpg", quality=80)
    ImageOps.mirror(capture_frame(1, 0)).save(tmp_path / "1-mirrored.webp", quality=90)
    capture_frame(3, 0).rotate(90, expand=True).save(tmp_path / "3-rotated.jpg", exif=exif, quality=90)
    capture_frame(2, 1).save(tmp_path / "next-frame.png")
    dataset = as_dataset(tmp_path)
    for _ in range(2):  # the second call reads the cache
        clusters = find_duplicate_clusters(dataset, dataset.samples, Cache(tmp_path / "cache"))
        assert ["".join(sample.id[0] for sample in cluster) for cluster in clusters] == ["00", "111", "33"]
    assert find_duplicate_clusters(dataset, [], Cache(tmp_path / "cache")) == []


@pytest.mark.parametrize("are_copies", [True, False])
def test_find_duplicate_clusters_many_similar_images_compares_linearly_many_pairs(tmp_path, monkeypatch, are_copies):
    if are_copies:
        images = [reencode_image(capture_frame(0, 0), "jpeg", quality) for quality in range(60, 100)]
    else:
        images = [capture_frame(0, exposure) for exposure in range(40)]
    comparisons = []
    monkeypatch.setattr(duplicates, "is_same_image", lambda *pair: comparisons.append(pair) or is_same_image(*pair))
    dataset = as_dataset(images)
    clusters = find_duplicate_clusters(dataset, dataset.samples, Cache(tmp_path))
    assert clusters == ([dataset.samples] if are_copies else [])
    assert len(comparisons) < len(images)


def test_find_duplicate_clusters_copy_among_fixed_camera_frames_returns_it(tmp_path):
    images = [capture_frame(0, exposure) for exposure in range(30)]
    dataset = as_dataset([*images, ImageOps.mirror(images[-1])])
    assert find_duplicate_clusters(dataset, dataset.samples, Cache(tmp_path)) == [dataset.samples[-2:]]
