"""Self-supervised networks whose features measure the similarity of cells."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cfxlab.data.images.preprocess import IMAGENET_MEAN, IMAGENET_STD
from cfxlab.errors import UserError, summarize_error
from cfxlab.models.classifier import Normalize
from cfxlab.models.loading.checkpoints import load_weights_strictly, read_checkpoint, select_weights
from cfxlab.models.networks.resampling import average_pool
from cfxlab.models.settings import DinoSettings
from cfxlab.utils.files import fetch_file


class GridPooledNetwork(nn.Module):
    """An auxiliary network whose feature map is average-pooled onto the classifier's grid."""

    def __init__(self, network: nn.Module, grid: Sequence[int]) -> None:
        super().__init__()
        self.network = network
        self.grid = tuple(grid)

    def forward(self, images: Tensor) -> Tensor:
        """Return features [n, channels, *grid] for `images` [n, 3, h, w] in [0, 1]."""
        return average_pool(self.network(images), self.grid)


class Dino(nn.Module):
    """The patch features of a self-supervised transformer from timm, at `size` pixels and its own mean and std."""

    @torch.inference_mode(False)
    def __init__(self, name: str = DinoSettings.name, size: int = DinoSettings.size) -> None:
        import timm.data

        super().__init__()
        self.size = size
        try:
            with torch.random.fork_rng(devices=[]):
                transformer = timm.create_model(name, pretrained=True, img_size=size)
        except Exception as error:
            raise UserError(
                f"Could not get {name} ({summarize_error(error)}). Check the connection, or choose another aux."
            ) from error
        config = timm.data.resolve_model_data_config(transformer)
        self.normalize = Normalize(config["mean"], config["std"])  # the registration order enters the fingerprint
        self.transformer = transformer

    def forward(self, images: Tensor) -> Tensor:
        """Return features [n, channels, patches, patches] for `images` [n, 3, h, w] in [0, 1]."""
        images = F.interpolate(images, (self.size, self.size), mode="bilinear")
        return self.transformer.forward_intermediates(self.normalize(images), 1, norm=True, intermediates_only=True)[0]  # type: ignore[operator]


@torch.inference_mode(False)
def load_swav(checkpoint: str | Path) -> nn.Module:
    """Load SwAV's ResNet-50 up to `layer4[0]`, with torchvision, because `torch.hub` would run downloaded code.

    Args:
        checkpoint: The path or URL of its weights.
    """
    import torchvision

    with torch.random.fork_rng(devices=[]):
        path = fetch_file(checkpoint)
        network = torchvision.models.resnet50()
    network.fc = nn.Identity()
    weights = select_weights(network, read_checkpoint(path), path)
    weights = {key: value for key, value in weights.items() if not key.startswith(("projection_head.", "prototypes."))}
    load_weights_strictly(network, weights, path, "SwAV's ResNet-50 is needed.")
    return nn.Sequential(Normalize(IMAGENET_MEAN, IMAGENET_STD), *list(network.children())[:7], network.layer4[0])
