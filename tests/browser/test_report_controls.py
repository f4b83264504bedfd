"""Each control of `report.html`, by mouse and by keyboard, in headless Chromium."""

from dataclasses import replace

import pytest
from browser.pages import FAILURE, LINK, RUN, drag, figures, point, shown, wait_until_at_its_end

from sameloss.suite.results import STATUSES, Result, Run, known_case

LOGS = {f"rank-{rank}.log": "line\n" * 200 + f"the end of {rank}" for rank in range(2)}
LONG = replace(FAILURE, logs=LOGS, differences=FAILURE.differences * 50, folder="results/red/")
FULL = Run({}, [LONG, *RUN.results[1:], Result("mended", "fixed")], unfinished=["cut.short"])
BACKDROP = (20, 300)


def tab_to(control):
    for _ in range(60):
        if control.evaluate("(it) => (it.control ?? it) === document.activeElement"):
            return
        control.page.keyboard.press("Tab")
    pytest.fail(f"Tab does not reach {control}")


@pytest.fixture(params=["mouse", "keyboard"])
def operate(request):
    def operate(control, key="Enter"):
        if request.param == "mouse":
            control.click()
        else:
            tab_to(control)
            control.page.keyboard.press(key)

    return operate


def button(page, name):
    return page.get_by_role("button", name=name)


def open_case(page):
    page.click(".grid a.fail")
    figures(page)


def wait_for_overview(page):
    page.locator("dialog").wait_for(state="hidden")
    page.wait_for_function("() => !location.hash")


def is_open(page):
    return page.evaluate("() => document.querySelector('dialog').open")


@pytest.mark.slow
def test_no_kind_of_control_is_left_out_of_these_tests(visit):
    page = visit(FULL, LONG.id)
    figures(page)
    controls = page.locator("a, button, input, select, textarea, summary, [tabindex='0']")
    kind = "(it) => (it.matches('button') ? it.textContent : it.type || it.localName)"
    kinds = controls.evaluate_all(f"(all) => all.map({kind})")
    buttons, boxes = {"Close", "Copy", "Reset zoom"}, {"pre", "div"}
    assert set(kinds) == {"a", "checkbox", "search", "summary", *buttons, *boxes}


@pytest.mark.slow
def test_each_link_opens_its_case_and_close_leads_back_to_it(visit, operate):
    page = visit(FULL)
    links = page.locator("[data-case]").all()
    assert len(links) == 9
    for link in links:
        operate(link)
        page.locator("dialog").wait_for()
        result = FULL.results[int(link.get_attribute("data-case"))]
        assert page.inner_text("#case h2").endswith(result.id)
        operate(button(page, "Close"))
        wait_for_overview(page)
        assert link.evaluate("(it) => it === document.activeElement")


@pytest.mark.slow_except("keyboard")
def test_each_log_opens_at_its_end_and_closes(visit, operate):
    page = visit(FULL, LONG.id)
    for name, text in LOGS.items():
        log = page.locator("details", has_text=name)
        assert not log.locator("pre").is_visible()
        operate(log.locator("summary"))
        wait_until_at_its_end(log.locator("pre"))
        assert log.locator("pre").inner_text() == text
        operate(log.locator("summary"))
        assert not log.locator("pre").is_visible()


@pytest.mark.slow
@pytest.mark.parametrize("by", ["wheel", "keyboard"])
def test_a_long_table_and_a_long_log_scroll(visit, by):
    page = visit(FULL, LONG.id)
    figures(page)
    page.click("#case summary >> nth=0")
    log = page.locator("details[open] pre")
    wait_until_at_its_end(log)
    for box, key, pixels in ((log, "PageUp", -200), (page.locator(".tensors"), "PageDown", 200)):
        before = box.evaluate("(it) => it.scrollTop")
        if by == "wheel":
            box.hover()
            page.mouse.wheel(0, pixels)
        else:
            tab_to(box)
            page.keyboard.press(key)
        moved = "([it, before]) => it.scrollTop !== before"
        page.wait_for_function(moved, arg=[box.element_handle(), before])


@pytest.mark.slow_except("mouse")
def test_each_command_is_copied(visit, operate):
    page = visit(FULL, LONG.id, permissions=["clipboard-read", "clipboard-write"])
    for text in (LONG.repeat, LONG.folder):
        command = page.locator(".command", has_text=text)
        operate(command.locator("button"))
        command.get_by_text("Copied").wait_for()
        assert page.evaluate("() => navigator.clipboard.readText()") == text


