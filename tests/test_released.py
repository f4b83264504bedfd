"""Files of released formats. Never write them again: a new format adds another beside them."""

from pathlib import Path

from sameloss.suite.report.reading import read_run
from sameloss.suite.run import catalogue, expectations_file

RELEASED = Path(__file__).parent / "released"


def test_results_of_format_1_still_open_whole():
    run = read_run(RELEASED / "results-1.json")
    passed, *_, failed = run.results
    assert [result.status for result in run.results] == ["pass", "skip", "known", "fail"]
    assert (len(passed.curves[0].losses), len(passed.gaps[0].bounds)) == (8, 8)
    assert (failed.lost, failed.differences[0].key) == (("data",), "data/consumed")
    assert run.environment["paddle"] == "3.3.1"


def test_expectations_of_format_1_still_open():
    (entry,) = expectations_file.read(RELEASED / "expectations-1.toml", catalogue.all_cases())
    assert entry.reason
    assert any(map(entry.names, catalogue.all_cases()))
