"""The resize and center crop that a network expects, for both pixels and keypoints."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cfxlab.data.base import Dataset, Sample
from cfxlab.errors import require, require_number
from cfxlab.utils.transfer import upload
from cfxlab.utils.workers import map_parallel

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
MAX_INPUT_SIDE = 4096
MAX_RESIZED_SIDE = 16384
MAX_RESIZED_PIXELS = 20_000_000
MAX_NORMALIZATION_VALUE = 1e6  # the bound on the magnitudes of `mean` and `std`
MIN_STD = 1e-9
SCALE_EPSILON = 1e-9  # keeps a rounding error from truncating a resized side by one pixel
SCALE_MODES = ("short_side", "cover", "contain", "squash")
TIMM_SCALE_MODES = {"squash": "squash", "border": "contain"}  # by `crop_mode`

type Box[T: float = float] = tuple[T, T, T, T]  # left, top, right and bottom


@dataclass
class Preprocess:
    """The conversion of an image to a network's input: a resize, a center crop and a normalization."""

    size: Sequence[int] = (224, 224)  # height and width of the input; one number means a square
    resize: int | None = None  # the short side before the crop; None crops as little as possible
    interpolation: str = "bilinear"
    antialias: bool = True
    squash: bool = False  # resize both sides to `resize`, ignoring the image's aspect ratio
    mean: Sequence[float] = IMAGENET_MEAN  # of values in [0, 1]; one number applies to every channel
    std: Sequence[float] = IMAGENET_STD

    def __post_init__(self) -> None:
        self.size = tuple(self.size) if isinstance(self.size, Sequence) else (self.size, self.size)
        for side in self.size:
            require_number("preprocess.size", side, 1, MAX_INPUT_SIDE, integer=True)
        require(len(self.size) == 2, f"preprocess.size must be a side or [height, width], but is {self.size}.")
        if self.resize is not None:
            require_number("preprocess.resize", self.resize, 1, MAX_RESIZED_SIDE)
        self.mean = _parse_channel_values("mean", self.mean, -MAX_NORMALIZATION_VALUE)
        self.std = _parse_channel_values("std", self.std, MIN_STD)
        methods = Image.Resampling.__members__
        require(
            self.interpolation.upper() in methods,
            f"Unknown interpolation {self.interpolation!r}. Set preprocess.interpolation to one of "
            f"{', '.join(methods).lower()}.",
        )

    @property
    def fill_color(self) -> tuple[int, ...]:
        """The RGB values, from 0 to 255, of any part of the crop that lies beyond the image."""
        return (0, 0, 0)

    def describe(self) -> str:
        """Return a one-line description of all the steps."""
        mean, std = map(_format_channel_values, (self.mean, self.std))
        return f"{self._describe_geometry()}, mean {mean}, std {std}"

    def _describe_geometry(self) -> str:
        height, width = self.size
        zoom = max(1, (self.resize or 0) / min(self.size))
        resized_size = self._compute_geometry(width, height)[0]
        if self.squash:
            steps = f"squash to {resized_size[1]}×{resized_size[0]}"
        else:
            steps = f"resize the short side to {round(zoom * min(self.size))}"
        steps += f" ({self.interpolation}{'' if self.antialias else ', no antialiasing'})"
        if not (self.squash and resized_size == (width, height)):
            steps += f", crop the center {height}×{width}"
        return steps

    def to_preprocess(self) -> Preprocess:
        """Return a plain `Preprocess`, without the library-specific geometry of a subclass."""
        return Preprocess(**{field.name: getattr(self, field.name) for field in fields(Preprocess)})

    def to_grayscale(self) -> Preprocess:
        """Return a copy with one mean and one standard deviation, for a network with one input channel."""
        return replace(self, mean=(fmean(self.mean),), std=(fmean(self.std),))

    def with_size(self, size: Any) -> Preprocess:
        """Return a copy for another `size` (a side, or height and width) that crops the same fraction of the image."""
        resized = replace(self, size=size)
        return replace(resized, resize=self.resize and round(self.resize * min(resized.size) / min(self.size)))

    def get_crop_box(self, width: int, height: int) -> Box:
        """Return the region of a `width` × `height` image that becomes the model input, in the image's pixels.

        The box extends beyond the image where the input is padded.
        """
        (resized_width, resized_height), (left, top, right, bottom) = self._compute_geometry(width, height)
        return (
            left * width / resized_width,
            top * height / resized_height,
            right * width / resized_width,
            bottom * height / resized_height,
        )

    def _compute_geometry(self, width: int, height: int) -> tuple[tuple[int, int], Box[int]]:
        """Return the width and height that an image is resized to, and the box that is cropped from the result."""
        crop_height, crop_width = self.size
        zoom = (self.resize or min(self.size)) / min(self.size)
        if self.squash:
            scaled_size = (int(zoom * crop_width), int(zoom * crop_height))
        else:
            scale = max(zoom * crop_width / width, zoom * crop_height / height) + SCALE_EPSILON
            scaled_size = (int(width * scale), int(height * scale))
        resized_width = max(scaled_size[0], crop_width)
        resized_height = max(scaled_size[1], crop_height)
        left = round((resized_width - crop_width) / 2)
        top = round((resized_height - crop_height) / 2)
        return (resized_width, resized_height), (left, top, left + crop_width, top + crop_height)

    def resample(self, image: Image.Image, size: tuple[int, int], box: Box) -> Image.Image:
        """Resample the region `box` of `image` to `size` (width, height), with this interpolation.

        Any part of `box` beyond the image takes `fill_color`, or 0 in a single-channel image.
        """
        if (visible_box := clip_box(box, image.size)) != tuple(box):
            scale = np.divide(size, np.subtract(box[2:], box[:2]))
            start, end = ((np.reshape(visible_box, (2, 2)) - box[:2]) * scale).round().astype(int)
            visible = self.resample(image, tuple((end - start).clip(1).tolist()), visible_box)
            return crop_with_padding(visible, (*(-start).tolist(), *(size - start).tolist()), self.fill_color)
        method = Image.Resampling[self.interpolation.upper()]
        if self.antialias:
            return image.resize(size, method, box=box)
        return image.transform(size, Image.Transform.EXTENT, box, method)

    def crop(self, image: Image.Image, zoom: float = 1) -> Image.Image:
        """Return the model input at `zoom` times its size. Only the crop box of `image` is resampled."""
        size = (round(self.size[1] * zoom), round(self.size[0] * zoom))
        return self.resample(image, size, self.get_crop_box(*image.size))

    def resize_then_crop(self, image: Image.Image) -> Image.Image:
        """Return the model input exactly as torchvision and timm compute it. `crop` rounds a few pixels differently."""
        size, box = self._compute_geometry(*image.size)
        if size[0] * size[1] > MAX_RESIZED_PIXELS:  # an extreme aspect ratio
            return self.crop(image)
        return crop_with_padding(self.resample(image, size, (0, 0, *image.size)), box, self.fill_color)

    def resize_before_crop(self, image: Image.Image) -> tuple[Image.Image, Box[int]]:
        """Return the resized `image` and the crop box in its pixels. At most one crop size is kept beyond each edge."""
        (resized_width, resized_height), (left, top, right, bottom) = self._compute_geometry(*image.size)
        crop_height, crop_width = self.size
        x0 = max(0, left - crop_width)
        y0 = max(0, top - crop_height)
        x1 = min(resized_width, right + crop_width)
        y1 = min(resized_height, bottom + crop_height)
        source_box = np.array([x0, y0, x1, y1]) * (image.size * 2) / ((resized_width, resized_height) * 2)
        resized = self.resample(image, (x1 - x0, y1 - y0), tuple(source_box.tolist()))
        return resized, (left - x0, top - y0, right - x0, bottom - y0)

    def crop_to_tensor(self, image: Image.Image) -> Tensor:
        """Return the model input as uint8 [3, h, w]."""
        return torch.from_numpy(np.array(self.crop(image))).permute(2, 0, 1)

    def load_batch(self, dataset: Dataset, samples: Sequence[Sample]) -> Tensor:
        """Load the model inputs of `samples` as uint8 [n, 3, h, w], in channels-last memory format."""
        return stack_images(map_parallel(lambda sample: self.crop(dataset.image(sample)), samples))

    def normalize_keypoints(self, keypoints: np.ndarray, width: int, height: int) -> np.ndarray:
        """Convert keypoints to fractions of the crop's width and height. Those outside the crop become NaN.

        Args:
            keypoints: [..., 2] x, y in the image's pixels.
            width: The image's width.
            height: The image's height.
        """
        left, top, right, bottom = self.get_crop_box(width, height)
        fractions = (keypoints - (left, top)) / (right - left, bottom - top)
        is_inside = ((fractions >= 0) & (fractions <= 1)).all(axis=-1, keepdims=True)
        return np.where(is_inside, fractions, np.nan)


