"""Draw the images that a query's regions are taken from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cfxlab.core.reference_index import ReferenceIndex
from cfxlab.data.base import Sample
from cfxlab.data.duplicates import DuplicateChecker
from cfxlab.regions.descriptor_store import DescriptorStore
from cfxlab.regions.descriptors import ImageDescriptor

type Donors = dict[Sample, ImageDescriptor]


class DonorRequest(NamedTuple):
    """A query's `sample` and `descriptor`, and the class `label` of the donors that it needs."""

    sample: Sample
    descriptor: ImageDescriptor
    label: int


class DonorSampler:
    """Draws images that the model classifies correctly, except a query's near-duplicates.

    Args:
        examples: The images of each class.
        descriptors: Describes them.
        pool: The splits to draw from, as in `ReferenceIndex.draw`.
        seed: The run's seed.
    """

    def __init__(self, examples: ReferenceIndex, descriptors: DescriptorStore, *, pool: str, seed: int) -> None:
        self.examples = examples
        self.descriptors = descriptors
        self.options: dict[str, Any] = {"pool": pool, "seed": seed}
        self.checker = DuplicateChecker(examples.dataset)

    def draw_donors(self, requests: Sequence[DonorRequest], count: int) -> list[Donors]:
        """Return up to `count` donors for each request. Each label must have examples in the pool."""
        targets = [(request.sample, request.label) for request in requests]
        draws = self.examples.draw_many(targets, count=count, **self.options)
        samples = list(dict.fromkeys(sample for draw in draws for sample in draw))
        descriptors = dict(zip(samples, self.descriptors.load(samples), strict=True))
        return [
            self._remove_duplicates(request, {sample: descriptors[sample] for sample in draw})
            or self._continue_draw(request, count)
            for request, draw in zip(requests, draws, strict=True)
        ]

    def _remove_duplicates(self, request: DonorRequest, donors: Donors) -> Donors:
        thumbnail = request.descriptor.thumbnail
        return {
            sample: descriptor
            for sample, descriptor in donors.items()
            if not self.checker.is_duplicate(request.sample, sample, (thumbnail, descriptor.thumbnail))
        }

    def _continue_draw(self, request: DonorRequest, count: int) -> Donors:
        donors: Donors = {}
        candidates = self.examples.iterate_candidates(request.sample, request.label, **self.options)
        for sample in self.examples.filter_by_prediction(candidates, request.label):
            donors |= self._remove_duplicates(request, {sample: self.descriptors.load([sample])[0]})
            if len(donors) == count:
                break
        return donors
