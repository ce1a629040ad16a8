"""`UserError`, and functions that validate input and format error messages."""

import difflib
from collections.abc import Iterable

NO_UPPER_BOUND = 1e30  # finite, so that infinity is rejected
MAX_SUGGESTIONS = 3
MIN_SUGGESTION_SIMILARITY = 0.5
MAX_SUMMARY_LENGTH = 200


class UserError(ValueError):
    """Invalid input, with a message that says how to fix it. The command line prints it without a traceback."""


def require(condition: object, message: str) -> None:
    """Raise `UserError(message)` unless `condition` is true."""
    if not condition:
        raise UserError(message)


def require_number(
    name: str, value: object, low: float = 0, high: float = NO_UPPER_BOUND, integer: bool = False
) -> None:
    """Raise `UserError` unless a setting is a number in a range. NaN is rejected.

    Args:
        name: The setting's key, for the message.
        value: The setting's value.
        low: The inclusive lower bound.
        high: The inclusive upper bound.
        integer: Whether the value must be an integer.
    """
    try:
        is_in_range = not isinstance(value, bool | str) and low <= value <= high  # type: ignore[operator]
    except TypeError:
        is_in_range = False
    is_valid = is_in_range and (not integer or hasattr(value, "__index__"))
    expected_type = "a whole number" if integer else "a number"
    bounds = f"of at least {low:g}" if high == NO_UPPER_BOUND else f"from {low:g} to {high:g}"
    require(is_valid, f"{name} must be {expected_type} {bounds}, but is {value!r}.")


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the valid names closest to `name`, or an empty string if none is close."""
    matches = difflib.get_close_matches(name, list(valid_names), n=MAX_SUGGESTIONS, cutoff=MIN_SUGGESTION_SIMILARITY)
    return f" Did you mean {' or '.join(map(repr, matches))}?" if matches else ""


def summarize_error(error: BaseException) -> str:
    """Return the first line of an exception's message, to quote in a `UserError`."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:MAX_SUMMARY_LENGTH]
