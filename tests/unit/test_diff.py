"""`sameloss diff`"""

import math

import pytest

from sameloss.suite.cli.main import main
from sameloss.suite.results import RED, Curve, Result, Run

STEADY = Result("steady", "pass")


@pytest.fixture
def diff(tmp_path, capsys):
    def diff(old, new):
        for name, run in (("old run", old), ("new run", new)):
            (tmp_path / name).mkdir()
            run.write(tmp_path / name)
        status = main(["diff", str(tmp_path / "old run"), str(tmp_path / "new run/results.json")])
        return status, "".join(capsys.readouterr())

    return diff


def run_with(status):
    return Run({}, [STEADY, *([Result("case", status, message="Why.\nMore.")] if status else [])])


def trained(*losses, **environment):
    curves = tuple(
        Curve(f"phase {number}", tuple(range(1, len(each) + 1)), each)
        for number, each in enumerate(losses)
    )
    return Run(environment, [Result("case", "pass", curves=curves)])


@pytest.mark.parametrize(
    ("old", "new", "heading", "exit_status"),
    [
        *(("pass", red, "Newly failing", 1) for red in RED),
        *((old, "fail", "Newly failing", 1) for old in ("known", "skip", None)),
        ("pass", "skip", "Passed before, now skipped", 1),
        ("pass", "known", "Now a known failure", 0),
        ("fail", "crash", "Still failing, in another way", 0),
        ("fail", "pass", "Fixed", 0),
        ("known", "fixed", "Fixed", 0),
        ("fail", "skip", "Failed before, now skipped", 0),
        ("skip", "pass", "Skipped before, now passing", 0),
        (None, "pass", "Added", 0),
        ("pass", None, "Removed", 0),
    ],
)
def test_changes_of_status(diff, old, new, heading, exit_status):
    status, output = diff(run_with(old), run_with(new))
    assert f"{heading} (1)\n  case\n    {old or 'absent'} -> {new or 'absent'}" in output
    assert status == exit_status
    assert output.splitlines()[-1].startswith("Regression" if status else "No regression")


def test_the_same_losses_in_a_new_build_are_unchanged(diff):
    old, new = (trained((4.0, math.nan), torch=version) for version in ("2.13", "2.14"))
    assert diff(old, new) == (0, "torch: 2.13 -> 2.14\nUnchanged: 1 case ran in both\n")


def test_a_failure_that_stays_is_counted(diff):
    expected = "Unchanged: 2 cases ran in both, 1 still failing\n"
    assert diff(run_with("fail"), run_with("fail")) == (0, expected)


def test_the_first_step_that_moved_in_any_phase_even_by_one_bit(diff):
    old = trained((4.0, 3.0, 2.0), (4.0, 3.0, 2.0))
    status, output = diff(old, trained((4.0, 3.0, 2.5), (4.0, math.nextafter(3, 4), 2.0)))
    assert "first at step 2 (phase 1): 3.0 -> 3.0000000000000004; by up to 0.5" in output
    assert status == 0


@pytest.mark.parametrize(
    ("new", "doubt"),
    [
        (trained((4.0,), seed="7"), "The seeds differ (default and 7)"),
        (trained((5.0,), seed="7"), "so losses were not compared"),
        (trained(), "Only one run has the losses of 1"),
        (trained((4.0, 3.0)), "its losses cannot be paired"),
    ],
)
def test_losses_that_cannot_be_compared_are_not_unchanged(diff, new, doubt):
    status, output = diff(trained((4.0,)), new)
    assert doubt in output
    assert "Unchanged" not in output
    assert "first at step" not in output
    assert status == 0


@pytest.mark.parametrize("lack", [{"unfinished": ["case"]}, {"merged_shards": [(1, 2)]}])
def test_an_incomplete_new_run_is_red(diff, lack):
    status, output = diff(run_with("pass"), Run({}, [STEADY], **lack))
    assert "The new run is incomplete" in output
    assert status == 1


@pytest.mark.parametrize("results", [[], [Result("other", "pass")], [Result("steady", "skip")]])
def test_nothing_in_common_is_no_answer(diff, results):
    status, output = diff(Run({}, results), Run({}, [STEADY]))
    assert "nothing to compare" in output
    assert status == 2


def test_a_foreign_file_gets_one_line(tmp_path, capsys):
    (path := tmp_path / "package.json").write_text('{"name": "other"}')
    assert main(["diff", str(path), str(path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "package.json: it is not a results file" in line
