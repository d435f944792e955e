"""A real Chromium, and pages that fail their test on a console error or a request for anything outside."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium")
needs_chromium = pytest.mark.skipif(not (CHROMIUM or os.environ.get("CI")), reason="Chromium is not installed")


@contextmanager
def chromium():
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM) as browser:
        yield browser


@contextmanager
def watched_page(browser, address, width=1200, **device):
    """Only what starts with `address` may be fetched."""
    problems = []

    def refuse(route):
        problems.append(f"requested {route.request.url}")
        route.abort()

    with browser.new_context(viewport={"width": width, "height": 900}, **device) as context:
        context.route(lambda url: not url.startswith((address, "blob:", "data:")), refuse)
        page = context.new_page()
        page.on("console", lambda message: problems.append(message.text) if message.type == "error" else None)
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.goto(address)
        yield page
    assert not problems, problems
