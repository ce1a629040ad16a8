"""Measure the search time and the device utilization for whole batches of queries on an accelerator."""

import subprocess
import tempfile
import time
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from statistics import fmean

import timm
import torch

from benchmarks.harness import build_method, run_in_subprocess, select_attempted_queries, time_call
from benchmarks.latency import write_cub_images
from cfxlab.data.ordering import interleave_classes
from cfxlab.errors import require

QUERY_COUNT = 300
SAMPLING_INTERVAL_MS = 50
HOST_BATCH_SIZE = 32
HOST_BATCH_COUNT = 2
HOST_IMAGE_COUNT = 400
HOST_JOBS = {"Cell swaps": ["method=cells"], "Transplants": []}


@contextmanager
def sample_utilization(device):
    """Yield a list that afterwards holds `nvidia-smi`'s utilization samples, in percent. It stays empty off CUDA."""
    samples = []
    if device.type != "cuda":
        yield samples
        return
    gpu = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    query = "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", f"--loop-ms={SAMPLING_INTERVAL_MS}"
    with subprocess.Popen(["nvidia-smi", f"--id={gpu}", *query], stdout=subprocess.PIPE, text=True) as monitor:
        monitor.stdout.readline()  # wait for its first sample
        try:
            yield samples
        finally:
            monitor.terminate()
            samples += [int(token) for token in monitor.stdout.read().split() if token.isdigit()]


def select_test_queries(method, count):
    """Return the first `count` test images, in the order of a run, that the method does not skip."""
    queries = list(select_attempted_queries(method, interleave_classes(method.dataset.split("test"), 0), count))
    require(queries, "The method skips every test image. Check the model's accuracy and the `target` setting.")
    return queries


def explain_queries(method, queries):
    """Return the records of `queries`, searched without any scores from earlier searches."""
    method.runtime.cache.clear("states")
    return [result.record for batch in batched(queries, method.batch_size) for result in method.predict_step(batch)]


def measure_throughput(method, queries):
    """Time `queries` from requests to records, after a first pass that caches their features and selects kernels."""
    first_seconds, _ = time_call(lambda: explain_queries(method, queries))
    with sample_utilization(method.runtime.device) as utilization:
        seconds, records = time_call(lambda: explain_queries(method, queries))
    metrics = {
        "queries": len(queries),
        "flipped": sum(record.status == "flipped" for record in records),
        "first_pass_seconds": round(first_seconds, 1),
        "ms_per_query": round(1000 * seconds / len(queries), 1),
    }
    if edit_count := sum(len(getattr(record, "edits", ())) for record in records):
        metrics["ms_per_edit"] = round(1000 * seconds / edit_count, 2)
    return metrics | ({"utilization_percent": round(fmean(utilization))} if utilization else {})


def _measure_on_cub(options, experiment, *overrides):
    method = build_method(options, experiment, options.cub, *overrides)
    return measure_throughput(method, select_test_queries(method, QUERY_COUNT))


def run_throughput(options):
    for job in (["cub_parts"], ["cub_parts", "solver=screened"], ["cub_transplant"]):
        metrics, peak = run_in_subprocess(_measure_on_cub, options, *job)
        yield f"{' '.join(job)}: {metrics} in {peak}"


@torch.no_grad()
def _measure_host_cost(options, directory, *overrides):
    from tests.simulated_device import count_device_activity, register_simulated_device

    torch.set_num_threads(1)
    options.device = str(register_simulated_device())
    method = build_method(options, "folder", str(directory / "images"), f"cache_dir='{directory}/cache'", *overrides)
    method.batch_size = HOST_BATCH_SIZE
    queries = select_test_queries(method, HOST_BATCH_SIZE * HOST_BATCH_COUNT)
    explain_queries(method, queries)

    start = time.process_time()
    with count_device_activity() as counters:
        explain_queries(method, queries)
    host_seconds = time.process_time() - start - counters.operator_seconds

    network = timm.create_model("resnet18").eval()
    image = torch.rand(1, 3, 224, 224)
    pass_seconds = min(time_call(lambda: network(image))[0] for _ in range(20))
    return (
        f"{host_seconds / pass_seconds / len(queries):.2f} passes of host time, "
        f"{counters.synchronization_count / len(queries):.2f} synchronizations and "
        f"{counters.operator_count / len(queries):.0f} operators a query (a pass is {1000 * pass_seconds:.0f} ms)"
    )


def run_host_cost(options):
    """Measure the processor time outside the operators of a simulated device, in passes of ResNet-18 on one core."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(options.work or temporary_directory)
        if not (directory / "images").exists():
            write_cub_images(options, directory / "images", HOST_IMAGE_COUNT)
        for name, overrides in HOST_JOBS.items():
            cost, _ = run_in_subprocess(_measure_host_cost, options, directory, "distractors=20", *overrides)
            yield f"{name}: {cost}"
