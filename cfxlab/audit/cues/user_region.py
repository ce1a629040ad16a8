"""Create a cue from a box that the user chose in one image."""

from collections.abc import Sequence

import numpy as np

from cfxlab.audit.cues.region import PATCH, RegionCue
from cfxlab.audit.images import ImageStore
from cfxlab.audit.object_masks import locate_region
from cfxlab.data.base import Sample
from cfxlab.errors import require
from cfxlab.regions.geometry import get_box_transform, get_extent, transform_points
from cfxlab.regions.proposals import RegionMask
from cfxlab.utils.transfer import upload


def create_user_cue(
    images: ImageStore,
    target: int,
    sample: Sample,
    box: Sequence[float],
    negatives: Sequence[Sample],
    *,
    has_valid_masks: bool,
) -> RegionCue:
    """Return the cue whose only example is a region of `sample`.

    Args:
        images: The store of the dataset's images.
        target: The model's index of the class.
        sample: The image that contains the region.
        box: Left, top, right and bottom of the region, in that image's pixels.
        negatives: Discovery images of other classes.
        has_valid_masks: Whether the object masks hold on the class.
    """
    width, height = images.dataset.get_image_size(sample)
    require(
        box[2] <= width and box[3] <= height,
        f"box={list(box)} extends beyond {sample.id}, which is {width} pixels wide and {height} high. Give it as "
        "[left, top, right, bottom].",
    )
    extent = get_extent(images.size)
    crop_box = images.classifier.preprocess.get_crop_box(width, height)
    start, end = transform_points(np.reshape(box, (2, 2)), get_box_transform(crop_box, (0, 0, *extent)))
    masks = upload(RegionMask.from_rectangle((start + end) / 2, (end - start) / 2, extent).alpha[None], images.device)
    require(
        bool((end > 0).all() and (start < extent).all()),
        f"box={list(box)} lies outside the model's crop of {sample.id}, so the model cannot rely on it. Choose a "
        f"box within {[round(coordinate) for coordinate in crop_box]}.",
    )
    has_object_mask = has_valid_masks and (sample.split or not images.dataset.has_user_masks)
    on_object = locate_region(images, [sample], masks) if has_object_mask else None
    return RegionCue(
        kind=PATCH,
        target=target,
        images=images,
        examples=[sample],
        negatives=negatives,
        on_object=on_object,
        masks=masks / masks.max(),
    )
