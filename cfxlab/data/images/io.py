"""Load image files in any supported format as upright 8-bit RGB."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from cfxlab.data.images.high_bit_depth import read_high_bit_depth_values
from cfxlab.data.images.intensity import UINT16_MAX, IntensityRange, ValueRange, select_intensity_range
from cfxlab.data.images.orientation import get_upright_size
from cfxlab.errors import UserError, require, summarize_error

MAX_PIXELS = 120_000_000
# Pillow passes some other formats, such as EPS, to external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
# HEIC files can't be read. They are listed so that they are reported rather than ignored.
SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".avif",
    ".heic", ".heif",
)  # fmt: skip
UINT16_RANGE = IntensityRange(0, UINT16_MAX)
JPEG_MARKER_PREFIX = 0xFF
JPEG_SCAN_MARKERS = bytes([0, *range(0xD0, 0xD8)])  # an escaped 0xFF, and the restart markers
JPEG_END_MARKER = b"\xd9"
MIN_DRAFT_ZOOM = 2  # a JPEG is decoded at no less than this multiple of a thumbnail's size


class FileProperties(NamedTuple):
    """How an image is stored. `format` and `mode` have Pillow's names, and are empty for an image without a file."""

    format: str
    mode: str
    width: int
    height: int


def is_image_file(path: Path) -> bool:
    """Return whether `path` has an image extension and is not hidden."""
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".")


@contextmanager
def open_image(path: Path | BinaryIO, subject: str = "photo") -> Iterator[ImageFile.ImageFile]:
    """Open an image without decoding it. Any error but `MemoryError`, here or in the block, becomes a `UserError`."""
    Image.init()
    try:
        with Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN]) as image:
            require(image.width * image.height <= MAX_PIXELS, f"it is over the limit of {MAX_PIXELS:,} pixels")
            yield image
    except MemoryError:
        raise  # the file may be valid, and the caller may retry with a smaller batch
    except Exception as error:  # each decoder raises its own exception types
        name = path.name if hasattr(path, "read") else path
        # Records store this text as their `reason`.
        raise UserError(f"Cannot read the {subject} {name}: {summarize_error(error)}") from error


def load_image(path: Path | BinaryIO, thumbnail: bool = False, *, levels: IntensityRange | None = None) -> Image.Image:
    """Load an image as upright 8-bit RGB.

    Args:
        path: The file, or a binary stream with a `name`.
        thumbnail: Whether a JPEG may be decoded at an eighth of its size.
        levels: The intensity range of a high-bit-depth image. None infers it from this image alone, whereas
            `Dataset.image` passes that of the whole dataset.
    """
    with open_image(path) as image:
        if thumbnail:
            image.draft(None, (1, 1))
        return _decode_to_rgb(image, read_high_bit_depth_values(image, from_file=True), levels)


def load_thumbnail(
    file: Path | BinaryIO, side: int, *, levels: IntensityRange | None = None
) -> tuple[Image.Image, FileProperties]:
    """Return `load_image(file)` resized to a square, and the file's properties. A JPEG is decoded at a reduced size.

    Args:
        file: The file, or a binary stream with a `name`.
        side: The width and height of the result.
        levels: As in `load_image`.
    """
    with open_image(file) as image:
        properties = FileProperties("JPEG" if image.format == "MPO" else image.format or "", image.mode, *image.size)
        if draft := image.draft(None, (MIN_DRAFT_ZOOM * side,) * 2):
            # The box excludes the padding of a size that the reduction does not divide.
            thumbnail = image.resize((side, side), Image.Resampling.BILINEAR, draft[1])
            return _decode_to_rgb(thumbnail, None, None), properties
        rgb = _decode_to_rgb(image, read_high_bit_depth_values(image, from_file=True), levels)
        return rgb.resize((side, side), Image.Resampling.BILINEAR), properties


def convert_to_rgb(image: Image.Image | np.ndarray, *, levels: IntensityRange | None = None) -> Image.Image:
    """Return an upright 8-bit RGB copy of `image`, with any transparency composited on white.

    Args:
        image: A PIL image in any mode, or high-bit-depth values [h, w], [h, w, 3] or [h, w, 4].
        levels: As in `load_image`.
    """
    if isinstance(image, np.ndarray):
        levels = levels or select_intensity_range(_compute_value_range(image), {})
        return _composite_on_white(_scale_to_uint8(image, levels))
    return _decode_to_rgb(image, read_high_bit_depth_values(image), levels)


