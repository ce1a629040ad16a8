"""Measure the peak memory of the `afhq_pcg` and `ffhq_pcg` commands, at their real sizes and for a few steps.

Every network has random weights in the layout of its published file, except that of LPIPS, which comes from the Hub.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torchvision
from torch_fidelity import feature_extractor_inceptionv3 as fid
from torchvision.transforms.functional import to_pil_image

from benchmarks.harness import run_in_subprocess, time_call
from cfxlab.cli import main
from cfxlab.models.loading.generators import load_stylegan2
from tests.models.layouts import create_nvidia_weights, save_ada_pickle, save_robust_checkpoint

LEVEL_COUNTS = {"afhq_pcg": 8, "ffhq_pcg": 9}  # of the generator, from 4 px to 512 and to 1,024
FEW_STEPS = ("inversion.steps=3", "solver.steps=1", "loss.stages=1", "loss.steps=2")
SHORTEST_PATH = ("solver.segments=2", "solver.steps=0", "loss.steps=0")  # one gradient in each phase
IMAGE_COUNT = 8  # of each class in each split
LATENT_STDS = {"average": 0, "other": 0.7}  # of each class
PIXEL_NOISE_STD = 0.01
RELATIVE_PATHS = {
    "dataset.root": "images",
    "generator.checkpoint": "generator.pkl",
    "perceptual.checkpoint": "resnet50.ckpt",
    "judge.checkpoint": "resnet18.ckpt",
    "cache_dir": "cache",
}


def _write_networks(directory, level_count):
    torch.manual_seed(0)
    save_ada_pickle(directory / "generator.pkl", create_nvidia_weights(level_count, width=512, depth=8))
    for name in ("resnet50", "resnet18"):
        save_robust_checkpoint(directory / f"{name}.ckpt", torchvision.models.get_model(name))
    with mock.patch.object(fid, "load_state_dict_from_url"), mock.patch("torch.nn.Module.load_state_dict"):
        inception = fid.FeatureExtractorInceptionV3("random", ["2048"])
    # These two go in torch's download directory, so that the preset loads them as it would the real ones.
    download_directory = directory / "hub/checkpoints"
    download_directory.mkdir(parents=True)
    torch.save(inception.state_dict(), download_directory / Path(fid.URL_INCEPTION_V3).name)
    vgg_file_name = Path(torchvision.models.VGG19_Weights.DEFAULT.url).name
    torch.save(torchvision.models.vgg19().state_dict(), download_directory / vgg_file_name)


@torch.no_grad()
def _write_inputs(directory, level_count):
    """Write the networks, and two classes of images that the generator can reconstruct in a few steps."""
    _write_networks(directory, level_count)
    generator = load_stylegan2(directory / "generator.pkl", space="w", size=256, lr_multiplier=None)
    for class_name, latent_std in LATENT_STDS.items():
        (image,) = generator(latent_std * torch.randn(1, 512))
        for split in ("train", "test"):
            class_directory = directory / "images" / split / class_name
            class_directory.mkdir(parents=True)
            for index in range(IMAGE_COUNT):
                noisy_image = (image + PIXEL_NOISE_STD * torch.randn_like(image)).clamp(0, 1)
                to_pil_image(noisy_image).save(class_directory / f"{index}.png")


def _time_cli(directory, overrides):
    os.environ["TORCH_HOME"] = str(directory)
    sys.argv = ["cfxlab", *overrides]
    return time_call(main)[0]


def _measure_runs(options, experiment, *runs):
    """Yield the cost of each of `runs`, a list of overrides. They share a cache, so only the first inverts images."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        run_in_subprocess(_write_inputs, directory, LEVEL_COUNTS[experiment])
        for index, overrides in enumerate(runs):
            args = [f"+experiment={experiment}", f"device={options.device}", "logger=none", *FEW_STEPS, *overrides]
            args.append("check=false")  # an evaluation model with random weights may be no better than chance
            args += [
                f"{key}={directory / path}" for key, path in (RELATIVE_PATHS | {"hydra.run.dir": f"run{index}"}).items()
            ]
            seconds, peak = run_in_subprocess(_time_cli, directory, args)
            metrics = json.loads((directory / f"run{index}/metrics.json").read_bytes())
            # A query that was skipped, or that has no exemplar, would bypass the search and make the peak too low.
            explained_count = metrics["lpips_samples"]
            assert explained_count == metrics["flipped"] + metrics["failed"] and not metrics["skipped"], metrics
            yield f"{experiment} {' '.join(overrides)}: {explained_count} explained in {seconds:.0f} s and {peak}"


def run_afhq(options):
    """Measure a full batch with PCG, RSGD and RSGD-C, on the shortest paths."""
    solvers = (
        SHORTEST_PATH,
        *([f"solver={name}", "solver.iterations=1", "solver.segments=2"] for name in ("rsgd", "rsgd_c")),
    )
    yield from _measure_runs(options, "afhq_pcg", *(["limit=8", *overrides] for overrides in solvers))


def run_ffhq(options):
    yield from _measure_runs(options, "ffhq_pcg", ["limit=1", *SHORTEST_PATH])
