from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.overrides import has_torch_function
from torch.profiler import profile

from cfxlab.models.graph import kernels
from cfxlab.models.graph.kernels import FastKernelMode, use_fast_kernels
from cfxlab.utils.devices import can_use_onednn


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("options", [{}, {"stride": 2}, {"padding": 1}, {"groups": 2}, {"bias": False}])
def test_full_kernel_as_linear_preserves_values_and_gradients(options, memory_format):
    layer = nn.Conv2d(8, 6, (3, 2), **options).to(memory_format=memory_format)
    x = torch.randn(4, 8, 3, 2, requires_grad=True)
    with FastKernelMode():
        actual = layer(x)
    expected = layer(x)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (actual, expected)))


@torch.no_grad()
@given(
    leading_shape=st.sampled_from([(0,), (3,), (70,), (2, 40), (2, 5, 9)]),
    is_transposed=st.booleans(),
    bias_step=st.sampled_from([0, 1, 2]),
)
def test_fast_linear_with_any_layout_matches_float64(leading_shape, is_transposed, bias_step):
    x = torch.randn(8, *leading_shape).movedim(0, -1) if is_transposed else torch.randn(*leading_shape, 8)
    weight = torch.randn(8, 6).T if is_transposed else torch.randn(6, 8)
    bias = torch.randn(6 * bias_step)[::bias_step] if bias_step else None
    with FastKernelMode():
        actual = F.linear(x, weight, bias)
    expected = x.double() @ weight.double().T + (bias if bias_step else 0)
    torch.testing.assert_close(actual, expected.float())
    assert actual.is_contiguous()


@torch.no_grad()
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("options", [{}, {"stride": 2}, {"padding": 1}, {"groups": 2}, {"bias": False}])
def test_fast_pointwise_convolution_matches_float64(options, memory_format):
    layer = nn.Conv2d(8, 6, 1, **options)
    x = torch.randn(2, 8, 5, 4).to(memory_format=memory_format)
    with FastKernelMode():
        actual = layer(x)
    torch.testing.assert_close(actual, layer.double()(x.double()).float())


@pytest.mark.skipif(not can_use_onednn("cpu"), reason="needs oneDNN")
@pytest.mark.parametrize(
    ("context", "expected"), [(torch.no_grad(), True), (torch.enable_grad(), False), (torch.autocast("cpu"), False)]
)
def test_fast_linear_uses_onednn_only_for_float32_inference(context, expected):
    with torch.no_grad(), context, profile() as profiler, FastKernelMode():
        nn.Linear(8, 6)(torch.randn(70, 8))
    assert any(event.name == "mkldnn::_linear_pointwise" for event in profiler.events()) == expected


@given(
    leading_shape=st.sampled_from([(), (0,), (1,), (5,), (2, 3)]),
    is_transposed=st.booleans(),
    is_frozen=st.booleans(),
    has_bias=st.booleans(),
)
def test_large_linear_values_and_gradients_match_float64(leading_shape, is_transposed, is_frozen, has_bias):
    x = torch.randn(8, *leading_shape).movedim(0, -1).requires_grad_()
    weight = (torch.randn(8, 6).T if is_transposed else torch.randn(6, 8)).requires_grad_(not is_frozen)
    bias = torch.randn(6, requires_grad=True) if has_bias else None
    inputs = [tensor for tensor in (x, weight, bias) if tensor is not None and tensor.requires_grad]
    with mock.patch.object(kernels, "MIN_LARGE_WEIGHT_SIZE", 0), FastKernelMode():
        actual = F.linear(x, weight, bias)
        with torch.no_grad():
            inferred = F.linear(x, weight, bias)
    expected = (x.double() @ weight.double().T + (bias if has_bias else 0)).float()
    torch.testing.assert_close([actual, inferred], [expected, expected])
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), inputs) for y in (actual, expected)))


@pytest.mark.skipif(not can_use_onednn("cpu"), reason="needs oneDNN")
def test_large_frozen_linear_backward_uses_onednn(monkeypatch):
    monkeypatch.setattr(kernels, "MIN_LARGE_WEIGHT_SIZE", 48)
    x = torch.randn(3, 8, requires_grad=True)
    with FastKernelMode():
        y = nn.Linear(8, 6).requires_grad_(False)(x)
    with profile() as profiler:
        y.sum().backward()
    assert any("mkldnn_linear_backward" in event.name for event in profiler.events())


@pytest.mark.slow
@torch.no_grad()
def test_compiled_model_in_fast_mode_has_no_graph_break():
    network = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Linear(9, 4))
    x = torch.randn(2, 3, 9, 9)
    with FastKernelMode():
        actual = torch.compile(network, fullgraph=True, backend="eager")(x)
    torch.testing.assert_close(actual, network(x))


@pytest.mark.parametrize(("device_type", "expected"), [("cpu", True), ("cuda", False), ("mps", False)])
def test_fast_kernels_intercept_operators_only_on_cpu(device_type, expected):
    with use_fast_kernels(torch.device(device_type)):
        assert has_torch_function([torch.zeros(1)]) == expected
