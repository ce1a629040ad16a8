"""Measure the CPU time of one transplant, in float32 forward passes of the same model in the same process."""

import tempfile
import time
from copy import copy
from itertools import batched

import torch

from benchmarks.harness import build_method, run_in_subprocess, select_attempted_queries
from cfxlab.data.ordering import interleave_classes
from cfxlab.inference.store import Store
from cfxlab.utils.cache import Cache
from cfxlab.utils.devices import use_strict_float32

QUERY_COUNT = 40
QUERY_OFFSET = 660  # the queries before this index were used for tuning


def _measure_cpu_seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


@torch.no_grad()
def _measure_costs(options):
    """Return the search's and the features' cost in forward passes, the seconds of a pass, and the query count."""
    method = build_method(options, "cub_transplant", options.cub)
    classifier = method.classifier
    test_samples = method.dataset.split("test")
    samples = interleave_classes(test_samples, 0)[QUERY_OFFSET:]
    requests = method.requests(list(select_attempted_queries(method, samples, QUERY_COUNT)))
    targets = {request.target for request in requests}
    descriptors = method.networks.descriptors
    descriptors.predictor.fill([sample for sample in test_samples if method.examples.get_true_label(sample) in targets])
    descriptors.predictor.fill([request.sample for request in requests])

    image = torch.rand(1, 3, *classifier.preprocess.size, device=classifier.device)
    search_seconds = feature_seconds = pass_seconds = 0.0
    with tempfile.TemporaryDirectory() as directory:
        uncached_predictors = [copy(predictor) for predictor in (method.predictor, descriptors.predictor)]
        for predictor in uncached_predictors:
            predictor.store = Store(Cache(directory))
        for batch in batched((request.sample for request in requests), method.batch_size):
            search_seconds += _measure_cpu_seconds(lambda: method.predict_step(batch))
            # An uncached query also costs its logits, features and mask.
            feature_seconds += _measure_cpu_seconds(
                lambda: [predictor.fill(batch) for predictor in uncached_predictors]
            )
            with use_strict_float32():  # the passes alternate with the queries, so that both run under the same load
                pass_seconds += (
                    _measure_cpu_seconds(lambda: [classifier(image).cpu() for _ in range(2 * len(batch))]) / 2
                )
    return search_seconds / pass_seconds, feature_seconds / pass_seconds, pass_seconds / len(requests), len(requests)


def run_transplant_cost(options):
    (search_passes, feature_passes, pass_seconds, query_count), peak = run_in_subprocess(_measure_costs, options)
    yield (
        f"A transplant on CUB: the time of {search_passes + feature_passes:.1f} float32 passes of ResNet-50, of which "
        f"{feature_passes:.1f} are for the query's features ({query_count} queries in {peak}; "
        f"a pass is {1000 * pass_seconds:.0f} ms)"
    )
