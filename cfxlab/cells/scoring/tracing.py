"""Trace a head into a torch.fx graph of its layers and functions, for feature maps of one shape.

torch.fx runs `forward` on proxies, and so fails at any `if` that depends on the input. Some common heads, such as
timm's VGG, branch on a map's size. The size is known here, so such a condition is evaluated and the trace restarted.
A condition on a map's values cannot be evaluated once for all maps, and raises.
"""

import weakref
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn


def get_layer_type(layer: nn.Module) -> type | None:
    """Return the class of `layer`, or None if a hook or a replaced `forward` may have changed its behavior."""
    is_modified = layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
    return None if is_modified else type(layer)


class HeadInterpreter(fx.Interpreter):
    """An interpreter of a head's graph.

    It references the head's layers weakly. A layer's hooks may reference the head, and an interpreter that is cached
    for the head's lifetime must not keep it alive.

    Args:
        head: The module to trace.
        example: A feature map [d, h, w].

    Attributes:
        shapes: For each node that returns a tensor, its shape without the batch dimension.
    """

    def __init__(self, head: nn.Module, example: Tensor) -> None:
        root = nn.Sequential(head)  # fx ignores the root's hooks and stores constants on it, so the head is wrapped
        graph = _trace_graph(root, example)
        _remove_identities(graph, root)
        super().__init__(nn.Module(), graph=graph)
        self.extra_traceback = False

        self._layers: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()
        self._tensors: dict[str, Any] = {}
        for name in (node.target for node in graph.nodes if node.op in ("call_module", "get_attr")):
            value = attrgetter(name)(root)
            (self._layers if isinstance(value, nn.Module) else self._tensors)[name] = value

        probe = fx.Interpreter(root, garbage_collect_values=False, graph=graph)
        probe.run(torch.stack([example, example]).contiguous())
        self.shapes = {node: tuple(value.shape[1:]) for node, value in probe.env.items() if isinstance(value, Tensor)}

    def fetch_attr(self, target: str) -> Any:
        """Return the layer or the tensor named `target`."""
        return self._tensors[target] if target in self._tensors else self._layers[target]


def _trace_graph(root: nn.Module, example: Tensor) -> fx.Graph:
    """Trace `root`. Layers cannot run during a trace, so each unresolved branch restarts it."""
    branch_values: list[bool] = []
    while True:
        tracer = _BranchFollowingTracer(branch_values)
        try:
            return tracer.trace(root)
        except _UnresolvedBranchError as error:
            tracer.graph.output(error.args[0])  # the partial graph now computes the branch's condition
            branch_values.append(_evaluate_condition(fx.GraphModule(root, tracer.graph), example))


class _UnresolvedBranchError(Exception):
    """Raised with the node of a condition that has not been evaluated yet."""


class _BranchFollowingTracer(fx.Tracer):
    """A tracer that resolves conditions with `branch_values`, in order."""

    def __init__(self, branch_values: list[bool]) -> None:
        super().__init__()
        self.branch_values = iter(branch_values)

    def to_bool(self, obj: fx.Proxy) -> bool:
        """Return the next branch value. fx calls this for each `if` on a traced value."""
        if (value := next(self.branch_values, None)) is None:
            raise _UnresolvedBranchError(obj.node)
        return value


def _evaluate_condition(condition: fx.GraphModule, example: Tensor) -> bool:
    """Evaluate `condition` on meta tensors. They have sizes but no values, so a data-dependent condition raises."""
    named_tensors = chain(condition.named_parameters(), condition.named_buffers())
    tensors = {name: tensor.to("meta") for name, tensor in named_tensors}
    return bool(torch.func.functional_call(condition, tensors, example.new_empty(2, *example.shape, device="meta")))


def _remove_identities(graph: fx.Graph, root: nn.Module) -> None:
    """Remove the layers that are no-ops in evaluation mode, since they would prevent fusing their neighbors."""
    for node in graph.find_nodes(op="call_module"):
        if get_layer_type(root.get_submodule(str(node.target))) in (nn.Identity, nn.Dropout) and len(node.args) == 1:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
