"""Segment the object in each crop of a batch.

Features locate the object, but spread a patch or two beyond it. Colors then move the boundary to the true edge, much as
in GrabCut (Rother, Kolmogorov and Blake, 2004).
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from cfxlab.regions.clustering import compute_center_affinity, refine_k_means, sample_by_weight
from cfxlab.regions.geometry import blur, resize
from cfxlab.regions.morphology import compute_geodesic_distance, dilate, label_components, sum_components
from cfxlab.utils.batching import get_batch_policy
from cfxlab.utils.transfer import cache_constant, upload

MASK_SIDE = 224  # masks have about this size, whatever the size of the image and of the model's input
OPPONENT_AXES = ((0.3, 0.5, 0.2), (1.2, -1.2, 0.0), (0.5, 0.5, -1.0))
GAMMA = 0.8

NEUTRAL_OBJECTNESS = 0.45  # evidence neither for the object nor against it
PRIOR_SHARPNESS = 10  # of the sigmoid that turns objectness into the first mask
PRIOR_WEIGHT = 4
MIN_OBJECTNESS = 0.12  # below this, adjacent objects, such as perches, are excluded despite their edges and colors
MIN_OBJECTNESS_WEIGHT = 20

PALETTE_SIZE = 32
PALETTE_STRIDE = 4  # between the pixels that the palette is fitted to
PALETTE_ITERATIONS = 6
MIN_PALETTE_WEIGHT = 0.15  # of a background pixel, against 1 on the object
PALETTE_SIGMA = 0.04
MIN_PALETTE_LOGIT = -30  # lower ones would give denormal numbers, which are slow
BLOCK_SIDE = 8  # colors are counted in blocks of this many pixels a side
BLOCK_SIGMA = 2.5
GLOBAL_COUNT_WEIGHT = 0.15  # of the whole crop's color counts, beside the local ones
MAX_COLOR_LOG_ODDS = 4
COLOR_WEIGHT = 0.8
REFINEMENT_COUNT = 2
REFINEMENT_SHARPNESS = 2  # of the sigmoid that turns log-odds into the next mask

MAX_SEED_OBJECTNESS = 0.2  # below this, a pixel may be certain background
SEED_MARGIN = 2  # pixels
EDGE_SIGMA = 0.5
PIXEL_NOISE = 0.01  # a color difference between neighbors that is not an edge
MIN_STEP_COST = 1e-4
EDGE_STRENGTH = 0.06  # the color difference, summed along a path, that is an edge
EDGE_LOG_ODDS_RANGE = (-2.5, 1)

SMOOTHING_SIGMA = 0.7
BOUNDARY_CONTRAST = 1.4
MIN_COMPONENT_FRACTION = 0.15  # of the largest component's objectness
MAX_TINY_HOLE_AREA = 20  # pixels
MAX_HOLE_FRACTION = 0.05  # of the object's area
QUANTIZATION_LEVELS = 255
EPSILON = 1e-3


def to_opponent_colors(images: Tensor) -> Tensor:
    """Convert RGB `images` [n, 3, h, w] in [0, 1] to lightness, red against green, and yellow against blue."""
    return (_get_opponent_matrix(images.device) @ images.flatten(2) ** GAMMA).view(images.shape)


def segment_objects(images: Tensor, objectness: Tensor) -> Tensor:
    """Return masks [n, h, w] that rise from 0 on the background to 1 on the object over about one pixel.

    Three log-odds are added for each pixel: the objectness, how much more frequent its color is on the nearby object
    than on the nearby background, and the strength of the edges between it and the certain background.

    Args:
        images: [n, 3, h, w] in [0, 1].
        objectness: [n, rows, columns] coarse maps, about 1 on the object and 0 on the background.
    """
    palette_bytes = torch.float32.itemsize * PALETTE_SIZE * images[0, 0].numel()
    chunk_size = max(1, get_batch_policy(images.device).work_bytes // (2 * palette_bytes))
    chunks = zip(images.split(chunk_size), objectness.split(chunk_size), strict=True)
    return torch.cat([_segment_chunk(*chunk) for chunk in chunks])


def _segment_chunk(images: Tensor, objectness: Tensor) -> Tensor:
    colors = to_opponent_colors(images.contiguous())
    prior = resize(objectness, colors.shape[2:], "bicubic")
    assignments = _assign_palette(colors, prior)
    color_odds = _compute_color_odds(assignments, torch.sigmoid(PRIOR_SHARPNESS * (prior - NEUTRAL_OBJECTNESS)))

    seeds = ~dilate((prior >= MAX_SEED_OBJECTNESS) | (color_odds >= 0), SEED_MARGIN)
    smooth = blur(colors, EDGE_SIGMA)
    x_costs, y_costs = (
        (smooth.diff(dim=dim).square().sum(1).sqrt() - PIXEL_NOISE).clamp(min=MIN_STEP_COST) for dim in (3, 2)
    )
    edge_odds = ((compute_geodesic_distance(x_costs, y_costs, seeds) + EPSILON) / EDGE_STRENGTH).log()
    fixed_odds = PRIOR_WEIGHT * (prior - NEUTRAL_OBJECTNESS) + edge_odds.clamp(*EDGE_LOG_ODDS_RANGE)
    fixed_odds -= MIN_OBJECTNESS_WEIGHT * (MIN_OBJECTNESS - prior).clamp(min=0)

    odds = blur(COLOR_WEIGHT * color_odds + fixed_odds, SMOOTHING_SIGMA)
    for _ in range(REFINEMENT_COUNT):
        color_odds = _compute_color_odds(assignments, torch.sigmoid(REFINEMENT_SHARPNESS * odds))
        odds = blur(COLOR_WEIGHT * color_odds + fixed_odds, SMOOTHING_SIGMA)
    inside = _remove_small_components(odds > 0, prior)
    return ((blur(inside.float(), SMOOTHING_SIGMA) - 0.5) * BOUNDARY_CONTRAST + 0.5).clamp(0, 1)


def _assign_palette(colors: Tensor, prior: Tensor) -> Tensor:
    """Softly assign each pixel to k-means colors, as [n, block rows, block columns, block pixels, PALETTE_SIZE]."""
    points = colors[..., ::PALETTE_STRIDE, ::PALETTE_STRIDE].flatten(2).mT
    weights = prior[:, ::PALETTE_STRIDE, ::PALETTE_STRIDE].flatten(1).clamp(MIN_PALETTE_WEIGHT, 1)
    centers = points.take_along_dim(sample_by_weight(weights, PALETTE_SIZE)[..., None], 1)
    centers = refine_k_means(points, weights, centers, PALETTE_ITERATIONS)

    blocks = _to_blocks(colors).movedim(1, -1)
    logits = compute_center_affinity(blocks.flatten(1, 3), centers).div_(PALETTE_SIGMA**2)
    logits = logits.sub_(logits.amax(-1, keepdim=True)).clamp_(min=MIN_PALETTE_LOGIT)
    return logits.softmax(-1).view(*blocks.shape[:4], PALETTE_SIZE)


def _compute_color_odds(assignments: Tensor, masks: Tensor) -> Tensor:
    """Return the log ratio [n, h, w] of each pixel's color frequency on the nearby object and the nearby background."""
    weights = _to_blocks(masks[:, None])[:, 0]
    counts = (torch.stack([weights, 1 - weights], dim=-2) @ assignments).permute(0, 3, 4, 1, 2)
    counts = blur(counts.contiguous(), BLOCK_SIGMA) + GLOBAL_COUNT_WEIGHT * counts.mean((3, 4), keepdim=True)
    frequencies = F.normalize(counts + EPSILON**2, p=1, dim=2) + EPSILON
    block_odds = (frequencies[:, 0] / frequencies[:, 1]).log().permute(0, 2, 3, 1)
    odds = (block_odds[..., None, :] @ assignments.mT).view(*weights.shape[:3], BLOCK_SIDE, BLOCK_SIDE)
    odds = odds.transpose(2, 3).flatten(3).flatten(1, 2)[:, : masks.shape[1], : masks.shape[2]]
    return odds.clamp(-MAX_COLOR_LOG_ODDS, MAX_COLOR_LOG_ODDS)


