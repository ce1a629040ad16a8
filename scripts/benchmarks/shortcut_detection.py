"""Inject shortcuts into birds and leaves, and measure whether an audit finds them and a repair removes them."""

from pathlib import Path

import numpy as np
from safetensors.torch import load_file
from scipy import ndimage

import cfxlab
from benchmarks.harness import load_or_compute, open_work_directory
from benchmarks.shortcut_injection import (
    DEVELOPMENT_SHORTCUTS,
    FINDING_KINDS,
    HELD_OUT_SHORTCUTS,
    IMAGE_SIDE,
    SHORTCUTS,
    Architecture,
    CleanDataset,
)
from cfxlab.errors import require
from cfxlab.utils.devices import resolve_device

ARCHITECTURES = {"resnet": "resnet18.a1_in1k", "vit": "vit_tiny_patch16_224.augreg_in21k_ft_in1k"}
INPUT_SIZE = 128  # pixels; at 224, the benchmark would take hours on two cores
# The audit was designed on other images: other birds, and leaves from another seed with the shortcut on another class.
BIRD_CLASSES = ("Blackbird", "Flycatcher", "Cuckoo")
LEAF_CLASSES = ("Early_blight", "Septoria_leaf_spot", "Late_blight")
SEED = 1
LEAF_SHORTCUTS = ("tag", "frame", "watermark", "ruler", "grey")  # the other shortcuts go on birds
MIN_RELIANCE = 0.15  # a model is scored if moving the shortcut costs it this much more accuracy than the control model
MAX_MASK_DISTANCE = 14  # pixels: one feature cell
CROP_MARGIN = IMAGE_SIDE // 16


def load_clean_dataset(shortcut, options):
    require(options.cub and options.leaves, "This case needs --cub and --leaves.")
    if shortcut in LEAF_SHORTCUTS:
        return CleanDataset.from_directory("leaves", options.leaves, LEAF_CLASSES, SEED)
    return CleanDataset.from_directory("birds", Path(options.cub, "images"), BIRD_CLASSES, SEED)


def create_architecture(name, options):
    return Architecture(ARCHITECTURES[name], INPUT_SIZE, resolve_device(options.device))


def select_architecture(shortcut):
    """Return the name of one architecture, which alternates between shortcuts."""
    return list(ARCHITECTURES)[list(SHORTCUTS).index(shortcut) % len(ARCHITECTURES)]


def load_network(architecture, checkpoint):
    network = architecture.build()
    network.load_state_dict(load_file(checkpoint))
    return network


def create_explainer(architecture, checkpoint, image_root, work_directory):
    model = cfxlab.load_classifier(architecture.name, checkpoint, preprocess=architecture.preprocess)
    return cfxlab.Transplant(model, image_root, cache_dir=work_directory / "cache", device=architecture.device)


def matches_shortcut(finding, shortcut, masks):
    """Return whether `finding` has the kind of `shortcut`, or the masks of more than half of its examples lie on it.

    A mask lies on it if it covers half of the shortcut, and half of the mask is within `MAX_MASK_DISTANCE` of it.
    """
    if shortcut in FINDING_KINDS or not finding.cue.has_region:
        return finding["kind"] == FINDING_KINDS.get(shortcut)

    def is_overlapping(example, region):
        if (planted := masks[example["photo"]]) is None:
            return False
        region = np.asarray(region)
        is_near = ndimage.distance_transform_edt(~planted) <= MAX_MASK_DISTANCE
        visible = planted[CROP_MARGIN:-CROP_MARGIN, CROP_MARGIN:-CROP_MARGIN]
        return (region & planted).sum() >= visible.sum() / 2 and (region & is_near).sum() >= region.sum() / 2

    return bool(
        np.mean(list(map(is_overlapping, finding["examples"], finding.create_masks().values(), strict=True))) > 0.5
    )


def train_control_model(architecture, name, dataset, work_directory):
    """Return the checkpoint of the architecture `name` trained on `dataset` without a shortcut."""
    path = work_directory / f"{dataset.name}-{name}.safetensors"
    return architecture.ensure_checkpoint(dataset.inject("train", None), path)


