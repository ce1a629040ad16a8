"""Networks for PCG that need no training. `tests/conf` names them."""

import torch
from torch import nn
from torch.nn import functional as F


class Patches(nn.Module):
    """A two-stage classifier that predicts which of red, green and blue an image has most of."""

    def __init__(self, gain=8.0):
        super().__init__()
        self.fine = nn.AvgPool2d(2)
        self.coarse = nn.AvgPool2d(4)
        self.fc = nn.Linear(3, 3)
        self.fc.load_state_dict({"weight": gain * torch.eye(3), "bias": torch.zeros(3)})

    def forward(self, images):
        return self.fc(self.coarse(self.fine(images)).mean((2, 3)))


class Brightest(Patches):
    """Goes by the brightest small patch."""

    def forward(self, images):
        return self.fc(self.fine(images).amax((2, 3)))


class Blur(nn.Module):
    """A generator whose latent is a 4×4 image."""

    size = 24

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def encode(self, images):
        return torch.logit(F.avg_pool2d(images, 6).clamp(0.01, 0.99)).flatten(1)

    def forward(self, z):
        return F.interpolate((self.gain * z).view(-1, 3, 4, 4), self.size, mode="bilinear").sigmoid()
