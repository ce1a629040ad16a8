"""Write and read `predictions.csv`, which has a row for each image that the classifier was evaluated on."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cfxlab.data.base import Dataset, Sample
from cfxlab.errors import UserError, summarize_error
from cfxlab.report.tables import format_csv, parse_csv
from cfxlab.utils.files import encode_content

PREDICTIONS_FILE = "predictions.csv"
COLUMNS = ("image", "content", "split", "group", "label", "prediction", "confidence", "correct", "is_counted", "cues")
CONFIDENCE_DECIMALS = 6
_BOOLEANS = {"true": True, "false": False}


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """The fields of one row that a comparison of models needs."""

    content: str  # the image's content hash
    group: str | None
    label: str
    prediction: str  # empty if the model's output was not finite
    is_correct: bool | None  # None if the label is not a class of the model
    is_counted: bool  # False for a duplicate that the accuracy omits


def serialize_predictions(
    dataset: Dataset,
    samples: Sequence[Sample],
    classes: Sequence[str],
    true_labels: Sequence[int],
    logits: ArrayLike,
    *,
    is_counted: Sequence[bool] | None = None,
    cues: Sequence[Sequence[str]] | None = None,
    extra_columns: Mapping[str, Sequence[Any]] | None = None,
) -> bytes:
    """Return the content of `predictions.csv`: `COLUMNS`, the samples' attributes, and `extra_columns`.

    `label` is the model's name for the true class, so that it equals `prediction` in a correct row. An attribute with
    the name of another column gets the prefix `attribute_`.

    Args:
        dataset: The dataset of the samples.
        samples: The n images.
        classes: The model's class names.
        true_labels: Each image's index into `classes`, or a negative number if it has none.
        logits: The model's logits [n, classes], on the host.
        is_counted: Whether the accuracy counts each image. By default it counts those that have a true label.
        cues: The ids of the findings whose cue is present in each image.
        extra_columns: Further columns of n values, by name.
    """
    from scipy.special import softmax  # deferred, because declarations import this module

    extra_columns = extra_columns or {}
    attribute_names = list(dict.fromkeys(name for sample in samples for name in sample.attributes))
    header = [*COLUMNS]
    for name in attribute_names:
        while name in header or name in extra_columns:
            name = f"attribute_{name}"
        header.append(name)

    rows = []
    for index, (sample, true_label, scores) in enumerate(zip(samples, true_labels, np.asarray(logits), strict=True)):
        has_true_label = true_label >= 0
        is_finite = np.isfinite(scores).all()
        dataset_label = None if sample.label is None else dataset.classes[sample.label]
        row = [
            sample.id,
            dataset.get_content_hash(sample),
            sample.split,
            sample.group,
            classes[true_label] if has_true_label else dataset_label,
            classes[scores.argmax()] if is_finite else None,
            round(float(softmax(scores).max()), CONFIDENCE_DECIMALS) if is_finite else None,
            _format_boolean(is_finite and scores.argmax() == true_label) if has_true_label else None,
            _format_boolean(has_true_label and (is_counted is None or is_counted[index])),
            "" if cues is None else " ".join(cues[index]),
            *map(sample.attributes.get, attribute_names),
            *(values[index] for values in extra_columns.values()),
        ]
        rows.append(row)
    return encode_content(format_csv([*header, *extra_columns], rows))


def read_predictions(path: Path) -> dict[str, Prediction]:
    """Read the file at `path` that `serialize_predictions` wrote, and return its rows by sample id."""
    try:
        return {
            row["image"]: Prediction(
                content=row["content"],
                group=row["group"] or None,
                label=row["label"],
                prediction=row["prediction"],
                is_correct=_BOOLEANS[row["correct"].lower()] if row["correct"] else None,
                is_counted=_BOOLEANS[row["is_counted"].lower()],
            )
            for row in parse_csv(path.read_bytes().decode("utf-8-sig"))
        }
    except (KeyError, ValueError, csv.Error) as error:
        raise UserError(
            f"{path} is corrupt or has been edited ({type(error).__name__}: {summarize_error(error)}). Move it, and "
            f"repeat the run's command with hydra.run.dir={path.parent} to write it again."
        ) from error


def _format_boolean(value: object) -> str:
    return "true" if value else "false"
