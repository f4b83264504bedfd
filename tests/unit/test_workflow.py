"""This repository's workflows, which no test can run."""

import argparse
import importlib
import re
import shlex
from pathlib import Path

import pytest

from sameloss.suite.backend import FRAMEWORKS

FOLDER = Path(__file__).parents[2] / ".github/workflows"
WORKFLOWS = {path.stem: path.read_text() for path in sorted(FOLDER.glob("*.yml"))}
FIRST_ON_NODE_24 = {"cache": 5, "checkout": 5, "setup-python": 6, "upload-artifact": 6}


def test_no_action_needs_a_retired_node():
    used = re.findall(r"uses: actions/([\w-]+)@v(\d+)", "".join(WORKFLOWS.values()))
    assert dict(used).keys() == FIRST_ON_NODE_24.keys()
    assert [name for name, major in used if int(major) < FIRST_ON_NODE_24[name]] == []


@pytest.mark.parametrize("name", WORKFLOWS)
def test_kept_checkpoints_are_uploaded_with_their_hidden_files(name):
    (upload,) = (step for step in WORKFLOWS[name].split("\n      - ") if "upload-artifact" in step)
    assert "include-hidden-files: true" in upload


def test_the_nightly_workflow_runs_each_framework_by_commands_that_parse():
    text = WORKFLOWS["nightly"]
    assert tuple(re.findall(r"- framework: (\w+)", text)) == FRAMEWORKS
    lines = re.findall(r"run: sameloss (.*)", text.replace("$FRAMEWORK", "torch"))
    assert [line.split()[0] for line in lines] == ["run", "diff"]
    for name, *words in map(shlex.split, lines):
        parser = argparse.ArgumentParser()
        importlib.import_module(f"sameloss.suite.cli.{name}").configure(parser)
        parser.parse_args(words)
