"""Images with a planted shortcut, and a model whose fixed weights either use it or ignore it."""

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn

SIZE = 48
DISC_COLORS = {"1 red": (200, 40, 40), "2 green": (40, 200, 40), "3 blue": (40, 40, 200)}
PREPROCESS = {"size": SIZE, "resize": SIZE, "squash": False, "mean": 0.0, "std": 1.0}
MODEL_OVERRIDES = [
    "model=custom",
    "model.network._target_=tests.audit.stamps.Discs",
    "aux=none",
    *(f"model.preprocess.{key}={value}" for key, value in PREPROCESS.items()),
]


def draw_image(color, rng, stamped):
    """Return a 128 × 96 image of a disc on a gray texture, and the box of its yellow stamp or None."""
    texture = np.repeat(rng.integers(90, 130, (6, 8, 1)), 3, axis=2).astype(np.uint8)
    image = Image.fromarray(texture).resize((128, 96), Image.Resampling.BILINEAR)
    ImageDraw.Draw(image).circle(rng.integers((60, 52), (69, 61)), 20, color)
    left = int(rng.choice([20, 92]))
    top = int(rng.integers(4, 10))
    if not stamped:
        return image, None
    ImageDraw.Draw(image).rectangle((left, top, left + 15, top + 15), (255, 255, 0))
    return image, (left, top, left + 16, top + 16)


def write_dataset(root, count=24):
    """Write class directories in which the red discs are stamped. Return the stamps' boxes by image id."""
    rng = np.random.default_rng(0)
    boxes = {}
    for name, color in DISC_COLORS.items():
        (root / name).mkdir(parents=True)
        for index in range(count):
            image, boxes[f"{name}/{index}.png"] = draw_image(color, rng, name == "1 red")
            image.save(root / name / f"{index}.png")
    return boxes


class Discs(nn.Module):
    """Detects red, green, blue and yellow. With `uses_shortcut`, yellow outweighs red as evidence for the red class."""

    def __init__(self, uses_shortcut=True):
        super().__init__()
        self.colours = nn.Conv2d(3, 4, 1)
        self.fc = nn.Linear(4, 3)
        filters = torch.tensor([[2, -1, -1], [-1, 2, -1], [-1, -1, 2], [1, 1, -2.0]])
        self.colours.load_state_dict({"weight": filters[..., None, None], "bias": -torch.tensor([1, 1, 1, 1.5])})
        weight = 8 * torch.eye(3, 4)
        bias = torch.zeros(3)
        if uses_shortcut:
            weight[0] = torch.tensor([0.5, 0, 0, 8])
            bias[0] = -0.5
        self.fc.load_state_dict({"weight": weight, "bias": bias})

    def forward(self, images):
        return self.fc(nn.functional.avg_pool2d(self.colours(images).relu(), 2).amax((2, 3)))


def predict_reference(network, image):
    """Return the class of a 4:3 image, or of its square crop, computed without cfxlab."""
    crop = image.convert("RGB")
    if image.size != (SIZE, SIZE):
        crop = crop.resize((64, SIZE), Image.Resampling.BILINEAR).crop((8, 0, 56, SIZE))
    return int(network(torch.from_numpy(np.array(crop)).permute(2, 0, 1)[None] / 255).argmax())
