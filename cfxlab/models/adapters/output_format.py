"""Locate the class scores in the output of a network or a head, and convert probabilities back to logits."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

type OutputPath = tuple[str | int, ...]  # the keys, attribute names or indices that lead to a tensor in an output

MIN_PROBABILITY = torch.finfo(torch.float32).tiny  # below this, a float32 probability loses precision
MAX_PROBABILITY = 1 - 2**-24  # the largest float32 below 1
MAX_NESTING_DEPTH = 3
SUM_TOLERANCE = 1e-3


def find_tensors(output: Any, max_depth: int = MAX_NESTING_DEPTH) -> dict[OutputPath, Tensor]:
    """Return each tensor in `output` by its path, through at most `max_depth` levels of containers and objects."""
    if isinstance(output, Tensor):
        return {(): output}
    if max_depth == 0:
        return {}
    return {
        (key, *path): tensor
        for key, child in _get_children(output).items()
        for path, tensor in find_tensors(child, max_depth - 1).items()
    }


def find_score_paths(
    output: Any, has_score_shape: Callable[[Tensor], bool], max_depth: int = MAX_NESTING_DEPTH
) -> list[OutputPath]:
    """Return the paths of the floating-point tensors that may be class scores.

    Args:
        output: A tensor, or a mapping, sequence or object that holds tensors.
        has_score_shape: Returns whether a tensor's shape is acceptable for class scores.
        max_depth: The number of container levels to search.

    Returns:
        The paths of the acceptable tensors named `logits` if there are any, otherwise of all acceptable tensors.
    """
    tensors = find_tensors(output, max_depth)
    paths = [path for path, tensor in tensors.items() if tensor.is_floating_point() and has_score_shape(tensor)]
    return [path for path in paths if path[-1:] == ("logits",)] or paths


def select_output(output: Any, path: OutputPath) -> Any:
    """Return the value at `path` in `output`."""
    for key in path:
        output = output[key] if isinstance(key, int) or isinstance(output, Mapping) else getattr(output, key)
    return output


def is_distribution(scores: Tensor, tolerance: float = SUM_TOLERANCE) -> bool:
    """Return whether each row of `scores` [n, classes > 1] is non-negative and sums to 1 within `tolerance`."""
    return scores.shape[1] > 1 and bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < tolerance).all())


def invert_sigmoid(probabilities: Tensor) -> Tensor:
    """Return finite logits whose sigmoid is `probabilities`."""
    return probabilities.clamp(MIN_PROBABILITY, MAX_PROBABILITY).logit()


def invert_softmax(probabilities: Tensor) -> Tensor:
    """Return finite logits whose softmax is `probabilities`."""
    return probabilities.clamp_min(MIN_PROBABILITY).log()


def _get_children(output: Any) -> Mapping[Any, Any]:
    if isinstance(output, Mapping):
        return output
    if isinstance(output, tuple | list):
        return dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    # `logits` may be a property, which is in neither `__dict__` nor `__slots__`.
    names = [*getattr(output, "__dict__", ()), *getattr(output, "__slots__", ()), "logits"]
    return {name: getattr(output, name, None) for name in names if not name.startswith("_")}
