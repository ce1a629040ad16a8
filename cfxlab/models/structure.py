"""Encode the structure of modules, functions and other objects as JSON-like values for hashing."""

import functools
import sys
import types
from collections.abc import Set
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from cfxlab.utils.cache import compute_hash

MAX_DEPTH = 40  # of nested objects
MAX_LITERAL_BYTES = 2**20  # longer byte strings, such as a serialized ONNX model, are hashed
PROCESS_STATE_PACKAGES = ("logging", "threading", "_io")  # their objects reference the state of the whole process


def get_tensor_bytes(tensor: Tensor) -> np.ndarray:
    """Return the dense, dequantized values of `tensor` as a flat uint8 array."""
    dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    return dense.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


class StructureEncoder:
    """An encoder from objects to JSON-like values that contain no memory address."""

    def __init__(self) -> None:
        # By id, the index of each visited object and a reference to it, which prevents the reuse of its id.
        self.visited: dict[int, tuple[int, Any]] = {}
        self.depth = 0

    def encode_module(self, module: nn.Module) -> list[Any]:
        """Encode all of `module` except the values in its state dict."""
        layers = dict(module.named_modules())
        for layer in layers.values():
            self.visited.setdefault(id(layer), (len(self.visited), layer))
        return [[name, self._encode_layer(layer)] for name, layer in layers.items()]

    def encode_value(self, value: Any) -> Any:
        """Encode any object. An object that was visited before is encoded as its index."""
        if isinstance(value, bytes) and len(value) > MAX_LITERAL_BYTES:
            return compute_hash(np.frombuffer(value, np.uint8))
        if value is None or isinstance(value, str | bytes | int | float | complex | Path | torch.dtype | np.generic):
            return repr(value)
        if id(value) in self.visited:
            return self.visited[id(value)][0]
        if self.depth == MAX_DEPTH:
            return type(value).__name__
        if not isinstance(value, tuple | frozenset):  # the interpreter may or may not share equal constants
            self.visited[id(value)] = len(self.visited), value
        self.depth += 1
        encoded = self._encode_contents(value)
        self.depth -= 1
        return encoded

    def _encode_layer(self, layer: nn.Module) -> Any:
        if isinstance(layer, fx.GraphModule):
            return layer.code
        base_attributes = vars(nn.Module())
        attributes = {name: value for name, value in vars(layer).items() if name not in base_attributes}
        hooks = [list(layer._forward_pre_hooks.values()), list(layer._forward_hooks.values())]
        non_persistent_buffers = {name: layer._buffers.get(name) for name in layer._non_persistent_buffers_set}
        shapes = {name: tuple(value.shape) for name, value in layer.named_parameters(recurse=False)}
        return self.encode_value([type(layer), attributes, hooks, non_persistent_buffers, shapes])

    def _encode_contents(self, value: Any) -> Any:
        match value:
            case Tensor():
                return compute_hash(get_tensor_bytes(value))
            case np.ndarray():
                return self.encode_value(value.tolist()) if value.dtype == object else compute_hash(value)
            case nn.Module():
                return [self.encode_module(value), self.encode_value(list(value.state_dict().values()))]
            case dict():
                return [self.encode_value(item) for item in sorted(value.items(), key=lambda item: str(item[0]))]
            case list() | tuple():
                return [self.encode_value(item) for item in value]
            case Set():
                return [self.encode_value(item) for item in sorted(value, key=str)]
            case types.CodeType():
                return self.encode_value([value.co_code, value.co_consts, value.co_names])
            case type():
                return self._encode_class(value)
            case types.FunctionType():
                return self._encode_function(value)
            case types.MethodType():
                return self.encode_value([value.__func__, value.__self__])
            case functools.partial():
                return self.encode_value([value.func, value.args, value.keywords])
            case property():
                return self.encode_value(value.fget)
            case functools.cached_property():
                return self.encode_value(value.func)
            case types.ModuleType() | types.BuiltinFunctionType():
                return value.__name__
        attributes = getattr(value, "__dict__", {})
        if wrapped := attributes.get("__wrapped__") or getattr(value, "__func__", None):  # decorated functions
            return self.encode_value(wrapped)
        if _get_package_name(type(value)) in PROCESS_STATE_PACKAGES:
            return type(value).__name__
        slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
        return self.encode_value([type(value), dict(attributes) | slots])

    def _encode_class(self, cls: type) -> Any:
        """Encode a class by its members and bases, or by its name if it belongs to torch or the standard library."""
        package_name = _get_package_name(cls)
        if package_name == "torch" or package_name in sys.stdlib_module_names:
            return f"{cls.__module__}.{cls.__qualname__}"
        members = {
            name: member
            for name, member in vars(cls).items()
            if isinstance(member, types.FunctionType) or not (name.startswith("__") or _is_installed(cls))
            if not name.startswith("__annotate")  # it references the whole namespace, with the class's line number
        }
        return [cls.__name__, self.encode_value([members, cls.__bases__])]

    def _encode_function(self, function: types.FunctionType) -> Any:
        """Encode a function's code and closure and, for user code, its defaults and the globals that it references."""
        closure = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
        if _is_installed(function):
            return [function.__qualname__, self.encode_value([function.__code__, closure])]
        names = _list_referenced_names(function.__code__)
        references = {name: function.__globals__[name] for name in names if name in function.__globals__}
        modules = [value for value in [*references.values(), *closure] if isinstance(value, types.ModuleType)]
        for module in modules:  # `helpers.scale` references `scale` in another user module
            if _is_installed(module):
                continue
            members = {name: vars(module)[name] for name in names if name in vars(module)}
            references |= {f"{module.__name__}.{name}": member for name, member in members.items()}
            modules += [
                value for value in members.values() if isinstance(value, types.ModuleType) and value not in modules
            ]
        defaults = [function.__defaults__, function.__kwdefaults__]
        return self.encode_value([function.__code__, *defaults, closure, references])


def _get_package_name(obj: Any) -> str:
    return str(getattr(obj, "__name__" if isinstance(obj, types.ModuleType) else "__module__", "")).split(".")[0]


def _is_installed(obj: Any) -> bool:
    """Return whether a function, class or Python module belongs to Python, cfxlab or an installed library."""
    package_name = _get_package_name(obj)
    if package_name in (*sys.stdlib_module_names, "cfxlab"):
        return True
    path = Path(getattr(sys.modules.get(package_name), "__file__", None) or "")
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _list_referenced_names(code: types.CodeType) -> list[str]:
    nested_codes = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [*code.co_names, *(name for nested in nested_codes for name in _list_referenced_names(nested))]
