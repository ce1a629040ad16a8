"""Run ONNX files with onnxruntime, on the CPU and with only its built-in operators."""

import ast
import hashlib
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from cfxlab.data.images.preprocess import Preprocess
from cfxlab.errors import UserError, require, summarize_error
from cfxlab.models.adapters.black_box import (
    BlackBoxNetwork,
    get_fixed_image_size,
    is_channels_last,
    run_in_fixed_batches,
)
from cfxlab.models.loading.class_names import extract_class_names
from cfxlab.models.loading.loaded_model import GUESSABLE_FIELDS, IMAGENET_RESIZE, LoadedModel
from cfxlab.models.loading.optional_imports import import_extra

FLOAT_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}
INPUT_TYPES = {**FLOAT_TYPES, "tensor(uint8)": np.uint8}
# These operators preserve values up to rounding, so they don't indicate whether an output holds logits.
RESHAPE_OPERATORS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
PASS_THROUGH_OPERATORS = (*RESHAPE_OPERATORS, "Identity", "Cast", "QuantizeLinear", "DequantizeLinear")
LINEAR_OPERATORS = ("Gemm", "QGemm", "MatMul", "Conv", "LogSoftmax")  # their outputs are valid logits
OPERATIONS = {"Softmax": "softmax", "Sigmoid": "sigmoid"} | dict.fromkeys(LINEAR_OPERATORS, "linear")
# The mean and std for each value of `Image.NominalPixelRange`, from ONNX's docs/MetadataProps.md.
PIXEL_RANGES = {"nominalrange_0_255": (0.0, 1 / 255), "normalized_0_1": (0.0, 1.0), "normalized_1_1": (0.5, 0.5)}
FATAL_LOG_SEVERITY = 4
EXTERNAL_DATA_OPTION = "session.model_external_initializers_file_folder_path"
TELEMETRY_VARIABLE = "ORT_DISABLE_TELEMETRY"  # onnxruntime reads it at its startup


