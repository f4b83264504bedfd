"""Headless Chromium, to show `report.html`."""

import shutil
from dataclasses import replace

import pytest
from browser.pages import LINK

from sameloss.suite.report.page import render
from sameloss.suite.report.reading import with_fields_from_id


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if not program:
        pytest.skip("neither chromium nor google-chrome is on the PATH")
    from playwright.sync_api import sync_playwright

    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=flags, timeout=300_000)


@pytest.fixture
def visit(browser, tmp_path):
    """Whatever the test does, the page may raise no error and ask for no other file."""
    complaints, path = [], tmp_path / "report.html"

    def visit(run, case="", **options):
        results = [each if each.family else with_fields_from_id(each) for each in run.results]
        path.write_text(render(replace(run, results=results)), encoding="utf-8")
        page = browser.new_page(offline=True, **options)
        page.set_default_timeout(180_000)
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda line: line.type == "error" and complaints.append(line.text))
        page.on(
            "request", lambda r: r.url.startswith((path.as_uri(), LINK)) or complaints.append(r.url)
        )
        page.goto(f"{path.as_uri()}#{case}")
        return page

    yield visit
    for context in browser.contexts:
        context.close()
    assert complaints == [], complaints
