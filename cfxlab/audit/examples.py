"""Select the images that show a cue best, and map its region to their own pixels."""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from torch import Tensor

from cfxlab.audit.cues.base import Cue
from cfxlab.core.records import round_box
from cfxlab.data.base import Sample
from cfxlab.regions.morphology import label_components, sum_components

MAX_EXAMPLES = 8
MAX_RELATIVE_STRENGTH = 2  # of the median example's; a stronger one is no clearer, and may be an outlier
MIN_COMPONENT_FRACTION = 0.3  # of the largest component of an example's mask


def select_examples(cue: Cue) -> list[Sample]:
    """Return the clearest of the images in which `cue` was discovered."""
    strengths = cue.compute_strength(cue.examples)
    if cue.has_region:
        strengths = np.where(cue.get_masks(cue.examples).amax((1, 2)).cpu().numpy() > 0.5, strengths, -np.inf)
    typical = MAX_RELATIVE_STRENGTH * np.median(strengths)
    order = np.argsort(np.abs(strengths - typical) if cue.is_small else -strengths, kind="stable").tolist()
    return [cue.examples[index] for index in [index for index in order if strengths[index] >= 1] or order[:1]][
        :MAX_EXAMPLES
    ]


def get_example_masks(cue: Cue, samples: Sequence[Sample]) -> Tensor:
    """Return the cue's region [n, region grid] in `samples`, without stray fragments."""
    masks = cue.get_masks(samples)
    inside = masks > 0.5
    areas = sum_components(label_components(inside, diagonal=True), inside)
    return masks * (areas >= MIN_COMPONENT_FRACTION * areas.amax((1, 2), keepdim=True))


def project_mask(mask: np.ndarray, crop_box: Sequence[float], image_size: tuple[int, int]) -> Image.Image:
    """Return a 1-bit image of `image_size` (width, height) in which `mask` [region grid] covers `crop_box`."""
    left, top, right, bottom = round_box(crop_box)
    size = max(1, right - left), max(1, bottom - top)
    resized = Image.fromarray((255 * mask).astype(np.uint8)).resize(size, Image.Resampling.BILINEAR)
    canvas = Image.new("1", image_size)
    canvas.paste(resized.convert("1", dither=Image.Dither.NONE), (left, top))
    return canvas
