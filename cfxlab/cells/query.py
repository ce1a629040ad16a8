"""One query of the cell search, the score requests that a solver can make for it, and its cached scores.

A classifier is cut into a trunk, which maps an image to a grid of feature vectors (cells), and a head, which maps that
grid to logits. `cells/` uses these terms:

    query       The image to explain.
    distractor  An image of the target class.
    source      A distractor cell. The cells of all distractors are numbered consecutively.
    edit        (i, j): overwrite query cell i with source j.
    pair        An edit as a flat index, i · source_count + j.
    state       The edits made so far.

A solver never calls the head. It is a coroutine that yields an `Ask` and receives the scores, so that the requests of
many queries can be batched, and repeated requests are served from a `ScoreCache`.
"""

from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cfxlab.errors import UserError

if TYPE_CHECKING:  # so that an invalid setting is rejected before torch is imported
    from torch import Tensor

MAX_PAIRS = 20_000_000
MAX_SCORE_BYTES = 16 << 20  # per query; on a 7×7 grid with 20 distractors, the scores of all pairs in 29 states
MAX_SHARED_PAIRS_FRACTION = 1 / 16  # of `MAX_SCORE_BYTES`, since the shared pairs are never evicted
BYTES_PER_EDIT = 8  # in the key of a cache entry
ENTRY_OVERHEAD_BYTES = 500  # of the Python objects around a cache entry's arrays

Edit = tuple[int, int]  # query cell, distractor cell
State = tuple[Edit, ...]  # sorted, since scores depend on the set of edits and not on their order


def create_state(edits: Iterable[Edit]) -> State:
    """Return the state that results from `edits`."""
    return tuple(sorted(edits))


def validate_pair_count(cell_count: int, distractor_count: int) -> None:
    """Raise a `UserError` if the edit table for maps of `cell_count` cells would exceed `MAX_PAIRS`."""
    pair_count = cell_count**2 * distractor_count
    if pair_count <= MAX_PAIRS:
        return
    grid_hint = "a coarser grid, from smaller images or a later cut of the model"
    if max_distractor_count := MAX_PAIRS // cell_count**2:
        hint = f"Lower the number of distractors to {max_distractor_count}, or use {grid_hint}."
    else:
        hint = f"Even one distractor is too many for this grid. Use {grid_hint}."
    noun = "distractor" if distractor_count == 1 else "distractors"
    raise UserError(
        f"{cell_count:,} cells and {distractor_count} {noun} make {pair_count:,} candidate pairs; "
        f"the limit is {MAX_PAIRS:,}. {hint}"
    )


class Level(IntEnum):
    """The type of score that an `Ask` requests. The values are stored in the disk cache."""

    EXACT = 0  # the edits' scores in float32
    ROUGH = 1  # their scores in bfloat16 or int8 where that is faster, and otherwise in float32
    SLOPE = 2  # first-order estimates of their log-odds, from the head's gradient at the state
    VERDICT = 3  # the score of the state itself, from the original head in float32; `pairs` is ignored
    NORM = 4  # not a score, but the L2 norm of each pair's distractor cell


class Ask(NamedTuple):
    """A request for the scores that result from adding each of `pairs`, separately, to the edits of `state`.

    The response is an array [pairs, 2]. Column 0 is the target's log-odds, log(p / (1 − p)). Column 1 is its logit
    margin: its logit minus the largest other logit, which is positive when the head predicts the target. The
    response to `Level.SLOPE` has only column 0.
    """

    level: Level
    state: State
    pairs: np.ndarray = np.zeros(1, np.int32)  # strictly ascending


type SearchCoroutine[T] = Generator[Any, Any, T]  # yields requests, receives their responses, and returns a T
type ScoreKey = tuple[Level, State]


