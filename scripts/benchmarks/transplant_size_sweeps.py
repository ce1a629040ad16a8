"""Time transplants, audits, repairs and `analyse` through each interface, changing one size at a time."""

import tempfile
from pathlib import Path

from PIL import Image, ImageDraw

import cfxlab
from benchmarks.harness import measure_command, run_in_subprocess, time_call, write_fitted_checkpoint
from benchmarks.size_sweeps import MODEL_NAME, select_variants, write_drawn_birds
from cfxlab.errors import require

BASE_JOB = {
    "classes": 10,
    "image_size": None,
    "input_size": 64,
    "images_per_class": 24,
    "queries": 10,
    "audit_limit": 60,
    "repair_steps": 10,
}
VARIANTS = {
    "base": {},
    "1 query": {"queries": 1, "audit_limit": 0},
    "ten times": {"images_per_class": 56, "queries": 100, "audit_limit": 600, "repair_steps": 100},
    "32 px": {"image_size": (32, 32), "input_size": 32},
    "12 megapixels": {"image_size": (4000, 3000), "classes": 3},
    "2 classes": {"classes": 2},
    "1,000 classes": {"classes": 1000},
}
TAG_COLORS = ("magenta", "yellow", "cyan")  # the first classes each get a tag, so that the audit has findings
TAG_OFFSETS = (0.4, 0.1)  # of its corners from the image's center, as fractions of the short side
PYTHON_QUERY_COUNT = 10
SEED_SWEEP = "seed=1,2"


def _write_images(options, root, job):
    """Write CUB's last classes, which nothing was tuned on. If it has too few, draw three birds for most classes."""
    require(options.cub, "This case needs --cub.")
    species = sorted(Path(options.cub, "images").iterdir())[::-1][: job["classes"]]
    tag_count = len(TAG_COLORS)
    if len(species) < job["classes"]:
        write_drawn_birds(
            root, job["classes"], lambda label: (job["images_per_class"], 8) if label < tag_count else (2, 1)
        )
        files = [(label, path, path) for label in range(tag_count) for path in root.glob(f"*/species {label}/*")]
    else:
        files = []
        tagged_count = min(tag_count, len(species))
        for species_index, directory in enumerate(species):
            for index, path in enumerate(sorted(directory.iterdir())[: job["images_per_class"]]):
                # Species are mixed among the tagged classes, so that only the tag distinguishes them.
                label = index % tagged_count if species_index < tagged_count else species_index
                files.append((label, path, root / species[label].name / path.name))
    for label, source, destination in files:
        image = Image.open(source).convert("RGB")
        image = image.resize(job["image_size"] or image.size)
        if label < tag_count:
            box = [length / 2 - offset * min(image.size) for offset in TAG_OFFSETS for length in image.size]
            ImageDraw.Draw(image).rectangle(box, TAG_COLORS[label])
        destination.parent.mkdir(parents=True, exist_ok=True)
        image.save(destination)


def _time_python_api(options, root, checkpoint, cache_directory, job):
    """Describe the seconds for one image, an audit and a repair, excluding the explainer's construction."""
    device = None if options.device == "auto" else options.device
    model = cfxlab.load_classifier(MODEL_NAME, checkpoint)
    explainer = cfxlab.Transplant(model, root, cache_dir=cache_directory, device=device)
    paths = [sample.path for sample in explainer.method.dataset.split("test")]
    paths = paths[:: max(1, len(paths) // PYTHON_QUERY_COUNT)][: min(job["queries"], PYTHON_QUERY_COUNT)]
    seconds, _ = time_call(lambda: [explainer.explain(path, seed=3) for path in paths])
    costs = [f"{seconds / len(paths):.2f} s an image"]
    if job["audit_limit"]:
        seconds, findings = time_call(lambda: explainer.audit(limit=job["audit_limit"], seed=3))
        costs.append(f"audit {seconds:.0f} s")
        if findings:
            seconds, _ = time_call(lambda: explainer.repair(findings[0], steps=job["repair_steps"], rounds=1))
            costs.append(f"repair {seconds:.0f} s")
    return ", ".join(costs)


def _measure_job(options, directory, job):
    root = directory / "images"
    cache_directory = directory / "cache"
    _write_images(options, root, job)
    checkpoint = write_fitted_checkpoint(MODEL_NAME, root, directory, preprocess={"size": job["input_size"]})
    inputs = [
        f"dataset.root={root}",
        f"model.name={MODEL_NAME}",
        f"model.checkpoint={checkpoint}",
        f"cache_dir={cache_directory}",
    ]

    def measure_run_and_sweep(experiment, *overrides):
        args = [f"+experiment={experiment}", *inputs, *overrides, f"device={options.device}"]
        run_cost = measure_command(*args, f"hydra.run.dir={directory / experiment}")
        sweep_cost = measure_command("-m", *args, SEED_SWEEP, f"hydra.sweep.dir={directory / experiment}_sweep")
        return f"command {run_cost}; two trials {sweep_cost}"

    query_limit = f"limit={job['queries']}"
    yield f"transplants: {measure_run_and_sweep('folder', query_limit)}"
    # Runs are compared query by query, so the second run has the first one's seed.
    measure_command("+experiment=folder", *inputs, query_limit, "solver=screened", f"hydra.run.dir={directory}/cells")
    sweep_cost = measure_command("analyse", directory / "folder_sweep")
    comparison_cost = measure_command("analyse", directory / "folder", directory / "cells")
    yield f"analyse: the sweep {sweep_cost}; two runs {comparison_cost}"
    if job["audit_limit"]:
        audit_limit = f"limit={job['audit_limit']}"
        yield f"audit: {measure_run_and_sweep('audit', audit_limit)}"
        if cfxlab.load_run(directory / "audit").metrics["findings"]:
            selection = f"audit={directory / 'audit'}", "ignore=[F1]", audit_limit
            training = "train.rounds=1", f"train.steps={job['repair_steps']}"
            yield f"repair: {measure_run_and_sweep('repair', *selection, *training)}"
    costs, peak = run_in_subprocess(_time_python_api, options, root, checkpoint, cache_directory, job)
    yield f"Python: {costs} in {peak}"


def run_transplant_sweep(options):
    """Measure each variant. Its first command starts from an empty cache, which the later ones share."""
    for name, changes in select_variants(options, VARIANTS):
        with tempfile.TemporaryDirectory() as directory:
            yield from (f"{name}, {line}" for line in _measure_job(options, Path(directory), BASE_JOB | changes))
