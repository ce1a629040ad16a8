"""`predictions.csv`, and the escaping of CSV cells."""

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from cfxlab.data.base import Dataset, Sample
from cfxlab.errors import UserError
from cfxlab.report.predictions import COLUMNS, read_predictions, serialize_predictions
from cfxlab.report.tables import format_csv, parse_csv

SAMPLES = [
    Sample("=a.png", 0, "test", digest="0a", group="p1", attributes={"site": "@north", "label": "x"}),
    Sample("b,\n.png", 1, "test", digest="0b", group="p1", attributes={"site": "south"}),
    Sample("c.png", 2, "test", digest="0c"),
    Sample("d.png", 0, "test", digest="0d"),
]
LOGITS = np.log([[0.75, 0.25], [0.6, 0.4], [0.1, 0.9], [np.nan, 1]])


def serialize(**options):
    dataset = Dataset(["cat", "dog", "fox"], SAMPLES)
    return serialize_predictions(dataset, SAMPLES, ["cat, feline", "dog"], [0, 1, -1, 0], LOGITS, **options)


@given(st.lists(st.text("'=+-@ \t\r\n\",1a", max_size=4), min_size=2, max_size=2))
@example(["'=1", "=1"])
@example(["'-1", "-1"])
def test_parse_csv_any_text_reverses_format_csv(cells):
    assert parse_csv(format_csv(["a", "b"], [cells])) == [dict(zip("ab", cells, strict=True))]


def test_serialize_predictions_all_options_reads_in_pandas():
    content = serialize(
        is_counted=[True, False, True, True],
        cues=[["F1", "F3"], [], ["F2"], []],
        extra_columns={"prediction_before": ["dog"] * 4},
    )
    table = pd.read_csv(io.BytesIO(content)).astype(object).fillna("")
    assert list(table) == [*COLUMNS, "site", "attribute_label", "prediction_before"]
    assert table.to_numpy().tolist() == [
        ["'=a.png", "0a", "test", "p1", "cat, feline", "cat, feline", 0.75, True, True, "F1 F3", "'@north", "x", "dog"],
        ["b,\n.png", "0b", "test", "p1", "dog", "cat, feline", 0.6, False, False, "", "south", "", "dog"],
        ["c.png", "0c", "test", "", "fox", "dog", 0.9, "", False, "F2", "", "", "dog"],
        ["d.png", "0d", "test", "", "cat, feline", "", "", False, True, "", "", "", "dog"],
    ]


def test_read_predictions_written_file_restores_ids_and_flags(tmp_path):
    (tmp_path / "predictions.csv").write_bytes(serialize())
    rows = read_predictions(tmp_path / "predictions.csv")
    assert list(rows) == [sample.id for sample in SAMPLES]
    actual = [(row.is_correct, row.is_counted, row.group) for row in rows.values()]
    assert actual == [(True, True, "p1"), (False, True, "p1"), (None, False, None), (False, True, None)]


@pytest.mark.parametrize("content", [b"", b"image;label\na;b", b"\xff\xfe", b"image,label\na"])
def test_read_predictions_edited_file_raises_user_error(tmp_path, content):
    (tmp_path / "predictions.csv").write_bytes(content)
    with pytest.raises(UserError, match="corrupt or has been edited"):
        read_predictions(tmp_path / "predictions.csv")
