"""A Lightning Trainer that prints nothing, writes no files by default, and leaves the process's state unchanged."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import lightning as L
import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy

from cfxlab.utils.console import silence_loggers
from cfxlab.utils.devices import DEVICE_TYPES, use_deterministic_cudnn


@contextmanager
def create_quiet_trainer(device: torch.device, devices: int = 1, **options: Any) -> Iterator[L.Trainer]:
    """Yield a trainer, with Lightning's messages silenced and cuDNN deterministic inside the block.

    Args:
        device: The device, or with several devices their type.
        devices: The number of devices. Above 1, each gets a spawned process.
        **options: Further keyword arguments of `lightning.Trainer`.
    """
    defaults = {"logger": False, "enable_checkpointing": False}
    is_built_in = device.type in DEVICE_TYPES
    has_gpu_index = device.type == "cuda" and device.index is not None and devices == 1
    single_device_strategy = "auto" if is_built_in else SingleDeviceStrategy(device)
    with _silence_lightning(), use_deterministic_cudnn():
        yield _Trainer(
            accelerator=device.type if is_built_in else _RegisteredAccelerator(),
            devices=[device.index] if has_gpu_index else devices,
            strategy="ddp_spawn" if devices > 1 else single_device_strategy,
            plugins=[LightningEnvironment()],  # under Slurm, each job of a sweep is a separate run and not a rank
            enable_progress_bar=False,
            enable_model_summary=False,
            inference_mode=False,
            use_distributed_sampler=False,
            **defaults | options,
        )


def _silence_lightning() -> ExitStack:
    """Silence Lightning's log messages and warnings until the returned stack is closed."""
    stack = ExitStack()
    stack.enter_context(silence_loggers(*map(logging.getLogger, ("lightning.pytorch", "lightning.fabric"))))
    stack.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", module=r"lightning\..*")
    # The critic's scheduler steps from the start, although its optimizer first steps halfway through training.
    warnings.filterwarnings("ignore", message=r"Detected call of `lr_scheduler\.step")
    return stack


class _RegisteredAccelerator(CPUAccelerator):
    """An accelerator for a device type that torch has registered and Lightning does not support."""

    def setup_device(self, device: torch.device) -> None:
        """Accept any device."""


def _skip_signal_registration() -> None:
    pass


class _Trainer(L.Trainer):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # Results are saved as they finish, so SIGTERM may end the process immediately. Lightning's handler would ignore
        # it during prediction, and exit with status 0 during training.
        self._signal_connector.register_signal_handlers = _skip_signal_registration  # type: ignore[method-assign]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        # The stack is never closed: a trainer is unpickled only in a spawned rank, whose process ends with it.
        self._silence_stack = _silence_lightning()
