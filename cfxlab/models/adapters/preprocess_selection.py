"""Select the preprocessing fields that were not stated on held-out images, or raise if those can't determine them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
from PIL import Image

from cfxlab.data.base import Dataset, Sample, shuffle_by_id
from cfxlab.data.images.preprocess import IMAGENET_MEAN, IMAGENET_STD, Preprocess
from cfxlab.errors import UserError, require
from cfxlab.models.adapters.preprocess_search import BATCH_SIZE, CandidateSearch, Index
from cfxlab.models.classifier import Classifier
from cfxlab.models.fingerprint import compute_fingerprint, create_probe_images
from cfxlab.models.labels import NO_CLASS
from cfxlab.utils.cache import Arrays, Cache, compute_hash
from cfxlab.utils.console import log_message
from cfxlab.utils.workers import map_parallel

SELECTION_IMAGE_COUNT = 128  # held-out images, at most, on which a candidate is selected
REFUTATION_IMAGE_COUNT = 64  # images, at most, on which the defaults of a stated size are tested
MAX_NATIVE_SIDE = 512  # images of one common size up to this were probably not resized for training
CROP_FRACTION = 0.875
COMMON_SIDES = (224, 256, 299, 384, 128, 160, 96, 64, 32, 28)
CAFFE_MEAN = (123.68 / 255, 116.779 / 255, 103.939 / 255)
# Each normalization is a mean and a standard deviation in RGB order, and a color mode.
COMMON_NORMALIZATIONS = (
    (IMAGENET_MEAN, IMAGENET_STD, "rgb"),
    ((0.5,), (0.5,), "rgb"),
    ((0.0,), (1.0,), "rgb"),
    ((0.0,), (1 / 255,), "rgb"),
    (CAFFE_MEAN, (1 / 255,), "bgr"),  # Caffe, and the ResNets and VGGs of Keras
    (IMAGENET_MEAN[::-1], IMAGENET_STD[::-1], "bgr"),  # this and the following: OpenCV's arrays, not converted to RGB
    ((0.5,), (0.5,), "bgr"),
    ((0.0,), (1.0,), "bgr"),
    ((0.0,), (1 / 255,), "bgr"),
)
MNIST_NORMALIZATION = (0.1307,), (0.3081,), "rgb"
SELECTION_HINT = (
    "Set model.preprocess.size, and any color_mode (RGB or BGR), mean and std that differ from the defaults, or pass "
    "the model's transform."
)


class _Candidate(NamedTuple):
    """The fields of `ClassifierSpec` that the selection replaces."""

    preprocess: Preprocess
    color_mode: str


def adapt_at_any_size(classifier: Classifier, dataset: Dataset) -> Classifier:
    """Return an adapted copy. If it fails at a guessed input size, try the images' size and then `COMMON_SIDES`."""
    classifier = classifier.with_spec()
    if classifier.transform and classifier.transform.image_size:
        sizes = sorted({dataset.get_image_size(sample) for sample in dataset.samples})
        require(
            len(sizes) == 1,
            "The transform depends on the image size, and the images differ in size "
            f"({' and '.join(f'{width}×{height}' for width, height in sizes[:2])}). It must not pad. Start it with a "
            "Resize, and follow a Resize of the short side with a CenterCrop.",
        )
        classifier.configure_transform(sizes[0])
    spec = classifier.spec
    class_count = len(spec.labels or spec.classes or dataset.classes)
    try:
        classifier.adapt(class_count)
    except UserError as error:
        # An error without a cause means that the network ran, so the input size is valid.
        if "size" not in spec.guessed_fields or error.__cause__ is None:
            raise
        origin = f"{spec.preprocess_origin}, at the first usual size that the model accepts"
        native_sizes = _find_native_sizes(dataset, dataset.samples[:REFUTATION_IMAGE_COUNT])
        for size in [*native_sizes, *((side, side) for side in COMMON_SIDES)]:
            with suppress(UserError):
                preprocess = _replace_size(spec.preprocess, size, spec.guessed_fields)
                resized = classifier.with_spec(preprocess=preprocess, preprocess_origin=origin)
                resized.adapt(class_count)
                return resized
        raise
    return classifier


