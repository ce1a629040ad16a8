"""Save small models in the formats of other libraries."""

import pytest
import torch

CLASS_NAMES = ["tench, Tinca tinca", "goldfish", "shark", "ray"]


def save_transformers_model(directory, class_name="ResNetForImageClassification", **options):
    """Save a tiny ResNet and its image processor to `directory`, and return both."""
    transformers = pytest.importorskip("transformers")
    options = {"id2label": dict(enumerate(CLASS_NAMES))} | options
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], **options)
    model = getattr(transformers, class_name)(config).eval()
    processor = transformers.ConvNextImageProcessor(size=32)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return model, processor


def save_onnx(network, path, example=None, dynamic_batch=True, metadata=None):
    onnx = pytest.importorskip("onnx")
    example = torch.rand(2, 3, 32, 32) if example is None else example
    axes = {"x": {0: "n"}} if dynamic_batch else None
    torch.onnx.export(network, (example,), path, input_names=["x"], dynamic_axes=axes, dynamo=False)
    if metadata:
        model = onnx.load(path)
        onnx.helper.set_model_props(model, metadata)
        onnx.save(model, path)
    return path


def save_lora_adapter(directory, dtype=torch.float32):
    """Save a tiny ResNet to `directory`/base and a trained LoRA adapter to `directory`/adapter. Return its model."""
    peft = pytest.importorskip("peft")
    base, _ = save_transformers_model(directory / "base")
    base = type(base).from_pretrained(directory / "base")
    config = peft.LoraConfig(
        r=2, target_modules=["convolution"], modules_to_save=["classifier"], init_lora_weights=False
    )
    model = peft.get_peft_model(base, config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
    model.save_pretrained(directory / "adapter", save_embedding_layers=False)
    return model
