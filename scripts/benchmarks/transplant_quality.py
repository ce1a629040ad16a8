"""Measure transplants and their masks on images that nothing was tuned on. The searches resume from `--work`."""

from itertools import batched

import numpy as np

from benchmarks.harness import build_method, measure_queries, select_held_out_birds
from cfxlab.core.metrics import summarize_measures
from cfxlab.data.ordering import interleave_classes

BIRD_COUNT = 1000
LEAF_COUNT = 200
METRICS = ("flip_rate", "robust_flip_rate", "control_flip_rate", "area", "spill", "keypoints_landed")


def run_mask_overlap(options):
    """Compare the estimated masks with CUB's segmentations, within the model's crop."""
    method = build_method(options, "cub_transplant", options.cub, "model.fit=false", "target=runner_up")
    descriptors = method.networks.descriptors
    overlaps = []
    for samples in batched(select_held_out_birds(method.dataset)[: options.queries or BIRD_COUNT], 32):
        for sample, descriptor in zip(samples, descriptors.load(samples), strict=True):
            actual = descriptor.mask.cpu().numpy() > 127
            expected = descriptors.segmenter.crop_user_mask(sample, actual.shape) > 127
            overlaps.append((actual & expected).sum() / max(1, (actual | expected).sum()))
    yield f"{len(overlaps)} images: mean IoU {np.mean(overlaps):.3f}; {np.mean(np.less(overlaps, 0.5)):.1%} below 0.5"


def measure_transplants(method, samples, count, name, options):
    """Explain the first `count` of `samples` that have a target, and summarize the metrics."""
    rows = measure_queries(method, samples, count, name, options)
    metrics = summarize_measures(rows, method.catalog)
    for key in METRICS:
        if metrics.get(key) is not None:
            interval = f"{metrics[f'{key}_low']:.1%} to {metrics[f'{key}_high']:.1%}"
            yield f"{name}, {len(rows)} queries: {key} {metrics[key]:.1%} ({interval})"


def run_birds(options):
    method = build_method(options, "cub_transplant", options.cub)
    samples = select_held_out_birds(method.dataset)
    yield from measure_transplants(method, samples, options.queries or BIRD_COUNT, "birds", options)


def run_leaves(options):
    method = build_method(options, "folder", options.leaves)
    samples = interleave_classes(method.dataset.split("test"), 0)
    yield from measure_transplants(method, samples, options.queries or LEAF_COUNT, "leaves", options)
