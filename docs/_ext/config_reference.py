"""The `config-reference` directive, which lists the keys, groups and experiments that Hydra composes from `conf/`."""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

import hydra
from config_keys import Key, UndescribedError, get_described_key, get_keys, get_summary
from docutils import nodes
from omegaconf import OmegaConf
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

from cfxlab.core.settings import MethodSettings
from cfxlab.runs.config.catalog import CONFIG_DIR, get_declaration, import_object, list_experiments, load_method_nodes
from cfxlab.runs.config.schema import RESERVED_KEYS, RunSettings, get_schemas, register_schemas

FlatConfig = dict[str, Any]  # values by their dotted keys

SWEEPER = "hydra/sweeper"
COMMON_GROUPS = ("dataset", "model", "logger")
EXPERIMENT_GROUPS = ("second_model",)  # only some experiments have these, and no method alone
LEADING_GROUPS = ("dataset", "model", "solver", "loss", "metric")  # the other groups follow by name
EXCLUDED_DIRECTORIES = (
    "base",
    "experiment",
    "hydra",
    "method",
)  # directories of conf/; `base` only holds parts of experiments


def describe_run_keys() -> Iterator[str]:
    """Describe the top-level keys that don't depend on the method."""
    values, choices = _compose_config()
    defaults = _format_overrides({key: choices[key] for key in COMMON_GROUPS})
    yield f"Unless an experiment says otherwise, a run takes {defaults}."
    yield from _format_table(
        [row for owner in (RunSettings, MethodSettings) for row in _format_top_level_rows(owner, values)]
    )


def describe_methods() -> Iterator[str]:
    """Describe each method's default options, and the top-level keys that it adds or changes."""
    shared = set(_format_top_level_rows(MethodSettings, _compose_config()[0]))
    for name, node in load_method_nodes().items():
        declaration = get_declaration(node)
        values, choices = _compose_config(f"method={name}")
        yield f"### `method={name}`"
        options = {
            group: option for group, option in choices.items() if group in _list_groups() and group not in COMMON_GROUPS
        }
        yield f"{declaration.title}. By default it takes {_format_overrides(options)}."
        rows = [row for row in _format_top_level_rows(declaration.settings, values) if row not in shared]
        # A node that the method's file fills itself, such as `inversion`, is in no group.
        for key in values:
            node_name, _, last = key.partition(".")
            if last == "_target_" and node_name not in (*_list_groups(), "method"):
                rows += _format_node_rows(node_name, values)
        yield from _format_table(rows)


def describe_groups() -> Iterator[str]:
    """Describe each group's options. One with an earlier option's keys lists only the values that differ."""
    tables: dict[frozenset[str], tuple[str, FlatConfig]] = {}  # by their `_target_`s: the option that has the table
    for group in [*_list_groups(), SWEEPER]:
        yield f"### {group}"
        # An option that builds on a sibling comes after it.
        for file in sorted(
            (CONFIG_DIR / group).glob("*.yaml"), key=lambda file: (_has_sibling_default(file), file.stem)
        ):
            name = f"{group}={file.stem}"
            comment = _read_header_comment(file)
            yield f"#### `{name}`"
            if "@package _global_" in file.read_text("utf-8"):
                settings = _format_overrides(_read_option_file(file))
                yield f"{comment} It sets {settings}.".strip() if settings else comment
                continue
            values = _compose_option(group, file.stem)
            targets = {key.removesuffix("._target_"): path for key, path in values.items() if key.endswith("._target_")}
            known = {node: path for node, path in targets.items() if path != "???"}
            if not (known or comment):
                raise UndescribedError(f"{file} has neither a _target_ nor a comment.")
            target_set = frozenset(known.values())
            if known and target_set in tables:
                yield _format_differences(group, values, *tables[target_set])
                continue
            tables[target_set] = name, values
            yield comment
            for node, path in known.items():
                yield ("" if node == group.replace("/", ".") else f"`{node}`: ") + get_summary(_get_key_owner(path))
            if family := values.get(f"{group}.family"):
                yield f"This option belongs to `method={family}`."
            yield from _format_table([row for node in known for row in _format_node_rows(node, values)])


def describe_experiments() -> Iterator[str]:
    """Describe each experiment, with the options and values in which it differs from the defaults."""
    default_choices = _compose_config()[1]
    for name, line in list_experiments().items():
        values, choices = _compose_config(f"+experiment={name}")
        method = _compose_config(f"method={choices['method']}")[1]
        options = {
            group: option for group, option in choices.items() if option != (default_choices | method).get(group)
        }
        overrides = [f"{group}={option}" for group, option in choices.items() if group not in EXPERIMENT_GROUPS]
        plain = _compose_config(*overrides)[0]
        changed = {key: value for key, value in values.items() if key not in plain or plain[key] != value}
        yield f"### `+experiment={name}`"
        yield line
        yield f"It takes {_format_overrides({'method': choices['method']} | options)}."
        if changed:
            yield f"It sets {_format_overrides(changed)}."


PARTS = {
    "keys": describe_run_keys,
    "methods": describe_methods,
    "groups": describe_groups,
    "experiments": describe_experiments,
}


def render_markdown(part: str) -> str:
    """Render one of the `PARTS`, or raise `UndescribedError` for a key with no description."""
    register_schemas()
    with hydra.initialize_config_dir(str(CONFIG_DIR)):
        return "\n\n".join(filter(None, PARTS[part]()))


