"""A run in Markdown, for the summary page of a GitHub Actions job."""

import re

from sameloss.suite.report import sentences
from sameloss.suite.report.text import one_line, printable, unbroken
from sameloss.suite.results import Run

# GitHub drops a summary of more than 1 MiB.
MAX_CASES, MAX_CHARACTERS = 50, 4000


def summary(run: Run, trouble: str = "") -> str:
    """Render the run. `trouble` says why the reports could not be written, if so."""
    status = run.exit_status or (2 if trouble else 0)
    icon = {0: ":white_check_mark:", 1: ":x:", 2: ":warning:"}[status]
    blocks = [f"## {icon} sameloss: {sentences.headline(run)}", f"**{run.summary}**"]
    blocks += [f"**{line}**" for line in sentences.absences(run)]
    blocks.append(_fenced(trouble))
    facts = [", ".join(f"{key} {value}" for key, value in run.environment.items())]
    facts += sentences.remarks(run) + sentences.caveats(run)
    about = "\n".join(map(unbroken, filter(None, facts)))
    blocks.append(_fenced(about, spared=len(run.environment.get("command", ""))))
    # Skipped cases are listed only if no case ran.
    listed = ("skip",) if run.exit_status == 2 else ("fixed",)
    cases = [result for result in run.results if result.red]
    cases += [result for result in run.results if result.status in listed]
    for result in cases[:MAX_CASES]:
        text = f"{result.status.upper()} {one_line(result.id)}\n{result.explanation}"
        blocks.append(_fenced(text, spared=len(result.repeat)))
    if len(cases) > MAX_CASES:
        blocks.append(f"And {len(cases) - MAX_CASES:,} more: see `report.html`.")
    return "\n\n".join(filter(None, blocks)) + "\n\n"


def _fenced(text: str, spared: int = 0) -> str:
    """Put text in a code block whose fence is longer than any run of backticks in the text.
    A long text loses its middle. `spared` is the length of a command near its end, to keep whole.
    """
    text = printable(text).strip()
    start, end = MAX_CHARACTERS // 2, MAX_CHARACTERS // 2 + spared
    if len(text) > start + end:  # a traceback ends with its cause
        text = f"{text[:start]}\n[...]\n{text[-end:]}"
    fence = "`" * (1 + max([2, *map(len, re.findall("`+", text))]))
    return f"{fence}text\n{text}\n{fence}" if text else ""
