"""`sameloss explore`: what it draws, how it shrinks, and a planted fault from end to end."""

import itertools
import json
import runpy

import pytest
from helpers import ROOT

from sameloss.common.errors import UsageError
from sameloss.suite.backend import FRAMEWORKS, backend_for
from sameloss.suite.explore import drawing
from sameloss.suite.explore.building import scenario_of
from sameloss.suite.explore.cost import cost
from sameloss.suite.explore.search import Search
from sameloss.suite.explore.shrinking import explains, shrink, symptom
from sameloss.suite.explore.source import source_of
from sameloss.suite.results import Result
from sameloss.suite.run import catalogue

# A bug that shows only where a piecewise schedule, SGD with momentum and a native resume meet.
RARE_FAULT = """
import sys

if "torch" in sys.orig_argv:
    from torch.optim.lr_scheduler import MultiStepLR

    def load_state_dict(self, state, load=MultiStepLR.load_state_dict):
        if not self.optimizer.defaults.get("momentum"):
            load(self, state)

    MultiStepLR.load_state_dict = load_state_dict
"""
RARE = {"framework": "torch", "optimizer": "momentum", "rates": "piecewise", "resume": "native"}
FIRST_SEED_THAT_DRAWS_IT = 14  # only saves time: the test looks on from here


def build(choices):
    try:
        scenario = scenario_of("found", choices)
    except UsageError:
        return None
    obstacles = (backend_for(p.framework).obstacle(p, "cpu") for p in scenario.phases)
    return None if any(obstacles) else scenario


def drawn(seed, count, frameworks=FRAMEWORKS, build=build):
    return list(itertools.islice(drawing.draws(seed, frameworks, build), count))


@pytest.fixture(scope="module")
def sample():
    return drawn(1, 24)


@pytest.mark.slow
def test_a_seed_gives_the_same_scenarios_in_any_process(python, sample):
    code = "from ranks.test_explore import drawn; print(drawn(1, 3))"
    assert python("-c", code, PYTHONHASHSEED="7").stdout == f"{sample[:3]}\n"
    assert drawn(2, 3) != sample[:3]


@pytest.mark.slow
def test_pairs_that_have_not_met_are_favoured(monkeypatch, sample):
    monkeypatch.setattr(drawing, "CANDIDATES", 1)
    assert pairs_met(sample) > pairs_met(drawn(1, len(sample)))


def pairs_met(draws):
    return len({pair for choices in draws for pair in drawing.pairs(choices)})


@pytest.mark.slow
def test_cheap_scenarios_meet_more_pairs_in_the_same_time():
    def within(budget, thrift):
        for choices in drawing.draws(0, FRAMEWORKS, build, thrift):
            if (budget := budget - cost(choices)) < 0:
                return
            yield choices

    thrifty, at_any_cost = (list(within(1500, thrift)) for thrift in (drawing.THRIFT, 0))
    assert len(thrifty) > len(at_any_cost)
    assert pairs_met(thrifty) > pairs_met(at_any_cost)


def test_costly_scenarios_keep_a_third_of_the_time(monkeypatch):
    cheap, costly = {"framework": "torch", "clip": 0.5}, {"framework": "torch", "dp": 4}
    candidates = itertools.cycle([cheap, costly | {"compile": True}])
    monkeypatch.setattr(drawing, "_draw", lambda *_: next(candidates))
    monkeypatch.setattr(drawing, "CANDIDATES", 2)
    draws = drawn(0, 400, ["torch"])
    spent = sum(cost(each) for each in draws if costly.items() <= each.items())
    assert 0.25 < spent / sum(map(cost, draws)) < 0.45


@pytest.mark.parametrize(
    ("wide", "narrower"),
    [
        ({"tp": 3, "pp": 2, "schedule": "gpipe"}, {"tp": 2}),
        ({"family": "moe", "dp": 3, "ep": 3}, {"dp": 2, "ep": 2}),
        ({"dp": 4, "sharding": "hsdp"}, {}),  # it needs all four
        ({"resume": "native", "dp": 4, "then_dp": 2}, {"dp": 3}),  # the resume still reshards
    ],
)
def test_the_narrowest_layout_keeps_every_feature(wide, narrower):
    choices = {"framework": "torch", **wide}
    assert drawing.narrowest(choices, build) == choices | narrower


def test_a_written_test_is_the_scenario_that_was_drawn(tmp_path, sample, monkeypatch):
    monkeypatch.setattr("sameloss.suite.testcase.USERS_CASES", [])
    for choices in sample:
        scenario, path = build(choices), tmp_path / "test_found.py"
        path.write_text(source_of(scenario, 'fail: """ \\ ' + "long " * 500))
        assert runpy.run_path(path)["TestFound"].scenarios == (scenario,)
        assert len(path.read_text().splitlines()) < 60