class ConfigReference(SphinxDirective):
    """Insert the part that its argument names."""

    required_arguments = 1

    def run(self) -> list[nodes.Node]:
        """Return the part's paragraphs and tables, under their headings."""
        return self.parse_text_to_nodes(render_markdown(self.arguments[0]), allow_section_headings=True)


def setup(app: Sphinx) -> None:
    """Register the directive."""
    app.add_directive("config-reference", ConfigReference)


def _list_groups() -> list[str]:
    names = sorted(
        directory.name
        for directory in CONFIG_DIR.iterdir()
        if directory.is_dir() and directory.name not in EXCLUDED_DIRECTORIES
    )
    return list(dict.fromkeys([*LEADING_GROUPS, *names]))


@cache
def _compose_config(*overrides: str) -> tuple[FlatConfig, dict[str, str]]:
    """Return a config's values, with those of Hydra's node that make it a sweep, and its option of each group."""
    config = OmegaConf.to_container(hydra.compose("config", list(overrides), return_hydra_config=True))
    node = config.pop("hydra")
    chosen = {
        group: node["runtime"]["choices"].get(group) for group in ["method", *_list_groups(), f"{SWEEPER}/sampler"]
    }
    sweep = {"mode": node["mode"] and node["mode"].name, "sweeper": node["sweeper"]}
    return _flatten(config | {"hydra": sweep}), {group: option for group, option in chosen.items() if option}


def _compose_option(group: str, option: str) -> FlatConfig:
    if group == SWEEPER:  # its sampler is Optuna's, and only the choice of one is cfxlab's
        values = _compose_config(f"{group}={option}")[0]
        return {key: value for key, value in values.items() if key.startswith("hydra.sweeper.") and key.count(".") == 2}
    return _flatten(OmegaConf.to_container(hydra.compose(None, [f"+{group}={option}"])))


def _flatten(node: Mapping[str, Any], prefix: str = "") -> FlatConfig:
    """Flatten `node` to dotted keys, keeping a key whose value is an empty mapping."""
    flat: FlatConfig = {}
    for key, value in node.items():
        flat |= (
            _flatten(value, f"{prefix}{key}.") if value and isinstance(value, Mapping) else {f"{prefix}{key}": value}
        )
    return flat


def _read_option_file(file: Path) -> FlatConfig:
    """Return the options that a file overrides, and its own values."""
    content = OmegaConf.to_container(OmegaConf.load(file))
    options = [entry for entry in content.pop("defaults", []) if isinstance(entry, Mapping)]
    return {key.removeprefix("override /"): option for entry in options for key, option in entry.items()} | _flatten(
        content
    )


def _has_sibling_default(file: Path) -> bool:
    defaults = OmegaConf.load(file).get("defaults", [])
    return any(sibling.stem in defaults for sibling in file.parent.iterdir())


def _read_header_comment(file: Path) -> str:
    """Return the comment at the top of a YAML file."""
    lines = takewhile(lambda line: line.startswith("#"), file.read_text("utf-8").splitlines())
    return " ".join(line.removeprefix("# ") for line in lines if "@package" not in line)


def _get_key_owner(target: str) -> Any:
    """Return the settings dataclass that describes a `_target_`, or else the target itself."""
    return _get_schemas().get(target) or import_object("_target_", target)


@cache
def _get_schemas() -> dict[str, type]:
    return {
        path: schema
        for node in load_method_nodes().values()
        for path, schema in get_schemas(get_declaration(node)).items()
    }


def _format_top_level_rows(owner: type, values: FlatConfig) -> list[str]:
    """Return a row for each key of `owner`. A field that stands for a node, such as `model`, has none."""
    keys = get_keys(owner)
    names = [name for name in keys if name in values and name not in _list_groups()]
    return [_format_row(name, values[name], get_described_key(owner, name, keys)) for name in names]


def _format_node_rows(node: str, values: FlatConfig) -> list[str]:
    owner = _get_key_owner(values[f"{node}._target_"])
    node_values = {key.removeprefix(f"{node}."): value for key, value in values.items() if key.startswith(f"{node}.")}
    keys = get_keys(owner)
    return [
        _format_row(f"{node}.{name}", node_values[name], get_described_key(owner, name, keys))
        for name in node_values
        if name not in RESERVED_KEYS
    ]


def _format_differences(group: str, values: FlatConfig, other: str, other_values: FlatConfig) -> str:
    """Describe an option by how it differs from `other`, which may belong to another group."""
    other_values = {f"{group}.{key.partition('.')[2]}": value for key, value in other_values.items()}
    changed = {key: value for key, value in values.items() if key not in other_values or other_values[key] != value}
    link = f"[`{other}`](#{other.replace('=', '')})"
    return f"It has the keys of {link}, with {_format_overrides(changed) if changed else 'the same values'}."


def _format_row(name: str, value: Any, key: Key) -> str:
    cells = f"`{name}`", f"`{key.type}`", "required" if value == "???" else f"`{_format_yaml(value)}`", key.description
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _format_table(rows: Iterable[str]) -> Iterator[str]:
    if rows := list(rows):
        yield "\n".join(["| Key | Type | Default | Meaning |", "|---|---|---|---|", *rows])


def _format_overrides(values: FlatConfig) -> str:
    return ", ".join(f"`{key}={_format_yaml(value)}`" for key, value in values.items())


def _format_yaml(value: Any) -> str:
    return value if value and isinstance(value, str) else json.dumps(value).replace('"', "" if value else '"')
