"""A sweep's directory: a subdirectory for each trial, the study's database, and the analysis."""

import math
from dataclasses import asdict, dataclass, field, fields

from cfxlab.errors import require
from cfxlab.runs.storage.migration import REVISION
from cfxlab.runs.storage.run_directory import INFO_FILE, REPORT_FILE, STUDY_FILE, ResultDirectory, RunDirectory

DATABASE_FILE = "study.db"  # Optuna's storage, unless the study is on a server
TRIALS_CSV_FILE = "trials.csv"  # a row for each finished trial
TRIALS_JSON_FILE = "trials.json"  # the same rows if the study is on a server, so that an analysis needs no connection
HELD_OUT_DIRECTORY = "held_out"  # the best trials, run again on queries that the study did not use

LEGACY_REVISION = 1  # of cfxlab 0.1 and 0.2, whose files name no revision
MTIME_TOLERANCE_SECONDS = 60


@dataclass(kw_only=True)
class StudyInfo:
    """The content of `study.json`."""

    name: str  # the experiment
    grid: bool  # whether the points are listed rather than sampled
    swept: list[str]  # the swept keys, as given on the command line
    objectives: dict[str, str]  # "maximize" or "minimize" for each metric
    overrides: list[str]  # those that all trials share, with secrets masked
    config_dirs: list[str] = field(default_factory=list)  # from --config-dir
    study_name: str  # in the database
    elsewhere: bool  # whether the database is on a server, whose URL is never stored
    thresholds: dict[str, float | None] = field(default_factory=dict)  # those of the latest command
    began_in_revision: int = REVISION  # of the config's keys


class StudyDirectory(ResultDirectory):
    """Reads and writes the files that belong to a whole sweep."""

    def list_legacy_files(self) -> list[str]:
        """Return the analysis files of cfxlab 0.1 or 0.2, which wrote no manifest. A new analysis may replace them."""
        if not self.has_result_file(STUDY_FILE, "swept", "study_name"):
            return []
        # The report was written last, so a table or figure that is clearly newer has been edited since.
        report_path = self.path / REPORT_FILE
        cutoff = report_path.stat().st_mtime + MTIME_TOLERANCE_SECONDS if report_path.exists() else math.inf
        artifacts = self.list_matching(TRIALS_CSV_FILE, "figures/*", "tables/*")
        unedited = [name for name in artifacts if (self.path / name).stat().st_mtime < cutoff]
        return self.list_matching(TRIALS_JSON_FILE, REPORT_FILE) + unedited

    def get_trial_directory(self, name: int | str) -> RunDirectory:
        """Return the directory of the trial with this number or relative path."""
        return RunDirectory(self.path / str(name))

    def read_info(self) -> StudyInfo:
        """Read `study.json`. Raise a `UserError` if it is missing."""
        content = self.read_json(STUDY_FILE)
        require(content, f"{self.path} is not a sweep's directory: it has no {STUDY_FILE}.")
        content = {"began_in_revision": LEGACY_REVISION} | content
        return StudyInfo(**{entry.name: content[entry.name] for entry in fields(StudyInfo) if entry.name in content})

    def write_info(self, info: StudyInfo) -> None:
        """Replace `study.json`."""
        self.reserve(STUDY_FILE)
        self.write_json(STUDY_FILE, asdict(info))

    def require_usable(self, logger_files: list[str]) -> None:
        """Reject a study too old to resume, a single run, or foreign files under the names that a sweep writes."""
        subdirectories = [
            name
            for name in self.list_matching("*")
            if name.isdecimal() or name in (HELD_OUT_DIRECTORY, "figures", "tables")
        ]
        # Another process may be starting this sweep. It writes study.json before any subdirectory, so read that last.
        has_started = self.has_result_file(STUDY_FILE, "swept")
        if has_started:
            self.require_resumable(self.read_info().began_in_revision, "hydra.sweep.dir")
        require(
            not self.has_result_file(INFO_FILE, "config"),
            f"{self.path} holds a single run. Set another hydra.sweep.dir.",
        )
        names = [STUDY_FILE, DATABASE_FILE, TRIALS_CSV_FILE, TRIALS_JSON_FILE, REPORT_FILE, *logger_files]
        self.require_writable(names if has_started else [*names, *subdirectories])
