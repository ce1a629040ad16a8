"""Find the part of its input that a model can see, if it crops or masks that input itself."""

import torch
from torch import Tensor

from cfxlab.audit.cues.pasting import to_alpha
from cfxlab.audit.images import ImageBatch
from cfxlab.audit.object_masks import get_region_grid
from cfxlab.inference.search_network import SearchNetwork
from cfxlab.regions.geometry import resize
from cfxlab.regions.morphology import dilate

GRADIENT_IMAGE_COUNT = 2
MIN_BLIND_FRACTION = 0.05  # of the crop; a strided model may ignore its last few pixels
VERIFICATION_MARGIN = 3  # cells of the region grid around the visible ones, which a soft edge would reach
MAX_LOGIT_CHANGE = 1e-4


def find_visible_cells(network: SearchNetwork, batch: ImageBatch) -> Tensor | None:
    """Return [region grid], 1 where the model's gradient is ever nonzero, or None if no blind area is proven.

    A model that pools by the maximum has sparse gradients too. So the area counts as blind only if filling it from
    other images leaves the logits of all of `batch` unchanged.
    """
    probe = batch.pixels[:GRADIENT_IMAGE_COUNT]
    saliency = network.compute_saliency(probe, torch.zeros(len(probe), dtype=torch.long, device=probe.device))
    visible = (resize((saliency.amax(0) > 0).float(), get_region_grid(batch.store), "area") > 0).float()
    blind = 1 - dilate(visible, VERIFICATION_MARGIN)
    if blind.mean() < MIN_BLIND_FRACTION or not visible.any():
        return None
    alpha = to_alpha(blind[None], batch.store.size)
    expected = network.compute_logits(batch.pixels)
    for fill in (batch.pixels.roll(1, 0).roll(batch.pixels.shape[2] // 2, 2), 1 - batch.pixels):
        if (network.compute_logits(batch.pixels.lerp(fill, alpha)) - expected).abs().max() > MAX_LOGIT_CHANGE:
            return None
    return visible
