"""Time whole jobs through the command line, a sweep and Python, changing one size at a time from a base job."""

import tempfile
from pathlib import Path

import numpy as np

import cfxlab
from benchmarks.harness import build_method, measure_run, run_in_subprocess, time_call
from cfxlab.data.datasets.bird_drawing import Plumage, draw_bird
from cfxlab.explanation import Explanation
from cfxlab.utils.cache import Cache

MODEL_NAME = "resnet18.a1_in1k"
BASE_JOB = {"classes": 10, "queries": 200, "distractors": 10, "cut": None, "solver": "screened"}
VARIANTS = {
    "usual": {},
    "1 query": {"queries": 1},
    "2,000 queries": {"queries": 2000},
    "1 distractor": {"distractors": 1},
    "50 distractors": {"distractors": 50},
    "14×14": {"cut": "layer3", "queries": 10},
    "1,000 classes": {"classes": 1000},
    "greedy": {"solver": "greedy", "queries": 20},
    "beam": {"solver": "beam"},
}
SPLIT_SIZES = {10: (50, 200), 1000: (2, 1)}  # training and test images of each class, by the number of classes
TRIAL_COUNT = 3
BASELINES = ("revise", "vsgd", "rsgd", "rsgd_c")
PYTHON_QUERY_COUNT = 20
LATENT_PYTHON_QUERY_COUNT = 4


def select_variants(options, variants):
    """Return the (name, changes) pairs of `variants` that `--rows` names, or else all."""
    return [(name, changes) for name, changes in variants.items() if not options.rows or name in options.rows]


def write_drawn_birds(root, class_count, get_split_sizes):
    """Write synthetic birds under `root`. `get_split_sizes(label)` returns a class's training and test image counts."""
    rng = np.random.default_rng(class_count)
    for label in range(class_count):
        crown, breast, wing = (tuple(color) for color in rng.integers(256, size=(3, 3)).tolist())
        plumage = Plumage(crown, rng.choice(["cone", "needle"]), breast, wing, rng.choice(["short", "forked"]))
        for split, count in zip(("train", "test"), get_split_sizes(label), strict=True):
            directory = root / split / f"species {label}"
            directory.mkdir(parents=True)
            for index in range(count):
                draw_bird(plumage, rng)[0].save(directory / f"{index}.jpg")


def _time_cell_swap_api(options, root, cache_directory, job):
    """Return the mean seconds of `CellSwap.explain`."""
    model = cfxlab.load_classifier(MODEL_NAME, cut=job["cut"], fit=True)
    device = None if options.device == "auto" else options.device
    explainer = cfxlab.CellSwap(model, root, cache_dir=cache_directory, device=device)
    settings = {key: job[key] for key in ("solver", "distractors")}
    paths = sorted(root.glob("test/*/*"))
    paths = paths[:: len(paths) // min(job["queries"], PYTHON_QUERY_COUNT)]
    return np.mean([time_call(lambda: explainer.explain(path, seed=TRIAL_COUNT + 1, **settings))[0] for path in paths])


def run_cell_sweep(options):
    with tempfile.TemporaryDirectory() as directory:
        cache_directory = Path(directory, "cache")
        cached_inputs = set()
        for name, changes in select_variants(options, VARIANTS):
            job = BASE_JOB | changes
            root = Path(directory, str(job["classes"]))
            args = [
                "+experiment=folder",
                f"dataset.root={root}",
                f"cache_dir={cache_directory}",
                f"limit={job['queries']}",
            ]
            args += [f"model.cut={job['cut'] or 'null'}", *(f"{key}={job[key]}" for key in ("distractors", "solver"))]
            if not root.exists():
                write_drawn_birds(root, job["classes"], lambda _: SPLIT_SIZES[job["classes"]])
            if (root, job["cut"]) not in cached_inputs:
                cached_inputs.add((root, job["cut"]))
                yield f"{name}, first use: {measure_run(options, *args, 'limit=1')[0]}"
            Cache(cache_directory).clear("states")
            # Each seed draws different distractors, so no run finds its scores in the cache.
            run_cost, metrics = measure_run(options, *args)
            sweep_cost, _ = measure_run(options, "-m", *args, f"seed=range(1,{TRIAL_COUNT + 1})")
            seconds, peak = run_in_subprocess(_time_cell_swap_api, options, root, cache_directory, job)
            yield (
                f"{name}: command {run_cost} ({metrics['edits']:.1f} edits); {TRIAL_COUNT} trials {sweep_cost}; "
                f"Python {seconds:.2f} s an image in {peak}"
            )
        root = Path(directory, str(BASE_JOB["classes"]))
        args = ["+experiment=folder", "solver=screened", f"dataset.root={root}", f"cache_dir={cache_directory}"]
        for query_count in (200, 2000):
            Cache(cache_directory).clear("states")
            cost, _ = measure_run(options, *args, f"limit={query_count}", "pictures=null")
            yield f"{query_count:,} queries, all drawn in the report: command {cost}"
        for epochs in (1, 3):
            cost, _ = measure_run(options, *args, "task=train", f"train.epochs={epochs}")
            yield f"Fine-tuning on 500 images, train.epochs={epochs}: command {cost}"


def _time_pcg_api(options):
    """Return the mean seconds to explain one image and render its card."""
    method = build_method(options, "mnist_pcg", options.mnist)
    samples = np.random.default_rng().choice(method.dataset.split("test"), LATENT_PYTHON_QUERY_COUNT)

    def render_explanation(sample):
        return Explanation.from_result(method, sample, *method.predict_step([sample])).card

    return np.mean([time_call(lambda: render_explanation(sample))[0] for sample in samples])


def _create_random_seed_override():
    """Return an override that selects queries whose paths are not in the cache."""
    return f"seed={np.random.default_rng().integers(2**30)}"


def run_latent_sweep(options):
    args = ["+experiment=mnist_pcg", f"dataset.root={options.mnist or 'null'}"]
    measure_run(options, *args, "limit=1")  # trains the networks if they are not cached
    for solver, query_count in [("pcg", 1), ("pcg", 64), ("pcg", 640), *((name, 64) for name in BASELINES)]:
        cost, _ = measure_run(
            options, *args, f"solver={solver}", f"limit={query_count}", _create_random_seed_override()
        )
        yield f"{solver}, {query_count} queries: command {cost}"
    sweep = "limit=64", _create_random_seed_override(), "loss.weight=100,1000,10000"
    sweep_cost, _ = measure_run(options, "-m", *args, *sweep)
    seconds, peak = run_in_subprocess(_time_pcg_api, options)
    yield f"pcg: 3 trials of 64 queries {sweep_cost}; Python {seconds:.2f} s an image in {peak}"


def run_study_sweep(options):
    with tempfile.TemporaryDirectory() as cache_directory:
        measure_run(options, "+experiment=demo", f"cache_dir={cache_directory}")
        for trial_count in (60, 600):
            Cache(cache_directory).clear("states")
            args = "+experiment=demo_study", f"cache_dir={cache_directory}", f"hydra.sweeper.n_trials={trial_count}"
            yield f"demo_study, {trial_count} trials: {measure_run(options, *args)[0]}"
