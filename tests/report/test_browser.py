"""The report's slider, filters and checklist, in a real browser."""

import io
import shlex
import shutil
from dataclasses import replace

import pytest
from PIL import Image

from cfxlab.report.card import Card, Picture
from cfxlab.report.checklist import Checklist
from cfxlab.report.page import Section, render_card, render_page, render_sections

pytestmark = pytest.mark.slow

MARKUP_NAME = '"><img src=x onerror="window.ran=1"></select><script>window.ran=1</script>'
ARGUMENTS = ["cfxlab", "+experiment=repair", "audit=Bob's runs/$HOME", f"model.label={MARKUP_NAME}"]
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def create_card(query, status, source, target):
    figures = [Picture.of(f"{source} {color}", Image.new("RGB", (200, 100), color), "png") for color in ("red", "blue")]
    return Card(query, status, query, figures, [], slider=True, source=source, target=target)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with (
        playwright.sync_playwright() as driver,
        driver.chromium.launch(executable_path=chromium, args=OFFLINE) as browser,
    ):
        yield browser


@pytest.fixture
def load_page(browser, tmp_path):
    def open_page(html):
        (tmp_path / "report.html").write_text(html, "utf-8")
        tab.goto((tmp_path / "report.html").as_uri())
        return tab

    with browser.new_page() as tab:
        yield open_page


@pytest.mark.parametrize(
    "render", [render_card, lambda card: render_page("Report", "", [Section("Cards", cards=[card])])]
)
def test_slider_when_moved_shifts_before_after_boundary(load_page, render):
    tab = load_page(render(create_card("q", "flipped", "crow", "gull")))

    def read_colors():
        screenshot = Image.open(io.BytesIO(tab.locator(".cfx-compare").screenshot())).convert("RGB")
        return ["red" if screenshot.getpixel((x, 50))[0] > 128 else "blue" for x in (20, 70, 130, 180)]

    assert read_colors() == ["red", "red", "blue", "blue"]
    tab.get_by_role("slider").fill("20")
    assert read_colors() == ["red", "blue", "blue", "blue"]
    tab.get_by_role("slider").press("End")
    assert read_colors() == ["red"] * 4


def test_card_filters_with_markup_in_names_select_cards_and_run_no_script(load_page):
    cards = [
        create_card("a", "flipped", "crow", "gull"),
        create_card("b", "failed", "crow", MARKUP_NAME),
        create_card("c", "flipped", MARKUP_NAME, "crow"),
    ]
    tab = load_page(render_page("Report", "", [Section("Cards", cards=cards)]))

    def apply_filters(**choices):
        for name, label in choices.items():
            tab.locator(f"select[name={name}]").select_option(label=label)
        visible = tab.locator("article:visible > p").all_inner_texts()
        assert tab.locator("output").inner_text() == str(len(visible))
        return "".join(visible)

    assert apply_filters() == "abc"
    assert apply_filters(source="crow") == "ab"
    assert apply_filters(status="failed") == "b"
    assert apply_filters(source=MARKUP_NAME) == ""
    assert apply_filters(status="All") == "c"
    assert apply_filters(source="All", target="gull") == "a"
    assert tab.evaluate("window.ran") is None
    assert tab.locator("img").count() == 6


def test_card_filters_mistakes_only_shows_misclassified_cards(load_page):
    card = create_card("", "flipped", "crow", "gull")
    rows = [("a", "crow", True), ("b", "gull", False), ("c", "", None)]
    cards = [replace(card, sentence=name, label=label, is_correct=is_correct) for name, label, is_correct in rows]
    tab = load_page(render_page("Report", "", [Section("Cards", cards=cards)]))
    tab.get_by_label("Show").select_option(label="Mistakes only")
    assert tab.locator("article:visible > p").all_inner_texts() == ["b"]
    assert "Label: gull · Prediction: crow (misclassified)" in tab.locator("article:visible").inner_text()
    tab.get_by_label("Show").select_option(label="Correct only")
    assert tab.locator("article:visible > p").all_inner_texts() == ["a"]


def create_checklist_sections():
    labels = {"F1": "the lung", "F2": MARKUP_NAME, "F3": "a marker"}
    return [Section("Repair", checklist=Checklist(labels, ARGUMENTS, "ignore"))]


@pytest.mark.parametrize("render", [render_sections, lambda sections: render_page("Report", "", sections)])
def test_checklist_when_ticked_builds_quoted_command(load_page, render):
    tab = load_page(render(create_checklist_sections()))

    def read_commands():
        commands = list(map(shlex.split, tab.locator("pre:visible").all_inner_texts()))
        assert tab.get_by_text("Tick at least one").is_visible() == (not commands)
        return commands

    assert [checkbox.is_checked() for checkbox in tab.get_by_role("checkbox").all()] == [False] * 3
    assert read_commands() == []
    tab.get_by_text("a marker").click()
    assert read_commands() == [[*ARGUMENTS, "ignore=[F3]"]]
    tab.get_by_label("F1").check()
    assert read_commands() == [[*ARGUMENTS, "ignore=[F1,F3]"]]
    assert tab.locator("pre").inner_text().endswith(" 'ignore=[F1,F3]'")  # zsh would expand unquoted brackets
    tab.get_by_label("F1").uncheck()
    tab.get_by_label("F3").uncheck()
    assert read_commands() == []
    assert tab.evaluate("window.ran") is None


def test_checklist_in_two_notebook_outputs_keeps_commands_separate(load_page):
    tab = load_page(2 * render_sections(create_checklist_sections()))
    tab.get_by_label("F2").last.check()
    assert tab.locator("pre").all_text_contents() == ["", shlex.join([*ARGUMENTS, "ignore=[F2]"])]


def test_checklist_without_javascript_shows_template(browser):
    with browser.new_page(java_script_enabled=False) as tab:
        tab.set_content(render_page("Report", "", create_checklist_sections()))
        assert shlex.split(tab.locator("pre:visible").inner_text()) == [*ARGUMENTS, "ignore=[ID,...]"]
        assert tab.get_by_text("your choice of F1, F2, F3").is_visible()


def test_table_with_shading_colors_cells_by_sign_and_magnitude(load_page):
    section = Section("Confusion", "", ["Label", "a", "b"], [["a", 9, 1]], shading=[[0, 1, -0.2]])
    cells = load_page(render_page("Report", "", [section])).locator("td")
    colors = cells.evaluate_all("cells => cells.map((cell) => getComputedStyle(cell).backgroundColor)")
    assert colors == ["rgba(0, 0, 0, 0)", "rgba(46, 110, 200, 0.6)", "rgba(200, 55, 45, 0.2)"]
