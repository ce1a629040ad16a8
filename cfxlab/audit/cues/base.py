"""The interface of a cue: add it to a batch of images, remove it from one, and detect it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, compress
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cfxlab.audit.images import ImageBatch, ImageStore
from cfxlab.audit.object_masks import get_region_grid
from cfxlab.data.base import Sample
from cfxlab.utils.cache import compute_hash


class Donors(NamedTuple):
    """For each image of a batch, a sample that contains the cue and a sample of another class."""

    positives: Sequence[Sample]
    negatives: Sequence[Sample]


@dataclass(eq=False, kw_only=True)
class Cue(ABC):
    """A feature of one class's images that the model may rely on. It is never fitted to an image that tests it.

    Each edit has a control of the same size and with the same seams, which neither adds nor removes the cue. All edits
    are deterministic, and run on the device.

    Attributes:
        kind: Its `kind` in `findings.json`.
        target: The model's index of the class.
        images: The store of the dataset's images.
        examples: The images of the class in which it was discovered.
        counterexamples: The other discovery images of the class, in which it was not found.
        negatives: The images of other classes that it was contrasted with.
        on_object: Whether it lies on the object, or None if the masks can't tell.
        confounders: Other cues that a donor's pixels would carry along, and whose effect must not count for this one.
        uses_boxes: Whether its edits follow bounding boxes with hard edges. A repair never trains on such edits.
    """

    has_donors: ClassVar[bool] = True  # whether an edit depends on `Donors.positives`
    has_region: ClassVar[bool] = True  # False if it covers the whole image

    kind: str
    target: int
    images: ImageStore
    examples: Sequence[Sample]
    negatives: Sequence[Sample]
    counterexamples: Sequence[Sample] = ()
    on_object: bool | None = None
    confounders: Sequence[Cue] = ()
    uses_boxes: bool = False

    @property
    def source_samples(self) -> list[Sample]:
        """The images that the cue is fitted to."""
        return [*self.examples, *self.counterexamples, *self.negatives]

    @property
    def is_small(self) -> bool:
        """Whether the cue covers so little of the crop that inpainting can remove it."""
        return False

    @property
    def is_scenery(self) -> bool:
        """Whether the cue is a large part of the context, which lies behind the object."""
        return self.on_object is False and not self.is_small

    @property
    def is_carried_along(self) -> bool:
        """Whether a donor's large regions would carry the cue with them, as they do a tag or a color cast."""
        return not self.has_region or (self.is_small and not self.on_object)

    @abstractmethod
    def add_to(self, batch: ImageBatch, donors: Donors) -> ImageBatch:
        """Add the cue to each image of `batch`."""

    @abstractmethod
    def add_control_to(self, batch: ImageBatch, donors: Donors) -> ImageBatch:
        """Make the control of `add_to`."""

    @abstractmethod
    def remove_from(self, batch: ImageBatch, donors: Donors) -> ImageBatch:
        """Remove the cue from each image of `batch`, all of which contain it."""

    @abstractmethod
    def remove_control_from(self, batch: ImageBatch, donors: Donors) -> ImageBatch:
        """Make the control of `remove_from`."""

    @abstractmethod
    def compute_batch_strength(self, samples: Sequence[Sample]) -> Tensor:
        """Return how much of the cue each unedited image contains [n]. It is present from 1 upward."""

    @abstractmethod
    def describe(self) -> str:
        """Return a noun phrase such as "A patch at the top left". It opens the `sentence` in `findings.json`."""

    def get_masks(self, samples: Sequence[Sample]) -> Tensor:
        """Return the cue's region [n, region grid] in images that contain it."""
        return torch.ones(len(samples), *get_region_grid(self.images), device=self.images.device)

    def compute_strength(self, samples: Sequence[Sample]) -> np.ndarray:
        """Apply `compute_batch_strength` to any number of samples."""
        batches = batched(samples, self.images.batch_size)
        return np.concatenate([np.zeros(0), *(self.compute_batch_strength(batch).cpu().numpy() for batch in batches)])

    def detect(self, samples: Sequence[Sample]) -> np.ndarray:
        """Return whether each unedited image contains the cue [n]."""
        return self.compute_strength(samples) >= 1

    def select_containing(self, samples: Sequence[Sample]) -> list[Sample]:
        """Return the `samples` that contain the cue."""
        return list(compress(samples, self.detect(samples)))


def create_rng(*seeds: object) -> np.random.Generator:
    """Create a generator that depends only on `seeds`, and not on earlier draws."""
    return np.random.default_rng(int(compute_hash(*seeds), 16))
