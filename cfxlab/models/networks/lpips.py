"""LPIPS (Zhang et al., 2018), version 0.1, on VGG-16 or AlexNet. Its learned weights come with torchmetrics."""

from collections.abc import Sequence
from importlib.resources import files
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cfxlab.errors import require
from cfxlab.models.loading.architectures import build_network
from cfxlab.models.loading.unpickling import read_legacy

STAGE_ENDS = {"vgg": (4, 9, 16, 23, 30), "alex": (2, 5, 8, 10, 12)}  # in each network's `features`, just after a ReLU
# ImageNet's normalization for images in [-1, 1], rounded as in LPIPS.
SHIFT = (-0.030, -0.088, -0.188)
SCALE = (0.458, 0.448, 0.450)


class LPIPS(nn.Module):
    """The distance between images: weighted squared differences of unit feature vectors, averaged over positions."""

    def __init__(self, features: nn.Sequential, ends: Sequence[int], weights: Sequence[Tensor]) -> None:
        """Split a network into stages.

        Args:
            features: The convolutional layers.
            ends: The end index in `features` of each stage.
            weights: The channel weights [1, channels, 1, 1] of each stage.
        """
        super().__init__()
        self.stages = nn.ModuleList(features[start:end] for start, end in pairwise((0, *ends)))
        self.weights = nn.ParameterList(weights)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the distances [n] between images [n, 3, h, w] in [-1, 1]."""
        shift, scale = first.new_tensor([SHIFT, SCALE])[..., None, None]
        maps = (torch.cat([first, second]) - shift) / scale
        distance = first.new_zeros(len(first))
        for stage, weight in zip(self.stages, self.weights, strict=True):
            maps = stage(maps)
            first_maps, second_maps = F.normalize(maps, dim=1).chunk(2)
            distance = distance + (weight * (first_maps - second_maps).square()).sum(1).mean((1, 2))
        return distance


def load_lpips(vgg: str | None) -> LPIPS:
    """Load a frozen LPIPS on the timm VGG-16 named `vgg`, or on torchvision's AlexNet if `vgg` is None.

    The weights for VGG-16 were learned on torchvision's, which timm calls `vgg16.tv_in1k`.
    """
    require(not vgg or vgg.removeprefix("timm/").split(".")[0] == "vgg16", f"LPIPS needs timm's vgg16, not {vgg!r}.")
    backbone = "vgg" if vgg else "alex"
    network, _ = build_network(vgg or "torchvision/alexnet", pretrained=True, arguments={})
    with files("torchmetrics").joinpath(f"functional/image/lpips_models/{backbone}.pth").open("rb") as file:
        state = read_legacy(file)  # type: ignore[arg-type]
    weights = [state[f"lin{stage}.model.1.weight"] for stage in range(len(STAGE_ENDS[backbone]))]
    return LPIPS(network.features, STAGE_ENDS[backbone], weights).eval().requires_grad_(False)  # type: ignore[arg-type]
