"""The StyleGAN2 generator (Karras et al., 2020) for inference, with fixed noise and no compiled extension."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cfxlab.models.copying import copy_module
from cfxlab.models.networks.resampling import average_pool

GAIN = math.sqrt(2)
NEGATIVE_SLOPE = 0.2
EPSILON = 1e-8
STYLE_SAMPLE_COUNT = 4096  # latents from which the mean and the standard deviation of w are estimated


class ModulatedConv(nn.Module):
    """A style-modulated convolution. It scales activations instead of weights, so that a batch shares one kernel.

    Args:
        style_size: The number of dimensions of w.
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        side: The side of the output map.
        kind: "same", "up" to double the resolution, or "rgb" to output a residual of the image.
        clamp: The largest absolute output value, or None.
    """

    noise: Tensor
    smoothing: Tensor

    def __init__(
        self, style_size: int, in_channels: int, out_channels: int, side: int, kind: str, clamp: float | None
    ) -> None:
        super().__init__()
        self.kind = kind
        self.clamp = clamp
        kernel_size = 1 if kind == "rgb" else 3
        self.affine = nn.Linear(style_size, in_channels)
        nn.init.ones_(self.affine.bias)
        self.weight = nn.Parameter(
            torch.randn(out_channels, in_channels, kernel_size, kernel_size) / math.sqrt(in_channels * kernel_size**2)
        )
        self.bias = nn.Parameter(torch.zeros(out_channels))
        if kind != "rgb":
            self.register_buffer("noise", torch.zeros(side, side))
        self.set_filter(torch.tensor([1, 3, 3, 1]) / 8)

    def set_filter(self, taps: Tensor) -> None:
        """Set the low-pass filter that follows upsampling. `taps` is [k, k], or [k] if separable, and sums to 1."""
        taps = torch.outer(taps, taps) if taps.ndim == 1 else taps
        # A leading zero makes an odd filter even without shifting the image, so both sides take the same padding.
        taps = F.pad(taps.float(), (len(taps) % 2, 0, len(taps) % 2, 0)) * 4  # upsampling zeroes 3 of 4 pixels
        taps = taps if self.kind == "rgb" else taps.flip(0, 1)  # conv2d correlates, and its transpose convolves
        smoothing = taps.expand(len(self.weight), 1, -1, -1).contiguous(memory_format=torch.channels_last)
        self.register_buffer("smoothing", smoothing, persistent=False)
        self.padding = len(taps) // 2 - 1

    def upsample_image(self, image: Tensor) -> Tensor:
        """Upsample the accumulated `image` by 2, so that this layer's output can be added to it."""
        return F.conv_transpose2d(image, self.smoothing, stride=2, padding=self.padding, groups=len(self.smoothing))

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        """Apply the layer to maps `x` [n, in_channels, h, w] with styles `w` [n, style_size]."""
        style = self.affine(w)
        x = self._to_rgb(x, style) if self.kind == "rgb" else self._convolve(x, style)
        return x if self.clamp is None else x.clamp(-self.clamp, self.clamp)

    def _to_rgb(self, x: Tensor, style: Tensor) -> Tensor:
        # With three outputs, scaling the weights is cheaper than scaling the activations.
        pixels = x.permute(0, 2, 3, 1).flatten(1, 2) @ (style[:, :, None] * self.weight.flatten(1).T) + self.bias
        return pixels.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)

    def _convolve(self, x: Tensor, style: Tensor) -> Tensor:
        x = x * style[:, :, None, None]
        if self.kind == "up":
            x = F.conv_transpose2d(x, self.weight.transpose(0, 1), stride=2)
            x = F.conv2d(x, self.smoothing, padding=self.padding, groups=len(self.smoothing))
        else:
            x = F.conv2d(x, self.weight, padding=1)
        scale = GAIN * (F.linear(style.square(), self.weight.square().sum((2, 3))) + EPSILON).rsqrt()
        shift = GAIN * (self.noise[..., None] + self.bias).permute(2, 0, 1)
        return F.leaky_relu_(torch.addcmul(shift.to(x.dtype), x, scale.to(x.dtype)[:, :, None, None]), NEGATIVE_SLOPE)


