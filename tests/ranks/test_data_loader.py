"""The frameworks' own data loaders: other ways to resume, false passes, and what outlives a run."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from sameloss import Identical, Layout, Load, Phase, Save, Scenario, Train
from sameloss.common.spec.phase import Call, Convert, Kill
from sameloss.common.spec.scenario import Case, Holds
from sameloss.suite.run.catalogue import select
from sameloss.suite.run.runner import Runner
from sameloss.suite.scenarios.data_loader import RECIPE
from sameloss.suite.selftest.planting import instead
from sameloss.suite.settings import Settings

pytest.importorskip("torchdata")
MODULE = "ranks.test_data_loader"  # as the ranks import it
pytestmark = pytest.mark.parametrize("framework", ["torch", "paddle"])

LOADERS = {
    "torch": "sameloss.torch_cases.backend.training.loader:StatefulDataLoader",
    "paddle": "paddle.io:DataLoader",
}


def case_of(check, framework):
    return Case("loader", Scenario("loader", [check]).bound(framework))


def chained(recipe, *phases):
    last = None
    for actions in phases:
        last = Phase(Layout(), recipe, actions, last)
    return last


@pytest.mark.slow
@pytest.mark.parametrize(
    "phases",
    [
        [[Save()], [Load(), Train(7)]],
        [[Train(3), Save()], [Load(), Save()], [Load(), Train(4)]],
        [[Train(4), Save()], [Load(), Save()], [Load(), Train(3)]],
        [[Train(2), Save(), Train(3), Load(), Train(5)]],
    ],
    ids=["before_the_first_step", "again_at_an_epochs_end", "again_at_once", "live_objects"],
)
def test_it_resumes_exactly(runner, framework, phases):
    check = Identical(chained(RECIPE, *phases), chained(RECIPE, [Train(7)]))
    result = runner.result(case_of(check, framework))
    assert result.status == "pass", result.message


@pytest.mark.slow
def test_it_goes_on_from_a_portable_checkpoint(runner, framework):
    recipe = replace(RECIPE.without_dropout(), data=replace(RECIPE.data, irregular=True))
    last = chained(recipe, [Train(4), Save()], [Convert(), Load(), Train(3)])
    result = runner.result(case_of(Identical(last, chained(recipe, [Train(7)])), framework))
    assert result.status == "pass", result.message


def no_workers(phase):
    def build(original, *arguments, multiprocessing_context=None, **options):
        return original(*arguments, **options | {"num_workers": 0})

    instead(LOADERS[phase.framework], build)


def test_a_loader_without_workers_is_red(runner, framework):
    (case,) = select(["TestLoader.test_mid_epoch"], framework=framework)
    result = runner.result(replace(case, plant=f"{MODULE}:no_workers"))
    assert result.status == "error" and "no worker of the loader did" in result.message


def note_the_workers(context, folder, raises):
    for worker in psutil.Process().children():
        Path(folder, str(worker.pid)).touch()
    if raises:
        raise RuntimeError("on purpose")


@pytest.mark.slow
@pytest.mark.parametrize("end", ["finishes", "raises", "is_killed"])
def test_nothing_of_a_loader_outlives_its_run(framework, end, tmp_path_factory, monkeypatch):
    noted, temporary = tmp_path_factory.mktemp("w"), tmp_path_factory.mktemp("t")
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", None)
    note = Call(f"{MODULE}:note_the_workers", (str(noted), int(end == "raises")))
    phase = Phase(Layout(), RECIPE, [Train(1), note, *[Kill()] * (end == "is_killed")])
    with Runner(Settings(device="cpu"), (framework,), None) as runner:
        result = runner.result(case_of(Holds(phase), framework))
        workers = os.listdir(noted)
        assert len(workers) == RECIPE.data.workers
        assert not any(psutil.pid_exists(int(pid)) for pid in workers)
    assert result.status == ("error" if end == "raises" else "pass"), result.message
    assert [path for pid in workers for path in Path("/dev/shm").glob(f"*_{pid}_*")] == []
    assert list(temporary.iterdir()) == []
