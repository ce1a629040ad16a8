"""Explain one image with the smallest model of every family in timm and torchvision, with random weights."""

import tempfile
import traceback
from collections import Counter
from dataclasses import replace
from pathlib import Path

import hydra
import numpy as np
import timm
import torch
import torchvision
from omegaconf import OmegaConf
from PIL import Image, ImageDraw
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

import cfxlab
from cfxlab.core.runtime import ObjectCache
from cfxlab.data.images.preprocess import Preprocess
from cfxlab.runs.config.catalog import CONFIG_DIR
from cfxlab.runs.config.run_config import RunConfig
from cfxlab.runs.config.schema import register_schemas

METHODS = {
    "transplants": ["method=transplant", "solver.tries=2", "solver.margin=0", "solver.shrink=false"],  # a short search
    "cell swaps": ["method=cells", "solver=screened", "solver.max_edits=16"],
}
STATUSES = ("flipped", "failed", "skipped", "refused", "traceback")
INPUT_SIDES = (64, 56, 96, 128, 224, 256, 384, 448, 512, 1024)  # the first that a model accepts is used
MAX_SMALL_INPUT_SIDE = 128
SMALL_NAME_HINTS = ("test", "atto", "femto", "pico", "nano", "xxs", "tiny", "xs", "small", "18", "0")
PIXEL_MEAN = 0.5
PIXEL_STD = 0.25


def list_families():
    """Return the names of the models in each module of the two libraries."""
    families = {f"timm.{module}": timm.list_models(module=module) for module in timm.list_modules()}
    for name in torchvision.models.list_models(torchvision.models):
        module = torchvision.models.get_model_builder(name).__module__.rpartition(".")[2]
        families.setdefault(f"torchvision.{module}", []).append(f"torchvision/{name}")
    return dict(sorted(families.items()))


def build_network(name, side=None):
    """Build the model `name` with two classes, for inputs of `side` pixels if its input size is fixed."""
    library, _, model_name = name.rpartition("/")
    if library:
        options = {"image_size": side} if side and model_name.startswith("vit") else {}
        if model_name in ("googlenet", "inception_v3"):
            options |= {"init_weights": False, "aux_logits": False}
        return torchvision.models.get_model(model_name, num_classes=2, **options)
    has_fixed_size = side and getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False)
    return timm.create_model(name, num_classes=2, **({"img_size": side} if has_fixed_size else {}))


def find_smallest_model(names):
    """Return the name of the model with the fewest parameters, among those that accept small inputs if any does.

    Each is built on the meta device, and only until it exceeds the smallest so far.
    """
    smallest_name = None
    min_count = float("inf")
    parameter_count = 0

    def count_parameter(module, name, parameter):
        nonlocal parameter_count
        parameter_count += parameter.numel()
        if parameter_count >= min_count:
            raise OverflowError

    names = [name for name in names if not _needs_large_input(name)] or names
    for name in sorted(names, key=lambda name: [hint not in name for hint in SMALL_NAME_HINTS]):
        parameter_count = 0
        try:
            with register_module_parameter_registration_hook(count_parameter), torch.device("meta"):
                network = build_network(name)
        except OverflowError:
            continue
        except NotImplementedError, RuntimeError:  # its constructor reads a tensor's values
            network = build_network(name)
            parameter_count = sum(parameter.numel() for parameter in network.parameters())
        if parameter_count < min_count and _get_head_keys(network):  # timm also lists encoders, which have no head
            smallest_name = name
            min_count = parameter_count
    return smallest_name


def _get_head_keys(network):
    """Return the names of the weights that produce the two logits. A distilled transformer has two."""
    keys = [key for key, weight in network.named_parameters() if key.endswith("weight") and weight.shape[:1] == (2,)]
    return keys[-2:]


def _needs_large_input(name):
    config = None if "/" in name else timm.models.get_pretrained_cfg(name)
    return config is not None and max(config.min_input_size or [0]) > MAX_SMALL_INPUT_SIDE


def write_images(directory):
    """Write two classes of four images: an orange disc or a blue square on a noisy background."""
    rng = np.random.default_rng(0)
    for class_name, shape, color in (("disc", "ellipse", "orange"), ("square", "rectangle", "blue")):
        (directory / class_name).mkdir(parents=True)
        for index in range(4):
            image = Image.fromarray(rng.integers(100, 140, (6, 6, 3), np.uint8)).resize((96, 96))
            left, top = rng.integers(16, 32, 2).tolist()
            getattr(ImageDraw.Draw(image), shape)((left, top, left + 48, top + 48), color)
            image.save(directory / class_name / f"{index}.png")
    return directory


