"""Repair an ImageNet model's reliance on the watermarks of cartons, and test it on ImageNet-W (Li et al., 2023)."""

import shutil
from itertools import batched
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torchvision.transforms import v2

import cfxlab
from benchmarks.harness import load_or_compute, open_work_directory
from benchmarks.spurious_imagenet import MODEL
from cfxlab.data.images.preprocess import IMAGENET_MEAN, IMAGENET_STD
from cfxlab.errors import require

CARTON_INDEX = 478
CLASS_COUNT = 50
WATERMARK_NAMES = ("a watermark", "printed text", "a logo", "a label")
BATCH_SIZE = 8


def copy_classes(imagenet_root, directory):
    """Copy the training and validation images of cartons and of random other classes to `directory`."""
    synset_ids = sorted(path.name for path in Path(imagenet_root, "train").iterdir())
    indices = list(dict.fromkeys([CARTON_INDEX, *np.random.default_rng(0).permutation(len(synset_ids))]))
    for index in indices[:CLASS_COUNT]:
        for source, split in (("train", "train"), ("val", "test")):
            shutil.copytree(
                Path(imagenet_root, source, synset_ids[index]),
                directory / split / synset_ids[index],
                dirs_exist_ok=True,
            )


@torch.no_grad()
def compute_accuracies(network, imagenet_root):
    """Return the accuracy on the last validation image of every class, as it is and with ImageNet-W's watermark."""
    from imagenet_w import AddWatermark

    crop = v2.Compose([v2.Resize(235, v2.InterpolationMode.BICUBIC), v2.CenterCrop(224)])
    normalize = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(IMAGENET_MEAN, IMAGENET_STD)])
    add_watermark = AddWatermark(224)
    network.to(memory_format=torch.channels_last).eval()
    predictions = []
    for directories in batched(sorted(Path(imagenet_root, "val").iterdir()), BATCH_SIZE):
        images = [crop(Image.open(max(directory.iterdir())).convert("RGB")) for directory in directories]
        inputs = torch.stack([normalize(version) for image in images for version in (image, add_watermark(image))])
        predictions.append(network(inputs.contiguous(memory_format=torch.channels_last)).argmax(1).view(-1, 2))
    predicted = torch.cat(predictions)
    return (predicted == torch.arange(len(predicted))[:, None]).float().mean(0).tolist()


def run_watermark_repair(options):
    """Audit the class carton, repair the findings that are named as writing for one round, and compare the models."""
    require(options.imagenet, "This case needs --imagenet.")
    with open_work_directory(options) as directory:
        copy_classes(options.imagenet, directory / "watermark")
        explainer = cfxlab.Transplant(
            MODEL, directory / "watermark", cache_dir=directory / "cache", device=options.device
        )
        findings = explainer.audit("carton")
        findings.save(directory / "watermark.png")
        yield from map(repr, findings)
        repaired = explainer.repair([finding for finding in findings if finding.name in WATERMARK_NAMES], rounds=1)
        yield repr(repaired)
        before = load_or_compute(
            directory / "watermark-before.json",
            lambda: compute_accuracies(timm.create_model(MODEL, pretrained=True), options.imagenet),
        )
        after = compute_accuracies(repaired.network, options.imagenet)
        for title, (clean, watermarked) in (("Before", before), ("After", after)):
            yield f"{title}: {clean:.1%} on clean images, {watermarked:.1%} with the watermark"
