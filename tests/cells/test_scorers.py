"""Every exact scorer matches `PlainScorer`."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from timm.models.vgg import ConvMlp
from torch import nn
from torch.nn import functional as F
from torchvision.models.resnet import BasicBlock, Bottleneck

from cfxlab.cells.greedy import Greedy
from cfxlab.cells.objective import BonusInputs, CellLoss, select_allowed_pairs
from cfxlab.cells.query import Query
from cfxlab.cells.scoring.engine import Engine
from cfxlab.cells.scoring.matmul import QuantizedMatmul
from cfxlab.cells.scoring.scorers import IncrementalScorer, PlainScorer, select_scorer
from cfxlab.utils.devices import can_use_onednn, has_bfloat16
from tests.support import randomize_batch_norm


class FunctionalHead(nn.Module):
    """A head that uses functional operators and tensor methods."""

    def __init__(self, cell_count):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3, padding="same")
        self.pooled = nn.Linear(8, 5)
        self.flat = nn.Linear(8 * cell_count, 5)

    def forward(self, x):
        y = x + F.gelu(self.conv(x))
        return self.pooled(y.mean((2, 3))) + self.flat(y.reshape(y.size(0), -1))


class SelfAddition(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3, padding=1)

    def forward(self, x):
        y = self.conv(x)
        return y + y


class SizeDependentBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3, padding=1)
        self.norm = nn.BatchNorm2d(8)

    def forward(self, x):
        x = self.norm(self.conv(x))
        if x.shape[2] > 3:
            x = x.relu()
        return F.silu(x) if x.size(3) % 2 else x


def create_pooled_layers(width=8):
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 5)]


HEADS = {
    "linear": lambda h, w: [nn.Flatten(), nn.Linear(8 * h * w, 16), nn.ReLU(True), nn.Dropout(), nn.Linear(16, 5)],
    "pool": lambda h, w: create_pooled_layers(),
    "fixed pool": lambda h, w: [nn.BatchNorm2d(8), nn.ReLU(True), nn.AvgPool2d((h, w)), nn.Flatten(), nn.Linear(8, 5)],
    "bottlenecks": lambda h, w: [Bottleneck(8, 2), Bottleneck(8, 2), *create_pooled_layers()],
    "downsample": lambda h, w: [
        BasicBlock(8, 6, 2, nn.Sequential(nn.Conv2d(8, 6, 1, 2), nn.BatchNorm2d(6))),
        *create_pooled_layers(6),
    ],
    "dilated": lambda h, w: [nn.Conv2d(8, 4, (3, 1), padding=(2, 1), dilation=2), nn.SiLU(), *create_pooled_layers(4)],
    "max pool after": lambda h, w: [
        nn.Conv2d(8, 8, 3, padding=1),
        nn.AdaptiveMaxPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 5),
    ],
    "identities": lambda h, w: [
        nn.Conv2d(8, 8, 3, 1, 1),
        nn.Identity(),
        nn.Dropout(),
        nn.ReLU(),
        *create_pooled_layers(),
    ],
    "self addition": lambda h, w: [SelfAddition(), *create_pooled_layers()],
    "branches on size": lambda h, w: [SizeDependentBlock(), *create_pooled_layers()],
    "kernel of the map's size": lambda h, w: [nn.Conv2d(8, 6, (h, w)), nn.ReLU(True), nn.Conv2d(6, 5, 1), nn.Flatten()],
    "functional": lambda h, w: [FunctionalHead(h * w)],
}


@pytest.mark.parametrize("head_name", HEADS)
@given(
    height=st.integers(1, 6),
    width=st.integers(2, 6),
    state_count=st.integers(1, 3),
    edit_count=st.integers(1, 40),
    seed=st.integers(0, 999),
    same_cell=st.booleans(),
)
@torch.no_grad()
def test_incremental_scorer_any_edits_match_plain_logits(
    head_name, height, width, state_count, edit_count, seed, same_cell
):
    torch.manual_seed(seed)
    head = randomize_batch_norm(nn.Sequential(*HEADS[head_name](height, width)))
    maps = torch.randn(state_count, 8, height, width)
    rng = np.random.default_rng(seed)
    states = rng.integers(state_count, size=edit_count)
    cells = rng.integers(height * width, size=edit_count)
    values = torch.randn(edit_count, 8)
    if same_cell:
        states[:] = states[0]
        cells[:] = cells[0]
    scorer = select_scorer(head, maps[0])
    plain = PlainScorer(head, maps[0])
    assert isinstance(scorer, IncrementalScorer)
    expected = plain.compute_logits(plain.join_bases(plain.compute_bases(maps)), states, cells, values)
    torch.testing.assert_close(
        scorer.compute_logits(scorer.join_bases(scorer.compute_bases(maps)), states, cells, values.clone()),
        expected,
        atol=2e-5,
        rtol=1e-4,
    )


def run_search(head, maps, target, scorer=None, max_edits=4):
    query = Query(maps.unbind, maps[0, 0].numel(), len(maps) - 1, target)
    engine = Engine(head, maps[0], scorer)
    bonus_inputs = BonusInputs((query.cell_count, query.source_count), None, None)
    table = engine.create_table(bonus_inputs, select_allowed_pairs(bonus_inputs, 1), CellLoss())
    return engine.run([(query, Greedy(max_edits=max_edits).search(table))])[0]


@given(
    head_name=st.sampled_from(["linear", "bottlenecks", "functional"]),
    distractor_count=st.integers(1, 4),
    seed=st.integers(0, 999),
    low_precision=st.booleans(),
)
def test_incremental_scorer_search_matches_plain_edits(head_name, distractor_count, seed, low_precision):
    torch.manual_seed(seed)
    head = randomize_batch_norm(nn.Sequential(*HEADS[head_name](3, 4)))
    maps = torch.randn(1 + distractor_count, 8, 3, 4) * 3
    target = int(head(maps[:1].clone()).argmin())
    scorer = select_scorer(head, maps[0])
    scorer.has_low_precision = low_precision
    assert (
        run_search(head, maps, target, scorer).edits == run_search(head, maps, target, PlainScorer(head, maps[0])).edits
    )


class ValueDependentHead(nn.Module):
    def forward(self, x):
        return x.amax((2, 3)) if x.sum() > -1e9 else x


class ConditionalNegation(nn.Module):
    def __init__(self, condition):
        super().__init__()
        self.condition = condition

    def forward(self, x):
        return -x if self.condition(x) else x


@pytest.mark.parametrize(
    "condition", [lambda x: x.max() > 99, lambda x: x.max().item() > 99, lambda x: x[x > 99].size(0)]
)
def test_select_scorer_value_dependent_branch_returns_plain_scorer(condition):
    head = nn.Sequential(nn.Conv2d(8, 8, 1), ConditionalNegation(condition), *create_pooled_layers())
    assert type(select_scorer(head, torch.randn(8, 3, 3))) is PlainScorer


def test_select_scorer_timm_vgg_head_is_dense():
    head = nn.Sequential(ConvMlp(8, 16, kernel_size=3), *create_pooled_layers(16)).eval()
    maps = torch.randn(3, 8, 3, 3)
    assert select_scorer(head, maps[0]).is_dense
    target = int(head(maps[:1]).argmin())
    assert run_search(head, maps, target).edits == run_search(head, maps, target, PlainScorer(head, maps[0])).edits


def test_select_scorer_unsupported_head_returns_plain_scorer():
    hooked = nn.Sequential(*create_pooled_layers())
    hooked.register_forward_hook(lambda _, __, logits: logits.flip(1))
    maps = torch.randn(3, 8, 3, 3)
    assert type(select_scorer(ValueDependentHead(), maps[0])) is PlainScorer
    assert type(select_scorer(nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten()), maps[0])) is PlainScorer
    target = int(hooked(maps[:1]).argmin())
    assert (
        run_search(hooked, maps, target).edits == run_search(hooked, maps, target, PlainScorer(hooked, maps[0])).edits
    )


needs_bfloat16 = pytest.mark.skipif(not has_bfloat16("cpu"), reason="this processor has no bfloat16")
needs_int8 = pytest.mark.skipif(not can_use_onednn("cpu"), reason="this processor has no int8 matrix multiplication")
parametrize_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=needs_bfloat16)]
)


@needs_int8
@parametrize_dtype
@given(row_count=st.integers(1, 150), signed=st.booleans(), relu=st.booleans(), seed=st.integers(0, 999))
def test_quantized_matmul_any_scale_is_accurate_and_batch_independent(dtype, row_count, signed, relu, seed):
    torch.manual_seed(seed)
    weight = torch.randn(48, 96)
    x = torch.randn(row_count, 96) * 10 ** (torch.rand(row_count, 1) * 12 - 6)
    x = (x if signed else x.relu()).to(dtype)
    x[row_count // 2 :: 7] = 0
    matmul = QuantizedMatmul(weight)
    expected = x.float() @ weight.T
    actual = matmul(x, relu=relu, low_precision=True, signed=signed)
    assert ((actual - (expected.relu() if relu else expected)).norm(dim=1) <= 0.03 * expected.norm(dim=1)).all()
    assert torch.equal(matmul(x[:1], relu=relu, low_precision=True, signed=signed), actual[:1])


@needs_int8
@parametrize_dtype
@pytest.mark.parametrize("signed", [False, True])
def test_quantized_matmul_extreme_values_do_not_overflow(dtype, signed):
    weight = torch.tensor([[1.0], [-1.0]]).repeat(24, 256)
    x = torch.ones(16, 256, dtype=dtype)
    actual = QuantizedMatmul(weight)(x, low_precision=True, signed=signed)
    torch.testing.assert_close(actual.float(), x.float() @ weight.T, rtol=0.02, atol=0)


@needs_int8
@torch.no_grad()
def test_low_precision_logits_are_independent_of_batch():
    torch.manual_seed(0)
    head = randomize_batch_norm(nn.Sequential(Bottleneck(64, 16), Bottleneck(64, 16), *create_pooled_layers(64)))
    maps = torch.randn(2, 64, 5, 5)
    scorer = select_scorer(head, maps[0])
    values = torch.randn(12, 64)
    states = np.repeat([0, 1], 6)
    cells = np.repeat([7, 24], 6)
    mixed_batch = scorer.compute_logits(
        scorer.join_bases(scorer.compute_bases(maps, True)), states, cells, values.clone(), True
    )
    single_state = scorer.compute_logits(
        scorer.join_bases(scorer.compute_bases(maps[:1], True)), states[:6], cells[:6], values[:6].clone(), True
    )
    torch.testing.assert_close(single_state, mixed_batch[:6], atol=1e-5, rtol=1e-5)


class LargeHead(nn.Module):
    """An untraceable head whose logits are so large that bfloat16 rounds most edits to the same value."""

    def __init__(self, float32_only=False):
        super().__init__()
        self.hidden = nn.Linear(72, 1 << 15)
        self.last = nn.Linear(1 << 15, 2)
        self.float32_only = float32_only
        nn.init.constant_(self.last.bias, 64)

    def forward(self, x):
        hidden = self.hidden(x.flatten(1)).relu()
        if hidden.isnan().any() or (self.float32_only and hidden.dtype != torch.float32):
            raise TypeError("float32 only")
        return self.last(hidden)


@needs_bfloat16
@pytest.mark.parametrize("float32_only", [False, True])
def test_plain_scorer_large_head_uses_low_precision_with_same_edits(float32_only):
    for seed in range(6):
        torch.manual_seed(seed)
        head = LargeHead(float32_only)
        maps = torch.randn(4, 8, 3, 3)
        target = int(head(maps[:1]).argmin())
        scorer = select_scorer(head, maps[0])
        assert (type(scorer), scorer.has_low_precision) == (PlainScorer, not float32_only)
        assert (
            run_search(head, maps, target, scorer).edits
            == run_search(head, maps, target, PlainScorer(head, maps[0])).edits
        )
