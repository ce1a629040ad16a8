"""A run's identity: the settings that its results depend on. Results of different identities are never mixed."""

from collections.abc import Mapping
from typing import Any

from cfxlab.core.declaration import Declaration
from cfxlab.errors import require
from cfxlab.runs.config.schema import RunSettings, get_all_defaults, get_defaults, get_schemas
from cfxlab.utils.secrets import redact_settings

# These affect a run's location, speed or report, and never its results.
RESULT_INDEPENDENT_KEYS = (
    "cache_dir", "cache_gb", "memory_gb", "device", "devices", "logger", "pictures", "objectives", "dry_run",
    "thresholds",
    "accuracy_images",  # it changes no record, and the accuracy is measured again whenever a run is repeated
    "dataset.fit_tolerance",  # where it has any effect, the model's fingerprint covers it
)  # fmt: skip


def flatten_config(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten a nested config into one mapping with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flatten_config(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def compute_identity(config: Mapping[str, Any], declaration: Declaration) -> dict[str, Any]:
    """Return the flat settings that results depend on, with secrets redacted.

    A key that `config` lacks takes its default, so a release can add keys and still resume older runs.
    """
    # In rising precedence: the top-level defaults, those of each node that has a dataclass, and the config's values.
    flat = flatten_config(get_defaults(RunSettings) | get_defaults(declaration.settings))
    for name, node in config.items():
        if isinstance(node, Mapping) and (schema := get_schemas(declaration).get(node.get("_target_", ""))):
            flat |= flatten_config(get_all_defaults(schema), f"{name}.")
    flat |= flatten_config(redact_settings(config))
    ignored_keys = (*RESULT_INDEPENDENT_KEYS, *declaration.incidental)
    return {
        key: value
        for key, value in flat.items()
        if key not in ignored_keys and key.split(".")[0] not in ignored_keys and not key.endswith(".family")
    }


def describe_difference(stored: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    """Describe one setting in which two identities differ, as in "seed=0, not 1". Return "" if they are equal."""
    # The method comes first and the `_target_`s next, since a change in those explains the other differences.
    keys = sorted(stored.keys() | current.keys(), key=lambda key: (key != "method.name", "_target_" not in key, key))
    for key in keys:
        if stored.get(key) != current.get(key):
            old, new = ("null" if identity.get(key) is None else identity[key] for identity in (stored, current))
            return f"{'method' if key == 'method.name' else key}={old}, not {new}"
    return ""


def require_same_identity(
    stored: Mapping[str, Any], current: Mapping[str, Any], *, location: object, hint: str
) -> None:
    """Reject resuming stored results with different settings.

    Args:
        stored: The identity of the stored results.
        current: The identity of the current command.
        location: Where the results are stored, for the error message.
        hint: The sentence that tells the user what to do instead.
    """
    difference = describe_difference(stored, current)
    require(not difference, f"{location} holds results for {difference}. {hint}")
