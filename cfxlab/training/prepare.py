"""Prepare a classifier for one dataset: validate it, resolve its preprocessing and classes, fit and fingerprint it."""

from contextlib import suppress

import numpy as np
import torch
from PIL import Image
from torch import nn

from cfxlab.data.base import Dataset, Sample
from cfxlab.data.names import format_class_name
from cfxlab.errors import UserError, require
from cfxlab.models.adapters.imagenet import adopt_imagenet_classes
from cfxlab.models.adapters.preprocess_selection import adapt_at_any_size, select_preprocess
from cfxlab.models.classifier import Classifier, FitProvenance, PreparedClassifier
from cfxlab.models.fingerprint import Fingerprint, compute_fingerprint, create_probe_images
from cfxlab.models.graph.cut import Cut, cut_classifier
from cfxlab.models.labels import create_true_label_getter, map_labels_to_classes
from cfxlab.training.linear_probe import fit_last_layer, get_training_samples, replace_last_layer
from cfxlab.training.logistic import can_subsample
from cfxlab.utils.cache import Cache, compute_hash
from cfxlab.utils.console import log_message

TRANSFORM_PROBE_SHAPE = (61, 83, 3)
NEAR_CHANCE_FRACTION = 0.1  # of the range from chance level to an accuracy of 1


@torch.inference_mode(False)
def prepare_classifier(
    classifier: Classifier, dataset: Dataset, cache: Cache, device: torch.device
) -> PreparedClassifier:
    """Return the classifier configured for `dataset`, fitted if its spec requests that, and fingerprinted.

    The argument keeps its spec and weights, but moves to `device`. The result shares its network unless the last layer
    is fitted. Preparing a prepared classifier only updates its fingerprint and key, if its weights have changed.

    Args:
        classifier: A loaded or prepared classifier.
        dataset: The source of class names, and of images for the fit and the choice of preprocessing.
        cache: The cache of features and fitted layers.
        device: The device to compute on.
    """
    return finalize_classifier(configure_classifier(classifier, dataset, cache, device), dataset, cache)


@torch.inference_mode(False)
def configure_classifier(classifier: Classifier, dataset: Dataset, cache: Cache, device: torch.device) -> Classifier:
    """Return the classifier with its final input size and classes. This is the fast step of `prepare_classifier`.

    Args:
        classifier: A loaded or prepared classifier. It moves to `device`.
        dataset: The source of class names, and of images for the choice of preprocessing.
        cache: The cache of that choice.
        device: The device to compute on.
    """
    classifier.to(device).eval()
    if isinstance(classifier, PreparedClassifier):
        return classifier
    classifier = adopt_imagenet_classes(adapt_at_any_size(classifier, dataset), dataset)
    if classifier.spec.fit:
        get_training_samples(dataset)  # raises early if the dataset is unsuitable for a fit
        classifier = replace_last_layer(classifier, dataset.classes)
    _require_exclusive_classes(classifier, dataset)
    classifier = _resolve_class_names(classifier, dataset)
    if classifier.spec.guessed_fields and not classifier.spec.fit:
        get_true_label = create_true_label_getter(classifier.classes, dataset)
        classifier = select_preprocess(classifier, dataset, cache, get_true_label)
    spec = classifier.spec
    log_message(f"Preprocessing for {spec.name}: {classifier.describe_preprocessing()} ({spec.preprocess_origin}).")
    return classifier


@torch.inference_mode(False)
def finalize_classifier(
    classifier: Classifier, dataset: Dataset, cache: Cache, *, cut: Cut | None = None
) -> PreparedClassifier:
    """Fit and fingerprint a classifier. This is the second step of `prepare_classifier`.

    Args:
        classifier: A result of `configure_classifier`. Its placeholder last layer, if any, is fitted in place.
        dataset: The dataset that it was configured for.
        cache: The cache of features and fitted layers.
        cut: The cut of `classifier`, if the caller has computed it.
    """
    provenance = classifier.fit_provenance if isinstance(classifier, PreparedClassifier) else None
    if classifier.spec.fit:
        classifier, provenance = _fit_classifier(classifier, dataset, cache, cut)
        fingerprint = provenance.result_fingerprint
    else:
        fingerprint = _compute_classifier_fingerprint(classifier)
    key = fingerprint.get_cache_key(cache)
    if transform := classifier.transform:  # two transforms with equal `Preprocess` fields may still round differently
        probe = Image.fromarray(np.random.RandomState(0).randint(0, 256, TRANSFORM_PROBE_SHAPE).astype(np.uint8))
        model_input = transform.compute_model_input(probe.resize(transform.image_size or probe.size))
        key = compute_hash(key, model_input.contiguous().numpy())
    if provenance and provenance.result_fingerprint.matches(fingerprint):
        fingerprint = provenance.input_fingerprint
    return PreparedClassifier(classifier, fingerprint, key, provenance)


