"""Compare two images: by their thumbnails, and in the detail that tells a copy from a fixed camera's next frame."""

import numpy as np
from PIL import Image
from scipy import ndimage

THUMBNAIL_SIDE = 24
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
# The differences between two copies' thumbnails at half size, of 255. Codecs distort the chroma more than the luma.
MAX_MEAN_LUMA_DIFFERENCE = 2
MAX_LUMA_DIFFERENCE = 9
MAX_MEAN_CHROMA_DIFFERENCE = 4
MAX_CHROMA_DIFFERENCE = 12

BLUR_SIGMA = 1.0  # in pixels; it removes most of the difference between resampling filters
CONTRAST_WINDOW = 7  # the side in pixels of the neighborhood whose value range is the local contrast
# Re-encoding explains a difference of BASE_TOLERANCE + RMS_FACTOR * its RMS + a fraction of the local contrast.
BASE_TOLERANCE = 3.0  # of 255
RMS_FACTOR = 5.0
COMPRESSION_CONTRAST_FRACTION = 0.04
RESAMPLING_CONTRAST_FRACTION = 0.3  # for images that differ in size or in sharpness
CHROMA_REDUCTION = 3  # codecs subsample the chroma, so it is compared at this fraction of the size
MIN_SHARPNESS_RATIO = 0.9  # of the RMS of the high frequencies, at which two images are equally sharp
# Two exposures have independent sensor noise: high frequencies of equal strength that are uncorrelated.
MIN_NOISE_RMS = 1.0
MAX_NOISE_CORRELATION = 0.3


def create_thumbnail(image: Image.Image) -> np.ndarray:
    """Return uint8 pixels [24, 24, 3] that change little when `image` is resized or compressed."""
    return np.array(image.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR))


def compute_thumbnail_distances(thumbnail: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the mean luma difference of `thumbnail`, perhaps mirrored, from each of `others` [n, 24, 24, 3].

    It is infinite where the two can't be copies of one image.
    """
    differences = others[:, None] - np.stack([thumbnail, thumbnail[:, ::-1]]).astype(np.float32)
    differences = differences[:, :, ::2] + differences[:, :, 1::2]
    differences = (differences[:, :, :, ::2] + differences[:, :, :, 1::2]) / 4
    luma = differences @ LUMA_WEIGHTS
    chroma = np.abs(differences - luma[..., None]).max(-1)
    luma = np.abs(luma)
    means = luma.mean((2, 3))
    is_close = (means < MAX_MEAN_LUMA_DIFFERENCE) & (luma.max((2, 3)) <= MAX_LUMA_DIFFERENCE)
    is_close &= (chroma.mean((2, 3)) < MAX_MEAN_CHROMA_DIFFERENCE) & (chroma.max((2, 3)) <= MAX_CHROMA_DIFFERENCE)
    return np.where(is_close, means, np.inf).min(1)


def is_same_image(first: Image.Image, second: Image.Image) -> bool:
    """Return whether resizing, lossy compression and mirroring explain every difference between two RGB images."""
    size = min(first.width, second.width), min(first.height, second.height)
    first_channels = _split_channels(first, size)
    second_channels = _split_channels(second, size)
    orientations = [second_channels, [channel[:, ::-1] for channel in second_channels]]
    errors = [_compute_rms(first_channels[0] - channels[0]) for channels in orientations]
    return _match_channels(first_channels, orientations[np.argmin(errors)], is_resized=first.size != second.size)


def _match_channels(first: list[np.ndarray], second: list[np.ndarray], *, is_resized: bool) -> bool:
    """Return whether two results of `_split_channels` have neither independent noise nor a local difference."""
    details = [luma - ndimage.uniform_filter(luma, 3) for luma in (first[0], second[0])]
    weaker, stronger = sorted(map(_compute_rms, details))
    is_resampled = is_resized or weaker < MIN_SHARPNESS_RATIO * stronger
    is_uncorrelated = np.mean(details[0] * details[1]) < MAX_NOISE_CORRELATION * weaker * stronger
    if not is_resampled and is_uncorrelated and weaker > MIN_NOISE_RMS:
        return False
    fraction = RESAMPLING_CONTRAST_FRACTION if is_resampled else COMPRESSION_CONTRAST_FRACTION
    return not any(_has_local_difference(*channels, fraction) for channels in zip(first, second, strict=True))


def _split_channels(image: Image.Image, size: tuple[int, int]) -> list[np.ndarray]:
    """Return the float32 luma at `size`, and the two chroma channels at a reduced size."""
    luma, *chroma = image.resize(size, Image.Resampling.LANCZOS).convert("YCbCr").split()
    chroma_size = max(1, size[0] // CHROMA_REDUCTION), max(1, size[1] // CHROMA_REDUCTION)
    channels = [luma, *(channel.resize(chroma_size, Image.Resampling.BOX) for channel in chroma)]
    return [np.asarray(channel, np.float32) for channel in channels]


def _has_local_difference(first: np.ndarray, second: np.ndarray, contrast_fraction: float) -> bool:
    """Return whether two channels [h, w] differ anywhere by more than the tolerance, as at a scratch."""
    difference = np.abs(ndimage.gaussian_filter(first - second, BLUR_SIGMA))
    excess = difference - BASE_TOLERANCE - RMS_FACTOR * _compute_rms(difference)
    if excess.max() <= 0:
        return False
    # Artifacts are strongest at the edges that both images have. An edge in only one of them is a difference.
    contrast = np.minimum(*(ndimage.morphological_gradient(channel, CONTRAST_WINDOW) for channel in (first, second)))
    return bool((excess > contrast_fraction * contrast).any())


def _compute_rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