@pytest.mark.slow
def test_the_unfinished_cases_unfold(visit, operate):
    page = visit(FULL)
    assert "cut.short" not in page.inner_text("main")
    operate(page.locator("#absent summary"))
    assert "cut.short" in page.inner_text("main")


@pytest.mark.slow
def test_the_link_of_a_known_failure_is_followed(visit, operate):
    page = visit(RUN, RUN.results[2].id)
    page.route(LINK, lambda route: route.fulfill(body="the bug", content_type="text/html"))
    operate(page.locator("dialog a"))
    page.wait_for_url(LINK)
    assert page.inner_text("body") == "the bug"


@pytest.mark.slow
def test_each_status_filters(visit, operate):
    page = visit(RUN)
    for result in RUN.results:
        label = page.locator(f"#filter label:has(.{result.status})")
        operate(label, "Space")
        assert shown(page) == [f"{result.status}: {result.id}"]
        operate(label, "Space")
        assert len(shown(page)) == 4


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


@pytest.mark.slow
def test_words_find_each_fact_of_a_case(visit, operate):
    results = [
        Result("one", "pass", workarounds=("tied_weights",)),
        Result("two", "pass", unproven=("a copied send",)),
        Result("three", "pass", device="gpu", transport="nccl"),
    ]
    page = visit(Run({}, results))
    operate(page.locator("[type=search]"))
    searches = {"tied": "one", "copied send": "two", "GPU": "three", "nccl": "three"}
    for words, found in searches.items():
        page.keyboard.press("ControlOrMeta+a")
        page.keyboard.type(f"{words}\n")
        assert shown(page) == [f"pass: {found}"]


# Whether anything else is on top of a corner of the control.
IS_COVERED = """(it) => {
  const { left, right, top, bottom } = it.getBoundingClientRect();
  const corners = [left + 3, right - 3].flatMap((x) => [[x, top + 3], [x, bottom - 3]]);
  return corners.some((corner) => !it.contains(document.elementFromPoint(...corner)));
}"""


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 660], ids=["one row", "two rows"])
def test_the_filter_bar_never_hides_the_focused_case(visit, width):
    results = [Result(f"case_{number}", STATUSES[number % 8]) for number in range(24)]
    page = visit(Run({}, results), viewport={"width": width, "height": 400})
    links = page.locator("[data-case]")
    links.last.focus()
    for _ in range(links.count() - 1):
        page.keyboard.press("Shift+Tab")
        assert not page.locator("[data-case]:focus").evaluate(IS_COVERED)


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 360])
def test_close_covers_no_control_wherever_the_case_is_scrolled_to(visit, width):
    page = visit(FULL, LONG.id, viewport={"width": width, "height": 300})
    figures(page)
    page.click("#case summary >> nth=0")
    for control in page.locator("#case :is(.command button, summary)").all():
        control.evaluate("(it) => it.scrollIntoView({ block: 'start' })")
        assert not control.evaluate(IS_COVERED)
        assert not button(page, "Close").evaluate(IS_COVERED)


@pytest.mark.slow
def test_a_workaround_leads_to_its_finding(visit, operate):
    finding = Result(known_case("torch", "a_bug"), "known", notes=("The reason.",))
    links = {"a_bug": f"{LINK}0", "elsewhere": LINK, "odd": "javascript:alert(1)"}
    names = (*links, "unlinked")
    green = Result("green", "pass", device="cpu", workarounds=names, workaround_links=links)
    page = visit(Run({}, [green, finding]), green.id)
    for place in ("#case dd a", "footer a"):
        found = page.locator(place).evaluate_all("(all) => all.map((a) => [a.text, a.href])")
        assert found == [
            ["a_bug", page.url.replace("#green", f"#{finding.id}")],
            ["elsewhere", LINK],
        ]
    operate(page.locator("#case dd a").first)
    page.locator("#case").get_by_text("The reason.").wait_for()
    operate(button(page, "Close"))
    wait_for_overview(page)


@pytest.mark.slow
def test_the_filters_apply_after_back(visit):
    page = visit(RUN)
    page.click("#filter label:has(.pass)")
    page.click("#filter label:has(.skip)")
    page.fill("[type=search]", "paddle")
    page.goto("about:blank")
    page.go_back()
    page.get_by_text("1 of 4 cases", exact=True).wait_for()
    assert page.input_value("[type=search]") == "paddle"
    assert shown(page) == [f"pass: {RUN.results[1].id}"]


