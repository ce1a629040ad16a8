"""Time feature extraction, the explanation of a single image, and the command line's startup."""

import subprocess
import sys
import tempfile

import numpy as np
import torch

import cfxlab
from benchmarks.harness import build_method, run_in_subprocess, time_call
from cfxlab.inference.feature_maps import FeatureMaps
from cfxlab.inference.store import Store
from cfxlab.utils.cache import Cache
from cfxlab.utils.devices import use_strict_float32

CPU_BATCH_SIZES = (1, 4, 8, 16, 32)
ACCELERATOR_BATCH_SIZES = (32, 128, 256)
MIN_BASELINE_IMAGE_COUNT = 64
EXTRACTED_BATCH_COUNT = 200
QUERY_STRIDE = 100
STARTUP_REPEAT_COUNT = 3
STARTUP_COMMANDS = (
    ["--help"],
    ["loss.lamda2=1"],
    ["loss.lambda2=-1"],
    ["solver=pcg"],
    ["+experiment=folder", "dataset.root=none"],
)


@torch.no_grad()
def _measure_feature_throughput(options):
    """Return the images per second from JPEG to the cache, and those of the trunk alone at its best batch size."""
    split = build_method(options, "cub_goyal", options.cub).split
    network = split.classifier.network
    device = split.predictor.device
    dataset = split.predictor.dataset
    trunk = torch.nn.Sequential(*list(network.children())[:7], network.layer4[0])
    baseline_rates = []
    for memory_format in (torch.contiguous_format, torch.channels_last):
        for batch_size in CPU_BATCH_SIZES if device.type == "cpu" else ACCELERATOR_BATCH_SIZES:
            images = torch.rand(batch_size, 3, 224, 224, device=device).contiguous(memory_format=memory_format)
            trunk.to(memory_format=memory_format)(images)
            repeat_count = max(2, MIN_BASELINE_IMAGE_COUNT // batch_size)
            with use_strict_float32():
                seconds, _ = time_call(lambda: [trunk(images) for _ in range(repeat_count)])
            baseline_rates.append(batch_size * repeat_count / seconds)
    with tempfile.TemporaryDirectory() as directory:
        empty_store = Store(Cache(directory))
        predictor = FeatureMaps(split.trunk, split.classifier.preprocess, dataset, empty_store, device).predictor
        samples = dataset.samples[: EXTRACTED_BATCH_COUNT * predictor.batch_size]
        seconds, _ = time_call(lambda: predictor.fill(samples))
        return len(samples) / seconds, max(baseline_rates)


def run_feature_extraction(options):
    (rate, baseline_rate), peak = run_in_subprocess(_measure_feature_throughput, options)
    yield (
        f"Features from JPEG to the cache: {rate / baseline_rate:.0%} of the bare ResNet-50 "
        f"({rate:.1f} images a second in {peak}; bare {baseline_rate:.1f})"
    )


def _time_single_images(options):
    dataset = build_method(options, "cub_goyal", options.cub).dataset
    device = None if options.device == "auto" else options.device
    explainer = cfxlab.CellSwap("resnet18.a1_in1k", dataset, device=device)
    return [time_call(lambda: explainer.explain(sample.path))[0] for sample in dataset.samples[::QUERY_STRIDE]]


def run_single_image(options):
    seconds, peak = run_in_subprocess(_time_single_images, options)
    yield (
        f"One image from Python, ImageNet ResNet-18: median {np.median(seconds):.2f} s, "
        f"worst {max(seconds):.2f} s, in {peak}"
    )


def run_startup(options):
    with tempfile.TemporaryDirectory() as directory:
        for args in STARTUP_COMMANDS:
            command = [sys.executable, "-m", "cfxlab", *args]
            seconds = [
                time_call(lambda: subprocess.run(command, capture_output=True, cwd=directory))[0]
                for _ in range(STARTUP_REPEAT_COUNT)
            ]
            yield f"cfxlab {' '.join(args)}: {np.median(seconds):.2f} s"
