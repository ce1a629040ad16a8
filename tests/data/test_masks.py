"""`dataset.masks`: the encodings, paths, sizes and rotations in which users save masks."""

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFilter

from cfxlab.data.prepare import prepare_dataset
from cfxlab.data.sources import as_dataset
from cfxlab.data.verified_files import UnstableImageError
from cfxlab.errors import UserError
from cfxlab.utils.cache import Cache

EXPECTED = np.zeros((40, 60), bool)
EXPECTED[4:24, 10:34] = True
BINARY = Image.fromarray(EXPECTED.astype(np.uint8) * 255)
LABELS = (EXPECTED * (1 + np.arange(60) // 20)).astype(np.uint8)
IDS = ("cat/1.jpg", "cat/2.jpg", "dog/1.jpg", "dog/2.jpg")


def create_palette_mask(indices, palette):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(palette)
    return image


ENCODINGS = {
    "0 and 255": BINARY,
    "0 and 1": Image.fromarray(EXPECTED.astype(np.uint8)),
    "1 bit": Image.fromarray(EXPECTED),
    "16 bits": Image.fromarray(EXPECTED.astype(np.uint16) * 65535),
    "labels": Image.fromarray(LABELS),
    "labels and void": Image.fromarray(np.where(LABELS == 2, 255, LABELS).astype(np.uint8)),
    "palette": create_palette_mask(LABELS, [0, 0, 0, 128, 0, 0, 0, 0, 64]),
    "palette without black": create_palette_mask(LABELS, [68, 1, 84, 253, 231, 37, 33, 145, 140]),
    "palette with white first": create_palette_mask(~EXPECTED, [255, 255, 255, 0, 0, 0]),
    "opaque RGBA": BINARY.convert("RGBA"),
    "black on transparent": Image.merge("RGBA", [Image.new("L", BINARY.size)] * 3 + [BINARY]),
    "soft": BINARY.filter(ImageFilter.GaussianBlur(1)),
    "half size": BINARY.resize((30, 20), Image.Resampling.NEAREST),
    "square": BINARY.resize((120, 120), Image.Resampling.NEAREST),
}


def save_image(image, path, orientation=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image.save(path, **({"exif": exif} if orientation > 1 else {}))


def write_dataset(root, mask=BINARY, pattern="masks/{}.png", orientations=(1, 1, 1, 1)):
    for index, (name, orientation) in enumerate(zip(IDS, orientations, strict=True)):
        save_image(Image.new("RGB", BINARY.size, (50 * index, 0, 0)), root / "images" / name, orientation)
        save_image(mask, root / pattern.format(name.removesuffix(".jpg")))


def load_dataset(root, masks="masks"):
    return prepare_dataset(as_dataset(root / "images", masks=root / masks), Cache(root / "cache"))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_get_mask_any_encoding_returns_object(tmp_path, encoding):
    write_dataset(tmp_path, ENCODINGS[encoding])
    dataset = load_dataset(tmp_path)
    mask = dataset.get_mask(dataset.samples[0])
    assert dataset.has_user_masks and mask.dtype == bool
    assert np.count_nonzero(mask != EXPECTED) <= (4 if encoding == "soft" else 0)
    np.testing.assert_equal(dataset.get_mask(dataset.mirrored[0]), np.fliplr(mask))


@pytest.mark.parametrize(
    ("pattern", "directory"),
    [
        ("masks/{}.jpg.png", "masks"),
        ("masks/{}.PNG", "masks"),
        ("masks/{}.bmp", "masks"),
        ("masks/{}_mask.png", "masks"),
        ("images/masks/{}.png", "images/masks"),
        ("images/{}_mask.png", "images"),
    ],
)
def test_attach_masks_other_names_or_inside_root_matches_every_image(tmp_path, pattern, directory):
    write_dataset(tmp_path, pattern=pattern)
    dataset = load_dataset(tmp_path, directory)
    assert dataset.classes == ["cat", "dog"]
    assert [sample.mask_path for sample in dataset.samples] == [tmp_path / pattern.format(name[:-4]) for name in IDS]


def test_attach_masks_list_of_paths_and_missing_file_returns_none_for_it(tmp_path):
    write_dataset(tmp_path)
    (tmp_path / "masks/dog/2.png").unlink()
    dataset = as_dataset([tmp_path / "images" / name for name in IDS[2:]], masks=tmp_path / "masks")
    assert [sample.mask_path for sample in dataset.samples] == [tmp_path / "masks/dog/1.png", None]
    assert dataset.get_mask(dataset.samples[1]) is None and dataset.get_mask_hash(dataset.samples[1]) == ""


@pytest.mark.parametrize("is_upright", [False, True])
def test_get_mask_exif_rotated_images_returns_upright_mask(tmp_path, is_upright):
    write_dataset(tmp_path, orientations=(6, 8, 3, 1))
    expected = [np.rot90(EXPECTED, turns) for turns in (-1, 1, 2, 0)]
    for name, mask in zip(IDS, expected, strict=True) if is_upright else ():
        save_image(Image.fromarray(mask), (tmp_path / "masks" / name).with_suffix(".png"))
    dataset = load_dataset(tmp_path)
    np.testing.assert_equal(list(map(dataset.get_mask, dataset.samples)), expected)


@pytest.mark.parametrize(
    ("mask", "pattern", "message"),
    [
        (BINARY, "other/{}.png", "no directory"),
        (BINARY, "masks/{}x.png", "must be at cat/1.png"),
        (BINARY.resize((30, 50)), "masks/{}.png", "is 30 × 50 pixels, but its image is 60 × 40"),
        (Image.fromarray(~EXPECTED), "masks/{}.png", "look inverted"),
        (Image.fromarray((2 - EXPECTED).astype(np.uint8)), "masks/{}.png", "background must be 0"),
        (Image.new("L", BINARY.size), "masks/{}.png", "is empty"),
    ],
)
def test_prepare_dataset_unusable_masks_raises_user_error(tmp_path, mask, pattern, message):
    write_dataset(tmp_path, mask, pattern)
    with pytest.raises(UserError, match=message):
        load_dataset(tmp_path)


def test_attach_masks_one_file_for_two_images_raises_user_error(tmp_path):
    write_dataset(tmp_path, pattern="other/{}.png")
    save_image(BINARY, tmp_path / "masks/1.png")
    with pytest.raises(UserError, match=r"matches both cat/1\.jpg and dog/1\.jpg"):
        load_dataset(tmp_path)


def test_annotation_hashes_edited_mask_changes_only_mask_hash(tmp_path):
    write_dataset(tmp_path)
    before = load_dataset(tmp_path)
    save_image(BINARY.rotate(180), tmp_path / "masks/cat/1.png")
    after = load_dataset(tmp_path)
    without_masks = prepare_dataset(as_dataset(tmp_path / "images"), Cache(tmp_path / "cache"))
    assert before.annotation_hashes["masks"] != after.annotation_hashes["masks"]
    assert before.digest == after.digest == without_masks.digest
    assert not without_masks.annotation_hashes and not without_masks.has_user_masks
    with pytest.raises(UnstableImageError, match="The mask"):
        before.get_mask(before.samples[0])
