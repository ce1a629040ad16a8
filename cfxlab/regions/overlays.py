"""Render regions as overlays. A search's small images and the full-size result use the same code."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from cfxlab.regions.compositing import Overlay, PixelBox
from cfxlab.regions.descriptors import ImageDescriptor
from cfxlab.regions.geometry import (
    NORMALIZED_BOX,
    BoxLike,
    create_sampling_grid,
    get_box_transform,
    get_cell_centers,
    get_scale,
    resize,
    sample_points,
    transform_points,
    warp_images,
)
from cfxlab.regions.inpainting import inpaint_push_pull
from cfxlab.regions.morphology import dilate, label_components, sum_components
from cfxlab.regions.proposals import FEATHER, RegionMask, to_alpha
from cfxlab.utils.transfer import upload

# The soft edge of a donor's mask is moved inwards, since the pixels there are mixed with its background.
MASK_THRESHOLD = 0.35
MASK_RAMP = 0.6
HARD_EDGE_WIDTH = 1e-6  # in crop units
HIDDEN_MARGIN = 1  # mask pixels around the query's object that are erased with it
UNKNOWN_MARGIN = 3  # mask pixels around it that are not used to inpaint
MAX_KNOWN_COVERAGE = 0.05
MIN_ATTACHED_FRACTION = 0.1  # of a connected component of the donor that must lie on the query's object
MIN_COMPONENT_COVERAGE = 0.05
MIN_ERASED_COVERAGE = 0.25
CUT_MARGIN = 2  # cells of the region grid around a component that must not be erased
QUANTIZATION_LEVELS = 255
FILTER_VARIANCE_RATIO = 4  # stride² − 1 at which the full 3×3 box filter is needed against aliasing
BOX_FILTER_AREA = 9  # pixels
SOURCE_PADDING = 3  # pixels that bicubic sampling may read beyond a box


@dataclass(frozen=True, eq=False, slots=True)
class Region:
    """One transplant: part of a donor, moved into a mask of the query.

    Attributes:
        mask: The area of the query that it replaces.
        donor: The donor's index among those of the query.
        transform: 3×3, from the query's crop units to the donor's.
        masked: Whether only the donor's object is taken. Otherwise its background comes too.
    """

    mask: RegionMask
    donor: int
    transform: np.ndarray
    masked: bool = True


class Placement(NamedTuple):
    """A region with the two images that it concerns. `background` is the query's, from `inpaint_backgrounds`."""

    region: Region
    query: ImageDescriptor
    background: Tensor
    donor: ImageDescriptor


class Source(NamedTuple):
    """A donor's `pixels` [H, W, 3] in uint8, and the `box` that its crop covers in them, which may extend beyond."""

    pixels: Tensor
    box: BoxLike

    @classmethod
    def from_descriptor(cls, donor: ImageDescriptor) -> Source:
        """Use the donor's cached `detail`."""
        return cls(donor.detail, (0, 0, donor.detail.shape[1], donor.detail.shape[0]))


def inpaint_backgrounds(descriptors: Sequence[ImageDescriptor]) -> Tensor:
    """Estimate what lies behind each object, as [n, 4, h, w]: RGB from 0 to 255, and the opacity of the object."""
    masks = torch.stack([descriptor.mask for descriptor in descriptors])[:, None] / 255
    images = torch.stack([descriptor.image for descriptor in descriptors]).permute(0, 3, 1, 2).float()
    known = dilate(masks, UNKNOWN_MARGIN) < MAX_KNOWN_COVERAGE
    filled = inpaint_push_pull(resize(images, masks.shape[2:]), known.float())
    return torch.cat([filled, dilate(masks, HIDDEN_MARGIN)], dim=1)


def get_pixel_box(masks: Sequence[RegionMask], crop_box: BoxLike, image_size: Sequence[int]) -> PixelBox:
    """Return the pixels that `masks` touch in an image of `image_size` (width, height), whose crop is `crop_box`."""
    lefts, tops, rights, bottoms = zip(*(mask.cell_box for mask in masks), strict=True)
    corners = np.array([[min(lefts), min(tops)], [max(rights), max(bottoms)]])
    to_pixels = get_box_transform((0, 0, *masks[0].alpha.shape[::-1]), crop_box)
    start, end = transform_points(corners, to_pixels).round().astype(int)
    start = start.clip(0, np.subtract(image_size, 1))
    return *start.tolist(), *end.clip(start + 1, image_size).tolist()  # type: ignore[return-value]