def select_preprocess(
    classifier: Classifier, dataset: Dataset, cache: Cache, get_true_label: Callable[[Sample], int]
) -> Classifier:
    """Select the guessed preprocessing fields on held-out images, or raise a `UserError` if the evidence is too weak.

    Training images never select a candidate, because a network also fits them under a wrong preprocessing. They may
    refute the defaults of a classifier whose spec has no `needs_evidence`.

    Args:
        classifier: An adapted classifier.
        dataset: The source of labeled images.
        cache: The cache of the selection.
        get_true_label: Returns a sample's label as an index into the classifier's classes, or `NO_CLASS`.

    Returns:
        A classifier that shares the network, and whose `preprocess_origin` reports the selection.
    """
    samples = shuffle_by_id(sample for sample in dataset.samples if get_true_label(sample) != NO_CLASS)
    samples.sort(key=lambda sample: sample.split == "train")
    candidates = _list_candidates(classifier, _find_native_sizes(dataset, samples[:SELECTION_IMAGE_COUNT]))
    fingerprint = compute_fingerprint(classifier.strip_metadata(), create_probe_images(classifier.preprocess.size))
    settings = [(index, vars(preprocess), mode) for index, (preprocess, mode) in candidates.items()]

    def run_search(step: Callable[[CandidateSearch], Sequence[int]], subset: Sequence[Sample]) -> list[int]:
        labels = list(map(get_true_label, subset))
        content_hashes = list(map(dataset.get_content_hash, subset))
        key = compute_hash(step.__name__, fingerprint.get_cache_key(cache), settings, content_hashes, labels)

        def compute_outcome() -> Arrays:
            log_message(f"Testing the preprocessing of {classifier.name} on {len(subset)} labeled images.")
            return {"outcome": np.array(step(_create_search(classifier, candidates, dataset, subset, labels)))}

        return cache.get_or_compute("tables", key, compute_outcome)["outcome"].tolist()

    problem = f"{classifier.name} does not declare its preprocessing"
    if not classifier.spec.needs_evidence:
        if not samples or not run_search(CandidateSearch.refute_default, samples[:REFUTATION_IMAGE_COUNT])[0]:
            return classifier
        problem = f"Labeled images refute the default preprocessing of {classifier.name}"
    held_out = [sample for sample in samples if sample.split != "train"][:SELECTION_IMAGE_COUNT]
    require(held_out, f"{problem}, and no held-out image has the label of one of its classes. {SELECTION_HINT}")
    selected_position, correct_count, rival_position = run_search(CandidateSearch.select_candidate, held_out)
    selected, rival = (list(candidates.values())[position] for position in (selected_position, rival_position))
    accuracy_text = f"{correct_count} of {len(held_out)} held-out images"
    if rival_position >= 0:
        best_keys = _get_keys(selected)
        rival_keys = {key: value for key, value in _get_keys(rival).items() if value != best_keys[key]}
        if rival is selected:
            detail = (
                "No candidate is significantly more accurate than a constant prediction, so check model.classes too."
            )
        else:
            detail = (
                f"model.preprocess={_format_keys(best_keys)} is correct on {accuracy_text}, but they can't exclude "
                f"{_format_keys(rival_keys)}."
            )
        raise UserError(f"{problem}, and the evidence is too weak to select it. {SELECTION_HINT} {detail}")
    origin = f"selected among common alternatives, with {accuracy_text} correct; set model.preprocess to override it"
    return classifier.with_spec(**selected._asdict(), preprocess_origin=origin)


def _find_native_sizes(dataset: Dataset, samples: Sequence[Sample]) -> list[tuple[int, int]]:
    """Return a list of the one (height, width) of all `samples`, or an empty list if they differ or are large."""
    sizes = {dataset.get_image_size(sample)[::-1] for sample in samples}
    return [size for size in sizes if len(sizes) == 1 and max(size) <= MAX_NATIVE_SIDE]


def _replace_size(preprocess: Preprocess, size: Sequence[int], guessed_fields: frozenset[str]) -> Preprocess:
    resize = None if "resize" in guessed_fields else preprocess.resize
    return replace(preprocess.to_preprocess(), size=size, resize=resize)


