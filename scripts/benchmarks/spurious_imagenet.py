"""Audit an unchanged ImageNet model on the classes of Spurious ImageNet (Neuhaus et al., 2023)."""

import shutil
import tempfile
from itertools import batched, islice
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw

import cfxlab
from benchmarks.harness import measure_run
from cfxlab.audit.visualization import render_examples
from cfxlab.errors import require
from cfxlab.report.card import tile_images

MODEL = "resnet18.a1_in1k"
DEVELOPMENT_CLASS_COUNT = 40  # the audit was tuned on ten of these, and revised after a trial on the other 30
HELD_OUT_CLASS_COUNT = 30
NEGATIVE_CLASS_COUNT = 200  # other classes, which contribute one validation image each
IMAGES_PER_CLASS = 60  # nearly all that the ImageNet sample has
FINDING_COUNT = 5
CLASSES_PER_PAGE = 6
THUMBNAIL_SIDE = 96
LINE_HEIGHT = 17
GAP = 8
TIMED_CLASS_COUNT = 4
TIMED_CLASS_SIZE = 40


def draw_classes():
    """Return the development classes and the held-out classes, as tables of ImageNet's index, class and listed cue."""
    table = pd.read_csv(Path(__file__).with_suffix(".csv"))
    shuffled = table.iloc[np.random.default_rng(0).permutation(len(table))]
    return shuffled[:DEVELOPMENT_CLASS_COUNT], shuffled[DEVELOPMENT_CLASS_COUNT:][:HELD_OUT_CLASS_COUNT]


def link_images(imagenet_root, indices, directory):
    """Fill `directory` with all images of the classes `indices`, and one of many other classes. Return their ids."""
    synset_ids = sorted(path.name for path in Path(imagenet_root, "train").iterdir())
    paths = [path for index in indices for path in Path(imagenet_root).glob(f"*/{synset_ids[index]}/*")]
    for index in np.random.default_rng(0).permutation(len(synset_ids))[:NEGATIVE_CLASS_COUNT]:
        paths += sorted(Path(imagenet_root, "val", synset_ids[index]).iterdir())[:1]
    shutil.rmtree(directory, ignore_errors=True)
    for path in set(paths):
        (directory / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, directory / path.parent.name)
    return [synset_ids[index] for index in indices]


def render_class(title, findings):
    """Return a row with four examples of each of a class's first findings, under their names and effects."""
    tile_side = 2 * THUMBNAIL_SIDE + 2
    row = Image.new("RGB", (FINDING_COUNT * (tile_side + GAP), tile_side + 2 * LINE_HEIGHT + GAP), "white")
    draw = ImageDraw.Draw(row)
    draw.text((0, 0), title, "black", font_size=LINE_HEIGHT - 2)
    for column, finding in enumerate(findings[:FINDING_COUNT]):
        left = column * (tile_side + GAP)
        location = {False: "context", True: "object", None: "?"}[finding["on_object"]]
        caption = f"{finding.name or 'no name'}, {location}, {finding['logit_effect']:+.1f}"
        draw.text((left, LINE_HEIGHT + 1), caption, "#444", font_size=LINE_HEIGHT - 4)
        thumbnails = render_examples(finding.cue, finding.examples[:4], THUMBNAIL_SIDE)
        row.paste(tile_images(list(batched(thumbnails, 2)), gap=2), (left, 2 * LINE_HEIGHT))
    return row


def run_spurious_imagenet(options):
    """Audit the held-out classes, and write a gallery in which a reader can match the findings with the listed cues."""
    require(options.imagenet and options.work, "This case needs --imagenet and --work.")
    directory = Path(options.work)
    _, classes = draw_classes()
    link_images(options.imagenet, classes["index"], directory / "imagenet")
    explainer = cfxlab.Transplant(MODEL, directory / "imagenet", cache_dir=directory / "cache", device=options.device)
    names = [explainer.method.classifier.classes[index] for index in classes["index"]]
    findings = explainer.audit(names, limit=IMAGES_PER_CLASS * len(classes))
    findings.save(directory / "imagenet.json")

    rows = []
    for index, name, cue in classes.sort_values("index").itertuples(index=False):
        class_findings = [finding for finding in findings if finding.cue.target == index]
        rows.append([render_class(f"{name}. Listed cue: {cue}", class_findings)])
        yield f"{name} ({cue}): {', '.join(str(finding.name) for finding in class_findings[:FINDING_COUNT])}"
    for page, page_rows in enumerate(batched(rows, CLASSES_PER_PAGE), 1):
        tile_images(page_rows).save(directory / f"spurious_imagenet_{page}.png")
    yield f"{len(findings)} findings of {findings.report.auditor.tested_count} cues. The gallery is in {directory}."


def run_audit_cost(options):
    """Time the audit command on four classes of 40 images, with ResNet-18 at 224 pixels."""
    require(options.imagenet, "This case needs --imagenet.")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        class_directories = (
            path
            for path in sorted(Path(options.imagenet, "train").iterdir())[::7]
            if len(list(path.iterdir())) >= TIMED_CLASS_SIZE
        )
        for source in islice(class_directories, TIMED_CLASS_COUNT):
            (directory / "images" / source.name).mkdir(parents=True)
            for path in sorted(source.iterdir())[:TIMED_CLASS_SIZE]:
                shutil.copy(path, directory / "images" / source.name)
        args = (
            "+experiment=audit",
            f"dataset.root={directory / 'images'}",
            f"model.name={MODEL}",
            f"cache_dir={directory / 'cache'}",
        )
        for title, names in (
            ("An empty cache, no names", "none"),
            ("Cached features, and names for the first time", "auto"),
        ):
            cost, metrics = measure_run(options, *args, f"names={names}")
            yield f"{title}: {cost}; {metrics['findings']} findings of {metrics['cues_tested']} cues tested"
