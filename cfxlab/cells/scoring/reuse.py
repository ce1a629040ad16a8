"""Reuse a scorer across calls of `swap_cells` with the same head, since creating one can take longer than a search.

A scorer holds the head's graph and a repacked copy of its weights, so it is valid only while the head computes the same
function. New weights, a hook, a replaced `forward`, or an attribute or a global that `forward` reads can all invalidate
it. A head is therefore identified by its behavior rather than its contents: each call runs it on the query under an
`OperatorLog`, and the scorer is reused only if that log equals the log from its creation.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cfxlab.cells.scoring.scorers import Base, IncrementalScorer, PlainScorer, Scorer

LOGIT_TOLERANCE = 1e-5  # between a cached scorer and the head, relative to the largest absolute logit


class OperatorLog(TorchFunctionMode):
    """A context manager that records torch function calls in a form that is independent of the input's values.

    Args:
        maps: The input tensor.

    Attributes:
        calls: For each call, the function's name and a description of its arguments.
    """

    def __init__(self, maps: Tensor) -> None:
        super().__init__()
        self.calls: list[tuple[str, Any]] = []
        self._producers = {id(maps): -1}  # for each tensor created in the context, the index of its call
        self._tensors = [maps]  # kept alive so that no `id` is reused

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Reading a property such as `x.T` calls the `__get__` of a descriptor that has the property's name.
        callee = getattr(func, "__self__", func) if getattr(func, "__name__", "") == "__get__" else func
        arguments = self._describe_argument((args, *kwargs.items()))
        result = func(*args, **kwargs)
        for output in result if isinstance(result, tuple | list) else (result,):
            if isinstance(output, Tensor):
                self._producers[id(output)] = len(self.calls)
                self._tensors.append(output)
        self.calls.append((getattr(callee, "__name__", None) or repr(callee), arguments))
        return result

    def get_producer_name(self, tensor: Tensor) -> str | None:
        """Return the name of the logged function that created `tensor`, or None."""
        call_index = self._producers.get(id(tensor), -1)
        return self.calls[call_index][0] if call_index >= 0 else None

    def _describe_argument(self, value: Any) -> Any:
        """Describe an intermediate tensor by its call, another by its address and version, and the rest by `repr`."""
        if isinstance(value, tuple | list):
            return [self._describe_argument(item) for item in value]
        if not isinstance(value, Tensor):
            return repr(value)
        if id(value) in self._producers:
            return self._producers[id(value)]
        address = value.data_ptr() if value.layout == torch.strided else id(value)
        return address, value.shape, 0 if value.is_inference() else value._version


@dataclass
class _CacheEntry:
    """The cached scorer of one head. It must hold no strong reference to the head, or the head would never be freed."""

    identity: tuple
    incremental_scorer: IncrementalScorer | None  # None if the head needs a `PlainScorer`, which is free to create
    has_low_precision: bool


# An entry is freed with its head. The cache never affects results.
_scorer_cache: weakref.WeakKeyDictionary[nn.Module, _CacheEntry] = weakref.WeakKeyDictionary()


@contextmanager
def acquire_scorer(
    owner: nn.Module,
    head: nn.Module,
    example: Tensor,
    *,
    logits: Tensor,
    log: OperatorLog,
    create_scorer: Callable[[], Scorer],
) -> Iterator[tuple[Scorer, Base]]:
    """Yield an up-to-date scorer for `head`, and the scorer's base for `example`.

    Args:
        owner: The user's module. The scorer is cached for its lifetime.
        head: The module that returns logits: `owner` itself, or a wrapper of it.
        example: A feature map [d, h, w].
        logits: [1, classes] the current output of `head` for `example`.
        log: The log of that forward pass.
        create_scorer: Creates a scorer on a cache miss.
    """
    identity = log.calls, [weakref.ref(layer) for layer in owner.modules()], example.shape, example.device
    scorer: Scorer
    entry = _scorer_cache.pop(owner, None)  # removed while in use, so that two threads never share a scorer
    if entry is not None and entry.identity != identity:
        entry = None
    if entry is not None:
        scorer = entry.incremental_scorer or PlainScorer(head, example, has_low_precision=entry.has_low_precision)
        (base,) = scorer.compute_bases(example[None])
        # A write through a weight's `.data` does not change its version, so compare the scorer's logits too.
        tolerance = LOGIT_TOLERANCE * float(logits.abs().max())
        if not torch.allclose(base.get("logits", logits), logits, rtol=0, atol=tolerance):
            entry = None
    if entry is None:
        scorer = create_scorer()
        (base,) = scorer.compute_bases(example[None])
        incremental_scorer = scorer if isinstance(scorer, IncrementalScorer) else None
        entry = _CacheEntry(identity, incremental_scorer, scorer.has_low_precision)
    yield scorer, base
    _scorer_cache[owner] = entry
