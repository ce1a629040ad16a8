"""Find the last layer of any classifier."""

from contextlib import suppress

import torch
from torch import nn

from cfxlab.errors import UserError, require, summarize_error
from cfxlab.models.adapters.black_box import BlackBoxNetwork, ExportedNetwork
from cfxlab.models.classifier import Classifier
from cfxlab.models.last_layer.base import LastLayer
from cfxlab.models.last_layer.modules import ModuleLastLayer, find_output_layer
from cfxlab.models.last_layer.onnx_graphs import OnnxLastLayer
from cfxlab.models.loading.onnx_files import OnnxNetwork
from cfxlab.utils.devices import use_strict_float32


def find_last_layer(classifier: Classifier) -> LastLayer | None:
    """Return the linear layer that determines the logits of `classifier`, or None if it has none."""
    with suppress(UserError):
        return require_last_layer(classifier)
    return None


@torch.inference_mode(False)
def require_last_layer(classifier: Classifier) -> LastLayer:
    """Return the result of `find_last_layer`, or raise a `UserError` that says why there is none."""
    classifier.adapt()
    message = f"The last layer of {classifier.name} can't be trained"
    try:
        with use_strict_float32():
            layer = _create_last_layer(classifier)
            require(layer.calibrate(), "its logits are not determined by one linear layer")
    except UserError as error:
        raise UserError(f"{message}: {str(error).removesuffix('.')}.") from error
    except RuntimeError as error:  # the candidate's input or output has an unexpected shape
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise UserError(f"{message}: {summarize_error(error).removesuffix('.')}.") from error
    return layer


def _create_last_layer(classifier: Classifier) -> LastLayer:
    network = classifier.network
    if isinstance(network, OnnxNetwork):
        return OnnxLastLayer(classifier, network)
    require(not isinstance(network, BlackBoxNetwork | ExportedNetwork), "its layers are not accessible")
    name = find_output_layer(classifier, allow_convolution=True)
    if name is None:
        raise UserError("its logits are not the direct output of an nn.Linear or a 1×1 nn.Conv2d")
    require(isinstance(network.get_submodule(name).weight, nn.Parameter), "its weight is pruned or parametrized")
    return ModuleLastLayer(classifier, name)
