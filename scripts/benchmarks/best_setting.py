"""Compare `cub_best` with the paper's settings, on classes that it was not tuned on. It resumes from `--work`."""

import numpy as np

from benchmarks.harness import build_method, measure_queries, select_held_out_birds
from cfxlab.core.metrics import compute_paired_difference, summarize_measures

QUERY_COUNT = 1000
BASELINES = ("cub_parts", "cub_parts_max")


def _evaluate_experiment(options, experiment, *overrides):
    """Return the measures of each attempted query, and their summary."""
    method = build_method(options, experiment, options.cub, "metric=keypoints", *overrides)
    samples = select_held_out_birds(method.dataset)
    rows = measure_queries(method, samples, options.queries or QUERY_COUNT, experiment, options)
    return rows, summarize_measures(rows, method.catalog)


def run_best_setting(options):
    rows = {}
    for name in (*BASELINES, "cub_best"):
        rows[name], metrics = _evaluate_experiment(options, name, *(["solver=screened"] if name in BASELINES else []))
        same_kp = f"{metrics['same_kp']:.1%} ({metrics['same_kp_low']:.1%} to {metrics['same_kp_high']:.1%})"
        yield (
            f"{name}: {len(rows[name])} queries, {metrics['flip_rate']:.1%} flipped, {metrics['edits']:.3f} edits, "
            f"Same-KP {same_kp}"
        )
    for baseline in BASELINES:
        for metric in ("edits", "same_kp"):
            columns = (np.array([row[metric] for row in rows[name]]) for name in (baseline, "cub_best"))
            difference, lower, upper = compute_paired_difference(*columns)
            yield f"cub_best minus {baseline}, {metric}: {difference:+.3f} ({lower:+.3f} to {upper:+.3f})"