def read_value_range(source: Path | BinaryIO | Image.Image | np.ndarray) -> ValueRange | None:
    """Return the value range of a high-bit-depth image, or None for 8 bits. Raise `UserError` for a corrupt file."""
    if isinstance(source, np.ndarray):
        return _compute_value_range(source)
    if isinstance(source, Image.Image):
        values = read_high_bit_depth_values(source)
    else:
        with open_image(source) as image:
            image.draft(None, (1, 1))  # decoding a JPEG at an eighth of its size is enough to detect corruption
            if (values := read_high_bit_depth_values(image, from_file=True)) is None:
                _decode_to_rgb(image, None, None)
    return None if values is None else _compute_value_range(values)


def passes_integrity_check(path: Path) -> bool:
    """Return whether `path` is an 8-bit JPEG or PNG that can be verified as intact without decoding it.

    False is inconclusive: `read_value_range` must then decide.
    """
    with suppress(UserError), open_image(path) as image:
        if image.format == "PNG" and image.tile[0].args == image.mode:  # at other bit depths, the two differ
            image.verify()  # the checksum of every chunk
            return True
        if image.format == "JPEG":
            # After the header, a decoder fails only at an unexpected marker or a missing end marker.
            content = np.frombuffer(image.fp.read(), np.uint8)  # type: ignore[union-attr]
            markers = content[1:][content[:-1] == JPEG_MARKER_PREFIX].tobytes()
            return markers.translate(None, JPEG_SCAN_MARKERS) == JPEG_END_MARKER
    return False


def find_source_file(image: Image.Image) -> Path | None:
    """Return the file of an unmodified `image`, if its format can store more bits than Pillow keeps."""
    name = getattr(image, "filename", None)
    if not (name and image.format in ("PNG", "TIFF", "PPM")):
        return None
    try:
        with open_image(Path(name)) as stored_image:
            is_unmodified = ImageOps.exif_transpose(stored_image) == ImageOps.exif_transpose(image)
    except UserError:  # the file was removed or changed, so the image in memory is used
        return None
    return Path(name) if is_unmodified else None


def read_size_and_orientation(path: Path, subject: str = "photo") -> tuple[tuple[int, int], int]:
    """Return the width and height of the pixels as the file stores them, and its EXIF orientation."""
    with open_image(path, subject) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        # Pillow reports a TIFF's size with the orientation already applied.
        return get_upright_size(image.size, orientation if image.format == "TIFF" else 1), orientation


def encode_png(image: Image.Image) -> bytes:
    """Encode `image` as a PNG file."""
    file = io.BytesIO()
    image.save(file, "png", compress_level=1)  # on natural images, higher levels save 10% and take much longer
    return file.getvalue()


def _compute_value_range(values: np.ndarray) -> ValueRange:
    return ValueRange.from_values(values if values.ndim == 2 else values[..., :3])


def _decode_to_rgb(image: Image.Image, values: np.ndarray | None, levels: IntensityRange | None) -> Image.Image:
    """Convert `image` to upright RGB. `values` is its result from `read_high_bit_depth_values`."""
    if values is not None:
        levels = levels or select_intensity_range(_compute_value_range(values), {})
    if values is None or levels is None or (values.ndim == 3 and levels == UINT16_RANGE):
        image = ImageOps.exif_transpose(image)  # Pillow itself reads color that uses all 16 bits
        if image.mode == "I":  # a PGM file that states its white level, which Pillow has scaled to 16 bits
            image = Image.fromarray(UINT16_RANGE.to_uint8(np.asarray(image)))
    else:
        image = _scale_to_uint8(values, levels)
    return _composite_on_white(image)


def _scale_to_uint8(values: np.ndarray, levels: IntensityRange) -> Image.Image:
    pixels = levels.to_uint8(values)
    if values.shape[2:] == (4,):  # opaque is either the white level or the format's maximum
        opaque = levels.white if values[..., 3].max() <= levels.white else UINT16_MAX
        pixels[..., 3] = IntensityRange(0, opaque).to_uint8(values[..., 3])
    return Image.fromarray(pixels)


def _composite_on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
