"""Calling the functions that a config names."""

from typing import TYPE_CHECKING

from cfxlab.core.runtime import call_with_context

if TYPE_CHECKING:
    from decimal import Decimal


def test_call_with_context_type_checking_annotations_passes_named_arguments():
    def double(amount: Decimal) -> Decimal:
        return 2 * amount

    assert call_with_context(double, {"amount": 4, "other": 1}) == 8
