"""Instantiates the objects that config nodes name.

A node is a mapping in the resolved config. `name` is always its dotted key, such as `model`, for error messages.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from hydra.utils import UNSAFE_DISABLE_EXECUTION_CHECKS, instantiate

from cfxlab.core.runtime import LazyFactory, call_with_context, get_parameters
from cfxlab.errors import UserError
from cfxlab.runs.config.catalog import import_object
from cfxlab.runs.config.schema import get_arguments, require_known
from cfxlab.runs.storage.source_hash import compute_source_hash
from cfxlab.utils.cache import compute_hash
from cfxlab.utils.secrets import reveal_secrets


def has_target(node: Any) -> bool:
    """Return whether `node` has a `_target_`."""
    return isinstance(node, Mapping) and "_target_" in node


def create_lazy_factory(name: str, node: Any) -> Any:
    """Return a `LazyFactory` that instantiates `node` on demand, keyed by the node's settings and source code.

    A group with several nodes, such as `metric`, gives a mapping of factories. A plain value is returned unchanged.
    """
    if has_target(node):
        return LazyFactory(compute_hash(node, compute_source_hash(node)), partial(instantiate_node, name, node))
    if isinstance(node, Mapping):
        return {key: create_lazy_factory(f"{name}.{key}", value) for key, value in get_arguments(node).items()}
    return node


def instantiate_node(name: str, node: Any, context: Mapping[str, Any] | None = None) -> Any:
    """Instantiate a config node and its nested nodes.

    Hydra only binds the arguments. The call is made here, so that Hydra does not wrap an error that the target raises.

    Args:
        name: The node's dotted key.
        node: The node. One with no `_target_` is returned unchanged.
        context: Further keyword arguments, each passed only to a target whose signature names it.
    """
    if not has_target(node):
        return node
    parameters = get_parameters(import_object(name, node["_target_"]))
    arguments = get_arguments(node)
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
        require_known(arguments, parameters, f"{name}.")
    children = {
        key: instantiate_node(f"{name}.{key}", value, context) for key, value in arguments.items() if has_target(value)
    }
    values = {key: value for key, value in reveal_secrets(arguments).items() if key not in children}
    bound = instantiate(
        {"_target_": node["_target_"], **values},
        _partial_=True,
        _convert_="all",
        _execution_whitelist_=UNSAFE_DISABLE_EXECUTION_CHECKS,  # a config is trusted like the user's own code
    )
    bound = partial(bound.func, *bound.args, **bound.keywords, **children)
    if node.get("_partial_"):
        return bound
    provided_keys = {*arguments, *(context or {})}
    for key, parameter in parameters.items():
        is_optional = parameter.default is not parameter.empty or parameter.kind.name.startswith("VAR_")
        if not (is_optional or key in provided_keys):
            raise UserError(f"{node['_target_']} needs a value for {key}. Add +{name}.{key}=... to the command.")
    return call_with_context(bound, context or {})