def shrunk(choices, fails):
    shrinking = shrink(choices, build)
    try:
        candidate = next(shrinking)
        while True:
            candidate = shrinking.send(fails(candidate))
    except StopIteration as end:
        return end.value


def test_shrinking_leaves_nothing_that_could_go(sample):
    for choices in sample[:10]:
        needed = choices.keys() & {"family", "tied", "rates", "sharding", "ep", "dropout"}
        smallest = shrunk(choices, lambda each, needed=needed: needed <= each.keys())
        assert needed <= smallest.keys()
        for name in smallest.keys() - needed - {"framework"}:
            assert not build({key: smallest[key] for key in smallest if key != name}), smallest


def test_shrinking_takes_the_smallest_size_that_fails():
    choices = {"framework": "torch", "dp": 4, "layers": 5, "recompute": True}
    assert shrunk(choices, lambda each: each.get("dp", 1) > 2) == {"framework": "torch", "dp": 3}


def test_failures_are_alike_whatever_their_layouts_and_figures():
    def error(phase, text, function="step"):
        message = f"Phase {phase}: On stage 0, rank 1: {text}\n(in {function}, /lib/sgd.py:7)"
        return symptom(Result("", "error", message=message))

    first = error("2 (torch 1_2_2 resumed)", "KeyError: 'blocks.3.up'")
    assert first == error("1 (torch 1_1_2)", "KeyError: 'embed'")
    assert first != error("1 (torch 1_1_2)", "TypeError: 'embed'")
    assert first != error("1 (torch 1_1_2)", "KeyError: 'embed'", "load")
    lost = [symptom(Result("", "fail", lost=(kind,))) for kind in ("rng", "optimizer")]
    assert lost[0] != lost[1]


def test_a_failure_is_a_duplicate_only_if_it_has_what_the_smallest_one_needs():
    assert explains(RARE | {"dp": 2}, RARE | {"dp": 3, "recompute": True})
    assert not explains(RARE | {"dp": 2}, RARE)
    assert not explains(RARE, RARE | {"optimizer": "lamb"})


def shows_it(choices):
    is_quick = "compile" not in choices and all(p.layout.world < 3 for p in build(choices).phases)
    return RARE.items() <= choices.items() and choices.get("save_at") != 0 and is_quick


@pytest.mark.slow
def test_a_rare_fault_is_found_shrunk_and_written_as_a_test(python, runner, tmp_path):
    for phase in (p for case in catalogue.all_cases() for p in case.scenario.phases):
        assert not (phase.recipe.schedule.kind == "piecewise" and phase.recipe.optimizer.momentum)
    (tmp_path / "sitecustomize.py").write_text(RARE_FAULT)
    here = Search(runner, ["torch"], 0, tmp_path, print).build
    seeds = itertools.count(FIRST_SEED_THAT_DRAWS_IT)
    seed = next(n for n in seeds if shows_it(*drawn(n, 1, ["torch"], here)))
    options = ["--minutes=1e-9", "--framework=torch", "--device=cpu", f"--seed={seed}"]
    done = python(
        "-m", "sameloss", "explore", *options, cwd=tmp_path, PYTHONPATH=f"{tmp_path}:{ROOT}"
    )
    assert done.returncode == 1, done.stdout + done.stderr
    (found,) = (tmp_path / "results").glob("test_*.py")
    smallest = "torch, optimizer=momentum, rates=piecewise, resume=native"
    assert f"Found 1 time: {smallest} (results/{found.name})" in done.stdout
    (result,) = json.loads((tmp_path / "results/results.json").read_text())["results"]
    assert result["lost"] == ["scheduler"]
    faulty = python("-m", "unittest", found.name, cwd=found.parent, PYTHONPATH=f"{tmp_path}:{ROOT}")
    assert "Not restored: scheduler" in faulty.stderr
    assert python(found, cwd=tmp_path).returncode == 0


def test_a_failure_that_an_expectation_describes_is_known(runner, tmp_path):
    choices = {"framework": "torch", "dp": 2, "optimizer": "momentum", "implementation": "fused"}
    search = Search(runner, ["torch"], 0, tmp_path, print)
    assert runner.result(search.case("fused", choices)).status == "known"
    assert runner.result(search.case("plain", {"framework": "torch"})).status == "pass"


@pytest.mark.parametrize("minutes", ["0", "-1", "nan", "1e9"])
def test_a_time_that_makes_no_sense_is_refused(command, minutes):
    status, _, said = command("explore", f"--minutes={minutes}")
    assert (status, "--minutes must be" in said) == (2, True)
