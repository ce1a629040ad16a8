"""Load the latent method's four networks for a dataset, running the cheap checks before any long training.

They are the classifier to explain, the generator, a robust perceptual network that measures a path's length, and the
judge, another robust network that only the metrics use.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from cfxlab.core.method import Method
from cfxlab.core.reference_index import compute_accuracy_metrics, predict_classes
from cfxlab.data.base import Sample
from cfxlab.data.names import match_names
from cfxlab.data.ordering import interleave_classes
from cfxlab.errors import UserError, require
from cfxlab.inference.predictor import create_logit_predictor
from cfxlab.latent.exemplars import ExemplarFinder
from cfxlab.latent.networks import LatentNetworks
from cfxlab.latent.problem import Network
from cfxlab.latent.settings import LatentSettings
from cfxlab.latent.validation import BalancedAccuracy, require_accurate_judge
from cfxlab.models.adapters.black_box import BlackBoxNetwork
from cfxlab.models.classifier import PreparedClassifier
from cfxlab.models.fingerprint import compute_fingerprint, create_probe_images
from cfxlab.models.graph.feature_extractor import FeatureExtractor
from cfxlab.models.labels import NO_CLASS, create_true_label_getter
from cfxlab.training.prepare import prepare_classifier
from cfxlab.utils.transfer import select_columns

MAX_REFERENCE_IMAGES = 5000  # training images for the exemplars and the semantic margin
MAX_TEST_IMAGES = 2000  # test images for the accuracy and the confusion matrix
MAX_VALIDATION_IMAGES = 400  # the subset of those on which the networks are validated


@dataclass(kw_only=True, eq=False)
class LatentResources:
    """The networks and predictions that all trials of a study reuse."""

    networks: LatentNetworks
    exemplars: ExemplarFinder
    get_true_label: Callable[[Sample], int]  # returns the model's class index for a sample's label
    predictions: dict[Sample, int]  # the model's predicted classes for test images, with its own preprocessing
    metrics: dict[str, Any]  # the networks' accuracies and the generator's reconstruction error
    model_accuracy: BalancedAccuracy  # on the validation images
    judge_accuracy: BalancedAccuracy


def load_networks(method: Method[LatentSettings, Any]) -> LatentResources:
    """Load and validate the classifier and the judge. Then load the perceptual network and the generator."""
    settings = method.settings
    runtime = method.runtime
    dataset = method.dataset

    model = _load_model(method)
    classifier = FeatureExtractor(model)
    get_true_label = create_true_label_getter(model.classes, dataset)
    train_samples = [sample for sample in dataset.split("train") if get_true_label(sample) != NO_CLASS]
    references = interleave_classes(train_samples, 0)[:MAX_REFERENCE_IMAGES]
    reference_labels = list(map(get_true_label, references))
    test_samples = interleave_classes(dataset.split("test"), 0)[:MAX_TEST_IMAGES]
    require(
        len(set(reference_labels)) > 1,
        f"PCG needs training images of at least two of the model's classes, and {model.name} has other classes than "
        "the dataset. Fit its last layer with model.fit=true (in Python, load_classifier(..., fit=True)), or name "
        "its classes with model.classes.",
    )
    require(test_samples, "The dataset has no test images.")

    def predict(classifier: PreparedClassifier, samples: Sequence[Sample]) -> list[int]:
        return predict_classes(create_logit_predictor(classifier, dataset, runtime.store), samples).tolist()

    test_predictions = predict(model, test_samples)
    inversion = runtime.build(settings.inversion)

    labeled_samples = [sample for sample in test_samples if get_true_label(sample) != NO_CLASS]
    validation_samples = (labeled_samples or references)[:MAX_VALIDATION_IMAGES]
    validation_labels = list(map(get_true_label, validation_samples))
    judge = _load_judge(method, model.classes)
    to_model_class = {judge_class: model_class for model_class, judge_class in enumerate(judge.class_order or ())}
    judge_predictions = [to_model_class.get(index, NO_CLASS) for index in predict(judge.classifier, validation_samples)]
    model_accuracy = BalancedAccuracy.from_predictions(validation_labels, predict(model, validation_samples))
    judge_accuracy = BalancedAccuracy.from_predictions(validation_labels, judge_predictions)
    if settings.check:
        require_accurate_judge(judge_accuracy)

    perceptual = _load_perceptual_network(method)
    generator = runtime.build(settings.generator, perceptual=perceptual).eval().requires_grad_(False)
    networks = LatentNetworks(
        generator=generator,
        classifier=classifier,
        perceptual=perceptual,
        judge=judge,
        inversion=inversion,
        runtime=runtime,
    )
    networks.robust_logits = _create_robust_logits(networks, validation_samples, validation_labels)

    test_labels = list(map(get_true_label, test_samples))
    groups = [sample.group for sample in test_samples]
    total_count = len(dataset.split("test"))
    metrics = compute_accuracy_metrics(test_labels, test_predictions, total_count=total_count, groups=groups)
    for prefix, network in {"perceptual_": perceptual, "judge_": judge, "": generator}.items():
        metrics |= {prefix + name: value for name, value in getattr(network, "training_metrics", {}).items()}
    return LatentResources(
        networks=networks,
        exemplars=ExemplarFinder(networks, references, reference_labels),
        get_true_label=get_true_label,
        predictions=dict(zip(test_samples, test_predictions, strict=True)),
        metrics=metrics,
        model_accuracy=model_accuracy,
        judge_accuracy=judge_accuracy,
    )


def _load_model(method: Method[LatentSettings, Any]) -> PreparedClassifier:
    """Load and prepare the classifier to explain, which must be single-label and differentiable."""
    model = method.load_model()
    require(
        not model.labels,
        f"PCG's judge needs classes that exclude each other, and {model.name} is a multi-label model. Transplants "
        "(solver=transplant) can turn one of its labels on or off.",
    )
    if isinstance(model.network, BlackBoxNetwork):
        FeatureExtractor(model)  # rejects a network without gradients, before any image is read
    return prepare_classifier(model, method.dataset, method.runtime.cache, method.runtime.device)


def _load_judge(method: Method[LatentSettings, Any], classes: list[str]) -> FeatureExtractor:
    """Load the judge, with its logits in the order of the classifier's `classes`."""
    runtime = method.runtime
    model = method.load_classifier(method.settings.judge)
    model = prepare_classifier(model, runtime.dataset, runtime.cache, runtime.device)
    judge = FeatureExtractor(model)
    indices = match_names(classes, model.classes)
    missing = [name for name, index in zip(classes, indices, strict=True) if index is None]
    if missing:
        raise UserError(f"The judge must know every class of the classifier, but {model.name} lacks {missing[0]!r}.")
    judge.reorder_classes([index for index in indices if index is not None])
    return judge


