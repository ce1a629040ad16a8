"""Runs Lightning's predict loop over a run's queries, on one or several devices, and stores each finished batch."""

import os
import threading
from collections.abc import Collection, Sequence
from dataclasses import replace
from multiprocessing import parent_process
from typing import Any

import lightning as L
import torch

from cfxlab.core.method import QueryMethod
from cfxlab.core.queries import QueryDataModule
from cfxlab.data.base import Sample
from cfxlab.errors import UserError, require
from cfxlab.runs.storage.run_directory import RunDirectory
from cfxlab.training.trainer import create_quiet_trainer
from cfxlab.utils.console import create_progress_bar


class ResultWriter(L.Callback):
    """Appends each batch's results to the run's directory, and shows a progress bar."""

    def __init__(self, directory: RunDirectory, data_module: QueryDataModule, finished_ids: Collection[str]) -> None:
        self.directory = directory
        self.data_module = data_module
        self.finished_ids = finished_ids

    def on_predict_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        """Open this rank's progress bar."""
        if trainer.world_size > 1:
            threading.Thread(target=_exit_with_parent, daemon=True).start()
        label = "Explaining" if trainer.world_size == 1 else f"Explaining on rank {trainer.global_rank}"
        self.progress_bar = create_progress_bar(label, sum(map(len, self.data_module.get_rank_batches(trainer))))

    def on_predict_batch_end(
        self,
        trainer: L.Trainer,
        pl_module: L.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Store the new results in `outputs`. A partly stored batch is recomputed whole, so some may not be new."""
        self.directory.append_results([result for result in outputs if result.record.query not in self.finished_ids])
        self.progress_bar.update(len(outputs))

    def on_predict_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        """Close the progress bar."""
        self.progress_bar.close()


def explain_queries(
    method: QueryMethod[Any, Any],
    queries: Sequence[Sample],
    directory: RunDirectory,
    *,
    finished_ids: Collection[str],
    device_count: int,
) -> None:
    """Explain the unfinished queries, and append their results to the run's journal.

    Args:
        method: The method, with its networks loaded.
        queries: All of the run's queries, in order.
        directory: The run's directory.
        finished_ids: The ids of the queries that already have a record.
        device_count: The number of devices to distribute the batches over, with one process for each.
    """
    device = method.runtime.device
    available = torch.cuda.device_count() if device.type == "cuda" else device_count if device.type == "cpu" else 1
    require(
        device_count <= available, f"devices={device_count}, but this machine has {available} of type {device.type}."
    )
    data_module = QueryDataModule(queries, method.batch_size, finished_ids)
    module = method
    trainer_device = device
    if device_count > 1:  # each rank receives an unbuilt module, and loads the networks on its own device
        module = type(method)(method.settings, replace(method.runtime, log_curves=None))
        trainer_device = torch.device(device.type)
    writer = ResultWriter(directory, data_module, finished_ids)
    try:
        with create_quiet_trainer(trainer_device, device_count, callbacks=[writer]) as trainer:
            trainer.predict(module, datamodule=data_module, return_predictions=False)
    except torch.multiprocessing.ProcessRaisedException as error:
        # A rank's error arrives as the text of its traceback. Re-raise a user error without the traceback.
        last_line = str(error).strip().splitlines()[-1]
        if last_line.startswith(("cfxlab.errors.UserError", "OSError", "PermissionError")):
            raise UserError(last_line.partition(": ")[2]) from error
        raise
    finally:
        method.to(device)  # Lightning moves the module to the CPU at teardown


def _exit_with_parent() -> None:
    """Exit this rank when its parent dies, so that it cannot write to the directory after the run is resumed."""
    if parent := parent_process():
        parent.join()
        os._exit(1)
