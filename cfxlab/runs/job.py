"""The task function that Hydra calls for a run or a trial. Cheap checks come first, before torch is imported."""

import atexit
import functools
import gc
import traceback
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from cfxlab.core.records import MODEL_FILE
from cfxlab.core.runtime import ObjectCache
from cfxlab.errors import UserError, require
from cfxlab.report.predictions import PREDICTIONS_FILE
from cfxlab.runs.config.input_overrides import get_input_overrides
from cfxlab.runs.config.instantiate import instantiate_node
from cfxlab.runs.config.overrides import mask_config_secrets
from cfxlab.runs.config.run_config import RunConfig, require_same_family
from cfxlab.runs.error_messages import format_error, is_environment_error
from cfxlab.runs.storage.identity import compute_identity, require_same_identity
from cfxlab.runs.storage.run_directory import (
    ERROR_FILE,
    INFO_FILE,
    JOURNAL_FILE,
    METRICS_FILE,
    NEW_DIRECTORY_HINT,
    REPORT_FILE,
    STUDY_FILE,
    RunDirectory,
)
from cfxlab.runs.thresholds import InvalidThresholdError
from cfxlab.utils.secrets import hide_secrets, redact


class Job:
    """Runs configs sequentially, and keeps their datasets and networks loaded in between."""

    def __init__(self) -> None:
        self.objects = ObjectCache()

    def __reduce__(self) -> tuple[Any, tuple]:
        """Unpickle as the worker's singleton. A launcher sends a job with each trial, but networks should load once."""
        return _get_worker_job, ()

    def run(self, config: DictConfig, sweep_name: str | None = None) -> dict[str, Any]:
        """Run the config's task in Hydra's output directory, as a trial of the sweep `sweep_name` if that is given.

        Returns:
            The result of `Task.run`.
        """
        hydra = HydraConfig.get()
        directory = RunDirectory(hydra.runtime.output_dir)
        try:
            # This precedes resolution, since an option of another family may interpolate keys that do not exist.
            require_same_family(config)
            resolved: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
            hide_secrets("", resolved)  # register the secrets of YAML files and the environment with `redact`
            run_config = RunConfig.from_config(resolved, groups=hydra.runtime.choices)
            logger = instantiate_node("logger", resolved["logger"])
            _validate_directory(directory, run_config, [*logger.files])
            run_config.load_dataset(self.objects)
        except Exception:
            with suppress(OSError):
                directory.path.rmdir()  # succeeds only if it is empty
            raise
        # Only the report of a `DatasetMethod` prints these.
        input_overrides = [] if run_config.declaration.per_query else get_input_overrides(run_config, hydra)
        task = _import_tasks().Task(
            run_config,
            directory,
            self.objects,
            logger,
            experiment_name=hydra.runtime.choices.get("experiment") or "run",
            sweep_name=sweep_name,
            input_overrides=input_overrides,
        )
        return task.run()

    def run_trial(self, config: DictConfig) -> dict[str, Any]:
        """Run a sweep's trial. Return a failure as `error`, with `fatal` set if the trial's point is not its cause."""
        hydra = HydraConfig.get()
        try:
            return self.run(config, sweep_name=Path(hydra.sweep.dir).absolute().name)
        except Exception as error:
            if not config.dry_run:
                with suppress(OSError, UserError):
                    RunDirectory(hydra.runtime.output_dir).write(ERROR_FILE, redact(traceback.format_exc()))
            is_fatal = is_environment_error(error) or isinstance(error, InvalidThresholdError)
            return {"error": format_error(error), "fatal": is_fatal}
        finally:
            mask_config_secrets(config)  # a launcher may write the config to disk with the result


@functools.cache
def _get_worker_job() -> Job:
    return Job()


def _validate_directory(directory: RunDirectory, run_config: RunConfig, logger_files: list[str]) -> None:
    """Reject a directory with results that cannot be resumed, or with foreign files that the run would overwrite."""
    declaration = run_config.declaration
    holds_sweep = directory.has_result_file(STUDY_FILE, "swept")
    require(not holds_sweep, f"{directory.path} holds a sweep. {NEW_DIRECTORY_HINT}")
    if stored_info := directory.has_result_file(INFO_FILE, "config") and directory.read_info():
        directory.require_resumable(stored_info.revision, "hydra.run.dir")
        require_same_identity(
            compute_identity(stored_info.config, declaration),
            compute_identity(run_config.config, declaration),
            location=directory.path,
            hint=NEW_DIRECTORY_HINT,
        )
    if run_config.run.task == "train":
        task_files = [MODEL_FILE]
    else:
        task_files = [JOURNAL_FILE, PREDICTIONS_FILE] if declaration.per_query else [JOURNAL_FILE]
    directory.require_writable([INFO_FILE, METRICS_FILE, REPORT_FILE, *task_files, *declaration.files, *logger_files])


@functools.cache
def _import_tasks() -> ModuleType:
    """Import `tasks`, and with it torch and Lightning, and exclude their objects from garbage collection.

    They create about a million objects that live until exit. Scanning those would cost seconds during the import and
    between trials.
    """
    gc.disable()
    try:
        from cfxlab.runs import tasks
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(_unfreeze_objects)
    return tasks


def _unfreeze_objects() -> None:
    """Let interpreter shutdown collect the frozen objects. Otherwise nanobind reports Triton's types as leaks."""
    gc.unfreeze()
    gc.disable()  # skips the full scan before module teardown; the collections during teardown still run
