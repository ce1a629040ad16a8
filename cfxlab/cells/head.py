"""Validate the head that a user passes to `swap_cells`, and adapt it to the search.

The search needs a float32 module that maps feature maps [n, d, h, w] to logits [n, classes], and processes each map
independently. A user's head may also be wrapped by `DataParallel` or `torch.compile`, be in training mode, return its
logits inside a tuple, a dict or an object, end in a softmax, or return one score for two classes.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cfxlab.cells.scoring.reuse import OperatorLog
from cfxlab.cells.scoring.tracing import get_layer_type
from cfxlab.errors import UserError, require, require_number, summarize_error
from cfxlab.models.adapters.output_format import (
    MIN_PROBABILITY,
    OutputPath,
    find_score_paths,
    invert_sigmoid,
    invert_softmax,
    is_distribution,
    select_output,
)

SOFTMAX_SUM_TOLERANCE = 1e-4
# An affine transform of the query's map, which yields a second, unrelated input.
PROBE_OFFSET = 0.3
PROBE_SCALE = -1.7
# The tolerated difference between the query's logits alone and in a batch.
BATCH_RELATIVE_TOLERANCE = 1e-2
BATCH_ABSOLUTE_TOLERANCE = 1e-5


def unwrap_head(head: nn.Module) -> nn.Module:
    """Remove any `DataParallel` or `torch.compile` wrappers, which would hide the layers of `head` from the scorer."""
    require(isinstance(head, nn.Module), f"head must be an nn.Module, but is a {type(head).__name__}.")
    if get_layer_type(head) is nn.DataParallel:
        return unwrap_head(head.get_submodule("module"))
    if hasattr(head, "_orig_mod") and not (head._forward_hooks or head._forward_pre_hooks):
        return unwrap_head(head.get_submodule("_orig_mod"))
    return head


def get_float32_device(head: nn.Module, default: torch.device) -> torch.device:
    """Return the device of the weights of `head`, or `default` if it has none. Reject weights that are not float32."""
    weights = [*head.parameters(), *head.buffers()]
    for weight in weights:
        if weight.is_floating_point() and weight.dtype != torch.float32:
            raise UserError(f"head must be float32, but has {weight.dtype} weights. Pass head.float().")
    return weights[0].device if weights else default


@contextmanager
def use_eval_mode(head: nn.Module) -> Iterator[None]:
    """Put `head` in evaluation mode and disable compilation. Restore both on exit."""
    # Set the flags directly, because an overridden `eval()` may have side effects that cannot be undone.
    training_layers = [layer for layer in head.modules() if getattr(layer, "training", False)]
    for layer in training_layers:
        layer.training = False
    try:
        # A compiled submodule would be recompiled for each batch size. There is none unless Dynamo is imported.
        with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext():
            yield
    finally:
        for layer in training_layers:
            layer.training = True


class LogitHead(nn.Module):
    """An adapter that converts the output of a head to a tensor of logits.

    Args:
        head: The user's head.
        score_path: The path of the class scores [n, classes] in its output. A single score is that of class 1 against
            class 0.
        returns_probabilities: Whether the scores are the output of a softmax, or of a sigmoid for a single score.
    """

    def __init__(self, head: nn.Module, score_path: OutputPath, *, returns_probabilities: bool) -> None:
        super().__init__()
        self.head = head
        self.score_path = score_path
        self.returns_probabilities = returns_probabilities

    def forward(self, maps: Tensor) -> Tensor:
        """Return the logits [n, classes] of `maps` [n, d, h, w]."""
        return self.extract_logits(self.head(maps))

    def extract_logits(self, output: Any) -> Tensor:
        """Convert an `output` of the user's head to logits [n, classes]."""
        scores = select_output(output, self.score_path)
        if scores.shape[1] == 1:
            return F.pad(invert_sigmoid(scores) if self.returns_probabilities else scores, (1, 0))
        return invert_softmax(scores) if self.returns_probabilities else scores


