import pytest

from cfxlab.cells.declaration import CELL_SWAPS
from cfxlab.errors import UserError
from cfxlab.study.objectives import parse_objectives


def test_parse_objectives_sign_overrides_metric_direction():
    expected = {"same_kp": "maximize", "edits": "minimize", "near_kp": "minimize", "custom": "maximize"}
    assert parse_objectives(["same_kp", "edits", "-near_kp", "+custom"], CELL_SWAPS.create_catalog()) == expected


def test_parse_objectives_unsigned_unknown_metric_is_rejected():
    with pytest.raises(UserError, match=r"write \+custom or -custom"):
        parse_objectives(["custom"], CELL_SWAPS.create_catalog())