@dataclass
class MeasuredPreprocess(Preprocess):
    """Preprocessing inferred from a user's transform, including the details in which libraries differ."""

    squashed: Sequence[int] | None = None  # the height and width that every image is resized to, with `squash`
    round_down: bool = False  # the extra pixel of an odd margin is always cropped at the right or the bottom

    def __post_init__(self) -> None:
        super().__post_init__()
        self.squashed = self.squashed and tuple(self.squashed)
        for side in self.squashed or ():
            require_number("preprocess.squashed", side, max(1, min(self.size)), MAX_RESIZED_SIDE, integer=True)

    def _compute_geometry(self, width: int, height: int) -> tuple[tuple[int, int], Box[int]]:
        crop_height, crop_width = self.size
        if self.squashed:
            resized_height, resized_width = self.squashed
        else:
            short_side = self.resize or min(self.size)
            resized_width = max(short_side * width // min(width, height), crop_width)
            resized_height = max(short_side * height // min(width, height), crop_height)
        margins = (resized_width - crop_width, resized_height - crop_height)
        left, top = (margin // 2 if self.round_down else round(margin / 2) for margin in margins)
        return (resized_width, resized_height), (left, top, left + crop_width, top + crop_height)


@dataclass
class ScaledPreprocess(Preprocess):
    """Preprocessing that scales an image to a box, and pads any side that is then shorter than the crop."""

    scale_size: Sequence[int] = (224, 224)  # the height and width of that box
    # "cover" and "contain" keep the aspect ratio, and round to the nearest pixel. "short_side" is "cover" for a square
    # box, but rounds down, as torchvision does.
    scale_mode: str = "cover"
    fill: Sequence[int] = (0, 0, 0)  # the padding's RGB values, from 0 to 255
    round_down: bool = False  # as in `MeasuredPreprocess`

    def __post_init__(self) -> None:
        self.scale_size = tuple(self.scale_size)
        self.fill = tuple(self.fill)
        for side in self.scale_size:
            require_number("preprocess.scale_size", side, 1, MAX_RESIZED_SIDE, integer=True)
        require(self.scale_mode in SCALE_MODES, f"preprocess.scale_mode must be one of {', '.join(SCALE_MODES)}.")
        self.resize = min(self.scale_size)
        self.squash = self.scale_mode == "squash"
        super().__post_init__()

    @property
    def fill_color(self) -> tuple[int, ...]:
        """The RGB values, from 0 to 255, of any part of the crop that lies beyond the image."""
        return tuple(self.fill)

    def with_size(self, size: Any) -> Preprocess:
        """Return a copy for another `size` (a side, or height and width) that crops the same fraction of the image."""
        resized = replace(self, size=size)
        scale_size = np.multiply(self.scale_size, resized.size) / self.size
        scale_mode = self.scale_mode
        if scale_mode == "short_side" and resized.size[0] != resized.size[1]:
            scale_mode = "cover"
        return replace(resized, scale_size=scale_size.round().astype(int).tolist(), scale_mode=scale_mode)

    def _describe_geometry(self) -> str:
        action = {"contain": "resize to fit within", "squash": "squash to"}.get(self.scale_mode, "resize to cover")
        scale_size, size = ("×".join(map(str, shape)) for shape in (self.scale_size, self.size))
        return f"{action} {scale_size} ({self.interpolation}), crop or pad to the center {size}"

    def _compute_geometry(self, width: int, height: int) -> tuple[tuple[int, int], Box[int]]:
        scale_height, scale_width = self.scale_size
        if self.scale_mode == "squash":
            resized = [scale_width, scale_height]
        elif self.scale_mode == "short_side":
            resized = [scale_height * side // min(width, height) for side in (width, height)]
        else:
            ratio = (max if self.scale_mode == "contain" else min)(height / scale_height, width / scale_width)
            resized = [max(1, round(side / ratio)) for side in (width, height)]
        crop_height, crop_width = self.size
        margins = (resized[0] - crop_width, resized[1] - crop_height)
        # An odd padding has its extra pixel at the right or the bottom.
        left, top = (int(margin / 2) if margin < 0 or self.round_down else round(margin / 2) for margin in margins)
        return (resized[0], resized[1]), (left, top, left + crop_width, top + crop_height)


def create_timm_preprocess(config: Mapping[str, Any]) -> Preprocess:
    """Return the steps of timm's evaluation transform for `config`, a result of `resolve_model_data_config`."""
    size = tuple(config["input_size"][1:])
    scale_size = [math.floor(side / config["crop_pct"]) for side in size]
    scale_mode = TIMM_SCALE_MODES.get(config["crop_mode"], "short_side" if len(set(scale_size)) == 1 else "cover")
    fill = [round(255 * value) if scale_mode == "contain" else 0 for value in np.resize(config["mean"], 3).tolist()]
    settings = {name: config[name] for name in ("interpolation", "mean", "std")}
    preprocess = ScaledPreprocess(size, scale_size=scale_size, scale_mode=scale_mode, fill=fill, **settings)
    is_plain = size[0] == size[1] and config["crop_pct"] <= 1 and scale_mode != "contain"
    return preprocess.to_preprocess() if is_plain else preprocess


def clip_box(box: Sequence[float], image_size: Sequence[int]) -> Box:
    """Return the part of `box` that lies within an image of `image_size` (width, height). It may be empty."""
    left, top, right, bottom = (min(max(value, 0), limit) for value, limit in zip(box, (*image_size,) * 2, strict=True))
    return left, top, right, bottom


def deserialize_preprocess(stored: Mapping[str, Any]) -> Preprocess:
    """Create the preprocessing from the fields that a run or a checkpoint has `stored`, ignoring a run's `origin`."""
    cls = ScaledPreprocess if "scale_mode" in stored else MeasuredPreprocess if "round_down" in stored else Preprocess
    return cls(**{name: value for name, value in stored.items() if name != "origin"})


def _parse_channel_values(name: str, setting: Any, minimum: float) -> tuple[float, ...]:
    values = tuple(np.ravel(setting if hasattr(setting, "shape") or np.isscalar(setting) else list(setting)).tolist())
    require(len(values) in (1, 3), f"preprocess.{name} must be one number or three, but is {setting}.")
    for value in values:
        require_number(f"preprocess.{name}", value, minimum, MAX_NORMALIZATION_VALUE)
    return tuple(map(float, values))


def _format_channel_values(values: Sequence[float]) -> str:
    return " ".join(f"{value:.3g}" for value in (values if len(set(values)) > 1 else values[:1]))


def stack_images(images: Sequence[Image.Image]) -> Tensor:
    """Stack RGB `images` of equal size as uint8 [n, 3, h, w], in channels-last memory format."""
    return torch.from_numpy(np.stack([np.asarray(image) for image in images])).permute(0, 3, 1, 2)


def to_float_tensor(pixels: Tensor, device: torch.device) -> Tensor:
    """Convert uint8 `pixels` to floats in [0, 1] on `device`, the input range of every network in cfxlab."""
    return upload(pixels, device).float().div_(255)


def to_float_images(pixels: Tensor) -> Tensor:
    """Convert `pixels` [n, h, w, 3], in uint8 or already in [0, 1], to float images [n, 3, h, w] on their device."""
    images = pixels.permute(0, 3, 1, 2)
    return images if images.is_floating_point() else to_float_tensor(images, images.device)


def crop_with_padding(image: Image.Image, box: Box[int], fill_color: tuple[int, ...]) -> Image.Image:
    """Crop `box` from `image`. Any part beyond the image takes `fill_color`, or 0 in a single-channel image."""
    if image.mode != "RGB" or clip_box(box, image.size) == box:
        return image.crop(box)
    padded = Image.new("RGB", (box[2] - box[0], box[3] - box[1]), fill_color)
    padded.paste(image, (-box[0], -box[1]))
    return padded
