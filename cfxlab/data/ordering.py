"""Order samples so that any prefix covers the classes evenly."""

from collections import Counter
from collections.abc import Sequence

from cfxlab.data.base import Sample
from cfxlab.utils.cache import compute_hash


def interleave_classes(samples: Sequence[Sample], seed: int) -> list[Sample]:
    """Shuffle `samples` and order them round-robin by class, so that any slice covers the classes evenly."""
    class_counts: Counter[int | None] = Counter()
    index_in_class = {}
    for sample in sorted(samples, key=lambda sample: compute_hash(seed, sample.id)):
        index_in_class[sample] = class_counts[sample.label]
        class_counts[sample.label] += 1
    return sorted(index_in_class, key=index_in_class.__getitem__)
