"""`report.html`, in headless Chromium."""

import math
import shutil
from dataclasses import replace

import pytest

from sameloss.suite import catalogue
from sameloss.suite.report.overview import arrange
from sameloss.suite.report.page import MARKS, render
from sameloss.suite.report.results import STATUSES, Curve, Difference, Gaps, Result, Run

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
        path.write_text(render(run), encoding="utf-8")
        page = browser.new_page(offline=True, **options)
        page.set_default_timeout(180_000)
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda line: line.type == "error" and complaints.append(line.text))
        page.on("request", lambda r: path.as_uri() in r.url or complaints.append(r.url))
        page.goto(f"{path.as_uri()}#{case}")
        return page

    yield visit
    for context in browser.contexts:
        context.close()
    assert complaints == []


def figures(page):
    page.locator(".chart .scatterlayer .trace").locator("nth=0").wait_for(state="attached")
    page.wait_for_function("() => [...document.querySelectorAll('.chart')].every((c) => c.data)")
    return page.locator(".chart").evaluate_all(
        """(charts) => charts.map(({ data, layout }) => ({
          scale: layout.yaxis.type, ticks: layout.yaxis.ticktext,
          lines: data.filter((trace) => !trace.name).map(({ y }) => y),
          named: Object.fromEntries(data.map(({ name, x, y }) => [name, { x, y }])) }))"""
    )


def shown(page):
    return page.locator("a.mark:visible").evaluate_all("(all) => all.map((a) => a.title)")


def test_every_case_of_the_suite_has_a_cell_of_its_own():
    ids = [case.id for case in catalogue.all_cases()]
    grid, matrices = arrange(Result(case, "pass") for case in ids)
    cells = [cell for table in (*grid, *matrices) for cell in table.cells.values()]
    assert sorted(cells) == [[number] for number in range(len(ids))]
    assert {column for table in grid for column in table.columns} == {"torch", "paddle", "both"}
    for matrix, framework in zip(matrices, ("torch", "paddle"), strict=True):
        (number,) = matrix.cells["1_1_8", "2_2_2"]
        assert ids[number] == f"{framework}_cases.test_reshard.TestReshard.test_1_1_8_to_2_2_2"


def test_each_status_has_a_sign_of_its_own():
    assert len({MARKS[status] for status in STATUSES}) == len(STATUSES)


def test_the_top_says_what_is_red_even_without_scripts(visit):
    page = visit(RUN, java_script_enabled=False)
    assert page.inner_text("h1") == "1 of 4 cases failed"
    assert "2.13.0" in page.inner_text("header")
    red = page.locator("main > section").first.inner_text()
    assert FAILURE.id in red
    assert "Not restored: optimizer" in red


def test_a_failure_opens_with_its_charts_and_evidence(visit):
    page = visit(RUN)
    page.click(".grid a.fail")
    loss, gap = figures(page)
    assert loss["lines"] == [[4.0, 3.5, 3.0, 2.5], [3.5, 3.25, None]]
    marked = [loss["named"][event]["x"] for event in ("saved", "resumed", "not finite")]
    assert marked == [[1], [1], [4]]
    zero, off, _ = gap["lines"][0]
    assert (gap["scale"], gap["ticks"][0]) == ("log", "0")
    assert 0 < zero < gap["named"]["bound"]["y"][0] == 1e-6 < off == 0.25
    text = page.inner_text("dialog")
    for expected in ("leaves at step 3", FAILURE.repeat, "exp_avg", "stage 1", "last words"):
        assert expected in text
    page.keyboard.press("Escape")
    page.wait_for_function("() => !location.hash")
    page.click(".grid a.known")
    assert page.get_attribute("dialog a", "href") == LINK


def test_filters_by_status_and_by_text(visit):
    page = visit(RUN)
    everything = shown(page)
    assert len(everything) == 4
    page.fill("[type=search]", "OPTIMIZER resume")
    assert shown(page) == [f"fail: {FAILURE.id}"]
    page.fill("[type=search]", "")
    page.click("#filter label:has(.skip)")
    assert shown(page) == [f"skip: {RUN.results[3].id}"]
    page.fill("[type=search]", "paddle")
    assert (shown(page), page.inner_text("output")) == ([], "0 of 4 cases")


def test_names_and_logs_stay_text(visit):
    text = "</script><!--<script>\"'><u>x</u>&lt;{{ 1 }}\x1b[31m\x00\udc80"
    curves, gaps = (Curve(text, (1,), (1.0,)),), (Gaps(text, (1,), (1.0,), (0.0,)),)
    differences = (Difference(text, 1, 1.0, 0.0, text),)
    odd = Result(text, "fail", 1, text, (text,), text, text, (text,), None, differences, curves)
    odd = replace(odd, gaps=gaps, logs={text: text}, folder=text, repeat=text)
    page = visit(Run({text: text}, [odd, FAILURE], unfinished=[text]))
    page.click(".listed a >> nth=0")
    figures(page)
    expected = text.partition("\x1b")[0] + r"\x00\udc80"
    for place in ("header dd", ".listed .why", "#case h2", "#case details pre", ".legend"):
        assert expected in page.locator(place).first.text_content()
    assert page.locator("u").count() == 0


def test_a_single_result_is_shown_at_once(visit):
    page = visit(Run({}, [Result("check", "skip", message="Cannot tell: seed it.")]))
    assert page.inner_text("h1") == "No verdict"
    assert "Cannot tell: seed it." in page.inner_text("#case")


def test_it_follows_the_colour_scheme_and_fits_a_phone(visit):
    page = visit(RUN, FAILURE.id, viewport={"width": 360, "height": 700}, color_scheme="light")
    figures(page)
    for selector in ("html", "dialog"):
        assert page.eval_on_selector(selector, "(it) => it.scrollWidth <= it.clientWidth")
    paper = "document.querySelector('.chart').layout?.paper_bgcolor"
    light = page.evaluate(f"() => {paper}")
    page.emulate_media(color_scheme="dark")
    page.wait_for_function(f"(light) => {paper} && {paper} !== light", arg=light)


def test_with_2000_cases_only_the_open_one_is_drawn(visit):
    results = [replace(FAILURE, id=f"{FAILURE.id}_{n}", status="pass") for n in range(2000)]
    page = visit(Run({}, results))
    assert page.evaluate("() => typeof Plotly") == "undefined"
    page.fill("[type=search]", "_1999")
    page.click("a.mark:not([hidden])")
    assert len(figures(page)) == 2
    assert page.inner_text("#case h2").endswith("_1999")
