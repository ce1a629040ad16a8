"""Device selection, strict float32 under any caller's settings, and out-of-memory retries."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from cfxlab.errors import UserError
from cfxlab.utils.devices import get_default_device, has_bfloat16, run_with_oom_retry, use_strict_float32
from tests.support import ROOT

# Some precision settings can't be undone, so each case runs in a fork of a fresh process.
SETTINGS_SCRIPT = """
import json, os, sys, traceback, torch
from torch import backends as b
from cfxlab.utils.devices import use_strict_float32

OPERATORS = "cudnn.conv", "cudnn.rnn", "cuda.matmul", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn"
NEW = [f"b.{name}.fp32_precision" for name in OPERATORS]
PARENTS = ["b.fp32_precision", "b.cudnn.fp32_precision", "b.mkldnn.fp32_precision"]
OLD = ["b.cuda.matmul.allow_tf32", "torch.get_float32_matmul_precision()", "b.cudnn.allow_tf32"]

def read_setting(setting):
    try:
        return eval(setting)
    except RuntimeError:
        return "raises"

def observe(setup, enter):
    exec(setup)
    observed = {}
    if enter:
        try:
            with use_strict_float32():
                with use_strict_float32():
                    pass
                observed["inside"] = [read_setting(setting) for setting in NEW + OLD[:2]]
                raise KeyError
        except KeyError:
            pass
    # Later changes to the parents show whether an operator still inherits from them.
    observed["after"] = []
    for later in ("", "b.fp32_precision = 'ieee'", "b.fp32_precision = 'tf32'", "b.cudnn.fp32_precision = 'ieee'",
                  "b.mkldnn.set_flags(_fp32_precision='none')"):
        exec(later)
        observed["after"].append([read_setting(setting) for setting in NEW + PARENTS + OLD])
    return observed

for setup in sys.argv[1:]:
    for enter in (False, True):
        if not os.fork():
            try:
                print(json.dumps(observe(setup, enter)), flush=True)
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        os.wait()
"""
SETUPS = [
    "",
    "b.cudnn.allow_tf32 = False",
    "b.cudnn.allow_tf32 = b.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
    "b.fp32_precision = 'ieee'",
    "b.fp32_precision = 'tf32'",
    "b.fp32_precision = 'bf16'",
    "b.cudnn.fp32_precision = 'tf32'",
    "b.cudnn.conv.fp32_precision = 'ieee'",
    "b.cuda.matmul.fp32_precision = 'tf32'",
    "b.mkldnn.set_flags(_fp32_precision='bf16')",
    "b.mkldnn.conv.fp32_precision = b.mkldnn.matmul.fp32_precision = 'bf16'",
    "torch.set_float32_matmul_precision('high'); b.fp32_precision = 'tf32'; b.mkldnn.matmul.fp32_precision = 'bf16'",
]


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.slow
def test_use_strict_float32_any_precision_setting_is_overridden_and_restored():
    process = subprocess.run(
        [sys.executable, "-c", SETTINGS_SCRIPT, *SETUPS], cwd=ROOT, capture_output=True, text=True, timeout=300
    )
    observed = [json.loads(line) for line in process.stdout.splitlines()]
    assert len(observed) == 2 * len(SETUPS), process.stderr
    for setup, untouched, entered in zip(SETUPS, observed[::2], observed[1::2], strict=True):
        assert entered["inside"] == [*["ieee"] * 6, False, "highest"], setup
        assert entered["after"] == untouched["after"], setup


def test_use_strict_float32_cudnn_benchmark_is_disabled_and_restored(monkeypatch):
    cudnn = torch.backends.cudnn
    monkeypatch.setattr(cudnn, "benchmark", True)
    with use_strict_float32():
        assert (cudnn.deterministic, cudnn.benchmark) == (True, False)
    assert (cudnn.deterministic, cudnn.benchmark) == (False, True)


@pytest.mark.gpu
def test_use_strict_float32_on_cuda_gives_identical_gradients():
    layer = torch.nn.Conv2d(16, 16, 3).cuda()
    images = torch.randn(64, 16, 32, 32, device="cuda", requires_grad=True)
    with use_strict_float32():
        first, *later = (torch.autograd.grad(layer(images).square().sum(), (images, layer.weight)) for _ in range(5))
    assert all(all(map(torch.equal, first, gradients, strict=True)) for gradients in later)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_use_strict_float32_under_autocast_and_medium_precision_is_exact(device):
    images = torch.randn(4, 64, 16, 16, device=device)
    weights = torch.randn(64, 64, 4, 4, device=device)

    def compute(images, weights):
        return torch.conv2d(images, weights), images.view(64, -1) @ weights.view(64, -1).T

    expected = compute(images.double(), weights.double())
    previous_precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device, torch.bfloat16):
            with use_strict_float32():
                actual = compute(images, weights)
            assert compute(images, weights)[0].dtype == torch.bfloat16
    finally:
        torch.set_float32_matmul_precision(previous_precision)
    for result, exact in zip(actual, expected, strict=True):
        torch.testing.assert_close(result, exact.float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("available", "expected"), [("cuda", "cuda"), ("mps", "mps"), ("xpu", "cpu"), ("mtia", "cpu"), (None, "cpu")]
)
def test_get_default_device_any_accelerator_returns_supported_type(monkeypatch, available, expected):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: available and torch.device(available))
    assert get_default_device() == torch.device(expected)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_has_bfloat16_on_linux_matches_cpu_flags():
    assert has_bfloat16("cpu") == ("avx512_bf16" in Path("/proc/cpuinfo").read_text())
    assert not has_bfloat16("mps")


HOST_ERRORS = [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes")]
GPU_ERRORS = [torch.OutOfMemoryError("CUDA error"), RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")]


def create_failing_function(max_batch_size, error):
    def double_items(items):
        if len(items) > max_batch_size:
            raise error
        return [item * 2 for item in items]

    return double_items


@pytest.mark.parametrize("error", HOST_ERRORS + GPU_ERRORS)
def test_run_with_oom_retry_large_batch_is_split_until_it_fits(error):
    assert run_with_oom_retry(create_failing_function(2, error), range(11)) == list(range(0, 22, 2))


@pytest.mark.parametrize(
    ("error", "device", "suggests_cpu"),
    [
        *((error, device, False) for error in HOST_ERRORS for device in (None, "cpu", "cuda")),
        *((error, device, True) for error in GPU_ERRORS for device in (None, torch.device("cuda:1"), "mps")),
        (GPU_ERRORS[0], torch.device("cpu"), False),
    ],
)
def test_run_with_oom_retry_single_item_suggests_cpu_only_for_gpu_memory(error, device, suggests_cpu):
    with pytest.raises(UserError, match=r"out of memory on a single image\. Lower distractors\.") as caught:
        run_with_oom_retry(create_failing_function(0, error), range(4), hint="Lower distractors.", device=device)
    assert ("device=cpu" in str(caught.value)) == suggests_cpu


def test_run_with_oom_retry_other_error_propagates():
    with pytest.raises(RuntimeError, match="shapes"):
        run_with_oom_retry(create_failing_function(1, RuntimeError("shapes differ")), range(4))
