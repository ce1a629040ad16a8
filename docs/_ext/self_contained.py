"""Warn of anything that a built page would load from another host. Links to other sites are fine."""

import re
from collections.abc import Iterator
from pathlib import Path

from bs4 import BeautifulSoup
from sphinx.application import Sphinx
from sphinx.util import logging

REMOTE = r"(?:https?:)?//[^\s\"')]+"
logger = logging.getLogger(__name__)


def find_remote_urls(file: Path) -> Iterator[str]:
    """Yield the URLs on other hosts from which a page or a style sheet loads resources."""
    text = file.read_text("utf-8")
    yield from re.findall(rf"(?:url\(|@import )[\"']?({REMOTE})", text)
    if file.suffix == ".html":
        for tag in BeautifulSoup(text, "html.parser").select("[src], link[href]"):
            yield from re.findall(f"^{REMOTE}", tag.get("src") or tag.get("href", ""))


def check_site(app: Sphinx, error: Exception | None) -> None:
    """Check every page and style sheet of a finished build."""
    for file in [] if error else [*app.outdir.rglob("*.html"), *app.outdir.rglob("*.css")]:
        for url in find_remote_urls(Path(file)):
            logger.warning("%s loads %s from another host", file.name, url)


def setup(app: Sphinx) -> None:
    """Register the event handler."""
    app.connect("build-finished", check_site)
