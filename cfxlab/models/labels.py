"""Map a dataset's labels, and names given by the user, to a model's classes.

A multi-label model is explained one label at a time. Label X is then exposed as the two classes "no X" and "X".
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from cfxlab.data.base import Dataset, Sample
from cfxlab.data.names import find_matching_names, format_class_name, match_names, normalize_name
from cfxlab.data.synsets import get_imagenet_synset_ids, get_synset_id, get_synset_lemmas
from cfxlab.errors import UserError, format_suggestion, require

NO_CLASS = -1  # for an image whose label matches no class of the model, or on which the model returns NaN
# Libraries spell some of ImageNet's names differently from WordNet, as in "crane (bird)".
MIN_IMAGENET_NAME_FRACTION = 0.5


def get_binary_class_names(label: str) -> list[str]:
    """Return the class names "no X" and "X" for the label X."""
    return [f"no {format_class_name(label)}", label]


def find_matching_classes(requested_name: str, classes: Sequence[str]) -> list[int]:
    """Return the indices of the `classes` that match a name, a WordNet id, or a synonym as in "tench, Tinca tinca"."""
    if matches := find_matching_names(requested_name, classes):
        return matches
    if synset_id := get_synset_id(requested_name):
        return list(_match_synsets([synset_id], classes).values())
    synonym = normalize_name(requested_name)
    return [index for index, name in enumerate(classes) if synonym in _get_synonyms(name)]


def find_label_index(requested_name: str, labels: Sequence[str]) -> int:
    """Return the index of the label that "X" or "no X" refers to. A label that is itself named "no X" has priority."""
    matches = find_matching_classes(requested_name, labels)
    if not matches:
        negated_names = [get_binary_class_names(label)[0] for label in labels]
        matches = find_matching_classes(requested_name, negated_names)
    if not matches:
        suggestion = format_suggestion(requested_name, map(format_class_name, labels))
        raise UserError(f"The model has no label {requested_name!r}.{suggestion}")
    alternatives = " or ".join(repr(labels[index]) for index in matches)
    require(len(matches) == 1, f"{requested_name!r} may mean the label {alternatives}. Give the full name.")
    return matches[0]


def match_labels(labels: Sequence[str], classes: Sequence[str]) -> list[int | None]:
    """Return the index into `classes` of each of a dataset's `labels`, or None if it has no match or is ambiguous.

    For the classes "no X" and "X", if X is among `labels`, every other label maps to "no X".
    """
    indices = match_names(labels, classes)
    if None in indices:
        indices_by_synset = _match_synsets(list(filter(None, map(get_synset_id, labels))), classes)
        indices_by_synonym = _index_synonyms(classes)
        for label_index, label in enumerate(labels):
            if indices[label_index] is None:
                matches = indices_by_synonym.get(normalize_name(label), [])
                unique_match = matches[0] if len(matches) == 1 else None
                indices[label_index] = indices_by_synset.get(get_synset_id(label) or "", unique_match)
    if _is_binary_label(classes) and 1 in indices:
        return [int(index == 1) for index in indices]
    return indices


def map_labels_to_classes(classes: Sequence[str], dataset: Dataset) -> dict[int | None, int]:
    """Return the index into `classes` for each label of `dataset` that matches one."""
    return {label: index for label, index in enumerate(match_labels(dataset.classes, classes)) if index is not None}


def map_label_names(labels: Sequence[str], classes: Sequence[str]) -> dict[str, str]:
    """Return the name in `classes` for each of a dataset's `labels` that matches one."""
    pairs = zip(labels, match_labels(labels, classes), strict=True)
    return {label: classes[index] for label, index in pairs if index is not None}


def create_true_label_getter(classes: Sequence[str], dataset: Dataset) -> Callable[[Sample], int]:
    """Create a function that returns a sample's true label as an index into `classes`, or `NO_CLASS`."""
    indices = map_labels_to_classes(classes, dataset)
    positive_labels = {label for label, index in indices.items() if index == 1} if _is_binary_label(classes) else set()

    def get_true_label(sample: Sample) -> int:
        if positive_labels and sample.labels is not None:
            if positive_labels & sample.uncertain_labels:
                return NO_CLASS
            return int(not positive_labels.isdisjoint(sample.labels))
        return indices.get(sample.label, NO_CLASS)

    return get_true_label


def _is_binary_label(classes: Sequence[str]) -> bool:
    return len(classes) == 2 and list(classes) == get_binary_class_names(classes[1])


def _get_synonyms(name: str) -> set[str]:
    """Return the normalized lemmas of the WordNet id in `name`, or else the comma-separated parts of `name`."""
    return set(map(normalize_name, get_synset_lemmas(name) or name.split(", ")))


def _index_synonyms(classes: Sequence[str]) -> dict[str, list[int]]:
    """Return the indices of the `classes` that have each normalized synonym."""
    indices = defaultdict(list)
    for index, name in enumerate(classes):
        for synonym in _get_synonyms(name):
            indices[synonym].append(index)
    return dict(indices)


def _match_synsets(synset_ids: Sequence[str], classes: Sequence[str]) -> dict[str, int]:
    """Return the index into `classes` for each of `synset_ids` that identifies exactly one class."""
    if not synset_ids:
        return {}
    class_ids = _get_class_synset_ids(classes)
    indices_by_id = {synset_id: index for index, synset_id in enumerate(class_ids) if synset_id}
    # A class without a known id matches by name. Homonyms, such as the two synsets named "crane", match nothing.
    indices_by_synonym = _index_synonyms(classes)
    matches_by_name = {}
    for synset_id in set(synset_ids) - indices_by_id.keys():
        lemmas = _get_synonyms(synset_id)
        candidates = {index for lemma in lemmas for index in indices_by_synonym.get(lemma, []) if not class_ids[index]}
        matches = [index for index in candidates if _get_synonyms(classes[index]) <= lemmas]
        if len(matches) == 1:
            matches_by_name[synset_id] = matches[0]
    counts = Counter(matches_by_name.values())
    indices_by_id |= {synset_id: index for synset_id, index in matches_by_name.items() if counts[index] == 1}
    return {synset_id: indices_by_id[synset_id] for synset_id in synset_ids if synset_id in indices_by_id}


def _get_class_synset_ids(classes: Sequence[str]) -> Sequence[str | None]:
    """Return each class's WordNet id: the one in its name, or that of its index if they are in ImageNet's order."""
    class_ids = list(map(get_synset_id, classes))
    imagenet_ids = get_imagenet_synset_ids()
    offset = len(classes) - len(imagenet_ids)
    if any(class_ids) or offset not in (0, 1):  # TensorFlow's models start with a background class
        return class_ids
    pairs = zip(classes[offset:], imagenet_ids, strict=True)
    match_count = sum(not _get_synonyms(name).isdisjoint(_get_synonyms(synset_id)) for name, synset_id in pairs)
    is_imagenet_order = match_count > MIN_IMAGENET_NAME_FRACTION * len(imagenet_ids)
    return [*class_ids[:offset], *imagenet_ids] if is_imagenet_order else class_ids
