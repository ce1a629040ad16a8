"""Cues that cover a whole image: its tone, saturation, sharpness and grain.

The first three are the mean difference between a class's images and the negatives, applied as a filter. Grain varies
too much between images to be averaged, so it is transferred from a donor.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from scipy import fft
from torch import Tensor
from torch.nn import functional as F

from cfxlab.audit.cues.base import Donors, create_rng
from cfxlab.audit.cues.statistic import StatisticCue
from cfxlab.audit.images import ImageBatch
from cfxlab.data.base import Sample
from cfxlab.regions.geometry import blur, resize
from cfxlab.utils.transfer import cache_constant, upload

LUMA_WEIGHTS = (0.299, 0.587, 0.114)
LEVEL_COUNT = 256
TONE_QUANTILES = (0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95)  # more extreme ones would measure a small tag
MAX_SATURATION_GAIN = 4
MAX_FREQUENCY_GAIN = 8
BAND_EDGES = np.geomspace(0.03, 1.42, 14)  # as fractions of the Nyquist frequency
LOW_BAND_COUNT = 4
GRAIN_SIGMA = 1.2  # in pixels
MAX_GRAIN_RATIO = 3  # of a residual to the median residual; larger ones belong to edges
GRAIN_GRID_SIDE = 16
SMOOTH_BLOCK_COUNT = 12
NOISE_FLOOR = 0.1 / 255


class WholeImageCue(StatisticCue):
    """A cue that has no region."""

    has_region = False
    min_prevalence_gap: ClassVar[float] = 0.35  # between the class's images and the negatives, for it to be tested

    def is_typical(self, positives: Sequence[Sample], negatives: Sequence[Sample]) -> bool:
        """Return whether the cue is clearly more common in the class's images `positives` than in `negatives`."""
        return bool(self.detect(positives).mean() - self.detect(negatives).mean() >= self.min_prevalence_gap)


class FilterCue(WholeImageCue):
    """A filter that maps one mean to the other. Its control is a change of the same size at a right angle to that."""

    has_donors = False

    @abstractmethod
    def apply_filter(self, batch: ImageBatch, start: np.ndarray, changes: np.ndarray) -> ImageBatch:
        """Filter each image with the filter that would add its row of `changes` [n, d] to the statistic `start`."""

    def add_to(self, batch: ImageBatch, donors: Donors) -> ImageBatch:
        """Filter from the negatives' mean to the examples' mean."""
        return self.apply_filter(batch, *self._get_changes(len(batch), 1))

    def add_control_to(self, batch: ImageBatch, donors: Donors) -> ImageBatch:
        """Filter from the negatives' mean in an unrelated direction."""
        return self.apply_control_filter(batch, *self._get_changes(len(batch), 1))

    def remove_from(self, batch: ImageBatch, donors: Donors) -> ImageBatch:
        """Filter from the examples' mean to the negatives' mean."""
        return self.apply_filter(batch, *self._get_changes(len(batch), -1))

    def remove_control_from(self, batch: ImageBatch, donors: Donors) -> ImageBatch:
        """Filter from the examples' mean in an unrelated direction."""
        return self.apply_control_filter(batch, *self._get_changes(len(batch), -1))

    def apply_control_filter(self, batch: ImageBatch, start: np.ndarray, changes: np.ndarray) -> ImageBatch:
        """Filter each image with a random change that is orthogonal to its row of `changes`, and has the same norm."""
        noise = np.stack([self.sample_direction(create_rng(sample.id, self.kind)) for sample in batch.samples])
        norms = np.linalg.norm(changes, axis=1, keepdims=True)
        directions = changes / (norms + NOISE_FLOOR**2)
        noise -= (noise * directions).sum(1, keepdims=True) * directions
        return self.apply_filter(batch, start, norms * noise / np.linalg.norm(noise, axis=1, keepdims=True))

    def sample_direction(self, rng: np.random.Generator) -> np.ndarray:
        """Return a random change [d] of the statistic."""
        return rng.normal(size=len(self.mean_difference))

    def _get_changes(self, count: int, sign: int) -> tuple[np.ndarray, np.ndarray]:
        start = self.negative_mean if sign > 0 else self.negative_mean + self.mean_difference
        return start.cpu().numpy(), np.tile(sign * self.mean_difference.cpu().numpy(), (count, 1))


