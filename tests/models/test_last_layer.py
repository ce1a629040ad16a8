"""Access to the last layer of modules and ONNX files."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import cfxlab
from cfxlab.models.last_layer.search import find_last_layer, require_last_layer

PREPROCESS = {"size": 8, "resize": 8, "mean": 0.0, "std": 1.0}
IMAGES = torch.rand(5, 3, 8, 8, generator=torch.Generator().manual_seed(1))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, values):
        return self.function(values)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, 3)
        self.second = nn.Linear(6, 3)

    def forward(self, features):
        return self.first(features) + self.second(features**2)


def create_network(*head):
    return nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), *head)


def save_graph(path, kind, dtype=np.float32, batch_size="n", activation=None):
    """Write an ONNX classifier of 3 classes on the mean color, whose last layer has the layout `kind`."""
    onnx = pytest.importorskip("onnx")
    make_node = onnx.helper.make_node
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(3, 3))
    constants = {"w": matrix, "b": rng.normal(size=3), "wc": matrix[..., None, None], "t": np.array(2.5)}
    constants["bc"] = rng.normal(size=(1, 3, 1, 1))
    pool = [make_node("GlobalAveragePool", ["x"], ["p"]), make_node("Flatten", ["p"], ["f"])]
    nodes = {
        "gemm": [*pool, make_node("Gemm", ["f", "w", "b"], ["z"], transB=1)],
        "scaled_gemm": [*pool, make_node("Gemm", ["f", "w", "b"], ["z"], alpha=2.0, beta=0.5)],
        "gemm_without_bias": [*pool, make_node("Gemm", ["f", "w"], ["z"])],
        "matmul": [*pool, make_node("MatMul", ["f", "w"], ["m"]), make_node("Add", ["b", "m"], ["z"])],
        "matmul_without_bias": [*pool, make_node("Transpose", ["w"], ["u"]), make_node("MatMul", ["f", "u"], ["z"])],
        "shared_weight": [*pool, make_node("MatMul", ["f", "w"], ["g"]), make_node("Gemm", ["g", "w", "b"], ["z"])],
        "temperature": [*pool, make_node("Gemm", ["f", "w", "b"], ["m"]), make_node("Div", ["m", "t"], ["z"])],
        "conv": [pool[0], make_node("Conv", ["p", "wc", "b"], ["m"]), make_node("Flatten", ["m"], ["z"])],
        "pooled_conv": [
            make_node("Conv", ["x", "wc"], ["c"]),
            make_node("Add", ["c", "bc"], ["a"]),
            make_node("GlobalAveragePool", ["a"], ["m"]),
            make_node("Flatten", ["m"], ["z"]),
        ],
        "relu": [*pool, make_node("Gemm", ["f", "w", "b"], ["m"]), make_node("Relu", ["m"], ["z"])],
    }[kind]
    nodes.append(make_node(activation or "Identity", ["z"], ["scores"]))
    element_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    used_names = {name for node in nodes for name in node.input}
    graph = onnx.helper.make_graph(
        nodes,
        "classifier",
        [onnx.helper.make_tensor_value_info("x", element_type, [batch_size, 3, 8, 8])],
        [onnx.helper.make_tensor_value_info("scores", element_type, [batch_size, 3])],
        [onnx.numpy_helper.from_array(constants[name].astype(dtype), name) for name in constants.keys() & used_names],
    )
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=9), path)
    return path


def assert_layer_determines_logits(classifier, tolerance=1e-4):
    expected = classifier(IMAGES)
    layer = require_last_layer(classifier)
    features = layer.compute_features(IMAGES)
    torch.testing.assert_close(
        layer.compute_logits(features, layer.weight, layer.bias), expected, atol=tolerance, rtol=0
    )
    weight = (layer.weight + torch.randn_like(layer.weight) / 2).requires_grad_()
    bias = (layer.bias + torch.randn_like(layer.bias) / 2).requires_grad_()
    logits = layer.compute_logits(features, weight, bias)
    torch.testing.assert_close(layer.with_weights(weight, bias)(IMAGES), logits, atol=tolerance, rtol=0)
    assert torch.autograd.grad(logits[:, -1].sum(), [weight, bias])[0].any()
    assert torch.equal(classifier(IMAGES), expected)


@pytest.mark.parametrize(
    "create",
    [
        lambda: create_network(nn.Linear(6, 3)),
        lambda: create_network(nn.Linear(6, 3, bias=False)),
        lambda: create_network(nn.Linear(6, 1)),
        lambda: create_network(nn.Linear(6, 1), nn.Sigmoid()),
        lambda: create_network(nn.Linear(6, 3), nn.Softmax(1)),
        lambda: create_network(nn.Linear(6, 3), Apply(lambda logits: logits / 0.3), nn.LogSoftmax(1)),
        lambda: create_network(nn.Linear(6, 3), Apply(lambda logits: {"logits": logits})),
        lambda: nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.Conv2d(6, 3, 1), nn.AdaptiveAvgPool2d(1)),
    ],
)
def test_find_last_layer_module_reproduces_logits(create):
    torch.manual_seed(0)
    assert_layer_determines_logits(cfxlab.load_classifier(create(), preprocess=PREPROCESS))


def test_find_last_layer_selected_label_has_all_outputs():
    network = create_network(nn.Linear(6, 3), nn.Sigmoid())
    classifier = cfxlab.load_classifier(network, preprocess=PREPROCESS, classes=["a", "b", "c"], label="b")
    assert_layer_determines_logits(classifier)
    assert find_last_layer(classifier).weight.shape == (3, 6)


@pytest.mark.parametrize(
    "create",
    [
        lambda: create_network(TwoHeads()),
        lambda: create_network(nn.Linear(6, 3), Apply(lambda logits: logits.clamp(-0.8, 0.8))),
        lambda: create_network(prune.l1_unstructured(nn.Linear(6, 3), "weight", 0.5)),
        lambda: lambda images: images.mean((2, 3)) * 9,
    ],
)
def test_find_last_layer_without_linear_output_returns_none(create):
    torch.manual_seed(0)
    assert find_last_layer(cfxlab.load_classifier(create(), preprocess=PREPROCESS, probabilities=False)) is None


def test_find_last_layer_frozen_head_is_not_trainable():
    network = create_network(nn.Linear(6, 3))
    assert find_last_layer(cfxlab.load_classifier(network, preprocess=PREPROCESS)).is_trainable
    network[-1].requires_grad_(False)
    assert not find_last_layer(cfxlab.load_classifier(network, preprocess=PREPROCESS)).is_trainable


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gemm", {}),
        ("gemm", {"activation": "Softmax", "batch_size": 2}),
        ("gemm", {"activation": "Sigmoid"}),
        ("gemm", {"dtype": np.float16}),
        ("scaled_gemm", {}),
        ("gemm_without_bias", {}),
        ("matmul", {"batch_size": 1}),
        ("matmul_without_bias", {}),
        ("shared_weight", {}),
        ("temperature", {}),
        ("conv", {}),
        ("pooled_conv", {}),
    ],
)
def test_find_last_layer_onnx_reproduces_logits(tmp_path, kind, options):
    torch.manual_seed(0)
    classifier = cfxlab.load_classifier(save_graph(tmp_path / "a.onnx", kind, **options), preprocess=PREPROCESS)
    assert_layer_determines_logits(classifier, 1e-2 if "dtype" in options else 1e-4)


def test_require_last_layer_onnx_with_final_relu_names_operator(tmp_path):
    path = save_graph(tmp_path / "a.onnx", "relu")
    with pytest.raises(cfxlab.UserError, match="come from Relu"):
        require_last_layer(cfxlab.load_classifier(path, preprocess=PREPROCESS, probabilities=False))


def test_require_last_layer_quantized_onnx_raises(tmp_path):
    path = save_graph(tmp_path / "a.onnx", "matmul")
    pytest.importorskip("onnxruntime.quantization").quantize_dynamic(path, tmp_path / "int8.onnx")
    with pytest.raises(cfxlab.UserError, match=r"int8\.onnx can't be trained: its last layer is quantized\.$"):
        require_last_layer(cfxlab.load_classifier(tmp_path / "int8.onnx", preprocess=PREPROCESS, probabilities=False))
