"""Chooses the output directory of a command that sets none.

It is `outputs/EXPERIMENT/TIME-KEY`. KEY is a hash of the settings that results depend on, so a repeated command finds
the directory that it left unfinished.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from cfxlab.errors import UserError
from cfxlab.runs.config.catalog import get_declaration
from cfxlab.runs.storage.identity import compute_identity, describe_difference
from cfxlab.runs.storage.migration import REVISION, compute_config_hash
from cfxlab.runs.storage.run_directory import REPORT_FILE, RunDirectory

OUTPUT_ROOT = "outputs"  # the default of `hydra.run.dir`
KEY_LENGTH = 8


def find_default_directory(config: DictConfig, swept: Sequence[str], *, is_sweep: bool) -> Path | None:
    """Return the command's unfinished directory or a new one, or None if the user has set the directory.

    Args:
        config: The composed config, with its `hydra` node.
        swept: The command's overrides that list several values.
        is_sweep: Whether the command runs a sweep.
    """
    settings: Any = OmegaConf.to_container(config)
    hydra_node = settings.pop("hydra")
    if hydra_node["run"]["dir"] != OUTPUT_ROOT or (is_sweep and hydra_node["sweep"]["dir"] != "${hydra.run.dir}"):
        return None
    sweeper = {name: value for name, value in hydra_node["sweeper"].items() if name not in ("n_trials", "n_jobs")}
    identity = compute_identity(settings, get_declaration(settings["method"]))
    key = compute_config_hash(identity, swept, is_sweep and sweeper)[:KEY_LENGTH]
    parent = Path(OUTPUT_ROOT, hydra_node["runtime"]["choices"].get("experiment") or "run")
    # Unlike a grid, a search such as TPE can be extended with more trials, so it never counts as finished.
    is_extensible = is_sweep and "GridSampler" not in str(sweeper.get("sampler"))

    def is_unfinished(directory: Path) -> bool:
        return is_extensible or not (directory / REPORT_FILE).exists()

    latest = max(parent.glob(f"*-{key}"), default=None)
    if latest is None and not is_sweep:
        # A release that adds a config key changes KEY, so compare the stored configs too.
        candidates = filter(is_unfinished, sorted(parent.glob("*/"), reverse=True))
        latest = next((directory for directory in candidates if _can_resume(RunDirectory(directory), config)), None)
    if latest and is_unfinished(latest):
        return latest
    return parent / f"{time.strftime('%Y-%m-%d_%H-%M-%S')}-{key}"


def _can_resume(directory: RunDirectory, config: DictConfig) -> bool:
    """Return whether `directory` holds a resumable run with the identity of `config`."""
    with suppress(UserError, OmegaConfBaseException):
        if (info := directory.read_info()) and info.revision == REVISION:
            job_config = OmegaConf.masked_copy(config, [key for key in map(str, config) if key != "hydra"])
            settings: Any = OmegaConf.to_container(job_config, resolve=True)
            declaration = get_declaration(settings["method"])
            stored_identity = compute_identity(info.config, declaration)
            return not describe_difference(stored_identity, compute_identity(settings, declaration))
    return False