def _to_blocks(maps: Tensor) -> Tensor:
    """Split `maps` [n, channels, h, w] into [n, channels, block rows, block columns, block pixels]."""
    padded = F.pad(maps, (0, -maps.shape[3] % BLOCK_SIDE, 0, -maps.shape[2] % BLOCK_SIDE), "replicate")
    return padded.unflatten(3, (-1, BLOCK_SIDE)).unflatten(2, (-1, BLOCK_SIDE)).transpose(3, 4).flatten(4)


def _remove_small_components(inside: Tensor, prior: Tensor) -> Tensor:
    """Remove small components, and fill the holes that are tiny or that the features classify as object."""
    objectness = (prior * QUANTIZATION_LEVELS).round()
    weights = sum_components(label_components(inside, diagonal=True), objectness.clamp(min=0) * inside)
    inside = inside & (weights >= MIN_COMPONENT_FRACTION * weights.amax((1, 2), keepdim=True))
    holes = label_components(~inside)
    areas = sum_components(holes, ~inside)
    is_object = sum_components(holes, objectness) > NEUTRAL_OBJECTNESS * QUANTIZATION_LEVELS * areas
    is_small = areas < MAX_HOLE_FRACTION * inside.sum((1, 2), keepdim=True)
    return inside | (areas < MAX_TINY_HOLE_AREA) | (is_small & is_object)


@cache_constant
def _get_opponent_matrix(device: torch.device) -> Tensor:
    return upload(torch.tensor(OPPONENT_AXES, device="cpu"), device)