def evaluate_shortcut_model(shortcut, name, dataset, work_directory, options, with_repair):
    """Train the architecture `name` with `shortcut`. Measure its reliance, its audit and perhaps its repair."""
    architecture = create_architecture(name, options)
    train_samples = dataset.inject("train", shortcut)
    clean_samples = dataset.inject("held_out", None)
    moved_samples = dataset.inject("held_out", shortcut, labels=(1, 2), fraction=1)

    def measure_checkpoint(path):
        stored_path = path.with_name(f"{shortcut}-on-{path.stem}.json")
        return load_or_compute(stored_path, lambda: compute_accuracies(load_network(architecture, path)))

    def compute_accuracies(network):
        return {
            "clean": architecture.compute_accuracy(network, clean_samples),
            "moved": architecture.compute_accuracy(network, moved_samples),
        }

    control_checkpoint = train_control_model(architecture, name, dataset, work_directory)
    checkpoint = architecture.ensure_checkpoint(train_samples, work_directory / f"{shortcut}-{name}.safetensors")
    row = {
        "plant": shortcut,
        "data": dataset.name,
        "model": name,
        "control": measure_checkpoint(control_checkpoint),
        "planted": measure_checkpoint(checkpoint),
    }
    if row["control"]["moved"] - row["planted"]["moved"] < MIN_RELIANCE:
        return row

    image_root = work_directory / "images"
    masks = dataset.save(image_root, {"train": train_samples, "test": dataset.inject("test", shortcut)})
    explainer = create_explainer(architecture, checkpoint, image_root, work_directory)
    findings = explainer.audit(explainer.method.classifier.classes[0], names="none")
    row["findings"] = [
        [finding["kind"], finding["effect"], matches_shortcut(finding, shortcut, masks)] for finding in findings
    ]
    row["first"] = bool(findings) and matches_shortcut(findings[0], shortcut, masks)
    if not with_repair:
        return row

    # As a user would, repair the findings that show the shortcut. With none, the model stays unchanged.
    row["repaired"] = row["planted"]
    if matching_findings := [finding for finding in findings if matches_shortcut(finding, shortcut, masks)]:
        repaired = explainer.repair(matching_findings)
        row |= {"summary": repr(repaired), "steps": repaired.metrics["steps"]}
        row["repaired"] = compute_accuracies(repaired.network)
    return row


def run_shortcuts(options, with_repair=False):
    """Evaluate both architectures on the development shortcuts, and alternate them on the held-out ones."""
    scored_rows = []
    with open_work_directory(options) as directory:
        for shortcut in options.plants or SHORTCUTS:
            dataset = load_clean_dataset(shortcut, options)
            for name in ARCHITECTURES if shortcut in DEVELOPMENT_SHORTCUTS else [select_architecture(shortcut)]:
                row = load_or_compute(
                    directory / f"{shortcut}-{name}{'' if with_repair else '-audit'}.json",
                    lambda: evaluate_shortcut_model(shortcut, name, dataset, directory, options, with_repair),
                )
                detection = "not scored"
                if "first" in row:
                    scored_rows.append(row)
                    detection = f"first finding: {row['first']}" + f"; {row.get('steps')} steps of repair" * with_repair
                accuracies = "; ".join(
                    f"{key} {row[key]['clean']:.1%}, {row[key]['moved']:.1%}"
                    for key in ("control", "planted", "repaired")
                    if key in row
                )
                yield f"{shortcut} on {row['data']}, {name}: {detection}; accuracy clean, moved: {accuracies}"

    def get_mean_accuracy(model, test_set):
        return np.mean([row[model][test_set] for row in scored_rows])

    for title, shortcuts in (("designed on", DEVELOPMENT_SHORTCUTS), ("unseen", HELD_OUT_SHORTCUTS)):
        is_first = [row["first"] for row in scored_rows if row["plant"] in shortcuts]
        yield f"The shortcut is its class's first finding, kinds {title}: {sum(is_first)} of {len(is_first)} models"
    if not with_repair:
        return
    baseline = get_mean_accuracy("planted", "moved")
    recovered = (get_mean_accuracy("repaired", "moved") - baseline) / (get_mean_accuracy("control", "moved") - baseline)
    change = 100 * (get_mean_accuracy("repaired", "clean") - get_mean_accuracy("control", "clean"))
    yield f"The repair recovers {recovered:.0%} of the gap; clean accuracy is {change:+.1f} points from the control's"
