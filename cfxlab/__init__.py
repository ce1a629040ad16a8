"""Counterfactual explanations, audits and repair for image classifiers."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cfxlab.api.cell_swap import CellSwap
    from cfxlab.api.geodesics import Geodesics
    from cfxlab.api.transplant import Transplant
    from cfxlab.audit.finding_list import Findings
    from cfxlab.audit.findings import Finding
    from cfxlab.cells.swap import swap_cells
    from cfxlab.errors import UserError
    from cfxlab.explanation import Explanation
    from cfxlab.models.loading.classifiers import load_classifier
    from cfxlab.models.loading.generators import load_generator
    from cfxlab.repair.method import Repaired
    from cfxlab.runs.storage.loader import Run, load_run

__all__ = [
    "CellSwap",
    "Explanation",
    "Finding",
    "Findings",
    "Geodesics",
    "Repaired",
    "Run",
    "Transplant",
    "UserError",
    "load_classifier",
    "load_generator",
    "load_run",
    "swap_cells",
]

# The module of each public name. Imports are lazy, so that `--help` and config errors never wait for torch.
_MODULES = {
    "CellSwap": "api.cell_swap",
    "Explanation": "explanation",
    "Finding": "audit.findings",
    "Findings": "audit.finding_list",
    "Geodesics": "api.geodesics",
    "Repaired": "repair.method",
    "Transplant": "api.transplant",
    "UserError": "errors",
    "Run": "runs.storage.loader",
    "load_classifier": "models.loading.classifiers",
    "load_run": "runs.storage.loader",
    "load_generator": "models.loading.generators",
    "swap_cells": "cells.swap",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'cfxlab' has no attribute {name!r}")
    return getattr(importlib.import_module(f"cfxlab.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
