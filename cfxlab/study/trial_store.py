"""The Optuna study behind a sweep: which trials have finished, and which process has claimed each of the others.

Each finished trial has the user attribute `result`. It holds either an `error`, or the run's `metrics`, its `seconds`,
the `digests` of its inputs, and a hash of the settings that name those inputs (`sources`).
"""

import json
from collections import Counter
from functools import partial
from typing import Any

import optuna
from filelock import FileLock, Timeout
from optuna.trial import FrozenTrial, TrialState

from cfxlab.errors import UserError, require, summarize_error
from cfxlab.study.study_directory import DATABASE_FILE, StudyDirectory, StudyInfo
from cfxlab.utils.secrets import redact, reveal_secrets

FINISHED_STATES = (TrialState.COMPLETE, TrialState.FAIL)
SQLITE_TIMEOUT_SECONDS = 120

# Until a trial succeeds, a sweep aborts after this many failures with the same error, or with any errors.
MAX_IDENTICAL_FAILURES = 3
MAX_FAILURES = 10

# User attributes in the database. Existing studies depend on their spelling.
ABORTED_ATTRIBUTE = "hopeless"
DIRECTORY_ATTRIBUTE = "folder"


def open_storage(directory: StudyDirectory, url: str | None) -> optuna.storages.BaseStorage:
    """Open the database at `url`, or else the SQLite file in `directory`."""
    from sqlalchemy import URL

    try:
        sqlite_url = URL.create("sqlite", database=str(directory.path.absolute() / DATABASE_FILE)).render_as_string()
        engine_options = {} if url else {"connect_args": {"timeout": SQLITE_TIMEOUT_SECONDS}}
        storage = optuna.storages.RDBStorage(reveal_secrets(url) or sqlite_url, engine_options)
        return optuna.storages.get_storage(storage)
    except Exception as error:
        cause = redact(summarize_error(error.__cause__ or error), url or "")
        raise UserError(f"Cannot open the study's database: {cause}") from None