class Tone(FilterCue):
    """Brightness, contrast and color cast, as a curve for each channel."""

    def compute_statistic(self, samples: Sequence[Sample]) -> Tensor:
        """Return the intensity quantiles [n, 3 × quantiles] of each channel."""
        intensities = self.images.load(samples).pixels[..., ::2, ::2].flatten(2).sort().values
        indices = [round(quantile * (intensities.shape[2] - 1)) for quantile in TONE_QUANTILES]
        return torch.stack([intensities[..., index] for index in indices], -1).flatten(1)

    def apply_filter(self, batch: ImageBatch, start: np.ndarray, changes: np.ndarray) -> ImageBatch:
        """Map each channel through a monotonic curve that adds its change at the intensities `start`."""
        levels = np.linspace(0, 1, LEVEL_COUNT)
        offsets = [
            [np.interp(levels, *channel) for channel in zip(start.reshape(3, -1), change.reshape(3, -1), strict=True)]
            for change in changes
        ]
        curves = upload(np.maximum.accumulate(levels + offsets, 2).astype(np.float32), batch.pixels.device)
        indices = (batch.pixels.flatten(2).clamp(0, 1) * (LEVEL_COUNT - 1)).round().long()
        return batch.with_pixels(curves.gather(2, indices).view(batch.pixels.shape))

    def sample_direction(self, rng: np.random.Generator) -> np.ndarray:
        """Return a random offset and slope for each channel, or the same for all three if the model sees no color."""
        offsets, slopes = rng.normal(size=(2, 1 if self.images.is_grayscale else 3, 1))
        return np.resize(offsets + slopes * np.linspace(-1, 1, len(TONE_QUANTILES)), len(self.mean_difference))

    def describe(self) -> str:
        """Name the largest change: of brightness, contrast or color."""
        change = self.mean_difference.view(3, -1).cpu().numpy()
        red, green, blue = change.mean(1)
        contrast = (change[:, -2] - change[:, 1]).mean() / 2
        brightness = (red + green + blue) / 3
        warmth = (red - blue) / 2
        tint = (green - (red + blue) / 2) / 2
        magnitudes = {
            "A lighter tone": brightness,
            "A darker tone": -brightness,
            "Higher contrast": contrast,
            "Lower contrast": -contrast,
            "A warm color cast": warmth,
            "A blue color cast": -warmth,
            "A green color cast": tint,
            "A purple color cast": -tint,
        }
        return max(magnitudes, key=magnitudes.__getitem__)


class Saturation(FilterCue):
    """The distance of colors from gray."""

    def compute_statistic(self, samples: Sequence[Sample]) -> Tensor:
        """Return the mean distance [n, 1] of a pixel from its gray value."""
        pixels = self.images.load(samples).pixels[..., ::2, ::2]
        return (pixels - to_luma(pixels)).square().sum(1).sqrt().mean((1, 2))[:, None]

    def apply_filter(self, batch: ImageBatch, start: np.ndarray, changes: np.ndarray) -> ImageBatch:
        """Scale that distance by 1 + change / `start`, up to `MAX_SATURATION_GAIN`."""
        return batch.with_pixels(batch.pixels + self._compute_offsets(batch, start, changes))

    def apply_control_filter(self, batch: ImageBatch, start: np.ndarray, changes: np.ndarray) -> ImageBatch:
        """Move each color as far as the filter does, but along the hue circle, in a random direction."""
        offsets = self._compute_offsets(batch, start, changes)
        signs = np.array([create_rng(sample.id, self.kind).choice((-1, 1)) for sample in batch.samples], np.float32)
        rotated = (offsets.roll(1, 1) - offsets.roll(-1, 1)) / 3**0.5  # the cross product with the gray axis
        return batch.with_pixels(batch.pixels + rotated * upload(signs, offsets.device).view(-1, 1, 1, 1))

    def describe(self) -> str:
        """Name the direction of the change."""
        return "Stronger color" if self.mean_difference[0] > 0 else "A lack of color"

    @staticmethod
    def _compute_offsets(batch: ImageBatch, start: np.ndarray, changes: np.ndarray) -> Tensor:
        gain = float(np.clip(1 + changes[0, 0] / (start[0] + NOISE_FLOOR), 0, MAX_SATURATION_GAIN))
        return (gain - 1) * (batch.pixels - to_luma(batch.pixels))


