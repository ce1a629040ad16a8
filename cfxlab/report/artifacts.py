"""Write tables and figures to files, and return them for a sweep's report."""

import base64
import io
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from cfxlab.report.card import Picture
from cfxlab.report.page import Section
from cfxlab.report.tables import format_csv, format_latex
from cfxlab.utils.manifest import ManagedDirectory

FIGURE_DPI = 100

Table = tuple[list[str], list[list[Any]]]  # a header and rows


class ArtifactWriter:
    """Writes a sweep's `tables/` and `figures/`."""

    def __init__(self, directory: ManagedDirectory) -> None:
        self.directory = directory
        self.figures: dict[str, Path] = {}  # the path of each figure's PNG, by name

    def write_table(self, name: str, title: str, table: Table, text: str = "") -> Section:
        """Write a table as CSV and LaTeX, and return its report section. A table with no rows is not written.

        Args:
            name: The stem of the file names.
            title: The section's heading.
            table: The header and the rows.
            text: A paragraph above the table.
        """
        header, rows = table
        if not rows:
            return Section(title)
        self.directory.write(f"tables/{name}.csv", format_csv(header, rows))
        self.directory.write(f"tables/{name}.tex", format_latex(header, rows))
        return Section(title, text, header, rows)

    def write_figure(self, name: str, caption: str, figure: Figure) -> Picture:
        """Write `figure` as PDF and PNG files with the stem `name`, and return the PNG with `caption`."""
        for file_format in ("pdf", "png"):
            buffer = io.BytesIO()
            figure.savefig(buffer, format=file_format, dpi=FIGURE_DPI)
            path = f"figures/{name.replace('/', '.')}.{file_format}"
            self.directory.write(path, buffer.getvalue())
        self.figures[name] = self.directory.path / path
        return Picture(caption, "png", base64.b64encode(buffer.getvalue()).decode())
