"""Class names, and their numeric prefixes."""

import json

import pytest

from cfxlab.data.names import find_matching_names, format_class_name, format_class_names, normalize_unnumbered_name
from cfxlab.models.loading.class_names import extract_class_names, read_classes


@pytest.mark.parametrize(
    "names",
    [
        ["10 euro", "20 euro", "5 euro"],
        ["1 euro", "2 euro"],
        ["1 star", "2 stars", "3 stars"],
        ["1 cent", "2 cent", "1 euro", "2 euro"],
        ["50 cent", "2 euro", "5 dollars"],
        ["2 wheeler", "4 door"],
        ["1,000 yen", "2,000 yen"],
        ["0.5 litre", "1.5 litres"],
        ["1. Klasse", "2. Klasse"],
        ["7 up", "cola"],
        ["10", "2"],
    ],
)
def test_read_classes_with_numeric_names_keeps_numbers(tmp_path, names):
    (tmp_path / "names.txt").write_text("\n".join(names))
    assert read_classes(tmp_path / "names.txt") == names


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("0 cat\n1 dog", ["cat", "dog"]),
        ("2 dog\n1 cat", ["cat", "dog"]),
        ("0: cat\n1: dog", ["cat", "dog"]),
        ("1,cat\n2,dog", ["cat", "dog"]),
        ("7\tdog\n3\tcat", ["cat", "dog"]),
        ("0 10 euro\n1 20 euro", ["10 euro", "20 euro"]),
        ("5 005.Auklet\n17 017.Cardinal", ["005.Auklet", "017.Cardinal"]),
        ("\n".join(f"{n} {name}" for n, name in enumerate("abcdefghijka")), list("abcdefghijka")),
    ],
)
def test_read_classes_with_index_prefixes_drops_them(tmp_path, text, names):
    (tmp_path / "names.txt").write_text(text)
    assert read_classes(tmp_path / "names.txt") == names


@pytest.mark.parametrize(
    "stored",
    [
        ["20", "10", "5"],
        [20, 10, 5],
        {"10": 1, "20": 0, "5": 2},
        {"10": "1", "20": "0", "5": "2"},
        {"10": 2.0, "20": 1.0, "5": 3.0},
        {1: 10, 0: 20, 2: 5},
        {"1": "10", "0": "20", "2": "5"},
    ],
)
def test_read_classes_with_numeric_mapping_orders_by_index(tmp_path, stored):
    assert extract_class_names({"id2label": stored}) == ["20", "10", "5"]
    for content in (stored, {"classes": stored}):
        (tmp_path / "names.json").write_text(json.dumps(content))
        assert read_classes(tmp_path / "names.json") == ["20", "10", "5"]


def test_read_classes_with_class_named_like_key_keeps_it(tmp_path):
    (tmp_path / "names.json").write_text('{"classes": 1, "meta": 0}')
    assert read_classes(tmp_path / "names.json") == ["meta", "classes"]


def test_format_class_name_with_numbers_drops_only_catalog_prefix():
    assert [format_class_name(name) for name in ("030.Fish_Crow", "200.Yellowthroat")] == ["Fish Crow", "Yellowthroat"]
    for name in ("10 euro", "1.5 litre", "2.Liga", "1. Klasse", "2024.spring", "100. birthday"):
        assert format_class_name(name) == name
    assert format_class_names(["001.Gull", "002.Gull", "003.Sooty_Tern"]) == ["001.Gull", "002.Gull", "Sooty Tern"]
    assert (
        normalize_unnumbered_name("1. Klasse") != normalize_unnumbered_name("2. Klasse")
        and normalize_unnumbered_name("001.Fish_Crow") == "fish crow"
    )


@pytest.mark.parametrize(
    ("requested", "expected"),
    [
        ("fish crow", [0]),
        ("30.FISH_CROW", [0]),
        ("2.liga", [2]),
        ("3.Liga", []),
        ("liga", [1, 2]),
        ("10_Euro", [3]),
        ("20 euro", []),
        ("1 red", [4]),
        ("Red", [5]),
    ],
)
def test_find_matching_names_with_variants_returns_indices(requested, expected):
    names = ["030.Fish_Crow", "1.Liga", "2.Liga", "10 euro", "red", "Red"]
    assert find_matching_names(requested, names[:5] if requested == "1 red" else names) == expected