def extract_source(image: Image.Image, crop_box: BoxLike, region: Region, output_crop_box: BoxLike) -> Source:
    """Cut what `region` needs out of a donor's full-size `image`, and reduce it so that sampling does not alias.

    Args:
        image: The donor's image.
        crop_box: Its crop, in its pixels.
        region: The region that takes from it.
        output_crop_box: The query's crop, in the pixels of the output.
    """
    crop_units = (0, 0, *region.mask.extent)
    to_donor = get_box_transform(crop_units, crop_box) @ region.transform
    stride = float(get_scale(to_donor @ get_box_transform(output_crop_box, crop_units)))
    (start,), (end,) = _get_source_bounds([region], to_donor[None], image.size, SOURCE_PADDING * max(1, stride))
    box = (*start.tolist(), *end.tolist())
    size = tuple(math.ceil(length / max(1, stride)) for length in end - start)
    pixels = torch.from_numpy(np.array(image.resize(size, Image.Resampling.BICUBIC, box)))  # type: ignore[arg-type]
    moved_box = transform_points(np.reshape(crop_box, (2, 2)), get_box_transform(box, (0, 0, *size)))
    return Source(pixels, moved_box.ravel().tolist())


def _get_source_bounds(
    regions: Sequence[Region], to_source: np.ndarray, source_size: Sequence[int], padding: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and the end x and y [n, 2] of the source pixels that each region reads.

    `to_source` [n, 3, 3] maps the query's crop units to the pixels of a source of `source_size` (width, height).
    """
    mask = regions[0].mask
    corners = np.array([region.mask.cell_box for region in regions])[:, [[0, 1], [2, 1], [0, 3], [2, 3]]]
    to_crop_units = get_box_transform((0, 0, *mask.alpha.shape[::-1]), (0, 0, *mask.extent))
    corners = transform_points(corners, to_source @ to_crop_units)
    starts = np.floor(corners.min(1) - padding).astype(int).clip(0, np.subtract(source_size, 1))
    return starts, np.ceil(corners.max(1) + padding).astype(int).clip(starts + 1, source_size)


def _crop_sources(regions: Sequence[Region], sources: Sequence[Source]) -> tuple[Tensor, np.ndarray]:
    """Cut `sources` down to one size that holds what each region reads.

    Returns:
        Their pixels [n, h, w, 3], and the transforms [n, 3, 3] from the query's crop units to those pixels.
    """
    crop_units = (0, 0, *regions[0].mask.extent)
    source_size = sources[0].pixels.shape[1::-1]
    to_source = np.array([get_box_transform(crop_units, source.box) for source in sources])
    to_source = to_source @ np.array([region.transform for region in regions])
    starts, ends = _get_source_bounds(regions, to_source, source_size, SOURCE_PADDING + 1)
    width, height = (ends - starts).max(0).tolist()
    max_starts = np.subtract(source_size, (width, height))
    starts = np.minimum(starts, max_starts)
    to_source[:, :2, 2] -= starts
    patches = [source.pixels for source in sources]
    if (width, height) != source_size:
        patches = [
            pixels[y : y + height, x : x + width] for pixels, (x, y) in zip(patches, starts.tolist(), strict=True)
        ]
    return torch.stack(patches), to_source


def compute_region_fields(placements: Sequence[Placement]) -> Tensor:
    """Return three maps [n, 3, region grid] for each region: its signed distance, and where it may paste and erase.

    The second is 0 on any component of the donor's object that would be detached from the query's. The third is 0 on
    any component of the query's object that continues beyond the crop, where erasing it would detach that piece.
    """
    device = placements[0].background.device
    extent = placements[0].query.extent
    maps = [
        (
            placement.region.mask.signed_distance,
            placement.query.coverage,
            placement.donor.coverage,
            placement.query.cut_cells,
        )
        for placement in placements
    ]
    signed_distances, query_coverage, donor_coverage, cut_cells = upload(np.array(maps), device).unbind(1)
    transforms = upload(np.array([placement.region.transform for placement in placements], np.float32), device)
    masked = upload(np.array([placement.region.masked for placement in placements]), device)[:, None, None]

    positions = get_cell_centers(placements[0].query.coverage.shape, extent, device).flatten(0, 1)
    pasted = sample_points(donor_coverage, transform_points(positions, transforms), extent).view_as(donor_coverage)
    alpha = to_alpha(signed_distances)
    erased = query_coverage * (1 - pasted) * alpha
    pasted = pasted * alpha
    inside = torch.stack([pasted > MIN_COMPONENT_COVERAGE, erased > MIN_ERASED_COVERAGE], dim=1) & masked[:, None]
    weights = torch.stack([QUANTIZATION_LEVELS * pasted * (query_coverage - MIN_ATTACHED_FRACTION), cut_cells], dim=1)
    is_attached, is_cut = (sum_components(label_components(inside), weights.round()) > 0).unbind(1)
    attached = inside[:, 0] & is_attached
    may_paste = attached | ~dilate(inside[:, 0] & ~attached)
    may_erase = ~dilate(inside[:, 1] & is_cut, CUT_MARGIN)
    return torch.stack([signed_distances, may_paste.float(), may_erase.float()], dim=1)


def render_overlays(
    placements: Sequence[Placement], fields: Tensor, sources: Sequence[Source], crop_box: BoxLike, box: PixelBox
) -> Overlay:
    """Render each region for the same `box` of an image of its query.

    Within its mask, a masked region shows the donor's object. Where the query's object was and the donor's is not, it
    shows the query's inpainted background. The rest of the mask stays as it is.

    Args:
        placements: The regions.
        fields: Their `compute_region_fields`.
        sources: Their donors' pixels, all of one size.
        crop_box: The query's crop, in the pixels of the image.
        box: The pixels of the image to render.
    """
    device = fields.device
    extent = placements[0].query.extent
    crop_units = (0, 0, *extent)
    shape = box[3] - box[1], box[2] - box[0]
    pixels, to_source = _crop_sources([placement.region for placement in placements], sources)
    source_box = (0, 0, pixels.shape[2], pixels.shape[1])
    to_query = get_box_transform(crop_box, crop_units) @ get_box_transform((0, 0, *shape[::-1]), box)
    to_donor = np.array([placement.region.transform for placement in placements]) @ to_query
    to_source = to_source @ to_query
    normalize = get_box_transform(crop_units, NORMALIZED_BOX)
    transforms = [
        normalize @ to_query[None],
        normalize @ to_donor,
        get_box_transform(source_box, NORMALIZED_BOX) @ to_source,
    ]
    grids = create_sampling_grid(upload(np.concatenate(transforms, dtype=np.float32)[:, :2].copy(), device), shape)
    query_grid, donor_grid, source_grid = grids.split([1, len(placements), len(placements)])

    masked = np.array([placement.region.masked for placement in placements])
    filter_weights = ((get_scale(to_source) ** 2 - 1) / FILTER_VARIANCE_RATIO).clip(0, 1)
    softness = np.array([placement.region.mask.softness for placement in placements])
    edge_widths = np.where(masked, FEATHER * softness**0.5, HARD_EDGE_WIDTH)  # at the border of the donor's crop
    parameters = np.stack([~masked, 1 / edge_widths, filter_weights], dtype=np.float32)
    unmasked, edge_slopes, blur_weights = upload(parameters, device)[..., None, None, None]

    pixels = upload(pixels, device).permute(0, 3, 1, 2)
    pixels = pixels.to(torch.float32, memory_format=torch.contiguous_format)
    if filter_weights.any():
        pixels = pixels.lerp_(_apply_box_filter(pixels), blur_weights)
    colors = warp_images(pixels, source_grid, "bicubic").clamp_(0, 255)

    signed_distances, may_paste, may_erase = warp_images(fields, query_grid).split(1, dim=1)
    border_x, border_y = ((1 - donor_grid[:, None, ..., axis].abs()) * (extent[axis] / 2) for axis in (0, 1))
    alpha_mask = to_alpha(signed_distances) * (torch.minimum(border_x, border_y) * edge_slopes).clamp_(0, 1)
    for grid, descriptors in (
        (query_grid, [placement.query for placement in placements]),
        (donor_grid, [placement.donor for placement in placements]),
    ):
        if any(descriptor.is_padded for descriptor in descriptors):  # padding is neither edited nor pasted
            alpha_mask = alpha_mask * _is_within_images(grid, descriptors)
    donor_masks = warp_images(
        torch.stack([placement.donor.mask for placement in placements])[:, None] / 255, donor_grid
    )
    donor_masks = torch.maximum(((donor_masks - MASK_THRESHOLD) / MASK_RAMP).clamp_(0, 1), unmasked)

    backgrounds = warp_images(torch.stack([placement.background for placement in placements]), query_grid)
    pasted = alpha_mask * donor_masks * may_paste
    erased = alpha_mask * (1 - donor_masks) * backgrounds[:, 3:] * may_erase
    return Overlay((colors * pasted).addcmul_(erased, backgrounds[:, :3]), 1 - pasted - erased)


def _is_within_images(grid: Tensor, descriptors: Sequence[ImageDescriptor]) -> Tensor:
    """Return [n, 1, h, w], whether each point of a normalized `grid` [n or 1, h, w, 2] is in the image."""
    corners = [
        transform_points(
            np.array([(0, 0), descriptor.image_size]), get_box_transform(descriptor.crop_box, NORMALIZED_BOX)
        )
        for descriptor in descriptors
    ]
    start, end = upload(np.array(corners, np.float32), grid.device)[:, :, None, None].unbind(1)
    return ((grid >= start) & (grid <= end)).all(-1)[:, None]


def _apply_box_filter(images: Tensor) -> Tensor:
    """Average `images` [n, channels, h, w] over 3×3 pixels."""
    padded = F.pad(images, (1, 1, 1, 1), "replicate")
    rows = padded[:, :, :-2] + padded[:, :, 1:-1] + padded[:, :, 2:]
    return (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]).div_(BOX_FILTER_AREA)
