"""High-bit-depth images. The tests encode the files themselves, since Pillow can't write them."""

import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps

from cfxlab.data.datasets.image_directory import load_image_directory
from cfxlab.data.images.high_bit_depth import read_high_bit_depth_values
from cfxlab.data.prepare import prepare_dataset
from cfxlab.data.verified_files import compute_file_hash
from cfxlab.errors import UserError
from cfxlab.utils.cache import Cache


def write_png(path, values):
    def encode_chunk(chunk_type, content):
        return (
            struct.pack(">I", len(content)) + chunk_type + content + struct.pack(">I", zlib.crc32(chunk_type + content))
        )

    height, width, channels = values.shape
    header = struct.pack(">2I5B", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n"
        + encode_chunk(b"IHDR", header)
        + encode_chunk(b"IDAT", zlib.compress(rows))
        + encode_chunk(b"IEND", b"")
    )


def write_tiff(path, values, dtype, deflate=False, orientation=1):
    order = dtype[0]
    (height, width, channels) = values.shape
    strip = values.astype(dtype).tobytes()
    strip = zlib.compress(strip) if deflate else strip
    strip += b"\0" * (len(strip) % 2)
    tags = {256: width, 257: height, 258: 8 * int(dtype[2]), 259: 8 if deflate else 1, 262: 1 if channels == 1 else 2}
    tags |= {273: 8, 274: orientation, 277: channels, 278: height, 279: len(strip), 339: " uif".index(dtype[1])}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    header = {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HI", 42, 8 + len(strip))
    path.write_bytes(header + strip + struct.pack(f"{order}H", len(tags)) + entries + bytes(4))


def write_ppm(path, values, white=65535):
    height, width, channels = values.shape
    path.write_bytes(
        f"P{5 if channels == 1 else 6} {width} {height} {white}\n".encode() + values.astype(">u2").tobytes()
    )


def create_scenes(channels=1):
    """Return a bright and a dark 8-bit scene. Scaled independently, the dark one would be too bright."""
    bright = np.random.default_rng(0).integers(0, 256, (6, 8, channels))
    bright[0, :2] = [[0], [255]]
    return {"bright": bright, "dark": bright // 20}


def load_dataset(directory, **settings):
    return prepare_dataset(load_image_directory(directory, **settings), Cache(directory / ".cache"))


def assert_matches_scene(image, scene):
    assert image.mode == "RGB"
    np.testing.assert_allclose(np.asarray(image).astype(int), np.broadcast_to(scene, (*scene.shape[:2], 3)), atol=1)


def create_tiff_writer(dtype, **options):
    return lambda path, values: write_tiff(path, values, dtype, **options)


SIXTEEN_BIT_WRITERS = [
    write_png,
    write_ppm,
    create_tiff_writer("<u2"),
    create_tiff_writer(">u2"),
    create_tiff_writer("<u2", deflate=True),
    create_tiff_writer(">u2", deflate=True),
]


@pytest.mark.parametrize(
    ("write", "channels", "black", "white"),
    [
        *(
            (write, channels, 0, 2**bits - 1)
            for write in SIXTEEN_BIT_WRITERS
            for channels in (1, 3)
            for bits in (8, 10, 12, 14, 16)
        ),
        *((create_tiff_writer("<i4"), 1, 0, 2**bits - 1) for bits in (8, 12, 16, 20, 31)),
        (create_tiff_writer("<u4"), 1, 0, 2**32 - 1),
        (create_tiff_writer("<i2"), 1, -1024, 3071),
        *((create_tiff_writer("<f4"), 1, 0, white) for white in (1, 255, 4095, 65535, 3.7, 0.002)),
        (create_tiff_writer(">f4"), 1, -1, 1),
        (create_tiff_writer("<f4"), 1, -2.1, 2.6),
        (lambda path, values: write_ppm(path, values, 4095), 1, 0, 4095),
        (lambda path, values: write_ppm(path, values, 1000), 3, 0, 1000),
    ],
)
def test_dataset_image_at_any_bit_depth_matches_8_bit_scene(tmp_path, write, channels, black, white):
    (tmp_path / "images").mkdir()
    expected = create_scenes(channels)
    for name, scene in expected.items():  # Pillow detects the format from the content
        write(tmp_path / f"images/{name}.tif", black + scene / 255 * (white - black))
    query = expected["dark"][::-1]
    write(tmp_path / "query.tif", black + query / 255 * (white - black))

    for _ in ("cold", "warm"):
        dataset = load_dataset(tmp_path / "images")
        for sample, scene in zip(dataset.samples, expected.values(), strict=True):
            assert_matches_scene(dataset.image(sample), scene)
            assert dataset.create_query_sample(sample.path) is sample
    assert_matches_scene(dataset.image(dataset.mirrored[1]), expected["dark"][:, ::-1])
    assert_matches_scene(dataset.image(dataset.create_query_sample(tmp_path / "query.tif")), query)
    with Image.open(tmp_path / "query.tif") as image:
        assert_matches_scene(dataset.image(dataset.create_query_sample(image)), query)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("opaque", [4095, 65535])
def test_dataset_image_with_16_bit_alpha_composites_on_white(tmp_path, channels, opaque):
    scene = create_scenes(channels)["bright"]
    alpha = np.full((6, 8, 1), opaque)
    alpha[3:] = 0
    write_png(tmp_path / "a.png", np.dstack([scene * 4095 // 255, alpha]))
    dataset = load_dataset(tmp_path)
    assert_matches_scene(dataset.image(dataset.samples[0]), np.where(alpha, scene, 255))


@pytest.mark.parametrize("channels", [1, 3])
def test_dataset_image_with_exif_orientation_rotates_once(tmp_path, channels):
    scene = create_scenes(channels)["bright"]
    write_tiff(tmp_path / "a.tif", scene * 4095 // 255, "<u2", orientation=6)
    dataset = load_dataset(tmp_path)
    assert_matches_scene(dataset.image(dataset.samples[0]), np.rot90(scene, -1))


def test_dataset_image_with_overshoot_or_nan_clips_values(tmp_path):
    write_tiff(tmp_path / "a.tif", np.array([[[-0.01], [0.2], [1.02], [np.nan], [np.inf]]]), "<f4")
    dataset = load_dataset(tmp_path)
    assert np.asarray(dataset.image(dataset.samples[0]))[0, :, 0].tolist() == [0, 51, 255, 0, 255]


def test_prepare_dataset_with_mixed_number_formats_scales_each(tmp_path):
    scene = create_scenes()["bright"]
    Image.fromarray(scene[..., 0].astype(np.uint8)).save(tmp_path / "a.png")
    write_png(tmp_path / "b.png", scene * 4095 // 255)
    write_tiff(tmp_path / "c.tif", scene / 255, "<f4")
    dataset = load_dataset(tmp_path)
    for sample in dataset.samples:
        assert_matches_scene(dataset.image(sample), scene)
    assert dataset.samples[0].digest == compute_file_hash(tmp_path / "a.png")


def test_create_query_sample_in_memory_uses_dataset_range(tmp_path, capsys):
    bright, dark = create_scenes(3).values()
    write_png(tmp_path / "a.png", bright * 4095 // 255)
    dataset = load_dataset(tmp_path)
    gray = dark[..., :1]
    for values in ((gray * 16).astype(np.uint16), (gray * 16).astype(np.float32), (gray / 255).astype(np.float32)):
        assert_matches_scene(dataset.image(dataset.create_query_sample(Image.fromarray(values[..., 0]))), gray)
    capsys.readouterr()
    dataset.create_query_sample(Image.fromarray(np.full((2, 2), 9000, np.uint16)))
    assert "clipped" in capsys.readouterr().err
    with Image.open(tmp_path / "a.png") as image:  # a modified image is not reread from its file
        image.paste((9, 9, 9), (0, 0, 8, 6))
        assert ImageOps.grayscale(dataset.image(dataset.create_query_sample(image))).getextrema() == (9, 9)


def test_prepare_dataset_with_levels_logs_and_hashes_them(tmp_path, capsys):
    write_png(tmp_path / "a.png", np.full((4, 4, 1), 1000))
    inferred = load_dataset(tmp_path)
    log = capsys.readouterr().err
    assert "1023 as white" in log and "dataset.white_level" in log

    settings = {}, {"white_level": 4000}, {"white_level": 2000, "black_level": 800}, {"white_level": 65535}
    datasets = [load_dataset(tmp_path, **setting) for setting in settings]
    assert [dataset.image(dataset.samples[0]).getpixel((0, 0))[0] for dataset in datasets] == [249, 64, 42, 4]
    assert len({dataset.digest for dataset in datasets}) == 4
    assert datasets[3].samples[0].digest == compute_file_hash(tmp_path / "a.png")  # as stored runs have it
    assert (
        load_dataset(tmp_path, white_level=1023).digest == prepare_dataset(inferred, Cache()).digest == inferred.digest
    )

    write_png(tmp_path / "b.png", np.full((4, 4, 1), 3000))  # a brighter image changes how the first is read
    assert load_dataset(tmp_path).samples[0].digest != inferred.samples[0].digest
    for invalid in (0, "12 bits", float("nan")):
        with pytest.raises(UserError, match=r"dataset\.white_level must be"):
            load_dataset(tmp_path, white_level=invalid)


def read_values(path):
    with Image.open(path) as image:
        return read_high_bit_depth_values(image, from_file=True)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_values_with_exif_orientation_matches_pillow(tmp_path, orientation):
    scene = create_scenes(3)["bright"]
    write_tiff(tmp_path / "a.tif", scene * 256 + (255 - scene), "<u2", orientation=orientation)
    with Image.open(tmp_path / "a.tif") as image:
        high_bytes = np.asarray(ImageOps.exif_transpose(image)).astype(np.uint16)
    np.testing.assert_array_equal(read_values(tmp_path / "a.tif"), high_bytes * 256 + (255 - high_bytes), strict=True)


@pytest.mark.parametrize("compression", [None, "deflate"])
def test_read_values_with_separate_planes_returns_channels_last(tmp_path, compression):
    values = np.random.default_rng(0).integers(0, 2**16, (6, 8, 3), np.uint16)
    planes = np.moveaxis(values, 2, 0).copy()
    content = imagecodecs.tiff_encode(planes, photometric="rgb", planarconfig="separate", compression=compression)
    (tmp_path / "a.tif").write_bytes(content)
    expected = (values >> 8) * 257 if compression else values  # as in the content hashes of stored runs
    np.testing.assert_array_equal(read_values(tmp_path / "a.tif"), expected, strict=True)
