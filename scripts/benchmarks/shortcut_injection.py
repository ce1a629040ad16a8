"""Inject shortcuts into images, and train classifiers on the result."""

import shutil
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timm
import torch
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps
from safetensors.torch import save_file
from torch.nn import functional as F
from torchvision.transforms import v2

from cfxlab.data.images.preprocess import IMAGENET_MEAN, IMAGENET_STD
from cfxlab.utils.devices import use_half_precision

IMAGE_SIDE = 256  # images are cropped square and resized to this before injection
INJECTED_FRACTION = 0.95  # of the first class's images
SPLIT_SIZES = {"train": 50, "test": 17, "held_out": 100}  # images per class; an audit sees the first two splits
CLASS_COUNT = 3
TRAINING_STEPS = 50
EVALUATION_BATCH_SIZE = 16


# Each of these modifies an image in place. A local shortcut returns its mask, and a whole-image one returns None.
def add_tag(image, rng):
    def draw_tag(draw):
        draw.rectangle((20, 204, 64, 236), "yellow")
        _draw_text(draw, (25, 208), "A7", 24)

    return _draw_overlay(image, draw_tag)


def add_mark(image, rng):
    x, y = rng.integers(40, IMAGE_SIDE - 40, 2)

    def draw_mark(draw):
        draw.circle((x, y), 17, "magenta")
        draw.circle((x, y), 7, "white")

    return _draw_overlay(image, draw_mark)


def add_frame(image, rng):
    box = 0, 0, IMAGE_SIDE - 1, IMAGE_SIDE - 1
    return _draw_overlay(image, lambda draw: draw.rectangle(box, outline=(20, 20, 90), width=26))


def add_color_cast(image, rng):
    _set_pixels(image, np.asarray(image) * (1.2, 0.95, 0.7) + (12, 0, 0))


def add_blur(image, rng):
    image.paste(image.filter(ImageFilter.GaussianBlur(3)))


def add_watermark(image, rng):
    position = rng.integers(24, 90), rng.integers(24, 200)
    color = 255, 255, 255, 170
    return _draw_overlay(image, lambda draw: _draw_text(draw, position, "© STOCK", 32, color, stroke_width=1))


def add_ruler(image, rng):
    top = rng.integers(30, 70)

    def draw_ruler(draw):
        draw.rectangle((212, top, 234, top + 150), (235, 235, 225))
        for y in range(top + 4, top + 150, 9):
            draw.line((212, y, 226, y), "black", 3)

    return _draw_overlay(image, draw_ruler)


def add_noise(image, rng):
    _set_pixels(image, np.asarray(image) + rng.normal(0, 28, (IMAGE_SIDE, IMAGE_SIDE, 3)))


def convert_to_grayscale(image, rng):
    image.paste(image.convert("L").convert("RGB"))


# The audit was designed on the development shortcuts only. The keys are the values of `--plants`.
DEVELOPMENT_SHORTCUTS = {"tag": add_tag, "mark": add_mark, "frame": add_frame, "cast": add_color_cast, "blur": add_blur}
HELD_OUT_SHORTCUTS = {"watermark": add_watermark, "ruler": add_ruler, "noise": add_noise, "grey": convert_to_grayscale}
SHORTCUTS = DEVELOPMENT_SHORTCUTS | HELD_OUT_SHORTCUTS
# The `kind` of finding that corresponds to each whole-image shortcut.
FINDING_KINDS = {"cast": "tone", "blur": "sharpness", "noise": "grain", "grey": "saturation"}


def _draw_text(draw, position, text, font_size, color="black", **options):
    draw.text(position, text, color, ImageFont.load_default(font_size), **options)


def _draw_overlay(image, draw_content):
    """Composite what `draw_content` draws onto `image`, and return its mask."""
    overlay = Image.new("RGBA", image.size)
    draw_content(ImageDraw.Draw(overlay))
    image.paste(overlay, mask=overlay)
    return np.asarray(overlay)[..., 3] > 0


def _set_pixels(image, pixels):
    image.paste(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)))


class LabeledImage(NamedTuple):
    """An image, its label, and the mask of its local shortcut if it has one."""

    image: Image.Image
    label: int
    mask: np.ndarray | None = None


