"""Recognize what cfxlab has written below a dataset's directory, so that it is never read as data."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from cfxlab.errors import UserError
from cfxlab.utils.cache import NAMESPACES
from cfxlab.utils.files import read_json
from cfxlab.utils.manifest import MANIFEST_FILE, ManagedDirectory

CACHE_DIRECTORIES = frozenset(f"cfxlab-{namespace}" for namespace in NAMESPACES)
# Without a manifest, as in cfxlab 0.1 and 0.2, these files and keys identify a run or a study.
RESULT_FILE_KEYS = {"run.json": {"format", "config", "versions"}, "study.json": {"format", "swept", "objectives"}}


class OutputFiles(ManagedDirectory):
    """A directory that may hold both the user's images and the outputs of a run."""

    def list_paths(self) -> set[Path]:
        """Return the files and directories that cfxlab has written here."""
        return {self.path / name for name in self._read_manifest()}


def is_output_directory(directory: Path, file_names: Collection[str]) -> bool:
    """Return whether `directory`, which contains `file_names`, belongs to a run, a study or a cache."""
    for name, keys in RESULT_FILE_KEYS.items():
        if name in file_names:
            with suppress(UserError, OSError):
                if isinstance(content := read_json(directory / name), dict) and keys <= content.keys():
                    return True
    return MANIFEST_FILE in file_names or directory.name in CACHE_DIRECTORIES
