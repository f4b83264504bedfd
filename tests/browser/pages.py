"""What the tests of `report.html` share: a small run, and ways to read and work a page."""

import math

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
