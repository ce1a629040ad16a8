"""Select the parameters that training may change, and restore the flags and dtypes that a user's module had."""

import copy
from dataclasses import replace

import torch
from torch import nn

from cfxlab.errors import require
from cfxlab.models.adapters.black_box import BlackBoxNetwork, ExportedNetwork
from cfxlab.models.classifier import Classifier
from cfxlab.models.copying import copy_module
from cfxlab.models.loading.hub import PEFT_PREFIX, get_adapter_addresses, get_base_key, load_unmerged_adapter
from cfxlab.models.origin import get_named_tensors


def get_trainable_parameters(classifier: Classifier) -> dict[str, nn.Parameter]:
    """Return the parameters of `classifier.network` that training may change, by name.

    The current `requires_grad` flags are ignored, because loading clears them. A module that was partly frozen when
    it was loaded keeps that partition, and one that was wholly frozen is wholly trainable. Inside a PEFT model, only
    the parameters that its adapters save are trainable. A black box or an exported program has none.
    """
    network = classifier.network
    origin = classifier.spec.origin
    if isinstance(network, BlackBoxNetwork | ExportedNetwork):
        return {}
    parameters = {name: value for name, value in network.named_parameters() if value.is_floating_point()}
    is_partitioned = origin.trainable_names or origin.is_adapter_merged
    names = set(origin.trainable_names or ()) if is_partitioned else set(parameters)
    for module_name, module in reversed([*network.named_modules()]):  # an outer PEFT model takes precedence
        if addresses := get_adapter_addresses(module):
            members = dict(module.named_parameters(prefix=module_name))
            names -= members.keys()
            names |= {name for name, value in members.items() if value.data_ptr() in addresses}
    return {
        name: value
        for name, value in parameters.items()
        if name in names or name.rpartition(".")[0] == origin.fitted_layer
    }


@torch.inference_mode(False)
def create_trainable_copy(classifier: Classifier) -> Classifier:
    """Return an unprepared copy in which exactly the `get_trainable_parameters` require gradients.

    A PEFT adapter that loading merged into its base model is separate again in the copy.
    """
    result = copy.deepcopy(unmerge_adapter(classifier).with_spec()).requires_grad_(False)
    for parameter in get_trainable_parameters(result).values():
        parameter.requires_grad_()
    return result


@torch.inference_mode(False)
@torch.no_grad()
def unmerge_adapter(classifier: Classifier) -> Classifier:
    """Return a classifier with a `PeftModel` if loading merged an adapter into this one. Return others unchanged.

    The layers that the adapter stores in full, such as the last one, keep their current weights.
    """
    spec = classifier.spec
    if not spec.origin.is_adapter_merged or not spec.origin.repository:
        return classifier
    network, origin = load_unmerged_adapter(spec.origin.repository)
    network.float().to(classifier.device).requires_grad_(False)
    trained_parameters = get_trainable_parameters(classifier)
    for name, parameter in network.named_parameters():
        if (trained := trained_parameters.get(get_base_key(name))) is not None:
            require(trained.shape == parameter.shape, f"The PEFT adapter of {spec.name} changed after loading.")
            parameter.copy_(trained)
    spec = replace(spec, origin=origin, cut=spec.cut and PEFT_PREFIX + spec.cut)
    return Classifier(network, spec, classifier.adapter).to(classifier.device)


@torch.inference_mode(False)
def restore_network(classifier: Classifier) -> nn.Module:
    """Return a copy of the network with the dtypes and `requires_grad` flags that it had before it was loaded.

    The copy is on the CPU and in eval mode, and its tensors are contiguous.
    """
    classifier = unmerge_adapter(classifier)
    origin = classifier.spec.origin
    network = copy_module(classifier.network).cpu().eval()
    network.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    for name, tensor in get_named_tensors(network).items():
        tensor.data = tensor.data.to(origin.get_network_dtype(name, tensor))
    for name, parameter in network.named_parameters():
        is_fitted = bool(origin.trainable_names) and name.rpartition(".")[0] == origin.fitted_layer
        was_trainable = origin.trainable_names is None or name in origin.trainable_names
        parameter.requires_grad_(parameter.is_floating_point() and (was_trainable or is_fitted))
    return network
