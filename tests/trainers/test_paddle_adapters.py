"""In each of Paddle's layouts, what the ranks hold merges into the tensors of one process."""

import json
import os
import pickle
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest
from helpers import ROOT

from sameloss.common.state.regions import Shard, covers, merge

LAYOUTS = [
    "dp2",
    "tp2",
    "tp2 sp",
    "pp2 micro4",
    "pp3 chunks2 micro6",
    "pp3 chunks2 micro3",
    "pp3 chunks2 micro4 balanced",
    "pp2 micro4 dualpipe",
    "sharding3",
    "sharding2 main_grad",
    "sharding2 fusion",
    "sharding2 fusion main_grad",
    "sharding2 overlap",
    "sharding3 v2 main_grad",
    "sharding2 v2 main_grad small_buffers",
    "sharding2 v2 main_grad overlap",
    "dp3 stage2",
    "dp3 stage3",
    "dp2 stage3 main_grad",
    "tp2 pp2 sharding2 micro2",
    "tp2 pp2 sharding2 micro2 v2 main_grad small_buffers",
    "auto mp2",
    "auto dp2 zero1",
    "auto dp2 zero2",
    "auto dp2 zero3",
]
BATCH = 24


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    pytest.importorskip("paddle")
    yield from serving(sys.executable, "fleet_layouts.py", tmp_path_factory.mktemp("layouts"))


@pytest.fixture(scope="module")
def run_formers(tmp_path_factory):
    if "LIBRARIES" not in os.environ:
        pytest.skip("needs the environments of scripts/test_trainers.sh")
    python = f"{os.environ['LIBRARIES']}/trainers-paddle/bin/python"
    script, root = "with_libraries/paddleformers_layouts.py", tmp_path_factory.mktemp("formers")
    yield from serving(python, script, root)


def serving(python, script, root):
    """Yield a function that gives the events and the updates of each rank of a layout."""
    done = {}
    server = subprocess.Popen(
        [python, ROOT / "tests/trainers" / script, root],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )

    def ranks(layout, *more):
        folder = root / layout / "-".join(["run", *more])
        if folder not in done:
            folder.mkdir(parents=True)
            print(
                json.dumps([str(folder), [*layout.split(), *more]]), file=server.stdin, flush=True
            )
            logs = (each.read_text()[-1500:] for each in folder.glob("*.log"))
            assert server.stdout.readline() == "0\n", "\n".join(logs)
            done[folder] = [pickle.loads(p.read_bytes()) for p in sorted(folder.glob("*.pickle"))]
        return done[folder]

    with server:
        yield ranks


def merged(ranks, update, sums=False):
    """Join one update's shards. Replicas must be equal. With `sums`, partial gradients add up."""
    shards, shapes, terms = defaultdict(dict), {}, defaultdict(int)
    for _, updates in ranks:
        for key, region, shape, values in updates[update]:
            name = key.name, key.role.value, key.slot
            if region is None:
                assert sums and key.role.value == "gradient", key
                terms[name] += values
                continue
            shapes[name], values = shape, values.reshape(region.shape)
            np.testing.assert_array_equal(shards[name].setdefault(region, values), values, str(key))
    for name, regions in shards.items():
        assert covers(regions), name
    return terms | {
        name: merge(Shard("", *each) for each in parts.items()).reshape(shapes[name])
        for name, parts in shards.items()
    }


def assert_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        bound = 1e-4 * np.abs(values).max()  # the layouts sum in different orders
        np.testing.assert_allclose(actual[name], values, 0, bound, err_msg=str(name), strict=True)


@pytest.mark.slow_except("sharding3 v2 main_grad")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_shards_merge_into_one_process_s_tensors(run, layout):
    ((_, expected),) = run("reference")
    for update in (0, 1):
        assert_close(merged(run(layout), update, "auto" in layout), expected[update])


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", ["tp2 sharding2", "sharding2 v2 main_grad", "dp2 stage2", "dp2 stage3"]
)
def test_gradients_are_read_before_the_clip(run, layout):
    assert_close(merged(run(f"{layout} clip"), 0), run("reference")[0][1][0])


@pytest.mark.slow
@pytest.mark.parametrize("layout", [*LAYOUTS, "sharding2 arrays"])
def test_loaded_slots_are_those_that_were_saved(run, layout):
    saved, loaded = (
        {name: values for name, values in each.items() if name[1] == "slot"}
        for each in (merged(run(layout), 1, True), merged(run(layout, "loads"), 0, True))
    )
    assert saved
    np.testing.assert_equal(loaded, saved)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", ["tp2", "sharding2", "sharding2 v2", "sharding2 fusion", "dp2 stage2", "dp2 stage3"]
)
def test_masters_merge_under_their_parameters_names(run, layout):
    held, expected = merged(run(f"{layout} half"), 0), run("reference")[0][1][0]
    for (name, role, _), values in expected.items():
        if role == "parameter":
            np.testing.assert_array_equal(held[name, "slot", "master"], held[name, role, ""])
            np.testing.assert_allclose(held[name, role, ""], values, 2**-7)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [each for each in LAYOUTS if "auto" not in each])
def test_the_hooks_see_each_step_once(run, layout):
    sizes = {word[:-1]: int(word[-1]) for word in layout.split() if word[-1].isdigit()}
    rows, losses = [], []
    for events, _ in run(layout):
        letters = "".join(kind[0] for kind, _ in events)
        first, second, rest = letters.split("ue")
        assert (first, rest) == (second, "") and set(first) == {"f", "b"}
        rows.append(sum(count for kind, count in events if kind == "forward"))
        losses.append(sum(is_loss for kind, is_loss in events if kind == "backward"))
    replicas = sizes.get("dp", 1) * sizes.get("sharding", 1)
    ends = len(rows) // sizes.get("pp", 1)  # the ranks of one stage
    assert [each for each in rows if each] == [2 * BATCH // replicas] * ends and rows[0]
    assert [each for each in losses if each] == [2 * sizes.get("micro", 1)] * ends
    assert losses[0 if "dualpipe" in layout else -1]


@pytest.mark.libraries
@pytest.mark.parametrize(
    "layout",
    ["llama tp2", "llama pp2", "llama tp2 pp2", "ernie4_5 tp2", "ernie4_5 pp2", "phi3 tp2"],
)
def test_paddleformers_shards_merge_into_its_plain_models_tensors(run_formers, layout):
    ((_, expected),) = run_formers(f"{layout.split()[0]} reference")
    for update in (0, 1):
        assert_close(merged(run_formers(layout), update), expected[update])
