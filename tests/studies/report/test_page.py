from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect

from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.runs.ledger import Ledger
from dropout_decay.search.runs.rows import CommandRow
from dropout_decay.studies.commands.report import write_report
from tests.browser import needs_chromium, watched_page
from tests.studies.report.planted import BEST, HOSTILE, plant, statics

pytestmark = needs_chromium
PATIENCE = 60_000


def expect_drawn(page):
    plots = page.locator(".plot:visible")
    assert plots.count() > 0
    expect(plots.filter(has=page.locator(".scatterlayer .trace path"))).to_have_count(plots.count(), timeout=PATIENCE)


@pytest.mark.parametrize("width", [1200, 360])
def test_a_calibrations_figures_are_drawn_and_fit_the_window(browser, calibration, calibrated, width):
    with watched_page(browser, write_report(calibrated).report.as_uri(), width) as page:
        expect(page.locator("h1")).to_contain_text("On held-out text")
        assert page.locator("h2").all_inner_texts()[:2] == ["Formula", "Gains"]
        expect(page.locator("pre").first).to_have_text(f"dropout = {calibration.fit.fitted}")
        n_unfolded = page.locator(".plot:visible").count()
        page.locator("details.cell > summary").last.click()
        assert page.locator(".plot:visible").count() > n_unfolded
        expect_drawn(page)
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_names_stay_text_and_the_page_saves_what_the_command_exports(browser, tmp_path):
    tag, command = "<a href='x'>a</a> <b>&amp;</script>", f"dropout-decay run --corpus '{HOSTILE}'"
    schedules = [Schedule(tag, BEST), Schedule(HOSTILE, BEST, lr=1), *statics(0.1, 0.2)]
    plant(tmp_path, schedules, corpus=HOSTILE).add(CommandRow(command, {"torch": "2.13"}))
    files = write_report(tmp_path, ["tex"])
    with watched_page(browser, files.report.as_uri()) as page:
        expect_drawn(page)
        assert page.locator(".legendtext").first.text_content() == tag
        assert {tag, HOSTILE} <= set(page.locator("td").all_text_contents())
        assert page.locator("img, .plot a").count() == 0
        expect(page.locator("#reproduce")).to_contain_text(f"{command}\ntorch 2.13")
        with page.expect_download() as table:
            page.get_by_role("link", name="tex").first.click()
        assert table.value.path().read_bytes() == files.tables[0].read_bytes()
        with page.expect_download() as figure:
            page.get_by_role("button", name="svg").first.click()
        assert "Dropout rate" in figure.value.path().read_text(encoding="utf-8")


def saved_svg(page):
    """The first figure's number of lines, and the labels of its horizontal axis."""
    with page.expect_download() as figure:
        page.get_by_role("button", name="svg").first.click()
    groups = [(of.get("class", "").split(), of) for of in ElementTree.parse(figure.value.path()).iter()]
    ticks = [text for classes, group in groups if "xtick" in classes for text in group.itertext()]
    return sum("trace" in classes for classes, _ in groups), ticks


def test_the_svg_button_saves_the_zoom_and_leaves_out_hidden_lines(browser, tmp_path):
    plant(tmp_path, [Schedule("decay", BEST), Schedule("rise", BEST[::-1])])
    with watched_page(browser, write_report(tmp_path).report.as_uri()) as page:
        expect_drawn(page)
        assert saved_svg(page) == (2, ["1", "2", "3", "4", "5"])
        plot = page.locator(".plot").first
        plot.locator(".legendtoggle").first.click()
        expect(plot.locator(".scatterlayer .trace")).to_have_count(1)
        area = plot.locator(".nsewdrag").bounding_box()
        page.mouse.move(area["x"] + 0.4 * area["width"], middle := area["y"] + area["height"] / 2)
        page.mouse.down()
        page.mouse.move(area["x"] + 0.85 * area["width"], middle, steps=3)
        page.mouse.up()
        expect(plot.locator(".xtick text")).to_have_text(["3", "4"])
        assert saved_svg(page) == (1, ["3", "4"])


def test_on_a_phone_a_swipe_over_a_figure_scrolls_and_a_tap_hides_a_line(browser, tmp_path):
    plant(tmp_path, [Schedule("decay", BEST), Schedule("rise", BEST[::-1])])
    with watched_page(browser, write_report(tmp_path).report.as_uri(), 360, has_touch=True, is_mobile=True) as page:
        expect_drawn(page)
        plot, screen = page.locator(".plot").first, page.context.new_cdp_session(page)
        plot.locator(".legendtoggle").first.tap()
        expect(plot.locator(".scatterlayer .trace")).to_have_count(1)
        plot.scroll_into_view_if_needed()
        area, top = plot.locator(".nsewdrag").bounding_box(), page.evaluate("scrollY")
        rates = plot.evaluate("plot => plot.layout.yaxis.range")
        for step in range(11):
            finger = {"x": area["x"] + 100, "y": area["y"] + area["height"] - 20 - 15 * step}
            screen.send(
                "Input.dispatchTouchEvent", {"type": "touchMove" if step else "touchStart", "touchPoints": [finger]}
            )
        screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        page.wait_for_function("top => scrollY > top + 100", arg=top)
        assert plot.evaluate("plot => plot.layout.yaxis.range") == rates


def test_a_folder_with_no_run_has_a_page(browser, tmp_path):
    Ledger(tmp_path, create=True)
    with watched_page(browser, write_report(tmp_path).report.as_uri()) as page:
        expect(page.locator("h1")).to_have_text("No run has finished yet.")
