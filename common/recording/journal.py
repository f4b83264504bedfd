"""How a history gets from the ranks to the judge.

Each rank appends events to its own file and uses no collective to do so. The nth event is of the
same kind on every rank, so the files merge line by line.
"""

import json
import math
import resource
from collections.abc import Iterable
from dataclasses import astuple
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from sameloss.common.arrays import Tensors
from sameloss.common.recording.history import History, Loading, Pass, Snapshot, Step
from sameloss.common.spec.layout import Layout
from sameloss.common.state.regions import Region, Shard

Event = dict[str, Any]


class Journal:
    def __init__(self, folder: Path, rank: int) -> None:
        self._events = folder / f"rank-{rank}.jsonl"
        self._values = folder / f"rank-{rank}.values"
        self._declared: set[tuple[str, str]] = set()

    def declare(self, kind: str, text: str) -> None:
        """Add `text` to the history's set named `kind`, such as its workarounds.

        Ranks differ in what they declare, so this goes to a separate file from the events. It is
        written at once, because the rank may be killed next.
        """
        if (kind, text) not in self._declared:
            self._declared.add((kind, text))
            with self._events.with_suffix(".declared").open("a") as file:
                file.write(json.dumps([kind, text]) + "\n")

    def record(self, kind: str, shards: Iterable[Shard] = (), **fields: object) -> None:
        index = []
        with self._values.open("ab") as file:
            for key, region, values in shards:
                index.append([key, values.dtype.str, file.tell(), _encoded(region)])
                file.write(values.tobytes())
        event = {"kind": kind, "shards": index, "cpu_seconds": _cpu_seconds(), **fields}
        with self._events.open("a") as file:
            file.write(json.dumps(event) + "\n")


def _cpu_seconds() -> float:
    """CPU time, with that of ended child processes: Paddle's background save runs in one."""
    used = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(each.ru_utime + each.ru_stime for each in used)


def read_history(folder: Path, layout: Layout) -> History:
    """Merge the ranks' journals. Only events that every rank finished writing are included."""
    history = History()
    for path in folder.glob("rank-*.declared"):
        for kind, text in map(json.loads, path.read_text().split("\n")[:-1]):
            getattr(history, kind).add(text)
    journals = [_events(folder, rank) for rank in range(layout.world)]
    for own in filter(None, journals):  # a rank that is killed has worked up to its last event
        history.setup_seconds += own[0]["cpu_seconds"]
        history.work_seconds += own[-1]["cpu_seconds"] - own[0]["cpu_seconds"]
    for events in zip(*journals, strict=False):
        first = events[0]
        kind, step = first["kind"], first.get("step", 0)
        if kind == "step":
            history.steps.append(_step(events, layout, history))
        elif kind == "snapshot":
            shards: dict[str, list[tuple[int, Shard]]] = {}
            for rank, event in enumerate(events):
                for shard in event["shards"]:
                    shards.setdefault(shard.key, []).append((rank, shard))
            history.snapshots.append(Snapshot(first["moment"], step, layout, shards, first["tag"]))
        elif kind == "save":
            history.saves.append(step)
        elif kind == "load":
            damage = tuple(first["damage"])
            history.loads.append(Loading(first["tag"], step, damage, first["extra"]))
        elif kind == "logits":
            parts = _by_replica(events, layout, history, "shards")
            history.logits.append((step, np.concatenate([part[0].values for part in parts])))
        elif kind == "routes":
            history.routes[Pass(step, first["held_out"])] = _routes(events, layout)
        elif kind == "tokens":
            for part in _by_replica(events, layout, history, "tokens"):
                history.tokens.append((step, *part))
        elif kind == "facts":
            for event in events[::-1]:  # some are known only to a later stage
                history.facts |= event["facts"]
        elif kind == "call":
            history.calls += 1
            history.complaints += dict.fromkeys(e["complaint"] for e in events if e["complaint"])
    return history


def _events(folder: Path, rank: int) -> list[Event]:
    path = folder / f"rank-{rank}.jsonl"
    if not path.exists():
        return []
    raw = path.with_suffix(".values").read_bytes()
    # What follows the last newline is a line that a kill cut short.
    events = [json.loads(line) for line in path.read_text().split("\n")[:-1]]
    for event in events:
        shards = []
        for key, dtype, start, encoded in event["shards"]:
            region = _decoded(encoded)
            values = np.ndarray(region.shape, dtype, raw, start)
            shards.append(Shard(key, region, values))
        event["shards"] = shards
    return events


# The same few regions come again in every snapshot.
@lru_cache(maxsize=4096)
def _encoded(region: Region) -> str:
    return json.dumps(astuple(region))


@lru_cache(maxsize=4096)
def _decoded(text: str) -> Region:
    whole, offset, box, flat, transposed = json.loads(text)
    return Region(tuple(whole), tuple(offset), tuple(box), flat and tuple(flat), transposed)


def _step(events: tuple[Event, ...], layout: Layout, history: History) -> Step:
    first = events[0]
    losses = _by_replica(events, layout, history, "loss")
    samples = [i for ids in _by_replica(events, layout, history, "samples") for i in ids]
    if len({event["rate"] for event in events}) > 1:
        history.complaints.append(f"The ranks use different rates at step {first['step']}.")
    # Replicas of a shard report it under one name, so each counts once.
    squares = {name: value for event in events for name, value in event["squares"].items()}
    norm = math.sqrt(math.fsum(squares.values())) if squares else None
    fingerprints = {key: value for event in events for key, value in event["fingerprints"].items()}
    loss = sum(losses) / len(losses)
    return Step(
        first["step"], loss, first["rate"], norm, tuple(samples), fingerprints, len(history.loads)
    )


def _routes(events: tuple[Event, ...], layout: Layout) -> Tensors:
    """Join the replicas' routes. A rank gives -1 for the positions that another rank routed."""
    blocks: dict[str, dict[int, Any]] = {}
    for rank, event in enumerate(events):
        dp_rank = layout.coordinates(rank)["dp"]
        for block, _, routes in event["shards"]:
            replicas = blocks.setdefault(block, {})
            replicas[dp_rank] = np.maximum(replicas.get(dp_rank, -1), np.sort(routes, -1))
    return {
        block: np.concatenate([replicas[dp_rank] for dp_rank in range(layout.dp)]).astype(np.int64)
        for block, replicas in blocks.items()
    }


def _by_replica(
    events: tuple[Event, ...], layout: Layout, history: History, name: str
) -> list[Any]:
    """Each data-parallel replica's value, from those of its ranks that have one."""

    def bits(value: Any) -> object:
        return value[0].values.tobytes() if name == "shards" else repr(value)

    values: dict[int, Any] = {}
    for rank, event in enumerate(events):
        if event[name] is not None and event[name] != []:
            known = values.setdefault(layout.coordinates(rank)["dp"], event[name])
            if bits(known) != bits(event[name]):
                what = event["kind"] if name == "shards" else name
                history.complaints.append(
                    f"At step {event['step']}, {layout.describe(rank)} disagrees with the rest of "
                    f"its replica on the {what}."
                )
    return [values[dp_rank] for dp_rank in range(layout.dp)]
