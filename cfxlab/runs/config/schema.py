"""Structured configs: the dataclasses that give each setting its type and default, and validation against them.

A YAML file inherits a dataclass's keys and defaults by listing `/schema/CLASS_NAME` in its defaults.
"""

import copy
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, make_dataclass
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from cfxlab.core.declaration import Declaration
from cfxlab.core.settings import DEFAULT_MEMORY_GB, OwnPhotoSettings
from cfxlab.data import settings as data
from cfxlab.errors import NO_UPPER_BOUND, UserError, format_suggestion, require, require_number
from cfxlab.models import settings as models
from cfxlab.runs.config.catalog import get_declaration, load_method_nodes
from cfxlab.training import settings as training

RESERVED_KEYS = ("_target_", "_partial_", "family")  # keys of a node that are not arguments of its target

# The dataclass that defines the arguments of each `_target_` that any method may use.
SHARED_SCHEMAS: Mapping[str, type] = {
    "cfxlab.data.birds.Birds": data.BirdsSettings,
    "cfxlab.data.birds.MarkedBirds": data.MarkedBirdsSettings,
    "cfxlab.data.datasets.cub.load_cub": data.CubSettings,
    "cfxlab.data.datasets.image_directory.load_image_directory": data.FolderSettings,
    "cfxlab.data.datasets.mnist.Mnist": data.MnistSettings,
    "cfxlab.load_classifier": models.ClassifierSettings,
    "cfxlab.models.networks.auxiliary.Dino": models.DinoSettings,
    "cfxlab.models.loading.generators.load_stylegan2": models.StyleGAN2Settings,
    "cfxlab.training.classifiers.train_small_classifier": training.SmallClassifierSettings,
    "cfxlab.training.classifiers.train_small_robust_network": training.SmallRobustSettings,
    "cfxlab.training.classifiers.train_small_judge": training.SmallJudgeSettings,
    "cfxlab.training.generators.train_small_generator": training.SmallGeneratorSettings,
}


@dataclass(kw_only=True)
class RunSettings:
    """The top-level keys that belong to the run, and not to its method."""

    method: Any = None
    dataset: Any = None
    logger: Any = None

    task: str = "explain"  # `explain` images, or `train` the networks and save them
    image: str | None = None  # the path of one image to explain instead of the test split
    queries: str = "all"  # the test images to explain: `all`, or `errors` for the misclassified ones
    limit: int | None = None  # the number of queries to attempt, or null for all; in an audit, roughly that of images
    offset: int = 0  # the number of queries to skip first
    pictures: int | None = 24  # the number of explanations that the report renders, or null for all
    # The test images that the accuracy and predictions.csv cover: `all`, or `auto` for a sample of a large test split.
    accuracy_images: str = "auto"
    # The worst acceptable value of each metric, as in `+thresholds.accuracy=0.9`. A worse one gives exit status 1.
    thresholds: dict[str, Any] = field(default_factory=dict)
    # The metrics that a sweep optimizes, such as `[same_kp, edits]`, or null for the method's defaults.
    objectives: list[str] | None = None
    dry_run: bool = False  # whether to load everything and check the directory, but explain and write nothing

    # The device, such as `cpu`, `cuda`, `cuda:N` or `mps`. `auto` uses `$CFXLAB_DEVICE`, or else any GPU.
    device: str = "auto"
    devices: int = 1  # the number of devices that one run's queries are distributed over
    cache_dir: str | None = None  # the cache directory; null uses `$CFXLAB_CACHE`, or else the user's cache directory
    cache_gb: float = 20.0  # the gigabytes beyond which the cache evicts entries that are cheap to recompute
    memory_gb: float = DEFAULT_MEMORY_GB  # the gigabytes of features, images and scores to keep in memory

    def __post_init__(self) -> None:
        require(self.task in ("explain", "train"), f"task must be explain or train, but is {self.task!r}.")
        for name, minimum in (("limit", 1), ("pictures", 0), ("offset", 0), ("devices", 1)):
            if getattr(self, name) is not None:
                require_number(name, getattr(self, name), minimum, integer=True)
        require_number("memory_gb", self.memory_gb)
        require(self.queries in ("all", "errors"), f"queries must be all or errors, but is {self.queries!r}.")
        require(
            self.queries == "all" or (self.image is None and self.task == "explain"),
            "queries=errors selects the test images to explain, so it can't be combined with image or task=train.",
        )
        require(
            self.accuracy_images in ("auto", "all"),
            f"accuracy_images must be auto or all, but is {self.accuracy_images!r}.",
        )
        for name, threshold in self.thresholds.items():
            is_number = isinstance(threshold, int | float) and not isinstance(threshold, bool)
            require(
                threshold is None or (is_number and abs(threshold) <= NO_UPPER_BOUND),
                f"thresholds.{name} must be a number, such as 0.9 for 90%, but is {threshold!r}.",
            )


