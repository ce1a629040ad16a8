"""The record of a latent explanation, and the serialization of its arrays."""

import io
import zipfile
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from cfxlab.core.records import ReadFile, Record
from cfxlab.errors import UserError, require, summarize_error

MAX_ARRAY_BYTES = 1 << 31


@dataclass(kw_only=True)
class PathRecord(Record):
    """The path that a latent solver found for one query."""

    path: str | None = None  # the file of its `PathArrays`; the counterfactual is a PNG with the same stem
    counterfactual: str | None = None  # that PNG's path, if it is the full-size query with the change added
    second_model: str | None = None  # the robust network's name, if its class loss was part of the search
    exemplar: str | None = None  # the id of the training image at the endpoint of Phase 1
    predicted: str | None = None  # the model's predicted class for the counterfactual
    probabilities: dict[str, list[float]] | None = None  # of the target at each waypoint, by phase
    # A row for each of the solver's checkpoints: [λ or confidence, flipped, R-LPIPS, semantic margin], followed
    # by the standard LPIPS if the run measures it.
    stops: list[list[float]] | None = None
    regions: list[dict[str, Any]] | None = None  # one region, whose `box` is the center crop that the generator covers

    always_stored = (*Record.always_stored, "path")


def get_image_path(path: str) -> str:
    """Return the path of the counterfactual's PNG, given the `path` of a record."""
    return path.removesuffix(".npz") + ".png"


@dataclass
class PathArrays:
    """The images and latents of a path. Each image is a uint8 center crop at the generator's size."""

    query: np.ndarray  # [h, w, 3]
    frames: np.ndarray  # [phases, waypoints, h, w, 3]
    counterfactual: np.ndarray  # the last frame
    latents: np.ndarray  # [phases, waypoints, d]

    def to_files(self, path: str, png: bytes) -> dict[str, bytes]:
        """Return file contents by path: the arrays as an `.npz` file at `path`, and the counterfactual's `png`."""
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **vars(self))
        return {get_image_path(path): png, path: buffer.getvalue()}

    @classmethod
    def from_record(cls, record: PathRecord, read_file: ReadFile) -> Self:
        """Load the arrays from `record.path`."""
        buffer = io.BytesIO(read_file(str(record.path)))
        try:
            with zipfile.ZipFile(buffer) as archive:
                require(sum(entry.file_size for entry in archive.infolist()) <= MAX_ARRAY_BYTES, "it is over 2 GiB")
            buffer.seek(0)
            with np.load(buffer, allow_pickle=False) as arrays:
                return cls(*(arrays[entry.name] for entry in fields(cls)))
        except Exception as error:  # each decoder raises different exception types
            raise UserError(
                f"Cannot read {record.path} ({summarize_error(error)}). "
                "Delete its line in explanations.jsonl to redo it."
            ) from error
