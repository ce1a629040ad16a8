"""Compose the configs of a sweep's trials without reading and merging the same YAML files for each."""

import copy
import re
from collections.abc import Sequence
from typing import Any

from cachetools import LRUCache
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig

CONFIG_CACHE_SIZE = 32


class TrialConfigLoader:
    """Replaces Hydra's config loader in a launcher that runs its jobs in this process.

    Hydra first merges the files that the group overrides select, and then applies the value overrides in order. The
    first step takes nearly all the time, and trials that differ only in values can share it.
    """

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.groups = set(loader.list_groups(""))
        self._merged_configs: LRUCache[tuple[str, ...], DictConfig] = LRUCache(CONFIG_CACHE_SIZE)

    def load_sweep_config(self, master: DictConfig, overrides: Sequence[str]) -> DictConfig:
        """Return the same config as Hydra's method of this name."""
        group_indices = [index for index, override in enumerate(overrides) if self._may_select_group(override)]
        prefix_length = max(group_indices, default=-1) + 1
        prefix = tuple(overrides[:prefix_length])
        value_overrides = OverridesParser.create().parse_overrides(list(overrides[prefix_length:]))
        if prefix not in self._merged_configs:
            self._merged_configs[prefix] = self.loader.load_sweep_config(master, list(prefix))
        config = copy.deepcopy(self._merged_configs[prefix])
        self.loader.validate_sweep_overrides_legal(value_overrides, RunMode.RUN, from_shell=True)
        self.loader._apply_overrides_to_config(value_overrides, config)
        for override in value_overrides:
            config.hydra.overrides["hydra" if override.is_hydra_override() else "task"].append(override.input_line)
        return config

    def _may_select_group(self, override: str) -> bool:
        return re.split("[=@/]", override.lstrip("+~"))[0] in self.groups
