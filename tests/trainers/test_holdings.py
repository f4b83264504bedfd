"""The shards that Torch's adapters place add up to the tensors of one process, in every layout."""

import os
import pickle
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from trainers.live import ROOT

from sameloss.common.state.dtypes import recast
from sameloss.common.state.keys import Role
from sameloss.common.state.regions import Shard, covers, merge
from sameloss.suite.live.protocol import MASTER


class Layout(NamedTuple):
    script: str
    name: str
    reference: str = "alone"
    micro_batches: int = 1
    has_masters: bool = False

    @property
    def is_half(self):
        return self.name.endswith("bf16")


def layouts(script, names, **fields):
    return [Layout(script, name, **fields) for name in names.split()]


LAYOUTS = [
    *layouts("torch", "own-gradient fsdp2 fsdp2-gathered fsdp2-bf16 hsdp tp tp-fsdp2 zero"),
    *layouts("torch", "fsdp1 fsdp1-original fsdp1-gathered fsdp1-bf16 fsdp1-one-rank"),
    *layouts("torch", "pipeline pipeline-interleaved", micro_batches=2),
    *layouts("torch", "pipeline-zero-bubble pipeline-one-rank", micro_batches=2),
    *layouts("torch", "masters-bf16 masters-flat-bf16 masters-fsdp2-bf16", has_masters=True),
    *layouts("deepspeed", "zero0-bf16 zero1 zero1-bf16 zero2-groups zero2-bf16", has_masters=True),
    *layouts("deepspeed", "zero3 zero3-groups zero3-bf16", has_masters=True),
    Layout("deepspeed", "pipeline", "numbered", micro_batches=2),
    *layouts("transformers", "tp tp-fsdp2 experts"),
    *layouts("megatron", "tp pp pp-virtual tp-sharded", micro_batches=2),
    *layouts("megatron", "tp-bf16 pp-sharded-bf16", micro_batches=2, has_masters=True),
    Layout("megatron", "experts", "experts-alone", micro_batches=2),
]
QUICK = {"torch-fsdp2", "torch-fsdp1"}
LIBRARIES = ("deepspeed", "megatron")


def case(layout):
    name, marks = f"{layout.script}-{layout.name}", [pytest.mark.slow]
    if layout.script in LIBRARIES:
        reason = "needs the environments of scripts/test_trainers.sh"
        is_missing = "LIBRARIES" not in os.environ
        marks = [pytest.mark.libraries, pytest.mark.skipif(is_missing, reason=reason)]
    return pytest.param(layout, id=name, marks=() if name in QUICK else marks)


CASES = [case(layout) for layout in LAYOUTS]


@pytest.fixture(scope="module")
def ranks_of(request, tmp_path_factory):
    """Return what each rank saw. A script is started once, for all its selected layouts."""
    pytest.importorskip("torch")
    calls = (item.callspec for item in request.session.items if hasattr(item, "callspec"))
    selected = [x for call in calls for x in call.params.values() if isinstance(x, Layout)]
    folders = {}

    def read(script, name):
        if script not in folders:
            folders[script] = tmp_path_factory.mktemp(script)
            own = [each for each in selected if each.script == script]
            start(script, folders[script], [x.reference for x in own] + [x.name for x in own])
        errors = [file.read_text() for file in sorted(folders[script].glob(f"{name}.*.error"))]
        assert not errors, "\n".join(errors)
        files = sorted(folders[script].glob(f"{name}.*.pickle"))
        return [pickle.loads(file.read_bytes()) for file in files]

    return read