@torch.no_grad()
def create_random_classifier(name, dataset):
    """Build the model `name` with random weights, calibrated to predict each class for some images of `dataset`.

    As initialized, most networks predict one class for every image, which leaves nothing to explain.
    """
    torch.manual_seed(0)
    # CoaT is cut early, so at 64 pixels its search alone would take minutes.
    for side in (32, *INPUT_SIDES) if name.startswith("coat_") else INPUT_SIDES:
        preprocess = {"size": side, "resize": side, "interpolation": "bilinear", "mean": PIXEL_MEAN, "std": PIXEL_STD}
        images = (Preprocess(side).load_batch(dataset, dataset.samples) / 255 - PIXEL_MEAN).contiguous() / PIXEL_STD
        try:
            network = build_network(name, side).eval()
            network(images[:1])
            break
        except Exception:
            if side == INPUT_SIDES[-1]:
                raise
    weights = dict(network.named_parameters())
    for key, weight in weights.items():
        if not key.endswith("bias") and weight.abs().max() < 1e-3:  # layer scales and heads that start at zero
            weight.normal_(0, 0.2)
        elif "squeezenet" in name and weight.shape == (2,):  # a ReLU follows this bias, and must not clip the logits
            weight.fill_(100)
    batch_norms = [layer for layer in network.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
    for layer in batch_norms:
        layer.train().momentum = 1.0
    if batch_norms:
        network(images)
    logits = network.eval()(images)
    margin_std = (logits[:, 1] - logits[:, 0]).std().clamp_min(1e-12)
    for key in _get_head_keys(network):
        weights[key] /= margin_std
    logits = network(images)
    median_margin = (logits[:, 1] - logits[:, 0]).quantile(0.5)
    for key in _get_head_keys(network):
        layer = network.get_submodule(key.removesuffix(".weight"))
        layer.bias = nn.Parameter(torch.zeros(2)) if layer.bias is None else layer.bias
        layer.bias += torch.stack([median_margin, -median_margin]) / 2
    return cfxlab.load_classifier(network, classes=["a", "b"], preprocess=preprocess)


def create_run_configs(directory, device="cpu"):
    """Return each method's run config and runtime for a small run on images that are written to `directory`."""
    register_schemas()
    common = ["+experiment=folder", f"dataset.root='{write_images(directory / 'images')}'", f"device={device}"]
    common += [f"cache_dir='{directory / 'cache'}'", "distractors=2", "aux=none", "logger=none"]
    with hydra.initialize_config_dir(str(CONFIG_DIR)):
        configs = {method: hydra.compose("config", [*common, *overrides]) for method, overrides in METHODS.items()}
    run_configs = {
        method: RunConfig.from_config(OmegaConf.to_container(config, resolve=True))
        for method, config in configs.items()
    }
    return {method: (config, config.create_runtime(ObjectCache())) for method, config in run_configs.items()}


def explain_query(run_config, runtime, classifier):
    """Explain the first sample, and return one of `STATUSES` with its reason."""
    try:
        method = run_config.method_class.create(replace(run_config.settings, model=classifier), runtime)
        query = runtime.dataset.samples[0]
        (result,) = method.predict_step([query])
        if result.record.measures is not None:
            method.card(result.record, query, result.files.__getitem__)
        return result.record.status.value, result.record.reason
    except cfxlab.UserError as error:
        return "refused", str(error)
    except Exception:
        return "traceback", traceback.format_exc()


def explain_with_model(name, run_configs):
    """Return the input side of the model `name`, and the status and reason of each method in `run_configs`."""
    _, runtime = next(iter(run_configs.values()))
    classifier = create_random_classifier(name, runtime.dataset)
    results = {method: explain_query(*arguments, classifier) for method, arguments in run_configs.items()}
    return classifier.preprocess.size[0], results


def run_families(options):
    status_counts = {method: Counter() for method in METHODS}
    with tempfile.TemporaryDirectory() as directory:
        run_configs = create_run_configs(Path(directory), options.device)
        for family, names in list_families().items():
            name = find_smallest_model(names)
            side, results = explain_with_model(name, run_configs)
            summary = ", ".join(f"{method} {status}" for method, (status, _) in results.items())
            yield f"{family}: {name} at {side} px: {summary}"
            for method, (status, reason) in results.items():
                status_counts[method][status] += 1
                if status != "flipped":
                    yield f"    {method}: {reason}"
    for method, counts in status_counts.items():
        summary = ", ".join(f"{counts[status]} {status}" for status in STATUSES)
        yield f"{method}, {counts.total()} families: {summary}"
