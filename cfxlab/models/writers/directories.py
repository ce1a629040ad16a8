"""Capture the files that a library writes to a directory."""

import tempfile
from collections.abc import Callable
from pathlib import Path


def collect_written_files(write: Callable[[Path], object]) -> dict[str, bytes]:
    """Call `write` on a temporary directory, and return the files that it created, by sorted relative path."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write(directory)
        paths = sorted(filter(Path.is_file, directory.rglob("*")))
        return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
