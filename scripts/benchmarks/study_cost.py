"""Time a whole study against a single run of one of its trials."""

import math
import tempfile
from pathlib import Path

from benchmarks.harness import measure_run, time_call
from cfxlab.utils.cache import Cache

SINGLE_TRIAL = "hydra.mode=RUN", "loss.lambda2=0.51", "loss.tolerance=0.09"  # the setting that the parts paper chose


def run_study_cost(options, query_count=300, trial_count=400):
    with tempfile.TemporaryDirectory() as temporary_directory:
        cache = Cache(Path(options.work or temporary_directory, "study cache"))
        job = "+experiment=cub_study_parts", f"dataset.root={options.cub or 'null'}", f"cache_dir={cache.directory}"
        # With no edits this only caches the features, including those of the held-out queries that end the study.
        total_query_count = query_count + math.ceil(query_count / 2)
        measure_run(options, *job, *SINGLE_TRIAL, f"limit={total_query_count}", "solver.max_edits=0")

        def time_without_cached_scores(*overrides):
            cache.clear("states")
            return time_call(lambda: measure_run(options, *job, f"limit={query_count}", *overrides))

        trial_seconds, (trial_cost, metrics) = time_without_cached_scores(*SINGLE_TRIAL)
        study_seconds, (study_cost, _) = time_without_cached_scores(f"hydra.sweeper.n_trials={trial_count}")
    yield (
        f"A study of {trial_count} trials, {metrics['flipped'] + metrics['failed']} queries attempted: "
        f"{study_seconds / trial_seconds:.1f}× one trial ({study_cost}; one trial {trial_cost})"
    )
