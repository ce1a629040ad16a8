"""The figures of a finding. An image captioned with a prediction is stored as a PNG, so the prediction is exact."""

import math
from collections.abc import Sequence
from itertools import batched

import numpy as np
import torch
from PIL import Image, ImageOps

from cfxlab.audit.auditor import CueTestResult
from cfxlab.audit.cues.base import Cue
from cfxlab.audit.cues.pasting import to_alpha
from cfxlab.audit.examples import get_example_masks
from cfxlab.audit.significance import PairedTest, edit_images
from cfxlab.data.base import Sample
from cfxlab.data.names import format_class_names
from cfxlab.models.classifier import Classifier
from cfxlab.models.labels import NO_CLASS, create_true_label_getter
from cfxlab.regions.geometry import resize
from cfxlab.report.card import Picture, tile_images

EXAMPLE_SIDE = 160  # in pixels
CONTEXT_FADE = 0.75  # the alpha of the white that covers an example outside its region
HEATMAP_COLORS = ("#e8eaed", "#c8372d")
EDIT_FIGURE_HEIGHT = 200
MAX_MISLED_COUNT = 3


def render_finding_figures(result: CueTestResult, examples: Sequence[Sample]) -> list[Picture]:
    """Render `examples`, a heatmap of the cue's position, an edit from each test, and the images that it misleads."""
    cue = result.cue
    thumbnails = render_examples(cue, examples)
    figures = [Picture.of("Examples", tile_images(list(batched(thumbnails, math.ceil(len(thumbnails) / 2)))))]
    if cue.has_region:
        figures.append(Picture.of("Position (red)", _render_heatmap(cue), "png"))
    for test in (result.addition, result.removal):
        if test.trials:
            figures += _render_edit(test)
    names = get_prediction_names(cue.images.classifier)
    for sample in result.misled[:MAX_MISLED_COUNT]:
        caption = f"Unedited, with the cue. Label: {_get_label_name(cue, sample)}. Prediction: {names[cue.target]}"
        figures.append(create_figure(caption, cue.images.load([sample]).to_pil()[0]))
    return figures


def render_examples(cue: Cue, examples: Sequence[Sample], side: int = EXAMPLE_SIDE) -> list[Image.Image]:
    """Render the model's crop of each of `examples` in a square of `side` pixels, faded outside the region of `cue`."""
    batch = cue.images.load(examples)
    alpha = to_alpha(get_example_masks(cue, examples), cue.images.size)
    faded = batch.blend(torch.ones_like(batch.pixels), CONTEXT_FADE * (1 - alpha))
    return [ImageOps.pad(image, (side, side), color="white") for image in faded.to_pil()]


def create_figure(caption: str, crop: Image.Image) -> Picture:
    """Encode the exact model input `crop`."""
    return Picture.of(caption, crop, "png", height=EDIT_FIGURE_HEIGHT)


def get_prediction_names(classifier: Classifier) -> list[str]:
    """Return the display name of each class, followed by that of `NO_CLASS`, whose index is -1."""
    return [*format_class_names(classifier.classes), "NaN"]


def _get_label_name(cue: Cue, sample: Sample) -> str:
    classifier = cue.images.classifier
    label = create_true_label_getter(classifier.classes, cue.images.dataset)(sample)
    return "none" if label == NO_CLASS else get_prediction_names(classifier)[label]


def _render_heatmap(cue: Cue) -> Image.Image:
    """Render how often each position in the crop contains the cue, from gray (never) to red (most often)."""
    frequency = cue.get_masks(cue.examples).mean(0).cpu()
    intensities = 255 * resize(frequency / (frequency.max() + 1e-6), cue.images.size)
    heatmap = ImageOps.colorize(Image.fromarray(intensities.byte().numpy()), *HEATMAP_COLORS)
    return ImageOps.contain(heatmap, (2 * EDIT_FIGURE_HEIGHT, EDIT_FIGURE_HEIGHT))


def _render_edit(test: PairedTest) -> list[Picture]:
    """Render the edit with the median gain, among those that flipped the prediction if any did, and its control."""
    candidates = np.array(test.flipped_indices or range(len(test.trials)))
    index = candidates[test.gains[candidates].argsort()[len(candidates) // 2]]
    trial = test.trials[index]
    names = get_prediction_names(test.cue.images.classifier)
    edited, control = (names[prediction] for prediction in test.predictions[index])
    captions = (
        f"Unedited. Label: {_get_label_name(test.cue, trial.sample)}",
        f"Cue {test.direction}. Prediction: {edited}",
        f"Control. Prediction: {control}",
    )
    versions = test.cue.images.load([trial.sample]), *edit_images(test.cue, test.direction, [trial])
    return [create_figure(caption, batch.to_pil()[0]) for caption, batch in zip(captions, versions, strict=True)]
