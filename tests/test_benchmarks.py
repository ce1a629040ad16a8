"""The benchmarks and the GPU check run outside the test suite, so a renamed function would break them unnoticed."""

import importlib
from pathlib import Path

import pytest

SCRIPTS_DIRECTORY = Path(__file__).parents[1] / "scripts"


@pytest.mark.parametrize("name", sorted(path.stem for path in SCRIPTS_DIRECTORY.glob("benchmarks/[!_]*.py")))
def test_benchmark_module_imports(name, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS_DIRECTORY)
    assert importlib.import_module(f"benchmarks.{name}").__name__ == f"benchmarks.{name}"
