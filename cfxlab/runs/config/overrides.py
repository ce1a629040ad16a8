"""Quotes, formats and completes command-line overrides for Hydra."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf

from cfxlab.errors import require
from cfxlab.runs.config.catalog import CONFIG_DIR, load_method_nodes
from cfxlab.runs.config.run_config import FAMILY_GROUPS
from cfxlab.runs.storage.identity import flatten_config
from cfxlab.utils.secrets import hide_override_secrets, hide_secrets

# The keys whose values are paths or names: by their last component, and in full.
TEXT_KEYS = ("root", "image", "target", "checkpoint", "keypoints", "classes", "dir", "cache_dir", "storage", "audit")
MODEL_TEXT_KEYS = ("model.name", "model.label")


def quote_argument(argument: str) -> str:
    """Return a command-line argument with its secrets masked, and with its value quoted if that is a path or a name.

    Hydra's grammar rejects many ordinary paths and names, and requires a `+` before `experiment`.
    """
    key, _, value = argument.partition("=")
    if key == "experiment":
        return "+" + argument
    is_text = key.lstrip("+").rsplit(".", 1)[-1] in TEXT_KEYS or key.lstrip("+") in MODEL_TEXT_KEYS
    is_network_integer = ".network." in key and value.isdecimal()  # as in `model.network.classes=3`
    if is_text and not is_network_integer and _is_unquoted_literal(value):
        argument = "{}='{}'".format(key, value.rstrip("\\").replace("'", "\\'"))
    return argument if argument.startswith("-") else hide_override_secrets(argument)


def format_override_value(value: Any, *, interpolate: bool = False) -> str:
    """Format `value` in Hydra's override grammar. Any `${...}` in it is escaped unless `interpolate` is true."""
    if isinstance(value, list):
        return "[" + ",".join(format_override_value(item, interpolate=interpolate) for item in value) + "]"
    if isinstance(value, dict):
        items = (f"{key}:{format_override_value(item, interpolate=interpolate)}" for key, item in value.items())
        return "{" + ",".join(items) + "}"
    if not isinstance(value, str):
        return json.dumps(value)
    has_safe_characters = re.fullmatch(r"[A-Za-z./~][\w./-]*", value, re.ASCII)
    parses_as_other_type = re.fullmatch(r"(?i)true|false|null|inf|nan|\.\d+", value)
    if has_safe_characters and not parses_as_other_type:
        return value
    return QuotedString(value if interpolate else value.replace("${", r"\${"), Quote.double).with_quotes()


def mask_config_secrets(config: DictConfig) -> None:
    """Mask, in place, the secrets that YAML files have put in `config`, except in its `hydra` node."""
    container: Any = OmegaConf.to_container(config)
    for key, value in flatten_config(container).items():
        if not key.startswith("hydra.") and (masked := hide_secrets(key, value)) != value:
            OmegaConf.update(config, key, masked)


def _is_unquoted_literal(value: str) -> bool:
    """Return whether `value` is a single unquoted string, and not null, a list, an interpolation or a sweep."""
    return value not in ("", "null") and value[0] not in "'\"[" and "${" not in value and not _is_sweep_list(value)


def _is_sweep_list(value: str) -> bool:
    """Return whether the commas in `value` separate values to sweep, and are not part of a path, name or URL."""
    is_single_url = value.count("://") == 1 and value.lower().startswith(("http", "postgres", "mysql"))
    if "," not in value or ", " in value or is_single_url:
        return False
    # Unlike `Path.exists`, this returns False for a name that is too long.
    return not os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111