class ScoreCache:
    """The computed scores of one query. They are independent of the loss, so the trials of a study share them.

    The cache holds at most `MAX_SCORE_BYTES`, excluding the states that a search is using. Evicted scores are
    recomputed on request.

    Attributes:
        entries: For each level and state, the scored pairs (ascending) and their scores [pairs, columns].
        nbytes: The size of `entries`.
        is_dirty: Set when scores are added. The caller that saves the cache clears it.
        has_nan: Whether any added score was NaN.
    """

    def __init__(self) -> None:
        self.entries: dict[ScoreKey, tuple[np.ndarray, np.ndarray]] = {}
        self.nbytes = 0
        self.is_dirty = False
        self.has_nan = False
        # The estimates of every state cover the same pairs, and are most of the cache, so their entries share an array.
        self._shared_pairs = np.zeros(0, np.int32)

    def find(self, request: Ask) -> tuple[np.ndarray | None, np.ndarray]:
        """Return the response to `request`, or None if any is missing, and the missing pairs."""
        if (entry := self.entries.get((request.level, request.state))) is None:
            return None, request.pairs
        pairs, scores = entry
        if len(pairs) == len(request.pairs) and np.array_equal(pairs, request.pairs):
            return scores, pairs[:0]
        indices = pairs.searchsorted(request.pairs)
        missing_pairs = request.pairs[pairs.take(indices, mode="clip") != request.pairs]
        return None if len(missing_pairs) else scores.take(indices, axis=0), missing_pairs

    def add(self, request: Ask, scores: np.ndarray) -> None:
        """Cache `scores`, the response to `request`. A pair that is already cached keeps its score."""
        key = request.level, request.state
        pairs = request.pairs.astype(np.int32)
        if key in self.entries:
            self.nbytes -= self._get_entry_size(key)
            cached_pairs, cached_scores = self.entries[key]
            pairs, first_indices = np.unique(np.concatenate([cached_pairs, pairs]), return_index=True)
            scores = np.concatenate([cached_scores, scores])[first_indices]
        if request.level is Level.SLOPE and pairs.nbytes <= MAX_SHARED_PAIRS_FRACTION * MAX_SCORE_BYTES:
            if not len(self._shared_pairs):
                self._shared_pairs = pairs
                self.nbytes += pairs.nbytes
            elif np.array_equal(pairs, self._shared_pairs):
                pairs = self._shared_pairs
        self.entries[key] = pairs, scores.copy()
        self.nbytes += self._get_entry_size(key)
        self.is_dirty = True
        self.has_nan |= bool(np.isnan(scores).any())

    def trim(self, in_use: Collection[State] = ()) -> None:
        """Evict the entries that exceed `MAX_SCORE_BYTES`. The states `in_use` are neither evicted nor counted."""
        for key in self._find_excess_keys(in_use):
            self.nbytes -= self._get_entry_size(key)
            del self.entries[key]

    def pack(self) -> dict[str, np.ndarray]:
        """Serialize the entries that fit in `MAX_SCORE_BYTES` to arrays, which `unpack` reads."""
        excess_keys = self._find_excess_keys()
        entries = {key: entry for key, entry in self.entries.items() if key not in excess_keys}
        index = [
            (level, len(state), *scores.shape, pairs is self._shared_pairs)
            for (level, state), (pairs, scores) in entries.items()
        ]
        unshared_pairs = (pairs for pairs, _ in entries.values() if pairs is not self._shared_pairs)
        return {
            "index": np.array(index, np.int32).reshape(-1, 5),
            "edits": np.array([edit for _, state in entries for edit in state], np.int32).reshape(-1, 2),
            "shared_pairs": self._shared_pairs,
            "pairs": np.concatenate([np.zeros(0, np.int32), *unshared_pairs]),
            "values": np.concatenate([np.zeros(0, np.float32), *(scores.ravel() for _, scores in entries.values())]),
        }

    def unpack(self, packed: dict[str, np.ndarray]) -> None:
        """Add the entries that `pack` serialized."""
        edits = map(tuple, packed["edits"].tolist())
        unshared_pairs = packed["pairs"]
        values = packed["values"]
        for level, edit_count, pair_count, column_count, is_shared in packed["index"].tolist():
            if is_shared:
                pairs = packed["shared_pairs"]
            else:
                pairs, unshared_pairs = unshared_pairs[:pair_count], unshared_pairs[pair_count:]
            scores, values = values[: pair_count * column_count], values[pair_count * column_count :]
            self.add(Ask(Level(level), tuple(islice(edits, edit_count)), pairs), scores.reshape(-1, column_count))
        self.trim()

    def _get_entry_size(self, key: ScoreKey) -> int:
        """Return the approximate size of one entry in bytes."""
        pairs, scores = self.entries[key]
        pair_bytes = 0 if pairs is self._shared_pairs else pairs.nbytes
        return pair_bytes + scores.nbytes + BYTES_PER_EDIT * len(key[1]) + ENTRY_OVERHEAD_BYTES

    def _find_excess_keys(self, in_use: Collection[State] = ()) -> set[ScoreKey]:
        """Return the keys to evict. States with few edits have priority, since most searches pass through them."""
        if self.nbytes <= MAX_SCORE_BYTES:
            return set()
        excess_keys = set()
        free_bytes = MAX_SCORE_BYTES - self._shared_pairs.nbytes
        idle_keys = (key for key in self.entries if key[1] not in in_use)
        for key in sorted(idle_keys, key=lambda key: (len(key[1]), self._get_entry_size(key))):
            if self._get_entry_size(key) <= free_bytes:
                free_bytes -= self._get_entry_size(key)
            else:
                excess_keys.add(key)
        return excess_keys


@dataclass(eq=False)
class Query:
    """A query with its distractors and its target class.

    Attributes:
        load_maps: Returns the feature maps [d, h, w] on the head's device: the query's, then the distractors'. It is
            called only when a score has to be computed.
        cell_count: The number of cells per map that may be edited or copied. Others, such as a class token, come last.
        distractor_count: The number of distractors.
        target: The index of the target class.
        scores: The scores computed so far.
        source_count: The number of distractor cells, `cell_count · distractor_count`.
    """

    load_maps: Callable[[], Sequence[Tensor]]
    cell_count: int
    distractor_count: int
    target: int
    scores: ScoreCache = field(default_factory=ScoreCache)

    def __post_init__(self) -> None:
        self.source_count = self.cell_count * self.distractor_count
        validate_pair_count(self.cell_count, self.distractor_count)


@dataclass
class Outcome:
    """The result of one search.

    Attributes:
        edits: The edits in order, each as (query cell, distractor cell).
        flipped: Whether the head predicts the target after the edits.
        probabilities: The target's probability before the first edit, and after each edit.
        reason: Why the search failed, or an empty string if the class flipped.
    """

    edits: list[Edit]
    flipped: bool
    probabilities: list[float]
    reason: str = ""
