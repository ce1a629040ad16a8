"""Matplotlib figures that are independent of any method. Sizes are in inches."""

import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from cfxlab.report.card import Card

CHART_SIZE = (5.6, 3.9)
GRID_CELL_SIZE = 0.85
GRID_LABEL_WIDTH = 1.2
GRID_LABEL_HEIGHT = 0.5

# The layout of `plot_card`.
MIN_CARD_WIDTH = 6.0
MAX_CARD_WIDTH = 14.0
PREFERRED_ROW_HEIGHT = 2.8
MAX_ROW_HEIGHT = 3.0
CAPTION_HEIGHT = 0.45
TITLE_LINE_HEIGHT = 0.25
TITLE_CHARACTERS_PER_INCH = 11
CAPTION_CHARACTERS_PER_INCH = 12
MIN_CAPTION_CHARACTERS = 16  # per line
STRIP_ASPECT_RATIO = 3  # an image with at least this ratio of width to height gets a separate row


def escape_label(text: object) -> str:
    """Escape `text`, because Matplotlib parses text between dollar signs as math and hides labels that start with _."""
    return str(text).replace("$", r"\$").lstrip("_")


def create_chart(x: str, y: str) -> tuple[Figure, Axes]:
    """Create an empty figure whose axes have the labels `x` and `y`."""
    figure = Figure(figsize=CHART_SIZE, layout="constrained")
    axes = figure.add_subplot(xlabel=escape_label(x), ylabel=escape_label(y))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return figure, axes


def plot_lines(lines: Mapping[str, tuple[Sequence[float], Sequence[float]]], *, x: str, y: str) -> Figure:
    """Plot `lines`, which maps legend labels to x and y values, on axes with the labels `x` and `y`."""
    figure, axes = create_chart(x, y)
    for name, (x_values, y_values) in lines.items():
        axes.plot(x_values, y_values, "o-", markersize=4, label=escape_label(name))
    axes.legend(frameon=False)
    return figure


def plot_image_grid(
    rows: Sequence[Sequence[np.ndarray]], columns: Sequence[str], row_names: Sequence[str] = ()
) -> Figure:
    """Plot a labeled grid of images.

    Args:
        rows: Rows of images [h, w, 3], all of the same size.
        columns: The label of each column.
        row_names: The label of each row.
    """
    mosaic = np.concatenate([np.concatenate(row, axis=1) for row in rows])
    width = GRID_CELL_SIZE * len(rows[0]) + GRID_LABEL_WIDTH
    height = GRID_CELL_SIZE * len(rows) + GRID_LABEL_HEIGHT
    figure = Figure(figsize=(width, height), layout="constrained")
    axes = figure.add_subplot(frame_on=False)
    axes.imshow(mosaic, extent=(0, len(rows[0]), len(rows), 0), interpolation="bicubic")
    axes.set_xticks(np.arange(len(columns)) + 0.5, list(map(escape_label, columns)))
    axes.set_yticks(np.arange(len(row_names)) + 0.5, list(map(escape_label, row_names)))
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    return figure


def plot_card(card: Card) -> Figure:
    """Plot a card's still images with their captions, under its sentence."""
    rows = _arrange_rows(card)
    aspect_ratios = [[image.width / image.height for _, image in row] for row in rows]
    width = max(MIN_CARD_WIDTH, min(MAX_CARD_WIDTH, PREFERRED_ROW_HEIGHT * sum(aspect_ratios[0])))
    row_heights = [min(MAX_ROW_HEIGHT, width / sum(ratios)) + CAPTION_HEIGHT for ratios in aspect_ratios]
    paragraphs = map(escape_label, filter(None, [card.sentence, card.classification]))
    title = "\n".join(textwrap.fill(text, int(width * TITLE_CHARACTERS_PER_INCH)) for text in paragraphs)
    title_height = TITLE_LINE_HEIGHT * (2 + title.count("\n"))
    figure = Figure(figsize=(width, sum(row_heights) + title_height), layout="constrained")
    figure.suptitle(title, fontsize=12)
    grid = figure.add_gridspec(len(rows), height_ratios=row_heights)
    for row_index, (row, ratios) in enumerate(zip(rows, aspect_ratios, strict=True)):
        cells = grid[row_index].subgridspec(1, len(row), width_ratios=ratios)
        for index, (caption, image) in enumerate(row):
            axes = figure.add_subplot(cells[index], xticks=[], yticks=[], frame_on=False)
            axes.imshow(image, interpolation="none")
            line_length = int(CAPTION_CHARACTERS_PER_INCH * width * ratios[index] / sum(ratios))
            axes.set_xlabel(textwrap.fill(escape_label(caption), max(MIN_CAPTION_CHARACTERS, line_length)))
    return figure


def _arrange_rows(card: Card) -> list[list[tuple[str, Image.Image]]]:
    """Arrange a card's captions and still images in one main row, followed by a row for each strip."""
    panels = [(picture.caption, picture.image()) for picture in card.pictures if picture.kind != "webp"]
    main_row = []
    strip_rows = []
    for caption, image in panels or [("", Image.new("RGB", (2, 1), "white"))]:
        if image.width < STRIP_ASPECT_RATIO * image.height:
            main_row.append((caption, image))
        else:
            strip_rows.append([(caption, image)])
    return [main_row, *strip_rows] if main_row else strip_rows
