"""Upgrades the configs that earlier releases stored, without importing or running anything that they name.

Revision 1 is what cfxlab 0.1 and 0.2 wrote; their files have no revision field. It can be opened but not resumed.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from cfxlab.runs.config.catalog import get_declaration, load_method_nodes
from cfxlab.runs.config.schema import RunSettings
from cfxlab.utils.cache import compute_hash

REVISION = 2

# The current import path of each `_target_` and `method.declaration` that has moved, by its first path in revision 2.
# Add an entry whenever one moves. If it moves again, update the value and keep the key: stored hashes depend on it.
MOVED_PATHS = {
    "cfxlab.audit.declaration.REPAIR": "cfxlab.repair.declaration.REPAIR",
    "cfxlab.audit.repair_method.RepairMethod": "cfxlab.repair.method.RepairMethod",
    "cfxlab.cells.metrics.keypoints": "cfxlab.cells.metrics.measure_keypoints",
    "cfxlab.cells.metrics.pixel_flips": "cfxlab.cells.metrics.measure_pixel_flips",
    "cfxlab.cells.metrics.true_parts": "cfxlab.cells.metrics.measure_true_parts",
    "cfxlab.data.cub.cub": "cfxlab.data.datasets.cub.load_cub",
    "cfxlab.data.folder.photo_folder": "cfxlab.data.datasets.image_directory.load_image_directory",
    "cfxlab.data.mnist.Mnist": "cfxlab.data.datasets.mnist.Mnist",
    "cfxlab.latent.geometry.pixel": "cfxlab.latent.geometry.create_pixel_geometry",
    "cfxlab.latent.geometry.robust": "cfxlab.latent.geometry.create_robust_geometry",
    "cfxlab.latent.geometry.robust_unit": "cfxlab.latent.geometry.create_robust_unit_geometry",
    "cfxlab.latent.geometry.standard": "cfxlab.latent.geometry.create_standard_geometry",
    "cfxlab.latent.geometry.straight": "cfxlab.latent.geometry.create_straight_geometry",
    "cfxlab.latent.metrics.closeness": "cfxlab.latent.metrics.measure_closeness",
    "cfxlab.latent.metrics.faithfulness": "cfxlab.latent.metrics.measure_faithfulness",
    "cfxlab.latent.realism.Realism": "cfxlab.latent.image_metrics.Realism",
    "cfxlab.models.auxiliary.Dino": "cfxlab.models.networks.auxiliary.Dino",
    "cfxlab.models.auxiliary.swav": "cfxlab.models.networks.auxiliary.load_swav",
    "cfxlab.models.generator_files.stylegan2": "cfxlab.models.loading.generators.load_stylegan2",
    "cfxlab.training.classifiers.small_classifier": "cfxlab.training.classifiers.train_small_classifier",
    "cfxlab.training.classifiers.small_judge": "cfxlab.training.classifiers.train_small_judge",
    "cfxlab.training.classifiers.small_robust": "cfxlab.training.classifiers.train_small_robust_network",
    "cfxlab.training.generators.small_generator": "cfxlab.training.generators.train_small_generator",
    "cfxlab.transplant.metrics.keypoints": "cfxlab.transplant.metrics.measure_keypoints",
    "cfxlab.transplant.metrics.robustness": "cfxlab.transplant.metrics.measure_robustness",
    "cfxlab.transplant.metrics.size": "cfxlab.transplant.metrics.measure_size",
    "cfxlab.transplant.metrics.spill": "cfxlab.transplant.metrics.measure_spill",
}
_ORIGINAL_PATHS = {current: original for original, current in MOVED_PATHS.items()}

# The paths that differ between revisions 1 and 2.
REVISION_1_PATHS = {
    "cfxlab.metrics.cells.keypoints": "cfxlab.cells.metrics.keypoints",
    "cfxlab.metrics.cells.pixel_flips": "cfxlab.cells.metrics.pixel_flips",
    "cfxlab.metrics.cells.true_parts": "cfxlab.cells.metrics.true_parts",
    "cfxlab.metrics.latent.closeness": "cfxlab.latent.metrics.closeness",
    "cfxlab.metrics.latent.faithfulness": "cfxlab.latent.metrics.faithfulness",
    "cfxlab.metrics.realism.Realism": "cfxlab.latent.realism.Realism",
}

# The config keys that are newer than release 0.4.0, by their last component, with their defaults. A key enters no
# stored hash while it has its default.
ADDED_KEYS: Mapping[str, Any] = {
    "accuracy_images": "auto",
    "attribute_columns": None,
    "audit": None,
    "color_mode": None,
    "control": True,
    "group_column": None,
    "ignore": None,
    "layers": "all",
    "layout": "auto",
    "masks": None,
    "names": "auto",
    "noise_factor": 1.0,
    "queries": "all",
    "recipe": "auto",
    "thresholds": {},
}

# By method: the values that reproduce the releases that lacked these keys, where they differ from the defaults.
LEGACY_DEFAULTS: Mapping[str, Mapping[str, Any]] = {"latent": {"picture": "generator", "exemplars": None}}


def upgrade_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored config as this release would have composed it.

    Revision 1 had no `method` node: `solver.family` named the method, and every config held the keys of all methods.
    """
    if "method" not in config:
        method_node = load_method_nodes().get(config.get("solver", {}).get("family"))
        if method_node is None:
            return dict(config)
        schemas = (RunSettings, get_declaration(method_node).settings)
        known_keys = {field.name for schema in schemas for field in fields(schema)}
        config = {key: value for key, value in config.items() if key in known_keys} | {"method": method_node}
        config = _replace_paths(config, REVISION_1_PATHS)
    return {**LEGACY_DEFAULTS.get(config["method"].get("name"), {}), **_replace_paths(config, MOVED_PATHS)}


def compute_config_hash(*values: Any) -> str:
    """Hash config values for storage. The hash does not change when a built-in `_target_` moves or a key is added."""
    return compute_hash(*(_replace_paths(_remove_added_keys(value), _ORIGINAL_PATHS) for value in values))


def unflatten_config(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Convert settings with dotted keys, as a study stores them, to a nested config."""
    config: dict[str, Any] = {}
    for key in sorted(flat, reverse=True):  # so that `a.b` precedes `a: null`, and takes precedence
        *parents, leaf = key.split(".")
        node = config
        for parent in parents:
            node = node.setdefault(parent, {})
        node.setdefault(leaf, flat[key])
    return config


def _replace_paths(node: Any, replacements: Mapping[str, str]) -> Any:
    """Return a copy of `node` in which each string value that is a key of `replacements` is replaced, at any depth."""
    if isinstance(node, Mapping):
        return {key: _replace_paths(value, replacements) for key, value in node.items()}
    if isinstance(node, list):
        return [_replace_paths(item, replacements) for item in node]
    return replacements.get(node, node) if isinstance(node, str) else node


def _remove_added_keys(value: Any) -> Any:
    """Return a nested or flat config `value` without those of `ADDED_KEYS` that have their default."""
    if isinstance(value, Mapping):
        return {
            key: _remove_added_keys(child)
            for key, child in value.items()
            if (str(key).rpartition(".")[2], child) not in ADDED_KEYS.items()
        }
    return list(map(_remove_added_keys, value)) if isinstance(value, list) else value
