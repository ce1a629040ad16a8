"""Determine whether a network's class scores are logits, a softmax, or independent probabilities."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from cfxlab.errors import require
from cfxlab.models.adapters.adapter import ActivationRecorder, Adapter
from cfxlab.models.adapters.black_box import BlackBoxNetwork, ExportedNetwork
from cfxlab.models.adapters.output_format import is_distribution

# Logits may lie in [0, 1] on the probe images, but leave that range on inputs scaled by these factors.
INPUT_SCALE_FACTORS = (-1, 30, -30, 1000, -1000)
MAX_QUANTIZATION_STEP = 0.01  # of probabilities stored in 8 bits, or rounded to two decimals
HALF_PRECISION_TOLERANCE = 2**-7  # of the sum of a softmax in bfloat16
MAX_SOFTMAX_SUM = 1.5  # above this, a softmax ran over several groups of outputs
PERCENT_SCALE = 100
KEY_HINT = "Make it return logits or probabilities, or set model.probabilities=false if they are logits."


def detect_activation(
    adapter: Adapter, network: nn.Module, inputs: Tensor, *, probabilities: bool | None, multi_label: bool | None
) -> str | None:
    """Return "softmax" for a distribution over classes, "sigmoid" for independent probabilities, or None for logits.

    Args:
        adapter: An adapter that selects the network's class scores.
        network: The user's network, in eval mode.
        inputs: A batch of network inputs.
        probabilities: True if the user stated that the scores are probabilities, otherwise None.
        multi_label: Whether each score is an independent binary label, if the user stated that.

    Raises:
        UserError: If the scores are none of these, or if nothing shows which they are.
    """
    with ActivationRecorder() as recorder:
        scores = adapter.select_scores(network(inputs))
    operation = recorder.name if recorder.has_output(scores) else None
    if isinstance(network, BlackBoxNetwork) and network.final_operations:
        operation = network.final_operations[adapter.output_path[0]]
        if operation == "softmax" and scores.sum(1).max() > MAX_SOFTMAX_SUM:
            operation = None
    if operation in ("softmax", "sigmoid"):
        return operation
    if is_distribution(scores):
        return "sigmoid" if multi_label else "softmax"
    require(
        not probabilities or _is_in_unit_range(scores),
        "model.probabilities is true, but the model returns scores outside [0, 1].",
    )
    if not probabilities and (operation == "linear" or is_distribution(scores.exp())):
        return None

    is_derived = operation is None and _derives_from_activation(adapter, network, inputs, recorder)
    probe_scores = _compute_probe_scores(adapter, network, inputs, scores)
    if not probabilities and not _is_in_unit_range(probe_scores):
        require(
            not is_derived and not is_distribution(scores / PERCENT_SCALE),
            f"The model rescales the output of a softmax or sigmoid to scores outside [0, 1]. {KEY_HINT}",
        )
        return None
    if not multi_label and _is_quantized_distribution(probe_scores):
        return "softmax"
    # These types hide their calls from `ActivationRecorder`.
    hides_calls = any(isinstance(layer, BlackBoxNetwork | ExportedNetwork) for layer in network.modules())
    require(
        probabilities or is_derived or hides_calls or scores.shape[1] == 1,
        "The model's scores stay within [0, 1], but come from no softmax or sigmoid. Set model.probabilities=true if "
        "they are probabilities, or false if they are logits.",
    )
    return "sigmoid"


def _is_in_unit_range(scores: Tensor) -> bool:
    return not bool(((scores < 0) | (scores > 1)).any())


def _compute_probe_scores(adapter: Adapter, network: nn.Module, inputs: Tensor, scores: Tensor) -> Tensor:
    """Return `scores`, followed by the finite score rows of scaled `inputs` until a score leaves [0, 1]."""
    for factor in INPUT_SCALE_FACTORS:
        if _is_in_unit_range(scores):
            with suppress(Exception):  # user code may reject such inputs
                scores = torch.cat([scores, adapter.select_scores(network(factor * inputs))])
    return scores[scores.isfinite().all(1)]


def _is_quantized_distribution(scores: Tensor) -> bool:
    """Return whether each row of `scores` in [0, 1] sums to 1, within the error that the grid of its values allows."""
    if scores.shape[1] == 1 or not _is_in_unit_range(scores) or not scores.any():
        return False
    step = torch.cat([scores.flatten(), scores.new_zeros(1)]).unique().diff().min().clamp_max(MAX_QUANTIZATION_STEP)
    error = scores.sum(1) - 1
    # Any score may have been rounded down, but only a nonzero one may have been rounded up.
    max_deficit = HALF_PRECISION_TOLERANCE + step * scores.shape[1]
    max_excess = HALF_PRECISION_TOLERANCE + step * scores.count_nonzero(1) / 2
    return bool(((error >= -max_deficit) & (error <= max_excess)).all())


class _NanInjector(ActivationRecorder):
    """A context in which the recorded call with the index `call_index` returns NaN."""

    def __init__(self, call_index: int) -> None:
        super().__init__()
        self.call_index = call_index

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_next = self.call_count == self.call_index
        output = super().__torch_function__(func, types, args, kwargs)
        return output.fill_(torch.nan) if is_next and self.call_count > self.call_index else output


def _derives_from_activation(
    adapter: Adapter, network: nn.Module, inputs: Tensor, recorder: ActivationRecorder
) -> bool:
    """Return whether the scores are computed from a final softmax or sigmoid that has one value for each of them."""
    if recorder.name not in ("softmax", "sigmoid"):
        return False
    with suppress(Exception), _NanInjector(recorder.call_count - 1):  # user code may reject NaN
        scores = adapter.select_scores(network(inputs))
        return scores.numel() == recorder.output.numel() and bool(scores.isnan().any())
    return False
