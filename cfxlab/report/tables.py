"""Format tables for the terminal, CSV and LaTeX, escaping anything that would be read as markup or a formula."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from cfxlab.utils.console import console
from cfxlab.utils.secrets import redact

_LATEX_ESCAPES = str.maketrans({character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}", "–": "--", "\n": " ",
})  # fmt: skip
# Text that already looks escaped matches too, so that the escaping can be reversed.
_FORMULA_PREFIX = re.compile(r"'*(\s*[=+\-@]|[\t\r])")
_SIGNED_NUMBER = re.compile(r"[+-][\d.]+(e[+-]?\d+)?%?")


def format_csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Format a table as CSV. Text that a spreadsheet would evaluate as a formula is prefixed with an apostrophe."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(_escape_formula, row) for row in (header, *rows))
    return buffer.getvalue()


def parse_csv(text: str) -> list[dict[str, str]]:
    """Parse the output of `format_csv` into its rows by column name, without the apostrophes that it added."""
    header, *rows = (list(map(_unescape_formula, row)) for row in csv.reader(io.StringIO(text, newline="")) if row)
    return [dict(zip(header, row, strict=True)) for row in rows]


def format_latex(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Format a table as a `tabular` environment, with every special character escaped."""
    lines = [" & ".join(str(cell).translate(_LATEX_ESCAPES) for cell in row) + r" \\" for row in (header, *rows)]
    opening = r"\begin{tabular}{" + "l".ljust(len(header), "r") + "}"
    return "\n".join([opening, r"\hline", lines[0], r"\hline", *lines[1:], r"\hline", r"\end{tabular}", ""])


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Print a table without its empty columns."""
    column_indices = [index for index in range(len(header)) if any(row[index] != "" for row in rows)]
    table = Table(*(Column(Text(header[index]), overflow="fold") for index in column_indices), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(Text(redact(str(row[index]))) for index in column_indices))
    console.print(table, soft_wrap=False)


def _needs_escaping(cell: Any) -> bool:
    return isinstance(cell, str) and bool(_FORMULA_PREFIX.match(cell)) and not _SIGNED_NUMBER.fullmatch(cell)


def _escape_formula(cell: Any) -> Any:
    return "'" + cell if _needs_escaping(cell) else cell


def _unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _needs_escaping(cell[1:]) else cell
