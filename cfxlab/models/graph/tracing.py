"""Trace a classifier with torch.fx, locate its feature maps, and extract the subgraphs between them."""

import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.optimization import fuse

from cfxlab.models.adapters.black_box import ExportedNetwork
from cfxlab.models.classifier import Classifier
from cfxlab.models.copying import copy_module
from cfxlab.models.fingerprint import create_probe_images
from cfxlab.models.graph.layout import LayoutDetector
from cfxlab.utils.devices import get_module_device


class TracedClassifier:
    """The graph of a classifier, with each node's value on a probe image. It raises for an untraceable model.

    Attributes:
        nodes: The input, followed by the nodes that the logits depend on, in execution order.
        result: The node of the logits.
        layouts: The layout of each node's value, or None if that is not a feature grid.
    """

    def __init__(self, classifier: Classifier) -> None:
        probe = create_probe_images(classifier.preprocess.size, 1).to(classifier.device)
        if any(isinstance(layer, ExportedNetwork) for layer in classifier.modules()):
            recorded = _record_operator_graph(classifier, probe)
            self.root: nn.Module = recorded
            graph = recorded.graph
        else:
            self.root = classifier.strip_metadata()  # tracing stores its constants on the root
            graph = _Tracer(classifier).trace(self.root)
        for node in graph.find_nodes(op="call_method", target="view"):
            node.target = "reshape"  # equivalent, but it also accepts the channels-last memory format
        activation = classifier.adapter.activation if classifier.adapter else None
        if activation == "sigmoid":
            self._remove_sigmoid(graph)
        interpreter = fx.Interpreter(self.root, garbage_collect_values=False, graph=graph)
        with torch.no_grad():
            interpreter.run(probe)
        self.values = interpreter.env
        self.result = graph.output_node().all_input_nodes[0]
        if activation == "softmax":
            self.result = self._find_softmax_input(self.result)
        required_nodes = _find_ancestors([self.result], lambda node: False)
        self.nodes = [node for node in graph.nodes if node in required_nodes or node.op == "placeholder"]
        detect_layout = LayoutDetector(classifier.preprocess.size)
        self.layouts = {node: detect_layout(self.values[node]) for node in self.nodes}

    def find_bottlenecks(self) -> list[fx.Node]:
        """Return the feature maps that lie on every path from the image to the logits, ignoring metadata queries."""
        image_dependents = {self.nodes[0]}
        for node in self.nodes:
            if not _is_metadata_query(node) and not image_dependents.isdisjoint(node.all_input_nodes):
                image_dependents.add(node)
        indices = {node: index for index, node in enumerate(self.nodes) if node in image_dependents}
        bottlenecks = []
        last_use_index = 0
        for node, index in indices.items():
            if last_use_index <= index and self.layouts[node] and node.op.startswith("call"):
                bottlenecks.append(node)
            last_use_index = max([last_use_index, *(indices.get(user, 0) for user in node.users)])
        return bottlenecks

    def find_output_node(self, layer_name: str) -> fx.Node | None:
        """Return the last node inside the network's layer `layer_name`."""

        def is_inside_layer(node: fx.Node) -> bool:
            return any(path == f"network.{layer_name}" for path, _ in node.meta.get("nn_module_stack", {}).values())

        return next(filter(is_inside_layer, reversed(self.nodes)), None)

    def get_layer(self, node: fx.Node) -> nn.Module | None:
        """Return the layer that `node` calls, or None."""
        return self.root.get_submodule(str(node.target)) if node.op == "call_module" else None

    def extract_subgraph(self, start: fx.Node, ends: fx.Node | list[fx.Node]) -> fx.GraphModule:
        """Return a module from the value of `start` to the values of `ends`. It shares the classifier's layers."""
        earlier_nodes = set(self.nodes[: self.nodes.index(start)])

        def is_earlier_query(node: fx.Node) -> bool:
            return _is_metadata_query(node) and node.args[0] in earlier_nodes

        end_nodes = ends if isinstance(ends, list) else [ends]
        required_nodes = _find_ancestors(end_nodes, lambda node: node is start or is_earlier_query(node))
        graph = fx.Graph()
        copies: dict[fx.Node, Any] = {start: graph.placeholder("x")}
        for node in start.graph.nodes:
            if node in required_nodes and node is not start:
                if is_earlier_query(node):
                    copies[node] = self._resolve_metadata_query(node, graph, copies[start])
                else:
                    copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(fx.map_arg(ends, copies.__getitem__))
        return fx.GraphModule(self.root, graph).eval()

    def _resolve_metadata_query(self, query: fx.Node, graph: fx.Graph, input_node: fx.Node) -> Any:
        """Return the size, dtype or device of a tensor that precedes the subgraph. Only its batch size is variable."""
        value = self.values[query]
        source = query.all_input_nodes[0]
        if isinstance(value, torch.device | torch.dtype):
            return graph.call_function(getattr, (input_node, query.args[1]))
        if source.op == "get_attr":
            return tuple(value) if isinstance(value, torch.Size) else value
        input_length = graph.call_method("size", (input_node, 0))
        batch_size = graph.call_function(operator.mul, (input_length, len(self.values[source])))
        if isinstance(value, torch.Size):
            return graph.call_function(tuple, ([batch_size, *value[1:]],))
        return batch_size if query.target == "size" and 0 in (*query.args[1:], *query.kwargs.values()) else value

    def _get_operator_name(self, node: fx.Node) -> str:
        target = type(self.get_layer(node)) if node.op == "call_module" else node.target
        return str(getattr(target, "__name__", target)).partition(".")[0].strip("_").lower()

    def _remove_sigmoid(self, graph: fx.Graph) -> None:
        """Replace the adapter's `sigmoid(x).clamp(...).logit()` with `x`, which stays exact at saturation."""
        for logit in [node for node in graph.nodes if self._get_operator_name(node) == "logit"][-1:]:
            probabilities = logit.all_input_nodes[0].all_input_nodes[0]
            producer = probabilities
            while self._get_operator_name(producer) in ("reshape", "squeeze", "flatten", "getitem"):
                producer = producer.all_input_nodes[0]
            if self._get_operator_name(producer) == "sigmoid":
                logit.replace_all_uses_with(probabilities)
                producer.replace_all_uses_with(producer.all_input_nodes[0])
                graph.erase_node(producer)

    def _find_softmax_input(self, logarithm: fx.Node) -> fx.Node:
        """Return `x` for the adapter's `softmax(x).clamp_min(...).log()`. It is exact, and the scorers support it."""
        clamp = logarithm.all_input_nodes[0]
        softmax = clamp.all_input_nodes[0]
        name = getattr(softmax.target, "__name__", softmax.target)
        is_match = logarithm.target == "log" and (name == "softmax" or type(self.get_layer(softmax)) is nn.Softmax)
        return softmax.all_input_nodes[0] if is_match else logarithm