def _list_candidates(classifier: Classifier, native_sizes: list[tuple[int, int]]) -> dict[Index, _Candidate]:
    """Return each preprocessing that differs only in guessed fields. The default comes first."""
    default = classifier.preprocess
    guessed_fields = classifier.spec.guessed_fields
    color_mode = classifier.spec.color_mode
    normalizations = [(default.mean, default.std, color_mode)]
    if {"mean", "std"} <= guessed_fields:
        is_grayscale = bool(classifier.adapter and classifier.adapter.grayscale)
        common = [*COMMON_NORMALIZATIONS, MNIST_NORMALIZATION] if is_grayscale else COMMON_NORMALIZATIONS
        is_order_guessed = "color_mode" in guessed_fields and not is_grayscale
        normalizations += [(mean, std, mode if is_order_guessed else color_mode) for mean, std, mode in common]
    sizes = [default.size]
    if "size" in guessed_fields:
        sizes = list(dict.fromkeys([*sizes, *native_sizes, *((side, side) for side in COMMON_SIDES)]))
    candidates = {}
    for (normalization_index, (mean, std, mode)), (size_index, size) in product(
        enumerate(normalizations), enumerate(sizes)
    ):
        plain = _replace_size(default, size, guessed_fields)
        framings = [plain if size_index else default, plain]
        if "resize" in guessed_fields:
            framings.append(replace(plain, resize=round(min(size) / CROP_FRACTION)))
        if "squash" in guessed_fields:
            framings.append(replace(plain, squash=not plain.squash))
        for framing_index, framing in enumerate(framings):
            candidate = _Candidate(replace(framing, mean=mean, std=std), mode)
            candidates[normalization_index, size_index, framing_index] = candidate
    return candidates


def _create_search(
    classifier: Classifier,
    candidates: dict[Index, _Candidate],
    dataset: Dataset,
    samples: Sequence[Sample],
    labels: Sequence[int],
) -> CandidateSearch:
    """Return a search over `candidates` that evaluates those with equal inputs only once."""
    max_side = max(max(item.preprocess.resize or 0, *item.preprocess.size) for item in candidates.values())
    images = map_parallel(lambda sample: _downscale_image(dataset.image(sample), max_side), samples)
    image_sizes = list({image.size for image in images})[:BATCH_SIZE]
    results: dict[tuple[object, ...], dict[int, np.ndarray]] = {}

    def predict(index: Index, image_indices: Sequence[int]) -> np.ndarray | None:
        preprocess, color_mode = candidates[index]
        boxes = tuple(preprocess.get_crop_box(*size) for size in image_sizes)
        rows = results.setdefault((boxes, preprocess.size, preprocess.mean, preprocess.std, color_mode), {})
        if missing := [image_index for image_index in image_indices if image_index not in rows]:
            candidate = classifier.strip_metadata().with_spec(preprocess=preprocess, color_mode=color_mode)
            try:
                logits = candidate.classify([images[image_index] for image_index in missing])
            except RuntimeError, AssertionError, ValueError:
                if preprocess.size == classifier.preprocess.size:
                    raise
                return None  # the network rejects this size
            rows.update(zip(missing, logits.softmax(1).nan_to_num().numpy(), strict=True))
        return np.stack([rows[image_index] for image_index in image_indices])

    sides = {index: float(np.prod(candidate.preprocess.size)) ** 0.5 for index, candidate in candidates.items()}
    return CandidateSearch(sides, predict, np.array(labels))


def _downscale_image(image: Image.Image, max_side: int) -> Image.Image:
    """Reduce a large image to a short side of 1 to 2 times `max_side`, to limit memory use."""
    factor = min(image.size) // max_side
    return image.reduce(factor) if factor > 1 else image


def _get_keys(candidate: _Candidate) -> dict[str, object]:
    """Return the keys of `model.preprocess` that select `candidate`."""
    preprocess = candidate.preprocess
    return {
        "size": list(preprocess.size),
        "resize": preprocess.resize or min(preprocess.size),
        "squash": preprocess.squash,
        "mean": [round(value, 6) for value in preprocess.mean],
        "std": [round(value, 8) for value in preprocess.std],
        "color_mode": candidate.color_mode,
    }


def _format_keys(values: dict[str, object]) -> str:
    """Format `values` as a mapping in Hydra's override syntax."""
    return "{" + ",".join(f"{key}:{value}" for key, value in values.items()).replace(" ", "").lower() + "}"