class OverrideResolver:
    """Derives the overrides that the given ones imply. Hydra must be initialized when its methods are called.

    Each solver, loss and metric names the method that it belongs to in its `family` key.

    Args:
        config_dirs: The user's config directories.
        base_overrides: The overrides that every composition needs.
    """

    def __init__(self, config_dirs: Sequence[Path], base_overrides: Sequence[str] = ()) -> None:
        self.config_dirs = [CONFIG_DIR, *config_dirs]
        self.base_overrides = list(base_overrides)
        self._implied_cache: dict[tuple, list[str]] = {}

    def is_group(self, override: str) -> bool:
        """Return whether `override` selects an option of a config group."""
        key = override.partition("=")[0].lstrip("+~").partition("@")[0]
        return "/" in key or ("." not in key and any((directory / key).is_dir() for directory in self.config_dirs))

    def force_add(self, override: str) -> str:
        """Turn `+key=value` into `++key=value`, since Hydra rejects the former if the key exists."""
        adds_value = override.startswith("+") and not override.startswith("++") and not self.is_group(override)
        return "+" + override if adds_value else override

    def get_implied_overrides(self, overrides: Sequence[str]) -> list[str]:
        """Return the overrides that select the method of a given solver, loss or metric, and a named model's group."""
        groups = tuple(text for text in overrides if self.is_group(text) and not text.startswith(("hydra/", "~")))
        keys = frozenset(text.partition("=")[0] for text in overrides if not self.is_group(text))
        if (groups, keys) not in self._implied_cache:
            self._implied_cache[groups, keys] = self._derive_implied_overrides(groups, keys)
        return self._implied_cache[groups, keys]

    def _derive_implied_overrides(self, group_overrides: Sequence[str], keys: frozenset[str]) -> list[str]:
        selected = dict(override.lstrip("+").split("=", 1) for override in group_overrides)
        for group, option in selected.items():
            require(option != "null", f"{group}=null names no option. --help lists the choices.")
        base = self._compose([text for text in group_overrides if text.partition("=")[0] not in FAMILY_GROUPS])
        names_model = {"model.name", "model.checkpoint"} & {key.lstrip("+") for key in keys}
        implied = ["model=named"] if names_model and "model" not in selected and "checkpoint" not in base.model else []

        method = None if "method" in selected else self._infer_method(base, selected, keys)
        if method in (None, base.method.name):
            return implied
        # A method that needs other groups, such as a generator, can only be selected by its experiment.
        base_choices = self._get_default_choices(base.method.name)
        method_choices = self._get_default_choices(method)
        if base_choices.keys() != method_choices.keys():
            return implied
        mismatched_groups = [
            group for group in FAMILY_GROUPS if group not in selected and base[group].get("family", method) != method
        ]
        return [*implied, f"method={method}", *(f"{group}={method_choices[group]}" for group in mismatched_groups)]

    def _infer_method(self, base: DictConfig, selected: dict[str, str], keys: frozenset[str]) -> Any:
        """Return the family of the `selected` options or, if there are none, the method that has all of `keys`."""
        if nodes := [self._load_option(group, selected[group]) for group in FAMILY_GROUPS if group in selected]:
            families = {node.get("family") for node in nodes} - {None}
            return families.pop() if len(families) == 1 else None

        def has_all_keys(config: DictConfig) -> bool:
            paths = [key.split(".") for key in keys]
            return all(inner[0] in config.get(group, {}) for group, *inner in paths if inner and group in FAMILY_GROUPS)

        if has_all_keys(base):
            return (base.get("solver") or {}).get("family")
        return next((name for name in load_method_nodes() if has_all_keys(self._compose([f"method={name}"]))), None)

    def _compose(self, overrides: Sequence[str], config_name: str | None = "config") -> DictConfig:
        return hydra.compose(config_name, [*overrides, *self.base_overrides], return_hydra_config=True)

    def _load_option(self, group: str, option: str) -> Any:
        """Load the node that one option's file defines."""
        return self._compose([f"+{group}={option}"], None).get(group, {})

    def _get_default_choices(self, method: str) -> dict[str, str]:
        """Return the default option of each group that `method` uses."""
        choices = self._compose([f"method={method}"]).hydra.runtime.choices
        return {group: option for group, option in choices.items() if option}
