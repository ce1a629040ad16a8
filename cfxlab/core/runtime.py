"""The resources that a method uses besides its settings: the dataset, the device and the caches."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from cfxlab.core.settings import DEFAULT_MEMORY_GB
from cfxlab.data.base import Dataset
from cfxlab.training.settings import CurveCallback
from cfxlab.utils.cache import Cache, compute_hash

if TYPE_CHECKING:
    import torch

    from cfxlab.inference.store import Store


def get_parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Return a callable's parameters. Its annotations may use names that are imported only under `TYPE_CHECKING`."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


def call_with_context[T](function: Callable[..., T], context: Mapping[str, Any]) -> T:
    """Call `function` with the entries of `context` that its signature names and that `partial` has not bound."""
    unbound_names = get_parameters(function).keys() - getattr(function, "keywords", {}).keys()
    return function(**{name: value for name, value in context.items() if name in unbound_names})


@dataclass(frozen=True)
class LazyFactory:
    """The deferred construction of an expensive object, such as a network."""

    key: str  # factories with equal keys create equivalent objects
    create: Callable[[Mapping[str, Any]], Any] = field(compare=False)  # takes a context for `call_with_context`

    @classmethod
    def from_function(cls, function: Callable[..., Any], **options: Any) -> LazyFactory:
        """Create the factory that calls `function` with `options`."""
        return cls(compute_hash(repr(function), options), partial(call_with_context, partial(function, **options)))


class ObjectCache:
    """Holds the latest object of each name, so that the trials of a sweep load their data and networks once."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[list[Any], Any]] = {}

    def get[T](self, name: str, sources: Sequence[Any], make: Callable[[], T]) -> T:
        """Return the object cached under `name` if its dependencies equal `sources`. Otherwise cache `make()`."""
        if name not in self._entries or self._entries[name][0] != list(sources):
            self._entries.pop(name, None)  # free the old object first
            value = make()
            self._entries[name] = list(sources), value
        return self._entries[name][1]

    def __reduce__(self) -> tuple[type, tuple]:
        return ObjectCache, ()  # another process starts with an empty cache


@dataclass(kw_only=True)
class Runtime:
    """The dataset, the device and the caches of a method. They outlive it, so that later trials can reuse them."""

    dataset: Dataset
    cache: Cache  # on disk
    device: torch.device
    objects: ObjectCache = field(default_factory=ObjectCache)
    memory_gb: float = DEFAULT_MEMORY_GB  # the capacity of `store`
    is_sweep: bool = False  # whether later trials may request the same scores
    log_curves: CurveCallback | None = None

    @property
    def store(self) -> Store:
        """The memory cache in front of `cache`."""
        from cfxlab.inference.store import Store  # deferred, so that an invalid command fails before torch is imported

        return self.objects.get("store", [self.cache, self.memory_gb], lambda: Store(self.cache, self.memory_gb))

    def build(self, source: Any, **context: Any) -> Any:
        """Create the object of a `LazyFactory`. Return any other `source` unchanged.

        The factory's function receives those of `dataset`, `cache`, `store`, `device`, `log_curves` and the keywords
        in `context` that its signature names.
        """
        defaults = {name: getattr(self, name) for name in ("dataset", "cache", "store", "device", "log_curves")}
        return source.create(defaults | context) if isinstance(source, LazyFactory) else source

    def reuse[T](self, name: str, sources: Sequence[Any], make: Callable[[], T]) -> T:
        """Return the object that an earlier trial created with the same data, device and `sources`, or a new one.

        Args:
            name: Identifies the object. Only the latest object of each name is kept.
            sources: The values that the object depends on, which are compared by equality.
            make: Creates the object.
        """
        return self.objects.get(name, [self.dataset, self.cache, self.device, self.memory_gb, *sources], make)
