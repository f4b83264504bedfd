"""The charts of `report.html`: their legends, tooltips and axes, in headless Chromium."""

import math

import pytest
from browser.pages import FAILURE, drag, figures, point

from sameloss.suite.check.against.places import STAGES
from sameloss.suite.results import Curve, Difference, Gaps, Result, Run

# Neighbours are of different kinds, and a few pixels apart. Each has a bound of its own.
GAPS = {50: 1e-3, 51: 1e-3, 60: math.nan, 70: 0.0}
LAYERS = tuple(
    Difference(f"<b>{n}", 1, GAPS.get(n, 1e-7), (1 + n % 9) * 1e-6, STAGES[n % len(STAGES)])
    for n in range(120)
)
PORT = Result("check.against", "fail", curves=FAILURE.curves, gaps=FAILURE.gaps, layers=LAYERS)


def charts_of(visit, result):
    page = visit(Run({}, [result]), viewport={"width": 1280, "height": 1100})
    figures(page)
    return page.locator(".charts section").all()


def tooltip_at(chart, x, y):
    """Point at a value, and return the tooltip's lines."""
    chart.page.mouse.move(0, 0)
    chart.locator(".tooltip").wait_for(state="hidden")
    place = """(chart, [x, y]) => {
      const { xaxis, yaxis } = chart._fullLayout, box = chart.getBoundingClientRect();
      return [box.x + xaxis._offset + xaxis.d2p(x), box.y + yaxis._offset + yaxis.d2p(y)];
    }"""
    chart.page.mouse.move(*chart.locator(".chart").evaluate(place, [x, y]))
    chart.locator(".tooltip").wait_for()
    return chart.locator(".tooltip > *").all_text_contents()


@pytest.mark.slow
def test_a_tooltip_has_one_place_with_its_own_bound(visit):
    layers, _, gaps = charts_of(visit, PORT)
    assert tooltip_at(layers, 10, 1e-7) == ["<b>10", "□gap 1.0e-7, bound 2.0e-6"]
    assert tooltip_at(layers, 11, 3e-6) == ["<b>11", "✚gap 1.0e-7, bound 3.0e-6"]
    assert tooltip_at(layers, 51, 1e-3) == ["<b>51", "✚gap 1.0e-3, bound 7.0e-6: beyond it"]
    assert tooltip_at(gaps, 2, 1e-6) == ["step 2", "◆gap 0, bound 1.0e-6"]
    assert tooltip_at(gaps, 4, 1e-6) == ["step 4", "◆gap not finite, bound 1.0e-6: beyond it"]


@pytest.mark.slow
def test_a_tooltip_has_nothing_of_the_steps_nearby(visit):
    whole = Curve("whole", tuple(range(1, 201)), tuple(map(float, range(1, 201))))
    killed = Curve("killed", whole.steps[:100], whole.losses[:100], saves=(100,))
    (loss,) = charts_of(visit, Result("long", "pass", curves=(whole, killed)))
    assert tooltip_at(loss, 100, 50) == ["step 100", "○100.000000", "◆100.000000", "▼saved"]
    assert tooltip_at(loss, 101, 50) == ["step 101", "○101.000000"]
    # A long curve still shows the shape that its legend has.
    assert all(each.locator(".point").count() for each in loss.locator(".trace").all())


@pytest.mark.slow
def test_no_legend_has_a_sign_twice(visit):
    curves = tuple(Curve(f"run {n}", (1, 2), (1.0, math.nan), (1,), (1,)) for n in range(13))
    gaps = tuple(Gaps(f"run {n} against 0", (1, 2), (1.0, math.nan), (0, 0)) for n in range(13))
    charts = charts_of(visit, Result("many", "fail", curves=curves, gaps=gaps, layers=LAYERS))
    for chart, count in zip(charts, (len(STAGES) + 4, 13 + 3, 13 + 3), strict=True):
        signs = chart.locator(".legend i").all_inner_texts()
        assert len(set(signs)) == len(signs) == count
        symbols = chart.locator(".chart").evaluate(
            "({ data }) => data.flatMap((it) => (it.name !== 'bound' && it.marker?.symbol) || [])"
        )
        assert len(set(symbols)) == len(symbols)


def test_points_beyond_their_bound_are_red_and_have_a_stem(visit):
    layers, _, gaps = charts_of(visit, PORT)
    red = """(points) => {
      const red = getComputedStyle(document.querySelector('h2 .fail')).backgroundColor;
      const isRed = ({ style }) => [style.fill, style.stroke].includes(red);
      const isGap = (it) => it.closest('.trace').__data__[0].trace.yaxis === 'y';
      return points.filter(isGap).filter(isRed).map((it) => it.__data__.x).sort();
    }"""
    drawn = figures(layers.page)
    for chart, figure, beyond in ((layers, drawn[0], [50, 51]), (gaps, drawn[2], [3])):
        assert chart.locator(".point").evaluate_all(red) == beyond
        assert sorted(set(figure["named"]["beyond its bound"]["x"]) - {None}) == beyond
        assert "┃beyond its bound" in chart.locator(".legend span").all_inner_texts()
    assert "first beyond its bound: <b>50" in layers.locator(".legend").inner_text()


@pytest.mark.slow
def test_the_layers_are_drawn_where_there_is_no_curve(visit):
    (layers,) = charts_of(visit, Result("check.against", "pass", layers=LAYERS[:50]))
    assert "beyond" not in layers.locator(".legend").inner_text()


@pytest.mark.slow
def test_every_zoom_keeps_both_axes(visit):
    for chart in charts_of(visit, PORT):
        for _ in range(3):
            area, before = chart.locator(".nsewdrag").first, chart.locator(".ytick")
            labels = before.all_text_contents()
            drag(chart.page, point(area, 0.55, 0.3), point(area, 0.7, 0.45))
            chart.page.wait_for_function(
                """([chart, before]) => {
                  const now = [...chart.querySelectorAll('.ytick')].map((it) => it.textContent);
                  return now.join() !== before.join();
                }""",
                arg=[chart.element_handle(), labels],
            )
            axis = chart.locator(".chart").evaluate("(it) => it.layout.yaxis")
            low, high = (10**end if axis["type"] == "log" else end for end in axis["range"])
            values = [float(text) for text in chart.locator(".ytick").all_text_contents()]
            assert len(set(values)) == len(values) >= 2
            assert all(low <= value <= high for value in values)
            if "each layer" not in chart.locator("h3").inner_text():
                steps = chart.locator(".xtick").all_text_contents()
                assert steps
                assert all(map(str.isdecimal, steps))
