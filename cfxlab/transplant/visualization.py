"""Render a transplant's card: the image before and after, each region beside its source, and a description."""

import io
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cfxlab.core.declaration import StoredImages
from cfxlab.core.records import ReadFile, Status
from cfxlab.data.names import format_class_name
from cfxlab.regions.geometry import get_box_transform, invert_transform
from cfxlab.report.card import FULL_IMAGE_HEIGHT, Card, Picture, resize_to_fit, tile_images
from cfxlab.transplant.records import RegionRecord, TransplantRecord

CLOSE_UP_SIDE = 112  # pixels
CLOSE_UP_HALF_SIZE = 0.6  # as a fraction of the longer side of the region's box
SUPERSAMPLING_FACTOR = 3
OVERVIEW_SIZE = 400  # pixels, of the image on which the boxes are drawn
BOX_COLORS = ("#ffd400", "#00e0ff", "#ff5ec4", "#7dff4d", "#ff8a1f", "#c9a2ff")
BOX_LINE_WIDTH = 2
LABEL_FONT_SIZE = 14
LABEL_SIZE = (14, 18)
LABEL_PADDING = (3, 1)


def render_card(
    record: TransplantRecord,
    query_image: Image.Image | None,
    *,
    read: ReadFile,
    load_donor: Callable[[str], Image.Image | None],
) -> Card:
    """Render the card of a record. Figures that need a missing image are omitted.

    Args:
        record: The record of an attempted query.
        query_image: The query's image, or None if it is missing.
        read: Returns the content of one of the record's files.
        load_donor: Returns the image of a donor id, or None if it is missing.
    """

    def load_counterfactual(path: str) -> Image.Image:
        return Image.open(io.BytesIO(read(path)), formats=["PNG"])

    counterfactual = load_counterfactual(str(record.counterfactual))
    figures = []
    if query_image:
        query_caption = f"Before: predicted as {format_class_name(str(record.source))}"
        figures.append(Picture.from_full_image(query_caption, query_image))
    figures.append(Picture.from_full_image(f"After: {format_class_name(str(record.answer))}", counterfactual))
    figures.append(Picture.of("Regions", _draw_boxes(counterfactual, record.regions), height=FULL_IMAGE_HEIGHT))
    if record.control:
        caption = f"Control, from other images of its own class: {format_class_name(record.control['answer'])}"
        figures.append(Picture.from_full_image(caption, load_counterfactual(record.control["counterfactual"])))
    for number, region in enumerate(record.regions, 1):
        if query_image and (donor_image := load_donor(region["donor"])):
            caption = f"Region {number} before and after, and its source in {region['donor']}"
            figures.append(Picture.of(caption, _render_close_ups(region, query_image, counterfactual, donor_image)))
    if record.second:
        second_image = load_counterfactual(record.second["counterfactual"])
        second_boxes = _draw_boxes(second_image, record.second["regions"])
        figures.append(Picture.from_full_image("Second explanation", second_image))
        figures.append(Picture.of("Its regions", second_boxes, height=FULL_IMAGE_HEIGHT))
    steps = [("start", record.probability or 0.0)] + [
        (f"region {number}" + (f": {', '.join(region['parts'])}" if region["parts"] else ""), region["probability"])
        for number, region in enumerate(record.regions, 1)
    ]
    card = Card.of(record, describe_record(record), figures, steps)
    return replace(card, slider=bool(query_image), result=1 if query_image else 0)


def render_stored_card(record: TransplantRecord, run: StoredImages) -> Card:
    """Render the card of a record of a finished `run`."""
    return render_card(record, run.load_image(record.query), read=run.read_file, load_donor=run.load_image)


def describe_record(record: TransplantRecord) -> str:
    """Describe what was replaced, and the model's prediction for the saved image."""
    source, target, prediction = (
        format_class_name(str(name)) for name in (record.source, record.target, record.answer)
    )
    if record.status is not Status.FLIPPED:
        text = f"No counterfactual was found for target={target}: {record.reason}."
        if record.regions:
            text += f" With {_describe_regions(record.regions)}, the model predicts {prediction}."
        return text
    text = (
        f"With {_describe_regions(record.regions)}, the model predicts {target} "
        f"({record.regions[-1]['probability']:.1%}) instead of {source}."
    )
    if record.control and record.control["answer"] == record.target:
        text += (
            f" It fails its control: filled from other images of {source}, the same regions flip it too "
            f"({record.control['probability']:.1%}). The seams or what was covered, and not the pasted content, "
            "may be the cause."
        )
    if record.second:
        regions = record.second["regions"]
        text += (
            f" The second explanation flips it too ({regions[-1]['probability']:.1%}), "
            f"with {_describe_regions(regions)}."
        )
    return text


def _describe_regions(regions: Sequence[RegionRecord]) -> str:
    """Return a phrase such as "2 regions replaced (covering the head and the wing)"."""
    text = "one region replaced" if len(regions) == 1 else f"{len(regions)} regions replaced"
    parts = [f"the {part}" for part in dict.fromkeys(part for region in regions for part in region["parts"])]
    notes = [f"covering {' and '.join(filter(None, [', '.join(parts[:-1]), parts[-1]]))}"] if parts else []
    if not all(region["outlined"] for region in regions):
        notes.append("background included")
    return f"{text} ({'; '.join(notes)})" if notes else text


def _draw_boxes(image: Image.Image, regions: Sequence[RegionRecord]) -> Image.Image:
    """Return a resized copy of `image` with a numbered box around each region."""
    overview = resize_to_fit(image, OVERVIEW_SIZE)
    canvas = ImageDraw.Draw(overview)
    font = ImageFont.load_default(LABEL_FONT_SIZE)
    for index, region in enumerate(regions):
        box = [edge * max(overview.size) / max(image.size) for edge in region["box"]]
        left, top = box[:2]
        color = BOX_COLORS[index % len(BOX_COLORS)]
        canvas.rectangle(box, outline=color, width=BOX_LINE_WIDTH)
        canvas.rectangle((left, top, left + LABEL_SIZE[0], top + LABEL_SIZE[1]), color)
        canvas.text((left + LABEL_PADDING[0], top + LABEL_PADDING[1]), str(index + 1), "black", font)
    return overview


def _render_close_ups(
    region: RegionRecord, query_image: Image.Image, counterfactual: Image.Image, donor_image: Image.Image
) -> Image.Image:
    """Tile a square around `region` in the query and in the counterfactual, and the aligned donor in that square."""
    corners = np.reshape(region["box"], (2, 2))
    center = corners.mean(0)
    half_size = CLOSE_UP_HALF_SIZE * np.ptp(corners, axis=0).max()
    side = SUPERSAMPLING_FACTOR * CLOSE_UP_SIDE
    to_query = get_box_transform((0, 0, side, side), (*(center - half_size), *(center + half_size)))
    to_donor = invert_transform(region["transform"]) @ to_query

    def render_tile(image: Image.Image, transform: np.ndarray) -> Image.Image:
        matrix = tuple(transform[:2].ravel())
        tile = image.transform(
            (side, side), Image.Transform.AFFINE, matrix, Image.Resampling.BICUBIC, fillcolor="white"
        )
        return tile.reduce(SUPERSAMPLING_FACTOR)

    tiles = [
        render_tile(query_image, to_query),
        render_tile(counterfactual, to_query),
        render_tile(donor_image, to_donor),
    ]
    return tile_images([tiles], gap=0)
