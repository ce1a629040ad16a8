"""Plant faults in real datasets, and count how often the dataset checks report them.

The model is a last layer, fitted in each trial to cached features of an ImageNet ResNet-18.
"""

import re
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import ImageOps

from cfxlab.audit.dataset_checks.checks import find_dataset_issues
from cfxlab.data.base import Dataset, Sample, shuffle_by_id
from cfxlab.data.datasets.cub import load_cub
from cfxlab.data.datasets.mnist import Mnist
from cfxlab.data.duplicates import find_duplicate_clusters
from cfxlab.data.prepare import prepare_dataset
from cfxlab.data.sources import as_dataset
from cfxlab.training.logistic import fit_logistic_regression
from cfxlab.utils.cache import Cache, compute_hash

SOURCES = ("leaves", "cub", "mnist")
MAX_SOURCE_SIZE = 3000
MAX_TRIAL_SIZE = 1200
FEATURE_BATCH_SIZE = 32
PENALTY = 10.0
TRIAL_COUNT = 10
FIRST_SEED = 2000  # the thresholds were chosen on lower seeds
GROUP_SIZE = 3


def load_source(options, name, cache):
    """Return a dataset, up to `MAX_SOURCE_SIZE` of its samples, and their features."""
    if name == "leaves":
        dataset = as_dataset(options.leaves)
        side = 96
    elif name == "cub":
        dataset = load_cub(options.cub)
        side = 192
    else:
        dataset = Mnist(options.mnist)
        side = 64
    samples = shuffle_by_id(sample for sample in dataset.samples if sample.label < 20)[:MAX_SOURCE_SIZE]
    key = compute_hash("dataset fault features", name, side, [sample.id for sample in samples])
    if (entry := cache.get("features", key)) is None:
        network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
        mean, std = (torch.tensor(network.pretrained_cfg[field])[:, None, None] for field in ("mean", "std"))
        batches = []
        for start in range(0, len(samples), FEATURE_BATCH_SIZE):
            images = map(dataset.image, samples[start : start + FEATURE_BATCH_SIZE])
            pixels = torch.from_numpy(np.stack([ImageOps.fit(image, (side, side)) for image in images]))
            with torch.no_grad():
                batches.append(network((pixels.permute(0, 3, 1, 2) / 255 - mean) / std))
        entry = {"features": torch.cat(batches).numpy()}
        cache.put("features", key, entry)
    return dataset, samples, torch.from_numpy(entry["features"])


@dataclass
class Trial:
    """A random subset of a source, split in half, whose groups respect the split."""

    dataset: Dataset
    features: dict[Sample, torch.Tensor]
    directory: Path
    rng: np.random.Generator
    shortcut_classes: dict[Sample, int] | None = None  # the class that a simulated shortcut indicates

    @classmethod
    def draw(cls, source, directory, seed):
        dataset, samples, features = source
        rng = np.random.default_rng(seed)
        labels = np.array([sample.label for sample in samples])
        classes = sorted(rng.permutation(np.unique(labels))[: rng.choice([4, 10, 20])])
        indices = rng.permutation(np.flatnonzero(np.isin(labels, classes)))[:MAX_TRIAL_SIZE]
        counts = Counter()
        subset = {}
        for index in indices:
            original = samples[index]
            label = classes.index(original.label)
            split = ("train", "test")[counts[label] % 2]
            group = f"{split} {label} {counts[label] // (2 * GROUP_SIZE)}"
            picture = None if original.path else dataset.image(original)
            subset[Sample(original.id, label, split, original.path, picture=picture, group=group)] = features[index]
            counts[label] += 1
        return cls(Dataset([dataset.classes[label] for label in classes], list(subset)), subset, directory, rng)

    def choose(self, samples, fraction):
        return self.rng.choice(samples, max(1, round(fraction * len(samples))), replace=False).tolist()

    def save(self, sample, image, suffix, **options):
        sample.path = self.directory / f"{compute_hash(sample.id)}{suffix}"
        image.save(sample.path, **options)

    def compute_logits(self):
        """Fit the model to the training labels, and return each sample's logits."""
        samples = self.dataset.samples
        features = torch.stack([self.features[sample] for sample in samples])
        labels = torch.tensor([sample.label for sample in samples])
        is_train = torch.tensor([sample.split == "train" for sample in samples])
        weight, bias = fit_logistic_regression(features[is_train], labels[is_train], len(self.dataset.classes), PENALTY)
        logits = features @ weight.T + bias
        if self.shortcut_classes:
            logits[range(len(samples)), list(map(self.shortcut_classes.get, samples))] += 10 * logits.std()
        return dict(zip(samples, logits, strict=True))

    def find_issues(self):
        """Return the issues and the model's test accuracy."""
        logits = self.compute_logits()
        issues = run_checks(
            self.dataset,
            Cache(self.directory),
            logits,
            embed_samples=lambda samples: np.stack([self.features[sample] for sample in samples]),
        )
        return issues, np.mean([logits[sample].argmax() == sample.label for sample in self.dataset.split("test")])


