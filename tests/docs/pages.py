"""The pages of the manual, and their text."""

import json
import re

from tests.support import (
    ROOT,
)

TUTORIAL = "docs/tutorial.ipynb"  # scripts/docs runs its code
PAGES = ["README.md", *sorted(page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md")), TUTORIAL]
PAGES = [page for page in PAGES if not page.startswith("docs/_build/")]


def read_markdown(page):
    text = (ROOT / page).read_text("utf-8")
    if page == TUTORIAL:
        return "\n".join("".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] != "code")
    return text


def find_code_blocks(page, language):
    return re.findall(rf"```(?:{language})\n(.*?)```", read_markdown(page), re.S)
