"""The rendered form of one explanation, for reports, notebooks and W&B."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageOps

from cfxlab.core.records import Record
from cfxlab.data.names import format_class_name
from cfxlab.errors import require

PREVIEW_HEIGHT = 224
FULL_IMAGE_HEIGHT = 300  # the display height of an uncropped image
MAX_IMAGE_SIDE = 640  # an image with a longer side is downscaled for the card
FIGURE_FORMATS = ("png", "jpg", "jpeg", "pdf", "svg")
FIGURE_DPI = 150
LOSSY_QUALITY = 90  # of JPEG and WebP
STEPS_TITLE = "Probability of the target"


@dataclass
class Picture:
    """An encoded image with its caption."""

    caption: str
    kind: str  # "jpeg", "png" or "webp"
    data: str  # base64
    height: int | None = None  # the display height in pixels, or None for the image's height

    @classmethod
    def of(
        cls, caption: str, image: Image.Image, kind: str = "jpeg", *, height: int | None = None, **options: Any
    ) -> Picture:
        """Encode an image.

        Args:
            caption: The text below the image.
            image: The image to encode.
            kind: "jpeg", "png" or "webp". Use "png" where the exact pixels matter, as in a counterfactual.
            height: The display height in pixels, or None for the image's height.
            **options: Passed to Pillow's `Image.save`.
        """
        buffer = io.BytesIO()
        image.save(buffer, kind, quality=LOSSY_QUALITY, subsampling=0, **options)
        return cls(caption, kind, base64.b64encode(buffer.getvalue()).decode(), height)

    @classmethod
    def create_preview(cls, caption: str, image: Image.Image) -> Picture:
        """Resize an image of any size to fit in a card, and encode it."""
        return cls.of(caption, ImageOps.contain(image.convert("RGB"), (2 * PREVIEW_HEIGHT, PREVIEW_HEIGHT)))

    @classmethod
    def from_full_image(cls, caption: str, image: Image.Image) -> Picture:
        """Encode an image losslessly, or downscale it if a side exceeds `MAX_IMAGE_SIDE`."""
        if max(image.size) <= MAX_IMAGE_SIDE:
            return cls.of(caption, image, "png", height=FULL_IMAGE_HEIGHT)
        return cls.of(f"{caption} (reduced)", resize_to_fit(image, MAX_IMAGE_SIDE), height=FULL_IMAGE_HEIGHT)

    def image(self) -> Image.Image:
        """Decode the image at its stored size."""
        return Image.open(io.BytesIO(base64.b64decode(self.data)), formats=["JPEG", "PNG", "WEBP"]).convert("RGB")

    def to_display_image(self) -> Image.Image:
        """Decode the image, and resize it to its display height."""
        image = self.image()
        return image.resize((max(1, image.width * self.height // image.height), self.height)) if self.height else image


@dataclass
class Card:
    """A sentence that describes one explanation, and its images."""

    query: str
    status: str
    sentence: str
    pictures: list[Picture]
    steps: list[tuple[str, float]]  # the label of each step, and the target's probability after it
    steps_title: str = STEPS_TITLE
    result: int = -1  # the index of the image that represents the explanation when runs are compared
    slider: bool = False  # whether the first two images are displayed in a before-and-after slider
    source: str = ""  # the predicted class and the target class, by which a report filters its cards
    target: str = ""
    label: str = ""  # the query's class in the dataset
    is_correct: bool | None = None  # whether `source` is the true class, or None if that is unknown

    @property
    def correctness(self) -> str:
        """The word for `is_correct`, or an empty string if that is None."""
        return {True: "correct", False: "misclassified", None: ""}[self.is_correct]

    @property
    def classification(self) -> str:
        """The query's label and prediction, as in "Label: crow · Prediction: raven (misclassified)"."""
        parts = [self.label and f"Label: {self.label}", self.source and f"Prediction: {self.source}"]
        return " · ".join(filter(None, parts)) + (f" ({self.correctness})" if self.correctness else "")

    @classmethod
    def of(
        cls,
        record: Record,
        sentence: str,
        pictures: list[Picture],
        steps: Sequence[tuple[str, float]] = (),
        steps_title: str = STEPS_TITLE,
    ) -> Card:
        """Create the card of a record.

        Args:
            record: Provides the query's id, status, label, source class and target class.
            sentence: The description of the explanation.
            pictures: The images to display.
            steps: The label of each step, and the target's probability after it.
            steps_title: The heading above `steps`.
        """
        return cls(
            record.query,
            record.status.value,
            sentence,
            pictures,
            list(steps),
            steps_title,
            source=format_class_name(record.source or ""),
            target=format_class_name(record.target or ""),
            label=format_class_name(record.label or ""),
            is_correct=record.is_correct,
        )

    def image(self) -> Image.Image:
        """Return the card's images side by side, without animations."""
        images = [picture.to_display_image() for picture in self.pictures if picture.kind != "webp"]
        require(images, f"The explanation of {self.query} can't be rendered, because its images were not found.")
        return tile_images([images])

    def render_figure(self, file_format: str) -> bytes:
        """Return the card's images with their captions, as a file in one of `FIGURE_FORMATS`."""
        from cfxlab.report.charts import plot_card  # Matplotlib is slow to import

        buffer = io.BytesIO()
        plot_card(self).savefig(buffer, format=file_format, dpi=FIGURE_DPI)
        return buffer.getvalue()


def resize_to_fit(image: Image.Image, side: int) -> Image.Image:
    """Resize `image` so that its longer side is `side`."""
    return image.resize([max(1, round(length * side / max(image.size))) for length in image.size], reducing_gap=3)


def tile_images(rows: Sequence[Sequence[Image.Image]], gap: int = 4) -> Image.Image:
    """Tile `rows` of images on a white canvas, `gap` pixels apart."""
    row_heights = [max(image.height for image in row) + gap for row in rows]
    row_widths = [sum(image.width + gap for image in row) for row in rows]
    canvas = Image.new("RGB", (max(row_widths) - gap, sum(row_heights) - gap), "white")
    top = 0
    for row, row_height in zip(rows, row_heights, strict=True):
        left = 0
        for image in row:
            canvas.paste(image, (left, top))
            left += image.width + gap
        top += row_height
    return canvas
