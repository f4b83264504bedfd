"""The ranks' side of `scenarios/loaders.py`. A loader may refuse, but may give no wrong value."""

import os
import pkgutil
import shutil
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from sameloss.common.arrays import Array
from sameloss.suite.backend.context import RankContext

# A row for each rank. No two values are alike, so each can be found in its file.
OLD = np.arange(1, 129, dtype=np.float32).reshape(2, 64)
NEW = OLD + 1000


class Checkpoint(Protocol):
    """One of a framework's formats, through its public calls alone."""

    shards: str  # a pattern for the files that hold values

    def save(self, context: RankContext, folder: Path, row: Array) -> None: ...

    def load(self, context: RankContext, folder: Path) -> Array:
        """Load both rows into tensors that start as zeros, and return them."""


def save(context: RankContext, checkpoint: str) -> None:
    _resolve(checkpoint).save(context, _folder(context), OLD[context.rank])


def die_in_a_save(context: RankContext, checkpoint: str) -> None:
    """Kill rank 1 as it is about to open its shard, once rank 0 has written its own."""
    own, folder = _resolve(checkpoint), _folder(context)
    if context.rank == 0 and folder.exists():  # its files are hard links that other phases share
        shutil.copytree(folder.rename(folder.with_name("linked")), folder)
    context.publish(f"ready-{context.rank}", "")
    context.receive("ready-0")

    def strike(event: str, arguments: tuple[Any, ...]) -> None:
        writes = (
            event == "open" and isinstance(arguments[0], str | Path) and arguments[2] & os.O_WRONLY
        )
        if writes and Path(arguments[0]).match(own.shards):
            context.receive("written")
            os.kill(os.getpid(), signal.SIGKILL)

    if context.rank == 1:
        sys.addaudithook(strike)
    else:
        threading.Thread(target=_tell_when_written, args=(context, own), daemon=True).start()
    own.save(context, folder, NEW[context.rank])


def _tell_when_written(context: RankContext, own: Checkpoint) -> None:
    """A shard is written once it holds the values, and this process has closed it."""

    def is_open(path: Path) -> bool:
        return str(path) in map(os.path.realpath, Path("/proc/self/fd").iterdir())

    while not any(not is_open(path) for path in _holders(context, own, NEW[0])):
        time.sleep(0.02)
    context.publish("written", "")


def damage_and_load(context: RankContext, checkpoint: str, how: str) -> None:
    own = _resolve(checkpoint)
    assert (own.load(context, _folder(context)) == OLD).all(), "The whole checkpoint loads wrongly."
    (shard,) = _holders(context, own, OLD[1])
    content = bytearray(shard.read_bytes())
    middle = content.index(OLD[1].tobytes()) + OLD[1].nbytes // 2
    content[middle] ^= 1
    # A new folder, since a loader may remember what it found in the old one.
    damaged = shutil.copytree(shard.parent, shard.parent.with_name(how))
    (damaged / shard.name).unlink()
    if how != "missing":
        (damaged / shard.name).write_bytes(content[:middle] if how == "truncated" else content)
    if (loaded := _unless_refused(own, context, damaged)) is not None:
        wrong = int((loaded != OLD).sum())
        assert not wrong, f"With a {how} shard, {wrong} of 128 values load wrongly, with no error."


def load_after_a_kill(context: RankContext, checkpoint: str) -> None:
    own = _resolve(checkpoint)
    assert _holders(context, own, NEW[0]), "The kill came before any shard was written."
    if (loaded := _unless_refused(own, context, _folder(context))) is not None:
        old, new = (int((loaded == each).sum()) for each in (OLD, NEW))
        assert old == OLD.size, f"Of 128 values, {old} are old and {new} new, with no error."


def _unless_refused(own: Checkpoint, context: RankContext, folder: Path) -> Array | None:
    try:
        return own.load(context, folder)
    except BaseException as refusal:  # DCP's CheckpointException is no Exception
        print(f"Refused: {type(refusal).__name__}: {str(refusal).strip()[-200:]}")
        return None


def _holders(context: RankContext, own: Checkpoint, row: Array) -> list[Path]:
    return [
        path for path in _folder(context).glob(own.shards) if row.tobytes() in path.read_bytes()
    ]


def _resolve(checkpoint: str) -> Checkpoint:
    own: Checkpoint = pkgutil.resolve_name(checkpoint)()
    return own


def _folder(context: RankContext) -> Path:
    return context.folder / "checkpoints" / "own"
