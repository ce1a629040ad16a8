"""Composes the config once before Hydra does, to validate it, detect a sweep and choose the output directory."""

import argparse
import itertools
import sys
from pathlib import Path
from typing import Any

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from cfxlab.errors import UserError, require
from cfxlab.runs.config.catalog import CONFIG_DIR
from cfxlab.runs.config.overrides import OverrideResolver, format_override_value, quote_argument
from cfxlab.runs.config.run_config import require_known_keys
from cfxlab.runs.config.schema import register_schemas
from cfxlab.runs.storage.default_directory import find_default_directory
from cfxlab.utils.secrets import hide_override_secrets, hide_secrets


class Command:
    """The user's command-line arguments, completed for Hydra.

    Attributes:
        arguments: The arguments to pass to Hydra.
        is_sweep: Whether the command runs a sweep.
        prints_config: Whether the command only prints the config.
    """

    def __init__(self, arguments: list[str]) -> None:
        arguments = list(map(quote_argument, arguments))
        flags, remaining = _create_flag_parser().parse_known_args(arguments)
        _require_default_primary_config(flags)
        config_dirs = [_register_config_dir(flags.config_dir)] if flags.config_dir else []
        register_schemas(config_dirs)
        search_path = [f"hydra.searchpath=['file://{directory}']" for directory in config_dirs]
        resolver = OverrideResolver(config_dirs, search_path)

        overrides = OverridesParser.create().parse_overrides([text for text in remaining if not text.startswith("-")])
        # An override with one value is fixed. One with several, such as `seed=0,1`, is swept.
        fixed = [str(override.input_line) for override in overrides if not override.is_sweep_override()]
        sweep_overrides = [override for override in overrides if override.is_sweep_override()]
        swept = [str(override.input_line) for override in sweep_overrides]
        with hydra.initialize_config_dir(str(CONFIG_DIR)):
            implied = _get_common_implied_overrides(resolver, fixed, sweep_overrides)
            completed = [*implied, *map(resolver.force_add, fixed)]
            config = hydra.compose("config", completed + search_path, return_hydra_config=True)
        self.is_sweep = flags.multirun or config.hydra.mode == RunMode.MULTIRUN
        if swept and not self.is_sweep:
            raise UserError(f"{swept[0]} lists several values. Add -m to run them all.")

        # Hydra requires the overrides to be contiguous, with no flag between them.
        flag_arguments = [argument for argument in arguments if argument not in (*fixed, *swept)]
        self.arguments = [*completed, *swept]
        self.prints_config = bool(flags.cfg or flags.info)
        if self.prints_config:
            hide_secrets("", OmegaConf.to_container(config))  # register the YAML files' secrets with `redact`
        else:
            require_known_keys(config, config.hydra.runtime.choices)
            if self.is_sweep and not flags.multirun:  # `hydra.mode` requests the sweep
                flag_arguments.append("-m")
            if directory := find_default_directory(config, swept, is_sweep=self.is_sweep):
                self.arguments.append(f"hydra.run.dir='{directory}'")
            self.arguments += _mask_sweeper_secrets(config)
        self.arguments += flag_arguments


def _mask_sweeper_secrets(config: DictConfig) -> list[str]:
    """Return overrides that mask the secrets in `hydra.sweeper`. Hydra does not let a sweep modify that node later."""
    sweeper: Any = OmegaConf.to_container(config.hydra.sweeper)
    masked = {name: hide_secrets(name, sweeper[name]) for name in ("storage", "queue") if name in sweeper}
    changes = {name: value for name, value in masked.items() if value != sweeper[name]}
    # The values of `params` use the override grammar.
    for key, values in (sweeper["params"] if isinstance(sweeper.get("params"), dict) else {}).items():
        if (override := hide_override_secrets(f"{key}={values}")) != f"{key}={values}":
            changes.setdefault("params", {})[key] = override.partition("=")[2]
    return [f"hydra.sweeper.{name}={format_override_value(value, interpolate=True)}" for name, value in changes.items()]


def _require_default_primary_config(flags: argparse.Namespace) -> None:
    """Reject Hydra's flags for another primary config, which would lack cfxlab's groups and schemas."""
    name = Path(flags.config_name).stem
    require(
        flags.config_path is None,
        f"--config-path={flags.config_path} is not supported. Add a directory of configs with --config-dir.",
    )
    require(
        name == "config",
        f"--config-name={flags.config_name} is not supported. Run an experiment with +experiment={name}. Put a custom "
        f"one in DIRECTORY/experiment/{name}.yaml, and add --config-dir DIRECTORY.",
    )


def _create_flag_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-cd", "--config-dir", type=Path)
    parser.add_argument("-cn", "--config-name", default="config")
    parser.add_argument("-cp", "--config-path")
    parser.add_argument("-c", "--cfg")
    parser.add_argument("-p", "--package")
    parser.add_argument("-i", "--info", nargs="?", const="all")
    return parser


def _get_common_implied_overrides(resolver: OverrideResolver, fixed: list[str], swept: list[Override]) -> list[str]:
    """Return the implied overrides, such as a solver's `method=`, if they are the same in every trial.

    Otherwise return none: the sweeper then adds them to each trial.
    """
    groups = [override for override in swept if resolver.is_group(str(override.input_line))]
    axes = [[f"{group.get_key_element()}={value}" for value in group.sweep_string_iterator()] for group in groups]
    values = [str(override.input_line) for override in swept if override not in groups]
    first, *others = (resolver.get_implied_overrides([*fixed, *values, *point]) for point in itertools.product(*axes))
    return first if all(other == first for other in others) else []


def _register_config_dir(directory: Path) -> Path:
    """Validate the directory of `--config-dir`, add it to `sys.path`, and return its absolute path."""
    require(directory.is_dir(), f"--config-dir: there is no directory at {directory}.")
    for file in directory.glob("*/*.yaml"):
        is_shadowed = (CONFIG_DIR / file.relative_to(directory)).exists()
        require(not is_shadowed, f"{file} has the name of a built-in option, so Hydra would ignore it. Rename it.")
    sys.path.append(str(directory.absolute()))  # the user's modules may be next to their YAML files
    return directory.absolute()