@pytest.mark.slow_except("Escape")
@pytest.mark.parametrize(
    "close",
    [
        pytest.param(lambda page: page.keyboard.press("Escape"), id="Escape"),
        pytest.param(lambda page: button(page, "Close").click(), id="Close"),
        pytest.param(lambda page: button(page, "Close").dblclick(), id="Close twice"),
        pytest.param(lambda page: page.mouse.click(*BACKDROP), id="backdrop"),
        pytest.param(lambda page: page.go_back(), id="Back"),
    ],
)
def test_closing_leaves_no_dead_step_for_back(visit, close):
    page = visit(RUN)
    for _ in range(2):
        open_case(page)
        close(page)
        wait_for_overview(page)
    page.go_forward()
    page.locator("dialog").wait_for()
    close(page)
    wait_for_overview(page)
    page.go_back()
    assert page.url == "about:blank"


@pytest.mark.slow
def test_closing_keeps_the_place_in_the_overview_and_its_filter(visit):
    page = visit(Run({}, [Result(f"case_{number}", "pass") for number in range(200)]))
    page.fill("[type=search]", "case_1")
    link = page.locator("a.mark").last
    link.scroll_into_view_if_needed()
    before = link.bounding_box(), shown(page)
    link.click()
    button(page, "Close").click()
    wait_for_overview(page)
    assert (link.bounding_box(), shown(page)) == before
    assert page.input_value("[type=search]") == "case_1"


@pytest.mark.slow
def test_a_case_that_was_linked_to_closes_onto_the_overview(visit):
    page = visit(RUN, FAILURE.id)
    page.keyboard.press("Escape")
    wait_for_overview(page)
    assert len(shown(page)) == 4
    page.go_back()
    assert page.url == "about:blank"


@pytest.mark.slow
def test_a_drag_across_the_edge_of_the_panel_leaves_it_open(visit):
    page = visit(RUN, FAILURE.id)
    inside = point(page.locator("#case .callout p").first)
    drag(page, inside, (BACKDROP[0], inside[1]))
    assert is_open(page)
    assert "leaves at step 3" in page.evaluate("() => String(getSelection())")
    drag(page, BACKDROP, inside)
    assert is_open(page)


@pytest.mark.slow
def test_a_double_click_acts_once(visit):
    page = visit(RUN)

    def second_click(*where):
        page.mouse.move(*where)
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)

    open_case(page)
    for under_the_pointer in (BACKDROP, point(button(page, "Close"))):
        second_click(*under_the_pointer)
        assert is_open(page)
    button(page, "Close").click()
    wait_for_overview(page)
    second_click(*point(page.locator(".listed a").first))
    assert page.evaluate("() => location.hash") == ""


def ticks(chart):
    return sorted(chart.locator(".xtick, .ytick").all_text_contents())


def zoom(chart):
    """Drags over a part of the chart, and gives what its axes said before."""
    area, whole = chart.locator(".nsewdrag").first, ticks(chart)
    drag(chart.page, point(area, 0.3, 0.3), point(area, 0.6, 0.6))
    button(chart, "Reset zoom").wait_for()
    assert ticks(chart) != whole
    return whole


def wait_for_whole(chart, whole):
    chart.get_by_text("Drag to zoom").wait_for()
    assert not button(chart, "Reset zoom").is_visible()
    assert ticks(chart) == whole


@pytest.mark.slow
def test_a_zoom_shows_its_way_out(visit, operate):
    page = visit(RUN, FAILURE.id)
    figures(page)
    for chart in page.locator(".charts section").all() * 2:
        whole = zoom(chart)
        operate(button(chart, "Reset zoom"))
        wait_for_whole(chart, whole)


@pytest.mark.slow
def test_a_double_click_ends_a_zoom_too(visit):
    page = visit(RUN, FAILURE.id)
    figures(page)
    # Plotly times a double click by the clock, which a busy machine would outrun.
    page.clock.set_fixed_time("2030-01-01")
    for chart in page.locator(".charts section").all():
        whole = zoom(chart)
        page.mouse.dblclick(*point(chart.locator(".nsewdrag").first))
        wait_for_whole(chart, whole)


@pytest.mark.slow
def test_pointing_at_a_step_gives_its_losses(visit):
    page = visit(RUN, FAILURE.id)
    figures(page)
    page.mouse.move(*point(page.locator(".chart .trace .point").nth(2)))
    values = page.locator(".tooltip span")
    values.first.wait_for()
    assert [float(text[1:]) for text in values.all_text_contents()] == [3.0, 3.25]
