"""A command that we print gives bash the very words that it was made from."""

import os
import subprocess
from pathlib import Path
from xml.etree import ElementTree

from markdown_it import MarkdownIt

from sameloss.suite.cli.run import repeated_options
from sameloss.suite.report import junit, markdown
from sameloss.suite.report.shell import command_line
from sameloss.suite.report.terminal import Terminal
from sameloss.suite.results import Result, Run
from sameloss.suite.settings import Settings

WORDS = [
    "python", "-c", "if True:\n    print('a\\n')\n\n\tpass\r\n", "", "two  spaces", "{dir}", "模型",
    "$HOME `id` !! * ~ \"'", "\x1b[31mred\x07", "\x01f", "\u202e\xa0\u3000", "not UTF-8: \udce9",
    "```]]></script>&amp;", "long\n" * 1000,
]  # fmt: skip
COMMAND = command_line(WORDS)
RUN = Run({"command": COMMAND}, [Result("a", "fail", message="line\n" * 2000, repeat=COMMAND)])


def pasted(command):
    done = subprocess.run(["bash", "-c", f"printf '%s\\0' {command}"], capture_output=True)
    assert done.returncode == 0, done.stderr
    return [os.fsdecode(word) for word in done.stdout.split(b"\0")[:-1]]


def rest_of_line(text, start):
    return text.partition(start)[2].partition("\n")[0]


def test_a_plain_command_stays_plain():
    assert command_line(["sameloss", "run", "-k", "*a b"]) == "sameloss run -k '*a b'"


def test_from_the_terminal(capsys):
    Terminal().sum_up(RUN)
    assert pasted(rest_of_line(capsys.readouterr().out, "Repeat:")) == WORDS


def test_from_the_markdown_summary():
    blocks = MarkdownIt().parse(markdown.summary(RUN))
    text = "".join(each.content for each in blocks if each.type == "fence")
    for start in ("Repeat:", "command "):
        assert pasted(rest_of_line(text, start)) == WORDS


def test_from_junit():
    (suite,) = map(ElementTree.fromstring, junit.render(RUN).values())
    assert pasted(rest_of_line(suite.findtext(".//failure"), "Repeat:")) == WORDS
    assert pasted(suite.find(".//property[@name='command']").get("value")) == WORDS


def test_from_the_page(visit):
    page = visit(RUN)
    for place in ("header dd", ".command code"):
        assert pasted(page.inner_text(place)) == WORDS


def test_the_options_of_a_run_are_quoted_alike():
    options = repeated_options(Settings(torch_python=Path("my\nvenv/python")))
    assert pasted(rest_of_line(f"sameloss{options}", "sameloss")) == [
        "--torch-python",
        "my\nvenv/python",
    ]
