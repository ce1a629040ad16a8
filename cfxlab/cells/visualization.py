"""Render the card of a cell swap: the annotated images, the composite, and a sentence that states what was measured.

An edit overwrites a feature cell of the query with a cell of a distractor, an image of the target class. The composite
is the query with those cells' pixels pasted in. The prediction on it may differ from that on the edited features.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cfxlab.cells.composite import Compositor, locate_source_cell, scale_image
from cfxlab.cells.records import CellSwapRecord
from cfxlab.core.declaration import StoredImages
from cfxlab.core.records import Status
from cfxlab.data.names import format_class_name
from cfxlab.models.classifier import Classifier
from cfxlab.report.card import Card, Picture

BOX_COLORS = ("#ffd400", "#00e0ff", "#ff5ec4", "#7dff4d", "#ff8a1f", "#c9a2ff")
BOX_LINE_WIDTH = 2
LABEL_FONT_SIZE = 12
LABEL_OFFSET = 3, 1  # x and y, from a box's top left corner
MAX_SHOWN_DISTRACTORS = 6
DISPLAY_HEIGHT = 224
STEPS_TITLE = "Probability of the target as the feature cells are swapped"
NO_KEYPOINT = "a cell with no keypoint"


@dataclass
class EditParts:
    """The names of the parts in an edit's two cells."""

    query: Sequence[str] = ()
    distractor: Sequence[str] = ()

    @property
    def shared(self) -> list[str]:
        """The parts that both cells contain."""
        return [part for part in self.query if part in self.distractor]

    def describe(self) -> str:
        """Return a phrase such as "crown" or "crown for the distractor's nape", or "" if neither cell has a part."""
        if self.shared:
            return _join_names(self.shared)
        if not (self.query or self.distractor):
            return ""
        distractor_phrase = f"the distractor's {_join_names(self.distractor)}" if self.distractor else NO_KEYPOINT
        return f"{_join_names(self.query) or NO_KEYPOINT} for {distractor_phrase}"


def render_swap_card(record: CellSwapRecord, compositor: Compositor, model: Classifier) -> Card:
    """Render the card of an attempted query.

    Args:
        record: The query's record.
        compositor: Provides the images that its edits use.
        model: Classifies exactly the composite that the card shows.
    """
    composite = compositor.render_composite(record.edits)
    probabilities = model.classify([composite])[0].softmax(0)
    predicted_class = model.classes[int(probabilities.argmax())]
    if predicted_class == record.target and record.status is Status.FLIPPED:
        verb = "also predicts"
    elif predicted_class == record.source:
        verb = "still predicts"
    else:
        verb = "predicts"
    prediction_phrase = f"{verb} {format_class_name(predicted_class)} ({probabilities.max():.0%})"
    return _build_card(record, compositor, composite, prediction_phrase)


def render_stored_swap_card(record: CellSwapRecord, run: StoredImages) -> Card:
    """Render the card of a stored `record` without a model. It includes the composite only if the run measured it."""
    query_image = run.load_image(record.query)
    if record.grid is None or run.preprocess is None or query_image is None:
        figures = [Picture.create_preview("Query", query_image)] if query_image else []
        return Card.of(record, _format_sentence(record), figures, _list_steps(record), STEPS_TITLE)
    sample_ids = [record.query, *(record.distractors or ())]
    preprocess = run.preprocess

    def load_pixels(image_index: int) -> np.ndarray:
        return scale_image(run.load_image(sample_ids[image_index]), preprocess)  # type: ignore[arg-type]

    compositor = Compositor(load_pixels, preprocess, record.grid)
    flip_count, measured_count = (record.measures or {}).get("pixel_flip_rate", (0, 0))
    composite = compositor.render_composite(record.edits) if measured_count else None
    verb = "also predicts" if flip_count else "does not predict"
    return _build_card(record, compositor, composite, f"{verb} {format_class_name(str(record.target))}")


