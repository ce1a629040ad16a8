"""Parse split names, and decide which split is used for training."""

import re
import unicodedata
from collections.abc import Iterable
from types import MappingProxyType

SPLITS = MappingProxyType(
    {"train": "train", "training": "train", "test": "test", "testing": "test"}
    | dict.fromkeys(("val", "valid", "validation"), "val")
)
# These are not recognized as directory names, where they may be classes.
SPLIT_ALIASES = MappingProxyType(
    dict.fromkeys(("trn", "tr", "trainval"), "train")
    | dict.fromkeys(("dev", "validate", "eval", "evaluation"), "val")
    | dict.fromkeys(("tst", "te", "holdout", "heldout", "publictest", "privatetest"), "test")
)


def parse_split_name(name: str) -> str | None:
    """Map a name such as `Training set` or `val2017` to "train", "val" or "test", or to None if it is not a split."""
    letters = re.sub(r"[\W\d_]", "", unicodedata.normalize("NFKC", name).casefold())
    stem = re.sub(r"(set|data|split)$", "", letters)
    return SPLITS.get(stem) or SPLIT_ALIASES.get(stem)


def assign_split_roles(split_names: Iterable[str]) -> dict[str, str | None]:
    """Map each of a dataset's `split_names` ("train", "val" or "test") to a value of `Sample.split`.

    Without a train split, val is used for training. Every other split supplies queries. A single split maps to None,
    so that `prepare_dataset` divides it.
    """
    splits = set(split_names)
    if len(splits) < 2:
        return dict.fromkeys(splits)
    training_split = "train" if "train" in splits else "val"
    return {split: "train" if split == training_split else "test" for split in splits}