class StyleGAN2(nn.Module):
    """A generator from z to an image in about [-1, 1], composed of `mapping` and `synthesis`."""

    def __init__(
        self, sizes: Sequence[int], widths: Sequence[int], channels: int = 3, clamp: float | None = None
    ) -> None:
        """Build the layers.

        Args:
            sizes: The numbers of dimensions from z, through the mapping layers, to w.
            widths: The number of channels at each resolution, from 4 px upward.
            channels: The number of image channels.
            clamp: The largest absolute output value of each convolution, or None.
        """
        super().__init__()
        self.latent = sizes[0]
        self.size = 2 << len(widths)
        style_size = sizes[-1]
        self.dense = nn.ModuleList(nn.Linear(*layer_sizes) for layer_sizes in pairwise(sizes))
        self.constant = nn.Parameter(torch.randn(widths[0], 4, 4))
        self.convs = nn.ModuleList([ModulatedConv(style_size, widths[0], widths[0], 4, "same", clamp)])
        for level, (in_channels, out_channels) in enumerate(pairwise(widths)):
            self.convs.append(ModulatedConv(style_size, in_channels, out_channels, 8 << level, "up", clamp))
            self.convs.append(ModulatedConv(style_size, out_channels, out_channels, 8 << level, "same", clamp))
        self.rgbs = nn.ModuleList(ModulatedConv(style_size, width, channels, 0, "rgb", clamp) for width in widths)

    def mapping(self, z: Tensor) -> Tensor:
        """Map normally distributed latents `z` to styles w."""
        x = z * (z.square().mean(1, keepdim=True) + EPSILON).rsqrt()
        for layer in self.dense:
            x = F.leaky_relu(layer(x), NEGATIVE_SLOPE) * GAIN
        return x

    def synthesis(self, w: Tensor) -> Tensor:
        """Generate the images [n, channels, size, size] of styles w."""
        x = self.constant.expand(len(w), -1, -1, -1).contiguous(memory_format=torch.channels_last)
        x = self.convs[0](x, w)
        image = self.rgbs[0](x, w)
        for level, rgb in enumerate(self.rgbs[1:]):
            x = self.convs[2 * level + 2](self.convs[2 * level + 1](x, w), w)
            image = rgb.upsample_image(image) + rgb(x, w)  # type: ignore[operator]
        return image

    def forward(self, z: Tensor) -> Tensor:
        """Generate the images of latents z."""
        return self.synthesis(self.mapping(z))


class StyleSpace(nn.Module):
    """A StyleGAN2 with PCG's generator interface: from latents of about unit variance to images in [0, 1].

    Args:
        network: The generator, of which a frozen copy is kept.
        space: The latent space, "w" or "z".
        size: The side of the output. Images are generated at the network's size and then average-pooled, because
            every resolution contributes to the image, so that stopping early would generate another image.
    """

    centre: Tensor
    spread: Tensor

    @torch.inference_mode(False)
    def __init__(self, network: StyleGAN2, space: str = "w", size: int | None = None) -> None:
        super().__init__()
        network = copy_module(network).cpu().eval().requires_grad_(False)  # the same mean on every device
        self.network = network
        self.space = space
        self.size = min(size or network.size, network.size)
        z = torch.randn(STYLE_SAMPLE_COUNT, network.latent, generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            w = network.mapping(z)
        self.register_buffer("centre", w.mean(0))
        self.register_buffer("spread", w.var(0).mean().sqrt())
        self.register_buffer("start", torch.zeros_like(w[0]) if space == "w" else z[0].clone())

    def encode(self, images: Tensor) -> Tensor:
        """Return one initial latent for all `images`: without an encoder, inversion starts at the average image."""
        return self.get_buffer("start").repeat(len(images), 1)

    def forward(self, z: Tensor) -> Tensor:
        """Generate the images [n, 3, size, size] of latents [n, d]."""
        w = self.centre + self.spread * z if self.space == "w" else self.network.mapping(z)
        images = (self.network.synthesis(w).float() / 2 + 0.5).clamp(0, 1).expand(-1, 3, -1, -1)
        return images if self.size == self.network.size else average_pool(images, (self.size, self.size))
