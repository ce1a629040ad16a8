"""A sweep's finished trials as a table, and their Pareto front: the trials that no other trial dominates."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import pandas as pd

from cfxlab.core.declaration import Declaration
from cfxlab.core.metrics import ACCURACY, MetricCatalog
from cfxlab.errors import require
from cfxlab.report.metrics import format_value
from cfxlab.runs.config.catalog import get_declaration, load_method_nodes
from cfxlab.study.objectives import get_default_objectives
from cfxlab.study.study_directory import DATABASE_FILE, TRIALS_JSON_FILE, StudyDirectory, StudyInfo
from cfxlab.study.trial_store import FINISHED_STATES, open_storage
from cfxlab.utils.files import read_json
from cfxlab.utils.secrets import redact_settings

MIN_OBJECTIVE_RANGE = 1e-12

type TrialRow = dict[str, Any]  # a trial's number, state, swept settings, metrics, seconds and error


def find_pareto_front(costs: np.ndarray) -> np.ndarray:
    """Return the indices of the non-dominated rows of `costs` [n, 2], by ascending first cost. Ties keep the first."""
    order = np.lexsort((costs[:, 1], costs[:, 0]))
    previous_best = np.r_[np.inf, np.minimum.accumulate(costs[order, 1])[:-1]]
    return order[costs[order, 1] < previous_best]


def compute_hypervolume(costs: np.ndarray, reference: np.ndarray) -> float:
    """Return the area between the Pareto front of `costs` [n, 2] and the `reference` point [2]."""
    front = np.minimum(costs[find_pareto_front(costs)], reference)
    return float(np.diff(np.r_[front[:, 0], reference[0]]) @ (reference[1] - front[:, 1]))


@dataclass
class StudyResults:
    """A sweep's finished trials.

    Attributes:
        rows: A row for each finished trial, in order.
        completed_rows: The rows of the trials that succeeded.
        objectives: The two metrics of the front. For a grid that did not measure its own, the method's next pair.
        table: The completed rows that have both objectives.
        method_names: The methods that the trials ran.
        catalog: The descriptions of the trials' metrics.
    """

    directory: StudyDirectory
    info: StudyInfo
    rows: list[TrialRow]
    declaration: Declaration | None = None  # of the method; a built-in one is looked up if it is not given

    @classmethod
    def load(cls, path: Path, url: str | None = None, declaration: Declaration | None = None) -> StudyResults:
        """Load a sweep's trials from its database.

        Args:
            path: The sweep's directory.
            url: The URL of a database on a server. Without it, such a sweep is read from its `trials.json`.
            declaration: That of the sweep's method, if it is known.
        """
        directory = StudyDirectory(path)
        info = directory.read_info()
        if info.elsewhere and not url:
            return cls(directory, info, read_json(path / TRIALS_JSON_FILE), declaration)
        require(url or (path / DATABASE_FILE).is_file(), f"{path} has no {DATABASE_FILE}. Restore it from a backup.")
        study = optuna.load_study(study_name=info.study_name, storage=open_storage(directory, url))
        rows = []
        for trial in study.get_trials(deepcopy=False, states=FINISHED_STATES):
            result = trial.user_attrs["result"]
            row = {"trial": trial.number, "state": trial.state.name}
            row |= redact_settings({key.lstrip("+"): _strip_quotes(trial.params[key]) for key in info.swept})
            metrics = {name: value for name, value in result.get("metrics", {}).items() if name not in row}
            rows.append(row | metrics | {"seconds": result.get("seconds"), "error": result.get("error")})
        return cls(directory, info, rows, declaration)

    def __post_init__(self) -> None:
        self.name = self.info.name
        self.swept_keys = [key.lstrip("+") for key in self.info.swept]
        self.completed_rows = [row for row in self.rows if row["state"] == "COMPLETE"]
        self._load_metric_descriptions()
        self.objectives = self.info.objectives
        lacks_objectives = not self.objectives or not all(map(self.has_metric, self.objectives))
        if self.info.grid and self.declaration and lacks_objectives:
            self.objectives = get_default_objectives(self.declaration, lambda metric: self.has_metric(metric.name))
        usable_rows = [row for row in self.completed_rows if all(row.get(name) is not None for name in self.objectives)]
        self.table = pd.DataFrame(usable_rows if len(self.objectives) == 2 else [])

    @property
    def costs(self) -> np.ndarray:
        """[rows of `table`, 2] the objectives, signed so that lower is better."""
        signs = [-1 if direction == "maximize" else 1 for direction in self.objectives.values()]
        return self.table[list(self.objectives)].to_numpy(float) * signs

    def has_metric(self, name: str) -> bool:
        """Return whether any trial has a value for the metric `name`."""
        return any(row.get(name) is not None for row in self.completed_rows)

    def format_axis_label(self, name: str) -> str:
        """Return the label of the metric `name`, with its direction and any unit that the label does not state."""
        metric = self.catalog[name]
        notes = []
        if metric.unit and metric.unit != metric.label.lower():
            notes.append(metric.unit)
        if metric.direction:
            notes.append(f"{metric.direction} is better")
        return f"{metric.label} ({', '.join(notes)})" if notes else metric.label

    def format_settings(self, row: TrialRow) -> str:
        """Return a trial's swept values, with their keys if there are several."""
        if len(self.swept_keys) == 1:
            return format_value(row[self.swept_keys[0]])
        return ", ".join(f"{key}={format_value(row[key])}" for key in self.swept_keys)

    def get_front(self) -> pd.DataFrame:
        """Return the rows of `table` on the Pareto front."""
        return self.table.iloc[find_pareto_front(self.costs)]

    def get_front_rows(self) -> list[TrialRow]:
        """Return the `rows` on the Pareto front, or all completed rows if `table` is empty."""
        if self.table.empty:
            return self.completed_rows
        rows_by_number = {row["trial"]: row for row in self.completed_rows}
        return [rows_by_number[number] for number in self.get_front()["trial"]]

    def find_balanced_trial(self) -> TrialRow:
        """Return the front's row nearest to the ideal point, with each objective scaled by its range on the front."""
        indices = find_pareto_front(self.costs)
        costs = self.costs[indices]
        scaled_costs = (costs - costs.min(0)) / np.maximum(np.ptp(costs, axis=0), MIN_OBJECTIVE_RANGE)
        number = self.table["trial"].iloc[indices[np.linalg.norm(scaled_costs, axis=1).argmin()]]
        return next(row for row in self.completed_rows if row["trial"] == number)

    def subsample_front(self, count: int) -> list[int]:
        """Return the numbers of up to `count` trials: the balanced one, and others evenly spaced along the front."""
        if self.table.empty:
            return []
        numbers = self.get_front()["trial"].to_numpy()
        indices = np.linspace(0, len(numbers) - 1, count - 1).round().astype(int)
        return sorted({self.find_balanced_trial()["trial"], *numbers[indices].tolist()})

    def compute_hypervolume_history(self) -> list[float]:
        """Return the hypervolume after each trial. The reference point is the worst value of each objective."""
        costs = self.costs
        return [compute_hypervolume(costs[: index + 1], costs.max(0)) for index in range(len(costs))]

    def _load_metric_descriptions(self) -> None:
        """Set `catalog` and `method_names` from the trials' `run.json`."""
        # Trials with the same columns measured the same metrics, so one file for each set of columns suffices.
        numbers = {tuple(row): row["trial"] for row in self.completed_rows}.values()
        run_infos = list(filter(None, (self.directory.get_trial_directory(number).read_info() for number in numbers)))
        self.method_names = {str(info.config.get("method", {}).get("name")) for info in run_infos}
        # A result directory is untrusted, so the code that it names is never imported.
        built_in = [get_declaration(node) for name, node in load_method_nodes().items() if name in self.method_names]
        self.declaration = self.declaration or next(iter(built_in), None)
        declarations = filter(None, [self.declaration, *built_in])
        declared_metrics = [metric for declaration in declarations for metric in declaration.create_catalog().values()]
        stored_metrics = [
            ACCURACY if metric.name == ACCURACY.name and not metric.direction else metric  # as in releases up to 0.4
            for info in run_infos
            for metric in info.metrics
        ]
        self.catalog = MetricCatalog([*declared_metrics, *stored_metrics])


def _strip_quotes(value: Any) -> Any:
    """Remove the quotes that Hydra's grammar needs around a string, which Optuna stores verbatim."""
    return value[1:-1] if isinstance(value, str) and len(value) > 1 and value[0] == value[-1] in "'\"" else value
