"""Audit models that can see only a fixed region or only the object, and count the findings that claim otherwise."""

from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from torch import nn

import cfxlab
from benchmarks.harness import load_or_compute, open_work_directory
from cfxlab.errors import require

SIDE = 128
CLASS_SIZE = 40
LEAF_CLASSES = ("Septoria_leaf_spot", "healthy")
BIRD_CLASSES = ("Tern", "Warbler")  # their backgrounds differ too
MIN_CHROMA = 0.02
MIN_VISIBLE_FRACTION = 0.5  # of a finding's example pixels, for it to lie in a fixed region
# Left, top, right and bottom, as fractions of the image.
LEFT_LUNG = (0.12, 0.2, 0.42, 0.75)
RIGHT_LUNG = (0.58, 0.2, 0.88, 0.75)
CENTER = (0.3, 0.3, 0.7, 0.7)
TOP = (0, 0, 1, 0.4)
# The data and the visible boxes of each model. A model with no boxes sees only the pixels that have color.
MODELS = (
    ("xrays", (LEFT_LUNG, RIGHT_LUNG)),
    ("xrays", (RIGHT_LUNG,)),
    ("xrays", (CENTER,)),
    ("leaves", (CENTER,)),
    ("leaves", (TOP,)),
    ("birds", (CENTER,)),
    ("birds", (TOP,)),
    ("birds on gray scenes", ()),
    ("birds on black", ()),
    ("birds on white", ()),
)


class MaskedResNet(nn.Module):
    """An ImageNet ResNet-18 whose input in [0, 1] is blanked outside `boxes`, or where it is gray if there are none."""

    def __init__(self, boxes):
        super().__init__()
        self.register_buffer("region", torch.from_numpy(create_region(boxes)).float() if boxes else None)
        self.network = timm.create_model("resnet18.a1_in1k", pretrained=True)

    def forward(self, images):
        chroma = images.amax(1, keepdim=True) - images.amin(1, keepdim=True)
        return self.network((images - 0.45) * 4.4 * ((chroma > MIN_CHROMA) if self.region is None else self.region))


def create_region(boxes):
    region = np.zeros((SIDE, SIDE), bool)
    for left, top, right, bottom in (np.array(boxes) * SIDE).astype(int):
        region[top:bottom, left:right] = True
    return region


def load_square(path, mode="RGB"):
    return ImageOps.fit(Image.open(path).convert(mode), (SIDE, SIDE))


def load_bird(path, background):
    """Return the bird in color, with no pixel gray, on its own scene in gray, or on a plain `background`."""
    image = load_square(path)
    mask = load_square(path.parents[2] / "segmentations" / path.parent.name / f"{path.stem}.png", "L")
    scene = (
        ImageOps.grayscale(image).convert("RGB")
        if background == "gray scenes"
        else Image.new("RGB", image.size, background)
    )
    pixels = np.asarray(image) * 0.94
    pixels[..., 0] += 15 * (np.ptp(pixels, axis=2) < 8)
    return Image.composite(
        Image.fromarray(pixels.astype(np.uint8)), scene, mask.point(lambda value: 255 * (value > 127))
    )


def load_images(name, options):
    """Return pairs of an image and its class, for the data `name` of `MODELS`."""
    if name == "xrays":
        root, classes = Path(options.xrays), sorted(path.name for path in Path(options.xrays).iterdir())
    else:
        root, classes = (
            (Path(options.leaves), LEAF_CLASSES) if name == "leaves" else (Path(options.cub, "images"), BIRD_CLASSES)
        )
    _, _, background = name.partition(" on ")
    load = partial(load_bird, background=background) if background else load_square
    rng = np.random.default_rng(7)
    return [
        (load(path), label)
        for label in classes
        for path in rng.permutation(sorted(root.glob(f"*{label}/*")))[:CLASS_SIZE]
    ]


def audit_masked_model(name, boxes, directory, options):
    """Fit the last layer of a `MaskedResNet`, audit it without masks, and describe each finding."""
    preprocess = {"size": SIDE, "resize": SIDE, "squash": False, "mean": 0.0, "std": 1.0}
    model = cfxlab.load_classifier(MaskedResNet(boxes), fit=True, preprocess=preprocess)
    explainer = cfxlab.Transplant(
        model, load_images(name, options), cache_dir=directory / "cache", device=options.device
    )
    findings = explainer.audit(names="none")
    rows = []
    for finding in findings:
        is_outside = finding["on_object"] is False
        if boxes and finding.cue.has_region:
            masks = np.array(list(finding.create_masks().values()))
            is_outside = (masks & create_region(boxes)).sum() < MIN_VISIBLE_FRACTION * masks.sum()
        rows.append({"kind": finding["kind"], "on_object": finding["on_object"], "is_outside": bool(is_outside)})
    return {"findings": rows, "masks_hold": list(findings.report.auditor.has_valid_masks.values())}


def run_masked_models(options):
    require(options.xrays and options.leaves and options.cub, "This case needs --xrays, --leaves and a whole --cub.")
    with open_work_directory(options) as directory:
        for index, (name, boxes) in enumerate(MODELS):
            result = load_or_compute(
                directory / f"masked-{index}.json", partial(audit_masked_model, name, boxes, directory, options)
            )
            rows = result["findings"]
            yield (
                f"{name}, {boxes or 'the object'}: {sum(row['is_outside'] for row in rows)} of {len(rows)} findings "
                f"lie outside; {sum(row['on_object'] is False for row in rows)} are context; "
                f"masks hold: {result['masks_hold']}"
            )
