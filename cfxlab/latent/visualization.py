"""Render the card of a latent path: the counterfactual, its difference from the query, and the waypoints."""

import io
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cfxlab.core.declaration import StoredImages
from cfxlab.core.records import ReadFile, Status
from cfxlab.data.names import format_class_name
from cfxlab.latent.records import PathArrays, PathRecord
from cfxlab.report.card import Card, Picture, tile_images

MIN_DISPLAY_SIDE = 128
MAX_DISPLAY_SIDE = 256
WAYPOINT_SIDE = 96
LABEL_HEIGHT = 16
LABEL_FONT_SIZE = 12
FRAME_DURATION_MS = 140
END_FRAME_DURATION_MS = 700  # of the first and the last frame
BRIGHTER_COLOR = (200, 30, 30)
DARKER_COLOR = (30, 70, 200)


def render_path_card(record: PathRecord, read_file: ReadFile, query_image: Image.Image | None) -> Card:
    """Render the card of an attempted query, with the exact counterfactual that the model classified.

    Args:
        record: The query's record.
        read_file: Returns the content of a file that the record names.
        query_image: The full-size query, or None if it is unavailable.
    """
    arrays = PathArrays.from_record(record, read_file)
    side = max(MIN_DISPLAY_SIDE, min(MAX_DISPLAY_SIDE, len(arrays.query)))
    query_caption = f"Query: predicted as {format_class_name(str(record.source))}"
    counterfactual_caption = f"Counterfactual: {format_class_name(str(record.predicted))}"
    if record.counterfactual and query_image:
        before = Picture.from_full_image(query_caption, query_image)
    else:
        before = Picture.of(query_caption, _resize_square(arrays.query, side))
    if record.counterfactual:
        counterfactual = Image.open(io.BytesIO(read_file(record.counterfactual)), formats=["PNG"])
        after = Picture.from_full_image(counterfactual_caption, counterfactual)
    else:
        after = Picture.of(counterfactual_caption, Image.fromarray(arrays.counterfactual), "png", height=side)
    difference = _render_difference(arrays.query, arrays.counterfactual)
    panels = [
        before,
        after,
        Picture.of("Difference", _resize_square(difference, side)),
        _render_animation(arrays.frames[-1], side),
    ]
    target = format_class_name(str(record.target))
    for (phase, probabilities), frames in zip((record.probabilities or {}).items(), arrays.frames, strict=True):
        panels.append(Picture.of(f"{phase}, with the probability of {target}", _render_strip(frames, probabilities)))
    card = Card.of(record, _describe_record(record), panels)
    return replace(card, result=1, slider=bool(record.counterfactual and query_image))


def render_stored_path_card(record: PathRecord, run: StoredImages) -> Card:
    """Render the card of a finished run's record."""
    return render_path_card(record, run.read_file, run.load_image(record.query) if record.counterfactual else None)


def _describe_record(record: PathRecord) -> str:
    source = format_class_name(str(record.source))
    target = format_class_name(str(record.target))
    if record.status is Status.FLIPPED:
        sentence = f"If the image changed like this, the model would say {target} instead of {source}."
    else:
        sentence = f"No counterfactual was found for target={target}: {record.reason}."
    if record.second_model:
        sentence += (
            f" The search mixed in a second model ({record.second_model}), so the model alone may need less change."
        )
    return sentence


def _resize_square(pixels: np.ndarray, side: int) -> Image.Image:
    return Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC)


def _render_animation(frames: np.ndarray, side: int) -> Picture:
    """Encode `frames` [waypoints, h, w, 3] as a looping WebP."""
    first, *remaining = (_resize_square(frame, side) for frame in frames)
    durations = [END_FRAME_DURATION_MS, *[FRAME_DURATION_MS] * (len(frames) - 2), END_FRAME_DURATION_MS]
    return Picture.of("The path", first, "webp", save_all=True, append_images=remaining, duration=durations, loop=0)


def _render_strip(frames: np.ndarray, probabilities: Sequence[float]) -> Image.Image:
    """Tile `frames` [waypoints, h, w, 3] in a row, each with its probability below it."""
    font = ImageFont.load_default(LABEL_FONT_SIZE)
    label_center = (WAYPOINT_SIDE / 2, WAYPOINT_SIDE + LABEL_HEIGHT / 2)
    tiles = []
    for frame, probability in zip(frames, probabilities, strict=True):
        tile = Image.new("RGB", (WAYPOINT_SIDE, WAYPOINT_SIDE + LABEL_HEIGHT), "white")
        tile.paste(_resize_square(frame, WAYPOINT_SIDE))
        ImageDraw.Draw(tile).text(label_center, f"{probability:.2f}", "black", font, anchor="mm")
        tiles.append(tile)
    return tile_images([tiles], gap=2)


def _render_difference(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return a heatmap [h, w, 3] of the change: red where a pixel became brighter, and blue where darker."""
    change = after.astype(float) - before
    magnitude = np.abs(change).mean(-1, keepdims=True)
    color = np.where(change.sum(-1, keepdims=True) > 0, BRIGHTER_COLOR, DARKER_COLOR)
    return (255 + (color - 255) * magnitude / max(magnitude.max(), 1)).astype(np.uint8)
