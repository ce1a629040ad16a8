"""A disk cache of arrays, keyed by content and safe to share between processes."""

import hashlib
import json
import os
import shutil
import time
import uuid
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import safetensors.numpy
from filelock import FileLock, Timeout

from cfxlab.errors import require_number
from cfxlab.utils.console import log_message
from cfxlab.utils.files import PARTIAL_SUFFIX, write_atomic

Arrays = dict[str, np.ndarray]

# Entries in these namespaces are cheap to recompute, so they are evicted when the cache exceeds its capacity.
EVICTABLE_NAMESPACES = ("features", "states", "paths", "tables")
NAMESPACES = (*EVICTABLE_NAMESPACES, "networks", "downloads")
STALE_PARTIAL_SECONDS = 3600  # a partial file of this age is assumed to have no live writer
TRIMS_PER_CAPACITY = 10  # the cache is trimmed this many times while one capacity's worth of bytes is written
HASH_LENGTH = 32  # hexadecimal digits
KEY_PART_LENGTH = 24  # of each of the two hashes in an entry key
CHECKSUM_BYTES = 4
SHARD_NAME_LENGTH = 2  # entries are sharded into directories named by the first characters of their keys


def create_entry_key(input_hash: str, function_hash: str) -> str:
    """Return the cache key of a function's output for one input, without the cost of hashing again."""
    return input_hash[:KEY_PART_LENGTH] + function_hash[:KEY_PART_LENGTH]


def compute_hash(*values: Any) -> str:
    """Return 32 hexadecimal digits that identify `values`: arrays, JSON-like values, and other objects by `repr`.

    The result is stored in `run.json` and in directory names, so it must not change between releases.
    """
    hasher = hashlib.sha256()
    for value in values:
        if isinstance(value, np.ndarray):
            hasher.update(f"{value.dtype}{value.shape}".encode())
            hasher.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        else:
            hasher.update(json.dumps(value, sort_keys=True, default=repr).encode() + b"\0")
    return hasher.hexdigest()[:HASH_LENGTH]


