"""Parse the rows, numbers and flags of CSV files in any common dialect."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from cfxlab.errors import UserError, require, summarize_error
from cfxlab.utils.files import read_text

SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 50  # above a CSV file's header
MISSING_VALUES = ("", "-", "na", "n/a", "#n/a", "nan", "null", "none")
TRUE_VALUES = ("true", "t", "yes", "y", "visible")
FALSE_VALUES = ("false", "f", "no", "n", "hidden", "occluded", "invisible")


@dataclass(frozen=True)
class CsvText:
    """The text of a CSV file whose separator is not yet known."""

    path: Path
    text: str

    @classmethod
    def read(cls, path: Path) -> CsvText:
        """Read `path` in any encoding that `read_text` supports."""
        return cls(path, read_text(path).replace("\0", ""))  # fixed-width exports pad their cells with NUL

    def iterate_rows(self, separator: str) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and the stripped cells of each row that is neither empty nor a Markdown fence."""
        reader = csv.reader(io.StringIO(self.text, newline=None), delimiter=separator, skipinitialspace=True)
        try:
            for row in reader:
                if any(cells := [cell.strip() for cell in row]) and not cells[0].startswith("```"):
                    yield reader.line_num, cells
        except csv.Error as error:
            raise UserError(f"{self.path} is not a CSV file: {summarize_error(error)}") from error

    def read_first_rows(self, separator: str, row_count: int) -> list[list[str]]:
        """Return the first `row_count` rows, or an empty list if they can't be parsed with this `separator`."""
        try:
            return [cells for _, cells in islice(self.iterate_rows(separator), row_count)]
        except UserError:  # with the wrong separator, a quote can appear unclosed
            return []


def parse_flag(value: object, location: str) -> int | None:
    """Parse a flag written as a number, a boolean or a word. `location` prefixes the error message.

    Returns:
        0 for false, 2 for true, 0, 1 or 2 for those numbers, and None for a missing value.
    """
    text = re.sub(r"[.,]0+$", "", str(value).strip().casefold())
    if text in MISSING_VALUES:
        return None
    require(
        text in ("0", "1", "2", *TRUE_VALUES, *FALSE_VALUES),
        f"{location}: a flag must be 0, 1, 2, true or false, but is {value!r}.",
    )
    return 2 if text in TRUE_VALUES else 0 if text in FALSE_VALUES else int(text)


def parse_number(text: str, location: str, separator: str) -> float:
    """Parse a number with a decimal point or comma, or return NaN for a missing value.

    Args:
        text: The cell.
        location: The file and line, for error messages.
        separator: The file's column separator, which determines its likely thousands separator.
    """
    if text.casefold() in MISSING_VALUES:
        return math.nan
    text = re.sub(r"(?<=\d) (?=\d{3}\b)", "", unicodedata.normalize("NFKC", text))  # "1 020" with any Unicode space
    # Spreadsheets that separate with semicolons write decimal commas, and may group thousands with a point.
    thousands_separator = r"\." if separator == ";" else ","
    is_ambiguous = re.fullmatch(rf"[1-9]\d?{thousands_separator}\d{{3}}", text)
    require(
        not is_ambiguous,
        f"{location}: {text!r} may be thousands or a fraction. Save it with commas between columns and no grouping.",
    )
    try:
        return float(text.replace(",", ".").replace("−", "-"))
    except ValueError:
        raise UserError(f"{location}: {text!r} is not a number.") from None
