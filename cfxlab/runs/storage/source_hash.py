"""Hashes the source files of the user's code that a config names, to detect edits.

The hash is stored in `run.json`, so it is computed from source text, without importing anything. The hash of live
objects in `cfxlab.models.fingerprint` cannot replace it: that covers bytecode and library code, so it changes with the
version of Python or of a library, and is fit only for cache keys.
"""

import ast
import functools
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from cfxlab.utils.cache import compute_hash

INSTALL_DIRECTORIES = {"site-packages", "dist-packages"}
IGNORED_LIBRARIES = ("torch", "torchvision", "timm")  # not hashed even if the config names them


def compute_source_hash(config: Any) -> str:
    """Hash the modules that the config's `_target_`s name, and the user's modules that those import.

    cfxlab and the standard library are excluded. Comments and formatting do not affect the hash.
    """
    sources: dict[str, str] = {}
    # The modules to read, each with whether the config names it. An installed module is hashed only if it does.
    pending = [(name, True) for target in _iterate_targets(config) for name in _list_modules(target.rpartition(".")[0])]
    while pending:
        name, is_named_in_config = pending.pop()
        file = None if name in sources else _find_source_file(name, include_installed=is_named_in_config)
        if file:
            with suppress(SyntaxError):  # importing the module reports the error
                package = name if file.stem == "__init__" else name.rpartition(".")[0]
                sources[name], imports = _parse_source(file.read_bytes(), package)
                pending += [(imported, False) for imported in imports]
    return compute_hash(sources)


@functools.lru_cache(maxsize=1024)  # keyed by content, so that a sweep parses a file once and still detects an edit
def _parse_source(source: bytes, package: str) -> tuple[str, tuple[str, ...]]:
    """Return a module's normalized source, and the names of the modules that it may import."""
    tree = ast.parse(source)
    return ast.unparse(tree), tuple(dict.fromkeys(_iterate_imports(tree, package)))


def _iterate_targets(node: Any) -> Iterator[str]:
    """Yield every `_target_` in `node`, at any depth."""
    if isinstance(node, Mapping):
        if "_target_" in node:
            yield str(node["_target_"])
        node = list(node.values())
    if isinstance(node, list):
        for value in node:
            yield from _iterate_targets(value)


def _list_modules(name: str) -> list[str]:
    """List the modules that importing `name` executes: `a`, `a.b` and `a.b.c` for `a.b.c`."""
    parts = name.split(".")
    return [".".join(parts[: index + 1]) for index in range(len(parts)) if name]


def _find_source_file(name: str, *, include_installed: bool) -> Path | None:
    """Find the source file of the module `name` without importing it, or return None if it is not the user's code.

    A module in site-packages is the user's only with `include_installed`, and those of `IGNORED_LIBRARIES` never are.
    """
    top_level, *submodules = name.split(".")
    if top_level == "cfxlab" or top_level in sys.stdlib_module_names:
        return None
    try:
        spec = importlib.util.find_spec(top_level)
    except ImportError, ValueError:
        return None
    if spec is None:
        return None
    if submodules:
        bases = [Path(directory, *submodules) for directory in spec.submodule_search_locations or []]
        candidates = [file for base in bases for file in (base / "__init__.py", base.with_suffix(".py"))]
    else:
        candidates = [Path(spec.origin or "")]
    file = next((file for file in candidates if file.suffix == ".py" and file.is_file()), None)
    if file is None or INSTALL_DIRECTORIES.isdisjoint(file.parts):
        return file
    return file if include_installed and top_level not in IGNORED_LIBRARIES else None


def _iterate_imports(tree: ast.AST, package: str) -> Iterator[str]:
    """Yield every name in the import statements that may be a module, including those inside functions."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (name for alias in node.names for name in _list_modules(alias.name))
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (name for alias in node.names for name in _list_modules(f"{base}.{alias.name}"))
