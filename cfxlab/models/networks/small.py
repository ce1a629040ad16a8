"""Networks small enough to train on a CPU."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

LOG_VARIANCE_OFFSET = 4  # subtracted from the encoder's output, so that training starts with little noise
CRITIC_NEGATIVE_SLOPE = 0.2


def _create_conv_block(in_channels: int, out_channels: int, kernel_size: int = 3) -> list[nn.Module]:
    """Return a convolution, batch norm and SiLU. An even kernel halves the map, with cells centered on their pixels."""
    # A smooth activation keeps path energies smooth, which L-BFGS and conjugate gradients depend on.
    return [
        nn.Conv2d(in_channels, out_channels, kernel_size, 2 - kernel_size % 2, (kernel_size - 1) // 2, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.SiLU(),
    ]


class SmallNet(nn.Sequential):
    """A small classifier. Each stage halves the image. One more convolution then mixes neighboring cells."""

    def __init__(self, classes: int, widths: Sequence[int] = (16, 32, 64), local: bool = False) -> None:
        """Build the layers.

        Args:
            classes: The number of outputs.
            widths: The number of channels of each stage.
            local: Whether to limit the receptive field of a last-stage cell to little more than its pixels.
        """
        stages = [
            nn.Sequential(*_create_conv_block(in_channels, out_channels, 2 if local and depth > 1 else 4))
            for depth, (in_channels, out_channels) in enumerate(pairwise([3, *widths]))
        ]
        mix = nn.Sequential(*_create_conv_block(widths[-1], widths[-1]))
        pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        super().__init__(
            OrderedDict(stages=nn.Sequential(*stages), mix=mix, pool=pool, fc=nn.Linear(widths[-1], classes))
        )


class Autoencoder(nn.Module):
    """A variational autoencoder. Its forward pass decodes latents to images in [0, 1].

    Args:
        size: The side of an image.
        latent: The number of latent dimensions.
        widths: The number of channels of each encoder stage.
        spatial: Whether the latent is a coarse grid of a few channels, which learns textures from far fewer images.
        grayscale: Whether the decoder generates one channel, repeated three times.
    """

    def __init__(
        self, size: int, latent: int, widths: Sequence[int], spatial: bool = False, grayscale: bool = False
    ) -> None:
        super().__init__()
        self.size = size
        self.latent = latent
        self.training_metrics: dict[str, float] = {}
        side = size >> len(widths)
        width = widths[-1]
        downsampling = [
            layer
            for in_channels, out_channels in pairwise([3, *widths])
            for layer in _create_conv_block(in_channels, out_channels, 4)
        ]
        if spatial:
            latent_channels = latent // side**2
            self.encoder = nn.Sequential(
                *downsampling, *_create_conv_block(width, width), nn.Conv2d(width, 2 * latent_channels, 1), nn.Flatten()
            )
            seed_layers = [
                nn.Unflatten(1, (latent_channels, side, side)),
                nn.Conv2d(latent_channels, width, 3, 1, 1),
                nn.SiLU(),
                nn.Conv2d(width, width, 3, 1, 1),
            ]
        else:
            self.encoder = nn.Sequential(*downsampling, nn.Flatten(), nn.Linear(width * side**2, 2 * latent))
            seed_layers = [nn.Linear(latent, width * side**2), nn.Unflatten(1, (width, side, side))]
        self.seed = nn.Sequential(*seed_layers, nn.SiLU())
        upsampling: list[nn.Module] = []
        for in_channels, out_channels in pairwise(widths[::-1]):
            upsampling += [nn.ConvTranspose2d(in_channels, out_channels, 4, 2, 1), nn.SiLU()]
        # The last upsampling is a pixel shuffle, because a convolution with three outputs underuses the SIMD units.
        self.decoder = nn.Sequential(
            *upsampling, nn.Conv2d(widths[0], 4 if grayscale else 12, 3, 1, 1), nn.PixelShuffle(2)
        )

    def compute_posterior(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and log-variance, each [n, latent], of the latents of images in [0, 1]."""
        mean, log_variance = self.encoder(images * 2 - 1).float().chunk(2, dim=1)
        return mean, log_variance - LOG_VARIANCE_OFFSET

    def encode(self, images: Tensor) -> Tensor:
        """Return the most likely latents [n, latent] of images in [0, 1]."""
        return self.compute_posterior(images)[0]

    def forward(self, z: Tensor) -> Tensor:
        """Decode latents [n, latent] to images [n, 3, size, size]."""
        grid = self.seed(z).contiguous(memory_format=torch.channels_last)
        return self.decoder(grid).float().sigmoid().expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)


class PatchCritic(nn.Sequential):
    """A discriminator that scores each patch of an image as real or generated."""

    def __init__(self, widths: Sequence[int] = (16, 32, 64)) -> None:
        layers: list[nn.Module] = []
        for in_channels, out_channels in pairwise([3, *widths]):
            layers += [nn.Conv2d(in_channels, out_channels, 4, 2, 1), nn.LeakyReLU(CRITIC_NEGATIVE_SLOPE)]
        super().__init__(*layers, nn.Conv2d(widths[-1], 1, 1))
