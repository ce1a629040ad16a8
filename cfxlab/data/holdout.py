"""Draw the test split of the samples that have none."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from cfxlab.data.base import Sample
from cfxlab.errors import require
from cfxlab.utils.cache import compute_hash

type LabelCounts = Counter[int | None]


def assign_splits(samples: Sequence[Sample], test_fraction: float) -> None:
    """Hold out about `test_fraction` of each class among the `samples` without a split, and never divide a group.

    The ids and groups determine the split, so it is the same on every machine.
    """
    group_splits = {sample.group: "test" for sample in samples if sample.split == "test"}
    group_splits |= {sample.group: "train" for sample in samples if sample.split == "train"}
    members = defaultdict(list)
    for sample in samples:
        if sample.split is None and sample.group is not None:
            sample.split = group_splits.get(sample.group)
        if sample.split is None:
            key = compute_hash(sample.id) if sample.group is None else compute_hash("group", sample.group)
            members[key].append(sample)
    units = [members[key] for key in sorted(members)]
    is_test = _select_test_units([Counter(sample.label for sample in unit) for unit in units], test_fraction)
    for unit, is_test_unit in zip(units, is_test, strict=True):
        for sample in unit:
            sample.split = "test" if is_test_unit else "train"
            sample.is_split_drawn = True
    require(
        all(len(unit) == 1 for unit in units) or any(sample.split == "test" for sample in samples),
        f"dataset.group_column has {len(units):,} groups, and none can be held out without losing a class from "
        "training. Choose a column with several groups in each class, or set dataset.test_share=1.",
    )


def _select_test_units(units: Sequence[LabelCounts], test_fraction: float) -> list[bool]:
    """Greedily select each unit that brings the classes' test counts closer to their targets."""
    totals: LabelCounts = Counter()
    for unit in units:
        totals.update(unit)
    targets = {label: max(1, round(total * test_fraction)) if total > 1 else 0 for label, total in totals.items()}
    test_counts: LabelCounts = Counter()
    is_test = [False] * len(units)

    def try_select(index: int) -> None:
        """Select a unit, unless it holds the last training images of a class that should keep some."""
        unit = units[index]
        is_last = (0 < targets[label] < totals[label] == test_counts[label] + unit[label] for label in unit)
        if not any(is_last):
            test_counts.update(unit)
            is_test[index] = True

    for index, unit in enumerate(units):
        # The decrease in the sum of the classes' squared deviations, each relative to the size of its class.
        gain = sum(
            count * (2 * (targets[label] - test_counts[label]) - count) / totals[label] ** 2
            for label, count in unit.items()
        )
        if gain > 0:
            try_select(index)
    # A class whose groups are all far larger than its target gets its smallest one.
    if missing := {label for label, target in targets.items() if target and not test_counts[label]}:
        for index in sorted(range(len(units)), key=lambda index: units[index].total()):
            if not is_test[index] and any(label in missing and not test_counts[label] for label in units[index]):
                try_select(index)
    return is_test
