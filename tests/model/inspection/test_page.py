"""The attention page, in Chromium."""

from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from dropout_decay.inspecting import inspect_attention
from dropout_decay.model.run import Run
from dropout_decay.schedules.schedule import Schedule
from tests.browser import chromium, needs_chromium, watched_page

pytestmark = needs_chromium

MARKUP = '</script><img src="x" onerror="console.error(1)"><!-- {{ 1 }} &amp;'
INK = """canvas => canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height)
    .data.filter((value, index) => index % 4 == 3 && value).length"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def visit(browser):
    with ExitStack() as pages:
        yield lambda path, width=1200, **device: pages.enter_context(
            watched_page(browser, path.as_uri(), width, **device)
        )


def shares(section, side="to"):
    return [int(text.rstrip("%") or 0) / 100 for text in section.locator(f".{side} small").all_text_contents()]


def test_the_page_shows_the_weights_of_the_chosen_layer_and_heads(visit, pair, tmp_path):
    report = inspect_attention(pair.text[:40], pair.paths, out=tmp_path / "page.html")
    page = visit(report.page)
    sections = list(zip(page.locator("section").all(), report.runs, strict=True))
    page.locator(".from .token").nth(5).hover()
    for section, run in sections:
        assert section.locator(".from bdi").all_text_contents() == [token.label for token in run.tokens]
        assert shares(section) == pytest.approx(run.weights[0, :, 5].mean(0), abs=0.006)

    page.get_by_title("Layer 2, head 2").first.click()
    page.locator(".to .token").nth(2).click()
    page.get_by_label("Layer").first.hover()
    for section, run in sections:
        assert shares(section, "from") == pytest.approx(run.weights[1, 1, :, 2], abs=0.006)

    lines = page.locator(".lines canvas").first
    held = lines.evaluate(INK)
    page.get_by_role("button", name="All").click()
    page.locator(".to .token").nth(2).click()
    page.locator("h1").hover()
    assert lines.evaluate(INK) > held > 0
    page.locator("#layer").select_option(label="1")
    expect(page.locator('.overview [aria-pressed="true"]').first).to_have_attribute("title", "Layer 1, head 1")


@pytest.mark.parametrize("by_touch", [False, True])
def test_a_click_shows_one_head_and_heads_can_be_combined(visit, odd, tmp_path, by_touch):
    report = inspect_attention(odd.text[:40], odd.folder, out=tmp_path / "page.html")
    page, weights = visit(report.page, 360, has_touch=by_touch), report.runs[0].weights[0, :, 3]
    # Barely trained heads are too alike for their shares to tell them apart, so the buttons are checked too.
    pressed = page.locator('#heads [aria-pressed="true"]')

    def press(target, **keys):
        target.tap() if by_touch else target.click(**keys)

    press(page.locator(".from .token").nth(3))
    press(page.locator("#heads button").nth(1))
    expect(pressed).to_have_text(["2"])
    assert shares(page) == pytest.approx(weights[1], abs=0.006)
    if by_touch:
        press(page.get_by_label("Combine"))
    press(page.locator("#heads button").nth(2), modifiers=["Shift"])
    expect(pressed).to_have_text(["2", "3"])
    assert shares(page) == pytest.approx(weights[1:].mean(0), abs=0.006)
    press(page.get_by_title("Layer 1, head 2"), modifiers=["Shift"])
    expect(pressed).to_have_text(["3"])


def test_a_token_is_held_in_two_models_of_different_blocks(visit, pair, short, tmp_path):
    report = inspect_attention(pair.text[:200], [pair.paths[0], short.folder], out=tmp_path / "page.html")
    assert [len(run.tokens) for run in report.runs] == [16, 6]
    page = visit(report.page)
    longer, shorter = sections = page.locator("section").all()

    def click(section, position):
        section.locator(".from .token").nth(position).click()
        page.locator("h1").hover()

    click(longer, 4)
    for section, run in zip(sections, report.runs, strict=True):
        assert shares(section) == pytest.approx(run.weights[0, :, 4].mean(0), abs=0.006)
    click(shorter, 4)
    assert page.locator(".focus").count() == 0
    click(longer, 10)
    assert shares(longer) == pytest.approx(report.runs[0].weights[0, :, 10].mean(0), abs=0.006)
    assert shares(shorter) == [0] * 6


def test_models_that_cut_the_text_differently_each_hold_a_token(visit, pair, odd, tmp_path):
    report = inspect_attention(pair.text[:200], [pair.paths[0], odd.folder], out=tmp_path / "page.html")
    page = visit(report.page)
    held = list(zip(page.locator("section").all(), report.runs, (2, 5), strict=True))
    for section, _, position in held:
        section.locator(".from .token").nth(position).click()
    page.locator("h1").hover()
    for section, run, position in held:
        assert shares(section) == pytest.approx(run.weights[0, :, position].mean(0), abs=0.006)


@pytest.mark.parametrize("width", [1200, 360])
def test_unlike_runs_are_drawn_within_the_window_and_their_text_stays_text(visit, pair, odd, tmp_path, width):
    named = pair.save(tmp_path / "a.safetensors", run=Run(Schedule(MARKUP, (0.1,)), 1), corpus="c" * 200)
    report = inspect_attention("€" + MARKUP, [named, odd.folder])
    # No small tokenizer has markup as one token, but a large one may.
    object.__setattr__(report.runs[0].tokens[-1], "label", MARKUP)
    page = visit(report.save(tmp_path / "page.html").page, width)
    expect(page.locator("h2").first).to_contain_text(MARKUP)
    expect(page.locator("section").first.locator(".to bdi").last).to_have_text(MARKUP)
    expect(page.locator('#heads [aria-pressed="true"]')).to_have_count(3)
    assert page.locator("img").count() == 0 and page.locator(".note").count() == 2
    inks = [canvas.evaluate(INK) for canvas in page.locator("canvas").all()]
    assert len(inks) == 2 + 2 * 2 + 3 * 3 and min(inks) > 20
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    first, second = (section.bounding_box() for section in page.locator("section").all())
    assert (first["y"] == second["y"]) == (width > 1000)

    page.get_by_title("Layer 3, head 3").click()
    page.locator(".from .token").first.hover()
    assert not any(shares(page.locator("section").first))


def test_a_notebook_cell_draws_even_one_token(visit, pair, tmp_path):
    cell = "<!doctype html><meta charset=utf-8>" + inspect_attention("<", pair.paths[0])._repr_html_()
    (tmp_path / "cell.html").write_text(cell, encoding="utf-8")
    frame = visit(tmp_path / "cell.html").frame_locator("iframe")
    frame.locator(".from .token").hover()
    expect(frame.locator(".to .token")).to_have_text("<100%")
