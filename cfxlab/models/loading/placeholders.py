"""Represent a pickle's unknown objects without running their code, and decode those that hold plain data."""

from collections import OrderedDict
from typing import Any, Self

import numpy as np

MAX_ARRAY_LENGTH = 100_000  # a longer array is no list of class names, and is not decoded


class InertType(type):
    """The metaclass of placeholders. It records that a pickle called the class, rather than only its `__new__`."""

    def __call__(cls, *args: Any) -> Any:  # noqa: D102
        instance = super().__call__(*args)
        instance.factory = cls
        return instance


class InertObject(metaclass=InertType):
    """A placeholder for an unknown class or function. It only records the arguments, state and items that it gets.

    Attributes:
        factory: The placeholder whose call created it, or None if `__new__` did.
    """

    module_name = ""
    type_name = ""
    factory: Any = None
    state: Any = None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    entries: dict[Any, Any]
    elements: list[Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:  # noqa: D102
        instance = super().__new__(cls)
        vars(instance).update(args=args, kwargs=kwargs, entries={}, elements=[])
        return instance

    def __call__(self, *args: Any) -> InertObject:  # noqa: D102
        result = InertObject(*args)
        result.factory = self
        return result

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, elements: Any) -> None:
        """Record the elements of a deque or a list subclass."""
        self.elements += elements

    def with_state(self, **changes: Any) -> Self:
        """Return a copy with `changes` to its state, which must be a dict."""
        result = object.__new__(type(self))
        vars(result).update(vars(self), state=self.state | changes)
        return result


def create_inert_type(module_name: str, name: str) -> type:
    """Create a placeholder class for the unknown global `name` of the module `module_name`."""
    return InertType("Inert", (InertObject,), {"module_name": module_name, "type_name": name})


def decode_placeholders(value: Any, memo: dict[int, Any]) -> Any:
    """Convert dict subclasses, namespaces, OmegaConf nodes and NumPy vectors in `value` to plain values.

    `memo` holds the results by id. A reference cycle is decoded as None.
    """
    if not isinstance(value, InertObject | dict | list | tuple):
        return value
    if id(value) not in memo:
        memo[id(value)] = None
        memo[id(value)] = _decode_value(value, memo)
    return memo[id(value)]


def _decode_value(value: Any, memo: dict[int, Any]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(decode_placeholders(element, memo) for element in value)
    if isinstance(value, dict):
        decoded = OrderedDict((decode_placeholders(key, memo), decode_placeholders(value[key], memo)) for key in value)
        if hasattr(value, "_metadata"):  # the layer versions of a state dict
            vars(decoded)["_metadata"] = value._metadata
        return decoded
    match value.type_name, value.args, value.state:
        case (_, _, {"_parent": _, "_content": content} | {"_parent": _, "_val": content}):  # OmegaConf
            return decode_placeholders(content, memo)
        case ("Namespace" | "SimpleNamespace", _, content) | ("Size", (content,), _):
            return decode_placeholders(content, memo)
        case ("encode", (str(text), "latin1"), _):  # bytes in protocol 2
            return text.encode("latin1")
        case ("scalar", (InertObject() as dtype, data), _):
            return (_decode_array(dtype, decode_placeholders(data, memo)) or [value])[0]
        case ("_reconstruct", _, (_, (int(),), dtype, _, data)) | ("_frombuffer", (data, dtype, (int(),), *_), _):
            return _decode_array(dtype, decode_placeholders(data, memo)) or value
    is_dict = value.entries or value.type_name.lower().endswith("dict")
    return decode_placeholders(value.entries, memo) if is_dict else value


def _decode_array(dtype: InertObject, data: Any) -> list[Any] | None:
    """Return the elements of a pickled NumPy vector of objects, strings or real numbers, or else None."""
    match dtype.args, dtype.state:
        case ((str(code), *_), (_, str(byte_order), *_)) if code[0] in "USbiuf" and isinstance(data, bytes | bytearray):
            array = np.frombuffer(data, byte_order + code)
            return array.tolist() if len(array) <= MAX_ARRAY_LENGTH else None
    return data if isinstance(data, list) else None
