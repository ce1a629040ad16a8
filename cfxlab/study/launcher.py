"""Run trials through a Hydra launcher, so that a killed worker fails only its own trial."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from typing import Any

from cfxlab.study.composition import TrialConfigLoader
from cfxlab.utils.secrets import SECRETS_ENV_VAR

# What submitit, joblib and Ray raise when a job dies. They are matched by name because each library is optional.
KILLED_JOB_ERRORS = {"UncompletedJobError", "TerminatedWorkerError", "WorkerCrashedError", "OutOfMemoryError"}
MAX_ATTEMPTS = 2  # a job may be killed for a transient reason, such as preemption


class TrialLauncher:
    """Wraps a Hydra launcher. It retries killed jobs, and works around behaviors of submitit and Ray."""

    def __init__(self, launcher: Any) -> None:
        self.launcher = launcher
        self.is_ray = type(launcher).__module__.startswith("hydra_plugins.hydra_ray")
        self.is_submitit = "submitit" in type(launcher).__module__
        if type(launcher).__name__ == "BasicLauncher":
            loader: Any = TrialConfigLoader(launcher.hydra_context.config_loader)
            launcher.hydra_context = replace(launcher.hydra_context, config_loader=loader)
        if type(launcher).__name__ == "LocalLauncher" and not launcher.params.get("gpus_per_node"):
            # submitit hides all GPUs from a local job that requests none. Give it this process's GPUs.
            visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
            if visible_devices is None:
                restore_command = "unset CUDA_VISIBLE_DEVICES"
            else:
                restore_command = f"export CUDA_VISIBLE_DEVICES={shlex.quote(visible_devices)}"
            launcher.params["setup"] = [restore_command, *launcher.params.get("setup", ())]

    def launch(self, jobs: Sequence[Sequence[str]], first_job_number: int) -> list[dict[str, Any]]:
        """Run each list of overrides in `jobs`, numbered from `first_job_number`, and return the results."""
        # Ray's workers may not inherit the environment variable that holds the secrets. Its jobs are never written to
        # disk, so their overrides can carry it.
        if self.is_ray and (secrets := os.environ.get(SECRETS_ENV_VAR)):
            jobs = [[*overrides, f"++hydra.job.env_set.{SECRETS_ENV_VAR}='{secrets}'"] for overrides in jobs]
        if self.is_submitit:
            # It pickles Hydra's config loader to disk, whose cache holds YAML files that may contain secrets.
            self.launcher.hydra_context.config_loader._active_repository.cache.clear()
        numbered_jobs = list(enumerate(jobs, first_job_number))
        if self.is_submitit and len(jobs) > 1:
            # In a single call, the first job to die would discard the results of the jobs that are still running.
            with ThreadPool(len(jobs)) as pool:
                return pool.starmap(self._launch_with_retry, numbered_jobs)
        # If a job of the batch is killed, each is run again alone to identify it.
        batch_results = self._try_launch(jobs, first_job_number) if len(jobs) > 1 else None
        return batch_results or [self._launch_with_retry(*job) for job in numbered_jobs]

    def _launch_with_retry(self, job_number: int, overrides: Sequence[str]) -> dict[str, Any]:
        """Return one job's result, or an `error` if it is killed in every attempt."""
        for _ in range(MAX_ATTEMPTS):
            if results := self._try_launch([overrides], job_number):
                return results[0]
        hint = "It may need more memory or time than the launcher gives."
        return {"error": f"Its job was killed {MAX_ATTEMPTS} times. {hint}"}

    def _try_launch(self, jobs: Sequence[Sequence[str]], first_job_number: int) -> list[dict[str, Any]] | None:
        """Return the results of `jobs`, or None if one was killed."""
        try:
            return [job.return_value for job in self.launcher.launch(jobs, initial_job_idx=first_job_number)]
        except Exception as error:
            if KILLED_JOB_ERRORS.isdisjoint(cls.__name__ for cls in type(error).__mro__):
                raise
            return None
