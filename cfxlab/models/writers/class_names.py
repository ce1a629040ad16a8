"""Update the class names that a model's files store, in the form in which they store them."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from cfxlab.errors import UserError
from cfxlab.models.classifier import Classifier
from cfxlab.models.loading.class_names import CLASS_KEYS, extract_class_names, parse_class_names

STORED_NAME_KEYS = (*CLASS_KEYS, "label2id")


def get_output_names(classifier: Classifier) -> list[str]:
    """Return a name for each output of the network. A single output has the name of the positive class."""
    has_single_output = classifier.adapter and classifier.adapter.output_count == 1
    return classifier.labels or classifier.classes[-1 if has_single_output else 0 :]


class ClassNameUpdater:
    """Replaces the class names in `content`, a checkpoint or a config, if they differ from the classifier's.

    Further lists, such as synonyms or the names of another head, are unchanged unless the main list is stale.
    """

    def __init__(self, classifier: Classifier, content: Mapping[str, Any]) -> None:
        names = get_output_names(classifier)
        self.names_by_count = {len(names): names}
        if not classifier.labels:  # a single output may be stored with the names of both classes
            self.names_by_count[len(classifier.classes)] = classifier.classes
        with suppress(UserError):  # the lists are ambiguous, so model.classes overrode them
            stored_names = extract_class_names(content) or []
            self.names_by_count.setdefault(len(stored_names), names)
            if not names or not stored_names or self.names_by_count[len(stored_names)] == stored_names:
                self.names_by_count = {}

    def update_value(self, value: Any) -> Any:
        """Return the current names in the form of `value`, or `value` itself if it holds no stale names."""
        stored_names = parse_class_names(value) or []
        names = self.names_by_count.get(len(stored_names))
        return _format_like(value, stored_names, names) if names and stored_names and names != stored_names else value

    def update_entries(self, entries: Mapping[str, Any]) -> dict[str, Any]:
        """Return a copy of `entries` with `update_value` applied to each that stores class names."""
        return {key: self.update_value(value) if key in STORED_NAME_KEYS else value for key, value in entries.items()}


def _format_like(template: Any, stored_names: Sequence[str], names: Sequence[str]) -> Any:
    """Return `names` as a sequence, a mapping with indices, or the JSON of one, as `template` holds `stored_names`."""
    if isinstance(template, str):
        return json.dumps(_format_like(json.loads(template), stored_names, names))
    if not isinstance(template, Mapping):
        return tuple(names) if isinstance(template, tuple) else list(names)
    is_keyed_by_name = set(map(str, template)) == set(stored_names) and (
        set(map(str, template.values())) != set(stored_names) or isinstance(next(iter(template)), str)
    )
    stored_indices = list(template.values() if is_keyed_by_name else template)
    first_index = min(int(float(index)) for index in stored_indices)
    pairs = [(type(stored_indices[0])(index), name) for index, name in enumerate(names, first_index)]
    return {name: index for index, name in pairs} if is_keyed_by_name else dict(pairs)
