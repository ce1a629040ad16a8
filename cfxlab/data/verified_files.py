"""Hash a dataset's files, and verify later reads against those hashes."""

import hashlib
import io
from pathlib import Path

from cfxlab.errors import UserError

HASH_LENGTH = 32  # hex digits of a content hash


class UnstableImageError(UserError):
    """An image has changed since it was hashed. Unlike a corrupt file, this invalidates the whole dataset."""


def compute_file_hash(path: Path) -> str:
    """Return the content hash of the file at `path`."""
    return compute_bytes_hash(path.read_bytes())


def compute_bytes_hash(content: bytes) -> str:
    """Return the first `HASH_LENGTH` hex digits of the SHA-256 of `content`."""
    return hashlib.sha256(content).hexdigest()[:HASH_LENGTH]


def read_verified_file(path: Path, expected_hash: str, subject: str) -> io.BytesIO:
    """Read the file at `path` into a stream of that name, and verify it against `expected_hash` unless that is empty.

    `subject` is the kind of file, for error messages.
    """
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read the {subject} {path}: {error.strerror}") from error
    if expected_hash:
        require_unchanged(f"{subject} {path}", expected_hash, compute_bytes_hash(content))
    file = io.BytesIO(content)
    file.name = str(path)  # for error messages
    return file


def require_unchanged(subject: str, expected_hash: str, actual_hash: str) -> None:
    """Raise if `subject` has changed since it was hashed, since its results would be cached under a stale hash."""
    if actual_hash != expected_hash:
        raise UnstableImageError(
            f"The {subject} has changed since the dataset was loaded. "
            "Create the explainer again, or run the command again."
        )
