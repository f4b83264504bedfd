"""A run in the terminal, in a CI log and in a job's Markdown summary."""

import contextlib
import os
import pty
import re
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt

from sameloss.suite.report import markdown, page, sentences
from sameloss.suite.report.outputs import finish
from sameloss.suite.report.terminal import Terminal
from sameloss.suite.results import Result, Run

SHOW = r"""
from sameloss.suite.results import Result
from sameloss.suite.results import Run
from sameloss.suite.report.terminal import Terminal

noisy = "[bold]:smile: \x1b[31mred\x1b[0m \x1b]0;title\x07 \u03b2\nsecond"
run = Run({}, [Result("a", "pass", 1), Result("b", "skip", 0, noisy)])
run.results.append(Result("c", "fail", 2, noisy))
with Terminal(3) as terminal:
    try:
        for result in run.results:
            terminal.show(result)
    except KeyboardInterrupt:
        raise SystemExit(7)
terminal.sum_up(run)
terminal.close_with(run)
"""
PLAIN = r"""PASS  a  (1.0 s)
SKIP  b  ([bold]:smile: red \x1b]0;title\x07 β second)
FAIL  c  (2.0 s)

FAIL  c
  [bold]:smile: red \x1b]0;title\x07 β
  second

1 passed, 1 failed, 1 skipped
"""


def show(stdout=subprocess.PIPE, **variables):
    ours = {"TERM": "xterm", "PYTHONIOENCODING": "utf-8", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", SHOW]
    return subprocess.run(command, stdout=stdout, env=ours | variables, timeout=120)


def show_on_a_terminal(**variables):
    ours, theirs = pty.openpty()
    assert show(theirs, **variables).returncode == 0
    os.close(theirs)
    output = b""
    with contextlib.suppress(OSError):  # which is how a terminal ends
        while chunk := os.read(ours, 4096):
            output += chunk
    os.close(ours)
    return output.decode()


def test_without_a_terminal_it_is_plain_lines():
    assert show().stdout.decode() == PLAIN


def test_a_log_that_takes_only_ascii():
    assert show(PYTHONIOENCODING="ascii").stdout.decode() == PLAIN.replace("β", r"\u03b2")


def test_a_terminal_gets_colour_and_progress_but_none_of_a_ranks_controls():
    output = show_on_a_terminal()
    assert "\x1b[32mPASS" in output
    assert "3/3" in output
    assert "\x07" not in output


def test_no_color():
    output = show_on_a_terminal(NO_COLOR="1")
    assert "PASS  a  (1.0 s)" in output
    assert "\x1b[0m" not in output  # every style ends with it


def test_forced_colour_brings_no_progress_bar_into_a_log():
    output = show(FORCE_COLOR="1").stdout.decode()
    assert "\x1b[32mPASS" in output
    assert "/3" not in output


def test_a_reader_that_leaves_interrupts_the_run():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        assert show(pipe).returncode == 7


def test_cases_are_counted_by_device():
    used = [("cpu", "gloo"), ("cpu", "gloo"), ("cpu", "mpi"), ("cpu", "gloo, mpi"), ("gpu", "nccl")]
    results = [Result("a", "pass", device=device, transport=over) for device, over in used]
    assert sentences.remarks(Run({}, [*results, Result("b", "skip", device="gpu")])) == [
        "4 cases ran on CPU: 2 over gloo, 1 over mpi, 1 over both",
        "1 case ran on GPU over nccl",
    ]


def test_a_green_run_ends_in_counts_and_the_page_has_the_lists(capsys):
    a = Result("a", "pass", device="cpu", workarounds=("clip", "<lamb>"), unproven=("streams",))
    b = Result("b", "pass", device="cpu", workarounds=("clip", "flex"))
    skipped = Result("c", "skip", device="cpu", workarounds=("unused",), unproven=("copies",))
    run = Run({}, [a, b, skipped, Result("d", "pass", device="cpu")])
    ending = [
        "3 cases ran on CPU",
        "Worked around: 3 framework bugs in 2 cases (see the report)",
        "Not proven: 1 framework part in 1 case (see the report)",
    ]
    Terminal().sum_up(run)
    assert capsys.readouterr().out.strip().splitlines() == ending
    assert "\n".join(ending) in markdown.summary(run)
    assert re.findall("<li>(.*)</li>", page.render(run).partition("<footer>")[2]) == [
        "&lt;lamb&gt; (1 case)",
        "clip (2 cases)",
        "flex (1 case)",
        "streams (1 case)",
    ]


@pytest.mark.parametrize(
    ("statuses", "unfinished", "headline"),
    [
        (["pass", "skip", "fixed"], [], "Same loss"),
        (["pass", "known"], [], "Same loss, but for 1 known failure"),
        (["pass", "crash"], [], "1 of 2 cases failed"),
        (["pass"], ["b"], "The run is incomplete"),
        (["skip"], [], "No verdict"),
    ],
)
def test_headline(statuses, unfinished, headline):
    run = Run({}, [Result("a", status) for status in statuses], unfinished=unfinished)
    assert sentences.headline(run) == headline


def test_the_summary_is_appended_and_its_text_is_not_markup(tmp_path, monkeypatch):
    (path := tmp_path / "summary.md").write_text("Earlier.\n\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(path))
    text = "<img src=x>\n```\n# heading [link](x)\n````"
    finish(Run({"torch": text}, [Result(text, "fail", message=text)]), tmp_path)
    html = MarkdownIt().render(path.read_text())
    assert html.startswith("<p>Earlier.</p>\n<h2>:x: sameloss: The case failed</h2>")
    assert "<strong>0 passed, 1 failed, 0 skipped</strong>" in html
    assert "&lt;img src=x&gt;\n```\n# heading" in html
    assert not any(tag in html for tag in ("<img", "<h1", "<a "))


def test_the_summary_stays_within_githubs_limit():
    results = [Result(f"case {n}", "error", message="é" * 50_000 + "Cause") for n in range(2000)]
    summary = markdown.summary(Run({}, results))
    assert len(summary.encode()) < 2**20
    assert "Cause" in summary
    assert "And 1,950 more" in summary


def test_a_summary_that_cannot_be_written_costs_no_result(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "not/there"))
    finish(Run({}, [Result("a", "pass")]), tmp_path)
    assert "cannot write the summary" in capsys.readouterr().err
    assert {path.name for path in tmp_path.iterdir()} == {"results.json", "junit", "report.html"}
