"""An audit's findings as Python callers receive them."""

import json
from pathlib import Path
from typing import Any

from cfxlab.audit.findings import Finding
from cfxlab.audit.report import AuditReport
from cfxlab.errors import UserError, require
from cfxlab.report.card import FIGURE_FORMATS, Card, Picture
from cfxlab.report.page import Section, render_page, render_sections
from cfxlab.utils.files import write_atomic

MAX_FIGURE_FINDINGS = 4


class Findings(list[Finding]):
    """An audit's findings, context first. A notebook renders its whole report as HTML."""

    def __init__(self, report: AuditReport) -> None:
        super().__init__(report.findings)
        self.report = report

    @property
    def verdict(self) -> str:
        """The sentences that open the report."""
        return self.report.verdict

    @property
    def metrics(self) -> dict[str, Any]:
        """The accuracy, the worst recall, the largest effect and the other entries of `metrics.json`."""
        return self.report.compute_metrics()

    def save(self, path: str | Path) -> None:
        """Write the audit to a file or a directory.

        Args:
            path: Its suffix selects the format: `.html` for the report, `.json` for the content of `findings.json`
                without masks, or `.png`, `.jpg`, `.pdf` or `.svg` for a figure of the first findings. A path with no
                suffix is a new directory for all of an audit's files, which `audit=` accepts.

        Raises:
            UserError: If the suffix is none of these, or the directory is not empty.
        """
        path = Path(path).expanduser()
        file_format = path.suffix.lower().removeprefix(".")
        if not file_format or path.is_dir():
            is_free = not path.exists() or (path.is_dir() and not any(path.iterdir()))
            require(is_free, f"{path} exists and is not an empty directory. Give a new one.")
            self.save(path / "report.html")
            for name, content in self.report.iterate_files():
                write_atomic(path / name, content)
        elif file_format == "json":
            write_atomic(path, json.dumps(self.report.to_json(with_masks=False), indent=2) + "\n")
        elif file_format in ("html", "htm"):
            write_atomic(path, render_page("Audit", self.verdict, self.report.build_sections(None)))
        elif file_format in FIGURE_FORMATS:
            require(self, "There are no findings to draw. Save the report as .html instead.")
            examples = [
                Picture.of(f"{item.id} · {item.display_class_name}\n{item.title}", item.pictures[0].image())
                for item in self[:MAX_FIGURE_FINDINGS]
            ]
            write_atomic(path, Card("Audit", "flipped", self[0].sentence, examples, []).render_figure(file_format))
        else:
            suffixes = ", ".join(f".{name}" for name in ("json", "html", *FIGURE_FORMATS))
            raise UserError(f"Cannot tell which format path={path.name!r} means. End it in one of {suffixes}.")

    def _repr_html_(self) -> str:
        return render_sections([Section("Verdict", self.verdict), *self.report.build_sections(None)])
