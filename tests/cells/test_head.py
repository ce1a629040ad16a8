"""`swap_cells` on heads in the styles that users write, and on heads that change between calls."""

import copy
import gc
import weakref
from collections import namedtuple
from dataclasses import dataclass
from types import MethodType, SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

import cfxlab
from cfxlab.cells import swap
from cfxlab.cells.scoring.scorers import IncrementalScorer
from tests.cells.test_reference import run_brute_force_search


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3, 1, 1)
        self.relu = nn.LeakyReLU()
        self.drop = nn.Dropout()
        self.fc = nn.Linear(72, 4)
        self.max_activation = 1e9

    def forward(self, x):
        x = self.relu(self.conv(x).clamp(max=self.max_activation))
        return self.fc(self.drop(x.view(x.size(0), -1)))


class PostprocessedHead(nn.Module):
    def __init__(self, head, postprocess):
        super().__init__()
        self.head = head
        self.postprocess = postprocess

    def forward(self, x):
        return self.postprocess(self.head(x), x)


@dataclass
class Output:
    hidden: torch.Tensor
    logits: torch.Tensor


@pytest.fixture
def head():
    return Head().eval().requires_grad_(False)


@pytest.fixture
def task(head):
    """A query, distractors and target. The query's values are so small that clamping to 1 affects only the edits."""
    query = torch.rand(8, 3, 3) - 0.5
    distractors = 3 * torch.randn(2, 8, 3, 3)
    return query, distractors, int(head(query[None]).argmin())


@pytest.fixture
def scorers(monkeypatch):
    """Weak references to the scorers that `swap_cells` creates."""
    references = []
    select_scorer = swap.select_scorer

    def record_scorer(*args):
        scorer = select_scorer(*args)
        references.append(weakref.ref(scorer))
        return scorer

    monkeypatch.setattr(swap, "select_scorer", record_scorer)
    return references


def compile_in_place(head):
    head.compile(backend=reject_compilation)
    return head


def reject_compilation(graph, inputs):
    raise AssertionError("the search must not compile")


WRAPPERS = {
    "softmax": lambda head: nn.Sequential(head, nn.Softmax(1)),
    "log softmax": lambda head: nn.Sequential(head, nn.LogSoftmax(1)),
    "manual softmax": lambda head: PostprocessedHead(head, lambda y, x: y.exp() / y.exp().sum(1, keepdim=True)),
    "softmax in a dict": lambda head: PostprocessedHead(head, lambda y, x: {"p": F.softmax(y, -1), "maps": x}),
    "tuple": lambda head: PostprocessedHead(head, lambda y, x: (x, y, None)),
    "named tuple": lambda head: PostprocessedHead(head, lambda y, x: namedtuple("Out", "aux logits")(-y, y)),
    "dict": lambda head: PostprocessedHead(head, lambda y, x: {"hidden": x.flatten(1), "logits": y}),
    "dataclass": lambda head: PostprocessedHead(head, lambda y, x: Output(x.flatten(1), y)),
    "object": lambda head: PostprocessedHead(head, lambda y, x: SimpleNamespace(scores=y)),
    "parallel": nn.DataParallel,
    "compiled": lambda head: torch.compile(nn.DataParallel(head), backend=reject_compilation),
    "compiled part": lambda head: nn.Sequential(torch.compile(head, backend=reject_compilation)),
    "compiled in place": compile_in_place,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_swap_cells_wrapped_head_matches_brute_force(wrapper, head, task):
    bonus_inputs = {
        "query_aux": task[0],
        "distractor_aux": task[1],
        "query_parts": task[0],
        "distractor_parts": task[1],
    }
    edits, flipped, _ = run_brute_force_search(copy.deepcopy(head), *task, 9, **bonus_inputs)
    probabilities = cfxlab.swap_cells(head, *task).probabilities
    wrapped = WRAPPERS[wrapper](head)
    for query in (task[0], task[0].permute(1, 2, 0).contiguous().permute(2, 0, 1)):  # channels first and last
        result = cfxlab.swap_cells(wrapped, query, *task[1:])
        assert (result.edits, result.flipped) == ([tuple(edit) for edit in edits], flipped)
        assert result.probabilities == pytest.approx(probabilities, abs=1e-5)


@pytest.mark.parametrize("wrapper", ["softmax", "tuple", "dict", "dataclass", "parallel", "compiled"])
def test_swap_cells_wrapped_head_reuses_one_incremental_scorer(wrapper, head, task, scorers):
    wrapped = WRAPPERS[wrapper](head)
    for scale in (1, 0.9, 0.8):
        cfxlab.swap_cells(wrapped, scale * task[0], *task[1:])
    assert [type(scorer()) for scorer in scorers] == [IncrementalScorer]


def test_swap_cells_logits_summing_to_one_are_not_probabilities():
    cells = torch.eye(2)[:, :, None, None].expand(2, 2, 1, 3)
    result = cfxlab.swap_cells(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), cells[0], cells[1:], 1)
    assert result.probabilities == pytest.approx(torch.tensor([-1, -1 / 3, 1 / 3]).sigmoid().tolist())


