"""Reads and writes the files of a run's directory.

    run.json            The config, the package versions and the hashes of the inputs.
    explanations.jsonl  The journal: one record for each query (an image to explain), appended as it finishes.
    metrics.json        The metrics over all queries.
    predictions.csv     The classifier's prediction for each test image that it was evaluated on.
    report.html         Written last, so that it marks the run as finished.
    error.txt           The traceback, if the run is a sweep's trial and failed.

`FORMAT` versions the layout of these files. `REVISION` versions the config's keys and the way hashes are computed.
"""

import json
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from cfxlab.core.metrics import Metric
from cfxlab.core.records import Record, Result, Status
from cfxlab.errors import UserError, require, summarize_error
from cfxlab.runs.storage.migration import REVISION, upgrade_config
from cfxlab.utils.files import read_json, write_atomic
from cfxlab.utils.manifest import ManagedDirectory

FORMAT = 1
INFO_FILE = "run.json"
METRICS_FILE = "metrics.json"
JOURNAL_FILE = "explanations.jsonl"
REPORT_FILE = "report.html"
ERROR_FILE = "error.txt"
STUDY_FILE = "study.json"
LOCK_FILE = ".run.lock"
JOURNAL_LOCK_FILE = ".journal.lock"
NEW_DIRECTORY_HINT = "Give this run another hydra.run.dir, or delete that directory."


@dataclass(kw_only=True)
class RunInfo:
    """The content of `run.json`."""

    revision: int = REVISION  # of the config's keys and of the hashes
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])  # also the id of its W&B run
    name: str = "run"  # the experiment
    seconds: float = 0  # summed over the invocations that ran to completion
    config: dict[str, Any] = field(default_factory=dict)  # resolved, with secrets masked
    seed: int = 0
    versions: dict[str, str] = field(default_factory=dict)
    device: str = ""
    working_folder: str = ""  # the base of the config's relative paths
    preprocessing: dict[str, Any] = field(default_factory=dict)  # the classifier's, with its origin
    # The model's class for each label of the dataset that has one. None in the runs of releases up to 0.4.
    true_classes: dict[str, str] | None = None
    digests: dict[str, str] = field(default_factory=dict)  # of the data, the user's code and each network's weights
    responses: dict[str, list[float]] = field(default_factory=dict)  # each network's output on a fixed input
    metrics: list[Metric] = field(default_factory=list)  # their descriptions


class ResultDirectory(ManagedDirectory):
    """The base of run and sweep directories, whose JSON files have a `format` field."""

    def read_json(self, name: str) -> dict[str, Any]:
        """Read the JSON file `name`, or return an empty dict if it does not exist."""
        path = self.path / name
        if not path.exists():
            return {}
        content = read_json(path)
        is_supported = isinstance(content, dict) and content.get("format") == FORMAT
        require(is_supported, f"{path} is not in format {FORMAT}. Another program or a newer cfxlab wrote it.")
        return content

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        """Write `content` and the `format` field to the JSON file `name`."""
        self.write(name, json.dumps({"format": FORMAT, **content}, indent=2, allow_nan=False) + "\n")

    def has_result_file(self, name: str, *keys: str) -> bool:
        """Return whether `name` is a JSON file in cfxlab's format that has all of `keys`."""
        with suppress(UserError):
            return set(keys) <= self.read_json(name).keys()
        return False

    def list_matching(self, *patterns: str) -> list[str]:
        """List the relative paths of the files and directories that match any glob pattern."""
        return [path.relative_to(self.path).as_posix() for pattern in patterns for path in self.path.glob(pattern)]

    def require_resumable(self, revision: int, key: str) -> None:
        """Reject resuming results of another `revision`. The message tells the user to change the config `key`."""
        release = "cfxlab 0.1 or 0.2" if revision == 1 else "a newer cfxlab"
        require(
            revision == REVISION,
            f"{self.path} was written by {release} and cannot be resumed. Its results are unchanged, and still open "
            f"with cfxlab.load_run and cfxlab analyse. Set another {key}.",
        )


