"""Look up the WordNet ids, such as `n02971356`, by which ImageNet names its classes. The tables are timm's."""

import re
from functools import cache
from typing import Any

# An id, alone or before a name: `n02085620`, `n02085620-Chihuahua` or `n01440764 tench, Tinca tinca`.
SYNSET_PATTERN = re.compile(r"(n\d{8})(?:[-_\s].+)?")


def get_synset_id(name: str) -> str | None:
    """Return the WordNet id that the class `name` consists of or starts with, or None."""
    match = SYNSET_PATTERN.fullmatch(name)
    return match[1] if match else None


def get_synset_lemmas(name: str) -> list[str]:
    """Return the synonyms of the WordNet id in `name`, the most common first. An unknown id has none."""
    synset_id = get_synset_id(name)
    try:
        return _load_imagenet_info().label_name_to_description(synset_id).split(", ") if synset_id else []
    except KeyError:
        return []


def get_imagenet_synset_ids() -> list[str]:
    """Return the WordNet ids of ImageNet's 1,000 classes, in the standard order of a model's outputs."""
    return list(_load_imagenet_info().label_names())


def replace_synset_id(name: str) -> str:
    """Return the first lemma if `name` is only a WordNet id, and otherwise `name`."""
    return next(iter(get_synset_lemmas(name)), name) if get_synset_id(name) == name else name


@cache
def _load_imagenet_info() -> Any:
    from timm.data import ImageNetInfo  # imports torch

    return ImageNetInfo()
