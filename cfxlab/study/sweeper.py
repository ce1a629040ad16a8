"""A thin layer over hydra-optuna-sweeper: queued trials, exact resumption, and failures that don't end a sweep.

A point is a value for each swept key, and a trial is the run of one point, in a subdirectory named by its number. A
grid enqueues all its points at the start. A search, such as TPE, samples each point from the results so far. The
`TrialStore` holds the Optuna study, and assigns the trials that remain to be run.
"""

import itertools
import math
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import optuna
from hydra.utils import instantiate
from hydra_plugins.hydra_optuna_sweeper._impl import OptunaSweeperImpl, create_params_from_overrides
from omegaconf import DictConfig, OmegaConf

from cfxlab.errors import UserError, require, require_number, summarize_error
from cfxlab.runs.config.catalog import get_declaration
from cfxlab.runs.config.instantiate import instantiate_node
from cfxlab.runs.config.overrides import OverrideResolver, mask_config_secrets
from cfxlab.runs.config.schema import RunSettings, parse_settings
from cfxlab.runs.error_messages import ThresholdNotMetError
from cfxlab.runs.storage.identity import compute_identity, require_same_identity
from cfxlab.runs.storage.migration import unflatten_config, upgrade_config
from cfxlab.runs.storage.run_directory import INFO_FILE
from cfxlab.runs.thresholds import validate_declared_thresholds
from cfxlab.study.launcher import TrialLauncher
from cfxlab.study.objectives import Objectives, get_default_objectives, parse_objectives
from cfxlab.study.study_directory import HELD_OUT_DIRECTORY, LEGACY_REVISION, StudyDirectory, StudyInfo
from cfxlab.study.trial_store import TrialStore
from cfxlab.utils.cache import Cache, compute_hash
from cfxlab.utils.console import create_progress_bar, log_message, silence_loggers
from cfxlab.utils.secrets import hide_override_secrets, hide_secrets

MAX_HELD_OUT_TRIALS = 5  # of the Pareto front, which are run again on unseen queries

type Point = dict[str, Any]  # a value for each swept key


