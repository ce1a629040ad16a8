"""The location of the YAML files, and the experiments and methods that they define."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from hydra.utils import get_object
from omegaconf import OmegaConf

from cfxlab.errors import UserError, summarize_error

_PACKAGE_DIR = Path(__file__).resolve().parents[2]
# `conf` is inside the package in a wheel, and next to it in a checkout.
CONFIG_DIR = _PACKAGE_DIR / "conf" if (_PACKAGE_DIR / "conf").is_dir() else _PACKAGE_DIR.parent / "conf"


def list_experiments() -> dict[str, str]:
    """Return each built-in experiment's description, which is the comment below its `@package` line, by name."""
    files = sorted((CONFIG_DIR / "experiment").glob("*.yaml"))
    return {file.stem: file.read_text("utf-8").splitlines()[1].removeprefix("# ") for file in files}


def load_method_nodes(config_dirs: Iterable[Path] = ()) -> dict[str, dict[str, str]]:
    """Load the `method` node of each built-in method and of each method in `config_dirs`, by name."""
    files = [file for directory in (CONFIG_DIR, *config_dirs) for file in sorted(directory.glob("method/*.yaml"))]
    configs: list[Any] = [OmegaConf.to_container(OmegaConf.load(file)) for file in files]
    return {config["method"]["name"]: config["method"] for config in configs if "name" in config.get("method", {})}


def import_object(key: str, path: str) -> Any:
    """Import the object at the dotted `path`. An error message names the config `key`."""
    try:
        return get_object(path)
    except Exception as error:
        raise UserError(f"{key}: cannot import {path} ({summarize_error(error.__cause__ or error)}).") from error


def get_declaration(node: Mapping[str, str]) -> Any:
    """Return the `Declaration` of a `method` node. This imports code, so `node` must not come from a stored result."""
    return import_object("method.declaration", node.get("declaration", ""))