@pytest.mark.parametrize("postprocess", [lambda y, x: y[:, :1], lambda y, x: y[:, :1].sigmoid()])
def test_swap_cells_single_score_represents_two_classes(postprocess):
    cells = torch.tensor([-1.0, 1])[:, None, None, None].expand(2, 1, 1, 3)
    head = PostprocessedHead(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), postprocess)
    result = cfxlab.swap_cells(head, cells[0], cells[1:], 1)
    assert result.probabilities == pytest.approx(torch.tensor([-1, -1 / 3, 1 / 3]).sigmoid().tolist())


@pytest.mark.parametrize(
    ("postprocess", "message"),
    [
        (lambda y, x: (y, x.flatten(1)), "2 tensors that could be its logits"),
        (lambda y, x: None, "0 tensors that could be its logits"),
        (lambda y, x: y.sigmoid(), "without its sigmoid"),
        (lambda y, x: (1e4 * y).softmax(1), "without its softmax"),
        (lambda y, x: y.squeeze(), r"returns \[4\] for one map"),
        (lambda y, x: y.view(1, 4), "not a batch"),
        (lambda y, x: y.view(1, -1), "for three maps"),
        (lambda y, x: y + y.sum(0), "other logits in a batch"),
        (lambda y, x: y / 0, "NaN or infinity"),
        (lambda y, x: y + x, "does not take maps of shape"),
    ],
)
def test_swap_cells_unsupported_head_raises(postprocess, message, head, task):
    with pytest.raises(cfxlab.UserError, match=message):
        cfxlab.swap_cells(PostprocessedHead(head, postprocess), *task)


def clamp_input(layer, inputs):
    return inputs[0].clamp(max=1)


CHANGES = {
    "hook on the head": lambda head: head.register_forward_pre_hook(clamp_input),
    "hook on a layer": lambda head: head.conv.register_forward_pre_hook(clamp_input),
    "forward of the head": lambda head: setattr(head, "forward", lambda x: Head.forward(head, x.clamp(max=1))),
    "forward of a layer": lambda head: setattr(
        head.conv, "forward", MethodType(lambda conv, x: nn.Conv2d.forward(conv, x.clamp(max=1)), head.conv)
    ),
    "attribute": lambda head: setattr(head, "max_activation", 1),
    "attribute of a layer": lambda head: setattr(head.conv, "padding_mode", "circular"),
    "layer": lambda head: setattr(head, "relu", nn.Tanh()),
    "pruning": lambda head: prune.l1_unstructured(head.fc, "weight", 0.8),
}


@pytest.mark.parametrize("change", CHANGES)
def test_swap_cells_modified_head_matches_new_head(change, head, task, scorers):
    new_head = copy.deepcopy(head)
    original_result = cfxlab.swap_cells(head, *task)
    assert isinstance(scorers[0](), IncrementalScorer)
    CHANGES[change](head)
    CHANGES[change](new_head)
    assert (
        cfxlab.swap_cells(head, *task)
        == cfxlab.swap_cells(head, *task)
        == cfxlab.swap_cells(new_head, *task)
        != original_result
    )
    assert len(scorers) == 3


def test_swap_cells_modified_external_state_is_detected(head, task):
    external_state = {"max_activation": 1e9}
    head.relu = PostprocessedHead(head.relu, lambda y, x: y.clamp(max=external_state["max_activation"]))
    original_result = cfxlab.swap_cells(head, *task)
    external_state["max_activation"] = 1
    changed_result = cfxlab.swap_cells(head, *task)
    assert original_result != changed_result == cfxlab.swap_cells(copy.deepcopy(head), *task)


@pytest.mark.parametrize("variant", ["incremental", "plain", "softmax", "hook that references the head"])
def test_scorer_cache_deleted_head_frees_scorer_and_adds_no_attributes(variant, task, scorers):
    head = Head()
    if variant == "plain":
        head = PostprocessedHead(head, lambda y, x: y if x.sum() < 1e9 else -y)
    if variant == "softmax":
        head = WRAPPERS["softmax"](head)
    attributes = [set(vars(layer)) for layer in head.modules()]
    cfxlab.swap_cells(head, *task)
    cfxlab.swap_cells(Head(), *task)
    cfxlab.swap_cells(head, *task)
    assert len(scorers) == 2 and attributes == [set(vars(layer)) for layer in head.modules()]
    if variant == "hook that references the head":
        head.conv.register_forward_hook(MethodType(lambda *_: None, head))
    reference = weakref.ref(head)
    del head
    gc.collect()  # frees the head
    gc.collect()  # and then its scorer
    assert reference() is None and [scorer() for scorer in scorers] == [None, None]