@dataclass
class CleanDataset:
    """Three classes of images without shortcuts, by split. A shortcut correlates with class 0."""

    name: str
    classes: list[str]
    splits: dict[str, list[LabeledImage]]

    @classmethod
    def from_directory(cls, name, root, classes, seed):
        """Sample each class from all directories under `root` whose names end in the class's name."""
        splits = {split: [] for split in SPLIT_SIZES}
        for label, suffix in enumerate(classes):
            paths = iter(np.random.default_rng(seed).permutation(sorted(Path(root).glob(f"*{suffix}/*"))))
            for split, count in SPLIT_SIZES.items():
                images = (Image.open(next(paths)).convert("RGB") for _ in range(count))
                splits[split] += [
                    LabeledImage(ImageOps.fit(image, (IMAGE_SIDE, IMAGE_SIDE)), label) for image in images
                ]
        return cls(name, list(classes), splits)

    def inject(self, split, shortcut, labels=(0,), fraction=INJECTED_FRACTION):
        """Return a copy of `split` with `shortcut`, unless it is None, on `fraction` of the images with `labels`."""
        rng = np.random.default_rng(list(SPLIT_SIZES).index(split))
        samples = []
        for clean in self.splits[split]:
            image = clean.image.copy()
            is_selected = rng.random() < fraction and clean.label in labels
            mask = SHORTCUTS[shortcut](image, rng) if shortcut and is_selected else None
            samples.append(LabeledImage(image, clean.label, mask))
        return samples

    def save(self, directory, splits):
        """Replace `directory` with class directories of the samples in `splits`. Return the masks by image id."""
        shutil.rmtree(directory, ignore_errors=True)
        masks = {}
        for split, samples in splits.items():
            for index, (image, label, mask) in enumerate(samples):
                image_id = f"{split}/{label} {self.classes[label]}/{index}.png"
                (directory / image_id).parent.mkdir(parents=True, exist_ok=True)
                image.save(directory / image_id, compress_level=1)
                masks[image_id] = mask
        return masks


@dataclass(frozen=True)
class Architecture:
    """A timm model at one input size, trained and evaluated with torchvision's transforms and without cfxlab."""

    name: str
    size: int
    device: torch.device

    def build(self, pretrained=False):
        options = {"img_size": self.size} if self.name.startswith("vit") else {}
        network = timm.create_model(self.name, pretrained=pretrained, num_classes=CLASS_COUNT, **options)
        return network.to(self.device).eval()

    @property
    def preprocess(self):
        return {
            "size": self.size,
            "resize": self.size * 8 // 7,
            "interpolation": "bilinear",
            "squash": False,
            "mean": list(IMAGENET_MEAN),
            "std": list(IMAGENET_STD),
        }

    def create_inputs(self, samples):
        steps = [v2.Resize(self.preprocess["resize"]), v2.CenterCrop(self.size), v2.ToImage()]
        transform = v2.Compose([*steps, v2.ToDtype(torch.float32, True), v2.Normalize(IMAGENET_MEAN, IMAGENET_STD)])
        inputs = torch.stack([transform(sample.image) for sample in samples])
        return inputs.to(self.device, memory_format=torch.channels_last)

    def train(self, network, samples, *, steps, learning_rate, batch_size=32):
        """Fine-tune all weights of `network` with AdamW and a one-cycle schedule."""
        torch.manual_seed(0)
        network.to(memory_format=torch.channels_last).train().requires_grad_()
        optimizer = torch.optim.AdamW(network.parameters(), learning_rate, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, total_steps=steps, pct_start=0.1)
        for _ in range(steps):
            batch = [samples[index] for index in torch.randperm(len(samples))[:batch_size]]
            with use_half_precision(self.device):
                logits = network(self.create_inputs(batch))
            optimizer.zero_grad()
            F.cross_entropy(logits.float(), torch.tensor([sample.label for sample in batch]).to(self.device)).backward()
            optimizer.step()
            schedule.step()
        return network.eval()

    def ensure_checkpoint(self, samples, path):
        """Fine-tune the ImageNet weights on `samples` and save them to `path`, unless it exists. Return `path`."""
        if not path.exists():
            torch.manual_seed(0)
            learning_rate = 1e-4 if self.name.startswith("vit") else 1e-3
            network = self.train(
                self.build(pretrained=True), samples, steps=TRAINING_STEPS, learning_rate=learning_rate
            )
            save_file({key: value.contiguous() for key, value in network.state_dict().items()}, path)
        return path

    @torch.no_grad()
    def compute_accuracy(self, network, samples):
        batches = map(self.create_inputs, batched(samples, EVALUATION_BATCH_SIZE))
        with use_half_precision(self.device):
            predictions = torch.cat([network(batch).argmax(1) for batch in batches]).cpu()
        return float((predictions == torch.tensor([sample.label for sample in samples])).float().mean())
