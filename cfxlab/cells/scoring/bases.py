"""Cache the bases of the states that a study's trials revisit.

A base is what a scorer precomputes for a state before it can score any edit of that state (see `scorers.py`). It costs
about as much as ten edits, and a later trial often lacks the scores of only one or two.
"""

import math
import weakref

from cachetools import LRUCache

from cfxlab.cells.query import Query, State
from cfxlab.cells.scoring.scorers import Base


class BaseCache:
    """A resizable least-recently-used cache of bases. It never affects results: a base depends only on its state.

    Attributes:
        capacity_bytes: The limit of `nbytes`. It is initially 0, which disables the cache.
    """

    def __init__(self) -> None:
        self.capacity_bytes = 0.0
        # The `maxsize` of an `LRUCache` is read-only, so `resize` enforces the capacity.
        self._bases: LRUCache[tuple[weakref.ref[Query], State, bool], Base] = LRUCache(math.inf, _get_storage_size)

    @property
    def nbytes(self) -> float:
        """The size of the cached bases."""
        return self._bases.currsize

    def get(self, query: Query, state: State, low_precision: bool) -> Base | None:
        """Return the `low_precision` or float32 base of `query` in `state`, or None if it is not cached."""
        return self._bases.get((weakref.ref(query), state, low_precision))

    def put(self, query: Query, state: State, low_precision: bool, base: Base) -> None:
        """Cache the `low_precision` or float32 `base` of `query` in `state`, without keeping `query` alive."""
        if (key := (weakref.ref(query), state, low_precision)) not in self._bases:
            self._bases[key] = base
            self.resize(self.capacity_bytes)

    def resize(self, capacity_bytes: float) -> None:
        """Set `capacity_bytes`, and evict the least recently used bases until the rest fit."""
        self.capacity_bytes = capacity_bytes
        while self._bases and self.nbytes > capacity_bytes:
            self._bases.popitem()


def _get_storage_size(base: Base) -> int:
    """Return the bytes of the storages behind `base`, since a tensor may be a view of a whole batch."""
    return sum(tensor.untyped_storage().nbytes() for tensor in base.values())
