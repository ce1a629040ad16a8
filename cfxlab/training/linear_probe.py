"""Replace the last layer of a network, and fit it to a dataset on frozen features."""

import copy
import math
from collections.abc import Sequence
from itertools import batched
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from cfxlab.data.base import Dataset, Sample
from cfxlab.data.images.preprocess import to_float_tensor
from cfxlab.errors import UserError, require
from cfxlab.inference.feature_maps import FeatureMaps
from cfxlab.inference.store import Store
from cfxlab.models.adapters.black_box import BlackBoxNetwork, ExportedNetwork
from cfxlab.models.classifier import Classifier
from cfxlab.models.graph.cut import Cut
from cfxlab.models.graph.kernels import use_fast_kernels
from cfxlab.models.last_layer.modules import find_output_layer
from cfxlab.training.logistic import fit_on_subsample
from cfxlab.training.samples import get_labeled_samples, require_two_classes
from cfxlab.utils.batching import get_batch_policy
from cfxlab.utils.cache import Cache, compute_hash
from cfxlab.utils.console import log_message, track_progress
from cfxlab.utils.devices import use_strict_float32

TRAINED_MODEL_HINT = "Use a model that is trained on these classes, with model.fit=false."


def get_training_samples(dataset: Dataset) -> list[Sample]:
    """Return the labeled training samples. Raise a `UserError` if they are multi-label or cover under two classes."""
    require(
        not dataset.multi_label,
        "Fitting the last layer needs one class per image, but the dataset is multi-label. Use a model that is "
        "trained on its labels, with model.fit=false.",
    )
    samples = get_labeled_samples(dataset, "train")
    require_two_classes(samples, "Fitting the last layer")
    return samples


def _find_linear_layer(classifier: Classifier) -> nn.Linear:
    """Return the linear layer that outputs the logits, up to a temperature. Raise a `UserError` if there is none."""
    if (name := find_output_layer(classifier)) is not None:
        return cast(nn.Linear, classifier.network.get_submodule(name))
    is_black_box = any(isinstance(layer, ExportedNetwork | BlackBoxNetwork) for layer in classifier.modules())
    cause = "its layers are not accessible" if is_black_box else "its logits are not the direct output of one"
    raise UserError(
        f"Only a last nn.Linear can be fitted, and {classifier.name} has none: {cause}. {TRAINED_MODEL_HINT}"
    )


def replace_last_layer(classifier: Classifier, class_names: Sequence[str]) -> Classifier:
    """Return a deep copy whose last layer has one output per class, with fixed random weights until it is fitted."""
    class_count = len(class_names)
    classifier = copy.deepcopy(classifier.without_label())
    old_layer = _find_linear_layer(classifier)
    feature_count = old_layer.in_features
    new_layer = nn.utils.skip_init(nn.Linear, feature_count, class_count).requires_grad_(False).eval()
    weight = np.random.RandomState(0).randn(class_count, feature_count) / feature_count**0.5
    new_layer.weight.copy_(torch.from_numpy(weight.astype(np.float32)))
    new_layer.bias.zero_()
    for name, layer in list(classifier.named_modules(remove_duplicate=False)):
        if layer is old_layer:
            classifier.set_submodule(name, new_layer.to(classifier.device))
    layer_name = next((name for name, layer in classifier.network.named_modules() if layer is new_layer), None)
    origin = classifier.spec.origin.with_fitted_layer(layer_name)
    # The new classes are mutually exclusive.
    classifier = classifier.with_spec(classes=tuple(class_names), multi_label=False, labels=(), origin=origin)
    classifier.adapter = None
    try:
        classifier.adapt(class_count)
        _find_linear_layer(classifier)  # two averaged heads look like one only while they have the same weights
    except UserError as error:
        raise UserError(
            f"{classifier.name} does not work with a new last layer of {class_count} outputs, so that layer can't be "
            f"fitted. {TRAINED_MODEL_HINT}"
        ) from error
    return classifier


@torch.no_grad()
def fit_last_layer(classifier: Classifier, cut: Cut | None, dataset: Dataset, cache: Cache, key: str) -> str:
    """Fit the layer that `replace_last_layer` inserted, in place, or load its weights from the cache.

    Args:
        classifier: A result of `replace_last_layer`.
        cut: Its trunk and head, if it can be cut. The trunk's features are then cached for the cell search.
        dataset: The training images.
        cache: Stores the features and the fitted weights.
        key: A hash of the classifier and its training images.

    Returns:
        A phrase that describes the training sample, or an empty string if all training images were used.
    """
    layer = _find_linear_layer(classifier)
    train_samples = get_training_samples(dataset)
    device = classifier.device
    network = cut.head.to(device) if cut else classifier
    batch_size = get_batch_policy(device).head_input_count

    def compute_features(indices: Sequence[int]) -> Tensor:
        """Return the last layer's inputs [n, d] for the training samples at `indices`."""
        samples = [train_samples[index] for index in indices]
        if cut:
            feature_maps = FeatureMaps(cut.trunk, classifier.preprocess, dataset, Store(cache), device)
            batches = feature_maps.iterate_batches(samples)
        else:
            batches = (
                to_float_tensor(classifier.preprocess.load_batch(dataset, batch), device)
                for batch in batched(samples, batch_size)
            )
        # Allocated at once, since a tensor retained from each pass would fragment the heap.
        features = layer.weight.new_empty(len(samples), layer.in_features)
        outputs = iter(features.split(batch_size))

        def record_inputs(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            next(outputs).copy_(inputs[0].reshape(-1, layer.in_features))

        with (
            layer.register_forward_pre_hook(record_inputs),
            use_strict_float32(),
            use_fast_kernels(features.device),
        ):
            for batch in track_progress("Fitting the last layer", batches, math.ceil(len(samples) / batch_size)):
                network(batch)
        return features

    entry_key = compute_hash("last layer", key, classifier.spec.cut, classifier.spec.merge)
    with cache.lock(entry_key):
        if not (entry := cache.get("networks", entry_key)):
            labels = torch.tensor([sample.label for sample in train_samples])
            weight, bias, sample_size = fit_on_subsample(
                compute_features, labels, layer.out_features, dataset.fit_tolerance
            )
            entry = {"weight": weight.cpu().numpy(), "bias": bias.cpu().numpy(), "photos": np.array(sample_size)}
            cache.put("networks", entry_key, entry)
    layer.load_state_dict({name: torch.from_numpy(entry[name]) for name in ("weight", "bias")})
    sample_size = int(entry.get("photos", len(train_samples)))
    if sample_size >= len(train_samples):
        return ""
    sample_description = f"a sample of {sample_size:,} of the {len(train_samples):,} training images"
    log_message(f"The last layer is fitted on {sample_description}. Set dataset.fit_tolerance=0 to use them all.")
    return sample_description
