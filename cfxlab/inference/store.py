"""Hold computed values in memory, up to `memory_gb`, in front of the disk cache."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from cachetools import LRUCache

from cfxlab.utils.cache import Arrays, Cache
from cfxlab.utils.workers import map_parallel, prefetch

DISK_NAMESPACE = "features"
ENTRY_OVERHEAD_BYTES = 1000  # of the Python objects around an entry's arrays


class Store:
    """One least-recently-used memory cache for logits, features, decoded images and scores, on any device.

    Use it from one thread.

    Args:
        cache: The disk cache.
        memory_gb: The capacity in gigabytes. Host memory and device memory count together.
    """

    def __init__(self, cache: Cache, memory_gb: float = 0) -> None:
        self.cache = cache
        self._entries: LRUCache[Hashable, tuple[Any, int]] = LRUCache(memory_gb * 1e9, getsizeof=lambda entry: entry[1])

    @property
    def used_bytes(self) -> float:
        """The size of the values in memory."""
        return self._entries.currsize

    @property
    def capacity_bytes(self) -> float:
        """The limit of `used_bytes`."""
        return self._entries.maxsize

    def get(self, key: Hashable) -> Any:
        """Return the value in memory under `key`, or None."""
        return self._entries.get(key, (None, 0))[0]

    def put(self, key: Hashable, value: Any, byte_count: int) -> bool:
        """Keep `value`, which takes `byte_count` bytes, in memory under `key`. Return whether it fits."""
        self._entries.pop(key, None)
        fits = byte_count + ENTRY_OVERHEAD_BYTES <= self.capacity_bytes
        if fits:
            self._entries[key] = value, byte_count + ENTRY_OVERHEAD_BYTES
        return fits

    def load[T](
        self,
        keys: Sequence[str],
        compute: Callable[[list[str]], Iterable[Arrays]],
        convert: Callable[[Arrays], T],
        variant: Hashable = None,
    ) -> list[T]:
        """Return the value of each key from memory, else from the disk, else by computing it.

        Args:
            keys: Keys of the disk cache. They may repeat.
            compute: Yields the arrays of the missing keys, in order.
            convert: Turns arrays into the value to return and keep in memory, which has an `nbytes` attribute.
            variant: Distinguishes values that different `convert` functions make of one entry, such as a device.
        """
        values = {key: self.get((key, variant)) for key in keys}

        def add_value(key: str, arrays: Arrays) -> None:
            values[key] = convert(arrays)
            self.put((key, variant), values[key], values[key].nbytes)

        unloaded = [key for key, value in values.items() if value is None]
        # Values that are retained between a network's passes fragment glibc's heap, by megabytes for each image.
        self.fill(unloaded, compute)
        for key, arrays in zip(unloaded, map_parallel(self._read_entry, unloaded), strict=True):
            if arrays is not None:
                add_value(key, arrays)
        # The rest were corrupt, or have been evicted from the disk.
        for key, arrays in self._write_entries([key for key in unloaded if values[key] is None], compute):
            add_value(key, arrays)
        return [values[key] for key in keys]

    def fill(self, keys: Iterable[str], compute: Callable[[list[str]], Iterable[Arrays]]) -> None:
        """Compute the entries that the disk lacks, without loading any into memory. The arguments are as in `load`."""
        missing = [key for key in dict.fromkeys(keys) if not self.cache.has(DISK_NAMESPACE, key)]
        for _ in self._write_entries(missing, compute):
            pass

    def _read_entry(self, key: str) -> Arrays | None:
        return self.cache.get(DISK_NAMESPACE, key)

    def _write_entries(
        self, keys: list[str], compute: Callable[[list[str]], Iterable[Arrays]]
    ) -> Iterable[tuple[str, Arrays]]:
        """Compute entries in this thread while workers write them, and yield each once it is written."""

        def write_entry(entry: tuple[str, Arrays]) -> tuple[str, Arrays]:
            self.cache.put(DISK_NAMESPACE, *entry)
            return entry

        return prefetch(write_entry, zip(keys, compute(keys), strict=True)) if keys else ()
