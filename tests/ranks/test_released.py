"""Files of released formats. Never write them again: a new format adds another beside them."""

import argparse
import importlib
from pathlib import Path

import pytest

from sameloss.suite.report.reading import read_run
from sameloss.suite.run import catalogue, expectations_file

RELEASED = Path(__file__).parents[1] / "released"


def test_results_of_format_1_still_open_whole():
    run = read_run(RELEASED / "results-1.json")
    passed, *_, failed = run.results
    assert [result.status for result in run.results] == ["pass", "skip", "known", "fail"]
    assert (len(passed.curves[0].losses), len(passed.gaps[0].bounds)) == (8, 8)
    assert (failed.lost, failed.differences[0].key) == (("data",), "data/consumed")
    assert run.environment["paddle"] == "3.3.1"


def test_results_without_a_family_get_it_from_their_id():
    passed = read_run(RELEASED / "results-1.json").results[0]
    assert passed.id.startswith(f"{passed.framework}_cases.")
    assert passed.id.endswith(f".Test{passed.family}.test_{passed.scenario}")


@pytest.mark.slow
def test_a_program_against_the_whole_released_api_passes(python, tmp_path):
    program = RELEASED / "program-1.py"
    done = python(program, cwd=tmp_path)
    assert done.stderr.endswith("\nOK\n"), done.stderr
    assert "Ran 6 tests" in done.stderr


def test_no_released_command_or_option_is_gone():
    for name, *options in map(str.split, (RELEASED / "options.txt").read_text().splitlines()):
        parser = argparse.ArgumentParser()
        importlib.import_module(f"sameloss.suite.cli.{name}").configure(parser)
        assert set(options) <= {
            each for action in parser._actions for each in action.option_strings
        }


def test_expectations_of_format_1_still_open():
    (entry,) = expectations_file.read(RELEASED / "expectations-1.toml", catalogue.all_cases())
    assert entry.reason
    assert any(map(entry.names, catalogue.all_cases()))
