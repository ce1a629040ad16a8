"""Read the full values of images with more than 8 bits per channel, which Pillow's `convert` would clip or truncate."""

from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, EXTRASAMPLES, PLANAR_CONFIGURATION, SAMPLEFORMAT

from cfxlab.data.images.intensity import UINT8_MAX, UINT16_MAX
from cfxlab.data.images.orientation import orient_pixels

TIFF_UNSIGNED_INTEGER = 1  # a value of the SampleFormat tag
TIFF_PREMULTIPLIED_ALPHA = 1  # a value of the ExtraSamples tag
TIFF_SEPARATE_PLANES = 2  # a value of the PlanarConfiguration tag


def read_high_bit_depth_values(image: Image.Image, *, from_file: bool = False) -> np.ndarray | None:
    """Return upright grayscale [h, w], RGB [h, w, 3] or RGBA [h, w, 4] values, or None for an 8-bit image.

    Pillow keeps only 8 bits of color, so 16-bit color is read only with `from_file`, which requires an `image` that
    has been opened but not yet decoded.
    """
    tiles = getattr(image, "tile", None) if from_file else None
    if tiles and image.format == "PPM" and tiles[0].codec_name != "raw":
        return _read_16_bit_ppm(image)
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith(("I", "F")):
        is_uint32 = tags.get(BITSPERSAMPLE) == (32,) and tags.get(SAMPLEFORMAT) in (None, (TIFF_UNSIGNED_INTEGER,))
        values = np.asarray(ImageOps.exif_transpose(image))
        return values.view(np.uint32) if is_uint32 and image.mode == "I" else values  # Pillow's "I" is signed
    if not (tiles and image.format in ("PNG", "TIFF") and image.mode in ("RGB", "RGBA")):
        return None
    raw_mode = tiles[0].args if isinstance(tiles[0].args, str) else tiles[0].args[0]  # such as "RGB;16B"
    if ";16" not in raw_mode or tags.get(EXTRASAMPLES) == (TIFF_PREMULTIPLIED_ALPHA,):  # both are left to Pillow
        return None
    return _decode_16_bit_color(image)


def _decode_16_bit_color(image: Any) -> np.ndarray:
    """Decode the PNG or TIFF file of `image` to upright uint16 values with the channels of `image.mode`."""
    import imagecodecs  # only these files need it

    image.fp.seek(0)
    decode = imagecodecs.png_decode if image.format == "PNG" else imagecodecs.tiff_decode
    values = decode(image.fp.read())
    if image.format == "TIFF" and image.tag_v2.get(PLANAR_CONFIGURATION) == TIFF_SEPARATE_PLANES:
        values = np.moveaxis(values, 0, 2)
        if image.use_load_libtiff:
            # Compressed planes keep only their high byte, repeated: the content hashes in stored runs depend on it.
            values = (values >> 8) * (UINT16_MAX // UINT8_MAX)
    if values.shape[2] == 2:  # grayscale and alpha
        values = values[..., [0, 0, 0, 1]]
    return orient_pixels(values[..., : len(image.mode)], image.getexif().get(ExifTags.Base.Orientation, 1))


def _read_16_bit_ppm(image: Any) -> np.ndarray | None:
    """Read a PGM or PPM file, or return None if its white level is below 65535, which Pillow scales correctly."""
    tile = image.tile[0]
    if isinstance(tile.args, str) or tile.args[-1] != UINT16_MAX:
        return None
    if image.mode == "I":
        return np.asarray(ImageOps.exif_transpose(image))
    if tile.codec_name != "ppm" or image.mode != "RGB":
        return None
    image.fp.seek(tile.offset)
    values = np.frombuffer(image.fp.read(image.height * image.width * 3 * np.dtype(np.uint16).itemsize), ">u2")
    return values.reshape(image.height, image.width, 3).astype(np.uint16)
