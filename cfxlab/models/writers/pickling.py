"""Write a checkpoint's content again, placeholders included, without importing or calling what they represent."""

import copyreg
import io
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from types import FunctionType, SimpleNamespace
from typing import Any

import torch

from cfxlab.models.loading.placeholders import InertObject, InertType

QUALIFIED_NAME_PROTOCOL = 4  # the first pickle protocol with STACK_GLOBAL


class _PlaceholderPickler(pickle._Pickler):
    """A pickler that emits the instructions which a placeholder recorded. The C pickler can't emit a foreign name."""

    proto: int
    write: Any

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        """Write `obj`. A tensor that the reader doesn't support, such as a quantized one, becomes None."""
        if isinstance(obj, InertType):
            self._save_name(obj)
        elif isinstance(obj, InertObject) and any(map(_is_unknown_storage, [obj, *obj.args])):
            self.write(pickle.NONE)
        else:
            # The reader resolves `OrderedDict` to a function. None of its other functions occurs as a value.
            obj = OrderedDict if isinstance(obj, FunctionType) and obj.__name__ == "<lambda>" else obj
            super().save(obj, save_persistent_id)  # type: ignore[misc]

    def reducer_override(self, obj: Any) -> Any:
        """Return the reduce value of a placeholder."""
        if not isinstance(obj, InertObject):
            return NotImplemented
        creation: tuple[Any, tuple[Any, ...]]
        if obj.factory is not None:
            creation = obj.factory, obj.args
        elif obj.kwargs:
            creation = copyreg.__newobj_ex__, (type(obj), obj.args, obj.kwargs)  # type: ignore[attr-defined]
        else:
            creation = copyreg.__newobj__, (type(obj), *obj.args)  # type: ignore[attr-defined]
        return *creation, obj.state, iter(obj.elements), iter(obj.entries.items())

    def _save_name(self, inert_type: Any) -> None:
        if self.proto >= QUALIFIED_NAME_PROTOCOL:
            self.save(inert_type.module_name)
            self.save(inert_type.type_name)
            self.write(pickle.STACK_GLOBAL)
        else:
            self.write(pickle.GLOBAL + f"{inert_type.module_name}\n{inert_type.type_name}\n".encode())


def serialize_torch_file(content: Mapping[Any, Any] | InertObject, protocol: int) -> bytes:
    """Return a `torch.save` file of `content`, a result of `read_raw_torch_file`, with the pickle `protocol`."""
    buffer = io.BytesIO()
    pickle_module = SimpleNamespace(__name__=__name__, Pickler=_PlaceholderPickler)
    torch.save(content, buffer, pickle_module=pickle_module, pickle_protocol=protocol)
    return buffer.getvalue()


def _is_unknown_storage(value: Any) -> bool:
    return isinstance(value, InertObject) and value.factory is InertObject