def optimize_for_inference(module: fx.GraphModule) -> nn.Module:
    """Return a frozen copy with batch norm folded in, in the channels-last format, where convolutions are fastest."""
    # Folding on the CPU yields the same weights, and so the same cache keys, for every device.
    optimized: nn.Module = copy_module(module).cpu()
    call_counts = Counter(node.target for node in module.graph.find_nodes(op="call_module"))
    has_shared_weights = any(
        count > 1 and module.get_submodule(str(name)).state_dict() for name, count in call_counts.items()
    )
    has_hooks = any(layer._forward_hooks or layer._forward_pre_hooks for layer in module.modules())
    if not has_shared_weights and not has_hooks:
        optimized = fuse(optimized, inplace=True, no_trace=True)
    for tensor in [*optimized.parameters(), *optimized.buffers()]:
        if tensor.ndim == 4:
            tensor.data = tensor.data.to(memory_format=torch.channels_last)
    return optimized.eval().requires_grad_(False).to(get_module_device(module))


def _is_metadata_query(node: fx.Node) -> bool:
    """Return whether `node` reads the shape, dtype or device of a tensor."""
    if node.op == "call_method":
        return node.target in ("size", "dim")
    return node.target is getattr and node.args[1] in ("shape", "ndim", "dtype", "device")


def _find_ancestors(ends: list[fx.Node], is_source: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """Return `ends` and their dependencies, without traversing past nodes for which `is_source` is true."""
    ancestors = set()
    pending = list(ends)
    while pending:
        if (node := pending.pop()) not in ancestors:
            ancestors.add(node)
            if not is_source(node):
                pending += node.all_input_nodes
    return ancestors


class _Tracer(fx.Tracer):
    """A tracer whose leaves include linear layers, whose input the fit needs, and what timm marks as untraceable."""

    def __init__(self, classifier: Classifier) -> None:
        leaf_functions: list[Any] = []
        self.leaf_types: tuple[type, ...] = (nn.Linear,)
        if any(type(layer).__module__.startswith("timm") for layer in classifier.modules()):
            from timm.layers import get_notrace_functions, get_notrace_modules

            leaf_functions = get_notrace_functions()
            self.leaf_types = (nn.Linear, *get_notrace_modules())
        super().__init__(autowrap_functions=tuple(leaf_functions))

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        """Return whether `module` becomes a single node."""
        return isinstance(module, self.leaf_types) or super().is_leaf_module(module, name)


def _record_operator_graph(classifier: Classifier, probe: Tensor) -> fx.GraphModule:
    """Record the executed operators as a graph, including those inside exported programs.

    A recording contains its batch size as constants. They are found by comparing recordings at batch sizes 2 and 3.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    with torch.no_grad():
        recorded, comparison = (
            make_fx(lambda images: classifier(images))(probe.repeat(batch_size, 1, 1, 1)) for batch_size in (2, 3)
        )
    graph = recorded.graph
    node_pairs = list(zip(graph.nodes, comparison.graph.nodes, strict=True))
    input_node = node_pairs[0][0]

    def make_batch_size_dynamic(value: Any, comparison_value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(make_batch_size_dynamic(*pair) for pair in zip(value, comparison_value, strict=True))
        if isinstance(value, int) and value != comparison_value:
            return graph.call_function(operator.mul, (graph.call_method("size", (input_node, 0)), value // 2))
        return value

    for node, comparison_node in node_pairs:
        with graph.inserting_before(node):
            node.args = make_batch_size_dynamic(node.args, comparison_node.args)
        if node.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
            node.target = torch.ops.aten.reshape.default
        node.meta.clear()
    return recorded