def register_schemas(config_dirs: Iterable[Path] = ()) -> None:
    """Register the built-in dataclasses, and those of the methods in `config_dirs`, in Hydra's config store."""
    store = ConfigStore.instance()
    top_level_schemas = [RunSettings, OwnPhotoSettings]  # these have no `_target_`, and are stored as their defaults
    # Each entry is a `_target_`, its dataclass, and the method that it belongs to (its `family`), if any.
    targets: list[tuple[str, type, str | None]] = [(path, schema, None) for path, schema in SHARED_SCHEMAS.items()]
    for name, node in load_method_nodes(config_dirs).items():
        declaration = get_declaration(node)
        top_level_schemas += [declaration.settings, *declaration.presets]
        targets += [(path, schema, name) for path, schema in declaration.schemas.items()]
    names = [schema.__name__ for schema in {*top_level_schemas, *(schema for _, schema, _ in targets)}]
    for name in names:
        require(names.count(name) == 1, f"Two settings classes are named {name}. Rename yours.")
    for target, schema, family in targets:
        added_fields = [("_target_", str, target), *([("family", str, family)] if family else [])]
        store.store(
            schema.__name__,
            make_dataclass(schema.__name__, added_fields, bases=(schema,), kw_only=True),
            "schema",
            replace=True,
        )
    # The top level is not structured, since a user may add groups. `parse_settings` validates it after composition.
    for schema in top_level_schemas:
        store.store(schema.__name__, get_defaults(schema), "schema", replace=True)


def get_schemas(declaration: Declaration) -> dict[str, type]:
    """Return the dataclass of each `_target_` that has one."""
    return {**SHARED_SCHEMAS, **declaration.schemas}


def get_defaults(schema: type) -> dict[str, Any]:
    """Return a dataclass's defaults as plain data, without the fields that represent config groups."""
    groups = get_config_groups(schema)
    return {name: value for name, value in get_all_defaults(schema).items() if name not in groups}


def get_all_defaults(schema: type) -> dict[str, Any]:
    """Return the defaults of all of a dataclass's fields as plain data."""
    return copy.deepcopy(_get_cached_defaults(schema))


@functools.cache  # every trial of a sweep calls this several times, and OmegaConf takes milliseconds
def _get_cached_defaults(schema: type) -> Any:
    return OmegaConf.to_container(OmegaConf.structured(schema))


def get_config_groups(schema: type) -> list[str]:
    """Return the fields of a top-level dataclass that represent config groups: those of type `Any`."""
    return [entry.name for entry in fields(schema) if entry.type in (Any, "Any")]


def parse_settings[T](schema: type[T], config: Mapping[str, Any]) -> T:
    """Create a top-level dataclass from the keys of `config`, and check their types. Its groups are left at None."""
    values = {name: config[name] for name in get_defaults(schema) if name in config}
    return OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), values))  # type: ignore[return-value]


def require_known(keys: Iterable[str], known: Iterable[str], prefix: str = "") -> None:
    """Reject any of `keys` that is not in `known`. The message adds `prefix` to it and suggests the closest match."""
    known = list(known)
    for key in keys:
        if key not in known:  # not `require`, since the suggestion is slow to compute
            raise UserError(f"There is no setting {prefix + key!r}.{format_suggestion(key, known)}")


def get_arguments(node: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments that `node` passes to its `_target_`."""
    return {key: value for key, value in node.items() if key not in RESERVED_KEYS}


def validate_node(name: str, node: Any, schemas: Mapping[str, type]) -> None:
    """Validate the `node` at the key `name` against its dataclass in `schemas`, if any, without importing it."""
    if isinstance(node, Mapping) and (schema := schemas.get(node.get("_target_", ""))):
        require_known(get_arguments(node), (entry.name for entry in fields(schema)), f"{name}.")
        schema(**get_arguments(node))
