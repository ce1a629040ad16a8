"""Resolve the image names in the rows of a CSV file to files."""

# Paths are strings here, since creating Path objects for every row is slow for long files.
# ruff: noqa: PTH100, PTH109, PTH111, PTH113, PTH117, PTH118

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from cfxlab.data.paths import PathIndex, has_image_suffix, list_image_files
from cfxlab.errors import UserError


class ImagePathResolver:
    """A resolver of names relative to `directory`, and also to the working directory if `try_working_directory`."""

    def __init__(self, directory: Path, *, try_working_directory: bool) -> None:
        self.directory = os.path.abspath(directory)
        self._base_directories = [self.directory, os.getcwd()] if try_working_directory else [self.directory]

    def resolve_path(self, name: str) -> str | None:
        """Return the file at the path `name`. The first base directory with an image is used for all later names."""
        for base_directory in self._base_directories:
            for spelling in dict.fromkeys((name, name.replace("\\", "/"))):
                file = os.path.normpath(os.path.join(base_directory, os.path.expanduser(spelling)))
                if os.path.isfile(file):
                    if has_image_suffix(file) and not os.path.isabs(spelling):
                        self._base_directories = [base_directory]
                    return file
        return None

    def search_directory(self, name: str) -> str | None:
        """Return an image below the directory whose path ends in `name`, or that `name` ends in."""
        return next(map(self._get_file, self._path_index.find(self._normalize_name(name))), None)

    def resolve_rows(
        self, names: Sequence[str], locations: Sequence[str], *, labels: Sequence[object], splits: Sequence[str]
    ) -> list[str | None]:
        """Return each row's file, or None if it is missing.

        If any name is ambiguous, every row's image must be in a directory named after its label or its split.
        Otherwise a missing train/7.jpg would resolve to test/7.jpg.

        Args:
            names: Each row's image cell.
            locations: Each row's file and line, for error messages.
            labels: Each row's label.
            splits: Each row's split cell.
        """
        files = [self.resolve_path(name) for name in names]
        unresolved = {row: self._normalize_name(names[row]) for row, file in enumerate(files) if not file}
        matches = {name: self._path_index.find(name) for name in set(unresolved.values())}
        ambiguous_rows = [row for row, name in unresolved.items() if len(matches[name]) > 1]
        if not ambiguous_rows:
            for row, name in unresolved.items():
                files[row] = next(map(self._get_file, matches[name]), None)
            return files
        match_sets = {name: set(indices) for name, indices in matches.items()}
        for pattern in ("{label}/{name}", "{split}/{name}", "{split}/{label}/{name}"):
            filtered = {}
            for row, name in unresolved.items():
                qualified_name = pattern.format(label=labels[row], split=splits[row], name=name)
                filtered[row] = match_sets[name].intersection(self._path_index.find_moved(qualified_name))
                if len(filtered[row]) > 1:
                    break
            if all(len(indices) < 2 for indices in filtered.values()) and any(filtered[row] for row in ambiguous_rows):
                for row, indices in filtered.items():
                    files[row] = next(map(self._get_file, indices), None)
                return files
        row = ambiguous_rows[0]
        first, second, *_ = (self._path_index.paths[index] for index in matches[unresolved[row]])
        raise UserError(
            f"{locations[row]}: {names[row]!r} matches both {first} and {second}. "
            "Set dataset.image_folder to the intended directory, or write the full path."
        )

    def get_id(self, file: str) -> str:
        """Return the POSIX path of `file` relative to the directory."""
        relative_path = file.removeprefix(self.directory + os.sep)
        return (relative_path if relative_path != file else os.path.relpath(file, self.directory)).replace(os.sep, "/")

    def _get_file(self, index: int) -> str:
        return os.path.join(self.directory, self._path_index.paths[index])

    def _normalize_name(self, name: str) -> str:
        """Return `name`, or `7` for an id that a numeric column has saved as `7.0`."""
        return name.removesuffix(".0") if name.endswith(".0") and not self._path_index.find(name) else name

    @cached_property
    def _path_index(self) -> PathIndex:
        return PathIndex([self.get_id(str(path)) for path in list_image_files(Path(self.directory))])