def _load_perceptual_network(method: Method[LatentSettings, Any]) -> FeatureExtractor:
    runtime = method.runtime
    model = method.load_classifier(method.settings.perceptual)
    model.adapt()  # only its features are used, so its classes need not be the dataset's
    fingerprint = compute_fingerprint(model.strip_metadata(), create_probe_images(model.preprocess.size))
    prepared = PreparedClassifier(model.to(runtime.device), fingerprint, fingerprint.get_cache_key(runtime.cache))
    return FeatureExtractor(prepared, method.settings.layers, any_size=True)


def _create_robust_logits(
    networks: LatentNetworks, samples: Sequence[Sample], true_labels: Sequence[int]
) -> Network | None:
    """Return a function for the perceptual network's logits of the model's classes, if it is accurate on `samples`."""
    perceptual = networks.perceptual
    dataset_classes = networks.runtime.dataset.classes
    output_count = perceptual.compute_logits(networks.load_images(samples[:1])).shape[1]
    default_classes = dataset_classes if output_count == len(dataset_classes) else []
    indices = match_names(networks.classifier.classes, perceptual.classes or default_classes)
    if None in indices:
        return None

    def compute_logits(images: Tensor) -> Tensor:
        return select_columns(perceptual.compute_logits(images), indices)  # type: ignore[arg-type]

    predictions = networks.extract_features("Checking the robust network", samples, compute_logits).argmax(1).tolist()
    return compute_logits if BalancedAccuracy.from_predictions(true_labels, predictions).is_sufficient else None
