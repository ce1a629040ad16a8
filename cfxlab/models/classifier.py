"""A classifier: a network with its specification (preprocessing, classes and options) and its adapter."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from cfxlab.data.images.io import convert_to_rgb
from cfxlab.data.images.preprocess import MAX_RESIZED_PIXELS, Preprocess, to_float_images
from cfxlab.errors import require
from cfxlab.models.adapters.adapter import Adapter
from cfxlab.models.adapters.detection import detect_adapter
from cfxlab.models.adapters.user_transform import UserTransform
from cfxlab.models.copying import copy_module
from cfxlab.models.fingerprint import Fingerprint, create_probe_images
from cfxlab.models.graph.kernels import use_fast_kernels
from cfxlab.models.labels import find_label_index, get_binary_class_names
from cfxlab.models.origin import Origin
from cfxlab.utils.batching import get_batch_policy, run_in_batches, scale_to_image_size
from cfxlab.utils.devices import run_with_oom_retry, use_strict_float32
from cfxlab.utils.transfer import upload
from cfxlab.utils.workers import map_parallel


class Normalize(nn.Module):
    """Per-channel normalization by a mean and a standard deviation."""

    mean: Tensor
    std: Tensor

    @torch.inference_mode(False)
    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        """Normalize `images` [n, channels, h, w]."""
        return (images - self.mean) / self.std


@dataclass(frozen=True)
class ClassifierSpec:
    """The settings of a classifier, as stated by the user or loaded with its weights.

    Attributes:
        preprocess: The resize, crop and normalization.
        name: The name used in messages and reports.
        classes: Class names in logit order. Empty until a checkpoint or a dataset supplies them.
        labels: The names of all outputs of a multi-label model, once `classes` holds "no X" and "X" for one of them.
        label: The label to explain if the target names none.
        cut: The name of the trunk's last layer, or None to detect it.
        merge: The number of positions of that layer along a cell's side, or None to select it.
        output: The output that holds the class scores, or None to detect it.
        multi_label: Whether each output is an independent binary label, or None to detect it.
        probabilities: Whether the outputs are probabilities, or None to detect it.
        fit: Whether the last layer must be fitted to a dataset.
        is_fit_optional: Whether `fit` is only a default, and the last layer is trained.
        checkpoint: The file that the weights were loaded from, and the name of the selected weight set, if any.
        transform: The user's transform, if `preprocess` was derived from one.
        color_mode: The content of three input channels: "rgb", "bgr", or "grey" for three equal channels.
        preprocess_origin: A phrase that describes the source of `preprocess`.
        guessed_fields: The fields of `preprocess` that were not stated, which labeled images may correct.
        needs_evidence: Whether held-out images must support those fields. Otherwise they must only not refute them.
        origin: The flags, dtypes and repository of the network before it was loaded.
    """

    preprocess: Preprocess
    name: str = "classifier"
    classes: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    label: str | None = None
    cut: str | None = None
    merge: int | None = None
    output: str | int | None = None
    multi_label: bool | None = None
    probabilities: bool | None = None
    fit: bool = False
    is_fit_optional: bool = False
    checkpoint: tuple[Path, str | None] | None = None
    transform: UserTransform | None = None
    color_mode: str = "rgb"
    preprocess_origin: str = "the model's own"
    guessed_fields: frozenset[str] = frozenset()
    needs_evidence: bool = False
    origin: Origin = field(default_factory=Origin)

    def with_transform(self, transform: UserTransform) -> ClassifierSpec:
        """Return a copy whose preprocessing is derived from `transform`."""
        return replace(
            self,
            transform=transform,
            preprocess=transform.preprocess,
            color_mode=transform.color_mode,
            guessed_fields=frozenset(),
        )


class Classifier(nn.Module):
    """A module from images [n, 3, h, w] in [0, 1] to logits [n, classes], as returned by `load_classifier`.

    Attributes:
        network: The network, which takes normalized images.
        spec: The stated or loaded settings, such as `cut` and `fit`. It is immutable.
        adapter: The network's calling convention, or None until `adapt` has detected it.
        training_metrics: Metrics such as accuracy, if cfxlab trained the network.
    """

    def __init__(self, network: nn.Module, spec: ClassifierSpec, adapter: Adapter | None = None) -> None:
        super().__init__()
        # The registration order of these two modules enters `Fingerprint.weights`.
        self.normalize = Normalize(spec.preprocess.mean, spec.preprocess.std)
        self.network = network
        self.spec = spec
        self.adapter = adapter
        self.training_metrics: dict[str, float] = {}
        self.eval()

    def __deepcopy__(self, memo: dict[int, Any]) -> Classifier:
        return copy_module(self)

    @property
    def name(self) -> str:
        """The name used in messages and reports."""
        return self.spec.name

    @property
    def preprocess(self) -> Preprocess:
        """The resize, crop and normalization."""
        return self.spec.preprocess

    @property
    def transform(self) -> UserTransform | None:
        """The user's transform, if `preprocess` was derived from one. `classify` runs it."""
        return self.spec.transform

    @property
    def classes(self) -> list[str]:
        """The class names in logit order. Empty until a checkpoint or a dataset supplies them."""
        return list(self.spec.classes)

    @property
    def labels(self) -> list[str]:
        """The names of all outputs of a multi-label model, once one of them is selected with `select_label`."""
        return list(self.spec.labels)

    @property
    def label(self) -> str | None:
        """The label to explain if the target names none."""
        return self.spec.label

    @property
    def device(self) -> torch.device:
        """The device of its weights."""
        return self.normalize.mean.device

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits [n, classes] of images [n, 3, h, w] in [0, 1] that are already resized and cropped."""
        adapter = self.adapter or Adapter()
        return adapter.compute_logits(self.network, adapter.prepare_inputs(images, self.normalize))

    @torch.no_grad()
    def classify(self, pictures: Sequence[Image.Image]) -> Tensor:
        """Preprocess whole images as the model requires, and return their float32 logits [n, classes] on the CPU.

        A multi-label model without a selected label returns the logit of each label.
        """
        if not pictures:
            return torch.empty(0, len(self.classes))
        self.configure_transform(pictures[0].size)
        self.adapt()
        batches = batched(pictures, self._get_batch_size())
        return torch.cat([self.classify_inputs(map_parallel(self.preprocess_image, batch)) for batch in batches]).cpu()

    def preprocess_image(self, image: Image.Image) -> np.ndarray:
        """Apply the model's resize and crop to a whole image. This is safe to call from worker threads.

        Returns:
            The pixels [h, w, 3], in uint8, or in float32 from 0 to 1 if the model has a user's transform.
        """
        transform = self.transform
        preprocess = self.preprocess
        image = convert_to_rgb(image)
        if self.adapter and self.adapter.grayscale and not (transform and transform.color_mode == "grey"):
            image = image.convert("L").convert("RGB")  # as the usual grayscale data loaders do
        if transform is None:
            return np.asarray(preprocess.resize_then_crop(image))
        exceeds_pixel_limit = max(image.size) / min(image.size) * (preprocess.resize or 0) ** 2 > MAX_RESIZED_PIXELS
        if transform.image_size in (None, image.size) and (preprocess.squash or not exceeds_pixel_limit):
            pixels = transform.compute_model_input(image)
        else:
            pixels = preprocess.crop_to_tensor(image) / 255
        return pixels.permute(1, 2, 0).numpy()

    @torch.no_grad()
    def classify_inputs(self, inputs: Sequence[np.ndarray]) -> Tensor:
        """Return strict float32 logits [n, classes] on the device, for one or more results of `preprocess_image`."""
        batch_size = self._get_batch_size()

        def compute_logits(batch: Sequence[np.ndarray]) -> list[Tensor]:
            images = to_float_images(upload(np.stack(batch), self.device))
            return [run_in_batches(self, images, batch_size).float()]

        logits: list[Tensor] = []
        with use_strict_float32(), use_fast_kernels(self.device):
            for batch in batched(inputs, batch_size):
                logits += run_with_oom_retry(compute_logits, batch, device=self.device)
        return torch.cat(logits)

    def _get_batch_size(self) -> int:
        return scale_to_image_size(get_batch_policy(self.device).verified_image_count, self.preprocess.size)

    def with_spec(self, **changes: Any) -> Classifier:
        """Return an unprepared classifier that shares this network and adapter, with `changes` to its spec."""
        result = Classifier(self.network, replace(self.spec, **changes), self.adapter)
        result.normalize = self.normalize
        result.training_metrics = self.training_metrics
        if "color_mode" in changes and self.adapter and not self.adapter.grayscale:
            result.adapter = replace(self.adapter, color_mode=changes["color_mode"])
        if "preprocess" in changes:
            result._update_normalization()
        return result

    def describe_preprocessing(self) -> str:
        """Return a one-line description of the preprocessing, with any channel order other than RGB."""
        suffix = {"bgr": ", channels in BGR order", "grey": ", grayscale in three channels"}.get(
            self.spec.color_mode, ""
        )
        return self.preprocess.describe() + suffix

    def configure_transform(self, size: tuple[int, int]) -> None:
        """Derive the preprocessing again for images of `size` (width, height), if the transform depends on it."""
        if self.transform and self.transform.image_size not in (None, size):
            self.spec = self.spec.with_transform(UserTransform(self.transform.transform, size))
            self.adapter = None
            self._update_normalization()

    @property
    def has_multiple_labels(self) -> bool:
        """Whether it is a multi-label model with more than one output. This is False until `adapt` has run.

        It is also False if the last layer will be fitted, because the fitted classes are mutually exclusive.
        """
        return not self.spec.fit and bool(self.adapter and self.adapter.multi_label and self.adapter.output_count > 1)

    def select_label(self, label: str) -> Classifier:
        """Return a multi-label model as a classifier of "no X" and "X", with the model's probability of X.

        `label` is either of those two names. The result shares this classifier's network.
        """
        self.adapt()
        require(self.has_multiple_labels, f"{self.name} is not a multi-label model, so it has no label to select.")
        labels = self.labels or self.classes
        assert self.adapter is not None
        require(
            len(labels) == self.adapter.output_count,
            f"The model has {self.adapter.output_count} labels but names for {len(labels)}. Set model.classes.",
        )
        index = find_label_index(label, labels)
        label = labels[index]
        result = self.with_spec(labels=tuple(labels), label=label, classes=tuple(get_binary_class_names(label)))
        result.adapter = replace(self.adapter, label=index)
        return result

    def without_label(self) -> Classifier:
        """Return a classifier that shares this network, and returns all its outputs even if a label is selected."""
        result = self.with_spec()
        result.adapter = self.adapter and replace(self.adapter, label=None)
        return result

    def adapt(self, class_count: int | None = None) -> None:
        """Detect and store the adapter, unless it is known. `class_count` is the expected number of classes."""
        if self.adapter:
            return
        grayscale = self.preprocess.to_grayscale()

        def normalize(images: Tensor) -> Tensor:
            return self.normalize(images) if images.shape[1] == 3 else (images - grayscale.mean[0]) / grayscale.std[0]

        images = create_probe_images(self.preprocess.size).to(self.device)
        with use_strict_float32(), torch.random.fork_rng(devices=[]):
            self.adapter = detect_adapter(
                self.network,
                images,
                normalize,
                output=self.spec.output,
                class_count=class_count or len(self.labels or self.classes),
                color_mode=self.spec.color_mode,
                multi_label=self.spec.multi_label,
                probabilities=self.spec.probabilities,
            )
        self._update_normalization()
        if self.adapter.output_count == 1 == len(self.classes):
            self.spec = replace(self.spec, classes=tuple(get_binary_class_names(self.classes[0])))
        elif self.labels and self.label:  # the label was selected before `configure_transform` reset the adapter
            self.adapter = replace(self.adapter, label=self.labels.index(self.label))

    def _update_normalization(self) -> None:
        """Rebuild `normalize` from the spec, with one channel for a grayscale network."""
        if self.adapter and self.adapter.grayscale:
            self.spec = replace(self.spec, preprocess=self.preprocess.to_grayscale())
        self.normalize = Normalize(self.preprocess.mean, self.preprocess.std).to(self.device).eval()

    def strip_metadata(self) -> Classifier:
        """Return a classifier with the same network and forward pass, and no spec field but `preprocess`."""
        result = Classifier(self.network, ClassifierSpec(self.preprocess), self.adapter)
        result.normalize = self.normalize
        return result


@dataclass(frozen=True)
class FitProvenance:
    """The origin of a fitted last layer.

    Attributes:
        input_fingerprint: The fingerprint of the unfitted classifier and its training images. It identifies the
            fit, because the fitted values depend on the device's rounding.
        result_fingerprint: The fingerprint of the classifier directly after the fit.
        sample_description: A phrase that describes the training sample. Empty if all training images were used.
    """

    input_fingerprint: Fingerprint
    result_fingerprint: Fingerprint
    sample_description: str = ""


class PreparedClassifier(Classifier):
    """A classifier with final preprocessing, classes and weights, as returned by `prepare_classifier`.

    Attributes:
        fingerprint: The device-independent identity of the classifier.
        key: Its key in the cache that it was prepared with.
        fit_provenance: The origin of its last layer, if that was fitted.
    """

    def __init__(
        self, classifier: Classifier, fingerprint: Fingerprint, key: str, fit_provenance: FitProvenance | None = None
    ) -> None:
        """Share the network of `classifier`."""
        super().__init__(classifier.network, classifier.spec, classifier.adapter)
        self.normalize = classifier.normalize
        self.training_metrics = classifier.training_metrics
        self.fingerprint = fingerprint
        self.key = key
        self.fit_provenance = fit_provenance

    def configure_transform(self, size: tuple[int, int]) -> None:
        """Keep the preprocessing, which is part of the fingerprint."""
