"""Find the subsets of the held-out images on which the model does worst, by attribute and by cue."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from cfxlab.audit.accuracy import Predictions
from cfxlab.audit.findings import Finding
from cfxlab.audit.significance import FALSE_DISCOVERY_RATE
from cfxlab.core.metrics import compute_design_effect
from cfxlab.data.base import Sample

MIN_SLICE_SIZE = 5
MAX_SLICE_COUNT = 5
MAX_OVERLAP = 0.7  # the IoU at which two slices count as one


@dataclass(frozen=True, eq=False)
class Slice:
    """Some held-out images, and the rest of the images that they were selected from."""

    description: str
    members: Predictions
    rest: Predictions
    label: int | None = None  # the class that both belong to, if there is one
    finding_id: str | None = None  # of the cue whose presence or absence defines it

    @property
    def p_value(self) -> float:
        """The p-value of Fisher's exact test that the members have more errors than the rest.

        The counts are divided by the design effect, since the images of a group are not independent.
        """
        table = []
        for subset in (self.members, self.rest):
            design_effect = compute_design_effect(subset.is_correct - subset.is_correct.mean(), subset.groups)
            table.append(np.rint(np.bincount(subset.is_correct, minlength=2) / design_effect).astype(int))
        return float(stats.fisher_exact(table, alternative="greater").pvalue)

    def to_json(self, classes: Sequence[str]) -> dict[str, Any]:
        """Return its entry in `findings.json`, given the model's `classes`."""
        return {
            "description": self.description,
            "class": None if self.label is None else classes[self.label],
            "finding": self.finding_id,
            **dict(zip(("accuracy", "accuracy_low", "accuracy_high"), self.members.accuracy, strict=True)),
            "accuracy_elsewhere": self.rest.accuracy.value,
            "images": [sample.id for sample in self.members.samples],
        }


def split_by_attributes(predictions: Predictions) -> dict[tuple[str, str], np.ndarray]:
    """Return the membership [n] of `predictions` for each column and value of the samples' attributes."""
    indices = defaultdict(list)
    for index, sample in enumerate(predictions.samples):
        for attribute in sample.attributes.items():
            indices[attribute].append(index)
    return {
        attribute: np.bincount(rows, minlength=len(predictions)) > 0
        for attribute, rows in sorted(indices.items())
        if len(rows) >= MIN_SLICE_SIZE
    }


def find_worst_slices(
    held_out: Predictions, searched_samples: Sequence[Sample], findings: Sequence[Finding], class_names: Sequence[str]
) -> list[Slice]:
    """Return the distinct slices that are significantly worse than the rest, by the upper bound of their accuracy.

    Args:
        held_out: The predictions on all held-out images.
        searched_samples: A random sample of the images, in which the cues were searched.
        findings: The findings whose cues define slices.
        class_names: The display names of the model's classes.
    """
    candidates = [
        candidate
        for candidate in _propose_slices(held_out, searched_samples, findings, class_names)
        if min(len(candidate.members), len(candidate.rest)) >= MIN_SLICE_SIZE
    ]
    p_values = stats.false_discovery_control([candidate.p_value for candidate in candidates]) if candidates else []
    significant = [item for item, p_value in zip(candidates, p_values, strict=True) if p_value <= FALSE_DISCOVERY_RATE]
    slices: dict[Slice, set[Sample]] = {}
    for candidate in sorted(significant, key=lambda candidate: candidate.members.accuracy.high):
        members = set(candidate.members.samples)
        if all(len(members & other) < MAX_OVERLAP * len(members | other) for other in slices.values()):
            slices[candidate] = members
    return list(slices)[:MAX_SLICE_COUNT]


def _propose_slices(
    held_out: Predictions, searched_samples: Sequence[Sample], findings: Sequence[Finding], class_names: Sequence[str]
) -> Iterator[Slice]:
    populations: list[tuple[int | None, Predictions]] = [(None, held_out), *held_out.by_class.items()]
    for label, population in populations:
        subject = "Images" if label is None else f"{class_names[label]} images"
        for (column, value), mask in split_by_attributes(population).items():
            yield Slice(
                f"{subject} whose {column} is {value}", population.select(mask), population.select(~mask), label
            )

    for label, population in held_out.restrict_to(searched_samples).by_class.items():
        for finding in findings if len(population) >= 2 * MIN_SLICE_SIZE else ():
            # A class should suffer from lacking its own cue, and from having another class's.
            is_own = finding.cue.target == label
            mask = np.array([finding.tested.has_cue[sample] != is_own for sample in population.samples])
            title = finding.title[0].lower() + finding.title[1:]
            relation = "without" if is_own else f"with {finding.display_class_name}'s"
            description = f"{class_names[label]} images {relation} cue {finding.id}, {title}"
            yield Slice(description, population.select(mask), population.select(~mask), label, finding.id)
