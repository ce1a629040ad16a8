"""Loading, validating and preprocessing image files."""

import errno
import json
import os
import warnings

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms

from cfxlab.data.datasets.image_directory import load_image_directory
from cfxlab.data.images import io as image_io
from cfxlab.data.images.io import load_image
from cfxlab.data.images.preprocess import Preprocess
from cfxlab.data.prepare import prepare_dataset
from cfxlab.data.verified_files import compute_file_hash
from cfxlab.errors import UserError
from cfxlab.utils.cache import Cache, compute_hash

ORANGE = Image.new("RGB", (16, 12), (200, 100, 50))


@pytest.mark.parametrize(
    ("name", "image", "color"),
    [
        ("gray.jpg", Image.new("L", (16, 12), 90), (90, 90, 90)),
        ("opaque.png", ORANGE.convert("RGBA"), (200, 100, 50)),
        ("clear.png", Image.new("RGBA", (16, 12), (0, 0, 0, 0)), (255, 255, 255)),
        ("gray alpha.png", Image.new("LA", (16, 12), (0, 128)), (127, 127, 127)),
        ("palette.gif", ORANGE.quantize(), (200, 100, 50)),
        ("cmyk.JPG", ORANGE.convert("CMYK"), (200, 100, 50)),
        ("16-bit.png", Image.fromarray(np.full((12, 16), 257 * 90, np.uint16)), (90, 90, 90)),
        ("16-bit.TIFF", Image.fromarray(np.full((12, 16), 257 * 90, np.uint16)), (90, 90, 90)),
        ("鳥 1.webp", ORANGE, (200, 100, 50)),
    ],
)
def test_load_image_in_any_mode_returns_rgb_color(tmp_path, name, image, color):
    image.save(tmp_path / name)
    (sample,) = load_image_directory(tmp_path).samples
    loaded = load_image(sample.path)
    assert (loaded.mode, loaded.size) == ("RGB", (16, 12))
    assert loaded.getpixel((5, 5)) == pytest.approx(color, abs=3)


