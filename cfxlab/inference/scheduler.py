"""Run many searches together, so that their device work is batched and each round synchronizes once.

A search is a generator. It yields a list of `Call`s, and is sent a list with the result of each.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Sequence
from itertools import batched, islice
from typing import Any, NamedTuple

from torch import Tensor

from cfxlab.utils.transfer import start_download

COHORT_SIZE = 64  # more searches take turns in groups of this size, so that the host and the device overlap


class Deferred[T](NamedTuple):
    """Device work that has been queued.

    Attributes:
        tensors: The tensors to download.
        finish: Takes them as arrays, and returns one result for each request.
    """

    tensors: Sequence[Tensor]
    finish: Callable[..., Sequence[T]]


class Call(NamedTuple):
    """One search's request to a batched function, which gets the requests of all searches in a list."""

    function: Callable[[list[Any]], Deferred[Any]]
    request: Any


type SearchCoroutine[T] = Generator[list[Call], list[Any], T]
type Replies = dict[int, list[Any] | None]  # by the index of the search; None starts it


def call_batched[R, T](function: Callable[[list[R]], Deferred[T]], request: R) -> SearchCoroutine[T]:
    """Make one call from a search, as in `result = yield from call_batched(function, request)`."""
    (result,) = yield [Call(function, request)]
    return result


def run_searches[T](searches: Sequence[SearchCoroutine[T]]) -> list[T]:
    """Run `searches` to completion, and return the result of each."""
    results: dict[int, T] = {}
    rounds: deque[tuple[int, Callable[[], Replies]]] = deque()  # each with its number of searches

    def advance_searches(replies: Replies) -> None:
        calls = {}
        for index, reply in replies.items():
            try:
                calls[index] = searches[index].send(reply)  # type: ignore[arg-type]
            except StopIteration as stop:
                results[index] = stop.value
        if calls:
            rounds.append((len(calls), _start_round(calls)))

    for cohort in batched(range(len(searches)), COHORT_SIZE):
        advance_searches(dict.fromkeys(cohort))
    while rounds:
        replies = rounds.popleft()[1]()
        if rounds and len(replies) + rounds[0][0] <= COHORT_SIZE // 2:  # merge cohorts that have become small
            replies |= rounds.popleft()[1]()
        advance_searches(replies)
    return [results[index] for index in range(len(searches))]


def _start_round(calls: dict[int, list[Call]]) -> Callable[[], Replies]:
    """Queue the device work of all `calls`, and return a function that waits for their results."""
    requests = defaultdict(list)
    for search_calls in calls.values():
        for call in search_calls:
            requests[call.function].append(call.request)
    queued = {function: function(batch) for function, batch in requests.items()}
    wait_for_arrays = start_download([tensor for work in queued.values() for tensor in work.tensors])

    def wait_for_replies() -> Replies:
        arrays = iter(wait_for_arrays())
        results = {function: iter(work.finish(*islice(arrays, len(work.tensors)))) for function, work in queued.items()}
        return {index: [next(results[call.function]) for call in search_calls] for index, search_calls in calls.items()}

    return wait_for_replies
