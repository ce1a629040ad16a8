"""The overrides that pass a run's model and dataset to another command, which a report prints as the next step."""

from typing import Any

from hydra.conf import HydraConf
from omegaconf import OmegaConf

from cfxlab.runs.config.catalog import CONFIG_DIR
from cfxlab.runs.config.overrides import format_override_value
from cfxlab.runs.config.run_config import FAMILY_GROUPS, RunConfig
from cfxlab.runs.config.schema import get_all_defaults, get_arguments, get_config_groups, get_schemas
from cfxlab.runs.storage.identity import flatten_config
from cfxlab.utils.secrets import redact_settings

MACHINE_KEYS = ("cache_dir", "device")


def get_input_overrides(run_config: RunConfig, hydra: HydraConf) -> list[str]:
    """Return the option of each group that loads data or a network, and its overridden or non-default keys."""
    overridden_keys = {override.partition("=")[0].lstrip("+") for override in hydra.overrides.task}
    config = redact_settings(run_config.config)
    sources = hydra.runtime.config_sources
    overrides = [f"--config-dir={source.path}" for source in sources if source.provider == "command-line"]
    for group in ("dataset", *get_config_groups(run_config.declaration.settings)):
        if group in FAMILY_GROUPS or not (option := hydra.runtime.choices.get(group)):
            continue
        schema = get_schemas(run_config.declaration).get(config[group].get("_target_", ""))
        defaults = flatten_config(get_all_defaults(schema) if schema else {}, f"{group}.")
        defaults |= flatten_config(_load_option_values(group, option), f"{group}.")
        overrides.append(f"{group}={option}")
        for key, value in flatten_config(get_arguments(config[group]), f"{group}.").items():
            if key in overridden_keys or value != defaults.get(key):
                prefix = "" if key in defaults else "+"
                overrides.append(f"{prefix}{key}={format_override_value(value)}")
    return overrides + [f"{key}={format_override_value(config[key])}" for key in MACHINE_KEYS if key in overridden_keys]


def _load_option_values(group: str, option: str) -> dict[str, Any]:
    """Load the flat values of a built-in option's file, merged with those of the options in its defaults list."""
    file = CONFIG_DIR / group / f"{option}.yaml"
    content: Any = OmegaConf.to_container(OmegaConf.load(file)) if file.is_file() else {}
    bases = [_load_option_values(group, str(entry)) for entry in content.pop("defaults", [])]
    return {key: value for values in (*bases, content) for key, value in flatten_config(values).items()}