class OnnxNetwork(BlackBoxNetwork):
    """An ONNX file as a module from images [n, channels, h, w] to its floating-point outputs by name.

    Attributes:
        batch_size: The only batch size that the file accepts, or None if it accepts any.
        size: The only height and width that it accepts, or None.
        metadata: The file's custom metadata.
        path: The file. Its directory holds any external data.
        edited_model: A serialized model that replaces the file's, or None.
    """

    description = "an ONNX file"

    def __init__(self, path: Path, edited_model: bytes | None = None) -> None:
        super().__init__()
        self.path = path.absolute()
        self.edited_model = edited_model
        graph, self.session = _open_session(path, edited_model)
        inputs = self.session.get_inputs()
        signature = ", ".join(f"{argument.name}: {argument.type} {argument.shape}" for argument in inputs)
        require(
            len(inputs) == 1 and len(inputs[0].shape) in (0, 4) and inputs[0].type in INPUT_TYPES,
            f"{path} must take one batch of images, as floats or bytes, but takes {signature or 'nothing'}.",
        )
        shape = [length if isinstance(length, int) and length > 0 else None for length in inputs[0].shape or [None] * 4]
        self.batch_size = shape[0]
        self.size = get_fixed_image_size(shape[1:])
        self.channels_last = is_channels_last(shape[1:])
        self.input_name = inputs[0].name
        self.input_dtype = INPUT_TYPES[inputs[0].type]
        self.output_names = [output.name for output in self.session.get_outputs() if output.type in FLOAT_TYPES]
        require(self.output_names, f"{path} returns no floating-point tensor, so it has no class scores.")
        self.final_operations = {name: _find_final_operation(graph, name) for name in self.output_names}
        self.metadata = dict(self.session.get_modelmeta().custom_metadata_map)
        # As a buffer, the files' hash enters the fingerprint like the weights of other models.
        content_hash = _compute_content_hash(path, graph, edited_model)
        self.register_buffer("content", torch.tensor(list(content_hash), dtype=torch.uint8))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Return the outputs for any number of `images`, on their device."""
        require(not isinstance(images, fx.Proxy), f"it is {self.description}")
        outputs = run_in_fixed_batches(self._compute_outputs, images.detach().cpu(), self.batch_size)
        return {name: values.to(images.device) for name, values in outputs.items()}

    def read_model(self) -> Any:
        """Return a new `onnx.ModelProto` of the network, without its external data."""
        return _read_model(self.path, self.edited_model)

    def run_session(self, images: Tensor, output_names: Sequence[str]) -> list[Tensor]:
        """Return the named outputs in their own dtypes, for one batch of `images` [n, channels, h, w] on the CPU."""
        images = images.permute(0, 2, 3, 1) if self.channels_last else images
        images = images.round().clamp(0, 255) if self.input_dtype is np.uint8 else images
        inputs = {self.input_name: np.ascontiguousarray(images.float().numpy(), self.input_dtype)}
        try:
            outputs = self.session.run(list(output_names), inputs)
        except Exception as error:  # onnxruntime's errors share no base class
            raise RuntimeError(" ".join(str(error).split())) from error
        return [torch.from_numpy(values) for values in outputs]

    def _compute_outputs(self, images: Tensor) -> dict[str, Tensor]:
        outputs = self.run_session(images, self.output_names)
        return {name: values.float() for name, values in zip(self.output_names, outputs, strict=True)}


def load_onnx(path: Path) -> LoadedModel:
    """Load an ONNX file, with the preprocessing and the class names that it declares."""
    network = OnnxNetwork(path)
    metadata = {key.lower(): value.lower() for key, value in network.metadata.items()}
    is_ultralytics = metadata.get("author") == "ultralytics"
    task = metadata.get("task", "classify") if is_ultralytics else "classify"
    require(task == "classify", f"{path} is an Ultralytics model with task={task}. Export one with task=classify.")
    preprocess = Preprocess(resize=IMAGENET_RESIZE)
    declared: dict[str, Any] = {}
    if size := network.size or (is_ultralytics and parse_literal(network.metadata.get("imgsz"))):
        preprocess = preprocess.with_size(size)
        declared["size"] = preprocess.size
    if is_ultralytics:  # as its `classify_transforms`
        declared |= {"resize": None, "squash": len(set(preprocess.size)) > 1, "mean": 0.0, "std": 1.0}
    pixel_range = "nominalrange_0_255" if network.input_dtype is np.uint8 else metadata.get("image.nominalpixelrange")
    declared |= zip(("mean", "std"), PIXEL_RANGES.get(str(pixel_range), ()), strict=False)
    guessed_fields = GUESSABLE_FIELDS - declared.keys()
    origin = "from the file, or else guessed to be ImageNet's" if guessed_fields else "from the file's metadata"
    names = {"classes": parse_literal(network.metadata.get("names"))}  # as Ultralytics stores them
    classes = extract_class_names(network.metadata) or extract_class_names(names)
    color_mode = "bgr" if metadata.get("image.bitmappixelformat") == "bgr8" else "rgb"
    return LoadedModel(network, replace(preprocess, **declared), origin, guessed_fields, classes, color_mode=color_mode)


def parse_literal(text: str | None) -> Any:
    """Return the value of a Python literal, or None if `text` is not one."""
    try:
        return ast.literal_eval(text or "")
    except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
        return None


def _read_model(path: Path, edited_model: bytes | None) -> Any:
    import onnx

    return onnx.load_model_from_string(edited_model or path.read_bytes())


def _open_session(path: Path, edited_model: bytes | None) -> tuple[Any, Any]:
    """Return the graph of `edited_model` or of the file at `path`, without external data, and a session for it."""
    import_extra("onnx", "onnx", "An ONNX file")
    with ExitStack() as stack:
        if TELEMETRY_VARIABLE not in os.environ:
            os.environ[TELEMETRY_VARIABLE] = "1"
            stack.callback(os.environ.pop, TELEMETRY_VARIABLE)
        runtime = import_extra("onnxruntime", "onnx", "An ONNX file")
        try:
            graph = _read_model(path, edited_model).graph
            options = runtime.SessionOptions()
            options.intra_op_num_threads = torch.get_num_threads()
            options.log_severity_level = FATAL_LOG_SEVERITY
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch shares the cores
            if edited_model:
                options.add_session_config_entry(EXTERNAL_DATA_OPTION, str(path.parent))
            return graph, runtime.InferenceSession(
                edited_model or str(path), options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:
            raise UserError(
                f"Cannot load {path} as an ONNX model: {summarize_error(error)}. It may use only onnxruntime's "
                "built-in operators, and any external data must be in the same directory."
            ) from error


def _find_final_operation(graph: Any, name: str) -> str | None:
    """Return "softmax", "sigmoid" or "linear" if such an operator computes the tensor `name`, and otherwise None."""
    for node in reversed(graph.node):  # nodes are stored in execution order
        if name in node.output:
            operator = node.op_type.removeprefix("QLinear")
            if operator == "Add":  # a bias, or else arithmetic on probabilities
                return "linear" if "linear" in (_find_final_operation(graph, term) for term in node.input) else None
            if operator not in PASS_THROUGH_OPERATORS:
                return OPERATIONS.get(operator)
            name = node.input[0]
    return None


def _compute_content_hash(path: Path, graph: Any, edited_model: bytes | None) -> bytes:
    """Hash the ONNX file at `path`, the external data files that hold its weights, and any `edited_model`."""
    entries = [entry for tensor in graph.initializer for entry in tensor.external_data]
    external_paths = sorted({path.parent / entry.value for entry in entries if entry.key == "location"})
    hasher = hashlib.sha256(edited_model or b"")
    for file_path in filter(Path.is_file, [path, *external_paths]):
        with file_path.open("rb") as file:
            hasher.update(hashlib.file_digest(file, "sha256").digest())
    return hasher.digest()
