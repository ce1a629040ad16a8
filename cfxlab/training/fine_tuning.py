"""Fine-tune a user's classifier on a dataset, whole or only its head."""

import torch

from cfxlab.data.base import Dataset
from cfxlab.inference.feature_maps import FeatureMaps
from cfxlab.inference.store import Store
from cfxlab.models.classifier import PreparedClassifier
from cfxlab.models.graph.cut import cut_classifier
from cfxlab.training.classifiers import ClassifierTrainingModule
from cfxlab.training.data import TrainingDataModule
from cfxlab.training.head import FeatureDataModule, HeadTrainingModule
from cfxlab.training.settings import CurveCallback, FineTuning
from cfxlab.training.train_cache import load_or_train_network
from cfxlab.utils.cache import compute_hash

MAX_SHIFT = 0.08  # as a fraction of the image's side


def fine_tune_classifier(
    classifier: PreparedClassifier,
    dataset: Dataset,
    store: Store,
    device: torch.device,
    settings: FineTuning,
    *,
    seed: int,
    log_curves: CurveCallback | None = None,
) -> None:
    """Train `classifier` in place, and set its `training_metrics`.

    Args:
        classifier: The classifier, prepared for `dataset`.
        dataset: The training and test images.
        store: Caches the decoded images, the features and the trained weights.
        device: The device for training.
        settings: The layers to train, and the hyperparameters.
        seed: The seed of the batches.
        log_curves: Receives each point of the training curves.
    """
    inputs = dataset, classifier.preprocess, store
    network: torch.nn.Module = classifier
    module_class = ClassifierTrainingModule
    key = classifier.key
    if settings.layers == "head":
        cut = cut_classifier(classifier)
        features = FeatureMaps(cut.trunk, classifier.preprocess, dataset, store, device)
        data: TrainingDataModule = FeatureDataModule(features, *inputs, batch_size=settings.batch, seed=seed)
        features.predictor.fill(data.train_samples)
        network = cut.head
        module_class = HeadTrainingModule
        key = compute_hash(key, features.predictor.key)
    else:
        data = TrainingDataModule(*inputs, batch_size=settings.batch, mirror=True, max_shift=MAX_SHIFT, seed=seed)
    steps = max(1, round(settings.epochs * len(data.train_samples) / settings.batch))
    module = module_class(network, title="classifier", steps=steps, rate=settings.rate)
    classifier.training_metrics = load_or_train_network(
        module, data, key=key, cache=store.cache, device=device, log_curves=log_curves
    )