class StudySweeper(OptunaSweeperImpl):
    """Runs a grid or a search as one resumable Optuna study."""

    config: DictConfig
    launcher: Any

    def __init__(
        self,
        sampler: DictConfig,
        objectives: Sequence[str] | None,
        params: DictConfig | None,
        queue: Sequence[DictConfig],
        n_trials: int | None,
        n_jobs: int | None,
        storage: str | None,
        study_name: str,
    ) -> None:
        """Validate the keys of `conf/hydra/sweeper/study.yaml`.

        Args:
            sampler: The Optuna sampler, which `hydra/sweeper/sampler` selects.
            objectives: The metrics to optimize, or None for the method's default pair.
            params: The values to sweep for each key, such as `0,1,10` or `interval(0, 3)`.
            queue: The points to run first.
            n_trials: The number of trials, or None for a whole grid.
            n_jobs: The number of trials in a batch, or None to derive it from the launcher.
            storage: A database URL, or None for SQLite in the sweep's directory.
            study_name: The study's name in that database.
        """
        # The literals are the base class's direction, max_failure_rate and custom_search_space, which are unused here.
        super().__init__(sampler, None, storage, study_name, n_trials or 0, n_jobs or 0, 1.0, None, params)
        for name, count in (("n_trials", n_trials), ("n_jobs", n_jobs)):
            if count is not None:
                require_number(f"hydra.sweeper.{name}", count, 1, integer=True)
        self.objective_names = None if objectives is None else list(map(str, objectives))
        self.queue: list[Point] = [
            {str(key): hide_secrets(str(key), value) for key, value in point.items()} for point in queue
        ]
        self.is_grid = sampler._target_.endswith("GridSampler")

    def sweep(self, arguments: list[str]) -> None:
        """Run the missing trials, and then the analysis. `arguments` are the command line's overrides."""
        with silence_loggers(optuna.logging.get_logger("optuna")):
            require(not self.config.dry_run, "dry_run is for single runs. Try it on one point of the sweep.")
            self._prepare(arguments)
            trial_count = self._get_trial_count()
            logger = instantiate_node("logger", OmegaConf.to_container(self.config.logger, resolve=True))
            self.directory.require_usable([*logger.files])
            store = TrialStore(self.directory, self.storage, self._create_info())
            if store.identity:
                self._require_same_settings(store.identity)
                self._require_same_inputs(store)
            store.start(self._compute_identity(), self.queue)

            with create_progress_bar("Trials", trial_count, store.count_finished(trial_count)) as bar:
                while trials := store.claim_trials(self._get_batch_size(trial_count), trial_count):
                    self._run_trials(store, trials)
                    bar.update(max(0, trials[-1].number + 1 - bar.n))  # other processes may have run those between
                    store.abort_if_all_failed()
            store.abort_if_all_failed(final=True)

            from cfxlab.study.analysis import analyze_study  # pandas and Matplotlib are slow to import

            with store.create_report_lock():
                if not self.is_grid and store.count_finished(trial_count) == trial_count:
                    self._run_held_out_trials(store)
                failure = analyze_study(
                    self.directory.path, storage=self.storage, logger=logger, declaration=self.declaration
                )
            if failure:
                raise ThresholdNotMetError(failure)

    # Setup.

    def _prepare(self, arguments: list[str]) -> None:
        self.directory = StudyDirectory(self.sweep_dir)
        self.trial_launcher = TrialLauncher(self.launcher)
        sources = self.config.hydra.runtime.config_sources
        self.config_dirs = [source.path for source in sources if source.provider == "command-line"]
        self.override_resolver = OverrideResolver([Path(uri.removeprefix("file://")) for uri in self.config_dirs])
        mask_config_secrets(self.config)  # submitit writes the config to disk
        config: Any = OmegaConf.to_container(self.config)
        self.settings = {key: value for key, value in config.items() if key != "hydra"}
        self.declaration = get_declaration(self.settings["method"])
        self._parse_search_space(arguments)
        self.objectives = self._select_objectives()
        self.thresholds = self._parse_thresholds()

    def _parse_search_space(self, arguments: list[str]) -> None:
        """Split the overrides into `search_space`, `fixed_params` and `deletions` (`~key`), and enqueue a grid.

        `arguments`, from the command line, take precedence over the experiment's `hydra.sweeper.params`.
        """
        try:
            preset = list(map(hide_override_secrets, self._parse_sweeper_params_config()))
            search_space, fixed_params, self.deletions = create_params_from_overrides(preset + arguments)
            swept_by_arguments = create_params_from_overrides(arguments)[0]
            self.fixed_params = {key: value for key, value in fixed_params.items() if key not in swept_by_arguments}
            self.search_space = {key: values for key, values in search_space.items() if key not in self.fixed_params}
            if self.is_grid:
                axes = map(self._to_grid_sampler_choices, self.search_space.values())
                self.queue = [dict(zip(self.search_space, point, strict=True)) for point in itertools.product(*axes)]
        except (ValueError, NotImplementedError) as error:
            raise UserError(
                f"{summarize_error(error)} List the values, or add hydra/sweeper/sampler=tpe for an interval."
            ) from error
        self.queue = [{key: value for key, value in point.items() if key in self.search_space} for point in self.queue]

    def _parse_thresholds(self) -> dict[str, Any]:
        """Return the thresholds, validated as far as possible before the first trial."""
        for key in self.search_space:
            require(key.lstrip("+").split(".")[0] != "thresholds", f"{key} changes no result, so it can't be swept.")
        thresholds = parse_settings(RunSettings, {"thresholds": self.config.thresholds}).thresholds
        if not any(map(self.override_resolver.is_group, self.search_space)):  # another option may have other metrics
            validate_declared_thresholds(thresholds, self.declaration, self.settings.get("metric"))
        return thresholds

    def _select_objectives(self) -> Objectives:
        if self.objective_names is not None:
            return parse_objectives(self.objective_names, self.declaration.create_catalog())
        # A grid needs no objectives to run, and its analysis falls back to the metrics that the trials measured.
        objectives = get_default_objectives(
            self.declaration, lambda metric: self.is_grid or not metric.needs_keypoints or self._has_keypoints()
        )
        require(objectives or self.is_grid, "Name the metrics to optimize, as in objectives=[+flip_rate,-NAME].")
        return objectives

    def _has_keypoints(self) -> bool:
        node = OmegaConf.to_container(self.config.dataset, resolve=True, throw_on_missing=True)
        cache = Cache(self.config.cache_dir, self.config.cache_gb)
        return bool(instantiate_node("dataset", node, {"cache": cache}).parts)

    def _get_trial_count(self) -> int:
        """Return the number of trials of the finished study."""
        if self.is_grid:
            return min(self.n_trials or len(self.queue), len(self.queue))
        require(self.n_trials, "Set hydra.sweeper.n_trials.")
        return self.n_trials

    def _get_batch_size(self, trial_count: int) -> int:
        """Return the number of trials to launch at once."""
        launcher = self.config.hydra.launcher
        if self.n_jobs or launcher._target_.endswith("BasicLauncher"):
            return self.n_jobs or 1
        return launcher.n_jobs if launcher.get("n_jobs", 0) > 0 else min(trial_count, os.cpu_count() or 1)

    def _create_info(self) -> StudyInfo:
        return StudyInfo(
            name=self.config.hydra.runtime.choices.get("experiment") or "sweep",
            grid=self.is_grid,
            swept=list(self.search_space),
            objectives=self.objectives,
            overrides=[*(f"{key}={value}" for key, value in self.fixed_params.items()), *self.deletions],
            config_dirs=self.config_dirs,
            study_name=str(self.study_name),
            elsewhere=bool(self.storage),
            thresholds=self.thresholds,
        )

    # Resumption.

    def _compute_identity(self) -> dict[str, Any]:
        """Return the flat settings that the study's points and results depend on."""
        return compute_identity(self.settings, self.declaration) | self._describe_search()

    def _describe_search(self) -> dict[str, Any]:
        """Return the settings that determine the points. The keys are stored, and appear in error messages."""
        search_space = {key: str(values) for key, values in self.search_space.items()}
        search = {"the sweep": search_space, "the sampler": self.sampler._target_}
        return search if self.is_grid else search | {"the objectives": self.objectives}

    def _require_same_settings(self, stored_identity: dict[str, Any]) -> None:
        """Raise a `UserError` if the study was started with other settings."""
        location_key = "hydra.sweeper.study_name" if self.storage else "hydra.sweep.dir"
        # A new directory has no study.json, but its database may hold a study from before configs named a method.
        if "method.name" not in stored_identity:
            self.directory.require_resumable(LEGACY_REVISION, location_key)
        # Only the keys of `_describe_search` contain a space.
        stored_settings = {key: value for key, value in stored_identity.items() if " " not in key}
        expected = compute_identity(upgrade_config(unflatten_config(stored_settings)), self.declaration)
        expected |= {key: stored_identity.get(key) for key in self._describe_search()}
        hint = f"Give this sweep another {location_key}."
        require_same_identity(expected, self._compute_identity(), location=self.directory.path, hint=hint)

    def _require_same_inputs(self, store: TrialStore) -> None:
        """Raise a `UserError` if the data, the networks or the user's code have changed since the completed trials."""
        # A dry run in a completed trial's directory fails if its inputs have changed. One per set of inputs suffices.
        trials_by_inputs = {
            compute_hash(trial.user_attrs["result"]["digests"]): trial
            for trial in store.get_completed_trials()
            if (self.directory.get_trial_directory(trial.number).path / INFO_FILE).exists()
        }
        dry_runs = {str(trial.number): trial.params | {"dry_run": "true"} for trial in trials_by_inputs.values()}
        for result in self._launch_points(dry_runs):
            if "error" in result:
                raise UserError(result["error"].replace("run another hydra.run.dir", "sweep another hydra.sweep.dir"))

    # Execution.

    def _launch_points(self, points: dict[str, Point], first_job_number: int = 0) -> list[dict[str, Any]]:
        """Run each of `points` in the subdirectory that is its key, and return the results."""
        resolver = self.override_resolver
        jobs = []
        for subdirectory, point in points.items():
            overrides = [*(f"{key}={value}" for key, value in (self.fixed_params | point).items()), *self.deletions]
            overrides = [*resolver.get_implied_overrides(overrides), *map(resolver.force_add, overrides)]
            jobs.append([*overrides, f"hydra.sweep.subdir='{subdirectory}'"])
        return self.trial_launcher.launch(jobs, first_job_number) if jobs else []

    @cached_property
    def _sampler_factory(self) -> Callable[..., optuna.samplers.BaseSampler]:
        return instantiate(self.sampler, _partial_=True)

    def _run_trials(self, store: TrialStore, trials: list[optuna.Trial]) -> None:
        """Sample the points of the claimed `trials`, run them, and record their results."""
        for trial, (name, distribution) in itertools.product(trials, self.search_space.items()):
            # With a seed for each draw, a resumed study samples the same points as an uninterrupted one.
            if not self.is_grid:
                seed = int(compute_hash(self.sampler.get("seed"), trial.number, name)[:8], 16)
                store.study.sampler = self._sampler_factory(seed=seed)
            trial._suggest(name, distribution)
        results = self._launch_points({str(trial.number): trial.params for trial in trials}, trials[0].number)

        fatal_errors = []  # a trial that stops the sweep stays unfinished, and is run again on resumption
        for trial, result in zip(trials, results, strict=True):
            if result.get("fatal"):
                fatal_errors.append(result["error"])
            elif changed_inputs := store.find_changed_inputs(result):
                self.directory.get_trial_directory(trial.number).remove()
                fatal_errors.append(
                    f"The {' and '.join(changed_inputs)} changed since this study began. Restore that, or set another "
                    "hydra.sweep.dir."
                )
            else:
                self._finish_trial(store, trial, result)
        if fatal_errors:
            raise UserError(fatal_errors[0])

    def _finish_trial(self, store: TrialStore, trial: optuna.Trial, result: dict[str, Any]) -> None:
        """Record the objective values of `trial`. In a search, a trial that lacks one has failed."""
        values = [result.get("metrics", {}).get(name) for name in self.objectives]
        missing = [
            name for name, value in zip(self.objectives, values, strict=True) if value is None or math.isnan(value)
        ]
        if self.is_grid:
            # Optuna requires values. A grid's points don't depend on them, so zeros serve as placeholders.
            if missing or len(values) != len(store.study.directions):
                values = [0] * len(store.study.directions)
        elif missing and "error" not in result:
            result["error"] = (
                f"The objective {missing[0]} has no value. No query was attempted, or the run does not measure it."
            )
        store.finish_trial(trial, result, values)
        if "error" in result and store.has_succeeded:
            log_message(f"Trial {trial.number} failed. {result['error']}")

    def _run_held_out_trials(self, store: TrialStore) -> None:
        """Run a few trials of the Pareto front again on unseen queries: the next `limit` / 2 after the study's own."""
        from cfxlab.study.trials import StudyResults

        if self.config.limit is None or {"limit", "offset", "seed"} & set(self.search_space):
            return
        study = StudyResults.load(self.directory.path, self.storage, self.declaration)
        held_out_overrides = {
            "offset": self.config.offset + self.config.limit,
            "limit": math.ceil(self.config.limit / 2),
            "logger": "none",
        }
        self.fixed_params = {key: value for key, value in self.fixed_params.items() if "logger." not in key}
        params = {trial.number: trial.params for trial in store.get_completed_trials()}
        points = {
            f"{HELD_OUT_DIRECTORY}/{number}": params[number] | held_out_overrides
            for number in study.subsample_front(MAX_HELD_OUT_TRIALS)
        }
        for result in self._launch_points(points):
            if result.get("fatal"):
                raise UserError(result["error"])
