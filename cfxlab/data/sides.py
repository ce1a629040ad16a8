"""Pair the left and right keypoints of a part by their names."""

import re
from collections.abc import Sequence

from cfxlab.data.names import normalize_unnumbered_name

# "left" or "right" anywhere in a name, or their initial as a word of its own: `l_ear`, `LEar` or `earL`.
SIDE_PATTERN = re.compile(r"(?i:left|right)|(?<![A-Za-z])[LRlr](?![a-z])|(?<=[a-z])[LR](?![a-z])")
SEPARATORS = " _-."
OPPOSITE_SIDES = {"left": "right", "right": "left", "l": "r", "r": "l"}


def pair_sides(names: Sequence[str]) -> list[tuple[int, str]]:
    """Return, for each keypoint name, the index of its counterpart and its name without the side.

    A side counts only if `names` also has the opposite one, so `upright` and `cleft` have none. A name without a
    counterpart gets its own index, and is unchanged.
    """
    indices = {_normalize_keypoint_name(name): index for index, name in enumerate(names)}
    pairs = []
    for index, name in enumerate(names):
        pairs.append((index, name))
        matches = list(SIDE_PATTERN.finditer(name))
        # All sides swap in `left_eye_left_corner`, but only one does in `upright_left_fin`.
        for sides in [matches, *([match] for match in matches)] if matches else []:
            opposite_name = name
            part = name
            for match in reversed(sides):
                start, end = match.span()
                opposite_name = opposite_name[:start] + OPPOSITE_SIDES[match[0].lower()] + opposite_name[end:]
                part = part[:start] + part[end:].lstrip(SEPARATORS)
            if (opposite_index := indices.get(_normalize_keypoint_name(opposite_name))) is not None:
                pairs[index] = (opposite_index, part.rstrip(SEPARATORS) or name)
                break
    return pairs


def _normalize_keypoint_name(name: str) -> str:
    return " ".join(normalize_unnumbered_name(name).replace("-", " ").split())
