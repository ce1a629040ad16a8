"""Redirect links to the README and the changelog, which lie outside `docs/`, to the pages that include them."""

from pathlib import PurePath

from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx

PAGES = {"README": "index", "CHANGELOG": "reference/changelog"}


def redirect_links(app: Sphinx, doctree: nodes.document) -> None:
    """Rewrite one page's links before they are resolved."""
    for link in doctree.findall(pending_xref):
        path, _, anchor = link["reftarget"].partition("#")
        if page := PAGES.get(PurePath(path).stem):
            link.attributes.update(refdomain="doc", reftarget=page, reftargetid=link.get("reftargetid") or anchor)


def setup(app: Sphinx) -> None:
    """Register the event handler."""
    app.connect("doctree-read", redirect_links)
