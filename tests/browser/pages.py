"""What the tests of `report.html` share: a small run, and headless Chromium to show it."""

import math
import shutil
from dataclasses import replace

import pytest

from sameloss.suite.report.page import render
from sameloss.suite.report.reading import with_fields_from_id
from sameloss.suite.results import Curve, Difference, Gaps, Result, Run

FAILURE = Result(
    "torch_cases.test_resume.TestResume.test_mid_epoch",
    "fail",
    message="It leaves at step 3.\nNot restored: optimizer.",
    lost=("optimizer",),
    differences=(Difference("optimizer/embed.weight/exp_avg", 2, 0.25, 0.0, "stage 1, rank 1"),),
    curves=(
        Curve("whole", (1, 2, 3, 4), (4.0, 3.5, 3.0, 2.5), saves=(1,)),
        Curve("second life", (2, 3, 4), (3.5, 3.25, math.nan), loads=(1,)),
    ),
    gaps=(Gaps("second life against whole", (2, 3, 4), (0.0, 0.25, math.nan), (1e-6,) * 3),),
    logs={"rank1.log": "the rank's last words"},
    repeat="sameloss run -k mid_epoch",
)
LINK = "https://example.org/issues/1"
RUN = Run(
    {"torch": "2.13.0"},
    [
        FAILURE,
        Result("paddle_cases.test_resume.TestResume.test_mid_epoch", "pass"),
        Result("paddle_cases.test_resume.TestResume.test_twice", "known", notes=(f"See {LINK}.",)),
        Result("torch_cases.test_reshard.TestReshard.test_1_2_1_to_2_1_1", "skip", 0, "No GPU."),
    ],
)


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


def figures(page):
    page.locator(".chart .scatterlayer .trace").locator("nth=0").wait_for(state="attached")
    drawn = "(chart) => chart.querySelector('.tooltip')"
    page.wait_for_function(f"() => [...document.querySelectorAll('.chart')].every({drawn})")
    return page.locator(".chart").evaluate_all(
        """(charts) => charts.map(({ data, layout }) => ({
          scale: layout.yaxis.type, ticks: layout.yaxis.ticktext,
          lines: data.filter((trace) => !trace.name).map(({ y }) => y),
          named: Object.fromEntries(data.map(({ name, x, y }) => [name, { x, y }])) }))"""
    )


def shown(page):
    return page.locator("a.mark:visible").evaluate_all("(all) => all.map((a) => a.title)")


def wait_until_at_its_end(box):
    box.wait_for()
    at_end = "(it) => it.scrollTop + it.clientHeight >= it.scrollHeight - 1"
    box.page.wait_for_function(at_end, arg=box.element_handle())


def drag(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=4)
    page.mouse.up()


def point(control, across=0.5, down=0.5):
    box = control.bounding_box()
    return box["x"] + across * box["width"], box["y"] + down * box["height"]