def _build_card(
    record: CellSwapRecord, compositor: Compositor, composite: Image.Image | None, prediction_phrase: str
) -> Card:
    """Build a card. `prediction_phrase` describes the prediction on `composite`, such as "also predicts Blue Jay"."""
    sentence = _format_sentence(record)
    figures = _render_annotated_images(record, compositor)
    if composite:
        sentence += f" On the composite image the model {prediction_phrase}."
        figures.append(Picture.of(f"Composite: the model {prediction_phrase}", composite, "png", height=DISPLAY_HEIGHT))
    card = Card.of(record, sentence, figures, _list_steps(record), STEPS_TITLE)
    return replace(card, result=len(figures) - 1 if composite else 0)


def _format_sentence(record: CellSwapRecord) -> str:
    change = f"from {format_class_name(str(record.source))} to {format_class_name(str(record.target))}"
    if record.status is not Status.FLIPPED:
        return f"Swapping feature cells did not change the model's prediction {change}: {record.reason}."
    noun = "feature cell" if len(record.edits) == 1 else "feature cells"
    part_summary = _summarize_parts(_read_edit_parts(record))
    return f"Swapping {len(record.edits)} {noun}{part_summary} inside the model changes its prediction {change}."


def _read_edit_parts(record: CellSwapRecord) -> list[EditParts]:
    if record.regions is None:  # stored by a release that recorded the parts of one side only
        return [EditParts() for _ in record.edits]
    return [EditParts(region["parts"], region["donor_parts"]) for region in record.regions]


def _list_steps(record: CellSwapRecord) -> list[tuple[str, float]]:
    """Return a label and the target's probability, before the first edit and after each edit."""
    labels = [
        f"swap {step}: {parts.describe()}".removesuffix(": ") for step, parts in enumerate(_read_edit_parts(record), 1)
    ]
    return list(zip(["start", *labels], record.probabilities or [], strict=False))


def _join_names(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def _summarize_parts(edit_parts: Sequence[EditParts]) -> str:
    """Return a suffix such as " (crown, 2 times; 1 with no keypoint)", or "" if no edit has a part."""
    counts = Counter(parts.describe() for parts in edit_parts)
    unnamed_count = counts.pop("", 0)
    if not counts:
        return ""
    phrases = [phrase if count == 1 else f"{phrase}, {count} times" for phrase, count in counts.items()]
    if unnamed_count:
        phrases.append(f"{unnamed_count} with no keypoint")
    return f" ({'; '.join(phrases)})"


def _render_annotated_images(record: CellSwapRecord, compositor: Compositor) -> list[Picture]:
    """Render the query and the distractors that the edits use, with a numbered box for each edit."""
    # Maps each image index to the cells that the edits use in it, keyed by edit index.
    cells_by_image: dict[int, dict[int, int]] = {0: {index: cell for index, (cell, _) in enumerate(record.edits)}}
    for edit_index, (_, distractor_cell) in enumerate(record.edits):
        image_index, cell = locate_source_cell(distractor_cell, compositor.grid)
        cells_by_image.setdefault(image_index, {})[edit_index] = cell
    query_caption = f"Query: predicted as {format_class_name(str(record.source))}"
    distractor_caption = f"Distractor: {format_class_name(str(record.target))}"
    return [
        Picture.of(
            distractor_caption if image_index else query_caption,
            _draw_cell_boxes(compositor, image_index, cells),
            height=DISPLAY_HEIGHT,
        )
        for image_index, cells in list(cells_by_image.items())[: 1 + MAX_SHOWN_DISTRACTORS]
    ]


def _draw_cell_boxes(compositor: Compositor, image_index: int, cells_by_edit: dict[int, int]) -> Image.Image:
    image = Image.fromarray(compositor.load_pixels(image_index)).copy()
    canvas = ImageDraw.Draw(image)
    font = ImageFont.load_default(LABEL_FONT_SIZE)
    for edit_index, cell in cells_by_edit.items():
        box = compositor.get_cell_box(image_index, cell)
        color = BOX_COLORS[edit_index % len(BOX_COLORS)]
        canvas.rectangle(box, outline=color, width=BOX_LINE_WIDTH)
        label_position = box[0] + LABEL_OFFSET[0], box[1] + LABEL_OFFSET[1]
        canvas.text(label_position, str(edit_index + 1), color, font, stroke_width=1, stroke_fill="black")
    return image
