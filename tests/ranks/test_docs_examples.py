"""The examples of the docs run as they are shown."""

import re
import shlex
import subprocess
import sys

import pytest
from helpers import ROOT, blocks

SCENARIOS, COMMANDS = ((ROOT / f"docs/{name}.md").read_text() for name in ("scenarios", "commands"))


@pytest.mark.slow
def test_the_hand_over_commands_run(tmp_path):
    (block,) = (each for each in blocks(COMMANDS, "sh") if "reshard" in each)
    script = f'sameloss() {{ {shlex.quote(sys.executable)} -m sameloss "$@"; }}\n{block}'
    done = subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Integrity: whole") == 2


def test_the_scenario_of_ones_own_passes(python, tmp_path):
    (tmp_path / "test_mine.py").write_text(blocks(SCENARIOS, "python")[0])
    done = python("-m", "unittest", cwd=tmp_path)
    assert re.search(r"Ran 1 test .*\n\nOK\n", done.stderr), done.stderr
    assert not (tmp_path / "results").exists()