def create_logit_head(head: nn.Module, example: Tensor, target: int) -> tuple[nn.Module, Tensor, OperatorLog]:
    """Run `head` on one map, detect the format of its output, and validate `target`.

    Args:
        head: The user's head.
        example: The query's feature map [d, h, w].
        target: The index of the target class.

    Returns:
        A module that returns logits, which is `head` itself if it already does; the logits [1, classes] of `example`;
        and the log of that forward pass.
    """
    # 1. Run the head.
    maps = _stack_maps(example)
    with _wrap_forward_errors(f"The head does not take maps of shape {list(example.shape)}"), OperatorLog(maps) as log:
        output = head(maps)

    # 2. Locate the class scores in its output.
    score_path = _find_score_path(output)
    scores = select_output(output, score_path)
    require(
        scores.ndim == 2 and len(scores) == 1 and scores.shape[1] > 0,
        f"The head must return [n, classes], but returns {list(scores.shape)} for one map.",
    )
    require_number("target", target, 0, max(scores.shape[1], 2) - 1, integer=True)
    require(scores.isfinite().all(), "The head returns NaN or infinity on the query.")
    ends_in_sigmoid = log.get_producer_name(scores) in ("sigmoid", "sigmoid_")
    if scores.shape[1] == 1:
        require(
            not ends_in_sigmoid or 0 < scores.item() < 1,
            "The head ends in a sigmoid that rounds to 0 or 1, so edits cannot be ranked. Pass the head without its "
            "sigmoid.",
        )
        logit_head = LogitHead(head, score_path, returns_probabilities=ends_in_sigmoid)
        return logit_head, logit_head.extract_logits(output), log
    require(
        not ends_in_sigmoid,
        "The head ends in a sigmoid, which scores each class independently, but a cell swap needs mutually exclusive "
        "classes. If they are, pass the head without its sigmoid. To turn one label on or off, make the head return "
        "only that label's column.",
    )

    # 3. Detect a softmax. Logits may sum to 1 on one map by chance, so confirm it on a second map.
    returns_probabilities = is_distribution(scores, SOFTMAX_SUM_TOLERANCE)
    if returns_probabilities:
        probe_output = head(_stack_maps(PROBE_OFFSET + PROBE_SCALE * example))
        returns_probabilities = is_distribution(select_output(probe_output, score_path), SOFTMAX_SUM_TOLERANCE)
    require(
        not returns_probabilities or scores[0, target] >= MIN_PROBABILITY,
        f"The head ends in a softmax that rounds the probability of target={target} to 0, so edits cannot be ranked. "
        "Pass the head without its softmax.",
    )
    if scores is output and not returns_probabilities:
        return head, scores, log
    logit_head = LogitHead(head, score_path, returns_probabilities=returns_probabilities)
    return logit_head, logit_head.extract_logits(output), log


def require_independent_rows(head: nn.Module, example: Tensor, logits: Tensor) -> None:
    """Reject a `head` that does not return the same `logits` [1, classes] for `example` [d, h, w] within a batch."""
    with _wrap_forward_errors("The head takes one map but not a batch of them, so its batch size may be fixed"):
        maps = _stack_maps(example, example.roll(1, 0), example.flip(0, 2))
        batch_logits = head(maps)
    require(
        batch_logits.shape == (len(maps), logits.shape[1]),
        f"The head must return [n, classes], but returns {list(batch_logits.shape)} for three maps.",
    )
    tolerance = BATCH_RELATIVE_TOLERANCE * logits.abs().max() + BATCH_ABSOLUTE_TOLERANCE
    require(
        (batch_logits[:1] - logits).abs().max() <= tolerance,
        "The head returns other logits in a batch than for the query alone. It must process each map independently "
        "and be deterministic, so disable any dropout that stays active in evaluation mode.",
    )


def _stack_maps(*maps: Tensor) -> Tensor:
    """Stack `maps` into a contiguous copy, since a head may call `view` on its input, or overwrite it."""
    return torch.stack(maps).contiguous()


@contextmanager
def _wrap_forward_errors(message: str) -> Iterator[None]:
    """Convert an error in the user's `forward`, except out-of-memory, to a `UserError` that starts with `message`."""
    try:
        yield
    except torch.OutOfMemoryError, MemoryError:
        raise
    except Exception as error:
        raise UserError(f"{message}: {summarize_error(error)}") from error


def _find_score_path(output: Any) -> OutputPath:
    """Return the path of the class scores in a head's `output`: its `logits`, or else its only matrix."""
    if isinstance(output, Tensor):
        return ()
    if not isinstance(output, Mapping) and isinstance(getattr(output, "logits", None), Tensor):
        return ("logits",)  # of any shape, so that a wrong shape is reported instead of another tensor being used
    paths = find_score_paths(output, lambda tensor: tensor.ndim == 2, max_depth=1)
    require(
        len(paths) == 1,
        f"The head returns a {type(output).__name__} with {len(paths)} tensors that could be its logits "
        "[n, classes]. Make it return the logits alone, or under the name `logits`.",
    )
    return paths[0]
