"""`report.html`: one file that opens offline. Its template, style and scripts are in `assets`."""

import functools
import json
from importlib import resources
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from sameloss.suite.report import sentences
from sameloss.suite.report.overview import arrange
from sameloss.suite.report.text import counted, first_line, printable
from sameloss.suite.results import RED, STATUSES, Run, as_json, known_case

ASSETS = Path(__file__).with_name("assets")
MARKS = {"pass": "✓", "known": "K", "fixed": "F", "skip": "/"}
MARKS |= {"fail": "✕", "error": "!", "timeout": "T", "crash": "C"}


@functools.cache
def _template() -> jinja2.Template:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["first_line"] = first_line
    return templates.get_template("page.html")


def render(run: Run) -> str:
    grid, matrices = arrange(run.results)
    cases = json.dumps(_printable(as_json(run.results)), separators=(",", ":"))
    return _template().render(
        run=run,
        sentences=sentences,
        counted=counted,
        counts={status: run.counts[status] for status in STATUSES if run.counts[status]},
        marks=MARKS,
        red=RED,
        grid=grid,
        matrices=matrices,
        findings=_findings(run),
        # With no "<" in it, no text can end the element that holds it.
        cases=Markup(cases.replace("<", "\\u003c")),
        plotly=Markup(
            _plotly() if any(r.curves or r.gaps or r.layers for r in run.results) else ""
        ),
    )


def _findings(run: Run) -> dict[str, str]:
    """Where each workaround links to: its known case if the run has that, or else upstream."""
    links = {
        name: link
        for result in run.results
        for name, link in result.workaround_links.items()
        if link.startswith(("https://", "http://"))  # a results file may hold any text
    }
    names = {name for result in run.results for name in result.workarounds}
    for result in run.results:
        name = result.scenario
        is_its_case = name in names and result.id == known_case(result.framework, name)
        if is_its_case and result.status == "known":
            links[name] = f"#{quote(result.id)}"
    return links


def _plotly() -> str:
    """Read plotly.js directly, because `plotly.offline` may import all of IPython."""
    return (resources.files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8")


def _printable(value: Any) -> Any:
    if isinstance(value, dict):
        return {printable(key): _printable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_printable(item) for item in value]
    return printable(value) if isinstance(value, str) else value