@pytest.mark.parametrize("suffix", ["png", "tiff"])
@pytest.mark.parametrize("frame", ["upright", "stored"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_attach_keypoints_with_exif_orientation_follows_pixels(tmp_path, orientation, frame, suffix):
    image = Image.new("RGB", (40, 20))
    exif = Image.Exif()
    image.putpixel((30, 4), (255, 255, 255))
    exif[0x0112] = orientation
    image.save(tmp_path / f"a.{suffix}", exif=exif)
    image.info["exif"] = exif.tobytes()
    annotated = ImageOps.exif_transpose(image) if frame == "upright" else image
    x, y = annotated.getbbox()[:2]
    coco = {
        "images": [{"id": 1, "file_name": f"a.{suffix}", "width": annotated.width, "height": annotated.height}],
        "categories": [{"id": 1, "keypoints": ["spot"]}],
        "annotations": [{"image_id": 1, "category_id": 1, "keypoints": [x + 0.5, y + 0.5, 2]}],
    }
    (tmp_path / "k.json").write_text(json.dumps(coco))
    # The annotated size reveals a 90° rotation. A 180° rotation or a flip needs keypoint_frame.
    dataset = load_image_directory(tmp_path, tmp_path / "k.json", keypoint_frame=frame if orientation < 5 else None)
    sample = dataset.samples[0]
    assert dataset.get_image_size(sample) == dataset.image(sample).size
    assert dataset.image(sample).getpixel(tuple(sample.keypoints[0].astype(int))) == (255, 255, 255)


@pytest.mark.parametrize("size", [(500, 333), (301, 457), (256, 256)])
@pytest.mark.parametrize("antialias", [True, False])
def test_preprocess_crop_matches_torchvision_and_keypoints_follow(size, antialias):
    pixels = np.array(Image.fromarray(np.random.default_rng(0).integers(0, 200, (30, 30, 3), np.uint8)).resize(size))
    pixels[150:156, 120:126] = 255
    preprocess = Preprocess(224, 256, antialias=antialias)
    crop = preprocess.crop_to_tensor(Image.fromarray(pixels)).float()
    expected = transforms.CenterCrop(224)(
        transforms.Resize(256, antialias=antialias)(torch.from_numpy(pixels).permute(2, 0, 1).float())
    )
    assert (crop - expected).abs().max() < 2
    (x, y), outside = preprocess.normalize_keypoints(np.array([[123.0, 153.0], [1, 1]]), *size) * 224
    assert crop[:, int(y), int(x)].min() > 250 and np.isnan(outside).all()


def test_prepare_dataset_with_extra_and_corrupt_files_keeps_other_samples(image_root):
    def summarize_dataset():
        dataset = prepare_dataset(load_image_directory(image_root), Cache())
        return (
            dataset.classes,
            [(sample.id, sample.label, sample.split) for sample in dataset.samples],
            list(dataset.damaged),
        )

    classes, clean, _ = summarize_dataset()
    assert [split for _, _, split in clean].count("test") == 9
    for name in (
        ".DS_Store",
        "1 red/._3.png",
        "1 red/Thumbs.db",
        "__MACOSX/a/1.png",
        ".ipynb_checkpoints/1.png",
        "1 red/empty.jpg",
    ):
        (image_root / name).parent.mkdir(exist_ok=True, parents=True)
        (image_root / name).touch()
    (image_root / "2 green/truncated.png").write_bytes((image_root / "2 green/0.png").read_bytes()[:100])
    (image_root / "3 blue/loop").symlink_to(image_root)
    assert summarize_dataset() == (classes, clean, ["1 red/empty.jpg", "2 green/truncated.png"])


@pytest.mark.parametrize(
    "error", [MemoryError(), OSError(errno.EIO, "Input/output error"), OSError("decoder error -9")]
)
@pytest.mark.parametrize("failure_count", [1, 99])
def test_prepare_dataset_with_transient_error_does_not_cache_it(
    image_root, tmp_path, monkeypatch, error, failure_count
):
    cache = Cache(tmp_path / "cache")
    real_open = Image.open
    remaining_failures = iter(range(failure_count))

    def open_with_failures(path, **options):
        if path == image_root / "1 red/3.png" and next(remaining_failures, None) is not None:
            raise error
        return real_open(path, **options)

    dataset = load_image_directory(image_root)
    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", open_with_failures)
        assert list(prepare_dataset(dataset, cache).damaged) == ([] if failure_count == 1 else ["1 red/3.png"])
    retried = prepare_dataset(dataset, cache)
    assert (
        not retried.damaged
        and retried.digest == prepare_dataset(load_image_directory(image_root), Cache(tmp_path / "cold")).digest
    )
    monkeypatch.setattr(Image, "open", None)  # images that were read once are not decoded again
    assert prepare_dataset(dataset, cache).digest == retried.digest


def test_prepare_dataset_with_legacy_error_cache_ignores_it(image_root, tmp_path):
    cache = Cache(tmp_path / "cache")
    dataset = load_image_directory(image_root)
    key = compute_hash(
        "damaged", [(sample.id, str(sample.path), compute_file_hash(sample.path)) for sample in dataset.samples]
    )
    cache.put("tables", key, {"json": np.frombuffer(b'{"1 red/3.png": "MemoryError"}', np.uint8)})
    assert len(prepare_dataset(dataset, cache).samples) == 36


def test_prepare_dataset_leaves_argument_unmodified(image_root, tmp_path):
    (image_root / "1 red/empty.jpg").touch()
    dataset = load_image_directory(image_root)
    filters = list(warnings.filters)
    unsplit = dataset.digest
    assert prepare_dataset(dataset, Cache(tmp_path / "cache")).digest != unsplit
    assert (len(dataset.samples), dataset.damaged, dataset.split("test"), warnings.filters) == (37, {}, [], filters)


def test_load_image_directory_with_split_directories_follows_them(tmp_path):
    for name in ("Train/cat/1.png", "Train/dog/nested/1.png", "val/cat/1.png", "TEST/dog/1.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        ORANGE.save(tmp_path / name)
    dataset = load_image_directory(tmp_path)
    assert [(dataset.classes[sample.label], sample.split) for sample in dataset.samples] == [
        ("dog", "test"),
        ("cat", "train"),
        ("dog", "train"),
        ("cat", "test"),
    ]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_load_image_over_pixel_limit_raises_before_decoding(tmp_path):
    Image.new("1", (11_000, 11_000)).save(tmp_path / "huge.png")
    with pytest.raises(UserError, match=f"huge.png: it is over the limit of {image_io.MAX_PIXELS:,}"):
        load_image(tmp_path / "huge.png")


@pytest.mark.parametrize(
    ("suffix", "options"),
    [("jpg", {}), ("jpg", {"restart_marker_blocks": 3}), ("jpg", {"progressive": True}), ("png", {})],
)
def test_prepare_dataset_with_integrity_check_skips_same_images(tmp_path, monkeypatch, suffix, options):
    rng = np.random.default_rng(0)
    directory = tmp_path / "images" / "class"
    directory.mkdir(parents=True)
    Image.fromarray(rng.integers(0, 256, (96, 96, 3), np.uint8)).save(directory / f"intact.{suffix}", **options)
    Image.fromarray(rng.integers(0, 4096, (8, 8), np.uint16)).save(directory / "16-bit.png")
    content = (directory / f"intact.{suffix}").read_bytes()
    for index, start in enumerate(rng.integers(700, len(content) - 100, 20)):
        (directory / f"truncated {index}.{suffix}").write_bytes(content[: start if index else 0])
        (directory / f"corrupt {index}.{suffix}").write_bytes(content[:start] + rng.bytes(90) + content[start + 90 :])
    decoded = prepare_dataset(load_image_directory(directory.parent), Cache(tmp_path / "decoded"))

    monkeypatch.setattr("cfxlab.data.prepare.MAX_DECODED_IMAGES", 0)
    checked = prepare_dataset(load_image_directory(directory.parent), Cache(tmp_path / "checked"))
    assert (checked.damaged, checked.levels, checked.digest) == (decoded.damaged, decoded.levels, decoded.digest)
    assert len(checked.damaged) >= 20 and checked.levels
    assert image_io.passes_integrity_check(directory / f"intact.{suffix}") == ("progressive" not in options)


def test_prepare_dataset_after_edit_with_same_size_and_mtime_rehashes(image_root, tmp_path, monkeypatch):
    monkeypatch.setattr("cfxlab.data.prepare.MIN_FILE_AGE_SECONDS", -1)
    cache = Cache(tmp_path / "cache")
    path = image_root / "1 red/edited.bmp"
    ORANGE.save(path)
    first = prepare_dataset(load_image_directory(image_root), cache).digest
    status = path.stat()
    with monkeypatch.context() as patch:
        patch.setattr("cfxlab.data.base.compute_file_hash", None)
        assert prepare_dataset(load_image_directory(image_root), cache).digest == first
    ImageOps.invert(ORANGE).save(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    assert (
        first
        != prepare_dataset(load_image_directory(image_root), cache).digest
        == prepare_dataset(load_image_directory(image_root), Cache(tmp_path)).digest
    )
