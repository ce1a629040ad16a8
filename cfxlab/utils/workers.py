"""Run host work, such as decoding and encoding images, in worker threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

MAX_WORKER_COUNT = 16


def get_worker_count() -> int:
    """Return the number of worker threads. It follows torch's thread count, and so `OMP_NUM_THREADS`."""
    return min(MAX_WORKER_COUNT, torch.get_num_threads())


def prefetch[T, R](function: Callable[[T], R], items: Iterable[T], buffer_size: int = 0) -> Iterator[R]:
    """Yield `function(item)` for each item in order, while workers compute the following results.

    Args:
        function: A function that does not use the accelerator. MPS supports only one thread.
        items: Its arguments.
        buffer_size: The maximum number of results to compute ahead. It is at least the number of workers.
    """
    worker_count = get_worker_count()
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(worker_count)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > max(buffer_size, worker_count):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_parallel[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Return `function(item)` for each item, computed by the workers of `prefetch`."""
    if len(items) < 2 or get_worker_count() == 1:
        return list(map(function, items))
    return list(prefetch(function, items, len(items)))