def _fit_classifier(
    classifier: Classifier, dataset: Dataset, cache: Cache, cut: Cut | None
) -> tuple[Classifier, FitProvenance]:
    images = [(dataset.get_content_hash(sample), sample.label) for sample in get_training_samples(dataset)]
    is_subsampled = can_subsample(len(images), len(dataset.classes), dataset.fit_tolerance)
    sampling_settings = [dataset.fit_tolerance] if is_subsampled else []
    input_fingerprint = _compute_classifier_fingerprint(classifier).with_settings(images, *sampling_settings)
    with suppress(UserError):  # a model that can't be cut is fitted on whole forward passes
        cut = cut or cut_classifier(classifier)
    sample_description = fit_last_layer(classifier, cut, dataset, cache, input_fingerprint.get_cache_key(cache))
    # With the fitted layer, a new search could select another cut and invalidate the cached features.
    fitted = classifier.with_spec(fit=False, cut=cut.layer if cut and cut.layer else classifier.spec.cut)
    return fitted, FitProvenance(input_fingerprint, _compute_classifier_fingerprint(fitted), sample_description)


@torch.inference_mode(False)
def adapt_to_dataset(classifier: Classifier, dataset: Dataset, device: torch.device) -> Classifier:
    """Return the classifier with its adapter. A multi-label model without label names takes those of `dataset`."""
    if isinstance(classifier, PreparedClassifier):
        return classifier
    classifier = adopt_imagenet_classes(adapt_at_any_size(classifier.to(device).eval(), dataset), dataset)
    if classifier.has_multiple_labels and not classifier.classes:
        return classifier.with_spec(classes=tuple(dataset.classes))
    return classifier


def require_supported_size(classifier: Classifier, dataset: Dataset, sample: Sample) -> None:
    """Raise a `UserError` if the user's transform depends on the image size, and `sample` has another size."""
    if size := classifier.transform and classifier.transform.image_size:
        require(
            dataset.get_image_size(sample) == size,
            f"The transform depends on the image size, so {sample.id} must be {size[0]}×{size[1]} like the dataset's "
            "images.",
        )


def require_label(classifier: Classifier) -> None:
    """Raise a `UserError` for a multi-label model without a selected label."""
    if classifier.has_multiple_labels and not classifier.labels:
        label = format_class_name(classifier.classes[0]) if classifier.classes else "LABEL"
        raise UserError(
            f"{classifier.name} is a multi-label model, which scores each label independently. Name the label to turn "
            f'on or off, as in target="{label}" or target="no {label}", or set model.label for both directions. '
            "If exactly one class applies to each image, set model.multi_label=false."
        )


def compute_accuracy(true_labels: np.ndarray, predictions: np.ndarray) -> float | None:
    """Return the accuracy on the labeled samples, or None if there are none. Log a warning if it is near chance.

    Args:
        true_labels: Class indices [n], with -1 for an unlabeled sample.
        predictions: Predicted class indices [n].
    """
    is_labeled = true_labels >= 0
    if not is_labeled.any():
        return None
    accuracy = float((true_labels == predictions)[is_labeled].mean())
    chance_level = 1 / len(set(true_labels[is_labeled].tolist()))
    standard_error = (chance_level * (1 - chance_level) / is_labeled.sum()) ** 0.5
    if chance_level < 1 and accuracy <= chance_level + max(NEAR_CHANCE_FRACTION * (1 - chance_level), standard_error):
        log_message(
            f"The model's accuracy is {accuracy:.0%}, near chance ({chance_level:.0%}). That usually means a wrong "
            "class order (model.classes) or wrong preprocessing (model.preprocess)."
        )
    return accuracy


def _compute_classifier_fingerprint(classifier: Classifier) -> Fingerprint:
    fingerprint = compute_fingerprint(classifier.strip_metadata(), create_probe_images(classifier.preprocess.size))
    return fingerprint.with_settings(vars(classifier.preprocess), classifier.classes)


def _require_exclusive_classes(classifier: Classifier, dataset: Dataset) -> None:
    """Raise a `UserError` if the model is multi-label without a selected label, or may be on a multi-label dataset."""
    require_label(classifier)
    adapter = classifier.adapter
    classes = classifier.classes
    if classifier.spec.multi_label is not None or not adapter or adapter.multi_label or adapter.activation:
        return
    has_dataset_labels = not classes or len(map_labels_to_classes(classes, dataset)) == len(classes)
    require(
        not (dataset.multi_label and has_dataset_labels),
        f"The dataset's images have several labels each, and the logits of {classifier.name} don't show whether it "
        "scores each label independently. Set model.multi_label to true or false.",
    )
    # Single-label models can also be trained with this loss, so it only warrants a warning.
    if any(isinstance(layer, nn.BCEWithLogitsLoss) for layer in classifier.modules()):
        log_message(
            f"{classifier.name} holds a BCEWithLogitsLoss, so it may be a multi-label model. If it is, set "
            "model.multi_label=true."
        )


@torch.no_grad()
def _resolve_class_names(classifier: Classifier, dataset: Dataset) -> Classifier:
    """Return the classifier with one name per logit. A model without class names takes those of `dataset`."""
    logit_count = classifier(create_probe_images(classifier.preprocess.size, 1).to(classifier.device)).shape[1]
    names = classifier.classes or dataset.classes
    has_single_output = classifier.adapter and classifier.adapter.output_count == 1
    output_text = "one output, for two classes," if has_single_output else f"{logit_count} outputs"
    source_text = "has names for" if classifier.classes else "the dataset has"
    require(
        len(names) == logit_count,
        f"The model has {output_text} but {source_text} {len(names)} classes. Set model.classes.",
    )
    return classifier.with_spec(classes=tuple(names))
