"""Render self-contained HTML. Every value is escaped."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from cfxlab.report.card import Card, Picture
from cfxlab.report.checklist import Checklist

TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("cfxlab.report"), autoescape=True, trim_blocks=True)


@dataclass
class Section:
    """A heading with any of a paragraph, a table, images, cards and a command. An empty section is omitted."""

    title: str
    text: str = ""
    header: Sequence[str] = ()
    rows: Sequence[Sequence[Any]] = ()
    pictures: Sequence[Picture] = ()
    cards: Sequence[Card] = ()
    code: str = ""
    checklist: Checklist | None = None
    # A value in [-1, 1] for each cell of `rows`, as in a confusion matrix. Positive is blue, negative red, and 0 blank.
    shading: Sequence[Sequence[float]] = ()

    @property
    def is_interactive(self) -> bool:
        """Whether the section needs the page's script."""
        return bool(self.cards or self.checklist)


def render_page(title: str, summary: str, sections: Sequence[Section]) -> str:
    """Render an HTML page with the heading `title`, the first paragraph `summary`, and `sections`."""
    # The content security policy allows only this script, which it identifies by its hash.
    script = TEMPLATES.get_template("cards.js").render()
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    template = TEMPLATES.get_template("page.html")
    return template.render(title=title, summary=summary, sections=sections, script_hash=script_hash)


def render_card(card: Card) -> str:
    """Render one card with its style and script, for a notebook."""
    template = (
        '{% from "card.html" import script, show, style %}{{ style() }}{{ show(card) }}{{ script() if card.slider }}'
    )
    return TEMPLATES.from_string(template).render(card=card)


def render_sections(sections: Sequence[Section]) -> str:
    """Render sections with their style and script, for a notebook."""
    template = '{% from "card.html" import style %}{{ style() }}{% include "sections.html" %}'
    return TEMPLATES.from_string(template).render(sections=sections)
