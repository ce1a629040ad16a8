"""The int8 gradient of a large dense head gives the screen nearly the estimates of the exact one."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import cfxlab
from cfxlab.cells.query import Ask, Level, Query
from cfxlab.cells.scoring import quantized_gradients, scorers
from cfxlab.cells.scoring.engine import Engine
from cfxlab.utils.devices import can_use_onednn
from tests.support import set_cpu_policy

pytestmark = pytest.mark.skipif(not can_use_onednn("cpu"), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def _treat_hidden_layers_as_large(monkeypatch):
    for module in (quantized_gradients, scorers):
        monkeypatch.setattr(module, "MIN_LARGE_WEIGHT_SIZE", 64 * 64)


def create_head(is_convolutional=False):
    first_layers = [nn.Conv2d(16, 64, 3), nn.Flatten()] if is_convolutional else [nn.Flatten(), nn.Linear(144, 64)]
    return nn.Sequential(*first_layers, nn.Tanh(), nn.Linear(64, 64, bias=False), nn.Tanh(), nn.Linear(64, 3)).eval()


def request_estimates():
    return (yield Ask(Level.SLOPE, (), np.arange(81, dtype=np.int32)))


@pytest.mark.parametrize("is_convolutional", [False, True])
@pytest.mark.parametrize("is_inference_head", [False, True])
def test_quantized_estimates_match_float64_gradient(is_convolutional, is_inference_head):
    with torch.inference_mode(is_inference_head):
        head = create_head(is_convolutional)
    maps = torch.randn(2, 16, 3, 3)
    maps[1, :, 0, 0] = maps[0, :, 0, 0]  # so that pair 0 changes nothing
    engine = Engine(head, maps[0])
    (actual,) = engine.run([(Query(maps.unbind, 9, 1, 0), request_estimates())])

    query, distractor = maps.double().flatten(2)
    weights = {name: weight.detach().double() for name, weight in head.named_parameters()}

    def compute_log_odds(cells):
        (logits,) = torch.func.functional_call(head, weights, cells.view(1, 16, 3, 3))
        return logits[0] - logits[1:].logsumexp(0)

    gradient, log_odds = torch.func.grad_and_value(compute_log_odds)(query)
    changes = torch.einsum("di,dij->ij", gradient, distractor[:, None] - query[..., None]).flatten().numpy()
    relative_error = np.linalg.norm(actual[:, 0] - float(log_odds) - changes) / np.linalg.norm(changes)
    assert 1e-4 < relative_error < 0.06  # float32 would be below the lower bound
    assert actual[0, 0] == pytest.approx(float(log_odds), abs=1e-5)


def test_quantized_layers_follow_new_weights_and_release_head(monkeypatch):
    set_cpu_policy(monkeypatch, max_exhaustive_cost=0)
    head = create_head()
    maps = torch.randn(9, 16, 3, 3)
    for _ in range(2):
        target = int(head(maps[:1]).argmin())
        expected, actual = (
            cfxlab.swap_cells(head, maps[0], maps[1:], target, solver=solver) for solver in ("greedy", "screened")
        )
        assert expected.edits and actual.edits == expected.edits
        with torch.no_grad():
            head[1].weight.neg_()
    reference = weakref.ref(head)
    del head
    gc.collect()
    assert reference() is None