class TrialStore:
    """Assigns a study's trials to processes, and records their results.

    A process holds a file lock on each trial that it runs. The lock is released when the process dies, so another
    process can distinguish an abandoned trial from a running one.
    """

    def __init__(self, directory: StudyDirectory, url: str | None, info: StudyInfo) -> None:
        """Open or create the study that `info` describes, at `url` or else in `directory`."""
        self.directory = directory
        self.url = url
        self.info = info
        self._resolved_path = str(directory.path.resolve())
        self._trial_locks: dict[int, FileLock] = {}  # of the trials that this process has claimed, by number
        with self._create_lock("study"):
            if not url:
                directory.reserve(DATABASE_FILE)
            self.storage = open_storage(directory, url)
            self.study = self._load_or_create_study()

        completed_trials = self.get_completed_trials()
        self.has_succeeded = bool(completed_trials)
        self._input_hashes: dict[str, dict[str, str]] = {}  # the first `digests` seen for each `sources`
        for trial in completed_trials:
            self.find_changed_inputs(trial.user_attrs["result"])  # fills `_input_hashes`

    @property
    def identity(self) -> dict[str, Any]:
        """The flat settings that the study was started with; empty if it is new."""
        return self.study.user_attrs.get("identity", {})

    def create_report_lock(self) -> FileLock:
        """Return the lock under which one process at a time writes the analysis."""
        return self._create_lock("report")

    def start(self, identity: dict[str, Any], queue: list[dict[str, Any]]) -> None:
        """Store `identity` and `study.json`, and enqueue the initial points of `queue` that the study lacks."""
        with self._create_lock("study"):
            self.study.set_user_attr("identity", json.loads(json.dumps(identity)))
            self.directory.write_info(self.info)
            for point in queue[len(self._get_trials()) :]:
                self.study.enqueue_trial(point)

    def get_completed_trials(self) -> list[FrozenTrial]:
        """Return the trials that have succeeded."""
        return self._get_trials(TrialState.COMPLETE)

    def count_finished(self, total: int) -> int:
        """Count the trials among the first `total` that have succeeded or failed."""
        return sum(trial.number < total for trial in self._get_trials(*FINISHED_STATES))

    def claim_trials(self, count: int, total: int) -> list[optuna.Trial]:
        """Claim up to `count` of the first `total` trials: those that a dead process abandoned, or else new ones."""
        with self._create_lock("study"):
            trials = self._get_trials()[:total]
            claimed: list[optuna.Trial] = []
            for trial in filter(self._is_running_locally, trials):
                if len(claimed) < count and self._try_lock_trial(trial.number):
                    claimed.append(optuna.Trial(self.study, trial._trial_id))
            if claimed:
                return claimed

            remaining_count = total - sum(trial.state is not TrialState.WAITING for trial in trials)
            for _ in range(min(count, remaining_count)):
                new_trial = self.study.ask()
                if new_trial.number >= total:  # a process with another directory has just taken the last trial
                    self.storage.set_trial_state_values(new_trial._trial_id, TrialState.WAITING)
                    break
                new_trial.set_user_attr(DIRECTORY_ATTRIBUTE, self._resolved_path)
                require(self._try_lock_trial(new_trial.number), f"Another study is running in {self.directory.path}.")
                claimed.append(new_trial)
            return claimed

    def finish_trial(self, trial: optuna.Trial, result: dict[str, Any], values: list[float]) -> None:
        """Finish a claimed `trial`: as failed if `result` has an `error`, otherwise with the objective `values`."""
        trial.set_user_attr("result", result)
        with self._create_lock("study"):
            if "error" in result:
                self.study.tell(trial, state=TrialState.FAIL)
            else:
                self.study.tell(trial, values)
            self._trial_locks.pop(trial.number).release()
        self.has_succeeded |= "error" not in result

    def find_changed_inputs(self, result: dict[str, Any]) -> list[str]:
        """Return the inputs whose hash differs from that of an earlier trial with the same data and network settings.

        The first result for each such combination of settings is stored as the reference.
        """
        if "sources" not in result:
            return []
        reference = self._input_hashes.setdefault(result["sources"], result["digests"])
        return [name for name, value in result["digests"].items() if reference.get(name, value) != value]

    def abort_if_all_failed(self, final: bool = False) -> None:
        """Raise a `UserError` if enough trials have failed and none has succeeded. If `final`, one is enough."""
        if self.has_succeeded or self.get_completed_trials():
            self.has_succeeded = True
            return
        errors = Counter(trial.user_attrs["result"]["error"] for trial in self._get_trials(TrialState.FAIL))
        if errors and (final or max(errors.values()) >= MAX_IDENTICAL_FAILURES or errors.total() >= MAX_FAILURES):
            self.study.set_user_attr(ABORTED_ATTRIBUTE, True)
            most_common_error = errors.most_common(1)[0][0]
            raise UserError(f"All {errors.total()} trials so far failed, so the sweep stopped. {most_common_error}")

    def _load_or_create_study(self) -> optuna.Study:
        directions: list[Any] = list(self.info.objectives.values()) or ["maximize"]
        create_study = partial(
            optuna.create_study,
            storage=self.storage,
            study_name=self.info.study_name,
            directions=directions,
            load_if_exists=True,
        )
        study = create_study()
        # A trial of one process may still be running, or may have succeeded, after another process aborted.
        live_trials = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE, TrialState.RUNNING])
        if live_trials or not study.user_attrs.get(ABORTED_ATTRIBUTE):
            return study
        # `abort_if_all_failed` ended this study. Delete it, so that the corrected command starts from trial 0.
        for trial in study.get_trials(deepcopy=False, states=[TrialState.FAIL]):
            self.directory.get_trial_directory(trial.number).remove()
        optuna.delete_study(study_name=self.info.study_name, storage=self.storage)
        return create_study()

    def _get_trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self.study.get_trials(deepcopy=False, states=states or None)

    def _is_running_locally(self, trial: FrozenTrial) -> bool:
        """Return whether `trial` is marked as running in this directory. Other directories' locks are not visible."""
        trial_path = trial.user_attrs.get(DIRECTORY_ATTRIBUTE, self._resolved_path)
        return trial.state is TrialState.RUNNING and (not self.url or trial_path == self._resolved_path)

    def _create_lock(self, name: int | str) -> FileLock:
        return FileLock(self.directory.path / ".locks" / str(name))

    def _try_lock_trial(self, number: int) -> bool:
        """Acquire the lock of trial `number`. Return False if a live process holds it."""
        lock = self._create_lock(number)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            return False
        self._trial_locks[number] = lock
        return True