def run_checks(dataset, cache, logits, **options):
    return find_dataset_issues(
        dataset,
        cache,
        find_duplicate_clusters(dataset, dataset.samples, cache),
        class_names=dataset.classes,
        get_true_label=lambda sample: sample.label,
        predict_logits=lambda samples: torch.stack([logits[sample] for sample in samples]),
        **options,
    )


# Each function plants a fault in a trial, and returns the samples that should be reported.


def plant_nothing(trial):
    return []


def plant_shortcut(trial):
    """Leave the data clean, but make the model follow a cue that indicates a wrong class in a tenth of the images."""
    trial.shortcut_classes = {sample: sample.label for sample in trial.dataset.samples}
    for sample in trial.choose(trial.dataset.samples, 0.1):
        trial.shortcut_classes[sample] = draw_other_label(trial, sample)
    return []


def plant_duplicates(trial):
    """Replace 2% of the test images by JPEG copies of training images, each resized or mirrored half of the time."""
    rng = trial.rng
    planted = []
    for sample in trial.choose(trial.dataset.split("test"), 0.02):
        original = rng.choice([other for other in trial.dataset.split("train") if other.label == sample.label])
        image = trial.dataset.image(original)
        image = ImageOps.scale(image, rng.uniform(0.5, 1.5)) if rng.random() < 0.5 else image
        image = ImageOps.mirror(image) if rng.random() < 0.5 else image
        trial.save(sample, image, ".jpg", quality=int(rng.integers(60, 96)))
        trial.features[sample] = trial.features[original]
        planted += [sample, original]
    return planted


def plant_group_leak(trial):
    """Move 10% to 50% of one class's test images into groups of its training images."""
    test_samples, training_samples = (
        [sample for sample in trial.dataset.split(split) if sample.label == 0] for split in ("test", "train")
    )
    planted = trial.choose(test_samples, trial.rng.uniform(0.1, 0.5))
    for sample in planted:
        sample.group = trial.rng.choice(training_samples).group
    return [sample for sample in trial.dataset.samples if sample.group in {other.group for other in planted}]


def plant_source_confound(trial):
    """Store 70% to 100% of one class's images in another format, color mode or size."""
    label = trial.rng.integers(len(trial.dataset.classes))
    planted = trial.choose(
        [sample for sample in trial.dataset.samples if sample.label == label], trial.rng.uniform(0.7, 1)
    )
    subject = trial.rng.choice(["format", "mode", "size"])
    for sample in planted:
        image = trial.dataset.image(sample)
        image = {"format": image, "mode": image.convert("L"), "size": ImageOps.contain(image, (96, 96))}[subject]
        if sample.path or subject != "size":
            trial.save(sample, image, ".bmp" if subject == "format" else ".jpg")
        else:
            sample.picture = image
    return planted


def plant_label_errors(trial, fraction):
    """Give `fraction` of the images of both splits another label."""
    planted = trial.choose(trial.dataset.samples, fraction)
    for sample in planted:
        sample.label = draw_other_label(trial, sample)
    return [sample for sample in planted if sample.split == "test"]


def draw_other_label(trial, sample):
    class_count = len(trial.dataset.classes)
    return int(sample.label + trial.rng.integers(1, class_count)) % class_count


PLANTS = {
    "Clean": (None, plant_nothing),
    "Clean, with a model that follows a shortcut": (None, plant_shortcut),
    "Duplicates": ("duplicates", plant_duplicates),
    "Group leak": ("group_leak", plant_group_leak),
    "Source confound": ("source_confound", plant_source_confound),
    "10% wrong labels": ("label_error", partial(plant_label_errors, fraction=0.1)),
    "5% wrong labels": ("label_error", partial(plant_label_errors, fraction=0.05)),
}


