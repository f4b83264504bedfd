"""What `report.html` shows, in headless Chromium."""

import math
from dataclasses import replace

import pytest
from browser.pages import FAILURE, LINK, RUN, figures, wait_until_at_its_end

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Call, Phase
from sameloss.common.spec.scenario import Case, Holds, Scenario
from sameloss.suite.report.overview import arrange
from sameloss.suite.report.page import MARKS, render
from sameloss.suite.report.reading import read_run, with_fields_from_id
from sameloss.suite.results import STATUSES, Curve, Difference, Gaps, Result, Run
from sameloss.suite.run import catalogue
from sameloss.suite.run.judging import role
from sameloss.suite.scenarios.patterns import DEMANDING


def case_of_the_suite(name):
    return next(case for case in catalogue.all_cases() if case.id.endswith(name))


def open_logs(page):
    return page.locator("#case details[open] summary").all_inner_texts()


def test_every_case_of_the_suite_has_a_cell_of_its_own():
    ids = [case.id for case in catalogue.all_cases()]
    grid, matrices = arrange([Result.of(case, "pass") for case in catalogue.all_cases()])
    # Results of a release that had no such fields are laid out alike.
    old = [c for c in catalogue.all_cases() if c.family not in ("Export", "Models")]
    by_id = arrange([with_fields_from_id(Result(case.id, "pass")) for case in old])
    assert by_id == arrange([Result.of(case, "pass") for case in old])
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


def test_names_and_logs_stay_text(visit):
    text = "</script><!--<script>\"'><u>x</u>&lt;{{ 1 }}\x1b[31m\x00\udc80"
    curves, gaps = (Curve(text, (1,), (1.0,), role=text),), (Gaps(text, (1,), (1.0,), (0.0,)),)
    differences = (Difference(text, 1, 1.0, 0.0, text),)
    odd = Result(text, "fail", 1, text, (text,), text, text, (text,), None, differences, curves)
    odd = replace(odd, gaps=gaps, logs={text: text}, folder=text, repeat=text)
    odd = replace(odd, workarounds=(text,), unproven=(text,))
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
    assert page.inner_text("#case").count("Cannot tell: seed it.") == 1
    assert "Scripts are blocked" not in page.inner_text("main")


@pytest.mark.slow
def test_it_follows_the_colour_scheme_and_fits_a_phone(visit):
    page = visit(RUN, FAILURE.id, viewport={"width": 360, "height": 700}, color_scheme="light")
    figures(page)
    for selector in ("html", "dialog", "dialog article"):
        assert page.eval_on_selector(selector, "(it) => it.scrollWidth <= it.clientWidth")
    paper = "document.querySelector('.chart').layout?.paper_bgcolor"
    light = page.evaluate(f"() => {paper}")
    page.emulate_media(color_scheme="dark")
    page.wait_for_function(f"(light) => {paper} && {paper} !== light", arg=light)


@pytest.mark.slow
def test_with_2000_cases_only_the_open_one_is_drawn(visit):
    results = [replace(FAILURE, id=f"{FAILURE.id}_{n}", status="pass") for n in range(2000)]
    page = visit(Run({}, results))
    assert page.evaluate("() => typeof Plotly") == "undefined"
    page.fill("[type=search]", "_1999")
    page.click("a.mark:not([hidden])")
    assert len(figures(page)) == 2
    assert page.inner_text("#case h2").endswith("_1999")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "words"), [("raise", "the <second> rank gives up"), ("segfault", "Segmentation fault")]
)
def test_a_real_error_opens_on_the_traceback_of_its_rank(visit, runner, how, words):
    phase = Phase(Layout(pp=2), DEMANDING, [Call("in_ranks:misbehave", (how,))], framework="torch")
    result = runner.result(Case(f"page.{how}", Scenario("call", [Holds(phase)])))
    result = replace(result, logs={"1-torch-1_2_1/rank-0.log": "a warning", **result.logs})
    page = visit(Run({}, [result, FAILURE]), result.id)
    assert open_logs(page) == ["1-torch-1_2_1/rank-1.log"]
    assert words in page.inner_text("details[open] pre")


