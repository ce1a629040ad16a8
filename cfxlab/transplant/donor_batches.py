"""Stack the descriptors of many problems, whose numbers of donors differ."""

from collections.abc import Callable, Sequence
from itertools import batched

import torch
from torch import Tensor

from cfxlab.regions.alignment import DescriptorBatch
from cfxlab.transplant.problem import Problem
from cfxlab.utils.batching import get_batch_policy


def map_donor_batches(
    function: Callable[[Sequence[Problem], DescriptorBatch], Sequence[Tensor]], problems: Sequence[Problem]
) -> list[Tensor]:
    """Apply `function` to a few `problems` at a time, and concatenate each of its outputs.

    Every problem's donors are padded to the largest number among them.
    """
    donor_count = max(len(problem.donors) for problem in problems)
    batch_size = max(1, get_batch_policy(problems[0].network.device).aligned_donor_count // donor_count)
    outputs = []
    for batch in batched(problems, batch_size):
        groups = [[problem.query, *problem.donors] for problem in batch]
        outputs.append(function(batch, DescriptorBatch.from_descriptors(groups, donor_count)))
    return [torch.cat(parts) for parts in zip(*outputs, strict=True)]
