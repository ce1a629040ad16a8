"""The links, the generated reference and the build of the documentation site."""

import re
import subprocess
import sys
from dataclasses import dataclass

import nbformat
import pytest

from tests.docs.pages import PAGES, TUTORIAL, read_markdown
from tests.support import (
    ROOT,
)


def test_relative_links_point_to_existing_files():
    for page in {*PAGES, *(page.name for page in ROOT.glob("*.md"))}:
        for link in re.findall(r"\]\((?!http)([^)#]+)", read_markdown(page)):
            assert ((ROOT / page).parent / link).exists(), (page, link)


def test_tutorial_is_stored_without_outputs():
    cells = nbformat.read(ROOT / TUTORIAL, 4).cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


@pytest.mark.slow
def test_site_build_with_broken_pages_fails(tmp_path):
    """Build, with the real settings, a few pages that have one error of each type."""
    links = "[a](absent.md) [b](other.md#no-such-heading) [c](#nor-this) ![d](absent.png) ![e](http://127.0.0.1/e.png)"
    valid_links = "[f](other.md#a-sound-heading)\n\n```{toctree}\nother\nnotebook\n```"
    (tmp_path / "index.md").write_text(f"# Home\n\n{links} {valid_links}\n")
    (tmp_path / "other.md").write_text("# Other\n\n## A sound heading\n")
    notebook = nbformat.read(ROOT / TUTORIAL, 4)
    hidden = nbformat.v4.new_code_cell("assert 1 == 2, 'no longer ' + 'true'", metadata=notebook.cells[-1].metadata)
    notebook.cells = [nbformat.v4.new_markdown_cell("# Notebook"), hidden]
    nbformat.write(notebook, tmp_path / "notebook.ipynb")
    build = [sys.executable, "-m", "sphinx", "build", "-qW", "-c", ROOT / "docs", tmp_path, tmp_path / "_build"]
    process = subprocess.run(build, capture_output=True, text=True)
    assert process.returncode == 1 and "a-sound-heading" not in process.stderr
    for expected in (
        "absent.md",
        "no-such-heading",
        "nor-this",
        "absent.png",
        "e.png from another host",
        "no longer true",
    ):
        assert expected in process.stderr


@dataclass
class Described:
    """Settings with each form of description.

    Attributes:
        listed: In the docstring,
            on two lines.
    """

    listed: int = 1
    beside: str | None = "#"  # beside it, or None
    # Above it,
    # on two lines.
    above: float = 1.0
    bare: int = 2


def test_config_reference_with_undescribed_key_raises(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs/_ext")
    import config_keys
    import config_reference

    assert {name: (key.type, key.description) for name, key in config_keys.get_keys(Described).items()} == {
        "listed": ("int", "In the docstring, on two lines."),
        "beside": ("str | null", "Beside it, or `null`."),
        "above": ("float", "Above it, on two lines."),
        "bare": ("int", ""),
    }
    assert re.search(r"\| `cache_gb` \| `float` \| `20.0` \| .*gigabytes", config_reference.render_markdown("keys"))
    comments = config_keys._parse_field_comments
    monkeypatch.setattr(
        config_keys, "_parse_field_comments", lambda cls: [entry for entry in comments(cls) if entry[0] != "seed"]
    )
    with pytest.raises(config_keys.UndescribedError, match="MethodSettings doesn't describe seed"):
        config_reference.render_markdown("keys")
