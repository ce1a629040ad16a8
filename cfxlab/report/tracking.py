"""Log to Weights & Biases. It is offline by default, and keeps all of its files inside the run directory."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from PIL import Image

from cfxlab.errors import UserError, require, summarize_error
from cfxlab.report.run import RunReport
from cfxlab.utils.manifest import ManagedDirectory

EXPLANATIONS_TABLE = "explanations"
PARETO_FRONT_TABLE = "front"
WANDB_DIRECTORY = "wandb"


class TrackedRun:
    """An open W&B run. With `run=None`, its methods do nothing."""

    def __init__(self, run: Any = None) -> None:
        self.run = run
        self._defined_networks: set[str] = set()

    def log_curves(self, point: Mapping[str, float]) -> None:
        """Log one point of a network's training curves. Its keys are `NETWORK/NAME`, including `NETWORK/step`."""
        if not self.run:
            return
        for network in {name.partition("/")[0] for name in point} - self._defined_networks:
            self.run.define_metric(f"{network}/*", step_metric=f"{network}/step")
            self._defined_networks.add(network)
        self.run.log(dict(point))

    def log_report(self, report: RunReport, seconds: float) -> None:
        """Log a run's metrics and duration, with a table of its rendered explanations or its conclusion's tables."""
        if not self.run:
            return
        import wandb

        values = {name: value for name, value in report.metrics.items() if value is not None}
        for name, (header, rows) in report.conclusion.tables.items() if report.conclusion else ():
            cells = [[wandb.Image(cell) if isinstance(cell, Image.Image) else cell for cell in row] for row in rows]
            values[name] = wandb.Table(list(header), cells)
        values["seconds"] = seconds

        records = {record.query: record for record in report.records}
        card_rows = []
        for card in report.cards:
            record = records[card.query]
            image = wandb.Image(card.image(), file_type="jpg")
            card_rows.append([card.query, card.status, record.source, record.target, card.sentence, image])
        if card_rows:
            columns: list[Any] = ["query", "status", "source", "target", "sentence", "picture"]
            values[EXPLANATIONS_TABLE] = wandb.Table(columns, card_rows)
        self.run.log(values)

    def log_sweep(
        self, counts: Mapping[str, int], header: Sequence[str], front: Sequence[Sequence], figures: Mapping[str, Path]
    ) -> None:
        """Log a sweep's summary.

        Args:
            counts: Trial counts by name.
            header: The column names of `front`.
            front: A row for each trial on the Pareto front.
            figures: The path of each figure's PNG, by name.
        """
        if not self.run:
            return
        import wandb

        images = {f"figures/{name}": wandb.Image(str(path)) for name, path in figures.items()}
        table = wandb.Table(list(header), [list(row) for row in front])
        self.run.log({**counts, **images, PARETO_FRONT_TABLE: table})


class NoLogger:
    """Logs nothing."""

    files: Sequence[str] = ()  # the paths that the logger writes in a run directory

    @contextmanager
    def open(self, directory: ManagedDirectory, run_id: str, **options: Any) -> Iterator[TrackedRun]:
        """Yield a run that logs nothing."""
        yield TrackedRun()


@dataclass
class WandbLogger:
    """Logs each run to Weights & Biases."""

    mode: Any  # `offline`, `online` or `disabled`
    project: str  # the W&B project
    entity: str | None  # the W&B user or team; null takes that of your login

    files = (WANDB_DIRECTORY,)

    def __post_init__(self) -> None:
        is_valid = self.mode in ("offline", "online", "disabled")
        require(is_valid, f"logger.mode must be offline, online or disabled, not {self.mode!r}.")

    @contextmanager
    def open(self, directory: ManagedDirectory, run_id: str, **options: Any) -> Iterator[TrackedRun]:
        """Start a W&B run that ends with the block, as failed if the block raises. `options` go to `wandb.init`."""
        # The path is absolute because W&B's service process keeps the working directory that it started in.
        wandb_directory = directory.reserve(WANDB_DIRECTORY).absolute()
        directory.remove(f"{WANDB_DIRECTORY}/offline-run-")  # a resumed run logs everything again
        paths = {"WANDB_DATA_DIR": str(wandb_directory / "data"), "WANDB_CACHE_DIR": str(wandb_directory / "cache")}
        with mock.patch.dict(os.environ, {"WANDB_ERROR_REPORTING": "false", **os.environ, **paths}):
            run = self._start_run(wandb_directory.parent, run_id, options)
            offline_runs = wandb_directory.glob(f"offline-run-*-{run_id}")
            directory.adopt(f"{WANDB_DIRECTORY}/{path.name}" for path in offline_runs)
            exit_code = 1
            try:
                yield TrackedRun(run)
                exit_code = 0
            finally:
                run.finish(exit_code=exit_code)

    def _start_run(self, directory: Path, run_id: str, options: Mapping[str, Any]) -> Any:
        import wandb

        settings = wandb.Settings(
            silent=True,
            console="off",
            disable_git=True,
            disable_code=True,
            x_disable_stats=True,
            x_disable_meta=True,
            x_save_requirements=False,
        )
        resume: Any = "allow" if self.mode == "online" else None
        try:
            return wandb.init(
                entity=self.entity,
                project=self.project,
                dir=directory,
                id=run_id,
                mode=self.mode,
                resume=resume,
                settings=settings,
                **options,
            )
        except wandb.Error as error:
            raise UserError(
                f"W&B did not start: {summarize_error(error)} Run `wandb login`, or set logger.mode=offline."
            ) from error
