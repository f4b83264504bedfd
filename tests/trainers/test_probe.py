"""The probe: nothing outside `check`, and faithful fingerprints inside it."""

import dataclasses
import gc
import importlib.util
import os
import random
import subprocess
import sys
import tracemalloc
from collections import UserDict, deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sameloss.common.errors import UsageError
from sameloss.common.state.sketches import sketch
from sameloss.suite.check.probe import draws
from sameloss.suite.check.probe.inventory import Inventory
from sameloss.suite.check.probe.log import PROBE, VARIABLE, Order, ProbePlan, Reader, append
from sameloss.suite.check.probe.object_search import Search
from sameloss.suite.check.probe.observation import Observation
from sameloss.suite.check.probe.open_step import collector_paused
from sameloss.suite.check.probe.values import Values
from sameloss.suite.live.pieces import PIECE

ROOT = Path(__file__).parents[2]


def python(*words, **environment):
    ran = subprocess.run(
        [sys.executable, *words],
        env={**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", **environment},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def packages_imported_by(code, **environment):
    listing = "print(*{name.partition('.')[0] for name in set(sys.modules) - before})"
    script = f"import sys; before = set(sys.modules); {code}; {listing}"
    names = set(python("-c", script, **environment).split()) - sys.stdlib_module_names
    return {name for name in names if "cython" not in name}


def marks_of(batch):
    return {
        "data/batch": Values([]).fingerprint(batch),
        "data/elements": Values([]).elements(batch),
    }


def test_outside_check_it_imports_nothing_and_looks_at_nothing():
    code = "from sameloss import probe; probe.step(None, loss=object(), model='anything')"
    assert packages_imported_by(code) == {"sameloss"}


def test_inside_check_it_needs_only_numpy(tmp_path):
    code = "from sameloss import probe; probe.step(0, loss=1.5, batch=[1])"
    plan, reader = ProbePlan(tmp_path), Reader(tmp_path)
    plan.open.touch()
    append(plan.orders(PROBE), Order())
    assert packages_imported_by(code, **{VARIABLE: str(plan)}) == {"sameloss", "numpy"}
    reader.update()
    assert [entry.losses for entries in reader.entries.values() for entry in entries] == [[1.5]]


@pytest.mark.slow_except("paddle")
@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_a_frameworks_own_arithmetic_gives_numpys_summaries(framework):
    if not importlib.util.find_spec(framework):
        pytest.skip(f"{framework} is not installed")
    python(Path(__file__).with_name("summaries_on_a_device.py"), framework, "cpu")


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_it_reads_a_frameworks_objects_and_changes_none(framework, tmp_path):
    if not importlib.util.find_spec(framework):
        pytest.skip(f"{framework} is not installed")
    script = ROOT / f"tests/trainers/{framework}_objects.py"
    python(script, tmp_path / "store", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_the_hooks_read_nothing_while_a_cuda_graph_is_captured(framework):
    if not importlib.util.find_spec(framework):
        pytest.skip(f"{framework} is not installed")
    python(ROOT / "tests/trainers/capturing.py", framework, CUDA_VISIBLE_DEVICES="")


@settings(deadline=None)
@given(st.integers(1, 50_000), st.sampled_from(["u1", "f2", "f4", "f8"]), st.data())
def test_one_flipped_bit_changes_a_fingerprint(size, dtype, data):
    values = np.ones(size, dtype)
    before, raw = marks_of(values), values.view(np.uint8)
    raw[data.draw(st.integers(0, len(raw) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert marks_of(values)["data/batch"] != before["data/batch"]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_sign_and_order_change_a_fingerprint(dtype):
    values = np.random.default_rng(0).random((4, 8192)).astype(dtype)
    variants = (values, -values, values[::-1], np.roll(values, 2, 1))
    assert len({marks_of(each)["data/batch"] for each in variants}) == len(variants)


def test_a_batch_adds_up_over_ranks_however_it_is_split():
    batch = np.arange(24).reshape(6, 4)
    whole, *shares = (int(marks_of(x)["data/elements"]) for x in (batch, batch[::2], batch[1::2]))
    assert whole == sum(shares) % 2**64
    assert whole != int(marks_of(batch + 1)["data/elements"])


def test_batches_of_any_shape_are_read_to_their_leaves():
    holder = dataclasses.make_dataclass("Holder", ["inputs"])
    shapes = [
        lambda x: (np.array([x]), None),
        lambda x: UserDict(ids=[[x]], source=object()),
        lambda x: holder({"text": str(x)}),
        lambda x: np.array([str(x), None], object),
        lambda x: np.array([f"word {x}"]),
    ]
    for shape in shapes:
        assert marks_of(shape(1)) == marks_of(shape(1)) != marks_of(shape(2))


def test_a_large_strided_array_is_never_copied_whole():
    values = np.ones((16, PIECE), np.float32).T
    tracemalloc.start()
    Values([]).fingerprint(values)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 2


@pytest.mark.parametrize("argument", ["model", "optimizer", "scheduler", "scaler"])
def test_a_wrong_argument_is_named(argument):
    with pytest.raises(UsageError, match=f"{argument} must be a .* not a str"):
        Inventory([]).give(argument, "something else")


def test_a_loss_or_extra_state_that_cannot_be_read_is_named():
    with pytest.raises(UsageError, match=r"loss must be a .* not a str"):
        Values([]).mean("something else")
    with pytest.raises(UsageError, match=r"extra's a\.1 must be a .* not a object"):
        Observation(Inventory([])).extra({"a": [np.ones(1), object()]})


def test_extra_state_is_read_to_its_leaves():
    def marks(x):
        holder = dataclasses.make_dataclass("Holder", ["best"])(x)
        stateful = SimpleNamespace(state_dict=lambda: {"seen": {x}})
        given = {"a": [holder, stateful], "b": deque([x, 0.5]), "c": np.random.default_rng(x)}
        return {k.path: v for k, v in Observation(Inventory([])).extra(given)[0].items()}

    assert list(marks(1)) == ["extra/a.0.best", "extra/a.1.seen", "extra/b", "rng/c"]
    assert marks(1) == marks(1)
    assert not marks(1).items() & marks(2).items()


def test_generators_are_found_wherever_a_trainer_keeps_them():
    def batches():
        inner = random.Random(0)
        while True:
            yield inner.random()

    def closure(hidden):
        return lambda: hidden

    class Guarded:
        def __getattr__(self, name):
            raise AssertionError("the search ran the trainer's code")

    stream, draw, guarded = batches(), closure(np.random.RandomState(0)), Guarded()
    guarded.parts = {"noise": [np.random.default_rng(0)]}
    next(stream), draw()
    search = Search([])
    wanted = {"stream.inner", "draw.hidden", "guarded.parts['noise'][0]"}
    assert wanted <= {each.name for each in search.run(whole=True)}
    guarded.parts["noise"][0] = replaced = np.random.default_rng(1)
    assert any(each.value is replaced for each in search.run(whole=False))


def test_a_sketch_keeps_distances_and_misses_no_element():
    values = np.random.RandomState(0).randn(3000, 700).astype("float32")
    assert np.linalg.norm(sketch(values)) == pytest.approx(np.linalg.norm(values), rel=0.1)
    moved = values.copy()
    moved[-1, -1] += 1
    assert np.linalg.norm(sketch(moved) - sketch(values)) == pytest.approx(1)


@pytest.mark.parametrize("own_draw", ["before", "after", "never"])
def test_only_the_draws_of_a_frameworks_import_are_left_out(own_draw, monkeypatch):
    monkeypatch.setattr(draws, "random", generator := random.Random())
    monkeypatch.setattr(draws, "_after_imports", [])
    for moment in ("before", "import", "after"):
        state = generator.getstate()
        if moment in ("import", own_draw):
            generator.random()
        if moment == "import":
            draws.skip_import(state)
    assert ("Python" in [key.name for key in draws.Draws().take()]) == (own_draw != "never")


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_garbage_collector_is_left_as_the_trainer_set_it(is_enabled):
    try:
        (gc.enable if is_enabled else gc.disable)()
        with pytest.raises(KeyError), collector_paused():
            assert not gc.isenabled()
            raise KeyError
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()
