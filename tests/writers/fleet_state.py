"""Runs fleet's ranks over the CPU bridge, and notes the whole state that they held at their save.

The pieces and their places come from the live model and optimizer, as `check` reads them.
"""

import os
import pickle
import shutil
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import paddle
import paddle.distributed as dist
from loaded import OUT, note
from trainers.fleet_ranks import READER, launch, size, words

from sameloss.common.state.keys import Role
from sameloss.common.state.regions import Shard, covers, merge
from sameloss.common.state.slots import MASTER, POWERS

SLOTS = {"moment1": "moment1", "moment2": "moment2", "master": MASTER}


def keep(folder, listener, optimizer):
    """Each rank calls this when it saves."""
    held, pieces = listener.holdings(), []
    accumulators = READER.optimizers.inside(optimizer)[0]._accumulators
    for each in (*held.weights(Role.PARAMETER), *held.slots()):
        is_padding = each.key.name.startswith("parameter ")  # a range of V2's with no values
        if is_padding or (each.key.slot and each.key.slot not in SLOTS):
            continue
        name, region = each.key.name, replace(each.region, transposed=False)
        values = each.values.numpy().reshape(region.shape).copy()
        pieces.append((name, SLOTS.get(each.key.slot), region, each.part.shape, values))
    powers = {p: next(iter(accumulators[p].values())).numpy() for p in POWERS if accumulators[p]}
    (folder / f"{dist.get_rank()}.held").write_bytes(pickle.dumps((pieces, powers)))


def make_masters(optimizer):
    """A CPU has no kernel to train in bf16."""
    inner = READER.optimizers.inside(optimizer)[0]
    if "v2" in words:
        optimizer._inner_opt._assign_slice_grad()
    if size("stage") == 1:
        stepped = [each for each in inner._parameter_list if each._is_initialized()]
        inner._create_accumulators(paddle.static.default_main_program().global_block(), stepped)


def gathered(train, name, layout):
    """Run one layout, whose ranks save into OUT / name. Return the weights and the state."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CHECKPOINT"] = str(OUT / name)
        failure = launch(train, scratch, layout.split())
        assert not failure, "\n".join(p.read_text()[-1500:] for p in Path(scratch).glob("*.log"))
        ranks = [pickle.loads(each.read_bytes()) for each in Path(scratch).glob("*.held")]
    for meeting in OUT.glob("job-*"):
        shutil.rmtree(meeting)
    shards, shapes, weights, state = defaultdict(dict), {}, {}, {}
    for pieces, powers in ranks:
        for name, slot, region, shape, values in pieces:
            shards[name, slot][region], shapes[name] = values, shape
            if slot == "moment1":
                state |= {f"{name}.{power}_0": each for power, each in powers.items()}
    for (name, slot), regions in shards.items():
        assert covers(regions), name
        whole = merge(Shard("", *each) for each in regions.items()).reshape(shapes[name])
        whole = whole.view(ml_dtypes.bfloat16) if whole.dtype == "uint16" else whole
        (state if slot else weights)[f"{name}.{slot}_0" if slot else name] = whole
    return weights, state


def note_joined(name, weights, state, kinds, same=(), mapping=""):
    """`same` has the further names of tied weights, each with the first one."""
    parameters = sum(each.size for each in weights.values())
    for alias, first in dict(same).items():
        weights[alias] = weights[first]
        state |= {alias + k.removeprefix(first): v for k, v in state.items() if k.startswith(first)}
    note(name, {"": weights, "optimizer/": state}, parameters=parameters, state=kinds)
    if mapping:
        (OUT / f"{name}.toml").write_text(mapping)


def chosen(layouts):
    """Those that the command line names after the folder, or else all."""
    return {name: each for name, each in layouts.items() if name in (sys.argv[2:] or layouts)}


def save(state, name):
    paddle.save(state, f"{os.environ['CHECKPOINT']}/{name}")
