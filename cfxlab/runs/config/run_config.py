"""Validates a composed config and converts it to typed settings. Every check that needs no torch is made here."""

import re
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig

from cfxlab.core.declaration import Declaration
from cfxlab.core.runtime import ObjectCache, Runtime
from cfxlab.core.settings import MethodSettings
from cfxlab.data.base import Dataset
from cfxlab.data.prepare import prepare_dataset
from cfxlab.errors import require
from cfxlab.runs.config.catalog import get_declaration, import_object
from cfxlab.runs.config.instantiate import create_lazy_factory, instantiate_node
from cfxlab.runs.config.schema import (
    RunSettings,
    get_config_groups,
    get_schemas,
    parse_settings,
    require_known,
    validate_node,
)
from cfxlab.runs.storage.identity import flatten_config
from cfxlab.runs.thresholds import validate_declared_thresholds
from cfxlab.utils.cache import Cache

if TYPE_CHECKING:
    from cfxlab.core.method import Method

FAMILY_GROUPS = ("solver", "loss", "metric")  # their options have a `family`: the method that they belong to
EAGER_GROUPS = ("solver", "loss")  # instantiated immediately; every other group becomes a `LazyFactory`
PER_QUERY_KEYS = ("task", "queries", "offset", "devices")  # supported only by methods that explain queries


@dataclass(kw_only=True)
class RunConfig:
    """The validated config of one run."""

    config: dict[str, Any]  # resolved, as plain data; it may contain secrets
    run: RunSettings  # the top-level keys that belong to the run
    declaration: Declaration  # the method's specification
    settings: MethodSettings  # the top-level keys that belong to the method, with its config groups

    @classmethod
    def from_config(cls, config: dict[str, Any], groups: Collection[str] = ()) -> RunConfig:
        """Validate `config`. `groups` are the config groups that it was composed from, including the user's."""
        declaration = get_declaration(config["method"])
        require_known_keys(config, groups)
        run = parse_settings(RunSettings, config)
        settings = parse_settings(declaration.settings, config)
        if not declaration.per_query:
            method_name = config["method"]["name"]
            for key in PER_QUERY_KEYS:
                value = getattr(run, key)
                require(value == getattr(RunSettings, key), f"method={method_name} takes no {key}={value}.")
        validate_declared_thresholds(run.thresholds, declaration, config.get("metric"))
        if run.queries == "errors" and settings.target == "confusion":  # a rule that skips every misclassified query
            settings = replace(settings, target="runner_up")
        for name, node in config.items():
            validate_node(name, node, get_schemas(declaration))
        for key, value in flatten_config(config).items():
            if (key == "image" or key.endswith(".checkpoint")) and value is not None and "://" not in str(value):
                path = Path(str(value)).expanduser()
                is_model_directory = key == "model.checkpoint" and path.is_dir()
                require(path.is_file() or is_model_directory, f"{key}: there is no file at {value}.")
        group_values = {
            name: (instantiate_node if name in EAGER_GROUPS else create_lazy_factory)(name, config[name])  # type: ignore[operator]
            for name in get_config_groups(declaration.settings)
            if name in config
        }
        return cls(config=config, run=run, declaration=declaration, settings=replace(settings, **group_values))

    def load_dataset(self, objects: ObjectCache) -> tuple[Dataset, Cache]:
        """Return the validated and split dataset, and the disk cache. `objects` retains both for later trials."""

        def open_cache() -> Cache:
            cache = Cache(self.run.cache_dir, self.run.cache_gb)
            cache.trim()
            return cache

        cache = objects.get("cache", [self.run.cache_dir, self.run.cache_gb], open_cache)
        factory = create_lazy_factory("dataset", self.config["dataset"])
        dataset = objects.get("dataset", [factory, cache], lambda: factory.create({"cache": cache}))
        if self.run.task == "explain":
            self.settings.check_data(dataset)
        return objects.get("prepared", [dataset], lambda: prepare_dataset(dataset, cache)), cache

    def create_runtime(self, objects: ObjectCache, **options: Any) -> Runtime:
        """Create the `Runtime` that the config describes. `options` are its remaining fields."""
        from cfxlab.utils.devices import resolve_device

        dataset, cache = self.load_dataset(objects)
        return Runtime(dataset=dataset, cache=cache, device=resolve_device(self.run.device), objects=objects, **options)

    @property
    def method_class(self) -> type[Method[Any, Any]]:
        """The class of the method's Lightning module."""
        return import_object("method", self.config["method"]["_target_"])


def require_known_keys(config: Any, groups: Collection[str]) -> None:
    """Reject a top-level key that is neither a setting of the run or its method nor one of Hydra's config `groups`."""
    schemas = (RunSettings, get_declaration(config["method"]).settings)
    setting_keys = [field.name for schema in schemas for field in fields(schema)]
    # A group's key is its first path component, or the package after an @.
    group_keys = [re.split("[./]", group.rpartition("@")[2])[0] for group in groups]
    require_known(config, [*setting_keys, *group_keys])


def require_same_family(config: DictConfig) -> None:
    """Reject a solver, loss or metric that belongs to a method other than the config's."""
    method = config["method"]["name"]
    for group in FAMILY_GROUPS:
        family = (config.get(group) or {}).get("family", method)
        require(
            family == method,
            f"The {group} belongs to the {family} family, but this run has method={method}. Start from an experiment "
            "of that family; --help lists them.",
        )
