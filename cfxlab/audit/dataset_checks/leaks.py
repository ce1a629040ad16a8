"""Find copies and groups that lie on both sides of the split, and copies that inflate the test split."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from cfxlab.audit.dataset_checks.issues import (
    MAX_EXAMPLE_COUNT,
    CheckInputs,
    DatasetIssue,
    format_count,
    format_fraction,
)
from cfxlab.data.base import Sample

MIN_BLOCKING_FRACTION = 0.25  # of the test images, or of those of one class
MIN_BLOCKING_COUNT = 5  # leaked test images in such a class
MIN_COMPARED_COUNT = 10  # images on each side of a comparison of accuracies
MIN_REPEATED_FRACTION = 0.1  # of the test images that repeat another one; fewer change an interval by under 6%

type Leak = tuple[list[Sample], list[Sample]]  # the test and the training samples of one cluster or group


def find_duplicate_leaks(inputs: CheckInputs) -> list[DatasetIssue]:
    """Report the test images that have a copy among the training images."""
    if not (leaks := _select_leaks(inputs.clusters)):
        return []
    summary, is_blocking = _summarize_leaks(inputs, leaks, "a copy among the training images")
    issue = DatasetIssue(
        kind="duplicates",
        sentence=summary,
        images=_list_ids(leaks),
        advice="Keep one copy of each image, then split, train and test again.",
        is_blocking=is_blocking,
        examples=_create_pairs(inputs, [(f"Pair {rank}", leak) for rank, leak in enumerate(leaks, 1)]),
    )
    return [issue]


def find_group_leaks(inputs: CheckInputs) -> list[DatasetIssue]:
    """Report the test images whose group also has training images."""
    groups = defaultdict(list)
    for sample in inputs.dataset.samples:
        if sample.group is not None:
            groups[sample.group].append(sample)
    if not (leaks := _select_leaks(groups.values())):
        return []
    summary, is_blocking = _summarize_leaks(inputs, leaks, "training images in the same group")
    issue = DatasetIssue(
        kind="group_leak",
        sentence=f"The split divides {len(leaks):,} of the {len(groups):,} groups. {summary}",
        images=_list_ids(leaks),
        advice="Put each group on one side of the split, then train and test again.",
        is_blocking=is_blocking,
        examples=_create_pairs(inputs, [(f"Group {leak[0][0].group}", leak) for leak in leaks]),
    )
    return [issue]


def find_repeated_test_images(inputs: CheckInputs) -> list[DatasetIssue]:
    """Report copies within the test split, if there are enough to overstate its size."""
    clusters = [[sample for sample in cluster if sample.split == "test"] for cluster in inputs.clusters]
    clusters = sorted((cluster for cluster in clusters if len(cluster) > 1), key=len, reverse=True)
    repeated_count = sum(len(cluster) - 1 for cluster in clusters)
    test_count = len(inputs.dataset.split("test"))
    if not clusters or repeated_count < MIN_REPEATED_FRACTION * test_count:
        return []
    issue = DatasetIssue(
        kind="duplicates",
        sentence=f"The {test_count:,} test images hold only {test_count - repeated_count:,} distinct ones.",
        images=[sample.id for cluster in clusters for sample in cluster],
        advice="Keep one copy of each image, so that every image has the same weight in the accuracy.",
        examples=[
            inputs.create_example(sample, f"Pair {rank}, of {len(cluster):,} copies")
            for rank, cluster in enumerate(clusters[: MAX_EXAMPLE_COUNT // 2], 1)
            for sample in cluster[:2]
        ],
    )
    return [issue]


def _select_leaks(units: Iterable[Sequence[Sample]]) -> list[Leak]:
    """Return the `units` that have samples in both splits, those with the most test samples first."""
    sides = [
        ([sample for sample in unit if sample.split == "test"], [sample for sample in unit if sample.split == "train"])
        for unit in units
    ]
    return sorted(filter(all, sides), key=lambda leak: -len(leak[0]))


def _summarize_leaks(inputs: CheckInputs, leaks: Sequence[Leak], relative: str) -> tuple[str, bool]:
    """Return sentences about the test images that have `relative`, and whether these invalidate the accuracy."""
    test_samples = inputs.dataset.split("test")
    leaked = {sample for test_side, _ in leaks for sample in test_side}
    verb = "has" if len(leaked) == 1 else "have"
    sentences = [f"{format_count(len(leaked), len(test_samples), 'test images')} {verb} {relative}."]

    class_sizes = Counter(inputs.labels[sample] for sample in test_samples if sample in inputs.labels)
    leaked_counts = Counter(inputs.labels[sample] for sample in leaked if sample in inputs.labels)
    fractions = {
        label: count / class_sizes[label]
        for label, count in sorted(leaked_counts.items())
        if count >= MIN_BLOCKING_COUNT
    }
    is_severe = len(leaked) >= MIN_BLOCKING_FRACTION * len(test_samples)
    if fractions and fractions[worst := max(fractions, key=fractions.__getitem__)] >= MIN_BLOCKING_FRACTION:
        is_severe = True
        sentences.append(f"In {inputs.class_names[worst]}, {leaked_counts[worst]:,} of {class_sizes[worst]:,} do.")

    outcomes = defaultdict(list)
    for sample in test_samples:
        if sample in inputs.labels and sample in inputs.predictions:
            outcomes[sample in leaked].append(inputs.labels[sample] == inputs.predictions[sample])
    if min(len(outcomes[True]), len(outcomes[False])) >= MIN_COMPARED_COUNT:
        on_leaked, on_others = (format_fraction(sum(outcomes[key]), len(outcomes[key])) for key in (True, False))
        sentences.append(f"The model's accuracy is {on_leaked} on the {len(leaked):,}, and {on_others} on the others.")
    if any(sample.is_split_drawn for sample in leaked):
        sentences.append("cfxlab drew this split; any other random split would leak at about the same rate.")
    return " ".join(sentences), is_severe


def _list_ids(leaks: Sequence[Leak]) -> list[str]:
    return [sample.id for test_side, training_side in leaks for sample in (*test_side, *training_side)]


def _create_pairs(inputs: CheckInputs, named_leaks: Sequence[tuple[str, Leak]]) -> list[tuple[Sample, str]]:
    return [
        inputs.create_example(side[0], f"{name}, {split} image")
        for name, leak in named_leaks[: MAX_EXAMPLE_COUNT // 2]
        for split, side in zip(("test", "training"), leak, strict=True)
    ]
