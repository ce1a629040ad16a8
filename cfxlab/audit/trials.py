"""Choose the images on which a cue is tested, and their donors."""

from collections.abc import Collection, Sequence
from itertools import compress, cycle

import numpy as np

from cfxlab.audit.cues.base import Cue
from cfxlab.audit.significance import Trial
from cfxlab.data.base import Sample

ADDITION_COUNT_RANGE = (16, 32)
ADDITIONS_PER_TEST_SAMPLE = 1.2  # of the cue's class, within that range
PART_ADDITION_COUNT = 12  # the effect of a part of the object is large
MIN_CUE_FREE_COUNT = 10
MIN_DONOR_COUNT = 3  # test samples that contain a cue, for it to be tested
MIN_HELD_OUT_DONOR_COUNT = 5  # from which on no training image is a donor


def select_donors(cue: Cue, positives: Sequence[Sample], held_out: Collection[Sample]) -> list[Sample]:
    """Return the `positives` that contain `cue`: only those in `held_out`, if there are enough.

    A model may have memorized a training image, whose pixels would then count for its class whatever they show.
    """
    donors = cue.select_containing(positives)
    held_out_donors = [sample for sample in donors if sample in held_out]
    return held_out_donors if len(held_out_donors) >= MIN_HELD_OUT_DONOR_COUNT else donors


def select_cue_free(cue: Cue, negatives: Sequence[Sample]) -> list[Sample]:
    """Return the `negatives` that lack `cue`, or all of them if too few do. A control must not carry the cue."""
    cue_free = list(compress(negatives, ~cue.detect(negatives)))
    return cue_free if len(cue_free) >= min(MIN_CUE_FREE_COUNT, len(negatives)) else list(negatives)


def get_addition_count(cue: Cue, positive_count: int) -> int:
    """Return the number of images that `cue` is added to, if its class has `positive_count` test samples."""
    return (
        PART_ADDITION_COUNT
        if cue.on_object
        else int(np.clip(ADDITIONS_PER_TEST_SAMPLE * positive_count, *ADDITION_COUNT_RANGE))
    )


def plan_additions(donors: Sequence[Sample], negatives: Sequence[Sample], count: int) -> list[Trial]:
    """Pair each of `count` `negatives` with one of `donors`, and with another negative for its control."""
    return list(map(Trial, negatives[:count], cycle(donors), [*negatives[1:], *negatives[:1]]))


def plan_removals(samples: Sequence[Sample], negatives: Sequence[Sample], count: int) -> list[Trial]:
    """Pair each of `count` `samples`, which contain a cue, with the next one and with one of `negatives`."""
    return list(map(Trial, samples[:count], [*samples[1:], *samples[:1]], cycle(negatives)))