class RunDirectory(ResultDirectory):
    """Reads and writes one run's results."""

    @property
    def journal_path(self) -> Path:
        """The file to which a line is appended as each query finishes."""
        return self.path / JOURNAL_FILE

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Prevent other processes from running in this directory."""
        if not (self.path / INFO_FILE).exists() and not (self.path / LOCK_FILE).exists():
            self.reserve(LOCK_FILE)  # list it in the manifest, so that `remove` deletes it
        try:
            with FileLock(self.path / LOCK_FILE, timeout=0):
                yield
        except Timeout:
            raise UserError(f"Another process is writing to {self.path}. Wait for it, or set hydra.run.dir.") from None

    def read_info(self) -> RunInfo | None:
        """Read `run.json` and upgrade its config, or return None if the run has not written it yet."""
        if not (stored := self.read_json(INFO_FILE)):
            return None
        try:
            values = {entry.name: stored[entry.name] for entry in fields(RunInfo) if entry.name in stored}
            values.setdefault("revision", 1)
            values["metrics"] = [Metric(**description) for description in stored.get("metrics", [])]
            values["config"] = upgrade_config(stored["config"])
            return RunInfo(**values)
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"{self.path / INFO_FILE} is corrupt, or was not written by cfxlab ({summarize_error(error)}). "
                f"{NEW_DIRECTORY_HINT}"
            ) from error

    def write_info(self, info: RunInfo) -> None:
        """Replace `run.json`."""
        self.reserve(INFO_FILE)
        self.write_json(INFO_FILE, asdict(info))

    def read_journal(self) -> dict[str, dict[str, Any]]:
        """Read the journal's entries by query id. A truncated last line, which a killed process leaves, is ignored."""
        lines = self.journal_path.read_bytes().split(b"\n")[:-1] if self.journal_path.exists() else []
        entries = {}
        for line_number, line in enumerate(lines, 1):
            try:
                entry = json.loads(line)
                require(isinstance(entry["query"], str) and Status(entry["status"]), "its query is not a string")
            except (ValueError, KeyError, TypeError, RecursionError) as error:
                raise UserError(
                    f"{self.journal_path}, line {line_number} is corrupt ({summarize_error(error)}). "
                    "Delete that line to recompute its query."
                ) from error
            entries[entry["query"]] = entry
        return entries

    def read_records[RecordT: Record](self, record_class: type[RecordT]) -> dict[str, RecordT]:
        """Read the finished queries' records by query id, as instances of `record_class`."""
        return {query: record_class.from_json(entry) for query, entry in self.read_journal().items()}

    def append_results(self, results: Sequence[Result[Any]]) -> None:
        """Store finished queries durably. Several processes may call this concurrently."""
        for result in results:  # write the files before the journal lines that refer to them
            result.record.require_finite()
            for name, content in result.files.items():
                self.write(name, content)
        with FileLock(self.path / JOURNAL_LOCK_FILE), self.journal_path.open("ab") as file:
            file.write(_serialize_records(result.record for result in results))
            file.flush()
            os.fsync(file.fileno())

    def write_journal(self, records: Iterable[Record]) -> None:
        """Replace the journal."""
        write_atomic(self.reserve(JOURNAL_FILE), _serialize_records(records))

    def read_file(self, name: str) -> bytes:
        """Read a file that a record names. A path outside the directory is rejected."""
        path = self.path / name
        is_inside = not Path(name).is_absolute() and ".." not in Path(name).parts
        require(
            is_inside and path.is_file(),
            f"There is no file at {path}. Delete its line in {self.journal_path} to recompute it.",
        )
        return path.read_bytes()


def _serialize_records(records: Iterable[Record]) -> bytes:
    # A user's metric may return NumPy or torch scalars.
    lines = (json.dumps(record.to_json(), allow_nan=False, default=lambda value: value.tolist()) for record in records)
    return "".join(line + "\n" for line in lines).encode()
