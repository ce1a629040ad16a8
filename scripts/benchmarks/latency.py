"""Measure the latency around the searches: on a large dataset, of fitting a last layer, and beside another job."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, cycle, islice
from pathlib import Path
from unittest import mock

import numpy as np
import timm
import torch

from benchmarks.harness import measure_run, time_call, write_fitted_checkpoint
from cfxlab.data.datasets.image_directory import load_image_directory
from cfxlab.data.datasets.mnist import Mnist
from cfxlab.data.images.preprocess import Preprocess, to_float_tensor
from cfxlab.data.prepare import prepare_dataset
from cfxlab.data.settings import FolderSettings
from cfxlab.errors import require
from cfxlab.training.logistic import fit_logistic_regression, fit_on_subsample
from cfxlab.utils.cache import Cache

MODEL_NAME = "resnet18.a1_in1k"
CLASS_COUNT = 10
BATCH_SIZE = 64
SOLVERS = {"transplants": "solver=transplant", "cell swaps": "solver=screened"}
GNU_DEFAULT_SPIN_COUNT = "300000"
MNIST_TASKS = {  # each maps the digits that take part to classes
    "every digit": {digit: digit for digit in range(10)},
    "odd or even": {digit: digit % 2 for digit in range(10)},
    "1, 4 and 6": {1: 0, 4: 1, 6: 2},
    "7 and 8": {7: 0, 8: 1},
}


def write_cub_images(options, root, count):
    """Write `count` CUB images under `root`. They repeat, but a JPEG comment gives each a distinct cache key."""
    require(options.cub, "This case needs --cub.")
    for species in sorted(Path(options.cub, "images").iterdir())[-CLASS_COUNT:]:
        (root / species.name).mkdir(parents=True)
        originals = [path.read_bytes() for path in sorted(species.iterdir())]
        for index, jpeg in enumerate(islice(cycle(originals), count // CLASS_COUNT)):
            comment = b"\xff\xfe\x00\x0a%08d" % index
            (root / species.name / f"{index}.jpg").write_bytes(jpeg[:2] + comment + jpeg[2:])
    return root


def _create_model_overrides(image_root, directory):
    """Fit a ResNet-18 checkpoint to the classes of `image_root`, and return the overrides that select it."""
    checkpoint = write_fitted_checkpoint(MODEL_NAME, image_root, directory)
    return "+experiment=folder", f"model.name={MODEL_NAME}", f"model.checkpoint={checkpoint}"


def run_first_result(options):
    """Time five explanations from an empty cache, on 400 images and on 40,000."""
    with tempfile.TemporaryDirectory() as directory:
        roots = [write_cub_images(options, Path(directory, str(count)), count) for count in (400, 40_000)]
        model = _create_model_overrides(roots[0], Path(directory))
        os.sync()
        for name, solver in SOLVERS.items():
            small_job, large_job = (
                (*model, solver, "limit=5", f"dataset.root={root}", f"cache_dir={root} {name}") for root in roots
            )
            small_seconds, (small_cost, _) = time_call(lambda: measure_run(options, *small_job))
            large_seconds, (large_cost, _) = time_call(lambda: measure_run(options, *large_job))
            warm_cost, _ = measure_run(options, *large_job, "offset=5")
            yield (
                f"{name}: {large_seconds / small_seconds:.2f}× "
                f"(400 images: {small_cost}; 40,000: {large_cost}; five more of those: {warm_cost})"
            )


@torch.no_grad()
def _extract_pooled_features(dataset, side):
    """Return ResNet-18's pooled features and the labels, for the training split and then for the test split."""
    network = timm.create_model(MODEL_NAME, pretrained=True, num_classes=0).eval()
    preprocess = Preprocess((side, side))
    mean, std = (torch.tensor(values)[:, None, None] for values in (preprocess.mean, preprocess.std))
    splits = []
    for samples in map(dataset.split, ("train", "test")):
        batches = (preprocess.load_batch(dataset, batch) for batch in batched(samples, BATCH_SIZE))
        features = torch.cat([network((to_float_tensor(batch, torch.device("cpu")) - mean) / std) for batch in batches])
        splits.append((features, torch.tensor([sample.label for sample in samples])))
    return splits


def _compare_subsampled_fit(splits, class_by_label):
    """Describe the test accuracy of a subsampled and a full fit, on the rows whose label is in `class_by_label`."""

    def select_rows(features, labels):
        is_selected = torch.isin(labels, torch.tensor(list(class_by_label)))
        return features[is_selected], torch.tensor([class_by_label[label] for label in labels[is_selected].tolist()])

    train_features, train_labels = select_rows(*splits[0])
    test_features, test_labels = select_rows(*splits[1])
    class_count = max(class_by_label.values()) + 1
    *subsampled_layer, row_count = fit_on_subsample(
        lambda indices: train_features[list(indices)], train_labels, class_count, FolderSettings.fit_tolerance
    )
    subsampled_accuracy, full_accuracy = (
        (torch.nn.functional.linear(test_features, *layer).argmax(1) == test_labels).float().mean()
        for layer in (subsampled_layer, fit_logistic_regression(train_features, train_labels, class_count))
    )
    return (
        f"{row_count:,} of {len(train_features):,} images give {subsampled_accuracy:.1%}, "
        f"and all give {full_accuracy:.1%} ({len(test_features):,} tested)"
    )


def run_subsampled_fit(options):
    """Measure the accuracy that a last layer loses when it is fitted on a subsample."""
    require(options.leaves, "This case needs --leaves.")
    leaves = prepare_dataset(load_image_directory(options.leaves), Cache())
    splits = _extract_pooled_features(leaves, 128)
    every_class = {label: label for label in range(len(leaves.classes))}
    healthy_or_not = {label: int("healthy" in name) for label, name in enumerate(leaves.classes)}
    yield f"Leaves, every class: {_compare_subsampled_fit(splits, every_class)}"
    yield f"Leaves, healthy or not: {_compare_subsampled_fit(splits, healthy_or_not)}"
    splits = _extract_pooled_features(Mnist(root=options.mnist, cache=Cache()), 32)
    for name, class_by_label in MNIST_TASKS.items():
        yield f"MNIST, {name}: {_compare_subsampled_fit(splits, class_by_label)}"


def run_concurrent_jobs(options):
    """Time one command and two concurrent ones, with cfxlab's OpenMP spin count and with GNU's default."""
    with tempfile.TemporaryDirectory() as directory:
        image_root = write_cub_images(options, Path(directory, "images"), 400)
        inputs = *_create_model_overrides(image_root, Path(directory)), f"dataset.root={image_root}"

        def time_jobs(job_count, *overrides):
            def run_job(_):
                return measure_run(options, *inputs, *overrides, f"cache_dir={tempfile.mkdtemp(dir=directory)}")

            with ThreadPoolExecutor(job_count) as pool:
                return time_call(lambda: list(pool.map(run_job, range(job_count))))[0]

        for (name, solver), limit in zip(SOLVERS.items(), (5, 100), strict=True):
            timings = []
            for environment in ({}, {"GOMP_SPINCOUNT": GNU_DEFAULT_SPIN_COUNT}):
                with mock.patch.dict(os.environ, environment):
                    timings.append([time_jobs(job_count, solver, f"limit={limit}") for job_count in (1, 2)])
            (single, concurrent), (default_single, default_concurrent) = np.round(timings, 1)
            yield (
                f"{name}: two jobs take {concurrent / single:.2f}× one ({concurrent} and {single} s); with OpenMP's "
                f"default, {default_concurrent / default_single:.2f}× ({default_concurrent} and {default_single} s)"
            )
