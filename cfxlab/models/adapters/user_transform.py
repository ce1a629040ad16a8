"""Infer the parameters of a user's transform from its output on probe images.

The inference depends on no library's classes, so it handles the transforms of torchvision, timm and albumentations,
the image processors of transformers, and plain functions in the same way.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from cfxlab.data.datasets.items import preserve_random_state
from cfxlab.data.images.preprocess import (
    SCALE_MODES,
    MeasuredPreprocess,
    Preprocess,
    ScaledPreprocess,
    stack_images,
    to_float_tensor,
)
from cfxlab.errors import UserError, require, summarize_error
from cfxlab.models.adapters.black_box import is_channels_last

type ImageSize = tuple[int, int]  # width and height
type Geometry = MeasuredPreprocess | ScaledPreprocess

PROBE_SIZES = ((509, 381), (333, 452), (97, 75))  # landscape, portrait and small
DEFAULT_IMAGE_SIZE = (256, 256)
INPUT_FORMATS = ("pil", "uint8_tensor", "float_tensor", "array", "keyword_array")
INTERPOLATIONS = ("bilinear", "bicubic", "lanczos", "box", "hamming", "nearest")
DETERMINISM_CALL_COUNT = 12
MAX_MEAN_ERROR = 3 / 255  # the mean pixel difference that another library's resampling filters can explain
MAX_GRAYSCALE_RANGE = 0.1  # between the channels of the output for a red image
MAX_RESIZED_SIDE = 8192
PREPROCESS_HINT = "Pass your evaluation transform, or set size, resize, mean and std in model.preprocess."


class UserTransform:
    """A deterministic transform that resizes, center-crops or pads, and normalizes. Any other raises a `UserError`.

    Attributes:
        preprocess: The same steps as a `Preprocess`, which locates the model input in an image.
        color_mode: "rgb", "bgr", or "grey" if all output channels hold the grayscale image.
        image_size: The only (width, height) for which `preprocess` is valid, if the transform doesn't resize all
            images to one size. None if it is valid for every size.
    """

    def __init__(self, transform: Callable[..., Any], image_size: ImageSize = DEFAULT_IMAGE_SIZE) -> None:
        """Probe `transform`. `image_size` has an effect only if the transform depends on the size of its input."""
        require(
            callable(transform) and not isinstance(transform, type),
            f"model.preprocess must be a transform or a mapping of settings, but is {transform!r}.",
        )
        for step in _iterate_steps(transform):
            name = type(step).__name__
            is_random = name.startswith("Rand") or name.endswith(("Jitter", "Augment", "AugmentWide", "AugMix"))
            probability = getattr(step, "p", None)  # with which albumentations applies the step
            is_random |= isinstance(probability, float) and 0 < probability < 1 and not isinstance(step, nn.Module)
            require(not is_random, f"The transform is random: it holds {name}. {PREPROCESS_HINT}")
        self.transform = transform
        with preserve_random_state():
            self.input_format = self._detect_input_format(_create_probe_image(image_size))
            self._require_deterministic(_create_probe_image(image_size))
            self.color_mode, self.mean, self.std = self._infer_normalization(image_size)
            self.image_size: ImageSize | None = None
            try:
                self.preprocess: Preprocess = self._infer_crop_rounding(self._infer_geometry(PROBE_SIZES))
            except UserError:
                self.preprocess = self._infer_geometry([image_size])
                self.image_size = image_size

    def __deepcopy__(self, memo: dict[int, Any]) -> UserTransform:
        return copy.copy(self)  # its attributes are never modified

    def compute_model_input(self, image: Image.Image) -> Tensor:
        """Return the transform's output for an RGB `image`, denormalized to RGB values [3, h, w] in [0, 1]."""
        output = self._apply_transform(image, self.input_format).expand(3, -1, -1)
        output = output.flip(0) if self.color_mode == "bgr" else output
        return (output * self.std[:, None, None] + self.mean[:, None, None]).float()

    def _apply_transform(self, image: Image.Image, input_format: str) -> Tensor:
        """Return the transform's output as float64 [channels, h, w]."""
        inputs: Any = image.copy() if input_format == "pil" else np.array(image)
        if input_format in ("uint8_tensor", "float_tensor"):
            inputs = torch.from_numpy(inputs).permute(2, 0, 1)
        if input_format == "keyword_array":  # albumentations
            output = self.transform(image=inputs)
        else:
            output = self.transform(inputs / 255 if input_format == "float_tensor" else inputs)
        if isinstance(output, Mapping):  # the targets of albumentations, or the batch of an image processor
            output = output["image"] if "image" in output else output["pixel_values"][0]
        require(not isinstance(output, Image.Image), "it returns a PIL image, so end it with ToTensor()")
        values = output.detach().cpu() if isinstance(output, Tensor) else torch.from_numpy(np.array(output))
        require(input_format == "pil" or values.is_floating_point(), f"it returns {values.dtype} instead of floats")
        if values.ndim == 4 and len(values) == 1:
            values = values[0]
        elif values.ndim == 2:
            values = values[None]
        values = values.permute(2, 0, 1) if values.ndim == 3 and is_channels_last(values.shape) else values
        require(values.ndim == 3 and len(values) in (1, 3), f"it returns {list(values.shape)}, which is not one image")
        return values.as_subclass(Tensor).double()

    def _detect_input_format(self, image: Image.Image) -> str:
        """Return the first of `INPUT_FORMATS` that the transform accepts."""
        errors: list[Exception] = []
        for input_format in INPUT_FORMATS:
            try:
                self._apply_transform(image, input_format)
                # A transform that only resizes also accepts floats, and would then appear complete.
                if input_format in ("pil", "uint8_tensor") or not isinstance(errors[0], UserError):
                    return input_format
            except Exception as error:  # user code can raise any exception
                errors.append(error)
        cause = next((error for error in errors if isinstance(error, UserError)), errors[0])
        raise UserError(f"The transform fails on an RGB image: {summarize_error(cause)}. {PREPROCESS_HINT}") from cause

    def _require_deterministic(self, image: Image.Image) -> None:
        expected = self._apply_transform(image, self.input_format)
        require(expected.isfinite().all(), f"The transform gives NaN or infinity. {PREPROCESS_HINT}")
        outputs = (self._apply_transform(image, self.input_format) for _ in range(DETERMINISM_CALL_COUNT))
        require(
            all(torch.equal(expected, output) for output in outputs),
            f"The transform is random: it gives different results for the same image. {PREPROCESS_HINT}",
        )

    def _infer_normalization(self, size: ImageSize) -> tuple[str, Tensor, Tensor]:
        """Return the color mode, and the mean [3] and std [3] in RGB order, measured on uniform images."""
        images = [Image.new("RGB", size, color) for color in ("black", "white", "red")]
        outputs = [self._apply_transform(image, self.input_format) for image in images]
        is_visible = (outputs[0] != outputs[1]).any(0)  # padding is the same in both
        is_visible |= ~is_visible.any()
        black, white, red = (output.expand(3, -1, -1)[:, is_visible].quantile(0.5, 1) for output in outputs)
        require(
            (white > black).all(),
            f"The transform has no fixed mean and std; it may normalize each image separately. {PREPROCESS_HINT}",
        )
        red_response = (red - black) / (white - black)
        if red_response.max() - red_response.min() < MAX_GRAYSCALE_RANGE:
            color_mode = "grey"
        elif red_response.argmax() == 2:
            color_mode = "bgr"
            black = black.flip(0)
            white = white.flip(0)
        else:
            color_mode = "rgb"
        return color_mode, -black / (white - black), 1 / (white - black)

    def _infer_geometry(self, sizes: Sequence[ImageSize]) -> Geometry:
        """Return the resize and crop that best reproduce the transform on images of `sizes`, or raise if none does."""
        images = [_create_probe_image(size) for size in sizes]
        try:
            expected = [self.compute_model_input(image) for image in images]
        except Exception as error:
            raise UserError(f"The transform fails on an image: {summarize_error(error)}. {PREPROCESS_HINT}") from error
        require(len({output.shape for output in expected}) == 1, "The size of the transform's output varies.")
        compute_error = partial(self._compute_error, images=images, expected=expected)
        filters: list[dict[str, Any]] = [{"interpolation": name} for name in INTERPOLATIONS]
        filters += [{"interpolation": name, "antialias": False} for name in ("bilinear", "bicubic")]
        fill = self._find_padding_color(sizes)
        families: list[Iterator[Geometry]] = [] if fill else [self._iterate_geometries(sizes[0], len(sizes) > 1)]
        if len(sizes) > 1:
            families.append(self._iterate_scaled_geometries(expected[0].shape[1:], fill or (0, 0, 0)))
        for geometries in families:
            best = min(geometries, key=compute_error, default=None)
            best = best and min((replace(best, **fields) for fields in filters), key=compute_error)
            if best and compute_error(best) <= MAX_MEAN_ERROR:
                return best
        raise UserError(
            "The transform does more than resize, center-crop, pad with one color and normalize: it may flip or "
            f"recolor the image, so boxes could not be located in the image. {PREPROCESS_HINT}"
        )

    def _find_visible_pixels(self, size: ImageSize) -> Tensor:
        """Return whether each pixel [h, w] of the model input depends on an image of `size`, unlike padding."""
        black, white = (self.compute_model_input(Image.new("RGB", size, color)) for color in ("black", "white"))
        return (black != white).any(0)

    def _find_padding_color(self, sizes: Sequence[ImageSize]) -> tuple[int, ...] | None:
        """Return the RGB values, from 0 to 255, with which an image of one of `sizes` is padded, or None."""
        for size in sizes:
            if not self._find_visible_pixels(size)[-1, -1]:
                color = self.compute_model_input(Image.new("RGB", size))[:, -1, -1]
                return tuple((255 * color).round().clamp(0, 255).int().tolist())
        return None

    def _infer_crop_rounding(self, preprocess: Geometry) -> Geometry:
        """Select the rounding of the crop offset, on an image with a margin at which the two modes differ."""
        height = preprocess.resize or min(preprocess.size)
        width = max(height, preprocess.size[1])
        width += (3 + preprocess.size[1] - width) % 4  # half of a margin of 4k + 3 rounds up to an even number
        image = _create_probe_image((width, height))
        candidates = [preprocess, replace(preprocess, round_down=not preprocess.round_down)]
        compute_error = partial(self._compute_error, images=[image], expected=[self.compute_model_input(image)])
        return min(candidates, key=compute_error)

    def _compute_error(
        self, preprocess: Preprocess, images: Sequence[Image.Image], expected: Sequence[Tensor]
    ) -> float:
        """Return the mean absolute difference between the results of `preprocess` on `images` and `expected`."""
        if self.color_mode == "grey":
            images = [image.convert("L").convert("RGB") for image in images]
        actual = to_float_tensor(
            stack_images([preprocess.resize_then_crop(image) for image in images]), expected[0].device
        )
        return float((actual - torch.stack(list(expected))).abs().mean())

    def _measure_resized_shape(self, size: ImageSize) -> list[int] | None:
        """Return the height and width to which an image of `size` is resized, or None if they can't be measured."""
        is_visible = self._find_visible_pixels(size)
        resized_shape = []
        for is_vertical in (True, False):
            gradient = Image.linear_gradient("L").rotate(0 if is_vertical else 90)  # increases with y, or with x
            output = self.compute_model_input(gradient.resize(size, Image.Resampling.BILINEAR).convert("RGB"))
            profile = output[:, is_visible.any(1)][:, :, is_visible.any(0)].mean((0, 2 if is_vertical else 1)).numpy()
            interior = profile[len(profile) // 16 :][: len(profile) * 7 // 8 + 1]  # filters distort both ends
            slope = np.polyfit(np.arange(len(interior)), interior, 1)[0] if len(interior) > 1 else 0
            if not slope > 1 / MAX_RESIZED_SIDE:
                return None
            resized_shape.append(round(256 / 255 / slope))  # the gradient spans 256 levels over the resized side
        return resized_shape

    def _get_statistics(self) -> dict[str, Any]:
        """Return the fields `mean` and `std` of a `Preprocess`."""
        statistics = {"mean": self.mean, "std": self.std}
        return {name: [round(value, 6) + 0.0 for value in values.tolist()] for name, values in statistics.items()}

    def _iterate_scaled_geometries(self, shape: Sequence[int], fill: Sequence[int]) -> Iterator[ScaledPreprocess]:
        """Yield the ways of scaling to a box that match the transform, for an output of `shape` padded with `fill`."""
        zoom = max(2, DEFAULT_IMAGE_SIZE[0] // min(shape))
        # An image with the aspect ratio of the output is resized to about the size of the box, in every mode.
        if resized_shape := self._measure_resized_shape((zoom * shape[1], zoom * shape[0])):
            with suppress(UserError):
                base = ScaledPreprocess(tuple(shape), fill=fill, **self._get_statistics())
                for mode, round_down, *offsets in product(SCALE_MODES, (False, True), (0, -1, 1), (0, -1, 1)):
                    scale_size = np.add(resized_shape, offsets).clip(1).tolist()
                    if mode != "short_side" or scale_size[0] == scale_size[1]:
                        yield replace(base, scale_size=scale_size, scale_mode=mode, round_down=round_down)

    def _iterate_geometries(self, size: ImageSize, any_size: bool) -> Iterator[MeasuredPreprocess]:
        """Yield the resizes and crops that match the transform's scale factors on an image of `size`."""
        if not (resized_shape := self._measure_resized_shape(size)):
            return
        height, width = self.compute_model_input(Image.new("RGB", size)).shape[1:]
        with suppress(UserError):
            base = MeasuredPreprocess((height, width), **self._get_statistics())
            for offset, round_down in product((0, -1, 1), (False, True)):
                if any_size:
                    short_side = max(min(resized_shape) + offset, min(height, width))
                    yield replace(base, resize=short_side, round_down=round_down)
                for width_offset in (0, -1, 1):
                    shape = max(resized_shape[0] + offset, height), max(resized_shape[1] + width_offset, width)
                    yield replace(base, resize=min(shape), squash=True, squashed=shape, round_down=round_down)


def _iterate_steps(transform: Any) -> Iterator[Any]:
    """Yield `transform` and, recursively, the transforms that it is composed of."""
    yield transform
    steps = transform if isinstance(transform, nn.Sequential) else getattr(transform, "transforms", ())
    if isinstance(steps, list | tuple | nn.Sequential | nn.ModuleList):
        for step in steps:
            yield from _iterate_steps(step)


def _create_probe_image(size: ImageSize) -> Image.Image:
    """Return a smooth, machine-independent image of random colors, in which a one-pixel shift is detectable."""
    colors = np.random.RandomState(0).randint(0, 256, (9, 9, 3)).astype(np.uint8)
    return Image.fromarray(colors).resize(size, Image.Resampling.BICUBIC)
