"""An output directory in which cfxlab overwrites or deletes only the files that its manifest lists."""

import functools
import hashlib
import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from cfxlab.errors import require
from cfxlab.utils.files import encode_content, write_atomic

MANIFEST_FILE = ".cfxlab-files"
ANY_CONTENT = "*"  # a wildcard checksum: the file or directory is managed regardless of its content
CHECKSUM_LENGTH = 32  # hexadecimal digits

type Manifest = dict[str, set[str]]  # the checksums of all versions that were written under each name


class ManagedDirectory:
    """A directory with a manifest of the name and checksum of each file written.

    A manifest line is appended before its file is written, so a killed process leaves no unlisted file.
    Names are paths relative to the directory, with forward slashes.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def list_legacy_files(self) -> list[str]:
        """Return the files that a release without manifests wrote here. They initialize the manifest.

        `cfxlab analyse` relies on an override of this to replace the tables and report of a study from 0.1 or 0.2.
        """
        return []

    def write(self, name: str, content: bytes | str) -> None:
        """Write the file `name` atomically. Raise a `UserError` if that would overwrite an unmanaged file."""
        self.write_all([(name, encode_content(content))])

    def write_all(self, files: Iterable[tuple[str, bytes]]) -> None:
        """Write each (name, content) pair as `write` does, reading the manifest at most once."""
        get_manifest = functools.cache(self._read_manifest)
        for name, content in files:
            self._require_writable(name, get_manifest)
            self._append_entry(name, _compute_checksum(content))
            write_atomic(self.path / name, content)

    def reserve(self, name: str) -> Path:
        """Register a file or directory that is modified in place, such as a database, and return its path."""
        if ANY_CONTENT not in self._read_manifest().get(name, ()):
            self.require_writable([name])
            self._append_entry(name, ANY_CONTENT)
        return self.path / name

    def adopt(self, names: Iterable[str]) -> None:
        """Register existing files or directories that the caller knows cfxlab wrote."""
        for name in names:
            self._append_entry(name, ANY_CONTENT)

    def require_writable(self, names: Iterable[str]) -> None:
        """Raise a `UserError` if any of `names` exists and is unmanaged or modified.

        A directory counts as managed if it contains a managed file.
        """
        get_manifest = functools.cache(self._read_manifest)
        for name in names:
            self._require_writable(name, get_manifest)

    def remove(self, prefix: str = "") -> None:
        """Delete the managed files whose names start with `prefix`, and the directories that this leaves empty."""
        manifest = self._read_manifest()
        # The manifest is untrusted input, so names that resolve outside the directory are ignored.
        root = self.path.resolve()
        contained_names = [name for name in manifest if (self.path / name).resolve().parent.is_relative_to(root)]
        for name in sorted(contained_names, reverse=True):
            path = self.path / name
            if name.startswith(prefix) and path.exists() and self._is_managed(name, manifest):
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
                with suppress(OSError):
                    path.parent.rmdir()
        if not prefix:
            (self.path / MANIFEST_FILE).unlink(missing_ok=True)
            with suppress(OSError):
                self.path.rmdir()

    def _require_writable(self, name: str, get_manifest: Callable[[], Manifest]) -> None:
        path = self.path / name
        if path.exists() or path.is_symlink():
            manifest = get_manifest()
            contains_managed_file = path.is_dir() and any(entry.startswith(f"{name}/") for entry in manifest)
            cause = "has been changed since cfxlab wrote it" if name in manifest else "was not written by cfxlab"
            require(
                contains_managed_file or self._is_managed(name, manifest),
                f"{path} {cause}, and would be overwritten. Move it, or choose another directory "
                "with hydra.run.dir or hydra.sweep.dir.",
            )

    def _is_managed(self, name: str, manifest: Manifest) -> bool:
        path = self.path / name
        checksums = manifest.get(name, set())
        return ANY_CONTENT in checksums or (
            bool(checksums) and path.is_file() and _compute_checksum(path.read_bytes()) in checksums
        )

    def _append_entry(self, name: str, checksum: str) -> None:
        """Append a line to the manifest. A new manifest first lists the files of `list_legacy_files`."""
        self.path.mkdir(parents=True, exist_ok=True)
        manifest_path = self.path / MANIFEST_FILE
        legacy_names = [] if manifest_path.exists() else self.list_legacy_files()
        entries = [*([legacy_name, ANY_CONTENT] for legacy_name in legacy_names), [name, checksum]]
        with manifest_path.open("a", encoding="utf-8") as file:
            # The newline precedes each entry, so that one truncated by a full disk does not corrupt the next.
            file.write("".join("\n" + json.dumps(entry) for entry in entries))

    def _read_manifest(self) -> Manifest:
        manifest_path = self.path / MANIFEST_FILE
        if not manifest_path.exists():
            return {name: {ANY_CONTENT} for name in self.list_legacy_files()}
        manifest = defaultdict(set)
        for line in manifest_path.read_bytes().splitlines():
            with suppress(ValueError, TypeError):
                name, checksum = json.loads(line)
                manifest[str(name)].add(checksum)
        return dict(manifest)


def _compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:CHECKSUM_LENGTH]
