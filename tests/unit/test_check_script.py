"""`scripts/check.sh`: no part is lost, and none passes unless it ran well."""

import re

import pytest
from helpers import ROOT, shell

SCRIPT = (ROOT / "scripts/check.sh").read_text()
PARTS = """
source "$ROOT/scripts/parts.sh"
part_good() { true; }
part_bad() { false; true; }
part_absent() { cannot_run "it needs root"; }
run_parts """


@pytest.mark.parametrize(
    ("names", "status", "results"),
    [
        ("bad absent good", 1, ["FAILED", "SKIPPED", "passed"]),
        ("good absent", 0, ["passed", "SKIPPED"]),
    ],
)
def test_it_goes_on_and_ends_with_a_line_for_each_part(tmp_path, names, status, results):
    done = shell(PARTS + names, tmp_path)
    rows = re.findall(r"^(\w+) +(\w+) +\d+ s$", done.stdout, re.M)
    assert (done.returncode, rows) == (status, list(zip(names.split(), results, strict=True)))
    assert "it needs root" in done.stderr


def test_all_has_every_part_and_every_test_script_and_is_described(tmp_path):
    done = shell('"$ROOT/scripts/check.sh" --all lint lnit', tmp_path)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])  # refused before any set-up
    listed = done.stderr.partition("The parts are:")[2].split()
    assert listed == re.findall(r"^part_([\w-]+)\(\)", SCRIPT, re.M)
    assert listed == re.findall(r"^\| `([\w-]+)` \|", (ROOT / "CONTRIBUTING.md").read_text(), re.M)
    assert [path.name for path in ROOT.glob("scripts/test_*.sh") if path.name not in SCRIPT] == []
