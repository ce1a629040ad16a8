"""The last layer of an ONNX file: a Gemm, a MatMul or a 1×1 Conv, with its bias."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfxlab.errors import UserError, require
from cfxlab.models.adapters.adapter import Adapter
from cfxlab.models.adapters.black_box import run_in_fixed_batches
from cfxlab.models.classifier import Classifier
from cfxlab.models.fingerprint import create_probe_images
from cfxlab.models.last_layer.base import LastLayer, average_positions
from cfxlab.models.loading.onnx_files import RESHAPE_OPERATORS, OnnxNetwork

LAYER_OPERATORS = ("Gemm", "MatMul", "Conv")
# The operators that may follow the layer. `LastLayer.calibrate` checks their combined effect.
TAIL_OPERATORS = (
    *RESHAPE_OPERATORS,
    *("Identity", "Cast", "Transpose", "Dropout", "Add", "Mul", "Div"),
    *("GlobalAveragePool", "AveragePool", "ReduceMean", "Softmax", "LogSoftmax", "Sigmoid"),
)
QUANTIZED_OPERATORS = ("QuantizeLinear", "DequantizeLinear", "QLinear", "QGemm", "Integer", "NBits", "QuantizeMatMul")
FLOAT16_TOLERANCE = 2e-2  # of the largest logit


class OnnxLastLayer(LastLayer):
    """The last layer of a classifier whose network is an `OnnxNetwork`. A layer without a bias can be given one.

    Raises:
        UserError: If the class scores come from no such layer, or if that is quantized. The message is a clause.
    """

    def __init__(self, classifier: Classifier, network: OnnxNetwork) -> None:
        self.network = network
        self.adapter = classifier.adapter or Adapter()
        model = network.read_model()
        graph = model.graph
        self.node_index, self.bias_position = _find_layer_nodes(
            graph, network.input_name, str(self.adapter.output_path[0])
        )
        node = graph.node[self.node_index]
        attributes = {attribute.name: attribute for attribute in node.attribute}
        self.is_convolution = node.op_type == "Conv"
        self.is_transposed = not self.is_convolution and not ("transB" in attributes and attributes["transB"].i)
        self.feature_name = node.input[0]

        # The runtime evaluates the weights, which may be external, or computed from constants by a Cast or Transpose.
        names = [self.feature_name, node.input[1]]
        if self.bias_position:
            names.append(graph.node[self.bias_position[0]].input[self.bias_position[1]])
        for name in sorted(set(names) - {output.name for output in graph.output}):
            graph.output.add().name = name
        self.feature_network = OnnxNetwork(network.path, model.SerializeToString())
        probe = create_probe_images(classifier.preprocess.size, network.batch_size or 1).to(classifier.device)
        inputs = self.adapter.prepare_inputs(probe, classifier.normalize).cpu()
        stored_weight, *stored_bias = self.feature_network.run_session(inputs, names[1:])

        require(stored_weight.is_floating_point(), "its last layer is quantized")
        require(
            stored_weight.ndim >= 2 and stored_weight.shape[2:].numel() == 1,
            "its last layer is no matrix product or 1×1 convolution",
        )
        self.stored_shape = stored_weight.shape
        self.dtype = stored_weight.dtype
        weight = stored_weight.flatten(1).float()
        weight = weight.T if self.is_transposed else weight
        weight = weight * attributes["alpha"].f if "alpha" in attributes else weight
        bias = None
        self.bias_shape: tuple[int, ...] = (len(weight),)
        if stored_bias:
            require(stored_bias[0].numel() in (1, len(weight)), "the bias of its last layer is no vector")
            bias = stored_bias[0].flatten().float().expand(len(weight))
            if self.bias_position == (self.node_index, 2):
                bias = bias * attributes["beta"].f if "beta" in attributes else bias
            elif stored_bias[0].numel() == len(weight) > 1:
                self.bias_shape = tuple(stored_bias[0].shape)
            elif self.is_convolution:
                self.bias_shape = (len(weight), 1, 1)
        if self.dtype == torch.float16:
            self.tolerance = FLOAT16_TOLERANCE
        super().__init__(classifier, weight, bias, has_bias=True, is_trainable=True)

    @torch.no_grad()
    def compute_features(self, images: Tensor) -> Tensor:  # noqa: D102
        def compute_batch(batch: Tensor) -> Tensor:
            (values,) = self.feature_network.run_session(batch, [self.feature_name])
            return average_positions(values, len(batch), 1 if self.is_convolution else -1)

        inputs = self.adapter.prepare_inputs(images, self.classifier.normalize).cpu()
        return run_in_fixed_batches(compute_batch, inputs, self.network.batch_size).to(images.device)

    def with_weights(self, weight: Tensor, bias: Tensor) -> Classifier:  # noqa: D102
        from onnx import helper

        model = self.network.read_model()
        graph = model.graph
        nodes = list(graph.node)
        node = nodes[self.node_index]
        for attribute in node.attribute:
            if attribute.name in ("alpha", "beta"):
                attribute.f = 1.0
        if self.bias_position:
            bias_node = nodes[self.bias_position[0]]
            bias_index = self.bias_position[1]
        elif node.op_type == "MatMul":
            product_name = _create_unique_name(graph, "product")
            graph.node.insert(self.node_index + 1, helper.make_node("Add", [product_name, ""], list(node.output)))
            node.output[0] = product_name
            bias_node = graph.node[self.node_index + 1]
            bias_index = 1
        else:
            node.input.extend([""] * (3 - len(node.input)))
            bias_node = node
            bias_index = 2
        weight = (weight.T if self.is_transposed else weight).reshape(self.stored_shape)
        _set_constant_input(graph, node, 1, self._convert_to_array(weight))
        _set_constant_input(graph, bias_node, bias_index, self._convert_to_array(bias.reshape(self.bias_shape)))
        result = self.classifier.with_spec()
        result.normalize = copy.deepcopy(result.normalize)
        result.network = OnnxNetwork(self.network.path, model.SerializeToString()).to(result.device).eval()
        return result

    def _convert_to_array(self, values: Tensor) -> np.ndarray:
        converted = values.detach().to("cpu", self.dtype)
        require(converted.isfinite().all(), f"The new last layer has values that are not finite in {self.dtype}.")
        return converted.contiguous().numpy()


def _find_layer_nodes(graph: Any, input_name: str, output_name: str) -> tuple[int, tuple[int, int] | None]:
    """Search backward from `output_name` for the last layer.

    Returns:
        The index of its node; and the node index and input index of its bias, or None if it has no bias.
    """
    image_dependent_names = {input_name}
    for node in graph.node:  # nodes are stored in execution order
        if not image_dependent_names.isdisjoint(node.input) or any(entry.HasField("g") for entry in node.attribute):
            image_dependent_names.update(filter(None, node.output))
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output}

    def get_operator(name: str) -> str:
        operator = graph.node[producers[name]].op_type if name in producers else ""
        require(not any(part in operator for part in QUANTIZED_OPERATORS), "its last layer is quantized")
        return operator

    name = output_name
    bias_position = None
    while (operator := get_operator(name)) in TAIL_OPERATORS:
        node = graph.node[producers[name]]
        index = int(operator in ("Add", "Mul") and node.input[0] not in image_dependent_names)
        if operator == "Add":
            require(node.input[1 - index] not in image_dependent_names, "its scores are the sum of two branches")
            bias_position = producers[name], 1 - index
        name = node.input[index]
    if operator not in LAYER_OPERATORS:
        raise UserError(f"its scores come from {operator or 'the input'}, not from Gemm, MatMul or a 1×1 Conv")
    node = graph.node[producers[name]]
    get_operator(node.input[1])  # rejects a dequantized weight
    require(image_dependent_names.isdisjoint(node.input[1:]), "the weights of its last layer depend on the image")
    return producers[name], (producers[name], 2) if any(node.input[2:]) else bias_position


def _set_constant_input(graph: Any, node: Any, index: int, values: np.ndarray) -> None:
    """Make `values` the input `index` of `node`. An initializer keeps its name, unless another node also reads it."""
    from onnx import helper, numpy_helper

    name = node.input[index]
    initializer = next((tensor for tensor in graph.initializer if tensor.name == name), None)
    reader_count = sum(list(other.input).count(name) for other in graph.node)
    if initializer is not None and reader_count == 1 and tuple(initializer.dims) == values.shape:
        initializer.CopyFrom(numpy_helper.from_array(values, name))
        return
    # Unlike an initializer, a Constant node needs no entry among the graph's inputs in IR versions before 4.
    node.input[index] = _create_unique_name(graph, f"input_{index}")
    graph.node.insert(0, helper.make_node("Constant", [], [node.input[index]], value=numpy_helper.from_array(values)))


def _create_unique_name(graph: Any, stem: str) -> str:
    names = {name for node in graph.node for name in (*node.input, *node.output)}
    names |= {tensor.name for tensor in graph.initializer}
    name = f"last_layer_{stem}"
    while name in names:
        name += "_"
    return name
