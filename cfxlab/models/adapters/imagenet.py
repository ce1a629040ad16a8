"""Use an ImageNet model unchanged on a dataset whose classes are ImageNet's WordNet ids."""

from cfxlab.data.base import Dataset
from cfxlab.data.synsets import get_imagenet_synset_ids, get_synset_id
from cfxlab.models.classifier import Classifier
from cfxlab.models.labels import match_labels
from cfxlab.models.loading.architectures import IMAGENET_CLASS_COUNT, get_imagenet_classes


def adopt_imagenet_classes(classifier: Classifier, dataset: Dataset) -> Classifier:
    """Return `classifier` with ImageNet's class names and its own last layer, if `dataset` is a part of ImageNet.

    It is returned unchanged unless it has 1,000 outputs and each class of `dataset` is one of ImageNet's WordNet ids.
    The user's `model.fit=true` and `model.classes` take precedence.

    Args:
        classifier: An adapted classifier.
        dataset: The dataset that it is used with.
    """
    labels = dataset.classes
    if not classifier.adapter or classifier.adapter.output_count != IMAGENET_CLASS_COUNT:
        return classifier
    if not labels or list(map(get_synset_id, labels)) != labels or not set(labels) <= set(get_imagenet_synset_ids()):
        return classifier
    if not classifier.classes and len(labels) < IMAGENET_CLASS_COUNT and not classifier.spec.fit:
        return classifier.with_spec(classes=tuple(get_imagenet_classes()))
    if classifier.spec.is_fit_optional and None not in match_labels(labels, classifier.classes):
        return classifier.with_spec(fit=False, is_fit_optional=False)
    return classifier
