"""Reads the files that a trainer has saved, with our own readers, into fingerprints."""

import os
import re
import time
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import compress
from pathlib import Path

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.checkpoint import formats
from sameloss.common.checkpoint.formats.contents import Contents, StoredShard, StoredTensor
from sameloss.common.checkpoint.inspection import kinds, numbers
from sameloss.common.checkpoint.inspection.folders import read_json
from sameloss.common.checkpoint.manifest import checksum
from sameloss.common.errors import CheckpointError
from sameloss.common.state.dtypes import EPSILONS
from sameloss.common.state.fingerprints import MODULUS, digest, fingerprint
from sameloss.common.state.keys import Kind
from sameloss.suite.check.probe.values import SAMPLED_VALUES
from sameloss.suite.check.recording import Entries, Form, Saved
from sameloss.suite.live.pieces import spread
from sameloss.suite.live.summaries import sampled_places

# What a checkpoint tells of the run, and no training reads: logs, clocks, and the private counts of
# a library's object, which differ in one that was rightly rebuilt.
RECORD = re.compile(
    r"log_history|total_flos|\._|(scheduler|loader|sampler)\w*/_"
    r"|(?<![a-z])((run|wall|up)?time|timestamp|elapsed|seconds?|duration|date|speed|throughput)$"
)
# A scheduler that is pickled inside another takes a copy of the optimizer with it.
INSIDE_A_SCHEDULER = re.compile(r"sched\w*[./].*(?<![a-z])optimizer\.")
ABOUT_THE_RESUME = re.compile(r"resum|load|start|restor")
DAY = 24 * 60 * 60
# The states of Torch's generator and of a Mersenne Twister, which a trainer may give any name.
GENERATORS = {("uint8", 5056), ("uint32", 624), ("int64", 624), ("int64", 625)}


def read_files(
    root: Path, paths: Iterable[str], with_tensors: Collection[str]
) -> dict[str, Entries]:
    """Read each file's entries. One with tensors that no reader takes apart gives its bytes."""
    units: dict[Path, list[str]] = {}
    for path in paths:
        file = root / path
        units.setdefault(file.parent if formats.is_shard(file) else file, []).append(path)
    files = {}
    for unit, parts in units.items():
        entries = {}
        with suppress(CheckpointError, OSError, ValueError, EOFError, zipfile.BadZipFile):
            entries = _entries(unit, root)
        if entries:
            files[os.path.relpath(unit, root)] = entries
        for path in () if entries else sorted(set(parts).intersection(with_tensors)):
            with suppress(OSError):
                files[path] = {"the bytes": Saved(Form.BYTES, checksum(root / path))}
    return files


def _entries(path: Path, root: Path) -> Entries:
    if path.suffix.lower() in (".npy", ".npz"):
        return _of_numpy(path)
    contents = Contents()
    if (stored := formats.recognise(path)) and stored != "index":  # its parts are read singly
        contents.add(formats.read(path, stored), f"{path.stem}/")
    elif path.suffix.lower() == ".json":
        contents.add(read_json(path), f"{path.stem}/")
    found = {}
    for name in (*contents.tensors, *contents.values):
        kind = kinds.kind_of(name, contents)
        if kind is Kind.OPTIMIZER and INSIDE_A_SCHEDULER.search(name):
            kind = Kind.SCHEDULER
        if kind is None or kind is Kind.PARAMETERS:  # any tensor of the user's own looks like one
            kind = Kind.EXTRA
        short = name[len(path.stem) + 1 :] or name
        if tensor := contents.tensors.get(name):
            found[short] = _of_tensor(kind, tensor)
        elif kind is not Kind.RNG and not kinds.GENERATOR.search(name):
            found[short] = _of_value(name, contents.values[name], root)
    # NumPy keeps a generator's position beside its state, in a tuple.
    tuples = {
        n.removesuffix(".1") for n, e in found.items() if e.kind is Kind.RNG and n.endswith(".1")
    }
    return {
        n: e._replace(kind=Kind.RNG) if n.rpartition(".")[0] in tuples else e
        for n, e in found.items()
    }


def _of_value(name: str, value: object, root: Path) -> Saved:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = sorted(value)  # it may come from a set, whose order differs in each process
    mark = digest(repr(value).replace(str(root), "{dir}").encode())
    if isinstance(value, list) and ("int64", len(value)) in GENERATORS:
        return Saved(Form.VALUE, mark, Kind.RNG)
    says_not_resumed = value in (None, False, "") and ABOUT_THE_RESUME.search(name)
    if (
        RECORD.search(name)
        or says_not_resumed
        or (type(value) is int and abs(value - time.time()) < DAY)
    ):
        return Saved(Form.RECORD, mark)
    if type(value) is int:
        return Saved(Form.COUNTER, mark)
    return Saved(Form.VALUE, mark, sample=(value,) if type(value) is float else ())


def _of_tensor(kind: Kind, tensor: StoredTensor) -> Saved:
    if kind is Kind.RNG or (tensor.dtype, tensor.size) in GENERATORS:
        return Saved(Form.TENSOR, digest(tensor.read().tobytes()), Kind.RNG)  # as in memory
    is_real = numbers.is_float(tensor.dtype) and "complex" not in tensor.dtype
    sample: dict[int, float] = {}

    def sampling(shard: StoredShard) -> Iterator[Array]:
        """Yield its blocks, and take from them the same values in every layout."""
        (places, own), done = sampled_places(shard.region, SAMPLED_VALUES), 0
        for block in shard.array.blocks():
            inside = (own >= done) & (own < done + block.size) & is_real
            values = numbers.typed(block.reshape(-1)[own[inside] - done], tensor.dtype)
            sample.update(zip(compress(places, inside), values.tolist(), strict=True))
            done += block.size
            yield block

    total = sum(fingerprint(sampling(shard), shard.region) for shard in tensor.shards)
    mark = digest(f"{tensor.dtype} {tensor.shape} {total % MODULUS}".encode())
    values = tuple(value for _, value in sorted(sample.items()))
    return Saved(Form.TENSOR, mark, kind, values, EPSILONS.get(tensor.dtype, 0.0), tensor.shape)


def _of_numpy(path: Path) -> Entries:
    loaded = np.load(path, allow_pickle=False)
    found = {}
    for name, array in {path.stem: loaded}.items() if path.suffix == ".npy" else loaded.items():
        kind = Kind.RNG if (array.dtype.name, array.size) in GENERATORS else Kind.EXTRA
        sample = array.flat[spread(array.size, SAMPLED_VALUES)] if array.dtype.kind == "f" else ()
        found[name] = Saved(Form.TENSOR, digest(array.tobytes()), kind, tuple(map(float, sample)))
    return found