HANG = """Phase 2 (torch): The phase did not end within 8 s.
Stage 0, rank 0:
  had finished
Stage 1, rank 1:
  File "train.py", line 1 in step"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "message", "opened"),
    [
        ("error", "Phase 2 (torch): On stage 1, rank 1: no rank 0", ["2-resumed/rank-1.log"]),
        ("error", "Phase 1 (torch): On stage 1, rank 10: OSError", ["1-first/rank-10.log"]),
        ("crash", "Phase 2 (torch): The node of stage 0, rank 0 is lost", ["2-resumed/rank-0.log"]),
        ("timeout", HANG, ["2-resumed/rank-1.log"]),
        ("error", "Phase 2 (torch): The stock launcher exited", ["2-resumed/launcher.log"]),
        ("error", "The command (resumed 2) exited with status 1.", ["5-resumed-2/output.log"]),
        ("error", "The command (original, repeated) died.", ["3-original-repeated/output.log"]),
        ("error", "Phase 2 (torch): On stage 0, rank 7: it wrote no log", []),
        ("fail", "It leaves at step 3 (stage 1, rank 1).", []),
    ],
)
def test_the_log_that_the_message_names_is_in_view_at_its_end(visit, status, message, opened):
    files = ("launcher.log", "rank-0.log", "rank-1.log", "rank-10.log")
    names = [f"{phase}/{file}" for phase in ("1-first", "2-resumed") for file in files]
    names += ["3-original-repeated/output.log", "4-resumed-1/output.log", "5-resumed-2/output.log"]
    logs = dict.fromkeys(names, "line\n" * 200)
    result = Result("red", status, 1, message, differences=FAILURE.differences * 50, logs=logs)
    page = visit(Run({}, [result, Result("green", "pass")]), result.id)
    assert open_logs(page) == opened
    assert sorted(page.locator("#case summary").all_inner_texts()) == sorted(names)
    for log in page.locator("details[open] pre").all():
        wait_until_at_its_end(log)
        box = log.bounding_box()
        assert box["y"] + box["height"] <= page.viewport_size["height"]


@pytest.mark.slow
@pytest.mark.parametrize("results", [RUN.results, [FAILURE], []], ids=["several", "one", "none"])
def test_a_link_to_an_absent_case_says_so(visit, results):
    page = visit(Run({}, results, unfinished=["cut.short"]), "<u>gone</u>")
    notice = page.get_by_role("alert")
    assert notice.inner_text() == "This report has no case <u>gone</u>."
    for address, words in (("cut.short", "cut.short did not finish"), ("a%2", "no case a%2")):
        page.goto(f"{page.url.partition('#')[0]}#{address}")
        notice.filter(has_text=words).wait_for()
    page.evaluate("() => (location.hash = '')")
    notice.wait_for(state="hidden")


@pytest.mark.slow
def test_a_known_failure_says_its_sentence_once(visit, runner):
    result = runner.result(case_of_the_suite("test_fused_sgd_takes_distributed_tensors"))
    if result.status != "known":
        pytest.skip("this version of Torch does not have the failure")
    sentence = result.message.splitlines()[0]
    text = visit(Run({}, [result, FAILURE]), result.id).inner_text("#case")
    assert text.count(sentence.partition("Error: ")[2]) == 1
    assert result.notes[-1].removeprefix(sentence).strip() in text


@pytest.mark.slow
def test_a_real_workaround_links_upstream(visit, runner):
    result = runner.result(
        case_of_the_suite("torch_cases.test_optimizers.TestImplementations.test_foreach")
    )
    page = visit(Run({}, [replace(result, curves=(), gaps=())]))
    link = page.locator("#case dd a", has_text="foreach_takes_plain_and_distributed_tensors")
    assert link.get_attribute("href") == "https://github.com/pytorch/pytorch/issues/183207"


@pytest.mark.slow
def test_the_legend_tells_apart_runs_with_the_same_label(visit, runner):
    result = runner.result(case_of_the_suite(FAILURE.id))
    page = visit(Run({}, [result]))
    keys = page.locator(".legend").first.locator("span").all_inner_texts()
    assert [key[1:].partition(",")[0] for key in keys[:3]] == [
        "the run that saved: torch 1_2_1",
        "the resumed run: torch 1_2_1 resumed",
        "the uninterrupted run: torch 1_2_1",
    ]


def test_a_run_is_called_uninterrupted_only_beside_one_that_resumes():
    scenario = case_of_the_suite("test_saving_changes_nothing").scenario
    assert [role(phase, scenario) for phase in scenario.phases] == ["", "the run to match"]


@pytest.mark.slow
def test_the_legends_words_are_explained_where_it_uses_them(visit):
    curves = (Curve("torch 2_1_1 portable", (1, 2), (2.0, 1.0)),)
    gaps = (Gaps("torch 2_1_1 portable against the referee", (1,), (1e-7,), (1e-6,)),)
    result = Result("reshard", "pass", curves=curves, gaps=gaps)
    run = Run({}, [result, FAILURE])
    page = visit(run, result.id)
    assert page.inner_text(".legend span") == "○torch 2_1_1 portable, steps 1\u20132"
    assert page.locator(".terms b").all_inner_texts() == ["referee", "portable", "layout"]
    assert visit(run, FAILURE.id).locator(".terms").count() == 0


def test_a_pass_says_what_it_rests_on(visit):
    result = Result("green", "pass", workarounds=("a_bug",), unproven=("a copy", "a send"))
    page = visit(Run({}, [result, FAILURE]), result.id)
    facts = page.locator("#case dl div").all_inner_texts()
    assert facts[1:] == ["workarounds\na_bug", "not proven here\na copy; a send"]


def table_of(page):
    rows = page.locator(".tensors tr").all()
    return [row.locator("th, td").all_inner_texts() for row in rows]


def test_a_check_lists_the_state_that_differs_with_no_figures(visit, tmp_path):
    moment = Difference("optimizer: 0.weight exp_avg", 4, math.inf, 0.0, "at the resume")
    generator = Difference("rng: Python's generator", 5, math.inf, 0.0, "rank 1")
    measured = Difference("parameters: 0.weight", 5, 0.5, 0.25)
    results = [
        Result("check.resume", "skip", differences=(moment, generator)),
        Result("mixed", "fail", differences=(replace(moment, where=""), measured)),
    ]
    Run({}, results).write(tmp_path)
    run = read_run(tmp_path)
    page = visit(run, "check.resume")
    assert page.inner_text("#case h3") == "State that differs (2)"
    assert table_of(page) == [
        ["state", "step", "where"],
        [moment.key, "4", "at the resume"],
        [generator.key, "5", "rank 1"],
    ]
    assert table_of(visit(run, "mixed")) == [
        ["state", "step", "gap", "bound"],
        [moment.key, "4", "differs", "must be 0"],
        [measured.key, "5", "5.0e-1 (2\u00d7 the bound)", "2.5e-1"],
    ]


@pytest.mark.slow
@pytest.mark.parametrize("results", [RUN.results, [FAILURE]], ids=["several", "one"])
@pytest.mark.parametrize("by", ["browser", "server"])
def test_blocked_scripts_are_named_as_the_cause(browser, results, by):
    page = browser.new_page(offline=True, java_script_enabled=by == "server")
    # A server's policy, unlike the browser's setting, does not bring <noscript> into view.
    headers = {"Content-Security-Policy": "default-src 'none'"} if by == "server" else {}
    html = render(Run({}, [replace(each, curves=(), gaps=()) for each in results]))
    page.route(LINK, lambda to: to.fulfill(body=html, content_type="text/html", headers=headers))
    page.goto(LINK)
    assert "Scripts are blocked here" in page.inner_text("main")
    assert "leaves at step 3" in page.inner_text("main")
    assert not page.locator("#filter").is_visible()
    for link in page.locator("[data-case]").all()[:1]:
        link.click()
        assert "cases do not open" in page.inner_text(":target")
    page.context.close()
