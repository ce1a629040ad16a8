"""List the files in a directory tree, and resolve paths that were written on another machine."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from cfxlab.data.exclusions import OutputFiles, is_output_directory
from cfxlab.data.images.io import SUFFIXES, is_image_file

METADATA_DIRECTORIES = ("__MACOSX", "@eaDir")


def iterate_files(directory: Path) -> Iterator[Path]:
    """Yield the files below `directory`, except hidden ones and cfxlab's own. Follow symlinks, except to ancestors."""
    outputs = OutputFiles(directory).list_paths()
    for parent_name, subdirectories, files in os.walk(directory, followlinks=True):
        parent = Path(parent_name)
        if parent != directory and (parent in outputs or is_output_directory(parent, files)):
            subdirectories.clear()
            continue
        ancestors = {path.resolve() for path in (parent, *parent.parents) if path.is_relative_to(directory)}
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not name.startswith(".")
            and name not in METADATA_DIRECTORIES
            and (parent / name).resolve() not in ancestors
        )
        paths = (parent / name for name in sorted(files) if not name.startswith("."))
        yield from (path for path in paths if path not in outputs) if outputs else paths


def list_image_files(directory: Path) -> list[Path]:
    """Return the image files below `directory`, sorted by path."""
    return sorted(filter(is_image_file, iterate_files(directory)), key=Path.as_posix)


def split_path(name: str) -> list[str]:
    """Split a POSIX or Windows path into its case-folded segments."""
    text = unicodedata.normalize("NFC", name).casefold().replace("\\", "/")
    return [segment for segment in text.split("/") if segment not in ("", ".")] or [""]


def has_image_suffix(name: str) -> bool:
    """Return whether `name` ends in an image file extension."""
    return name.lower().endswith(SUFFIXES)


class PathIndex:
    """A lookup of images among relative `paths` that ignores case and slash style, with or without the extension.

    Each method returns indices into `paths`. More than one index means that the name is ambiguous.
    """

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths
        self._by_path: dict[str, list[int]] = defaultdict(list)
        self._by_suffix: dict[str, list[int]] = defaultdict(list)  # keys lack one or more leading directories
        for index, path in enumerate(paths):
            *directories, file_name = split_path(path)
            for name in _get_name_variants(file_name):
                self._by_path["/".join([*directories, name])].append(index)
                for start in range(1, len(directories) + 1):
                    self._by_suffix["/".join([*directories[start:], name])].append(index)

    def find(self, name: str) -> list[int]:
        """Find the paths that end in `name`, or that `name` ends in. An exact match excludes all others."""
        segments = split_path(name)
        suffixes = ["/".join(segments[start:]) for start in range(len(segments))]
        full_matches = self._by_path.get(suffixes[0], [])
        if exact_matches := [index for index in full_matches if self.paths[index] == name] or full_matches:
            return exact_matches
        shorter_matches = [index for suffix in suffixes[1:] for index in self._by_path.get(suffix, [])]
        return self._by_suffix.get(suffixes[0], []) + shorter_matches

    def find_moved(self, name: str) -> list[int]:
        """Find the paths that have the file name of `name`, and each of its directories that occurs in any path."""
        *directories, file_name = split_path(name)
        index_sets = [
            self._by_directory[directory].get(file_name, set())
            for directory in ("", *directories)
            if directory in self._by_directory
        ]
        return sorted(set.intersection(*sorted(index_sets, key=len))) if index_sets else []

    @cached_property
    def _by_directory(self) -> dict[str, dict[str, set[int]]]:
        """Directory name -> file name -> indices. The directory "" contains every file."""
        indices: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
        for index, path in enumerate(self.paths):
            *directories, file_name = split_path(path)
            for directory in ("", *directories):
                for name in _get_name_variants(file_name):
                    indices[directory][name].add(index)
        return indices


def _get_name_variants(file_name: str) -> list[str]:
    """Return `file_name` with and without its image extension."""
    return [file_name, file_name.rpartition(".")[0]] if has_image_suffix(file_name) else [file_name]
