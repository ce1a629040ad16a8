"""The decision rules of the preprocessing search, on candidates with prescribed errors."""

import numpy as np
import pytest

from cfxlab.models.adapters.preprocess_search import CandidateSearch

SIDES = (224, 256, 384, 160, 128, 64)
LABELS = np.arange(100) % 2


def run_search(errors_by_side):
    """Return the selected side or None, and the number of predictions. An unlisted side is always wrong."""
    evaluated = set()

    def predict(index, image_indices):
        errors = errors_by_side.get(SIDES[index[1]], range(100))
        evaluated.update((index, image_index) for image_index in image_indices)
        return np.eye(2)[[LABELS[image_index] ^ (image_index in errors) for image_index in image_indices]]

    sides = {(0, position, 0): side for position, side in enumerate(SIDES)}
    position, _, rival_position = CandidateSearch(sides, predict, LABELS).select_candidate()
    return SIDES[position] if rival_position < 0 else None, len(evaluated)


def test_select_candidate_larger_sizes_tie_confirms_default_with_few_predictions():
    side, prediction_count = run_search({224: range(8), 256: range(6), 384: range(4, 12), 160: range(9)})
    assert side == 224
    assert prediction_count < 200


@pytest.mark.parametrize(
    ("errors_by_side", "expected"),
    [
        ({224: range(14), 128: range(2)}, 128),
        ({224: range(14), 256: range(2)}, 256),
        ({224: range(2), 128: range(3)}, None),
        (dict.fromkeys(SIDES, ()), None),
        (dict.fromkeys(SIDES, range(0, 100, 2)), None),
    ],
)
def test_select_candidate_unconfirmed_default_selects_best_or_none(errors_by_side, expected):
    assert run_search(errors_by_side)[0] == expected