class Sharpness(FilterCue):
    """The amplitude of high spatial frequencies relative to low ones."""

    def compute_statistic(self, samples: Sequence[Sample]) -> Tensor:
        """Return the log amplitude [n, bands] of each frequency band, relative to the lowest bands."""
        luma = to_luma(self.images.load(samples).pixels)
        rows, columns = (_get_dct_matrix(side, luma.device) for side in luma.shape[2:])
        power = (rows @ luma @ columns.T).square().flatten(1) @ _get_band_averages(luma.shape[2:], luma.device)
        amplitudes = (power + NOISE_FLOOR**2).log() / 2
        return F.pad(amplitudes[:, LOW_BAND_COUNT:] - amplitudes[:, :LOW_BAND_COUNT].mean(1, True), (LOW_BAND_COUNT, 0))

    def apply_filter(self, batch: ImageBatch, start: np.ndarray, changes: np.ndarray) -> ImageBatch:
        """Scale each frequency by exp(change), up to `MAX_FREQUENCY_GAIN`. `start` is unused."""
        pixels = batch.pixels
        band_gains = upload(np.exp(changes).clip(max=MAX_FREQUENCY_GAIN).astype(np.float32), pixels.device)
        gains = (band_gains @ _get_band_weights(pixels.shape[2:], pixels.device)).view(-1, 1, *pixels.shape[2:])
        rows, columns = (_get_dct_matrix(side, pixels.device) for side in pixels.shape[2:])
        return batch.with_pixels(rows.T @ (rows @ pixels @ columns.T * gains) @ columns)

    def sample_direction(self, rng: np.random.Generator) -> np.ndarray:
        """Return random gains that leave the lowest bands, and so the tone, unchanged."""
        return np.pad(super().sample_direction(rng)[LOW_BAND_COUNT:], (LOW_BAND_COUNT, 0))

    def describe(self) -> str:
        """Name the direction of the change."""
        return "Sharpness" if self.mean_difference.sum() > 0 else "Blur"


class Grain(WholeImageCue):
    """Noise, compression blocks and other faint high-frequency patterns. A control keeps the image's kind."""

    min_prevalence_gap = 0.7  # a donor's fine detail also carries its class's texture, such as a leopard's spots

    def add_to(self, batch: ImageBatch, donors: Donors) -> ImageBatch:
        """Replace each image's grain by that of its positive donor."""
        return self._transfer_grain(batch, donors.positives)

    def add_control_to(self, batch: ImageBatch, donors: Donors) -> ImageBatch:
        """Replace each image's grain by that of its negative donor."""
        return self._transfer_grain(batch, donors.negatives)

    remove_from = add_control_to
    remove_control_from = add_to

    def compute_statistic(self, samples: Sequence[Sample]) -> Tensor:
        """Return the log [n, 1] of the grain's magnitude in the smoothest blocks, which texture doesn't reach."""
        magnitudes = _extract_grain(self.images.load(samples).pixels).abs().mean(1)
        blocks = resize(magnitudes, (GRAIN_GRID_SIDE, GRAIN_GRID_SIDE), "area").flatten(1)
        return (blocks.topk(SMOOTH_BLOCK_COUNT, largest=False).values.mean(1, keepdim=True) + NOISE_FLOOR).log()

    def describe(self) -> str:
        """Name the direction of the change."""
        return "Noise or grain" if self.mean_difference[0] > 0 else "A lack of grain"

    def _transfer_grain(self, batch: ImageBatch, donors: Sequence[Sample]) -> ImageBatch:
        donor_grain = batch.extend(_extract_grain(self.images.load(donors).pixels))
        return batch.with_pixels(batch.pixels - _extract_grain(batch.pixels) + donor_grain)


WHOLE_IMAGE_KINDS: dict[str, type[WholeImageCue]] = {
    "tone": Tone,
    "saturation": Saturation,
    "sharpness": Sharpness,
    "grain": Grain,
}


def to_luma(pixels: Tensor) -> Tensor:
    """Convert `pixels` [n, 3, h, w] to gray values [n, 1, h, w]."""
    return torch.stack([weight * pixels[:, channel] for channel, weight in enumerate(LUMA_WEIGHTS)], 1).sum(1, True)


def _extract_grain(pixels: Tensor) -> Tensor:
    """Return the residual [n, 3, h, w] of a slight blur, clipped to suppress edges."""
    residual = pixels - blur(pixels, GRAIN_SIGMA)
    bound = MAX_GRAIN_RATIO * residual[..., ::3, ::3].abs().flatten(1).median(1).values.view(-1, 1, 1, 1)
    return residual.clamp(-bound, bound)


@cache_constant
def _get_dct_matrix(side: int, device: torch.device) -> Tensor:
    return upload(fft.dct(np.eye(side, dtype=np.float32), axis=0, norm="ortho"), device)


@cache_constant
def _get_band_weights(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return the weights [bands, h × w] that interpolate a value for each band to the DCT coefficients of `shape`."""
    frequencies = np.hypot(np.arange(shape[0])[:, None] / shape[0], np.arange(shape[1]) / shape[1]).ravel()
    centers = np.sqrt(BAND_EDGES[1:] * BAND_EDGES[:-1])
    return upload(np.array([np.interp(frequencies, centers, row) for row in np.eye(len(centers))], np.float32), device)


@cache_constant
def _get_band_averages(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return the matrix [h × w, bands] that averages each band, without the constant coefficient."""
    weights = F.pad(_get_band_weights(shape, device)[:, 1:], (1, 0))
    # In a small image some low bands are empty, and take the lowest frequency that it has.
    weights[:, 1] += NOISE_FLOOR
    return F.normalize(weights, p=1, dim=1).T
