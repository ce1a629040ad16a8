"""The base class of the explainers, and the conversion of their common arguments."""

import copy
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image
from torch import nn

from cfxlab.core.method import QueryMethod
from cfxlab.core.runtime import Runtime
from cfxlab.core.settings import MethodSettings
from cfxlab.data.base import ImageSource, Sample
from cfxlab.data.paths import has_image_suffix
from cfxlab.data.prepare import prepare_dataset
from cfxlab.data.sources import as_dataset
from cfxlab.errors import UserError, format_suggestion, require
from cfxlab.explanation import Explanation
from cfxlab.models.classifier import Classifier
from cfxlab.models.loading.classifiers import load_classifier
from cfxlab.utils.batching import batch_by_pixel_count
from cfxlab.utils.cache import Cache
from cfxlab.utils.console import create_progress_bar
from cfxlab.utils.devices import resolve_device
from cfxlab.utils.workers import prefetch

Model = Classifier | nn.Module | Callable[..., Any] | str  # anything that `load_classifier` accepts
DataSource = Any  # a directory, a CSV file, a list or a dataset object: anything that `as_dataset` accepts


class Explainer:
    """A method with its networks loaded. Each call may override the settings that need no other network."""

    def __init__(self, method: type[QueryMethod[Any, Any]], settings: MethodSettings, runtime: Runtime) -> None:
        self.method = method.create(settings, runtime)  # load the networks now, so that the first call is fast

    def explain(self, photo: ImageSource, target: str = MethodSettings.target, **options: Any) -> Explanation:
        """Find a counterfactual that changes the model's prediction for one image to `target`.

        Args:
            photo: The image, as a path, a PIL image, an array or a tensor.
            target: The name of a class. The default is the model's second choice, or the true class if the image is in
                the dataset and the model misclassifies it.
            **options: The keyword arguments of `explain_many`.

        Returns:
            The explanation. If the search failed, `flipped` is false and `record["reason"]` says why.
        """
        return self.explain_many([photo], target, **options)[0]

    def explain_many(self, photos: DataSource, target: str = MethodSettings.target) -> list[Explanation]:
        """Explain several images in batches, and return an explanation for each, in order."""
        return self._explain_with_overrides(photos, target=target)

    def _explain_with_overrides(self, images: DataSource, **overrides: Any) -> list[Explanation]:
        """Explain `images` with `overrides` applied to the constructor's settings."""
        method = self.method.create(replace(self.method.settings, **overrides), self.method.runtime)
        loaders = _create_query_loaders(images)
        explanations: list[Explanation] = []
        with create_progress_bar("Explaining", len(loaders)) as bar:
            queries = prefetch(lambda load: method.dataset.create_query_sample(load()), loaders)
            for samples in batch_by_pixel_count(queries, _count_decoded_pixels, method.batch_size):
                results = method.predict_step(samples)
                explanations += map(partial(Explanation.from_result, method), samples, results, strict=True)
                bar.update(len(samples))
        return explanations


def create_runtime(source: DataSource, cache_dir: str | Path | None, device: Any, **dataset_keys: Any) -> Runtime:
    """Prepare the dataset of `source` and `dataset_keys`, with the cache in `cache_dir`, to compute on `device`."""
    for key in dataset_keys.keys() & {"checkpoint", "preprocess", "transform"}:
        name = "checkpoint" if key == "checkpoint" else "preprocess"
        raise UserError(f"{key} belongs to the model. Give cfxlab.load_classifier(model, {name}=...) as the model.")
    cache = Cache(cache_dir)
    dataset = prepare_dataset(as_dataset(source, **dataset_keys), cache)
    return Runtime(dataset=dataset, cache=cache, device=resolve_device(device or "auto"))


def require_known_options(names: Iterable[str], valid_names: Collection[str]) -> None:
    """Raise `UserError` if one of `names` is not in `valid_names`."""
    for name in names:
        require(name in valid_names, f"There is no option {name!r}.{format_suggestion(name, valid_names)}")


def _count_decoded_pixels(sample: Sample) -> int:
    return sample.picture.width * sample.picture.height if sample.picture else 0


def _create_query_loaders(images: DataSource) -> list[Callable[[], ImageSource]]:
    """Return a function that loads each image, so that a dataset's images are read one batch at a time."""
    is_single_file = isinstance(images, str | os.PathLike) and has_image_suffix(os.fspath(images))
    is_single_image = isinstance(images, Image.Image) or getattr(images, "ndim", None) == 2
    require(not (is_single_file or is_single_image), "explain_many takes several images. For one image, call explain.")
    images = list(images) if isinstance(images, Iterator) else images
    if isinstance(images, list | tuple) and not any(isinstance(image, list | tuple | Mapping) for image in images):
        return [lambda image=image: image for image in images]  # type: ignore[misc]
    dataset = as_dataset(images)
    return [lambda sample=sample: sample.path or dataset.image(sample) for sample in dataset.samples]  # type: ignore[misc]


def copy_or_load_classifier(model: Model) -> Classifier:
    """Copy the caller's classifier, because preparation moves its network to the device. Load any other `model`."""
    return copy.deepcopy(model) if isinstance(model, Classifier) else load_classifier(model)