def iterate_trials(options, first_seed):
    """Yield each trial with the name of its source."""
    with tempfile.TemporaryDirectory() as directory:
        cache = Cache(Path(options.work, "dataset fault cache") if options.work else None)
        sources = {name: load_source(options, name, cache) for name in SOURCES}
        for seed in range(first_seed, first_seed + TRIAL_COUNT):
            name = SOURCES[seed % len(SOURCES)]
            yield name, Trial.draw(sources[name], Path(directory), seed)


def run_planted_faults(options, first_seed=FIRST_SEED):
    for title, (kind, plant_fault) in PLANTS.items():
        counts = Counter()
        accuracies = []
        for name, trial in iterate_trials(options, first_seed):
            planted = {sample.id for sample in plant_fault(trial)}
            issues, accuracy = trial.find_issues()
            listed = {image for issue in issues if issue.kind == kind for image in issue.images}
            accuracies.append(accuracy)
            counts.update({(name, "found"): len(listed & planted), (name, "planted"): len(planted)})
            counts.update(
                reported=bool(listed & planted),
                other=any(issue.kind != kind for issue in issues),
                wrongly_listed=len(listed - planted),
            )
        line = f"{title} (accuracy {min(accuracies):.0%} to {max(accuracies):.0%}): "
        if kind:
            found = ", ".join(f"{name} {counts[name, 'found']} of {counts[name, 'planted']}" for name in SOURCES)
            line += f"reported in {counts['reported']} of {TRIAL_COUNT}; planted images listed: {found}; "
            line += f"others listed: {counts['wrongly_listed']}; "
        yield f"{line}a fault that was not planted is reported in {counts['other']} of {TRIAL_COUNT}"
    yield from compare_with_cleanlab(options, first_seed)


def compare_with_cleanlab(options, first_seed):
    """Count the test images that confident learning flags in the clean trials, if cleanlab is installed."""
    try:
        from cleanlab.filter import find_label_issues
    except ImportError:
        return
    counts = []
    for _, trial in iterate_trials(options, first_seed):
        logits = trial.compute_logits()
        samples = trial.dataset.split("test")
        probabilities = torch.stack([logits[sample] for sample in samples]).softmax(1).numpy()
        counts.append(int(find_label_issues([sample.label for sample in samples], probabilities, n_jobs=1).sum()))
    yield f"Images that cleanlab flags in each clean trial: {counts}"


def run_leaf_duplicates(options):
    """Check PlantVillage as it is, and then with the leaves that some file names number, as in "Leaf 481.5.jpg"."""
    with tempfile.TemporaryDirectory() as directory:
        cache = Cache(directory)
        dataset = prepare_dataset(as_dataset(options.leaves), cache)
        logits = dict.fromkeys(dataset.samples, torch.full((len(dataset.classes),), torch.nan))
        yield f"As it is: {[issue.sentence for issue in run_checks(dataset, cache, logits)]}"
        for sample in dataset.samples:
            match = re.search(r"___(.* Leaf \d+)", sample.id)
            sample.group = match and match[1]
            sample.is_split_drawn = False  # as if the user had split the images at random
        yield f"With numbered leaves as groups: {[issue.sentence for issue in run_checks(dataset, cache, logits)]}"
    sizes = [size for size in Counter(sample.group for sample in dataset.samples if sample.group).values() if size > 1]
    yield f"{len(sizes)} numbered leaves appear in several images, {sum(sizes)} in all"


def run_check_cost(options):
    """Time the checks with an empty and a full cache. The logits are random, since the audit has them anyway."""
    for size in (4000, 40_000):
        with tempfile.TemporaryDirectory() as directory:
            cache = Cache(directory)
            dataset = as_dataset(options.imagenet)
            dataset.samples = shuffle_by_id(dataset.samples)[:size]
            dataset = prepare_dataset(dataset, cache)
            logits = {sample: torch.randn(len(dataset.classes)) for sample in dataset.split("test")}
            seconds = []
            for _ in range(2):
                start = time.process_time()
                issues = run_checks(dataset, cache, logits)
                seconds.append(time.process_time() - start)
        yield f"{len(dataset.samples):,} images: {seconds[0]:.1f} processor seconds, and {seconds[1]:.1f} when cached"
        yield from (f"  {issue.kind}: {issue.sentence}" for issue in issues)