class Cache:
    """Named arrays on disk, addressed by a namespace (one of `NAMESPACES`) and a key (from `compute_hash`).

    Each entry is one file, which is written atomically and validated against a checksum of its key and content. Another
    process may remove an entry at any time, so `get` can return None even immediately after `has` or `put`.

    Args:
        directory: The root directory. It defaults to $CFXLAB_CACHE, and then to the user's cache directory.
        capacity_gb: The size limit, in gigabytes, of the `EVICTABLE_NAMESPACES` together.
    """

    def __init__(self, directory: str | Path | None = None, capacity_gb: float = 20) -> None:
        require_number("cache_gb", capacity_gb)
        directory = directory or os.environ.get("CFXLAB_CACHE") or platformdirs.user_cache_dir("cfxlab")
        self.directory = Path(directory).expanduser().absolute()
        self.capacity_bytes = int(capacity_gb * 1e9)
        self._bytes_since_trim = 0

    def get_directory(self, namespace: str) -> Path:
        """Return the directory of `namespace`. Its name has a prefix, so that `clear` cannot match a user's directory.

        A caller that works in a subdirectory must hold a `lock` or `reserve` the cache, or `clear` may remove it.
        """
        return self.directory / f"cfxlab-{namespace}"

    def has(self, namespace: str, key: str) -> bool:
        """Return whether the entry currently exists."""
        return self._get_entry_path(namespace, key).exists()

    def get(self, namespace: str, key: str) -> Arrays | None:
        """Return the entry's arrays, or None if it is missing or corrupt."""
        path = self._get_entry_path(namespace, key)
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            return None
        payload = content[CHECKSUM_BYTES:]
        if content[:CHECKSUM_BYTES] != _compute_checksum(key, payload):
            return None
        with suppress(OSError):  # updating the LRU timestamp is optional, since another user may own the file
            os.utime(path)
        return safetensors.numpy.load(payload)

    def put(self, namespace: str, key: str, arrays: Arrays) -> None:
        """Store `arrays` under `namespace` and `key`, and trim the cache after each tenth of its capacity written."""
        payload = safetensors.numpy.save({name: np.require(array, requirements="C") for name, array in arrays.items()})
        # If the cache directory is deleted during the write, the entry is lost as if it had been cleared.
        with suppress(FileNotFoundError):
            write_atomic(self._get_entry_path(namespace, key), _compute_checksum(key, payload) + payload)
        self._bytes_since_trim += len(payload)
        if self._bytes_since_trim > self.capacity_bytes // TRIMS_PER_CAPACITY:
            self.trim()

    def get_or_compute(self, namespace: str, key: str, compute: Callable[[], Arrays]) -> Arrays:
        """Return the entry under `namespace` and `key`. If it is missing, store and return `compute()`."""
        if (arrays := self.get(namespace, key)) is None:
            arrays = compute()
            self.put(namespace, key, arrays)
        return arrays

    def lock(self, key: str) -> FileLock:
        """Return an inter-process lock, for work so slow that a second process should wait instead of repeating it."""
        return FileLock(self.get_directory("locks") / key)

    def reserve(self) -> Reservation:
        """Protect downloads and other working directories from `clear` for the lifetime of the returned object."""
        return Reservation(self.get_directory("locks"))

    def get_sizes(self) -> dict[str, int]:
        """Return the size of each namespace in bytes."""
        return {
            namespace: sum(stat.st_size for _, stat in _iterate_files(self.get_directory(namespace)))
            for namespace in NAMESPACES
        }

    def trim(self) -> None:
        """Evict the least recently used entries until the rest fit the capacity."""
        self._bytes_since_trim = 0
        total_bytes = 0
        entries = [entry for namespace in EVICTABLE_NAMESPACES for entry in self._list_entries(namespace)]
        for path, stat in sorted(entries, key=lambda entry: entry[1].st_mtime, reverse=True):
            total_bytes += stat.st_size
            if total_bytes > self.capacity_bytes or path.suffix == PARTIAL_SUFFIX:
                _remove_path(path)

    def clear(self, namespace: str) -> None:
        """Remove the contents of `namespace`, except what a running job is writing or has reserved.

        Shard directories are kept, since another process may be about to write into one.
        """
        for path, _ in self._list_entries(namespace):
            _remove_path(path)
        directory = self.get_directory(namespace)
        if directory.is_symlink():  # it points to a user's directory, in which only entries are known to be cfxlab's
            return
        for path in [path for path in directory.glob("*") if not _is_shard(path)]:
            if self._is_in_use():
                log_message(f"Keeping {path}, because a running job may need it. Clear again when that job has ended.")
            else:
                _remove_path(path)

    def _get_entry_path(self, namespace: str, key: str) -> Path:
        return self.get_directory(namespace) / key[:SHARD_NAME_LENGTH] / key

    def _list_entries(self, namespace: str) -> list[tuple[Path, os.stat_result]]:
        """Return the complete entries of `namespace`, and its stale partial files."""
        stale_time = time.time() - STALE_PARTIAL_SECONDS
        return [
            (path, stat)
            for shard in filter(_is_shard, self.get_directory(namespace).glob("*"))
            for path, stat in _iterate_files(shard)
            if (path.name[:SHARD_NAME_LENGTH] == shard.name and not path.suffix)
            or (path.suffix == PARTIAL_SUFFIX and stat.st_mtime < stale_time)
        ]

    def _is_in_use(self) -> bool:
        """Return whether any process holds a lock or a reservation. The OS releases those of a terminated process."""
        try:
            for path, _ in _iterate_files(self.get_directory("locks")):
                with FileLock(path, timeout=0):
                    pass
        except Timeout, PermissionError:  # another user's lock cannot be tested, so it counts as held
            return True
        return False


class Reservation:
    """Marks a cache as in use until this object is garbage-collected. Each has a unique lock, so none blocks."""

    def __init__(self, lock_directory: Path) -> None:
        self._lock_directory = lock_directory
        path = lock_directory / f"reserved-{uuid.uuid4().hex}"
        lock = FileLock(path, thread_local=False)
        lock.acquire()
        weakref.finalize(self, self._release, lock, path, os.getpid())

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        """Make each copy, in this process or another, acquire a separate reservation."""
        return Reservation, (self._lock_directory,)

    @staticmethod
    def _release(lock: FileLock, path: Path, owner_pid: int) -> None:
        if os.getpid() == owner_pid:  # a forked worker must not release its parent's reservation
            lock.release()
            _remove_path(path)


def _compute_checksum(key: str, payload: bytes) -> bytes:
    return zlib.crc32(payload, zlib.crc32(key.encode())).to_bytes(CHECKSUM_BYTES)


def _is_shard(path: Path) -> bool:
    return len(path.name) <= SHARD_NAME_LENGTH


def _iterate_files(directory: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield the files below `directory`, skipping those that another process removes concurrently."""
    for parent, _, names in os.walk(directory):
        for path in (Path(parent, name) for name in names):
            with suppress(FileNotFoundError):
                yield path, path.lstat()


def _remove_path(path: Path) -> None:
    """Remove a file or directory. Ignore one that is missing or protected."""
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            # Rename first, so that no run mistakes a partly deleted download for a complete one.
            shutil.rmtree(path.rename(path.with_name(f".{uuid.uuid4().hex}.removed")), ignore_errors=True)
        else:
            path.unlink()
