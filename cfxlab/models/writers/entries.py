"""Traverse and edit the content of a checkpoint, whose unknown objects are placeholders."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from cfxlab.models.loading.placeholders import InertObject

MODULE_ATTRIBUTES = ("_modules", "_parameters", "_buffers")  # of a pickled module; its state dict's keys omit them


@dataclass(frozen=True)
class Entry:
    """One value in a checkpoint.

    Attributes:
        container: The dict or list that holds it.
        key: Its key or index in `container`.
        path: The keys that lead to it from the top level.
        is_parameter: Whether it is a parameter of a pickled module.
    """

    container: Any
    key: Any
    path: tuple[str, ...]
    is_parameter: bool = False

    @property
    def value(self) -> Any:
        """The current value."""
        return self.container[self.key]

    def set_tensor(self, tensor: Tensor) -> None:
        """Replace the value with `tensor`."""
        self.container[self.key] = nn.Parameter(tensor, tensor.is_floating_point()) if self.is_parameter else tensor

    def set_plain_value(self, value: Any) -> None:
        """Replace the value with a plain one, converted to the OmegaConf node, dict subclass or array that it was."""
        stored = self.value
        if not isinstance(stored, InertObject):
            is_ordered = isinstance(stored, dict) and isinstance(value, dict)
            self.container[self.key] = type(stored)(value) if is_ordered else value
        elif isinstance(stored.state, dict) and "_val" in stored.state:
            stored.state["_val"] = value
        elif isinstance(stored.state, dict) and (nodes := stored.state.get("_content")):
            template = next(iter(nodes.values() if isinstance(nodes, dict) else nodes))
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            nodes = {key: _create_value_node(template, key, item) for key, item in items}
            stored.state["_content"] = nodes if isinstance(value, Mapping) else list(nodes.values())
        elif isinstance(value, Mapping):
            stored.entries = dict(value)
        else:
            self.container[self.key] = np.array(value)


def iterate_entries(content: Any) -> Iterator[Entry]:
    """Yield the entries of all dicts, lists and object states in `content`, at any depth, the least nested first."""
    queue: list[tuple[Any, tuple[str, ...], bool]] = [(content, (), False)]
    visited_ids = set()
    for value, path, holds_parameters in queue:
        if not isinstance(value, InertObject | dict | list | tuple) or id(value) in visited_ids:
            continue
        visited_ids.add(id(value))
        if isinstance(value, InertObject):
            queue += [(part, path, False) for part in (value.entries, value.state, value.elements, value.args)]
            continue
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            child_path = path if isinstance(key, str) and key in MODULE_ATTRIBUTES else (*path, _format_key(key))
            queue.append((child, child_path, isinstance(key, str) and key == "_parameters"))
            if not isinstance(value, tuple):
                yield Entry(value, key, child_path, holds_parameters)


def _format_key(key: Any) -> str:
    return str(key) if isinstance(key, str | int) else str(id(key))


def _create_value_node(template: InertObject, key: Any, value: Any) -> InertObject:
    """Return the placeholder of an OmegaConf node that has the type and the parent of `template`."""
    metadata = template.state["_metadata"].with_state(key=key)
    return template.with_state(_val=value, _metadata=metadata)
