"""The type and description of each key that a settings dataclass, or a function that a config names, takes.

A key's description is the comment beside or above its field, or its `Attributes:` or `Args:` docstring entry.
"""

import ast
import inspect
import re
import textwrap
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from itertools import takewhile
from typing import Any

from cfxlab.core.runtime import get_parameters


class UndescribedError(ValueError):
    """A part of the config that the code doesn't describe."""


@dataclass(frozen=True)
class Key:
    """One setting."""

    type: str
    description: str


def get_keys(owner: Any) -> dict[str, Key]:
    """Return the keys of a dataclass, with dotted names for nested ones, or the parameters of any other callable."""
    descriptions = _get_descriptions(owner)
    if is_dataclass(owner):
        types = {field.name: field.type for field in fields(owner)}
    else:
        types = {name: parameter.annotation for name, parameter in get_parameters(owner).items()}
    keys: dict[str, Key] = {}
    for name, cls in types.items():
        if is_dataclass(cls):
            keys |= {f"{name}.{inner}": key for inner, key in get_keys(cls).items()}
        else:
            keys[name] = Key(_format_type(cls), _format_sentence(descriptions.get(name, "")))
    return keys


def get_described_key(owner: Any, name: str, keys: dict[str, Key]) -> Key:
    """Return `keys[name]`, or raise `UndescribedError` if it has no description."""
    if name not in keys or not keys[name].description:
        raise UndescribedError(f"{owner.__qualname__} doesn't describe {name}. Add a comment or a docstring entry.")
    return keys[name]


def get_summary(owner: Any) -> str:
    """Return the first paragraph of a docstring."""
    return " ".join(inspect.getdoc(owner).split("\n\n")[0].split())


def _get_descriptions(owner: Any) -> dict[str, str]:
    """Return the descriptions by key. A class inherits those of its bases, and may override them."""
    if not inspect.isclass(owner):
        return dict(_parse_docstring_entries(owner.__doc__))
    descriptions: dict[str, str] = {}
    for cls in reversed(owner.__mro__[:-1]):
        descriptions.update([*_parse_docstring_entries(cls.__doc__), *_parse_docstring_entries(cls.__init__.__doc__)])
        descriptions.update(_parse_field_comments(cls) if is_dataclass(cls) else ())
    return descriptions


def _parse_docstring_entries(docstring: str | None) -> Iterator[tuple[str, str]]:
    for section in re.findall(r"^(?:Attributes|Args):\n((?: +.*\n?)+)", inspect.cleandoc(docstring or ""), re.M):
        for name, text in re.findall(r"^(\w+): (.*(?:\n +.*)*)", textwrap.dedent(section), re.M):
            yield name, " ".join(text.split())


def _parse_field_comments(cls: type) -> Iterator[tuple[str, str]]:
    source = textwrap.dedent(inspect.getsource(cls))
    lines = source.splitlines(keepends=True)
    tokens = (token for token in tokenize.generate_tokens(iter(lines).__next__) if token.type == tokenize.COMMENT)
    comments = {token.start[0]: re.sub(r"# (type: ignore|noqa)[^#]*|^#", "", token.string).strip() for token in tokens}
    for node in ast.parse(source).body[0].body:
        if isinstance(node, ast.AnnAssign):
            above = takewhile(lambda line: lines[line - 1].lstrip().startswith("#"), range(node.lineno - 1, 0, -1))
            if text := comments.get(node.end_lineno) or " ".join(comments[line] for line in sorted(above)):
                yield node.target.id, text


def _format_sentence(text: str) -> str:
    """Capitalize `text`, end it with a period, and spell Python's None as YAML does."""
    text = re.sub(r"`?\b(None|null)\b`?", "`null`", text)
    return text and (text[0].upper() if text[0].isascii() else text[0]) + text[1:].removesuffix(".") + "."


def _format_type(cls: Any) -> str:
    text = re.sub(r"(\w+\.)+", "", cls if isinstance(cls, str) else inspect.formatannotation(cls))
    for python, yaml in {"None": "null", "Any": "any", "Sequence": "list", "DictConfig": "dict", "Path": "str"}.items():
        text = re.sub(rf"\b{python}\b", yaml, text)
    return " | ".join(dict.fromkeys(text.split(" | ")))
