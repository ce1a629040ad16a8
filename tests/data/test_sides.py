"""Left and right keypoints form one part and swap in a mirrored image, however their names spell the side."""

import pytest

from cfxlab.data.base import Parts


@pytest.mark.parametrize(
    ("left", "right", "part"),
    [
        ("front_left_paw", "front_right_paw", "front_paw"),
        ("leftear", "rightear", "ear"),
        ("EarLeft", "EarRight", "Ear"),
        ("L_Eye", "R_Eye", "Eye"),
        ("LShoulder", "RShoulder", "Shoulder"),
        ("forepawL", "forepawR", "forepaw"),
        ("hand.l", "hand.r", "hand"),
        ("upright_left_fin", "upright_right_fin", "upright_fin"),
        ("Ear_Left", "ear_right", None),
    ],
)
def test_parts_named_opposite_sides_share_a_part_and_swap(left, right, part):
    parts = Parts.named([left, "nose", right])
    assert parts.get_mirror_indices() == [2, 1, 0]
    assert parts.parts == ([part, "nose", part] if part else ["Ear", "nose", "ear"])


def test_parts_named_side_without_counterpart_is_kept():
    names = ["cleft", "upright", "bright spot", "L1", "lip", "rip"]
    parts = Parts.named(names)
    assert parts.parts == names
    assert parts.get_mirror_indices() == list(range(len(names)))


def test_get_mirror_indices_name_with_two_sides_swaps_both():
    names = [f"{eye}_eye_{corner}_corner" for eye in ("left", "right") for corner in ("left", "right")]
    assert Parts.named(names).get_mirror_indices() == [3, 2, 1, 0]