def start(script, folder, names):
    python = sys.executable
    if script in LIBRARIES:
        python = Path(os.environ["LIBRARIES"], "trainers-torch", "bin", "python")
    path = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    variables = {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [python, "-m", f"trainers.holding.by_{script}", folder, *dict.fromkeys(names)]
    subprocess.run(command, env=os.environ | variables, check=True, timeout=900)


def wholes(ranks):
    """Merge the ranks' shards. Replicas must be equal, and the shards must leave no gap."""
    shards, shapes = defaultdict(dict), {}
    for key, region, shape, _, values in (held for rank in ranks for held in rank):
        assert region, f"{key} has no region"
        first = shards[key].setdefault(region, values.reshape(region.shape))
        assert np.array_equal(first.ravel(), values.ravel()), f"replicas of {key} differ"
        assert shapes.setdefault(key, shape) == shape
    assert [key for key, own in shards.items() if not covers(own)] == []
    return {
        key: merge(Shard("", *each) for each in own.items()).reshape(shapes[key])
        for key, own in shards.items()
    }


def assert_close(found, expected, is_half):
    """A shard in the wrong place is off by about its own size, and rounding by far less."""
    assert {k: v.shape for k, v in found.items()} == {k: v.shape for k, v in expected.items()}
    for key, values in expected.items():
        gap = np.linalg.norm(found[key] - values) / np.linalg.norm(values)
        assert gap < (2**-4 if is_half else 2**-16), key


@pytest.mark.parametrize("layout", CASES)
def test_the_shards_are_those_of_one_process(ranks_of, layout):
    ranks, (alone,) = (ranks_of(layout.script, name) for name in (layout.name, layout.reference))
    for step in range(2):
        found = wholes(rank["updates"][step] for rank in ranks)
        masters = {key: found.pop(key) for key in list(found) if key.slot == MASTER}
        if step == 0:  # a library may start the moments at zero before its first step
            found = {key: x for key, x in found.items() if key.role is not Role.SLOT or x.any()}
        assert_close(found, wholes([alone["updates"][step]]), layout.is_half)
        weights = {key: values for key, values in found.items() if key.role is Role.PARAMETER}
        assert len(masters) == (len(weights) if layout.has_masters else 0)
        for key, values in masters.items():
            dtype = "bfloat16" if layout.is_half else "float32"
            weight = weights[key._replace(role=Role.PARAMETER, slot="")]
            assert np.array_equal(*(recast(x, "float64", dtype) for x in (values, weight))), key
            assert step == 0 or not layout.is_half or not np.array_equal(values, weight)


@pytest.mark.parametrize("layout", CASES)
def test_the_weights_are_the_same_at_each_moment_of_a_step(ranks_of, layout):
    for rank in ranks_of(layout.script, layout.name):
        update, end = map(rank["events"].index, ("update", "end"))
        moments = [
            {(key, region): values.tobytes() for key, region, _, _, values in each}
            for each in rank["weights"]
        ]
        assert all(each == moments[update] for each in moments[:update])
        if not layout.name.startswith("masters"):  # which are copied to the model after the step
            assert moments[update] != moments[end] == moments[end + 1]


@pytest.mark.parametrize("layout", CASES)
def test_each_step_and_each_loss_is_seen_once(ranks_of, layout):
    ranks, (alone,) = (ranks_of(layout.script, name) for name in (layout.name, layout.reference))
    for rank in ranks:
        events = rank["events"]
        first, second = events[: len(events) // 2], events[len(events) // 2 :]
        assert first == second  # so no pass that only infers shapes is among them
        assert {*first[:-2]} == {"forward", "backward"} and first[-2:] == ["update", "end"]
    losses = np.array([rank["losses"] for rank in ranks if rank["losses"]])
    assert losses.shape[1] == 2 * layout.micro_batches
    of_steps = losses.mean(0).reshape(2, -1)
    # Some libraries divide the loss by the number of micro-batches, and others the gradients.
    expected = np.reshape(alone["losses"], (2, -1)).sum(1)
    tolerance = 2**-4 if layout.is_half else 2**-16
    assert any(
        np.allclose(each, expected, tolerance) for each in (of_steps.mean(1), of_steps.sum(1))
    )


@pytest.mark.parametrize("layout", [case(x) for x in LAYOUTS if x.name.startswith("fsdp")])
def test_mixed_precision_is_known(ranks_of, layout):
    for rank in ranks_of(layout.script, layout.name):
        assert rank["types"] == ({"bfloat16"} if layout.is_half else set())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["partial_gradient", "lost_weights", "hook_state", "tf32"])
def test_what_the_reader_says_of_objects(python, name):
    pytest.importorskip("torch")
    done = python("tests/trainers/holding/objects.py", name, GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr
