"""Drawn scenes, models with known behavior on them, and checks of a transplant's pixels."""

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch.nn import functional as F
from torchvision import transforms

import cfxlab

NO_NORMALIZATION = {"mean": [0, 0, 0], "std": [1, 1, 1]}


def draw_scene(rng, color, size=(96, 72), tag=False):
    """Draw a disc of `color` on a smooth gray background, with a yellow square near a corner if `tag`."""
    background = rng.integers(90, 150, (3, 3, 1)) + rng.integers(-6, 6, (3, 3, 3))
    image = Image.fromarray(background.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)
    unit = min(size)
    center = np.array(size) / 2
    position = center + rng.uniform(-0.06, 0.06, 2) * unit
    radius = rng.uniform(0.18, 0.24) * unit
    ImageDraw.Draw(image).ellipse([*(position - radius), *(position + radius)], color)
    if tag:
        ImageDraw.Draw(image).rectangle([*(center - 0.44 * unit), *(center - 0.32 * unit)], (255, 255, 0))
    return image


def write_scenes(directory, classes):
    rng = np.random.default_rng(0)
    for name, options in classes.items():
        (directory / name).mkdir(parents=True)
        for index in range(5):
            draw_scene(rng, **options).save(directory / name / f"{index}.png")
    return directory


def classify_blue_or_red(images):
    """Compute logits outside torch, so that the model has no layers, no gradients and no bfloat16."""
    return 60 * images.numpy().mean((2, 3))[:, [2, 0]]


def classify_tagged(images):
    yellow = F.avg_pool2d(torch.minimum(images[:, 0], images[:, 1]) - images[:, 2], 3, 1).amax((1, 2))
    return torch.stack([torch.full_like(yellow, 6), 12 * yellow], dim=1)


def create_explainer(function, image_root, size=48, **dataset):
    model = cfxlab.load_classifier(function, preprocess={"size": size, "resize": int(np.min(size)), **NO_NORMALIZATION})
    return cfxlab.Transplant(model, image_root, aux=None, **dataset)


def predict_reference(function, image, size=48):
    """Return the probabilities of `function` through torchvision's preprocessing."""
    pipeline = transforms.Compose([transforms.Resize(size), transforms.CenterCrop(size), transforms.ToTensor()])
    return torch.as_tensor(function(pipeline(image)[None]))[0].softmax(0).detach().numpy()


def find_changed_pixels(before, after):
    return (np.asarray(before) != np.asarray(after)).any(2)


def assert_untouched_outside(regions, before, after):
    assert after.size == before.size
    changed_outside = find_changed_pixels(before, after)
    assert changed_outside.any()
    for left, top, right, bottom in (region["box"] for region in regions):
        changed_outside[top:bottom, left:right] = False
    assert not changed_outside.any()
