"""Choose the black and white levels of high-bit-depth images.

Files rarely state them. Cameras store 10, 12 or 14 bits in 16-bit files, and floats may range up to 1, 255 or any
other value. The range is chosen once for a whole dataset, so that a dark image stays darker than a bright one.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cfxlab.errors import require
from cfxlab.utils.cache import compute_hash

UINT8_MAX = 255
UINT16_MAX = 65535
STANDARD_WHITE_LEVELS = (1, *(2**bits - 1 for bits in (8, 10, 12, 14, 16, *range(17, 33))))
OVERSHOOT = 0.05  # resampling leaves floats slightly outside their range; up to this fraction of it is clipped
SIGNED_UNIT_THRESHOLD = -0.5  # floats within [-1, 1] that go below this are assumed to use that whole range
# Floats whose maximum is below this fraction of the nearest standard white level are measurements in another unit.
MIN_WHITE_FRACTION = 1 / 4
MIN_UNIT_WHITE_FRACTION = 1 / 64  # the same, when that level is 1


@dataclass(frozen=True)
class IntensityRange:
    """The values that map to 0 and 255."""

    black: float
    white: float

    def to_uint8(self, values: np.ndarray) -> np.ndarray:
        """Scale `values` linearly to uint8. Values outside the range are clipped, and NaN becomes black."""
        scaled = (values.astype(np.float32) - self.black) * (UINT8_MAX / (self.white - self.black))
        return np.nan_to_num(scaled).round().clip(0, UINT8_MAX).astype(np.uint8)

    def __str__(self) -> str:
        return f"{self.black:.10g} as black and {self.white:.10g} as white"


@dataclass(frozen=True)
class ValueRange:
    """The lowest and highest finite value in one high-bit-depth image."""

    low: float
    high: float
    is_float: bool
    nominal_white: float  # implied by the number format alone: 65535 for integers, and 1 or 255 for floats

    @classmethod
    def from_values(cls, values: np.ndarray) -> ValueRange:
        """Compute the range of an image's grayscale or color `values`."""
        if values.dtype.kind != "f":
            return cls(float(values.min()), float(values.max()), False, UINT16_MAX)
        finite = values[np.isfinite(values)]
        low = float(finite.min()) if finite.size else 0.0
        high = float(finite.max()) if finite.size else 0.0
        return cls(low, high, True, 1 if values.max() <= 1 else UINT8_MAX)

    @property
    def number_format(self) -> str:
        """Either "float" or "integer"."""
        return "float" if self.is_float else "integer"


def choose_intensity_ranges(
    value_ranges: Sequence[ValueRange], *, black: float | None = None, white: float | None = None
) -> dict[str, IntensityRange]:
    """Choose an intensity range for each number format in a dataset.

    Integers and floats use the same range, unless all the floats are at most 1 and so have their own unit.

    Args:
        value_ranges: The value range of each high-bit-depth image.
        black: The user's black level, which overrides the inferred one.
        white: The user's white level, which overrides the inferred one.
    """
    floats = [value_range for value_range in value_ranges if value_range.is_float]
    integers = [value_range for value_range in value_ranges if not value_range.is_float]
    floats_are_fractions = all(_is_fraction(value_range.high) for value_range in floats)
    groups = [floats, integers] if floats_are_fractions else [list(value_ranges)]
    levels_by_format: dict[str, IntensityRange] = {}
    for group in filter(None, groups):
        inferred = _infer_intensity_range(group)
        levels = IntensityRange(
            float(inferred.black if black is None else black), float(inferred.white if white is None else white)
        )
        require(levels.black < levels.white, f"dataset.white_level must be above dataset.black_level, not {levels}.")
        levels_by_format |= {value_range.number_format: levels for value_range in group}
    return levels_by_format


def select_intensity_range(
    value_range: ValueRange,
    dataset_levels: Mapping[str, IntensityRange],
    *,
    black: float | None = None,
    white: float | None = None,
) -> IntensityRange:
    """Return the dataset's intensity range in the unit of one image, or else choose one from that image alone.

    Args:
        value_range: The image's value range.
        dataset_levels: The result of `choose_intensity_ranges` for the dataset.
        black: The user's black level.
        white: The user's white level.
    """
    same_unit = (
        levels for levels in dataset_levels.values() if _is_fraction(levels.white) == _is_fraction(value_range.high)
    )
    levels = dataset_levels.get(value_range.number_format) or next(same_unit, None)
    return levels or choose_intensity_ranges([value_range], black=black, white=white)[value_range.number_format]


def describe_intensity_range(value_ranges: Sequence[ValueRange], levels: IntensityRange, subject: str) -> str:
    """Return the log message for images with `value_ranges` that are read with `levels`.

    `subject` starts the sentence, as in "3 images have".
    """
    low, high = _get_bounds(value_ranges)
    clipping_note = " Values beyond those are clipped." if low < levels.black or high > levels.white else ""
    return (
        f"{subject} more than 8 bits, with values from {low:.10g} to {high:.10g}. Reading {levels}.{clipping_note} "
        "If the model was trained on another range, set dataset.white_level and dataset.black_level."
    )


def hash_with_intensity_range(file_hash: str, value_range: ValueRange | None, levels: IntensityRange | None) -> str:
    """Return the content hash of an image that has `file_hash` and `value_range`, and is read with `levels`.

    With the nominal range it equals `file_hash`, as it does in stored runs and cache entries.
    """
    if value_range is None or levels is None or levels == IntensityRange(0, value_range.nominal_white):
        return file_hash
    return compute_hash(file_hash, levels.black, levels.white)


def _is_fraction(value: float) -> bool:
    return value <= 1 + OVERSHOOT


def _get_bounds(value_ranges: Sequence[ValueRange]) -> tuple[float, float]:
    low = min(value_range.low for value_range in value_ranges)
    high = max(value_range.high for value_range in value_ranges)
    return low, high


def _infer_intensity_range(value_ranges: Sequence[ValueRange]) -> IntensityRange:
    """Return the narrowest standard range that contains all the values, or their own range if none is suitable."""
    low, high = _get_bounds(value_ranges)
    has_floats = any(value_range.is_float for value_range in value_ranges)
    tolerance = OVERSHOOT if has_floats else 0
    if low < -tolerance * abs(high):  # signed values, such as CT numbers or normalized images
        if has_floats and low < SIGNED_UNIT_THRESHOLD and _is_fraction(max(-low, high)):
            return IntensityRange(-1, 1)
        return IntensityRange(low, high if high > low else 0)
    white = next(
        (
            level
            for level in STANDARD_WHITE_LEVELS
            if high <= (level * (1 + tolerance) if level <= UINT8_MAX else level)
        ),
        math.inf,
    )
    if has_floats and 0 < high < white * (MIN_UNIT_WHITE_FRACTION if white == 1 else MIN_WHITE_FRACTION):
        return IntensityRange(0, high)
    return IntensityRange(0, white)
