"""`sameloss report`"""

import itertools

import pytest

from sameloss.suite.cli.main import main
from sameloss.suite.report.merge import merge
from sameloss.suite.report.reading import read_run
from sameloss.suite.results import Result, Run


def shard(index, count, selection="torch"):
    return Run({}, [Result(f"{selection}.Test.test_{index}_of_{count}", "pass")], (index, count))


@pytest.fixture
def report(tmp_path, capsys, monkeypatch):
    """Each part gets a folder, named by its position. That of None is left empty."""
    monkeypatch.chdir(tmp_path)

    def report(*parts, out="merged run"):
        for number, part in enumerate(parts):
            (tmp_path / str(number)).mkdir(exist_ok=True)
            if part:
                part.write(tmp_path / str(number))
        status = main(["report", *map(str, range(len(parts))), "--out", out])
        return status, "".join(capsys.readouterr())

    return report


def test_all_shards_make_one_green_run(report, tmp_path):
    status, output = report(shard(2, 2), shard(1, 2))
    assert (status, output.splitlines()[-1]) == (0, "2 passed, 0 failed, 0 skipped")
    out = tmp_path / "merged run"
    assert len(read_run(out).results) == 2
    assert "Same loss" in (out / "report.html").read_text(encoding="utf-8")
    assert 'tests="2"' in (out / "junit/TEST-torch.Test.xml").read_text()


@pytest.mark.parametrize("died", [[], [None]])
def test_a_missing_shard_is_red_everywhere(report, tmp_path, died):
    status, output = report(shard(1, 3), *died, shard(3, 3))
    assert status == read_run(tmp_path / "merged run").exit_status == 1
    assert "Missing shard: 2/3" in output
    assert "Missing shard: 2/3" in (tmp_path / "merged run/report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("parts", "missing"),
    [
        ([shard(1, 2), shard(1, 2)], [(2, 2)]),
        ([shard(1, 2), shard(1, 2), shard(2, 2)], []),
        ([shard(1, 2), shard(2, 3)], [(2, 2), (1, 3), (3, 3)]),
        ([shard(1, 2), shard(2, 2), shard(1, 1, "paddle")], []),
        ([shard(1, 2), shard(2, 2), shard(1, 2, "paddle")], [(2, 2)]),
        ([shard(n, 2, name) for n in (1, 2) for name in ("torch", "paddle")], []),
        ([shard(1, 2), Run({}, shard=(2, 2))], []),
        ([merge([shard(1, 3), shard(2, 3)]), shard(3, 3)], []),
        ([merge([shard(1, 3), shard(2, 3)]), shard(2, 3)], [(3, 3)]),
        ([merge([shard(1, 2), shard(2, 2)]), shard(2, 2)], []),
    ],
)
def test_each_split_must_be_whole_in_any_order(parts, missing):
    for ordered in itertools.permutations(parts):
        run = merge(ordered)
        assert (run.missing_shards, run.exit_status) == (missing, int(bool(missing)))


def test_an_interrupted_part_is_red_until_its_cases_have_run(report):
    interrupted = Run({}, [Result("a", "pass")], unfinished=["b"])
    status, output = report(interrupted)
    assert "Interrupted: 1 case did not finish" in output
    assert status == 1
    assert report(interrupted, Run({}, [Result("b", "pass")]))[0] == 0


@pytest.mark.parametrize(("worse", "better"), [("crash", "pass"), ("pass", "skip")])
def test_a_case_that_is_there_twice_keeps_its_worse_result(worse, better):
    for statuses in ((worse, better), (better, worse)):
        (result,) = merge([Run({}, [Result("a", status)]) for status in statuses]).results
        assert result.status == worse
        assert ", ".join(statuses) in result.notes[0]


def test_environments_that_differ_are_all_shown():
    environments = (
        {"torch": "2.13", "device": "cpu, gpu"},
        {"torch": "2.14", "device": "cpu", "paddle": "3.3"},
        {"torch": "2.13", "device": "none"},
    )
    merged = merge([Run(each) for each in environments]).environment
    assert merged == {"torch": "2.13 | 2.14", "device": "cpu, gpu", "paddle": "3.3"}


def test_the_files_of_a_failure_are_found_where_the_part_now_is(report, tmp_path):
    (tmp_path / "0/m.Test.a").mkdir(parents=True)
    _, output = report(Run({}, [Result("m.Test.a", "fail", folder="/runner/out/m.Test.a/")]))
    assert " 0/m.Test.a/" in output


def test_one_run_is_drawn_again_in_place_but_a_merge_overwrites_no_part(report, tmp_path):
    assert report(shard(1, 1), out="0")[0] == 0
    status, output = report(shard(1, 2), shard(2, 2), out="0")
    assert "choose another --out" in output
    assert (status, read_run(tmp_path / "0")) == (2, shard(1, 2))


def test_a_part_that_is_not_there_is_refused_and_nothing_is_written(report, tmp_path):
    status, output = report(shard(1, 1), None)
    assert output == "sameloss: cannot read 1/results.json: no such file or folder\n"
    assert status == 2
    assert not (tmp_path / "merged run").exists()


def test_skips_alone_are_not_green(report):
    assert report(Run({}, [Result("a", "skip")]))[0] == 2


def test_parts_of_different_selections_do_not_make_a_whole():
    torch = Run({}, [Result("torch.a", "pass")], (1, 2), selection=["torch.a", "torch.b"])
    paddle = Run({}, [Result("paddle.b", "pass")], (2, 2), selection=["paddle.a", "paddle.b"])
    merged = merge([torch, paddle])
    assert (merged.exit_status, merged.unfinished) == (1, ["torch.b", "paddle.a"])
